"""Plans half-precision pooling with a given K in wide windows: see `wide_windows.cuh`."""

from __future__ import annotations

from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.picture_tiles import Tiles, patch_bytes
from pacx.kernels.cupy_raw.common.pictures import WIDE, picture, rounded_up
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, WARP, Constants, ceil_div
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
    yield "kernel" in arrays and not problem.masked, "a given K, with no mask"
    dtypes = {arrays[name].dtype for name in arrays.keys() & {"x", "y", "grad_x"}}
    yield dtypes in ({"float16"}, {"bfloat16"}), "a half type"
    yield from needs_float32(builder, pictures.OLDEST_CAPABILITY)
    yield problem.in_channels >= FRAGMENT * problem.heads, f"{FRAGMENT} channels a head or more"
    yield geometry.taps >= FEWEST_TAPS, f"{FEWEST_TAPS} taps or more"
    yield not geometry.transposed and geometry.border == "absent", "no transposition or border"
    yield from picture_tiles.needs(builder, LARGEST_WINDOW)
    is_near = _spans(builder)[1] <= LONGEST_REACH and geometry.axes[1].dilation <= WARP
    yield is_near, f"taps within {LONGEST_REACH + 1} columns"
    is_met = all(a.pad <= span for a, span in zip(geometry.axes, _spans(builder), strict=True))
    yield is_met, "less padding than the window spans"
    yield "weight" not in arrays and len(_scale(builder)) == 1, "no weight for each tap"


def plan(builder: Builder) -> None:
    arrays, pad = builder.arrays, tuple([axis.pad for axis in builder.problem.geometry.axes])
    if builder.is_forward:
        _Launch(builder, arrays["x"], arrays["y"], pad).apply(adjoint=False)
    if "x" in builder.wanted:
        back = tuple([span - each for span, each in zip(_spans(builder), pad, strict=True)])
        _Launch(builder, arrays["grad_y"], arrays["grad_x"], back).apply(adjoint=True)
    if "kernel" in builder.wanted:
        _Launch(builder, arrays["x"], arrays["grad_y"], pad).grad_kernel()


def _spans(builder: Builder) -> list[int]:
    return [(axis.window - 1) * axis.dilation for axis in builder.problem.geometry.axes]


def _scale(builder: Builder) -> tuple[float, ...]:
    return builder.numbers["weight"].values if "weight" in builder.numbers else (1,)


class _Launch:
    """Between the picture that has the tiles, `own`, and the one that its taps read."""

    def __init__(self, builder: Builder, source: NamedLayout, own: NamedLayout, pad: Shape) -> None:
        self.builder, problem = builder, builder.problem
        self.source, self.own, self.pad = source, own, pad
        self.geometry, self.channels = problem.geometry, problem.in_channels // problem.heads
        self.source_access = pictures.access(builder, source, SOURCE_RUN, problem.heads)
        self.own_access = pictures.access(builder, own, 8, problem.heads)
        lead = -pad[1] % SOURCE_RUN if self.source_access == WIDE else 0
        self.fragments = ceil_div(8 + lead + _spans(builder)[1], FRAGMENT)

    def apply(self, adjoint: bool) -> None:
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
        self._launch("pool_wide_windows", shares, "kernel", constants, size)

    def grad_kernel(self) -> None:
        down, across = self.geometry.window
        shares = ceil_div(down, SUM_FRAGMENTS // self.fragments)
        rows = ceil_div(down, shares)
        step = self._source_bytes(FRAGMENT, TILE_ROWS + rows - 1) + self._own_bytes(FRAGMENT)
        buffers = 3 if 3 * step <= self.builder.target.shared_bytes else 2
        sums = rows * across * (TILE_ROWS * WARP + 4) * ITEM_BYTES["float32"]
        constants, size = {"PART_ROWS": rows, "BUFFERS": buffers}, max(buffers * step, sums)
        self._launch("pool_wide_windows_grad", shares, "grad_kernel", constants, size)

    def _source_bytes(self, channels: int, rows: int) -> int:
        columns = WARP - 8 + FRAGMENT * self.fragments
        return patch_bytes(self.source.dtype, self.source_access, channels, rows, columns)

    def _own_bytes(self, channels: int) -> int:
        return patch_bytes(self.own.dtype, self.own_access, channels, TILE_ROWS, WARP)

    def _launch(
        self, name: str, shares: int, stack: str, own: Constants, shared_bytes: int
    ) -> None:
        builder, heads = self.builder, self.builder.problem.heads
        tiles = Tiles.over(builder, self.own.shape[2:], TILE_ROWS, WARP)
        tiles = tiles._replace(shares=heads * shares)
        constants = {
            **own,
            **picture_tiles.constants(self.geometry, "absent", masked=False),
            "PRIVATE_STACKS": False,
            "TILE_WIDTH": WARP,
            "PAD": (0, *self.pad),
            "SOURCE_ACCESS": self.source_access,
            "OWN_ACCESS": self.own_access,
            "SOURCE_FRAGMENTS": self.fragments,
            "SHARED_BYTES": shared_bytes,
        }
        taps = pictures.taps(builder.arrays[stack], self.geometry.window, heads)
        numbers = [(self.channels,), (shares,), (float(_scale(builder)[0]),)]
        arguments = [tiles, *numbers, taps, picture(self.source), picture(self.own)]
        threads = TILE_ROWS * WARP
        builder.launch(
            name, tiles.grid, arguments, constants, shared_bytes, threads, Stored=builder.stored
        )


# It goes round both rings.
_SAMPLE = Sample(
    "pool",
    {"x": (1, 56, 6, 12), "kernel": (1, 1, 9, 13, 6, 12)},
    {"kernel_size": (9, 13), "padding": "same", "dilation": (1, 2)},
    ("bfloat16",),
)
VARIANT = Variant("pool_wide_windows", ("pool",), needs, plan, (_SAMPLE,))
