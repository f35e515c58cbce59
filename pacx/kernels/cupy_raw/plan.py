"""A call as data: which kernels run, on what grids, with which arguments.

A plan holds no address, only the names of arrays, so one plan serves every call of the same
shapes. Whatever can launch a kernel can run it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.contract import Buffers, Context

THREADS = 128  # in every block
WARP = 32
WARPS = THREADS // WARP
ITEM_BYTES = {"bool": 1, "float16": 2, "bfloat16": 2, "tf32": 4, "float32": 4, "float64": 8}

Triple = tuple[int, ...]  # z, y, x
Constants = Mapping[str, int | Triple]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Target(NamedTuple):
    """What a plan depends on, beyond the call's shapes."""

    capability: int  # 90 for sm_90
    allow_tf32: bool = False
    band_elements: tuple[int, int] = (2**23, 2**26)  # of K at a time: always allowed, and at most


class Kernel(NamedTuple):
    """One specialisation of the kernel in `cuda/{name}.cu`."""

    name: str
    types: tuple[tuple[str, str], ...]  # the C++ alias, and a dtype
    constants: tuple[tuple[str, int | Triple], ...]


class Address(NamedTuple):
    array: str
    offset: int = 0  # in bytes


# A kernel's argument is passed by value, and is made of 8-byte fields. Null is 0.
Argument = tuple[int | float | Address, ...]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int]
    shared_bytes: int
    arguments: tuple[Argument, ...]

    @cached_property
    def _template(self) -> tuple[bytes, list[tuple[int, str, int]], np.dtype[Any]]:
        """The fields' bytes but for the addresses, where those go, and the arguments' layout."""
        fields = [field for argument in self.arguments for field in argument]
        blanks = [(8 * i, *field) for i, field in enumerate(fields) if isinstance(field, Address)]
        values = [0 if isinstance(field, Address) else field for field in fields]
        form = "".join("d" if isinstance(value, float) else "q" for value in values)
        layout = np.dtype([("", f"V{8 * len(argument)}") for argument in self.arguments])
        return struct.pack(form, *values), blanks, layout

    def bind(self, addresses: Mapping[str, int]) -> tuple[np.ndarray[Any, Any], ...]:
        """Each argument as a NumPy array of one element, which holds its bytes."""
        template, blanks, layout = self._template
        data = bytearray(template)
        for place, array, offset in blanks:
            struct.pack_into("Q", data, place, addresses[array] + offset)
        record = np.frombuffer(data, layout)
        return tuple([record[name] for name in layout.names or ()])


class Plan(NamedTuple):
    scratch: tuple[tuple[str, int, str], ...]  # name, elements and dtype
    launches: tuple[Launch, ...]

    def run(
        self,
        buffers: Buffers,
        context: Context,
        launch: Callable[[Launch, tuple[np.ndarray[Any, Any], ...]], None],
    ) -> None:
        """Allocates the scratch arrays and calls `launch` for each launch, in order."""
        scratch = {name: context.allocate((size,), dtype) for name, size, dtype in self.scratch}
        addresses = {name: buffer.address for name, buffer in {**buffers, **scratch}.items()}
        for step in self.launches:
            launch(step, step.bind(addresses))
