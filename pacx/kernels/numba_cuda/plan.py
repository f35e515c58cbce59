"""From a problem to the launches that solve it. Plans are plain data, and need no GPU.

What a call leaves out becomes a constant, broadcast: no mask is a mask of ones, and no
`spatial_sigma` an infinite one. So each kernel is compiled once per dtype, whatever the call.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.contract import Buffer, Buffers
from pacx.kernels.numba_cuda import apply, basic, guide
from pacx.kernels.numba_cuda.views import (
    broadcast,
    is_contiguous,
    lifted,
    reshaped,
    section,
    swapped,
)
from pacx.spec.geometry import Geometry, Shape
from pacx.spec.problem import PARAMETERS, Numbers, Problem

Allocate = Callable[[Shape, str], Buffer]

THREADS_PER_BLOCK = 128
MIN_BLOCKS = 128  # Numba warns of fewer; the spare ones end at once
MAX_BLOCKS = 2**16  # past this, each thread owns several items
MAX_PARTS = 2**24  # the scratch of one sum, in elements
NUMBERS_PER_LAUNCH = 32

_CONSTANTS = (Numbers("zero", (), (0.0,)), Numbers("one", (), (1.0,)), Numbers("inf", (), (inf,)))


class Launch(NamedTuple):
    kernel: Any
    items: int  # how many its threads share out
    arguments: tuple[Any, ...]  # buffers, numbers, and tuples of them

    @property
    def blocks(self) -> int:
        return min(max(-(-self.items // THREADS_PER_BLOCK), MIN_BLOCKS), MAX_BLOCKS)


def forward(
    problem: Problem, inputs: Buffers, outputs: Buffers, allocate: Allocate
) -> list[Launch]:
    plan = _Plan(problem, inputs, allocate)
    y = plan.lift(outputs["y"])
    if problem.options.operator == "kernel":
        kernel = y
    else:
        kernel = plan.image("kernel") if "kernel" in inputs else plan.scratch(*plan.kernel_shape)
    if "guide" in inputs:
        stage = _GuideStage(plan, kernel)
        if "output_mask" in outputs:
            mask = plan.lift(outputs["output_mask"])
            plan.add(guide.output_mask, mask, stage.weighting.divisor, mask)
    if problem.options.operator != "kernel":
        bias = plan.operand("bias", "zero", problem.out_channels)
        plan.add(apply.result, y, plan.factors(kernel), bias, y)
    return plan.launches


def backward(
    problem: Problem, inputs: Buffers, gradients: Buffers, allocate: Allocate
) -> list[Launch]:
    plan = _Plan(problem, inputs, allocate)
    grad_y = plan.image("grad_y")
    if "bias" in gradients:
        terms = grad_y
        if not is_contiguous(grad_y):
            terms = plan.scratch(*grad_y.shape)
            plan.launches.append(copy(grad_y, terms))
        plan.sum(terms, prod(terms.shape[2:]), gradients["bias"])
    if gradients.keys() == {"bias"}:
        return plan.launches

    kernel = plan.image("kernel") if "kernel" in inputs else plan.scratch(*plan.kernel_shape)
    stage = _GuideStage(plan, kernel) if "guide" in inputs else None
    through_guide = not gradients.keys().isdisjoint(("guide", *PARAMETERS))
    grad_kernel = grad_y
    if problem.options.operator != "kernel":
        factors = plan.factors(kernel)
        if "x" in gradients:
            grad_x = plan.lift(gradients["x"])
            plan.add(apply.x_gradient, grad_x, factors, grad_y, grad_x)
        if "weight" in gradients:
            swap = problem.options.operator == "conv" and problem.options.transposed
            plan.weight_gradient(factors, grad_y, gradients["weight"], swap)
        if "kernel" in gradients or through_guide:
            grad_kernel = plan.per_item(gradients.get("kernel"), plan.kernel_shape)
            plan.add(apply.kernel_gradient, grad_kernel, factors, grad_y, grad_kernel)
        if "kernel" in gradients:
            plan.sum_over_batch(grad_kernel, gradients["kernel"])
    if stage and through_guide:
        stage.backward(grad_kernel, gradients)
    return plan.launches


def copy(source: Buffer, target: Buffer) -> Launch:
    """Converts between dtypes and strides, for the arrays of a framework that cannot."""
    shape = target.shape or (1,)
    return Launch(basic.copy, prod(shape), (broadcast(source, *shape), broadcast(target, *shape)))


def fill(value: int, target: Buffer) -> Launch:
    """Sets each element of a contiguous buffer."""
    return Launch(basic.fill, prod(target.shape), (np.float32(value), reshaped(target, -1)))


def part_count(terms: int, sums: int) -> int:
    """Into how many parts to split each sum. The square root balances the two rounds' errors."""
    return max(1, min(isqrt(terms), MAX_PARTS // sums))


class _Plan:
    """A call's operands as the kernels take them, and the launches so far."""

    def __init__(self, problem: Problem, inputs: Buffers, allocate: Allocate) -> None:
        self.problem, self.allocate = problem, allocate
        self.geometry = problem.geometry.lifted()
        self.rank = len(problem.geometry.axes)
        self.dtype = inputs["x" if "x" in inputs else "guide"].dtype
        self.real = np.dtype(self.dtype).type
        self.kernel_shape = (
            problem.batch,
            problem.heads,
            *self.geometry.window,
            *self.geometry.output,
        )
        self.launches: list[Launch] = []
        self.inputs = {**inputs, **self._write_numbers(_CONSTANTS + problem.options.numbers)}

    def add(self, kernel: Any, items: Buffer, *arguments: Any) -> None:
        """Launches `kernel(*arguments)` with a thread for each element of `items`."""
        self.launches.append(Launch(kernel, prod(items.shape), arguments))

    def scratch(self, *shape: int) -> Buffer:
        return reshaped(self.allocate((prod(shape),), self.dtype), *shape)

    def lift(self, buffer: Buffer) -> Buffer:
        return lifted(buffer, self.rank)

    def image(self, name: str) -> Buffer:
        """One of `IMAGES`, over three axes and the whole batch."""
        image = self.lift(self.inputs[name])
        return broadcast(image, self.problem.batch, *image.shape[1:])

    def operand(self, name: str, default: str, *shape: int) -> Buffer:
        return broadcast(self.inputs.get(name, self.inputs[default]), *shape)

    def ones(self, *shape: int) -> Buffer:
        return broadcast(self.inputs["one"], *shape)

    def mask(self) -> Buffer:
        if self.problem.masked:
            return self.image("mask")
        return self.ones(self.problem.batch, 1, *self.geometry.input)

    def factors(self, kernel: Buffer) -> apply.Factors:
        problem, window = self.problem, self.geometry.window
        if problem.options.operator == "pool":
            weight = self.operand("weight", "one", problem.in_channels, 1, 1, *window)
        else:
            weight = self.inputs["weight"]
            weight = reshaped(weight, problem.options.groups, -1, weight.shape[1], *window)
            weight = swapped(weight, 1, 2) if problem.options.transposed else weight
        per_head = problem.in_channels // problem.heads
        x = self.image("x")
        return apply.Factors(self.geometry.axes, x, self.mask(), kernel, weight, per_head)

    def weight_gradient(
        self, factors: apply.Factors, grad_y: Buffer, gradient: Buffer, swap: bool = False
    ) -> None:
        """`swap` says that `gradient` has its input channels first."""
        shape = factors.weight.shape
        count = part_count(prod(grad_y.shape) // grad_y.shape[1], prod(shape))
        stored = swapped(factors.weight, 1, 2).shape if swap else shape
        parts = self.scratch(*stored, count)
        arranged = swapped(parts, 1, 2) if swap else parts
        self.add(apply.weight_gradient, parts, factors, grad_y, arranged)
        self.sum(parts, count, gradient)

    def sum(self, terms: Buffer, inner: int, total: Buffer) -> None:
        """Reads contiguous `terms` as `(-1, size of total, inner)`, and sums both outer axes."""
        size = prod(total.shape)
        terms = reshaped(terms, -1, size, inner)
        count = part_count(prod(terms.shape) // size, size)
        if count > 1:
            parts = self.scratch(size, count)
            self.add(basic.partial_sums, parts, terms, parts)
            terms = reshaped(parts, 1, size, count)
        self.add(basic.partial_sums, total, terms, reshaped(total, size, 1))

    def per_item(self, gradient: Buffer | None, shape: Shape) -> Buffer:
        """Where to write an image's gradient for each item of the batch."""
        if gradient is not None and gradient.shape[0] == self.problem.batch:
            return self.lift(gradient)
        return self.scratch(*shape)

    def sum_over_batch(self, per_item: Buffer, gradient: Buffer) -> None:
        """Completes `per_item`: an image that served the whole batch gets the sum."""
        if gradient.shape[0] != self.problem.batch:
            gradient = self.lift(gradient)  # it may have any strides
            total = self.scratch(*gradient.shape)
            self.sum(per_item, 1, total)
            self.launches.append(copy(total, gradient))

    def _write_numbers(self, parameters: tuple[Numbers, ...]) -> dict[str, Buffer]:
        values = [value for numbers in parameters for value in numbers.values]
        table = self.scratch(len(values))
        for start in range(0, len(values), NUMBERS_PER_LAUNCH):
            some = values[start : start + NUMBERS_PER_LAUNCH]
            padded = tuple(map(self.real, some + [0.0] * (NUMBERS_PER_LAUNCH - len(some))))
            cells = section(table, start, len(some))
            self.add(basic.write_numbers, cells, padded, cells)
        buffers, start = {}, 0
        for name, shape, numbers in parameters:
            buffers[name] = reshaped(section(table, start, len(numbers)), *shape)
            start += len(numbers)
        return buffers


class _GuideStage:
    """Adds the launches that fill `kernel` from the guide, and then those of the way back."""

    def __init__(self, plan: _Plan, kernel: Buffer) -> None:
        self.plan, self.kernel = plan, kernel
        problem, geometry, options = plan.problem, plan.geometry, plan.problem.options
        batch, channels, heads = problem.batch, problem.guide_channels, problem.heads

        self.smoothing = self._smoothing(geometry)
        centre = plan.scratch(batch, channels, *geometry.output)
        plan.add(
            apply.result, centre, self.smoothing, plan.operand("zero", "zero", channels), centre
        )

        self.differences = guide.Differences(
            geometry.neighbours().axes,
            plan.image("guide"),
            centre,
            plan.operand("sigma", "one", channels),
            channels // heads,
            options.asymmetric,
        )
        self.weighting = guide.Weighting(
            geometry.axes,
            plan.mask(),
            plan.scratch(batch, heads, *geometry.output),
            plan.real(options.operator == "kernel" and not problem.has_divisor),
            options.normalize,
            problem.masked,
        )
        shared, outputs = (self.differences, self.weighting), self.weighting.divisor
        if options.affinity == "gaussian":
            self.spatial_sigma = plan.operand("spatial_sigma", "inf", plan.rank)
            lowest = np.finfo(plan.real).min
            plan.add(guide.gaussian, outputs, *shared, self.spatial_sigma, lowest, kernel)
        else:
            alpha = broadcast(plan.inputs["alpha"], heads)
            self.exponent = broadcast(plan.inputs["exponent"], heads)
            plan.add(guide.inverse_power, outputs, *shared, alpha, self.exponent, kernel)

    def _smoothing(self, geometry: Geometry) -> apply.Factors:
        """The centre is the guide pooled with `K = 1`, and the smoothing filter or a single one."""
        plan, image = self.plan, self.plan.image("guide")
        batch, channels = image.shape[:2]
        window = (1, 1, 1, *plan.inputs.get("smoothing", plan.inputs["one"]).shape)[-3:]
        return apply.Factors(
            geometry.centres(window).axes,
            image,
            plan.ones(batch, 1, *image.shape[2:]),
            plan.ones(batch, 1, *window, *geometry.output),
            plan.operand("smoothing", "one", channels, 1, 1, *window),
            channels,
        )

    def backward(self, grad_kernel: Buffer, gradients: Buffers) -> None:
        """Overwrites `kernel`, so it comes last."""
        plan, shared = self.plan, (self.differences, self.kernel)
        terms = self._slope(grad_kernel)
        if not gradients.keys().isdisjoint(("guide", "sigma", "smoothing")):
            shape = self.differences.centre.shape
            grad_centre, terms["sigma"] = plan.scratch(*shape), plan.scratch(*shape)
            results = (grad_centre, terms["sigma"])
            plan.add(guide.centre_gradient, grad_centre, *shared, *results)
            if "smoothing" in gradients:
                plan.weight_gradient(self.smoothing, grad_centre, gradients["smoothing"])
            if "guide" in gradients:
                grad_guide = plan.per_item(gradients["guide"], self.differences.guide.shape)
                plan.add(apply.x_gradient, grad_guide, self.smoothing, grad_centre, grad_guide)
                plan.add(guide.add_neighbour_gradient, grad_guide, *shared, grad_guide)
                plan.sum_over_batch(grad_guide, gradients["guide"])
        for name in terms:
            if name in gradients:
                plan.sum(terms[name], prod(plan.geometry.output), gradients[name])

    def _slope(self, grad_kernel: Buffer) -> dict[str, Buffer]:
        """Returns the terms of the affinity's own parameters' gradients."""
        plan, outputs = self.plan, self.weighting.divisor
        if plan.problem.options.affinity == "gaussian":
            terms = plan.scratch(*outputs.shape[:2], plan.rank, *outputs.shape[2:])
            arguments = (self.weighting, self.spatial_sigma, grad_kernel, self.kernel, terms)
            plan.add(guide.gaussian_slope, outputs, *arguments)
            return {"spatial_sigma": terms}
        found = {name: plan.scratch(*outputs.shape) for name in ("alpha", "exponent")}
        operands = (self.differences, self.weighting, self.exponent, grad_kernel, self.kernel)
        plan.add(guide.inverse_power_slope, outputs, *operands, *found.values())
        return found
