"""How the kernels are compiled, linked and kept on disk.

A *stage* is compiled on its own, as a C function, and called through its address in the job. So a
call compiles only the stages it needs, and none is compiled again for another combination.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from llvmlite import ir
from numba import cfunc, config, from_dtype, njit, types
from numba.extending import intrinsic, register_jitable

from pacx.kernels.numba_cpu import job, target

Function = TypeVar("Function", bound=Callable[..., Any])

_RECORDS = {"Job": job.JOB, "Spans": job.SPANS, "Operand": job.OPERAND}


def device(function: Function) -> Function:
    """Marks a function that compiled code calls by name. It is inlined: a call spills tiles."""
    register_jitable(error_model="numpy", forceinline=True)(function)
    return function


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Calls the stage at this address with a tuple of arguments. Address 0 does nothing."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        passed = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        with builder.if_then(builder.icmp_signed("!=", values[0], values[0].type(0))):
            builder.call(builder.inttoptr(values[0], kind.as_pointer()), passed)

    return types.void(types.int64, arguments), lower


@cache
def stage(function: Callable[..., None], dtype: str) -> Any:
    """The function compiled for `call`, with the argument types that its annotations name."""
    kinds = {"int": types.int64, "Pointer": types.CPointer(getattr(types, dtype))}
    kinds |= {name: from_dtype(record) for name, record in _RECORDS.items()}
    *names, _ = function.__annotations__.values()
    signature = types.void(*(kinds[name] for name in names))
    return _compile(function, dtype, lambda **options: cfunc(signature, **options))


@cache
def entry(function: Callable[..., None], signature: str) -> Any:
    """The function compiled for Python to call, without the GIL."""
    return _compile(function, "entry", lambda **options: njit(signature, nogil=True, **options))


@cache
def _digest() -> str:
    digest = hashlib.sha256(repr((sorted(target.FEATURES), config.CPU_NAME)).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _compile(function: Any, variant: str, decorator: Callable[..., Any]) -> Any:
    # Numba notices edits only in a function's own file, and processes that add two variants to
    # one index at once can mix them up. So each variant, source and CPU gets a name of its own.
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{variant}_{_digest()}"
    try:
        try:
            return decorator(cache=True, error_model="numpy")(renamed)
        except Exception:  # a damaged file can fail to load in any way
            njit(cache=True)(renamed).recompile()  # empties the index
            return decorator(cache=True, error_model="numpy")(renamed)
    except (OSError, RuntimeError) as error:
        compiled = decorator(error_model="numpy")(renamed)
        _warn_of_no_cache(type(error).__name__)
        return compiled


@cache
def _warn_of_no_cache(cause: str) -> None:
    warnings.warn(
        f"pacx cannot keep its compiled kernels on disk ({cause}), so each process compiles them "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=2,
    )
