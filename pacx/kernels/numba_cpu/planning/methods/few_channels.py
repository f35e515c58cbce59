"""Pooling with each pair's affinity made once: see ops/pool_few_channels.py."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from pacx.kernels.numba_cpu.affinity import gaussian
from pacx.kernels.numba_cpu.affinity.base import Routines
from pacx.kernels.numba_cpu.jit import Routine, specialised
from pacx.kernels.numba_cpu.ops import pairs
from pacx.kernels.numba_cpu.ops import pool_few_channels as ops
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.images import Way
from pacx.kernels.numba_cpu.planning.methods.base import BLOCK_CYCLES, Method
from pacx.kernels.numba_cpu.planning.program import Program, Region, round_up
from pacx.kernels.numba_cpu.target import TILE_REGISTERS
from pacx.kernels.stages import Array
from pacx.spec.operands import is_parameter
from pacx.spec.problem import Problem

MOST_CHANNELS = 8
MOST_TAPS, WIDEST_WINDOW = 1000, 101  # beyond these a block is mostly halo, and its strips too long
STRIP_BYTES = 10 << 10  # stay in the first-level cache beside both ends' inputs and sums
STRIP_CYCLES = 150
_UNSERVED = {"mask", "output_mask", "weight", "bias", "center"}


class PoolFewChannels(Method[pairs.Pairs]):
    record = pairs.Pairs

    def __init__(self, problem: Problem, arrays: Mapping[str, Array], itemsize: int) -> None:
        super().__init__(problem, arrays, itemsize)
        self.chunk, self.window = problem.in_channels, problem.geometry.window[-1]
        self.radii = [axis.middle for axis in problem.geometry.lifted().axes]
        self.spare = 2 * self.lanes + self.window
        pixels = max(STRIP_BYTES // (self.window * itemsize), 8 * self.window)
        pixels = min(pixels, STRIP_BYTES // (4 * itemsize))
        self.longest_strip: int = round_up(pixels, 2 * self.lanes)  # whole tiles of any length
        self.strip_pitch = self.pitch(self.longest_strip + self.spare + self.window)

    @staticmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool:
        options, geometry = problem.options, problem.geometry
        if (options.operator, options.affinity, problem.heads) != ("pool", "gaussian", 1):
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
            and gaussian.needs_no_shift(problem)
            and not geometry.transposed
            and all(a.stride == a.dilation == 1 and a.pad <= a.middle for a in geometry.axes)
            and geometry.taps <= MOST_TAPS
            and geometry.window[-1] <= WIDEST_WINDOW
        )

    def routines(self) -> Routines:
        first_group = 3 if self.guides >= 3 else 1
        routines: Routines = {
            "compute": ops.backward if self.backward else ops.forward,
            "list_outputs": ops.list_outputs,
            "make_affinities": specialised(
                pairs.make_affinities, CHANNELS=first_group, HAS_MORE=self.guides > first_group
            ),
        }
        if "y" in self.arrays and self.problem.options.normalize:
            routines["divide"] = specialised(ops.divide, FOR_BACKWARD="grad_y" in self.arrays)
        return routines

    def marks(self) -> dict[str, str]:
        return {"presence": "x_spans"}

    def way(self, name: str) -> Way:
        return "write" if name in ("grad_x", "grad_guide") else super().way(name)

    def spans(self, name: str) -> str:
        is_read = name in ("x", "guide") or (name == "grad_y" and self.backward)
        return "x_spans" if is_read else "output_spans"

    def first_reads(self) -> dict[str, int]:
        terms = (self.chunk + self.problem.options.normalize) * self.backward
        return {"guide": self.guides, "x": self.chunk, "grad_y": terms}

    def planes(self) -> dict[str, int]:
        """The sums lie end to end, and so do the affinities and slopes: each is cleared at once."""
        plane, rows = self.job.x_pitch, self.window * self.strip_pitch
        return {
            "room": self.window,
            "x": self.chunk * plane,
            "guide": self.guides * plane,
            "grad_y": (self.chunk + 1) * plane * self.backward,
            "y": self.chunk * plane,
            "divisors": plane,
            "grad_guide": self.guides * plane * self.backward,
            "scale_tiles": self.guides * self.lanes,
            "margin": self.strip_pitch,
            "affinities": rows,
            "slopes": rows * self.backward,
        }

    def cost(self, block: Block) -> Cost:
        (nz, ny, _), (rz, ry, _), row = block.outputs, self.radii, block.lengths[2]
        channels, guides, taps = self.chunk, self.guides, self.taps // 2 + 1
        per_pair = 5 + 1.3 * guides + 1.7 * (channels + 1)
        per_pair += (1 + 2.5 * channels + 3 * guides) * self.backward
        # Rows around the block have only the strips that reach into it.
        slices, pixels = nz + 0.6 * rz, (ny + 0.6 * ry) * row
        cycles = slices * (pixels + self.lanes / 2) * taps * per_pair / self.register
        cycles += slices * (pixels / self.longest_strip + 1) * taps / self.window * STRIP_CYCLES
        planes = (2 + self.backward) * channels + (1 + self.backward) * (guides + 1) + 1
        live = planes * block.box_size * self.itemsize
        return Cost(cycles + self.copying(block, planes) + BLOCK_CYCLES, live)

    def describe(self, block: Block, program: Program, scratch: Region) -> None:
        job, pitch = self.job, self.strip_pitch
        job.output_spans.pitch, job.grad_x.planes = job.x_pitch, job.y.planes
        job.presence.planes = job.divisors
        if not self.backward:
            job.grad_y.planes = job.x.planes
        job.sum_planes = self.chunk + 1 + self.guides * self.backward
        job.row_count = self.window * (1 + self.backward)
        radius_z, radius_y, radius_x = self.radii
        index = np.arange(0, self.taps // 2 + 1, self.window)
        z, y = np.divmod(index // self.window, 2 * radius_y + 1)
        taps = np.minimum(self.window, self.taps // 2 + 1 - index)
        columns = dict(z=z - radius_z, y=y - radius_y, taps=taps, index=index)
        job.set(window_rows=program.table(pairs.WindowRow, **columns), window_row_count=len(index))
        job.set(radius_z=radius_z, radius_y=radius_y, radius_x=radius_x)
        job.set(longest_strip=self.longest_strip, row_pitch=pitch)
        job.near.row_step, job.far.row_step = pitch, 1 - pitch
        slopes, pulls, values = [], [], []
        if "grad_guide" in self.arrays:  # these two also keep their own pixels in registers
            slopes = _steps(program, pairs.make_slopes, self.chunk, registers=2, ends=1)
            pulls = _steps(program, pairs.add_terms, self.guides, registers=2, pulls=True)
        if self.arrays.keys() & {"y", "grad_x"}:
            divides = self.problem.options.normalize and not self.backward
            values = _steps(program, pairs.add_terms, self.chunk, divides=divides)
        steps = [*slopes, *pulls, *values]
        job.set(steps=program.constant(steps), step_count=len(steps), slope_steps=len(slopes))


def _steps(
    program: Program,
    routine: Routine,
    channels: int,
    registers: int = TILE_REGISTERS,  # for a group of three; one channel takes a whole tile
    ends: int = 2,
    pulls: bool = False,
    divides: bool = False,
) -> list[tuple[int, int, int]]:
    """The fields of each `pairs.Step`. The near end comes first: see `_sweep_strips`."""
    steps, channel = [], 0
    for size in [3] * (channels // 3) + [1] * (channels % 3):
        group = {"CHANNELS": size, "REGISTERS": registers if size > 1 else TILE_REGISTERS}
        variant = specialised(routine, **group, SUMS_DIVISORS=divides and not channel, PULLS=pulls)
        steps += [(program.routine(variant), is_far, channel) for is_far in range(ends)]
        channel += size
    return steps
