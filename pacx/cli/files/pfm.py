"""Portable float maps: a text header, then float32 rows from the bottom up.

Pillow reads only the grey kind.
"""

from __future__ import annotations

import re
from math import isfinite
from typing import BinaryIO

from pacx.cli.files.picture import EXACT_IN_FLOAT32, Picture, flat_objection, read_raster

NAME = "PFM"
SUFFIXES: tuple[str, ...] = (".pfm",)
SIGNATURE = re.compile(b"P[fF]")

_GAP = rb"(?:\s|#[^\n]*\n)+"
_HEADER = re.compile(_GAP.join([rb"P([fF])", rb"(\d+)", rb"(\d+)", rb"([-+.\deE]+)(?: *\r?\n|\s)"]))
_LONGEST_HEADER = 1024


def read(file: BinaryIO, max_pixels: int) -> Picture:
    header = _HEADER.match(file.read(_LONGEST_HEADER))
    if header is None:
        raise ValueError("its header is not a width, a height and a scale")
    kind, width, height, scale = header[1], int(header[2]), int(header[3]), float(header[4])
    if scale == 0 or not isfinite(scale):
        raise ValueError(f"its scale is {scale}, whose sign should give the byte order")
    file.seek(header.end())
    shape = (height, width, 3 if kind == b"F" else 1)
    samples = read_raster(file, "<f4" if scale < 0 else ">f4", shape, max_pixels)
    return Picture.from_samples(samples[::-1], has_alpha=False).described(scale=abs(scale))


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    height, width = picture.space
    kind = "F" if picture.channels == 3 else "f"
    file.write(f"P{kind}\n{width} {height}\n{-picture.metadata.scale}\n".encode())
    file.write(picture.values[::-1].astype("<f4").tobytes())


def objection(picture: Picture) -> str:
    return flat_objection(picture, EXACT_IN_FLOAT32, (1, 3), alpha=False)


def keeps(picture: Picture) -> list[str]:
    return ["scale"]
