"""`pacx upsample --labels` and `pacx refine`."""

import re

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pacx
from pacx.cli import panels
from pacx.image import classes, refine_labels
from tests.cli.pictures import PALETTE, ROUGH, SMALL, TRUTH, load, save
from tests.image.scenes import noise

PHOTO = PALETTE[TRUTH]


@pytest.fixture(autouse=True)
def photo(pacx_command):
    save("photo.png", PHOTO)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize(
    ("command", "given"),
    [("upsample", SMALL), ("upsample --labels --sampling area", SMALL), ("refine", ROUGH)],
)
def test_a_palette_picture_keeps_its_classes_and_its_palette(typed, command, given, suffix):
    save(f"a{suffix}", given, PALETTE)
    assert typed(f"{command} a{suffix} photo.png -o b{suffix}") == ""
    assert set(np.unique(load(f"b{suffix}"))) == {0, 5, 15}
    assert (load(f"b{suffix}") != TRUTH).mean() < 0.005 < (ROUGH != TRUTH).mean()
    with Image.open(f"b{suffix}") as image:
        assert image.getpalette() == PALETTE.ravel().tolist()


def test_a_palettes_transparency_is_kept_or_refused(typed, refused):
    Image.fromarray(SMALL).convert("P").save("a.png", transparency=0)
    assert "transparency; use .png" in refused("upsample a.png photo.png -o b.tif")
    typed("upsample a.png photo.png -o b.png")
    with Image.open("b.png") as image:
        assert image.has_transparency_data


@pytest.mark.parametrize(
    "names",
    [PALETTE, np.arange(256) * 2**55 - 7, np.arange(256, dtype="f4"), np.arange(256) > 9],
    ids=["colours", "int64", "float32", "bool"],
)
@pytest.mark.parametrize(("command", "given"), [("upsample --labels", SMALL), ("refine", ROUGH)])
def test_classes_may_be_anything(typed, names, command, given):
    np.save("a.npy", names[given])
    typed(f"{command} a.npy photo.png -o b.npy")
    found = np.load("b.npy")
    assert (found.dtype, found.shape) == (names.dtype, names[TRUTH].shape)
    assert set(np.unique(found)) == set(np.unique(names[given]))
    assert (found != names[TRUTH]).mean() < 0.02


@pytest.mark.parametrize(("command", "step"), [("upsample --labels", 4), ("refine --steps 1", 1)])
def test_void_is_filled_as_far_as_it_can_be_and_is_no_class(typed, command, step):
    given = TRUTH[step // 4 :: step, step // 4 :: step].copy()
    given[:, : 32 // step] = 255
    save("a.png", given, PALETTE)
    typed(f"{command} a.png photo.png --invalid 255 --sigma-spatial 3 -o b.png")
    assert (load("b.png")[:, :20] == 255).all()
    assert (load("b.png")[:12, 28:32] == 0).all()
    assert (load("b.png") == TRUTH)[:, 32:].mean() > 0.99


def test_many_classes_cost_only_those_nearby(typed, monkeypatch):
    numbers = np.arange(12 * 16).reshape(12, 16) * 300
    np.save("a.npy", numbers)
    one_hot = (numbers[..., None] == numbers.ravel()).astype(np.float32)
    expected = numbers.ravel()[pacx.image.upsample(one_hot, noise(48, 64)).argmax(-1)]
    np.save("guide.npy", noise(48, 64))
    channels, run = [], pacx.api._run
    monkeypatch.setattr(
        pacx.api, "_run", lambda call: channels.append(call.arrays["x"].shape[1]) or run(call)
    )
    monkeypatch.setattr(classes, "_TILE_PIXELS", 16**2)
    monkeypatch.setattr(classes, "_LEAST_TILE_IN_OVERLAPS", 1)
    for most_scores, most_channels in ((2**25, 64), (1, 17)):
        monkeypatch.setattr(classes, "_MOST_SCORES", most_scores)
        channels.clear()
        typed("upsample a.npy guide.npy --labels -o b.npy")
        assert_array_equal(np.load("b.npy"), expected)
        assert max(channels) <= most_channels


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_grey_file_is_a_probability_of_its_types_maximum(typed, dtype):
    white = np.iinfo(dtype).max
    mask = np.where(ROUGH == 15, 245, 10).astype(dtype) * (white // 255)
    save("a.png", mask)
    assert typed("refine a.png photo.png -o b.png") == ""
    assert load("b.png").dtype == dtype
    assert_allclose(
        load("b.png"), white * refine_labels(mask / np.float32(white), PHOTO), atol=0.51
    )
    assert ((load("b.png") > white / 2) != (TRUTH == 15)).mean() < 0.005


@pytest.mark.parametrize(("marker", "option"), [(255, ""), (0, ""), (0, "--argmax")])
def test_a_refined_probability_is_never_taken_for_a_hole(pacx_command, marker, option):
    mask = np.where(ROUGH == 15, 254, 1).astype(np.uint8)
    mask[3, 3] = marker
    tifffile.imwrite("a.tif", mask, extratags=[(42113, "s", 0, str(marker))])
    status, out, _ = pacx_command(*f"refine a.tif photo.png {option} -o b.tif".split())
    assert (status, "holes" in out) == (0, False)
    with tifffile.TiffFile("b.tif") as tiff:
        assert (tiff.asarray() == marker).any()
        assert 42113 not in tiff.pages[0].tags


def test_the_preview_shows_the_likelier_of_two_classes(typed):
    save("a.png", np.where(ROUGH == 15, 245, 10).astype(np.uint8))
    typed("refine a.png photo.png --argmax -o b.png --preview c.png")
    result = np.array_split(load("c.png"), 3, axis=1)[2]
    assert (result == panels.VALUE_COLORS[-1]).all(-1).mean() > 0.2


def test_a_grey_file_of_small_numbers_is_labels(typed):
    save("a.png", ROUGH)
    assert typed("refine a.png photo.png -o b.png") == ""
    assert (load("b.png") != TRUTH).mean() < 0.005
    typed("refine a.png photo.png --probabilities -o b.png")
    assert load("b.png").max() < 5


def test_probabilities_with_options_and_their_likeliest_class(typed):
    given = (np.eye(16)[ROUGH] + noise(48, 64, 16)).astype(np.float32)
    np.save("a.npy", np.moveaxis(given, -1, 0))
    line = "refine a.npy photo.png --channel-axis 0 --steps 2 --strength 0.5"
    expected = refine_labels(given, PHOTO, steps=2, strength=0.5)
    typed(f"{line} -o b.npy")
    assert_allclose(np.moveaxis(np.load("b.npy"), 0, -1), expected, atol=1e-6)
    typed(f"{line} --argmax -o b.png --preview c.png")
    assert_array_equal(load("b.png"), expected.argmax(-1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("refine logits.npy photo.png -o x.npy", "expected probabilities; apply a softmax"),
        ("refine small.png photo.png -o x.png", "small.png is 16 x 12 .* pacx upsample"),
        ("refine small.png photo.png --steps -1 -o x.png", "steps must be from 0"),
        ("upsample logits.npy photo.png --labels -o x.npy", "not whole, expected labels"),
        ("upsample small.png photo.png --labels -o x.jpg", "JPEG would blur the classes"),
    ],
)
def test_refusals(refused, line, message):
    np.save("logits.npy", noise(48, 64, 4) - 0.5)
    save("small.png", SMALL)
    assert re.search(message, refused(line))
