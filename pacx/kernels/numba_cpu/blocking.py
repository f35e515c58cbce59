"""Cuts the output into blocks, and lays out the part of an input that a block reads.

A block's input is packed into planes in which every tap is a constant offset from the output's
own cell. Padding, stride, dilation and transposition all end here: the kernels see a dense
stencil over a flat run of cells, with no bounds to check.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pacx.kernels.numba_cpu.job import ABSENT
from pacx.spec.geometry import Axis, Geometry

Table = NDArray[np.int64]

CACHE_BYTES = 768 << 10  # the share of a core's second-level cache that a block should fit in
SCRATCH_BYTES = 6 << 20  # a block is larger only if a single tile is
LAST_BLOCK_WASTE = 0.25
THREADED_CYCLES = 400_000  # less work than this is not worth waking a thread for


def _ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


class Packing:
    """One axis of an input, as a block whose outputs are `output_step` apart reads it.

    From one output to the next, a tap moves on by `step` positions. Taps whose positions differ by
    a multiple of `step` form a chain, and share a run of cells where they overlap. Each choice of
    one chain on every axis is a box of cells of its own, so that rows are no longer than a block's.
    """

    def __init__(self, axis: Axis, output_step: int, taps: list[list[int]]) -> None:
        self.axis, self.step = axis, output_step * axis.stride // axis.up
        self.positions = [
            {tap: self._position(phase, tap) for tap in phase_taps}
            for phase, phase_taps in enumerate(taps)
        ]
        self.chains = [self._chains(set(positions.values())) for positions in self.positions]
        self.chain_count = max(1, *map(len, self.chains))

    def _position(self, output: int, tap: int) -> int:
        axis = self.axis
        position, fraction = divmod(output * axis.stride + tap * axis.dilation - axis.pad, axis.up)
        return ABSENT if fraction else position

    def _chains(self, positions: set[int]) -> list[list[int]]:
        by_residue = defaultdict(list)
        for position in sorted(positions):
            by_residue[position % self.step].append(position)
        return list(by_residue.values())

    def length(self, blocks: Table) -> Table:
        """The most cells that any chain needs, for each of these block sizes."""
        longest = blocks
        for gaps in {
            tuple((b - a) // self.step for a, b in pairwise(chain))
            for chains in self.chains
            for chain in chains
        }:
            longest = np.maximum(longest, blocks + np.minimum.outer(blocks, gaps).sum(1))
        return longest.astype(np.int64)

    def reach(self, block: int) -> int:
        """How many blocks in a row may read the same position."""
        positions = [p for phase in self.positions for p in phase.values() if p != ABSENT]
        hull = max(positions, default=0) - min(positions, default=0) + (block - 1) * self.step + 1
        return int(_ceil_div(hull, block * self.step))

    def tables(self, block: int) -> tuple[Table, Table]:
        """Runs, as (first cell, first position, length), by phase and chain; and taps' places.

        A place is (chain, cell), by phase and tap.
        """
        places = np.zeros((len(self.chains), self.axis.window, 2), np.int64)
        all_runs = {}
        for phase, chains in enumerate(self.chains):
            place_of = {}
            for index, chain in enumerate(chains):
                runs: list[list[int]] = []
                end = 0
                for i, position in enumerate(chain):
                    if i == 0 or position - chain[i - 1] > block * self.step:
                        runs.append([end, position, 0])
                    first, start, _ = runs[-1]
                    cell = first + (position - start) // self.step
                    place_of[position], end = (index, cell), cell + block
                    runs[-1][2] = end - first
                all_runs[phase, index] = runs
            for tap, position in self.positions[phase].items():
                places[phase, tap] = place_of[position]
        most = max(map(len, all_runs.values()), default=1)
        table = np.zeros((len(self.chains), self.chain_count, most, 3), np.int64)
        for (phase, index), runs in all_runs.items():
            table[phase, index, : len(runs)] = runs
        return table, places


class AxisBlocks:
    """One axis of the output. A block holds the outputs `origin + phase + j * step`.

    A transposed axis has `up` phases, each an ordinary convolution with only the taps that are
    not fractional for it. A dilated outer axis steps by its dilation, so that taps overlap.
    """

    def __init__(self, axis: Axis, guide: Axis | None, *, innermost: bool, all_taps: bool) -> None:
        self.axis = axis
        interleaves = not innermost and axis.up == axis.stride == 1 and axis.window > 1
        self.step = axis.dilation if interleaves else axis.up
        self.residues = min(axis.dilation, axis.output) if interleaves else 1
        self.count = int(_ceil_div(axis.output, self.step))
        by_phase = defaultdict(list)
        for tap in range(axis.window):
            by_phase[(axis.pad - tap * axis.dilation) % axis.up].append(tap)
        phases = range(min(axis.up, axis.output))
        self.taps = [list(range(axis.window)) if all_taps else by_phase[p] for p in phases]
        self.data = Packing(axis, self.step, self.taps)
        centred = [[*taps, axis.middle] for taps in self.taps]
        self.guide = Packing(guide, self.step, centred) if guide else self.data

    def entries(self, block: int, data_steps: Table, guide_steps: Table) -> tuple[Table, Table]:
        """Rows of (phase, tap, its offset in x, its offset in the guide), and each centre's.

        The steps are those from one chain to the next, and from one cell to the next.
        """
        data = self.data.tables(block)[1] @ data_steps
        guide = self.guide.tables(block)[1] @ guide_steps
        rows = [(p, t, data[p, t], guide[p, t]) for p, taps in enumerate(self.taps) for t in taps]
        return np.array(rows, np.int64).reshape(-1, 4), guide[:, self.axis.middle]

    def length(self, blocks: Table) -> Table:
        return np.maximum(self.data.length(blocks), self.guide.length(blocks))

    def colours(self, block: int) -> list[Table]:
        """The blocks' origins, in groups within which no two blocks read the same position."""
        starts = np.arange(0, self.axis.output, block * self.step)
        reach = max(self.data.reach(block), self.guide.reach(block))
        groups = [
            np.add.outer(starts[colour::reach], np.arange(self.residues)).ravel()
            for colour in range(min(reach, len(starts)))
        ]
        return [origins[origins < self.axis.output] for origins in groups]


class Load(NamedTuple):
    """What a block costs, for choosing its size."""

    lanes: int  # of a tile
    itemsize: int
    batch: int
    lane_cycles: float  # arithmetic for one output position
    block_cycles: float  # fixed, such as streaming the weights
    packed_planes: tuple[int, int]  # copied in or out: laid out like x, and like the guide
    live_input_planes: tuple[int, int]  # in the cache at once
    live_output_planes: int


class Blocking(NamedTuple):
    axes: tuple[AxisBlocks, ...]
    block: tuple[int, ...]  # outputs on each axis
    length: tuple[int, ...]  # packed cells on each axis of a box
    boxes: tuple[int, int]  # in a plane of x, and of the guide
    tiles: int  # at most, in a block
    cycles: float  # a rough cost of one block, all phases


def _boxes(axes: Sequence[AxisBlocks]) -> tuple[int, int]:
    return prod(a.data.chain_count for a in axes), prod(a.guide.chain_count for a in axes)


def tap_tables(blocking: Blocking) -> tuple[Table, Table]:
    """The job's table of taps and its table of phases."""
    parts, box = [], prod(blocking.length)
    for a, (axis, block) in enumerate(zip(blocking.axes, blocking.block, strict=True)):
        cell = prod(blocking.length[a + 1 :])
        steps = [np.array([box * boxes, cell]) for boxes in _boxes(blocking.axes[a + 1 :])]
        parts.append(axis.entries(block, *steps))
    picks = np.indices([len(rows) for rows, _ in parts]).reshape(3, -1)
    z, y, x = (rows[i] for (rows, _), i in zip(parts, picks, strict=True))

    def flat(z: Table, y: Table, x: Table, sizes: Sequence[int]) -> Table:
        return (z * sizes[1] + y) * sizes[2] + x

    phase_counts = [len(axis.taps) for axis in blocking.axes]
    phase = flat(z[:, 0], y[:, 0], x[:, 0], phase_counts)
    index = flat(z[:, 1], y[:, 1], x[:, 1], [axis.axis.window for axis in blocking.axes])
    offsets = z[:, 2:] + y[:, 2:] + x[:, 2:]
    taps = np.column_stack([offsets, z[:, 1], y[:, 1], x[:, 1], index])
    counts = np.bincount(phase, minlength=prod(phase_counts))
    cz, cy, cx = np.ix_(*(centres for _, centres in parts))
    centres = (cz + cy + cx).ravel()
    phases = np.column_stack([np.cumsum(counts) - counts, counts, centres])
    return taps[np.argsort(phase, kind="stable")], phases


def _candidates(count: int) -> Table:
    """Block sizes that cut `count` into nearly equal parts, a few to each octave."""
    sizes = np.geomspace(1, count, 4 * count.bit_length()).round().astype(np.int64)
    return np.unique(_ceil_div(count, _ceil_div(count, sizes)))


@lru_cache(maxsize=128)
def choose_blocking(geometry: Geometry, guided: bool, all_taps: bool, load: Load) -> Blocking:
    """The blocking of a three-axis geometry that a simple cost model likes best."""
    guides = geometry.neighbours().axes if guided else (None,) * 3
    axes = tuple(
        AxisBlocks(axis, guide, innermost=a == 2, all_taps=all_taps)
        for a, (axis, guide) in enumerate(zip(geometry.axes, guides, strict=True))
    )
    sizes = [_candidates(axis.count) for axis in axes]
    lengths = [axis.length(size) for axis, size in zip(axes, sizes, strict=True)]
    nz, ny, nx = np.ix_(*(size.astype(float) for size in sizes))
    lz, ly, lx = np.ix_(*(length.astype(float) for length in lengths))

    # Tiles run on from one row into the next, or start afresh where that is shorter.
    plane = (ny - 1) * lx + nx
    tiles = np.minimum(
        nz * np.minimum(ny * _ceil_div(nx, load.lanes), _ceil_div(plane, load.lanes)),
        _ceil_div((nz - 1) * ly * lx + plane, load.lanes),
    )
    cells, lanes = lz * ly * lx, tiles * load.lanes
    live_boxes, packed_boxes = np.dot([load.live_input_planes, load.packed_planes], _boxes(axes))
    live = (cells * live_boxes + lanes * load.live_output_planes) * load.itemsize
    copying = packed_boxes * (cells * load.itemsize / 16 + lz * ly * 40)
    cycles = lanes * load.lane_cycles + copying + load.block_cycles
    cycles = cycles * (1 + 0.1 * np.log2(np.maximum(1, live / CACHE_BYTES)))

    blocks = float(load.batch)
    for axis, size in zip(axes, (nz, ny, nx), strict=True):
        # A short last block costs less than a whole one, but more than its share.
        whole, exact = _ceil_div(axis.count, size), axis.count / size
        blocks = blocks * axis.residues * (exact + LAST_BLOCK_WASTE * (whole - exact))
        cycles = cycles * len(axis.taps)
    # Half a block more stands for the threads that wait for the last one.
    total = cycles * (blocks + 0.5 * (cycles * blocks > THREADED_CYCLES))
    total = total * np.maximum(1, live / SCRATCH_BYTES) ** 4
    best = np.unravel_index(np.argmin(total), total.shape)
    return Blocking(
        axes,
        tuple(int(size[i]) for size, i in zip(sizes, best, strict=True)),
        tuple(int(length[i]) for length, i in zip(lengths, best, strict=True)),
        _boxes(axes),
        int(tiles[best]),
        float(cycles[best]),
    )
