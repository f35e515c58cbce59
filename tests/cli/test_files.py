"""Files written by other libraries are read rightly, and ours are read rightly by them."""

import os
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from pacx.cli import files
from pacx.cli.files import Picture, colours
from tests.image.scenes import noise


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values_of(dtype, *channels):
    top = 300 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return (noise(6, 7, *channels, dtype=float) * top).astype(dtype)


def read(name):
    return colours.unindexed(files.read(Path(name)).upright())


def swap_red_and_blue(samples):
    return samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels"),
    [
        *[(".png", dtype, c) for dtype in ("uint8", "uint16") for c in ((), (3,), (4,))],
        *[(".tif", dtype, c) for dtype in ("uint16", "int16", "float32") for c in ((), (3,))],
        *[(".bmp", "uint8", c) for c in ((), (3,))],
        *[(".webp", "uint8", c) for c in ((3,), (4,))],
        *[(".pgm", dtype, ()) for dtype in ("uint8", "uint16")],
        *[(".ppm", dtype, (3,)) for dtype in ("uint8", "uint16")],
        (".pfm", "float32", ()),
        (".pfm", "float32", (3,)),
    ],
)
def test_both_ways_with_opencv(suffix, dtype, channels):
    samples = values_of(dtype, *channels)
    if channels == (4,):
        samples[..., 3] |= 1  # under an alpha of 0, OpenCV's WebP drops the colour
    cv2.imwrite(f"theirs{suffix}", swap_red_and_blue(samples))
    picture = read(f"theirs{suffix}")
    assert picture.values.dtype == dtype
    assert_array_equal(picture.values, samples[..., :3] if channels else samples)
    files.write(Path(f"ours{suffix}"), picture)
    assert_array_equal(
        swap_red_and_blue(cv2.imread(f"ours{suffix}", cv2.IMREAD_UNCHANGED)), samples
    )


def test_flow_both_ways_with_its_unknown_value():
    flow = values_of("float32", 2)
    flow[1, 2] = 1e10
    cv2.writeOpticalFlow("theirs.flo", flow)
    picture = read("theirs.flo")
    assert_array_equal(picture.values, np.where(flow > 1e9, np.nan, flow))
    files.write(Path("ours.flo"), picture)
    assert_array_equal(cv2.readOpticalFlow("ours.flo"), flow)


@pytest.mark.parametrize("header", [b"Pf\n2 2\n0.5\n", b"Pf\r\n# a note\r\n2 2 \r\n0.5\r\n"])
def test_a_big_endian_pfm_keeps_its_scale(header):
    Path("a.pfm").write_bytes(header + struct.pack(">4f", 1, 2, 3, np.inf))
    files.write(Path("b.pfm"), read("a.pfm"))
    assert_array_equal(read("b.pfm").values, [[3, np.inf], [1, 2]])
    assert read("b.pfm").metadata.scale == 0.5


@pytest.mark.parametrize(
    "content",
    [
        b"P2\n# a note\n2 2\n1023\n1 2 # another\n3 1023\n",
        b"P2\r\n2 2\r\n1023\r\n1\t2\r\n3 1023",
        b"P5 2 2 1023\n" + struct.pack(">4H", 1, 2, 3, 1023) + b"\n",
        b"P5\r\n2 2\r\n1023\r\n" + struct.pack(">4H", 1, 2, 3, 1023),
    ],
)
def test_a_pgm_keeps_its_values_and_its_maximum(content):
    Path("a.pgm").write_bytes(content)
    files.write(Path("b.pgm"), read("a.pgm"))
    assert Path("b.pgm").read_bytes() == b"P5\n2 2\n1023\n" + struct.pack(">4H", 1, 2, 3, 1023)


@pytest.mark.parametrize(
    "start", [bytes(128) + b"DICM", b"II*\0" + b"\xff" * 124 + b"DICM", b"\x08\0\5\0"]
)
def test_dicom_is_named_with_what_to_convert_it_to(start):
    Path("IM0001").write_bytes(start + bytes(400))
    with pytest.raises(ValueError, match=r"IM0001: a DICOM file.* NIfTI"):
        read("IM0001")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("mode", "shown"), [("1", "L"), ("P", "RGB"), ("LA", "L"), ("RGBA", "RGB")]
)
def test_pillows_modes(suffix, mode, shown):
    image = Image.fromarray(values_of("uint8", 4)).convert("RGBA" if "A" in mode else "RGB")
    image = image.convert(mode)
    image.save(f"a{suffix}")
    picture = read(f"a{suffix}")
    assert_array_equal(picture.values, image.convert(shown))
    assert_array_equal(picture.alpha, image.getchannel("A") if "A" in mode else None)


def test_a_grey_palette_with_a_transparent_entry():
    grey = values_of("uint8")
    Image.fromarray(grey).convert("P").save("a.png", transparency=int(grey[0, 0]))
    assert_array_equal(read("a.png").values, grey)
    assert_array_equal(read("a.png").alpha == 0, grey == grey[0, 0])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright(suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(values_of("uint8", 3)).save(f"a{suffix}", exif=exif)
    with Image.open(f"a{suffix}") as image:
        assert_array_equal(read(f"a{suffix}").values, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_is_known_by_its_content(mode):
    Image.new("RGB", (9, 8), (200, 30, 90)).convert(mode).save("a.png", "JPEG", progressive=True)
    assert_allclose(read("a.png").values, np.full((8, 9, 3), (200, 30, 90)), atol=3)


def test_tiff_layouts():
    colour, stack = values_of("float32", 3), noise(3, 6, 7)
    planes = np.moveaxis(colour, -1, 0)
    tifffile.imwrite("a.tif", planes, photometric="rgb", planarconfig="separate", byteorder=">")
    assert_array_equal(read("a.tif").values, colour)
    tifffile.imwrite("b.tif", stack, photometric="minisblack", compression="lzw", bigtiff=True)
    for plane in stack:
        tifffile.imwrite("c.tif", plane, append=True)
    for name in ("b.tif", "c.tif"):
        assert read(name).ndim == 3
        assert_array_equal(read(name).values, stack)
    tifffile.imwrite("d.tif", noise(4, 2, 6, 7), imagej=True, metadata={"axes": "ZCYX"})
    assert_array_equal(read("d.tif").values, np.moveaxis(noise(4, 2, 6, 7), 1, -1))
    tifffile.imwrite("e.tif", np.uint8([[[10, 20, 30, 51]]]), photometric="rgb", extrasamples=[1])
    assert_array_equal(read("e.tif").values, [[[50, 100, 150]]])


@pytest.mark.parametrize(
    "shape", [(6, 7), (6, 7, 2), (6, 7, 4), (6, 7, 9), (3, 6, 7), (4, 6, 3, 2)]
)
@pytest.mark.parametrize("with_alpha", [False, True])
def test_tiff_holds_anything(shape, with_alpha):
    ndim = 2 if shape[0] == 6 else 3
    alpha = noise(*shape[:ndim], seed=1, dtype=float) if with_alpha else None
    files.write(Path("a.TIFF"), Picture(noise(*shape, dtype=float), ndim, alpha))
    picture = read("a.TIFF")
    assert picture.ndim == ndim
    assert_array_equal(picture.values, noise(*shape, dtype=float), strict=True)
    assert_array_equal(picture.alpha, alpha)


@pytest.mark.parametrize(
    ("name", "picture", "message"),
    [
        ("a.png", Picture(values_of("float32")), "PNG cannot hold float32 values; use .tif"),
        ("a.png", Picture(values_of("int16")), "int16 values"),
        ("a.png", Picture(values_of("uint8", 2)), "2 channels"),
        ("a.png", Picture(values_of("uint8", 3), 3), "a volume"),
        ("a.jpg", Picture(values_of("uint16")), "JPEG cannot hold uint16 values; use .png"),
        ("a.jpg", Picture(values_of("uint8"), 2, values_of("uint8")), "transparency"),
        ("a.pfm", Picture(values_of("float64")), "float64 values"),
        ("a.flo", Picture(values_of("float32")), "1 channel;"),
        ("a.pgm", Picture(values_of("uint8", 3)), "3 channels; use .png"),
        ("a.bmp", Picture(values_of("uint16")), "uint16 values"),
        ("a.png", Picture(values_of("uint8", 3), frame_axes=1), "a series of frames; use .tif"),
        ("a.gif", Picture(values_of("uint8")), "unknown format"),
    ],
)
def test_a_format_that_would_lose_values_is_refused(name, picture, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        files.write(Path(name), picture)
    assert not list(Path().iterdir())


SUFFIXES = ("png", "jpg", "tif", "npy", "pfm", "flo", "bmp", "webp", "ppm", "nii", "nii.gz", "npz")


@pytest.mark.parametrize("name", ["stack.tif", *[f"a.{s}" for s in (*SUFFIXES, "dpt", "exr")]])
def test_a_file_cut_anywhere_is_refused_quietly(name, capfd):
    shape = {"a.flo": (16, 17, 2), "a.dpt": (16, 17), "stack.tif": (5, 16, 17)}.get(
        name, (16, 17, 3)
    )
    values = (noise(*shape) * 255).astype("f4" if name == "a.exr" else "u1")
    if name == "stack.tif":
        pages = [Image.fromarray(plane) for plane in values]
        pages[0].save(name, save_all=True, append_images=pages[1:])
    else:
        files.write(Path(name), Picture(values))
    for length in reversed(range(0, Path(name).stat().st_size - 20, 13)):
        os.truncate(name, length)
        with pytest.raises(ValueError, match=f"^{name}: (truncated|not a|the file is empty)"):
            read(name)
    assert capfd.readouterr() == ("", "")


def grey_png(side, interlaced=False, rows=b""):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, interlaced)
    chunks = [header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_an_interlaced_png_is_read_with_no_remark(caplog):
    Path("a.png").write_bytes(grey_png(2, True, bytes([0, 10, 0, 20, 0, 30, 40])))
    assert_array_equal(read("a.png").values, [[10, 20], [30, 40]])
    assert not caplog.records


@pytest.mark.parametrize(
    "content",
    [
        grey_png(60000),
        b"Pf\n60000 60000\n-1\n",
        struct.pack("<4sii", b"PIEH", 60000, 60000),
    ],
    ids=["png", "pfm", "flo"],
)
def test_a_huge_size_is_refused_from_the_header(content):
    Path("a").write_bytes(content)
    with pytest.raises(ValueError, match="a: too large: 60000 x 60000 pixels"):
        read("a")


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.npy", "a.npz"])
def test_the_limit_on_size_is_the_callers(name):
    files.write(Path(name), Picture(values_of("uint8", 3)))
    assert files.read(Path(name), 42).values.shape == (6, 7, 3)
    with pytest.raises(ValueError, match="too large"):
        files.read(Path(name), 41)


@pytest.mark.parametrize("array", [np.ones((2, 2), complex), np.ones(4)])
def test_an_array_that_is_no_picture(array):
    np.save("a.npy", array)
    with pytest.raises(ValueError, match=r"a.npy: .*, expected"):
        read("a.npy")


def test_an_archive_of_one_array():
    np.savez_compressed("a.npz", depth=values_of("float32"))
    files.write(Path("b.npz"), read("a.npz"))
    assert_array_equal(np.load("b.npz")["depth"], values_of("float32"), strict=True)
    np.savez("a.npz", depth=values_of("float32"), mask=values_of("uint8"))
    with pytest.raises(ValueError, match="holds depth, mask, expected one array"):
        read("a.npz")


def test_sintels_depth():
    content = struct.pack("<fii", 202021.25, 7, 6) + values_of("<f4").tobytes()
    Path("a.dpt").write_bytes(content)
    assert_array_equal(read("a.dpt").values, values_of("float32"), strict=True)
    files.write(Path("b.dpt"), read("a.dpt"))
    assert Path("b.dpt").read_bytes() == content


@pytest.mark.parametrize("names", [["Z"], ["Layer.Depth.Z"], [*"RGB"], [*"RGBA"]])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_openexr_keeps_its_channels(names, dtype):
    planes = dict(zip(names, noise(len(names), 6, 7).astype(dtype), strict=True))
    OpenEXR.File({}, dict(planes)).write("a.exr")
    picture = read("a.exr")
    stored = picture.pixels() * (1 if picture.alpha is None else picture.alpha[..., None])
    assert_allclose(stored, np.dstack([planes[name] for name in names[:3]]), rtol=2e-3)
    files.write(Path("b.exr"), picture)
    found = OpenEXR.File("b.exr", separate_channels=True).channels()
    assert {name: found[name].pixels.dtype for name in found} == dict.fromkeys(names, dtype)
    assert_allclose([found[name].pixels for name in names], [*planes.values()], rtol=2e-3)


def test_heic_is_read_as_stored_with_its_turn():
    """The file holds 64 x 48 pixels: green above blue, beside yellow, and the tag 6."""
    picture = files.read(Path(__file__).parents[1] / "data" / "turned.heic")
    corners = picture.values[[0, -1, 0], [0, 0, -1]]
    assert_allclose(corners, [(20, 200, 60), (30, 60, 200), (220, 180, 40)], atol=4)
    assert_array_equal(picture.upright().values, np.rot90(picture.values, -1))
