"""Plans pooling of a few channels with a given K, or with logits alone: see `given_taps.cuh`."""

from __future__ import annotations

from pacx.kernels.cupy_raw.plan.arguments import ABSENT
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import WARP, Argument
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant
from pacx.kernels.cupy_raw.pool_few_channels import blocks
from pacx.kernels.cupy_raw.pool_few_channels.blocks import Block, Occupancy
from pacx.spec.geometry import Geometry

# Many warps keep many loads of K in flight.
OCCUPANCIES = (
    Occupancy(7, 128, 4, 1.0),
    Occupancy(11, 128, 3, 1.1),
    Occupancy(18, 128, 2, 1.3),
    Occupancy(18, 128, 1, 2.0),
)
GROUP_CHANNELS, MOST_CHANNELS = 8, 32  # of a block, and of a head: each block reads K again
MOST_GRAD_CHANNELS = 16  # K's gradient is a sum over them, so one block takes them all
LINES_PER_ELEMENT = 5  # of K, x and y. With more, the general path's wide loads are quicker


def needs(builder: Builder) -> Needs:
    problem, geometry = builder.problem, builder.problem.geometry
    yield problem.options.affinity is None, "a given K, or logits with no guide"
    yield not geometry.transposed, "no transposition"
    yield from blocks.needs(builder)
    yield "weight" not in builder.arrays, "no weight"
    if problem.has_logits:
        yield not builder.has("mask", "output_mask"), "logits with no mask"
    pooling = _Pooling(builder)
    most = MOST_GRAD_CHANNELS if pooling.has_grad_launch else MOST_CHANNELS
    yield pooling.channels <= most, f"at most {most} channels a head"
    # Channels-last, a warp's load of one channel meets a cache line for each channel of a pixel.
    lines = pooling.channels * min(problem.in_channels, WARP)
    is_scattered = builder.arrays["x"].is_channels_last and problem.in_channels % 4 == 0
    is_hidden = lines <= LINES_PER_ELEMENT * (geometry.taps + 2 * pooling.channels)
    yield is_hidden or not is_scattered, "fewer channels or more taps, where channels are last"
    yield pooling.fits(), "a window that fits shared memory"
    if "x" in builder.wanted:
        yield geometry.border in ("absent", "zeros"), "a border that repeats no input"
    if "logits" in builder.wanted:
        stack = (problem.batch, problem.heads, *geometry.window, *geometry.output)
        yield builder.arrays["grad_logits"].shape == stack, "logits for each output"


def plan(builder: Builder) -> None:
    pooling = _Pooling(builder)
    (pooling.forward if builder.is_forward else pooling.backward)()


class _Pooling:
    def __init__(self, builder: Builder) -> None:
        """It launches nothing."""
        self.builder, problem = builder, builder.problem
        self.geometry = problem.geometry.lifted()
        self.channels = problem.in_channels // problem.heads
        self.source = "logits" if problem.has_logits else "kernel"
        self.normalize = problem.has_logits and problem.options.normalize
        self.has_grad_launch = self.source in builder.wanted or (
            self.normalize and not builder.is_forward
        )
        self.softmaxes = ABSENT

    def fits(self) -> bool:
        channels = self.channels if self.has_grad_launch else min(self.channels, GROUP_CHANNELS)
        return self._block(channels, is_adjoint="x" in self.builder.wanted) is not None

    def _block(self, channels: int, is_adjoint: bool) -> Block | None:
        planes = channels + 1 + (is_adjoint and self.normalize)
        return blocks.choose(self.builder, self.geometry, planes, OCCUPANCIES, planes, True)

    def forward(self) -> None:
        self._pool("x", "y", self.geometry, is_adjoint=False)

    def backward(self) -> None:
        builder, problem = self.builder, self.builder.problem
        if self.normalize and "x" in builder.wanted:
            shape = (problem.batch, 2 * problem.heads, *self.geometry.output)
            self.softmaxes = builder.scratch("softmaxes", shape).view(3)
        if self.has_grad_launch:
            gradient = builder.view(f"grad_{self.source}")
            images = [builder.view(name).image() for name in ("x", "mask", "grad_y")]
            arguments = [*images, self.softmaxes.image(), gradient.stack()]
            self._launch("pool_given_taps_grad", self.geometry, self.channels, arguments)
        if "x" in builder.wanted:
            axes = [
                a._replace(input=a.output, output=a.input, pad=(a.window - 1) * a.dilation - a.pad)
                for a in self.geometry.axes
            ]
            self._pool("grad_y", "grad_x", Geometry(tuple(axes)), is_adjoint=True)

    def _pool(self, source: str, result: str, geometry: Geometry, is_adjoint: bool) -> None:
        view, channels = self.builder.view, blocks.group_channels(self.channels, GROUP_CHANNELS)
        images = [
            each.image() for each in (view(source), view("mask"), self.softmaxes, view(result))
        ]
        self._launch("pool_given_taps", geometry, channels, images, is_adjoint)

    def _launch(
        self,
        name: str,
        geometry: Geometry,
        channels: int,
        arguments: list[Argument],
        is_adjoint: bool = False,
    ) -> None:
        builder, block = self.builder, self._block(channels, is_adjoint)
        (scale,) = builder.numbers["weight"].values if builder.has("weight") else (1,)
        constants = {
            "FROM_LOGITS": builder.problem.has_logits,
            "NORMALIZE": self.normalize,
            "MASKED": builder.has("mask"),
            "ADJOINT": is_adjoint,
        }
        arguments = [(float(scale),), builder.view(self.source).stack(), *arguments]
        assert block
        blocks.launch(builder, name, block, geometry, channels, arguments, constants)


VARIANT = Variant(
    "pool_given_taps",
    ("pool",),
    needs,
    plan,
    samples=(
        Sample(
            "pool",
            {"x": (1, 3, 9, 35), "logits": (1, 1, 5, 5, 9, 35)},
            {"kernel_size": 5, "padding": "same", "normalize": True},
        ),
        Sample(
            "pool",
            {"x": (1, 2, 3, 6, 40), "kernel": (1, 1, 3, 2, 3, 3, 6, 40)},
            {"kernel_size": (3, 2, 3), "dilation": (1, 2, 33), "padding": "same"},
            ("float16",),
            channels_last=True,
        ),
    ),
)
