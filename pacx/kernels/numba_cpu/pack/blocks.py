"""Goes through blocks, and works out each one's tables in the thread's own copy of the job."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called
from pacx.kernels.numba_cpu.job import GUIDE, OUTPUT, Packing, Run, Spans, Sweep, X
from pacx.kernels.numba_cpu.ops.steps import Task
from pacx.kernels.numba_cpu.pack.spans import append_span
from pacx.kernels.numba_cpu.simd.integers import ceil_div, max, min, quotient, remainder
from pacx.kernels.numba_cpu.simd.pointers import Integers, Pointer, address_of, call
from pacx.kernels.numba_cpu.simd.records import Record, copy_record
from pacx.kernels.numba_cpu.simd.tiles import lanes


class Origins(Record):
    """Of a wave's blocks on one axis."""

    table: Integers  # three for each: by OUTPUT, X and GUIDE
    count: int


class Wave(Record):
    """Work in which no two items add to the same element, so that they may run at once.

    The items are blocks. Or they are parts of a convolution's channels, and each goes through the
    blocks `first_block:last_block` in order.
    """

    job: Pointer[Sweep]
    job_words: int
    in_scratch: Integers  # the job's words that count from the start of a thread's scratch
    in_scratch_count: int
    origins: Pointer[Origins]  # as `job.axes`
    first_block: int
    last_block: int


def run_blocks(wave: Wave, task: Task) -> None:
    job: Sweep = copy_record(task.scratch, wave.job[0], wave.job_words)
    for i in range(wave.in_scratch_count):
        task.scratch[wave.in_scratch[i]] += address_of(task.scratch)
    job.first_item, job.last_item, job.slot = task.first, task.last, task.slot
    z, y, x = job.axis_z, job.axis_y, job.axis_x
    first, last, horizon = task.first, task.last, task.horizon
    if wave.last_block:
        first, last, horizon = wave.first_block, wave.last_block, 0
    for block in range(first, last):
        here, following = block, block + 1
        is_known = following < horizon
        for a in range(3):
            axis, origins = job.axes[a], wave.origins[a]
            axis.origins = own = origins.table + 3 * remainder(here, origins.count)
            axis.next_origins = origins.table + 3 * remainder(following, origins.count)
            axis.origin, axis.x.base, axis.guide.base = own[OUTPUT], own[X], own[GUIDE]
            here, following = quotient(here, origins.count), quotient(following, origins.count)
        job.sample, job.next_sample, job.holds_inputs = here, following if is_known else -1, 0
        for index in range(job.phase_count):
            phase, rest, least = job.phases[index], index, 1
            for a in range(3):
                axis = job.axes[a]
                axis.phase, rest = remainder(rest, axis.phases), quotient(rest, axis.phases)
                axis.start = axis.origin + axis.phase_starts[axis.phase]
                axis.extent = min(axis.block, ceil_div(axis.output - axis.start, axis.step))
                least = min(least, axis.extent)
            if least > 0:
                job.phase, job.first_tap, job.tap_count = index, phase.first_tap, phase.tap_count
                job.taps = job.tap_table + phase.first_tap
                call(job.list_outputs, job)
                call(job.list_centers, job)
                list_inputs(job, job.x_spans, z.x, y.x, x.x)
                list_inputs(job, job.guide_spans, z.guide, y.guide, x.guide)
                call(job.compute, job)
                job.holds_inputs = job.phases_share_inputs


def list_outputs(job: Sweep) -> None:
    """Covers the outputs with tiles, which run on from one row of the planes into the next."""
    z, y, x, spans, width = job.axis_z, job.axis_y, job.axis_x, job.output_spans, lanes(job)
    count = covered = spans.count = 0
    for i in range(z.extent):
        for j in range(y.extent):
            start = (i * y.length + j) * x.length
            covered = max(covered, start)
            lane = count * width - (covered - start)
            append_span(spans, lane, z.start + i * z.step, y.start + j * y.step, x.start, x.extent)
            for _ in range(ceil_div(start + x.extent - covered, width)):
                job.tiles[count] = covered
                count += 1
                covered += width
    job.tile_count, spans.size = count, count * width


def fold_to_edge(piece: Run, size: int) -> None:
    piece.position = min(max(piece.position, 0), size - 1)


def fold_by_reflection(piece: Run, size: int) -> None:
    period = max(1, 2 * size - 2)
    piece.position = min(piece.position % period, period - piece.position % period)


@called
def _list_pieces(job: Sweep, packing: Packing, phase: int, chain: int) -> int:
    """A run's part inside the array is cut into pieces. Each element of the border is another."""
    runs = packing.runs + (phase * packing.chain_count + chain) * packing.run_count
    count, step, size = 0, packing.step, packing.size
    for index in range(packing.run_count):
        run = runs[index]
        start = run.position + packing.base
        i = max(0, ceil_div(-start - packing.margin, step))
        end = min(run.length, ceil_div(size + packing.margin - start, step))
        while i < end:
            piece, position = packing.pieces[count], start + i * step
            piece.offset, piece.position = run.offset + i, position
            piece.length = min(min(end - i, packing.longest_piece), ceil_div(size - position, step))
            if min(position + 1, piece.length) <= 0:
                piece.length = 1
                call(job.fold, piece, size)
            i, count = i + piece.length, count + 1
    return count


@called
def list_inputs(job: Sweep, spans: Spans, z: Packing, y: Packing, x: Packing) -> None:
    """Each choice of one chain on every axis is a box of elements. A piece of `z` or `y` is one."""
    if job.holds_inputs or not spans.table:
        return
    spans.count = 0
    for box in range(z.chain_count * y.chain_count * x.chain_count):
        outer = quotient(box, x.chain_count)
        slices = _list_pieces(job, z, job.axis_z.phase, quotient(outer, y.chain_count))
        rows = _list_pieces(job, y, job.axis_y.phase, remainder(outer, y.chain_count))
        columns = _list_pieces(job, x, job.axis_x.phase, remainder(box, x.chain_count))
        for i in range(slices):
            depth = z.pieces[i]
            top = (box * job.axis_z.length + depth.offset) * job.axis_y.length
            for j in range(rows):
                row = y.pieces[j]
                for k in range(columns):
                    piece = x.pieces[k]
                    at = (top + row.offset) * job.axis_x.length + piece.offset
                    append_span(
                        spans, at, depth.position, row.position, piece.position, piece.length
                    )
