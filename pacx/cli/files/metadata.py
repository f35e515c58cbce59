"""Takes a picture's metadata to another size, and into a format that may not hold all of it."""

from __future__ import annotations

import struct
from collections.abc import Collection
from math import isclose

from pacx.cli.files import colours
from pacx.cli.files.picture import METRES_PER_INCH, Array, Metadata, Picture

_IN_WORDS = {
    "palette": "its palette",
    "photometric": "the meaning of its colours",
    "maximum": "its stated maximum",
    "profile": "its colour profile",
    "gamma": "its gamma",
    "scaling": "its slope and intercept",
    "scale": "its scale",
    "nodata": "its no-data tag",
    "spacing": "the size of its pixels",
    "orientation": "its orientation tag",
    "exif": "its EXIF data",
    "geo": "its map coordinates",
    "stack": "its named axes and their metadata",
    "nifti": "its NIfTI header",
}
_DEFAULT_DPI = (72, 96, 100)  # what programs write when they know no size
_USUAL_GAMMA = 45455  # 1 / 2.2


def enlarged(picture: Picture, space: tuple[int, ...]) -> Picture:
    """With true metadata, where that was for the same field of view in `space` pixels."""
    old = picture.metadata
    ratios = [new / size for new, size in zip(picture.space, space, strict=True)]
    if all(ratio == 1 for ratio in ratios):
        return picture
    stack, lost = old.stack.enlarged(ratios) if old.stack else (None, [])
    spacing = old.spacing
    if spacing and not _has_default_dpi(old):
        spacing = tuple([step / ratio for step, ratio in zip(spacing, ratios, strict=True)])
    return picture.with_metadata(
        is_moved=True,
        spacing=spacing,
        geo=old.geo and old.geo.enlarged(ratios),
        nifti=old.nifti and old.nifti.enlarged(ratios),
        stack=stack,
        unread=(*old.unread, *lost),
    )


def placed_like(picture: Picture, guide: Picture, kept: Collection[str]) -> Picture:
    """A result lies on its guide's grid, and says so if it has no place of its own."""
    own = picture.metadata
    if not (own.geo or own.nifti or own.stack) and picture.frames == guide.frames:
        for field in ("nifti", "geo"):
            if field in kept and (header := getattr(guide.metadata, field)):
                return picture.with_metadata(**{field: header.place()})
    return picture


def at_place_of(picture: Picture, values: Array) -> Picture:
    """Values of another meaning, with what the picture says about where its pixels are."""
    old = picture.metadata
    metadata = Metadata(
        spacing=old.spacing,
        orientation=old.orientation,
        geo=old.geo and old.geo.place(),
        nifti=old.nifti and old.nifti.place(),
        unread=(*old.unread, _IN_WORDS["stack"]) if old.stack else old.unread,
    )
    return picture._replace(values=values, alpha=None, metadata=metadata)


def only(picture: Picture, fields: Collection[str]) -> tuple[Picture, list[str]]:
    """The picture with only these fields of its metadata, and the rest in words."""
    metadata, kept, blank = picture.metadata, {*fields}, Metadata()
    if metadata.profile and not colours.fits_profile(picture, metadata.profile):
        kept.discard("profile")
    dropped = {name: getattr(blank, name) for name in _IN_WORDS if name not in kept}
    lost = [_IN_WORDS[name] for name in dropped if _matters(name, metadata)]
    return picture.with_metadata(**dropped), [*lost, *metadata.unread]


def _matters(name: str, metadata: Metadata) -> bool:
    """Whether the field says anything that a reader would not assume."""
    value, default = getattr(metadata, name), Metadata._field_defaults[name]
    if value is None or default is None:
        return value is not None and not (name == "spacing" and _has_default_dpi(metadata))
    if name == "gamma":
        gammas = [struct.unpack(">I", data)[0] for chunk, data in value if chunk == b"gAMA"]
        is_unusual = any(abs(gamma - _USUAL_GAMMA) > 100 for gamma in gammas)
        return is_unusual or any(chunk == b"cICP" for chunk, _ in value)
    return bool(value != default)


def _has_default_dpi(metadata: Metadata) -> bool:
    if metadata.nifti or metadata.stack or not metadata.spacing:
        return False  # a scanner's voxel of 0.254 mm is a measurement
    dots = [METRES_PER_INCH / step for step in metadata.spacing[-2:]]
    return any(all(isclose(each, dpi, rel_tol=1e-3) for each in dots) for dpi in _DEFAULT_DPI)
