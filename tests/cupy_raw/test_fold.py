"""The gradient of a border that was written out."""

import pytest

from pacx.kernels.cupy_raw.plan.variant import Sample
from tests.cupy_raw.variants import check


@pytest.mark.exhaustive
@pytest.mark.parametrize("border", ["zeros", "edge", "reflect"])
@pytest.mark.parametrize("size", [(1,), (2,), (4,), (20,), (2, 1, 3)])
def test_a_border_that_is_wider_than_the_picture_folds_back(size, border):
    window = (5, 3, 15)[-len(size) :]
    shapes = {"x": (2, 9, *size), "kernel": (2, 1, *window, *size)}
    options = {"kernel_size": window, "padding": "same", "border": border}
    sample = Sample("pool", shapes, options, channels_last=len(size) > 1)
    _, backward = check(None, sample, "float32", wrt=["x"], tuned=False).schedules
    assert backward.launches[-1].kernel.name == "fold"
