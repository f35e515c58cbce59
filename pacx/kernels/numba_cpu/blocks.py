"""Works out, in a thread's own copy of the job, the tables of the block in hand."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import (
    DATA_OFFSET,
    GIVEN,
    GUIDE_OFFSET,
    TAP_INDEX,
    TAP_WORDS,
    TAP_X,
    TAP_Y,
    TAP_Z,
    Job,
    Record,
)
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers
from pacx.kernels.numba_cpu.spans import append_span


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
def open_phase(job: Job, index: int, lanes: int) -> bool:
    """Lists the taps, tiles and spans of one phase of the block. False if it has no output."""
    z, y, x = job.axis_z, job.axis_y, job.axis_x
    _take_phase(z, _take_phase(y, _take_phase(x, index)))
    if z.extent * y.extent * x.extent == 0:
        return False
    _list_taps(job)
    _list_tiles(job, lanes)
    _list_inputs(job, job.data_spans, z.data, y.data, x.data)
    if job.affinity != GIVEN:
        _list_inputs(job, job.guide_spans, z.guide, y.guide, x.guide)
    return True


@device
def _offset(job: Job, z: Record, y: Record, x: Record, tz: int, ty: int, tx: int) -> int:
    depth = integers(z.offsets)[job.axis_z.phase * job.axis_z.window + tz]
    row = integers(y.offsets)[job.axis_y.phase * job.axis_y.window + ty]
    column = integers(x.offsets)[job.axis_x.phase * job.axis_x.window + tx]
    return int((depth * job.axis_y.length + row) * job.axis_x.length + column)


@device
def _list_taps(job: Job) -> None:
    """Taps go column by column: a load that overlaps the store just before it would stall."""
    z, y, x = job.axis_z, job.axis_y, job.axis_x
    zs, ys, xs = integers(z.phase_taps), integers(y.phase_taps), integers(x.phase_taps)
    z0, y0, x0 = zs[z.phase], ys[y.phase], xs[x.phase]
    nz, ny, nx = zs[z.phase + 1] - z0, ys[y.phase + 1] - y0, xs[x.phase + 1] - x0
    job.first_tap = (z0 * ys[y.phases] + nz * y0) * xs[x.phases] + nz * ny * x0
    job.tap_count = nz * ny * nx
    tap = integers(job.tap_table)
    for k in range(nx):
        for i in range(nz):
            for j in range(ny):
                tz, ty = integers(z.taps)[z0 + i], integers(y.taps)[y0 + j]
                tx = integers(x.taps)[x0 + k]
                tap[DATA_OFFSET] = _offset(job, z.data, y.data, x.data, tz, ty, tx)
                tap[GUIDE_OFFSET] = _offset(job, z.guide, y.guide, x.guide, tz, ty, tx)
                tap[TAP_Z], tap[TAP_Y], tap[TAP_X] = tz, ty, tx
                tap[TAP_INDEX] = (tz * y.window + ty) * x.window + tx
                tap = advance(tap, TAP_WORDS)
    mz, my, mx = z.window // 2, y.window // 2, x.window // 2
    job.centre_offset = _offset(job, z.guide, y.guide, x.guide, mz, my, mx)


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
            append_span(spans, lane, depth, row, x.origin + x.phase, x.extent)
            while covered < start + x.extent:
                tiles[count] = covered
                count += 1
                covered += lanes
    job.tile_count, spans.cells = count, count * lanes


@device
def _clip_run(axis: Record, packing: Record, index: int) -> tuple[int, int, int]:
    """The first cell, first position and length of the part of a run that is inside the array."""
    run: Pointer = advance(integers(packing.runs), 3 * (axis.phase * packing.run_count + index))
    position, step = run[1] + axis.origin * packing.multiplier // packing.divisor, packing.step
    skipped = max(0, (step - 1 - position) // step)
    end = min(run[2], (packing.size - position + step - 1) // step)
    return run[0] + skipped, position + skipped * step, end - skipped


@device
def _list_inputs(job: Job, spans: Record, z: Record, y: Record, x: Record) -> None:
    spans.count = 0
    for z_run in range(z.run_count):
        z_cell, depth, depths = _clip_run(job.axis_z, z, z_run)
        for i in range(depths):
            for y_run in range(y.run_count):
                y_cell, row, rows = _clip_run(job.axis_y, y, y_run)
                for j in range(rows):
                    start = ((z_cell + i) * job.axis_y.length + y_cell + j) * job.axis_x.length
                    for x_run in range(x.run_count):
                        cell, column, length = _clip_run(job.axis_x, x, x_run)
                        if length > 0:
                            z_at, y_at = depth + i * z.step, row + j * y.step
                            append_span(spans, start + cell, z_at, y_at, column, length)
