"""How the kernels are compiled and linked.

A *stage* is compiled on its own, as a C function, and called through its address in the job. So a
call compiles only the stages it needs, and none is compiled again for another combination.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_type_hints

from numba import types
from numba.extending import register_jitable

from pacx.kernels.numba_cpu.disk_cache import load_or_compile
from pacx.kernels.numba_cpu.simd.records import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])
Stage = Callable[..., None]


def inlined(function: Function) -> Function:
    """Marks a function that compiled code calls by name. A real call would spill the tiles."""
    register_jitable(error_model="numpy", forceinline=True, no_cfunc_wrapper=True)(function)
    return function


@cache
def compiled(stage: Stage, dtype: str) -> Any:
    """The stage compiled for `call`, with the argument types that its annotations name."""
    *arguments, _ = get_type_hints(stage).values()
    real = getattr(types, dtype)
    return load_or_compile(stage, dtype, types.void(*(numba_type(a, real) for a in arguments)))
