"""The benchmark's chart: each contender's time over the plain convolution's."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from pacx.bench.report import Report, over_pacx
from pacx.bench.workloads import MODES

_MARKS = {
    "pacx": ("o", "#0b6e4f"),
    "unfold": ("s", "#c8553d"),
    "compiled": ("D", "#e0a030"),
    "opencv": ("^", "#3c6ea5"),
    "kornia": ("v", "#8e6c8a"),
}


def draw(report: Report, path: Path) -> None:
    workloads, machine = report["workloads"], report["machine"]
    figure = Figure(figsize=(10, 1.6 + 0.35 * len(workloads)), layout="constrained")
    for mode, axes in zip(MODES, figure.subplots(1, 2, sharex=True, sharey=True), strict=True):
        for name, (marker, colour) in _MARKS.items():
            points = []
            for row, workload in enumerate(workloads):
                time, plain = over_pacx(workload, name, mode), over_pacx(workload, "plain", mode)
                if time:
                    points.append((time / (plain or 1), row))
            if points:
                label = name if mode == "forward" else None
                axes.scatter(
                    *zip(*points, strict=True), marker=marker, color=colour, label=label, zorder=3
                )
        yardstick = "the plain convolution" if "plain" in workloads[0]["results"] else "pacx"
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", title=mode, xlabel=f"time over {yardstick}'s (lower is better)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(workloads)), [workload["name"] for workload in workloads])
        axes.set_ylim(len(workloads) - 0.5, -0.5)
        axes.grid(color="0.9")
    figure.legend(loc="outside right center", frameon=False)
    settings = report["settings"]
    hardware = machine.get("gpu") or machine["cpu"]
    figure.suptitle(f"{hardware}, {settings['dtype']}, threads: {settings['threads']}")
    figure.savefig(path, dpi=110)
