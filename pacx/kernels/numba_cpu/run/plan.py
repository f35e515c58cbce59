"""Runs a program on the caller's addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import pairwise
from struct import Struct

from pacx.kernels.contract import Context
from pacx.kernels.numba_cpu.job import Step
from pacx.kernels.numba_cpu.ops import steps
from pacx.kernels.numba_cpu.planning.program import (
    ABSOLUTE,
    PAUSE_CYCLES,
    SCRATCH,
    SHARED,
    Address,
    PlannedStep,
    Program,
    round_up,
)
from pacx.kernels.numba_cpu.run import pages
from pacx.kernels.numba_cpu.run.arena import Arena
from pacx.kernels.numba_cpu.run.threads import Team
from pacx.kernels.numba_cpu.simd.records import word_count
from pacx.kernels.numba_cpu.target import CACHE_LINE

SHARE_CYCLES, SHARES_PER_THREAD = 100_000, 16

_Launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # calls through ctypes release the GIL
_RunTask = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


class Plan:
    """A call's arena holds the program's records, what its threads share, and one scratch.

    One compiled call fills in the records. If no step is worth a thread it runs them all too,
    since in Python they would cost more than their work.
    """

    def __init__(self, program: Program, array_count: int) -> None:
        self.program = program
        records = [Step(stage=s.stage, subject=s.subject, items=s.items) for s in program.steps]
        self._steps = program.place(*records).offset
        shared = round_up(program.place().offset, CACHE_LINE)
        self._scratch = shared + program.shared.size
        self.is_small = not any(step.is_threaded for step in program.steps)
        self._step_count = len(records) if self.is_small else 0
        self._arena_bytes = self._scratch + (program.scratch_bytes if self.is_small else 0)
        self._linked = _link(program, shared)
        self._pack = Struct(f"{word_count(steps.Launch) + array_count}Q").pack
        self._launch = _Launch(program.stage(steps.launch))
        self.run_task = _RunTask(program.stage(steps.run_task))

    def run(self, addresses: Sequence[int], context: Context) -> None:
        arena = Arena.take(self._arena_bytes)
        start = arena.address
        first_step, task = start + self._steps, start + self._scratch
        self._launch(
            self._pack(self._linked, first_step, self._step_count, task, start, *addresses)
        )
        if not self.is_small:
            for index, size in self.program.result_bytes.items():
                pages.prefer_huge(addresses[index], size)
            for i, step in enumerate(self.program.steps):
                self._share(step, first_step + 8 * word_count(Step) * i, context, arena)
        arena.give_back()

    def _share(self, step: PlannedStep, record: int, context: Context, arena: Arena) -> None:
        threads = context.threads if step.is_threaded else 1
        worthwhile = max(threads, int(step.items * step.item_cycles / SHARE_CYCLES))
        any_shares = (
            threads
            if threads == 1 or step.is_coarse
            else min(SHARES_PER_THREAD * threads, worthwhile)
        )
        shares = min(step.items, step.slots or any_shares)
        bounds = [step.items * i // shares for i in range(shares + 1)]
        at_once = max(1, int(PAUSE_CYCLES / step.item_cycles))

        # The arena stays alive should an interruption get past the wait for a thread.
        def work(team: Team[tuple[int, tuple[int, int]]], owners: object = (self, arena)) -> None:
            scratch = Arena.take(self.program.scratch_bytes)
            for slot, (first, last) in team:
                for start in range(first, last, at_once):
                    if not team.stopped:
                        end = min(start + at_once, last)
                        self.run_task(record, scratch.address, start, end, slot)
            scratch.give_back()

        Team(work, enumerate(pairwise(bounds))).run(context._replace(threads=threads))


def _link(program: Program, shared: int) -> int:
    """Flattens the records into a `steps.LinkedProgram`, and returns its address."""
    words: list[int] = []
    relocations = []
    for word in (word for record in program.records for word in record.flatten()):
        if isinstance(word, Address):
            if word.base not in (ABSOLUTE, SCRATCH):  # a thread adds its own scratch later
                relocations += [len(words), max(0, 1 + word.base)]
            word = word.offset + (shared if word.base == SHARED else 0)
        words.append(word)
    linked = steps.LinkedProgram(
        words=program.constant(words).offset,
        word_count=len(words),
        relocations=program.constant(relocations).offset,
        relocation_count=len(relocations) // 2,
    )
    return program.constant([*linked.flatten()]).offset
