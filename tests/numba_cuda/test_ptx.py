"""Every kernel compiles for the oldest card, in its own precision, with NVVM and no GPU.

tests/gpu compiles and runs them for a newer one, so only a sample is compiled here by default.
"""

import re
from types import SimpleNamespace

import pytest
from numba.cuda import dispatcher

from pacx.kernels.numba_cuda import builder, launch
from pacx.kernels.numba_cuda.compiler import cuda
from pacx.kernels.numba_cuda.views import View
from tests.numba_cuda import plans

OLDEST = (7, 5)
SAMPLE = ("exponentiate", "total_gradient")  # those with constants and library functions


@pytest.fixture(autouse=True)
def oldest_card(monkeypatch):
    """A device function asks the driver for the card, even under compile_ptx."""
    card = SimpleNamespace(compute_capability=OLDEST)
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: card)


def ptx_of(step):
    return cuda.compile_ptx(step.kernel.py_func, launch.signature(step), cc=OLDEST)[0]


def float64_instructions(ptx):
    return re.findall(r"^\s*[a-z][\w.]*\.f64\b.*", ptx, re.MULTILINE)


def every_launch():
    for dtype in ("float32", "float64"):
        for step in plans.of_every_kernel(dtype):
            name = step.kernel.__name__
            marks = () if dtype == "float32" and name in SAMPLE else pytest.mark.exhaustive
            yield pytest.param(step, dtype, marks=marks, id=f"{name}-{dtype}")


@pytest.mark.parametrize(("step", "dtype"), list(every_launch()))
def test_kernel_compiles_to_ptx_of_its_own_precision(step, dtype):
    ptx = ptx_of(step)
    assert ptx.count(".entry") == 1
    assert not re.search(r"^\s*(atom|red)\.", ptx, re.MULTILINE)
    if dtype == "float32":
        assert float64_instructions(ptx) == []
    else:
        assert not re.search(r"\b(ld|st)(\.global)?\.f32", ptx)


def test_a_stray_python_float_would_be_noticed():
    def scale(array):
        array[cuda.grid(1)] *= 0.1

    step = builder.Launch(cuda.jit(scale), 3, (View(0, (3,), (1,), "float32"),))
    assert float64_instructions(ptx_of(step))
