"""The bytes of a schedule's arguments: made once, with only the addresses written for a call."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pacx.kernels.cupy_raw.plan.schedule import Address, Schedule

FIELD_BYTES = 8


class _Argument(np.ndarray[Any, Any]):
    """It remembers its interface. CuPy reads that on each launch, and NumPy makes it anew, which
    is over half of what a launch costs the host."""

    @cached_property
    def __array_interface__(self) -> dict[str, Any]:
        return self.view(np.ndarray).__array_interface__


class Binding:
    """`arguments` has a tuple for each launch, of NumPy arrays of one element: CuPy passes those
    by value. `fill` rewrites them in place, so callers on several threads take turns."""

    def __init__(self, schedule: Schedule, names: Sequence[str]) -> None:
        numbers = {name: i for i, name in enumerate([*names, *schedule.scratch])}
        fields = [f for launch in schedule.launches for struct in launch.arguments for f in struct]
        self._blanks = [
            (place, numbers[field.array], field.offset)
            for place, field in enumerate(fields)
            if isinstance(field, Address)
        ]
        values = [0 if isinstance(field, Address) else field for field in fields]
        form = "".join("d" if isinstance(value, float) else "q" for value in values)
        data = bytearray(struct.pack(form, *values))
        self._fields = memoryview(data).cast("Q")

        self.arguments: list[tuple[np.ndarray[Any, Any], ...]] = []
        start = 0
        for launch in schedule.launches:
            arguments = []
            for width in [FIELD_BYTES * len(argument) for argument in launch.arguments]:
                arguments.append(np.frombuffer(data, f"V{width}", 1, start).view(_Argument))
                start += width
            self.arguments.append(tuple(arguments))

    def fill(self, addresses: Sequence[int]) -> None:
        """Takes those of the call's arrays, then those of the scratch arrays."""
        fields = self._fields
        for place, array, offset in self._blanks:
            fields[place] = addresses[array] + offset
