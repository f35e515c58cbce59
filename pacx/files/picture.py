"""What is kept of a file, and what the formats share."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from math import prod
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 2**28
ORIENTATION_TAG = 274  # in EXIF and TIFF alike
EXACT_IN_FLOAT32 = ("uint8", "int8", "uint16", "int16", "float16", "float32")

_CHANNELS_IN_A_PIXEL = 4  # more than these count as further pixels


class Picture(NamedTuple):
    values: NDArray[Any]  # (*space), or (*space, channels) with no alpha among them
    ndim: int | None = 2  # spatial axes; None if the file does not say
    alpha: NDArray[Any] | None = None  # (*space)
    scale: float = 1.0  # the unit that a PFM header states

    @classmethod
    def from_samples(cls, samples: NDArray[Any], has_alpha: bool, ndim: int = 2) -> Picture:
        """From `(*space)` or `(*space, samples)`, where any alpha is the last sample."""
        if samples.ndim == ndim:
            return cls(samples, ndim)
        values, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
        return cls(values[..., 0] if values.shape[-1] == 1 else values, ndim, alpha)

    @property
    def space(self) -> tuple[int, ...]:
        return self.values.shape[: self.ndim]

    @property
    def channels(self) -> int:
        return prod(self.values.shape[len(self.space) :])

    def samples(self) -> NDArray[Any]:
        """`(*space, samples)`, with any alpha last."""
        values = self.values.reshape(*self.space, -1)
        return values if self.alpha is None else np.concatenate([values, self.alpha[..., None]], -1)


class Format(Protocol):
    NAME: str
    SUFFIXES: tuple[str, ...]
    SIGNATURES: tuple[bytes, ...]

    def read(self, file: BinaryIO, max_pixels: int) -> Picture: ...

    def write(self, file: BinaryIO, picture: Picture) -> None: ...

    def objection(self, picture: Picture) -> str:
        """What of this picture the format cannot hold, or ""."""


def flat_objection(
    picture: Picture, dtypes: Collection[str], channels: Collection[int], *, alpha: bool
) -> str:
    """The objection of a format for two-dimensional pictures."""
    if picture.ndim != 2:
        return "a volume"
    if picture.values.dtype.name not in dtypes:
        return f"{picture.values.dtype.name} values"
    if picture.channels not in channels:
        return f"{picture.channels} channel{'s' * (picture.channels != 1)}"
    if not alpha and picture.alpha is not None and (picture.alpha != opaque(picture.alpha)).any():
        return "transparency"
    return ""


def opaque(alpha: NDArray[Any]) -> int:
    return 1 if alpha.dtype.kind == "f" else int(np.iinfo(alpha.dtype).max)


def check_size(space: Sequence[int], channels: int, max_pixels: int) -> None:
    """Refuses a header's claim before any memory is taken for it."""
    if prod(space) * max(channels, _CHANNELS_IN_A_PIXEL) > max_pixels * _CHANNELS_IN_A_PIXEL:
        raise OverflowError(
            f"too large: {' x '.join(str(size) for size in reversed(space))} pixels"
            f"{f' of {channels} channels' * (channels > 1)}, and the limit is {max_pixels} "
            "(see --max-pixels)"
        )


def read_raster(
    file: BinaryIO, dtype: str, shape: tuple[int, int, int], max_pixels: int
) -> NDArray[Any]:
    """The rest of the file, which must be exactly `(height, width, channels)` raw values."""
    if min(shape) < 1:
        raise ValueError(f"its header gives a size of {shape[1]} x {shape[0]}")
    check_size(shape[:2], shape[2], max_pixels)
    needed = prod(shape) * np.dtype(dtype).itemsize
    present = os.fstat(file.fileno()).st_size - file.tell()
    if present != needed:
        raise ValueError(f"its header promises {needed} bytes of values, and {present} follow")
    return np.frombuffer(file.read(), dtype).reshape(shape)


def upright(samples: NDArray[Any], orientation: object) -> NDArray[Any]:
    """Turns `(height, width, ...)` as an orientation tag says."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    return samples
