"""The bias, pooling's weight and the affinity's parameters: an element, and its gradient."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Job, Vector


@inlined
def element(vector: Vector, index: int) -> float:
    return vector.address[index * vector.step]


@inlined
def add_to_gradient(job: Job, vector: Vector, index: int, term: float) -> None:
    """Adds to the sum of the slot that this thread holds."""
    job.sums[job.slot * job.slot_sums + vector.first_sum + index * vector.step] += term
