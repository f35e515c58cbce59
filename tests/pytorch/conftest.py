from typing import NamedTuple

import pytest
import torch

from pacx.kernels import reference


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Launch(NamedTuple):
    step: str
    operator: str
    inputs: dict
    outputs: dict


@pytest.fixture
def launches(monkeypatch):
    """Every launch of the reference backend, in order."""
    seen = []
    for step in ("forward", "backward"):
        real = getattr(reference, step)

        def watched(problem, inputs, outputs, context, step=step, real=real):
            seen.append(Launch(step, problem.options.operator, dict(inputs), dict(outputs)))
            real(problem, inputs, outputs, context)

        monkeypatch.setattr(reference, step, watched)
    return seen
