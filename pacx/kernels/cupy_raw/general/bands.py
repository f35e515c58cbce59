"""The index map as the general kernels take it, for the band of outputs that a stage computes."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from pacx.kernels.cupy_raw.plan.arguments import lift
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import Argument, Constants, Triple, ceil_div
from pacx.kernels.lowering import tap_step
from pacx.kernels.stages import Box
from pacx.spec.geometry import Axis, Geometry


def tap_hop(axis: Axis) -> int:
    """How far apart the sources of one position's whole taps are."""
    return tap_step(axis) * axis.dilation // axis.up


def phase_taps(axis: Axis) -> int:
    """The most whole taps that a position has."""
    return ceil_div(axis.window, tap_step(axis))


class Map(NamedTuple):
    """The map of `phase.cuh`: each axis's `output` counts the positions that a kernel writes,
    and `input` those that it reads."""

    axes: tuple[Axis, ...]  # three
    rank: int
    batch: int
    packing: Triple = (1, 1, 1)  # of the taps of K
    is_adjoint: bool = False

    def adjoint(self) -> Map:
        """From each input, and each tap counted backwards, to the output that reads it."""
        axes = [
            Axis(a.output, a.input, a.window, a.up, a.dilation, pad, a.stride)
            for a in self.axes
            for pad in [a.dilation * (a.window - 1) - a.pad]
        ]
        return self._replace(axes=tuple(axes), is_adjoint=True)

    @property
    def own(self) -> Triple:
        return tuple([axis.output for axis in self.axes])

    @property
    def window(self) -> Triple:
        return tuple([axis.window for axis in self.axes])

    @property
    def up(self) -> Triple:
        return tuple([axis.up for axis in self.axes])

    def constants(self) -> Constants:
        return {
            "WINDOW": self.window,
            "STRIDE": tuple([axis.stride for axis in self.axes]),
            "DILATION": tuple([axis.dilation for axis in self.axes]),
            "RANK": self.rank,
            "UP": self.up,
            "STEP": tuple(map(tap_step, self.axes)),
            "HOP": tuple(map(tap_hop, self.axes)),
            "PACKING": self.packing,
            "ADJOINT": self.is_adjoint,
        }

    def cover(self, spacing: Triple, tile: Triple) -> Cover:
        """Tiles of positions that are `spacing` apart, enough to hold every own position."""
        residues = tuple(map(min, spacing, self.own))
        tiles = tuple(map(ceil_div, map(ceil_div, self.own, spacing), tile))
        sources, pads = [axis.input for axis in self.axes], [axis.pad for axis in self.axes]
        extent = (self.batch, *self.own, *sources, *pads, *residues, *tiles)
        return Cover(extent, prod(residues), self.batch * prod(tiles))


class Cover(NamedTuple):
    extent: Argument
    phases: int
    tiles: int  # of each phase, in the whole batch


class Band(NamedTuple):
    """Some of the outputs, the inputs that they read, and the map between the two."""

    map: Map
    outputs: Box
    inputs: Box

    @classmethod
    def of(cls, builder: Builder, geometry: Geometry) -> Band:
        axes, outputs = geometry.lifted().axes, builder.outputs
        firsts: Triple = (0, 0, 0)
        if builder.stage.band:
            firsts, axes = zip(*map(_cropped, axes, *outputs), strict=True)
        mapping = Map(axes, builder.rank, builder.problem.batch, lift(builder.stage.packing, 1))
        return cls(mapping, outputs, Box(firsts, tuple([axis.input for axis in axes])))


def _cropped(axis: Axis, start: int, length: int) -> tuple[int, Axis]:
    """The first input that these outputs read, and the axis between just those."""
    pad = axis.pad - start * axis.stride
    last = ((length - 1) * axis.stride + (axis.window - 1) * axis.dilation - pad) // axis.up
    first = min(max(ceil_div(-pad, axis.up), 0), axis.input - 1)
    count = max(min(last + 1, axis.input) - first, 1)
    return first, axis._replace(input=count, output=length, pad=pad + first * axis.up)
