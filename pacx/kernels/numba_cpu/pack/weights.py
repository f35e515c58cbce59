"""Arranges a convolution's weights as the matrix products read them.

Each chunk of input channels has a matrix with an entry for every output channel and (tap, channel),
the taps in the order of their phases. Forward, and the gradient, have outputs side by side.
Backward reads the transpose. The items of these steps are chunks.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.ops.steps import Task
from pacx.kernels.numba_cpu.pack.transpose import transpose
from pacx.kernels.numba_cpu.simd.integers import min
from pacx.kernels.numba_cpu.simd.memory import add_row
from pacx.kernels.numba_cpu.simd.pointers import Call, Integers, Pointer, Reals, call
from pacx.kernels.numba_cpu.simd.product import put_pairs
from pacx.kernels.numba_cpu.simd.records import Record
from pacx.kernels.numba_cpu.simd.tiles import register_lanes

OUTPUTS_AT_ONCE = 16  # whose filters stay in the first-level cache while they are gathered


class Matrix(Record):
    """One chunk's."""

    start: int  # among the arranged weights
    channels: int
    first_filter: int  # in the caller's array


class Weights(Record):
    given: Reals
    gradient: Reals
    arranged: Reals
    partials: Reals  # each slot's share of the gradient, arranged
    partial_count: int
    size: int  # when arranged
    matrices: Pointer[Matrix]
    outputs: int  # of a group
    pitch: int  # the room for those
    taps: int
    order: Integers  # of the taps
    input_stride: int  # in the caller's array
    output_stride: int
    move_filters: Call
    pair_rows: Call  # if the products take pairs of bfloat16s


def pair_rows(rows: Reals, pitch: int, count: int, length: int) -> None:
    """Row `j` becomes the pairs of the rows `2 * j` and `2 * j + 1`; an odd last one has zeros."""
    width = register_lanes(rows)
    for j in range(0, count, 2):
        to, row = rows + (j >> 1) * pitch, rows + j * pitch
        for i in range(0, length, width):
            put_pairs(to + i, row + i, row + (pitch + i), length - i, j + 1 < count)


def copy_filters(
    weights: Weights, rows: Reals, pitch: int, filters: Reals, step: int, count: int, writes: int
) -> None:
    """`rows[t * pitch + i] = filters[i * step + order[t]]` for `i < count`, or the reverse."""
    for t in range(weights.taps):
        row, tap = rows + t * pitch, filters + weights.order[t]
        to, to_step, source, source_step = (tap, step, row, 1) if writes else (row, 1, tap, step)
        for i in range(count):
            to[i * to_step] = source[i * source_step]


def transpose_filters(
    weights: Weights, rows: Reals, pitch: int, filters: Reals, step: int, count: int, writes: int
) -> None:
    """The same in vectors, where the taps are in order."""
    if writes:
        transpose(filters, step, rows, pitch, weights.taps, count, False, False)
    else:
        transpose(rows, pitch, filters, step, count, weights.taps, False, False)


@inlined
def _move_matrix(
    weights: Weights, matrix: Matrix, rows: Reals, filters: Reals, writes: int
) -> None:
    """With outputs side by side."""
    pitch, step = matrix.channels * weights.pitch, weights.output_stride
    for o in range(0, weights.outputs, OUTPUTS_AT_ONCE):
        outputs = min(OUTPUTS_AT_ONCE, weights.outputs - o)
        for c in range(matrix.channels):
            row = rows + (matrix.start + c * weights.pitch + o)
            first = filters + (matrix.first_filter + o * step + c * weights.input_stride)
            call(weights.move_filters, weights, row, pitch, first, step, outputs, writes)


def arrange(weights: Weights, task: Task) -> None:
    for chunk in range(task.first, task.last):
        matrix = weights.matrices[chunk]
        _move_matrix(weights, matrix, weights.arranged, weights.given, False)
        for t in range(weights.taps):
            rows = weights.arranged + (matrix.start + t * matrix.channels * weights.pitch)
            call(weights.pair_rows, rows, weights.pitch, matrix.channels, weights.outputs)


def arrange_transposed(weights: Weights, task: Task) -> None:
    for chunk in range(task.first, task.last):
        matrix = weights.matrices[chunk]
        rows, count = weights.arranged + matrix.start, matrix.channels
        pitch, step = weights.taps * count, weights.input_stride
        for o in range(weights.outputs):
            first = weights.given + (matrix.first_filter + o * weights.output_stride)
            call(weights.move_filters, weights, rows + o * pitch, count, first, step, count, False)
        call(weights.pair_rows, rows, pitch, weights.outputs, pitch)


def gather_gradient(weights: Weights, task: Task) -> None:
    """Adds up the partial gradients, in order, into the caller's layout."""
    for chunk in range(task.first, task.last):
        matrix = weights.matrices[chunk]
        total = weights.partials + matrix.start
        size = matrix.channels * weights.taps * weights.pitch
        for partial in range(1, weights.partial_count):
            add_row(total + partial * weights.size, total, 1, size)
        _move_matrix(weights, matrix, weights.partials, weights.gradient, True)
