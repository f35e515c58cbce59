"""The launches of this family: between the pictures of a map's own positions and of its sources."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.picture_tiles import INTERLEAVED, Tiles
from pacx.kernels.cupy_raw.common.pictures import CHANNELS_LAST, WIDE
from pacx.kernels.cupy_raw.depthwise.blocks import Block, Work
from pacx.kernels.cupy_raw.general.bands import Map
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, NamedLayout, View, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import Argument, Constants, ceil_div
from pacx.spec.geometry import BORDERS, Axis


class Launches:
    def __init__(
        self,
        builder: Builder,
        mapping: Map,
        source: View,
        own: View,
        weight: NamedLayout | float,
        mask: View = ABSENT,
    ) -> None:
        """`weight` is W, pooling's `w`, or one number for all its taps."""
        self.builder, problem = builder, builder.problem
        self.weight = weight if isinstance(weight, NamedLayout) else None
        self.scale = 1.0 if isinstance(weight, NamedLayout) else weight
        self.convolves = problem.options.operator == "conv"
        if mapping.rank == 1:  # the items become rows, so that a thread has several positions
            items = Axis(mapping.batch, mapping.batch, window=1, stride=1, dilation=1, pad=0)
            mapping = mapping._replace(axes=(mapping.axes[0], items, mapping.axes[2]), batch=1)
        self.map = mapping
        self.source, self.own, self.mask = map(self._in_rows, (source, own, mask))
        self.work = self._work()

    def apply(self, kernel: View) -> None:
        """Writes `own`."""
        builder, work, is_adjoint = self.builder, self.work, self.map.is_adjoint
        block = work.apply_block(builder.target.shared_bytes)
        bias = builder.arrays.get("bias") if self.convolves and not is_adjoint else None
        arguments = [self._in_rows(kernel).stack(), pointer(self.weight), pointer(bias)]
        constants = {"ADDS": is_adjoint and "grad_x" in builder.stage.adds}
        self._launch("depthwise", block, ceil_div(work.groups, block.step), arguments, constants)

    def gradients(self, kernel: View, result: View, times_kernel: bool = False) -> None:
        """With `own` as grad_y. `result` gets the gradient of K, or its product with K."""
        builder, work, problem = self.builder, self.work, self.builder.problem
        block = work.gradients_block(builder.target.shared_bytes)
        columns = {
            "weight": problem.out_channels * work.group_sources * problem.geometry.taps,
            "bias": problem.out_channels,
        }
        tables = {
            name: builder.scratch(f"{name} partials", (self._tiles(block, 1).tiles, count))
            for name, count in columns.items()
            if name in builder.wanted
        }
        arguments = [self._in_rows(kernel).stack(), pointer(self.weight)]
        arguments += [self._in_rows(result).stack(), *[partials(tables.get(n)) for n in columns]]
        constants = {
            "GRAD_KERNEL": bool(result.array),
            "TIMES_KERNEL": times_kernel,
            "GRAD_WEIGHT": "weight" in tables,
            "GRAD_BIAS": "bias" in tables,
        }
        parts = prod(map(ceil_div, self.map.window, (1, block.tap_rows, block.tap_columns)))
        self._launch("depthwise_grad", block, parts, arguments, constants)
        for name, table in tables.items():
            builder.total(table, builder.arrays[f"grad_{name}"])

    def _in_rows(self, view: View) -> View:
        if self.map.rank > 1 or not view.array:
            return view
        size = (1, self.map.own[1], view.size[2])
        return view._replace(item=0, space=(0, view.item, view.space[2]), size=size)

    def _work(self) -> Work:
        builder, problem, (_, down, across) = self.builder, self.builder.problem, self.map.axes
        groups = problem.options.groups if self.convolves else problem.in_channels
        channels = [problem.in_channels, problem.out_channels][:: -1 if self.map.is_adjoint else 1]
        width = picture_tiles.tile_width(across.output, across.dilation)
        run = 4 if across.input % 4 == 0 else 2
        has_runs = not self.mask.array and across.dilation <= width
        source = pictures.view_access(builder, self.source, run * has_runs, problem.heads)
        own = pictures.view_access(builder, self.own, run, problem.heads)
        # A vector's channels must be as many groups, in both pictures.
        if source == INTERLEAVED and channels != [groups, groups]:
            source = CHANNELS_LAST
        if own & CHANNELS_LAST and (source != INTERLEAVED or self.own.dtype != self.source.dtype):
            own &= ~WIDE
        sources, owns = (count // groups for count in channels)
        sizes = (groups // problem.heads, sources, owns, bool(self.weight))
        dtypes = (self.source.dtype, self.own.dtype)
        return Work(down, across, width, *sizes, *dtypes, source, own, run)

    def _tiles(self, block: Block, shares: int) -> Tiles:
        (planes, rows, columns), step = self.map.own, self.work.down.dilation
        counts = ceil_div(rows, block.rows * step), ceil_div(columns, self.work.width)
        heads = self.builder.problem.heads
        return Tiles(self.map.batch * planes, heads * shares, *counts, min(step, rows), rows)

    def _launch(
        self, name: str, block: Block, shares: int, arguments: list[Argument], own: Constants
    ) -> None:
        builder, mapping, work = self.builder, self.map, self.work
        geometry, (columns, pitch) = builder.problem.geometry, work.source_columns(block)
        shared = mapping.constants()
        constants = {
            **{key: shared[key] for key in shared.keys() - {"STEP", "HOP"}},
            **own,
            "BORDER": BORDERS.index(geometry.border),
            "MASKED": bool(self.mask.array),
            "PRIVATE_STACKS": builder.stage.kind == "fused",
            "TILE_WIDTH": work.width,
            "ROW_LEAD": work.row_lead,
            "PART": (1, block.tap_rows, block.tap_columns),
            "OWN_ROWS": block.own_rows,
            "TILE_STRIPS": block.strips,
            "TILE_SLICES": block.slices,
            "STEP_GROUPS": block.step,
            "GROUP_SOURCES": work.group_sources,
            "GROUP_OWNS": work.group_owns,
            "SOURCE_ACCESS": work.source_access,
            "OWN_ACCESS": work.own_access,
            "ROW_RUN": work.run,
            "SOURCE_COLUMNS": columns,
            "SOURCE_PITCH": pitch,
            "FILTERED": work.is_filtered,
            "ONE_FILTER": not self.convolves,
            "SOURCES_FIRST": mapping.is_adjoint != geometry.transposed,
            "SHARED_BYTES": block.shared_bytes,
        }
        # A thread finds K's rows from its first, even those that lie beyond the picture.
        widest = max(prod(builder.outputs.size[2:]), *builder.view("kernel").space[1:2])
        builder.needs_index(2 * (block.own_rows + block.tap_rows) * work.down.dilation * widest)
        sources, pads = zip(*[(axis.input, axis.pad) for axis in mapping.axes], strict=True)
        sizes = (work.groups, shares, *mapping.own, *sources, *pads, self.scale)
        tiles, images = self._tiles(block, shares), (self.mask, self.source, self.own)
        builder.launch(
            name,
            tiles.grid,
            [tiles, sizes, *[view.image() for view in images], *arguments],
            constants,
            block.shared_bytes,
            block.threads,
            Stored=work.source_dtype,
            Result=work.own_dtype,
        )
