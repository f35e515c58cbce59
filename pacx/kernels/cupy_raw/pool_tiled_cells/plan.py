"""Tuned pooling over windows of cells, in two dimensions and at any ratio: CARAFE and its kin.

A K that is given, or that comes from logits alone, goes straight to registers. Any other is
stored by an adapt stage, a band at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import mul
from typing import NamedTuple

from pacx.affinity import Gaussian
from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.cells import CellBand
from pacx.kernels.cupy_raw.general_cells import plan as cells
from pacx.kernels.cupy_raw.general_cells.pool import CellPooling
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, NamedLayout, View
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import (
    ITEM_BYTES,
    VECTOR_BYTES,
    Argument,
    Constants,
    Triple,
    ceil_div,
)
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant, needs_float32
from pacx.kernels.cupy_raw.pool_tiled_cells import doubled

THREADS = 256
MAX_WINDOW = 11
MAX_K_REGISTERS = 100  # unless one output's taps are more
MAX_PHASES = 4  # along an axis, in the gradient of x: a team must lie within a warp
MAX_PATCH_VECTORS = 10 * THREADS  # a thread holds its share of the next step in registers
MIN_BLOCKS = 128  # below this, blocks share out the channels


def needs(builder: Builder) -> Needs:
    geometry = builder.problem.geometry
    yield cells.applies(builder), 'size, or the border "shift"'
    yield from needs_float32(builder, 75)
    yield builder.rank == 2, "two spatial axes"
    yield not builder.has("weight"), "no weight"
    yield all(axis.stride == axis.dilation == 1 for axis in geometry.axes), "no stride or dilation"
    yield max(geometry.window) <= MAX_WINDOW, f"a window of at most {MAX_WINDOW}"
    is_given = builder.problem.is_kernel_given
    yield is_given or TiledPooling(builder).from_logits, "a K in memory, or logits alone"


def plan(builder: Builder) -> None:
    pooling = TiledPooling(builder)
    if not pooling.from_logits:
        pooling.apply()
        return
    band, logits = CellBand.of(builder), builder.view("logits")
    if builder.is_forward:
        pooling.forward(band, logits)
        return
    pooling.grad_kernel(band, logits, builder.view("grad_logits"))
    pooling.grad_input(band, logits, builder.view("grad_x"), pooling.softmaxes())


class _Teams(NamedTuple):
    """The constants of `pool_tiled_cells_grad_input.cu`."""

    lanes: int
    phases: Triple
    inputs: Triple
    tile: Triple
    pitch: int
    patch_vectors: int

    @classmethod
    def of(cls, band: CellBand, lanes: int) -> _Teams:
        phases = tuple([1 << (homes.most_outputs - 1).bit_length() for homes in band.homes])
        lanes = lanes if prod(phases) <= 4 else 1  # or the patch would be mostly halo
        inputs = _span(band, phases)
        count = max(THREADS // lanes // prod(phases), 1) * prod(inputs)
        across = 1 << count.bit_length() // 2
        tile = (1, count // across, across)
        sides = zip(phases, tile, band.geometry.window, strict=True)
        _, rows, columns = (phase * (side + window - 1) for phase, side, window in sides)
        # Eight threads read two rows at once, in runs of so many pixels. They share no bank.
        run = 2 if phases[2] == inputs[2] == 2 else 4
        pitch = pictures.rounded_up(columns - run, 2 * run) + run if lanes == 1 else columns
        return cls(lanes, phases, inputs, tile, pitch, rows * pitch * lanes)

    def fit(self, builder: Builder) -> bool:
        room = builder.target.shared_bytes // (2 * VECTOR_BYTES)
        return max(self.phases) <= MAX_PHASES and self.patch_vectors <= min(room, MAX_PATCH_VECTORS)


def _span(band: CellBand, most: Sequence[int]) -> Triple:
    """Up to two by two pixels, within `most`, whose K a thread has registers for."""
    pixels = max(MAX_K_REGISTERS // band.geometry.taps, 1)
    across = min(most[2], pixels, 2)
    return (1, min(most[1], pixels // across, 2), across)


def _output_span(band: CellBand) -> Triple:
    return _span(band, [homes.most_outputs for homes in band.homes])


class TiledPooling(CellPooling):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        problem = builder.problem
        stack = (problem.batch, self.heads, *problem.geometry.window, *problem.geometry.output)
        self.from_logits = (
            problem.has_logits
            and not (problem.options.affinity or problem.masked or "output_mask" in builder.arrays)
            and problem.geometry.taps <= MAX_K_REGISTERS
            and (builder.is_forward or builder.arrays["logits"].shape == stack)
        )
        self.vector = VECTOR_BYTES // ITEM_BYTES[builder.stored]
        # What is at the outputs' size is what moves most bytes.
        large = builder.arrays["y" if builder.is_forward else "grad_y"]
        self.lanes = 4 if large.is_channels_last and self.channels > 2 * self.vector else 1

    def forward(self, band: CellBand, kernel: View) -> None:
        if doubled.suits_tensor_cores(self.builder):
            doubled.launch(self.builder)
            return
        y, across = self.builder.arrays["y"], band.homes[2]
        pairs = (
            _output_span(band)[2] == 2
            and across.run % (2 * across.rise) == 0
            and band.outputs.size[2] == y.shape[3]
            and y.strides[3] == 1
            and self.builder.aligned("y")
        )
        arguments = (*self.pictures("x", "mask"), kernel.stack(), *self.pictures("y"))
        constants = {
            "WHOLE_VECTORS": self._has_vectors(self.builder.arrays["x"], y),
            "PAIRS": pairs,
        }
        self._launch_spans("pool_tiled_cells", band, arguments, constants)

    def grad_kernel(self, band: CellBand, kernel: View, grad_kernel: View) -> None:
        softmaxes = self.softmaxes()
        if not grad_kernel.array and not softmaxes:
            return
        stacks = (kernel.stack(), grad_kernel.stack(), softmaxes or ABSENT.stack())
        arguments = (*self.pictures("x", "mask", "grad_y"), *stacks)
        arrays = self.builder.arrays
        constants = {"WHOLE_VECTORS": self._has_vectors(arrays["x"], arrays["grad_y"])}
        self._launch_spans("pool_tiled_cells_grad_kernel", band, arguments, constants)

    def grad_input(
        self, band: CellBand, kernel: View, grad_x: View, softmaxes: Argument | None = None
    ) -> None:
        builder, geometry = self.builder, self.builder.problem.geometry
        if not grad_x.array:
            return
        if doubled.suits_tensor_cores(builder):
            doubled.launch(builder)
            return
        teams = _Teams.of(band, self.lanes)
        is_deep = self.channels >= self.vector
        if not (is_deep and band.is_whole and geometry.border != "shift" and teams.fit(builder)):
            super().grad_input(band, kernel, grad_x, softmaxes)
            return
        constants: Constants = {
            "PHASES": teams.phases,
            "FULL_CELLS": tuple(map(mul, geometry.input, teams.phases[1:])) == geometry.output,
            "INPUTS": teams.inputs,
            "TILE": teams.tile,
            "OUTPUT_PITCH": teams.pitch,
        }

        def launch(result: NamedLayout, origin: Triple) -> None:
            view = result.view(2)._replace(origin=origin)
            stacks = (*kernel.stack(), *(softmaxes or ABSENT.stack()))
            self._launch(
                "pool_tiled_cells_grad_input",
                band,
                [*map(ceil_div, view.size, teams.tile)][1:],
                (*self.pictures("mask", "grad_y"), stacks, view.image()),
                {**constants, "WHOLE_VECTORS": self._has_vectors(result, builder.arrays["grad_y"])},
                teams.patch_vectors,
                teams.lanes,
            )

        if geometry.border in ("absent", "zeros"):
            launch(builder.arrays["grad_x"], (0, 0, 0))
            return
        with picture_tiles.folded_afterwards(builder, builder.arrays["grad_x"]) as padded:
            launch(padded, (0, *[-axis.pad for axis in geometry.axes]))

    def softmaxes(self) -> Argument | None:
        """The stack of each output's `Softmax`, if the gradient of `x` needs it."""
        problem = self.builder.problem
        if not (self.from_logits and "x" in self.builder.wanted):
            return None
        shape = (problem.batch, self.heads, *problem.geometry.output)
        return self.builder.scratch("softmaxes", shape, "float64").view(2).stack()  # two floats

    def _has_vectors(self, *arrays: NamedLayout) -> bool:
        accesses = {pictures.access(self.builder, array, heads=self.heads) for array in arrays}
        return accesses == {picture_tiles.INTERLEAVED}

    def _launch_spans(
        self, name: str, band: CellBand, arguments: tuple[Argument, ...], constants: Constants
    ) -> None:
        span, tile = _output_span(band), (1, 8, THREADS // 8 // self.lanes)
        parts, tiles = [], []
        for axis in (1, 2):
            homes, first = band.homes[axis], band.outputs.start[axis]
            count = homes.home(first + band.outputs.size[axis] - 1) - homes.home(first) + 1
            parts.append(ceil_div(homes.most_outputs, span[axis]))
            tiles.append(ceil_div(count * parts[-1], tile[axis]))
        is_light = prod(span) * band.geometry.taps <= 36 and self.channels <= 4
        # Widening at each read costs an instruction, and before, twice the shared memory read.
        is_widened = prod(span) == 4 and self.vector == 8 and self.channels > 4
        constants = {
            **constants,
            "SPAN": span,
            "TILE": tile,
            "NORMALIZE": self.from_logits and self.builder.problem.options.normalize,
            "WIDENED": is_widened,
            "BLOCKS": 2 if is_light else 1,
        }
        pixels = prod(n + window - 1 for n, window in zip(tile, band.geometry.window, strict=True))
        vectors, arguments = pixels * self.lanes * (1 + is_widened), (tuple(parts), *arguments)
        self._launch(name, band, tiles, arguments, constants, vectors, self.lanes)

    def _launch(
        self,
        name: str,
        band: CellBand,
        tiles: list[int],
        arguments: tuple[Argument, ...],
        constants: Constants,
        patch_vectors: int,
        lanes: int,
    ) -> None:
        blocks = band.batch * self.heads * prod(tiles)
        steps = ceil_div(self.channels, self.vector * lanes)
        sums_channels = name == "pool_tiled_cells_grad_kernel"
        share = steps if sums_channels else ceil_div(steps, ceil_div(MIN_BLOCKS, blocks))
        splits = ceil_div(steps, share)
        common = {"CHANNELS": self.channels, "LANES": lanes, "FROM_LOGITS": self.from_logits}
        self.builder.launch(
            name,
            blocks * splits,
            (band.argument(), (*tiles, splits, share, self.heads), *arguments),
            {**self.constants(band), **common, "WIDENED": False, **constants},
            2 * patch_vectors * VECTOR_BYTES,
            THREADS,
            Stored=self.builder.stored,
        )


_CARAFE = Sample(
    "pool",
    {"x": (1, 40, 9, 18), "kernel": (1, 1, 5, 5, 18, 36)},
    {"kernel_size": 5, "size": (18, 36)},
)
# It goes round the ring of `pool_doubled`.
_DEEP = _CARAFE._replace(
    shapes={"x": (1, 88, 5, 10), "kernel": (1, 1, 5, 5, 10, 20)},
    options={"kernel_size": 5, "size": (10, 20)},
    precisions=("bfloat16",),
)
_CONVEX = Sample(
    "pool",
    {"x": (2, 2, 3, 9), "logits": (2, 1, 3, 3, 24, 72)},
    {"kernel_size": 3, "size": (24, 72), "border": "zeros", "normalize": True},
)
_GUIDED = Sample(
    "pool",
    {"x": (1, 11, 5, 7), "guide": (1, 3, 5, 7), "center": (1, 3, 13, 23), "mask": (1, 1, 5, 7)},
    {
        "kernel_size": 3,
        "size": (13, 23),
        "border": "reflect",
        "affinity": Gaussian(1.0, 1.5),
        "normalize": True,
    },
    precisions=("float16",),
)
VARIANT = Variant(
    "pool_tiled_cells",
    ("pool",),
    needs,
    plan,
    (
        _CARAFE._replace(precisions=("float32",)),
        _CARAFE._replace(channels_last=True),
        _CONVEX,
        _GUIDED,
        _DEEP,
    ),
    takes_boxes=True,
)
