"""NumPy's `.npy`, and `.npz` of one array. They do not say which axes are space."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np

from pacx.cli.files.picture import MOST_COLOUR_CHANNELS, Array, Picture, Refusal, check_size


def read(file: BinaryIO, max_pixels: int) -> Picture:
    return _picture(np.load(file.name, mmap_mode="r"), max_pixels)  # mapped, until its size passes


def read_archive(file: BinaryIO, max_pixels: int) -> Picture:
    with np.load(file) as archive:
        if len(names := archive.files) != 1:
            raise Refusal(f"holds {', '.join(names)}, expected one array; save that one as .npy")
        check_size([archive.zip.infolist()[0].file_size // 8], 1, max_pixels * MOST_COLOUR_CHANNELS)
        return _picture(archive[names[0]], max_pixels).with_metadata(array_name=names[0])


def _picture(array: Array, max_pixels: int) -> Picture:
    has_channels = array.ndim > 2 and array.shape[-1] <= MOST_COLOUR_CHANNELS
    check_size(array.shape[:-1] if has_channels else array.shape, 1, max_pixels)
    return Picture(np.array(array), ndim=None)


def write(file: BinaryIO, picture: Picture) -> None:
    np.save(file, _array(picture))


def write_archive(file: BinaryIO, picture: Picture) -> None:
    np.savez_compressed(file, **dict[str, Any]({picture.metadata.array_name: _array(picture)}))


def _array(picture: Picture) -> Array:
    return picture.values if picture.alpha is None else picture.samples()
