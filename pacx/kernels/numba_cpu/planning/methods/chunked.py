"""The methods that take channels through tiles in chunks, and those of pooling among them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np

from pacx.kernels.numba_cpu.affinity.base import Routines
from pacx.kernels.numba_cpu.jit import Routine, specialised
from pacx.kernels.numba_cpu.job import Parameter
from pacx.kernels.numba_cpu.ops import chunks, pool, pool_logits
from pacx.kernels.numba_cpu.planning.axes import Table
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.methods.adapting import AdaptingMethod
from pacx.kernels.numba_cpu.planning.program import Program, Region
from pacx.kernels.stages import Array
from pacx.spec.problem import Problem

POOL_CHUNK = 16
_NOT_FOR_LOGITS_ALONE = {"guide", "mask", "output_mask", "weight", "bias"}

Job = TypeVar("Job", bound=chunks.Chunked)


class ChunkedMethod(AdaptingMethod[Job]):
    spare_prefetches = 3

    def chunks(self) -> dict[str, Table]:
        """The fields of each `Chunk`. In pooling, a chunk's outputs are its own channels."""
        first = np.arange(0, self.problem.in_channels, self.chunk)
        count, ones = np.diff(first, append=self.problem.in_channels), np.ones_like(first)
        return dict(
            first=first, count=count, first_output=first, outputs=count, opens=ones, closes=ones
        )

    def routines(self) -> Routines:
        routines = super().routines()
        routines["compute"] = chunks.backward if self.backward else chunks.forward
        if self.problem.masked:
            routines["drop_masked"] = chunks.drop_masked
        return routines | ({"sum_bias": chunks.sum_bias} if "grad_bias" in self.arrays else {})

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | {"bias": self.job.bias}

    def describe(self, block: Block, program: Program, scratch: Region) -> None:
        super().describe(block, program, scratch)
        columns = self.chunks()
        self.job.bias.set(address=program.constant([0], program.dtype))
        self.job.set(
            chunks=program.table(chunks.Chunk, **{n: np.append(c, 0) for n, c in columns.items()}),
            last_chunk=len(columns["first"]),
            has_one_chunk=len(columns["first"]) == 1,
            outputs=self.outputs,
            spare_prefetches=self.spare_prefetches,
        )


class Pooling(ChunkedMethod[Job]):
    def __init__(self, problem: Problem, arrays: Mapping[str, Array], itemsize: int) -> None:
        super().__init__(problem, arrays, itemsize)
        self.chunk = self.outputs = min(problem.in_channels, POOL_CHUNK)

    def cost(self, block: Block) -> Cost:
        live_x = (1 + self.backward) * self.chunk + 2
        return self.cost_of(block, 3 * self.problem.in_channels, live_x, self.outputs)


class Pool(Pooling[chunks.Chunked]):
    """Any pooling, with pixels in the lanes: see ops/pool.py."""

    record, defers_gain = chunks.Chunked, True

    def __init__(self, problem: Problem, arrays: Mapping[str, Array], itemsize: int) -> None:
        super().__init__(problem, arrays, itemsize)
        # Each of correlate's backward sweeps needs only one of the two products.
        wanted = {name for name in arrays if name.startswith("grad_")} - {"grad_y"}
        self.apply: Routine = pool.pool_backward if self.backward else pool.pool
        if wanted == {"grad_kernel"}:
            self.apply, self.unread = pool.pool_grad_kernel, ("kernel",)
        elif wanted == {"grad_x"} and problem.is_kernel_given:
            self.apply, self.unread = specialised(pool.pool_backward, READS_X=False), ("x",)

    @staticmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool:
        return problem.options.operator == "pool"

    def routines(self) -> Routines:
        routines = super().routines() | {"apply": self.apply}
        weighs = "weight" in self.arrays and not self.backward
        return routines | ({"weigh": pool.weigh_kernel} if weighs else {})


class PoolLogits(Pooling[pool_logits.Softmax]):
    """Few channels by logits alone, in one routine: see ops/pool_logits.py."""

    record, spare_prefetches, has_own_grad_kernel = pool_logits.Softmax, 0, False

    @staticmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool:
        return (
            (problem.options.operator, problem.heads) == ("pool", 1)
            and problem.has_logits
            and problem.options.normalize
            and problem.geometry.border != "absent"
            and problem.in_channels <= pool_logits.MOST_CHANNELS
            and _NOT_FOR_LOGITS_ALONE.isdisjoint(operands)
        )

    def routines(self) -> Routines:
        compute = chunks.backward if self.backward else chunks.forward
        apply = pool_logits.pull_back if self.backward else pool_logits.pool
        return {"compute": compute, "apply": specialised(apply, CHANNELS=self.chunk)}

    def planes(self) -> dict[str, int]:
        return super().planes() | {"panel": self.taps * self.lanes}
