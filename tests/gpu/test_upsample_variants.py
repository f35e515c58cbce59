"""`pacx.image.upsample` on CuPy arrays takes tuned kernels."""

import logging

import cupy
import numpy as np
import pytest

import pacx.image

pytestmark = pytest.mark.ampere
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("size", "channels", "sampling"),
    [
        ((16, 20), 1, "point"),
        ((9, 13), 30, "point"),
        *[
            pytest.param(size, channels, "auto", marks=exhaustive)
            for size in ((16, 20), (9, 13))
            for channels in (1, 3, 21, 210)
        ],
    ],
    ids=str,
)
def test_no_channel_goes_through_the_general_path(caplog, size, channels, sampling):
    rng = np.random.default_rng(0)
    low, guide = (
        rng.random((4, 5, channels), np.float32),
        rng.integers(0, 256, (*size, 3), np.uint8),
    )
    low[1, 2] = np.nan
    with caplog.at_level(logging.DEBUG, "pacx.cupy_raw"):
        found = pacx.image.upsample(cupy.asarray(low), cupy.asarray(guide), sampling=sampling)
    assert caplog.messages
    general = {line.partition(": ")[2] for line in caplog.messages if "takes general" in line}
    # So many channels at a ratio that is not whole go by cells, whose small K has no tuned kernel.
    by_cells = channels >= 128 and size == (9, 13)
    assert general == (
        {"pacx_adapt_cells_float32_1x5x5 pacx_output_mask_float32"} if by_cells else set()
    )
    expected = pacx.image.upsample(low, guide, sampling=sampling, backend="reference")
    np.testing.assert_allclose(found.get(), expected, atol=1e-4)
