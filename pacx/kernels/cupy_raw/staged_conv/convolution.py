"""One stage as the staged convolutions see it: its sites, its channels and its tilings."""

from __future__ import annotations

from functools import cached_property
from math import gcd, prod

from pacx.kernels.cupy_raw.adapt_tiled.guide import TunedGuide
from pacx.kernels.cupy_raw.common.picture_tiles import ROW_ALIGNMENT
from pacx.kernels.cupy_raw.common.pictures import rounded_up
from pacx.kernels.cupy_raw.general.conv import operand_type
from pacx.kernels.cupy_raw.plan.arguments import lift
from pacx.kernels.cupy_raw.plan.builder import MAX_32_BIT_SIZE, Builder
from pacx.kernels.cupy_raw.plan.schedule import Constants, ceil_div
from pacx.kernels.cupy_raw.plan.variant import lacking
from pacx.kernels.cupy_raw.staged_conv import tilings
from pacx.kernels.cupy_raw.staged_conv.lattice import BY_ROWS, Access, Lattice
from pacx.kernels.cupy_raw.staged_conv.tilings import Layer, Tiling
from pacx.spec.geometry import BORDERS

PATCH_ROWS = 32  # no patch has more
# Blocks that are emptier than this lose to the general kernels, which fill theirs from the batch.
LEAST_FILL = {1: 0.5, 2: 0.125, 3: 0.125}  # by the number of axes
# Of the largest card of each kind. No device is asked, so that bits depend only on the kind.
MULTIPROCESSORS = {75: 72, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 170}


class Convolution:
    def __init__(self, builder: Builder) -> None:
        self.builder, problem = builder, builder.problem
        self.geometry, self.batch = problem.geometry, problem.batch
        # A border counts as part of x, which then needs no padding. Patches read it in place.
        self.is_bordered = problem.geometry.border != "absent"
        self.margin = lift(tuple([a.pad * self.is_bordered for a in self.geometry.axes]), 0)
        if self.is_bordered:
            whole = [a._replace(input=a.input + 2 * a.pad, pad=0) for a in self.geometry.axes]
            self.geometry = self.geometry._replace(axes=tuple(whole))
        packing, border = lift(builder.stage.packing, 1), BORDERS.index(self.geometry.border)
        self.index_map: Constants = {"PACKING": packing, "BORDER": border}
        self.groups, self.heads = problem.options.groups, problem.heads
        self.inputs = problem.in_channels // self.groups
        self.outputs = problem.out_channels // self.groups
        self.segment = gcd(self.inputs, problem.in_channels // self.heads)
        self.operand = operand_type(builder)
        # K is given, or comes from adapt_tiled's kernels, or else from kernel_to_planes.cu.
        self.is_given = "kernel" in builder.arrays
        is_tiled = not (self.is_given or lacking(TunedGuide.needs(builder)))
        self.guide = TunedGuide(builder) if is_tiled else None
        self.wants_kernel = bool(builder.wanted - {"x", "weight", "bias"})
        self.x = Access.to(builder, "x", self.segment, by_rows=not self.is_bordered)
        self.y = Access.to(builder, "y" if builder.is_forward else "grad_y", self.outputs)

        # (N, slices, rows, columns)
        depth, *axes = self.geometry.lifted().axes
        self.x_sites = (self.batch, depth.input, *[ceil_div(a.input, a.stride) for a in axes])
        self.y_sites = (self.batch, depth.output, *[ceil_div(a.output, a.up) for a in axes])
        taps = self.geometry.taps
        self.input_stride, self.output_stride = taps, self.inputs * taps
        if problem.options.transposed:
            self.input_stride, self.output_stride = self.outputs * taps, taps

    @property
    def is_plain(self) -> bool:
        """Whether K is a Gaussian of the guide alone, but for a normalisation."""
        extras = ("mask", "output_mask", "center", "logits", "spatial_sigma")
        is_gaussian = self.builder.problem.options.affinity == "gaussian"
        return is_gaussian and self.heads == 1 and not self.builder.has(*extras)

    def has_small_items(self) -> bool:
        """Kernels count within an item in 32 bits, and a patch may start far above it."""
        builder = self.builder
        *_, height, width = map(max, self.x_sites, self.y_sites)
        spans = [self.geometry.taps * height * rounded_up(width, ROW_ALIGNMENT)]
        spans += [4 * builder.arrays["weight"].size]
        down = self.geometry.lifted().axes[1]
        margin = PATCH_ROWS * down.dilation * down.stride * down.up
        for name, array in builder.arrays.items():
            if name.removeprefix("grad_") in ("x", "y", "guide", "mask", "kernel"):
                batch, *outer, rows, columns = array.shape
                items = min(batch, 8) if width <= 64 else 1  # that may share a block
                shape = (items, *outer, rows + margin * (min(rows, builder.rank) > 1), columns)
                spans.append(array._replace(shape=shape).span)
        return max(spans) <= MAX_32_BIT_SIZE

    def tilings(self) -> list[Tiling | None]:
        if self.builder.is_forward:
            return [self._forward]
        return [self._grad_input, self._grad_weight]

    def fills_tiles(self) -> bool:
        blocks = [(t.lattice.count(self.y_sites), t) for t in self.tilings() if t]
        stacks = self.batch * self.heads * self.y_sites[1] * self.geometry.taps
        return all(
            prod(self.y_sites) >= LEAST_FILL[self.builder.rank] * count * tiling.lattice.sites
            and max(count, stacks) * tiling.shares <= MAX_32_BIT_SIZE
            for count, tiling in blocks
        )

    def _layer(self, shortest_run: int = ROW_ALIGNMENT) -> Layer:
        target = self.builder.target
        runs = (self.x.shortest_run(self.inputs), self.y.shortest_run(self.outputs), shortest_run)
        lattices = list(Lattice.choices(self.geometry, max(runs)))
        width = max(self.x_sites[3], self.y_sites[3])
        # Where there are several, narrow items may lie side by side. The narrowest always do.
        alone = [lattice for lattice in lattices if lattice.items == 1]
        beside = [lattice for lattice in lattices if lattice.items > 1] * (self.batch > 1)
        usable = tuple(beside if beside and width <= 8 else alone + beside * (width <= 64))
        channels = (self.groups, self.heads, self.inputs, self.outputs)
        card = (target.shared_bytes, MULTIPROCESSORS.get(target.capability, 132))
        return Layer(usable, *channels, self.x, self.y, *card)

    @cached_property
    def _fused(self) -> Tiling | None:
        """Where the convolution can make its own K: a plain Gaussian whose sum needs no shift."""
        builder, problem, options = self.builder, self.builder.problem, self.builder.problem.options
        if not (self.guide and self.is_plain) or (options.transposed and options.normalize):
            return None
        guides = problem.guide_channels
        by_rows = not (options.transposed or self.is_bordered)
        guide = Access.to(builder, "guide", guides, by_rows)
        layer = self._layer(guide.shortest_run(guides))
        return tilings.choose(tilings.forward, layer, self.y_sites, guides, guide)

    @cached_property
    def _forward(self) -> Tiling | None:
        layer, fused = self._layer(), self._fused
        apart = tilings.choose(tilings.forward, layer, self.y_sites, 0, Access())
        if not (fused and apart):
            return fused or apart
        guides = self.builder.problem.guide_channels
        adapting = tilings.adapting(layer, self.y_sites, guides)
        clocks = [tiling.estimate(layer, self.y_sites)[0] for tiling in (fused, apart)]
        return fused if clocks[0] <= clocks[1] + adapting else apart

    @cached_property
    def _grad_input(self) -> Tiling | None:
        result = Access.to(self.builder, "grad_x", self.segment)
        grad_x = self.builder.arrays.get("grad_x")
        if self.is_bordered and grad_x and not grad_x.is_channels_last:
            result = result._replace(kind=BY_ROWS)  # of the scratch that takes its place
        options = (result, self.wants_kernel)
        return tilings.choose(tilings.grad_input, self._layer(), self.x_sites, *options)

    @cached_property
    def _grad_weight(self) -> Tiling | None:
        return tilings.choose(tilings.grad_weight, self._layer(), self.y_sites)
