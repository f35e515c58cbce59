"""A call too small for threads, as one compiled call: in Python its steps cost more than it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from struct import Struct

import numpy as np

from pacx.kernels.numba_cpu.arena import Arena
from pacx.kernels.numba_cpu.entries import BLOCKS, CLEAR, COPY, POINT
from pacx.kernels.numba_cpu.job import JOB_WORDS, word
from pacx.kernels.numba_cpu.launch import ARRANGE, GATHER_GRADIENT, WRITE_SUMS
from pacx.kernels.numba_cpu.plan import Plan
from pacx.kernels.numba_cpu.scratch import round_up
from pacx.kernels.numba_cpu.target import CACHE_LINE

_JOB_BYTES = round_up(8 * JOB_WORDS, CACHE_LINE)
_RunSteps = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class SmallCall:
    """Does what `launch.run` does, after zeroing the `cleared` operands, given with their bytes.

    `names` are those of the addresses that it will get: the operands, and each total's as
    `grad_{name}`. Its arena holds the job, what threads would share, and the scratch.
    """

    def __init__(self, plan: Plan, names: Sequence[str], cleared: Mapping[str, int]) -> None:
        at = ["steps", "arena", "template", *names].index
        arena, channels = at("arena"), plan.problem.in_channels
        partials, scratch = _JOB_BYTES + plan.partials_at, _JOB_BYTES + plan.shared_bytes
        shared = {"arranged": _JOB_BYTES, "partials": partials, "sums": _JOB_BYTES + plan.sums_at}

        steps = [(COPY, at("template"), 0, JOB_WORDS, 0)]
        steps += [(POINT, at(name), 0, word(name, "address"), 0) for name in plan.operands]
        steps += [(POINT, arena, offset, word(name), 0) for name, offset in shared.items()]
        steps += [(CLEAR, at(name), 0, size, 0) for name, size in cleared.items()]
        steps.append((CLEAR, arena, partials, scratch - partials, 0))
        if plan.is_conv:
            steps.append((ARRANGE, at("weight"), 0, 0, channels))
        steps.append((BLOCKS, arena, scratch, 0, plan.waves[0][1]))
        if plan.wants_weight:
            steps.append((GATHER_GRADIENT, at("grad_weight"), 0, 0, channels))
        steps += [(WRITE_SUMS, at(f"grad_{name}"), 0, *sums) for name, sums in plan.sums.items()]

        table = np.array([len(steps), *np.ravel(steps)], np.int64)
        self._owners = plan, table
        self._steps, self._template = table.ctypes.data, plan.template.ctypes.data
        self._run, self._pack = _RunSteps(plan.step_runner), Struct(f"{3 + len(names)}Q").pack
        self._bytes = scratch + plan.scratch_bytes

    def __call__(self, addresses: Iterable[int]) -> None:
        arena = Arena.take(self._bytes)
        self._run(self._pack(self._steps, arena.address, self._template, *addresses))
        arena.give_back()
