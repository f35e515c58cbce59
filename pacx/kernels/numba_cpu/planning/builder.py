"""Fills in what the records of all methods share. sweep.py decides where gradients go."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from pacx.kernels.numba_cpu.affinity import exponential
from pacx.kernels.numba_cpu.jit import Routine
from pacx.kernels.numba_cpu.job import GUIDE, Image, Packing, Parameter, Phase, Run, Span, Tap, X
from pacx.kernels.numba_cpu.pack import blocks, cells, moves, spans
from pacx.kernels.numba_cpu.planning import images
from pacx.kernels.numba_cpu.planning.axes import OutputAxis, Packer
from pacx.kernels.numba_cpu.planning.blocking import Block, tap_columns
from pacx.kernels.numba_cpu.planning.images import Way
from pacx.kernels.numba_cpu.planning.methods import Method
from pacx.kernels.numba_cpu.planning.program import SCRATCH, Address, Program, Region, itemsize_of
from pacx.kernels.numba_cpu.simd.prefetching import Lines
from pacx.kernels.numba_cpu.simd.records import word_count, word_offset
from pacx.kernels.stages import Array

FOLDS = {"edge": blocks.fold_to_edge, "reflect": blocks.fold_by_reflection}
FIELDS = {"logits": "kernel", "grad_logits": "grad_kernel"}  # other images have their own names
MOST_QUEUED = 2000


class JobBuilder:
    def __init__(
        self, program: Program, method: Method[Any], axes: Sequence[OutputAxis], block: Block
    ) -> None:
        self.program, self.method, self.problem = program, method, method.problem
        self.axes, self.block, self.job = axes, block, method.job
        self.scratch = Region(SCRATCH, 8 * word_count(method.record))
        self.job_axes = (self.job.axis_z, self.job.axis_y, self.job.axis_x)
        self._has_own_guide_spans = any(axis.guide is not axis.x for axis in axes)
        self._describe_problem()
        for a in range(3):
            self._describe_axis(a)
        self._describe_taps()
        self._describe_spans()
        self._lay_out_planes()
        self._choose_routines()
        method.describe(self.block, program, self.scratch)

    def _own(self, field: str) -> Address:
        """A field of the thread's own copy of the job."""
        return Address(SCRATCH, 8 * word_offset(self.job, field))

    def _reals(self, count: int) -> Address:
        return self.scratch.take(count * self.program.itemsize)

    def _describe_problem(self) -> None:
        problem, geometry = self.problem, self.problem.geometry
        keeps_absent = problem.options.operator == "kernel" and not problem.has_divisor
        self.job.set(
            axes=self._own("axis_x"),
            rank=len(geometry.axes),
            channels=problem.in_channels,
            guide_channels=problem.guide_channels,
            all_taps=geometry.taps,
            window_x=geometry.window[-1],
            normalize=problem.options.normalize,
            all_present=keeps_absent or geometry.border != "absent",
            phases_share_inputs=all(axis.phases_share for axis in self.axes),
        )

    def _describe_axis(self, a: int) -> None:
        axis, record = self.axes[a], self.job_axes[a]
        outputs, length = self.block.outputs[a], self.block.lengths[a]
        record.set(
            output=axis.axis.output,
            block=outputs,
            length=length,
            step=axis.step,
            phases=len(axis.taps),
            phase_starts=self.program.constant([*axis.taps]),
        )
        self._describe_packing(record.x, axis.x, a)
        if self._has_own_guide_spans:
            self._describe_packing(record.guide, axis.guide, a)
        if axis.cells:
            room = self.block.expanded_row if a == 2 else outputs
            record.windows.set(
                slope=axis.cells.slope,
                intercept=axis.cells.intercept,
                divisor=axis.cells.divisor,
                pad=axis.axis.pad,
                dilation=axis.axis.dilation,
                last_start=axis.cells.last_start,
                placed=-1,
                starts=self.scratch.take_records(int, room),
                drifts=self._reals(room),
            )

    def _describe_packing(self, record: Packing, packer: Packer, a: int) -> None:
        runs, length = packer.tables(self.block.outputs[a])[0], self.block.lengths[a]
        record.set(
            size=packer.axis.input,
            step=packer.step,
            margin=packer.axis.pad if self.problem.geometry.border in FOLDS else 0,
            runs=self.program.table(
                Run, offset=runs[..., 0], position=runs[..., 1], length=runs[..., 2]
            ),
            chain_count=runs.shape[1],
            run_count=runs.shape[2],
            longest_piece=length if a == 2 else 1,
        )
        count = _most_pieces(record, length) if a == 2 else length
        record.set(pieces=self.scratch.take_records(Run, count))

    def _describe_taps(self) -> None:
        program, geometry = self.program, self.problem.geometry
        taps, counts = tap_columns(self.axes, self.block)
        self.job.set(
            tap_table=program.table(Tap, **taps),
            phases=program.table(Phase, first_tap=np.cumsum(counts) - counts, tap_count=counts),
            phase_count=len(counts),
        )
        middle = 0 if geometry.transposed else taps["guide_offset"][geometry.taps // 2]
        self.block = self.block._replace(tap_order=taps["index"], center_offset=middle)

    def _describe_spans(self) -> None:
        job, block, method, x = self.job, self.block, self.method, self.job.axis_x
        inputs = [(job.x_spans, x.x, X), (job.guide_spans, x.guide, GUIDE)]
        for (listed, packing, origin), boxes in zip(
            inputs[: 1 + self._has_own_guide_spans], block.boxes, strict=False
        ):
            count = boxes * block.lengths[0] * block.lengths[1] * _most_pieces(packing, x.length)
            size = boxes * block.box_size
            listed.set(table=self.scratch.take_records(Span, count), step=packing.step)
            listed.set(size=size, pitch=method.pitch(size + method.spare), origin=origin)
        job.output_spans.set(
            table=self.scratch.take_records(Span, prod(block.outputs[:2])),
            step=x.step,
            pitch=method.pitch((block.tiles + 1) * method.lanes),
        )
        if (packer := self.axes[2].cells) and method.center_in_guide:
            step = 0 if packer.slope % packer.divisor else packer.slope // packer.divisor
            table = self.scratch.take_records(Span, prod(block.outputs[: 2 if step else 3]))
            job.center_spans.set(table=table, step=step, pitch=job.output_spans.pitch)

    def _lay_out_planes(self) -> None:
        job, block, method = self.job, self.block, self.method
        job.set(
            x_size=block.sizes[0],
            x_pitch=method.pitch(block.sizes[0] + method.spare),
            guide_pitch=method.pitch(block.sizes[1] + method.spare),
            tiles=self.scratch.take_records(int, block.tiles),
        )
        for name, size in method.planes().items():
            is_image = isinstance(getattr(job, name), Image)
            owner, field = (getattr(job, name), "planes") if is_image else (job, name)
            owner.set(**{field: self._reals(size)})
        if packer := self.axes[2].cells:
            job.expansion.set(
                compact=self._reals(max(1, method.chunk, method.guides) * job.x_spans.pitch),
                picks=self._reals(block.expanded_row),
                row=block.expanded_row,
                column_step=packer.tap_step(job.axis_x.block),
            )

    def _choose_routines(self) -> None:
        routines: dict[str, Routine] = {}
        routines["list_outputs"] = cells.list_outputs if self.axes[2].cells else blocks.list_outputs
        if self.job.center_spans.table:
            routines["list_centers"] = cells.list_centers
        if fold := FOLDS.get(self.problem.geometry.border):
            routines["fold"] = fold
        routines |= self.method.routines()
        self.job.set(**{name: self.program.routine(each) for name, each in routines.items()})
        for name, listed in self.method.marks().items():
            image = getattr(self.job, name)
            image.set(spans=self._own(listed), move=self.program.routine(spans.mark))
            if listed == "x_spans" and self.axes[2].cells:
                self._wrap_mover(image, cells.read_expanded)

    def _wrap_mover(self, image: Image, outer: Routine) -> None:
        image.set(move=self.program.routine(outer), move_plainly=image.move)

    def set_image(self, name: str, array: Array, way: Way, slot: int = 0) -> None:
        program, method, rank = self.program, self.method, self.job.rank
        image, steps = getattr(self.job, FIELDS.get(name, name)), images.steps_of(array, rank)
        if name == "output_mask":
            del steps["c"]
            image.set(address=program.address(array), **steps)
            return
        listed = method.spans(name)
        if listed == "guide_spans" and not self._has_own_guide_spans:
            listed = "x_spans"
        elif name.endswith("center") and self.job.center_spans.table:
            listed = "center_spans"
        is_like_kernel = len(array.shape) > 2 + rank
        has_taps_last = is_like_kernel and method.heads == 1
        has_taps_last = has_taps_last and images.has_taps_last(array, self.problem.geometry)
        image.set(
            address=program.address(array),
            itemsize=itemsize_of(array.dtype),
            slot=slot,
            spans=self._own(listed),
            step=steps["x"] * getattr(self.job, listed).step,
            taps_are_channels=has_taps_last,
            is_channels_last=has_taps_last or steps["c"] == 1,
            **steps,
        )
        if method.prefetches and (queue := images.prefetcher(image, array.shape, rank)):
            image.queue = program.routine(queue)
        if method.has_channels_in_lanes(name):
            if not method.uses_in_place(name, image):
                image.move_span = program.routine(images.span_mover(way, image), array.dtype)
            return
        at_once = method.heads if is_like_kernel else array.shape[1]
        mover = images.plane_mover(way, image, getattr(self.job, listed), at_once)
        image.move = program.routine(mover, array.dtype)
        if is_like_kernel:
            self._wrap_mover(image, moves.move_taps)
        elif listed == "x_spans" and self.axes[2].cells:
            self._wrap_mover(image, cells.read_expanded if way == "read" else cells.add_contracted)

    def set_prefetches(self, is_large: bool) -> None:
        """A small call prefetches nothing. It compiles the routines all the same, so that a larger
        image compiles none."""
        job = self.job
        if not is_large:
            for image in vars(job).values():
                if isinstance(image, Image):
                    image.queue = 0
            return
        job.prefetches.set(table=self.scratch.take_records(Lines, MOST_QUEUED), room=MOST_QUEUED)
        for name, channels in reversed(self.method.first_reads().items()):
            if channels and (image := getattr(job, name)).queue:
                image.set(first_read=channels, read_next=job.read_first)
                job.read_first = self._own(name)

    def set_parameters(self, subject: Address) -> dict[str, Parameter]:
        """Adds the steps that prepare the affinity's tables. Returns those that the call has."""
        job, program, problem, arrays = self.job, self.program, self.problem, self.method.arrays
        parameters = self.method.parameters()
        if affinity := self.method.affinity:
            own = {name: Parameter() for name in affinity.parameters}
            parameters |= own
            job.set(
                parameters=program.place(*own.values()),
                flags=program.constant([*map(problem.options.flag, affinity.flags)]),
                is_shrunk=affinity.is_shrunk(problem),
            )
            if affinity.prepare_scales:
                job.scales = program.reals(problem.guide_channels)
                program.add_step(affinity.prepare_scales, subject)
            else:
                job.scales = program.constant(np.ones(problem.guide_channels), program.dtype)
            if affinity.prepare_falloff and "spatial_sigma" in arrays:
                offsets = problem.geometry.lifted().offsets().T
                job.set(
                    falloff=program.reals(problem.geometry.taps),
                    offsets_move=exponential.has_moving_offsets(problem),
                    axis_scales=program.reals(3),
                    tap_offsets=program.constant(offsets, program.dtype),
                )
                program.add_step(affinity.prepare_falloff, subject)
            else:
                job.falloff = program.constant(np.zeros(problem.geometry.taps), program.dtype)
        parameters = {name: each for name, each in parameters.items() if name in arrays}
        for name, parameter in parameters.items():
            parameter.set(address=program.address(arrays[name]), step=arrays[name].size > 1)
        return parameters


def _most_pieces(packing: Packing, length: int) -> int:
    return min(length, packing.run_count * (1 + 2 * packing.margin))
