"""`pacx check`: every backend that this machine has, against `reference`."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import importlib.util
import platform
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import pacx
from pacx import kernels
from pacx.adapters.base import Adapter
from pacx.kernels import availability, driver
from pacx.kernels.contract import CPU, Device
from pacx.spec.problem import FLOAT_DTYPES
from pacx.testing import assert_matches_reference

HELP = "compare this machine's backends with the reference, forward and backward"

_ADAPTERS = {
    "numpy": "pacx.adapters.numpy",
    "torch": "pacx.adapters.torch.adapter",
    "cupy": "pacx.adapters.cupy",
    "numba": "pacx.adapters.numba",
}
_PACKAGES = re.compile(r"numpy|numba|numba.cuda|torch|cupy(.cuda\w+)?")
_ROW = "{:<11} {:<7} {:<7} {:<9} {:>7} {:>14}  {}"


class _Target(NamedTuple):
    backend: str
    framework: str
    device: Device

    @property
    def adapter(self) -> Adapter:
        adapter: Adapter = importlib.import_module(_ADAPTERS[self.framework]).ADAPTER
        return adapter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        choices=list(kernels.BACKENDS),
        help="check only this one, and fail if it cannot run; may be repeated",
    )
    parser.add_argument(
        "--dtype", action="append", choices=FLOAT_DTYPES, help="only this dtype; may be repeated"
    )
    parser.add_argument(
        "--arrays",
        action="append",
        choices=list(_ADAPTERS),
        help="only this kind of array; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    statuses = pacx.backends()
    for name in args.backend or ():
        kernels.load(name)
    names = args.backend or [n for n, s in statuses.items() if s.available and n != "reference"]
    rows = [
        (target, dtype)
        for name in names
        for target in _targets(name, args.arrays or list(_ADAPTERS))
        for dtype in args.dtype or FLOAT_DTYPES
        if dtype != "bfloat16" or _has_bfloat16(target.framework)
    ]
    print(*_environment(), sep="\n")
    for name, status in statuses.items():
        if not status.available:
            print(f"{name} cannot run here: {status.reason}")
    covered = {target.backend for target, _ in rows}
    if not rows or not covered.issuperset(args.backend or ()):
        missing = ", ".join(name for name in names if name not in covered) or "any backend"
        raise ValueError(f"nothing to check for {missing}: no such arrays of such a dtype here")

    print("\nThe first call of each kind compiles its kernels.\n")
    print(_ROW.format("backend", "arrays", "device", "dtype", "passed", "largest error", "result"))
    failures = [failure for target, dtype in rows for failure in _check(target, dtype)]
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


def _targets(backend: str, frameworks: list[str]) -> Iterator[_Target]:
    kind = kernels.BACKENDS[backend].device
    cards = range(len(driver.probe().cards))
    usable = [Device("cuda", ordinal) for ordinal in cards if not availability.card(ordinal)]
    for framework in frameworks:
        if _has_arrays(framework, kind):
            for device in usable if kind == "cuda" else [CPU]:
                yield _Target(backend, framework, device)


def _has_arrays(framework: str, kind: str) -> bool:
    if framework == "torch":
        installed = importlib.util.find_spec("torch") is not None
        return installed and (kind == "cpu" or importlib.import_module("torch").cuda.is_available())
    if framework == "numpy":
        return kind == "cpu"
    backend = "cupy_raw" if framework == "cupy" else "numba_cuda"
    return kind == "cuda" and not kernels.BACKENDS[backend].obstacle()


def _has_bfloat16(framework: str) -> bool:
    if framework == "cupy" and importlib.util.find_spec("ml_dtypes"):
        importlib.import_module("ml_dtypes")
        return int(importlib.import_module("cupy").__version__.partition(".")[0]) >= 14
    return framework == "torch"


def _check(target: _Target, dtype: str) -> list[str]:
    """Prints one row, and returns its failures."""
    rng, adapter = np.random.default_rng(0), target.adapter
    working = "float64" if dtype == "float64" else "float32"

    def data(*shape: int, scale: float = 1.0) -> Any:
        return adapter.from_numpy(scale * rng.standard_normal(shape), dtype, target.device)

    def guide(*shape: int) -> Any:
        values = rng.standard_normal(shape) / np.sqrt(shape[1])
        return adapter.from_numpy(values, working, target.device)

    def parameter(*shape: int) -> Any:
        return adapter.from_numpy(np.asarray(rng.uniform(0.5, 1.5, shape)), working, target.device)

    def mask(*shape: int) -> Any:
        return adapter.from_numpy(rng.random(shape) > 0.3, "bool", target.device)

    cases = _cases(data, guide, parameter, mask)
    errors, failures = [], []
    for name, (function, args, options) in cases.items():
        try:
            found = assert_matches_reference(function, *args, backend=target.backend, **options)
            errors.append(max(found.values()))
        except Exception as error:  # a kernel that does not compile is a finding too
            where = f"{target.backend}, {target.framework} on {target.device}, {dtype}"
            failures.append(f"{where}, {name}: {type(error).__name__}: {error}")
    passed = f"{len(errors)}/{len(cases)}"
    outcome = ("", "FAILED") if failures else (f"{max(errors):.1e}", "ok")
    print(_ROW.format(*target[:2], str(target.device), dtype, passed, *outcome), flush=True)
    return failures


_Maker = Callable[..., Any]
_Case = tuple[_Maker, tuple[Any, ...], dict[str, Any]]


def _cases(data: _Maker, guide: _Maker, parameter: _Maker, mask: _Maker) -> dict[str, _Case]:
    """Each operator, rank and affinity, at sizes just off those of vectors and tiles."""

    def case(function: _Maker, *args: Any, **options: Any) -> _Case:
        return function, args, options

    return {
        "33 to 17 channels": case(
            pacx.conv,
            *(data(2, 33, 9, 35), guide(2, 3, 9, 35), data(17, 33, 3, 3, scale=0.1), data(17)),
            padding=1,
        ),
        "stride, dilation and groups": case(
            pacx.conv,
            *(data(2, 6, 13, 18), guide(1, 2, 13, 18), data(9, 2, 3, 3, scale=0.3)),
            stride=(2, 1),
            padding=(1, 3),
            dilation=2,
            groups=3,
            affinity=pacx.Gaussian(parameter(2), parameter(2)),
        ),
        "a given kernel with heads": case(
            pacx.conv,
            *(data(3, 4, 131), None, data(5, 4, 4, scale=0.3)),
            kernel=guide(1, 2, 4, 128),
        ),
        "one pixel": case(
            pacx.conv, data(1, 1, 1, 1), guide(1, 1, 1, 1), data(1, 1, 3, 3), padding=1
        ),
        "twice the size": case(
            pacx.conv_transpose,
            *(data(1, 5, 7, 17), guide(1, 3, 14, 34), data(5, 3, 5, 5, scale=0.3), data(3)),
            stride=2,
            padding=2,
            output_padding=1,
        ),
        "a masked volume": case(
            pacx.conv_transpose,
            *(data(1, 2, 3, 4, 5), guide(1, 1, 5, 4, 9), data(2, 3, 3, 3, 3, scale=0.3)),
            stride=(2, 1, 2),
            padding=1,
            mask=mask(1, 1, 3, 4, 5),
            return_mask=True,
        ),
        "a bilateral filter with holes": case(
            pacx.pool,
            *(data(1, 3, 19, 37), guide(1, 3, 19, 37), 7),
            padding="same",
            affinity=pacx.Gaussian(0.7, 2.0),
            normalize=True,
            mask=mask(1, 1, 19, 37),
            return_mask=True,
        ),
        "channel-wise inverse power": case(
            pacx.pool,
            *(data(2, 6, 8, 11), guide(2, 3, 8, 11), 3),
            weight=data(3, 3),
            stride=2,
            affinity=pacx.InversePower(
                parameter(3), parameter(3), asymmetric=True, channel_wise=True
            ),
        ),
        "three times the length": case(
            pacx.pool_transpose,
            *(data(2, 17, 23), guide(2, 2, 69), 7),
            stride=3,
            padding=2,
            normalize=True,
        ),
        "smoothing": case(
            pacx.adapting_kernel,
            *(guide(2, 17, 6, 9), (3, 5)),
            padding="same",
            affinity=pacx.Gaussian(parameter(), smoothing=guide(3, 3)),
            normalize=True,
        ),
        "an empty batch": case(
            pacx.conv, data(0, 2, 8, 8), guide(0, 3, 8, 8), data(2, 2, 3, 3), data(2)
        ),
    }
