"""Runs a plan on a GPU: all of this backend that needs one, and all that calls CuPy."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.contract import Buffers, Context
from pacx.kernels.cupy_raw import source
from pacx.kernels.cupy_raw.plan import THREADS, Kernel, Launch, Plan

LEGACY_STREAM = 1  # the default stream by name: CuPy can be set to read 0 as another one


@cache
def _cupy() -> Any:
    """Imported late, so that plans can be made and read where there is no CuPy."""
    return importlib.import_module("cupy")


@cache
def capability(ordinal: int) -> int:
    return int(_cupy().cuda.Device(ordinal).compute_capability)


def run(plan: Plan, buffers: Buffers, context: Context) -> None:
    """Queues the launches on the context's device and stream. It waits for nothing."""
    cuda = _cupy().cuda
    with cuda.Device(context.device.ordinal):
        current = cuda.get_current_stream()
        if current.ptr == context.stream:
            plan.run(buffers, context, _launch)
            return
        # Leaving a `with stream` would forget a stream that the caller chose by `use`.
        _external_stream(context.stream or LEGACY_STREAM).use()
        try:
            plan.run(buffers, context, _launch)
        finally:
            current.use()


def _launch(launch: Launch, arguments: tuple[np.ndarray[Any, Any], ...]) -> None:
    _compiled(launch.kernel)(launch.grid, (THREADS,), arguments, shared_mem=launch.shared_bytes)


@cache
def _compiled(kernel: Kernel) -> Any:
    """CuPy compiles it for each device on first use there, and keeps the binary on disk."""
    return _cupy().RawKernel(source.specialised(kernel), source.symbol(kernel), source.OPTIONS)


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _external_stream(handle: int) -> Any:
    cuda = _cupy().cuda
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way
        return cuda.Stream.from_external(_StreamHandle(handle))
    return cuda.ExternalStream(handle)
