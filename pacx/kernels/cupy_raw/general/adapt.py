"""Plans the general adapt stage: from the guide and the logits to K, and back."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.common.affinity import Affinity, sum_parameter_gradients
from pacx.kernels.cupy_raw.general import tiles
from pacx.kernels.cupy_raw.general.bands import Band, Map
from pacx.kernels.cupy_raw.general.logits import grad_logits
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, View
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARPS, Argument, ceil_div


def divisors(builder: Builder) -> View:
    """Scratch for each output's sum of weights, over the stage's outputs."""
    shape = (builder.problem.batch, builder.problem.heads, *builder.outputs.size)
    return builder.scratch("divisors", shape).view(3)


def output_mask(builder: Builder, divisors: View) -> None:
    problem, mask = builder.problem, builder.view("output_mask").cropped(builder.outputs)
    blocks = ceil_div(problem.batch * prod(mask.size), THREADS)
    arguments = (divisors.image(), problem.batch, problem.heads, mask.image())
    builder.launch("output_mask", blocks, arguments)


def kernel_to_overwrite(builder: Builder, affinity: Affinity) -> tuple[View, bool]:
    """Where backward keeps K and then the slopes, and whether K must first be made. An affinity
    that is no exponential needs the divisors too, which no earlier stage leaves behind."""
    if "stored_kernel" not in builder.arrays:
        return builder.scratch("slopes", builder.arrays["grad_y"].shape).view(builder.rank), True
    return builder.view("stored_kernel"), affinity.needs_divisors


class AdaptStage:
    def __init__(self, builder: Builder) -> None:
        self.builder, problem = builder, builder.problem
        self.heads, self.affinity = problem.heads, Affinity(builder)
        geometry = problem.geometry
        self.geometry = geometry.neighbours() if self.affinity.keeps_absent else geometry
        self.band = Band.of(builder, self.geometry)
        guide = builder.view("guide")
        centers = builder.view("center") if problem.has_center else self.centers(guide)
        self.guide = self.affinity.guide(self.neighbours(guide), centers).cropped(self.band)

    def forward(self) -> None:
        builder = self.builder
        if prod(self.band.map.up) > 1 and not builder.stage.packing:
            builder.zero(builder.arrays["y"])  # fractional taps have no writer
        sums = divisors(builder) if builder.has("output_mask") else ABSENT
        self._launch("adapt", self.band.map, builder.view("y").stack(), sums.image())
        if sums.array:
            output_mask(builder, sums)

    def backward(self) -> None:
        builder, band = self.builder, self.band
        kernel, is_unmade = kernel_to_overwrite(builder, self.affinity)
        sums = divisors(builder) if self.affinity.needs_divisors else ABSENT
        if is_unmade:
            self._launch("adapt", band.map, kernel.stack(), sums.image())

        grad_guide, grad_centers = builder.from_zero("grad_guide"), builder.from_zero("grad_center")
        if not builder.problem.has_center:
            grad_centers = self.centers(grad_guide)
        tables = self.affinity.tables(self._tiling(band.map).tiles * WARPS)
        # K's last reader replaces it by the slopes, each thread its own taps.
        slopes = kernel if grad_guide.array or "logits" in builder.wanted else ABSENT
        self._launch(
            "adapt_grad_centers",
            band.map,
            kernel.stack(),
            sums.image(),
            builder.view("grad_y").stack(),
            slopes.stack(),
            grad_centers.cropped(band.outputs).image(),
            self.affinity.gradients(tables),
        )
        sum_parameter_gradients(builder, tables)
        grad_logits(builder, band.map, slopes)
        if grad_guide.array:
            result = self.neighbours(grad_guide).cropped(band.inputs).image()
            self._launch("adapt_grad_neighbours", band.map.adjoint(), slopes.stack(), result)

    def neighbours(self, guide: View) -> View:
        """By input position: a transposed tap that reads input `i` sees `i * up + pad - m * d`."""
        if not self.geometry.transposed:
            return guide
        axes = self.geometry.lifted().axes
        shifts = tuple([axis.pad - axis.middle * axis.dilation for axis in axes])
        return guide.sampled(self.band.map.up, shifts)

    def centers(self, guide: View) -> View:
        axes = self.geometry.centers((1,) * self.builder.rank).lifted().axes
        return guide.sampled(tuple([a.stride for a in axes]), tuple([-a.pad for a in axes]))

    def _tiling(self, mapping: Map) -> tiles.Tiling:
        builder = self.builder
        return tiles.choose(mapping, self.guide.channels, builder.real, builder.problem.masked)

    def _launch(self, name: str, mapping: Map, *arguments: Argument) -> None:
        tiling = self._tiling(mapping)
        self.builder.launch(
            name,
            tiling.tiles * self.heads,
            (tiling.cover.extent, self.heads, self.guide.argument(), *arguments),
            {**tiling.constants, **self.guide.constants},
            tiling.shared_bytes,
        )
