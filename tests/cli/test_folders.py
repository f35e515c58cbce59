"""The commands on folders."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pacx.image import bilateral_filter, denoise, refine_labels, upsample
from tests.image.scenes import noise

STEMS = ("a", "b.1", "c")


def photo(index):
    return (noise(12, 16, 3, seed=index) * 255).astype(np.uint8)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def run(pacx_command):
    for folder in ("maps", "photos"):
        Path(folder).mkdir()
    for index, stem in enumerate(STEMS):
        np.save(f"maps/{stem}.npy", noise(12, 16, seed=index))
        Image.fromarray(photo(index)).save(f"photos/{stem}.{('png', 'TIF', 'bmp')[index]}")
    return lambda line: pacx_command(*line.split())


@pytest.mark.parametrize(
    ("line", "function"),
    [
        ("upsample maps photos", upsample),
        ("filter maps --guide photos", bilateral_filter),
        ("refine maps photos", refine_labels),
    ],
)
def test_files_are_paired_by_stem(run, line, function):
    Path("maps/.DS_Store").write_text("hidden")
    status, out, errors = run(f"{line} -o new/out --preview looks --separately")
    assert (status, errors) == (0, "")
    assert re.fullmatch(r"Wrote 3 of 3 files to new/out; sigma-color \S+ to \S+, sigma-.*\n", out)
    for index, stem in enumerate(STEMS):
        expected = function(noise(12, 16, seed=index), photo(index))
        assert_allclose(np.load(f"new/out/{stem}.npy"), expected, atol=1e-6)
    assert sorted(path.name for path in Path("looks").iterdir()) == [f"{s}.png" for s in STEMS]


def test_one_guide_for_all_a_folder_of_masks_and_another_format(run):
    Path("masks").mkdir()
    for index, stem in enumerate(STEMS):
        Image.fromarray(noise(12, 16, seed=index) < 0.8).save(f"masks/{stem}.png")
    assert (
        run("filter maps --guide photos/a.png --mask masks --suffix tif --separately -o out")[0]
        == 0
    )
    values = noise(12, 16, seed=2)
    with Image.open("out/c.tif") as image:
        assert_allclose(image, bilateral_filter(values, photo(0), mask=values < 0.8), atol=1e-6)


def test_bad_files_are_named_and_skipped(run):
    Path("maps/a.npy").write_bytes(Path("maps/a.npy").read_bytes()[:200])
    Path("maps/notes.txt").write_text("not a picture")
    for stem in ("alone", "twice"):
        np.save(f"maps/{stem}.npy", noise(12, 16))
    for name in ("twice.png", "twice.jpg"):
        Image.fromarray(photo(0)).save(f"photos/{name}")
    status, out, errors = run("upsample maps photos -o out")
    assert (status, out[:18]) == (1, "Wrote 2 of 5 files")
    expected = [
        "warning: maps/notes.txt: left out",
        "skipped maps/a.npy: truncated",
        "skipped maps/alone.npy: photos has no guide named alone",
        "skipped maps/twice.npy: photos/twice.jpg and photos/twice.png could each",
    ]
    for start, line in zip(expected, errors.splitlines(), strict=True):
        assert line.startswith(f"pacx upsample: {start}")
    assert sorted(path.name for path in Path("out").iterdir()) == ["b.1.npy", "c.npy"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("filter maps -o maps/", "maps: holds inputs"),
        ("filter maps -o link", "link: holds inputs"),
        ("upsample maps photos -o photos", "photos: holds inputs"),
        ("upsample maps photos -o out --preview photos", "photos: holds inputs"),
        ("filter photos -o out --preview out", "a folder of their own"),
        ("filter empty -o out", "empty: the folder holds no pictures"),
        ("filter maps --guide gone -o out", "gone: No such file"),
        ("filter maps --suffix .gif -o out", "--suffix is .gif"),
        ("filter maps --sigma-color 0 -o out", "sigma_color must be positive"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, refused, line, message):
    Path("link").symlink_to("maps")
    Path("empty").mkdir()
    assert message in refused(line)


def test_nothing_is_overwritten_through_a_link_or_by_a_namesake(run):
    Path("out").mkdir()
    Path("out/a.npy").symlink_to("../maps/c.npy")
    Image.fromarray(photo(0)).save("maps/b.1.png")
    before = contents()
    status, _, errors = run("filter maps --suffix .npy -o out")
    assert (status, errors.count("skipped")) == (1, 3)
    assert contents() == before | {Path("out/c.npy"): Path("out/c.npy").read_bytes()}


def test_a_warning_is_not_repeated(run):
    for index, stem in enumerate(STEMS):
        Image.fromarray(photo(index)).save(f"maps/{stem}.png", dpi=(300, 300))
        Path(f"maps/{stem}.npy").unlink()
    assert run("filter maps --suffix .npy -o out")[2].count("lacks part of") == 1


def test_a_terminal_gets_a_bar(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(r"\rfilter: +\d+%\|", run("filter maps -o out")[2])
    assert run("filter maps -q -o out") == (0, "", "")


@pytest.mark.parametrize(
    ("command", "function", "keyword"),
    [("filter", bilateral_filter, "sigma_color"), ("denoise", denoise, "noise")],
)
def test_frames_of_one_size_and_type_share_their_default(summary, command, function, keyword):
    Path("video").mkdir()
    frames = [noise(12, 16, seed=index) * (1 + index) for index in range(3)]
    for index, frame in enumerate(frames):
        np.save(f"video/{index}.npy", frame)
    shared = float(re.search(r"(?:color|noise) ([\d.]+)(,|$)", summary(f"{command} video -o a"))[1])
    np.save("video/3.npy", 1000 * noise(9, 9))
    summary(f"{command} video -o a")
    summary(f"{command} video --separately -o b")
    for index, frame in enumerate(frames):
        assert_array_equal(np.load(f"a/{index}.npy"), function(frame, **{keyword: shared}))
        assert_array_equal(np.load(f"b/{index}.npy"), function(frame))
    assert_array_equal(np.load("a/3.npy"), function(1000 * noise(9, 9)))


def test_what_stands_still_in_a_video_is_enlarged_alike(summary):
    Path("video").mkdir()
    np.save("guide.npy", noise(24, 96, 3))
    for index, moving in enumerate([np.indices((12, 24))[1] ** 2 / 9, 50.0 * (noise(12, 1) > 0.5)]):
        still = noise(12, 24)
        np.save(f"video/{index}.npy", np.float32(np.hstack([still, moving + 0.01 * still])))
    differences = []
    for flag in ("", "--separately"):
        summary(f"upsample video guide.npy {flag} -o out")
        differences.append(np.abs(np.load("out/0.npy") - np.load("out/1.npy"))[:, :16].mean())
    assert differences[0] < 0.1 * differences[1]


@pytest.mark.parametrize(
    ("images", "guides", "pairs"),
    [
        ("x_gtFine_labelIds", "x_leftImg8bit", [0]),
        ("x_gtFine_color x_gtFine_labelIds", "x_leftImg8bit", [0, 0]),
        ("a_1_gt_color a_1_gt_ids b_1_gt_color b_1_gt_ids", "a_1_left b_1_left", [0, 0, 1, 1]),
        ("frame-1.depth frame-10.depth", "frame-10.color frame-1.color", [1, 0]),
        ("depth_1 depth_2", "rgb_2 rgb_3", [None, 0]),
        ("cat_mask dog_mask", "dog cat", [1, 0]),
        ("s_cat_gt s_dog_gt", "s_cat_left s_cow_left", [0, None]),
        ("aachen_1_gt aachen_2_gt", "bonn_1_left bonn_2_left", [None, None]),
        ("x_1_gt", "x_1_left x_1_right", [None]),
    ],
)
def test_names_that_differ_in_their_role_are_paired(pacx_command, images, guides, pairs):
    for folder, names in (("maps", images), ("photos", guides)):
        Path(folder).mkdir()
        for index, name in enumerate(names.split()):
            np.save(f"{folder}/{name}.npy", photo(index) if folder == "photos" else noise(12, 16))
    line = "filter maps --guide photos --sigma-color 30 -o out"
    assert pacx_command(*line.split())[0] == (None in pairs)
    for name, index in zip(images.split(), pairs, strict=True):
        if index is None:
            assert not Path(f"out/{name}.npy").exists()
        else:
            expected = bilateral_filter(noise(12, 16), photo(index), sigma_color=30)
            assert_array_equal(np.load(f"out/{name}.npy"), expected)
