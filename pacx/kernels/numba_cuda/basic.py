# mypy: allow-untyped-decorators
"""Sums, copies and plain numbers."""

from __future__ import annotations

from numba import cuda

from pacx.kernels.numba_cuda.indexing import ZERO, Array, Real, owned


@cuda.jit
def partial_sums(terms: Array, parts: Array) -> None:
    """`sum(a,b) terms[a,c,b]` in `P` parts: one thread writes each `parts[c,p]`.

    A part is the sum of every `P`-th term, so the order depends on the shapes alone.
    """
    outer, _, inner = terms.shape
    part_count = parts.shape[1]
    for index in owned(parts.size):
        c, part = divmod(index, part_count)
        total = ZERO
        for term in range(part, outer * inner, part_count):
            a, b = divmod(term, inner)
            total += terms[a, c, b]
        parts[c, part] = total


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
    """`target = source`, of any dtypes and strides; one thread writes each element."""
    for index in owned(target.size):
        target.flat[index] = source.flat[index]


@cuda.jit
def fill(value: Real, target: Array) -> None:
    """`target = value`; one thread writes each element."""
    for index in owned(target.size):
        target.flat[index] = value
