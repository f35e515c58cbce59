"""The package that compiles the kernels: numba-cuda.

Its successor, numba-cuda-mlir 0.6, can neither make a named tuple in a kernel nor call `type`.
"""

from __future__ import annotations

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from pacx.kernels import disk_cache


def _import_numba_cuda() -> Any:
    """0.30 names `numpy.row_stack`, which NumPy 2.5 removed, once, as it loads array support."""
    lent = not hasattr(np, "row_stack")
    if lent:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        package = importlib.import_module("numba.cuda")
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        if lent:
            del vars(np)["row_stack"]
    return package


cuda, typeof = _import_numba_cuda(), importlib.import_module("numba").typeof

# Inlining makes the shapes of shared and local arrays constants, so the latter stay in registers.
device = cuda.jit(device=True, forceinline=True)


def load_or_compile(kernel: Any, signature: tuple[Any, ...], card: object) -> Any:
    jit_at_once = partial(cuda.jit, signature, **options_of(kernel))
    name = unique_name(kernel, signature, card)
    return disk_cache.load_or_compile(kernel.py_func, name, cuda.jit, jit_at_once)


def options_of(kernel: Any) -> dict[str, Any]:
    return {"fastmath": kernel.targetoptions.get("fastmath", False)}


def unique_name(kernel: Any, *facts: object) -> str:
    """It changes with the kernel's constants, and with any code that it may use."""
    function = kernel.py_func
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [each.__name__ for each in constants if isinstance(each, ModuleType)]
    text = repr(([getattr(each, "__name__", each) for each in constants], facts))
    return f"{function.__name__}_{disk_cache.digest(text, function.__module__, *modules)}"
