"""The package that compiles the kernels: numba-cuda, or else its successor, numba-cuda-mlir."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import numpy as np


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


cuda: Any
if importlib.util.find_spec("numba_cuda"):
    cuda, typeof = _import_numba_cuda(), importlib.import_module("numba").typeof
else:
    cuda = importlib.import_module("numba_cuda_mlir.cuda")
    typeof = cuda.typeof
