"""Single numbers in the kernels: an element of a vector operand, and a term of a sum."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import Job, Operand
from pacx.kernels.numba_cpu.simd.memory import Pointer, doubles, reals


@device
def element(s: Pointer, vector: Operand, index: int) -> float:
    value: float = reals(s, vector.address)[index * vector.c]
    return value


@device
def add_to_sum(job: Job, at: int, index: int, value: float) -> None:
    """Adds to a gradient that is a sum over all pixels, in the slot that this thread holds."""
    doubles(job.sums)[job.slot * job.sums_size + at + index] += value


def write_sums(job: Job, gradient: Pointer, at: int, count: int) -> None:
    """Adds up the slots, in order."""
    for i in range(count):
        total = 0.0
        for slot in range(job.slots):
            total += doubles(job.sums)[slot * job.sums_size + at + i]
        gradient[i] = total
