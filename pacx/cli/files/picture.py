"""A picture as it is held in memory, with all that its file says about it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from math import nan, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_PIXELS = 2**28
ORIENTATION_TAG = 274  # in EXIF and TIFF alike
METRES_PER_INCH = 0.0254
MOST_COLOUR_CHANNELS = 4


class Refusal(ValueError):
    """Why a file that is not damaged cannot be read."""


class Metadata(NamedTuple):
    """What a file says beside its values. A field at its default says nothing."""

    holds: str | None = None  # "flow" or "labels"
    palette: NDArray[np.uint8] | None = None  # (entries, 3 or 4); the values are then its indices
    photometric: str | None = None  # of `colours.py`, where the values are not plain grey or RGB
    is_rgb: bool | None = None  # whether the first three channels are; None: if there are three
    maximum: int | None = None  # the value of white, where that is not the type's largest
    profile: bytes | None = None  # ICC
    gamma: tuple[tuple[bytes, bytes], ...] = ()  # PNG's own chunks on colour
    scaling: tuple[Any, Any] | None = None  # slope and intercept, each a number or one per channel
    scale: float = 1.0  # of a PFM header: some programs multiply by it, some divide, most ignore it
    is_lossy: bool = False
    array_name: str = "arr_0"  # in an archive
    channel_names: tuple[str, ...] = ()
    nodata: float | None = None  # marks holes
    spacing: tuple[float, ...] | None = None  # metres per pixel on each spatial axis, or NaN
    orientation: int = 1  # a tag that has not been applied
    exif: bytes | None = None  # without its orientation
    is_moved: bool = False  # turned or enlarged since it was read
    is_timed: bool = False  # its frames follow one another in time
    has_unnamed_pages: bool = False  # which may be depth or frames
    geo: Any = None  # geotiff.Tags
    stack: Any = None  # stacks.Stack
    nifti: Any = None  # nifti.Header
    siblings: tuple[Any, ...] = ()  # the paths of further files that it was read from
    unread: tuple[str, ...] = ()  # what it holds besides, in words


class Picture(NamedTuple):
    values: Array  # (*frames, *space), then any channels, with no alpha among them
    ndim: int | None = 2  # spatial axes; None if the file does not say
    alpha: Array | None = None  # (*frames, *space)
    frame_axes: int = 0  # such as time and position, which are never filtered
    metadata: Metadata = Metadata()

    @classmethod
    def from_samples(
        cls, samples: Array, has_alpha: bool, ndim: int = 2, frame_axes: int = 0
    ) -> Picture:
        """From an array with or without a last axis of samples, where any alpha comes last."""
        if samples.ndim == frame_axes + ndim:
            return cls(samples, ndim, None, frame_axes)
        values, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
        return cls(values[..., 0] if values.shape[-1] == 1 else values, ndim, alpha, frame_axes)

    @property
    def frames(self) -> tuple[int, ...]:
        return self.values.shape[: self.frame_axes]

    @property
    def space(self) -> tuple[int, ...]:
        return self.values.shape[self.frame_axes :][: self.ndim]

    @property
    def channels(self) -> int:
        return prod(self.values.shape[self.frame_axes + len(self.space) :])

    @property
    def white(self) -> int:
        return self.metadata.maximum or opaque(self.values)

    @property
    def is_transparent(self) -> bool:
        return self.alpha is not None and bool((self.alpha != self.white).any())

    @property
    def size_in_words(self) -> str:
        """Width first, as picture viewers say it."""
        frames = f" in {' x '.join(map(str, self.frames))} frames" if self.frames else ""
        return " x ".join(map(str, self.space[::-1])) + frames

    def pixels(self) -> Array:
        """`(*frames, *space, channels)`."""
        return self.values.reshape(*self.frames, *self.space, -1)

    def samples(self) -> Array:
        """`(*frames, *space, samples)`, with any alpha last."""
        values = self.pixels()
        return values if self.alpha is None else np.concatenate([values, self.alpha[..., None]], -1)

    def with_pixels(self, pixels: Array) -> Picture:
        """The inverse of `pixels`, at any size."""
        has_channel_axis = self.values.ndim == pixels.ndim
        return self._replace(values=pixels if has_channel_axis else pixels[..., 0])

    def in_units(self) -> Picture:
        """With its slope and intercept applied."""
        if self.metadata.scaling is None:
            return self
        (slope, intercept), dtype = self.metadata.scaling, np.result_type(self.values, np.float32)
        pixels = (self.pixels() * np.float64(slope) + intercept).astype(dtype)
        plain = self._replace(alpha=None).with_metadata(scaling=None, maximum=None)
        return plain.with_pixels(pixels)

    def with_metadata(self, **metadata: Any) -> Picture:
        return self._replace(metadata=self.metadata._replace(**metadata))

    def with_loss(self, what: str) -> Picture:
        """Notes something of the file that no output will have."""
        return self.with_metadata(unread=(*self.metadata.unread, what))

    def with_ndim(self, ndim: int) -> Picture:
        """The same axes, the last `ndim` of which count as space."""
        spacing = self.metadata.spacing and ((nan,) * ndim + self.metadata.spacing)[-ndim:]
        frame_axes = self.frame_axes + len(self.space) - ndim
        return self._replace(ndim=ndim, frame_axes=frame_axes).with_metadata(spacing=spacing)

    @property
    def orientation(self) -> int:
        """The orientation tag, if it is to be applied, or else 1.

        Map coordinates and the metadata of ImageJ and OME describe the pixels as they are stored.
        """
        is_placed = self.metadata.geo is not None or self.metadata.stack is not None
        return 1 if is_placed or self.ndim != 2 or self.frame_axes else self.metadata.orientation

    def upright(self) -> Picture:
        """Turned as its orientation tag says."""
        if (tag := self.orientation) == 1:
            return self
        flips = [tag in (3, 4, 7, 8), tag in (2, 3, 6, 7)]
        return self.turned([0, 1] if tag < 5 else [1, 0], flips).with_metadata(orientation=1)

    def turned(self, order: Sequence[int], flips: Sequence[bool]) -> Picture:
        """With its spatial axes in this order, and then reversed where `flips` says."""
        axes, spacing = range(self.frame_axes, self.frame_axes + len(order)), self.metadata.spacing

        def moved(array: Array) -> Array:
            ordered = np.moveaxis(array, [axes[i] for i in order], axes)
            return np.flip(ordered, tuple(compress(axes, flips)))

        alpha = None if self.alpha is None else moved(self.alpha)
        return self._replace(values=moved(self.values), alpha=alpha).with_metadata(
            spacing=spacing and tuple([spacing[i] for i in order]), is_moved=True
        )


def opaque(alpha: Array) -> int:
    return 1 if alpha.dtype.kind in "fb" else int(np.iinfo(alpha.dtype).max)


def orientation_of(tag: object) -> int:
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def check_size(space: Sequence[int], channels: int, max_pixels: int) -> None:
    """Refuses a header's claim before any memory is taken for it."""
    if prod(space) * max(channels / MOST_COLOUR_CHANNELS, 1) > max_pixels:
        size = " x ".join(map(str, reversed(space))) + " pixels"
        size += f" of {channels} channels" if channels > 1 else ""
        raise Refusal(f"too large: {size}, and the limit is {max_pixels} (see --max-pixels)")
