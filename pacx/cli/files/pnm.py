"""Netpbm's PGM and PPM: a text header, then the values as bytes or as text.

Pillow would cut 16-bit colour to 8 bits, and stretch values whose maximum is not their type's.
"""

from __future__ import annotations

import re
from math import prod
from typing import BinaryIO

import numpy as np

from pacx.cli.files.picture import Picture, check_size, flat_objection, opaque, read_raster

NAME = "PGM or PPM"
SUFFIXES: tuple[str, ...] = (".pgm", ".ppm", ".pnm")
SIGNATURE = re.compile(rb"P[2356][\s#]")

_COMMENT = rb"#[^\r\n]*"
_GAP = rb"(?:\s|" + _COMMENT + rb"[\r\n])+"
_HEADER = re.compile(_GAP.join([rb"P(\d)", rb"(\d+)", rb"(\d+)", rb"(\d+)\s"]))
_LONGEST_HEADER = 2**16


def read(file: BinaryIO, max_pixels: int) -> Picture:
    header = _HEADER.match(file.read(_LONGEST_HEADER))
    if header is None:
        raise ValueError("its header is not a width, a height and a maximum")
    kind, width, height, maximum = map(int, header.groups())
    if not 0 < maximum < 2**16:
        raise ValueError(f"its maximum is {maximum}, expected 1 to 65535")
    shape, dtype = (height, width, 3 if kind in (3, 6) else 1), "u1" if maximum < 256 else ">u2"
    file.seek(header.end())
    if kind in (2, 3):
        check_size(shape[:2], shape[2], max_pixels)
        samples = np.array(re.sub(_COMMENT, b"", file.read()).split()).astype(np.int64)
        if samples.size != prod(shape):
            raise ValueError(f"its header promises {prod(shape)} values, and {samples.size} follow")
        rest = b""
    else:
        is_crlf = header[0].endswith(b"\r") and b"\r\n" in header[0]  # as Windows programs write
        file.seek(header.end() + (is_crlf and file.read(1) == b"\n"))
        samples, rest = read_raster(file, dtype, shape, max_pixels, exact=False), file.read(16)
    if samples.min(initial=0) < 0 or samples.max(initial=0) > maximum:
        raise ValueError(f"it has values outside 0 to {maximum}, its stated maximum")
    picture = Picture.from_samples(samples.astype(dtype).reshape(shape), has_alpha=False)
    picture = picture.described(maximum=None if maximum == opaque(picture.values) else maximum)
    return picture.without("what follows its first picture") if rest.strip() else picture


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    (height, width), values = picture.space, picture.pixels()
    if suffix == ".ppm":
        values = np.broadcast_to(values, (height, width, 3))
    maximum = picture.metadata.maximum or opaque(values)
    file.write(f"P{5 if values.shape[2] == 1 else 6}\n{width} {height}\n{maximum}\n".encode())
    file.write(values.astype("u1" if maximum < 256 else ">u2").tobytes())


def objection(picture: Picture) -> str:
    return flat_objection(picture, ("uint8", "uint16"), (1, 3), alpha=False)


def keeps(picture: Picture) -> list[str]:
    maximum = picture.metadata.maximum
    return ["maximum"] * bool(maximum and picture.values.max() <= maximum)  # a marker may exceed it
