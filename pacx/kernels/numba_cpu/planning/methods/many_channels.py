"""Forward pooling with channels in the lanes: see ops/pool_many_channels.py."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pacx.kernels.numba_cpu.affinity.base import Routines
from pacx.kernels.numba_cpu.ops import pool
from pacx.kernels.numba_cpu.ops import pool_many_channels as ops
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.methods.adapting import AdaptingMethod
from pacx.kernels.numba_cpu.planning.methods.base import is_stencil, phase_taps
from pacx.kernels.numba_cpu.planning.program import Program, Region, round_up
from pacx.kernels.numba_cpu.target import tile_lanes
from pacx.kernels.stages import Array
from pacx.spec.problem import Problem

FEWEST_TAPS = 9  # for each output; fewer do not repay the transposes
LEAST_FILL = 0.7  # of the lanes, in a channel count that is no multiple of a tile


class PoolManyChannels(AdaptingMethod[ops.ManyChannels]):
    record, kernel_in_planes = ops.ManyChannels, True

    def __init__(self, problem: Problem, arrays: Mapping[str, Array], itemsize: int) -> None:
        super().__init__(problem, arrays, itemsize)
        self.chunk = self.lanes

    @staticmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool:
        return (
            (problem.options.operator, problem.heads) == ("pool", 1)
            and {"grad_y", "mask", "bias"}.isdisjoint(operands)
            and is_stencil(problem)
            and phase_taps(problem) >= FEWEST_TAPS
            and problem.in_channels >= LEAST_FILL * round_up(problem.in_channels, tile_lanes(4))
        )

    def routines(self) -> Routines:
        x = self.problem.geometry.axes[-1]
        slides = x.up == x.stride == x.dilation == 1 and x.window >= 3
        routines = super().routines() | {"compute": ops.forward}
        routines["pool_four"] = ops.pool_four_sliding if slides else ops.pool_four
        return routines | ({"weigh": pool.weigh_kernel} if "weight" in self.arrays else {})

    def has_channels_in_lanes(self, name: str) -> bool:
        return name in ("x", "y")

    def first_reads(self) -> dict[str, int]:
        return {}  # it prefetches span by span

    def cost(self, block: Block) -> Cost:
        """The guide is done with before pooling starts, and only a window's rows of x are live."""
        cycles, live = self.cost_of(block, 3 * self.problem.in_channels, self.chunk // 4, 0)
        return Cost(cycles, live - self.guides * block.sizes[1] * self.itemsize)

    def planes(self) -> dict[str, int]:
        return super().planes() | {"panel": round_up(self.lanes, 4) * self.lanes}

    def describe(self, block: Block, program: Program, scratch: Region) -> None:
        super().describe(block, program, scratch)
        y = self.arrays["y"]
        self.job.writes_in_place = y.strides[1] == 1 and y.dtype == program.dtype
