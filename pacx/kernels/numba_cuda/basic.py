# mypy: allow-untyped-decorators
"""Sums, copies and plain numbers."""

from __future__ import annotations

from pacx.kernels.numba_cuda.compiler import cuda
from pacx.kernels.numba_cuda.indexing import INFINITY, ZERO, Array, Real, owned, split_tap


@cuda.jit(device=True)
def add(total: Real, lost: Real, term: Real) -> tuple[Real, Real]:
    """One step of Kahan's sum, whose error does not grow with the number of terms."""
    term += lost
    rounded = total + term
    return rounded, term - (rounded - total) if abs(rounded) < INFINITY else ZERO


@cuda.jit
def partial_sums(terms: Array, parts: Array) -> None:
    """`sum(j) terms[a,j,b]` in `P` parts: one thread writes each `parts[a,p,b]`.

    A part is the sum of every `P`-th term, so the order depends on the shapes alone.
    """
    _, part_count, inner = parts.shape
    for index in owned(parts.size):
        rest, b = divmod(index, inner)
        a, part = divmod(rest, part_count)
        total, lost = ZERO, ZERO
        for j in range(part, terms.shape[1], part_count):
            total, lost = add(total, lost, terms[a, j, b])
        parts[a, part, b] = total


@cuda.jit
def write_numbers(numbers: tuple[Real, ...], table: Array) -> None:
    """`table[j] = numbers[j]`; one thread writes each.

    The numbers travel as the launch's arguments. A copy from the host would wait for the stream,
    and a CUDA graph would read its source again long after that was freed.
    """
    for j in owned(table.size):
        table[j] = numbers[j]


@cuda.jit
def copy(source: Array, target: Array) -> None:
    """`target = source`, of eight axes and any dtypes and strides; one thread writes each."""
    for index in owned(target.size):
        n, h, t, q = split_tap(index, target.shape)
        target[n, h][t][q] = source[n, h][t][q]


@cuda.jit
def fill(value: Real, target: Array) -> None:
    """`target = value`, of one axis; one thread writes each element."""
    for index in owned(target.size):
        target[index] = value
