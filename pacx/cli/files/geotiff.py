"""The TIFF tags that place a picture on the Earth, and GDAL's own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

NODATA_TAG = 42113

_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS = 33550, 33922, 34264, 34735
_GDAL_METADATA, _CAMERA_MODEL = 42112, 50844
_KEY_NUMBERS, _KEY_TEXTS = 34736, 34737
# Each tag's type, as tifffile spells it.
_TYPES = {_KEYS: "H", _KEY_TEXTS: "s", _GDAL_METADATA: "s", _CAMERA_MODEL: "d"}
_TYPES |= dict.fromkeys((_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEY_NUMBERS), "d")
_RASTER_TYPE_KEY, _PIXEL_IS_POINT = 1025, 2
_GEOGRAPHIC_KEY, _PROJECTED_KEY = 2048, 3072
_STATISTICS = re.compile(r'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>')


class Tags(NamedTuple):
    values: dict[int, Any]

    @classmethod
    def of(cls, page: Any) -> Tags | None:
        values = {code: page.tags[code].value for code in _TYPES if code in page.tags}
        if _GDAL_METADATA in values:  # which filtering makes untrue
            values[_GDAL_METADATA] = _STATISTICS.sub("", values[_GDAL_METADATA])
        return cls(values) if values else None

    def place(self) -> Tags:
        """Without what describes the values, such as their unit."""
        return Tags({code: v for code, v in self.values.items() if code != _GDAL_METADATA})

    def scaling(self) -> tuple[Any, Any] | None:
        """GDAL's slope and intercept, for each band."""
        text = self.values.get(_GDAL_METADATA, "")
        slope, intercept = (
            np.squeeze([float(n) for n in re.findall(f'role="{role}"[^>]*>([^<]+)', text)] or plain)
            for role, plain in (("scale", 1.0), ("offset", 0.0))
        )
        return None if np.all((slope == 1) & (intercept == 0)) else (slope, intercept)

    def grid(self) -> tuple[str, Any] | None:
        """Its system of coordinates, and the affine to it from x, y, z, with 0 at a corner."""
        affine = np.eye(4)
        if _TRANSFORMATION in self.values:
            affine[:2] = np.reshape(self.values[_TRANSFORMATION], (4, 4))[:2] * [1, 1, 0, 1]
        elif _PIXEL_SCALE in self.values and _TIE_POINTS in self.values:
            steps = np.multiply(self.values[_PIXEL_SCALE][:2], [1, -1])
            tie = self.values[_TIE_POINTS]
            affine[:2, :2], affine[:2, 3] = np.diag(steps), tie[3:5] - steps * tie[:2]
        else:
            return None
        affine[:2, 3] -= affine[:2, :2].sum(axis=1) * self._origin()
        code = self._keys().get(_PROJECTED_KEY) or self._keys().get(_GEOGRAPHIC_KEY)
        return f"GeoTIFF EPSG:{code}" if code else "GeoTIFF", affine

    def _keys(self) -> dict[int, int]:
        return {row[0]: row[3] for row in np.reshape(self.values.get(_KEYS, ()), (-1, 4))[1:]}

    def _origin(self) -> float:
        """Where position 0 lies in the first pixel: at its corner, or at its centre."""
        return 0.5 * (self._keys().get(_RASTER_TYPE_KEY) == _PIXEL_IS_POINT)

    def enlarged(self, ratios: Sequence[float]) -> Tags:
        """For smaller pixels on the same ground. `ratios` has the slowest axis first."""
        zoom = np.array([ratios[-1], ratios[-2], 1])
        values = {
            code: np.array(value, float) if _TYPES[code] == "d" else value
            for code, value in self.values.items()
        }
        shift = (zoom - 1) * self._origin()  # new position = zoom * old position + shift
        if _TIE_POINTS in values:
            ties = values[_TIE_POINTS].reshape(-1, 6)
            if _PIXEL_SCALE in values:  # not all readers take a tie point away from pixel 0
                values[_PIXEL_SCALE][:2] /= zoom[:2]
                ties[:, 3:5] -= shift[:2] * values[_PIXEL_SCALE][:2] * [1, -1]
            ties[:, :3] = ties[:, :3] * zoom + (0 if _PIXEL_SCALE in values else shift)
        if _TRANSFORMATION in values:
            to_old = np.diag([*1 / zoom, 1])
            to_old[:3, 3] = -shift / zoom
            values[_TRANSFORMATION] = values[_TRANSFORMATION].reshape(4, 4) @ to_old
        if _CAMERA_MODEL in values:  # offsets and scales of line and sample, from a pixel's centre
            model = values[_CAMERA_MODEL]
            model[2:4] = (model[2:4] + 0.5) * zoom[1::-1] - 0.5
            model[7:9] *= zoom[1::-1]
        return Tags(values)

    def for_tifffile(self) -> Iterator[tuple[Any, ...]]:
        for code, value in self.values.items():
            if _TYPES[code] == "s":
                yield code, "s", 0, value.encode() if isinstance(value, str) else value, True
            else:
                yield code, _TYPES[code], np.size(value), np.ravel(value).tolist(), True


def nodata_of(page: Any) -> float | None:
    text = str(page.tags.valueof(NODATA_TAG, "")).strip("\0 ").replace(",", ".")
    try:
        return float(text)
    except ValueError:  # absent, or an old spelling of NaN, which is a hole anyway
        return None
