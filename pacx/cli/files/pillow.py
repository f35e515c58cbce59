"""JPEG, BMP, WebP and HEIC, through Pillow, and what PNG shares with them."""

from __future__ import annotations

from math import inf
from typing import Any, BinaryIO

import numpy as np

from pacx.cli.files.picture import (
    METRES_PER_INCH,
    ORIENTATION_TAG,
    Picture,
    Refusal,
    check_size,
    orientation_of,
)

_SETTINGS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WebP": {"lossless": True, "exact": True},
}
_LONGEST_JPEG_EXIF = 65000
_EXIF_DIRECTORY = 34665
_WIDTH_TAGS, _HEIGHT_TAGS = (256, 40962), (257, 40963)
_X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT, _INCH = 282, 283, 296, 2
_TAGS_IN_PIXELS = (37396, 41486, 41487, 41492)  # the subject's place, and the sensor's density


def decoded(image: Any, max_pixels: int) -> Picture:
    """An opened image of 8 bits or fewer."""
    check_header(image, max_pixels)
    if image.mode == "P":
        indices, has_alpha = np.asarray(image), "transparency" in image.info
        image.apply_transparency()
        colours = np.array(image.getpalette("RGBA" if has_alpha else "RGB"), np.uint8)
        palette = colours.reshape(-1, 3 + has_alpha)
        palette = np.pad(palette, [(0, max(int(indices.max()) + 1 - len(palette), 0)), (0, 0)])
        return described(Picture(indices), image).with_metadata(palette=palette)
    mode = {"1": "L", "L": "L", "I;16": "I;16", "RGBA": "RGBA"}.get(image.mode, "RGB")
    samples = np.asarray(image if image.mode == mode else image.convert(mode))
    return described(Picture.from_samples(samples, has_alpha=mode == "RGBA"), image)


def check_header(image: Any, max_pixels: int) -> None:
    check_size((image.height, image.width), 1, max_pixels)
    if getattr(image, "n_frames", 1) > 1:
        raise Refusal(f"holds {image.n_frames} frames; save them as a folder, or as a TIFF")


def described(picture: Picture, image: Any) -> Picture:
    """With the metadata that Pillow found."""
    across, down = (float(dots) for dots in image.info.get("dpi", (0, 0)))
    if 1 < across < inf and 1 < down < inf:
        picture = picture.with_metadata(spacing=(METRES_PER_INCH / down, METRES_PER_INCH / across))
    if image.format != "PNG" or "exif" in image.info:  # for PNG it would decode the pixels to look
        exif = image.getexif()
        picture = picture.with_metadata(orientation=orientation_of(exif.pop(ORIENTATION_TAG, None)))
        try:
            picture = picture.with_metadata(exif=exif.tobytes() if len(exif) else None)
        except Exception:  # cameras write tags of every wrong type, and the pixels are still good
            picture = picture.with_loss("its EXIF data")
    return picture.with_metadata(profile=image.info.get("icc_profile") or None)


def image_of(picture: Picture, with_alpha: bool) -> Any:
    from PIL import Image

    samples = picture.samples() if with_alpha else picture.pixels()
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    if (palette := picture.metadata.palette) is not None:
        image.putpalette(palette[:256].tobytes(), "RGBA" if palette.shape[1] == 4 else "RGB")
    return image


def options(picture: Picture) -> dict[str, Any]:
    """Its metadata, as arguments of Pillow's `save`. EXIF describes the picture as it is now."""
    from PIL import Image

    metadata, exif = picture.metadata, Image.Exif()
    dpi = tuple([METRES_PER_INCH / step for step in (metadata.spacing or ())[::-1]])
    if metadata.exif:
        exif.load(metadata.exif)
    now: dict[int, float] = dict.fromkeys(_WIDTH_TAGS, picture.space[1])
    now |= dict.fromkeys(_HEIGHT_TAGS, picture.space[0])
    if dpi and metadata.is_moved:
        now |= {_X_RESOLUTION: dpi[0], _Y_RESOLUTION: dpi[1], _RESOLUTION_UNIT: _INCH}
    for tags in (exif, exif.get_ifd(_EXIF_DIRECTORY) if _EXIF_DIRECTORY in exif else {}):
        tags.update({tag: value for tag, value in now.items() if tag in tags})
        for tag in _TAGS_IN_PIXELS * metadata.is_moved:
            tags.pop(tag, None)
    if metadata.orientation != 1:
        exif[ORIENTATION_TAG] = metadata.orientation
    found = {"icc_profile": metadata.profile, "exif": len(exif) and exif.tobytes(), "dpi": dpi}
    return {name: value for name, value in found.items() if value}


def spacing_in(picture: Picture, unit: float = 1, most: int = 2**31 - 1) -> list[str]:
    """As a field to keep, if a whole number of pixels per `unit` metres is within 1% of it."""
    fits = all(50 <= unit / step <= most for step in picture.metadata.spacing or ())
    return ["spacing"] if fits else []


def read_jpeg(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.JpegImagePlugin import JpegImageFile

    return decoded(JpegImageFile(file), max_pixels).with_metadata(is_lossy=True)


def read_bmp(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.BmpImagePlugin import BmpImageFile

    return decoded(BmpImageFile(file), max_pixels)


def read_webp(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.WebPImagePlugin import WebPImageFile

    is_lossy = b"VP8L" not in file.read()
    file.seek(0)
    return decoded(WebPImageFile(file), max_pixels).with_metadata(is_lossy=is_lossy)


def read_heic(file: BinaryIO, max_pixels: int) -> Picture:
    """libheif turns it upright. It is turned back, to be paired like any picture with a tag."""
    from pi_heif import HeifImageFile

    image = HeifImageFile(file)
    tag = orientation_of(image.info["original_orientation"])
    picture = decoded(image, max_pixels).with_metadata(orientation={6: 8, 8: 6}.get(tag, tag))
    return picture.upright().with_metadata(orientation=tag, is_lossy=True)


def write(name: str, file: BinaryIO, picture: Picture) -> None:
    image = image_of(picture, with_alpha=name == "WebP")
    image.save(file, name, **_SETTINGS.get(name, {}), **options(picture))


def kept_by_jpeg(picture: Picture) -> list[str]:
    exif = ["exif"] if len(picture.metadata.exif or b"") <= _LONGEST_JPEG_EXIF else []
    return ["profile", "orientation", *exif, *spacing_in(picture, METRES_PER_INCH, 2**16 - 1)]


def kept_by_bmp(picture: Picture) -> list[str]:
    return ["palette", *spacing_in(picture)]


def kept_by_webp(picture: Picture) -> list[str]:
    return ["orientation", "exif", *(["profile"] if picture.channels == 3 else [])]
