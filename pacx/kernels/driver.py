"""The NVIDIA driver itself. It needs no package, so it can explain them all, and serve them all."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_ERROR_NO_DEVICE = 100
_NO_GPU = "the NVIDIA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]


class Driver(NamedTuple):
    cuda: tuple[int, int] = (0, 0)  # the newest CUDA that it supports
    cards: tuple[Card, ...] = ()  # by ordinal
    error: str = ""  # why there are none


class _Failure(RuntimeError):
    pass


@cache
def probe() -> Driver:
    """Starts the driver, as any use of CUDA does, but creates no context."""
    try:
        library = _load()
    except OSError:
        return Driver(
            error=f"there is no NVIDIA driver ({_LIBRARY} was not found): install one that "
            "supports CUDA 12 or newer"
        )
    cuda = (0, 0)
    try:
        version = _integer(library, "cuDriverGetVersion")
        cuda = (version // 1000, version % 1000 // 10)
        _call(library, "cuInit", 0)
        count = _integer(library, "cuDeviceGetCount")
        cards = tuple(_card(library, ordinal) for ordinal in range(count))
    except _Failure as failure:
        return Driver(cuda, error=str(failure))
    return Driver(cuda, cards, "" if cards else _NO_GPU)


class entered:
    """`with entered(1):` makes that GPU current for CuPy, Numba and torch alike.

    Their own ways of leaving a device set the one before, which in a new thread is cuda:0, and so
    make a context there, of some hundred megabytes. This touches no other device.
    """

    __slots__ = ("_ordinal", "_pushed")

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal

    def __enter__(self) -> None:
        library, current = _load(), ctypes.c_int(-1)
        library.cuCtxGetDevice(ctypes.byref(current))  # fails in a thread with no context
        self._pushed = False
        if current.value != self._ordinal:
            _call(library, "cuCtxPushCurrent_v2", _primary_context(self._ordinal))
            # No context means cuda:0 to the libraries, and CuPy sets it only once in a thread.
            self._pushed = self._ordinal > 0 or current.value >= 0

    def __exit__(self, *error: object) -> None:
        if self._pushed:
            _call(_load(), "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@cache
def _primary_context(ordinal: int) -> ctypes.c_void_p:
    """The one that every library shares."""
    library, context = _load(), ctypes.c_void_p()
    _call(library, "cuInit", 0)
    device = _integer(library, "cuDeviceGet", ordinal)
    _call(library, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@cache
def _load() -> Any:
    return ctypes.CDLL(_LIBRARY)


def _card(library: Any, ordinal: int) -> Card:
    device = _integer(library, "cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    _call(library, "cuDeviceGetName", name, len(name), device)
    major = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    return Card(name.value.decode(errors="replace"), (major, minor))


def _integer(library: Any, function: str, *arguments: int) -> int:
    result = ctypes.c_int()
    _call(library, function, ctypes.byref(result), *arguments)
    return result.value


def _call(library: Any, function: str, *arguments: Any) -> None:
    status = getattr(library, function)(*arguments)
    if status == _ERROR_NO_DEVICE:
        raise _Failure(_NO_GPU)
    if status:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        cause = text.value.decode(errors="replace") if text.value else f"error {status}"
        raise _Failure(f"the NVIDIA driver does not start ({function}: {cause}): check nvidia-smi")
