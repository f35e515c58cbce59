"""Runs one plan on the caller's buffers."""

from __future__ import annotations

from ctypes import memset
from itertools import pairwise
from math import prod

import numpy as np

from pacx.kernels.contract import Buffer, Buffers, Context
from pacx.kernels.numba_cpu import job as fields
from pacx.kernels.numba_cpu.arena import Arena
from pacx.kernels.numba_cpu.blocking import Table
from pacx.kernels.numba_cpu.job import Values
from pacx.kernels.numba_cpu.plan import WAVE_WORDS, Plan, plan_for
from pacx.kernels.numba_cpu.threads import Team
from pacx.spec.problem import Problem

PAUSE_CYCLES = 50_000_000  # Python gets to see a Ctrl-C about this often
SHARE_BYTES = 1 << 20  # less memory than this is not worth sharing among threads
ARRANGE, GATHER_GRADIENT, WRITE_SUMS = (
    fields.word("stages", name) for name in ("arrange", "gather_gradient", "write_sums")
)


def plan_of(problem: Problem, operands: Buffers, totals: Buffers) -> Plan:
    dtype = operands["grad_y" if "grad_y" in operands else "y"].dtype
    layouts = tuple([(name, b.shape, b.strides) for name, b in operands.items()])
    return plan_for(problem, dtype, layouts, tuple(totals))


def run(problem: Problem, operands: Buffers, totals: Buffers, context: Context) -> None:
    """Runs forward or, if `operands` has `grad_y`, backward.

    `operands` go by their names in the job. The gradients of `x` and the guide are added to.
    `totals`, those of the weight, the bias and the affinity's parameters, are overwritten.
    """
    plan = plan_of(problem, operands, totals)

    # What all threads share, then the scratch for a call that is too small for threads.
    arena = Arena.take(plan.shared_bytes + plan.scratch_bytes * plan.is_small)
    start, job = arena.address, plan.template.copy()
    addresses = [buffer.address for buffer in operands.values()]
    job[plan.address_words] = [*addresses, start, start + plan.partials_at, start + plan.sums_at]
    parameters, owners = plan.numbers, [operands, arena]
    if plan.parameter_arrays:
        arrays = {name: operands[name].to_numpy().ravel() for name in plan.parameter_arrays}
        parameters = parameters | {name: a.astype(np.float64) for name, a in arrays.items()}
        owners.append(plan.set_distance_terms(job, parameters))
    if plan.is_conv:
        _over_chunks(plan, job, ARRANGE, operands["weight"], context)
    if totals:
        _clear(start + plan.partials_at, plan.shared_bytes - plan.partials_at, context)

    if plan.is_small:
        plan.run_blocks(job, start + plan.shared_bytes, 0, plan.waves[0][1], 0)
    else:
        for words, blocks in plan.waves:
            job[WAVE_WORDS] = words
            _run_wave(plan, job, blocks, context, owners)

    for name, total in totals.items():
        if name not in plan.sums:
            _over_chunks(plan, job, GATHER_GRADIENT, total, context)
        elif name in parameters:
            _write_parameter_gradient(plan, arena, parameters, name, total)
        else:
            plan.run_stage(job, WRITE_SUMS, total.address, *plan.sums[name])
    arena.give_back()


def clear(buffer: Buffer, context: Context) -> None:
    """Zeroes a buffer whose elements lie together, in any order of axes."""
    _clear(buffer.address, size_in_bytes(buffer), context)


def size_in_bytes(buffer: Buffer) -> int:
    return prod(buffer.shape) * (4 if buffer.dtype == "float32" else 8)


def _clear(address: int, size: int, context: Context) -> None:
    if size <= SHARE_BYTES or context.threads == 1:
        memset(address, 0, size)
        return

    def work(team: Team[int]) -> None:
        for start in team:
            memset(address + start, 0, min(SHARE_BYTES, size - start))

    Team(work, range(0, size, SHARE_BYTES)).run(context)


def _over_chunks(plan: Plan, job: Table, stage: int, weight: Buffer, context: Context) -> None:
    if plan.partials_at <= SHARE_BYTES or context.threads == 1:
        plan.run_stage(job, stage, weight.address, 0, plan.problem.in_channels)
        return

    def work(team: Team[int]) -> None:
        for first in team:
            plan.run_stage(job, stage, weight.address, first, first + 1)

    Team(work, plan.chunk_starts).run(context)


def _run_wave(plan: Plan, job: Table, blocks: int, context: Context, owners: object) -> None:
    at_once = max(1, int(PAUSE_CYCLES / plan.blocking.cycles))
    threads = context.threads if plan.is_threaded else 1
    shares = min(blocks, plan.slots or (16 * threads if threads > 1 else 1))
    bounds = [blocks * i // shares for i in range(shares + 1)]

    # `owners` keeps the memory alive should an interruption get past the wait for a thread.
    def work(team: Team[tuple[int, tuple[int, int]]], owners: object = owners) -> None:
        scratch = Arena.take(plan.scratch_bytes)
        for slot, (first, last) in team:
            for start in range(first, last, at_once):
                if not team.stopped:
                    plan.run_blocks(job, scratch.address, start, min(start + at_once, last), slot)
        scratch.give_back()

    Team(work, enumerate(pairwise(bounds))).run(context._replace(threads=threads))


def _write_parameter_gradient(
    plan: Plan, arena: Arena, parameters: dict[str, Values], name: str, gradient: Buffer
) -> None:
    assert plan.affinity
    slots = arena.bytes[plan.sums_at : plan.shared_bytes].view(np.float64).reshape(plan.slots, -1)
    (first, count), values = plan.sums[name], gradient.to_numpy().reshape(-1)
    with np.errstate(all="ignore"):
        sums = slots[:, first : first + count].sum(axis=0)
        found = plan.affinity.finish(plan.problem, parameters, name, sums)
        values[:] = found if found.size == values.size else found.sum()
