"""The commands hold NumPy arrays, and move them only for a backend that runs on a GPU."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from pacx import kernels
from pacx.spec.problem import Array


def to_backend(values: NDArray[Any] | None, backend: str) -> Array:
    kernels.load(backend)
    if values is None or kernels.BACKENDS[backend].device == "cpu":
        return values
    import cupy

    return cupy.asarray(values)


def to_host(array: Array) -> NDArray[Any]:
    """Waits for the device, if there is one."""
    values: NDArray[Any] = array.get() if hasattr(array, "get") else array
    return values
