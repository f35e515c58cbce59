"""OpenEXR, through its own bindings."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import BinaryIO

import numpy as np

from pacx.cli.files.colours import unmultiplied
from pacx.cli.files.picture import Picture, Refusal, check_size

_PLACES = {"R": -3, "G": -2, "B": -1, "A": 1}  # the file sorts channels by name


def read(file: BinaryIO, max_pixels: int) -> Picture:
    import OpenEXR

    with _silenced():
        head = OpenEXR.File(file, header_only=True)
        (first, last), shown = head.header()["dataWindow"], head.header()["displayWindow"]
        if len(head.parts) > 1 or not np.array_equal((first, last), shown):
            raise Refusal("has several parts, or is cropped; save one part at its full size")
        check_size((last - first + 1)[::-1].tolist(), len(head.header()["channels"]), max_pixels)
        file.seek(0)
        channels = OpenEXR.File(file, separate_channels=True).channels()
    names = sorted(channels, key=lambda name: _PLACES.get(name.rpartition(".")[2], 0))
    samples = np.stack([channels[name].pixels for name in names], axis=-1)
    has_alpha = len(names) > 1 and names[-1].rpartition(".")[2] == "A"
    picture = Picture.from_samples(unmultiplied(samples) if has_alpha else samples, has_alpha)
    return picture.with_metadata(channel_names=tuple(names))


@contextmanager
def _silenced() -> Iterator[None]:
    """The library prints what is wrong with a file, past Python, before it raises an error."""
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2)) as errors:
        os.dup2(nowhere.fileno(), 2)
        try:
            with redirect_stdout(io.StringIO()):
                yield
        finally:
            os.dup2(errors.fileno(), 2)


def write(file: BinaryIO, picture: Picture) -> None:
    import OpenEXR

    planes, names = list(np.moveaxis(picture.pixels(), -1, 0)), picture.metadata.channel_names
    if picture.alpha is not None:
        planes = [*[plane * picture.alpha for plane in planes], picture.alpha]
    if len(names) != len(planes):
        plain = {1: "Y", 3: "RGB"}.get(picture.channels)
        names = (*(plain or [f"{i:03}" for i in range(picture.channels)]), "A")
    channels = {name: plane.copy() for name, plane in zip(names, planes, strict=False)}
    OpenEXR.File({}, channels).write(file)
