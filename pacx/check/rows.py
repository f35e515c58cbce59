"""A row is one backend on one kind of array, device and dtype. This tries a case on it."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from pacx import kernels
from pacx.adapters import FRAMEWORKS
from pacx.affinity import Affinity
from pacx.api import correlate
from pacx.check.cases import Case, common_cases, tuned_cases
from pacx.kernels import availability, driver
from pacx.kernels.contract import CPU, Device
from pacx.spec.operands import FLOAT_DTYPES
from pacx.testing import assert_matches_reference

PRECISIONS = (*FLOAT_DTYPES, "tf32")
_HAVE_SWITCHES = ("cupy", "torch")  # for TF32 and for channels-last, so they reach every kernel

Outcome = float | str  # the largest error, or what went wrong


class Row(NamedTuple):
    backend: str
    framework: str
    device: Device
    precision: str


def rows_of(backend: str, frameworks: Sequence[str], precisions: Sequence[str]) -> Iterator[Row]:
    kind = kernels.BACKENDS[backend].device
    cards = range(len(driver.probe().cards))
    usable = [Device("cuda", ordinal) for ordinal in cards if not availability.card(ordinal)]
    for framework in frameworks:
        if kind in FRAMEWORKS[framework].devices and _has_arrays(framework, kind):
            for device in usable if kind == "cuda" else [CPU]:
                rows = [Row(backend, framework, device, precision) for precision in precisions]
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


def _has_precision(row: Row) -> bool:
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


def cases_of(row: Row, texts: Sequence[str]) -> list[Case]:
    is_tuned = row.backend == "cupy_raw" and row.framework in _HAVE_SWITCHES
    cases = [*common_cases(), *(tuned_cases(row.precision) if is_tuned else ())]
    return [case for case in cases if any(text in case.name for text in texts)]


def try_case(row: Row, case: Case) -> Outcome:
    try:
        with _tf32(row):
            arguments = {key: _on_device(row, case, key, v) for key, v in case.arguments.items()}
            errors = assert_matches_reference(case.function, **arguments, backend=row.backend)
    except Exception as error:  # a kernel that does not compile is a finding too
        return f"{type(error).__name__}: {error}"
    return float(max(errors.values()))


def _on_device(row: Row, case: Case, name: str, value: Any) -> Any:
    """An argument in the row's kind of array. Only the factors of products take a half type."""
    if isinstance(value, Affinity):
        fields = {key: _on_device(row, case, key, item) for key, item in vars(value).items()}
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    if not isinstance(value, np.ndarray):
        return value
    dtype = "float64" if row.precision == "float64" else "float32"
    is_factor = name in ("x", "weight", "bias") or case.function is correlate
    if is_factor and row.precision != "tf32":
        dtype = row.precision
    from_numpy = FRAMEWORKS[row.framework].load().from_numpy
    if case.channels_last and name in ("x", "guide", "center"):
        moved = from_numpy(np.moveaxis(value, 1, -1).copy(), dtype, row.device)
        return import_module(row.framework).moveaxis(moved, -1, 1)
    return from_numpy(value, "bool" if value.dtype == bool else dtype, row.device)


@contextmanager
def _tf32(row: Row) -> Iterator[None]:
    """Only the rows so named may round their factors, whatever the framework's default."""
    allowed, before = row.precision == "tf32", os.environ.get("CUPY_TF32", "0")
    cudnn = import_module("torch").backends.cudnn if row.framework == "torch" else None
    os.environ["CUPY_TF32"] = str(int(allowed))
    if cudnn:
        cudnn.allow_tf32, allowed_before = allowed, cudnn.allow_tf32
    try:
        is_jax = row.framework == "jax"
        with import_module("jax").default_matmul_precision("highest") if is_jax else nullcontext():
            yield
    finally:
        os.environ["CUPY_TF32"] = before
        if cudnn:
            cudnn.allow_tf32 = allowed_before
