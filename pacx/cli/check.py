"""`pacx check`: this machine's backends against `reference`, forward and backward."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Mapping

import pacx
from pacx import kernels
from pacx.adapters import FRAMEWORKS
from pacx.check.cases import Case
from pacx.check.rows import PRECISIONS, Outcome, Row, cases_of, rows_of
from pacx.check.workers import outcomes
from pacx.kernels import availability, driver
from pacx.spec.checks import limits
from pacx.spec.checks.values import check_integer

_PACKAGES = re.compile(r"numpy|numba|numba.cuda|torch|jax|cupy(.cuda\w+)?")
_ROW = "{:<11} {:<7} {:<7} {:<9} {:>7} {:>14}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to check; each may be repeated").add_argument
    text = "only this backend, and fail if it cannot run"
    add("--backend", action="append", choices=list(kernels.BACKENDS), help=text)
    add("--dtype", action="append", choices=PRECISIONS, help="only this dtype")
    add("--arrays", action="append", choices=list(FRAMEWORKS), help="only this kind of array")
    add("--case", action="append", help="only the cases whose names hold this")
    text = "how many processes try the CUDA backends (default: one for each core, up to 4)"
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help=text)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    jobs = check_integer("--jobs", args.jobs, 1, limits.MAX_THREADS)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take the GPU
    print(*_environment(), sep="\n", flush=True)
    reasons = {name: kernels.BACKENDS[name].obstacle() for name in args.backend or kernels.BACKENDS}
    for name in filter(reasons.get, reasons):
        print(f"{name} cannot run here: {reasons[name]}")
    names = args.backend or [name for name in reasons if not reasons[name] and name != "reference"]
    rows = {
        row: cases
        for name in names
        if not reasons[name]
        for row in rows_of(name, args.arrays or list(FRAMEWORKS), args.dtype or PRECISIONS)
        if (cases := cases_of(row, args.case or [""]))
    }
    failed = _check(rows, jobs) if rows else 0

    unchecked = [name for name in names if all(row.backend != name for row in rows)]
    if not rows or (unchecked and args.backend):
        causes = [
            f"backend {name!r} cannot run here: {reasons[name]}"
            if reasons[name]
            else f"nothing to check for {name}: no such arrays, dtype or case here"
            for name in unchecked
        ]
        raise RuntimeError("; ".join(causes) or "nothing to check: no backend can run here")
    return 1 if failed else 0


def _check(rows: Mapping[Row, list[Case]], jobs: int) -> int:
    """Prints each failure as it happens and each row as it ends. Returns how many cases failed."""
    print("\nThe first call of each kind compiles its kernels.\n")
    header = "backend", "arrays", "device", "dtype", "passed", "largest error", "result"
    print(_ROW.format(*header), flush=True)
    found: dict[Row, list[Outcome]] = {row: [] for row in rows}
    failed = 0
    trials = [(row, case) for row, cases in rows.items() for case in cases]
    for row, case, outcome in outcomes(trials, jobs):
        found[row].append(outcome)
        if isinstance(outcome, str):
            failed += 1
            where = f"{row.backend}, {row.framework} on {row.device}, {row.precision}"
            print(f"{where}, {case.name}: {outcome}", flush=True)
        if len(found[row]) == len(rows[row]):
            errors = [each for each in found[row] if isinstance(each, float)]
            verdict = (f"{max(errors):.1e}", "ok") if errors == found[row] else ("", "FAILED")
            passed = f"{len(errors)}/{len(rows[row])}"
            print(_ROW.format(*map(str, row), passed, *verdict), flush=True)
    print(f"\n{failed} failed" if failed else "\nEverything agrees with the reference.")
    return failed


def _environment() -> Iterator[str]:
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if _PACKAGES.fullmatch(package.metadata["Name"] or "")
    }
    listed = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    yield f"pacx {pacx.__version__}, Python {platform.python_version()}, {listed}"
    yield f"cpu: {platform.machine()}, {platform.system()}"
    found = driver.probe()
    for ordinal, (name, (major, minor)) in enumerate(found.cards):
        cuda = "{}.{}".format(*found.cuda)
        yield availability.card(ordinal) or (
            f"cuda:{ordinal}: {name}, compute capability {major}.{minor}, driver for CUDA {cuda}"
        )
