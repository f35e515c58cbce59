"""Collects the launches and the scratch of one stage, and holds its planner to the rules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from math import prod

from pacx.kernels.cupy_raw.plan.arguments import (
    ABSENT,
    NamedLayout,
    View,
    contiguous_strides,
    lift,
    pointer,
)
from pacx.kernels.cupy_raw.plan.schedule import (
    ITEM_BYTES,
    THREADS,
    VECTOR_BYTES,
    Argument,
    Constants,
    GpuTarget,
    Kernel,
    Launch,
    Schedule,
    ceil_div,
)
from pacx.kernels.stages import SCRATCH, Box, Stage
from pacx.spec.geometry import Shape

MAX_GRID_X, MAX_GRID_YZ = 2**31 - 1, 65_535
# Half the range of an int: kernels step past the end of an array before they compare.
MAX_32_BIT_SIZE = 2**30
# Blocks enough to fill a large GPU several times. It is no device's own number, so that the
# order of a sum, and so its bits, do not depend on the device.
BUSY_BLOCKS = 1024


class PlanError(RuntimeError):
    """A plan breaks a rule. If it is a variant's, the next variant is asked."""


class Builder:
    def __init__(
        self,
        stage: Stage,
        target: GpuTarget,
        misaligned: Collection[str] = (),
        room: int | None = None,
    ) -> None:
        """`room` is the most bytes of scratch, with those among the stage's own arrays."""
        self.stage, self.problem, self.target = stage, stage.problem, target
        self.arrays = {name: NamedLayout(*array) for name, array in stage.arrays.items()}
        self.rank = len(self.problem.geometry.axes)
        self.is_forward, self.real = stage.is_forward, stage.real
        self.wanted = {name[5:] for name in stage.results if name.startswith("grad_")}
        self.stored = self.arrays["y" if self.is_forward else "grad_y"].dtype
        self.numbers = {numbers.name: numbers for numbers in self.problem.options.numbers}
        self.variant = ""
        self._room = room
        self._misaligned = {
            name
            for role, array in self.arrays.items()
            if array.name in misaligned or array.address().offset % VECTOR_BYTES
            for name in (role, array.name)
        }
        self._largest = max(max(a.size, a.offset + a.span) for a in self.arrays.values())
        self._scratch = {a.name: a.bytes for a in self.arrays.values() if a.is_scratch}
        self._sums = {self.arrays[name].name for name in stage.adds}  # arrays to add to
        self._launches: list[Launch] = []

    @property
    def outputs(self) -> Box:
        """Those that the stage computes, over three axes."""
        start, size = self.stage.band or ((), self.problem.geometry.output)
        return Box(lift(start, 0), lift(size, 1))

    def take(self, variant: str, plan: Callable[[Builder], None]) -> None:
        """Has the stage planned, and checks that one kernel writes each result. Several may add
        to one that holds a sum or has been zeroed."""
        self.variant = variant
        plan(self)
        for role in self.stage.results:
            name = self.arrays[role].name
            writers = {launch.kernel.name for launch in self._launches if launch.is_given(name)}
            if not writers:
                raise PlanError(f"no launch writes {role}")
            if len(writers) > 1 and name not in self._sums:
                raise PlanError(f"{' and '.join(sorted(writers))} all write {role}")

    def has(self, *names: str) -> bool:
        """Whether the call has any of these, as an array or as numbers."""
        return any(name in self.arrays or name in self.numbers for name in names)

    def needs_index(self, largest: int) -> None:
        """Says that kernels reach this number with an `Index`, whatever the arrays' sizes."""
        self._largest = max(self._largest, largest)

    def aligned(self, *names: str) -> bool:
        """Whether each of these arrays that the call has starts at a multiple of 16 bytes."""
        return self._misaligned.isdisjoint(names)

    def view(self, name: str) -> View:
        return self.arrays[name].view(self.rank) if name in self.arrays else ABSENT

    def scratch(self, name: str, shape: Shape, dtype: str | None = None) -> NamedLayout:
        """A contiguous array. Launches run in order, so a name asked for again is reused."""
        array = NamedLayout(SCRATCH + name, shape, contiguous_strides(shape), dtype or self.real)
        self._scratch[array.name] = max(self._scratch.get(array.name, 0), array.bytes)
        if self._room is not None and sum(self._scratch.values()) > self._room:
            raise PlanError(f"it needs more than {self._room >> 20} MiB of scratch")
        return array

    def launch(
        self,
        name: str,
        blocks: int | tuple[int, ...],
        arguments: Iterable[Argument | int],
        constants: Constants | None = None,
        shared_bytes: int = 0,
        threads: int = THREADS,
        **types: str,
    ) -> None:
        """Adds a launch. `types` are those of `common.cuh` that are not Real."""
        aliases = dict.fromkeys(("Real", "Stored", "Result", "Operand"), self.real) | types
        ordered = tuple(sorted((constants or {}).items()))
        kernel = Kernel(name, tuple(aliases.items()), ordered, threads)
        if isinstance(blocks, int):
            rows = ceil_div(blocks, MAX_GRID_X)
            blocks = (ceil_div(blocks, rows), rows)
        if min(blocks) < 1 or blocks[0] > MAX_GRID_X or max(blocks[1:], default=1) > MAX_GRID_YZ:
            raise PlanError(f"{name} was planned with a grid of {blocks}, which CUDA refuses")
        if shared_bytes > self.target.shared_bytes:
            raise PlanError(
                f"{name} was planned with {shared_bytes} bytes of shared memory, and "
                f"sm_{self.target.capability} has {self.target.shared_bytes}"
            )
        structs = [(int(value),) if isinstance(value, int) else value for value in arguments]
        self._launches.append(Launch(kernel, blocks, shared_bytes, tuple(structs)))

    def put_numbers(self, name: str, values: tuple[float, ...]) -> NamedLayout:
        array = self.scratch(name, (len(values),))
        for start in range(0, len(values), THREADS):
            part = tuple(map(float, values[start : start + THREADS]))
            padded = part + (0.0,) * (THREADS - len(part))
            self.launch("put_numbers", 1, (padded, len(part), pointer(array, start)))
        return array

    def pooling_weight(self) -> NamedLayout | None:
        """`w`, which is written out for each tap if it came as one number."""
        if "weight" not in self.numbers:
            return self.arrays.get("weight")
        values = self.numbers["weight"].values
        return self.put_numbers("weight", values * (self.problem.geometry.taps // len(values)))

    def weight_or_scale(self) -> NamedLayout | float:
        """W or `w`, unless one number serves all taps."""
        values = self.numbers["weight"].values if "weight" in self.numbers else ()
        return float(values[0]) if len(values) == 1 else self.pooling_weight() or 1.0

    def zero(self, array: NamedLayout) -> None:
        _check_dense(array)
        blocks = ceil_div(array.size, 8 * THREADS)
        self.launch("zero", blocks, (pointer(array), array.size), Result=array.dtype)
        if array in self.arrays.values():
            self._sums.add(array.name)

    def from_zero(self, name: str) -> View:
        """A result, if it is wanted, that launches may add to."""
        if name in self.arrays and self.arrays[name].name not in self._sums:
            self.zero(self.arrays[name])
        return self.view(name)

    def total(
        self, table: NamedLayout, result: NamedLayout, pitch: int = 0, first: int = 0
    ) -> None:
        """Sums the table's rows into `result`, on top of any sum that is there.

        The table is read as rows of `pitch` elements, of which those from `first` are summed.
        """
        pitch = pitch or result.size
        source, rows = pointer(table, first), table.size // pitch
        width = _width(result.size)
        rows_at_once = 16 * THREADS // width
        splits = min(rows // rows_at_once, BUSY_BLOCKS // ceil_div(result.size, width))
        if splits > 1:
            sums = self.scratch("split sums", (splits, result.size))
            self._sum_rows(source, rows, pitch, sums, splits, add=False)
            source, rows, pitch = pointer(sums), splits, result.size
        self._sum_rows(source, rows, pitch, result, 1, add=result.name in self._sums)
        self._sums.add(result.name)

    def _sum_rows(
        self, table: Argument, rows: int, pitch: int, result: NamedLayout, splits: int, add: bool
    ) -> None:
        """Writes `result` as `splits` rows, each the sum of a share of the table's."""
        _check_dense(result)
        columns = result.size // splits
        width = _width(columns)
        tiles = min(ceil_div(columns, width), 16 * BUSY_BLOCKS)
        shape = (rows, pitch, columns, width, splits, tiles * width)
        blocks, arguments = splits * tiles, (table, *shape, pointer(result), add)
        shared_bytes = THREADS * ITEM_BYTES[self.real]
        self.launch("sum_rows", blocks, arguments, None, shared_bytes, Result=result.dtype)


def joined(parts: Sequence[Builder], reasons: tuple[str, ...] = ()) -> Schedule:
    """The stages in turn. Those that no variant names count with the first that has one."""
    variants = list(dict.fromkeys(part.variant for part in parts if part.variant)) or ["general"]
    launches = [
        launch._replace(variant=part.variant or variants[0])
        for part in parts
        for launch in part._launches
    ]
    scratch: dict[str, int] = {}
    for part in parts:
        scratch |= {name: max(size, scratch.get(name, 0)) for name, size in part._scratch.items()}

    sizes = [part._largest for part in parts]
    sizes += [launch.kernel.threads * prod(launch.grid) for launch in launches]
    sizes += [size // 2 for size in scratch.values()]  # the smallest element
    index = ("Index", "int32" if max(sizes, default=0) <= MAX_32_BIT_SIZE else "int64")
    typed = [
        launch._replace(kernel=launch.kernel._replace(types=(*launch.kernel.types, index)))
        for launch in launches
    ]
    return Schedule("+".join(variants), scratch, tuple(typed), reasons)


def _check_dense(array: NamedLayout) -> None:
    if array.span != array.size or min(array.strides, default=0) < 0:
        raise ValueError(f"{array.name} has strides {array.strides}, expected no gaps")


def _width(columns: int) -> int:
    return min(1 << (columns - 1).bit_length(), THREADS)
