import pytest
import torch

from tests.watching import watch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """Every launch of the reference backend, in order."""
    seen = []
    watch(monkeypatch, "reference", seen.append)
    return seen
