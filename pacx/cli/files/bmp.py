"""Windows bitmaps, through Pillow."""

from __future__ import annotations

import re
from typing import BinaryIO

from pacx.cli.files import pillow
from pacx.cli.files.picture import Picture, flat_objection

NAME = "BMP"
SUFFIXES: tuple[str, ...] = (".bmp",)
SIGNATURE = re.compile(rb"BM.{13}\0\0\0", re.DOTALL)


def read(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.BmpImagePlugin import BmpImageFile

    return pillow.read(BmpImageFile(file), max_pixels)


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    pillow.image_of(picture, with_alpha=False).save(file, "BMP", **pillow.options(picture))


def objection(picture: Picture) -> str:
    return flat_objection(picture, ("uint8",), (1, 3), alpha=False)


def keeps(picture: Picture) -> list[str]:
    return ["palette"] + ["spacing"] * pillow.spacing_fits(picture, 1, 2**31 - 1)
