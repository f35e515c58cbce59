"""Chooses a block for `column_tile.cuh` and `column_patch.cuh`, and launches their kernels.

No choice depends on a picture's size, so a new size compiles nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from pacx.kernels.contract import contiguous_strides
from pacx.kernels.cupy_raw.common.cells import window_constants
from pacx.kernels.cupy_raw.common.pictures import LONGEST_AXIS, rounded_up
from pacx.kernels.cupy_raw.plan.builder import MAX_GRID_X, Builder
from pacx.kernels.cupy_raw.plan.schedule import (
    RESERVED_BYTES,
    VECTOR_BYTES,
    Argument,
    Constants,
    Triple,
    ceil_div,
)
from pacx.kernels.cupy_raw.plan.variant import Needs, needs_float32
from pacx.spec.geometry import Geometry
from pacx.spec.operands import operand

OWN = 4  # outputs in a thread's column, and rows in a vector
TILE_SIDES = ((1, 2, 4, 8), (8, 16, 32, 64), (16, 32, 64, 128))
# By rank: the outputs of the largest tile, and the side of a usual picture.
LARGEST_TILE, USUAL_SIDE = {2: 2048, 3: 4096}, {2: 1024, 3: 128}
STAGING_TAPS = 2  # staging a pixel costs about as much as so many taps
SECTOR_PIXELS = 8
MOST_IN_FLIGHT = 88  # values that a thread loads before it stages the first
LONGEST_SEGMENT = 32
UNROLLED_STEPS = 200  # taps times planes, in one turn of the loop


class Occupancy(NamedTuple):
    """Two blocks or more on a multiprocessor let one compute while another stages."""

    most_planes: int  # that a thread has registers for
    threads: int
    resident: int
    slowdown: float


class Block(NamedTuple):
    tile: Triple
    part: Triple
    patch: Triple
    planes: int
    occupancy: Occupancy
    least_vectors: int  # of a plane, where results leave through it
    cost: float = 0  # of a tap, over that of its arithmetic alone

    @property
    def pitch(self) -> int:
        return self.patch[1] + OWN * (self.patch[1] % (4 * OWN) == 0)

    @property
    def shared_bytes(self) -> int:
        vectors = max(self.patch[0] * self.patch[2] * self.pitch // OWN, self.least_vectors)
        return self.planes * (vectors | 1) * VECTOR_BYTES

    def segments(self, window: Triple) -> tuple[int, int]:
        """What staging the patch costs, in pixels, and the rows of a segment that cost least."""
        (slices, rows, columns), threads = self.patch, self.occupancy.threads
        # Between the parts of a window, a thread's sums stay in its registers.
        in_flight = MOST_IN_FLIGHT if self.part == window else MOST_IN_FLIGHT // 2
        longest = min(max(in_flight // self.planes, OWN), rows, LONGEST_SEGMENT)

        def cost(length: int) -> int:
            """A segment's addresses cost as much as four of its rows."""
            return rounded_up(slices * ceil_div(rows, length) * columns, threads) * (length + OWN)

        length = min(reversed(range(OWN, longest + 1, OWN)), key=cost)
        return cost(length), length

    def counts(self, geometry: Geometry) -> tuple[int, ...]:
        """The tiles along each axis, and then the residues along the first two."""
        steps = [axis.dilation * axis.up for axis in geometry.axes[:2]]
        tiles = map(ceil_div, geometry.output, map(mul, self.tile, (*steps, 1)))
        return (*tiles, *map(min, steps, geometry.output))


def needs(builder: Builder) -> Needs:
    """What all of these kernels need."""
    problem, geometry = builder.problem, builder.problem.geometry
    yield from needs_float32(builder, 75)
    yield builder.rank > 1, "two or three spatial axes"
    yield not geometry.cells and geometry.border != "shift", 'no size, and no border "shift"'
    yield all(axis.stride == 1 for axis in geometry.axes), "no stride"
    reach = max(a.input + a.output + (a.window + 128) * a.dilation * a.up for a in geometry.axes)
    sides = [max(axis.input, axis.output) for axis in geometry.axes]
    blocks = problem.batch * problem.in_channels * prod(sides[:-1]) * ceil_div(sides[-1], 16)
    yield reach <= LONGEST_AXIS and blocks <= MAX_GRID_X, "a size that 32 bits can index"


def group_channels(channels: int, most: int) -> int:
    """How many of a head's channels one block takes."""
    return ceil_div(channels, ceil_div(channels, most))


def choose(
    builder: Builder,
    geometry: Geometry,
    planes: int,
    occupancies: tuple[Occupancy, ...],
    in_registers: int,
    one_column: bool = False,
) -> Block | None:
    """The cheapest block that fits, if any does. A thread needs registers as for so many planes.
    With `one_column`, it has only one."""
    dilation, up = zip(*[(axis.dilation, axis.up) for axis in geometry.axes], strict=True)
    roomy = tuple([each for each in occupancies if in_registers <= each.most_planes])
    room = builder.target.shared_bytes + RESERVED_BYTES
    return _cheapest(
        builder.rank, _whole_taps(geometry), dilation, up, planes, roomy, one_column, room
    )


def _whole_taps(geometry: Geometry) -> Triple:
    """The most that an output has along each axis."""
    return tuple([ceil_div(axis.window, axis.up) for axis in geometry.axes])


@lru_cache(256)
def _cheapest(
    rank: int,
    window: Triple,
    dilation: Triple,
    up: Triple,
    planes: int,
    occupancies: tuple[Occupancy, ...],
    one_column: bool,
    room: int,
) -> Block | None:
    def fitted(tile: Triple, occupancy: Occupancy) -> Iterator[Block]:
        """With the largest part that fits."""
        columns = prod(tile) / OWN / occupancy.threads  # of a thread
        if columns < 1 or (one_column and columns > 1) or prod(tile) > LARGEST_TILE[rank]:
            return
        for part in _parts(window) if columns == 1 else [window]:
            rows = rounded_up(tile[1] + window[1] - 1, OWN)
            across = ceil_div(tile[2] - 1, up[2]) + 1 + (part[2] - 1) * min(dilation[2], tile[2])
            patch = (tile[0] + part[0] - 1, rows, across)
            block = Block(tile, part, patch, planes, occupancy, occupancy.threads * one_column)
            if occupancy.resident * (block.shared_bytes + RESERVED_BYTES) <= room:
                yield block._replace(cost=cost(block))
                return

    def cost(block: Block) -> float:
        staged = block.segments(window)[0] * prod(map(ceil_div, window, block.part))
        sectors = 1 + SECTOR_PIXELS / block.patch[2]  # a row's ends waste some
        # A long step leaves each residue few rows and slices, so a tall tile would be partly empty.
        sides = [ceil_div(USUAL_SIDE[rank], step) for step in map(mul, dilation[:2], up)]
        filled = [n / ceil_div(n, side) for n, side in zip(sides, block.tile, strict=False)]
        taps = prod(filled) * block.tile[2] * prod(window)
        return (1 + STAGING_TAPS * staged * sectors / taps) * block.occupancy.slowdown

    tiles = [tile for tile in product(*TILE_SIDES) if rank == 3 or tile[0] == 1]
    blocks = [block for each in occupancies for tile in tiles for block in fitted(tile, each)]
    return min(blocks, key=lambda block: block.cost, default=None)


def _parts(window: Triple) -> list[Triple]:
    """From the whole window down: some of its slices, and then some columns of one slice."""
    slices, rows, columns = window

    def even_shares(count: int) -> list[int]:
        return sorted({ceil_div(count, parts) for parts in range(1, count + 1)}, reverse=True)

    of_slices: list[Triple] = [(n, rows, columns) for n in even_shares(slices)]
    return [*of_slices, *[(1, rows, n) for n in even_shares(columns)[1:]]]


def launch(
    builder: Builder,
    name: str,
    block: Block,
    geometry: Geometry,
    channels: int,
    arguments: list[Argument],
    constants: Constants,
    **types: str,
) -> None:
    """`geometry` is lifted, and a block takes `channels` of a head."""
    problem, counts, window = builder.problem, block.counts(geometry), _whole_taps(geometry)
    builder.needs_index(_overhang(builder, block))
    head_channels = problem.in_channels // problem.heads
    radixes = [field for count in (problem.heads, *counts) for field in _radix(count)]
    frame = (*radixes, *geometry.input, *geometry.output, *[axis.pad for axis in geometry.axes])
    shared: Constants = {
        **window_constants(geometry, builder.rank),
        "WINDOW": window,
        "FULL_WINDOW": geometry.window,
        **dict.fromkeys(("UP", "TAP_STEP"), tuple([axis.up for axis in geometry.axes])),
        "HEAD_CHANNELS": head_channels,
        "CHANNELS": channels,
        "TILE": block.tile,
        "PART": block.part,
        "PATCH": block.patch,
        "PITCH": block.pitch,
        "SEGMENT_ROWS": block.segments(window)[1],
        "COLUMNS_UNROLLED": _columns_unrolled(block, window),
        "RESIDENT": block.occupancy.resident,
    }
    builder.launch(
        name,
        problem.batch * problem.heads * ceil_div(head_channels, channels) * prod(counts),
        [frame, *arguments],
        {**shared, **constants},
        block.shared_bytes,
        block.occupancy.threads,
        Stored=builder.stored,
        **types,
    )


def _overhang(builder: Builder, block: Block) -> int:
    """How far beyond an array, in elements, a patch's offsets may point."""
    geometry = builder.problem.geometry.lifted()
    pictures = [builder.view(name) for name in builder.arrays if operand(name).is_image]
    dense = contiguous_strides(tuple(map(max, geometry.input, geometry.output)))  # of scratch
    strides = zip(dense, *[map(abs, view.space) for view in pictures], strict=True)
    margins = [
        (side + axis.window + LONGEST_SEGMENT) * axis.dilation * axis.up + abs(axis.pad)
        for side, axis in zip(block.tile, geometry.axes, strict=True)
    ]
    return sum([*map(mul, margins, map(max, strides))][-builder.rank :])


def _columns_unrolled(block: Block, window: Triple) -> int:
    _, rows, columns = block.part
    most = max(UNROLLED_STEPS // (rows * block.planes), 1)
    return max(n for n in range(1, most + 1) if columns % n == window[2] % n == 0)


def _radix(value: int) -> Argument:
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift
