"""Plans the launches that make the means of `guided_means.cuh`."""

from __future__ import annotations

from typing import NamedTuple

from pacx.kernels.cupy_raw.common import affinity
from pacx.kernels.cupy_raw.plan.arguments import View, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import Argument, Constants, ceil_div
from pacx.kernels.cupy_raw.pool_few_channels import blocks
from pacx.kernels.cupy_raw.pool_few_channels.blocks import Block, Occupancy
from pacx.kernels.stages import Box

MOST_PLANES = 28  # more would spill registers
OCCUPANCIES = (
    Occupancy(9, 128, 4, 0.97),
    Occupancy(9, 256, 2, 1.0),
    Occupancy(11, 128, 3, 1.03),
    Occupancy(MOST_PLANES, 128, 2, 1.12),
    Occupancy(MOST_PLANES, 256, 1, 1.2),
    Occupancy(MOST_PLANES, 128, 1, 1.8),
)
GROUP_CHANNELS = (24, 12, 8, 4)  # of x: a block takes at most one of these numbers
# Each group of a head's channels makes the weights anew. Beyond so many instructions more for each
# tap, it is cheaper to store K.
MOST_REPEATED = 48


class Grouping(NamedTuple):
    cost: float
    channels: int  # of x, that a block takes
    by_channel: bool
    block: Block


class Means:
    def __init__(self, builder: Builder) -> None:
        """It launches nothing."""
        self.builder, problem = builder, builder.problem
        self.geometry, self.affinity = problem.geometry.lifted(), affinity.Affinity(builder)
        self.guide_channels = problem.guide_channels // problem.heads
        self.channels = problem.in_channels // problem.heads
        self.weighing = 2 * self.guide_channels + 3  # instructions for a tap
        self.is_gaussian = problem.options.affinity == "gaussian"
        self.transposed = problem.geometry.transposed
        # Where the guide has the first output or, if transposed, the first input.
        sign = -1 if self.transposed else 1
        self.margins = tuple([sign * (a.middle * a.dilation - a.pad) for a in self.geometry.axes])

    def cheapest(self) -> Grouping | None:
        """For forward. No tuned kernel makes a transposed K, so that one is never stored."""
        sizes = [
            blocks.group_channels(self.channels, most)
            for most in GROUP_CHANNELS
            if self.transposed or (self.channels - 1) // most * self.weighing <= MOST_REPEATED
        ]
        return min(filter(None, map(self.grouping, sizes)), default=None)

    def grouping(self, channels: int) -> Grouping | None:
        builder, problem = self.builder, self.builder.problem
        may_lack_middle = problem.masked or self.transposed
        has_mask_plane = problem.options.normalize or may_lack_middle or not self.is_gaussian
        planes = self.guide_channels + channels + has_mask_plane
        is_last = builder.is_forward and all(builder.arrays[n].is_channels_last for n in "xy")
        by_channel = is_last and channels > 4 and problem.in_channels >= 8
        # A shifted sum's code takes registers, and with many channels is slow to compile.
        in_registers = planes + channels * may_lack_middle
        block = blocks.choose(builder, self.geometry, planes, OCCUPANCIES, in_registers, by_channel)
        if not block:
            return None
        cost = block.cost * ceil_div(self.channels, channels) * (self.weighing + channels)
        return Grouping(cost, channels, by_channel, block)

    def forward(self) -> None:
        results = [self.builder.view(name).image() for name in ("y", "output_mask")]
        self.launch("pool_few_channels", self.cheapest(), [self.sources(), *results], {})

    def launch(
        self, name: str, grouping: Grouping | None, arguments: list[Argument], constants: Constants
    ) -> None:
        assert grouping
        _, channels, by_channel, block = grouping
        constants = {**self.constants(), "BY_CHANNEL": by_channel, **constants}
        blocks.launch(self.builder, name, block, self.geometry, channels, arguments, constants)

    def at_inputs(self, guide: View) -> View:
        if not self.transposed:
            return guide
        sampled = guide.sampled(tuple([axis.up for axis in self.geometry.axes]), self.margins)
        return sampled.cropped(Box((0, 0, 0), self.geometry.input))

    def at_outputs(self, guide: View) -> View:
        return guide if self.transposed else guide.cropped(Box(self.margins, self.geometry.output))

    def sources(self, is_swapped: bool = False) -> Argument:
        """A `Sources`. Swapped, the neighbours and the centers change places."""
        builder, guide = self.builder, self.builder.view("guide")
        views = [self.at_inputs(guide), self.at_outputs(guide)][:: -1 if is_swapped else 1]
        x, weight = builder.view("x").image(), pointer(builder.arrays.get("weight"))
        return (*self.affinity.guide(*views).argument(), *x, *weight)

    def constants(self) -> Constants:
        return {
            **self.affinity.constants(),
            "GUIDE_CHANNELS": self.guide_channels,
            "ONE_SIGMA": affinity.has_moderate_sigma(self.builder),
            "MASKED": self.builder.problem.masked,
            "UPSAMPLES": self.transposed,
            "WEIGHTED": self.builder.has("weight"),
        }
