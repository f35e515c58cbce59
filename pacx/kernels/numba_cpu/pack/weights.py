"""Arranges a convolution's weights as the matrix products read them.

Each chunk of input channels has a matrix with an entry for every output channel and (tap, channel),
the taps in the order of their phases. Forward, and the gradient, have outputs side by side.
Backward reads the transpose. The items of these steps are chunks.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Job, Task
from pacx.kernels.numba_cpu.simd.memory import add_row

OUTPUTS_AT_ONCE = 16  # whose filters stay in the first-level cache while they are gathered


@inlined
def chunk_channels(job: Job, chunk: int) -> tuple[int, int]:
    """The first input channel of a chunk, and how many it has. It lies within one group."""
    within = chunk % job.group_chunks * job.chunk
    return chunk // job.group_chunks * job.group_in + within, min(job.chunk, job.group_in - within)


@inlined
def _locate(job: Job, chunk: int) -> tuple[int, int, int]:
    """The chunk's size, its first filter in the caller's array, and where its matrix starts."""
    first, count = chunk_channels(job, chunk)
    within = first % job.group_in
    filters = (first - within) * job.group_out * job.all_taps + within * job.weights.input_stride
    return count, filters, first * job.all_taps * job.weights.pitch


def arrange(job: Job, task: Task) -> None:
    weights = job.weights
    for chunk in range(task.first, task.last):
        count, filters, matrix = _locate(job, chunk)
        for o in range(0, job.group_out, OUTPUTS_AT_ONCE):
            for t in range(job.all_taps):
                taps = weights.given + (filters + o * weights.output_stride + weights.order[t])
                for c in range(count):
                    row = weights.arranged + (matrix + (t * count + c) * weights.pitch + o)
                    for i in range(min(OUTPUTS_AT_ONCE, job.group_out - o)):
                        row[i] = taps[c * weights.input_stride + i * weights.output_stride]


def arrange_transposed(job: Job, task: Task) -> None:
    weights = job.weights
    for chunk in range(task.first, task.last):
        count, filters, matrix = _locate(job, chunk)
        for o in range(job.group_out):
            for t in range(job.all_taps):
                taps = weights.given + (filters + o * weights.output_stride + weights.order[t])
                row = weights.arranged + (matrix + (o * job.all_taps + t) * count)
                for c in range(count):
                    row[c] = taps[c * weights.input_stride]


def gather_gradient(job: Job, task: Task) -> None:
    """Adds up the partial gradients, in order, into the caller's layout."""
    weights = job.weights
    for chunk in range(task.first, task.last):
        count, filters, matrix = _locate(job, chunk)
        total = weights.partials + matrix
        for partial in range(1, weights.partial_count):
            add_row(total + partial * weights.size, total, 1, count * job.all_taps * weights.pitch)
        for o in range(job.group_out):
            for t in range(job.all_taps):
                taps = weights.gradient + (filters + o * weights.output_stride + weights.order[t])
                for c in range(count):
                    taps[c * weights.input_stride] = total[(t * count + c) * weights.pitch + o]
