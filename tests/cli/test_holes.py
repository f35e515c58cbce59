"""Markers and masks: no hole is averaged in, and none is left unmarked."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

from pacx.image import bilateral_filter, denoise, upsample
from pacx.image.job import Job
from tests.cli.pictures import DEPTH, PHOTO, SMALL, TRUTH, load, save
from tests.image.scenes import noise

KNOWN = noise(12, 16, seed=3) > 0.1


@pytest.fixture(autouse=True)
def photo(pacx_command):
    save("photo.png", PHOTO)


@pytest.mark.parametrize(
    "known", [KNOWN, np.arange(192).reshape(12, 16) != 77], ids=["many", "one"]
)
@pytest.mark.parametrize(
    ("marker", "dtype", "option"),
    [
        (0, "uint16", "--invalid 0"),
        (65535, "uint16", "--invalid 65535"),
        (0, "float32", "--invalid 0"),
        (-1, "int16", "--invalid=-1"),
        (-9999, "float32", "--invalid=-9999"),
        (1e10, "float32", "--invalid 1e+10"),
        (-3.4e38, "float32", "--invalid=-3.4e+38"),
    ],
)
def test_a_likely_marker_is_refused_until_it_is_named(typed, refused, known, marker, dtype, option):
    values = np.where(known, 1.0 * DEPTH, marker).astype(dtype)
    save("a.npy", values)
    for line in ("filter a.npy", "denoise a.npy", "upsample a.npy photo.png"):
        assert f"pass {option} if they are holes" in refused(f"{line} -o b.npy")
    typed(f"{line} {option} -o b.npy")
    assert_allclose(load("b.npy"), upsample(values, PHOTO, mask=known), atol=1)


def test_none_means_no_marker(typed):
    save("a.png", DEPTH * KNOWN)
    typed("upsample a.png photo.png --invalid none -o b.png")
    assert_array_equal(load("b.png"), upsample(DEPTH * KNOWN, PHOTO))


def test_two_markers_and_a_sky_of_several_values(typed, refused):
    values = np.float32(DEPTH * KNOWN)
    values[0, :3] = 1e10, 2e10, 3e11
    save("a.npy", values)
    options = re.search("pass (.*) if", refused("upsample a.npy photo.png -o b.npy"))[1]
    typed(f"upsample a.npy photo.png {options} -o b.npy")
    assert DEPTH.min() <= load("b.npy").min() <= load("b.npy").max() <= DEPTH.max()


@pytest.mark.parametrize(
    ("values", "marker", "line"),
    [
        (np.uint16(2000 + 100.0 * SMALL), 0, "upsample a.npy photo.png"),
        (np.uint16(2000 + 100.0 * SMALL), 0, "filter a.npy"),
        (np.float32(1.5 + SMALL / 10), 0, "upsample a.npy photo.png"),
        (np.float32(2 + SMALL), 1e10, "upsample a.npy photo.png"),
    ],
)
def test_markers_among_plain_depth_are_noticed(refused, values, marker, line):
    save("a.npy", np.where(np.arange(16) > 1, values, marker))
    assert f"--invalid {marker:g} " in refused(f"{line} -o b.npy")


def test_in_8_bits_strewn_zeros_are_holes_and_a_black_patch_is_black(typed, refused):
    rows, columns = np.indices((24, 32))
    smooth = np.uint8(60 + rows + columns)
    save("a.png", smooth * (noise(24, 32) > 0.05))
    assert "--invalid 0 " in refused("upsample a.png photo.png -o b.png")
    for is_black in (rows < 4, np.hypot(rows - 12, columns - 16) < 10):
        save("a.png", smooth * ~is_black)
        typed("upsample a.png photo.png -o b.png")
        assert load("b.png").min() == 0


def test_zeros_in_8_bit_disparity_are_noticed_at_any_size(refused):
    disparity = np.nan_to_num(data.stereo_motorcycle()[2], posinf=0)
    for step, levels_per_pixel in ((4, 1), (16, 1), (16, 4), (32, 4)):
        save("a.png", np.uint8(np.round(levels_per_pixel * disparity[::step, ::step])))
        save("guide.png", np.zeros(np.multiply(load("a.png").shape, 2), np.uint8))
        assert "--invalid 0 " in refused("upsample a.png guide.png -o b.png")


@pytest.mark.parametrize("slope", [1, 9], ids=["few levels", "steep"])
def test_two_zeros_in_a_tiny_8_bit_map_are_noticed(typed, refused, slope):
    values = np.uint8(70 + slope * np.arange(16) + 0 * SMALL)
    values[3, 4] = values[8, 11] = 0
    save("a.png", values)
    assert "--invalid 0 " in refused("upsample a.png photo.png -o b.png")
    typed("upsample a.png photo.png --invalid 0 -o b.png")
    assert load("b.png").min() >= 70


def test_the_background_of_many_antialiased_objects_is_no_hole(typed):
    rows, columns = np.indices((48, 64)) % 16
    shapes = (rows > 2) & (rows < 11) & (columns > 2) & (columns < 13)
    save("a.png", np.uint8(255 * shapes.reshape(24, 2, 32, 2).mean((1, 3))))
    typed("upsample a.png photo.png --measurements -o b.png")
    assert load("b.png").min() == 0


@pytest.mark.parametrize("dtype", ["int16", "uint16", "float32"])
def test_a_scans_background_is_no_hole(typed, dtype):
    scan = np.pad(500 + 90 * noise(4, 6, 6), [(0, 0), (3, 3), (3, 3)]).astype(dtype)
    save("a.nii", scan)
    typed("filter a.nii -o b.nii")
    assert_array_equal(load("b.nii") == 0, scan == 0)


@pytest.mark.parametrize("sky", [1000, 65.535, 1e10])
@pytest.mark.parametrize("named", ["", "--invalid 0"])
def test_a_far_plane_is_noticed_beside_a_named_marker_too(typed, refused, sky, named):
    save("a.npy", np.float32(np.where(np.arange(16) > 1, DEPTH / 1000, sky)))
    line = f"upsample a.npy photo.png {named} -o b.npy"
    option = re.search("pass (.*) if", refused(line))[1]
    typed(f"{line} {option}")
    assert np.isin(load("b.npy")[load("b.npy") > 4], np.float32([0, sky])).all()
    typed(f"{line} --invalid none")


def test_values_that_reach_zero_are_no_holes(typed):
    save("a.png", np.uint16(np.maximum(noise(48, 64) - 0.3, 0) * 60000))
    typed("filter a.png -o b.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "cut-out.png", "black.png", "a.npy", "a.png"])
def test_a_mask_means_the_shape_that_it_shows(typed, name):
    valid = TRUTH != 5
    white = np.uint8(255) * valid
    save("a.jpg", white, quality=75)
    save("a.png", load("a.jpg"))
    save("a.webp", white, quality=75)
    save("cut-out.png", np.dstack([PHOTO * (noise(48, 64, 1) > 0.2), white]))
    save("black.png", np.dstack([0 * white, white]))
    save("a.npy", np.where(valid, 1, np.nan))
    save("values.npy", noise(48, 64))
    typed(f"filter values.npy --mask {name} -o b.npy")
    assert_allclose(load("b.npy"), bilateral_filter(noise(48, 64), mask=valid), atol=1e-6)


def test_a_jpeg_mask_that_is_not_black_and_white_is_refused(refused):
    save("a.jpg", TRUTH)
    assert "save it as a PNG" in refused("filter photo.png --mask a.jpg -o b.png")


@pytest.mark.parametrize("values", [np.int16(noise(48, 64) * 9 - 4), TRUTH.astype(np.int16)])
def test_integer_holes_that_stay_need_a_marker(summary, refused, values):
    save("a.npy", values)
    save("mask.npy", np.broadcast_to(np.arange(64) >= 14, (48, 64)))
    line = "filter a.npy --mask mask.npy -o b.npy"
    assert re.search("some holes .* --invalid", refused(line))
    assert "480 pixels are still holes" in summary(f"{line} --invalid -2000")
    assert_array_equal(load("b.npy")[0] == -2000, np.arange(64) < 10)


@pytest.mark.parametrize(
    ("line", "guide_size", "options"),
    [
        ("filter a.npy", None, {}),
        ("filter a.npy --guide guide.npy", (8, 24), {}),
        ("filter a.npy --guide guide.npy --labels", (8, 24), {}),
        ("denoise a.npy", None, {}),
        ("upsample a.npy guide.npy", (32, 96), {}),
        ("upsample a.npy guide.npy --labels", (20, 60), {"sampling": "point"}),
        ("upsample a.npy guide.npy --sampling area", (20, 60), {"sampling": "area"}),
    ],
)
@pytest.mark.parametrize("side", [1, -1], ids=["left", "right"])
def test_a_hole_one_pixel_too_wide_to_fill_is_refused_before_the_work(
    typed, refused, monkeypatch, line, guide_size, options, side
):
    values, guide = noise(8, 24), guide_size and noise(*guide_size)
    function = {"f": bilateral_filter, "d": denoise, "u": upsample}[line[0]]
    masks = [np.broadcast_to(np.arange(24) >= width, (8, 24))[:, ::side] for width in range(1, 9)]
    arrays = [values, guide] if guide_size else [values]
    too_wide = next(
        i for i, mask in enumerate(masks) if np.isnan(function(*arrays, mask=mask, **options)).any()
    )
    save("a.npy", np.int16(values * 900))
    save("guide.npy", arrays[-1])
    save("mask.npy", masks[too_wide - 1])
    typed(f"{line} --mask mask.npy -o b.npy")
    save("mask.npy", masks[too_wide])
    monkeypatch.delattr(Job, "run_in_pieces")
    assert "--invalid" in refused(f"{line} --mask mask.npy -o b.npy")


def test_holes_of_a_cut_out_that_cannot_be_marked_are_refused_before_the_work(refused, monkeypatch):
    save("a.png", np.dstack([PHOTO, np.uint8(255) * (TRUTH != 5)]))
    save("mask.npy", np.broadcast_to(np.arange(64) >= 14, (48, 64)))
    monkeypatch.delattr(Job, "run_in_pieces")
    assert "--invalid" in refused("filter a.png --mask mask.npy -o b.png")


def test_a_mean_never_becomes_the_marker(typed):
    save("a.npy", np.int16([[-5, 0, 5]]))
    typed("filter a.npy --invalid 0 --radius 1 -o b.npy")
    assert_array_equal(load("b.npy"), [[-5, 1, 5]])


def test_a_no_data_value_becomes_nan_where_its_tag_is_lost(typed):
    save("a.tif", np.float32([[2.5, -9999, -9999]]), extratags=[(42113, "s", 0, "-9999")])
    typed("filter a.tif --radius 1 -o b.npy")
    assert_allclose(load("b.npy"), [[2.5, 2.5, np.nan]], rtol=1e-6)
