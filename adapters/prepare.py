"""What follows from a call's shapes, dtypes and device. A repeated call finds it in a cache."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from pacx import kernels
from pacx.kernels.contract import IMAGES, Backend, Device
from pacx.spec.checks.arrays import check_dtypes, check_shapes
from pacx.spec.geometry import Shape
from pacx.spec.problem import Options, Problem

Description = tuple[Shape, str, Device]


class Prepared(NamedTuple):
    problem: Problem
    device: Device
    backend: Backend
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, str]  # the caller's, with the result's as "y"
    kernel_dtypes: Mapping[str, str]  # the backend's, with "y" and "grad_y"
    strided: tuple[str, ...]  # the operands that the backend takes with any strides


def result_dtype(dtypes: Mapping[str, str]) -> str:
    if "x" in dtypes:
        return dtypes["x"]
    return "float64" if dtypes["guide"] == "float64" else "float32"


@lru_cache(maxsize=512)
def prepare(
    options: Options, described: tuple[tuple[str, Description], ...], backend_name: str | None
) -> Prepared:
    first, (_, _, device) = described[0]
    for name, (_, _, other) in described:
        if other != device:
            raise ValueError(f"{name} is on {other}, expected {device} like {first}")
    shapes = {name: shape for name, (shape, _, _) in described}
    dtypes = {name: dtype for name, (_, dtype, _) in described}
    check_dtypes(dtypes)
    problem = check_shapes(options, shapes)
    backend = kernels.select(backend_name, device)

    dtypes["y"] = result_dtype(dtypes)
    working = "float64" if dtypes["y"] == "float64" else "float32"
    stored = dtypes["y"] if backend.READS_HALF else working
    kernel_dtypes = dict.fromkeys(dtypes, working) | dict.fromkeys(("x", "y", "grad_y"), stored)
    strided = IMAGES if backend.READS_STRIDES else ()
    return Prepared(problem, device, backend, shapes, dtypes, kernel_dtypes, strided)
