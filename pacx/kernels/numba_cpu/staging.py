"""Brings each operand of the block in hand into scratch, and its results back out."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import call, device
from pacx.kernels.numba_cpu.job import (
    DATA_OFFSET,
    TAP_WORDS,
    TAP_X,
    TAP_Y,
    TAP_Z,
    Job,
    Operand,
    Spans,
)
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, flags, integers, prefetch, reals
from pacx.kernels.numba_cpu.simd.tiles import lanes, line_elements, load, store, where
from pacx.kernels.numba_cpu.spans import first_pixel, mark


@device
def move(job: Job, planes: Pointer, spans: Spans, image: Operand, first: int, count: int) -> None:
    """Reads an input's channels, writes an output's or adds to a gradient's, if the call has it."""
    call(image.mover, (planes, spans, image, job.sample * image.n + first * image.c, count))


def fetch(
    job: Job, s: Pointer, tile: int, spans: Spans, image: Operand, first: int, count: int
) -> None:
    """Asks for this tile's share of the rows of a later move, so that it overlaps arithmetic."""
    step = image.x * spans.step
    if image.address == 0 or not 0 < step <= 2:
        return
    pixels, line = reals(s, image.address), line_elements(s)
    for c in range(tile * count // job.tile_count, (tile + 1) * count // job.tile_count):
        for i in range(spans.count):
            _, at, length = first_pixel(spans, image, i)
            at += job.sample * image.n + (first + c) * image.c
            for offset in range(0, length * step, line):
                prefetch(pixels, at + offset)


def move_kernel(job: Job, planes: Pointer, image: Operand) -> None:
    """Moves the phase's taps of an array shaped like K."""
    for t in range(job.tap_count):
        tap = advance(integers(job.tap_table), t * TAP_WORDS)
        start = tap[TAP_Z] * image.tz + tap[TAP_Y] * image.ty + tap[TAP_X] * image.tx
        rows = advance(planes, t * job.heads * job.kernel_pitch)
        call(image.mover, (rows, job.output_spans, image, job.sample * image.n + start, job.heads))


def read_block(job: Job, s: Pointer) -> None:
    """All that K is made from, or K itself."""
    mark(advance(s, job.at.valid), job.output_spans)
    mark(advance(s, job.at.presence), job.data_spans)
    for cell in range(0, job.data_spans.cells * job.keeps_absent, lanes(s)):
        store(s, job.at.presence + cell, 1)
    guides = job.guide_channels
    move(job, advance(s, job.at.guide), job.guide_spans, job.guide, 0, guides)
    move(job, advance(s, job.at.centres), job.output_spans, job.centre, 0, guides)
    move(job, advance(s, job.at.weights), job.data_spans, job.mask, 0, 1)
    if job.kernel.address:
        call(job.stages.move_kernel, (job, advance(s, job.at.kernel), job.kernel))


@device
def _drop_absent_taps(job: Job, s: Pointer, tile: int, planes: Pointer) -> None:
    presence = advance(s, job.at.presence + integers(job.tile_table)[tile])
    for t in range(job.tap_count):
        present = load(presence, integers(job.tap_table)[t * TAP_WORDS + DATA_OFFSET])
        for head in range(job.heads):
            row = tile * job.kernel_step + (t * job.heads + head) * job.kernel_pitch
            store(planes, row, where(present, load(planes, row), 0))


def trim_kernel(job: Job, s: Pointer, tile: int) -> None:
    """Zeroes the absent taps of a given K, so that not even a NaN there counts."""
    _drop_absent_taps(job, s, tile, advance(s, job.at.kernel))


def trim_grad_kernel(job: Job, s: Pointer, tile: int) -> None:
    _drop_absent_taps(job, s, tile, advance(s, job.at.grad_kernel))


def drop_masked(job: Job, s: Pointer, planes: Pointer, count: int) -> None:
    """Zeroes `x` or its gradient under a zero mask."""
    for c in range(count):
        plane = advance(planes, c * job.data_spans.pitch)
        for cell in range(0, job.data_spans.cells, lanes(s)):
            store(plane, cell, where(load(s, job.at.weights + cell), load(plane, cell), 0))


def write_output_mask(job: Job, s: Pointer) -> None:
    spans, image = job.output_spans, job.output_mask
    for i in range(spans.count):
        cell, at, length = first_pixel(spans, image, i)
        row = advance(flags(image.address), job.sample * image.n + at)
        for j in range(length):
            row[j * spans.step * image.x] = s[job.at.defined + cell + j] != 0
