"""What every method has to say."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from math import gcd, prod
from typing import Any, Generic, TypeVar

from pacx.kernels.numba_cpu.affinity import AFFINITIES, exponential
from pacx.kernels.numba_cpu.affinity.base import Routines
from pacx.kernels.numba_cpu.job import Guided, Image, Parameter
from pacx.kernels.numba_cpu.planning.blocking import Block, Cost
from pacx.kernels.numba_cpu.planning.images import Way
from pacx.kernels.numba_cpu.planning.program import Program, Region
from pacx.kernels.numba_cpu.target import CACHE_LINE, register_lanes, tile_lanes
from pacx.kernels.stages import Array
from pacx.spec.operands import operand
from pacx.spec.problem import Problem

SPAN_CYCLES, BLOCK_CYCLES = 30, 2000

Job = TypeVar("Job", bound=Guided)


class Method(ABC, Generic[Job]):
    """One way to compute a block. It fills in the part of its record that is its own."""

    record: type[Job]
    chunk = 1  # channels of x in the planes at once
    heads = 1  # whose K is held at once
    prefetches = True
    center_in_guide = False  # a center that is no fixed tap is read as an image of its own
    unread: tuple[str, ...] = ()  # the call's images that its results do not depend on

    def __init__(self, problem: Problem, arrays: Mapping[str, Array], itemsize: int) -> None:
        self.problem, self.arrays, self.itemsize = problem, arrays, itemsize
        self.job = self.record()
        self.lanes, self.register = tile_lanes(itemsize), register_lanes(itemsize)
        self.affinity = AFFINITIES[kind] if (kind := problem.options.affinity) else None
        self.backward = "y" not in arrays
        self.wants_kernel = "grad_kernel" in arrays or any(
            name.startswith("grad_") and operand(name).shapes_kernel for name in arrays
        )
        self.guides = problem.guide_channels  # in planes
        self.taps = phase_taps(problem)
        self.spare = self.lanes  # elements after a plane's last, which kernels may reach into

    @staticmethod
    @abstractmethod
    def serves(problem: Problem, operands: Collection[str]) -> bool: ...

    @abstractmethod
    def cost(self, block: Block) -> Cost: ...

    @abstractmethod
    def routines(self) -> Routines:
        """Only these are compiled, and those that they call by name."""

    @abstractmethod
    def planes(self) -> dict[str, int]:
        """The elements of scratch for each of these fields, in this order."""

    @abstractmethod
    def describe(self, block: Block, program: Program, scratch: Region) -> None:
        """Fills in the rest, once the planes are laid out."""

    @abstractmethod
    def first_reads(self) -> dict[str, int]:
        """How many channels of each image a block starts by reading."""

    def marks(self) -> dict[str, str]:
        """The images that are one on some spans, and those spans."""
        return {}

    def parameters(self) -> dict[str, Parameter]:
        """Those in its record, by the names of their arrays."""
        return {}

    def way(self, name: str) -> Way:
        if name in ("grad_x", "grad_guide"):
            return "add"
        return "write" if name in ("y", "grad_kernel", "grad_center", "grad_logits") else "read"

    def spans(self, name: str) -> str:
        """The field that lists the pixels of an image."""
        name = name.removeprefix("grad_")
        return {"x": "x_spans", "mask": "x_spans", "guide": "guide_spans"}.get(name, "output_spans")

    def has_channels_in_lanes(self, name: str) -> bool:
        return False

    def uses_in_place(self, name: str, image: Image) -> bool:
        """Whether such an image needs no mover."""
        return False

    def pitch(self, size: int) -> int:
        """An odd number of cache lines, so that planes do not compete for the same cache sets."""
        line = CACHE_LINE // self.itemsize
        return (-(-int(size) // line) | 1) * line

    def copying(self, block: Block, planes: float) -> Any:
        rows = block.lengths[0] * block.lengths[1]
        return planes * (block.box_size * self.itemsize / 16 + rows * SPAN_CYCLES)


def phase_taps(problem: Problem) -> int:
    """The most taps that an output has."""
    if problem.options.operator == "kernel":
        return problem.geometry.taps
    axes = problem.geometry.axes
    return prod(-(-a.window // (a.up // gcd(a.up, a.dilation))) for a in axes)


def is_stencil(problem: Problem) -> bool:
    return not exponential.has_moving_offsets(problem)
