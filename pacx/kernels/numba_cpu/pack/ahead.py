"""Queues what later moves will touch, so that waiting for memory overlaps arithmetic.

These are only hints: the next block is taken to have the shape of this one.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called
from pacx.kernels.numba_cpu.job import OUTPUT, Image, Sweep
from pacx.kernels.numba_cpu.pack.moves import channel_start, tap_start
from pacx.kernels.numba_cpu.pack.spans import span_start
from pacx.kernels.numba_cpu.simd.integers import min, quotient
from pacx.kernels.numba_cpu.simd.pointers import address_of, call
from pacx.kernels.numba_cpu.simd.prefetching import GROUP
from pacx.kernels.numba_cpu.target import CACHE_LINE

_WITHIN_LINE, _WHOLE_LINES, _GAPS = CACHE_LINE - 1, -CACHE_LINE, GROUP - 1


@called
def queue_spans(job: Sweep, image: Image, start: int, channels: int, first: int, end: int) -> None:
    """So many channels from element `start` on, of the spans `first:end`. Sizes are in bytes."""
    queue, size, spans = job.prefetches, image.itemsize, image.spans[0].table
    step, pixel = image.step * size, channels * size
    for i in range(first, end):
        span = spans[i]
        runs, apart, reach = channels, image.c * size, (span.length - 1) * step
        if image.is_channels_last:
            runs, reach = 1, reach + pixel - size
            if step - pixel >= CACHE_LINE:
                runs, apart, reach = span.length, step, pixel - size
        address = address_of(image.address) + (start + span_start(image, span)) * size
        skew = _WITHIN_LINE if apart & _WITHIN_LINE else address & _WITHIN_LINE
        reach, stride = (reach + skew) & _WHOLE_LINES, CACHE_LINE
        if reach < min(_GAPS * CACHE_LINE, apart - CACHE_LINE):  # under a group: go across the runs
            runs, reach = quotient(reach, CACHE_LINE) + 1, apart * (runs - 1)
            apart, stride = CACHE_LINE, apart
        stride = min(stride, quotient(reach, _GAPS))
        for _ in range(min(runs, queue.room - queue.count)):
            lines = queue.table[queue.count]
            lines.first, lines.step, lines.last = address, stride, address + reach - _GAPS * stride
            address += apart
            queue.count += 1


def queue_taps(job: Sweep, image: Image, start: int, heads: int, first: int, end: int) -> None:
    """The same for an image shaped like K."""
    if image.taps_are_channels:
        queue_spans(job, image, start, job.tap_count, first, end)
        return
    for t in range(job.tap_count):
        queue_spans(job, image, start + tap_start(image, job.taps[t]), heads, first, end)


@called
def queue(job: Sweep, image: Image, first: int, count: int) -> None:
    """These channels of the block in hand, if the call has the image."""
    if min(image.queue, count):
        start = channel_start(job, image, first)
        call(image.queue, job, image, start, count, 0, image.spans[0].count)


@called
def queue_next_block(job: Sweep) -> None:
    """What it starts by reading. Each phase queues a share of its inputs, and the last the rest."""
    following, z, y, x = job.read_first, job.axis_z, job.axis_y, job.axis_x
    if job.next_sample < 0:
        return
    while following:
        image = following[0]
        spans, following = image.spans[0], image.read_next
        start, which = job.next_sample * image.n, spans.origin
        start += (z.next_origins[which] - z.origins[which]) * image.z
        start += (y.next_origins[which] - y.origins[which]) * image.y
        start += (x.next_origins[which] - x.origins[which]) * image.x
        first = quotient(spans.count * job.phase, job.phase_count)
        end = quotient(spans.count * (job.phase + 1), job.phase_count)
        if which == OUTPUT:
            first, end = 0, spans.count * quotient(job.phase + 1, job.phase_count)
        call(image.queue, job, image, start, image.first_read, first, end)
