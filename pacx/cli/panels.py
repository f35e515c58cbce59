"""Arrays as captioned pictures side by side, for the demo and for previews."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # (height, width, 3)

# Dark to light, so that they also read in grey.
VALUE_COLORS = ((25, 15, 70), (40, 90, 160), (30, 160, 140), (150, 205, 70), (255, 240, 130))
ERROR_COLORS = ((0, 0, 0), (150, 25, 40), (245, 130, 30), (255, 255, 210))
GREYS = ((0, 0, 0), (255, 255, 255))
HOLE_COLOR = (255, 0, 255)

_GAP = 6
_CAPTION_HEIGHT = 28


def value_range(values: NDArray[Any]) -> tuple[float, float]:
    """The range to show: that of the finite values, outliers aside."""
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, (0.5, 99.5)) if finite.size else (0, 1)
    return float(low), float(high if high > low else low + 1)


def colored(
    values: NDArray[Any],
    limits: tuple[float, float],
    colors: Sequence[tuple[int, int, int]] = VALUE_COLORS,
    hole: tuple[int, int, int] = HOLE_COLOR,
) -> Pixels:
    """`(height, width)` through `colors`, or the first three of `(height, width, C)` as RGB."""
    values = np.atleast_3d(values).astype(np.float64)
    known = np.isfinite(values).all(axis=2, keepdims=True)
    shares = (np.where(known, values, limits[0]) - limits[0]) / (limits[1] - limits[0])
    if values.shape[2] == 1:
        stops = np.linspace(0, 1, len(colors))
        rgb = np.dstack([np.interp(shares, stops, band) for band in zip(*colors, strict=True)])
    else:
        rgb = 255 * np.dstack([shares[..., :3], np.full(known.shape, 0.5)])[..., :3].clip(0, 1)
    return np.where(known, rgb.round(), hole).astype(np.uint8)


def sheet(rows: Sequence[Mapping[str, Pixels]], size: tuple[int, int], credit: str = "") -> Pixels:
    """Rows of pictures under their captions, each brought to `size`: a height and a width."""
    from PIL import Image, ImageDraw, ImageFont

    height, width = size
    across, down = width + _GAP, height + _CAPTION_HEIGHT
    footer = _CAPTION_HEIGHT if credit else _GAP
    extent = (max(map(len, rows)) * across + _GAP, len(rows) * down + footer)
    page = Image.new("RGB", extent, "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    for row, pictures in enumerate(rows):
        for column, (caption, pixels) in enumerate(pictures.items()):
            left, top = _GAP + column * across, row * down
            # Enlarging shows the pixels as they are: smoothing them would flatter the input.
            method = Image.Resampling.BOX if len(pixels) > height else Image.Resampling.NEAREST
            picture = Image.fromarray(pixels).resize((width, height), method)
            page.paste(picture, (left, top + _CAPTION_HEIGHT))
            pen.text((left, top + 4), caption, "black", font)
    pen.text((_GAP, len(rows) * down + 6), credit, "dimgray", ImageFont.load_default(14))
    return np.asarray(page)
