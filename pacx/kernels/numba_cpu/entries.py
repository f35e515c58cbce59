"""The compiled functions that Python calls. They serve every dtype, and only call stages."""

from __future__ import annotations

from typing import Any

from pacx.kernels.numba_cpu.blocking import Table
from pacx.kernels.numba_cpu.jit import call, entry, stage
from pacx.kernels.numba_cpu.job import word
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, flags, integers, untyped

BLOCKS = word("stages", "blocks")
COPY, POINT, CLEAR = -1, -2, -3  # the steps that call no stage


def _run_blocks(job: Table, scratch: int, first: int, last: int, slot: int) -> None:
    call(job[BLOCKS], (untyped(job.ctypes.data), scratch, first, last, slot))


def _run_stage(job: Table, index: int, array: int, first: int, second: int) -> None:
    call(job[index], (untyped(job.ctypes.data), untyped(array), first, second))


def _run_steps(addresses: Pointer) -> None:
    """The first two addresses are those of the steps, after their number, and of room for a job.

    A step is (kind, an address's index, an offset to add to it, first, second).
    """
    steps, job = integers(addresses[0]), integers(addresses[1])
    for i in range(steps[0]):
        step = advance(steps, 1 + 5 * i)
        kind, at, first, second = step[0], addresses[step[1]] + step[2], step[3], step[4]
        if kind == COPY:
            for j in range(first):
                job[j] = integers(at)[j]
        elif kind == POINT:
            job[first] = at
        elif kind == CLEAR:
            for j in range(first):
                flags(at)[j] = 0
        elif kind == BLOCKS:
            call(job[kind], (job, at, first, second, 0))
        else:
            call(job[kind], (job, untyped(at), first, second))


def block_runner() -> Any:
    """`run(job, scratch, first, last, slot)` does blocks `first:last` of the job's wave."""
    return entry(_run_blocks, "void(int64[::1], int64, int64, int64, int64)")


def stage_runner() -> Any:
    """`run(job, index, array, first, second)` calls the stage whose address is `job[index]`."""
    return entry(_run_stage, "void(int64[::1], int64, int64, int64, int64)")


def step_runner() -> int:
    """The address of a C function that takes a list of addresses, for `small.py`."""
    return int(stage(_run_steps, "int64").address)
