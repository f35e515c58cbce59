"""Cuts a program's steps into shares for a number of threads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pacx.kernels.numba_cpu.ops.steps import Step
from pacx.kernels.numba_cpu.planning.program import PAUSE_CYCLES, PlannedStep
from pacx.kernels.numba_cpu.simd.records import word_count

SHARE_CYCLES = 100_000  # the least that is worth a share


class Piece(NamedTuple):
    """One compiled call. Python sees a Ctrl-C between two."""

    step: int  # in bytes from the first
    first: int
    last: int
    slot: int
    horizon: int


Share = list[Piece]  # which one thread runs, in order


def schedule(steps: Sequence[PlannedStep], threads: int) -> list[list[Share]]:
    """For each step, the shares that may run at once. A lone one needs no other thread."""
    return [_shares(step, 8 * word_count(Step) * i, threads) for i, step in enumerate(steps)]


def _shares(step: PlannedStep, record: int, threads: int) -> list[Share]:
    threads = threads if step.is_threaded else 1
    at_once = max(1, int(PAUSE_CYCLES / step.item_cycles))
    shares = []
    for slot, (first, end) in enumerate(pairwise(_bounds(step, threads))):
        cuts, horizon = [*range(first, end, at_once), end], end if threads > 1 else step.items
        shares.append([Piece(record, *cut, slot, horizon) for cut in pairwise(cuts)])
    return shares if threads > 1 else [[piece for share in shares for piece in share]]


def _bounds(step: PlannedStep, threads: int) -> list[int]:
    if step.slots or step.is_coarse or threads == 1:
        count = max(1, min(step.items, step.slots or threads))
        return [step.items * i // count for i in range(count + 1)]
    # Long shares let a thread look ahead, and short last ones let all finish together.
    bounds, least = [0], max(1, int(SHARE_CYCLES / step.item_cycles))
    while left := step.items - bounds[-1]:
        bounds.append(bounds[-1] + min(left, max(least, left // (2 * threads))))
    return bounds
