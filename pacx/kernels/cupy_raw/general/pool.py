"""Plans the general launches of pooling. Smoothing a guide is pooling too, with no K."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.common import affinity
from pacx.kernels.cupy_raw.general import adapt, tiles
from pacx.kernels.cupy_raw.general.bands import Band, Map
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, View, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import WARPS


class Pooling:
    def __init__(self, builder: Builder) -> None:
        self.builder, problem = builder, builder.problem
        self.heads, self.channels = problem.heads, problem.in_channels // problem.heads
        self.band, self.kernel = Band.of(builder, problem.geometry), builder.view("kernel")
        self.x, self.mask = (builder.view(name).cropped(self.band.inputs) for name in ("x", "mask"))
        self.weight = builder.pooling_weight()

    @property
    def can_fuse(self) -> bool:
        """Whether `forward_from_guide` would compute each K only once."""
        tiling = self._tiling(self.band.map, self.channels)
        return tiling.one_chunk or self.channels <= tiling.planes

    def forward(self) -> None:
        y = self.builder.view("y").cropped(self.band.outputs)
        self._pool(self.band.map, affinity.mask_alone(self.mask), self.x, y)

    def forward_from_guide(self, stage: adapt.AdaptStage) -> None:
        builder = self.builder
        divisors = adapt.divisors(builder) if builder.has("output_mask") else ABSENT
        self._pool(self.band.map, stage.guide, self.x, builder.view("y"), divisors)
        if divisors.array:
            adapt.output_mask(builder, divisors)

    def backward(self) -> None:
        builder, band = self.builder, self.band
        grad_y = builder.view("grad_y").cropped(band.outputs)
        if "x" in builder.wanted:
            grad_x = builder.view("grad_x").cropped(band.inputs)
            self._pool(band.map.adjoint(), affinity.mask_alone(self.mask), grad_y, grad_x)
        if builder.wanted <= {"x"}:
            return

        tiling = self._tiling(band.map, self.channels)
        blocks, table = tiling.tiles * self.heads, None
        if "weight" in builder.wanted:
            table = builder.scratch("partials", (blocks * WARPS, prod(band.map.window)))
            if prod(band.map.up) > 1:
                builder.zero(table)  # a block writes only its phase's taps
        arguments = (
            tiling.cover.extent,
            self.heads,
            self.channels,
            self.x.image(),
            self.mask.image(),
            grad_y.image(),
            self.kernel.stack(),
            pointer(self.weight),
            builder.view("grad_kernel").stack(),
            partials(table),
        )
        flags = {"UNIFORM": not self.kernel.array, "WEIGHTED": bool(self.weight)}
        builder.launch(
            "pool_grad_kernel",
            blocks,
            arguments,
            {**tiling.constants, **flags},
            tiling.shared_bytes,
            Stored=self.x.dtype,
        )
        if table:
            builder.total(table, builder.arrays["grad_weight"])

    def _tiling(self, mapping: Map, channels: int) -> tiles.Tiling:
        return tiles.choose(mapping, channels, self.builder.real, bool(self.mask.array))

    def _pool(
        self,
        mapping: Map,
        guide: affinity.Guide,
        source: View,
        result: View,
        divisors: View = ABSENT,
    ) -> None:
        tiling = self._tiling(mapping, max(self.channels, guide.channels))
        is_guided = bool(guide.neighbours.array or guide.logits.array)
        arguments = (
            tiling.cover.extent,
            self.heads,
            self.channels,
            guide.argument(),
            self.kernel.stack(),
            pointer(self.weight),
            source.image(),
            result.image(),
            divisors.image(),
            "grad_x" in self.builder.stage.adds,
        )
        constants = {
            **tiling.constants,
            **guide.constants,
            "GUIDED": is_guided,
            "UNIFORM": not is_guided and not self.kernel.array,
            "WEIGHTED": bool(self.weight),
        }
        self.builder.launch(
            "pool",
            tiling.tiles * self.heads,
            arguments,
            constants,
            tiling.shared_bytes,
            Stored=source.dtype,
            Result=result.dtype,
        )
