"""`pacx bench`: its options, and the files that it writes."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

from pacx.bench import report
from pacx.bench.workloads import RIVALS, STUDY_NAMES, every_workload
from pacx.spec.checks import limits
from pacx.spec.checks.values import check_integer
from pacx.spec.operands import FLOAT_DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag, choices, default, text in (
        ("--workloads", every_workload(), list(every_workload()), "default: all"),
        ("--rivals", RIVALS, RIVALS, "default: all"),
        ("--studies", [*STUDY_NAMES, "all"], [], "further questions, on a CPU; default: none"),
    ):
        listed = f"any of {', '.join(choices)}; {text}"
        add(flag, nargs="+", choices=choices, default=default, metavar="NAME", help=listed)
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--backend", help="default: the device's")
    add("--dtype", choices=FLOAT_DTYPES, default="float32")
    add("--threads", type=int, default=1, help="for pacx and its rivals alike (default: 1)")
    add("--repeats", type=int, default=11, help="samples of each time (default: 11)")
    add("--json", type=Path, default=Path("pacx-bench.json"), help="default: %(default)s")
    add("--chart", type=Path, default=Path("pacx-bench.png"), help="default: %(default)s")
    add("--show", type=Path, metavar="JSON", help="print and draw a stored run; measure nothing")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pacx.bench import chart

    for flag, path in (("--json", args.json), ("--chart", args.chart)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"{flag} is {path}, expected a file in a folder that exists")
    found = report.read(args.show) if args.show else _measure(args)
    print(report.render(found))
    chart.draw(found, args.chart)
    written = args.chart if args.show else f"{args.json} and {args.chart}"
    print(f"\nWrote {written}", file=sys.stderr)
    return 0


def _measure(args: argparse.Namespace) -> report.Report:
    from pacx.bench.rivals import Setting
    from pacx.bench.run import run as run_benchmark

    began = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {message}", file=sys.stderr, flush=True)

    reports = run_benchmark(
        args.workloads,
        args.rivals,
        STUDY_NAMES if "all" in args.studies else args.studies,
        Setting(args.device, args.dtype, args.backend),
        check_integer("--threads", args.threads, 1, limits.MAX_THREADS),
        check_integer("--repeats", args.repeats, 2, 10_000),
        progress,
    )
    for found in reports:  # a run that is cut short keeps what it has measured
        args.json.write_text(json.dumps(found, indent=1) + "\n")
    return found
