"""Plans the tuned making of K from a guide, and its gradients, for any variant that needs them.

K and the slopes are stacks `(N * H, taps, rows, pitch)` with a place for each tap of each site. A
site is one output or, transposed, `up` x `up` of them: each tap is whole for just one of those.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.affinity import (
    FLAGS,
    Affinity,
    has_moderate_sigma,
    sum_parameter_gradients,
)
from pacx.kernels.cupy_raw.common.picture_tiles import INTERLEAVED, ROW_ALIGNMENT, Tiles
from pacx.kernels.cupy_raw.common.pictures import picture
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout
from pacx.kernels.cupy_raw.plan.builder import Builder, PlanError
from pacx.kernels.cupy_raw.plan.schedule import (
    THREADS,
    WARP,
    Argument,
    Constants,
    Triple,
    ceil_div,
)
from pacx.kernels.cupy_raw.plan.variant import Needs
from pacx.spec.geometry import Axis, Border, Geometry, Shape

LARGEST_WINDOW = 13  # a thread keeps all the taps of at least one site in registers
TAP_REGISTERS = 100  # of a thread
# A guide with so many channels is worth spreading over so many blocks, even in smaller tiles.
MANY_CHANNELS, ENOUGH_BLOCKS = 64, 128
NO_GUIDE: Argument = (0,) * 58


class GuideBlock(NamedTuple):
    """A `GuideTile` of `guide_tile.cuh`."""

    width: int
    strips: int
    sites: int  # of a thread
    depth: int = 1  # channels in a step
    pitch: int = 1
    shared_bytes: int = 0

    @property
    def threads(self) -> int:
        return self.width * self.strips


class TunedGuide:
    @staticmethod
    def needs(builder: Builder) -> Needs:
        problem, geometry = builder.problem, builder.problem.geometry
        yield problem.guide_channels > 0, "a guide"
        yield from picture_tiles.needs(builder, LARGEST_WINDOW)
        steps = {(axis.up, axis.dilation if axis.up > 1 else 1) for axis in geometry.axes}
        yield steps in ({(1, 1)}, {(2, 1)}), "a transposed stride of 1, or of 2 with no dilation"
        yield _pairs_lie_in_guide(geometry), 'at most "same" padding'
        yield not (problem.has_logits and geometry.transposed), "no transposition, with logits"
        if "logits" in builder.wanted:
            shape = (problem.batch, problem.heads, *geometry.window, *geometry.output)
            yield builder.arrays["grad_logits"].shape == shape, "logits for each head and output"
        if problem.heads > 1 and builder.has("output_mask"):
            is_weighed = problem.options.normalize and problem.options.affinity == "inverse_power"
            yield not (problem.has_logits or is_weighed), "heads that share their output mask"

    def __init__(self, builder: Builder) -> None:
        """It launches nothing yet."""
        self.builder, problem = builder, builder.problem
        self.geometry, self.affinity = problem.geometry, Affinity(builder)
        self.up, self.channels = self.geometry.axes[0].up, problem.guide_channels // problem.heads
        self.sites = tuple([ceil_div(size, self.up) for size in self.geometry.output])
        # Absent taps that keep their affinity are those of a border of zeros.
        self.border: Border = self.geometry.border
        if self.border == "absent" and self.affinity.keeps_absent and not self.geometry.transposed:
            self.border = "zeros"
        # Whether `backward` takes the gradient of K, and not its product with K.
        self.takes_plain_gradient = any(self.affinity.kind.weight)
        guide = builder.arrays["guide"]
        self.access = self._access(guide) & self._access(builder.arrays.get("center", guide))

    def stack(self, name: str, dtype: str, by_input: bool = False) -> NamedLayout:
        """Scratch memory for K or the slopes. `by_input`, a tap lies at the input that it reads."""
        problem, (rows, columns) = self.builder.problem, self.sites
        if by_input:
            rows, columns = self.geometry.input
        # With "shift", a stack's size sets the order of its taps, unless it is the stage's own.
        if self.border != "shift" or self.builder.stage.kind == "fused":
            columns = pictures.rounded_up(columns, ROW_ALIGNMENT)
        shape = (problem.batch * problem.heads, self.geometry.taps, rows, columns)
        return self.builder.scratch(name, shape, dtype)

    def adapt(self, dtype: str) -> NamedLayout:
        """K, which is zero at absent and masked taps, and beyond the outputs."""
        kernel = self.stack("kernel", dtype)
        self.adapt_into(kernel)
        return kernel

    def adapt_into(self, kernel: NamedLayout) -> None:
        """It also writes the output mask, if that is wanted."""
        # Vectors of each center's channels leave no room for more taps.
        registers = TAP_REGISTERS if self.access == INTERLEAVED else self._tap_registers
        block = self._block(self.sites, registers)
        self._launch("adapt_tiled", block, self.sites, [self.taps(kernel)], {}, Result=kernel.dtype)

    def backward(
        self, slopes: NamedLayout, by_input: bool = False, kernel: NamedLayout | None = None
    ) -> None:
        """Writes the wanted gradients of all that K is made from.

        At present taps `slopes` holds `K * grad_K`, or grad_K if `takes_plain_gradient`. It is
        overwritten. Without `kernel`, the former are already those of `adapt_tiled_slopes.cu`.
        """
        if self.takes_plain_gradient or (kernel and self.needs_kernel_again):
            times_kernel = not self.takes_plain_gradient
            self.make_slopes(slopes, slopes, kernel, times_kernel, by_input)
        self.gather(slopes, by_input)

    def pull_back(self, kernel: NamedLayout, write: Callable[[NamedLayout, bool], None]) -> None:
        """`backward`, after `write(stack, times_kernel)` has put the gradient of K in a stack."""
        if self.needs_kernel_again:
            slopes = self.stack("slopes", "float32")
            write(slopes, False)
            self.make_slopes(slopes, slopes, kernel)
            self.gather(slopes)
        else:  # K's last reader replaces it by the slopes
            write(kernel, not self.takes_plain_gradient)
            self.backward(kernel)

    @property
    def needs_kernel_again(self) -> bool:
        """Whether `backward` reads K, to finish what `K * grad_K` began."""
        is_final = not (self.builder.problem.options.normalize or "logits" in self.builder.wanted)
        return not (is_final or self.takes_plain_gradient)

    def make_slopes(
        self,
        grads: NamedLayout,
        slopes: NamedLayout,
        kernel: NamedLayout | None,
        times_kernel: bool = False,
        by_input: bool = False,
    ) -> None:
        """From K's gradient, with the gradients of the logits and of the weight's parameters."""
        kernel = None if self.takes_plain_gradient else kernel
        if kernel:
            width = picture_tiles.tile_width(self.sites[1], 1)
            block = GuideBlock(width, THREADS // width, 1)
        else:
            block = self._block(self.sites, TAP_REGISTERS)
        tables = self._tables(block, self.sites, self.affinity.kind.weight)
        stacks = (kernel, grads, slopes, self.builder.arrays.get("grad_logits"))
        self._launch(
            "adapt_tiled_slopes",
            block,
            self.sites,
            [*map(self.taps, stacks), self.affinity.gradients(tables)],
            {"TIMES_KERNEL": times_kernel, "BY_INPUT": by_input},
            Stored=slopes.dtype,
            Operand=kernel.dtype if kernel else "float32",
        )
        sum_parameter_gradients(self.builder, tables)

    def gather(self, slopes: NamedLayout, by_input: bool = False) -> None:
        """From the slopes to the gradients of the guide, the center, the sigmas and the scale."""
        builder, geometry, term = self.builder, self.geometry, self.affinity.kind.term
        has_center, result = builder.problem.has_center, builder.arrays.get("grad_guide")
        wants_parameters = not builder.wanted.isdisjoint((term, "spatial_sigma"))
        if has_center and (wants_parameters or "center" in builder.wanted):
            area = (self._first_outputs, geometry.output)
            self._gather(slopes, by_input, builder.arrays.get("grad_center"), *area, True, False)
        if not (result or (wants_parameters and not has_center)):
            return
        first, size = (0, 0), builder.arrays["guide"].shape[2:]
        # In a border of zeros there is no gradient, but each pair there is half of its own term.
        counts_zeros = self.border == "zeros" and term in builder.wanted and not has_center
        with ExitStack() as later:
            if counts_zeros or self.border not in ("absent", "zeros"):
                first = (-geometry.axes[0].pad, -geometry.axes[1].pad)
                size = tuple([axis.input + 2 * axis.pad for axis in geometry.axes])
                if result:
                    result = later.enter_context(picture_tiles.folded_afterwards(builder, result))
            self._gather(slopes, by_input, result, first, size, not has_center, True)

    def taps(self, stack: NamedLayout | None) -> Argument:
        return pictures.taps(stack, self.geometry.window, self.builder.problem.heads)

    @cached_property
    def argument(self) -> Argument:
        """The `TiledGuide` of `output_taps.cuh`."""
        arrays, geometry = self.builder.arrays, self.geometry
        first_inputs = [_lag(axis) if geometry.transposed else 0 for axis in geometry.axes]
        return (
            *[field for name in ("guide", "center", "mask") for field in picture(arrays.get(name))],
            *self.taps(arrays.get("logits"))[:-2],
            *geometry.output,  # which may all share their logits
            *picture(arrays.get("output_mask")),
            *self.affinity.parameters(),
            self.channels,
            *(*self._first_outputs, *geometry.output, *first_inputs, *geometry.input),
        )

    def constants(self, block: GuideBlock) -> dict[str, int | Triple]:
        """Those of `guide_tile.cuh` and its headers."""
        builder, problem = self.builder, self.builder.problem
        return {
            **picture_tiles.constants(self.geometry, self.border, problem.masked),
            **self.affinity.constants(),
            "TILE_WIDTH": block.width,
            "PRIVATE_STACKS": builder.stage.kind == "fused",
            "UP": self.up,
            "PHASE": (0, *[axis.pad % self.up for axis in self.geometry.axes]),
            "CENTERED": problem.has_center,
            "SCALED": not has_moderate_sigma(builder),
            "GUIDE_ACCESS": self.access,
            "GUIDE_DEPTH": block.depth,
            "GUIDE_PITCH": block.pitch,
            "OUTPUT_MASK": builder.has("output_mask"),
        }

    def fitted(self, block: GuideBlock, room: int) -> GuideBlock | None:
        """The block with the most channels in a step whose ring fits so many bytes."""
        down, across = self.geometry.axes
        rows, width = block.strips * block.sites * self.up, block.width * self.up
        columns = width + (across.window - 1) * min(across.dilation, block.width)
        pitch = picture_tiles.patch_pitch("float32", self.access, columns, block.width, block.sites)
        patches = [(rows + down.window - 1, pitch)]
        patches += [(rows, width)] * self.builder.problem.has_center
        for depth in (8, 4) if self.access == INTERLEAVED else (8, 4, 2, 1):
            depth = min(depth, self.channels)
            size = 2 * sum(
                picture_tiles.patch_bytes("float32", self.access, depth, *each) for each in patches
            )
            if size <= room:
                return block._replace(depth=depth, pitch=pitch, shared_bytes=size)
        return None

    @property
    def _first_outputs(self) -> Shape:
        return tuple([0 if self.geometry.transposed else -_lag(a) for a in self.geometry.axes])

    @property
    def _tap_registers(self) -> int:
        """A product has one instruction a term, so it is bound by its loads unless more sites
        share them."""
        problem = self.builder.problem
        is_lean = problem.options.affinity == "dot_product" and not problem.masked
        return TAP_REGISTERS * (2 if is_lean and not problem.has_logits else 1)

    def _access(self, array: NamedLayout) -> int:
        return pictures.access(self.builder, array, heads=self.builder.problem.heads)

    def _block(self, sites: Shape, registers: int) -> GuideBlock:
        """A thread takes as many sites as its registers hold, since they share its loads."""
        width = picture_tiles.tile_width(sites[1], self.geometry.axes[1].dilation)
        if self.geometry.taps > TAP_REGISTERS:
            width = min(width, WARP // 2)  # so that a warp has two strips, to share their loads
        most = min(registers // self.geometry.taps, 4) // self.up
        for count in (4, 2, 1):
            strips = min(THREADS // width, min(width, 16) // count)
            block = GuideBlock(width, strips, count)
            is_sparse = self._tiles(block, sites).grid[0] < ENOUGH_BLOCKS
            is_thin = block.threads < WARP or (is_sparse and self.channels >= MANY_CHANNELS)
            if count > 1 and (count > most or is_thin):
                continue
            room = picture_tiles.shared_room(self.builder, max(block.threads, 2 * WARP))
            whole = self.builder.target.shared_bytes
            if fitted := self.fitted(block, room) or self.fitted(block, whole):
                return fitted
        raise PlanError("it needs a patch of the guide that fits in shared memory")

    def _tiles(self, block: GuideBlock, sites: Shape) -> Tiles:
        return Tiles.over(self.builder, sites, block.strips * block.sites, block.width)

    def _tables(
        self, block: GuideBlock, sites: Shape, names: tuple[str, ...]
    ) -> dict[str, NamedLayout]:
        return self.affinity.tables(self._tiles(block, sites).tiles * block.threads // WARP, names)

    def _gather(
        self,
        slopes: NamedLayout,
        by_input: bool,
        result: NamedLayout | None,
        first: Shape,
        size: Shape,
        as_center: bool,
        as_neighbour: bool,
    ) -> None:
        """For the pixels of the guide from `first` on, in one role or in both."""
        sites = tuple([ceil_div(length, self.up) for length in size])
        sides = 2 if self.builder.problem.options.flag("asymmetric") else 1
        block, term = self._block(sites, self._tap_registers // sides), self.affinity.kind.term
        tables = self._tables(block, sites, (term, "spatial_sigma") if as_center else ())
        is_wide = result is not None and self.access == self._access(result) == INTERLEAVED
        constants = {
            "AS_CENTER": as_center,
            "AS_NEIGHBOUR": as_neighbour,
            "BY_INPUT": by_input,
            "WIDE_RESULT": is_wide,
            "GRAD_TERM": term in tables,
        }
        arguments = [self.taps(slopes), first[:1], first[1:], picture(result)]
        arguments.append(self.affinity.gradients(tables))
        self._launch("adapt_tiled_grad", block, sites, arguments, constants, Stored=slopes.dtype)
        sum_parameter_gradients(self.builder, tables)

    def _launch(
        self,
        name: str,
        block: GuideBlock,
        sites: Shape,
        arguments: list[Argument],
        constants: Constants,
        **types: str,
    ) -> None:
        tiles, shared = self._tiles(block, sites), block.shared_bytes
        sizes = {"THREAD_SITES": block.sites, "SHARED_BYTES": shared}
        every = {**self.constants(block), **sizes, **constants}
        arguments = [tiles, self.argument, *arguments]
        self.builder.launch(name, tiles.grid, arguments, every, shared, block.threads, **types)


def unguided_constants() -> dict[str, int | Triple]:
    """For a kernel that includes `guide_tile.cuh`, but is given its K."""
    flags = dict.fromkeys((*FLAGS, "CENTERED", "SCALED", "OUTPUT_MASK", "GUIDE_ACCESS"), 0)
    return {"UP": 1, "PHASE": (0, 0, 0), "GUIDE_DEPTH": 1, "GUIDE_PITCH": 1, **flags}


def _lag(axis: Axis) -> int:
    """The padding beyond "same"."""
    return axis.pad - axis.middle * axis.dilation


def _pairs_lie_in_guide(geometry: Geometry) -> bool:
    """Whether every output, and every input, is a pixel of the guide."""
    sign = 1 if geometry.transposed else -1
    return all(sign * _lag(axis) >= 0 for axis in geometry.axes)
