"""A *stack* is the tiles of the same pixels in several planes, end to end in one longer tile.

Beside a stack, the arithmetic of tiles.py repeats a single tile for each plane. So
`fma(k, load_stack(k, x, pitch, 3), sums)` serves three channels with one `k`. A count of planes
must be a constant of the routine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.extending import intrinsic

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.simd.pointers import returns
from pacx.kernels.numba_cpu.simd.tiles import Tile, TileType, join, split
from pacx.kernels.numba_cpu.target import REGISTER_BYTES


def _places(builder: Builder, tile: Value, pitch: Value, stack: TileType) -> list[Value]:
    """Where each register of the stack lies."""
    lanes = tile.type.element.count
    return [
        builder.add(builder.mul(pitch, emit.index(plane)), emit.index(register * lanes))
        for plane in range(stack.registers // tile.type.count)
        for register in range(tile.type.count)
    ]


@returns(Tile, prefer_literal=True)
def repeated(typing: Any, tile: Type, planes: Type) -> Any:
    stack = TileType(tile.real, tile.registers * planes.literal_value)
    return stack(tile, planes), lambda context, builder, _, values: join(
        builder, split(context, builder, values[0], tile, stack)
    )


@returns(Tile, prefer_literal=True)
def load_stack(typing: Any, like: Type, first: Type, pitch: Type, planes: Type) -> Any:
    """A tile as long as `like` from each of so many planes."""
    stack = TileType(like.real, like.registers * planes.literal_value)

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
        places = _places(builder, values[0], values[2], stack)
        return join(builder, [emit.load(builder, values[1], place) for place in places])

    return stack(like, first, types.int64, planes), lower


@returns(Tile)
def next_stack(typing: Any, like: Type, first: Type, pitch: Type, before: Type) -> Any:
    """`load_stack`, given the stack that starts one element before it.

    A load that is not aligned takes two turns. AVX-512 can shift the registers instead.
    """

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
        places, length = _places(builder, values[0], values[2], before), like.registers
        if REGISTER_BYTES < 64:
            return join(builder, [emit.load(builder, values[1], place) for place in places])
        registers, shifted = split(context, builder, values[3], before, before), []
        lanes = registers[0].type.count
        for i, register in enumerate(registers):
            if (i + 1) % length:
                following = registers[i + 1]
            else:
                last = builder.gep(values[1], [builder.add(places[i], emit.index(lanes - 1))])
                following = emit.broadcast(builder, emit.read(builder, last), lanes)
            shifted.append(emit.shuffle(builder, register, following, range(1, lanes + 1)))
        return join(builder, shifted)

    return before(like, first, types.int64, before), lower


@intrinsic
def store_stack(typing: Any, like: Type, first: Type, pitch: Type, stack: Type) -> Any:
    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> None:
        for i, place in enumerate(_places(builder, values[0], values[2], stack)):
            emit.store(builder, values[1], place, builder.extract_value(values[3], i))

    return types.void(like, first, types.int64, stack), lower


@returns(Tile)
def plus_dot(typing: Any, tile: Type, left: Type, right: Type) -> Any:
    """`tile + sum(plane) left * right`, of two stacks."""

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
        sums = split(context, builder, values[0], tile, tile)
        for i in range(left.registers):
            a, b = (builder.extract_value(stack, i) for stack in values[1:])
            sums[i % len(sums)] = emit.fma(builder, a, b, sums[i % len(sums)])
        return join(builder, sums)

    return tile(tile, left, right), lower
