"""Plans the staged convolutions: dense, grouped, dilated, strided and transposed."""

from __future__ import annotations

from contextlib import nullcontext
from math import prod

from pacx.kernels.cupy_raw.common import affinity, picture_tiles
from pacx.kernels.cupy_raw.common.pictures import rounded_up
from pacx.kernels.cupy_raw.depthwise.plan import has_small_groups
from pacx.kernels.cupy_raw.general.conv import MAX_COPY_ELEMENTS, operand_type
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, NamedLayout, View, lift, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARP, Argument, Constants, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Needs, Variant, needs_float32
from pacx.kernels.cupy_raw.staged_conv import tilings
from pacx.kernels.cupy_raw.staged_conv.convolution import Convolution
from pacx.kernels.cupy_raw.staged_conv.lattice import FRAGMENT_CHANNELS, Access, Lattice
from pacx.kernels.cupy_raw.staged_conv.samples import SAMPLES
from pacx.kernels.cupy_raw.staged_conv.tilings import Tiling
from pacx.kernels.cupy_raw.support.plan import grad_bias
from pacx.spec.geometry import Axis, Shape

LARGEST_DILATION = 1024
LARGEST_WINDOW = 16  # the weight's gradient has a warp for each column of taps
MOST_GUIDES = 16  # channels, where each tap reads them from global memory
RUN_PRODUCTS = 4096  # in one sum on tensor cores, which then drifts by about 1e-4 at most
FEW_COPIES = 8  # of the weight's gradient: see sum_weight_copies.cu


def needs(builder: Builder) -> Needs:
    problem, geometry = builder.problem, builder.problem.geometry
    yield from needs_float32(builder, picture_tiles.OLDEST_CAPABILITY)
    yield operand_type(builder) != builder.real, "a half type, or TF32"
    axes = geometry.axes[-2:]
    if geometry.border != "absent":
        is_met = builder.rank == 2 and all(axis.pad < axis.input for axis in axes)
        yield is_met, "two axes that are longer than their border, or else a padded copy"
    yield max(geometry.window) <= LARGEST_WINDOW, f"a window of at most {LARGEST_WINDOW}"
    yield all(map(_serves_axis, axes)), "a stride of at most 4 and the window, with no dilation"
    head_channels = problem.in_channels // problem.heads
    yield problem.heads == 1 or head_channels >= 4, "4 channels a head or more"  # each reads K anew
    conv = Convolution(builder)
    # `depthwise` is far cheaper for those, even where K must first be stored.
    yield conv.is_given or not has_small_groups(problem), "larger groups, or else a stored K"
    if not (conv.is_given or conv.guide):
        is_plain = conv.is_plain and not (problem.options.normalize or "sigma" in builder.wanted)
        is_ordinary = not (geometry.transposed or conv.is_bordered)
        has_centers = all(axis.pad <= axis.middle * axis.dilation for axis in geometry.axes)
        is_met = is_plain and is_ordinary and has_centers and problem.guide_channels <= MOST_GUIDES
        yield is_met, "a plain Gaussian, or else a stored K"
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


class StagedConv(Convolution):
    """Its launches."""

    def forward(self) -> None:
        builder, tiling = self.builder, self._forward
        assert tiling
        is_fused, given = tiling is self._fused, builder.arrays.get("kernel")
        kernel = None if is_fused or given else self._kernel_planes()
        sides = (1, self.outputs, self.output_stride), self._input_side
        packed = self._pack(tiling, tilings.FORWARD_SLAB, *sides)
        arguments = [tiling.lattice.blocks(self.y_sites), *self._volumes("x", "mask")]
        arguments += [self._guide(), self._planes(kernel), self._given(given)]
        arguments += [packed, pointer(builder.arrays.get("bias")), *self._volumes("y")]
        constants = {
            "IS_GIVEN": self.is_given,
            "NORMALIZE": is_fused and builder.problem.options.normalize,
            "SCALED": is_fused and not affinity.has_moderate_sigma(builder),
        }
        grid = (tiling.lattice.count(self.y_sites), tiling.shares)
        self._launch("staged_conv", tiling, grid, arguments, constants)

    def _guide(self) -> Argument:
        """The `PlainGuide` of `plain_guide.cuh`."""
        neighbours = guide = self.builder.view("guide")
        if self.geometry.transposed and self.guide:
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
        kernel = self._kernel_planes()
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
        copies = result = builder.arrays["grad_kernel"] if self.is_given else self._slopes()
        if shares > 1:
            batch, *item = result.shape
            copies = builder.scratch("copies of grad_K", (shares * batch, *item))
            copies = copies._replace(strides=(prod(item), *result.strides[1:]))
        # Absent taps, and the padding of an output's row, have no writer. Only a K that no sum and
        # no caller reads may keep them unwritten.
        is_summed = shares > 1 and (self.is_given or self.is_bordered)
        if is_summed or (self.is_given and not builder.stage.packing):
            builder.zero(copies)
        self._launch_grad_input(kernel, copies)
        if shares > 1:
            builder.total(copies, result)
        if self.guide:
            self.guide.backward(result, by_input=not self.is_bordered, kernel=kernel)
        elif not self.is_given:
            pixels = prod(builder.view("guide").size[:2]) * result.shape[-1]
            threads = self.batch * pixels * ceil_div(builder.problem.guide_channels, 4)
            arguments = [self.y_sites, self._guide(), self._planes(result)]
            arguments += self._volumes("grad_guide")
            self._launch_small("plain_guide_grad", threads, arguments, result.dtype)

    def _slopes(self) -> NamedLayout:
        """bfloat16 has the range for slopes, unless they are yet to be added up or to cancel."""
        builder, guide, tiling = self.builder, self.guide, self._grad_input
        assert tiling
        is_final = not (guide and (guide.takes_plain_gradient or guide.needs_kernel_again))
        is_whole = (tiling.parts if builder.rank == 3 else tiling.shares) == 1
        dtype = "bfloat16" if is_final and is_whole and builder.stored == "bfloat16" else "float32"
        return self._stack("slopes", self.y_sites if self.is_bordered else self.x_sites, dtype)

    @property
    def _input_side(self) -> Shape:
        return self.inputs // self.segment, self.segment, self.input_stride

    def _launch_grad_input(self, kernel: NamedLayout, sums: NamedLayout | None) -> None:
        builder, tiling = self.builder, self._grad_input
        assert tiling
        sides = self._input_side, (1, self.outputs, self.output_stride)
        packed = self._pack(tiling, tiling.sizes["SLAB_VECTORS"], *sides)
        slopes, given = (None, sums) if self.is_given else (sums, None)
        arguments = [tiling.lattice.blocks(self.x_sites), *self._volumes("x", "mask")]
        arguments += [self._planes(kernel), packed, *self._volumes("grad_y")]
        constants = {
            "WANTS_X": "x" in builder.wanted,
            "WANTS_KERNEL": self.wants_kernel,
            "IS_GIVEN": self.is_given,
            "TIMES_KERNEL": not (self.is_given or (self.guide and self.guide.takes_plain_gradient)),
        }
        grid = (tiling.lattice.count(self.x_sites), self.heads * tiling.shares)
        dtype, grad_x = sums.dtype if sums else "float32", builder.arrays.get("grad_x")
        folding = grad_x and self.is_bordered and picture_tiles.folded_afterwards(builder, grad_x)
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
        planes = (self.batch * self.heads * self.y_sites[1], self.geometry.taps)
        shape = (*planes, sites[2], rounded_up(sites[3], picture_tiles.ROW_ALIGNMENT))
        return self.builder.scratch(name, shape, dtype)

    def _planes(self, stack: NamedLayout | None) -> Argument:
        """The `KernelPlanes` of `kernel_arrays.cuh`."""
        size = stack.shape[-2:] if stack else (0, 0)
        return (*pointer(stack), self.heads, self.y_sites[1], *size)

    def _given(self, array: NamedLayout | None) -> Argument:
        """And its `GivenTaps`."""
        stack = array.view(self.builder.rank).stack() if array else (0,) * 9
        return (*stack, *lift(self.geometry.input, 1)[1:], *lift(self.geometry.output, 1)[1:])

    def _kernel_planes(self) -> NamedLayout:
        """K by site, in x's dtype."""
        builder = self.builder
        if self.guide:
            return self.guide.adapt(builder.stored)
        kernel = self._stack("kernel", self.y_sites, builder.stored)
        sources = (self._given(builder.arrays.get("kernel")), self._guide())
        arguments = [self.x_sites, *sources, self._planes(kernel)]
        threads = kernel.size // self.geometry.taps
        self._launch_small("kernel_to_planes", threads, arguments, kernel.dtype)
        return kernel

    def _launch_small(self, name: str, threads: int, arguments: list[Argument], dtype: str) -> None:
        builder, guides = self.builder, self.builder.problem.guide_channels
        constants = {
            **Lattice(self.geometry.lifted().axes, builder.rank).constants(),
            **self.index_map,
            "GUIDES": 0 if self.is_given else guides,
            "GUIDE_ACCESS": Access.to(builder, "guide", guides).kind,
            "SCALED": not affinity.has_moderate_sigma(builder),
        }
        builder.launch(name, ceil_div(threads, THREADS), arguments, constants, Stored=dtype)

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
