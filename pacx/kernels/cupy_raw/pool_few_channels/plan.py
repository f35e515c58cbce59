"""Plans pooling of a few channels under a guide, which stores no K: see `guided_taps.cuh`."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from pacx.affinity import Gaussian, InversePower
from pacx.kernels.cupy_raw.common import affinity
from pacx.kernels.cupy_raw.plan.arguments import View, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import WARP, Argument, Constants, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant
from pacx.kernels.cupy_raw.pool_few_channels import blocks
from pacx.kernels.cupy_raw.pool_few_channels.blocks import Block, Occupancy
from pacx.kernels.stages import Box
from pacx.spec.geometry import Geometry
from pacx.spec.operands import is_parameter

# More would spill registers. Backward keeps more of each plane.
MOST_PLANES, MOST_GATHER_PLANES = 28, 20
OCCUPANCIES = (
    Occupancy(9, 128, 4, 0.97),
    Occupancy(9, 256, 2, 1.0),
    Occupancy(11, 128, 3, 1.03),
    Occupancy(MOST_PLANES, 128, 2, 1.12),
    Occupancy(MOST_PLANES, 256, 1, 1.2),
    Occupancy(MOST_PLANES, 128, 1, 1.8),
)
PARAMETER_PLANES = 3  # the parameters' gradients take about as many registers as so many planes
MOST_GUIDE_CHANNELS = 16
GROUP_CHANNELS = (24, 12, 8, 4)  # of x: a block takes at most one of these numbers
# Each group of a head's channels makes the weights anew. Beyond so many instructions more for each
# tap, forward and backward, it is cheaper to store K.
MOST_REPEATED, MOST_REPEATED_BACKWARD = 48, 200


def needs(builder: Builder) -> Needs:
    problem, geometry = builder.problem, builder.problem.geometry
    yield problem.options.affinity in ("gaussian", "inverse_power"), "a Gaussian or an InversePower"
    yield from blocks.needs(builder)
    yield not (problem.has_center or problem.has_logits), "no center or logits"
    yield all(a.pad <= a.middle * a.dilation for a in geometry.axes), 'at most "same" padding'
    pooling = _Pooling(builder)
    yield pooling.guide_channels <= MOST_GUIDE_CHANNELS, "at most 16 guide channels a head"
    yield not _suits_many_channels(builder), "fewer channels, or a wider window"
    yield pooling.grouping() is not None, "fewer channels, or a window that fits shared memory"
    if builder.is_forward:
        yield problem.heads == 1 or not builder.has("output_mask"), "one head, with return_mask"
        return
    # Backward relies on two pixels weighing each other alike.
    yield not problem.options.flag("asymmetric"), "a symmetric affinity"
    yield geometry.border == "absent", 'the border "absent"'
    yield pooling.gather_block() is not None, "a window that fits shared memory"


def _suits_many_channels(builder: Builder) -> bool:
    """`pool_many_channels` keeps K in registers. That is quicker, except in float32 beyond 7 x 7,
    where it leaves a thread only two outputs."""
    problem, geometry = builder.problem, builder.problem.geometry
    channels = problem.in_channels // problem.heads
    if channels < 8 or builder.rank != 2 or max(geometry.window) > 9:
        return False
    is_light = channels + problem.guide_channels // problem.heads < MOST_PLANES
    is_cramped = builder.stored == "float32" and geometry.taps > 49
    return builder.target.capability >= 80 and not (builder.is_forward and is_light and is_cramped)


def plan(builder: Builder) -> None:
    pooling = _Pooling(builder)
    (pooling.forward if builder.is_forward else pooling.backward)()


class _Grouping(NamedTuple):
    cost: float
    channels: int  # of x, that a block takes
    by_channel: bool
    block: Block


class _Pooling:
    def __init__(self, builder: Builder) -> None:
        """It launches nothing. No choice follows which gradients are wanted, so that the bits of
        one do not depend on the others."""
        self.builder, problem = builder, builder.problem
        self.geometry, self.affinity = problem.geometry.lifted(), affinity.Affinity(builder)
        self.guide_channels = problem.guide_channels // problem.heads
        self.channels = problem.in_channels // problem.heads
        self.margins = tuple([a.middle * a.dilation - a.pad for a in self.geometry.axes])

        normalize, is_gaussian = problem.options.normalize, problem.options.affinity == "gaussian"
        self.has_mask_plane = normalize or problem.masked or not is_gaussian
        # Beside an output's shares, backward keeps its level, or that, its gain and its shift.
        is_plain = is_gaussian and not builder.has("mask", "weight")
        self.beside_shares = normalize if is_plain and (normalize or not any(self.margins)) else 3
        self.other_planes = self.guide_channels + self.beside_shares + bool(self.beside_shares)
        most = max((MOST_GATHER_PLANES - self.other_planes) // 2, 1)
        self.gathered = blocks.group_channels(self.channels, most)

    def grouping(self) -> _Grouping | None:
        """The cheapest way to make the means. Backward's groups are those of its gather."""
        builder, found = self.builder, []
        weighing = 2 * self.guide_channels + 3  # instructions for a tap
        repeats = MOST_REPEATED // weighing
        if not builder.is_forward:
            repeats = MOST_REPEATED_BACKWARD // (2 * weighing + self.guide_channels)
        is_last = builder.is_forward and all(builder.arrays[n].is_channels_last for n in "xy")
        for most in GROUP_CHANNELS if builder.is_forward else (self.gathered,):
            channels = blocks.group_channels(self.channels, most)
            groups = ceil_div(self.channels, channels)
            planes = self.guide_channels + channels + self.has_mask_plane
            by_channel = is_last and channels > 4 and builder.problem.in_channels >= 8
            shifted = channels * builder.problem.masked  # a second set of sums
            block = self._block(planes, planes + shifted, one_column=by_channel)
            if block and groups - 1 <= repeats:
                cost = block.cost * groups * (weighing + channels)
                found.append(_Grouping(cost, channels, by_channel, block))
        return min(found, default=None)

    def gather_block(self) -> Block | None:
        planes = self.other_planes + 2 * self.gathered
        is_learned = any(map(is_parameter, self.builder.arrays))
        return self._block(planes, planes + PARAMETER_PLANES * is_learned)

    def forward(self) -> None:
        results = [self.builder.view(name).image() for name in ("y", "output_mask")]
        self._means("pool_few_channels", [self._sources(), *results], {})

    def backward(self) -> None:
        builder, problem, sources = self.builder, self.builder.problem, self._sources()
        groups, block = ceil_div(self.channels, self.gathered), self.gather_block()
        assert block
        shares = self._shares(sources, groups) if self.beside_shares else builder.view("grad_y")
        # The gather runs over the inputs, of which only those that are centers have shares.
        axes = [a._replace(output=a.input, pad=a.middle * a.dilation) for a in self.geometry.axes]
        geometry = Geometry(tuple(axes))
        warps = block.occupancy.threads // WARP
        rows = problem.batch * groups * prod(block.counts(geometry)) * warps
        tables, totals = self.affinity.tables(rows), {}
        if "weight" in builder.wanted:
            totals["grad_weight"] = builder.scratch(
                "partials", (rows * problem.heads, geometry.taps)
            )
            builder.zero(totals["grad_weight"])
        grad_guide, size = builder.view("grad_guide"), 0
        if grad_guide.array and groups > 1:
            size = grad_guide.array.size
            totals["grad_guide"] = builder.scratch("groups' terms of grad_guide", (groups, size))
            grad_guide = grad_guide._replace(array=totals["grad_guide"])

        arguments = [sources, shares.image(), builder.view("grad_x").image(), grad_guide.image()]
        arguments += [(size,), self.affinity.gradients(tables), partials(totals.get("grad_weight"))]
        constants = {f"GRAD_{n.upper()}": n in builder.wanted for n in ("x", "guide", "weight")}
        own = {"GRAD_PARAMETERS": bool(tables), "SHARES": self.gathered + self.beside_shares}
        blocks.launch(
            builder,
            "pool_few_channels_grad",
            block,
            geometry,
            self.gathered,
            arguments,
            {**self._constants(), **constants, **own},
            Operand=shares.dtype,
        )
        affinity.sum_parameter_gradients(builder, tables)
        for name, table in totals.items():
            builder.total(table, builder.arrays[name])

    def _block(self, planes: int, in_registers: int, one_column: bool = False) -> Block | None:
        occupancies = [each for each in OCCUPANCIES if in_registers <= each.most_planes]
        return blocks.choose(self.builder, planes, occupancies, one_column)

    def _sources(self) -> Argument:
        builder, guide = self.builder, self.builder.view("guide")
        x, weight = builder.view("x").image(), pointer(builder.arrays.get("weight"))
        return (*self.affinity.guide(guide, guide).argument(), *x, *weight)

    def _shares(self, sources: Argument, groups: int) -> View:
        """Each output's lie at its center."""
        builder, problem, count = (
            self.builder,
            self.builder.problem,
            self.gathered + self.beside_shares,
        )
        shape = (problem.batch, problem.heads * groups * count, *self.geometry.input)
        array = builder.scratch("shares", shape)
        if any(self.margins):
            builder.zero(array)
        centers = array.view(3).cropped(Box(self.margins, self.geometry.output))
        arguments = [sources, builder.view("grad_y").image(), centers.image()]
        self._means("pool_few_channels_shares", arguments, {"SHARES": count})
        return array.view(3)

    def _means(self, name: str, arguments: list[Argument], constants: Constants) -> None:
        grouping = self.grouping()
        assert grouping
        _, channels, by_channel, block = grouping
        constants = {**self._constants(), "BY_CHANNEL": by_channel, **constants}
        blocks.launch(self.builder, name, block, self.geometry, channels, arguments, constants)

    def _constants(self) -> Constants:
        return {
            **self.affinity.constants(),
            "GUIDE_CHANNELS": self.guide_channels,
            "ONE_SIGMA": affinity.has_moderate_sigma(self.builder),
            "MASKED": self.builder.problem.masked,
            "WEIGHTED": self.builder.has("weight"),
        }


def _sample(shape: tuple[int, ...], guides: int, window: object, **options: object) -> Sample:
    shapes = {"x": shape, "guide": (shape[0], guides, *shape[2:])}
    return Sample("pool", shapes, {"kernel_size": window, "padding": "same", **options})


_PHOTOGRAPH = _sample(
    (1, 3, 9, 40), 3, 5, normalize=True, affinity=Gaussian(0.8, 2.0), border="reflect"
)
_IN_PARTS = _sample((1, 1, 3, 9, 40), 1, (3, 3, 21), normalize=True, dilation=(2, 2, 17))
_BY_CHANNEL = _sample((1, 11, 6, 35), 2, (3, 11))
_EACH_WAY = Sample(
    "pool",
    {"x": (1, 2, 6, 19), "guide": (1, 2, 6, 19), "mask": (1, 1, 6, 19), "weight": (3, 3)},
    {"kernel_size": 3, "padding": "same", "affinity": InversePower(0.5, -1.0)},
    ("float32",),
)
VARIANT = Variant(
    "pool_few_channels",
    ("pool",),
    needs,
    plan,
    samples=(
        _PHOTOGRAPH,
        _IN_PARTS._replace(precisions=("float32",)),
        _EACH_WAY,
        _BY_CHANNEL._replace(precisions=("float16",), channels_last=True),
    ),
)
