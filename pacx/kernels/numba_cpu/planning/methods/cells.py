"""Pooling with `size` as matrix products: see ops/pool_cells.py."""

from __future__ import annotations

from collections.abc import Collection
from math import prod

from pacx.kernels.numba_cpu.affinity import AFFINITIES
from pacx.kernels.numba_cpu.affinity.base import Stages
from pacx.kernels.numba_cpu.job import Cell, Job, Member
from pacx.kernels.numba_cpu.ops import pool
from pacx.kernels.numba_cpu.ops import pool_cells as ops
from pacx.kernels.numba_cpu.pack import boxes, channels
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.methods.base import Method, Movers
from pacx.kernels.numba_cpu.planning.program import Program, Region
from pacx.spec.problem import Problem

FEWEST_CHANNELS = 12  # of a head, in x or in a dot product
FEWEST_OUTPUTS = 2  # of a cell, on average


def _scores_by_products(problem: Problem) -> bool:
    kind, head_guides = problem.options.affinity, problem.guide_channels // problem.heads
    is_dot = kind is not None and AFFINITIES[kind].from_dots is not None
    return is_dot and problem.has_center and head_guides >= FEWEST_CHANNELS


class PoolCells(Method):
    chunk = 0
    kernel_in_planes = True

    def __init__(self, problem: Problem, operands: Collection[str], itemsize: int) -> None:
        super().__init__(problem, operands, itemsize)
        self.heads, self.by_products = 1, _scores_by_products(problem)
        self.depths = [problem.in_channels // problem.heads]
        if self.by_products:
            self.guides = 0
            self.depths.append(problem.guide_channels // problem.heads)
        # Otherwise the scores are overwritten by K, and that by their gradient.
        wants_parameter = any(f"grad_{n}" in operands for n in self._parameters())
        self.keeps_dots = self.by_products and (problem.has_logits or wants_parameter)

    def _parameters(self) -> tuple[str, ...]:
        return self.affinity.parameters if self.affinity else ()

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

    def stages(self) -> Stages:
        stages = self.kernel_stages()
        stages |= {
            "sweep": ops.backward if self.backward else ops.forward,
            "list_cells": boxes.list_cells,
            "pack_box": boxes.pack_box,
            "open_pixels": boxes.open_pixels,
            "close_pixels": boxes.close_pixels,
            "read_channels": channels.read_channels,
            "write_channels": channels.write_channels,
            "apply": ops.sums,
        }
        if self.by_products and self.affinity and self.affinity.from_dots:
            stages |= {name: s for name, s in self.affinity.from_dots.items() if name in stages}
        if self.by_products or self.wants_kernel:
            stages["dots"] = ops.dots
        if self.backward:
            stages |= {"spread": ops.spread, "unpack_box": boxes.unpack_box}
            stages["add_channels"] = channels.add_channels
        if "weight" in self.operands:
            stages["weigh"] = pool.weigh_kernel
        return stages

    def movers(self, name: str) -> Movers | None:
        in_boxes = ("x", "y", "guide", "center") if self.by_products else ("x", "y")
        return None if name.removeprefix("grad_") in in_boxes else super().movers(name)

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
        return Cost(cycles, live + block.box_cells * pitch * self.itemsize)

    def describe(self, job: Job, block: Block, program: Program, scratch: Region) -> None:
        kernel_bytes = self.lay_out_kernel(job, block, scratch)
        job.planes.set(dots=scratch.take(kernel_bytes) if self.keeps_dots else job.planes.kernel)
        job.scores_by_products, pitch = self.by_products, self.pitch(max(self.depths))
        job.cells.set(
            table=scratch.take_records(Cell, prod(block.outputs)),
            members=scratch.take_records(Member, prod(block.outputs)),
            box=scratch.take(block.box_cells * pitch * self.itemsize),
            staged=scratch.take(block.tiles * self.lanes * pitch * self.itemsize),
            pitch=pitch,
        )
