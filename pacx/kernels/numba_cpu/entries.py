"""The two compiled functions that Python calls. They serve every dtype."""

from __future__ import annotations

from typing import Any

from numba import carray

from pacx.kernels.numba_cpu.blocking import Table
from pacx.kernels.numba_cpu.blocks import open_phase, select_block
from pacx.kernels.numba_cpu.jit import call, entry
from pacx.kernels.numba_cpu.job import JOB, JOB_WORDS
from pacx.kernels.numba_cpu.simd.memory import FLUSH_SUBNORMALS, integers, swap_float_mode, untyped


def _run_blocks(words: Table, scratch: int, first: int, last: int, slot: int) -> None:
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


def _run_stage(words: Table, stage: int, array: int, first: int, second: int) -> None:
    call(words[stage], (untyped(words.ctypes.data), untyped(array), first, second))


def block_runner() -> Any:
    """`run(job, scratch, first, last, slot)` does blocks `first:last` of the job's wave."""
    return entry(_run_blocks, "void(int64[::1], int64, int64, int64, int64)")


def stage_runner() -> Any:
    """`run(job, stage, array, first, second)` calls the stage whose address is `job[stage]`."""
    return entry(_run_stage, "void(int64[::1], int64, int64, int64, int64)")
