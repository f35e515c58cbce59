"""The index map of windows of cells as `cells.cuh` takes it, for a box of the outputs."""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from pacx.kernels.cupy_raw.general.bands import Map
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARP, Argument, Constants, Triple, ceil_div
from pacx.kernels.stages import Box
from pacx.spec.geometry import BORDERS, Axis, Geometry


def window_constants(geometry: Geometry, rank: int) -> dict[str, int | Triple]:
    """Those of `cells.cuh` and `stack.cuh`, for a K that is not packed."""
    lifted = geometry.lifted()
    return {
        "WINDOW": lifted.window,
        "DILATION": tuple([axis.dilation for axis in lifted.axes]),
        "PACKING": (1, 1, 1),
        "RANK": rank,
        "BORDER": BORDERS.index(geometry.border),
    }


class Homes(NamedTuple):
    """Along an axis, the home of output `q` is `(q * rise + start) // run`."""

    rise: int
    start: int
    run: int

    @classmethod
    def of(cls, axis: Axis, cells: bool) -> Homes:
        if not cells:
            return cls(2 * axis.stride, 1, 2)
        common = gcd(axis.input, axis.output)
        return cls(2 * axis.input // common, axis.input // common, 2 * axis.output // common)

    def home(self, output: int) -> int:
        return (output * self.rise + self.start) // self.run

    @property
    def most_outputs(self) -> int:
        """Of one home."""
        return ceil_div(self.run, self.rise)


class CellBand(NamedTuple):
    """The outputs of a stage. K spans only these, and pictures span all."""

    geometry: Geometry  # lifted
    rank: int
    batch: int
    outputs: Box
    is_whole: bool

    @classmethod
    def of(cls, builder: Builder) -> CellBand:
        problem, geometry = builder.problem, builder.problem.geometry.lifted()
        band = cls(geometry, builder.rank, problem.batch, builder.outputs, not builder.stage.band)
        for axis, homes in zip(geometry.axes, band.homes, strict=True):
            builder.needs_index((axis.input + 1) * homes.run + homes.rise)
        return band

    @property
    def homes(self) -> list[Homes]:
        return [Homes.of(axis, self.geometry.cells) for axis in self.geometry.axes]

    @property
    def blocks(self) -> int:
        """With a thread for each output."""
        return ceil_div(self.batch * prod(self.outputs.size), THREADS)

    def constants(self) -> Constants:
        return window_constants(self.geometry, self.rank)

    def argument(self) -> Argument:
        """A `Cells`."""
        axes = zip(self.geometry.axes, self.homes, *self.outputs, strict=True)
        fields = [(axis.input, *homes, axis.pad, *span) for axis, homes, *span in axes]
        return (self.batch, *[field for axis in fields for field in axis])

    def reach(self, lanes: int = 1) -> tuple[Argument, int]:
        """A `Reach`, and the blocks that it takes. A whole call's holds every input."""
        firsts, counts = [], []
        for axis, homes, first, count in zip(
            self.geometry.axes, self.homes, *self.outputs, strict=True
        ):
            margin = axis.input if self.is_whole else (axis.window - 1) * axis.dilation
            firsts.append(max(homes.home(first) - margin, 0))
            counts.append(min(homes.home(first + count - 1) + margin + 1, axis.input) - firsts[-1])
        team = min(1 << (self.homes[-1].most_outputs - 1).bit_length(), WARP // lanes)
        return (*firsts, *counts, team), ceil_div(self.batch * prod(counts) * team * lanes, THREADS)

    def as_map(self) -> Map:
        """A map with the band's outputs and window, and no fractional tap."""
        sizes = zip(self.outputs.size, self.geometry.window, strict=True)
        return Map(
            tuple([Axis(n, n, window, 1, 1, 0) for n, window in sizes]), self.rank, self.batch
        )
