"""Where pixels lie: whether two files show the same place, and how far apart their pixels are."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pacx.cli.files import Picture

_ASPECT_TOLERANCE = 1.02
_TOLERANCE_IN_PIXELS = 0.1
_THICK_SLICE = 2  # in pixels: from here on, the next slice holds no likeness of a patch
_WAY_OUT = "resample one onto the other, or pass --ignore-position to pair them as they are stored"


def check_proportions(sizes: str, low: Sequence[int], guide: Sequence[int], stretch: bool) -> None:
    pairs = list(zip(low, guide, strict=True))
    if any(small > large for small, large in pairs):
        raise ValueError(f"{sizes}: expected LOW to be no larger than GUIDE on any axis")
    # Each side of LOW may have been rounded by a pixel. A volume's slices have their own spacing.
    least = max(large / (small + 1) for small, large in pairs[-2:])
    most = min(large / max(small - 1, 1e-9) for small, large in pairs[-2:])
    if least > most * _ASPECT_TOLERANCE and not stretch:
        raise ValueError(
            f"{sizes}: the proportions differ, so one may be turned or cropped; if they do show "
            "the same view, pass --stretch"
        )


def aligned(pictures: dict[Path, Picture]) -> dict[Path, Picture]:
    """The pictures, with those that say where they lie flipped and transposed to agree."""
    placed = [path for path, p in pictures.items() if _grid(p) or p.metadata.stack]
    result = dict(pictures)
    for path in placed[1:]:
        like, other = pictures[placed[0]], pictures[path]
        try:
            result[path] = _on_grid(other, like) if _grid(like) and _grid(other) else other
            _check_field(result[path], like)
        except ValueError as error:
            raise ValueError(f"{placed[0]} and {path} {error}; {_WAY_OUT}") from error
    return result


def _grid(picture: Picture) -> tuple[str, Any] | None:
    source = picture.metadata.nifti or picture.metadata.geo
    grid = source.grid() if source else None
    return grid if grid and abs(np.linalg.det(grid[1])) > 0 else None


def _on_grid(other: Picture, like: Picture) -> Picture:
    """`other` with the axes of `like`, if its corners then fall on those of `like`."""
    (world, affine), (other_world, other_affine) = (_grid(p) or ("", 0) for p in (like, other))
    if not (world.startswith(other_world) or other_world.startswith(world)):
        raise ValueError(f"have different coordinates, {world} and {other_world}")
    lengths, other_lengths = (np.array([*p.space[::-1], 1][:3]) for p in (like, other))
    if world != "NIfTI":
        lengths[2] = other_lengths[2] = 1  # a map's pages have no place
    to_like = np.linalg.solve(affine, other_affine)[:3]
    order = np.abs(to_like[:, :3] * other_lengths / lengths[:, None]).argmax(axis=1)
    flips = to_like[range(3), order] < 0
    corners = np.array(list(product((0, 1), repeat=3)))
    found = (corners * other_lengths) @ to_like[:, :3].T + to_like[:, 3]
    off = np.abs(found - (corners[:, order] ^ flips) * lengths)
    rank = min(len(like.space), len(other.space))
    is_off = (off > _slack(lengths, other_lengths[order])).any()
    if is_off or sorted(order[:rank]) != [*range(rank)]:
        raise ValueError(f"lie on different grids, up to {off.max():.3g} pixels apart")
    pages, last = len(other.space) - rank, len(other.space) - 1  # a picture has x last
    axes = [*range(pages), *last - order[:rank][::-1]]
    return other.turned(axes, [*[False] * pages, *flips[:rank][::-1]])


def _check_field(other: Picture, like: Picture) -> None:
    """Microscopes state a pixel's size, and perhaps a corner. What is unknown is NaN."""
    if not (like.metadata.stack or other.metadata.stack):
        return
    rank = min(len(like.space), len(other.space))
    lengths, other_lengths = (np.array(p.space[-rank:]) for p in (like, other))
    steps, other_steps = (
        np.array((p.metadata.stack.spacing() if p.metadata.stack else p.metadata.spacing) or np.nan)
        * np.ones(len(p.space))
        for p in (like, other)
    )
    slack = _slack(lengths, other_lengths)
    if (np.abs(other_steps[-rank:] * other_lengths / steps[-rank:] - lengths) > 2 * slack).any():
        raise ValueError("state pixel sizes by which they cover different fields")
    if like.metadata.stack and other.metadata.stack:
        off = np.subtract(like.metadata.stack.corner(), other.metadata.stack.corner())[-rank:]
        if (np.abs(off / steps[-rank:]) > slack).any():
            raise ValueError("start at different places")


def _slack(lengths: Any, other_lengths: Any) -> Any:
    """In the first's pixels. Point samples may lie anywhere in the coarser pixel."""
    return np.abs(1 - lengths / other_lengths) / 2 + _TOLERANCE_IN_PIXELS


def even_reach(sigmas: Sequence[float], spacing: Any, is_enlarged: Any) -> list[float] | None:
    """Default sigmas, cut to reach equally far on each axis; None if they do.

    An axis that is enlarged keeps its sigma, which bridges its samples.
    """
    reach = np.fmin.reduce((sigmas * spacing)[is_enlarged if is_enlarged.any() else ...])
    limits = reach / spacing
    is_cut = ~is_enlarged & (limits < np.multiply(sigmas, 0.99))
    return list(np.where(is_cut, limits.round(3), sigmas).tolist()) if is_cut.any() else None


def thick_axis(spacing: Any) -> int | None:
    """Of a volume: the axis along which its slices are thick, if they are."""
    axis = int(np.nan_to_num(spacing).argmax())
    return axis if len(spacing) == 3 and spacing[axis] >= _THICK_SLICE else None


def relative_spacing(image: Picture, guide: Picture) -> Any:
    """The relative size of the guide's pixels on each axis, by either file; NaN where unknown."""
    for picture in (guide, image):
        known = np.array(picture.metadata.spacing or np.nan) * picture.space / guide.space
        if np.isfinite(known).sum() > 1:
            return known / np.nanmin(known)
    return np.full(len(guide.space), np.nan)
