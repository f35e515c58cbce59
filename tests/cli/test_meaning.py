"""What the values are: measurements, labels, probabilities, vectors or colours; and their scale."""

from pathlib import Path

import cv2
import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data

from pacx.image import bilateral_filter, upsample
from tests.cli.pictures import DEPTH, PALETTE, PHOTO, ROUGH, SMALL, TRUTH, load, save
from tests.image.scenes import noise

GRID = np.arange(1, 101, dtype=np.uint16).reshape(10, 10)
CELLS = GRID.repeat(6, 0).repeat(6, 1)
SPOT = np.pad(np.ones((5, 5), np.uint8), [(7, 148), (9, 186)])
VOID = np.pad(np.choose(TRUTH // 5, [1, 5, 0, 13])[:, 6:], [(0, 0), (6, 0)], constant_values=255)
SEGMENTATIONS = {
    "cells that touch": CELLS,
    "cells from 1000": CELLS + 999,
    "cells apart": CELLS * np.tile(np.pad(np.ones((4, 4), np.uint16), 1), (10, 10)),
    "cells with any ids": np.random.default_rng(0).permutation(2**16).astype("u2")[CELLS],
    "small cells with any ids": CELLS * np.outer(*[np.arange(60) % 6 < 4] * 2) * 7,
    "one small object": SPOT,
    "classes and a void": VOID.astype(np.uint8),
    "one class and a void": np.where(TRUTH == 15, 255, 1).astype(np.uint8),
}
SOFT = (255 * gaussian_filter((ROUGH == 15) * 1.0, 2)).round().astype(np.uint8)


@pytest.fixture(autouse=True)
def photo(pacx_command):
    save("photo.png", PHOTO)


@pytest.mark.parametrize("name", SEGMENTATIONS)
@pytest.mark.parametrize(
    ("line", "step"),
    [("refine a.png b.png", 1), ("upsample a.png b.png", 2), ("filter a.png --guide b.png", 1)],
)
def test_ids_are_labels_with_no_flag(summary, name, line, step):
    ids = SEGMENTATIONS[name]
    save("a.png", ids[::step, ::step])
    save("b.png", PALETTE[np.unique(ids, return_inverse=True)[1]] * (ids[..., None] > 0))
    assert " labels;" in summary(f"{line} -o c.png")
    assert set(np.unique(load("c.png"))) == set(np.unique(ids))
    assert (load("c.png") == ids).mean() > 0.98


@pytest.mark.parametrize(("command", "step"), [("upsample", 3), ("refine --steps 1", 1)])
@pytest.mark.parametrize("name", ["palette.png", "colours.png"])
def test_many_classes_in_colour_are_labels(summary, command, step, name):
    ids = np.arange(300).reshape(15, 20).repeat(9, 0).repeat(9, 1)[::step, ::step]
    save("palette.png", np.uint8(ids % 250), PALETTE)
    save("colours.png", np.uint8(noise(300, 3) * 255)[ids])
    save("guide.npy", noise(135, 180))
    assert " labels;" in summary(f"{command} {name} guide.npy -o b.png")


@pytest.mark.parametrize(("line", "given"), [("upsample", SMALL), ("refine", ROUGH)])
@pytest.mark.parametrize(
    ("name", "colours"),
    [
        ("a.png", PALETTE * np.uint16(257)),
        ("a.tif", np.uint16(noise(256, 3) * 65535)),
        ("a.npy", np.int64(PALETTE)),
    ],
    ids=["png", "tif", "npy"],
)
def test_colours_of_more_than_8_bits_are_labels_too(summary, line, given, name, colours):
    save(name, colours[given])
    assert " labels;" in summary(f"{line} {name} photo.png -o b{name}")
    assert (load(f"b{name}")[..., None, :] == colours[[0, 5, 15]]).all(-1).any(-1).all()
    assert (load(f"b{name}") == colours[TRUTH]).mean() > 0.99


def test_one_hot_integers_are_probabilities(summary):
    save("a.npy", np.eye(4, dtype=np.int64)[ROUGH // 5])
    assert "labels" not in summary("refine a.npy photo.png -o b.npy")
    assert_allclose(load("b.npy").sum(-1), 1, atol=1e-5)


def test_speckled_ids_are_refined_as_labels_and_enlarged_once_a_flag_says(typed, refused):
    speckled = np.where(noise(48, 64) < 0.3, noise(48, 64, seed=1) * 21, TRUTH).astype(np.uint8)
    save("a.png", speckled)
    typed("refine a.png photo.png -o b.png")
    assert (load("b.png") == TRUTH).mean() > 0.95
    save("a.png", speckled[::2, ::2])
    assert "--labels or --measurements" in refused("upsample a.png photo.png -o b.png")
    typed("upsample a.png photo.png --measurements -o b.png")
    assert_array_equal(load("b.png"), upsample(speckled[::2, ::2], PHOTO))


@pytest.mark.parametrize("name", ["thin.png", "deep.png", "square.png", "clipped.png", "a.jpg"])
def test_a_mask_with_soft_or_noisy_edges_is_a_probability(summary, name):
    half, square = np.zeros((2, 48, 64))
    half[:, 30:], square[10:30, 20:40] = 1, 1
    save("thin.png", np.uint8(np.round(255 * gaussian_filter(half, 0.5))))
    save("deep.png", np.uint16(np.round(65535 * gaussian_filter(half, 1))))
    save("square.png", np.uint8(np.round(20 + 210 * gaussian_filter(square, 0.5))))
    save("clipped.png", np.uint8(np.clip(260 * square - 20 + 26 * noise(48, 64), 0, 255)))
    save("a.jpg", np.uint8(255 * square), quality=95)
    for command in ("refine", "upsample"):
        assert "labels" not in summary(f"{command} {name} photo.png -o b.png")


@pytest.mark.parametrize("classes", [(0, 1, 2, 3), (1, 5, 13, 255)])
def test_thin_rings_of_classes_are_no_soft_edge(summary, classes):
    save("a.png", np.uint8(classes)[np.clip(np.arange(16) - 6, 0, 3)] + 0 * SMALL)
    assert " labels;" in summary("upsample a.png photo.png -o b.png")


@pytest.mark.parametrize("command", ["filter", "denoise"])
def test_a_posterised_photograph_needs_no_flag_and_spread_classes_do_not_mix(summary, command):
    save("a.png", data.camera()[::8, ::8] // 32 * 32)
    assert "labels" not in summary(f"{command} a.png -o b.png")
    save("a.png", np.choose(TRUTH // 5, [0, 8, 0, 255]).astype(np.uint8))
    summary(f"{command} a.png -o b.png")
    assert_array_equal(load("b.png"), load("a.png"))


def test_two_gentle_planes_in_millimetres_are_no_classes(summary):
    save("a.png", np.uint16(800 + np.arange(64) // 10 + 900 * (TRUTH == 15)))
    assert "labels" not in summary("upsample a.png photo.png -o b.png")


@pytest.mark.parametrize("guide", [np.dstack([np.uint8(255) * (TRUTH == 15)] * 3), TRUTH // 5 + 1])
def test_a_grey_photograph_beside_any_segmentation_is_swapped(refused, guide):
    save("a.png", PHOTO[..., 0] // 2 + 64)
    save("b.png", guide)
    assert "looks like a photograph" in refused("refine a.png b.png -o c.png")


def test_a_faint_probability_is_refused_and_not_erased(refused):
    save("a.png", SOFT.astype(np.uint16))
    assert "--labels or --probabilities" in refused("refine a.png photo.png -o b.png")


@pytest.mark.parametrize(
    ("frames", "are_labels"),
    [
        ([ROUGH, np.where(ROUGH == 15, 255, 0), ROUGH * 0], True),
        ([SOFT, SOFT[::-1], (ROUGH == 15) * 3], False),
    ],
)
def test_a_folder_is_decided_once(typed, frames, are_labels):
    Path("rough").mkdir()
    for index, frame in enumerate(frames):
        save(f"rough/{index}.png", frame.astype(np.uint8))
    typed("refine rough photo.png -o found")
    typed(f"refine rough photo.png --{'labels' if are_labels else 'probabilities'} -o told")
    for index in range(3):
        assert_array_equal(load(f"found/{index}.png"), load(f"told/{index}.png"))


def test_a_folder_of_both_kinds_is_refused(refused):
    Path("rough").mkdir()
    save("rough/a.png", ROUGH)
    save("rough/b.png", SOFT)
    assert "a.png looks like classes, and rough/b.png" in refused("refine rough photo.png -o out")


@pytest.mark.parametrize("name", ["cut-out.png", "photo.png", "grey.png", "floats.npy", "gif.png"])
def test_a_photograph_is_no_segmentation(typed, refused, name):
    save("mask.png", np.uint8(255) * (TRUTH == 15))
    save("cut-out.png", np.dstack([PALETTE[TRUTH], load("mask.png")]))
    save("grey.png", PHOTO[..., 0] // 2 + 64)
    save("floats.npy", PHOTO / np.float32(255))
    Image.fromarray(PHOTO).quantize().save("gif.png")
    assert "looks like a photograph" in refused(f"refine {name} mask.png -o a.npy")
    typed(f"refine {name} mask.png --probabilities -o a.npy")


@pytest.mark.parametrize(
    "line",
    [
        "filter grey.png",
        "filter grey.png --guide colour.png",
        "filter colour.png",
        "filter deep.png",
        "filter deep-grey.png",
        "filter palette.png",
        "denoise grey.png",
        "upsample grey.png colour.png",
        "upsample deep.png colour.png",
        "upsample depth.npy palette.png",
        "upsample mask.png photo.png",
        "refine mask.png photo.png",
        "filter mask.png",
    ],
)
def test_ordinary_files_need_no_flag(summary, line):
    colour = data.astronaut()[30:222:4, 130:386:4] // 2 + np.uint8(60)
    colour[:10, :20] = 0
    save("colour.png", colour)
    save("grey.png", colour[..., 1])
    save("deep.png", colour * np.uint16(257))
    save("deep-grey.png", colour[..., 1] * np.uint16(257))
    Image.fromarray(colour).quantize(64).save("palette.png")
    save("depth.npy", DEPTH / np.float32(1000))
    save("mask.png", np.uint8(255) * (TRUTH == 15))
    assert "labels" not in summary(f"{line} -o a.tif")


@pytest.mark.parametrize(
    ("values", "command"), [(DEPTH, "upsample"), (SMALL, "upsample"), (SOFT, "refine")]
)
def test_lossless_formats_give_one_result(typed, values, command):
    for suffix in ("png", "tif", "pgm", "npy", "nii"):
        save(f"a.{suffix}", values)
        typed(f"{command} a.{suffix} photo.png -o {suffix}.npy")
        assert_array_equal(load(f"{suffix}.npy"), load("png.npy"), strict=True)


def test_a_probability_saved_in_three_equal_channels_is_one(typed):
    save("a.png", SOFT)
    save("a.webp", SOFT, lossless=True)
    typed("refine a.png photo.png -o b.png")
    typed("refine a.webp photo.png -o c.png")
    assert_array_equal(load("c.png"), load("b.png"))


@pytest.mark.parametrize(
    "grey",
    [np.uint8(255) * (SMALL == 15), np.uint16(800 + np.arange(16) // 4 + 900 * (SMALL == 15))],
    ids=["a mask", "gentle planes"],
)
def test_grey_saved_in_three_equal_channels_is_no_more_labels_than_in_one(summary, grey):
    for values in (grey, np.dstack([grey] * 3)):
        save("a.png", values)
        assert "labels" not in summary("upsample a.png photo.png -o b.png")


def test_a_nifti_file_may_say_that_it_holds_labels(summary):
    image = nibabel.Nifti1Image(DEPTH.T, np.eye(4))
    image.header.set_intent("label")
    image.to_filename("a.nii")
    assert " labels;" in summary("upsample a.nii photo.png -o b.nii")


def test_labels_are_not_denoised(refused):
    save("a.png", TRUTH)
    assert "--measurements" in refused("denoise a.png -o b.png")


def test_flow_is_scaled_on_each_axis(typed):
    flow = np.broadcast_to(np.float32([1.5, -2]), (24, 16, 2)).copy()
    flow[3, 4] = 1e10
    cv2.writeOpticalFlow("a.flo", flow)
    typed("upsample a.flo photo.png --stretch -o b.flo")
    assert_allclose(cv2.readOpticalFlow("b.flo"), np.full((48, 64, 2), [6, -4]), rtol=1e-5)
    typed("upsample a.flo photo.png --stretch --measurements -o b.npy")
    assert_allclose(load("b.npy"), np.full((48, 64, 2), [1.5, -2]), rtol=1e-5)


def test_flow_at_rest_is_no_hole(typed):
    cv2.writeOpticalFlow("a.flo", np.float32((30 + noise(12, 16, 2)) * (SMALL == 15)[..., None]))
    typed("upsample a.flo photo.png -o b.flo")
    assert np.abs(cv2.readOpticalFlow("b.flo")[TRUTH != 15]).mean() < 1


@pytest.mark.parametrize(("flag", "factors"), [("", 1), ("--flow", [4, 2]), ("--disparity", 4)])
def test_an_array_is_scaled_only_when_a_flag_says(typed, flag, factors):
    save("a.npy", noise(24, 16, 2))
    typed(f"upsample a.npy photo.png --stretch {flag} -o b.npy")
    assert_allclose(load("b.npy"), upsample(noise(24, 16, 2), PHOTO) * factors, atol=1e-5)


def kitti(flow, valid):
    return np.dstack([flow * valid[..., None] * 64 + 2**15, valid]).astype(np.uint16)


def test_kittis_flow_has_holes_and_is_scaled(summary):
    valid = (noise(12, 16) > 0.3) & (np.arange(16) < 9)
    save("a.png", kitti(np.array([10, -3]), valid))
    assert "pixels are still holes" in summary("upsample a.png photo.png -o b.png")
    filled = load("b.png")[..., 2] == 1
    assert filled[:, :30].all()
    assert not filled[:, 56:].any()
    assert_array_equal(load("b.png"), kitti(np.array([40, -12]), filled))
    summary("upsample a.png photo.png -o b.flo")
    expected = np.where(filled[..., None], [40, -12], 1e10)
    assert_allclose(cv2.readOpticalFlow("b.flo"), expected, rtol=1e-5)
    save("a.npy", load("a.png"))
    summary("upsample a.npy photo.png -o b.npy")
    assert_array_equal(load("b.npy"), kitti(np.array([10, -3]), filled))


def test_flow_that_would_overflow_its_file_is_refused(typed, refused):
    save("a.png", kitti(np.array([200, 0]), noise(12, 16) > 0.3))
    assert "would not fit in uint16" in refused("upsample a.png photo.png -o b.png")
    typed("upsample a.png photo.png -o b.flo")
    assert_allclose(cv2.readOpticalFlow("b.flo"), np.full((48, 64, 2), [800, 0]), atol=1e-3)


def scaled_file(name, stored):
    if name == "a.nii":
        save(name, stored, scaling=(0.5, -1024))
    elif name == "imagej.tif":
        save(name, stored, imagej=True, metadata={"cf": 0, "c0": -1024, "c1": 0.5})
    else:
        items = '<Item role="offset">-1024</Item><Item role="scale">0.5</Item>'
        save(name, stored, extratags=[(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")])


@pytest.mark.parametrize("name", ["a.nii", "imagej.tif", "gdal.tif"])
def test_a_slope_and_intercept_are_kept_or_applied(typed, refused, name):
    stored = DEPTH.copy()
    stored[5, 5] = 48
    scaled_file(name, stored)
    line = f"filter {name} --sigma-color 50 --invalid -1000"
    expected = bilateral_filter(stored, sigma_color=100, mask=stored != 48)
    typed(f"{line} -o b.npy")
    assert_allclose(load("b.npy"), expected * 0.5 - 1024, atol=0.5)
    typed(f"{line} -o b{name}")
    typed(f"filter b{name} --radius 0 -o c.npy")
    assert_array_equal(load("c.npy"), load("b.npy"))
    assert "--drop-scale" in refused(f"{line} -o b.png")
    typed(f"{line} --drop-scale -o b.png")
    assert_allclose(load("b.png"), expected, atol=1)


@pytest.mark.parametrize("name", ["a.pgm", "a.tif", "a.pfm"])
def test_a_maximum_or_scale_that_would_be_lost_is_refused(typed, refused, name):
    Path("a.pgm").write_bytes(b"P5 16 12 4095\n" + DEPTH.astype(">u2").tobytes())
    Path("a.pfm").write_bytes(b"Pf 16 12 -0.5\n" + DEPTH[::-1].astype("<f4").tobytes())
    save("a.tif", DEPTH, bitspersample=12)
    assert "--drop-scale" in refused(f"filter {name} -o b.npy")
    assert typed(f"filter {name} -o b{name}") == ""
    typed(f"filter {name} --drop-scale -o b.npy")
    assert_allclose(load("b.npy"), bilateral_filter(DEPTH), atol=1)


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "filter a.png --sigma-color 1000",
        "filter a.png",
        "filter a.png --guide photo.png",
        "denoise a.png --noise 200",
        *[f"upsample small.png photo.png --measurements --sampling {s}" for s in ("auto", "area")],
    ],
)
def test_black_under_no_alpha_leaves_no_fringe(typed, line, is_soft):
    alpha = SOFT[:, ::-1] if is_soft else np.uint8(255) * (SOFT[:, ::-1] > 127)
    cut_out = np.dstack([*[np.uint8(255) * (alpha > 0)] * 3, alpha])
    save("a.png", cut_out)
    save("small.png", cut_out[::4, ::4])
    typed(f"{line} -o b.png")
    found = load("b.png")
    assert (found[found[..., 3] > 0, :3] == 255).all()
    assert (found[..., 3] > 0).mean() >= 0.9 * (alpha > 0).mean()


def test_colours_count_by_their_alpha(typed):
    save("a.png", np.uint8([[[250, 200], [0, 50]]]))
    typed("filter a.png --sigma-color 1e6 --sigma-spatial 1000 -o b.png")
    assert_array_equal(load("b.png"), [[[200, 200], [200, 50]]])
