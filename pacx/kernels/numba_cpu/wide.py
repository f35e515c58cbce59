"""Forward pooling of many channels, with channels in a tile's lanes instead of pixels.

A tap shifts a tile of pixels off its cache lines, which halves the rate of loads, and pooling has
a load for each product. A tile of channels is aligned for every tap, and worth two transposes.
"""

from __future__ import annotations

from collections.abc import Collection

from pacx.kernels.numba_cpu.jit import call, device
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_WORDS, Job, Operand, Spans
from pacx.kernels.numba_cpu.simd.memory import (
    Pointer,
    advance,
    integers,
    prefetch,
    read_row,
    reals,
    write_row,
)
from pacx.kernels.numba_cpu.simd.tiles import fma, lanes, line_elements, load, splat, store
from pacx.kernels.numba_cpu.spans import clear, first_pixel, transpose
from pacx.spec.problem import Problem

Row = tuple[int, Pointer, int]

FEWEST_TAPS = 9  # for each output; fewer do not repay the transposes
LEAST_FILL = 0.7  # of the lanes, in a channel count that is no multiple of a tile


def suits(problem: Problem, operands: Collection[str], lanes: int, taps: int) -> bool:
    channels = problem.in_channels
    return (
        (problem.options.operator, problem.heads) == ("pool", 1)
        and not {"grad_y", "mask", "bias"} & {*operands}
        and taps >= FEWEST_TAPS
        and channels >= LEAST_FILL * (channels + -channels % lanes)
    )


@device
def _span_at(job: Job, s: Pointer, spans: Spans, image: Operand, i: int, first: int) -> Row:
    """A span's first cell, its first pixel in channel `first`, and its length, or 0 if none."""
    exists = 0 <= i < spans.count
    cell, at, length = first_pixel(spans, image, i * exists)
    at += job.sample * image.n + first * image.c
    return cell, advance(reals(s, image.address), at), length * exists


def read(job: Job, s: Pointer, span: int, first: int, count: int) -> None:
    """Packs a tile of channels for each cell of one span."""
    image, width = job.x, lanes(s)
    cell, pixels, length = _span_at(job, s, job.data_spans, image, span, first)
    data, step = advance(s, job.at.data + cell * width), image.x * job.data_spans.step
    if step == 1:
        transpose(data, width, pixels, image.c, count, length, 0)
    for j in range(length * (step != 1)):
        read_row(advance(data, j * width), advance(pixels, j * step), image.c, count)


@device
def _fetch(pixels: Pointer, image: Operand, step: int, length: int, low: int, high: int) -> None:
    for c in range(low, high * (step == 1)):
        for offset in range(0, length, line_elements(pixels)):
            prefetch(pixels, c * image.c + offset)


@device
def _cell_of(job: Job, s: Pointer, lane: int) -> int:
    return int(integers(job.tile_table)[lane // lanes(s)] + lane % lanes(s))


@device
def _pool_four(job: Job, s: Pointer, lane: int, result: Pointer) -> None:
    """`result[j, c] = sum(t) K[t, lane + j] * x[c, t]` for four neighbouring outputs `j`."""
    tap, width = integers(job.tap_table), lanes(s)
    cell = _cell_of(job, s, lane)
    data, k = advance(s, job.at.data + cell * width), advance(s, job.at.kernel + lane)
    sum0 = sum1 = sum2 = sum3 = splat(s, 0)
    for _ in range(job.tap_count):
        x = advance(data, tap[DATA_OFFSET] * width)
        sum0, sum1 = fma(k[0], load(x, 0), sum0), fma(k[1], load(x, width), sum1)
        sum2, sum3 = fma(k[2], load(x, 2 * width), sum2), fma(k[3], load(x, 3 * width), sum3)
        tap, k = advance(tap, TAP_WORDS), advance(k, job.kernel_pitch)
    store(result, 0, sum0)
    store(result, width, sum1)
    store(result, 2 * width, sum2)
    store(result, 3 * width, sum3)


def pool(job: Job, s: Pointer, span: int, unread: int, halo: int, first: int, count: int) -> None:
    """Computes and writes one span, and meanwhile asks for the next of both `x` and `y`.

    The last spans also ask for the `halo` spans of `x` that the next chunk starts with.
    """
    spans, image, width = job.output_spans, job.y, lanes(s)
    result, step = advance(s, job.at.panel), image.x * spans.step
    lane, pixels, length = _span_at(job, s, spans, image, span, first)
    _, next_y, y_length = _span_at(job, s, spans, image, span + 1, first)
    _, next_x, x_length = _span_at(job, s, job.data_spans, job.x, unread, first)
    early, x_step = span + halo - spans.count, job.x.x * job.data_spans.step
    _, later_x, later_length = _span_at(job, s, job.data_spans, job.x, early, first + count)
    later_length *= first + count < job.in_channels
    share, c = (4 * count + length - 1) // length, 0
    for start in range(0, length, width):
        size = min(width, length - start)
        for j in range(0, size, 4):
            _pool_four(job, s, lane + start + j, advance(result, j * width))
            low, c = c, min(count, c + share)
            _fetch(next_x, job.x, x_step, x_length, low, c)
            _fetch(later_x, job.x, x_step, later_length, low, c)
            _fetch(next_y, image, step, y_length, low, c)
        if step == 1:
            transpose(advance(pixels, start), image.c, result, width, size, count, 0)
        for j in range(size * (step != 1)):
            to = advance(pixels, (start + j) * step)
            write_row(advance(result, j * width), to, image.c, count)


@device
def _clear_padding(job: Job, s: Pointer) -> None:
    """Once for all chunks: packing writes only the cells of spans."""
    spans, data, end = job.data_spans, advance(s, job.at.data), 0
    for i in range(spans.count):
        cell, _, length = first_pixel(spans, job.x, i)
        clear(advance(data, end * lanes(s)), (cell - end) * lanes(s))
        end = cell + length
    clear(advance(data, end * lanes(s)), (spans.cells - end) * lanes(s))


def sweep(job: Job, s: Pointer) -> None:
    """Packs each span of `x` only when an output needs it, so that it is still in the cache."""
    stages, inputs = job.stages, job.data_spans
    call(stages.read, (job, s))
    for tile in range(job.tile_count):
        call(stages.make_kernel, (job, s, tile))
        call(stages.weigh, (job, s, tile))
    _clear_padding(job, s)
    reach = 0
    for t in range(job.tap_count):
        reach = max(reach, integers(job.tap_table)[t * TAP_WORDS + DATA_OFFSET])
    for first in range(0, job.in_channels, job.chunk):
        count, unread, halo = min(job.chunk, job.in_channels - first), 0, 0
        for span in range(job.output_spans.count):
            lane, _, length = first_pixel(job.output_spans, job.y, span)
            end = _cell_of(job, s, lane) + length + reach
            while unread < inputs.count and first_pixel(inputs, job.x, unread)[0] < end:
                call(stages.pack, (job, s, unread, first, count))
                unread += 1
            halo = halo or unread
            call(stages.apply, (job, s, span, unread, halo, first, count))
    call(stages.write_output_mask, (job, s))
