"""The sizes of `lattice.cuh` and `patch.cuh`: blocks, and their patches."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from pacx.kernels.cupy_raw.common.pictures import rounded_up
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, VECTOR_BYTES, WARP, Triple, ceil_div
from pacx.spec.geometry import Axis, Geometry, Shape

SECTOR_BYTES = 32
FRAGMENT_CHANNELS = 8
STRIP = 16  # pixels
LONGEST_RUN = 32
ITEM_COLUMNS = 8  # where several items lie side by side in a block
# A block should fit in a picture of ordinary size, however far its pixels are spread.
TALLEST, WIDEST = 128, 256
BY_ELEMENTS, BY_ROWS = 0, 1  # the other kinds of access are bytes of adjacent channels


class Lattice(NamedTuple):
    """A block of sites, and how the taps spread it. It knows no picture's size."""

    axes: tuple[Axis, ...]  # all three
    rank: int
    run: int = 1
    rows: int = 0
    columns: int = 0
    items: int = 1

    @classmethod
    def choices(cls, geometry: Geometry, shortest_run: int) -> Iterator[Lattice]:
        axes = tuple([axis._replace(input=0, output=0) for axis in geometry.lifted().axes])
        rank, (_, down, across) = len(geometry.axes), (axis.dilation for axis in axes)
        runs = [run for run in (4, 8, 16) if shortest_run <= run < across and across % run == 0]
        runs += [across] * (across <= LONGEST_RUN)
        for run, rows, columns in product(runs, (4, 8, 16), (32, 16, 64)):
            is_short = rows <= 8 or rows * down <= TALLEST
            if is_short and (columns == run or columns * across // run <= WIDEST or rank == 1):
                yield cls(axes, rank, run, rows, columns)
                if run == across and rows <= 8 and rank > 1:
                    yield cls(axes, rank, run, rows, columns, columns // ITEM_COLUMNS)

    @property
    def phases(self) -> int:
        """Of the rows."""
        return self.axes[1].up * self.axes[1].stride

    @property
    def sites(self) -> int:
        return self.rows * self.columns

    @property
    def taps(self) -> int:
        """Of one depth of the window."""
        return self.axes[1].window * self.axes[2].window

    @property
    def tap_rows(self) -> int:
        """The most that a phase has."""
        return ceil_div(self.axes[1].window, self.phases)

    def own(self, access: Access, of_y: bool = False) -> Patch:
        return self._patch(access, self.rows, self.columns // self.items, 0, of_y)

    def haloed(self, access: Access, of_y: bool = False) -> Patch:
        """The sites of x that one row phase reads, or those of y that read it."""
        across = self.axes[2]
        columns = self.columns // self.items + (shifts(across) - 1) * self.run
        first = -reach(across, across.window - 1) if of_y else reach(across, 0)
        return self._patch(access, self.rows + self.tap_rows - 1, columns, first, of_y)

    def _patch(self, access: Access, rows: int, columns: int, first: int, of_y: bool) -> Patch:
        factor = self.axes[2].up if of_y else self.axes[2].stride
        spacing, sites = self.axes[2].dilation // self.run, access.length // factor
        if access.kind == BY_ROWS:
            is_split = spacing > 1 and (self.run % sites or first % sites)
            if self.items > 1 or is_split or access.length % factor:
                access = access._replace(kind=BY_ELEMENTS)
            else:
                columns = rounded_up(first % sites + columns, sites)
        return Patch(access, self.items * rows, columns * factor, factor, spacing)

    def blocks(self, size: Shape) -> Shape:
        """The blocks that cover a batch of sites, `(N, slices, rows, columns)`."""
        residues, runs = self.axes[1].dilation, self.axes[2].dilation // self.run
        rows, spans = size[2], ceil_div(size[3], self.columns // self.items * runs)
        if self.rank == 1:
            rows, spans = spans, 1
        return *size[:2], ceil_div(rows, self.rows * residues) * residues, spans * runs

    def count(self, size: Shape) -> int:
        batch, *rest = self.blocks(size)
        return ceil_div(batch, self.items) * prod(rest)

    def constants(self) -> dict[str, int | Triple]:
        fields = ("window", "dilation", "pad", "up", "stride")
        return {
            **{name.upper(): tuple([getattr(a, name) for a in self.axes]) for name in fields},
            "RANK": self.rank,
            "COLUMN_RUN": self.run,
            "BLOCK_ROWS": self.rows,
            "BLOCK_COLUMNS": self.columns,
            "BLOCK_ITEMS": self.items,
        }


def reach(axis: Axis, tap: int) -> int:
    """From a site of y to the site of x that the tap reads."""
    return (tap * axis.dilation - axis.pad + axis.up - 1) // (axis.up * axis.stride)


def shifts(axis: Axis) -> int:
    """How many rows or columns of sites the taps of one site reach."""
    return (reach(axis, axis.window - 1) - reach(axis, 0)) // axis.dilation + 1


class Access(NamedTuple):
    """How a patch meets an array, and the bytes of an element."""

    kind: int = VECTOR_BYTES
    item: int = 4

    @classmethod
    def to(cls, builder: Builder, name: str, channels: int, by_rows: bool = True) -> Access:
        """A patch starts at a multiple of so many `channels`, or 8 on from there."""
        array = builder.arrays.get(name)
        if array is None:
            return cls()
        item = ITEM_BYTES[array.dtype]
        steps = [stride * (n > 1) for n, stride in zip(array.shape, array.strides, strict=True)]

        def divides(size: int, *counts: int) -> bool:
            return builder.aligned(name) and all(n * item % size == 0 for n in counts)

        if steps[1] == 1:
            sizes = [n for n in (16, 8, 4) if divides(n, channels, steps[0], *steps[2:])]
            return cls(max(sizes, default=item), item)
        has_rows = steps[-1] == 1 and divides(VECTOR_BYTES, array.shape[-1], *steps[:-1])
        return cls(BY_ROWS if by_rows and has_rows else BY_ELEMENTS, item)

    @property
    def length(self) -> int:
        """The elements in a vector."""
        return VECTOR_BYTES // self.item

    @property
    def is_async(self) -> bool:
        """Or else loads pass through registers."""
        return self.item == 4 or self.kind not in (BY_ELEMENTS, 2)

    def shortest_run(self, channels: int) -> int:
        """The fewest adjacent pixels that fill a sector."""
        return ceil_div(SECTOR_BYTES, self.item * (channels if self.kind > BY_ROWS else 1))


class Work(NamedTuple):
    """An estimate of what a block asks of a multiprocessor."""

    products: float = 0  # mma of m16n8k16
    wavefronts: float = 0  # of L1 and shared memory
    instructions: float = 0
    l2_bytes: float = 0
    waits: float = 0  # for memory, by the whole block

    def plus(self, *others: Work) -> Work:
        return Work(*map(sum, zip(self, *others, strict=True)))

    def times(self, count: float) -> Work:
        return Work(*[count * amount for amount in self])


class Patch(NamedTuple):
    access: Access
    rows: int  # of all items
    columns: int  # of pixels
    phases: int
    spacing: int  # how many times their own width the columns span

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    def plane_bytes(self, vectors: int) -> int:
        """Of one vector, where there are at most so many."""
        pixels, phases = self.pixels, self.phases
        if self.access.kind == BY_ROWS:
            shares = ceil_div(pixels, WARP * self.access.length)
            pixels = shares * rounded_up(ceil_div(pixels, shares), WARP)
        skew = 64 if vectors * phases <= 2 else 32 if vectors * phases <= 4 else 16
        phase = rounded_up(pixels // phases, 8) + ceil_div(8, phases) % 8
        return phases * phase * VECTOR_BYTES + skew

    def bytes(self, vectors: int) -> int:
        return vectors * self.plane_bytes(vectors)

    def moving(self, vectors: int, is_load: bool = True) -> Work:
        """Between global and shared memory."""
        (kind, item), length, columns = self.access, self.access.length, self.columns
        if kind <= BY_ROWS and columns % STRIP + (kind == BY_ROWS) * (columns // self.phases % 32):
            columns = rounded_up(columns, SECTOR_BYTES // item) + SECTOR_BYTES // item // 2
        lines = max(self.spacing * item / 4, 1)  # that a warp's elements touch
        wavefronts: float
        if kind > BY_ROWS:
            wavefronts, instructions = {2: (20, 40), 4: (8, 16), 8: (7, 8), 16: (6, 4)}[kind]
        elif kind == BY_ROWS and is_load:
            wavefronts, instructions = 13, 12
        elif item == 4 and is_load:
            wavefronts, instructions = 16, 20
        else:
            wavefronts, instructions = (lines + 0.5) * length + 4, 4 * length
        warp_vectors = self.pixels * vectors / WARP
        return Work(
            wavefronts=warp_vectors * wavefronts,
            instructions=warp_vectors * instructions,
            l2_bytes=self.rows * columns * vectors * VECTOR_BYTES,
            waits=0 if self.access.is_async or not is_load else warp_vectors / 32,
        )
