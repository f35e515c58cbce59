"""The launches of this family: the channels of one picture, streamed past tiles of another."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from pacx.kernels.cupy_raw.adapt_tiled.guide import (
    NO_GUIDE,
    GuideBlock,
    TunedGuide,
    unguided_constants,
)
from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.affinity import FLAGS
from pacx.kernels.cupy_raw.common.picture_tiles import INTERLEAVED, RESIDENT_THREADS, Tiles
from pacx.kernels.cupy_raw.common.pictures import CHANNELS_LAST, WIDE, picture, rounded_up
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder, PlanError
from pacx.kernels.cupy_raw.plan.schedule import (
    ITEM_BYTES,
    VECTOR_BYTES,
    WARP,
    Argument,
    Constants,
    ceil_div,
)
from pacx.spec.geometry import Shape

ROOMY_CARD = 160 * 1024  # bytes of shared memory
SOURCE_RUN = 4  # elements of a row that move at once
BAND_REACH = 8  # the columns beyond its own 8 that a warp's band can span
TAP_REGISTERS = 200  # of a thread
TENSOR_CAPABILITY = 80
# A small picture's channels are shared out until there are this many blocks, or a share is short.
ENOUGH_BLOCKS, SHORTEST_SHARE = 128, 64


class Block(NamedTuple):
    """The constants of `many_channels.cuh` that are chosen to fit the card."""

    rows: int
    own_rows: int
    threads: int
    step: int = 0  # channels
    buffers: int = 0
    shared_bytes: int = 0


class Sweep:
    """The channels of `source` streamed past tiles of `own`. An adjoint's source is grad_y."""

    def __init__(
        self,
        builder: Builder,
        source: NamedLayout,
        own: NamedLayout,
        pad: Shape,
        weight: NamedLayout | None,
        adjoint: bool = False,
    ) -> None:
        self.builder, problem = builder, builder.problem
        self.source, self.own, self.pad = source, own, pad
        self.weight, self.adjoint = weight, adjoint
        self.geometry, self.heads = problem.geometry, problem.heads
        self.mask = None if adjoint else builder.arrays.get("mask")
        self.channels = problem.in_channels // self.heads  # of one head

        across = self.geometry.axes[1]
        self.is_half = ITEM_BYTES[builder.stored] == 2
        self.on_tensor_cores = self.is_half and across.dilation == 1
        self.on_tensor_cores &= builder.target.capability >= TENSOR_CAPABILITY
        self.width = picture_tiles.tile_width(own.shape[3], across.dilation)
        self.reach = (across.window - 1) * min(across.dilation, self.width)
        self.source_access, self.own_access = self._accesses()

    def apply(self, weights: TunedGuide | NamedLayout) -> None:
        """Writes `own`."""
        guide = weights if isinstance(weights, TunedGuide) else None
        kernel = weights if isinstance(weights, NamedLayout) else None
        block, guide_block = self._apply_blocks(guide)
        tiles = self._tiles(block)
        enough = ENOUGH_BLOCKS * RESIDENT_THREADS // block.threads
        shares = min(enough // tiles.grid[0], self.channels // SHORTEST_SHARE)
        length = rounded_up(ceil_div(self.channels, max(shares, 1)), block.step)
        shares = ceil_div(self.channels, length)
        arguments = [(shares,), (length,), guide.argument if guide else NO_GUIDE]
        arguments += [self._taps(kernel), pointer(self.weight), *self._pictures()]
        constants = {
            **(guide.constants(guide_block) if guide and guide_block else unguided_constants()),
            "GUIDED": bool(guide),
            "ADJOINT": self.adjoint,
        }
        tiles = tiles._replace(shares=self.heads * shares)
        self._launch("pool_many_channels", block, tiles, arguments, constants)

    def gradients(self, kernel: NamedLayout, result: NamedLayout | None, slopes: bool) -> None:
        """With `own` as grad_y. `result` gets the gradient of K, or the slopes."""
        builder, block = self.builder, self._matches_block()
        tiles, table = self._tiles(block), None
        if "weight" in builder.wanted:
            shape = (tiles.grid[0] * block.threads // WARP, self.geometry.taps)
            table = builder.scratch("weight partials", shape)
        grad_logits = builder.arrays.get("grad_logits")
        arguments = [*self._pictures(), self._taps(kernel if slopes or table else None)]
        arguments += [pointer(self.weight), self._taps(result), self._taps(grad_logits)]
        constants = {
            **dict.fromkeys(FLAGS, 0),
            "NORMALIZE": slopes and builder.problem.options.normalize,
            "LOGITS": bool(grad_logits),
            "SLOPES": slopes,
            "GRAD_WEIGHT": bool(table),
        }
        arguments.append(partials(table))
        self._launch("pool_many_channels_grad", block, tiles, arguments, constants)
        if table:
            builder.total(table, builder.arrays["grad_weight"])

    def _accesses(self) -> list[int]:
        """Both are wide or neither is, so that few forms serve all sizes of picture."""
        builder, lead = self.builder, -self.pad[1] % SOURCE_RUN
        has_runs = not self.mask and self.geometry.axes[1].dilation <= self.width
        has_runs &= not self.on_tensor_cores or lead + self.reach <= BAND_REACH
        vector = VECTOR_BYTES // ITEM_BYTES[builder.stored]
        accesses = [
            pictures.access(builder, self.source, SOURCE_RUN * has_runs, self.heads),
            pictures.access(builder, self.own, vector, self.heads),
        ]
        is_wide = all(access & WIDE for access in accesses)
        # A thread has no registers for the sums of eight channels.
        if self.is_half and not self.on_tensor_cores:
            is_wide &= INTERLEAVED not in accesses
        return accesses if is_wide else [access & ~WIDE for access in accesses]

    def _tile_rows(self) -> list[int]:
        """The heights that a tile may have. A tall one reads less halo."""
        is_short = self.width == 8 or self.own.shape[2] <= 8 * self.geometry.axes[0].dilation
        lowest = 4 if self.width == WARP and not self.on_tensor_cores else 8
        return [rows for rows in (16, 8, 4) if lowest <= rows <= (8 if is_short else 16)]

    def _column_block(self, rows: int) -> Block:
        """On ordinary cores. A thread makes the weights of two rows, and uses four if they fit."""
        own_rows = 4 if 4 * self.geometry.taps <= TAP_REGISTERS and self.width > 8 else 2
        return Block(rows, own_rows, rows * self.width // 2)

    def _fitted(self, blocks: list[Block], size: Callable[[Block, int], int]) -> Block:
        """The first of these blocks, with the longest steps and ring, that fits the card. `size`
        gives a block's shared memory, and is told how much there is."""
        whole = self.builder.target.shared_bytes
        # A step has a sector of each pixel. Pixels that straddle sectors gain from having two.
        straddles = self.source_access == CHANNELS_LAST
        longest = 16 if self.is_half or (straddles and whole >= ROOMY_CARD) else 8
        steps = [longest] if self.on_tensor_cores else [longest, 8, 4]
        part = picture_tiles.shared_room(self.builder, max(blocks[0].threads, 2 * WARP))
        options = [(blocks[0], part), *[(block, whole) for block in blocks]]
        for shape, room in options:
            for step, buffers in product(steps, (3, 2)):
                block = shape._replace(step=step, buffers=buffers)
                if (shared_bytes := size(block, room)) <= room:
                    return block._replace(shared_bytes=shared_bytes)
        raise PlanError("it needs patches that fit in shared memory")

    def _apply_blocks(self, guide: TunedGuide | None) -> tuple[Block, GuideBlock | None]:
        """The guide's ring, the weights and the results have the same memory in turn."""

        def ring_bytes(block: Block) -> int:
            return block.buffers * self._source_bytes(block)

        def guide_block(block: Block, room: int) -> GuideBlock | None:
            shape = GuideBlock(self.width, block.rows // 2, sites=2)
            return guide.fitted(shape, room - ring_bytes(block)) if guide else None

        def size(block: Block, room: int) -> int:
            results = 2 * self._own_bytes(block)
            if self.on_tensor_cores:
                rest = self._taps_bytes(block, self.builder.stored) + results
            else:
                weights = self._taps_bytes(block, "float32") * (block.own_rows > 2)
                rest = max(weights, results * (self.own_access == CHANNELS_LAST))
            if guide:
                fitted = guide_block(block, room)
                rest = max(rest, fitted.shared_bytes if fitted else room)
            return ring_bytes(block) + rest

        blocks = [self._column_block(rows) for rows in self._tile_rows()]
        if self.on_tensor_cores:
            blocks = [block._replace(own_rows=8) for block in blocks]
        block = self._fitted(blocks, size)
        return block, guide_block(block, block.shared_bytes)

    def _matches_block(self) -> Block:
        """A thread's sums must fit its registers, which sets the warps of a tile."""

        def size(block: Block, room: int) -> int:
            ring = block.buffers * (self._source_bytes(block) + self._own_bytes(block))
            return max(ring, self._taps_bytes(block, "float32"))

        blocks = [self._column_block(rows) for rows in self._tile_rows()]
        if self.on_tensor_cores:
            tall = [block._replace(own_rows=8) for block in blocks if block.rows == 16]
            blocks = [*tall * (self.geometry.window[0] <= 5), Block(8, 4, 8 * self.width)]
        return self._fitted(blocks, size)

    def _source_columns(self, block: Block) -> tuple[int, int]:
        """Those of a patch, and its pitch."""
        columns = self.width + self.reach
        if self.on_tensor_cores:
            is_exact = self.source_access == INTERLEAVED
            columns = max(columns, 16) if is_exact else self.width + BAND_REACH
            return columns, columns
        if self.source_access == WIDE:
            columns = rounded_up(columns + -self.pad[1] % SOURCE_RUN, SOURCE_RUN)
        shape = (columns, self.width, block.own_rows)
        return columns, picture_tiles.patch_pitch(self.builder.stored, self.source_access, *shape)

    def _source_bytes(self, block: Block) -> int:
        rows, (_, pitch) = block.rows + self.geometry.window[0] - 1, self._source_columns(block)
        shape = (block.step, rows, pitch)
        return picture_tiles.patch_bytes(self.builder.stored, self.source_access, *shape)

    def _own_bytes(self, block: Block) -> int:
        shape = (block.step, block.rows, self.width)
        return picture_tiles.patch_bytes(self.builder.stored, self.own_access, *shape)

    def _taps_bytes(self, block: Block, dtype: str) -> int:
        return self.geometry.taps * (block.rows * self.width * ITEM_BYTES[dtype] + VECTOR_BYTES)

    def _tiles(self, block: Block) -> Tiles:
        return Tiles.over(self.builder, self.own.shape[2:], block.rows, self.width)

    def _taps(self, stack: NamedLayout | None) -> Argument:
        return pictures.taps(stack, self.geometry.window, self.heads)

    def _pictures(self) -> list[Argument]:
        return [picture(self.mask), picture(self.source), picture(self.own)]

    def _launch(
        self, name: str, block: Block, tiles: Tiles, arguments: list[Argument], own: Constants
    ) -> None:
        columns, pitch = self._source_columns(block)
        constants = {
            **own,
            **picture_tiles.constants(self.geometry, self.geometry.border, bool(self.mask)),
            "PRIVATE_STACKS": self.builder.stage.kind == "fused",
            "PAD": (0, *self.pad),
            "TILE_WIDTH": self.width,
            "TILE_ROWS": block.rows,
            "OWN_ROWS": block.own_rows,
            "SOURCE_ACCESS": self.source_access,
            "OWN_ACCESS": self.own_access,
            "SOURCE_COLUMNS": columns,
            "SOURCE_PITCH": pitch,
            "BUFFERS": block.buffers,
            "STEP_CHANNELS": block.step,
            "SHARED_BYTES": block.shared_bytes,
            "ON_TENSOR_CORES": self.on_tensor_cores,
            "WEIGHTED": bool(self.weight),
        }
        self.builder.launch(
            name,
            tiles.grid,
            [tiles, (self.channels,), *arguments],
            constants,
            block.shared_bytes,
            block.threads,
            Stored=self.builder.stored,
        )
