# mypy: allow-untyped-decorators, no-warn-return-any
"""`log(A) = scale * sum(f * z)`. Pooling uses the same term: see `pairs`."""

from __future__ import annotations

from pacx.kernels.numba_cuda.compiler import device
from pacx.kernels.numba_cuda.reals import ONE, ZERO, Real

IS_EXPONENTIAL, UNIT = True, ONE
CHANNEL_PARAMETER, HEAD_PARAMETERS = None, ("scale", None)


@device
def prepare(_: Real) -> Real:
    return ZERO


@device
def term(f: Real, z: Real, _: Real) -> Real:
    return f * z


@device
def term_pullback(slope: Real, f: Real, z: Real, _: Real) -> tuple[Real, Real, Real]:
    return slope * z, slope * f, ZERO


@device
def weight(total: Real, scale: Real, _: Real) -> Real:
    return scale * total


@device
def weight_pullback(slope: Real, total: Real, scale: Real, _: Real) -> tuple[Real, Real, Real]:
    return slope * scale, slope * total, ZERO
