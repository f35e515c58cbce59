"""Arranges a convolution's weights as the matrix products read them.

Each chunk of input channels has a matrix with an entry for every output channel and (tap, channel),
the taps in the order of their phases. Forward, and the gradient, have outputs side by side.
Backward reads the transpose.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import Job
from pacx.kernels.numba_cpu.simd.memory import (
    Pointer,
    add_row,
    advance,
    integers,
    read_row,
    reals,
)

OUTPUTS_AT_ONCE = 16  # whose filters stay in the first-level cache while they are gathered


@device
def _chunk_at(job: Job, weight: Pointer, first: int) -> tuple[int, Pointer, int]:
    """The chunk's size, its first filter in the caller's array, and where its matrix starts."""
    within = first % job.group_in
    start = (first - within) * job.group_out * job.taps + within * job.weight_in
    count = min(job.chunk, job.group_in - within)
    return count, advance(weight, start), first * job.taps * job.weight_pitch


def arrange(job: Job, weight: Pointer, first: int, last: int) -> None:
    while first < last:
        count, filters, at = _chunk_at(job, weight, first)
        for o in range(0, job.group_out, OUTPUTS_AT_ONCE):
            columns, outputs = advance(reals(weight, job.arranged), at + o), job.group_out - o
            for t in range(job.taps):
                taps = advance(filters, o * job.weight_out + integers(job.weight_order)[t])
                for c in range(count):
                    row = advance(columns, (t * count + c) * job.weight_pitch)
                    for i in range(min(OUTPUTS_AT_ONCE, outputs)):
                        row[i] = taps[c * job.weight_in + i * job.weight_out]
        first += count


def arrange_transposed(job: Job, weight: Pointer, first: int, last: int) -> None:
    while first < last:
        count, filters, at = _chunk_at(job, weight, first)
        for o in range(job.group_out):
            for t in range(job.taps):
                row = advance(reals(weight, job.arranged), at + (o * job.taps + t) * count)
                taps = advance(filters, o * job.weight_out + integers(job.weight_order)[t])
                read_row(row, taps, job.weight_in, count)
        first += count


def gather_gradient(job: Job, gradient: Pointer, first: int, last: int) -> None:
    """Adds up the slots' partial gradients, in order, into the caller's layout."""
    pitch = job.weight_pitch
    while first < last:
        count, filters, at = _chunk_at(job, gradient, first)
        total = advance(reals(gradient, job.partials), at)
        for slot in range(1, job.slots):
            add_row(advance(total, slot * job.weight_size), total, 1, count * job.taps * pitch)
        for o in range(job.group_out):
            for t in range(job.taps):
                taps = advance(filters, o * job.weight_out + integers(job.weight_order)[t])
                for c in range(count):
                    taps[c * job.weight_in] = total[(t * count + c) * pitch + o]
        first += count
