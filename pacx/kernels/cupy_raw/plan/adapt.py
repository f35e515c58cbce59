"""Plans the launches of the guide stage: from the guide to K, and back."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.plan import affinity, tiles
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, Layout, View, partials, pointer
from pacx.kernels.cupy_raw.plan.bands import Band, Map, whole
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.pool import Pooling
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARPS, Argument, ceil_div


class GuideStage:
    """Views of K and of its gradient span a band. All others span the whole call."""

    def __init__(self, builder: Builder) -> None:
        self.builder, problem = builder, builder.problem
        options, geometry = problem.options, problem.geometry
        self.heads = problem.heads
        self.numbers = {numbers.name: numbers for numbers in options.numbers}
        self.gaussian = options.affinity == "gaussian"

        # With no divisor, adapting_kernel returns absent taps too, fractional ones included.
        keep_absent = options.operator == "kernel" and not problem.has_divisor
        self.geometry = geometry.neighbours() if keep_absent else geometry
        self.map = Map.of(self.geometry, problem.batch)

        guide = builder.view("guide")
        self.smoothing, centres = self._smoothing(), self.centres(guide)
        if self.smoothing:
            batch = builder.arrays["guide"].shape[0]
            centres = self._per_output("centres", batch, problem.guide_channels).view(builder.rank)
            self.smoothing.forward(self._smoothing_band(batch), ABSENT, centres)

        spatial = "spatial_sigma" in builder.arrays or "spatial_sigma" in self.numbers
        flags = (self.gaussian, spatial, options.asymmetric, options.normalize, keep_absent)
        self.guide = affinity.Guide(
            self.neighbours(guide),
            centres,
            builder.view("mask"),
            tuple([field for name in affinity.PARAMETERS for field in self._parameter(name)]),
            problem.guide_channels // problem.heads,
            dict(zip(affinity.FLAGS, flags, strict=True)),
        )

    def divisors(self) -> View:
        array = self._per_output("divisors", self.builder.problem.batch, self.heads)
        return array.view(self.builder.rank)

    def forward(self, band: Band, kernel: View, divisors: View) -> None:
        self._launch("adapt", band, kernel.stack(), divisors.cropped(band.outputs).image())

    def output_mask(self, divisors: View) -> None:
        batch, pixels = self.builder.problem.batch, prod(self.geometry.output)
        mask = pointer(self.builder.arrays["output_mask"])
        arguments = (pointer(divisors.array), batch, self.heads, pixels, mask)
        self.builder.launch("output_mask", ceil_div(batch * pixels, THREADS), arguments)

    def begin_backward(self, grad_guide: View) -> View:
        """Where the centres' gradient is to be gathered."""
        if not self.smoothing or not (grad_guide.array or "grad_smoothing" in self.builder.arrays):
            return self.centres(grad_guide)
        problem = self.builder.problem
        array = self._per_output("grad_centres", problem.batch, problem.guide_channels)
        self.builder.zero(array)
        return array.view(self.builder.rank)

    def backward(
        self,
        band: Band,
        kernel: View,
        divisors: View,
        grad_kernel: View,
        slope: View,
        grad_centres: View,
        grad_guide: View,
    ) -> None:
        """Adds to `grad_centres`, to `grad_guide` and to the parameters' gradients."""
        builder, heads = self.builder, self.heads
        rows = self._tiling(band.map).tiles * WARPS
        columns = (builder.problem.guide_channels, 3 * heads, heads, heads)
        tables = {
            name: builder.scratch(f"{name} partials", (rows, count))
            for name, count in zip(affinity.PARAMETERS, columns, strict=True)
            if f"grad_{name}" in builder.arrays
        }
        self._launch(
            "adapt_grad_centres",
            band,
            kernel.stack(),
            divisors.cropped(band.outputs).image(),
            grad_kernel.stack(),
            (slope if grad_guide.array else ABSENT).stack(),
            grad_centres.cropped(band.outputs).image(),
            tuple([field for name in affinity.PARAMETERS for field in partials(tables.get(name))]),
        )
        for name, table in tables.items():
            result = builder.arrays[f"grad_{name}"]
            if name == "spatial_sigma" and result.size > 1:
                builder.total(table, result, pitch=3, first=3 - builder.rank)
            else:
                builder.total(table, result)
        if grad_guide.array:
            grad_neighbours = self.neighbours(grad_guide).cropped(band.inputs)
            adjoint = band._replace(map=band.map.adjoint())
            self._launch("adapt_grad_neighbours", adjoint, slope.stack(), grad_neighbours.image())

    def finish_backward(self, grad_centres: View, grad_guide: View) -> None:
        if self.smoothing and grad_centres.array:
            band = self._smoothing_band(self.builder.problem.batch)
            grad_filter = self.builder.arrays.get("grad_smoothing")
            self.smoothing.backward(
                band, ABSENT, grad_centres, grad_guide, ABSENT, grad_filter, add=True
            )

    def _tiling(self, mapping: Map) -> tiles.Tiling:
        builder = self.builder
        return tiles.choose(mapping, self.guide.channels, builder.real, builder.problem.masked)

    def _launch(self, name: str, band: Band, *arguments: Argument) -> None:
        tiling = self._tiling(band.map)
        self.builder.launch(
            name,
            tiling.tiles * self.heads,
            (tiling.cover.extent, self.heads, self.guide.cropped(band).argument(), *arguments),
            {**tiling.constants, **self.guide.constants},
            tiling.shared_bytes,
        )

    def _per_output(self, name: str, batch: int, channels: int) -> Layout:
        return self.builder.scratch(name, (batch, channels, *self.geometry.output))

    def neighbours(self, guide: View) -> View:
        """By input position: a transposed tap that reads input `i` sees `i * up + pad - m * d`."""
        if not self.geometry.transposed:
            return guide
        shifts = tuple([axis.pad - axis.middle * axis.dilation for axis in self.map.axes])
        return guide.sampled(self.map.up, shifts).cropped(whole(self.map).inputs)

    def centres(self, guide: View) -> View:
        axes = self.geometry.centres((1,) * self.builder.rank).lifted().axes
        return guide.sampled(tuple([a.stride for a in axes]), tuple([-a.pad for a in axes]))

    def _array(self, name: str) -> Layout | None:
        if name in self.numbers:
            return self.builder.put_numbers(name, self.numbers[name].values)
        return self.builder.arrays.get(name)

    def _parameter(self, name: str) -> Argument:
        if name in self.numbers and len(self.numbers[name].values) == 1:
            return affinity.by_value(self.numbers[name].values[0])
        array = self._array(name)
        if array is None:
            return affinity.by_value(1)
        if array.size == 1:
            return (array.address(), 0, 0.0)
        # Kernels index spatial_sigma by lifted axis, and never read the added ones.
        return (array.address(self.builder.rank - 3 if name == "spatial_sigma" else 0), 1, 0.0)

    def _smoothing(self) -> Pooling | None:
        weight, channels = self._array("smoothing"), self.builder.problem.guide_channels
        guide = self.builder.view("guide")
        return Pooling(self.builder, 1, channels, guide, ABSENT, weight) if weight else None

    def _smoothing_band(self, batch: int) -> Band:
        source = self.numbers.get("smoothing") or self.builder.arrays["smoothing"]
        return whole(Map.of(self.geometry.centres(source.shape), batch))
