import pytest

import pacx
from pacx import settings
from pacx.adapters.launch import forget_plans
from pacx.kernels.numba_cpu.planning import blocking, program, sweep


@pytest.fixture(autouse=True)
def on_numba_cpu(monkeypatch):
    monkeypatch.setattr(settings, "_threads", 2)
    with pacx.use_backend("numba_cpu"):
        yield


@pytest.fixture
def retune(monkeypatch):
    """`monkeypatch.setattr`, for what plans are made from: none is kept from before or after."""
    forget_plans()
    yield monkeypatch.setattr
    forget_plans()


@pytest.fixture
def small_blocks(retune):
    """Even a small call is cut into many blocks, and every step is shared among threads."""
    retune(blocking, "SCRATCH_BYTES", 1000)
    retune(sweep, "THREADED_CYCLES", 0)
    retune(program, "THREADED_CYCLES", 0)


@pytest.fixture(params=["whole", "small_blocks"])
def any_blocks(request):
    if request.param == "small_blocks":
        request.getfixturevalue("small_blocks")
