"""The three commands on folders."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from pacx.cli import progress
from pacx.image import bilateral_filter, refine_labels, upsample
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
    status, out, errors = run(f"{line} -o new/out --preview looks")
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
    assert run("filter maps --guide photos/a.png --mask masks --suffix tif -o out")[0] == 0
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
def test_a_refusal_is_one_line_and_writes_nothing(run, line, message):
    Path("link").symlink_to("maps")
    Path("empty").mkdir()
    before = contents()
    status, _, errors = run(line)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert contents() == before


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
    errors = run("filter maps --suffix .npy -o out")[2].splitlines()
    assert errors[1:] == ["pacx filter: 2 more warnings like those above"]


def test_a_terminal_gets_one_bar(run, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    errors = run("filter maps -o out")[2]
    assert re.findall(r"\r\[[# ]+\] filter: +(\d+)%.*? of 3", errors) == ["33", "67", "100"]
    assert errors.count("\n") == 1
