"""How the kernels are compiled, and kept on disk."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from numba import config, njit
from numba.extending import register_jitable

from pacx.kernels.numba_cpu import target

Function = TypeVar("Function", bound=Callable[..., Any])


def device(function: Function) -> Function:
    """Marks a function that compiled code calls."""
    register_jitable(error_model="numpy")(function)
    return function


@cache
def _digest() -> str:
    digest = hashlib.sha256(repr((sorted(target.FEATURES), config.CPU_NAME)).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def compile_entry(function: Callable[..., Any], signature: str, name: str) -> Any:
    """Compiles a function that Python calls, or loads it from Numba's cache.

    Numba notices edits only in a function's own file, and processes that add two variants to one
    index at once can mix them up. So each variant, source and CPU gets its own name.
    """
    function.__qualname__ = f"{name}_{_digest()}"
    options = {"nogil": True, "error_model": "numpy"}
    try:
        kernel = njit(cache=True, **options)(function)
        try:
            kernel.compile(signature)
        except Exception:  # a damaged file can fail to load in any way
            kernel.recompile()  # which empties the index
            kernel.compile(signature)
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"pacx cannot keep its compiled kernels on disk ({error}), so each process compiles "
            "them again. Set NUMBA_CACHE_DIR to a writable folder.",
            RuntimeWarning,
            stacklevel=2,
        )
        kernel = njit(**options)(function)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel
