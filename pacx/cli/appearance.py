"""Whether a picture's pixels look like classes or like a quantity. Every pixel counts."""

from __future__ import annotations

from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from pacx.cli.files import Array, Picture, colours

FEW_VALUES, SOME_VALUES = 16, 64

_PIXELS_PER_STRIP = 2**20
_MOST_COLOURS, _MOST_OBJECTS = 2**10, 2**20
_FLAT = 0.55  # as a flatness. That of a picture enlarged by 2, or of a contour line, is one half


class Appearance(Enum):
    BLANK = auto()  # one value
    MASK = auto()  # two values, one as far from black as the other from white
    PATCHES = auto()  # as classes and objects form them
    UNCLEAR = auto()  # noisy classes or small counts; stripes of classes or a ramp
    GRADED = auto()


class Texture(NamedTuple):
    """How a picture's different values lie beside each other. Only their order matters."""

    shares: Array  # for each value: about its share of the pixels
    flatness: Array  # for each value: the share of its pixels' neighbours that have it too
    patches: Array  # for each value: about how many patches it forms in a plane
    next_share: float  # the share of the borders that lie between a value and the next higher
    near_share: float  # the same for values whose ranks differ by at most an eighth of all
    slope_share: float  # the share of the runs of one value that lie between a lower and a higher


def appearance_of(picture: Picture, valid: Array) -> Appearance:
    """Only whole numbers and colours that were stored exactly can be classes."""
    picture = colours.grey_if_equal(picture)
    is_grey = picture.channels == 1 and not picture.is_transparent
    codes = picture.pixels()[..., 0] if is_grey else _colour_codes(picture.samples())
    if picture.metadata.is_lossy or codes is None:
        return Appearance.GRADED
    values = np.unique(codes[valid])
    numbers = values.astype(float)
    if len(values) > (_MOST_OBJECTS if is_grey else _MOST_COLOURS) or (numbers % 1).any():
        return Appearance.GRADED
    if len(values) == 1:
        return Appearance.BLANK
    is_sample = codes.dtype.name in ("uint8", "uint16")
    is_mask = len(values) == 2 and numbers[0] >= 0 and numbers.sum() == picture.white
    if is_mask and (is_sample or codes.dtype.kind == "f"):
        return Appearance.MASK
    found = texture(codes, valid, values)
    bright = is_sample * int((numbers > 0.9 * picture.white).sum())  # as probabilities are
    if is_grey and _is_soft_mask(numbers, found, bright):
        return Appearance.GRADED
    return _by_texture(numbers, found, int(valid.sum()), bright > 0)


def _is_soft_mask(numbers: Array, found: Texture, bright_values: int) -> bool:
    """Its ends are as flat as classes. Between them are thin slopes, or values that near white."""
    shares, flatness = found.shares, found.flatness
    if len(shares) < 4 or min(shares[0], shares[-1]) < 2 * np.median(shares[1:-1]):
        return False
    if numbers[-2] - numbers[0] < max((numbers[-1] - numbers[0]) / 2, 2 * FEW_VALUES):
        return False  # classes in rings, perhaps beside a void
    is_sloped = found.slope_share >= 0.6 and np.median(flatness[1:-1]) < _FLAT
    return bool(is_sloped or (bright_values > 2 and shares[-1] > 8 * np.median(shares)))


def _by_texture(numbers: Array, found: Texture, pixels: int, is_bright: bool) -> Appearance:
    """Classes are flat, and their neighbours are any others. A quantity moves by small steps."""
    count, middle, flatness = len(numbers), np.median(numbers), found.flatness
    is_flat = flatness.mean() >= _FLAT
    is_smooth = found.near_share >= (0.5 if count <= SOME_VALUES else 0.4)
    is_dense = np.mean(np.diff(numbers) == 1) >= 0.8
    is_counted = is_dense and abs(numbers[0]) <= 1 and numbers[1] <= FEW_VALUES  # 0, 1, 2, ...
    # Objects that are numbered in rows are smooth too, but each number forms about one patch.
    are_objects = np.median(found.patches) <= (8 if is_flat and not is_bright else 2)
    are_wide = count > 3 and numbers[1] >= 256 and np.median(np.diff(numbers)) == 1  # millimetres
    if (count > FEW_VALUES or are_wide) and found.next_share >= 0.6:  # a rounded quantity's steps
        are_stripes = is_flat and is_counted and are_objects and not is_bright
        return Appearance.UNCLEAR if are_stripes else Appearance.GRADED
    if is_flat and (count <= FEW_VALUES or not is_smooth):
        return Appearance.PATCHES
    if is_flat and are_objects and not is_bright:
        return Appearance.PATCHES if is_dense else Appearance.UNCLEAR
    lie_on_background = flatness.max() >= _FLAT and not is_smooth
    if is_counted and are_objects and (flatness.mean() >= 0.3 or lie_on_background):
        return Appearance.PATCHES  # of a few pixels each
    are_islands = found.shares[0] >= 0.3 and found.slope_share < 0.3 and flatness[0] >= _FLAT
    if are_islands and are_objects and np.median(flatness) >= 0.2:
        return Appearance.PATCHES  # with any numbers
    recur = count <= min(2 * FEW_VALUES, pixels / 2)
    are_sparse = count <= FEW_VALUES / 2 and np.median(np.diff(numbers)) > 1 and middle < 256
    has_patches = np.count_nonzero(flatness >= _FLAT) > max(2, count / 8) and not is_smooth
    is_speckled = has_patches or (recur and (0 <= middle < SOME_VALUES or are_sparse))
    return Appearance.UNCLEAR if is_speckled else Appearance.GRADED


def _colour_codes(samples: Array) -> Array | None:
    """One number for each pixel, if it is up to four whole numbers of 16 bits or fewer."""
    if samples.dtype.kind not in "iu" or samples.shape[-1] > 4:
        return None
    if samples.dtype.name not in ("uint8", "uint16"):
        if samples.min() < 0 or not 1 < samples.max() < 2**16:  # 0 and 1 alone are one-hot classes
            return None
        samples = samples.astype(np.uint16)
    padding = [*[(0, 0)] * (samples.ndim - 1), (0, 4 - samples.shape[-1])]
    return np.ascontiguousarray(np.pad(samples, padding)).view(f"<u{4 * samples.itemsize}")[..., 0]


def texture(codes: Array, valid: Array, values: Array) -> Texture:
    """`values` are the different `codes`, sorted. A hole gets the rank after the last."""
    count, width, planes = len(values), codes.shape[-1], prod(codes.shape[:-2])
    # By rank: equal neighbours, all neighbours, and a patch's first pixels. By difference: steps.
    equal, neighbours, firsts, steps = np.zeros((4, count + 1))
    slopes, runs = 0, 0
    rows, known = codes.reshape(-1, width), valid.reshape(-1, width)
    for start in range(0, len(rows), height := max(_PIXELS_PER_STRIP // width, 2)):
        strip = slice(start, start + height)
        ranks = np.where(known[strip], np.searchsorted(values, rows[strip]), count)
        for a, b in ((ranks[:, 1:], ranks[:, :-1]), (ranks[1:], ranks[:-1])):
            are_known = np.maximum(a, b) < count
            a, b = a[are_known], b[are_known]
            equal += 2 * np.bincount(a[a == b], minlength=count + 1)
            neighbours += np.bincount(a, minlength=count + 1) + np.bincount(b, minlength=count + 1)
            steps += np.bincount(np.abs(a - b), minlength=count + 1)
        for lines in (ranks, ranks.T):
            passed = lines[lines < count]
            passed = passed[np.diff(passed, prepend=-1) != 0]
            rises, is_inner = np.diff(passed) > 0, (passed[1:-1] > 0) & (passed[1:-1] < count - 1)
            slopes += int(((rises[1:] == rises[:-1]) & is_inner).sum())
            runs += int(is_inner.sum())
        around = np.pad(ranks, 1, constant_values=count)
        earlier = (around[1:-1, :-2], around[:-2, :-2], around[:-2, 1:-1], around[:-2, 2:])
        is_first = np.all([ranks != other for other in earlier], axis=0)
        firsts += np.bincount(ranks[is_first], minlength=count + 1)
    within = np.cumsum(steps[1:]) / max(steps[1:].sum(), 1)
    shares, flatness = neighbours / max(neighbours.sum(), 1), equal / np.maximum(neighbours, 1)
    by_value = shares[:count], flatness[:count], firsts[:count] / planes
    return Texture(*by_value, within[0], within[count // 8], slopes / max(runs, 1))
