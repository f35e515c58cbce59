"""A call as data: records, the memory that they point to, and the steps that run on them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, get_type_hints

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pacx.kernels.contract import Layouts, contiguous_strides
from pacx.kernels.numba_cpu.jit import Routine, compiled
from pacx.kernels.numba_cpu.ops import steps
from pacx.kernels.numba_cpu.simd.records import Record, word_count, word_offset
from pacx.kernels.numba_cpu.target import CACHE_LINE
from pacx.kernels.stages import Array
from pacx.spec.geometry import Shape

THREADED_CYCLES = 400_000  # less work than this is not worth waking a thread for
PAUSE_CYCLES = 50_000_000  # Python gets to see a Ctrl-C about this often
BYTES_PER_CYCLE = 6  # of a pass over memory

# What an address may count from, other than one of the call's arrays, which go by their index.
ABSOLUTE, SCRATCH, SHARED, RECORDS = range(-4, 0)


def round_up(size: Any, multiple: Any) -> Any:
    return -(-size // multiple) * multiple


def itemsize_of(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


class Address(NamedTuple):
    base: int
    offset: int = 0  # in bytes


class Region:
    """Hands out memory that starts at `base`, each piece on a cache line of its own."""

    def __init__(self, base: int, size: int = 0) -> None:
        self.base, self.size = base, round_up(size, CACHE_LINE)

    def take(self, size: int) -> Address:
        start, self.size = self.size, self.size + round_up(int(size), CACHE_LINE)
        return Address(self.base, start)

    def take_records(self, record: type[Any], count: int) -> Address:
        return self.take(8 * word_count(record) * count)


class PlannedStep(NamedTuple):
    routine: int
    subject: Address
    items: int
    item_cycles: float
    is_threaded: bool
    slots: int  # the fixed number of shares that the items are cut into; 0 if any will do
    is_coarse: bool  # each share has a cost of its own, so a thread should get only one


class Program:
    def __init__(self, dtype: str, layouts: Layouts, scratch: Layouts) -> None:
        self.dtype, self.itemsize = dtype, itemsize_of(dtype)  # the working one
        self.shared = Region(SHARED)  # what all threads see; it starts uninitialised
        self.scratch_bytes = 0  # what each thread has to itself
        self.steps: list[PlannedStep] = []
        self.records: list[Record] = []
        self.tables: list[NDArray[Any]] = []  # the records hold only their addresses
        self.result_bytes: dict[int, int] = {}  # by the array's index
        self._starts = {name: Address(index) for index, name in enumerate(layouts)}
        for name, (shape, _, stored) in scratch.items():
            self._starts[name] = self.shared.take(prod(shape) * itemsize_of(stored))

    def routine(self, routine: Routine, dtype: str = "") -> int:
        """Its address. One that reads or writes an image is compiled for that image's dtype."""
        return int(compiled(routine, dtype or self.dtype).address)

    def address(self, array: Array) -> Address:
        base, start = self._starts[array.name]
        return Address(base, start + array.offset * itemsize_of(array.dtype))

    def field(self, record: Address, owner: Record, name: str) -> Address:
        """Where a field of a placed record will lie."""
        return record._replace(offset=record.offset + 8 * word_offset(owner, name))

    def place(self, *records: Record) -> Address:
        """Where the records will lie, side by side. They may still be changed."""
        start = 8 * sum(word_count(type(record)) for record in self.records)
        self.records += records
        return Address(RECORDS, start)

    @property
    def record_bytes(self) -> int:
        return int(round_up(self.place().offset, CACHE_LINE))

    def constant(self, values: ArrayLike, dtype: str = "int64") -> Address:
        with np.errstate(all="ignore"):
            self.tables.append(np.ascontiguousarray(values, dtype))
        return Address(ABSOLUTE, self.tables[-1].ctypes.data)

    def table(self, record: type[Record], **columns: ArrayLike) -> Address:
        """Constant records of integers, given field by field."""
        ordered = np.broadcast_arrays(*(columns[name] for name in get_type_hints(record)))
        return self.constant(np.stack(ordered, axis=-1))

    def reals(self, count: int) -> Address:
        return self.shared.take(count * self.itemsize)

    def _named(self, start: Address, shape: Shape, strides: Shape) -> Array:
        name = f"the program's array {len(self._starts)}"
        self._starts[name] = start
        return Array(name, shape, strides, self.dtype)

    def constant_array(self, values: Sequence[float], shape: Shape) -> Array:
        """One value stands for all."""
        strides = contiguous_strides(shape) if len(values) > 1 else (0,) * len(shape)
        return self._named(self.constant(values, self.dtype), shape, strides)

    def temporary(self, shape: Shape) -> Array:
        return self._named(self.reals(prod(shape)), shape, contiguous_strides(shape))

    def temporary_like(self, dense: Array, copies: int = 1) -> Array:
        """The first of so many, end to end, of the working dtype."""
        return self._named(self.reals(copies * dense.size), dense.shape, dense.strides)

    def add_step(
        self,
        routine: Routine,
        subject: Address,
        items: int = 1,
        item_cycles: float = 1,
        *,
        dtype: str = "",
        is_threaded: bool | None = None,
        slots: int = 0,
        is_coarse: bool = False,
    ) -> None:
        if is_threaded is None:
            is_threaded = items * item_cycles > THREADED_CYCLES
        address = self.routine(routine, dtype)
        step = PlannedStep(address, subject, items, item_cycles, is_threaded, slots, is_coarse)
        self.steps.append(step)

    def clear_bytes(self, start: Address, count: int) -> None:
        subject = self.place(steps.Bytes(address=start))
        self.add_step(steps.clear, subject, count, 1 / BYTES_PER_CYCLE)

    def clear(self, dense: Array, copies: int = 1) -> None:
        self.clear_bytes(self.address(dense), copies * dense.size * itemsize_of(dense.dtype))

    def add_copies(self, total: Array, first: Array, count: int) -> None:
        """Fills a dense array with the sum of so many like it. They are overwritten."""
        places = {"total": self.address(total), "copies": self.address(first)}
        subject = self.place(steps.Copies(count=count, size=total.size, **places))
        cycles = (count + 1) * self.itemsize / BYTES_PER_CYCLE
        self.add_step(steps.add_copies, subject, total.size, cycles, dtype=total.dtype)
