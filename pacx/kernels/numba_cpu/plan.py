"""Everything about a launch that does not depend on where the arrays are, made once per shape."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np

from pacx.geometry import Shape
from pacx.kernels.numba_cpu import job as fields
from pacx.kernels.numba_cpu.blocking import (
    THREADED_CYCLES,
    AxisBlocks,
    Load,
    Table,
    choose_blocking,
)
from pacx.kernels.numba_cpu.job import Record
from pacx.kernels.numba_cpu.target import register_lanes, tile_lanes
from pacx.problem import Problem

CACHE_LINE = 64
PANEL_BYTES = 20 << 10  # stays in the first-level cache beside the weights and sums
CONV_CHUNK, POOL_CHUNK = 32, 16  # input channels packed at once
MAX_SLOTS, SLOT_BYTES = 64, 8 << 20

_OPERATORS = {"conv": fields.CONV, "pool": fields.POOL, "kernel": fields.KERNEL}
_AFFINITIES = {
    None: fields.GIVEN,
    "gaussian": fields.GAUSSIAN,
    "inverse_power": fields.INVERSE_POWER,
}
_AXES = ("axis_z", "axis_y", "axis_x")
WAVE_WORDS = [fields.word(axis, name) for axis in _AXES for name in ("first", "count")]

Layouts = tuple[tuple[str, Shape, Shape], ...]  # each operand's name, shape and strides


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Plan:
    """A job's template, the tables that it points to, and the memory that it needs.

    `totals` names the gradients that are sums over all pixels. Each of a fixed number of slots
    sums its own share of the blocks, so that the bits do not depend on the number of threads.
    """

    def __init__(
        self, problem: Problem, dtype: str, layouts: Layouts, totals: tuple[str, ...]
    ) -> None:
        self.problem, self.dtype, self.itemsize = problem, dtype, np.dtype(dtype).itemsize
        self.geometry = problem.geometry.lifted()
        self.names = {name for name, _, _ in layouts}
        self.backward, self.is_conv = "grad_y" in self.names, problem.options.operator == "conv"
        self.lanes = tile_lanes(self.itemsize)
        self._record = np.zeros((), fields.JOB)
        self._tables: list[Any] = []  # the job holds only their addresses

        self._describe_problem(totals)
        for name, shape, strides in layouts:
            self._describe_operand(name, shape, strides)
        for name, _, values in problem.options.numbers:
            if name in fields.OPERANDS:
                self._describe_operand(name, (len(values),), (1,))
                self._record[name]["address"] = self._keep(np.array(values, dtype))
        options = problem.options
        self.blocking = choose_blocking(
            self.geometry, options.affinity is not None, options.operator == "kernel", self._load()
        )
        self._describe_axes()
        self._lay_out_scratch()
        self._lay_out_totals(totals)

        self.template = self._record.reshape(1).view(np.int64)
        self.address_words = np.array([fields.word(name, "address") for name, _, _ in layouts])
        self.threaded = self.blocking.cycles * sum(n for _, n in self.waves) > THREADED_CYCLES

    def _set(self, record: Record, **values: int) -> None:
        for name, value in values.items():
            record[name] = value

    def _keep(self, table: Any) -> int:
        self._tables.append(np.ascontiguousarray(table))
        return int(self._tables[-1].ctypes.data)

    def _pitch(self, size: int) -> int:
        """An odd number of cache lines, so that planes do not compete for the same cache sets."""
        line = CACHE_LINE // self.itemsize
        return (-(-size // line) | 1) * line

    def _describe_problem(self, totals: tuple[str, ...]) -> None:
        problem, options, taps = self.problem, self.problem.options, self.geometry.taps
        groups = options.groups if self.is_conv else 1
        self.group_in, self.group_out = (
            problem.in_channels // groups,
            problem.out_channels // groups,
        )
        if self.is_conv:
            # Nearly equal chunks, so that 33 channels leave no chunk of one.
            self.chunk = -(-self.group_in // max(1, round(self.group_in / CONV_CHUNK)))
        else:
            self.chunk = min(self.group_in, POOL_CHUNK)
        panel_rows = PANEL_BYTES // (self.lanes * self.itemsize)
        self.panel_taps = max(1, min(taps, panel_rows // max(1, self.chunk)))
        self.weight_pitch = _round_up(self.group_out, register_lanes(self.itemsize))
        if self.group_out * self.itemsize > 2 * CACHE_LINE:
            self.weight_pitch = self._pitch(self.group_out)
        self.weight_size = problem.in_channels * taps * self.weight_pitch if self.is_conv else 0
        self.wants_weight = self.is_conv and "weight" in totals
        wanted = {*self.names, *totals}
        self.wants_kernel = bool(
            wanted & {"grad_guide", "grad_kernel", "grad_centre", *fields.SUMS[2:]}
        )
        self._set(
            self._record,
            operator=_OPERATORS[options.operator],
            affinity=_AFFINITIES[options.affinity],
            asymmetric=options.asymmetric,
            normalize=options.normalize,
            keeps_absent=options.operator == "kernel" and not problem.has_divisor,
            in_channels=problem.in_channels,
            out_channels=problem.out_channels,
            guide_channels=problem.guide_channels,
            heads=problem.heads,
            groups=groups,
            taps=taps,
            chunk=self.chunk,
            panel_taps=self.panel_taps,
            weight_pitch=self.weight_pitch,
            weight_size=self.weight_size,
            weight_in=taps * (self.group_out if options.transposed else 1),
            weight_out=taps * (1 if options.transposed else self.group_in),
            wants_kernel=self.wants_kernel,
            wants_weight=self.wants_weight,
        )

    def _describe_operand(self, name: str, shape: Shape, strides: Shape) -> None:
        steps = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        if name in ("weight", *fields.SUMS):
            self._record[name]["c"] = prod(shape) > 1
            return
        rank = len(self.problem.geometry.axes)
        space = zip(("x", "y", "z")[:rank], reversed(steps[-rank:]), strict=True)
        window = zip(("tx", "ty", "tz"), reversed(steps[2:-rank]), strict=False)
        self._set(self._record[name], n=steps[0], c=steps[1], **dict(space), **dict(window))

    def _phase_taps(self) -> int:
        """The most taps that one phase has."""
        if self.problem.options.operator == "kernel":
            return self.geometry.taps
        return prod(
            -(-axis.window // (axis.up // int(np.gcd(axis.up, axis.dilation))))
            for axis in self.geometry.axes
        )

    def _keeps_block_kernel(self) -> bool:
        """Whether K is held for a whole block, or can be made and used tile by tile."""
        return "kernel" in self.names or self.chunk != self.problem.in_channels or not self.chunk

    def _load(self) -> Load:
        problem, taps = self.problem, self._phase_taps()
        sides = 2 if self.backward else 1
        products = problem.in_channels * (self.group_out + 3 if self.is_conv else 3)
        operations = taps * (products + 4 * problem.guide_channels + 20 * problem.heads)
        result = self.group_out * sides if self.is_conv else self.chunk
        kernel = taps * problem.heads * sides if self._keeps_block_kernel() else 0
        centres = problem.guide_channels * sides if "centre" in self.names else 0
        return Load(
            lanes=self.lanes,
            itemsize=self.itemsize,
            batch=problem.batch,
            lane_cycles=sides * operations / (2 * register_lanes(self.itemsize)),
            block_cycles=2000 + sides * self.weight_size * self.itemsize / 16,
            packed_planes=sides * (problem.in_channels + problem.guide_channels) + 1,
            live_input_planes=sides * (self.chunk + problem.guide_channels) + 2,
            live_output_planes=result + kernel + centres + 2,
        )

    def _describe_axes(self) -> None:
        blocking, waves = self.blocking, []
        for name, blocks, block, length in zip(
            _AXES, blocking.axes, blocking.block, blocking.length, strict=True
        ):
            colours = blocks.colours(block)
            if not self.names & {"grad_x", "grad_guide"}:
                colours = [np.sort(np.concatenate(colours))]  # nothing is added to twice
            counts = [len(origins) for origins in colours]
            waves.append(list(zip(accumulate(counts, initial=0), counts, strict=False)))
            self._describe_axis(self._record[name], blocks, block, np.concatenate(colours))
            number = _AXES.index(name) - 3 + len(self.problem.geometry.axes)
            self._set(self._record[name], length=length, number=number)
        # Each wave is its values for WAVE_WORDS, and its number of blocks.
        self.waves = [
            ([*z, *y, *x], self.problem.batch * z[1] * y[1] * x[1]) for z, y, x in product(*waves)
        ]
        self._record[...].reshape(1).view(np.int64)[WAVE_WORDS] = self.waves[0][0]
        if self.is_conv:
            self._record["weight_order"] = self._keep(self._weight_order())

    def _describe_axis(
        self, record: Record, blocks: AxisBlocks, block: int, origins: Table
    ) -> None:
        axis = blocks.axis
        ends = list(accumulate(map(len, blocks.taps), initial=0))
        self._set(
            record,
            output=axis.output,
            window=axis.window,
            dilation=axis.dilation,
            block=block,
            step=blocks.step,
            phases=len(blocks.taps),
            phase_taps=self._keep(np.array(ends, np.int64)),
            taps=self._keep(np.array([t for taps in blocks.taps for t in taps], np.int64)),
            origins=self._keep(origins.astype(np.int64)),
        )
        for name, packing in (("data", blocks.data), ("guide", blocks.guide)):
            runs, offsets = packing.tables(block)
            self._set(
                record[name],
                size=packing.axis.input,
                step=packing.step,
                multiplier=packing.axis.stride,
                divisor=packing.axis.up,
                runs=self._keep(runs),
                run_count=runs.shape[1],
                offsets=self._keep(offsets),
            )

    def _weight_order(self) -> Table:
        """The taps of one phase after another, as a block lists them, then those of no phase."""
        _, height, width = self.geometry.window
        order = [
            (tz * height + ty) * width + tx
            for z, y, x in product(*(filter(None, axis.taps) for axis in self.blocking.axes))
            for tx, tz, ty in product(x, z, y)
        ]
        return np.array([*order, *sorted(set(range(self.geometry.taps)) - set(order))], np.int64)

    def _lay_out_scratch(self) -> None:
        problem, blocking, record, lanes = self.problem, self.blocking, self._record, self.lanes
        cells, taps = prod(blocking.length), self._phase_taps()
        # The last tile of a plane reads up to a tile past its cells.
        packed, output = self._pitch(cells + lanes), self._pitch(blocking.tiles * lanes)
        rows, guides = taps * problem.heads, problem.guide_channels
        if "kernel" in self.names or problem.options.operator == "kernel":
            kernel, step, pitch = rows * output, lanes, output
        elif self._keeps_block_kernel():
            kernel, step, pitch = rows * lanes * blocking.tiles, rows * lanes, lanes
        else:
            kernel, step, pitch = rows * lanes, 0, lanes
        sizes = {
            "data": self.chunk * packed,
            "grad_data": self.chunk * packed * ("grad_x" in self.names),
            "guide": guides * packed,
            "grad_guide": guides * packed * ("grad_guide" in self.names),
            "presence": packed,
            "weights": packed * problem.masked,
            "valid": output,
            "result": (self.group_out if self.is_conv else self.chunk) * output,
            "transposed": blocking.tiles * lanes * self.weight_pitch * self.wants_weight,
            "panel": self.panel_taps * self.chunk * lanes * self.is_conv,
            "kernel": kernel,
            "grad_kernel": kernel * self.backward,
            "centres": guides * output * ("centre" in self.names),
            "grad_centres": guides * output * ("grad_centre" in self.names),
            "centre": guides * lanes,
            "gains": problem.heads * output,
            "defined": output,
            "scales": guides,
            "falloff": taps,
        }
        end = _round_up(fields.JOB.itemsize, CACHE_LINE)
        for name, size in sizes.items():
            record["at"][name] = end // self.itemsize
            end += _round_up(size * self.itemsize, CACHE_LINE)
        if not problem.masked:
            record["at"]["weights"] = record["at"]["presence"]

        # The tables' addresses count from the scratch's start until a thread takes the job.
        x_axis, packed_rows = record["axis_x"], prod(blocking.length[:2])
        for name, count, step_x, size, span_pitch in (
            (
                "data_spans",
                packed_rows * x_axis["data"]["run_count"],
                x_axis["data"]["step"],
                cells,
                packed,
            ),
            (
                "guide_spans",
                packed_rows * x_axis["guide"]["run_count"],
                x_axis["guide"]["step"],
                cells,
                packed,
            ),
            ("output_spans", prod(blocking.block[:2]), x_axis["step"], 0, output),
        ):
            self._set(record[name], address=end, step=step_x, cells=size, pitch=span_pitch)
            end += 8 * fields.SPAN_WORDS * int(count)
        tile_table = end + 8 * fields.TAP_WORDS * taps
        self._set(
            record, tap_table=end, tile_table=tile_table, kernel_step=step, kernel_pitch=pitch
        )
        self.scratch_bytes = tile_table + 8 * blocking.tiles

    def _lay_out_totals(self, totals: tuple[str, ...]) -> None:
        problem, taps = self.problem, self.geometry.taps
        counts = (problem.out_channels, taps, taps, problem.guide_channels, *[problem.heads] * 2)
        self.sums: dict[str, slice] = {}
        self.sums_size = 0
        for name, count in zip(fields.SUMS, counts, strict=True):
            self._record["sum_at"][name] = -1
            if name in totals and not (name == "weight" and self.is_conv):
                self._record["sum_at"][name] = self.sums_size
                self.sums[name] = slice(self.sums_size, self.sums_size + count)
                self.sums_size += count
        self.sums_size = self._record["sums_size"] = _round_up(self.sums_size, CACHE_LINE // 8)

        # A power of two, whose partial weight gradients are small beside the images.
        weight_bytes = _round_up(self.weight_size * self.itemsize, CACHE_LINE)
        self.weight_size = self._record["weight_size"] = weight_bytes // self.itemsize
        partial_bytes = weight_bytes * self.wants_weight
        budget = max(SLOT_BYTES, prod(problem.result_shape) * self.itemsize)
        fitting = max(2, min(MAX_SLOTS, budget // max(1, partial_bytes)))
        widest = max(blocks for _, blocks in self.waves)
        self.slots = min(widest, 1 << fitting.bit_length() - 1) if totals else 0
        self.partials_at = weight_bytes
        self.sums_at = self.partials_at + self.slots * partial_bytes
        self.shared_bytes = self.sums_at + self.slots * self.sums_size * 8


plan_for = lru_cache(maxsize=256)(Plan)
