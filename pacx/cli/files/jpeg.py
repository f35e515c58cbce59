"""JPEG, through Pillow."""

from __future__ import annotations

import re
from typing import BinaryIO

from pacx.cli.files import pillow
from pacx.cli.files.picture import METRES_PER_INCH, Picture, flat_objection

NAME = "JPEG"
SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg")
SIGNATURE = re.compile(rb"\xff\xd8\xff")

_LONGEST_EXIF = 65000


def read(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.JpegImagePlugin import JpegImageFile

    return pillow.read(JpegImageFile(file), max_pixels)


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    image = pillow.image_of(picture, with_alpha=False)
    image.save(file, "JPEG", quality=95, subsampling=0, **pillow.options(picture))


def objection(picture: Picture) -> str:
    return flat_objection(picture, ("uint8",), (1, 3), alpha=False)


def keeps(picture: Picture) -> list[str]:
    exif = ["exif"] * (len(picture.metadata.exif or b"") <= _LONGEST_EXIF)
    spacing = ["spacing"] * pillow.spacing_fits(picture, METRES_PER_INCH, 2**16 - 1)
    return ["profile", "orientation", *exif, *spacing]
