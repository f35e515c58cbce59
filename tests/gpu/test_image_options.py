"""The rest of `pacx.image` on CuPy: area sampling, batches, chunks and labels in files."""

from functools import partial

import cupy
import dask.array as da
import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

from pacx.cli import main
from pacx.image import bilateral_filter, refine_labels, upsample
from tests.image.scenes import noise, two_regions

HOLED = noise(4, 5, 2)
HOLED[2, 3, 0] = np.nan
PHOTO = (noise(9, 11, 3) * 255).astype(np.uint8)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        pytest.param(partial(upsample, sampling="area"), (HOLED, PHOTO), id="areas"),
        pytest.param(partial(bilateral_filter, radius=1, mode="reflect"), (HOLED,), id="filter"),
        pytest.param(
            partial(refine_labels, steps=1), (HOLED, noise(4, 5).astype(float)), id="refine"
        ),
        pytest.param(
            partial(upsample, ndim=2), (noise(2, 4, 5, 25), noise(2, 9, 11, 3)), id="batch"
        ),
    ],
)
def test_cupy_gets_numpys_result(function, arrays):
    found = function(*map(cupy.asarray, arrays))
    assert isinstance(found, cupy.ndarray)
    assert found.flags.c_contiguous
    assert_allclose(found.get(), function(*arrays, backend="reference"), atol=1e-4)


@pytest.mark.exhaustive
def test_dask_chunks():
    lazy = upsample(cupy.asarray(HOLED), da.from_array(cupy.asarray(PHOTO), (5, 11, 3)))
    found = lazy.compute(scheduler="synchronous")
    assert_allclose(found.get(), upsample(HOLED, PHOTO, backend="reference"), atol=1e-4)


@pytest.mark.exhaustive
def test_labels_in_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = 7 * two_regions(9, 12)
    np.save("low.npy", labels[1::3, 1::3])
    np.save("guide.npy", labels)
    line = "upsample low.npy guide.npy --labels --backend cupy_raw -o out.npy"
    assert main(line.split()) == 0
    assert_array_equal(np.load("out.npy"), labels)


def test_numbas_arrays_are_told_to_become_cupys():
    with pytest.raises(TypeError, match=r"cupy\.asarray views it"):
        bilateral_filter(cuda.to_device(HOLED))
