"""`pacx demo` and the commands on files, as typed."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import pacx
from pacx import kernels
from pacx.cli import panels, work
from pacx.image import bilateral_filter, denoise, upsample
from pacx.kernels import driver
from tests.cli.pictures import load, save
from tests.image.scenes import noise

PHOTO = (noise(30, 45, 3) * 255).astype(np.uint8)
DEPTH = (1000 + noise(12, 18) * 40000).astype(np.uint16)


@pytest.fixture
def run(pacx_command):
    save("photo.png", PHOTO)
    save("depth.png", DEPTH)
    return lambda line: pacx_command(*line.split())


def test_demo(pacx_command):
    status, out, _ = pacx_command("demo")
    assert status == 0
    assert re.search(r"backend +(numba_cpu|cupy_raw)\ntime +\d", out)
    assert "bilinear RMSE  1.92" in out
    assert float(re.search(r"pacx RMSE +(\S+)", out)[1]) <= 1.70
    assert [path.name for path in Path().iterdir()] == ["pacx-demo.png"]
    assert load("pacx-demo.png").std() > 30


def test_the_module_runs_and_its_help_needs_nothing_heavy_or_optional():
    program = """
import runpy, sys, pacx
for name in [name for name in sys.modules if name.startswith("pacx.image.")] + ["pacx.image"]:
    sys.modules[name] = None
sys.argv = ["pacx", "upsample", "--help"]
try:
    runpy.run_module("pacx", run_name="__main__")
finally:
    print(*sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--invalid VALUE" in printed
    loaded = {*printed.splitlines()[-1].split()}
    assert "pacx.cli.check" in loaded
    assert not loaded & {"torch", "numba", "scipy", "jax", "dask", "array_api_compat"}
    assert not loaded & {"PIL", "tqdm", "imagecodecs", "tifffile", "nibabel"}


def test_version(pacx_command, capfd):
    with pytest.raises(SystemExit, match="0"):
        pacx_command("--version")
    assert capfd.readouterr().out == f"pacx {pacx.__version__}\n"


def test_upsample_with_holes_and_awkward_names(pacx_command):
    depth = DEPTH.copy()
    depth[:6, :6] = 65535
    Path("mes données").mkdir()
    low, guide, out = "mes données/é 1.PNG", "vue d'été.TiF", "mes données/ü 2.Png"
    save(low, depth)
    save(guide, PHOTO)
    options = "--invalid", 65535, "--preview", "a b.PNG"
    status, text, errors = pacx_command("upsample", low, guide, "-o", out, *options)
    assert (status, errors) == (0, "")
    expected = upsample(depth, PHOTO, mask=depth != 65535)
    assert_array_equal(load(out), np.where(expected == 0, 65535, expected), strict=True)
    assert f"45 x 30, uint16; {(expected == 0).sum()} pixels are still holes" in text
    assert (load("a b.PNG") == panels.HOLE_COLOR).all(-1).any()


def test_filter_passes_every_option(run):
    image, mask = noise(30, 45), noise(30, 45, seed=1) > 0.2
    tifffile.imwrite("a.tif", image)
    save("mask.png", mask)
    options = "--sigma-color 30,40,50 --sigma-spatial 1,2 --radius 3 --mode edge --mask mask.png"
    line = f"filter a.tif --guide photo.png -o b.npy --backend reference -q {options}"
    assert run(line) == (0, "", "")
    keywords = {"sigma_color": (30, 40, 50), "sigma_spatial": (1, 2), "radius": 3, "mode": "edge"}
    expected = bilateral_filter(image, PHOTO, mask=mask, backend="reference", **keywords)
    assert_array_equal(np.load("b.npy"), expected, strict=True)


def test_an_even_alpha_is_carried_and_is_no_colour(run):
    alpha = np.full((30, 45), 128, np.uint8)
    save("rgba.png", np.dstack([PHOTO, alpha]))
    run("filter rgba.png -o a.png")
    assert_array_equal(load("a.png"), np.dstack([bilateral_filter(PHOTO), alpha]))
    run("upsample depth.png rgba.png -o b.png")
    assert_array_equal(load("b.png"), upsample(DEPTH, PHOTO))


@pytest.mark.parametrize(("option", "given"), [("", None), ("--noise 20", 20)])
def test_denoise(run, option, given):
    assert re.search(r"uint8; noise [\d.,]+\n", run(f"denoise photo.png {option} -o a.png")[1])
    assert_array_equal(load("a.png"), denoise(PHOTO, noise=given))


def test_a_wide_filter_may_be_approximate(run):
    run("filter photo.png --approximate --sigma-spatial 16 -o a.png")
    assert_array_equal(load("a.png"), bilateral_filter(PHOTO, sigma_spatial=16, exact=False))


def test_only_a_pixel_that_is_invalid_in_every_channel_is_a_hole(run):
    red = np.full((5, 5, 3), (200, 0, 0), np.uint8)
    save("a.png", red * (np.arange(5) != 2)[:, None].astype(np.uint8))
    run("filter a.png --invalid 0 -o b.png")
    assert_array_equal(load("b.png"), red)


@pytest.mark.parametrize(("marker", "option"), [(np.inf, ""), (-99.9, "--invalid -99.9")])
def test_a_float_hole_that_stays_keeps_its_marker(run, marker, option):
    np.save("a.npy", np.float32([[2, marker, marker]]))
    run(f"filter a.npy --radius 1 -o b.npy {option}")
    assert_allclose(np.load("b.npy"), [[2, 2, marker]], rtol=1e-6)


def test_arrays_with_channels_first_and_volumes(run):
    array = noise(6, 12, 18)
    np.save("a.npy", np.asfortranarray(array.astype(">f4")))
    run("upsample a.npy photo.png --channel-axis 0 -o b.npy --preview b.png")
    expected = upsample(array, np.moveaxis(PHOTO, -1, 0), channel_axis=0)
    assert_allclose(np.load("b.npy"), expected, atol=1e-6)
    run("filter a.npy --ndim 3 -o c.tif --preview c.png")
    assert_allclose(tifffile.imread("c.tif"), bilateral_filter(array, ndim=3), atol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("filter photo.png --mode nearest -o x.png", "edge"),
        ("filter gone.png -o x.png", "gone.png: No such file"),
        ("filter . -o x.png", "x.png: expected a folder"),
        ("filter cut.png -o x.png", "cut.png: truncated or damaged PNG"),
        ("filter photo.png --max-pixels 100 -o x.png", "photo.png: too large: 45 x 30"),
        ("filter depth.png -o x.jpg", "x.jpg: JPEG cannot hold uint16 values; use .png"),
        ("filter photo.png -o x.jpg --invalid 0", "x.jpg: JPEG would blur .* use .png"),
        ("filter depth.png -o no/x.png", "the folder no does not exist"),
        (
            "filter depth.png --guide photo.png -o x.png",
            "depth.png is 18 x 12 and photo.png is 45 x 30",
        ),
        (
            "filter depth.png --mask photo.png -o x.png",
            "depth.png is 18 x 12 and photo.png is 45 x 30",
        ),
        ("filter depth.png --invalid -1 -o x.png", "depth.png holds uint16 values"),
        ("filter photo.png --invalid 0,0 -o x.png", "--invalid has 2 values, expected one or 3"),
        ("filter photo.png --channel-axis 3 -o x.npy", "--channel-axis is 3, .* x.npy's 3 axes"),
        ("filter depth.png --suffix .tif -o x.png", "--suffix is for a folder"),
        ("filter turned.png --invalid 0 -o x.png", "turned.png: every pixel is a hole"),
        ("filter cube.npy -o x.npy", "cube.npy .* ambiguous.* --ndim 3"),
        ("filter depth.png -o x.png --sigma-color -1", "sigma_color must be positive"),
        ("filter depth.png -o x.png --preview depth.png", "depth.png is an input"),
        ("upsample photo.png depth.png -o x.png", "photo.png is 45 x 30 and depth.png .* larger"),
        ("upsample depth.png turned.png -o x.png", "turned.png is 30 x 45: the proportions"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, refused, line, message):
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:900])
    save("turned.png", np.zeros((45, 30), np.uint8))
    np.save("cube.npy", noise(6, 6, 6))
    assert re.search(message, refused(line))


def test_area_sampling_and_the_sigmas_in_the_summary(run):
    out = run("upsample depth.png photo.png --sampling area -o a.png")[1]
    assert_array_equal(load("a.png"), upsample(DEPTH, PHOTO, sampling="area"))
    color, spatial = re.search(r"; sigma-color (\S+), sigma-spatial (\S+)\n", out).groups()
    options = f"--sampling area --sigma-color {color} --sigma-spatial {spatial}"
    run(f"upsample depth.png photo.png -o b.png {options}")
    assert_allclose(load("b.png"), load("a.png"), atol=40)


def test_arrays_that_are_batches(run):
    frames = noise(2, 3, 12, 18)
    np.save("a.npy", frames)
    assert "--ndim 2 for a picture or a batch" in run("filter a.npy --channel-axis 1 -o b.npy")[2]
    assert run("filter a.npy --channel-axis 1 --ndim 2 -o b.npy")[2] == ""
    assert_allclose(np.load("b.npy"), bilateral_filter(frames, ndim=2, channel_axis=1), atol=1e-6)
    run("filter a.npy --channel-axis none --ndim 2 -o b.npy")
    assert_allclose(np.load("b.npy")[1, 2], bilateral_filter(frames[1, 2]), atol=1e-5)


@pytest.mark.parametrize(
    ("line", "package", "extra"),
    [
        ("filter photo.png -o x.png", "imagecodecs", "files"),
        ("filter lzw.tif -o x.npy", "imagecodecs", "files"),
        ("filter lzw.tif -o x.exr", "OpenEXR", "files"),
        ("demo", "skimage.data", "demo"),
        ("demo -o x.nii", "nibabel", "files"),
    ],
)
def test_a_missing_extra_is_named(run, monkeypatch, line, package, extra):
    tifffile.imwrite("lzw.tif", noise(6, 7), compression="lzw")
    monkeypatch.setitem(sys.modules, package, None)
    status, _, errors = run(line)
    assert status == 1
    assert f'pip install ".[{extra}]"' in errors


@pytest.mark.parametrize("line", ["demo", "filter photo.png -o x.png"])
@pytest.mark.parametrize("major", [12, 13])
def test_a_missing_cupy_gets_the_extra_that_suits_the_driver(run, monkeypatch, line, major):
    found = driver.Driver((major, 0), (driver.Card("Tesla T4", (7, 5)),))
    monkeypatch.setattr(driver, "probe", lambda: found)
    entry = kernels.Entry("pacx.kernels.reference", "cuda", lambda: "")
    monkeypatch.setitem(kernels.BACKENDS, "on_device", entry)
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, _, errors = run(f"{line} --backend on_device")
    assert status == 1
    assert f'CuPy is not installed: run pip install ".[cuda{major}]"' in errors


def test_work_in_pieces_gives_the_same(run, monkeypatch):
    monkeypatch.setattr(work, "_PIXELS_PER_PIECE", 1)
    run("filter photo.png --radius 1 -o x.png")
    assert_array_equal(load("x.png"), bilateral_filter(PHOTO, radius=1))


@pytest.mark.parametrize(
    ("error", "message"),
    [(MemoryError(), "out of memory"), (ModuleNotFoundError("no x"), "no x"), (OSError("y"), "y")],
)
def test_an_error_is_one_line_unless_a_traceback_is_asked_for(run, monkeypatch, error, message):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(pacx.api, "_run", fail)
    assert run("filter photo.png -o x.png") == (1, "", f"pacx filter: {message}\n")
    with pytest.raises(type(error)):
        run("--traceback filter photo.png -o x.png")


def test_ctrl_c(run, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(pacx.api, "_run", interrupt)
    assert run("filter photo.png -o x.png") == (130, "", "pacx filter: interrupted\n")
    assert not Path("x.png").exists()
