"""A new affinity is its class and each backend's kernels. Nothing between them names it."""

import dataclasses
from typing import Any

import numpy as np
import pytest
import torch

import pacx
from pacx import affinity, kernels
from pacx.adapters import torch as pac
from pacx.affinity.base import Parameter, total
from pacx.kernels import reference


@pytest.fixture
def cauchy(monkeypatch):
    monkeypatch.setitem(affinity.KINDS, "cauchy", None)  # so that it is forgotten afterwards

    @dataclasses.dataclass(frozen=True, eq=False)
    class Cauchy(affinity.Affinity):
        width: Any = 1.0

        kind = "cauchy"
        parameters = (Parameter("width", "head", is_positive=True),)
        is_exponential = False

        @staticmethod
        def formula(taps, flags, parameters):
            e = taps.neighbour - taps.center
            return 1 / (1 + total(e * e) / parameters["width"])

    class Oracle:
        def __init__(self, f, z, operands, options):
            self.e, self.width = f - z, operands["width"].reshape(-1, 1, 1)
            self.value = 1 / (1 + (self.e**2).sum(axis=2) / self.width)

        def pullback(self, slope, counts):
            pull = -slope * self.value**2 / self.width
            grad_e = 2 * pull[:, :, None] * self.e
            width = -pull * (self.e**2).sum(axis=2) / self.width
            return grad_e, -grad_e, {"width": width.sum(axis=(0, 2, 3))}

    monkeypatch.setitem(reference.AFFINITIES, "cauchy", Oracle)
    return Cauchy


def test_it_is_checked_learned_and_differentiated_twice(cauchy):
    with pytest.raises(ValueError, match="width must be positive"):
        cauchy(0)
    x, guide = torch.randn(2, 1, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    with pytest.raises(ValueError, match=r"width has shape \(2,\)"):
        pacx.pool(x, guide, 3, affinity=cauchy([1, 2]))
    width = torch.nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
    layer = pac.PacPool2d(3, affinity=cauchy(width), normalize_kernel=True, backend="reference")

    def function(x, guide, width):
        return torch.func.functional_call(layer, {"width": width}, (x, guide))

    assert torch.autograd.gradcheck(function, (x, guide, width), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, guide, width), fast_mode=True)


def test_a_backend_refuses_one_that_it_does_not_know(cauchy):
    x = np.ones((1, 1, 4), np.float32)
    with pytest.raises(RuntimeError, match="'numba_cpu' cannot run the affinity 'cauchy'"):
        pacx.pool(x, x, 3, affinity=cauchy(), backend="numba_cpu")


def test_every_backend_knows_every_affinity_of_pacx(target):
    assert set(kernels.load(target.backend).AFFINITIES) == set(affinity.KINDS)
