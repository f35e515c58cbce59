"""An output is whole or untouched, and is never one of the inputs."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.pictures import PHOTO, ROUGH, save

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def photo(pacx_command):
    save("photo.png", PHOTO)


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "tif", "npy", "png", "webp", "ppm", "nii.gz"])
def test_a_disk_that_fills_at_the_last_byte_leaves_the_old_file(typed, refused, suffix):
    line, limits = f"filter photo.png -o a.{suffix}", resource.getrlimit(resource.RLIMIT_FSIZE)
    typed(line)
    length = Path(f"a.{suffix}").stat().st_size
    Path(f"a.{suffix}").write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (length - 1, limits[1]))
    try:
        assert f"a.{suffix}: File too large" in refused(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_preview_that_cannot_be_written_leaves_the_output_too(refused, monkeypatch):
    def fill_the_disk(descriptor, written=[]):  # noqa: B006
        written.append(descriptor)
        if len(written) > 1:
            raise OSError(28, "No space left on device")

    Path("a.png").write_text("old")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    assert "b.png: No space" in refused("filter photo.png -o a.png --preview b.png")


def test_a_signal_during_the_write_leaves_nothing_behind():
    program = f"""
import os, pathlib, signal
from pacx.cli.files import store
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
    os.fsync = lambda descriptor: signal.raise_signal(number)
    try:
        store({{pathlib.Path({str(Path("photo.png").resolve())!r}): b"new"}})
    except BaseException as ending:
        print(repr(ending))
"""
    old = Path("photo.png").read_bytes()
    endings = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert endings.split() == ["SystemExit(143)", "SystemExit(129)", "KeyboardInterrupt()"]
    assert [path.read_bytes() for path in Path().iterdir()] == [old]


@pytest.mark.parametrize(
    "line",
    [
        "filter photo.png -o photo.png",
        "denoise photo.png -o folder/../photo.png",
        "refine rough.png photo.png -o soft.png",
        "upsample rough.png photo.png -o hard.png",
        "filter photo.png --mask rough.png -o rough.png",
        "filter photo.png -o a.png --preview soft.png",
        "refine rough.png folder -o folder/rough.png",
    ],
)
def test_no_name_of_an_input_is_written_to(refused, line):
    Path("folder").mkdir()
    save("rough.png", ROUGH)
    save("folder/rough.png", PHOTO)
    Path("soft.png").symlink_to("photo.png")
    Path("hard.png").hardlink_to("photo.png")
    assert "is an input, and would be overwritten" in refused(line)
