"""Plans the staged convolutions: dense, grouped, dilated, strided and transposed."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cached_property
from math import gcd, prod

from pacx.kernels.cupy_raw.adapt_tiled.guide import TunedGuide
from pacx.kernels.cupy_raw.common import affinity
from pacx.kernels.cupy_raw.common.picture_tiles import ROW_ALIGNMENT, folded_afterwards
from pacx.kernels.cupy_raw.common.pictures import OLDEST_CAPABILITY, rounded_up
from pacx.kernels.cupy_raw.general.conv import MAX_COPY_ELEMENTS, operand_type
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, NamedLayout, View, lift, pointer
from pacx.kernels.cupy_raw.plan.builder import MAX_32_BIT_SIZE, Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARP, Argument, Constants, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Needs, Variant, needs_float32
from pacx.kernels.cupy_raw.staged_conv import tilings
from pacx.kernels.cupy_raw.staged_conv.lattice import BY_ROWS, FRAGMENT_CHANNELS, Access, Lattice
from pacx.kernels.cupy_raw.staged_conv.samples import SAMPLES
from pacx.kernels.cupy_raw.staged_conv.tilings import Layer, Tiling
from pacx.kernels.cupy_raw.support.plan import grad_bias
from pacx.spec.geometry import BORDERS, Axis, Shape

LARGEST_DILATION = 1024
LARGEST_WINDOW = 16  # the weight's gradient has a warp for each column of taps
RUN_PRODUCTS = 4096  # in one sum on tensor cores, which then drifts by about 1e-4 at most
FEW_COPIES = 8  # of the weight's gradient: see sum_weight_copies.cu
PATCH_ROWS = 32  # no patch has more
# Blocks that are emptier than this lose to the general kernels, which fill theirs from the batch.
LEAST_FILL = {1: 0.5, 2: 0.125, 3: 0.125}  # by the number of axes
# Of the largest card of each kind. No device is asked, so that bits depend only on the kind.
MULTIPROCESSORS = {75: 72, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 170}


def needs(builder: Builder) -> Needs:
    problem, geometry = builder.problem, builder.problem.geometry
    yield from needs_float32(builder, OLDEST_CAPABILITY)
    yield operand_type(builder) != builder.real, "a half type, or TF32"
    axes = geometry.axes[-2:]
    if geometry.border != "absent":
        is_met = builder.rank == 2 and all(axis.pad < axis.input for axis in axes)
        yield is_met, "two axes that are longer than their border, or else a padded copy"
    yield max(geometry.window) <= LARGEST_WINDOW, f"a window of at most {LARGEST_WINDOW}"
    yield all(map(_serves_axis, axes)), "a stride of at most 4 and the window, with no dilation"
    head_channels = problem.in_channels // problem.heads
    yield problem.heads == 1 or head_channels >= 4, "4 channels a head or more"  # each reads K anew
    if "kernel" not in builder.arrays:
        is_met = builder.rank == 2 and all(axis.stride == 1 for axis in axes)
        yield is_met, "two axes and no stride, or else a stored K"
        yield from TunedGuide.needs(builder)
    conv = StagedConv(builder)
    yield conv.has_small_items(), "items of at most 2^30 elements"
    yield all(conv.tilings()), "tiles that fit in shared memory"
    yield conv.fills_tiles(), "pictures that fill more of their tiles"


def _serves_axis(axis: Axis) -> bool:
    if axis.up * axis.stride > 1:
        return axis.up * axis.stride <= min(axis.window, 4) and axis.dilation == 1
    return max(axis.dilation, abs(axis.pad) // axis.window) <= LARGEST_DILATION


def plan(builder: Builder) -> None:
    conv = StagedConv(builder)
    (conv.forward if builder.is_forward else conv.backward)()


class StagedConv:
    def __init__(self, builder: Builder) -> None:
        """It launches nothing yet."""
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
        self.guide = None if "kernel" in builder.arrays else TunedGuide(builder)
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

    def forward(self) -> None:
        builder, tiling = self.builder, self._forward
        assert tiling
        is_fused = tiling is self._fused
        kernel = self.guide.adapt(builder.stored) if self.guide and not is_fused else None
        guide = self._staged_guide() if is_fused else _volume(ABSENT) * 2 + affinity.by_value(1)
        sides = (1, self.outputs, self.output_stride), self._input_side
        packed = self._pack(tiling, tilings.FORWARD_SLAB, *sides)
        arguments = [tiling.lattice.blocks(self.y_sites), *self._volumes("x", "mask"), guide]
        arguments += [self._planes(kernel), self._given(builder.arrays.get("kernel")), packed]
        arguments += [pointer(builder.arrays.get("bias")), *self._volumes("y")]
        constants = {
            "IS_GIVEN": not self.guide,
            "NORMALIZE": is_fused and builder.problem.options.normalize,
            "SCALED": is_fused and not affinity.has_moderate_sigma(builder),
        }
        grid = (tiling.lattice.count(self.y_sites), tiling.shares)
        self._launch("staged_conv", tiling, grid, arguments, constants)

    def _staged_guide(self) -> Argument:
        """The `StagedGuide` of `staged_gaussian.cuh`."""
        guide = self.builder.view("guide")
        neighbours = guide
        if self.geometry.transposed:
            # A tap that reads input i sees the guide at `2 * i + pad - middle`.
            lags = [axis.pad - axis.middle for axis in self.geometry.axes]
            neighbours = guide._replace(
                offset=lags[0] * guide.space[1] + lags[1] * guide.space[2],
                space=tuple([2 * stride for stride in guide.space]),
                size=lift(self.geometry.input, 1),
            )
        return *_volume(neighbours), *_volume(guide), *affinity.parameter(self.builder, "sigma")

    def backward(self) -> None:
        builder = self.builder
        kernel = self.guide.adapt(builder.stored) if self.guide else self._converted_kernel()
        if "weight" in builder.wanted:
            self._launch_grad_weight(kernel)
        elif "bias" in builder.wanted:
            grad_bias(builder, builder.view("grad_y"))
        if not self.wants_kernel:
            if "x" in builder.wanted:
                self._launch_grad_input(kernel, None)
            return

        assert self._grad_input
        shares = self._grad_input.shares
        copies = result = self._slopes(self.guide) if self.guide else builder.arrays["grad_kernel"]
        if shares > 1:
            batch, *item = result.shape
            copies = builder.scratch("copies of grad_K", (shares * batch, *item))
            copies = copies._replace(strides=(prod(item), *result.strides[1:]))
        # Absent taps have no writer, and only a K between two stages may keep them unwritten.
        if not self.guide and (shares > 1 or not builder.stage.packing):
            builder.zero(copies)
        self._launch_grad_input(kernel, copies)
        if shares > 1:
            builder.total(copies, result)
        if self.guide:
            self.guide.backward(result, by_input=not self.is_bordered, kernel=kernel)

    def _slopes(self, guide: TunedGuide) -> NamedLayout:
        """bfloat16 has the range for slopes, unless they are yet to be added up or to cancel."""
        assert self._grad_input
        is_final = not (guide.takes_plain_gradient or guide.needs_kernel_again)
        is_short = is_final and self._grad_input.shares == 1 and self.builder.stored == "bfloat16"
        sites = self.y_sites if self.is_bordered else self.x_sites
        return self._stack("slopes", sites, "bfloat16" if is_short else "float32")

    @property
    def _input_side(self) -> Shape:
        return self.inputs // self.segment, self.segment, self.input_stride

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
        extras = ("mask", "output_mask", "center", "logits", "spatial_sigma")
        is_plain = options.affinity == "gaussian" and self.heads == 1 and not builder.has(*extras)
        if not (self.guide and is_plain) or (options.transposed and options.normalize):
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

    def _launch_grad_input(self, kernel: NamedLayout, sums: NamedLayout | None) -> None:
        builder, tiling = self.builder, self._grad_input
        assert tiling
        sides = self._input_side, (1, self.outputs, self.output_stride)
        packed = self._pack(tiling, tiling.sizes["SLAB_VECTORS"], *sides)
        slopes, given = (sums, None) if self.guide else (None, sums)
        arguments = [tiling.lattice.blocks(self.x_sites), *self._volumes("x", "mask")]
        arguments += [self._planes(kernel), packed, *self._volumes("grad_y")]
        constants = {
            "WANTS_X": "x" in builder.wanted,
            "WANTS_KERNEL": self.wants_kernel,
            "IS_GIVEN": not self.guide,
            "TIMES_KERNEL": bool(self.guide and not self.guide.takes_plain_gradient),
        }
        grid = (tiling.lattice.count(self.x_sites), self.heads * tiling.shares)
        dtype, grad_x = sums.dtype if sums else "float32", builder.arrays.get("grad_x")
        folding = folded_afterwards(builder, grad_x) if grad_x and self.is_bordered else None
        with folding or nullcontext(grad_x) as result:
            arguments += [_volume(result.view(builder.rank) if result else ABSENT)]
            arguments += [self._planes(slopes) + self._given(given)]
            self._launch("staged_conv_grad_input", tiling, grid, arguments, constants, dtype)

    def _launch_grad_weight(self, kernel: NamedLayout) -> None:
        builder, tiling = self.builder, self._grad_weight
        assert tiling
        lattice, column_warps = tiling.lattice, tiling.sizes["COLUMN_WARPS"]
        pitch = rounded_up(self.outputs, FRAGMENT_CHANNELS)
        shape = (self.geometry.taps, self.groups, self.inputs, pitch)
        count = lattice.count(self.y_sites)
        most = min(count, ceil_div(MAX_COPY_ELEMENTS, column_warps * prod(shape)))
        places = self._layer().multiprocessors * tiling.resident(builder.target.shared_bytes)
        splits = _splits(tiling.apart, places, most)
        copies = builder.scratch("weight copies", (splits * column_warps, *shape))
        if bias := builder.arrays.get("grad_bias"):
            bias = builder.scratch("bias copies", (splits * lattice.axes[1].up, *bias.shape))
        sources = [*self._volumes("x", "mask"), self._planes(kernel), *self._volumes("grad_y")]
        grid, constants = (tiling.apart, splits), {"WANTS_BIAS": bool(bias)}

        # Tensor cores cut off each sum that they add to, so a huge batch goes in several runs.
        products = lattice.sites // (2 * self.y.length * column_warps)
        turns = count // splits  # each split has one more at most
        runs = min(ceil_div(turns * products, RUN_PRODUCTS), turns)
        for run in range(runs):
            span = [(count * run // runs,), (count * (run + 1) // runs,)]
            arguments = [lattice.blocks(self.y_sites), *span, *sources]
            arguments += [pointer(copies), pointer(bias)]
            self._launch("staged_conv_grad_weight", tiling, grid, arguments, constants)
            self._sum_copies(copies, add=run > 0)
            if bias:
                builder.total(bias, builder.arrays["grad_bias"])

    def _sum_copies(self, copies: NamedLayout, add: bool) -> None:
        count, taps, groups, inputs, pitch = copies.shape
        table = (copies.address(), count, taps, groups, inputs, self.outputs, pitch)
        result = pointer(self.builder.arrays["grad_weight"])
        warps = ceil_div(groups * inputs, 4) * pitch // FRAGMENT_CHANNELS
        are_few = count <= FEW_COPIES
        blocks = ceil_div(warps * WARP, THREADS) if are_few else warps * taps
        shared = 4 * THREADS  # a float for each
        arguments = (table, result, self.input_stride, self.output_stride, add)
        self.builder.launch("sum_weight_copies", blocks, arguments, {"FEW_COPIES": are_few}, shared)

    def _launch(
        self,
        name: str,
        tiling: Tiling,
        grid: Shape,
        arguments: list[Argument],
        constants: Constants,
        result: str = "float32",
    ) -> None:
        builder = self.builder
        common: Constants = {
            **tiling.constants(builder.target.shared_bytes),
            **self.index_map,
            "GROUPS": self.groups,
            "INPUTS": self.inputs,
            "OUTPUTS": self.outputs,
            "HEADS": self.heads,
            "SEGMENT": self.segment,
            "MASKED": builder.has("mask"),
            "MARGIN": self.margin,
        }
        types = {"Stored": builder.stored, "Operand": self.operand, "Result": result}
        every, threads = {**common, **constants}, tiling.warps * WARP
        builder.launch(name, grid, arguments, every, tiling.shared_bytes, threads, **types)

    def _volumes(self, *names: str) -> list[Argument]:
        return [_volume(self.builder.view(name)) for name in names]

    def _stack(self, name: str, sites: Shape, dtype: str) -> NamedLayout:
        batch, slices, rows, columns = sites
        plane = (self.geometry.taps, rows, rounded_up(columns, ROW_ALIGNMENT))
        return self.builder.scratch(name, (batch * self.heads * slices, *plane), dtype)

    def _planes(self, stack: NamedLayout | None) -> Argument:
        """The `KernelPlanes` of `kernel_arrays.cuh`."""
        size = stack.shape[-2:] if stack else (0, 0)
        return (*pointer(stack), self.heads, self.y_sites[1], *size)

    def _given(self, array: NamedLayout | None) -> Argument:
        """And its `GivenTaps`."""
        stack = array.view(self.builder.rank).stack() if array else (0,) * 9
        return (*stack, *lift(self.geometry.input, 1)[1:], *lift(self.geometry.output, 1)[1:])

    def _converted_kernel(self) -> NamedLayout:
        """A given K by site, in x's dtype."""
        builder = self.builder
        kernel = self._stack("kernel", self.y_sites, builder.stored)
        lattice = Lattice(self.geometry.lifted().axes, builder.rank)
        constants = {**lattice.constants(), **self.index_map}
        given = self._given(builder.arrays["kernel"])
        arguments = (self.batch, self.x_sites[1], given, self._planes(kernel))
        blocks = ceil_div(kernel.size // lattice.taps, THREADS)
        builder.launch("kernel_to_planes", blocks, arguments, constants, Stored=builder.stored)
        return kernel

    def _pack(self, tiling: Tiling, vectors: int, result: Shape, summed: Shape) -> Argument:
        """Each side of the product has runs of a group's channels: count, length and stride."""
        lattice, fragments = tiling.lattice, tiling.sizes["WARP_FRAGMENTS"]
        channel_warps, length = tiling.sizes["CHANNEL_WARPS"], self.y.length
        warps = rounded_up(ceil_div(result[1], fragments * FRAGMENT_CHANNELS), channel_warps)
        slabs = ceil_div(summed[1], vectors * length)
        windows = self.groups * result[0] * warps * summed[0] * lattice.axes[0].window
        tap_size = vectors * length * fragments * FRAGMENT_CHANNELS
        steps = windows * slabs * lattice.taps + 1  # a warp reads one tap beyond its last
        packed = self.builder.scratch("packed weight", (steps, tap_size), self.operand)

        last_vectors = rounded_up(summed[1], FRAGMENT_CHANNELS) // length - (slabs - 1) * vectors
        width = 1 if vectors % 2 else 2 if vectors * fragments % 4 else 4
        shape = (self.groups, self.inputs * self.outputs * self.geometry.taps)
        sides = (*result[:2], warps, result[2], *summed[:2], slabs, summed[2])
        packing = (*shape, *sides, fragments, vectors, last_vectors, width)
        arguments = (packing, pointer(self.builder.arrays["weight"]), pointer(packed))
        constants: Constants = {"WINDOW": lift(self.geometry.window, 1), "PHASES": lattice.phases}
        blocks = ceil_div((windows * slabs + 1) * tap_size, THREADS)
        self.builder.launch("pack_fragments", blocks, arguments, constants, Operand=self.operand)
        return pointer(packed)


def _volume(view: View) -> Argument:
    """The `Volume` of `lattice.cuh`."""
    strides, sizes = (view.item, view.channel, *view.space[1:]), view.size[1:]
    return (*pointer(view.array, view.offset), *strides, *sizes, view.space[0], view.size[0])


def _splits(blocks: int, places: int, most: int) -> int:
    """How many times to repeat `blocks`, so that they fill a card's places in few, full waves."""
    counts = [min(max(waves * places // blocks, 1), most) for waves in (1, 2, 3, 4)]
    return max(counts, key=lambda n: min(n * blocks / rounded_up(n * blocks, places), 0.95))


VARIANT = Variant("staged_conv", ("conv",), needs, plan, SAMPLES, takes_packed=True)
