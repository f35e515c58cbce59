"""Everything about a launch that does not depend on where the arrays are, made once per shape."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate, product
from math import prod

import numpy as np

from pacx.kernels.numba_cpu import blocks as block_loop
from pacx.kernels.numba_cpu import job as fields
from pacx.kernels.numba_cpu import stages
from pacx.kernels.numba_cpu.blocking import THREADED_CYCLES, choose_blocking, tap_tables
from pacx.kernels.numba_cpu.entries import block_runner, stage_runner, step_runner
from pacx.kernels.numba_cpu.jit import stage
from pacx.kernels.numba_cpu.job import Values, assign
from pacx.kernels.numba_cpu.scratch import Scratch, round_up
from pacx.kernels.numba_cpu.target import CACHE_LINE
from pacx.spec.geometry import Shape
from pacx.spec.problem import PARAMETERS, Problem

MAX_SLOTS, SLOT_BYTES = 64, 8 << 20
WAVE_WORDS = np.array([fields.word(a, name) for a in fields.AXES for name in ("first", "count")])

Layouts = tuple[tuple[str, Shape, Shape], ...]  # each operand's name, shape and strides


class Plan:
    """A job's template, the tables that it points to, and the memory that it needs.

    `totals` names the gradients that are sums over all pixels. Each of a fixed number of slots
    sums its own share of the blocks, so that the bits do not depend on the number of threads.
    """

    def __init__(
        self, problem: Problem, dtype: str, layouts: Layouts, totals: tuple[str, ...]
    ) -> None:
        self.problem, self.dtype, options = problem, dtype, problem.options
        self.operands = [name for name, _, _ in layouts]
        self.is_conv = options.operator == "conv"
        self.wants_weight = self.is_conv and "weight" in totals
        self._job = np.zeros((), fields.JOB)
        self._tables: list[Values] = []  # the job holds only their addresses
        self.template = self._job.reshape(1).view(np.int64)

        scratch = Scratch(problem, np.dtype(dtype).itemsize, self.operands, self.wants_weight)
        guided, alone = options.affinity is not None, options.operator == "kernel"
        self.blocking = choose_blocking(problem.geometry.lifted(), guided, alone, scratch.load())
        self._describe_problem(scratch, totals)
        self._describe_axes()
        self._describe_taps()
        self._describe_parameters()
        if self.is_conv:
            groups = np.arange(0, problem.in_channels, scratch.group_in)
            starts = np.add.outer(groups, np.arange(0, scratch.group_in, scratch.chunk))
            self.chunk_starts: list[int] = starts.ravel().tolist()
        for layout in layouts:
            self._describe_operand(*layout)
        self.scratch_bytes = scratch.lay_out(self._job, self.blocking)
        self._lay_out_totals(scratch.weight_size * scratch.itemsize, totals)

        chosen = stages.choose_stages(problem, self.operands, totals, scratch)
        for name, function in chosen.items():
            self._job["stages"][name] = stage(function, dtype).address
        self._job["stages"]["blocks"] = stage(block_loop.run, "int64").address
        self.run_blocks, self.run_stage = block_runner(), stage_runner()
        self.step_runner = step_runner()
        words = [fields.word(name, "address") for name in self.operands]
        self.address_words = np.array([*words, *map(fields.word, ("arranged", "partials", "sums"))])
        self.is_threaded = self.blocking.cycles * sum(n for _, n in self.waves) > THREADED_CYCLES
        self.is_small = len(self.waves) == 1 and not self.is_threaded
        if self.is_small:
            self._job["stages"]["fetch"] = 0  # compiled all the same, for another size

    def _keep(self, table: Values, dtype: str = "int64") -> int:
        self._tables.append(np.ascontiguousarray(table, dtype))
        return int(self._tables[-1].ctypes.data)

    def _describe_problem(self, scratch: Scratch, totals: tuple[str, ...]) -> None:
        problem, options, taps = self.problem, self.problem.options, self.problem.geometry.taps
        scales_sums = options.operator == "pool" and not scratch.is_wide
        assign(
            self._job,
            is_pool=options.operator == "pool",
            asymmetric=options.asymmetric,
            normalize=options.normalize,
            keeps_absent=options.operator == "kernel" and not problem.has_divisor,
            applies_gain=scratch.backward or (problem.has_divisor and not scales_sums),
            wants_kernel=stages.wants_kernel_gradient(self.operands, totals),
            wants_weight=self.wants_weight,
            in_channels=problem.in_channels,
            guide_channels=problem.guide_channels,
            heads=problem.heads,
            head_channels=problem.in_channels // problem.heads,
            taps=taps,
            weight_in=taps * (scratch.group_out if options.transposed else 1),
            weight_out=taps * (1 if options.transposed else scratch.group_in),
        )

    def _describe_operand(self, name: str, shape: Shape, strides: Shape) -> None:
        operand = self._job[name]
        if name not in fields.IMAGES:
            operand["c"] = prod(shape) > 1
            return
        steps = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        rank = len(self.problem.geometry.axes)
        space = zip(("x", "y", "z"), reversed(steps[-rank:]), strict=False)
        window = zip(("tx", "ty", "tz"), reversed(steps[2:-rank]), strict=False)
        assign(operand, n=steps[0], c=steps[1], **dict(space), **dict(window))
        if name != "output_mask":
            mover = stages.choose_mover(name, operand, shape[1])
            operand["mover"] = stage(mover, self.dtype).address

    def _describe_parameters(self) -> None:
        """Those that came as plain numbers; `launch` does the same for arrays."""
        self.numbers = {name: np.array(values) for name, _, values in self.problem.options.numbers}
        for name in self.numbers.keys() & fields.VECTORS:
            values = self.numbers[name]
            assign(self._job[name], address=self._keep(values, self.dtype), c=values.size > 1)
        self.affinity = stages.AFFINITIES.get(self.problem.options.affinity)
        self.parameter_arrays = [name for name in self.operands if name in PARAMETERS]
        if self.affinity and not self.parameter_arrays:
            self._tables += self.set_distance_terms(self.template, self.numbers)

    def set_distance_terms(self, job: Values, parameters: Mapping[str, Values]) -> list[Values]:
        """Points the job at its scales and falloff, and returns them for the caller to keep."""
        assert self.affinity
        with np.errstate(all="ignore"):
            terms = self.affinity.distance_terms(self.problem, parameters)
            tables = [np.ascontiguousarray(values, self.dtype) for values in terms]
        for name, table in zip(("scales", "falloff"), tables, strict=True):
            job[fields.word(name, "address")] = table.ctypes.data
        return tables

    def _describe_axes(self) -> None:
        waves = []
        for a, blocks in enumerate(self.blocking.axes):
            record, block = self._job[fields.AXES[a]], self.blocking.block[a]
            colours = blocks.colours(block)
            if not {"grad_x", "grad_guide"} & {*self.operands}:
                colours = [np.sort(np.concatenate(colours))]  # nothing is added to twice
            counts = [len(origins) for origins in colours]
            waves.append(list(zip(accumulate(counts, initial=0), counts, strict=False)))
            assign(
                record,
                output=blocks.axis.output,
                block=block,
                length=self.blocking.length[a],
                step=blocks.step,
                phases=len(blocks.taps),
                origins=self._keep(np.concatenate(colours)),
            )
            for side, packing in (("data", blocks.data), ("guide", blocks.guide)):
                runs, axis = packing.tables(block)[0], packing.axis
                assign(record[side], size=axis.input, multiplier=axis.stride, divisor=axis.up)
                assign(record[side], step=packing.step, runs=self._keep(runs))
                assign(record[side], chain_count=runs.shape[1], run_count=runs.shape[2])
        # Each wave is its values for WAVE_WORDS, and its number of blocks.
        self.waves = [
            ([*z, *y, *x], self.problem.batch * z[1] * y[1] * x[1]) for z, y, x in product(*waves)
        ]
        self.template[WAVE_WORDS] = self.waves[0][0]

    def _describe_taps(self) -> None:
        taps, phases = tap_tables(self.blocking)
        assign(self._job, all_taps=self._keep(taps), phase_table=self._keep(phases))
        if self.is_conv:
            # Taps that no output reaches come last: their gradient must still be written.
            used = taps[:, fields.TAP_INDEX]
            unused = np.setdiff1d(np.arange(self.problem.geometry.taps), used)
            self._job["weight_order"] = self._keep(np.concatenate([used, unused]))

    def _lay_out_totals(self, weight_bytes: int, totals: tuple[str, ...]) -> None:
        """The memory that threads share: arranged weights, then each slot's partial totals."""
        problem, taps, heads = self.problem, self.problem.geometry.taps, self.problem.heads
        counts = (problem.out_channels, taps, taps, problem.guide_channels, heads, heads)
        self.sums: dict[str, tuple[int, int]] = {}  # the first of a slot's sums, and how many
        size = 0
        for name, count in zip(fields.SUMS, counts, strict=True):
            self._job["sum_at"][name] = -1
            if name in totals and not (name == "weight" and self.is_conv):
                self._job["sum_at"][name], self.sums[name] = size, (size, count)
                size += count
        size = self._job["sums_size"] = round_up(size, CACHE_LINE // 8)

        # A power of two, whose partial weight gradients are small beside the images.
        partial_bytes = weight_bytes * self.wants_weight
        budget = max(SLOT_BYTES, prod(problem.result_shape) * np.dtype(self.dtype).itemsize)
        fitting = max(2, min(MAX_SLOTS, budget // max(1, partial_bytes)))
        widest = max(blocks for _, blocks in self.waves)
        self.slots = min(widest, 1 << fitting.bit_length() - 1) if totals else 0
        self._job["slots"], self.partials_at = self.slots, weight_bytes
        self.sums_at = self.partials_at + self.slots * partial_bytes
        self.shared_bytes = self.sums_at + self.slots * size * 8


plan_for = lru_cache(maxsize=256)(Plan)
