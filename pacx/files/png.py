"""PNG. Pillow reads the header, but libpng the pixels: Pillow cuts 16-bit colour to 8 bits."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from pacx.files.picture import ORIENTATION_TAG, Picture, check_size, flat_objection, upright

NAME = "PNG"
SUFFIXES: tuple[str, ...] = (".png",)
SIGNATURES: tuple[bytes, ...] = (b"\x89PNG",)


def read(file: BinaryIO, max_pixels: int) -> Picture:
    import imagecodecs
    from PIL.PngImagePlugin import PngImageFile

    header = PngImageFile(file)
    check_size((header.height, header.width), 1, max_pixels)
    orientation = header.getexif().get(ORIENTATION_TAG) if "exif" in header.info else None
    paletted = header.mode == "P"
    header.verify()
    file.seek(0)
    samples = upright(np.atleast_3d(imagecodecs.png_decode(file.read())), orientation)
    picture = Picture.from_samples(samples, has_alpha=samples.shape[2] in (2, 4))
    if paletted and (picture.values == picture.values[..., :1]).all():
        return picture._replace(values=picture.values[..., 0])  # as optimisers store grey
    return picture


def write(file: BinaryIO, picture: Picture) -> None:
    samples = np.ascontiguousarray(picture.samples())
    if samples.dtype == np.uint8:  # so that the demo needs Pillow alone
        from PIL import Image

        Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples).save(file, "PNG")
    else:
        import imagecodecs

        file.write(imagecodecs.png_encode(samples))


def objection(picture: Picture) -> str:
    return flat_objection(picture, ("uint8", "uint16"), (1, 3), alpha=True)
