"""The sizes that a call works in, and where each of its planes lies in a thread's scratch."""

from __future__ import annotations

from collections.abc import Collection
from math import gcd, prod

from pacx.kernels.numba_cpu import job as fields
from pacx.kernels.numba_cpu import wide
from pacx.kernels.numba_cpu.blocking import Blocking, Load
from pacx.kernels.numba_cpu.job import Record, assign
from pacx.kernels.numba_cpu.target import CACHE_LINE, register_lanes, tile_lanes
from pacx.spec.problem import Problem

PANEL_BYTES = 16 << 10  # stays in the first-level cache beside the weights and sums
CONV_CHUNK, DEEP_CHUNK, POOL_CHUNK = 16, 32, 16  # input channels packed at once


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Scratch:
    def __init__(
        self, problem: Problem, itemsize: int, operands: Collection[str], wants_weight: bool
    ) -> None:
        self.problem, self.itemsize, self.operands = problem, itemsize, operands
        self.wants_weight, self.lanes = wants_weight, tile_lanes(itemsize)
        operator, geometry = problem.options.operator, problem.geometry
        self.is_conv, self.backward = operator == "conv", "grad_y" in operands
        self.group_in = problem.in_channels // problem.options.groups
        self.group_out = problem.out_channels // problem.options.groups

        self.phase_taps = geometry.taps  # the most that one phase has
        if operator != "kernel":
            periods = [axis.up // gcd(axis.up, axis.dilation) for axis in geometry.axes]
            self.phase_taps = prod(
                -(-k // p) for k, p in zip(geometry.window, periods, strict=True)
            )
        self.chunk = self.results = min(self.group_in, POOL_CHUNK)
        self.panel_taps = self.weight_pitch = self.weight_size = 0
        self.is_wide = wide.suits(problem, operands, self.lanes, self.phase_taps)
        if self.is_wide:
            self.chunk, self.results = self.lanes, 0
        # Forward can apply K to a chunk's inputs or, if they are not many more, to its outputs.
        few_outputs = self.group_out <= 2 * min(self.group_in, DEEP_CHUNK)
        self.is_deep = self.is_conv and not self.backward and problem.heads == 1 and few_outputs
        if self.is_conv:
            # Nearly equal chunks, so that 33 channels leave no chunk of one.
            size = DEEP_CHUNK if self.is_deep else CONV_CHUNK
            self.chunk = -(-self.group_in // max(1, round(self.group_in / size)))
            self.results = self.group_out
            panel_rows = PANEL_BYTES // (self.lanes * itemsize)
            self.panel_taps = max(1, min(self.phase_taps, panel_rows // self.chunk))
            self.weight_pitch = round_up(self.group_out, register_lanes(itemsize))
            if self.group_out * itemsize > 2 * CACHE_LINE:
                self.weight_pitch = self._pitch(self.group_out)
            weights = problem.in_channels * geometry.taps * self.weight_pitch
            self.weight_size = round_up(weights, CACHE_LINE // itemsize)

        # K lies in whole planes, is kept tile by tile for later chunks, or is used at once.
        self.kernel_in_planes = operator == "kernel" or "kernel" in operands or self.is_wide
        self.keeps_kernel = self.kernel_in_planes or self.chunk < problem.in_channels

    def _pitch(self, size: int) -> int:
        """An odd number of cache lines, so that planes do not compete for the same cache sets."""
        line = CACHE_LINE // self.itemsize
        return (-(-size // line) | 1) * line

    def load(self) -> Load:
        problem, taps, sides = self.problem, self.phase_taps, 1 + self.backward
        products = problem.in_channels * (self.group_out + 3 if self.is_conv else 3)
        operations = taps * (products + 4 * problem.guide_channels + 20 * problem.heads)
        kernel = taps * problem.heads * self.keeps_kernel
        centres = problem.guide_channels * ("centre" in self.operands)
        guides = sides * problem.guide_channels
        # Wide pooling is done with the guide before it starts, and holds only a window's rows of x.
        live = (self.chunk // 4, 0) if self.is_wide else (sides * self.chunk + 2, guides)
        return Load(
            lanes=self.lanes,
            itemsize=self.itemsize,
            batch=problem.batch,
            lane_cycles=sides * operations / (2 * register_lanes(self.itemsize)),
            block_cycles=2000 + sides * self.weight_size * self.itemsize / 16,
            packed_planes=(sides * problem.in_channels + 1, guides),
            live_input_planes=live,
            live_output_planes=sides * (kernel + centres)
            + self.results * (1 + self.wants_weight)
            + 2,
        )

    def lay_out(self, job: Record, blocking: Blocking) -> int:
        """Fills in the job's sizes and places, and returns the bytes of a thread's scratch."""
        problem, lanes, has = self.problem, self.lanes, self.operands.__contains__
        cells, guides = [n * prod(blocking.length) for n in blocking.boxes], problem.guide_channels
        # The last tile of a plane reads up to a tile past its cells.
        packed, guide = pitches = [self._pitch(count + lanes) for count in cells]
        output = self._pitch(blocking.tiles * lanes)
        rows = self.phase_taps * problem.heads
        if self.kernel_in_planes:
            kernel, kernel_step, kernel_pitch = rows * output, lanes, output
        else:
            kernel_step, kernel_pitch = rows * lanes * self.keeps_kernel, lanes
            kernel = max(rows * lanes, kernel_step * blocking.tiles)
        sizes = {
            "data": self.chunk * packed,
            "grad_data": self.chunk * packed * has("grad_x"),
            "guide": guides * guide,
            "grad_guide": guides * guide * has("grad_guide"),
            "weights": packed * problem.masked,  # with no mask, this is `presence`
            "presence": packed,
            "valid": output,
            "result": self.results * output,
            "transposed": blocking.tiles * lanes * self.weight_pitch * self.wants_weight,
            "panel": (round_up(lanes, 4) if self.is_wide else self.panel_taps * self.chunk) * lanes,
            "kernel": kernel,
            "grad_kernel": kernel * self.backward,
            "centres": guides * output * has("centre"),
            "grad_centres": guides * output * has("grad_centre"),
            "centre": guides * lanes,
            "divisor": lanes,
            "divisors": problem.heads * output,
            "defined": output,
        }
        end = round_up(fields.JOB.itemsize, CACHE_LINE)
        for name, size in sizes.items():
            job["at"][name] = end // self.itemsize
            end += round_up(size * self.itemsize, CACHE_LINE)

        # These addresses count from the scratch's start until a thread takes the job.
        for i, side in enumerate(("data", "guide")):
            packing, spans = job["axis_x"][side], job[f"{side}_spans"]
            assign(spans, address=end, step=packing["step"], cells=cells[i], pitch=pitches[i])
            rows = blocking.boxes[i] * prod(blocking.length[:2])
            end += 8 * fields.SPAN_WORDS * rows * int(packing["run_count"])
        assign(job["output_spans"], address=end, step=job["axis_x"]["step"], pitch=output)
        end += 8 * fields.SPAN_WORDS * prod(blocking.block[:2])
        assign(job, tile_table=end, kernel_step=kernel_step, kernel_pitch=kernel_pitch)
        for name in (
            "lanes",
            "group_in",
            "group_out",
            "chunk",
            "panel_taps",
            "weight_pitch",
            "weight_size",
        ):
            job[name] = getattr(self, name)
        return end + 8 * blocking.tiles
