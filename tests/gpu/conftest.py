"""These tests need a GPU: `make test` runs them on the virtual one, and `make test-gpu` on a card.

    python -m tests.virtual_gpu -m pytest tests/gpu

They run on each `backend:framework` in PACX_TEST_BACKENDS. CuPy makes the streams for all.
"""

import importlib

import pytest

from pacx import kernels
from pacx.kernels import driver
from tests import targets, virtual_gpu
from tests.selection import deselect


def pytest_configure(config):
    for name in targets.required():
        backend = kernels.check_name("PACX_TEST_BACKENDS", name.partition(":")[0])
        if kernels.BACKENDS[backend].device != "cuda":
            raise pytest.UsageError(
                f"tests/gpu is for CUDA backends, not {name}: see make test-gpu"
            )
        if reason := kernels.BACKENDS[backend].obstacle():
            raise pytest.UsageError(f"{backend} cannot run here: {reason}")
        if name.endswith(":torch"):  # the suite holds float32 to float32's precision
            importlib.import_module("torch").backends.cudnn.allow_tf32 = False


def pytest_report_header():
    cards = driver.probe().cards
    lines = [f"cuda:{ordinal}: {card.name}" for ordinal, card in enumerate(cards)]
    return lines if len(cards) > 1 else [*lines, "NOT RUN: test_two_devices.py needs two GPUs"]


def pytest_ignore_collect(collection_path):
    if collection_path.name == "test_two_devices.py":
        return len(driver.probe().cards) < 2 or None
    if collection_path.name == "test_torch.py":
        return not any(name.endswith(":torch") for name in targets.required()) or None
    return None


def pytest_collection_modifyitems(config, items):
    deselect(config, items, "card" if virtual_gpu.is_running() else "virtual")
    deselect(config, items, "skip")  # pytest's mark on a test for arrays that this run lacks


@pytest.fixture(autouse=True)
def _no_fault():
    """A kernel's fault fails the test that caused it, and no other."""
    yield
    assert not (virtual_gpu.is_running() and virtual_gpu.take_fault())


def pytest_generate_tests(metafunc):
    """`on_torch` and its like are those of the run's targets that take such arrays."""
    kinds = {"on_torch": ["torch"], "on_cupy": ["cupy"], "on_numba": ["numba"]}
    for fixture, frameworks in (kinds | {"capturable": ["cupy", "torch"]}).items():
        if fixture in metafunc.fixturenames:
            names = [name for name in targets.required() if name.partition(":")[2] in frameworks]
            metafunc.parametrize(fixture, [*map(targets.open_target, names)], ids=names)
