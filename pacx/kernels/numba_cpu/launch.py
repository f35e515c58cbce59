"""Runs one plan on the caller's buffers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pacx.kernels.contract import Buffers
from pacx.kernels.numba_cpu import job as fields
from pacx.kernels.numba_cpu.blocking import Table
from pacx.kernels.numba_cpu.job import Values
from pacx.kernels.numba_cpu.plan import WAVE_WORDS, Plan, plan_for
from pacx.kernels.numba_cpu.scratch import CACHE_LINE
from pacx.kernels.numba_cpu.threads import share
from pacx.problem import Problem

PAUSE_CYCLES = 50_000_000  # Python gets to see a Ctrl-C about this often
KEPT_BYTES = 16 << 20  # a larger arena is not kept for the next call
_ARRANGED, _PARTIALS, _SUMS = (fields.word(name) for name in ("arranged", "partials", "sums"))


class Arena:
    """Aligned memory, kept between calls because fresh pages cost more than a small call."""

    spare: list[Arena] = []  # noqa: RUF012

    def __init__(self, size: int) -> None:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        self.bytes = memory[-memory.ctypes.data % CACHE_LINE :][:size]
        self.size, self.address = size, self.bytes.ctypes.data

    @classmethod
    def take(cls, size: int) -> Arena:
        try:
            arena = cls.spare.pop()
        except IndexError:
            return cls(size)
        return arena if arena.size >= size else cls(size)

    def give_back(self) -> None:
        if self.size <= KEPT_BYTES:
            self.spare.append(self)


def run(problem: Problem, operands: Buffers, totals: Buffers, threads: int) -> None:
    """Runs forward or, if `operands` has `grad_y`, backward.

    `operands` go by their names in the job. Its image gradients are added to. `totals` are the
    gradients of the weight, the bias and the affinity's parameters, which are overwritten.
    """
    dtype = operands["grad_y" if "grad_y" in operands else "y"].dtype
    layouts = tuple([(name, b.shape, b.strides) for name, b in operands.items()])
    plan = plan_for(problem, dtype, layouts, tuple(totals))

    # The calling thread's scratch follows what all threads share.
    arena = Arena.take(plan.shared_bytes + plan.scratch_bytes)
    job = plan.template.copy()
    job[plan.address_words] = [buffer.address for buffer in operands.values()]
    job[_ARRANGED] = arena.address
    parameters, owners = plan.numbers, [operands, arena]
    if plan.parameter_arrays:
        arrays = {name: operands[name].to_numpy().ravel() for name in plan.parameter_arrays}
        parameters = parameters | {name: a.astype(np.float64) for name, a in arrays.items()}
        owners.append(plan.set_distance_terms(job, parameters))
    if plan.is_conv:
        plan.arrange(job, operands["weight"].address, 0)
    if totals:
        job[_PARTIALS], job[_SUMS] = arena.address + plan.partials_at, arena.address + plan.sums_at
        arena.bytes[plan.partials_at : plan.shared_bytes] = 0

    if len(plan.waves) == 1 and not plan.threaded:
        plan.run(job, arena.address + plan.shared_bytes, 0, plan.waves[0][1], 0)
    else:
        for words, blocks in plan.waves:
            job[WAVE_WORDS] = words
            _run_wave(plan, job, blocks, threads if plan.threaded else 1, owners)

    if plan.wants_weight:
        plan.arrange(job, totals["weight"].address, plan.slots)
    if plan.sums:
        _write_sums(plan, arena.bytes[plan.sums_at : plan.shared_bytes], parameters, totals)
    arena.give_back()


def _write_sums(plan: Plan, slots: Values, parameters: dict[str, Values], totals: Buffers) -> None:
    with np.errstate(all="ignore"):
        sums = slots.view(np.float64).reshape(plan.slots, -1).sum(axis=0)
        for name, place in plan.sums.items():
            gradient, found = totals[name].to_numpy().reshape(-1), sums[place]
            if plan.affinity and name in parameters:
                found = plan.affinity.finish(plan.problem, parameters, name, found)
            gradient[:] = found if found.size == gradient.size else found.sum()


def _run_wave(plan: Plan, job: Table, blocks: int, threads: int, owners: object) -> None:
    at_once = max(1, int(PAUSE_CYCLES / plan.blocking.cycles))
    shares = min(blocks, plan.slots or 8 * threads)
    bounds = [blocks * i // shares for i in range(shares + 1)]
    # The memory must outlive a thread that an interrupted caller no longer waits for.
    running = [owners]

    def work(tasks: Iterator[tuple[int, tuple[int, int]]]) -> None:
        held, scratch = running[:], Arena.take(plan.scratch_bytes)
        for slot, (first, last) in tasks:
            for start in range(first, last, at_once):
                if held and running:
                    plan.run(job, scratch.address, start, min(start + at_once, last), slot)
        scratch.give_back()

    share(work, enumerate(pairwise(bounds)), threads, running.clear)
