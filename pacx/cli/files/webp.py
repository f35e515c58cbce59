"""WebP, through Pillow. It is written without loss, and grey as three equal channels."""

from __future__ import annotations

import re
from typing import BinaryIO

from pacx.cli.files import pillow
from pacx.cli.files.picture import Picture, flat_objection

NAME = "WebP"
SUFFIXES: tuple[str, ...] = (".webp",)
SIGNATURE = re.compile(rb"RIFF.{4}WEBP", re.DOTALL)

_LONGEST_SIDE = 16383


def read(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.WebPImagePlugin import WebPImageFile

    return pillow.read(WebPImageFile(file), max_pixels)


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    image = pillow.image_of(picture, with_alpha=True)
    image.save(file, "WebP", lossless=True, exact=True, **pillow.options(picture))


def objection(picture: Picture) -> str:
    too_long = f"a side of more than {_LONGEST_SIDE} pixels" * (max(picture.space) > _LONGEST_SIDE)
    return flat_objection(picture, ("uint8",), (1, 3), alpha=True) or too_long


def keeps(picture: Picture) -> list[str]:
    return ["orientation", "exif"] + ["profile"] * (picture.channels == 3)
