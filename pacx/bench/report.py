"""The benchmark's stored JSON, and the tables made from it."""

from __future__ import annotations

import json
import os
import platform
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from pacx.bench.workloads import MODES

FORMAT_VERSION = 2

Report = dict[str, Any]

_PACKAGES = re.compile(r"pacx|numpy|numba.*|llvmlite|torch|cupy.*|kornia|opencv.*", re.IGNORECASE)


def describe_machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    installed = {found.name: found.version for found in metadata.distributions()}
    return {
        "cpu": models[0] if models else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {n: v for n, v in sorted(installed.items()) if n and _PACKAGES.fullmatch(n)},
    }


def read(path: Path) -> Report:
    try:
        report: Report = json.loads(path.read_bytes())
        version = report["format_version"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not a report of pacx bench") from None
    if version == 1:
        return report | {"compared": {"layouts": ["contiguous"], "fresh_pages": True}}
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, expected 1 to {FORMAT_VERSION}")
    return report


def over_pacx(workload: Report, rival: str, mode: str) -> float | None:
    """A rival's time over pacx's."""
    theirs = workload["results"].get(rival, {}).get(mode)
    return theirs["median"] / workload["results"]["pacx"][mode]["median"] if theirs else None


def over_faster_unfold(workload: Report, mode: str) -> float | None:
    """None unless both forms ran: eager alone would flatter pacx."""
    eager, compiled = (over_pacx(workload, rival, mode) for rival in ("unfold", "compiled"))
    return min(eager, compiled) if eager and compiled else None


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _against(value: float | None, limit: float | None, at_least: bool = False) -> str:
    if value is None or limit is None:
        return _number(value) or "not measured"
    return _number(value) + ("" if (value >= limit if at_least else value <= limit) else " (miss)")


def _speedup(value: float | None, least: float | None) -> str:
    if least is None:
        return _number(value)
    return f"{_against(value, least, at_least=True)}; target {_number(least)}"


def _cell(workload: Report, name: str, mode: str, shown: Callable[[Report], str]) -> str:
    """A contender's figure, or why there is none."""
    result = workload["results"].get(name, {})
    return shown(result[mode]) if mode in result else str(result.get("unavailable", ""))


def _milliseconds(found: Report) -> str:
    return f"{_number(1000 * found['median'])} ±{found['spread'] / 2:.0%}"


def _megabytes(found: Report) -> str:
    return "not measured" if (peak := found.get("peak_bytes")) is None else f"{peak / 1e6:.1f}"


def _contenders(report: Report) -> list[str]:
    return list(dict.fromkeys(name for w in report["workloads"] for name in w["results"]))


def _speed_table(report: Report, mode: str) -> str:
    names, peaks, rows = _contenders(report), report["peaks"], []
    for workload in report["workloads"]:
        work, plain = workload["work"][mode], over_pacx(workload, "plain", mode)
        least_seconds, bound = max(
            (work["flops"] / peaks["flops_per_second"], "arithmetic"),
            (work["bytes"] / peaks["bytes_per_second"], "bandwidth"),
        )
        beside_plain = _against(plain and 1 / plain, work["target"]), _number(work["target"])
        speedup = _speedup(over_faster_unfold(workload, mode), work.get("least_speedup"))
        times = [_cell(workload, name, mode, _milliseconds) for name in names]
        share = f"{least_seconds / workload['results']['pacx'][mode]['median']:.0%} of {bound}"
        rows.append([workload["name"], *beside_plain, speedup, *times, share])
    ratios = "pacx / plain", "target", "best unfold / pacx"
    return _table([f"{mode}, ms", *ratios, *names, "pacx's share of peak"], rows)


def _queued_table(report: Report) -> str:
    rows = []
    for workload in report["workloads"]:
        row, results = [workload["name"]], workload["results"]
        for mode in MODES:
            ours = results["pacx"][mode]["queued"]
            plain = results.get("plain", {}).get(mode, {}).get("queued")
            row += map(_number, (1000 * ours, plain and 1000 * plain, plain and ours / plain))
        rows.append(row)
    columns = [f"{name} {mode}" for mode in MODES for name in ("pacx", "plain", "pacx / plain")]
    return _table(["queued behind other work, ms", *columns], rows)


def _memory_table(report: Report) -> str:
    names = [name for name in _contenders(report) if name in ("pacx", "plain", "unfold")]
    columns = [(name, mode) for mode in MODES for name in names]
    rows = [
        [workload["name"], *[_cell(workload, *column, _megabytes) for column in columns]]
        for workload in report["workloads"]
    ]
    return _table(["peak MB", *map(" ".join, columns)], rows)


def _study_table(report: Report) -> str:
    cases = defaultdict(list)
    for row in report["studies"]:
        bound = "at least" if row["at_least"] else "at most"
        limit = "" if row["limit"] is None else f"{bound} {row['limit']}"
        found = _against(row["value"], row["limit"], row["at_least"])
        cases[row["question"], limit].append(f"{row['case']} {found}")
    rows = [["study", "target", "measured"], ["-"] * 3]
    rows += [[*key, "; ".join(found)] for key, found in cases.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)  # too wide to be aligned


def _what_was_compared(report: Report) -> str:
    compared = report["compared"]
    layouts = "Each side ran on contiguous tensors only"
    if len(compared["layouts"]) > 1:
        layouts = "Each side counts with the faster of its layouts, contiguous and channels-last"
    pages = "paid for fresh pages" if compared["fresh_pages"] else "paid for no fresh pages"
    return f"Format {report['format_version']}. {layouts}, and {pages}."


def render(report: Report) -> str:
    """As Markdown that also reads well in a terminal."""
    machine, settings, peaks = report["machine"], report["settings"], report["peaks"]
    parts = [
        f"{machine.get('gpu') or machine['cpu']}, {settings['backend']}, {settings['dtype']}, "
        f"threads: {settings['threads']}. Measured peaks: {peaks['flops_per_second'] / 1e9:.0f} "
        f"GFLOP/s and {peaks['bytes_per_second'] / 1e9:.1f} GB/s.\nTimes are medians of "
        f"{settings['repeats']}, ± half the interquartile range.\n" + _what_was_compared(report),
        *(_speed_table(report, mode) for mode in MODES),
        _memory_table(report),
    ]
    if any("queued" in workload["results"]["pacx"]["forward"] for workload in report["workloads"]):
        parts.insert(-1, _queued_table(report))
    if report["studies"]:
        parts.append(_study_table(report))
    return "\n\n".join(parts)
