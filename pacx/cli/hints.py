"""Signs that a file's values are not what the command line takes them for."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacx.cli.files import Picture
from pacx.cli.files.picture import opaque

_SAMPLES = 2**13
_MOST_CLASSES = 64
_LEAST_FLAT_SHARE = 0.7  # of the pixels, which equal the next in their row
_LEAST_MARKED_SHARE = 0.01
_GAP_IN_STEPS = 8  # between a marker and the data, where 8 bits are as likely to be a dark photo
_FAR_IN_RANGES = 10  # a value so far from all others is a marker, however rare


def looks_like_labels(picture: Picture) -> bool:
    """Whether it has few different values, in flat patches."""
    pixels = picture.pixels().reshape(-1, picture.channels)
    step = _step(len(pixels))
    sample, following = pixels[:-1:step], pixels[1::step]
    if not len(sample) or (sample == following).all(axis=1).mean() < _LEAST_FLAT_SHARE:
        return False
    is_whole = sample.dtype.kind != "f" or (np.nan_to_num(sample) % 1 == 0).all()
    return bool(is_whole) and 1 < len(np.unique(sample, axis=0)) <= _MOST_CLASSES


def likely_marker(picture: Picture) -> tuple[NDArray[Any], float] | None:
    """A pixel value that seems to mark holes, and the share of the pixels that have it."""
    pixels = picture.pixels().reshape(-1, picture.channels)
    sample = pixels[:: _step(len(pixels))]
    sample = sample[np.isfinite(sample).all(axis=1)]
    is_photo = sample.itemsize == 1 and picture.channels > 1
    if is_photo or sample.dtype == bool or not len(sample):
        return None
    for channel in sample.T[:4]:
        for end in (channel.min(), channel.max()):
            if _is_round(end, sample) and (channel != end).any():
                values, counts = np.unique(sample[channel == end], axis=0, return_counts=True)
                share = counts.max() / len(sample)
                if _stands_out(float(end), channel, share):
                    return values[counts.argmax()], float(share)
    return None


def _step(count: int) -> int:
    return max(count // _SAMPLES, 1) | 1


def _is_round(value: Any, like: NDArray[Any]) -> bool:
    """Whether a program might choose it to mean no data."""
    if like.dtype.kind != "f":
        return bool(value <= 0 or value == opaque(like) or str(value).strip("9") == "")
    return bool(value in (0, -1) or abs(value) >= 99)


def _stands_out(end: float, channel: NDArray[Any], share: float) -> bool:
    others = np.unique(channel[channel != end]).astype(float)
    gap, extent = np.abs(others - end).min(), others[-1] - others[0]
    if extent and gap > _FAR_IN_RANGES * extent:
        return True
    is_apart = len(others) > 2 and gap > _GAP_IN_STEPS * np.median(np.diff(others))
    return share >= _LEAST_MARKED_SHARE and (is_apart or (end == 0 and channel.itemsize > 1))
