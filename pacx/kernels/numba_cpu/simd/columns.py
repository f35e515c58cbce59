"""A column of pixels in registers, with their channels in the lanes, and its three products.

A column is `pixels` pixels, one from each of as many `Line`s, and `channels` of their channels.
Both numbers are constants of the routine. Lanes beyond the last channel are zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_model

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.simd.records import Record, word_count, word_offset
from pacx.kernels.numba_cpu.simd.tiles import TileModel, TileType, join, split
from pacx.kernels.numba_cpu.target import register_lanes

PLANE = 64  # the elements between the weights of one pixel of a column and those of the next
OVERRUN = 8  # of `put_dots`

_INT = types.int64
Registers = list[list[Value]]  # by pixel


class Line(Record):
    """A row of a picture, in bytes."""

    address: int
    step: int  # from pixel to pixel


class Visit(Record):
    """One column of one output's window."""

    output: int
    plane: int  # where its first line lies in the planes
    row: int  # and in their transpose
    sum: int  # where the output's sums lie


class ColumnType(TileType):
    def __init__(self, real: Type, pixels: int, channels: int) -> None:
        self.pixels, self.channels, self.lanes = (
            pixels,
            channels,
            register_lanes(real.bitwidth // 8),
        )
        self.starts = range(0, channels, self.lanes)  # each register's first channel
        super().__init__(real, pixels * len(self.starts))
        self.name = f"PacxColumn[{real}, {pixels}, {channels}]"

    def mask(self, start: int) -> Value:
        flags = [start + lane < self.channels for lane in range(self.lanes)]
        return None if all(flags) else ir.VectorType(ir.IntType(1), self.lanes)(flags)

    def load_pixel(self, builder: Builder, pointer: Value) -> list[Value]:
        return [emit.load(builder, pointer, emit.index(c), self.mask(c)) for c in self.starts]

    def split(self, builder: Builder, column: Value) -> Registers:
        size = len(self.starts)
        registers = [builder.extract_value(column, i) for i in range(self.registers)]
        return [registers[first : first + size] for first in range(0, self.registers, size)]


register_model(ColumnType)(TileModel)


def _join(builder: Builder, pixels: Registers) -> Value:
    return join(builder, [register for pixel in pixels for register in pixel])


def _pixel(builder: Builder, arguments: Sequence[Value], p: int) -> Value:
    """The address of a column's pixel, from `(like, lines, x, channel)`."""
    like, lines, x, channel = arguments[:4]
    words = [builder.gep(lines, [emit.index(p * word_count(Line) + word)]) for word in (0, 1)]
    address, step = (emit.read(builder, word) for word in words)
    first = builder.inttoptr(builder.add(address, builder.mul(x, step)), like.type)
    return builder.gep(first, [channel])


def _weight(builder: Builder, weights: Value, p: int, lanes: int) -> Value:
    weight = emit.read(builder, builder.gep(weights, [emit.index(p * PLANE)]))
    return emit.broadcast(builder, weight, lanes)


@intrinsic(prefer_literal=True)
def load_column(
    typing: Any, like: Type, lines: Type, x: Type, channel: Type, pixels: Type, channels: Type
) -> Any:
    """Pixel `x` of each line, from this channel on. The lines hold what `like` points to."""
    column = ColumnType(like.real, pixels.literal_value, channels.literal_value)

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        places = [_pixel(builder, arguments, p) for p in range(column.pixels)]
        return _join(builder, [column.load_pixel(builder, place) for place in places])

    return column(like, lines, _INT, _INT, pixels, channels), lower


@intrinsic
def store_column(typing: Any, like: Type, lines: Type, x: Type, channel: Type, column: Type) -> Any:
    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        for p, registers in enumerate(column.split(builder, arguments[4])):
            place = _pixel(builder, arguments, p)
            for start, register in zip(column.starts, registers, strict=True):
                emit.store(builder, place, emit.index(start), register, column.mask(start))

    return types.void(like, lines, _INT, _INT, column), lower


# The dot products of a column with a pixel take three steps, and pass tiles from one to the next.
# A loop that takes each step on a different pixel never waits for a result.


@intrinsic
def multiply(typing: Any, column: Type, pixel: Type) -> Any:
    """A register for each `p`, whose lanes add up to `sum(c) column[p, c] * pixel[c]`."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        own, products = column.load_pixel(builder, arguments[1]), []
        for registers in column.split(builder, arguments[0]):
            total = builder.fmul(registers[0], own[0])
            for pair in zip(registers[1:], own[1:], strict=True):
                total = emit.fma(builder, *pair, total)
            products.append(total)
        return join(builder, products)

    return TileType(column.real, column.pixels)(column, pixel), lower


@intrinsic
def fold(typing: Any, products: Type) -> Any:
    """Adds up the lanes within each 128 bits, where shuffles are quickest."""
    group = 128 // products.real.bitwidth

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        registers = split(context, builder, arguments[0], products, products)
        return join(builder, emit.sum_within_groups(builder, registers))

    return TileType(products.real, -(-products.registers // group))(products), lower


@intrinsic
def put_dots(typing: Any, to: Type, folded: Type, adds: Type) -> Any:
    """`to[p] (+)=` the dot product of pixel `p`. It also writes up to `OVERRUN` elements beyond."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        sums = emit.sum_groups(builder, split(context, builder, arguments[1], folded, folded))
        target, count = arguments[0], sums.type.count
        with builder.if_else(arguments[2]) as (adding, setting):
            with adding:
                total = builder.fadd(emit.read_raw(builder, target, count), sums)
                emit.store(builder, target, emit.index(0), total)
            with setting:
                emit.store(builder, target, emit.index(0), sums)

    return types.void(to, folded, types.boolean), lower


@intrinsic(prefer_literal=True)
def add_weighted_sums(
    typing: Any, sums: Type, column: Type, planes: Type, visits: Type, count: Type, skips: Type
) -> Any:
    """`sums[v.sum + c] += sum(p) planes[v.plane + p * PLANE] * column[p, c]` for so many visits.

    The visits take turns, so that no multiply-add waits for the one before it. Whole registers are
    written. If it `skips`, a weight of zero times any value is zero.
    """

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        def place(start: Value, visit: int, name: str) -> Value:
            word = emit.index(visit * word_count(Visit) + word_offset(Visit(), name))
            return builder.gep(start, [emit.read(builder, builder.gep(arguments[3], [word]))])

        weights = [place(arguments[2], visit, "plane") for visit in range(count.literal_value)]
        totals: Registers = [[] for _ in weights]
        for p, values in enumerate(column.split(builder, arguments[1])):
            totals = [
                _plus_multiple(
                    builder, total, _weight(builder, each, p, column.lanes), values, skips
                )
                for total, each in zip(totals, weights, strict=True)
            ]
        for visit, total in enumerate(totals):
            to = place(arguments[0], visit, "sum")
            for start, register in zip(map(emit.index, column.starts), total, strict=True):
                emit.store(
                    builder, to, start, builder.fadd(emit.load(builder, to, start), register)
                )

    return types.void(sums, column, planes, visits, count, skips), lower


def _plus_multiple(
    builder: Builder, totals: list[Value], weight: Value, values: list[Value], skips: Type
) -> list[Value]:
    if skips.literal_value:
        values = [emit.where(builder, weight, value, weight) for value in values]
    if not totals:
        return [builder.fmul(weight, value) for value in values]
    return [emit.fma(builder, weight, *each) for each in zip(values, totals, strict=True)]


@intrinsic(prefer_literal=True)
def plus_multiples(typing: Any, column: Type, pixel: Type, weights: Type, skips: Type) -> Any:
    """`column[p, c] + weights[p * PLANE] * pixel[c]`, which `skips` as above."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        own = column.load_pixel(builder, arguments[1])
        sums = [
            _plus_multiple(
                builder, totals, _weight(builder, arguments[2], p, column.lanes), own, skips
            )
            for p, totals in enumerate(column.split(builder, arguments[0]))
        ]
        return _join(builder, sums)

    return column(column, pixel, weights, skips), lower
