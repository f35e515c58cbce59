"""The general path, which serves any call: its stages, and where K lives between them."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.plan import narrow
from pacx.kernels.cupy_raw.plan.adapt import GuideStage
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, View
from pacx.kernels.cupy_raw.plan.bands import Band, Map, bands, whole
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.conv import Dense
from pacx.kernels.cupy_raw.plan.pool import Pooling
from pacx.spec.problem import PARAMETERS


def plan(builder: Builder) -> None:
    (_forward if builder.is_forward else _backward)(builder)


def _forward(builder: Builder) -> None:
    problem, y = builder.problem, builder.view("y")
    if problem.options.affinity is None:
        band = whole(Map.of(problem.geometry, problem.batch))
        _apply_stage(builder).forward(band, builder.view("kernel"), y)
        return

    stage = GuideStage(builder)
    divisors = stage.divisors() if "output_mask" in builder.arrays else ABSENT
    if problem.options.operator == "kernel":
        if prod(stage.map.up) > 1:
            builder.zero(builder.arrays["y"])  # fractional taps have no writer
        stage.forward(whole(stage.map), y, divisors)
    else:
        apply = _apply_stage(builder)
        if isinstance(apply, Pooling) and apply.can_fuse(stage.map):
            apply.forward_from_guide(whole(stage.map), stage.guide, y, divisors)
        else:
            for band in _bands(builder, stage.map):
                kernel = _stack(builder, "kernel", band)
                stage.forward(band, kernel, divisors)
                apply.forward(band, kernel, y)
    if divisors.array:
        stage.output_mask(divisors)


def _backward(builder: Builder) -> None:
    problem, grad_y = builder.problem, builder.view("grad_y")
    wanted = builder.wanted
    if "bias" in wanted:
        Dense(builder).grad_bias(grad_y, builder.arrays["grad_bias"])
    if wanted <= {"bias"}:
        return
    if narrow.applies(builder):
        grad_guide = Gradient(builder, "guide", from_zero=True)
        narrow.backward(builder, GuideStage(builder), grad_guide.view)
        grad_guide.finish()
        return
    if problem.options.affinity is not None:
        _backward_from_guide(builder, through_guide=not wanted.isdisjoint(("guide", *PARAMETERS)))
        return

    grad_kernel = Gradient(builder, "kernel", from_zero=True)  # absent taps have no writer
    _apply_stage(builder).backward(
        whole(Map.of(problem.geometry, problem.batch)),
        builder.view("kernel"),
        grad_y,
        builder.view("grad_x"),
        grad_kernel.view,
        builder.arrays.get("grad_weight"),
        add=False,
    )
    grad_kernel.finish()


def _backward_from_guide(builder: Builder, through_guide: bool) -> None:
    stage, grad_y = GuideStage(builder), builder.view("grad_y")
    apply = None if builder.problem.options.operator == "kernel" else _apply_stage(builder)
    parts = _bands(builder, stage.map) if apply else [whole(stage.map)]
    add = len(parts) > 1  # bands share inputs along their edges
    grad_x, grad_guide = Gradient(builder, "x", add), Gradient(builder, "guide", from_zero=True)
    grad_centres = stage.begin_backward(grad_guide.view)
    divisors = stage.divisors() if through_guide and not stage.gaussian else ABSENT
    grad_weight = builder.arrays.get("grad_weight")
    for band in parts:
        kernel = _stack(builder, "kernel", band)
        stage.forward(band, kernel, divisors)
        grad_kernel = _stack(builder, "grad_kernel", band) if apply and through_guide else ABSENT
        if apply:
            apply.backward(band, kernel, grad_y, grad_x.view, grad_kernel, grad_weight, add)
        if through_guide:
            # K's last reader replaces it by the slope, each thread its own taps.
            grad = grad_kernel if apply else grad_y
            stage.backward(band, kernel, divisors, grad, kernel, grad_centres, grad_guide.view)
    stage.finish_backward(grad_centres, grad_guide.view)
    grad_x.finish()
    grad_guide.finish()


def _apply_stage(builder: Builder) -> Dense | Pooling:
    problem = builder.problem
    if problem.options.operator == "conv":
        return Dense(builder)
    x, mask, weight = builder.view("x"), builder.view("mask"), builder.arrays.get("weight")
    return Pooling(builder, problem.heads, problem.in_channels // problem.heads, x, mask, weight)


def _bands(builder: Builder, mapping: Map) -> list[Band]:
    """Bands whose K is small: beside `x` and `y` together, and in itself."""
    problem, packed = builder.problem, mapping.packed()
    data = builder.arrays["x"].size + prod(problem.result_shape)
    least, most = builder.target.band_elements
    elements = min(max(data, least), most)
    return bands(packed, max(elements // (problem.heads * prod(packed.stored_window)), 1))


def _stack(builder: Builder, name: str, band: Band) -> View:
    shape = (band.map.batch, builder.problem.heads, *band.map.stored_window, *band.map.own)
    return builder.scratch(name, shape).view(3)


class Gradient:
    """Where kernels put a picture's gradient. That is scratch memory if the batch shares the
    picture, or if sums would otherwise be rounded to a half type more than once."""

    def __init__(self, builder: Builder, name: str, from_zero: bool) -> None:
        self.builder, self.view = builder, ABSENT
        self.result = self.array = result = builder.arrays.get(f"grad_{name}")
        if result is None:
            return
        array, batch = result, builder.problem.batch
        if result.shape[0] < batch or (from_zero and result.dtype != builder.real):
            # Each item is laid out like the result, so that summing items is summing rows.
            array = builder.scratch(result.name, (batch, *result.shape[1:]))
            item = result.strides[0] if result.shape[0] > 1 else result.size
            self.array = array = array._replace(strides=(item, *result.strides[1:]))
        if from_zero:
            builder.zero(array)
        self.view = array.view(builder.rank)

    def finish(self) -> None:
        if self.array and self.result and self.array is not self.result:
            self.builder.total(self.array, self.result)
