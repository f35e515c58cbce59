"""The `Tile`: a few vector registers of neighbouring pixels, with arithmetic lane by lane.

`+ - * /` and the functions here take tiles, or numbers that stand for every lane.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.target import CACHE_LINE, TILE_REGISTERS, tile_lanes

Tile = Any


class TileType(types.Type):
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        super().__init__(name=f"PacxTile({dtype})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        register = emit.register_type(manager.lookup(tile.dtype).get_value_type())
        super().__init__(manager, tile, ir.ArrayType(register, TILE_REGISTERS))


def _join(builder: Builder, registers: Sequence[Value]) -> Value:
    tile = ir.Constant(ir.ArrayType(registers[0].type, len(registers)), ir.Undefined)
    for position, register in enumerate(registers):
        tile = builder.insert_value(tile, register, position)
    return tile


def _split(context: Any, builder: Builder, value: Value, kind: Type, dtype: Type) -> list[Value]:
    if isinstance(kind, TileType):
        return [builder.extract_value(value, position) for position in range(TILE_REGISTERS)]
    scalar = context.cast(builder, value, kind, dtype)
    return [emit.broadcast(builder, scalar, emit.register_type(scalar.type).count)] * TILE_REGISTERS


def _lanewise(arity: int, operation: Callable[..., Value], function: Any = None) -> Any:
    """Makes `function` apply `operation(builder, *registers)` in compiled code."""

    def placeholder(*tiles: Tile) -> Tile:
        raise TypeError("tiles exist only in compiled code")

    def result(*kinds: Type) -> Type:
        return next((kind for kind in kinds if isinstance(kind, TileType)), None)

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        dtype = signature.return_type.dtype
        pairs = zip(arguments, signature.args, strict=True)
        columns = zip(*(_split(context, builder, *pair, dtype) for pair in pairs), strict=True)
        return _join(builder, [operation(builder, *registers) for registers in columns])

    function = function or placeholder
    typers = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))
    type_callable(function)(lambda context: typers[arity - 1])
    for kinds in product((TileType, types.Number), repeat=arity):
        if TileType in kinds:
            lower_builtin(function, *kinds)(lower)
    return function


for _name, _instruction in (
    ("add", ir.IRBuilder.fadd),
    ("sub", ir.IRBuilder.fsub),
    ("mul", ir.IRBuilder.fmul),
    ("truediv", ir.IRBuilder.fdiv),
):
    _lanewise(2, _instruction, getattr(operator, _name))
    _lanewise(2, _instruction, getattr(operator, "i" + _name))

_lanewise(1, ir.IRBuilder.fneg, operator.neg)

fma = _lanewise(3, emit.fma)  # a * b + c
at_least = _lanewise(2, emit.at_least)  # a NaN passes in the first argument, not the second
at_most = _lanewise(2, emit.at_most)
where = _lanewise(3, emit.where)  # the second argument where the first is not zero, else the third
exp2 = _lanewise(1, emit.exp2)  # for arguments up to max_exponent
log2 = _lanewise(1, emit.log2)  # for positive arguments


@intrinsic
def load(typing: Any, pointer: Type, offset: Type) -> Any:
    """The tile at `pointer[offset]`."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        start = builder.gep(arguments[0], [arguments[1]])
        width = emit.register_type(start.type.pointee).count
        places = [emit.index(position * width) for position in range(TILE_REGISTERS)]
        return _join(builder, [emit.load(builder, start, place) for place in places])

    return TileType(pointer.dtype)(pointer, types.int64), lower


@intrinsic
def store(typing: Any, pointer: Type, offset: Type, tile: Type) -> Any:
    """Writes a tile, or a number to every lane, at `pointer[offset]`."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        start = builder.gep(arguments[0], [arguments[1]])
        for position, register in enumerate(
            _split(context, builder, arguments[2], tile, pointer.dtype)
        ):
            emit.store(builder, start, emit.index(position * register.type.count), register)

    return types.void(pointer, types.int64, tile), lower


@intrinsic
def splat(typing: Any, pointer: Type, number: Type) -> Any:
    """A tile, of the pointer's dtype, with this number in every lane."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        return _join(builder, _split(context, builder, arguments[1], number, pointer.dtype))

    return TileType(pointer.dtype)(pointer, number), lower


@intrinsic
def lane_sum(typing: Any, tile: Type) -> Any:
    """The sum of a tile's lanes, in a fixed order."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        total, *others = _split(context, builder, arguments[0], tile, tile.dtype)
        for register in others:
            total = builder.fadd(total, register)
        while (half := total.type.count // 2) > 0:
            halves = [emit.shuffle(builder, total, total, range(a, a + half)) for a in (0, half)]
            total = builder.fadd(*halves)
        return builder.extract_element(total, emit.index(0))

    return tile.dtype(tile), lower


@intrinsic
def is_zero(typing: Any, tile: Type) -> Any:
    """Whether every lane is."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        registers = _split(context, builder, arguments[0], tile, tile.dtype)
        zero, bits = emit.constant(registers[0].type, 0), ir.IntType(registers[0].type.count)
        nonzero = reduce(builder.or_, [builder.fcmp_unordered("!=", r, zero) for r in registers])
        return builder.icmp_unsigned("==", builder.bitcast(nonzero, bits), bits(0))

    return types.boolean(tile), lower


def _dtype_constant(kind: Type, number: Callable[[Any], float]) -> Any:
    @intrinsic
    def constant(typing: Any, pointer: Type) -> Any:
        value = number(np.dtype(pointer.dtype.name))
        return kind(pointer), lambda context, *_: context.get_constant(kind, value)

    return constant


# Compile-time constants of a pointer's dtype.
lanes = _dtype_constant(types.int64, lambda dtype: tile_lanes(dtype.itemsize))
line_elements = _dtype_constant(types.int64, lambda dtype: CACHE_LINE // dtype.itemsize)
largest = _dtype_constant(types.float64, lambda dtype: float(np.finfo(dtype).max))
max_exponent = _dtype_constant(types.float64, lambda dtype: float(np.finfo(dtype).maxexp))
