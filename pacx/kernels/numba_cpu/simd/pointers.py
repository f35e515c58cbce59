"""Pointers as C has them: `p + n`, `p[i]`, and false when null."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pacx.kernels.numba_cpu.simd import emit, halves
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value

Element = TypeVar("Element")
Result = TypeVar("Result")


class Pointer(Generic[Element]):
    """For annotations. A pointer itself exists only in compiled code."""

    if TYPE_CHECKING:

        def __add__(self, offset: int) -> Pointer[Element]: ...
        def __getitem__(self, index: int) -> Element: ...
        def __setitem__(self, index: int, value: Element) -> None: ...


Reals = Pointer[float]  # of the working dtype
Stored = Pointer[
    Annotated[float, "stored"]
]  # the same or, in a routine compiled for one, a half type
Doubles = Pointer[np.float64]
Integers = Pointer[int]
Flags = Pointer[bool]
Call = int  # the address of a routine, for `call`


def working_dtype(dtype: str) -> str:
    return "float32" if dtype in halves.ELEMENTS else dtype


def returns(
    result: type[Result], prefer_literal: bool = False
) -> Callable[[Any], Callable[..., Result]]:
    """Numba's `intrinsic`, with a result that type checkers know."""
    return cast(Callable[[Any], Callable[..., Result]], intrinsic(prefer_literal=prefer_literal))


class InMemory(types.Type):
    """A value that is an address, and is made of `words` 64-bit words."""

    words: int


class PointerType(types.Type):
    """One to reals has their `dtype` in memory. They are read and written as its `element`."""

    def __init__(self, element: Type, dtype: str = "") -> None:
        self.element = self.real = element
        self.dtype = dtype or (element.name if isinstance(element, types.Float) else "")
        super().__init__(name=f"Pointer[{dtype or element}]")


@register_model(InMemory)
class AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Type) -> None:
        element = getattr(kind, "element", None)
        is_number = isinstance(element, types.Number)
        pointee = manager.lookup(element).get_value_type() if is_number else emit.INDEX
        if is_number:
            pointee = halves.ELEMENTS.get(kind.dtype, pointee)
        super().__init__(manager, kind, pointee.as_pointer())


register_model(PointerType)(AddressModel)


def _is_indexed(pointer: Type, offset: Type) -> bool:
    return isinstance(pointer, PointerType) and isinstance(offset, types.Integer)


def _place(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
    pointer, offset = signature.args[:2]
    steps = context.cast(builder, values[1], offset, types.int64)
    if isinstance(pointer.element, InMemory):
        steps = builder.mul(steps, emit.index(pointer.element.words))
    return builder.gep(values[0], [steps])


for _add in (operator.add, operator.iadd):
    type_callable(_add)(lambda _: lambda a, b: a if _is_indexed(a, b) else None)
    lower_builtin(_add, PointerType, types.Integer)(_place)

type_callable(operator.getitem)(lambda _: lambda a, b: a.element if _is_indexed(a, b) else None)
type_callable(operator.setitem)(lambda _: lambda a, b, c: types.none if _is_indexed(a, b) else None)
type_callable(bool)(lambda _: lambda a: types.boolean if isinstance(a, PointerType) else None)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
    place = _place(context, builder, signature, values)
    return place if isinstance(signature.return_type, InMemory) else emit.read(builder, place)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _set(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].element)
    emit.write(builder, _place(context, builder, signature, values), value)
    return context.get_dummy_value()


@lower_builtin(bool, PointerType)
def _is_set(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
    return builder.icmp_unsigned("!=", values[0], ir.Constant(values[0].type, None))


@returns(Integers)
def words_at(typing: Any, place: Type) -> Any:
    """The memory at a record, a pointer or an integer address, as words."""

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
        convert = builder.inttoptr if isinstance(place, types.Integer) else builder.bitcast
        return convert(values[0], emit.INDEX.as_pointer())

    return PointerType(types.int64)(place), lower


@returns(Stored)
def stored_at(typing: Any, like: Type, pointer: Type) -> Any:
    """The memory at a pointer, as elements of the dtype that the record `like` is compiled for."""
    kind = PointerType(like.real, like.dtype)
    return kind(like, pointer), lambda context, builder, _, values: builder.bitcast(
        values[1], context.get_value_type(kind)
    )


@returns(Reals)
def reals_at(typing: Any, pointer: Type) -> Any:
    """The memory at a pointer, as elements of the working dtype."""
    kind = PointerType(pointer.real)
    return kind(pointer), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(kind)
    )


@returns(int)
def address_of(typing: Any, pointer: Type) -> Any:
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(
        values[0], emit.INDEX
    )


@intrinsic
def call(typing: Any, routine: Type, *arguments: Type) -> Any:
    """Calls the routine at this address with integers, pointers and records. 0 does nothing."""

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> None:
        passed = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        passed = emit.as_arguments(builder, passed)
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        with builder.if_then(builder.icmp_signed("!=", values[0], emit.index(0))):
            builder.call(builder.inttoptr(values[0], kind.as_pointer()), passed)

    return types.void(types.int64, types.StarArgTuple.from_types(arguments)), lower
