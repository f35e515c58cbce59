"""Every kernel compiles, with NVVM and no GPU."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from numba.cuda import dispatcher

from pacx.kernels.numba_cuda import launch, plan
from tests.numba_cuda import plans

OLDEST = (7, 5)


@pytest.fixture(autouse=True)
def oldest_card(monkeypatch):
    """A device function asks the driver for the card, even under compile_ptx."""
    card = SimpleNamespace(compute_capability=OLDEST)
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: card)


def ptx_of(step):
    return cuda.compile_ptx(step.kernel.py_func, launch.signature(step), cc=OLDEST)[0]


def float64_instructions(ptx):
    return re.findall(r"^\s*[a-z][\w.]*\.f64\b.*", ptx, re.MULTILINE)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", sorted(kernel.__name__ for kernel in plans.KERNELS))
def test_kernel_compiles_to_ptx_of_its_own_precision(name, dtype):
    ptx = ptx_of(next(s for s in plans.of_every_kernel(dtype) if s.kernel.__name__ == name))
    assert ptx.count(".entry") == 1
    assert not re.search(r"^\s*(atom|red)\.", ptx, re.MULTILINE)
    if dtype == "float32":
        assert float64_instructions(ptx) == []
    else:
        assert not re.search(r"\b(ld|st)(\.global)?\.f32", ptx)


def test_a_stray_python_float_would_be_noticed():
    def scale(array):
        array[cuda.grid(1)] *= 0.1

    step = plan.Launch(cuda.jit(scale), 3, (plans.Memory().allocate((3,), "float32"),))
    assert float64_instructions(ptx_of(step))


def stored_bits(ptx):
    return set(map(int, re.findall(r"^\s*st(?:\.global)?\.[a-z](\d+)", ptx, re.MULTILINE)))


@pytest.mark.parametrize(
    ("source", "target", "cast"),
    [
        ("int64", "float64", "cvt.rn.f64.s64"),
        ("uint16", "float32", "cvt.rn.f32.u16"),
        ("float16", "float32", "cvt.f32.f16"),
        ("float16", "float64", "cvt.f64.f16"),
        ("float32", "float16", "cvt.rn.f16.f32"),
        ("float64", "float16", "cvt.rn.f16.f64"),
    ],
)
def test_numba_arrays_are_cast_by_value(source, target, cast):
    allocate = plans.Memory().allocate
    ptx = ptx_of(plan.copy(allocate((2, 3), source), allocate((2, 3), target)))
    assert cast in ptx
    assert stored_bits(ptx) == {8 * np.dtype(target).itemsize}


@pytest.mark.parametrize(("dtype", "bits"), [("bool", 8), ("float16", 16)])
def test_numba_arrays_of_narrow_dtypes_can_be_filled(dtype, bits):
    assert stored_bits(ptx_of(plan.fill(1, plans.Memory().allocate((3,), dtype)))) == {bits}
