"""Aligned scratch memory, kept between calls because fresh pages cost more than a small call."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from pacx.kernels.numba_cpu.target import CACHE_LINE

KEPT_BYTES = 16 << 20  # a larger arena is not kept


class Arena:
    spare: ClassVar[list[Arena]] = []

    def __init__(self, size: int) -> None:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        self.bytes = memory[-memory.ctypes.data % CACHE_LINE :][:size]
        self.size, self.address = size, self.bytes.ctypes.data

    @classmethod
    def take(cls, size: int) -> Arena:
        try:
            arena = cls.spare.pop()
        except IndexError:
            return cls(size)
        return arena if arena.size >= size else cls(size)

    def give_back(self) -> None:
        if self.size <= KEPT_BYTES:
            self.spare.append(self)
