"""PNG, which needs two libraries.

Pillow cuts 16-bit colour to 8 bits, and imagecodecs' libpng gives no metadata or palette indices.
"""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from pacx.cli.files import pillow
from pacx.cli.files.picture import Picture

_HEADER_END = 33  # the signature and the IHDR chunk
_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")


def read(file: BinaryIO, max_pixels: int) -> Picture:
    import imagecodecs
    from PIL.PngImagePlugin import PngImageFile

    content = file.read()
    header = PngImageFile(io.BytesIO(content))
    pillow.check_header(header, max_pixels)
    header.verify()
    if header.mode == "P":
        picture = pillow.decoded(PngImageFile(io.BytesIO(content)), max_pixels)
    else:
        samples = np.atleast_3d(imagecodecs.png_decode(content))
        picture = pillow.described(Picture.from_samples(samples, samples.shape[2] % 2 == 0), header)
    gamma = tuple([chunk for chunk in _leading_chunks(content) if chunk[0] in _COLOUR_CHUNKS])
    return picture.with_metadata(gamma=gamma)


def _leading_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = _HEADER_END
    while (chunk := struct.unpack_from(">I4s", content, at))[1] != b"IDAT":
        yield chunk[1], content[at + 8 : at + 8 + chunk[0]]
        at += chunk[0] + 12


def write(file: BinaryIO, picture: Picture) -> None:
    from PIL.PngImagePlugin import putchunk

    content = _encoded(picture)
    file.write(content[:_HEADER_END])
    for name, data in _metadata_chunks(picture):  # libpng's wrapper takes none
        putchunk(file, name, data)
    file.write(content[_HEADER_END:])


def _encoded(picture: Picture) -> bytes:
    if picture.values.dtype == np.uint8:  # so that the demo needs Pillow alone
        content = io.BytesIO()
        pillow.image_of(picture, with_alpha=True).save(content, "PNG")
        return content.getvalue()
    import imagecodecs

    return bytes(imagecodecs.png_encode(np.ascontiguousarray(picture.samples())))


def _metadata_chunks(picture: Picture) -> Iterator[tuple[bytes, bytes]]:
    metadata = picture.metadata
    yield from metadata.gamma
    if metadata.profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.profile)
    if metadata.spacing:
        yield b"pHYs", struct.pack(">IIB", *[round(1 / step) for step in metadata.spacing[::-1]], 1)
    if exif := pillow.options(picture).get("exif"):
        yield b"eXIf", exif.removeprefix(b"Exif\0\0")


def keeps(picture: Picture) -> list[str]:
    palette = ["palette"] if picture.values.dtype == np.uint8 and picture.alpha is None else []
    return ["profile", "gamma", "orientation", "exif", *palette, *pillow.spacing_in(picture)]
