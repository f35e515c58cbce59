"""PGM, PPM and PFM: a text header, then the values. PFM has its rows from the bottom up.

Pillow would cut 16-bit colour to 8 bits, stretch values to their type's maximum, and refuse a PFM
in colour.
"""

from __future__ import annotations

import re
from math import isfinite
from typing import BinaryIO

import numpy as np

from pacx.cli.files.picture import Picture, Refusal, check_size

_COMMENT = rb"#[^\r\n]*"
_GAP = rb"(?:\s|" + _COMMENT + rb"[\r\n])+"
_HEADER = re.compile(_GAP.join([rb"P(.)", rb"(\d+)", rb"(\d+)", rb"([-+.\deE]+)\s"]))


def read(file: BinaryIO, max_pixels: int) -> Picture:
    content = file.read()
    if (header := _HEADER.match(content)) is None:
        raise ValueError("its header is not a width, a height and a maximum or scale")
    kind, number, body = header[1], float(header[4]), content[header.end() :]
    shape = (int(header[3]), int(header[2]), 3 if kind in b"36F" else 1)
    check_size(shape[:2], shape[2], max_pixels)
    size = shape[0] * shape[1] * shape[2]
    if kind in b"fF":
        if number == 0 or not isfinite(number) or body[: -4 * size].strip():
            raise ValueError("its header does not fit the values that follow")
        floats = np.frombuffer(body[-4 * size :], "<f4" if number < 0 else ">f4").reshape(shape)
        return Picture.from_samples(floats[::-1], has_alpha=False).with_metadata(scale=abs(number))
    dtype = np.dtype("u1" if number < 256 else ">u2")
    if kind in b"23":
        samples = np.array(re.sub(_COMMENT, b"", body).split()).astype(np.int64)
    else:
        start = int(header[0].endswith(b"\r") and b"\r\n" in header[0])  # as Windows programs write
        samples = np.frombuffer(body, dtype, size, start)
        if body[start + samples.nbytes :].strip():
            raise Refusal("holds more than one picture; save them as a folder, or as a TIFF")
    if not 0 <= samples.min() <= samples.max() <= number < 2**16:
        raise ValueError(f"it has values outside 0 to {number:g}, its stated maximum")
    picture = Picture.from_samples(samples.astype(dtype).reshape(shape), has_alpha=False)
    return picture if number == picture.white else picture.with_metadata(maximum=int(number))


def write(file: BinaryIO, picture: Picture, least_channels: int = 1) -> None:
    (height, width), channels = picture.space, max(picture.channels, least_channels)
    values = np.broadcast_to(picture.pixels(), (height, width, channels))
    file.write(f"P{5 if channels == 1 else 6}\n{width} {height}\n{picture.white}\n".encode())
    file.write(values.astype("u1" if picture.white < 256 else ">u2").tobytes())


def write_floats(file: BinaryIO, picture: Picture) -> None:
    (height, width), kind = picture.space, "F" if picture.channels == 3 else "f"
    file.write(f"P{kind}\n{width} {height}\n{-picture.metadata.scale}\n".encode())
    file.write(picture.values[::-1].astype("<f4").tobytes())


def keeps(picture: Picture) -> list[str]:
    return ["maximum"] if picture.values.max() <= picture.white else []  # a marker may exceed it
