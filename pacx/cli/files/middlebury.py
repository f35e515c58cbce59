"""Middlebury's flow and Sintel's depth: a tag, the width and height, then one or two float32s."""

from __future__ import annotations

import struct
from typing import BinaryIO

import numpy as np

from pacx.cli.files.picture import Picture, check_size

_HEADER, TAG = struct.Struct("<4sii"), b"PIEH"
_LARGEST_FLOW, _UNKNOWN_FLOW = 1e9, 1e10


def read(file: BinaryIO, max_pixels: int) -> Picture:
    _, width, height = _HEADER.unpack(file.read(_HEADER.size))
    check_size((height, width), 1, max_pixels)
    values = np.frombuffer(file.read(), "<f4")
    if values.size == height * width and not file.name.lower().endswith(".flo"):
        return Picture(values.reshape(height, width))
    flow = np.where(np.abs(values) <= _LARGEST_FLOW, values, np.float32("nan"))
    return Picture(flow.reshape(height, width, 2)).with_metadata(holds="flow")


def write(file: BinaryIO, picture: Picture) -> None:
    values = picture.values.astype("<f4")
    if picture.channels == 2:
        values[~np.isfinite(values)] = _UNKNOWN_FLOW
    file.write(_HEADER.pack(TAG, *picture.space[::-1]) + values.tobytes())
