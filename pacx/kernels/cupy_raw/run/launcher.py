"""Runs a schedule on a GPU: all of this backend that needs one, and all that calls CuPy."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from pacx.kernels.contract import Context
from pacx.kernels.cupy_raw.plan.schedule import (
    DEFAULT_SHARED_BYTES,
    Kernel,
    Launch,
    Schedule,
    ceil_div,
)
from pacx.kernels.cupy_raw.run import source
from pacx.kernels.cupy_raw.run.binding import Binding
from pacx.kernels.driver import entered, probe

LEGACY_STREAM = 1  # the default stream by name: CuPy can be set to read 0 as another one
SCRATCH_ALIGNMENT = 256  # as if each scratch array had an allocation of its own
_OPTING_IN = threading.Lock()


@cache
def _cupy() -> Any:
    """Imported late, so that plans can be made and read where there is no CuPy."""
    return importlib.import_module("cupy")


def capability(ordinal: int) -> int:
    """Asking CuPy would make a context on cuda:0."""
    major, minor = probe().cards[ordinal].capability
    return 10 * major + minor


class Launcher:
    """A schedule on one device."""

    def __init__(self, ordinal: int, schedule: Schedule, names: Sequence[str]) -> None:
        self._ordinal, self._turn = ordinal, threading.Lock()
        self._binding = Binding(schedule, names)
        sizes = [ceil_div(size, SCRATCH_ALIGNMENT) for size in schedule.scratch.values()]
        *self._offsets, end = accumulate([n * SCRATCH_ALIGNMENT for n in sizes], initial=0)
        self._scratch_shape = (end // 4,)
        with entered(ordinal):
            self._steps = [
                (_function(each), each.grid, (each.kernel.threads,), arguments, each.shared_bytes)
                for each, arguments in zip(schedule.launches, self._binding.arguments, strict=True)
            ]

    def __call__(self, addresses: Sequence[int], context: Context) -> None:
        """Queues the launches on the context's stream. It waits for nothing."""
        if self._offsets:
            scratch = context.allocate(self._scratch_shape, "float32")
            addresses = [*addresses, *[scratch.address + offset for offset in self._offsets]]
        stream = cupy_stream(context.stream or LEGACY_STREAM)
        with self._turn, entered(self._ordinal):
            self._binding.fill(addresses)
            for function, grid, block, arguments, shared_bytes in self._steps:
                function(grid, block, arguments, shared_mem=shared_bytes, stream=stream)


def _function(launch: Launch) -> Any:
    """Ready for this launch on the current device."""
    function = _compiled(launch.kernel)
    if launch.shared_bytes > DEFAULT_SHARED_BYTES:
        with _OPTING_IN:  # another launch of the same kernel may need more
            if function.max_dynamic_shared_size_bytes < launch.shared_bytes:
                function.max_dynamic_shared_size_bytes = launch.shared_bytes
    return function


@cache
def _compiled(kernel: Kernel) -> Any:
    """CuPy compiles it for each device on first use there, and keeps the binary on disk."""
    return _cupy().RawKernel(source.specialised(kernel), source.symbol(kernel), source.OPTIONS)


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@lru_cache(maxsize=64)
def cupy_stream(handle: int) -> Any:
    """It only names the stream, and owns nothing."""
    cuda = _cupy().cuda
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way
        return cuda.Stream.from_external(_StreamHandle(handle))
    return cuda.ExternalStream(handle)
