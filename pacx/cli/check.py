"""`pacx check`: every backend that this machine has, against `reference`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import pacx
from pacx import kernels
from pacx.adapters import FRAMEWORKS
from pacx.affinity import Affinity
from pacx.cli.check_cases import Case, common_cases, tuned_cases
from pacx.kernels import availability, driver
from pacx.kernels.contract import CPU, Device
from pacx.spec.operands import FLOAT_DTYPES
from pacx.testing import assert_matches_reference

HELP = "compare this machine's backends with the reference, forward and backward"

_PRECISIONS = (*FLOAT_DTYPES, "tf32")
_HAVE_SWITCHES = ("cupy", "torch")  # for TF32 and for channels-last, so they reach every kernel
_PACKAGES = re.compile(r"numpy|numba|numba.cuda(.mlir)?|torch|jax|cupy(.cuda\w+)?")
_ROW = "{:<11} {:<7} {:<7} {:<9} {:>7} {:>14}  {}"


class _Row(NamedTuple):
    backend: str
    framework: str
    device: Device
    precision: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        choices=list(kernels.BACKENDS),
        help="check only this one, and fail if it cannot run; may be repeated",
    )
    parser.add_argument(
        "--dtype", action="append", choices=_PRECISIONS, help="only this dtype; may be repeated"
    )
    parser.add_argument(
        "--arrays",
        action="append",
        choices=list(FRAMEWORKS),
        help="only this kind of array; may be repeated",
    )
    parser.add_argument(
        "--case", action="append", help="only the cases whose names hold this; may be repeated"
    )


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take the GPU
    statuses = pacx.backends()
    for name in args.backend or ():
        kernels.load(name)
    names = args.backend or [n for n, s in statuses.items() if s.available and n != "reference"]
    rows = {
        row: cases
        for name in names
        for row in _rows(name, args.arrays or list(FRAMEWORKS), args.dtype or _PRECISIONS)
        if (cases := _cases(row, args.case or [""]))
    }
    print(*_environment(), sep="\n")
    for name, status in statuses.items():
        if not status.available:
            print(f"{name} cannot run here: {status.reason}")
    covered = {row.backend for row in rows}
    if not rows or not covered.issuperset(args.backend or ()):
        missing = ", ".join(name for name in names if name not in covered) or "any backend"
        raise ValueError(f"nothing to check for {missing}: no such arrays, dtype or case here")

    print("\nThe first call of each kind compiles its kernels.\n")
    print(_ROW.format("backend", "arrays", "device", "dtype", "passed", "largest error", "result"))
    failures = [failure for row, cases in rows.items() for failure in _check(row, cases)]
    print("", *failures, sep="\n")
    print(f"{len(failures)} failed" if failures else "Everything agrees with the reference.")
    return 1 if failures else 0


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


def _rows(backend: str, frameworks: Sequence[str], precisions: Sequence[str]) -> Iterator[_Row]:
    kind = kernels.BACKENDS[backend].device
    cards = range(len(driver.probe().cards))
    usable = [Device("cuda", ordinal) for ordinal in cards if not availability.card(ordinal)]
    for framework in frameworks:
        if kind in FRAMEWORKS[framework].devices and _has_arrays(framework, kind):
            for device in usable if kind == "cuda" else [CPU]:
                rows = [_Row(backend, framework, device, precision) for precision in precisions]
                yield from filter(_has_precision, rows)


def _has_arrays(framework: str, kind: str) -> bool:
    if importlib.util.find_spec(framework) is None:
        return False
    if kind == "cpu":
        return True
    if framework == "torch":
        return bool(import_module("torch").cuda.is_available())
    if framework == "numba":
        return importlib.util.find_spec("numba_cuda") is not None and not availability.numba_cuda()
    has_cupy = not availability.cupy_raw()  # which also gives JAX its scratch
    return has_cupy and (framework != "jax" or import_module("jax").default_backend() == "gpu")


def _has_precision(row: _Row) -> bool:
    if row.precision == "tf32":
        return row.device != CPU and row.framework in _HAVE_SWITCHES
    if row.precision == "float64" and row.framework == "jax":
        return bool(import_module("jax").config.jax_enable_x64)
    if row.precision != "bfloat16":
        return True
    if row.framework == "cupy" and importlib.util.find_spec("ml_dtypes"):
        import_module("ml_dtypes")
        return int(import_module("cupy").__version__.partition(".")[0]) >= 14
    return row.framework in ("torch", "jax")


def _cases(row: _Row, texts: Sequence[str]) -> list[Case]:
    is_tuned = row.backend == "cupy_raw" and row.framework in _HAVE_SWITCHES
    cases = [*common_cases(), *(tuned_cases(row.precision) if is_tuned else ())]
    return [case for case in cases if any(text in case.name for text in texts)]


def _check(row: _Row, cases: list[Case]) -> list[str]:
    """Prints one row, and returns its failures."""
    # Nearly all of cupy_raw's time goes into NVRTC, which runs on several threads at once.
    with _tf32(row), ThreadPoolExecutor(os.cpu_count()) as threads:
        each = threads.map if row.backend == "cupy_raw" else map
        outcomes = list(each(partial(_outcome, row), cases))
    errors = [outcome for outcome in outcomes if isinstance(outcome, float)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    verdict = ("", "FAILED") if failures else (f"{max(errors):.1e}", "ok")
    print(_ROW.format(*map(str, row), f"{len(errors)}/{len(cases)}", *verdict), flush=True)
    return failures


def _outcome(row: _Row, case: Case) -> float | str:
    """The largest error, or what went wrong."""
    try:
        arguments = {name: _placed(row, case, name, v) for name, v in case.arguments.items()}
        errors = assert_matches_reference(case.function, **arguments, backend=row.backend)
    except Exception as error:  # a kernel that does not compile is a finding too
        where = f"{row.backend}, {row.framework} on {row.device}, {row.precision}"
        return f"{where}, {case.name}: {type(error).__name__}: {error}"
    return float(max(errors.values()))


def _placed(row: _Row, case: Case, name: str, value: Any) -> Any:
    if isinstance(value, Affinity):
        fields = {field: _placed(row, case, field, item) for field, item in vars(value).items()}
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    if not isinstance(value, np.ndarray):
        return value
    dtype = "float64" if row.precision == "float64" else "float32"
    if name in ("x", "weight", "bias") and row.precision != "tf32":
        dtype = row.precision
    from_numpy = FRAMEWORKS[row.framework].load().from_numpy
    if case.channels_last and name in ("x", "guide", "center"):
        moved = from_numpy(np.moveaxis(value, 1, -1).copy(), dtype, row.device)
        return import_module(row.framework).moveaxis(moved, -1, 1)
    return from_numpy(value, "bool" if value.dtype == bool else dtype, row.device)


@contextmanager
def _tf32(row: _Row) -> Iterator[None]:
    """Only the rows so named may round their factors, whatever the framework's default."""
    allowed, before = row.precision == "tf32", os.environ.get("CUPY_TF32", "0")
    cudnn = import_module("torch").backends.cudnn if row.framework == "torch" else None
    os.environ["CUPY_TF32"] = str(int(allowed))
    if cudnn:
        cudnn.allow_tf32, allowed_before = allowed, cudnn.allow_tf32
    try:
        yield
    finally:
        os.environ["CUPY_TF32"] = before
        if cudnn:
            cudnn.allow_tf32 = allowed_before
