"""What a whole launch does, estimated by running a sample of its blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.cache import cached, digest
from benchmarks.machine_code import interpreter
from benchmarks.machine_code.interpreter import Region, Start, Tally, Traffic
from benchmarks.machine_code.listing import INSTRUCTION_BYTES, Instruction, listing

SECTOR_BYTES = 32
# A sample grows through these sizes until its mean is sure, or it has run too many instructions.
SAMPLE_SIZES, STANDARD_ERROR, MOST_ISSUED = (12, 36, 108, 324), 0.01, 15_000_000
PERIOD = 12
GOLDEN = (5**0.5 - 1) / 2
# A launch that seems to touch this much of an array touches all: the rest is the sample's error.
NEARLY_ALL = 0.85


class Counts(NamedTuple):
    """Of a whole launch."""

    instructions: tuple[Instruction, ...]
    issued: NDArray[np.float64]  # by instruction, in warps
    repeated: NDArray[np.bool_]  # by instruction: whether it runs in a loop
    traffic: Traffic
    memory_bytes: float  # each array's bytes at most once in each direction

    def opcodes(self) -> dict[str, float]:
        """How often each opcode, with its modifiers, is issued; the commonest first."""
        totals: Counter[str] = Counter()
        for line in np.flatnonzero(self.issued):
            totals[self.instructions[line].opcode] += self.issued[line].item()
        return dict(totals.most_common())

    @property
    def spills_in_loops(self) -> int:
        lines = np.flatnonzero(self.repeated)
        return sum(self.instructions[line].name in ("LDL", "STL") for line in lines)

    @property
    def loop_bytes(self) -> int:
        """The code that the largest loop runs more than once, its inner loops included."""
        ends = [i for i in np.flatnonzero(self.repeated) if self.instructions[i].name == "BRA"]
        bodies = [self.repeated[int(self.instructions[end].operands[-1]) : end + 1] for end in ends]
        return INSTRUCTION_BYTES * max([int(body.sum()) for body in bodies], default=0)


def sample(blocks: int, size: int) -> list[int]:
    """Blocks spread evenly over the grid. A smaller sample is the start of a larger one.

    Their numbers take each remainder of PERIOD in turn: phases and heads often go by remainders.
    """
    rounds = blocks // PERIOD
    return [int((i + 0.5) * GOLDEN % 1 * rounds) * PERIOD + i % PERIOD for i in range(size)]


def count_launch(start: Start, regions: Sequence[Region]) -> Counts:
    settings = (interpreter.version(), SAMPLE_SIZES, STANDARD_ERROR, MOST_ISSUED, sample(1000, 12))
    key = (settings, digest(start.compiled.cubin), start[1:], regions)
    blocks, tally = cached("counts", key, lambda: _run_sample(start, regions))
    scale = start.blocks / blocks
    sizes = np.array([region.end - region.begin for region in regions], float)[:, None]
    moved = SECTOR_BYTES * scale * tally.sectors
    return Counts(
        listing(start.compiled.cubin).instructions,
        scale * tally.issued.astype(np.float64),
        tally.repeated > 0,
        Traffic(*[scale * float(count) for count in tally.traffic]),
        memory_bytes=float(np.where(moved > NEARLY_ALL * sizes, sizes, moved).sum()),
    )


def _run_sample(start: Start, regions: Sequence[Region]) -> tuple[int, Tally]:
    tallies: list[Tally] = []
    for size in SAMPLE_SIZES:
        if start.blocks <= size:
            return start.blocks, interpreter.count(start, regions, range(start.blocks))
        blocks = sample(start.blocks, size)[len(tallies) :]
        tallies += [interpreter.count(start, regions, [block]) for block in blocks]
        issued = np.array([tally.issued.sum() for tally in tallies], float)
        if issued.std() <= STANDARD_ERROR * issued.mean() * size**0.5 or issued.sum() > MOST_ISSUED:
            break
    return len(tallies), Tally(*[np.sum(field, axis=0) for field in zip(*tallies, strict=True)])
