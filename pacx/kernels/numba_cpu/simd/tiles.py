"""The `Tile`: a few vector registers of neighbouring elements, with arithmetic lane by lane.

`+ - * /` and the functions here take tiles, or numbers that stand for every lane. Where a function
needs to know the dtype, it takes any record or pointer of the call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pacx.kernels.numba_cpu import target
from pacx.kernels.numba_cpu.simd import elementary, emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.simd.pointers import returns
from pacx.kernels.numba_cpu.target import TILE_REGISTERS


class Tile:
    """For annotations. A tile itself exists only in compiled code."""

    if TYPE_CHECKING:

        def __add__(self, other: Tile | float) -> Tile: ...
        def __sub__(self, other: Tile | float) -> Tile: ...
        def __mul__(self, other: Tile | float) -> Tile: ...
        def __truediv__(self, other: Tile | float) -> Tile: ...
        def __rtruediv__(self, other: float) -> Tile: ...
        def __neg__(self) -> Tile: ...


class TileType(types.Type):
    def __init__(self, real: Type, registers: int = TILE_REGISTERS) -> None:
        self.real, self.registers = real, registers
        super().__init__(name=f"PacxTile[{real}, {registers}]")


@register_model(TileType)
class TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        register = emit.register_type(manager.lookup(tile.real).get_value_type())
        super().__init__(manager, tile, ir.ArrayType(register, tile.registers))


def join(builder: Builder, registers: Sequence[Value]) -> Value:
    tile = ir.Constant(ir.ArrayType(registers[0].type, len(registers)), ir.Undefined)
    for position, register in enumerate(registers):
        tile = builder.insert_value(tile, register, position)
    return tile


def split(context: Any, builder: Builder, value: Value, kind: Type, tile: Type) -> list[Value]:
    """The registers of a tile of type `tile`. A number or a shorter tile is repeated to fill it."""
    if isinstance(kind, TileType):
        return [builder.extract_value(value, i % kind.registers) for i in range(tile.registers)]
    scalar = context.cast(builder, value, kind, tile.real)
    register = emit.broadcast(builder, scalar, emit.register_type(scalar.type).count)
    return [register for _ in range(tile.registers)]


def _lanewise(
    arity: int, operation: Callable[..., Value], function: Any = None
) -> Callable[..., Tile]:
    """Makes `function` apply `operation(builder, *registers)` in compiled code."""

    def placeholder(*tiles: Tile) -> Tile:
        raise TypeError("tiles exist only in compiled code")

    def result(*kinds: Type) -> Type:
        tiles = [kind for kind in kinds if isinstance(kind, TileType)]
        return max(tiles, key=lambda tile: tile.registers, default=None)

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        tile = signature.return_type
        pairs = zip(arguments, signature.args, strict=True)
        columns = zip(*(split(context, builder, *pair, tile) for pair in pairs), strict=True)
        return join(builder, [operation(builder, *registers) for registers in columns])

    function = function or placeholder
    typers = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))
    type_callable(function)(lambda context: typers[arity - 1])
    for kinds in product((TileType, types.Number), repeat=arity):
        if TileType in kinds:
            lower_builtin(function, *kinds)(lower)
    return placeholder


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
log2 = _lanewise(1, elementary.log2)  # for positive arguments


@returns(Tile)
def exp2(typing: Any, tile: Type) -> Any:
    """For arguments up to `max_exponent`."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        return join(
            builder, elementary.exp2(builder, split(context, builder, arguments[0], tile, tile))
        )

    return tile(tile), lower


def _load(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
    start = builder.gep(arguments[-2], [arguments[-1]])
    width = emit.register_type(start.type.pointee).count
    places = [emit.index(i * width) for i in range(signature.return_type.registers)]
    return join(builder, [emit.load(builder, start, place) for place in places])


@returns(Tile)
def load(typing: Any, pointer: Type, offset: Type) -> Any:
    """The tile at `pointer[offset]`. A half type is widened, and `store` rounds to it."""
    return TileType(pointer.real)(pointer, types.int64), _load


@returns(Tile)
def load_like(typing: Any, tile: Type, pointer: Type, offset: Type) -> Any:
    """The same, of only as many registers as `tile` has."""
    return tile(tile, pointer, types.int64), _load


@returns(Tile)
def load_apart(typing: Any, first: Type, second: Type, third: Type, offset: Type) -> Any:
    """A tile of one register from each pointer."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        return join(builder, [emit.load(builder, row, arguments[3]) for row in arguments[:3]])

    return TileType(first.real, 3)(first, second, third, types.int64), lower


@intrinsic
def store(typing: Any, pointer: Type, offset: Type, tile: Type) -> Any:
    """Writes a tile, or a number to every lane of one, at `pointer[offset]`."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        start = builder.gep(arguments[0], [arguments[1]])
        kind = tile if isinstance(tile, TileType) else TileType(pointer.real)
        registers = split(context, builder, arguments[2], tile, kind)
        for position, register in enumerate(registers):
            # Or `store(p, where(c, load(p), 0))` would become a slow store under a mask.
            whole = emit.opaque(builder, register)
            emit.store(builder, start, emit.index(position * register.type.count), whole)

    return types.void(pointer, types.int64, tile), lower


def _splatter(registers: int) -> Callable[..., Tile]:
    @returns(Tile)
    def splat(typing: Any, like: Type, number: Type) -> Any:
        tile = TileType(like.real, registers)
        return tile(like, number), lambda context, builder, _, arguments: join(
            builder, split(context, builder, arguments[1], number, tile)
        )

    return splat


# `splat(job, number)` has the number in every lane of a whole tile, of two registers, or of one.
splat, splat_pair, splat_single = _splatter(TILE_REGISTERS), _splatter(2), _splatter(1)


@returns(Tile)
def lanes_below(typing: Any, like: Type, count: Type) -> Any:
    """A tile as long as `like`, which is zero but in its first `count` lanes."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        kind, registers = arguments[0].type.element, []
        for first in range(0, like.registers * kind.count, kind.count):
            mask = emit.first_lanes(
                builder, builder.sub(arguments[1], emit.index(first)), kind.count
            )
            registers.append(builder.select(mask, emit.constant(kind, 1), emit.constant(kind, 0)))
        return join(builder, registers)

    return like(like, types.int64), lower


@returns(Tile)
def pick(typing: Any, register: Type, indices: Type) -> Any:
    """`register[indices[lane]]` in each lane of one register."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        values, reals = (builder.extract_value(tile, 0) for tile in arguments)
        whole = ir.VectorType(ir.IntType(emit.bits(reals.type.element)), reals.type.count)
        picks, picked = builder.fptosi(reals, whole), values
        for lane in map(emit.index, range(whole.count)):  # LLVM makes one permutation of these
            value = builder.extract_element(values, builder.extract_element(picks, lane))
            picked = builder.insert_element(picked, value, lane)
        return join(builder, [picked])

    return register(register, indices), lower


@returns(float)
def lane_sum(typing: Any, tile: Type) -> Any:
    """The sum of a tile's lanes, in a fixed order."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        total = reduce(builder.fadd, split(context, builder, arguments[0], tile, tile))
        while half := total.type.count // 2:
            halves = [emit.shuffle(builder, total, total, range(a, a + half)) for a in (0, half)]
            total = builder.fadd(*halves)
        return builder.extract_element(total, emit.index(0))

    return tile.real(tile), lower


@intrinsic
def register_sums(typing: Any, first: Type, second: Type, third: Type, fourth: Type) -> Any:
    """`sums[r][i]` is the sum of the lanes of register `r` of tile `i`."""
    four = types.UniTuple(first.real, 4)

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        rows = []
        for r in range(first.registers):
            registers = [builder.extract_value(tile, r) for tile in arguments]
            sums = emit.sum_groups(builder, emit.sum_within_groups(builder, registers))
            found = [builder.extract_element(sums, emit.index(i)) for i in range(4)]
            rows.append(context.make_tuple(builder, four, found))
        return context.make_tuple(builder, signature.return_type, rows)

    return types.UniTuple(four, first.registers)(first, second, third, fourth), lower


@returns(bool)
def is_zero(typing: Any, tile: Type) -> Any:
    """Whether every lane is."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        registers = split(context, builder, arguments[0], tile, tile)
        zero, bits = emit.constant(registers[0].type, 0), ir.IntType(registers[0].type.count)
        nonzero = reduce(builder.or_, [builder.fcmp_unordered("!=", r, zero) for r in registers])
        return builder.icmp_unsigned("==", builder.bitcast(nonzero, bits), bits(0))

    return types.boolean(tile), lower


def _dtype_constant(kind: Type, number: Callable[[Any], float]) -> Any:
    @intrinsic
    def constant(typing: Any, like: Type) -> Any:
        value = number(np.dtype(like.real.name))
        return kind(like), lambda context, *_: context.get_constant(kind, value)

    return constant


# Compile-time constants of the working dtype, as in `lanes(job)`.
Count = Callable[[object], int]
Limit = Callable[[object], float]
lanes: Count = _dtype_constant(types.int64, lambda d: target.tile_lanes(d.itemsize))
register_lanes: Count = _dtype_constant(types.int64, lambda d: target.register_lanes(d.itemsize))
line_elements: Count = _dtype_constant(types.int64, lambda d: target.CACHE_LINE // d.itemsize)
largest: Limit = _dtype_constant(types.float64, lambda d: float(np.finfo(d).max))
epsilon: Limit = _dtype_constant(types.float64, lambda d: float(np.finfo(d).eps))
max_exponent: Limit = _dtype_constant(types.float64, lambda d: float(np.finfo(d).maxexp))
