"""Plans Gaussian pooling of a few channels, which stores no K: see `cuda/pool/few_channels.cuh`."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import NamedTuple

from pacx.kernels.cupy_raw.plan.adapt import GuideStage
from pacx.kernels.cupy_raw.plan.arguments import Layout, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import MAX_GRID_X, Builder
from pacx.kernels.cupy_raw.plan.gradients import Gradient
from pacx.kernels.cupy_raw.plan.schedule import WARP, Argument, Constants, Triple, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Sample, Variant

QUAD, CELL_BYTES, RESERVED_BYTES = 4, 4, 1024
# By rank, from the least halo for each pixel to the most. No choice depends on a picture's size.
TILES = {2: ((1, 64, 32), (1, 32, 32)), 3: ((8, 16, 32), (8, 8, 32), (4, 8, 32))}
MOST_CHANNELS = 8  # of x and of the guide, in one head
MOST_PLANES = 18  # more would spill registers
# The most planes that a thread has registers for, its block's threads, and the blocks that share a
# multiprocessor. Two or more let one compute while another stages.
CREWS = ((9, 256, 2), (11, 128, 3), (MOST_PLANES, 128, 2), (MOST_PLANES, 256, 1))
WIDEST_WINDOW = 21  # a line's taps are unrolled
UNROLLED_STEPS = 200  # taps times planes, in one turn of the loop
# A sigma within this factor of one may divide the sum of squares, which then neither overflows nor
# underflows while it still matters.
MODERATE_SIGMA = 1e8
SIGMAS = ("sigma", "spatial_sigma")


def serves(builder: Builder) -> bool:
    problem, axes = builder.problem, builder.problem.geometry.axes
    given = {*builder.arrays, *[numbers.name for numbers in problem.options.numbers]}
    if not (
        builder.target.capability >= 80
        and builder.real == "float32"
        and builder.is_plain
        and builder.rank in TILES
        and problem.options.operator == "pool"
        and problem.options.affinity == "gaussian"
        and "smoothing" not in given
        and not problem.geometry.transposed
        and all(a.stride == a.dilation == 1 and a.pad <= a.middle for a in axes)
        and axes[-1].window <= WIDEST_WINDOW
        and max(problem.in_channels, problem.guide_channels) <= MOST_CHANNELS * problem.heads
    ):
        return False
    pooling = _Pooling(builder)
    if builder.is_forward:
        return (
            (problem.options.normalize or not problem.masked)
            and (problem.heads == 1 or "output_mask" not in given)
            and pooling.block(pooling.forward_planes) is not None
        )
    # Backward needs a symmetric K. It asks what could be wanted, not what is, so that a gradient's
    # bits are always the same.
    return (
        given.isdisjoint(("mask", "weight"))
        and all(axis.pad == axis.middle for axis in axes)
        and pooling.block(pooling.backward_planes) is not None
    )


def plan(builder: Builder) -> None:
    pooling = _Pooling(builder)
    (pooling.forward if builder.is_forward else pooling.backward)()


class _Block(NamedTuple):
    tile: Triple
    patch: Triple
    planes: int
    threads: int
    resident: int

    @property
    def shared_bytes(self) -> int:
        return self.planes * prod(self.patch) * CELL_BYTES


class _Pooling:
    def __init__(self, builder: Builder) -> None:
        """It launches nothing."""
        self.builder, problem = builder, builder.problem
        self.geometry, self.normalize = problem.geometry.lifted(), problem.options.normalize
        self.channels = problem.in_channels // problem.heads
        self.guide_channels = problem.guide_channels // problem.heads
        self.forward_planes = self.guide_channels + self.channels + self.normalize
        self.backward_planes = self.forward_planes + self.channels + self.normalize

    def block(self, planes: int) -> _Block | None:
        """The first crew that has room for a tile, with the largest that fits."""
        problem, room = self.builder.problem, self.builder.target.shared_bytes + RESERVED_BYTES
        for (most, threads, resident), tile in product(CREWS, TILES[self.builder.rank]):
            z, y, x = (n + k - 1 for n, k in zip(tile, self.geometry.window, strict=True))
            block = _Block(tile, (z, y, ceil_div(x, QUAD) * QUAD), planes, threads, resident)
            if planes <= most and resident * (block.shared_bytes + RESERVED_BYTES) <= room:
                blocks = problem.batch * problem.heads * prod(self._tiles(block))
                return block if blocks <= MAX_GRID_X else None
        return None

    def forward(self) -> None:
        results = [self.builder.view(name).image() for name in ("y", "output_mask")]
        self._means("pool_few_channels", self._sigmas(), *results)

    def backward(self) -> None:
        builder, heads, sigmas = self.builder, self.builder.problem.heads, self._sigmas()
        shares = builder.view("grad_y")
        if self.normalize:
            grad_y, shares = shares, self._shares().view(builder.rank)
            self._means("pool_few_channels_shares", sigmas, grad_y.image(), shares.image())

        block = self.block(self.backward_planes)
        assert block
        rows = builder.problem.batch * prod(self._tiles(block)) * block.threads // WARP
        tables = {
            name: builder.scratch(f"{name} partials", (rows, heads * columns))
            for name, columns in zip(SIGMAS, (self.guide_channels, 3), strict=True)
            if name in builder.wanted
        }
        grad_x, grad_guide = (Gradient(builder, name, from_zero=False) for name in ("x", "guide"))
        images = (builder.view("guide"), shares, builder.view("x"), grad_x.view, grad_guide.view)
        self._launch(
            "pool_few_channels_grad",
            block,
            [
                sigmas,
                *[view.image() for view in images],
                *[partials(tables.get(name)) for name in SIGMAS],
            ],
            {
                "GRAD_X": "x" in builder.wanted,
                "GRAD_GUIDE": "guide" in builder.wanted,
                "GRAD_SIGMAS": bool(tables),
            },
            Operand=shares.dtype,
        )
        grad_x.finish()
        grad_guide.finish()
        for name, table in tables.items():
            result = builder.arrays[f"grad_{name}"]
            if name == "spatial_sigma" and result.size > 1:
                builder.total(table, result, pitch=3, first=3 - builder.rank)
            else:
                builder.total(table, result)

    def _shares(self) -> Layout:
        """With lines of whole quads, so that every store is wide."""
        problem = self.builder.problem
        *outer, width = shape = (
            problem.batch,
            problem.heads * (self.channels + 1),
            *problem.geometry.output,
        )
        padded = self.builder.scratch("shares", (*outer, ceil_div(width, QUAD) * QUAD))
        return padded._replace(shape=shape)

    def _sigmas(self) -> Argument:
        stage = GuideStage(self.builder)
        return stage.guide.parameters[:6]

    def _means(self, name: str, sigmas: Argument, *results: Argument) -> None:
        builder, weight = self.builder, self.builder.arrays.get("weight")
        images = [field for name in ("guide", "mask", "x") for field in builder.view(name).image()]
        constants = {"MASKED": builder.problem.masked, "WEIGHTED": bool(weight)}
        arguments = [(*images, *pointer(weight), *sigmas), *results]
        block = self.block(self.forward_planes)
        assert block
        self._launch(name, block, arguments, constants)

    def _launch(
        self,
        name: str,
        block: _Block,
        arguments: list[Argument],
        constants: Constants,
        **types: str,
    ) -> None:
        builder, problem, geometry = self.builder, self.builder.problem, self.geometry
        tiles, window = self._tiles(block), geometry.window
        padding = [axis.pad for axis in geometry.axes]
        radixes = [field for count in (problem.heads, *tiles) for field in _radix(count)]
        frame = (*radixes, *geometry.input, *geometry.output, *padding)
        numbers = {numbers.name: numbers.values for numbers in problem.options.numbers}
        sigma = () if "sigma" in builder.arrays else numbers.get("sigma", (1.0,))
        shared = {
            "CHANNELS": self.channels,
            "GUIDE_CHANNELS": self.guide_channels,
            "WINDOW": window,
            "TILE": block.tile,
            "PATCH": block.patch,
            "STAGED_PLANES": block.planes,
            "LINES_UNROLLED": _lines_unrolled(window, block.planes),
            "RESIDENT": block.resident,
            "NORMALIZE": self.normalize,
            "ONE_SIGMA": len(sigma) == 1 and 1 / MODERATE_SIGMA < sigma[0] < MODERATE_SIGMA,
            "SPATIAL": "spatial_sigma" in (*builder.arrays, *numbers),
        }
        builder.launch(
            name,
            problem.batch * problem.heads * prod(tiles),
            [frame, *arguments],
            {**shared, **constants},
            block.shared_bytes,
            block.threads,
            Stored=builder.stored,
            **types,
        )

    def _tiles(self, block: _Block) -> Triple:
        return tuple(map(ceil_div, self.geometry.output, block.tile))


def _lines_unrolled(window: Triple, planes: int) -> int:
    _, lines, taps = window
    most = max(UNROLLED_STEPS // (taps * planes), 1)
    return max(count for count in range(1, most + 1) if lines % count == 0)


def _radix(value: int) -> Argument:
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def _sample(channels: int, size: tuple[int, ...], window: int, **options: object) -> Sample:
    shape = (1, channels, *size)
    return Sample(
        "pool", {"x": shape, "guide": shape}, {"kernel_size": window, "padding": "same", **options}
    )


VARIANT = Variant(
    "pool_few_channels",
    serves,
    plan,
    samples=(
        _sample(3, (9, 40), 5, normalize=True),
        _sample(1, (3, 5, 36), 3, normalize=True)._replace(precisions=("float32",)),
        _sample(2, (5, 12), 3)._replace(precisions=("float16",), channels_last=True),
    ),
)
