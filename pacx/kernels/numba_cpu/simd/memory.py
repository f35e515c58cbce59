"""Pointers, and copies that touch no element beyond those they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.target import IS_X86

Pointer = Any
_INT = types.int64


def pointer_to(kind: Type) -> Any:
    """An intrinsic that turns an address into a pointer of this type."""

    @intrinsic
    def from_address(typing: Any, address: Type) -> Any:
        return kind(_INT), lambda context, builder, _, arguments: builder.inttoptr(
            arguments[0], context.get_value_type(kind)
        )

    return from_address


integers = pointer_to(types.CPointer(_INT))
doubles = pointer_to(types.CPointer(types.float64))
flags = pointer_to(types.CPointer(types.uint8))
untyped = pointer_to(types.voidptr)


@intrinsic
def reals(typing: Any, like: Type, address: Type) -> Any:
    """A pointer to `address`, of the same dtype as the pointer `like`."""
    return like(like, _INT), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[1], arguments[0].type
    )


@intrinsic
def advance(typing: Any, pointer: Type, offset: Type) -> Any:
    return pointer(pointer, _INT), lambda context, builder, _, arguments: builder.gep(
        arguments[0], [arguments[1]]
    )


@intrinsic
def prefetch(typing: Any, pointer: Type, offset: Type) -> Any:
    """Starts to bring `pointer[offset]` into the second-level cache."""
    return types.void(pointer, _INT), lambda context, builder, _, arguments: emit.prefetch(
        builder, arguments[0], arguments[1], level=2
    )


def _over_registers(
    builder: Builder, count: Value, width: int, step: Callable[[Value, Value], None]
) -> None:
    """Calls `step(offset, mask)` for whole registers, and for the rest under a mask."""
    whole = builder.sdiv(count, emit.index(width))

    def body(i: Value, _: Sequence[Value]) -> Sequence[Value]:
        step(builder.mul(i, emit.index(width)), None)
        return ()

    emit.loop(builder, whole, (), body)
    done = builder.mul(whole, emit.index(width))
    with builder.if_then(builder.icmp_signed("<", done, count)):
        step(done, emit.first_lanes(builder, builder.sub(count, done), width))


def _put(builder: Builder, to: Value, offset: Value, value: Value, mask: Value, add: bool) -> None:
    if add:
        value = builder.fadd(emit.load(builder, to, offset, mask), value)
    emit.store(builder, to, offset, value, mask)


@intrinsic
def fill(typing: Any, to: Type, count: Type, number: Type) -> Any:
    """`to[:count] = number`."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        target, size, scalar = arguments
        width = emit.register_type(scalar.type).count
        value = emit.broadcast(builder, scalar, width)
        _over_registers(
            builder, size, width, lambda at, mask: emit.store(builder, target, at, value, mask)
        )

    return types.void(to, _INT, to.dtype), lower


def _move_strided(
    builder: Builder, dense: Value, strided: Value, step: int, mask: Value, add: bool, gathers: bool
) -> None:
    """One register from or to every `step`-th element of `step` registers."""
    width = emit.register_type(dense.type.pointee).count
    bits = ir.VectorType(ir.IntType(1), width)
    wanted, none = mask or emit.constant(bits, 1), emit.constant(bits, 0)
    packed = None if gathers else emit.load(builder, dense, emit.index(0), mask)
    for at in range(0, step * width, width):
        places = range(at, at + width)
        used = emit.shuffle(
            builder, wanted, none, [width if p % step else p // step for p in places]
        )
        if gathers:
            part = emit.load(builder, strided, emit.index(at), used)
            lanes = [width + i * step - at if i * step in places else i for i in range(width)]
            packed = emit.shuffle(builder, packed or part, part, lanes)
        else:
            spread = emit.shuffle(builder, packed, packed, [p // step for p in places])
            _put(builder, strided, emit.index(at), spread, used, add)
    if gathers:
        _put(builder, dense, emit.index(0), packed, mask, add)


def _row_mover(add: bool, gathers: bool) -> Any:
    @intrinsic
    def move(typing: Any, row: Type, pixels: Type, step: Type, count: Type) -> Any:
        def lower(context: Any, builder: Builder, _: Any, arguments: Sequence[Value]) -> None:
            dense, strided, stride, size = arguments
            target, origin = (dense, strided) if gathers else (strided, dense)
            width = emit.register_type(dense.type.pointee).count

            def one_register(at: Value, mask: Value) -> None:
                _put(builder, target, at, emit.load(builder, origin, at, mask), mask, add)

            def spaced(step: int, at: Value, mask: Value) -> None:
                there = builder.gep(strided, [builder.mul(at, emit.index(step))])
                _move_strided(builder, builder.gep(dense, [at]), there, step, mask, add, gathers)

            def one_element(i: Value, _: Sequence[Value]) -> Sequence[Value]:
                cells = builder.gep(dense, [i]), builder.gep(strided, [builder.mul(i, stride)])
                cell, value = cells[not gathers], builder.load(cells[gathers])
                builder.store(builder.fadd(builder.load(cell), value) if add else value, cell)
                return ()

            # Two is the common stride, and three and four are those of colour pictures. Sparser
            # masked stores are slower than single ones on many CPUs.
            movers = {1: one_register} | {
                n: partial(spaced, n) for n in (2, 3, 4)[: 1 + 2 * gathers]
            }
            with ExitStack() as otherwise:
                for n, mover in movers.items():
                    matches = builder.icmp_signed("==", stride, emit.index(n))
                    then, other = otherwise.enter_context(builder.if_else(matches))
                    with then:
                        _over_registers(builder, size, width, mover)
                    otherwise.enter_context(other)
                emit.loop(builder, size, (), one_element)

        return types.void(row, pixels, _INT, _INT), lower

    return move


# Each takes (row, pixels, step, count), and does this for i < count:
read_row = _row_mover(add=False, gathers=True)  # row[i] = pixels[i * step]
write_row = _row_mover(add=False, gathers=False)  # pixels[i * step] = row[i]
add_row = _row_mover(add=True, gathers=False)  # pixels[i * step] += row[i]


@intrinsic
def transpose_square(
    typing: Any,
    to: Type,
    to_pitch: Type,
    source: Type,
    source_pitch: Type,
    rows: Type,
    columns: Type,
    add: Type,
) -> Any:
    """`to[c, r] (+)= source[r, c]`, for the rows and columns that one register's width covers."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        target, target_pitch, origin, origin_pitch, height, length, adding = arguments
        width = emit.register_type(target.type.pointee).count

        def place(row: int, pitch: Value, count: Value, mask: Value) -> tuple[Value, Value]:
            inside = builder.icmp_signed("<", emit.index(row), count)
            row_mask = builder.select(inside, mask, emit.constant(mask.type, 0))
            return builder.select(
                inside, builder.mul(emit.index(row), pitch), emit.index(0)
            ), row_mask

        mask = emit.first_lanes(builder, length, width)
        square = [
            emit.load(builder, origin, *place(row, origin_pitch, height, mask))
            for row in range(width)
        ]
        # Interleaving the two halves of the rows, log2(width) times, transposes them.
        half = width // 2
        orders = [[h + i // 2 + i % 2 * width for i in range(width)] for h in (0, half)]
        for _ in range(width.bit_length() - 1):
            square = [
                emit.shuffle(builder, square[row], square[row + half], order)
                for row in range(half)
                for order in orders
            ]
        mask = emit.first_lanes(builder, height, width)
        with builder.if_else(adding) as branches:
            for branch, accumulate in zip(branches, (True, False), strict=True):
                with branch:
                    for row, register in enumerate(square):
                        at, row_mask = place(row, target_pitch, length, mask)
                        _put(builder, target, at, register, row_mask, accumulate)

    return types.void(to, _INT, source, _INT, _INT, _INT, types.boolean), lower


FLUSH_SUBNORMALS = 0x8040  # the bits FTZ and DAZ of x86's MXCSR


@intrinsic
def swap_float_mode(typing: Any, keep: Type, enable: Type) -> Any:
    """Sets this thread's float mode to `mode & keep | enable`, and returns the old one.

    Only x86 has to be told: it takes a hundred times longer over a subnormal number.
    """

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        word = arguments[0].type
        if not IS_X86:
            return ir.Constant(word, 0)
        cell = builder.alloca(word)
        address = builder.bitcast(cell, ir.IntType(8).as_pointer())
        emit.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
        old = builder.load(cell)
        builder.store(builder.or_(builder.and_(old, arguments[0]), arguments[1]), cell)
        emit.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
        return old

    return types.int32(types.int32, types.int32), lower
