"""Each affinity with its gradients. Neighbours `f` and centers `z` are `nhgtq`.

`value` is `nhtq`: `A`, or its logarithm if the affinity is an exponential. `pullback` takes that
value's gradient, and gives those of `f`, of `z` for each tap, and of the parameters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from pacx.kernels.reference.taps import Operands, Real
from pacx.spec.problem import Options


class Affinity(Protocol):
    value: Real

    def pullback(self, slope: Real, counts: Real) -> tuple[Real, Real, Operands]: ...


class Gaussian:
    def __init__(self, f: Real, z: Real, operands: Operands, options: Options) -> None:
        heads = f.shape[1] if operands["sigma"].size > 1 else 1
        self.e, self.sigma = f - z, operands["sigma"].reshape(heads, -1, 1, 1)
        self.value = -((self.e / self.sigma) ** 2).sum(axis=2) / 2

    def pullback(self, slope: Real, counts: Real) -> tuple[Real, Real, Operands]:
        slope = slope[:, :, None]
        e = _where_weighted(self.e, slope)
        grad_e = -slope * e / self.sigma**2
        return grad_e, -grad_e, {"sigma": (-grad_e * e / self.sigma).sum(axis=(0, 3, 4))}


class InversePower:
    def __init__(self, f: Real, z: Real, operands: Operands, options: Options) -> None:
        self.e = np.maximum(f - z, 0.0) if options.flag("asymmetric") else f - z
        self.exponent = operands["exponent"].reshape(-1, 1, 1)
        self.base = (self.e**2).sum(axis=2) + 1e-4
        self.power = self.base ** (self.exponent / 2)
        self.value = operands["alpha"].reshape(-1, 1, 1) + self.power

    def pullback(self, slope: Real, counts: Real) -> tuple[Real, Real, Operands]:
        grad_log = slope * self.power
        pull = np.where(counts, grad_log * self.exponent / self.base, 0.0)[:, :, None]
        grad_e = pull * _where_weighted(self.e, pull)
        exponent = np.where(counts, grad_log * np.log(self.base) / 2, 0.0)
        found = {"alpha": slope.sum(axis=(0, 2, 3)), "exponent": exponent.sum(axis=(0, 2, 3))}
        return grad_e, -grad_e, found


class DotProduct:
    def __init__(self, f: Real, z: Real, operands: Operands, options: Options) -> None:
        self.f, self.z, self.scale = f, z, operands["scale"].reshape(-1, 1, 1)
        self.product = (f * z).sum(axis=2)
        self.value = self.scale * self.product

    def pullback(self, slope: Real, counts: Real) -> tuple[Real, Real, Operands]:
        pull = (slope * self.scale)[:, :, None]
        scale = (slope * _where_weighted(self.product, slope)).sum(axis=(0, 2, 3))
        grad_f, grad_z = pull * _where_weighted(self.z, pull), pull * _where_weighted(self.f, pull)
        return grad_f, grad_z, {"scale": scale}


def _where_weighted(values: Real, slope: Real) -> Real:
    """A value with no weight in a gradient adds nothing, even if it is infinite."""
    return np.where(slope != 0, values, 0.0)


AFFINITIES: dict[str, Callable[[Real, Real, Operands, Options], Affinity]] = {
    "gaussian": Gaussian,
    "inverse_power": InversePower,
    "dot_product": DotProduct,
}
