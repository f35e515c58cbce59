"""One whole run of the benchmark."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import product

import torch

from pacx import kernels
from pacx.bench.measure import Timing, keeping_memory, machine_peaks, peak_bytes, time_in_turns
from pacx.bench.report import FORMAT_VERSION, Report, describe_machine
from pacx.bench.rivals import Contender, Contest, Setting, UnavailableError
from pacx.bench.studies import STUDIES
from pacx.bench.workloads import LAYOUTS, MODES, Workload, every_workload
from pacx.kernels.contract import CPU, Device
from pacx.settings import chosen_backend


def run(
    names: Sequence[str],
    rivals: Sequence[str],
    studies: Sequence[str],
    setting: Setting,
    threads: int,
    repeats: int,
    progress: Callable[[str], None],
) -> Iterator[Report]:
    """Gives the report so far after each workload and each study, so that it can be saved."""
    device = CPU if setting.device == "cpu" else Device("cuda")
    backend = chosen_backend(setting.backend) or kernels.DEFAULTS[device.kind]
    kernels.select(backend, device)
    machine, workloads = describe_machine(), [every_workload()[name] for name in names]
    if device != CPU:
        if studies:
            raise ValueError("--studies measure the CPU backend, expected --device cpu")
        if not torch.cuda.is_available():
            raise RuntimeError("--device cuda needs a PyTorch that was built for CUDA")
        machine["gpu"] = torch.cuda.get_device_name()
        progress("compiling")
        _compile_side_by_side(workloads, setting)
        workloads = [workload._replace(size=workload.gpu_size) for workload in workloads]
        torch.backends.cudnn.benchmark = True

    torch.set_num_threads(threads)
    progress("measuring the machine's peaks")
    flops, bandwidth = machine_peaks(setting.device, getattr(torch, setting.dtype))
    with keeping_memory() as kept:
        report: Report = {
            "format_version": FORMAT_VERSION,
            "date": date.today().isoformat(),
            "machine": machine,
            "settings": setting._asdict()
            | {"backend": backend, "threads": threads, "repeats": repeats},
            "compared": {"layouts": list(LAYOUTS), "fresh_pages": device == CPU and not kept},
            "peaks": {"flops_per_second": flops, "bytes_per_second": bandwidth},
            "workloads": [],
            "studies": [],
        }
        for workload in workloads:
            report["workloads"].append(_compare(workload, setting, rivals, repeats, progress))
            yield report
        for study, workload in product(studies, workloads):
            if workload.name != "tiny":  # which measures only the cost of a call
                progress(f"{workload.name}: {study}")
                rows = STUDIES[study](workload, setting, repeats)
                report["studies"] += [row._asdict() for row in rows]
                yield report


def _compare(
    workload: Workload,
    setting: Setting,
    rivals: Sequence[str],
    repeats: int,
    progress: Callable[[str], None],
) -> Report:
    """One entry of the report's `workloads`. Each contender counts with its faster layout."""
    contenders: dict[tuple[str, str], Contender] = {}
    results: dict[str, Report] = {"pacx": {}}
    torch.compiler.reset()
    for layout in LAYOUTS:
        progress(f"{workload.name}, {layout}: checking pacx")
        contest = Contest(workload, setting, layout)
        contest.check_pacx()
        contenders["pacx", layout] = contest.pacx
        for name in rivals:
            try:
                if rival := contest.rival(name):
                    progress(f"{workload.name}, {layout}: checked {name}")
                    contenders[name, layout], results[name] = rival, {}
            except UnavailableError as reason:
                results.setdefault(name, {"unavailable": str(reason)})
                if reason.__cause__:
                    progress(f"{workload.name}, {layout}: {name} failed: {reason.__cause__!r}")

    on_gpu, work = setting.device != "cpu", {}
    for mode, target in zip(MODES, workload.targets(setting.device, setting.dtype), strict=True):
        progress(f"{workload.name}: timing {mode}")
        trains = mode == "train"
        steps = {key: getattr(c, mode) for key, c in contenders.items() if c.leaves or not trains}
        timings = time_in_turns(steps, repeats, setting.device)
        queued = time_in_turns(steps, repeats, setting.device, queued=True) if on_gpu else {}
        for name in dict.fromkeys(name for name, _ in steps):
            medians = _by_layout(timings, name)
            best = name, min(medians, key=medians.__getitem__)
            peak = peak_bytes(steps[best], setting.device)
            results[name][mode] = {**timings[best], "peak_bytes": peak, "by_layout": medians}
            if medians := _by_layout(queued, name):
                results[name][mode] |= dict(queued=min(medians.values()), queued_by_layout=medians)
        work[mode] = {
            "flops": workload.flops(trains),
            "bytes": workload.bytes_moved(trains, contest.grad_y.element_size()),
            "target": target,
            "least_speedup": None if on_gpu else workload.least_speedup,
        }
    return {"name": workload.name, "size": list(workload.size), "work": work, "results": results}


def _by_layout(timings: dict[tuple[str, str], Timing], contender: str) -> dict[str, float]:
    return {layout: t["median"] for (name, layout), t in timings.items() if name == contender}


def _compile_side_by_side(workloads: Sequence[Workload], setting: Setting) -> None:
    """NVRTC takes seconds for each kernel. The CPU's sizes need the same, and little memory."""

    def step(contest: Contest) -> None:
        with torch.autograd.set_multithreading_enabled(False):  # a device has one such thread
            contest.pacx.train()

    contests = [Contest(workload, setting, way) for workload in workloads for way in LAYOUTS]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(step, contests))
