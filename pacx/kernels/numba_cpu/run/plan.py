"""Runs a program on the caller's addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from struct import Struct

from pacx.kernels.contract import Context
from pacx.kernels.numba_cpu.ops import steps
from pacx.kernels.numba_cpu.planning.program import ABSOLUTE, SCRATCH, SHARED, Address, Program
from pacx.kernels.numba_cpu.run import pages
from pacx.kernels.numba_cpu.run.arena import Arena
from pacx.kernels.numba_cpu.run.shares import Share, schedule
from pacx.kernels.numba_cpu.run.threads import Team
from pacx.kernels.numba_cpu.simd.records import word_count

_Launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # calls through ctypes release the GIL
_RunTask = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


class Plan:
    """A call's arena holds the program's records, what its threads share, and one scratch.

    One compiled call fills in the records. If no step is worth a thread it runs them all too,
    since in Python they would cost more than their work.
    """

    def __init__(self, program: Program, array_count: int) -> None:
        self.program = program
        records = [
            steps.Step(routine=s.routine, subject=s.subject, items=s.items) for s in program.steps
        ]
        self._steps = program.place(*records).offset
        shared = program.record_bytes
        self._scratch = shared + program.shared.size
        self.is_small = not any(step.is_threaded for step in program.steps)
        self._step_count = len(records) if self.is_small else 0
        self._arena_bytes = self._scratch + program.scratch_bytes
        self._linked = _link(program, shared)
        self._pack = Struct(f"{word_count(steps.Launch) + array_count}Q").pack
        self._launch = _Launch(program.routine(steps.launch))
        self.run_task = _RunTask(program.routine(steps.run_task))
        self._schedules: dict[int, list[list[Share]]] = {}  # by the number of threads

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
            for shares in self._schedule(context.threads):
                if len(shares) > 1:
                    self._share(shares, context, arena)
                    continue
                for step, first, last, slot, horizon in shares[0]:
                    self.run_task(first_step + step, task, first, last, slot, horizon)
        arena.give_back()

    def _schedule(self, threads: int) -> list[list[Share]]:
        if threads not in self._schedules:
            self._schedules[threads] = schedule(self.program.steps, threads)
        return self._schedules[threads]

    def _share(self, shares: list[Share], context: Context, arena: Arena) -> None:
        """One thread takes the call's own scratch, and each other one a spare."""
        first_step, own = arena.address + self._steps, [arena.address + self._scratch]

        # The arena stays alive should an interruption get past the wait for a thread.
        def work(team: Team[Share], owners: object = (self, arena)) -> None:
            try:
                scratch, task = None, own.pop()
            except IndexError:
                scratch = Arena.take(self.program.scratch_bytes)
                task = scratch.address
            while share := team.take():
                for step, first, last, slot, horizon in share:
                    if not team.stopped:
                        self.run_task(first_step + step, task, first, last, slot, horizon)
            if scratch:
                scratch.give_back()

        Team(work, shares).run(context)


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
