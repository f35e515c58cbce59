"""An output means what its input meant: its place, its units, its axes and its colours."""

import re
from itertools import pairwise
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

from pacx.image import bilateral_filter, upsample
from tests.image.scenes import noise

PHOTO = (noise(12, 16, 3) * 255).astype(np.uint8)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
UNCHANGED = "--radius 0"


@pytest.fixture(autouse=True)
def guides(pacx_command):
    Image.fromarray(PHOTO).save("photo.png")
    tifffile.imwrite("volume.tif", noise(10, 12, 16), metadata={"axes": "ZYX"})


def tags_of(name):
    with tifffile.TiffFile(name) as tiff:
        return {tag.code: tag.value for tag in tiff.pages[0].tags}


def series_of(name):
    with tifffile.TiffFile(name) as tiff:
        return [(series.kind, series.axes, series.asarray()) for series in tiff.series]


def shown(name):
    with Image.open(name) as image:
        return np.asarray(image.convert("RGB"))


@pytest.mark.parametrize(
    ("text", "marker"),
    [("-9999", -9999), ("-3.4e38", -3.4e38), ("-3.40282e+38", np.finfo("f4").min)],
)
def test_the_no_data_tag_marks_holes(typed, text, marker):
    heights = np.float32([[5, marker, marker, 7, marker, marker, marker]] * 2)
    tifffile.imwrite("a.tif", heights, extratags=[(42113, "s", 0, text)])
    assert typed("filter a.tif --radius 1 -o b.tif") == ""
    assert float(tags_of("b.tif")[42113]) == float(text)
    assert_allclose(tifffile.imread("b.tif")[0], [5, 5, 7, 7, 7, float(text), float(text)], 1e-6)


def test_no_data_in_a_guide_is_no_edge(typed):
    guide = np.ones((12, 16), np.int16)
    guide[5, 5] = -9999
    tifffile.imwrite("a.tif", guide, extratags=[(42113, "s", 0, "-9999")])
    typed("filter photo.png --guide a.tif --sigma-color 1 -o b.npy")
    assert_allclose(np.load("b.npy"), bilateral_filter(PHOTO, guide * 0), atol=1)


def corners(name):
    """On the ground, of the first pixel and the last."""
    tags, (height, width) = tags_of(name), tifffile.imread(name).shape
    origin = 0.5 * (tags[34735][7] == 2)
    places = np.array([[0, 0, 0, 1], [width, height, 0, 1]]) - [origin, origin, 0, 0]
    if 34264 in tags:
        return (places @ np.reshape(tags[34264], (4, 4)).T)[:, :2]
    return tags[33922][3:5] + (places[:, :2] - tags[33922][:2]) * tags[33550][:2] * [1, -1]


@pytest.mark.parametrize("raster_type", [1, 2], ids=["area", "point"])
@pytest.mark.parametrize(
    "place",
    [
        [(33550, "d", 3, (30, 40, 0)), (33922, "d", 6, (1, 2, 0, 5e5, 4e6, 0))],
        [(34264, "d", 16, (30, 5, 0, 5e5, 4, -40, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1))],
    ],
    ids=["tie point", "matrix"],
)
def test_a_geotiff_covers_the_same_ground(typed, place, raster_type):
    keys = [(34735, "H", 8, (1, 1, 0, 1, 1025, 0, 1, raster_type)), (34737, "s", 0, "UTM 33N|")]
    tifffile.imwrite("a.tif", noise(5, 4), extratags=place + keys)
    assert typed("upsample a.tif photo.png --stretch -o b.tif") == ""
    assert_allclose(corners("b.tif"), corners("a.tif"), rtol=1e-12)
    assert tags_of("b.tif")[34737] == "UTM 33N|"
    np.save("c.npy", noise(3, 4))
    typed("upsample c.npy b.tif -o d.tif")
    assert_allclose(corners("d.tif"), corners("a.tif"), rtol=1e-12)


def imagej_stack(name):
    fields = {"axes": "ZYX", "spacing": 1.5, "unit": "um", "Info": "a note", "min": 0.1}
    tifffile.imwrite(name, noise(5, 3, 4), imagej=True, resolution=(5, 5), metadata=fields)


def test_imagej_voxels_are_rescaled(typed):
    imagej_stack("a.tif")
    assert typed("upsample a.tif volume.tif -o b.tif") == ""
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[0].resolution == (20, 20)
        fields = tiff.imagej_metadata
    assert [fields[k] for k in ("spacing", "unit", "Info", "min")] == [0.75, "um", "a note", 0.1]


def test_voxels_go_from_one_format_to_another(typed):
    imagej_stack("a.tif")
    typed(f"filter a.tif {UNCHANGED} -o b.nii")
    assert_allclose(nibabel.load("b.nii").header.get_zooms(), [2e-4, 2e-4, 1.5e-3], 1e-6)
    typed(f"filter b.nii {UNCHANGED} -o c.tif")
    pixels = tifffile.xml2dict(tags_of("c.tif")[270])["OME"]["Image"]["Pixels"]
    assert_allclose([pixels[f"PhysicalSize{axis}"] for axis in "XYZ"], [0.2, 0.2, 1.5], 1e-6)
    assert_allclose(tifffile.imread("c.tif"), noise(5, 3, 4), atol=1e-6)


def test_a_voxel_that_happens_to_be_100_dpi_is_rescaled(typed):
    nibabel.Nifti1Image(noise(4, 3), np.diag([0.254, 0.254, 1, 1])).to_filename("a.nii")
    typed("upsample a.nii photo.png -o b.tif")
    with tifffile.TiffFile("b.tif") as tiff:
        assert_allclose(tiff.pages[0].resolution, (400, 400), 1e-4)


def test_what_cannot_be_carried_gets_one_line(typed):
    imagej_stack("a.tif")
    assert typed("filter a.tif -q -o b.npy") == (
        "pacx filter: warning: b.npy lacks part of a.tif: the size of its pixels, its named axes "
        "and their metadata\n"
    )


@pytest.mark.parametrize(
    ("source", "target"), list(pairwise([".png", ".jpg", ".tif", ".webp", ".png"]))
)
def test_a_colour_profile_is_kept(typed, source, target):
    Image.fromarray(PHOTO).save(f"a{source}", icc_profile=PROFILE)
    assert typed(f"filter a{source} -o b{target}") == ""
    with Image.open(f"b{target}") as image:
        assert image.info["icc_profile"] == PROFILE


@pytest.mark.parametrize("target", ["b.bmp", "b.ppm"])
def test_a_colour_profile_is_applied_where_it_cannot_be_kept(typed, refused, target):
    red_for_green = re.sub(b"[rg]XYZ", lambda tag: b"gXYZ" if b"r" in tag[0] else b"rXYZ", PROFILE)
    for profile, order in ((PROFILE, [0, 1, 2]), (red_for_green, [1, 0, 2])):
        Image.fromarray(PHOTO).save("a.png", icc_profile=profile)
        assert typed(f"filter a.png --radius 0 -o {target}") == ""
        assert_allclose(np.int16(Image.open(target)), PHOTO[..., order], atol=1)
    tifffile.imwrite("a.tif", PHOTO * np.uint16(257), iccprofile=red_for_green)
    assert "--drop-scale" in refused("filter a.tif -o b.ppm")
    assert "its colour profile" in typed("filter a.tif --drop-scale -o b.ppm")


def test_a_16_bit_png_keeps_its_profile_and_its_density_is_rescaled(typed):
    values = PHOTO[::4, ::4] * np.uint16(257)
    tifffile.imwrite("a.tif", values, iccprofile=PROFILE, resolution=(300, 150))
    assert typed("upsample a.tif photo.png -o b.png") == ""
    with Image.open("b.png") as image:
        assert image.info["icc_profile"] == PROFILE
        assert_allclose(image.info["dpi"], (1200, 600), 1e-4)


def test_exif_is_kept_without_the_turn_that_was_made(typed):
    exif = Image.Exif()
    exif[274], exif[271] = 6, "a camera"
    Image.fromarray(PHOTO).save("a.jpg", exif=exif)
    assert typed("filter a.jpg -o b.jpg") == ""
    with Image.open("b.jpg") as image:
        assert (image.size, dict(image.getexif())) == ((12, 16), {271: "a camera"})


@pytest.mark.parametrize(
    ("kind", "tags"),
    [({"ome": True}, []), ({"imagej": True}, []), ({}, [(33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))])],
    ids=["OME", "ImageJ", "GeoTIFF"],
)
def test_pixels_that_metadata_describes_are_not_turned(typed, kind, tags):
    tifffile.imwrite("a.tif", noise(12, 16), extratags=[(274, "H", 1, 6), *tags], **kind)
    assert typed(f"filter a.tif --guide photo.png {UNCHANGED} -o b.tif") == ""
    assert_allclose(tifffile.imread("b.tif"), noise(12, 16), atol=1e-6)
    assert tags_of("b.tif")[274] == 6


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {}], ids=str)
def test_a_flash_stays_in_its_frame(typed, kind):
    frames = noise(5, 6, 7)
    frames[2] += 0.2
    tifffile.imwrite("a.tif", frames, metadata={"axes": "TYX"}, **kind)
    assert typed("filter a.tif --separately -o b.tif") == ""
    ((flavour, axes, found),) = series_of("b.tif")
    assert (flavour, axes) == (series_of("a.tif")[0][0], "TYX")
    assert_allclose(found, [bilateral_filter(frame) for frame in frames], atol=1e-5)
    typed("filter a.tif --ndim 3 -o b.tif")
    assert_allclose(tifffile.imread("b.tif"), bilateral_filter(frames, ndim=3), atol=1e-5)


def test_frames_in_time_share_their_default(summary):
    frames = noise(3, 6, 7) * np.float32([1, 2, 3])[:, None, None]
    tifffile.imwrite("a.tif", frames, imagej=True, metadata={"axes": "TYX"})
    sigma = float(re.search(r"sigma-color (\S+),", summary("filter a.tif -o b.tif"))[1])
    expected = [bilateral_filter(frame, sigma_color=sigma) for frame in frames]
    assert_allclose(tifffile.imread("b.tif"), expected, atol=1e-5)


def test_unnamed_pages_beside_frames_are_frames(typed):
    frames, guides, masks = noise(5, 6, 7), noise(5, 6, 7, seed=1), noise(5, 6, 7, seed=2) > 0.1
    tifffile.imwrite("a.tif", frames, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite("guides.tif", guides)
    np.save("masks.npy", masks)
    typed("filter a.tif --guide guides.tif --mask masks.npy --separately -o b.tif")
    expected = bilateral_filter(frames, guides, mask=masks, ndim=2, channel_axis=None)
    assert_allclose(tifffile.imread("b.tif"), expected, atol=1e-6)


def test_positions_are_filtered_apart_with_one_guide_for_all(typed):
    with tifffile.TiffWriter("a.ome.tif") as writer:
        for seed, name in enumerate(["links", "rechts ü"]):
            writer.write(noise(3, 4, seed=seed), metadata={"axes": "YX", "Name": name})
    assert typed("upsample a.ome.tif photo.png -o b.ome.tif") == ""
    found = [values for _, _, values in series_of("b.ome.tif")]
    assert_allclose(found, [upsample(noise(3, 4, seed=s), PHOTO) for s in (0, 1)], atol=1e-5)
    assert "rechts ü" in tags_of("b.ome.tif")[270]


@pytest.mark.parametrize("axes", ["TZYX", "TZCYX", "CTZYX", "TZYXS"])
def test_an_ome_tiff_keeps_its_axes(typed, axes):
    sizes = {"T": 2, "Z": 5, "C": 2, "Y": 3, "X": 4, "S": 3}
    stack, fields = noise(*[sizes[a] for a in axes]), {"PhysicalSizeZ": 3.0, "TimeIncrement": 7.0}
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite("a.ome.tif", stack, photometric=photometric, metadata={"axes": axes, **fields})
    assert typed("upsample a.ome.tif volume.tif -o b.tif") == ""
    ((flavour, found_axes, found),) = series_of("b.tif")
    assert (flavour, found_axes) == ("ome", axes)
    assert re.search('PhysicalSizeZ="1.5".* TimeIncrement="7.0"', tags_of("b.tif")[270])
    order = [axes.index(axis) for axis in "TZYXCS" if axis in axes]
    expected = upsample(stack.transpose(order)[1], noise(10, 12, 16), ndim=3)
    assert_allclose(found.transpose(order)[1], expected, atol=1e-5)


def test_an_ome_tiff_in_several_files(pacx_command, typed, refused):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="z{z}.ome.tif">urn:{z}</UUID></TiffData>'
        for z in (0, 1)
    )
    for z in (0, 1):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:{z}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="float" '
            f'SizeX="7" SizeY="6" SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"z{z}.ome.tif", noise(2, 6, 7)[z], description=xml, metadata=None)
    typed(f"filter z0.ome.tif {UNCHANGED} -o whole.tif")
    assert "is an input" in refused("filter z0.ome.tif -o z1.ome.tif")
    Path("z1.ome.tif").unlink()
    assert_allclose(tifffile.imread("whole.tif"), noise(2, 6, 7), atol=1e-6)
    status, _, errors = pacx_command("filter", "z0.ome.tif", "-o", "b.tif")
    assert status == 1
    assert errors.endswith("it lacks z1.ome.tif\n")


def write_colours(kind):
    grey = PHOTO[..., 0]
    if kind in ("LAB", "CMYK", "YCbCr"):
        Image.fromarray(PHOTO).convert(kind).save("a.tif")
    elif kind == "min-is-white":
        tifffile.imwrite("a.tif", grey, photometric="miniswhite")
    elif kind == "4 bits":
        tifffile.imwrite("a.tif", grey >> 4, bitspersample=4)
    else:
        tifffile.imwrite("a.tif", grey, colormap=np.tile(np.arange(256)[::-1] * 257, (3, 1)))


@pytest.mark.parametrize("kind", ["min-is-white", "LAB", "CMYK", "4 bits", "grey palette"])
@pytest.mark.parametrize("target", ["b.tif", "b.png"])
def test_a_tiff_looks_like_its_input(typed, kind, target):
    write_colours(kind)
    assert typed(f"filter a.tif {UNCHANGED} -o {target}") == ""
    assert_allclose(shown(target), shown("a.tif"), atol=1)
    with Image.open(target) as image:
        assert image.mode in ((kind, "RGB") if kind.isupper() else ("L",))


def test_uncompressed_ycbcr_becomes_rgb(typed):
    write_colours("YCbCr")
    typed(f"filter a.tif {UNCHANGED} -o b.png")
    assert_allclose(shown("b.png"), np.int16(PHOTO), atol=3)


@pytest.mark.parametrize(
    ("shape", "options", "tag"),
    [
        ((6, 7), {"bitspersample": 12}, 258),
        ((6, 7, 4), {"photometric": "rgb", "extrasamples": ["unspecified"]}, 262),
        ((6, 7, 3), {"photometric": "minisblack", "planarconfig": "contig"}, 262),
    ],
    ids=["12 bits", "colour and infrared", "three bands"],
)
def test_a_tiff_keeps_the_tag_that_says_how_to_show_it(typed, shape, options, tag):
    tifffile.imwrite("a.tif", (1 + noise(*shape) * 4000).astype(np.uint16), **options)
    assert typed(f"filter a.tif {UNCHANGED} -o b.tif") == ""
    assert tags_of("b.tif")[tag] == tags_of("a.tif")[tag]
    assert_array_equal(tifffile.imread("b.tif"), tifffile.imread("a.tif"))


def test_lab_is_averaged_across_grey(typed):
    """Its a and b are signed, so that 255 lies next to 0."""
    lab = np.full((8, 8, 3), 128, np.uint8)
    lab[..., 1:] = np.where(noise(8, 8, 2) > 0.5, 1, 255)
    tifffile.imwrite("a.tif", lab, photometric="cielab")
    typed("filter a.tif --sigma-color 1000 -o b.tif")
    assert np.abs(tifffile.imread("b.tif")[..., 1:].view(np.int8)).max() <= 1


@pytest.mark.parametrize("name", ["b.nii", "b.nii.gz"])
@pytest.mark.parametrize("times", [(), (2,)])
def test_nifti_covers_the_same_space_with_the_same_scaling(typed, name, times):
    affine = np.array([[0, -2, 0, 10], [3, 0, 0, 20], [0, 0, 4, 30], [0, 0, 0, 1.0]])
    stored = (1000 + noise(4, 3, 5, *times) * 1000).astype(np.int16)
    image = nibabel.Nifti1Image(stored, affine)
    image.set_qform(affine, "scanner")
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename("a.nii.gz")
    assert typed(f"upsample a.nii.gz volume.tif --separately -o {name}") == ""
    found = nibabel.load(name)
    assert (found.shape, found.get_data_dtype()) == ((16, 12, 10, *times), np.int16)
    first = (..., *[0] * len(times))
    expected = upsample(stored[first].T, noise(10, 12, 16), ndim=3).T
    assert_allclose(found.get_fdata()[first], expected * 0.5 - 1024)
    for form in (found.get_qform(), found.get_sform()):
        assert_allclose(form @ [-0.5, -0.5, -0.5, 1], affine @ [-0.5, -0.5, -0.5, 1], atol=1e-4)
        assert_allclose(form @ [15.5, 11.5, 9.5, 1], affine @ [3.5, 2.5, 4.5, 1], atol=1e-4)


@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 3, 5, 2), (4, 3, 1, 5)])
def test_nifti_slices_that_are_worked_on_apart_keep_their_axis(typed, shape):
    nibabel.Nifti1Image(noise(*shape), np.diag([4.0, 8, 3, 1])).to_filename("a.nii")
    typed("upsample a.nii photo.png --ndim 2 -o b.nii")
    found, last = nibabel.load("b.nii"), (..., *[-1] * (len(shape) - 2))
    assert (found.shape, found.header.get_zooms()[:3]) == ((16, 12, *shape[2:]), (1, 2, 3))
    assert_allclose(found.get_fdata()[last], upsample(noise(*shape)[last].T, PHOTO).T, atol=1e-5)


def test_nifti_time_that_is_worked_on_as_space_stays_time(typed):
    nibabel.Nifti1Image(noise(4, 3, 1, 5), np.diag([4.0, 8, 3, 1])).to_filename("a.nii")
    typed("upsample a.nii volume.tif --ndim 3 -o b.nii")
    found = nibabel.load("b.nii")
    assert (found.shape, found.header.get_zooms()) == ((16, 12, 1, 10), (1, 2, 3, 0.5))
