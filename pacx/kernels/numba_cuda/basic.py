# mypy: allow-untyped-decorators, no-warn-return-any
"""Sums and copies of arrays with any strides, fills, and plain numbers."""

from __future__ import annotations

from collections.abc import Iterator
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from pacx.kernels.numba_cuda import views
from pacx.kernels.numba_cuda.builder import NUMBERS, Builder, Launch
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import split
from pacx.kernels.numba_cuda.reals import ZERO, Flat, Real, add_exactly
from pacx.kernels.stages import Array

MAX_AXES = 8
MAX_PARTS = 2**22  # the scratch of one sum, in elements
SHORT_SUM = 64  # terms, which one thread adds
NUMBERS_PER_LAUNCH = 32


class Loop(NamedTuple):
    """An axis, with how far one step along it moves in the source, in the target and in a sum."""

    size: int
    source: int
    target: int = 0
    part: int = 0


class Nest(NamedTuple):
    loops: tuple[Loop, ...]  # the innermost first
    depth: int  # how many of them count
    size: int


@device
def _place(nest: Nest, index: int) -> tuple[int, int, int]:
    source = target = part = 0
    for level in range(nest.depth):
        loop = nest.loops[level]
        index, step = split(index, loop.size)
        source += step * loop.source
        target += step * loop.target
        part += step * loop.part
    return source, target, part


def _nest(loops: list[Loop]) -> Nest:
    """In the order of the source's memory, with loops joined where one continues another."""
    joined: list[Loop] = []
    moving = [loop for loop in loops if loop.size > 1]
    for loop in sorted(moving, key=lambda each: abs(each.source)):
        if joined and loop[1:] == tuple([joined[-1].size * step for step in joined[-1][1:]]):
            joined[-1] = joined[-1]._replace(size=joined[-1].size * loop.size)
        else:
            joined.append(loop)
    spare = [Loop(1, 0)] * (MAX_AXES - len(joined))
    return Nest((*joined, *spare), len(joined), prod(loop.size for loop in joined))


def _loops(source: Array, target: Array) -> list[Loop]:
    return [*map(Loop, source.shape, views.steps(source), views.steps(target))]


def _flat(array: Array) -> tuple[views.Memory, int]:
    memory = views.memory(array)
    return memory, array.offset - memory.first


@cuda.jit
def copy(nest: Nest, source: Flat, first: int, target: Flat, start: int) -> None:
    """`target = source`, of any dtypes. One thread writes each element."""
    if cuda.grid(1) < nest.size:
        read, written, _ = _place(nest, cuda.grid(1))
        target[start + written] = source[first + read]


def copying(source: Array, target: Array) -> Launch:
    nest = _nest(_loops(source, target))
    return Launch.of(copy, target.size, nest, *_flat(source), *_flat(target))


@cuda.jit
def add_up(
    kept: Nest,
    summed: Nest,
    parts: int,
    adds: bool,
    terms: Flat,
    first: int,
    sums: Flat,
    start: int,
) -> None:
    """`sums = the sum of terms over some axes`, in parts. One thread writes each part of each.

    A part has every `parts`-th term, so the order of a sum depends on the layouts alone.
    """
    if cuda.grid(1) >= kept.size:
        return
    read, written, part = _place(kept, cuda.grid(1))
    read -= part * summed.loops[0].source
    total, lost = sums[start + written] if adds else ZERO, ZERO
    while part < summed.size:
        total, lost = add_exactly(total, lost, terms[first + read + _place(summed, part)[0]])
        part += parts
    sums[start + written] = total


def sum_into(b: Builder, terms: Array, total: Array, adds: bool) -> None:
    """Sums over the axes on which `total` has size one. A long sum takes two rounds."""
    loops = _loops(terms, total)
    summed = _nest([loop for loop in loops if not loop.target])
    parts = min(isqrt(summed.size) * 8, summed.size // 8, MAX_PARTS // total.size)
    if summed.size > SHORT_SUM and parts > 1:
        partial = b.scratch("parts of a sum", *total.shape, parts)
        by_part = Loop(parts, summed.loops[0].source, 1, 1)
        kept = [*map(Loop, total.shape, views.steps(terms), partial.strides), by_part]
        arrays = (*_flat(terms), *_flat(partial))
        b.add(add_up, partial.size, _nest(kept), summed, parts, False, *arrays)
        terms, summed = partial, _nest([Loop(parts, 1)])
        loops = [*map(Loop, total.shape, partial.strides, views.steps(total))]
    nest = _nest([loop for loop in loops if loop.target])
    b.add(add_up, total.size, nest, summed, 1, adds, *_flat(terms), *_flat(total))


def sum_by_channel(b: Builder, name: str | None, terms: Array) -> None:
    """The gradient of a parameter with one value for each channel of `terms`, or one for all."""
    if b.wants(name):
        gradient = views.reshaped(b.arrays[f"grad_{name}"], 1, -1, *[1] * (len(terms.shape) - 2))
        sum_into(b, terms, gradient, f"grad_{name}" in b.stage.adds)


@cuda.jit
def fill(value: Real, target: Flat) -> None:
    """`target = value`. One thread writes each element."""
    if cuda.grid(1) < target.size:
        target[cuda.grid(1)] = value


def filling(value: float, dense: Array) -> Launch:
    return Launch.of(fill, dense.size, np.float32(value), views.memory(dense))


def clear_result(b: Builder, name: str) -> None:
    """Unless the stage adds to it."""
    if name not in b.stage.adds:
        b.schedule.launches.append(filling(0, b.arrays[name]))


@cuda.jit
def write_numbers(numbers: tuple[Real, ...], table: Flat) -> None:
    """`table[j] = numbers[j]`. One thread writes each.

    The numbers travel as the launch's arguments. A copy from the host would wait for the stream,
    and a CUDA graph would read its source again long after that was freed.
    """
    if cuda.grid(1) < table.size:
        table[cuda.grid(1)] = numbers[cuda.grid(1)]


def writing_numbers(values: list[float], dtype: str) -> Iterator[Launch]:
    table = views.memory(Array.scratch(NUMBERS, (len(values),), dtype))
    for start in range(0, len(values), NUMBERS_PER_LAUNCH):
        some = values[start : start + NUMBERS_PER_LAUNCH]
        padded = tuple(map(np.dtype(dtype).type, some + [0.0] * (NUMBERS_PER_LAUNCH - len(some))))
        part = table._replace(first=start, size=len(some))
        yield Launch.of(write_numbers, part.size, padded, part)
