"""Plans half-precision pooling in wide windows: see `wide_windows.cuh`."""

from __future__ import annotations

from functools import partial

from pacx.affinity import DotProduct
from pacx.kernels.cupy_raw.adapt_tiled.guide import TunedGuide
from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.picture_tiles import Tiles, patch_bytes
from pacx.kernels.cupy_raw.common.pictures import WIDE, picture, rounded_up
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, WARP, Argument, Constants, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant, needs_float32
from pacx.spec.geometry import Shape

TILE_ROWS, SOURCE_RUN = 8, 4
FRAGMENT = 16  # channels or sources
LARGEST_WINDOW, LONGEST_REACH = 41, 64
# In a smaller window ordinary cores keep up with the loads of K.
FEWEST_TAPS = 100
SUM_FRAGMENTS = 10  # for each of a warp's rows, that a thread's registers hold


def needs(builder: Builder) -> Needs:
    problem, geometry, arrays = builder.problem, builder.problem.geometry, builder.arrays
    yield not (problem.masked or geometry.transposed), "no mask or transposition"
    dtypes = {arrays[name].dtype for name in arrays.keys() & {"x", "y", "grad_x"}}
    yield dtypes in ({"float16"}, {"bfloat16"}), "a half type"
    yield from needs_float32(builder, pictures.OLDEST_CAPABILITY)
    yield problem.in_channels >= FRAGMENT * problem.heads, f"{FRAGMENT} channels a head or more"
    yield geometry.taps >= FEWEST_TAPS, f"{FEWEST_TAPS} taps or more"
    yield from picture_tiles.needs(builder, LARGEST_WINDOW)
    is_near = _spans(builder)[1] <= LONGEST_REACH and geometry.axes[1].dilation <= WARP
    yield is_near, f"taps within {LONGEST_REACH + 1} columns"
    is_met = all(a.pad <= span for a, span in zip(geometry.axes, _spans(builder), strict=True))
    yield is_met, "less padding than the window spans"
    is_bare = "kernel" not in arrays and not builder.has("weight")
    yield geometry.border != "shift" or is_bare, 'a guide and no weight, with "shift"'
    if "kernel" not in arrays:
        yield from TunedGuide.needs(builder)


def plan(builder: Builder) -> None:
    arrays, geometry, weight = builder.arrays, builder.problem.geometry, builder.weight_or_scale()
    guide = None if "kernel" in arrays else TunedGuide(builder)
    kernel = guide.adapt("float32") if guide else arrays["kernel"]
    own = arrays["y" if builder.is_forward else "grad_y"]
    launches = _Launches(builder, arrays["x"], own, tuple([a.pad for a in geometry.axes]), weight)
    if builder.is_forward:
        launches.apply(kernel, adjoint=False)
    if "x" in builder.wanted:
        with picture_tiles.adjoint_result(builder) as (result, pad):
            _Launches(builder, own, result, pad, weight).apply(kernel, adjoint=True)
    if guide and not builder.wanted <= {"x", "weight"}:
        guide.pull_back(kernel, partial(launches.gradients, kernel))
    elif builder.wanted - {"x"}:
        launches.gradients(kernel, arrays.get("grad_kernel"), times_kernel=False)


def _spans(builder: Builder) -> list[int]:
    return [(axis.window - 1) * axis.dilation for axis in builder.problem.geometry.axes]


class _Launches:
    """Between the picture that has the tiles, `own`, and the one that its taps read."""

    def __init__(
        self,
        builder: Builder,
        source: NamedLayout,
        own: NamedLayout,
        pad: Shape,
        weight: NamedLayout | float,
    ) -> None:
        self.builder, problem = builder, builder.problem
        self.source, self.own, self.pad = source, own, pad
        self.weight = weight if isinstance(weight, NamedLayout) else None
        self.scale = 1.0 if isinstance(weight, NamedLayout) else weight
        self.geometry, self.channels = problem.geometry, problem.in_channels // problem.heads
        self.source_access = pictures.access(builder, source, SOURCE_RUN, problem.heads)
        self.own_access = pictures.access(builder, own, 8, problem.heads)
        lead = -pad[1] % SOURCE_RUN if self.source_access == WIDE else 0
        self.fragments = ceil_div(8 + lead + _spans(builder)[1], FRAGMENT)

    def apply(self, kernel: NamedLayout, adjoint: bool) -> None:
        """A block takes as many channels as fit, since they share its loads of K."""
        across = self.geometry.axes[1]
        pitch = WARP + (8 if across.dilation > 1 else 4)
        weights = TILE_ROWS * (across.window + 1) * pitch * ITEM_BYTES["float32"]
        for most in (128, 64, 32, FRAGMENT):
            shares = ceil_div(self.channels, most)
            channels = rounded_up(ceil_div(self.channels, shares), FRAGMENT)
            size = max(2 * (self._source_bytes(channels, 1) + weights), self._own_bytes(channels))
            if size <= self.builder.target.shared_bytes:
                break
        constants = {"ADJOINT": adjoint, "BLOCK_CHANNELS": channels, "BUFFERS": 2}
        self._launch("pool_wide_windows", shares, kernel, [], constants, size)

    def gradients(
        self, kernel: NamedLayout, result: NamedLayout | None, times_kernel: bool
    ) -> None:
        """With `own` as grad_y. `result` gets the gradient of K, or its product with K."""
        builder, table = self.builder, None
        if "weight" in builder.wanted:
            warps = self._tiles(1).grid[0] * TILE_ROWS
            table = builder.scratch("weight partials", (warps, self.geometry.taps))
        down, across = self.geometry.window
        shares = ceil_div(down, SUM_FRAGMENTS // self.fragments)
        rows = ceil_div(down, shares)
        step = self._source_bytes(FRAGMENT, TILE_ROWS + rows - 1) + self._own_bytes(FRAGMENT)
        buffers = 3 if 3 * step <= self.builder.target.shared_bytes else 2
        sums = rows * across * (TILE_ROWS * WARP + 4) * ITEM_BYTES["float32"]
        constants = {
            "PART_ROWS": rows,
            "BUFFERS": buffers,
            "TIMES_KERNEL": times_kernel,
            "GRAD_WEIGHT": bool(table),
        }
        more, size = [self._taps(result), partials(table)], max(buffers * step, sums)
        self._launch("pool_wide_windows_grad", shares, kernel, more, constants, size)
        if table:
            builder.total(table, builder.arrays["grad_weight"])

    def _tiles(self, shares: int) -> Tiles:
        tiles = Tiles.over(self.builder, self.own.shape[2:], TILE_ROWS, WARP)
        return tiles._replace(shares=tiles.shares * shares)

    def _taps(self, stack: NamedLayout | None) -> Argument:
        return pictures.taps(stack, self.geometry.window, self.builder.problem.heads)

    def _source_bytes(self, channels: int, rows: int) -> int:
        columns = WARP - 8 + FRAGMENT * self.fragments
        return patch_bytes(self.source.dtype, self.source_access, channels, rows, columns)

    def _own_bytes(self, channels: int) -> int:
        return patch_bytes(self.own.dtype, self.own_access, channels, TILE_ROWS, WARP)

    def _launch(
        self,
        name: str,
        shares: int,
        kernel: NamedLayout,
        more: list[Argument],
        own: Constants,
        shared_bytes: int,
    ) -> None:
        builder, tiles = self.builder, self._tiles(shares)
        constants = {
            **own,
            **picture_tiles.constants(self.geometry, self.geometry.border, masked=False),
            "PRIVATE_STACKS": builder.stage.kind == "fused",
            "WEIGHTED": bool(self.weight),
            "TILE_WIDTH": WARP,
            "PAD": (0, *self.pad),
            "SOURCE_ACCESS": self.source_access,
            "OWN_ACCESS": self.own_access,
            "SOURCE_FRAGMENTS": self.fragments,
            "SHARED_BYTES": shared_bytes,
        }
        arguments = [tiles, (self.channels,), (shares,), (self.scale,), pointer(self.weight)]
        arguments += [self._taps(kernel), picture(self.source), picture(self.own), *more]
        threads = TILE_ROWS * WARP
        builder.launch(
            name, tiles.grid, arguments, constants, shared_bytes, threads, Stored=builder.stored
        )


# It goes round both rings.
_GIVEN = Sample(
    "pool",
    {"x": (1, 56, 6, 12), "kernel": (1, 1, 9, 13, 6, 12)},
    {"kernel_size": (9, 13), "padding": "same", "dilation": (1, 2)},
    ("bfloat16",),
)
_GUIDED = Sample(
    "pool",
    {"x": (1, 16, 6, 12), "guide": (1, 2, 6, 12), "weight": (9, 13)},
    {"kernel_size": (9, 13), "padding": "same", "affinity": DotProduct(0.5)},
    ("float16",),
)
VARIANT = Variant("pool_wide_windows", ("pool",), needs, plan, (_GIVEN, _GUIDED))
