"""Questions about the CPU backend beyond its rivals. Each gives rows with a value and a limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter, sleep
from typing import Any, NamedTuple

import torch

from pacx.bench.first_call import time_first_call
from pacx.bench.measure import Step, peak_bytes, time_in_turns
from pacx.bench.rivals import Contender, Contest, Setting
from pacx.bench.workloads import MODES, Workload


class Row(NamedTuple):
    question: str
    case: str
    value: float | None
    limit: float | None
    at_least: bool = False


def _checked(workload: Workload, setting: Setting, layout: str = "contiguous") -> Contest:
    contest = Contest(workload, setting, layout)
    contest.check_pacx(whole_bytes=0)
    return contest


def _time_ratios(over: Contender, under: Contender, repeats: int) -> Iterator[tuple[str, float]]:
    """For each mode, the first's time over the second's."""
    for mode in MODES:
        steps = {"over": getattr(over, mode), "under": getattr(under, mode)}
        timings = time_in_turns(steps, repeats)
        yield mode, timings["over"]["median"] / timings["under"]["median"]


def _on_threads(count: int, step: Step) -> Any:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return step()
    finally:
        torch.set_num_threads(before)


def two_threads(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    """The plain convolution runs in the same rounds, to show whether the cores were free."""
    contest = _checked(workload, setting)
    contenders = {"pacx": contest.pacx, "plain": contest.rival("plain")}
    for mode in MODES:
        steps = {
            (name, count): partial(_on_threads, count, getattr(contender, mode))
            for name, contender in contenders.items()
            for count in (1, 2)
        }
        timings, case = time_in_turns(steps, repeats), f"{workload.name} {mode}"
        ours, plain = (timings[n, 1]["median"] / timings[n, 2]["median"] for n in contenders)
        yield Row("Speed on two threads", case, ours, None, True)
        yield Row("Gain from a second thread, over plain's", case, ours / plain, 1, True)


def between_layers(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    """The layer's own time right after a torch operation, whose threads are still spinning."""
    contest = _checked(workload, setting)
    other = torch.nn.Conv2d(16, 16, 3, padding=1).requires_grad_(False)
    picture = torch.randn(1, 16, 128, 128)

    def after(prelude: Step) -> float:
        prelude()
        began = perf_counter()
        contest.pacx.forward()
        return perf_counter() - began

    def alone() -> None:
        sleep(0.1)
        contest.pacx.forward()

    def measure() -> float:
        pairs = [(after(partial(other, picture)), after(alone)) for _ in range(repeats)]
        beside, apart = torch.tensor(pairs).median(0).values
        return float(beside / apart)

    ratio = _on_threads(2, measure)
    yield Row("Time after a torch layer, on two threads", workload.name, ratio, 1.1)


def awkward_sizes(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    space = workload.size[1:]
    shrink = 4 if workload.rank == 2 else 2
    small = [max(n // shrink, workload.window) for n in space]
    variants = {
        "one pixel less": workload._replace(size=(1, *[n - 1 for n in space])),
        "one channel more": workload._replace(channels=workload.channels + workload.heads),
        "batch of 16": workload._replace(size=(16, *small)),
    }
    usual = _checked(workload, setting).pacx
    for name, variant in variants.items():
        for mode, ratio in _time_ratios(_checked(variant, setting).pacx, usual, repeats):
            per_product = ratio * workload.products / variant.products
            yield Row(f"Time per product, {name}", f"{workload.name} {mode}", per_product, 1.3)
    other = _checked(workload, setting, "channels_last").pacx
    for mode, ratio in _time_ratios(other, usual, repeats):
        slower = max(ratio, 1 / ratio)
        yield Row("Time in the slower layout", f"{workload.name} {mode}", slower, 1.3)


def ten_times_the_pixels(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    *rest, height, width = workload.size
    small = _checked(workload, setting).pacx
    large = _checked(workload._replace(size=(*rest, 5 * height // 2, 4 * width)), setting).pacx
    for mode, ratio in _time_ratios(large, small, repeats):
        yield Row("Time for ten times the pixels", f"{workload.name} {mode}", ratio, 12)
        more, less = peak_bytes(getattr(large, mode)), peak_bytes(getattr(small, mode))
        growth = more / less if more and less else None
        yield Row("Memory for ten times the pixels", f"{workload.name} {mode}", growth, 12)


def underflow(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    """Raw colours with `sigma=1`. Noise of a few levels puts the most affinities near 1e-40."""
    if workload.has_cells:
        return
    usual, raw = _checked(workload, setting), Contest(workload, setting)
    with torch.no_grad():
        raw.images["guide"].mul_(10).add_(128).round_().clamp_(0, 255)
    raw.check_pacx(whole_bytes=0)
    for mode, ratio in _time_ratios(raw.pacx, usual.pacx, repeats):
        yield Row("Time with a guide that underflows", f"{workload.name} {mode}", ratio, 1.1)


def memory(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    if workload.has_cells:
        pacx = _checked(workload, setting).pacx
        peak, results = peak_bytes(pacx.train), sum(t.nbytes for t in pacx.train())
        beyond = None if peak is None else max(0, peak - 1.25 * results) / 1e6
        yield Row("MB that training needs beyond 1.25 times its results", workload.name, beyond, 64)
    large = {
        "bilateral": workload._replace(window=15, size=(1, 1080, 1920)),
        "upsample": workload._replace(size=(1, 540, 960)),
        "attend": workload._replace(size=(1, 64, 64)),
    }.get(workload.name)
    if large:
        contest = _checked(large, setting)
        peak = peak_bytes(contest.pacx.forward)
        beyond = None if peak is None else max(0, peak - contest.grad_y.nbytes) / 1e6
        case = f"{large.name}, window {large.window}, from {large.size[1]} x {large.size[2]}"
        yield Row("MB that forward needs beyond its output", case, beyond, 64)


_FIRST_CALL_SETUP = """
from pacx.bench.rivals import Contender, Contest, Setting
from pacx.bench.workloads import every_workload
pacx = Contest(every_workload()[{name!r}], {setting!r}).pacx
"""


def first_call(workload: Workload, setting: Setting, repeats: int) -> Iterator[Row]:
    name = workload.name
    setup = _FIRST_CALL_SETUP.format(name=name, setting=setting)
    start, (forward, train), warm = time_first_call(setup, ["pacx.forward()", "pacx.train()"])
    yield Row("Seconds for Numba's own start", name, start, None)
    yield Row("The first call over that, with an empty cache", name, forward / start, 4)
    yield Row("The same up to the end of the first train step", name, train / start, 7)
    yield Row("Seconds for the first call, with a filled cache", name, warm, 1.5)


STUDIES: dict[str, Callable[[Workload, Setting, int], Iterator[Row]]] = {
    "threads": two_threads,
    "between-layers": between_layers,
    "awkward": awkward_sizes,
    "scaling": ten_times_the_pixels,
    "underflow": underflow,
    "memory": memory,
    "first-call": first_call,
}
