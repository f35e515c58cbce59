"""The matrix product, with its sums held in a tile of registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.simd.pointers import PointerType
from pacx.kernels.numba_cpu.target import TILE_REGISTERS, TILE_ROWS


def _emit_block(
    builder: Builder, arguments: Sequence[Value], first: Value, height: int, registers: int
) -> None:
    """`height` rows of the product, from row `first` on."""
    c, c_pitch, a, a_pitch, a_step, b, b_pitch, _, depth, add = arguments
    kind = emit.register_type(c.type.pointee)
    columns = [emit.index(j * kind.count) for j in range(registers)]

    def rows_of(matrix: Value, pitch: Value) -> list[Value]:
        top = builder.gep(matrix, [builder.mul(first, pitch)])
        return [builder.gep(top, [builder.mul(emit.index(i), pitch)]) for i in range(height)]

    a_rows = rows_of(a, a_pitch)
    places = [(row, column) for row in rows_of(c, c_pitch) for column in columns]
    # The weights, or their gradient, are the operand that is too large to stay in the cache.
    is_weight_gradient, line = (
        registers != TILE_REGISTERS,
        emit.index(512 // emit.bits(kind.element)),
    )
    for place in places if is_weight_gradient else ():
        emit.prefetch(builder, *place)

    def step(k: Value, sums: Sequence[Value]) -> Sequence[Value]:
        b_row = builder.gep(b, [builder.mul(k, b_pitch)])
        b_values = [emit.load(builder, b_row, column) for column in columns]
        along, previous, updated = builder.mul(k, a_step), iter(sums), []
        if not is_weight_gradient:
            emit.prefetch(builder, a_rows[0], builder.add(along, line))
        for row in a_rows:
            factor = emit.broadcast(
                builder, emit.read(builder, builder.gep(row, [along])), kind.count
            )
            updated += [emit.fma(builder, factor, value, next(previous)) for value in b_values]
        return updated

    sums = emit.loop(builder, depth, [emit.constant(kind, 0)] * (height * registers), step)
    if isinstance(add.type, ir.PointerType):
        scales = [emit.load(builder, add, column) for column in columns]
        for place, total, scale in zip(places, sums, scales * height, strict=True):
            emit.store(builder, *place, emit.fma(builder, total, scale, emit.load(builder, *place)))
        return
    with builder.if_else(add) as (adding, overwriting):
        with adding:
            for place, total in zip(places, sums, strict=True):
                emit.store(builder, *place, builder.fadd(emit.load(builder, *place), total))
        with overwriting:
            for place, total in zip(places, sums, strict=True):
                emit.store(builder, *place, total)


def _multiplier(registers: int) -> Any:
    @intrinsic
    def multiply(
        typing: Any,
        c: Type,
        c_pitch: Type,
        a: Type,
        a_pitch: Type,
        a_step: Type,
        b: Type,
        b_pitch: Type,
        rows: Type,
        depth: Type,
        add: Type,
    ) -> Any:
        def lower(context: Any, builder: Builder, _: Any, arguments: Sequence[Value]) -> None:
            def block(height: int, _: Value, done: Sequence[Value]) -> Sequence[Value]:
                _emit_block(builder, arguments, done[0], height, registers)
                return [builder.add(done[0], emit.index(height))]

            # Whole register tiles, then ever lower ones for the rows that are left.
            done: Sequence[Value] = [emit.index(0)]
            for height in (TILE_ROWS >> shift for shift in range(TILE_ROWS.bit_length())):
                blocks = builder.sdiv(builder.sub(arguments[7], done[0]), emit.index(height))
                done = emit.loop(builder, blocks, done, partial(block, height))

        size, mode = types.int64, add if isinstance(add, PointerType) else types.boolean
        return types.void(c, size, a, size, size, b, size, size, size, mode), lower

    return multiply


# c[r * c_pitch + j] (+)= sum(k < depth) a[r * a_pitch + k * a_step] * b[k * b_pitch + j]
# for r < rows and the lanes j of a tile, of two registers, or of one. `add` says whether to
# add to c; or it points to lanes that multiply the sums, which are then added.
multiply_tile = _multiplier(TILE_REGISTERS)
multiply_pair = _multiplier(2)
multiply_single = _multiplier(1)
