"""Arrays that pacx has no adapter for, in host memory. tests/gpu has those in CUDA memory."""

import gc
import weakref
from types import SimpleNamespace

import array_api_strict as xp
import numpy as np
import pytest
import torch
from onnxruntime import OrtValue

import pacx
from pacx.testing import assert_matches_reference
from tests.helpers import noise
from tests.watching import watch

X, GUIDE, WEIGHT = noise((1, 2, 8, 6), (1, 3, 8, 6), (4, 2, 3, 3))
Y = pacx.conv(X, GUIDE, WEIGHT, backend="reference")


class Versioned:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class Unversioned(Versioned):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class WithNamespace(Versioned):
    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda array: WithNamespace(torch.from_dlpack(array)))


@pytest.mark.parametrize("wrap", [Versioned, Unversioned, OrtValue.ortvalue_from_numpy])
def test_with_no_namespace_the_result_is_numpys(wrap):
    x, guide, weight, sigma = map(wrap, (X, GUIDE, WEIGHT, np.ones(3, np.float32)))
    y, pullback = pacx.vjp(pacx.conv, x, guide, weight, affinity=pacx.Gaussian(sigma))
    assert type(y) is np.ndarray
    np.testing.assert_allclose(y, Y, atol=1e-5)
    assert pullback(y).keys() == {"x", "guide", "weight", "sigma"}
    np.testing.assert_array_equal(pullback(wrap(y))["x"], pullback(y)["x"])
    assert_matches_reference(pacx.conv, x, guide, weight)


@pytest.mark.parametrize("device", [None, xp.Device("device1")])
def test_the_result_comes_through_the_namespace(device):
    x, guide, mask = (xp.asarray(a, device=device) for a in (X, GUIDE, X[:, :1] > 0))
    (y, valid), pullback = pacx.vjp(pacx.pool, x, guide, 3, mask=mask, return_mask=True)
    results = y, valid, pullback(y)["guide"]
    assert {(type(a), a.device) for a in results} == {(type(x), x.device)}
    assert (y.dtype, valid.dtype) == (xp.float32, xp.bool)
    assert_matches_reference(pacx.pool, x, guide, 3, mask=mask, return_mask=True)


def test_read_only_and_strided_memory_is_read_where_it_lies(monkeypatch):
    x, runs = np.repeat(X, 2, -1)[..., ::-2], []
    x.flags.writeable = False
    watch(monkeypatch, "reference", runs.append)
    y = pacx.pool(Versioned(x), Versioned(GUIDE), 3, backend="reference")
    assert runs[0].inputs["x"].address == x.ctypes.data
    np.testing.assert_array_equal(y, pacx.pool(x, GUIDE, 3, backend="reference"))


@pytest.mark.parametrize("wrap", [Versioned, Unversioned])
def test_the_producers_memory_is_released(wrap):
    x = X.copy()
    alive = weakref.ref(x)
    pacx.pool(wrap(x), wrap(GUIDE), 3)
    del x
    gc.collect()
    assert alive() is None


def test_bfloat16_and_an_empty_batch():
    x, guide = torch.tensor(X).bfloat16(), torch.tensor(GUIDE)
    for batch in (x, x[:0]):
        y = pacx.pool(WithNamespace(batch), WithNamespace(guide), 3)
        torch.testing.assert_close(y._array, pacx.pool(batch, guide, 3))


def test_what_cannot_be_read_is_refused():
    with pytest.raises(TypeError, match=r"guide is .*Unversioned, expected .*\.Versioned like x"):
        pacx.pool(Versioned(X), Unversioned(GUIDE), 3)
    with pytest.raises(TypeError, match="guide is a NumPy array"):
        pacx.pool(Versioned(X), GUIDE, 3)
    with pytest.raises(TypeError, match="x has dtype complex64"):
        pacx.pool(Versioned(X.astype("complex64")), Versioned(GUIDE), 3)
    with pytest.raises(TypeError, match="x has DLPack's dtype code"):
        pacx.pool(Versioned(torch.tensor(X).to(torch.float8_e5m2)), Versioned(GUIDE), 3)
    junk = Versioned(SimpleNamespace(__dlpack__=lambda **_: None))
    with pytest.raises(TypeError, match="expected an unused DLPack capsule"):
        pacx.pool(junk, junk, 3)
    metal = Versioned(X)
    metal.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(ValueError, match="x is on DLPack's device type 8"):
        pacx.pool(metal, metal, 3)
