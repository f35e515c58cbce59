"""NumPy's `.npy`. It does not say which axes are space, and has no alpha of its own."""

from __future__ import annotations

import os
import re
from math import prod
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from pacx.cli.files.picture import Picture, check_size

NAME = "NumPy"
SUFFIXES: tuple[str, ...] = (".npy",)
SIGNATURE = re.compile(rb"\x93NUMPY")


def read(file: BinaryIO, max_pixels: int) -> Picture:
    if npy_format.read_magic(file) == (1, 0):
        shape, _, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy_format.read_array_header_2_0(file)
    if dtype.hasobject:
        return Picture(np.empty(0, dtype))  # refused for its dtype, and never unpickled
    if len(shape) > 2 and shape[-1] <= 4:
        check_size(shape[:-1], shape[-1], max_pixels)
    else:
        check_size(shape, 1, max_pixels)
    needed, present = prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size - file.tell()
    if present < needed:
        raise ValueError(f"its header promises {needed} bytes of values, and {present} follow")
    file.seek(0)
    return Picture(np.load(file, allow_pickle=False), ndim=None)


def write(file: BinaryIO, picture: Picture, suffix: str) -> None:
    np.save(file, picture.values if picture.alpha is None else picture.samples())


def objection(picture: Picture) -> str:
    return ""


def keeps(picture: Picture) -> list[str]:
    return []
