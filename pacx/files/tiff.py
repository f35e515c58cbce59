"""TIFF, through tifffile. A stack of pages is a volume."""

from __future__ import annotations

from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pacx.files.picture import ORIENTATION_TAG, Picture, check_size, opaque, upright

NAME = "TIFF"
SUFFIXES: tuple[str, ...] = (".tif", ".tiff")
SIGNATURES: tuple[bytes, ...] = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read(file: BinaryIO, max_pixels: int) -> Picture:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        # Pages written one by one are each a series of their own, and together a volume.
        pages = [s for s in tiff.series if (s.shape, s.dtype) == (series.shape, series.dtype)]
        axes, shape = "Q" + series.axes, (len(pages), *series.shape)
        spatial = [
            i for i, axis in enumerate(axes) if axis in "YX" or (axis not in "CS" and shape[i] > 1)
        ]
        others = [i for i in range(len(axes)) if i not in spatial]
        space = [shape[i] for i in spatial]
        check_size(space, prod(shape[i] for i in others), max_pixels)
        for page in (page for each in pages for page in each.pages if page is not None):
            ends = np.add(page.dataoffsets, page.databytecounts)
            if ends.max() > tiff.filehandle.size:
                raise ValueError("it ends before its pixels do")
        samples = np.stack([each.asarray() for each in pages])
        samples = samples.transpose(spatial + others).reshape(*space, -1)
        page = series.keyframe
        if len(space) == 2:
            samples = upright(samples, page.tags.valueof(ORIENTATION_TAG))
        return _interpret(samples, page)


def _interpret(samples: NDArray[Any], page: Any) -> Picture:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    ndim = samples.ndim - 1
    if page.photometric == PHOTOMETRIC.PALETTE and samples.shape[-1] == 1:
        colours = page.colormap.T
        # ImageJ stores measurements with a palette that only colours them on screen.
        if not page.is_imagej:
            colours = colours >> 8 if colours.max() > 255 else colours
            samples = colours.astype(np.uint8)[samples[..., 0].astype(np.intp)]
    elif samples.dtype == bool:
        white = page.photometric != PHOTOMETRIC.MINISWHITE
        samples = np.where(samples == white, np.uint8(255), np.uint8(0))
    last = page.extrasamples[-1] if page.extrasamples else None
    if last == EXTRASAMPLE.ASSOCALPHA:
        samples = _unmultiplied(samples)
    has_alpha = last in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    return Picture.from_samples(samples, has_alpha, ndim)


def _unmultiplied(samples: NDArray[Any]) -> NDArray[Any]:
    alpha, full = samples[..., -1:], opaque(samples)
    colours = samples[..., :-1] / np.where(alpha > 0, alpha / full, 1)
    if samples.dtype.kind != "f":
        colours = colours.round().clip(None, full)
    return np.concatenate([colours.astype(samples.dtype), alpha], axis=-1)


def write(file: BinaryIO, picture: Picture) -> None:
    import tifffile

    samples, colours = picture.samples(), 3 if picture.channels == 3 else 1
    extras = ["unspecified"] * (picture.channels - colours)
    extras += ["unassalpha"] * (picture.alpha is not None)
    several = samples.shape[-1] > 1
    tifffile.imwrite(
        file,
        samples if several else samples[..., 0],
        photometric="rgb" if colours == 3 else "minisblack",
        planarconfig="contig" if several else None,
        extrasamples=extras or None,
    )


def objection(picture: Picture) -> str:
    return "bool values" if picture.values.dtype == bool else ""
