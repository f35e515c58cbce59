# mypy: allow-untyped-decorators, no-warn-return-any
"""`log(A) = -sum(((f - z) / sigma)^2) / 2`."""

from __future__ import annotations

import numpy as np

from pacx.affinity.gaussian import SHRINK
from pacx.kernels.numba_cuda.compiler import device
from pacx.kernels.numba_cuda.reals import HALF, ONE, ZERO, Real

IS_EXPONENTIAL, UNIT = True, np.float32(SHRINK)
CHANNEL_PARAMETER, HEAD_PARAMETERS = "sigma", (None, None)


@device
def prepare(sigma: Real) -> Real:
    return ONE / sigma


@device
def term(f: Real, z: Real, inverse_sigma: Real) -> Real:
    scaled = (f - z) * inverse_sigma * UNIT
    return scaled * scaled


@device
def term_pullback(slope: Real, f: Real, z: Real, inverse_sigma: Real) -> tuple[Real, Real, Real]:
    grad_f = (slope + slope) * (f - z) * inverse_sigma * inverse_sigma  # its square may overflow
    return grad_f, -grad_f, -grad_f * (f - z) * inverse_sigma


@device
def weight(total: Real, _: Real, __: Real) -> Real:
    return -HALF * total


@device
def weight_pullback(slope: Real, total: Real, _: Real, __: Real) -> tuple[Real, Real, Real]:
    return -HALF * slope, ZERO, ZERO
