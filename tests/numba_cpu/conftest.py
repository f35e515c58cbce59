import pytest

import pacx
from pacx import settings


@pytest.fixture(autouse=True)
def on_numba_cpu(monkeypatch):
    monkeypatch.setattr(settings, "_threads", 2)
    with pacx.use_backend("numba_cpu"):
        yield
