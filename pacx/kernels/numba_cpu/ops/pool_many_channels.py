"""Forward pooling of many channels, with channels in a tile's lanes instead of pixels.

A tap shifts a tile of pixels off its cache lines, which halves the rate of loads. A tile of
channels is aligned for every tap, and neighbouring outputs share its load: worth two transposes.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.job import Image, Span
from pacx.kernels.numba_cpu.ops.adapt import Adapting, read_block
from pacx.kernels.numba_cpu.pack.channels import clear_between
from pacx.kernels.numba_cpu.pack.moves import channel_start
from pacx.kernels.numba_cpu.pack.spans import span_start
from pacx.kernels.numba_cpu.simd.integers import max, min, quotient, remainder
from pacx.kernels.numba_cpu.simd.pointers import Call, Reals, call
from pacx.kernels.numba_cpu.simd.prefetching import prefetch_queued
from pacx.kernels.numba_cpu.simd.product import add_multiple
from pacx.kernels.numba_cpu.simd.tiles import lanes, load, splat, store

PREFETCHES = 5  # groups, which cover the lines that four outputs read and write


class ManyChannels(Adapting):
    """The planes of `x` hold a tile of channels for each pixel."""

    panel: Reals  # the same for a tile of outputs, on their way to `y`
    pool_four: Call
    writes_in_place: int  # whole tiles of channels need no panel


@inlined
def _place_of(job: ManyChannels, lane: int) -> int:
    return job.tiles[quotient(lane, lanes(job))] + remainder(lane, lanes(job))


def pool_four(job: ManyChannels, lane: int, y: Reals, y_pitch: int) -> None:
    """`y[j, c] = sum(t) K[t, lane + j] * x[c, t]` for four neighbouring outputs `j`."""
    width = lanes(job)
    pixels, k = job.x.planes + _place_of(job, lane) * width, job.kernel.planes + lane
    sum0 = sum1 = sum2 = sum3 = splat(job, 0)
    for t in range(job.tap_count):
        x = pixels + job.taps[t].x_offset * width
        sum0, sum1 = add_multiple(k[0], load(x, 0), sum0), add_multiple(k[1], load(x, width), sum1)
        sum2 = add_multiple(k[2], load(x, 2 * width), sum2)
        sum3 = add_multiple(k[3], load(x, 3 * width), sum3)
        k += job.tap_pitch
    store(y, 0, sum0)
    store(y, y_pitch, sum1)
    store(y, 2 * y_pitch, sum2)
    store(y, 3 * y_pitch, sum3)


def pool_four_sliding(job: ManyChannels, lane: int, y: Reals, y_pitch: int) -> None:
    """The same where a row of taps is three or more pixels side by side.

    Column `i` of such a row is tap `i - j` of output `j`, so one load serves up to four outputs.
    """
    width, pitch, window = lanes(job), job.tap_pitch, job.window_x
    pixels = job.x.planes + _place_of(job, lane) * width
    sum0 = sum1 = sum2 = sum3 = splat(job, 0)
    k, back = job.kernel.planes + lane, 1 - pitch  # k[j * back] is output j's, at one column
    for t in range(0, job.tap_count, window):
        row = pixels + job.taps[t].x_offset * width
        x = load(row, 0)
        sum0, k = add_multiple(k[0], x, sum0), k + pitch
        x = load(row, width)
        sum0 = add_multiple(k[0], x, sum0)
        sum1, k = add_multiple(k[back], x, sum1), k + pitch
        x = load(row, 2 * width)
        sum0, sum1 = add_multiple(k[0], x, sum0), add_multiple(k[back], x, sum1)
        sum2, k = add_multiple(k[2 * back], x, sum2), k + pitch
        for i in range(3, window):
            x = load(row, i * width)
            sum0, sum1 = add_multiple(k[0], x, sum0), add_multiple(k[back], x, sum1)
            sum2 = add_multiple(k[2 * back], x, sum2)
            sum3, k = add_multiple(k[3 * back], x, sum3), k + pitch
        x = load(row, window * width)
        sum1, sum2 = add_multiple(k[back], x, sum1), add_multiple(k[2 * back], x, sum2)
        sum3 = add_multiple(k[3 * back], x, sum3)
        x = load(row, (window + 1) * width)
        sum2, sum3 = add_multiple(k[back + 1], x, sum2), add_multiple(k[2 * back + 1], x, sum3)
        sum3 = add_multiple(k[back + 2], load(row, (window + 2) * width), sum3)
    store(y, 0, sum0)
    store(y, y_pitch, sum1)
    store(y, 2 * y_pitch, sum2)
    store(y, 3 * y_pitch, sum3)


@called
def _queue_span(job: ManyChannels, image: Image, index: int, first: int) -> None:
    """One span's chunk of channels from `first` on, if there is such a one."""
    count = min(lanes(job), job.channels - first)
    if 0 <= index < image.spans[0].count and count > 0:
        call(image.queue, job, image, channel_start(job, image, first), count, index, index + 1)


@inlined
def _pool_span(job: ManyChannels, span: Span, first: int, count: int) -> None:
    width, step = lanes(job), job.y.step
    start = channel_start(job, job.y, first) + span_start(job.y, span)
    for i in range(0, span.length, width):
        size, at = min(width, span.length - i), start + i * step
        is_in_place = job.writes_in_place and count == width and not size & 3
        y, pitch = (job.y.address + at, step) if is_in_place else (job.panel, width)
        for j in range(0, size, 4):
            call(job.pool_four, job, span.offset + i + j, y + j * pitch, pitch)
            prefetch_queued(job.prefetches, PREFETCHES)
        if not is_in_place:
            call(job.y.move_span, job.y, job.panel, width, at, size, count)


def forward(job: ManyChannels) -> None:
    """Packs each span of `x` only when an output needs it, so that it is still in the cache.

    While it computes one span, it prefetches the next of both `x` and `y`. The last spans also
    prefetch the `halo` spans of `x` that the next chunk starts with.
    """
    inputs, outputs, width, reach = job.x_spans, job.output_spans, lanes(job), 0
    read_block(job, 1)
    for tile in range(job.tile_count):
        call(job.make_kernel, job, tile, 0)
        call(job.weigh, job, tile, 0)
    clear_between(job.x.planes, width, inputs)
    for t in range(job.tap_count):
        reach = max(reach, job.taps[t].x_offset)
    for first in range(0, job.channels, width):
        count, unread, halo = min(width, job.channels - first), 0, 0
        for index in range(outputs.count):
            row = outputs.table[index]
            end = _place_of(job, row.offset) + row.length + reach
            while unread < inputs.count and inputs.table[unread].offset < end:
                span = inputs.table[unread]
                start = channel_start(job, job.x, first) + span_start(job.x, span)
                rows = job.x.planes + span.offset * width
                call(job.x.move_span, job.x, rows, width, start, span.length, count)
                unread += 1
            halo = halo or unread
            job.prefetches.done = job.prefetches.count = 0
            _queue_span(job, job.x, unread, first)
            _queue_span(job, job.y, index + 1, first)
            _queue_span(job, job.x, index + halo - outputs.count, first + count)
            _pool_span(job, row, first, count)
    call(job.write_output_mask, job)
