"""How the kernels are compiled and linked.

A *routine* is compiled on its own, as a C function, for a dtype and no size. Others reach it by
name if it is `@called`, or else through an address that the plan puts in a record. So a call
compiles only the routines that it needs, and none is compiled again for another combination.
"""

from __future__ import annotations

import dis
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from time import perf_counter
from types import FunctionType
from typing import Any, ClassVar, TypeVar, cast, get_type_hints

import llvmlite.binding as llvm
from numba import cfunc, config, njit, types
from numba.extending import is_jitted, lower_builtin, type_callable

from pacx.kernels.disk_cache import digest, load_or_compile
from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.pointers import Stored, working_dtype
from pacx.kernels.numba_cpu.simd.records import can_pass, numba_type
from pacx.kernels.numba_cpu.target import FEATURES
from pacx.kernels.shield import undisturbed

Function = TypeVar("Function", bound=Callable[..., Any])
Routine = Callable[..., Any]

NOTICE_SECONDS = 1.0
_LOGGER = logging.getLogger("pacx.numba_cpu")
_CPU = repr((config.CPU_NAME, sorted(FEATURES)))
_CALLED: set[Routine] = set()
_LOADED: dict[str, Any] = {}  # by symbol


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """`NUMBA_DISABLE_JIT` is for code that also runs as plain Python, which the kernels do not."""
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        yield
    finally:
        config.DISABLE_JIT = was_disabled


def inlined(function: Function) -> Function:
    """Marks a helper that is copied into each caller. A real call would spill the tiles.

    Numba's own inlining is quicker than LLVM's, which first has each compiled to machine code.
    """
    with _jit_enabled():
        return cast(Function, njit(inline="always")(function))


def called(routine: Function) -> Function:
    """Marks a routine that others call by name. It is compiled with the first that names it.

    Numba would link a copy into each caller, and optimise that again. This links by symbol.
    """

    def declared(given: Sequence[Any]) -> Any:
        dtypes = [kind.dtype for kind in given if getattr(kind, "dtype", None)]
        dtype = next((each for each in dtypes if each != working_dtype(each)), dtypes[0])
        return _signature(routine, _callee_dtype(routine, dtype))

    @wraps(routine)
    def result(*given: Any) -> Any:
        signature = declared(given)
        return signature.return_type if all(map(can_pass, given, signature.args)) else None

    def lower(context: Any, builder: Any, given: Any, values: Sequence[Any]) -> Any:
        signature = declared(given.args)
        passed = emit.as_arguments(builder, values)
        if signature.return_type == types.void:
            emit.call(builder, _symbol(routine, signature), emit.VOID, *passed)
            return context.get_dummy_value()
        kind = context.get_value_type(signature.return_type)
        return emit.call(builder, _symbol(routine, signature), kind, *passed)

    type_callable(routine)(lambda context: result)
    lower_builtin(routine, types.VarArg(types.Any))(lower)
    _CALLED.add(routine)
    return routine


@cache
def specialised(routine: Routine, **constants: Any) -> Routine:
    """The routine with other values for some of its module's constants or type aliases.

    Numba drops the branches that a constant rules out before it compiles them.
    """
    source = cast(FunctionType, routine)
    variant = FunctionType(source.__code__, source.__globals__ | constants, source.__name__)
    variant.__annotations__ = source.__annotations__
    for value in constants.values():
        variant.__name__ += f"_{value:d}" if isinstance(value, int) else ""
    return variant


@cache
def _annotations(routine: Routine) -> list[Any]:
    return list(get_type_hints(routine, include_extras=True).values())


def _callee_dtype(routine: Routine, dtype: str) -> str:
    return dtype if Stored in _annotations(routine) else working_dtype(dtype)


def _signature(routine: Routine, dtype: str) -> Any:
    *arguments, result = (numba_type(annotation, dtype) for annotation in _annotations(routine))
    return result(*arguments)


def _symbol(routine: Routine, signature: Any) -> str:
    return f"pacx_{routine.__name__}_{digest(f'{routine.__module__} {signature}')}"


def _callees(function: Any) -> Iterator[Routine]:
    for instruction in dis.get_instructions(function):
        is_global = instruction.opname == "LOAD_GLOBAL"
        value: Any = function.__globals__.get(instruction.argval) if is_global else None
        if is_jitted(value):
            yield from _callees(value.py_func)
        elif isinstance(value, FunctionType) and value in _CALLED:
            yield value


@contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """Compiling makes so many objects that Python would go through all of a framework's, often."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)  # now, since LLVM's finalizers take its lock and drop a Ctrl-C
            gc.enable()


class _Notice:
    """Says once in a process why a call is slow to start."""

    seconds: ClassVar[float] = 0

    @classmethod
    def count(cls, seconds: float) -> None:
        before, cls.seconds = cls.seconds, cls.seconds + seconds
        if before <= NOTICE_SECONDS < cls.seconds:
            _LOGGER.info("compiling kernels for this CPU, which takes some seconds the first time")


@cache
def compiled(routine: Routine, dtype: str) -> Any:
    """The routine's C function, with the argument types that its annotations name.

    With a half type, `Stored` points to that and all else is float32.
    """
    for callee in _callees(routine):
        compiled(callee, _callee_dtype(callee, dtype))
    signature = _signature(routine, dtype)
    symbol, seconds = _symbol(routine, signature), 0.0
    name = f"{symbol}_{digest(_CPU, routine.__module__, __name__)}"
    as_cfunc = partial(cfunc, signature, error_model="numpy")
    with undisturbed(), _jit_enabled(), _collecting_no_garbage():
        if symbol not in _LOADED:
            began = perf_counter()
            _LOADED[symbol] = loaded = load_or_compile(routine, name, njit, as_cfunc)
            llvm.add_symbol(symbol, loaded.address)
            seconds = 0 if loaded.cache_hits else perf_counter() - began
    _Notice.count(seconds)
    return _LOADED[symbol]
