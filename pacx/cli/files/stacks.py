"""The axes of a TIFF with several pages, and what ImageJ and OME say about them."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan, prod
from typing import Any, NamedTuple

import numpy as np

from pacx.cli.files import ome
from pacx.cli.files.picture import METRES_PER_INCH, Array, Picture

_UNNAMED = "QI"  # tifffile's letters for pages in a row
_METRES = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "nm": 1e-9, "Å": 1e-10, "pm": 1e-12}
_METRES |= dict.fromkeys(("µm", "μm", "\\u00B5m", "micron", "microns"), 1e-6)
_METRES |= dict.fromkeys(("in", "inch"), METRES_PER_INCH)


class Stack(NamedTuple):
    """The file's own order of axes. The first counts its series, which are all of one shape."""

    axes: str  # in tifffile's letters
    shape: tuple[int, ...]
    imagej: dict[str, Any] | None = None
    ome: str | None = None
    resolution: tuple[float, float] | None = None  # ImageJ's: pixels per unit, across and down
    colormap: Any = None  # colours measurements on screen, and is no palette

    @property
    def is_named(self) -> bool:
        """Whether it says more than a plain TIFF does."""
        return bool(self.imagej or self.ome or set(self.axes) - {*_UNNAMED, *"YXS"})

    @property
    def has_unnamed_pages(self) -> bool:
        """Whether `roles` had to guess."""
        return any(self.axes[i] in _UNNAMED for i in self.roles()[1])

    def roles(self) -> tuple[list[int], list[int], list[int]]:
        """Which axes are frames, space and channels. Unnamed ones are depth, unless one is Z."""
        depth = "Z" if "Z" in self.axes else _UNNAMED
        long = [i for i, axis in enumerate(self.axes) if self.shape[i] > 1 and axis not in "YXCS"]
        frames = [i for i in long if self.axes[i] not in depth]
        space = [i for i in long if i not in frames]
        space += [self.axes.index(axis) for axis in "YX" if axis in self.axes]
        return frames, space, [i for i in range(len(self.axes)) if i not in frames + space]

    def to_samples(self, stored: Array) -> Array:
        """`(*frames, *space, samples)`."""
        frames, space, others = self.roles()
        ordered = stored.reshape(self.shape).transpose(frames + space + others)
        return ordered.reshape(*ordered.shape[: len(frames + space)], -1)

    def holds(self, samples: Array) -> bool:
        return bool(prod(self.shape[i] for i in self.roles()[2]) == samples.shape[-1])

    def to_stored(self, samples: Array) -> Array:
        """The inverse of `to_samples`, at any size."""
        frames, space, others = self.roles()
        split = samples.reshape(*samples.shape[:-1], *[self.shape[i] for i in others])
        return split.transpose(np.argsort(frames + space + others))

    def spacing(self) -> tuple[float, ...]:
        """In metres for each spatial axis, or NaN."""
        steps: dict[str, tuple[float, Any]] = {}
        if self.ome:
            steps = {axis: ome.length(self.ome, ".", f"PhysicalSize{axis}") for axis in "ZYX"}
        elif self.imagej and self.resolution:
            unit, (across, down) = self.imagej.get("unit"), self.resolution
            steps["X"], steps["Y"] = (1 / across, unit), (1 / down, self.imagej.get("yunit", unit))
            steps["Z"] = self.imagej.get("spacing", 1), self.imagej.get("zunit", unit)
        found = [steps.get(self.axes[i], (nan, "")) for i in self.roles()[1]]
        return tuple([abs(size) * _METRES.get(unit, nan) or nan for size, unit in found])

    def corner(self) -> tuple[float, ...]:
        """Where it starts along Z, Y and X, in metres, or NaN."""
        if self.ome:
            places = [ome.length(self.ome, "{*}Plane", f"Position{axis}") for axis in "ZYX"]
            return tuple([place * _METRES.get(unit, nan) for place, unit in places])
        origins = [(self.imagej or {}).get(f"{axis}origin", 0) for axis in "zyx"]  # in pixels
        return tuple(-np.multiply(origins, (nan, *self.spacing())[-3:]))

    def scaling(self) -> tuple[float, float] | None:
        """ImageJ's calibration by a straight line, with which it also stores signed values."""
        fields = self.imagej or {}
        return (fields.get("c1", 1), fields.get("c0", 0)) if fields.get("cf") == 0 else None

    def enlarged(self, ratios: Sequence[float]) -> tuple[Stack, list[str]]:
        """For smaller voxels in the same field of view; and in words, what had to go."""
        frames, space, _ = self.roles()
        letters = [self.axes[i] for i in frames + space][-len(ratios) :]
        along = {axis: r for axis, r in zip(letters, ratios, strict=True) if axis in "TZYX"}
        if self.ome:
            xml, lost = ome.enlarged(self.ome, along)
            return self._replace(ome=xml), lost
        if not self.imagej:
            return self, []
        fields, (across, down) = dict(self.imagej), self.resolution or (1, 1)
        if along.get("Z", 1) != 1 and ("unit" in fields or "spacing" in fields):
            fields["spacing"] = fields.get("spacing", 1) / along["Z"]
        for axis, ratio in along.items():
            if f"{axis.lower()}origin" in fields:  # in pixels
                fields[f"{axis.lower()}origin"] *= ratio
        stale = {"ROI": "its regions of interest", "Overlays": "its overlays"}
        stale |= {"Labels": "the labels of its slices"} if prod(ratios[:-2]) != 1 else {}
        lost = [words for name, words in stale.items() if fields.pop(name, None) is not None]
        is_measured = "unit" in fields or (across, down) != (1, 1)
        resolution = (across * along["X"], down * along["Y"]) if is_measured else None
        return self._replace(imagej=fields, resolution=resolution), lost


def plain_axes(picture: Picture, samples: int) -> str:
    """Letters for the axes of a picture that came with none."""
    frames = "TRMAPHELV".ljust(picture.frame_axes, "Q")[: picture.frame_axes][::-1]
    return frames + "ZYX"[-len(picture.space) :] + "S" * (samples > 1)
