"""`bilateral_filter(..., exact=False)`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pacx.image import bilateral_filter
from pacx.image.bilateral import plan_filter
from pacx.image.wide_filter import WideFilter
from tests.image.scenes import defaults, noise, noisy, photograph, psnr, two_regions, wide_filter


def exact(image, guide=None, *, sigma_spatial, **options):
    radius = np.ceil(3 * np.array(sigma_spatial)).astype(int)
    return bilateral_filter(image, guide, sigma_spatial=sigma_spatial, radius=radius, **options)


@pytest.mark.parametrize("sigma_color", [None, 10, (20, 40, 30)])
def test_it_is_close_to_the_exact_filter(sigma_color):
    image = photograph("astronaut", 112).astype(np.float32)
    options = {"sigma_color": sigma_color, "sigma_spatial": 16}
    job = plan_filter(image, None, **defaults(bilateral_filter) | options | {"exact": False})
    assert isinstance(job.operation, WideFilter)
    assert psnr(job.run(), exact(image, **options)) > 52


@pytest.mark.parametrize("sigma_spatial", [8, (3, 12), (0, 9), 500])
def test_a_separate_guide_and_holes(sigma_spatial):
    guide = photograph("coffee", 61)
    image = noisy(guide[..., 1], 10).astype(np.float32)
    options = {"sigma_color": 30, "sigma_spatial": sigma_spatial, "mask": noise(61, 61) > 0.1}
    assert psnr(wide_filter(image, guide, **options), exact(image, guide, **options)) > 48


def test_a_narrow_filter_is_the_exact_one():
    image = noise(30, 40, 3)
    assert_array_equal(bilateral_filter(image, exact=False), exact(image, sigma_spatial=2))


def test_a_window_too_large_for_the_exact_filter():
    truth = two_regions(400, 400).astype(np.float32)
    found = bilateral_filter(truth + noise(400, 400) / 10, truth, sigma_spatial=1e3, exact=False)
    assert_allclose(found, truth + 0.05, atol=1e-3)


@pytest.mark.parametrize("sigma_color", [1e-2, 1e-6])
def test_ids_as_a_guide_keep_their_regions_apart(sigma_color):
    ids = np.int64(2**40) + np.where(two_regions(50, 60), 7, np.indices((50, 60))[0] // 31)
    image = (ids % 5).astype(np.float32)
    found = wide_filter(image, ids, sigma_color=sigma_color, sigma_spatial=8)
    assert_allclose(found, image, atol=1e-2)


def test_specks_stay_and_no_value_leaves_the_range():
    image = np.where(noise(50, 60, 3) > 0.02, noise(50, 60, 3, seed=1) * 20, 255).astype(np.uint8)
    found = wide_filter(image, sigma_color=10, sigma_spatial=8)
    assert np.abs(found - exact(image, sigma_color=10, sigma_spatial=8).astype(int)).max() <= 12
    assert found[image == 255].min() >= 250


def test_what_a_hole_holds_has_no_effect_and_a_wide_one_stays():
    truth = np.where(two_regions(40, 90), 1000, 900).astype(np.float32)
    mask = np.indices(truth.shape)[1] > 29
    found = wide_filter(np.where(mask, truth, np.nan), sigma_spatial=4)
    assert_array_equal(wide_filter(truth * mask, mask=mask, sigma_spatial=4), found)
    assert np.isnan(found[:, :20]).all()
    assert_allclose(found[:, 20:], truth[:, 20:], rtol=1e-4)
