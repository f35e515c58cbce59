"""Pooling with `size` as matrix products: see ops/pool_cells.py."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod

from pacx.kernels.numba_cpu.affinity import AFFINITIES
from pacx.kernels.numba_cpu.affinity.base import Routines
from pacx.kernels.numba_cpu.jit import Routine, specialised
from pacx.kernels.numba_cpu.job import Image
from pacx.kernels.numba_cpu.ops import cell_products, pool, pool_cells
from pacx.kernels.numba_cpu.pack import patches
from pacx.kernels.numba_cpu.planning.axes import ceil_div
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.methods.adapting import AdaptingMethod
from pacx.kernels.numba_cpu.planning.program import Program, Region
from pacx.kernels.stages import Array
from pacx.spec.problem import Problem

FEWEST_CHANNELS = 12  # of a head, in x or in a dot product
FEWEST_OUTPUTS = 2  # of a cell, on average
WIDE_CELL = 0.75  # of a register: the outputs of such a cell's row fill the lanes of `dots`


def _scores_by_products(problem: Problem) -> bool:
    kind, head_guides = problem.options.affinity, problem.guide_channels // problem.heads
    is_dot = kind is not None and AFFINITIES[kind].from_dots is not None
    return is_dot and problem.has_center and head_guides >= FEWEST_CHANNELS


class PoolCells(AdaptingMethod[patches.Cells]):
    record, chunk = patches.Cells, 0
    kernel_in_planes = defers_gain = True

    def __init__(self, problem: Problem, arrays: Mapping[str, Array], itemsize: int) -> None:
        super().__init__(problem, arrays, itemsize)
        self.heads, self.by_products = 1, _scores_by_products(problem)
        self.depths = [problem.in_channels // problem.heads]
        if self.by_products:
            self.guides = 0
            self.depths.append(problem.guide_channels // problem.heads)
        # Otherwise the scores are overwritten by K, and that by their gradient.
        names = self.affinity.parameters if self.affinity else ()
        wants_parameter = any(f"grad_{name}" in arrays for name in names)
        self.keeps_dots = self.by_products and (problem.has_logits or wants_parameter)

    @staticmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool:
        geometry, is_deep = problem.geometry, problem.in_channels >= FEWEST_CHANNELS * problem.heads
        return (
            geometry.cells
            and prod(geometry.output) >= FEWEST_OUTPUTS * prod(geometry.input)
            and (is_deep or _scores_by_products(problem))
            and "bias" not in operands
            and not ("weight" in operands and "grad_y" in operands)
        )

    def routines(self) -> Routines:
        routines = super().routines()
        routines["compute"] = pool_cells.backward if self.backward else pool_cells.forward
        if self.by_products and self.affinity and self.affinity.from_dots:
            routines |= {name: s for name, s in self.affinity.from_dots.items() if name in routines}
        if self.by_products or self.wants_kernel:
            routines["dots"] = self._dots()
        if "weight" in self.arrays:
            routines["weigh"] = pool.weigh_kernel
        return routines

    def _dots(self) -> Routine:
        x = self.problem.geometry.axes[-1]
        if x.output < WIDE_CELL * self.register * x.input:
            return cell_products.dots
        registers = 2 if x.output > self.register * x.input else 1
        return specialised(cell_products.dots_of_runs, REGISTERS=registers)

    def _set_widths(self, record: patches.Widths, routine: Routine, program: Program) -> None:
        """Compiles only those that the channels need."""
        names = ("single", "pair", "triple")
        for depth in self.depths if self.backward else self.depths[:1]:
            registers = ceil_div(depth, self.register)
            for width in {min(registers, 3), (registers - 1) % 3 + 1}:
                variant = specialised(routine, REGISTERS=width)
                record.set(**{names[width - 1]: program.routine(variant)})

    def has_channels_in_lanes(self, name: str) -> bool:
        name = name.removeprefix("grad_")
        return name in ("x", "y") or (self.by_products and name in ("guide", "center"))

    def uses_in_place(self, name: str, image: Image) -> bool:
        depth = {"y": self.depths[0], "center": self.depths[-1]}.get(name.removeprefix("grad_"))
        is_whole = depth is not None and depth % self.register == 0
        return is_whole and image.c == 1 and image.itemsize == self.itemsize

    def first_reads(self) -> dict[str, int]:
        copied = self.depths[0] if self.job.grad_y.move_span else 0
        return super().first_reads() | {"x": self.depths[0], "grad_y": copied}

    def cost(self, block: Block) -> Cost:
        problem, pitch, sides = self.problem, self.pitch(max(self.depths)), 1 + self.backward
        dots = self.taps * (self.by_products and problem.has_logits)
        cycles, live = self.cost_of(block, 0, 2, dots + pitch / 2)
        depth, geometry = sum(self.depths) * problem.heads, problem.geometry.lifted()
        # A cell that a block cuts in two leaves more of its groups of four unfilled.
        cells = prod(
            n * a.input / a.output + (n * a.input % a.output > 0)
            for n, a in zip(block.outputs, geometry.axes, strict=True)
        )
        products = (
            (prod(block.outputs) + 1.5 * cells) * self.taps * depth * (1 + 1.5 * self.backward)
        )
        cycles = cycles + products / (2 * self.register) + self.copying(block, sides * depth)
        return Cost(cycles, live + block.box_size * pitch * self.itemsize)

    def planes(self) -> dict[str, int]:
        row, panel = self.job.output_spans.pitch, 2 * self.register * self.pitch(max(self.depths))
        own = {"scores": self.taps * row * self.keeps_dots, "gains": row, "panel": panel}
        return super().planes() | own

    def describe(self, block: Block, program: Program, scratch: Region) -> None:
        super().describe(block, program, scratch)
        job, pitch = self.job, self.pitch(max(self.depths))
        if not self.keeps_dots:
            job.scores.planes = job.kernel.planes
        job.set(
            cells=scratch.take_records(patches.Cell, prod(block.outputs)),
            # The products look ahead past the last member, for what to prefetch.
            members=scratch.take_records(patches.Member, prod(block.outputs) + self.lanes),
            patch=scratch.take(block.box_size * pitch * self.itemsize),
            staged=scratch.take(block.tiles * self.lanes * pitch * self.itemsize),
            pitch=pitch,
            scores_by_products=self.by_products,
        )
        self._set_widths(job.sums, cell_products.sum_cell, program)
        if self.backward:
            self._set_widths(job.spread, cell_products.spread_cell, program)
