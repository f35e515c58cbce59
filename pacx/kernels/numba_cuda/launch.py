"""Runs a schedule on a GPU. No other part of this backend needs one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from pacx.kernels import driver
from pacx.kernels.contract import Buffer, Context
from pacx.kernels.numba_cuda import basic, centering
from pacx.kernels.numba_cuda.builder import Launch, Schedule
from pacx.kernels.numba_cuda.compiler import cuda, load_or_compile, typeof
from pacx.kernels.numba_cuda.views import Memory, memory
from pacx.kernels.shield import undisturbed
from pacx.kernels.stages import Array

_compiled: dict[tuple[Any, ...], Any] = {}


class Plan:
    """For one device."""

    def __init__(self, names: list[str], schedule: Schedule) -> None:
        self._names, self._schedule = names, schedule
        self._ready: list[Launch] = []

    def run(self, addresses: Sequence[int], context: Context) -> None:
        """Queues the launches on the context's stream. It waits for nothing."""
        self._ready = self._ready or [_ready(each, context) for each in self._schedule.launches]
        scratch = {
            name: context.allocate(shape, dtype)
            for name, (shape, _, dtype) in self._schedule.scratch.items()
        }
        places = dict(zip(self._names, addresses, strict=True))
        _run(self._ready, places | {name: each.address for name, each in scratch.items()}, context)


def copy(source: Buffer, target: Buffer, context: Context) -> None:
    """Converts between dtypes and strides, for Numba's arrays, which cannot."""
    _run_one(basic.copying(_array(source), _array(target)), context)


def fill(value: int, dense: Buffer, context: Context) -> None:
    _run_one(basic.filling(value, _array(dense)), context)


def find_nearest(values: Buffer, nearest: Buffer, context: Context) -> None:
    """See `centering`. Here and below, arrays are contiguous."""
    read, written = memory(_array(values)), memory(_array(nearest))
    arguments = (read, prod(values.shape[2:]), written, nearest.shape[2] // 2)
    _run_one(Launch.of(centering.find_nearest, written.size // 2, *arguments), context)


def subtract_offset(
    picture: Buffer, fine_steps: int, nearest: Buffer, result: Buffer, context: Context
) -> None:
    read, *others = [memory(_array(each)) for each in (picture, nearest, result)]
    arguments = (read, prod(picture.shape[2:]), np.dtype(picture.dtype).type(fine_steps), *others)
    _run_one(Launch.of(centering.subtract_offset, read.size, *arguments), context)


def _array(buffer: Buffer) -> Array:
    return Array(str(buffer.address), *buffer.layout)


def _run_one(launch: Launch, context: Context) -> None:
    """One whose arrays are named by their addresses."""
    addresses = {each.name: int(each.name) for each in launch.arguments if isinstance(each, Memory)}
    _run([_ready(launch, context)], addresses, context)


def replaced(value: Any, kind: type, new: Callable[[Any], Any]) -> Any:
    """A launch's arguments, with something new in place of each value of this type."""
    if type(value) is kind:
        return new(value)
    if isinstance(value, tuple) and type(value) is not Memory:
        items = [replaced(item, kind, new) for item in value]
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return value


def typed(launch: Launch) -> tuple[Any, ...]:
    """Its arguments, with integers of the launch's width."""
    arguments: tuple[Any, ...] = replaced(launch.arguments, int, launch.index)
    return arguments


def signature(launch: Launch) -> tuple[Any, ...]:
    examples = replaced(typed(launch), Memory, lambda memory: np.empty(2, memory.dtype))
    return tuple([typeof(argument) for argument in examples])


def _ready(launch: Launch, context: Context) -> Launch:
    """With its kernel compiled for the context's card."""
    dtypes: list[str] = []
    replaced(launch.arguments, Memory, lambda memory: dtypes.append(memory.dtype))
    card = driver.probe().cards[context.device.ordinal]
    key = (launch.kernel, launch.index, card, *dtypes)
    if key not in _compiled:
        with undisturbed(), driver.entered(context.device.ordinal):
            _compiled[key] = load_or_compile(launch.kernel, signature(launch), card)
    return launch._replace(kernel=_compiled[key], arguments=typed(launch))


def _run(launches: Iterable[Launch], addresses: Mapping[str, int], context: Context) -> None:
    @cache  # wrapping is slow, and launches share most arrays
    def as_array(memory: Memory) -> Any:
        dtype = np.dtype(memory.dtype)
        address = addresses[memory.name] + memory.first * dtype.itemsize
        interface = {"data": (address, False), "shape": (memory.size,), "typestr": dtype.str}
        return cuda.from_cuda_array_interface({"version": 3, **interface}, sync=False)

    with driver.entered(context.device.ordinal):
        queue = cuda.external_stream(context.stream)
        for kernel, blocks, threads, arguments, _ in launches:
            kernel[blocks, threads, queue](*replaced(arguments, Memory, as_array))
