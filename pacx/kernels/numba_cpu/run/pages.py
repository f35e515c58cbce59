"""Huge pages for large results, as NumPy asks for its own arrays and PyTorch does not.

Such a result is always fresh memory, and faulting it in 4 KB at a time can take longer than
computing it.
"""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

FRESH_BYTES = 32 << 20  # glibc maps anything larger anew, and reuses what is smaller


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise


def prefer_huge(address: int, size: int) -> None:
    """Only advice, which changes no value; a system may ignore or refuse it."""
    if size >= FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        whole = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(address + skipped, whole, mmap.MADV_HUGEPAGE)
