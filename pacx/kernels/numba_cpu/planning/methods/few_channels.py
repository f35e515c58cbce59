"""Pooling with each pair's affinity made once: see ops/pool_few_channels.py."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from pacx.kernels.numba_cpu.affinity import AFFINITIES
from pacx.kernels.numba_cpu.affinity.base import Stages
from pacx.kernels.numba_cpu.job import Job, Link, Pair, Term
from pacx.kernels.numba_cpu.ops import pool_few_channels as ops
from pacx.kernels.numba_cpu.planning.axes import Table
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.methods.base import BLOCK_CYCLES, WRITE, Method, Movers
from pacx.kernels.numba_cpu.planning.program import Program, Region, round_up
from pacx.spec.operands import is_parameter
from pacx.spec.problem import Problem

MOST_CHANNELS = 8
MOST_TAPS, MOST_RING_ROWS = 1000, 8000  # beyond these the ring is far out of the cache
LINK_CYCLES = 25
_UNSERVED = {"mask", "output_mask", "weight", "bias", "center"}


def _pair_offsets(problem: Problem) -> Table:
    """On each axis, for the middle tap and those after it."""
    offsets = problem.geometry.lifted().offsets().astype(np.int64)
    return offsets[:, problem.geometry.taps // 2 :]


def _ring_rows(problem: Problem, plane_rows: Any) -> Any:
    z, y, _ = _pair_offsets(problem)
    return z.sum() * plane_rows + (y + 1).sum()


class PoolFewChannels(Method):
    def __init__(self, problem: Problem, operands: Collection[str], itemsize: int) -> None:
        super().__init__(problem, operands, itemsize)
        self.chunk, self.offsets = problem.in_channels, _pair_offsets(problem)
        self.radii = [axis.middle for axis in problem.geometry.lifted().axes]
        self.rings = 1 + ("grad_guide" in operands)

    @staticmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool:
        options, geometry = problem.options, problem.geometry
        if not options.affinity or (options.operator, problem.heads) != ("pool", 1):
            return False
        # Backward has no gradients of parameters, and its outputs must be all the inputs.
        numbers = {name for name, _, _ in options.numbers}
        if "grad_y" in operands and not (
            {name for name in operands if is_parameter(name)} <= numbers
            and geometry.input == geometry.output
            and geometry.border in ("absent", "zeros")
        ):
            return False
        return (
            problem.in_channels <= MOST_CHANNELS
            and _UNSERVED.isdisjoint(operands)
            and AFFINITIES[options.affinity].for_pairs(problem) is not None
            and not geometry.transposed
            and all(a.stride == a.dilation == 1 and a.pad <= a.middle for a in geometry.axes)
            and geometry.taps <= MOST_TAPS
            and _ring_rows(problem, geometry.lifted().window[1] + 15) <= MOST_RING_ROWS
        )

    def stages(self) -> Stages:
        pairs = self.affinity and self.affinity.for_pairs(self.problem)
        assert pairs
        stages: Stages = {
            "sweep": ops.backward if self.backward else ops.forward,
            "sweep_rows": ops.sweep_rows,
            "list_links": ops.list_links,
            "affinities": pairs["affinities"],
        }
        if "y" in self.operands or "grad_x" in self.operands:
            stages["apply"] = ops.sum_terms
        if "y" in self.operands and "grad_y" in self.operands:
            stages["finish"] = ops.divide_gradient
        if "grad_guide" in self.operands:
            stages |= {"pair_slopes": ops.pair_slopes, "pull_back": pairs["pull_back"]}
        return stages

    def movers(self, name: str) -> Movers | None:
        return WRITE if name in ("grad_x", "grad_guide") else super().movers(name)

    def planes(self, job: Job) -> dict[str, int]:
        channels, output = self.chunk, job.output_spans.pitch
        return {
            "x": channels * job.x_pitch,
            "guide": self.guides * job.guide_pitch,
            "y": (channels + 1) * output,
            "divisors": output,
            "grad_x": (channels + 1) * job.x_pitch * self.backward,
            "grad_y": channels * output * ("grad_y" in self.operands),
            "grad_centers": self.guides * output * self.backward,
        }

    def _row_pitch(self, block: Block) -> Any:
        return round_up(block.outputs[2] + self.radii[2], self.lanes) + self.register

    def cost(self, block: Block) -> Cost:
        (nz, ny, nx), (rz, ry, _), pairs = block.outputs, self.radii, self.offsets.shape[1]
        channels, guides, pitch = self.chunk, self.guides, self._row_pitch(block)
        per_link = 4 + 1.3 * guides + (1 + 2.5 * channels) * (self.rings - 1)
        per_term = 0.75 * (channels + 1) + 1.4 * guides * (self.rings - 1)
        # Rows around the block have only the links that reach into it.
        rows = (nz + 0.6 * rz) * (ny + 0.6 * ry * (1 + (rz > 0)))
        cycles = rows * pairs * ((pitch / self.register - 1) * per_link + LINK_CYCLES)
        cycles += nz * ny * round_up(nx, self.lanes) / self.register * self.taps * per_term
        cycles += (nz + rz) * block.lengths[1] * pairs * LINK_CYCLES / 2
        planes = (2 + self.backward) * channels + self.rings * guides
        ring = self.rings * _ring_rows(self.problem, block.lengths[1]) * pitch
        live = (2 * ring + planes * block.box_cells) * self.itemsize  # the ring is reused the most
        return Cost(cycles + self.copying(block, planes) + BLOCK_CYCLES, live)

    def describe(self, job: Job, block: Block, program: Program, scratch: Region) -> None:
        (z, y, x), pitch, count = self.offsets, self._row_pitch(block), self.offsets.shape[1]
        delays = z * block.lengths[1] + y
        ends = np.cumsum(delays + 1) * pitch + self.register
        ring_size = self.pitch(ends[-1] + self.lanes)
        table = program.table(
            Pair,
            z=z,
            y=y,
            x=x,
            offset=delays * block.lengths[2] + x,
            index=np.arange(count) + count - 1,
            ring_start=ends - (delays + 1) * pitch,
            ring_end=ends,
        )
        job.pairs.set(
            table=table,
            count=count,
            row_pitch=pitch,
            ring_size=ring_size,
            cursors=scratch.take_records(int, count),
            links=scratch.take_records(Link, count),
            terms=scratch.take_records(Term, 2 * count),
        )
        job.planes.set(ring=scratch.take(self.rings * ring_size * self.itemsize))
