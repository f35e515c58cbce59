"""Files that pacx 0.1.0 saved, which every later version must open. Never save them again.

Each comes with inputs, and with the result and the gradients of its sum of squares that the
reference backend gave in float64.
"""

import pickle
from pathlib import Path

import pytest
import torch

import pacx
from pacx.adapters import torch as pac

FOLDER = Path(__file__).parents[1] / "data" / "format-1"


def assert_gives(module, stored):
    inputs = [tensor.clone().requires_grad_() for tensor in stored["inputs"]]
    y = module(*inputs)
    gradients = list(torch.autograd.grad(y.square().sum(), inputs))
    expected = stored["y"], stored["gradients"]
    torch.testing.assert_close((y, gradients), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", [name for name in pac.__all__ if name.startswith("Pac")])
def test_a_pickled_layer_loads_whole(name):
    stored = torch.load(FOLDER / "layers.pt", weights_only=False)[name]
    layer = stored["layer"]
    assert type(layer) is getattr(pac, name)
    assert repr(layer) == stored["repr"]
    with pacx.use_backend("reference"):
        assert_gives(layer, stored)
    layer.reset_parameters()


@pytest.mark.parametrize("name", ["model", "pullback"])
def test_an_exported_program_loads_and_trains(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    assert_gives(program.module(), torch.load(FOLDER / "programs.pt")[name])


def test_pickled_affinities_load():
    gaussian, inverse = pickle.loads((FOLDER / "affinities.pickle").read_bytes())
    assert vars(gaussian) == vars(pacx.Gaussian(0.5, (1.0, 2.0), channel_wise=True))
    assert vars(inverse) == vars(pacx.InversePower(0.5, -1.0, asymmetric=True, smoothing=[[1.0]]))
