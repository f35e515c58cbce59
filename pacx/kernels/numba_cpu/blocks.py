"""Goes through blocks, and works out each one's tables in the thread's own copy of the job."""

from __future__ import annotations

from numba import carray

from pacx.kernels.numba_cpu.jit import call, device
from pacx.kernels.numba_cpu.job import (
    JOB,
    JOB_WORDS,
    PHASE_WORDS,
    SPAN_WORDS,
    TAP_WORDS,
    Job,
    Record,
    Spans,
)
from pacx.kernels.numba_cpu.simd.memory import (
    FLUSH_SUBNORMALS,
    Pointer,
    advance,
    integers,
    swap_float_mode,
    untyped,
)


def run(words: Pointer, scratch: int, first: int, last: int, slot: int) -> None:
    mode = swap_float_mode(-1, FLUSH_SUBNORMALS)
    for i in range(JOB_WORDS):
        integers(scratch)[i] = words[i]
    job = carray(untyped(scratch), 1, JOB)[0]
    job.slot = slot
    job.tile_table += scratch
    job.data_spans.address += scratch
    job.guide_spans.address += scratch
    job.output_spans.address += scratch
    for block in range(first, last):
        for phase in range(select_block(job, block)):
            if open_phase(job, phase):
                call(job.stages.sweep, (job, untyped(scratch)))
    swap_float_mode(0, mode)


@device
def _append_span(spans: Spans, cell: int, z: int, y: int, x: int, length: int) -> None:
    span = advance(integers(spans.address), spans.count * SPAN_WORDS)
    span[0], span[1], span[2], span[3], span[4] = cell, z, y, x, length
    spans.count += 1


@device
def _take_origin(axis: Record, index: int) -> int:
    axis.origin = integers(axis.origins)[axis.first + index % axis.count]
    return int(index // axis.count)


@device
def select_block(job: Job, index: int) -> int:
    """Takes block `index` of the wave in hand, and returns its number of phases."""
    job.sample = _take_origin(job.axis_z, _take_origin(job.axis_y, _take_origin(job.axis_x, index)))
    return int(job.axis_z.phases * job.axis_y.phases * job.axis_x.phases)


@device
def _take_phase(axis: Record, index: int) -> int:
    axis.phase = index % axis.phases
    remaining = axis.output - axis.origin - axis.phase
    axis.extent = max(0, min(axis.block, (remaining + axis.step - 1) // axis.step))
    return int(index // axis.phases)


@device
def open_phase(job: Job, index: int) -> bool:
    """Lists the taps, tiles and spans of one phase of the block. False if it has no output."""
    z, y, x = job.axis_z, job.axis_y, job.axis_x
    _take_phase(z, _take_phase(y, _take_phase(x, index)))
    if z.extent * y.extent * x.extent == 0:
        return False
    phase = advance(integers(job.phase_table), index * PHASE_WORDS)
    job.first_tap, job.tap_count, job.centre_offset = phase[0], phase[1], phase[2]
    job.tap_table = job.all_taps + 8 * TAP_WORDS * job.first_tap
    _list_tiles(job, job.lanes)
    _list_inputs(job, job.data_spans, z.data, y.data, x.data)
    if job.guide_channels:
        _list_inputs(job, job.guide_spans, z.guide, y.guide, x.guide)
    return True


@device
def _list_tiles(job: Job, lanes: int) -> None:
    """Covers the outputs' cells with tiles. The output planes hold those tiles end to end."""
    z, y, x = job.axis_z, job.axis_y, job.axis_x
    tiles, spans = integers(job.tile_table), job.output_spans
    count = covered = spans.count = 0
    for i in range(z.extent):
        for j in range(y.extent):
            start = (i * y.length + j) * x.length
            covered = max(covered, start)
            lane = count * lanes - (covered - start)
            depth, row = z.origin + z.phase + i * z.step, y.origin + y.phase + j * y.step
            _append_span(spans, lane, depth, row, x.origin + x.phase, x.extent)
            while covered < start + x.extent:
                tiles[count] = covered
                count += 1
                covered += lanes
    job.tile_count, spans.cells = count, count * lanes


@device
def _clip_run(axis: Record, packing: Record, chain: int, index: int) -> tuple[int, int, int]:
    """The first cell, first position and length of the part of a run that is inside the array."""
    index += (axis.phase * packing.chain_count + chain) * packing.run_count
    run: Pointer = advance(integers(packing.runs), 3 * index)
    position, step = run[1] + axis.origin * packing.multiplier // packing.divisor, packing.step
    skipped = max(0, (step - 1 - position) // step)
    end = min(run[2], (packing.size - position + step - 1) // step)
    return run[0] + skipped, position + skipped * step, end - skipped


@device
def _list_inputs(job: Job, spans: Spans, z: Record, y: Record, x: Record) -> None:
    spans.count = 0
    for box in range(z.chain_count * y.chain_count * x.chain_count):
        _list_box(job, spans, z, y, x, box)


@device
def _list_box(job: Job, spans: Spans, z: Record, y: Record, x: Record, box: int) -> None:
    outer, x_chain = box // x.chain_count, box % x.chain_count
    z_chain, y_chain = outer // y.chain_count, outer % y.chain_count
    for z_run in range(z.run_count):
        z_cell, depth, depths = _clip_run(job.axis_z, z, z_chain, z_run)
        z_cell += box * job.axis_z.length
        for i in range(depths):
            for y_run in range(y.run_count):
                y_cell, row, rows = _clip_run(job.axis_y, y, y_chain, y_run)
                for j in range(rows):
                    start = ((z_cell + i) * job.axis_y.length + y_cell + j) * job.axis_x.length
                    for x_run in range(x.run_count):
                        cell, column, length = _clip_run(job.axis_x, x, x_chain, x_run)
                        if length > 0:
                            z_at, y_at = depth + i * z.step, row + j * y.step
                            _append_span(spans, start + cell, z_at, y_at, column, length)
