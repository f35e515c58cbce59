"""Middlebury optical flow: a tag, the width and height, then float32 pairs."""

from __future__ import annotations

import re
import struct
from typing import BinaryIO

import numpy as np

from pacx.cli.files.picture import EXACT_IN_FLOAT32, Picture, flat_objection, read_raster

NAME = "Middlebury flow"
SUFFIXES: tuple[str, ...] = (".flo",)
SIGNATURE = re.compile(b"PIEH")

_HEADER = struct.Struct("<4sii")
_LARGEST_KNOWN = 1e9
_UNKNOWN = 1e10


def read(file: BinaryIO, max_pixels: int) -> Picture:
    _, width, height = _HEADER.unpack(file.read(_HEADER.size))
    flow = read_raster(file, "<f4", (height, width, 2), max_pixels)
    return Picture(np.where(np.abs(flow) <= _LARGEST_KNOWN, flow, np.float32("nan")))


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    height, width = picture.space
    flow = picture.values.astype(np.float32)
    file.write(_HEADER.pack(SIGNATURE.pattern, width, height))
    file.write(np.where(np.isfinite(flow), flow, _UNKNOWN).astype("<f4").tobytes())


def objection(picture: Picture) -> str:
    return flat_objection(picture, EXACT_IN_FLOAT32, (2,), alpha=False)


def keeps(picture: Picture) -> list[str]:
    return []
