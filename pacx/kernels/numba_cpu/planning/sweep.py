"""One sweep over the output, and the steps around it: who adds to what, and in which order.

The bits must not depend on the number of threads. So blocks that add to the same elements run in
different waves, and what every block adds to has a copy for each of a fixed number of slots.
Nor may they depend on which gradients are wanted, so neither do blocks, waves and slots.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import product
from math import prod

import numpy as np

from pacx.kernels.numba_cpu.jit import Routine
from pacx.kernels.numba_cpu.ops import steps
from pacx.kernels.numba_cpu.pack import blocks, weights
from pacx.kernels.numba_cpu.planning.axes import OutputAxis, Table, ceil_div
from pacx.kernels.numba_cpu.planning.blocking import choose_block
from pacx.kernels.numba_cpu.planning.builder import JobBuilder
from pacx.kernels.numba_cpu.planning.images import Way
from pacx.kernels.numba_cpu.planning.methods import choose_method
from pacx.kernels.numba_cpu.planning.methods.conv import Conv, has_large_weights
from pacx.kernels.numba_cpu.planning.program import (
    BYTES_PER_CYCLE,
    PAUSE_CYCLES,
    SCRATCH,
    THREADED_CYCLES,
    Address,
    Program,
    round_up,
)
from pacx.kernels.numba_cpu.target import CACHE_LINE
from pacx.kernels.stages import Array
from pacx.spec.operands import operand
from pacx.spec.problem import Problem

MAX_SLOTS, SLOT_BYTES, MAX_PARTS = 64, 8 << 20, 16
FEW_BLOCKS, OUTPUT_PART = 8, 16  # with fewer blocks, forward shares outputs in parts of this size
COPY_BYTES, COPY_SHARE = 16 << 20, 0.03  # the memory, and the share of the time, that copies get


def add_sweep(
    program: Program, problem: Problem, arrays: Mapping[str, Array], adds: Collection[str] = ()
) -> None:
    """Forward if `arrays` has `y`, else backward. The gradients in `adds` are not cleared."""
    _Sweep(program, problem, arrays, adds).add_steps()


def _power_of_two_within(limit: float) -> int:
    return 1 << max(1, int(min(MAX_SLOTS, limit))).bit_length() - 1


class _Sweep:
    def __init__(
        self, program: Program, problem: Problem, arrays: Mapping[str, Array], adds: Collection[str]
    ) -> None:
        self.program, self.problem, self.arrays, self.adds = program, problem, arrays, adds
        self.method = method = choose_method(problem, arrays)(problem, arrays, program.itemsize)
        guided, all_taps = bool(method.affinity), problem.options.operator == "kernel"
        self.axes = [
            OutputAxis(problem.geometry.lifted(), a, guided=guided, all_taps=all_taps)
            for a in range(3)
        ]
        block, self.cycles = choose_block(self.axes, problem.batch, method.lanes, method.cost)
        self.builder = JobBuilder(program, method, self.axes, block)
        self.job, self.subject = method.job, program.place(method.job)
        parameters = self.builder.set_parameters(self.subject)
        self.learned = {name: each for name, each in parameters.items() if f"grad_{name}" in arrays}

        self.colours = [a.colours(size) for a, size in zip(self.axes, block.outputs, strict=True)]
        self.blocks = problem.batch * prod(sum(map(len, groups)) for groups in self.colours)
        self.is_threaded = self.cycles * self.blocks > THREADED_CYCLES
        self.copied: list[str] = []  # the gradients of which each slot has a copy
        self.slots, self.parts = 0, 0
        self._share_work()

    def _way(self, name: str) -> Way:
        """Logits may be the same for every output, or for every head."""
        if name == "grad_logits":
            shape = self.arrays[name].shape
            if prod(shape[-self.job.rank :]) == 1:
                return "total"
            if shape[1] < self.problem.heads:
                return "add"
        return self.method.way(name)

    def _merge_colours(self) -> None:
        self.colours = [[np.sort(np.concatenate(groups))] for groups in self.colours]

    @property
    def _widest_wave(self) -> int:
        return self.problem.batch * prod(max(map(len, groups)) for groups in self.colours)

    def _share_work(self) -> None:
        problem, arrays, itemsize = self.problem, self.arrays, self.program.itemsize
        overlaps = self.method.backward and self._way("grad_x") == "add"
        if not (overlaps and self.is_threaded):
            self._merge_colours()
        if "grad_logits" in arrays and self._way("grad_logits") == "total":
            self.copied.append("grad_logits")

        slots = min(MAX_SLOTS, self._widest_wave) if self.is_threaded else 1
        if isinstance(self.method, Conv):
            # The partial gradients of the weight stay small beside the images.
            budget = max(SLOT_BYTES, prod(problem.result_shape) * itemsize)
            partial_bytes = self.method.weight_size * itemsize
            slots = min(slots, max(2, _power_of_two_within(budget / partial_bytes)))
        if self.copied or self.learned or "grad_weight" in arrays:
            self.slots = slots
        if overlaps and problem.geometry.cells and problem.in_channels + problem.guide_channels:
            self._copy_small_gradients()
        elif has_large_weights(problem, itemsize) and not self.method.backward:
            self._share_output_channels()
        elif has_large_weights(problem, itemsize) and problem.is_kernel_given:
            self._share_input_channels(slots)

    def _share_output_channels(self) -> None:
        parts = ceil_div(self.job.outputs, OUTPUT_PART)
        if self.is_threaded and self.blocks < min(FEW_BLOCKS, parts):
            self.parts, self.job.output_part = parts, OUTPUT_PART

    def _copy_small_gradients(self) -> None:
        """At a large ratio nearly all blocks overlap, so a wave has few. But the gradients are
        small, and each slot can have a copy."""
        problem, program = self.problem, self.program
        program.routine(steps.add_copies)  # so that another size compiles nothing
        planes = problem.batch * (problem.in_channels + problem.guide_channels)
        size = planes * prod(problem.geometry.input) * program.itemsize
        affordable = COPY_SHARE * self.cycles * self.blocks * BYTES_PER_CYCLE / 2
        copies = min(_power_of_two_within(min(COPY_BYTES, affordable) / size), self.blocks)
        if self.is_threaded and copies > self._widest_wave:
            self.slots = copies
            self.copied += [name for name in ("grad_x", "grad_guide") if name in self.arrays]
            self._merge_colours()

    def _share_input_channels(self, slots: int) -> None:
        """Few copies of a large weight's gradient fit, so threads split the input channels. Then
        only K's gradient needs a copy for each."""
        problem, program = self.problem, self.program
        program.routine(steps.add_copies)  # so that another size compiles nothing
        rows = problem.batch * problem.heads * problem.geometry.taps
        size = rows * prod(problem.geometry.output) * program.itemsize
        parts = min(MAX_PARTS, self.job.last_chunk, COPY_BYTES // size)
        if self.is_threaded and parts > slots:
            self.slots = self.parts = parts
            bounds = self.job.last_chunk * np.arange(parts + 1) // parts
            self.job.part_chunks = program.constant(bounds)
            self.copied += [name for name in ("grad_kernel",) if name in self.arrays]
            self._merge_colours()

    def add_steps(self) -> None:
        program, is_conv = self.program, isinstance(self.method, Conv)
        copies, sums = self._set_images(), self._set_sums()
        self.builder.set_prefetches(is_large=self.is_threaded)
        if is_conv:
            self._arrange_weights()
        self._add_waves()
        if is_conv and "grad_weight" in self.arrays:
            self._over_chunks(weights.gather_gradient, 2 + self.job.weights.partial_count / 2)
        for name, first in copies.items():
            program.add_copies(self.arrays[name], first, self.slots)
        for record, size in sums:
            program.add_step(steps.add_sums, program.place(record), size)
        scratch_bytes = steps.TASK_BYTES + self.builder.scratch.size
        program.scratch_bytes = max(program.scratch_bytes, scratch_bytes)

    def _set_images(self) -> dict[str, Array]:
        """Returns the first of the slots' copies, for each gradient that has those."""
        copies = {}
        for name, array in self.arrays.items():
            if not operand(name).is_image or name in self.method.unread:
                continue
            way, count, slot = self._way(name), 1, 0
            if name in self.copied:
                count, slot = self.slots, array.size
                array = copies[name] = self.program.temporary_like(array, count)
            self.builder.set_image(name, array, way, slot)
            # A phase writes only its own taps.
            is_sparse = self.problem.geometry.transposed and name in ("grad_kernel", "grad_logits")
            if (way in ("add", "total") or is_sparse) and name not in self.adds:
                self.program.clear(array, count)
            if self.method.center_in_guide and name in ("guide", "grad_guide"):
                self.builder.set_image(name.replace("guide", "center"), array, way, slot)
        return copies

    def _set_sums(self) -> list[tuple[steps.Sums, int]]:
        """Gives each slot its sums for the parameters' gradients. Returns how to add those up."""
        gradients = [self.arrays[f"grad_{name}"] for name in self.learned]
        pitch = round_up(sum(gradient.size for gradient in gradients), CACHE_LINE // 8)
        start, totals = self.program.shared.take(8 * pitch * self.slots), []
        if pitch:
            self.program.clear_bytes(start, 8 * pitch * self.slots)
        for parameter, gradient in zip(self.learned.values(), gradients, strict=True):
            parameter.set(sums=start, slot=pitch)
            total = self.program.address(gradient)
            record = steps.Sums(total=total, sums=start, count=self.slots, pitch=pitch)
            totals.append((record, gradient.size))
            start = start._replace(offset=start.offset + 8 * gradient.size)
        return totals

    def _arrange_weights(self) -> None:
        program, record = self.program, self.job.weights
        arrange = weights.arrange_transposed if self.method.backward else weights.arrange
        self._over_chunks(arrange, 2)
        if gradient := self.arrays.get("grad_weight"):
            count = 1 if self.parts else self.slots  # a part owns its rows of the gradient
            partials = program.temporary((count * record.size,))
            record.set(gradient=program.address(gradient), partials=program.address(partials))
            record.partial_count = count
            program.clear(partials)

    def _over_chunks(self, routine: Routine, cycles_per_weight: float) -> None:
        subject, chunks = self.program.field(self.subject, self.job, "weights"), self.job.last_chunk
        cycles = cycles_per_weight * self.job.weights.size / chunks
        self.program.add_step(routine, subject, chunks, cycles)

    def _add_waves(self) -> None:
        program, words = self.program, [*self.job.flatten()]
        own = [
            i for i, word in enumerate(words) if isinstance(word, Address) and word.base == SCRATCH
        ]
        wave = {"job": self.subject, "job_words": len(words)}
        wave |= {"in_scratch": program.constant(own), "in_scratch_count": len(own)}
        by_axis = [
            [self._origins(axis, origins) for origins in groups]
            for axis, groups in zip(self.axes, self.colours, strict=True)
        ]
        for picked in product(*by_axis):
            count = self.problem.batch * prod(origins.count for origins in picked)
            wave["origins"] = program.place(*reversed(picked))
            if self.parts:
                self._add_parts(wave, count)
                continue
            work = (blocks.run_blocks, program.place(blocks.Wave(**wave)), count, self.cycles)
            program.add_step(*work, is_threaded=self.is_threaded, slots=self.slots)

    def _origins(self, axis: OutputAxis, origins: Table) -> blocks.Origins:
        table = np.column_stack([origins, axis.x.bases(origins), axis.guide.bases(origins)])
        return blocks.Origins(table=self.program.constant(table), count=len(origins))

    def _add_parts(self, wave: Mapping[str, object], count: int) -> None:
        """A thread packs a block once for all its parts, so it takes them together."""
        at_once = max(1, int(PAUSE_CYCLES / self.cycles))
        for first in range(0, count, at_once):
            last = min(count, first + at_once)
            subject = self.program.place(blocks.Wave(first_block=first, last_block=last, **wave))
            cycles = self.cycles * (last - first) / self.parts
            self.program.add_step(
                blocks.run_blocks, subject, self.parts, cycles, is_threaded=True, is_coarse=True
            )
