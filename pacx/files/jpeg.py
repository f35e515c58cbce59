"""JPEG, turned as its EXIF says."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from pacx.files.picture import ORIENTATION_TAG, Picture, check_size, flat_objection, upright

NAME = "JPEG"
SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg")
SIGNATURES: tuple[bytes, ...] = (b"\xff\xd8\xff",)


def read(file: BinaryIO, max_pixels: int) -> Picture:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(file)
    check_size((image.height, image.width), 1, max_pixels)
    samples = np.asarray(image.convert("L" if image.mode == "L" else "RGB"))
    return Picture(upright(samples, image.getexif().get(ORIENTATION_TAG)))


def write(file: BinaryIO, picture: Picture) -> None:
    from PIL import Image

    values = picture.values.reshape(picture.space) if picture.channels == 1 else picture.values
    Image.fromarray(values).save(file, "JPEG", quality=95, subsampling=0)


def objection(picture: Picture) -> str:
    return flat_objection(picture, ("uint8",), (1, 3), alpha=False)
