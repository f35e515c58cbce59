# mypy: allow-untyped-decorators, no-warn-return-any
"""`A = alpha + (sum(e^2) + 1e-4) ^ (exponent / 2)`. `e` is `f - z`, or its positive part."""

from __future__ import annotations

import math

import numpy as np

from pacx.kernels.numba_cuda.compiler import device
from pacx.kernels.numba_cuda.reals import HALF, ONE, ZERO, Real

IS_EXPONENTIAL, UNIT = False, ONE
CHANNEL_PARAMETER, HEAD_PARAMETERS = "asymmetric", ("alpha", "exponent")

# Two float32 numbers, whose sum is 1e-4 in either precision.
_SMALL = np.float32(1e-4)
_SMALL_REST = np.float32(1e-4 - float(_SMALL))


@device
def prepare(asymmetric: Real) -> Real:
    return asymmetric


@device
def _difference(f: Real, z: Real, asymmetric: Real) -> Real:
    return ZERO if asymmetric != ZERO and f - z < ZERO else f - z  # max() would lose a NaN


@device
def term(f: Real, z: Real, asymmetric: Real) -> Real:
    e = _difference(f, z, asymmetric)
    return e * e


@device
def term_pullback(slope: Real, f: Real, z: Real, asymmetric: Real) -> tuple[Real, Real, Real]:
    grad_f = (slope + slope) * _difference(f, z, asymmetric)
    return grad_f, -grad_f, ZERO


@device
def weight(total: Real, alpha: Real, exponent: Real) -> Real:
    return alpha + math.pow(total + _SMALL_REST + _SMALL, HALF * exponent)


@device
def weight_pullback(slope: Real, total: Real, _: Real, exponent: Real) -> tuple[Real, Real, Real]:
    base = total + _SMALL_REST + _SMALL
    grad_log = HALF * slope * math.pow(base, HALF * exponent)
    return grad_log * exponent / base, slope, grad_log * math.log(base)
