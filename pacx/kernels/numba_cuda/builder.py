"""A call's launches so far, and the stage that is being planned. It needs no GPU.

What a stage leaves out becomes a constant that repeats: no bias is a bias of zeros, and no
`spatial_sigma` an infinite one. So the kernels have few special cases.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.contract import Layout
from pacx.kernels.numba_cuda import views
from pacx.kernels.numba_cuda.arrays import Image
from pacx.kernels.numba_cuda.views import ORIGIN, Memory
from pacx.kernels.numba_cuda.windows import Axis, Windows
from pacx.kernels.stages import Array, Box, Stage
from pacx.spec.geometry import Shape
from pacx.spec.operands import operand

THREADS, WARP = 128, 32
MIN_BLOCKS = 128  # Numba warns of fewer; the spare ones end at once
INT32_LIMIT = 2**31  # a launch with a larger index or size has 64-bit integers
NUMBERS = "plain numbers"


class Launch(NamedTuple):
    kernel: Any
    blocks: int
    threads: int
    arguments: tuple[Any, ...]  # memories, numbers, and tuples of them
    index: type  # of each Python integer among them

    @classmethod
    def of(cls, kernel: Any, count: int, *arguments: Any, threads: int = THREADS) -> Launch:
        """`kernel(*arguments)`, with at least `count` threads."""
        index = np.int32 if max(count, *_sizes(arguments)) < INT32_LIMIT else np.int64
        return cls(kernel, max(-(-count // threads), MIN_BLOCKS), threads, arguments, index)


def _sizes(value: Any) -> Iterator[int]:
    """Of every integer that a kernel is given, or must hold to find a position."""
    if isinstance(value, Memory):
        yield value.size
    elif isinstance(value, Axis):
        reach = value.window * abs(value.dilation) + 2 * abs(value.pad)
        yield max(value.input, value.output) * max(value.stride, value.up) + reach
    elif isinstance(value, tuple):
        yield positions(value) if isinstance(value, Windows) else 0
        for item in value:
            yield from _sizes(item)
    elif isinstance(value, int):
        yield abs(value)


class Schedule(NamedTuple):
    launches: list[Launch]
    scratch: dict[str, Layout]  # flat
    numbers: list[float]  # what the scratch NUMBERS is to hold
    uses_patches: bool = True  # benchmarks and tests may turn off `tiled` and `bilateral`


class Builder:
    """Of one stage. Its pictures and its geometry have three spatial axes."""

    def __init__(self, schedule: Schedule, stage: Stage) -> None:
        self.schedule, self.stage, self.problem = schedule, stage, stage.problem
        self.geometry, self.rank = stage.problem.geometry.lifted(), len(stage.problem.geometry.axes)
        self.real: Any = np.dtype(stage.real).type
        self.arrays = {
            name: views.lifted(array, self.rank)
            if operand(name).is_image or name == "stored_kernel"
            else array
            for name, array in stage.arrays.items()
            if stage.kind not in ("reduce", "clear")
        }
        for name, value in self.problem.options.flags:
            self.arrays[name] = self.numbers((), value)
        for name, shape, values in self.problem.options.numbers:
            self.arrays[name] = self.numbers(shape, *values)
        self.packing = (1, 1, 1, *stage.packing)[-3:]
        self.outputs = Box(ORIGIN, self.geometry.output)
        if stage.band:
            self.outputs = Box((*ORIGIN, *stage.band.start)[-3:], (1, 1, *stage.band.size)[-3:])

    def add(self, kernel: Any, count: int, *arguments: Any, threads: int = THREADS) -> None:
        if count:
            self.schedule.launches.append(Launch.of(kernel, count, *arguments, threads=threads))

    def scratch(self, name: str, *shape: int) -> Array:
        """A later stage that asks for the same name gets the same memory."""
        array, known = Array.scratch(name, shape, self.stage.real), self.schedule.scratch
        if array.name not in known or known[array.name].shape[0] < array.size:
            known[array.name] = Layout.dense((array.size,), array.dtype)
        return array

    def numbers(self, shape: Shape, *values: float) -> Array:
        table, run = self.schedule.numbers, list(values)
        places = range(len(table) - len(run) + 1)
        start = next((j for j in places if table[j : j + len(run)] == run), len(table))
        table[start : start + len(run)] = run
        return Array.scratch(NUMBERS, shape, self.stage.real)._replace(offset=start)

    def constant(self, value: float, axes: int = 5) -> Array:
        return self.numbers((1,) * axes, value)

    def image(self, name: str, default: float = 0) -> Image:
        return views.image(self.arrays.get(name) or self.constant(default))

    def parameter(self, name: str | None, default: float = 0) -> Memory:
        return views.memory(self.arrays.get(name or "") or self.constant(default))

    def start_of(self, name: str) -> Image:
        """What a kernel adds its sums to, to get this result."""
        if name in self.stage.adds:
            return self.image(name)
        if name == "y" and "bias" in self.arrays:
            return views.image(views.reshaped(self.arrays["bias"], 1, -1, 1, 1, 1))
        return views.image(self.constant(0))

    def wants(self, *names: str | None) -> bool:
        return any(f"grad_{name}" in self.arrays for name in names)

    def windows(self) -> Windows:
        return views.windows(self.geometry, self.problem.batch, self.outputs, self.packing)

    def adjoint(self, w: Windows) -> Windows:
        return views.adjoint(w, self.stage.band is not None)


def positions(w: Windows) -> int:
    """How many a launch owns, in all its items."""
    return w.batch * prod(w.owned.size)
