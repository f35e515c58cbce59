"""Which pixels hold no value: as the file, `--invalid` and `--mask` say, and what may be missed."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, nan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pacx.cli.files import Array, Picture, colours
from pacx.cli.inputs import Inputs

KITTI_ZERO = 2**15

ENDLESS = 1e9  # a marker from here on stands for all beyond it, however programs round it
_LIMITS = (-(2**31), -(2**15), 1 - 2**15, 2**15 - 1, 65504, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_FAR_IN_RANGES = 10  # so far from all other values, one is a marker whatever they are
_APART_IN_RANGES, _APART_IN_STEPS = 0.01, 8  # a gap that continuous values would not leave
_APART_IN_8_BIT_STEPS = 4  # fewer, since such a map has passed the tests below
_STRAY_SHARE = 1e-3  # of the values, which may lie in that gap
_NEAREST_VALUES = 16
# What tells a map of 8 bits with holes from a photograph with black in it:
_LEAST_GENTLE_SHARE = 0.6  # of the steps from pixel to pixel; a photograph has fewer gentle ones
_GENTLE_RISE = 256  # such a step is of one level, or would rise this much across a narrow map
_MOST_BLACK_PATCHES = 4  # such as a photograph's bars or corners; holes are strewn about
_LARGEST_SPECK = 9  # in pixels: a patch this small is neither a bar nor a corner


class Holes(NamedTuple):
    valid: Array  # (*frames, *space)
    marker: Array | None  # what to write at one, for each channel


def find(inputs: Inputs, invalid: Sequence[Any]) -> Holes:
    path, image = inputs.task.image, inputs.image
    pixels = image.pixels()
    valid, marker = np.isfinite(pixels).all(axis=-1), None
    if not valid.all() and np.isposinf(pixels).any() and not np.isnan(pixels).any():
        marker = np.array(inf)  # as Middlebury's disparities have it
    if is_kitti_flow(image):
        valid, marker = pixels[..., 2] == 1, np.array([KITTI_ZERO, KITTI_ZERO, 0])
    if (tagged := _at_nodata(image)) is not None:
        valid, marker = valid & ~tagged, np.array(image.metadata.nodata)
    for value in reversed([value for value in invalid if value is not None]):
        marker = _stored_marker(path, image, value)
        valid &= ~_at_marker(pixels, marker).all(axis=-1)
    if inputs.mask is not None:
        valid &= _valid_by_mask(inputs.task.mask, inputs.mask)
    if not valid.any():
        raise ValueError(f"{path}: every pixel is a hole")
    marker = None if marker is None else np.full(image.channels, marker, pixels.dtype)
    return Holes(np.asarray(valid), marker)


def is_kitti_flow(picture: Picture) -> bool:
    """Whether it is KITTI's flow: two channels around 2^15, and a third that is 1 where valid."""
    pixels = picture.pixels()
    if pixels.dtype != np.uint16 or picture.channels != 3 or pixels[..., 2].max() != 1:
        return False
    return bool(abs(np.median(pixels[pixels[..., 2] == 1, :2]) - KITTI_ZERO) < KITTI_ZERO / 2)


def nodata_as_nan(guide: Picture) -> Picture:
    """With NaN where its tag says that it has no data."""
    if (tagged := _at_nodata(guide)) is None or not tagged.any():
        return guide
    return guide.with_pixels(np.where(tagged[..., None], np.full(1, nan, "f4"), guide.pixels()))


def _at_nodata(picture: Picture) -> Array | None:
    pixels, nodata = picture.pixels(), picture.metadata.nodata
    if nodata is None or not _can_hold(pixels.dtype, nodata):
        return None
    marked = _at_marker(pixels, np.array(nodata).astype(pixels.dtype))
    # In a photograph, one channel at 0 or 255 is just a pure colour.
    return np.asarray(marked.all(axis=-1) if pixels.itemsize == 1 else marked.any(axis=-1))


def _at_marker(pixels: Array, marker: Array) -> Array:
    if pixels.dtype.kind == "f" and (np.abs(marker.astype(float)) >= ENDLESS).all():
        return np.asarray(pixels * np.sign(marker) >= np.abs(marker) * 0.99)
    return np.asarray(pixels == marker)


def _stored_marker(path: Path, image: Picture, value: Any) -> Array:
    """`--invalid`'s value as the file stores it."""
    if np.size(value) not in (1, image.channels):
        raise ValueError(
            f"--invalid has {np.size(value)} values, expected one or {image.channels}: one for "
            f"each channel of {path}"
        )
    dtype, stored = image.values.dtype, np.array(value)
    if scaling := image.metadata.scaling:
        stored = ((stored - scaling[1]) / scaling[0]).round(7 if dtype.kind == "f" else 0)
    if not _can_hold(dtype, stored):
        raise ValueError(f"{path} holds {dtype.name} values, so none can be --invalid {value}")
    return stored.astype(dtype)


def _can_hold(dtype: np.dtype[Any], number: Any) -> bool:
    with np.errstate(all="ignore"):
        kept = np.array(number).astype(dtype)
    return bool(np.all(kept == number if dtype.kind != "f" else np.isinf(kept) == np.isinf(number)))


def _valid_by_mask(path: Path | None, mask: Picture) -> Array:
    mask = colours.as_shown(colours.unindexed(nodata_as_nan(mask).in_units()))
    levels = np.nan_to_num(mask.pixels())
    if mask.is_transparent:
        shown = np.asarray(mask.alpha) > 0
        # A cut-out's shape is in its alpha, whatever its colours; a mask may have a clear margin.
        is_black_and_white = np.array_equal(np.unique(levels[shown]), [0, mask.white])
        return shown & levels.any(axis=-1) if is_black_and_white else shown
    shares = levels.max(axis=-1) / mask.white
    if not mask.metadata.is_lossy and not (levels.dtype == np.uint8 and _has_jpeg_ringing(shares)):
        return np.asarray(levels.any(axis=-1))
    if shares.max() < 0.75 or (np.abs(shares - 0.5) < 0.25).mean() > 0.05:
        raise ValueError(f"{path}: compression has blurred which pixels are 0; save it as a PNG")
    return np.asarray(shares > 0.5)


def _has_jpeg_ringing(shares: Array) -> bool:
    """Whether it has been a JPEG: with many levels near black and near white, and none between."""
    dark, middle, light = np.histogram(np.unique(shares), (0, 0.4, 0.6, 1))[0]
    return bool(min(dark, light) > 3 and not middle and (np.abs(shares - 0.5) < 0.3).mean() < 1e-3)


def unnamed_markers(image: Picture, valid: Array, is_map: bool) -> list[float]:
    """The least and the greatest value, where they stand apart as markers of holes do.

    With `is_map` it is to be enlarged, and so is hardly a photograph or a drawing.
    """
    image = colours.grey_if_equal(image) if is_map else image
    pixels = image.pixels()
    if pixels.dtype == bool or (image.channels > 1 and pixels.dtype.kind == "u"):
        return []
    if pixels.dtype == np.uint16 and not (pixels % 257).any():  # a photograph, stretched to 16 bits
        return []
    is_8_bit = pixels.itemsize == 1
    if is_8_bit and not (is_map and _has_strewn_holes(image, valid)):
        return []
    values, counts = np.unique(pixels[valid], return_counts=True)
    values = values.astype(float)
    # Huge floats may differ among themselves, as a sky's do. The nearest stands for all.
    usual = np.abs(values) < ENDLESS if pixels.dtype.kind == "f" else np.isfinite(values)
    found, largest = [], np.abs(values[usual]).max(initial=0)
    if largest and (np.abs(values[~usual]) > _FAR_IN_RANGES * largest).all():
        found = [*values[~usual & (values < 0)][-1:], *values[~usual & (values > 0)][:1]]
        values, counts = values[usual], counts[usual]
    slope, intercept = image.metadata.scaling or (1, 0)
    may_be_planes = is_map or (pixels.dtype == np.uint16 and len(values) > 2)
    if is_8_bit and counts[1:-1].sum() < counts.sum() / 2:  # mostly its two ends, as a mask is
        may_be_planes = False
    least_steps = _APART_IN_8_BIT_STEPS if is_8_bit else _APART_IN_STEPS
    for inward, tally in ((values, counts), (values[::-1], counts[::-1])):
        stored, separation = inward[0], _separation(inward, tally, may_be_planes, least_steps)
        marker = float(stored * np.mean(slope) + np.mean(intercept))
        digits = f"{abs(marker):.6g}".partition("e")[0].strip("0.").replace(".", "")
        is_nines = len(digits) > 2 and not digits.strip("9")
        is_customary = marker in (0, -1) or is_nines or stored in _LIMITS
        is_round = abs(marker) >= 1e4 and len(digits) <= 2
        # A renderer's far plane, at any distance.
        is_sky = is_map and image.ndim == 2 and tally[0] > 1 and len(values) > _NEAREST_VALUES
        is_sky = is_sky and stored > _FAR_IN_RANGES * abs(inward[1])
        is_far = separation == "far" and (is_customary or is_round or is_sky)
        if is_far or (separation == "apart" and is_customary and image.channels == 1):
            found.append(marker)
    return found


def _has_strewn_holes(image: Picture, valid: Array) -> bool:
    """Whether 8-bit values are as smooth as a map's, with black or white strewn among them."""
    levels = image.pixels()[..., 0].astype(np.int16)
    is_extreme = np.isin(levels, (0, image.white))
    patches, others = _count_patches(is_extreme), valid & ~is_extreme
    steps = np.abs(np.diff(levels))[others[..., 1:] & others[..., :-1]]
    gentle = np.count_nonzero(steps <= max(_GENTLE_RISE / levels.shape[-1], 1))
    is_strewn = patches > _MOST_BLACK_PATCHES or is_extreme.sum() <= _LARGEST_SPECK * patches
    return bool(is_strewn and gentle >= _LEAST_GENTLE_SHARE * steps.size)


def _count_patches(chosen: Array) -> int:
    """About how many patches they form, or enclose: their Euler characteristic."""
    across, down = chosen[..., 1:] & chosen[..., :-1], chosen[..., 1:, :] & chosen[..., :-1, :]
    blocks = down[..., 1:] & down[..., :-1]
    return abs(int(chosen.sum() - across.sum() - down.sum() + blocks.sum()))


def _separation(values: Array, counts: Array, may_be_planes: bool, least_steps: int) -> str:
    """How the first of these sorted values lies to the others: "far", "apart" or "near".

    A few values are a drawing, whose black is no marker, unless they `may_be_planes` of depth.
    """
    is_few = len(values) <= _NEAREST_VALUES
    if len(values) < 2 or (is_few and not may_be_planes and abs(values[0]) <= 1):
        return "near"
    if len(values) == 2:
        return "apart" if may_be_planes and counts[0] < counts[1] else "near"
    shares = np.cumsum(counts[1:]) / counts[1:].sum()
    first = 1 + np.searchsorted(shares, min(_STRAY_SHARE, counts[0] / counts.sum() / 2))
    others = values[first:-1] if len(values) - first > 2 else values[1:]  # the last may mark too
    gap, extent = abs(others[0] - values[0]), abs(others[-1] - others[0])
    if gap > _FAR_IN_RANGES * extent:
        return "far"
    if is_few:
        return "apart" if may_be_planes and gap > max(extent / 4, 1) else "near"
    step = np.median(np.abs(np.diff(others[: _NEAREST_VALUES + 1])))
    least = _APART_IN_RANGES * extent * (1 if counts[0] > 1 else _FAR_IN_RANGES)
    return "apart" if gap > max(least, least_steps * step) else "near"
