"""`upsample(..., sampling="area")`."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import pacx
from pacx.cli.demo import motorcycle
from tests.image.scenes import area_means, noise, two_regions

upsample = partial(pacx.image.upsample, sampling="area")


# OpenCV contrib's weighted median after bicubic enlargement, from benchmarks/image_quality.py.
@pytest.mark.parametrize(("factor", "weighted_median"), [(4, 1.501), (8, 2.443), (16, 3.636)])
def test_it_beats_a_weighted_median_on_the_motorcycle(factor, weighted_median):
    scene = motorcycle(1)
    low = area_means(scene.low, [size // factor for size in scene.low.shape])
    assert scene.rmse(upsample(low, scene.guide)) <= 0.75 * weighted_median


@pytest.mark.parametrize(
    ("small", "large"),
    [((10, 13), (40, 52)), ((9, 7), (41, 53)), ((30, 40), (41, 53)), ((12, 4, 6), (12, 16, 21))],
)
def test_an_edge_inside_the_cells_is_restored(small, large):
    truth = two_regions(*large).astype(np.float32)
    low = area_means(truth, small)
    found = upsample(low, truth, ndim=len(large))
    assert_array_equal(found.round(), truth)
    linear = ndimage.zoom(low, np.divide(large, small), order=1, mode="nearest", grid_mode=True)
    assert np.abs(found - truth).mean() < np.abs(linear - truth).mean() / 5


@settings(max_examples=15)
@given(st.integers(20, 30), st.integers(0, 150))
def test_a_ramp_keeps_its_place_at_any_ratio(small, extra):
    large = small + extra
    ramp = (np.arange(small, dtype=np.float32) + 0.5) / small
    places = (np.arange(large) + 0.5) / large
    error = upsample(ramp, np.zeros(large), ndim=1) - places
    assert np.abs(error)[np.abs(places - 0.5) < 0.5 - 6 / small].max() <= 0.2 / large


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_it_stays_in_the_range_of_the_valid_values(dtype):
    low, mask = (100 + 50 * noise(7, 9, 2)).astype(dtype), noise(7, 9) > 0.2
    low[~mask] = 255
    found = upsample(low, noise(30, 40, 3), mask=mask)
    assert found.dtype == dtype
    assert (found >= low[mask].min(0)).all()
    assert (found <= low[mask].max(0)).all()


def test_holes_are_filled_as_far_as_the_radius_and_what_they_hold_has_no_effect():
    near = two_regions(64, 80)
    truth = np.where(near, np.float32(800), np.float32(3000))
    low, mask = area_means(truth, (16, 20)), np.ones((16, 20), bool)
    mask[2:9, 1:8] = mask[12, 11] = False
    found = upsample(np.where(mask, low, np.nan), near)
    assert_array_equal(upsample(np.where(mask, low, np.float32(-1e30)), near, mask=mask), found)
    unfilled = np.zeros(near.shape, bool)
    unfilled[16:28, 12:24] = True
    assert_array_equal(np.isnan(found), unfilled)
    assert np.abs(found - truth)[~unfilled].mean() < 5
    assert np.abs(upsample(low, near, mask=mask, radius=16) - truth).mean() < 5


def test_units_change_nothing():
    low, guide = noise(5, 6), noise(20, 24, 3)
    assert_allclose(upsample(low * 1e20, guide * 1e-20) / 1e20, upsample(low, guide), atol=1e-4)


def test_noise_in_low_is_removed_and_the_edge_stays():
    near = two_regions(96, 128)
    truth = 10 * near + np.linspace(0, 5, 128, dtype=np.float32)
    low = area_means(truth, (24, 32)) + np.random.default_rng(0).normal(0, 0.5, (24, 32))
    assert np.std(upsample(low.astype(np.float32), near) - truth) < 0.25


def test_a_ratio_of_one_and_a_constant_come_back():
    low = two_regions(8, 9) + np.arange(9, dtype=np.float32) ** 2
    assert_allclose(upsample(low, noise(8, 9, 3)), low, atol=1e-5)
    assert_array_equal(upsample(np.full((1, 1), 3, np.float32), noise(40, 9)), 3)


def test_a_huge_value_gives_no_nan():
    low = noise(6, 6) / 1000
    low[0, 0] = -3.4e38
    with np.errstate(over="ignore"):
        assert np.isfinite(upsample(low, noise(24, 24))).all()
