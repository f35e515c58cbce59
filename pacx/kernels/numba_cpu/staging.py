"""Brings each operand of the block in hand into scratch, and its results back out."""

from __future__ import annotations

from pacx.kernels.numba_cpu.guide import scale_parameters
from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import (
    DATA_OFFSET,
    GIVEN,
    SPAN_WORDS,
    TAP_WORDS,
    TAP_X,
    TAP_Y,
    TAP_Z,
    Job,
    Record,
)
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, fill, flags, integers
from pacx.kernels.numba_cpu.simd.tiles import lanes, load, store, where
from pacx.kernels.numba_cpu.spans import READ, mark, move


@device
def move_channels(
    job: Job, planes: Pointer, spans: Record, image: Record, first: int, count: int, mode: int
) -> None:
    move(planes, spans, image, job.sample * image.n + first * image.c, count, mode)


@device
def move_kernel(job: Job, planes: Pointer, image: Record, mode: int) -> None:
    """Moves the phase's taps of an array shaped like K."""
    for t in range(job.tap_count):
        tap = advance(integers(job.tap_table), t * TAP_WORDS)
        start = tap[TAP_Z] * image.tz + tap[TAP_Y] * image.ty + tap[TAP_X] * image.tx
        rows = advance(planes, t * job.heads * job.kernel_pitch)
        move(rows, job.output_spans, image, job.sample * image.n + start, job.heads, mode)


@device
def drop_absent_taps(job: Job, s: Pointer, tile: int, planes: Pointer) -> None:
    """Zeroes them in a given K or its gradient, so that not even a NaN there counts."""
    presence = advance(s, job.at.presence + integers(job.tile_table)[tile])
    for t in range(job.tap_count):
        present = load(presence, integers(job.tap_table)[t * TAP_WORDS + DATA_OFFSET])
        for head in range(job.heads):
            row = tile * job.kernel_step + (t * job.heads + head) * job.kernel_pitch
            store(planes, row, where(present, load(planes, row), 0))


@device
def drop_masked(job: Job, s: Pointer, planes: Pointer, count: int) -> None:
    """Zeroes `x` or its gradient under a zero mask."""
    if job.mask.address:
        for c in range(count):
            plane = advance(planes, c * job.data_spans.pitch)
            for cell in range(0, job.data_spans.cells, lanes(s)):
                store(plane, cell, where(load(s, job.at.weights + cell), load(plane, cell), 0))


@device
def read_kernel_inputs(job: Job, s: Pointer) -> None:
    """All that K is made from, or K itself."""
    mark(advance(s, job.at.valid), job.output_spans)
    if job.keeps_absent:
        fill(advance(s, job.at.presence), job.data_spans.cells, 1)
    else:
        mark(advance(s, job.at.presence), job.data_spans)
    if job.affinity == GIVEN:
        move_kernel(job, advance(s, job.at.kernel), job.kernel, READ)
        return
    scale_parameters(job, s)
    guides = job.guide_channels
    move_channels(job, advance(s, job.at.guide), job.guide_spans, job.guide, 0, guides, READ)
    if job.mask.address:
        move_channels(job, advance(s, job.at.weights), job.data_spans, job.mask, 0, 1, READ)
    if job.centre.address:
        move_channels(
            job, advance(s, job.at.centres), job.output_spans, job.centre, 0, guides, READ
        )


@device
def read_data(job: Job, s: Pointer, first: int, count: int) -> None:
    move_channels(job, advance(s, job.at.data), job.data_spans, job.x, first, count, READ)
    drop_masked(job, s, advance(s, job.at.data), count)


@device
def write_output_mask(job: Job, s: Pointer) -> None:
    spans, image = job.output_spans, job.output_mask
    for i in range(spans.count):
        span = advance(integers(spans.address), i * SPAN_WORDS)
        at = job.sample * image.n + span[1] * image.z + span[2] * image.y + span[3] * image.x
        for j in range(span[4]):
            flags(image.address)[at + j * spans.step * image.x] = (
                s[job.at.defined + span[0] + j] != 0
            )
