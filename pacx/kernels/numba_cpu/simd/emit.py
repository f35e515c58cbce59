"""Small pieces of LLVM code, on vector registers, that the intrinsics share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from llvmlite import ir

from pacx.kernels.numba_cpu.simd import halves
from pacx.kernels.numba_cpu.target import HAS_BFLOAT16_PRODUCTS, register_lanes

Builder = Any
Value = Any
Type = Any

INDEX, VOID = ir.IntType(64), ir.VoidType()
INT32 = ir.IntType(32)


def index(number: int) -> Value:
    return ir.Constant(INDEX, number)


def bits(element: Type) -> int:
    """Of a lane that holds such an element. A half type is widened."""
    return 64 if isinstance(element, ir.DoubleType) else 32


def register_type(element: Type) -> Type:
    real = ir.FloatType() if halves.is_half(element) else element
    return ir.VectorType(real, register_lanes(bits(element) // 8))


def constant(kind: Type, number: float) -> Value:
    return ir.Constant(kind, [number] * kind.count)


def shuffle(builder: Builder, left: Value, right: Value, lanes: Sequence[int]) -> Value:
    order = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(left, right, order)


def interleave(builder: Builder, left: Value, right: Value, group: int = 0) -> list[Value]:
    """Zips the low halves, and the high halves, of each `group` lanes; by default of 128 bits."""
    width, group = left.type.count, group or 128 // bits(left.type.element)
    low = [i - i % group + i % group // 2 + i % 2 * width for i in range(width)]
    return [shuffle(builder, left, right, [i + half for i in low]) for half in (0, group // 2)]


def _merged(builder: Builder, registers: list[Value], size: int, group: int) -> list[Value]:
    """Half as many registers. Each has the sums of neighbouring runs of `size` lanes: in every
    `group` lanes, first those of one register, and then those of the next."""
    width = registers[0].type.count
    even = [
        start + side * width + lane
        for start in range(0, width, group)
        for side in (0, 1)
        for lane in range(group)
        if lane // size % 2 == 0
    ]
    return [
        builder.fadd(*[shuffle(builder, a, b, [i + h for i in even]) for h in (0, size)])
        for a, b in zip_longest(registers[::2], registers[1::2], fillvalue=registers[-1])
    ]


def sum_within_groups(builder: Builder, registers: list[Value]) -> list[Value]:
    """The first of two steps that sum the lanes of each register, in a third of the work of summing
    each alone. It merges the registers within each 128 bits, where shuffles are quickest."""
    group = 128 // bits(registers[0].type.element)
    for _ in range(group.bit_length() - 1):
        registers = _merged(builder, registers, 1, group)
    return registers


def sum_groups(builder: Builder, registers: list[Value]) -> Value:
    """The second step. Lane `i` of its vector is the sum of the first step's register `i`."""
    lanes, group = registers[0].type.count, 128 // bits(registers[0].type.element)
    count = group << (len(registers) - 1).bit_length()
    for _ in range((lanes // group).bit_length() - 1):
        registers = _merged(builder, registers, group, lanes)
    return shuffle(builder, registers[0], registers[-1], range(count))


def broadcast(builder: Builder, scalar: Value, count: int) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.Constant(INT32, 0))
    return shuffle(builder, first, empty, [0] * count)


def call(builder: Builder, name: str, result: Type, *arguments: Value) -> Value:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def as_arguments(builder: Builder, values: Sequence[Value]) -> list[Value]:
    """Routines take words: a truth value becomes 0 or 1."""
    return [builder.zext(each, INDEX) if each.type == ir.IntType(1) else each for each in values]


def _suffix(kind: Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _tagged(builder: Builder, access: Value, kind: Type) -> Value:
    """Tells LLVM that reals and integers never share memory, so that a loop which stores reals
    keeps the job's fields in registers."""
    node = builder.module.add_metadata
    element = getattr(kind, "element", kind)
    is_real = isinstance(element, ir.FloatType | ir.DoubleType) or element == halves.BITS
    family = node(["real" if is_real else "integer", node(["pacx"]), index(0)])
    access.set_metadata("tbaa", node([family, family, index(0)]))
    return access


def _raw(builder: Builder, address: Value, count: int = 0) -> Value:
    """The address as one of so many elements, or of one. A half type's are its bits."""
    element = halves.BITS if halves.is_half(address.type.pointee) else address.type.pointee
    return builder.bitcast(
        address, (ir.VectorType(element, count) if count else element).as_pointer()
    )


def widened(builder: Builder, value: Value, element: Type) -> Value:
    return halves.widen(builder, value, element) if halves.is_half(element) else value


def narrowed(builder: Builder, value: Value, element: Type) -> Value:
    if HAS_BFLOAT16_PRODUCTS and element == halves.BITS and value.type == register_type(element):
        result = ir.VectorType(element, value.type.count)
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", result, value)
    return halves.narrow(builder, value, element) if halves.is_half(element) else value


def read_raw(builder: Builder, address: Value, count: int = 0) -> Value:
    """One element or a vector of them, not yet widened."""
    raw = _raw(builder, address, count)
    return _tagged(builder, builder.load(raw, align=2 if count else None), raw.type.pointee)


def read(builder: Builder, address: Value) -> Value:
    return widened(builder, read_raw(builder, address), address.type.pointee)


def write(builder: Builder, address: Value, value: Value) -> None:
    value = narrowed(builder, value, address.type.pointee)
    _tagged(builder, builder.store(value, _raw(builder, address)), value.type)


def first_lanes(builder: Builder, count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes; `count` may be negative or too large."""
    count = builder.select(builder.icmp_signed(">", count, index(lanes)), index(lanes), count)
    count = builder.select(builder.icmp_signed("<", count, index(0)), index(0), count)
    limit = broadcast(builder, builder.trunc(count, INT32), lanes)
    return builder.icmp_signed("<", ir.Constant(limit.type, list(range(lanes))), limit)


def load(builder: Builder, pointer: Value, offset: Value, mask: Value = None) -> Value:
    """One register. Lanes outside `mask` are zero, and their memory is not touched."""
    element, first = pointer.type.pointee, builder.gep(pointer, [offset])
    if mask is None:
        return widened(builder, read_raw(builder, first, register_type(element).count), element)
    address = _raw(builder, first, mask.type.count)
    kind = address.type.pointee
    name, alignment = f"llvm.masked.load.{_suffix(kind)}.p0", ir.Constant(INT32, 2)
    value = call(builder, name, kind, address, alignment, mask, constant(kind, 0))
    return widened(builder, value, element)


def store(
    builder: Builder, pointer: Value, offset: Value, value: Value, mask: Value = None
) -> None:
    address = _raw(builder, builder.gep(pointer, [offset]), value.type.count)
    value = narrowed(builder, value, pointer.type.pointee)
    if mask is None:
        _tagged(builder, builder.store(value, address, align=2), value.type)
    else:
        name = f"llvm.masked.store.{_suffix(value.type)}.p0"
        call(builder, name, VOID, value, address, ir.Constant(INT32, 2), mask)


def opaque(builder: Builder, value: Value) -> Value:
    """The same value, at no cost, but LLVM merges it with nothing that it came from."""
    return call(builder, f"llvm.arithmetic.fence.{_suffix(value.type)}", value.type, value)


def prefetch(builder: Builder, pointer: Value, offset: Value, level: int = 1) -> None:
    """Asks for a line in this level of the cache. Any address will do: it cannot fault."""
    address = builder.bitcast(builder.gep(pointer, [offset]), ir.IntType(8).as_pointer())
    for_reading, keep, data = (ir.Constant(INT32, flag) for flag in (0, 4 - level, 1))
    call(builder, "llvm.prefetch.p0", VOID, address, for_reading, keep, data)


def loop(
    builder: Builder,
    count: Value,
    start: Sequence[Value],
    body: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """`for i in range(count): state = body(i, state)`, from `start`; returns the last state."""
    before = builder.block
    head, inside, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    counter, *state = phis = [builder.phi(value.type) for value in (index(0), *start)]
    builder.cbranch(builder.icmp_signed("<", counter, count), inside, after)
    builder.position_at_end(inside)
    following = [*body(counter, state)]
    following.insert(0, builder.add(counter, index(1)))
    for phi, first, then in zip(phis, (index(0), *start), following, strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(then, builder.block)
    builder.branch(head)
    builder.position_at_end(after)
    return state


def repeat(builder: Builder, count: Value, step: int, body: Callable[[Value], None]) -> None:
    """`for i in range(count): body(i * step)`."""

    def once(i: Value, _: Sequence[Value]) -> Sequence[Value]:
        body(builder.mul(i, index(step)))
        return ()

    loop(builder, count, (), once)


def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.{_suffix(a.type)}", a.type, a, b, c)


def at_least(builder: Builder, value: Value, floor: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


def at_most(builder: Builder, value: Value, ceiling: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", ceiling, value), ceiling, value)


def where(builder: Builder, condition: Value, then: Value, otherwise: Value) -> Value:
    nonzero = builder.fcmp_unordered("!=", condition, constant(condition.type, 0))
    return builder.select(nonzero, then, otherwise)
