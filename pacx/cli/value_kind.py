"""Decides a file's `Kind`, once for all the files of one type, or refuses to guess."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pacx.cli import holes
from pacx.cli.appearance import SOME_VALUES, Appearance, appearance_of, texture
from pacx.cli.files import Array, Picture, colours
from pacx.cli.inputs import Inputs
from pacx.cli.options import Kind

_FOR_PHOTOGRAPHS = ("filter", "denoise")  # here only what is plainly labels counts as labels
_FLAT_PALETTE = 0.9  # a photograph of few colours stays below this
_POSTER_STEP = 8  # between grey levels that lie too far apart to mix when they guide themselves
_SUM_TOLERANCE = 0.05
_SEGMENTED = (Appearance.BLANK, Appearance.MASK, Appearance.PATCHES)


class Evidence(NamedTuple):
    kind: Kind | None  # as a flag or the file states it
    look: Appearance
    markers: list[float]  # values that seem to mark holes, and were not named


def examine(args: Namespace, inputs: Inputs) -> Evidence:
    image, is_indexed = inputs.image, inputs.image.metadata.palette is not None
    invalid = [value for value in args.invalid if not is_indexed or np.size(value) == 1]
    valid = holes.find(inputs, invalid).valid
    is_flow = inputs.layout is None and holes.is_kitti_flow(image)  # an array never says so
    stated = "flow" if is_flow else image.metadata.holds
    kind = args.kind or (Kind(stated) if stated else None)
    if kind is Kind.LABELS or kind is Kind.PROBABILITIES:
        return Evidence(kind, Appearance.GRADED, [])
    look = Appearance.GRADED if kind else _appearance(args, inputs, valid)
    if args.command == "refine":
        return Evidence(None, _as_segmentation(inputs, valid, look), [])
    image = colours.unindexed(image)
    shown = valid if image.alpha is None else valid & (image.alpha > 0)
    # Among classes, 0 is the background; but planes of depth, far from 0, look like classes too.
    values = image.values
    has_sky = values.dtype.kind == "f" and (values >= holes.ENDLESS).any()
    are_classes = look is Appearance.PATCHES and (values[values > 0] < 256).any() and not has_sky
    if None in args.invalid or are_classes or look is Appearance.MASK or not shown.any():
        return Evidence(kind, look, [])
    # 0 is a scan's background, and flow at rest; and whoever names a marker has thought of it.
    is_zero_true = image.ndim == 3 or kind is Kind.FLOW or args.invalid
    markers = holes.unnamed_markers(image, shown, args.enlarges)
    return Evidence(kind, look, [marker for marker in markers if marker or not is_zero_true])


def _appearance(args: Namespace, inputs: Inputs, valid: Array) -> Appearance:
    """As its pixels have it, but weighed by what the command is usually given."""
    image, expects_photographs = inputs.image, args.command in _FOR_PHOTOGRAPHS
    if inputs.guide is None and (args.scale is not None or image.channels > 1):
        return Appearance.GRADED  # a sigma in its own units is for a quantity
    if image.metadata.palette is not None:
        shown, indices = colours.unindexed(image), np.unique(image.values[valid])
        is_few = len(indices) <= SOME_VALUES
        if is_few or shown.channels > 1:
            if expects_photographs:
                flatness = texture(image.values, valid, indices).flatness.mean() if is_few else 0
                are_classes = bool(flatness >= _FLAT_PALETTE)
            else:
                are_classes = is_few or args.enlarges
                are_classes = are_classes or appearance_of(image, valid) is Appearance.PATCHES
            return Appearance.PATCHES if are_classes else Appearance.GRADED
        image = shown  # a grey picture, to which an optimiser gave a palette
    look = appearance_of(image, valid)
    if look is Appearance.PATCHES and inputs.guide is None and image.values.dtype == np.uint8:
        is_posterised = (np.diff(np.unique(image.values)) >= _POSTER_STEP).all()
        return Appearance.GRADED if is_posterised else look
    return Appearance.GRADED if expects_photographs and look is Appearance.UNCLEAR else look


def _as_segmentation(inputs: Inputs, valid: Array, look: Appearance) -> Appearance:
    """Refuses a photograph. What would come out blank as a probability is unclear."""
    rough, guide = colours.unindexed(inputs.image), inputs.guide
    shares, is_photo = probabilities(rough)[valid], inputs.image.is_transparent
    is_grey = look is Appearance.GRADED and rough.channels == 1 and rough.values.dtype.kind == "u"
    if look is Appearance.GRADED and rough.channels in (3, 4) and shares.min() >= 0:
        is_photo |= np.median(np.abs(shares.sum(axis=-1) - 1)) > _SUM_TOLERANCE
    elif is_grey and guide:
        is_photo |= _are_swapped(shares, colours.grey_if_equal(guide))
    if is_photo:
        raise ValueError(
            f"{inputs.task.image} looks like a photograph, expected the segmentation first and "
            "its guide second; if it is one, pass --probabilities or --labels"
        )
    if look is Appearance.UNCLEAR:
        return Appearance.PATCHES
    return Appearance.UNCLEAR if is_grey and shares.max() < 0.5 else look


def _are_swapped(shares: Array, guide: Picture) -> bool:
    """Whether the guide is more of a segmentation than the grey picture with these shares is."""
    if guide.channels > 1 or guide.values.min() not in (0, 1):
        return False
    is_undecided = np.median(np.abs(shares - 0.5)) < 0.35
    is_counted = guide.values.dtype.kind == "u" and np.isin((1, 2), guide.values).all()
    everywhere = np.isfinite(guide.pixels()[..., 0])
    return bool(is_undecided or is_counted) and appearance_of(guide, everywhere) in _SEGMENTED


def probabilities(rough: Picture) -> Array:
    """Its pixels from 0 to 1. Wider integers than a picture's can only be one-hot."""
    pixels = rough.in_units().pixels()
    white = rough.white if pixels.dtype.name in ("uint8", "uint16") else 1
    return np.asarray(pixels / np.result_type(pixels, np.float32).type(white))


def decide(args: Namespace, files: Mapping[Path, Evidence]) -> Kind:
    """For files that are of one type, and state the same."""
    first = next(iter(files.values()))
    kind: Kind = first.kind or _by_appearance(args, files)
    for path, evidence in files.items():
        if evidence.markers and (kind is not Kind.LABELS or evidence.look is Appearance.PATCHES):
            numbers = [f"{m:.10g}" if abs(m) < 2**32 else f"{m:g}" for m in evidence.markers]
            flags = [f"--invalid{'=' if n.startswith('-') else ' '}{n}" for n in numbers]
            raise ValueError(
                f"{path} has pixels of {' and '.join(numbers)}, far from its other values; pass "
                f"{' '.join(flags)} if they are holes, or else --invalid none"
            )
    return kind


def _by_appearance(args: Namespace, files: Mapping[Path, Evidence]) -> Kind:
    having = {look: [path for path in files if files[path].look is look] for look in Appearance}
    patches, graded = having[Appearance.PATCHES], having[Appearance.GRADED]
    default = Kind(args.default_kind)
    flags = f"pass --labels or --{default.value}"
    # A frame of a quantity may be nearly blank, and look like classes. The opposite is rare.
    if len(graded) > len(patches) or (graded and args.command in _FOR_PHOTOGRAPHS):
        return default
    if patches and graded:
        raise ValueError(f"{patches[0]} looks like classes, and {graded[0]} does not; {flags}")
    if (unclear := having[Appearance.UNCLEAR]) and not patches:
        raise ValueError(f"{unclear[0]} may hold classes or {default.value}; {flags}")
    is_blank_segmentation = args.command == "refine" and not having[Appearance.MASK]
    return Kind.LABELS if patches or is_blank_segmentation else default
