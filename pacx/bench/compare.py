"""pacx beside its rivals on one workload."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pacx.bench.measure import peak_bytes, time_in_turns
from pacx.bench.rivals import Contest, Setting, UnavailableError
from pacx.bench.workloads import MODES, Workload


def compare(
    workload: Workload,
    setting: Setting,
    rivals: Sequence[str],
    repeats: int,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """One entry of the report's `workloads`."""
    progress(f"{workload.name}: checking pacx")
    contest = Contest(workload, setting)
    contest.check_pacx()
    contenders = {"pacx": contest.pacx}
    results: dict[str, dict[str, Any]] = {"pacx": {}}
    for name in rivals:
        try:
            rival = contest.rival(name)
        except UnavailableError as reason:
            results[name] = {"unavailable": str(reason)}
            continue
        if rival:
            progress(f"{workload.name}: checked {name}")
            contenders[name], results[name] = rival, {}

    for mode in MODES:
        progress(f"{workload.name}: timing {mode}")
        steps = {
            name: getattr(contender, mode)
            for name, contender in contenders.items()
            if mode == "forward" or contender.leaves
        }
        for name, timing in time_in_turns(steps, repeats, setting.device).items():
            results[name][mode] = {**timing, "peak_bytes": peak_bytes(steps[name], setting.device)}

    itemsize = contest.x.element_size()
    targets = workload.cpu_targets if setting.device == "cpu" else (workload.gpu_target,) * 2
    return {
        "name": workload.name,
        "size": list(workload.size),
        "work": {
            mode: {
                "flops": workload.flops(mode == "train"),
                "bytes": workload.bytes_moved(mode == "train", itemsize),
                "target": target,
            }
            for mode, target in zip(MODES, targets, strict=True)
        },
        "results": results,
    }
