"""The compiled functions that Python calls, one set for each dtype."""

from __future__ import annotations

from functools import cache
from typing import Any

from numba import carray, types

from pacx.kernels.numba_cpu import sweeps
from pacx.kernels.numba_cpu.blocking import Table
from pacx.kernels.numba_cpu.blocks import open_phase, select_block
from pacx.kernels.numba_cpu.conv import arrange
from pacx.kernels.numba_cpu.jit import compile_entry, device
from pacx.kernels.numba_cpu.job import JOB, JOB_WORDS, Job
from pacx.kernels.numba_cpu.simd.memory import (
    FLUSH_SUBNORMALS,
    integers,
    pointer_to,
    swap_float_mode,
    untyped,
)
from pacx.kernels.numba_cpu.simd.tiles import lanes

_singles = pointer_to(types.CPointer(types.float32))
_doubles = pointer_to(types.CPointer(types.float64))


@device
def _job_at(address: int) -> Job:
    return carray(untyped(address), 1, JOB)[0]


@device
def _own_copy(words: Table, scratch: int) -> Job:
    """A copy of the job at the start of this thread's scratch, pointing to the tables there."""
    for i in range(JOB_WORDS):
        integers(scratch)[i] = words[i]
    job = _job_at(scratch)
    job.tap_table += scratch
    job.tile_table += scratch
    job.data_spans.address += scratch
    job.guide_spans.address += scratch
    job.output_spans.address += scratch
    return job


@cache
def block_runner(dtype: str, backward: bool) -> Any:
    """`run(job, scratch, first, last, slot)` does blocks `first:last` of the job's wave."""
    single = dtype == "float32"

    def run(words: Table, scratch: int, first: int, last: int, slot: int) -> None:
        mode = swap_float_mode(-1, FLUSH_SUBNORMALS)
        job = _own_copy(words, scratch)
        job.slot = slot
        s = _singles(scratch) if single else _doubles(scratch)
        for block in range(first, last):
            for phase in range(select_block(job, block)):
                if open_phase(job, phase, lanes(s)):
                    if backward:
                        sweeps.backward(job, s)
                    else:
                        sweeps.forward(job, s)
        swap_float_mode(0, mode)

    name = f"{'backward' if backward else 'forward'}_{dtype}"
    return compile_entry(run, "void(int64[::1], int64, int64, int64, int64)", name)


@cache
def weight_arranger(dtype: str) -> Any:
    """`run(job, weight, slots)`: see `conv.arrange`."""
    single = dtype == "float32"

    def run(words: Table, weight: int, slots: int) -> None:
        values = _singles(weight) if single else _doubles(weight)
        arrange(_job_at(words.ctypes.data), values, slots)

    return compile_entry(run, "void(int64[::1], int64, int64)", f"arrange_{dtype}")
