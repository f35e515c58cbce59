"""Runs a call with every array, and its scratch, against a page that cannot be touched."""

import ctypes
import mmap

import numpy as np
import pytest

from pacx.adapters.numpy import ADAPTER, arranged
from pacx.kernels.numba_cpu.run.arena import KEPT_BYTES, Arena
from pacx.testing import assert_matches_reference


def guarded(shape, dtype, at_end):
    """An array that ends, or starts, at such a page."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF  # NaN, so that an element that is never written shows
    for offset in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + inner - size if at_end else page
    return memory[start : start + size].view(dtype).reshape(shape)


def guarded_arena(size, at_end):
    made = object.__new__(Arena)
    made.bytes = guarded(-(-size // 64) * 64, np.uint8, at_end)
    made.size, made.address = KEPT_BYTES + 1, made.bytes.ctypes.data
    return made


def compare_between_guard_pages(function, arguments, at_end=True):
    def place(array):
        order = np.argsort(array.strides, kind="stable")[::-1]
        copy = guarded(array.transpose(order).shape, array.dtype, at_end).transpose(order.argsort())
        copy[...] = array
        return copy

    placed = {n: place(a) if isinstance(a, np.ndarray) else a for n, a in arguments.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ADAPTER, "empty", lambda v, _: arranged(guarded(v.shape, v.dtype, at_end), v))
        patch.setattr(Arena, "take", lambda size: guarded_arena(size, at_end))
        assert_matches_reference(function, **placed)
