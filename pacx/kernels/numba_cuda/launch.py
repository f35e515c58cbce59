"""Runs a plan on a GPU. No other part of this backend needs one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
from numba import cuda

from pacx.kernels.contract import Buffer
from pacx.kernels.numba_cuda.plan import THREADS_PER_BLOCK, Launch

_compiled: dict[tuple[Any, ...], Any] = {}


def run(launches: Iterable[Launch], ordinal: int, stream: int) -> None:
    """Queues the launches on the stream with this handle, and returns without waiting."""
    arrays: dict[tuple[Any, ...], Any] = {}  # wrapping is slow, and launches share most buffers

    def as_array(buffer: Buffer) -> Any:
        key = (buffer.address, buffer.shape, buffer.strides, buffer.dtype)
        if key not in arrays:
            arrays[key] = _device_array(buffer)
        return arrays[key]

    with cuda.gpus[ordinal]:
        queue = cuda.external_stream(stream)
        for launch in launches:
            arguments = with_arrays(launch.arguments, as_array)
            _compile(launch)[launch.blocks, THREADS_PER_BLOCK, queue](*arguments)


def with_arrays(value: Any, as_array: Callable[[Buffer], Any]) -> Any:
    """A launch's arguments, with an array in place of each buffer."""
    if isinstance(value, Buffer):
        return as_array(value)
    if isinstance(value, tuple):
        items = [with_arrays(item, as_array) for item in value]
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return value


def signature(launch: Launch) -> tuple[Any, ...]:
    """The arguments' types. Arrays may have any strides, so a new shape never compiles again."""

    def strided(buffer: Buffer) -> Any:
        return np.empty((3,) * len(buffer.shape), buffer.dtype)[::2]

    return tuple([numba.typeof(argument) for argument in with_arrays(launch.arguments, strided)])


def _compile(launch: Launch) -> Any:
    # Buffers inside tuples have fixed ranks, and the dtype of those outside.
    kinds = [(b.dtype, len(b.shape)) for b in launch.arguments if isinstance(b, Buffer)]
    key = (launch.kernel, *kinds)
    if key not in _compiled:
        _compiled[key] = cuda.jit(signature(launch))(launch.kernel.py_func)
    return _compiled[key]


def _device_array(buffer: Buffer) -> Any:
    dtype = np.dtype(buffer.dtype)
    interface = {
        "version": 3,
        "data": (buffer.address, False),
        "shape": buffer.shape,
        "strides": tuple([stride * dtype.itemsize for stride in buffer.strides]),
        "typestr": dtype.str,
    }
    return cuda.from_cuda_array_interface(interface, owner=buffer.owner, sync=False)
