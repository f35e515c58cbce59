"""What the formats that Pillow reads and writes have in common."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from pacx.cli.files.picture import (
    METRES_PER_INCH,
    ORIENTATION_TAG,
    Picture,
    check_size,
    orientation_of,
)


def read(image: Any, max_pixels: int) -> Picture:
    """An opened image of 8 bits or fewer."""
    check_size((image.height, image.width), 1, max_pixels)
    if image.mode == "P":
        return described(indexed(image), image)
    mode = {"1": "L", "L": "L", "RGBA": "RGBA"}.get(image.mode, "RGB")
    samples = np.asarray(image if image.mode == mode else image.convert(mode))
    return described(Picture.from_samples(samples, has_alpha=mode == "RGBA"), image)


def indexed(image: Any) -> Picture:
    indices, has_alpha = np.asarray(image), "transparency" in image.info
    image.apply_transparency()
    colours = np.array(image.getpalette("RGBA" if has_alpha else "RGB"), np.uint8)
    palette = colours.reshape(-1, 3 + has_alpha)
    missing = max(int(indices.max()) + 1 - len(palette), 0)
    return Picture(indices).described(palette=np.pad(palette, [(0, missing), (0, 0)]))


def described(picture: Picture, image: Any) -> Picture:
    """With the metadata that Pillow found."""
    info = image.info
    across, down = (float(dots) for dots in info.get("dpi", (0, 0)))
    if 1 < across < inf and 1 < down < inf:
        picture = picture.described(spacing=(METRES_PER_INCH / down, METRES_PER_INCH / across))
    if image.format != "PNG" or "exif" in info:  # for PNG it would decode the pixels to look
        exif = image.getexif()
        picture = picture.described(orientation=orientation_of(exif.pop(ORIENTATION_TAG, None)))
        try:
            picture = picture.described(exif=exif.tobytes() if len(exif) else None)
        except Exception:  # cameras write tags of every wrong type, and the pixels are still good
            picture = picture.without("its EXIF data")
    if getattr(image, "n_frames", 1) > 1:
        picture = picture.without("all frames but the first")
    return picture.described(profile=info.get("icc_profile") or None)


def image_of(picture: Picture, with_alpha: bool) -> Any:
    from PIL import Image

    samples = picture.samples() if with_alpha else picture.pixels()
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    if (palette := picture.metadata.palette) is not None:
        image.putpalette(palette[:256].tobytes(), "RGBA" if palette.shape[1] == 4 else "RGB")
    return image


def options(picture: Picture) -> dict[str, Any]:
    """Its metadata, as arguments of Pillow's `save`."""
    from PIL import Image

    metadata, exif = picture.metadata, Image.Exif()
    if metadata.exif:
        exif.load(metadata.exif)
    if metadata.orientation != 1:
        exif[ORIENTATION_TAG] = metadata.orientation
    found = {
        "icc_profile": metadata.profile,
        "exif": len(exif) and exif.tobytes(),
        "dpi": metadata.spacing and tuple([METRES_PER_INCH / s for s in metadata.spacing[::-1]]),
    }
    return {name: value for name, value in found.items() if value}


def spacing_fits(picture: Picture, unit: float, most: int) -> bool:
    """Whether a whole number of pixels per `unit` metres, up to `most`, says it within 1%."""
    return all(50 <= unit / step <= most for step in picture.metadata.spacing or ())
