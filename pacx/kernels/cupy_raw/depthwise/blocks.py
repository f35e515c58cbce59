"""Chooses the blocks of `depthwise.cuh`: the one that fits with the fewest instructions."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from pacx.kernels.cupy_raw.common import picture_tiles
from pacx.kernels.cupy_raw.common.picture_tiles import INTERLEAVED, RESIDENT_THREADS
from pacx.kernels.cupy_raw.common.pictures import CHANNELS_LAST, WIDE, rounded_up
from pacx.kernels.cupy_raw.plan.builder import PlanError
from pacx.kernels.cupy_raw.plan.schedule import (
    ITEM_BYTES,
    RESERVED_BYTES,
    VECTOR_BYTES,
    WARP,
    ceil_div,
)
from pacx.spec.geometry import Axis

VALUE_REGISTERS = 200  # of a thread, for sums and their factors
LONGEST_LOOP = 4200  # of the costs below, so that its instructions stay in the instruction cache
TALLEST_PATCH = 64  # a thread keeps a bit of the mask for each row
POWERS = (1, 2, 4, 8, 16)
MOST_TAP_ROWS = 16  # of a part of the window
MOST_WARPS = 8  # so that each thread can have all its registers
# In a thread's instructions, what it costs to load a value of K, to copy a piece of a patch, to
# copy a value of W, and to meet one more cache line.
KERNEL_LOAD, PATCH_COPY, FILTER_COPY, CACHE_LINE = 8, 6, 20, 128


class Block(NamedTuple):
    own_rows: int
    strips: int
    slices: int
    step: int  # groups
    tap_rows: int  # this and the next are a part of the window
    tap_columns: int
    threads: int
    shared_bytes: int = 0

    @property
    def rows(self) -> int:
        return self.own_rows * self.strips


class Work(NamedTuple):
    """What a block is chosen for. Each axis's `output` is the kernel's own, `input` its source."""

    down: Axis
    across: Axis
    width: int  # of a tile
    groups: int  # of one head
    group_sources: int
    group_owns: int
    is_filtered: bool
    source_dtype: str
    own_dtype: str
    source_access: int
    own_access: int
    run: int

    def apply_block(self, room: int) -> Block:
        return _cheapest(self._apply_blocks(), room)

    def gradients_block(self, room: int) -> Block:
        """It does not depend on which gradients are wanted, so neither do their bits."""
        return _cheapest(self._gradients_blocks(), room)

    @property
    def row_lead(self) -> int:
        return -self.down.pad % self.down.up

    def source_columns(self, block: Block) -> tuple[int, int]:
        """Those of a patch, and its pitch."""
        axis, run = self.across, self.run if self.source_access == WIDE else 1
        corners = range(0, axis.up * run * self.width, self.width)
        starts = product(corners, range(0, axis.window, block.tap_columns))
        lead = max(
            (corner * axis.stride + tap * axis.dilation - axis.pad) % (axis.up * run)
            for corner, tap in starts
        )
        reach = (block.tap_columns - 1) * min(axis.dilation, self.width)
        columns = rounded_up(((self.width - 1) * axis.stride + reach + lead) // axis.up + 1, run)
        if block.strips == 1:
            return columns, columns
        shape = (columns, self.width, block.own_rows * self.down.stride // self.down.up)
        return columns, picture_tiles.patch_pitch(self.source_dtype, self.source_access, *shape)

    def _apply_blocks(self) -> Iterator[tuple[float, Block]]:
        down, across, at_once = self.down, self.across, self._at_once
        products = self.group_sources * (self.group_owns + self.is_filtered)
        shapes = product(self._own_rows(), (1, 2, 3, 4, 6, 7, 8), POWERS, POWERS)
        for rows, strips, slices, groups in shapes:
            threads, taps = self.width * strips * slices, rows * down.window // down.up
            if threads % WARP or not 2 <= threads // WARP <= MOST_WARPS or groups % at_once:
                continue
            column = taps * (KERNEL_LOAD + groups * products)
            loads = self._loads(rows, down.window) + self.is_filtered * down.window
            column += groups * self.group_sources * loads
            registers = taps + rows * groups * self.group_owns
            registers += self.is_filtered * at_once * self.group_owns * min(down.window, rows + 4)
            is_too_large = registers > VALUE_REGISTERS or column > LONGEST_LOOP
            block = Block(
                rows, strips, slices, slices * groups, down.window, across.window, threads
            )
            if is_too_large or self._is_too_tall(block):
                continue
            cost = threads * column * across.window / across.up + self._staging(block)
            cost *= self._tiles_down(block) * ceil_div(self.groups, block.step)
            results = self._own_bytes(block) * (self.own_access & CHANNELS_LAST)
            yield cost, block._replace(shared_bytes=max(self._staged_bytes(block), results))

    def _gradients_blocks(self) -> Iterator[tuple[float, Block]]:
        down, across, filtered = self.down, self.across, self.is_filtered
        parts_across = ceil_div(across.window, MOST_WARPS)
        warps, pairs = ceil_div(across.window, parts_across), self.group_sources * self.group_owns
        heights = {
            rounded_up(ceil_div(down.window, parts), down.up) if parts > 1 else down.window
            for parts in range(1, 9)
        }
        shapes = product(self._own_rows(), (1, 2, 4), sorted(heights), POWERS)
        for rows, strips, height, turns in shapes:
            lanes, taps = self.width * strips, rows * height // down.up
            loaded = (rows + self._source_rows(rows, height)) * (4 if self._at_once > 1 else 1)
            slices, registers = WARP // lanes, taps * (1 + filtered) + loaded
            step = slices * self._at_once * turns
            block = Block(rows, strips, slices, step, height, warps, warps * WARP)
            is_too_large = registers > VALUE_REGISTERS - 20 or height > min(lanes, MOST_TAP_ROWS)
            if is_too_large or not slices or self._is_too_tall(block):
                continue
            sums = 1 << (height - 1).bit_length()  # that lanes add up, for W
            column = taps * (1 + 2 * filtered) + self._loads(rows, height) + 2 * rows
            column += filtered * (4 * sums + 20)
            own = self._copies(self.own_access, step * self.group_owns, block.rows * self.width)
            steps = ceil_div(self.groups, step)
            cost = steps * (self._staging(block) + own + 50 * block.threads) * parts_across
            cost += self.groups * pairs * across.window * lanes * column
            cost *= self._tiles_down(block) * ceil_div(down.window, height)
            size = 2 * (self._staged_bytes(block) + self._own_bytes(block))
            yield cost, block._replace(shared_bytes=size)

    @property
    def _at_once(self) -> int:
        vector = VECTOR_BYTES // ITEM_BYTES[self.source_dtype]
        return vector if self.source_access == INTERLEAVED else 1

    def _own_rows(self) -> list[int]:
        """Seven rows fill the maps of a classifier exactly."""
        return sorted({rounded_up(rows, self.down.up) for rows in (1, 2, 4, 7, 8)})

    def _tiles_down(self, block: Block) -> int:
        return ceil_div(self.down.output, block.rows * self.down.dilation)

    def _source_rows(self, rows: int, tap_rows: int) -> int:
        return ((rows - 1) * self.down.stride + tap_rows - 1 + self.row_lead) // self.down.up + 1

    def _is_too_tall(self, block: Block) -> bool:
        return self._source_rows(block.rows, block.tap_rows) > TALLEST_PATCH

    def _loads(self, rows: int, tap_rows: int) -> int:
        """A load from shared memory is as dear as three products."""
        return 3 * self._source_rows(rows, tap_rows)

    def _copies(self, access: int, channels: int, pixels: int) -> float:
        piece = self._at_once if access == INTERLEAVED else self.run if access == WIDE else 1
        lines = ceil_div(channels * ITEM_BYTES[self.source_dtype], 128) * (access & CHANNELS_LAST)
        return pixels * (channels * PATCH_COPY / piece + lines * CACHE_LINE)

    def _staging(self, block: Block) -> float:
        pixels = self._source_rows(block.rows, block.tap_rows) * self.source_columns(block)[0]
        patch = self._copies(self.source_access, block.step * self.group_sources, pixels)
        return patch + FILTER_COPY * self._filter_values(block)

    def _filter_values(self, block: Block) -> int:
        filters = block.step * self.group_sources * self.group_owns * self.is_filtered
        return filters * block.tap_columns * rounded_up(block.tap_rows, 4)

    def _staged_bytes(self, block: Block) -> int:
        rows, pitch = self._source_rows(block.rows, block.tap_rows), self.source_columns(block)[1]
        shape = (block.step * self.group_sources, rows, pitch)
        patch = picture_tiles.patch_bytes(self.source_dtype, self.source_access, *shape)
        return patch + self._filter_values(block) * ITEM_BYTES["float32"]

    def _own_bytes(self, block: Block) -> int:
        shape = (block.step * self.group_owns, block.rows, self.width)
        return picture_tiles.patch_bytes(self.own_dtype, self.own_access, *shape)


def _cheapest(blocks: Iterator[tuple[float, Block]], room: int) -> Block:
    """A multiprocessor with one block, or with few warps, waits for its loads."""

    def with_waits(option: tuple[float, Block]) -> float:
        cost, block = option
        resident = (room + RESERVED_BYTES) // (block.shared_bytes + RESERVED_BYTES)
        lack = max(RESIDENT_THREADS / (resident * block.threads), 1)
        return float(cost * lack ** (1 / 3) * (1.1 if resident == 1 else 1))

    if fitting := [option for option in blocks if option[1].shared_bytes <= room]:
        return min(fitting, key=with_waits)[1]
    raise PlanError("it needs patches that fit in shared memory")
