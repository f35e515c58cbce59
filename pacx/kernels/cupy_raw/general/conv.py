"""Plans the launches of dense convolution, and chooses the tiles of `product.cuh`."""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from pacx.kernels.cupy_raw.general.bands import Band, Cover, Map, phase_taps
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout, View, pointer
from pacx.kernels.cupy_raw.plan.builder import BUSY_BLOCKS, Builder
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, THREADS, WARP, WARPS, Argument, ceil_div
from pacx.kernels.cupy_raw.support.plan import grad_bias

# The most rows whose sums a thread's registers hold, by the factors' type.
MAX_HEIGHT = {"float16": 128, "bfloat16": 128, "tf32": 128, "float32": 64, "float64": 32}
INPUT_ROW_BYTES = 128  # of a column's factors, where the input's gradient is in registers too
PIECE_ELEMENTS = 16 * (WARP + 4)
MAX_COPY_ELEMENTS = 2**24  # in all the copies of the weight's gradient
# Tensor cores cut off each sum that they add to. One of this many terms drifts by under 1e-3.
MOST_TENSOR_TERMS = 2**17


def operand_type(builder: Builder) -> str:
    """What factors are rounded to. All but float32 and float64 multiply on tensor cores."""
    problem = builder.problem
    channels = max(problem.in_channels, problem.out_channels) // problem.options.groups
    if channels * problem.geometry.taps > MOST_TENSOR_TERMS:
        return builder.real
    ampere = builder.target.capability >= 80
    if builder.stored == "float32" and builder.target.allow_tf32 and ampere:
        return "tf32"
    return "float32" if builder.stored == "bfloat16" and not ampere else builder.stored


class Split(NamedTuple):
    """Channels in `pieces` of `length`, and that rounded up to a tile's `size`."""

    pieces: int
    length: int
    size: int

    @classmethod
    def of(cls, channels: int, most: int, unit: int) -> Split:
        pieces = ceil_div(channels, most)
        length = ceil_div(channels, pieces)
        return cls(pieces, length, ceil_div(length, unit) * unit)


class Dense:
    def __init__(self, builder: Builder) -> None:
        self.builder, problem = builder, builder.problem
        self.band = Band.of(builder, problem.geometry)
        self.groups, self.heads = problem.options.groups, problem.heads
        self.inputs = problem.in_channels // self.groups
        self.outputs = problem.out_channels // self.groups
        self.per_head = problem.in_channels // problem.heads
        self.segment = gcd(self.inputs, self.per_head)

        taps = problem.geometry.taps
        self.group_stride = self.inputs * self.outputs * taps
        self.output_stride, self.input_stride = self.inputs * taps, taps
        if problem.options.transposed:
            self.output_stride, self.input_stride = taps, self.outputs * taps

        self.operand = operand_type(builder)
        item, tensor_cores = ITEM_BYTES[self.operand], self.operand != builder.real
        row_unit, depth_unit = (16, 32 // item) if tensor_cores else (8, 16 // item)
        height = MAX_HEIGHT[self.operand]
        # With several heads, half the rows leave registers for each channel's own K.
        self.output_rows = Split.of(self.outputs, height // min(self.heads, 2), row_unit)
        self.input_rows = Split.of(self.segment, INPUT_ROW_BYTES // item, row_unit)
        self.input_slabs = Split.of(self.inputs, _depth(self.output_rows, item), depth_unit)
        self.output_slabs = Split.of(self.outputs, _depth(self.input_rows, item), depth_unit)

    def forward(self) -> None:
        band = self.band
        rows, slabs, cover = self.output_rows, self.input_slabs, _pixels(band.map)
        arguments = (
            cover.extent,
            *self._adapted(),
            pointer(self._by_output()),
            pointer(self.builder.arrays.get("bias")),
            self.builder.view("y").cropped(band.outputs).image(),
        )
        blocks = rows.pieces * self.groups * cover.phases * ceil_div(cover.tiles, THREADS)
        self._launch("conv", band.map, blocks, arguments, rows, slabs)

    def backward(self) -> None:
        builder, band = self.builder, self.band
        grad_x, grad_kernel = builder.view("grad_x"), builder.view("grad_kernel")
        grad_y = builder.view("grad_y").cropped(band.outputs)
        if "bias" in builder.wanted:
            grad_bias(builder, grad_y)
        if grad_x.array or grad_kernel.array:
            rows, slabs, adjoint = self.input_rows, self.output_slabs, band.map.adjoint()
            cover = _pixels(adjoint)
            arguments = (
                cover.extent,
                *self._adapted(),
                pointer(self._by_input()),
                grad_y.image(),
                grad_x.cropped(band.inputs).image(),
                grad_kernel.stack(),
                "grad_x" in builder.stage.adds,
            )
            blocks = self.heads * cover.phases * ceil_div(cover.tiles, THREADS)
            result = grad_x.dtype or self.builder.stored
            self._launch("conv_grad_input", adjoint, blocks, arguments, rows, slabs, Result=result)
        if "weight" in builder.wanted:
            self._grad_weight(grad_y)

    def _grad_weight(self, grad_y: View) -> None:
        band, result = self.band, self.builder.arrays["grad_weight"]
        rows, slabs, cover = self.output_rows, Split.of(self.inputs, WARP, 1), _pixels(band.map)
        column_tiles = ceil_div(prod(map(phase_taps, band.map.axes)) * slabs.pieces, WARPS)
        blocks = column_tiles * rows.pieces * self.groups * cover.phases
        most = min(ceil_div(BUSY_BLOCKS, blocks), ceil_div(MAX_COPY_ELEMENTS, result.size))
        steps = max(ceil_div(cover.tiles, most * WARP), min(ceil_div(cover.tiles, WARP), 8))
        splits = ceil_div(cover.tiles, steps * WARP)
        copies = self.builder.scratch("partials", (splits, result.size))
        if cover.phases < prod(band.map.up):
            self.builder.zero(copies)  # the taps of a phase with no output have no writer
        strides = (result.size, self.group_stride, self.output_stride, self.input_stride)
        arguments = (
            cover.extent,
            column_tiles,
            splits,
            steps,
            *self._adapted(),
            grad_y.image(),
            (copies.address(), *strides),
        )
        slabs = slabs._replace(size=WARP)  # here the depth is a pixel for each lane
        self._launch("conv_grad_weight", band.map, blocks * splits, arguments, rows, slabs)
        self.builder.total(copies, result)

    def _by_output(self) -> NamedLayout:
        sizes = (self.groups, self.outputs, self.inputs)
        strides = (self.outputs, self.group_stride, self.output_stride, self.input_stride)
        return self._pack(sizes, self.output_rows, self.input_slabs, strides)

    def _by_input(self) -> NamedLayout:
        sizes = (self.groups * self.inputs // self.segment, self.segment, self.outputs)
        strides = (self.inputs, self.group_stride, self.input_stride, self.output_stride)
        return self._pack(sizes, self.input_rows, self.output_slabs, strides)

    def _pack(
        self, sizes: tuple[int, ...], rows: Split, slabs: Split, strides: tuple[int, ...]
    ) -> NamedLayout:
        builder, taps = self.builder, self.builder.problem.geometry.taps
        tiles = (rows.pieces, slabs.pieces, rows.size, slabs.size)
        packed = builder.scratch("packed weight", (sizes[0], taps, *tiles), self.operand)
        shape = (*sizes, taps, *tiles, slabs.length, *strides)
        arguments = (shape, pointer(builder.arrays["weight"]), pointer(packed))
        blocks = ceil_div(packed.size, THREADS)
        builder.launch("pack_weight", blocks, arguments, Operand=self.operand)
        return packed

    def _adapted(self) -> tuple[Argument, Argument, Argument]:
        x, mask = (self.builder.view(name).cropped(self.band.inputs) for name in ("x", "mask"))
        return x.image(), mask.image(), self.builder.view("kernel").stack()

    def _launch(
        self,
        name: str,
        mapping: Map,
        blocks: int,
        arguments: tuple[Argument | int, ...],
        rows: Split,
        slabs: Split,
        **types: str,
    ) -> None:
        builder = self.builder
        line_bytes = (slabs.size * ITEM_BYTES[self.operand] // 16 | 1) * 16
        warp_bytes = max(WARP * line_bytes, PIECE_ELEMENTS * ITEM_BYTES[builder.real])
        constants = {
            **mapping.constants(),
            "GROUPS": self.groups,
            "INPUTS": self.inputs,
            "OUTPUTS": self.outputs,
            "PER_HEAD": self.per_head,
            "SEGMENT": self.segment,
            "ROW_TILES": rows.pieces,
            "HEIGHT": rows.size,
            "SLABS": slabs.pieces,
            "SLAB": slabs.length,
            "DEPTH": slabs.size,
            "WARP_BYTES": warp_bytes,
            "MANY_HEADS": self.heads > 1,
            "MASKED": builder.problem.masked,
        }
        shared_bytes = rows.size * line_bytes + WARPS * warp_bytes
        types |= {"Stored": builder.stored, "Operand": self.operand}
        builder.launch(name, blocks, arguments, constants, shared_bytes, THREADS, **types)


def _depth(rows: Split, item_bytes: int) -> int:
    """The most channels in a step: the next step's factors wait in registers, beside the sums."""
    return 32 if rows.size * item_bytes <= 128 or item_bytes == 2 else 16


def _pixels(mapping: Map) -> Cover:
    return mapping.cover(mapping.up, (1, 1, 1))
