"""Compiles numba_cuda's launches to sm_90 machine code with no GPU, to count them."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from cuda.bindings import nvjitlink

from benchmarks.cache import cached
from benchmarks.cuda_machine import ONES
from benchmarks.cuda_offline import Planned
from benchmarks.machine_code.compiler import Compiled
from benchmarks.machine_code.interpreter import ARCHITECTURE, Region, Start
from pacx.kernels import scores
from pacx.kernels.numba_cuda.builder import Launch
from pacx.kernels.numba_cuda.compiler import cuda, options_of, unique_name
from pacx.kernels.numba_cuda.launch import replaced, signature, typed
from pacx.kernels.numba_cuda.schedule import schedule
from pacx.kernels.numba_cuda.views import Memory

COMPILERS = ("numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink")


def version() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in COMPILERS)


def without_memory(planned: Planned, tuned: bool) -> Iterator[tuple[str, Start, list[Region]]]:
    """Each launch of the call, to be counted. Arrays and scratch read as ones."""
    problem, layouts = planned.problem, {name: b.layout for name, b in planned.buffers.items()}
    calls = [(problem, layouts)]
    if problem.options.operator == "correlate":
        calls = [(step.problem, dict(step.layouts)) for step in scores.steps(problem, layouts)]
    for call in calls:
        for launch in _typical(schedule(*call, uses_patches=tuned).launches):
            regions = _regions(launch)
            forms, values = zip(*_parameters(typed(launch), regions), strict=True)
            parameters = struct.pack("".join(forms), *values)
            start = Start(compile_kernel(launch), (launch.blocks,), launch.threads, 0, parameters)
            yield launch.kernel.__name__, start, list(regions.values())


def _typical(launches: list[Launch]) -> list[Launch]:
    """Equal bands do nearly the same work, so the middle one's launches stand for all."""

    def kind(launch: Launch) -> tuple[Any, ...]:
        return launch.kernel, launch.blocks, *[(each.name, each.size) for each in _regions(launch)]

    alike = defaultdict(list)
    for launch in launches:
        alike[kind(launch)].append(launch)
    return [(same := alike[kind(launch)])[len(same) // 2] for launch in launches]


def _regions(launch: Launch) -> dict[Memory, Region]:
    memories: list[Memory] = []
    replaced(launch.arguments, Memory, memories.append)
    regions = {}
    for number, memory in enumerate(dict.fromkeys(memories), 1):
        item = np.dtype(memory.dtype).itemsize
        begin = (number << 40) + memory.first * item % 256  # as aligned as in an allocation
        regions[memory] = Region(begin, begin + memory.size * item, ONES.get(memory.dtype, 0))
    return regions


def _parameters(value: Any, regions: dict[Memory, Region]) -> Iterator[tuple[str, Any]]:
    """As Numba passes them: flat, and an array as two unused pointers, its size, its item's size,
    its address, its shape and its strides."""
    if isinstance(value, Memory):
        item = np.dtype(value.dtype).itemsize
        for field in (0, 0, value.size, item, regions[value].begin, value.size, item):
            yield "q", field
    elif isinstance(value, tuple):
        for each in value:
            yield from _parameters(each, regions)
    else:
        yield np.asarray(value).dtype.char, value


@contextmanager
def as_if_on(capability: tuple[int, int]) -> Iterator[None]:
    """A device function asks the driver for the card, even under `compile_ptx`."""
    card = SimpleNamespace(compute_capability=capability)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=card):
        yield


def compile_kernel(launch: Launch) -> Compiled:
    key = unique_name(launch.kernel, signature(launch), version())
    cubin, log = cached("linked", key, lambda: _link(_intermediate_code(launch)))

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Compiled(
        "",
        cubin,
        registers=largest(r"(?i)used (\d+) registers"),
        spilled_bytes=largest(r"(\d+) bytes spill"),
        stack_bytes=largest(r"(\d+) bytes stack frame"),
        static_shared_bytes=largest(r"(\d+) bytes smem"),
        log=log,
    )


def _intermediate_code(launch: Launch) -> bytes:
    capability = divmod(ARCHITECTURE, 10)
    with as_if_on(capability):
        options = {"device": False, "abi": "numba", "cc": capability, "output": "ltoir"}
        options |= options_of(launch.kernel)
        return bytes(cuda.compile(launch.kernel.py_func, signature(launch), **options)[0])


def _link(code: bytes) -> tuple[bytes, str]:
    """As numba-cuda does: by nvJitLink, which optimises the whole program."""
    link = nvjitlink.create(3, [f"-arch=sm_{ARCHITECTURE}", "-lto", "-Xptxas=-v"])
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        log = bytearray(nvjitlink.get_info_log_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
        nvjitlink.get_info_log(link, log)
    finally:
        nvjitlink.destroy(link)
    return bytes(cubin), log.decode()
