"""Checkpoints saved by pacx 0.1.0, which every later version must load. Never save them again.

`checkpoints.json` holds, for each kind of layer, its arguments, its `state_dict`, an input and a
guide, and the result that they gave in float64 on the reference backend.
"""

import json
from pathlib import Path

import pytest
import torch

from pacx.adapters import torch as pac

SAVED = json.loads(Path(__file__).with_name("checkpoints.json").read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def test_every_layer_has_a_checkpoint():
    assert {saved["layer"] for saved in SAVED} == {n for n in pac.__all__ if n.startswith("Pac")}


@pytest.mark.parametrize("saved", SAVED, ids=lambda saved: saved["layer"])
def test_checkpoint_loads_and_gives_its_result(saved):
    layer = getattr(pac, saved["layer"])(**saved["args"]).double()
    state = {key: tensor(values) for key, values in saved["state"].items()}
    layer.load_state_dict(state, strict=True)
    torch.testing.assert_close(layer.state_dict(), state)
    y = layer(tensor(saved["x"]), tensor(saved["guide"]))
    torch.testing.assert_close(y, tensor(saved["y"]), rtol=1e-9, atol=1e-9)
