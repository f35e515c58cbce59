"""The errors of `pacx.image`: which axes are space, and the ranges of its numbers."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from pacx.image.arrays import has_namespace, shape_of
from pacx.spec.checks import limits
from pacx.spec.checks.values import (
    check_choice,
    check_integer,
    check_number,
    check_parameter,
    check_per_axis,
    type_name,
)
from pacx.spec.geometry import Shape

MAX_RADIUS = limits.MAX_WINDOW // 2
MAX_STEPS = 1000
MAX_STRENGTH = 1e6
MODES = ("inside", "reflect", "symmetric", "edge")

_MOST_CHANNELS_OF_A_PICTURE = 4
_MOST_AXES = 64
_MODES_BY_NDIMAGES_NAMES = {"nearest": "edge", "mirror": "reflect"}


def check_namespace(name: str, array: Any) -> None:
    if has_namespace(array):
        return
    advice = ": numpy.from_dlpack views it with no copy" * hasattr(array, "__dlpack__")
    if hasattr(array, "__cuda_array_interface__"):
        advice = ": cupy.asarray views it with no copy"
    raise TypeError(
        f"{name} must be an array of NumPy, CuPy, PyTorch, JAX or Dask, or another with an array "
        f"namespace, got {type_name(array)}{advice}"
    )


class Axes(NamedTuple):
    """How many axes of every array are the batch's, and how many are space."""

    batch: int
    space: int


def check_axes(ndim: object, channel_axis: object, name: str, shape: Shape) -> Axes:
    """As `ndim` says, or as read from the guide's shape."""
    if channel_axis is not None:
        check_integer("channel_axis", channel_axis, -_MOST_AXES, _MOST_AXES - 1)
    rank = len(shape)
    if ndim is not None:
        space = check_integer("ndim", ndim, 1, 3)
        return Axes(max(rank - space - (channel_axis is not None), 0), space)
    if rank == 2 or (rank == 3 and channel_axis is None):
        return Axes(0, rank)
    if rank == 4:
        raise ValueError(
            f"{name} has shape {shape}, which is ambiguous: expected ndim=2 for a batch of "
            "pictures, or ndim=3 for a volume with channels or a batch of volumes"
        )
    if rank != 3:
        raise ValueError(
            f"{name} has shape {shape}, expected a picture or a volume, or ndim: the number of "
            "spatial axes in a batch or a signal"
        )
    axis = _channel_axis(channel_axis, name, shape)
    if shape[axis] > _MOST_CHANNELS_OF_A_PICTURE:
        raise ValueError(
            f"{name} has shape {shape}, which is ambiguous: expected ndim=2 for a picture with "
            f"channels on axis {channel_axis}, or ndim=3 for a volume"
        )
    return Axes(0, 2)


def check_channel_axis(axes: Axes, channel_axis: object, name: str, shape: Shape) -> int | None:
    """Which axis of this array holds channels, if any."""
    if 0 in shape[axes.batch :]:
        raise ValueError(f"{name} has shape {shape}, expected no empty axis")
    if len(shape) == sum(axes):
        return None
    if len(shape) != sum(axes) + 1:
        batch = f"{axes.batch} batch axes like the guide, " * bool(axes.batch)
        advice = "; in a batch the guide needs a channel axis too" * (len(shape) > sum(axes))
        raise ValueError(
            f"{name} has shape {shape}, expected {batch}{axes.space} spatial axes (ndim) and at "
            f"most one of channels{advice}"
        )
    axis = _channel_axis(channel_axis, name, shape)
    if axis < axes.batch:
        raise ValueError(
            f"channel_axis is {channel_axis}, expected it to follow the {axes.batch} batch axes "
            f"of {name}, which has shape {shape}"
        )
    return axis


def _channel_axis(channel_axis: Any, name: str, shape: Shape) -> int:
    if channel_axis is None or not -len(shape) <= channel_axis < len(shape):
        raise ValueError(
            f"channel_axis is {channel_axis}, expected an axis of {name}, which has shape {shape}"
        )
    return int(channel_axis) % len(shape)


def check_like_guide(part: str, name: str, shape: Shape, of_guide: Shape) -> None:
    """For the "batch" or the "spatial" part of their shapes."""
    if shape != of_guide:
        raise ValueError(f"guide has {part} shape {of_guide}, expected {shape} like {name}")


def check_mask(shape: Shape, name: str, batch: Shape, space: Shape) -> None:
    if shape not in (space, batch + space):
        per_item = f", or {batch + space}" * bool(batch)
        raise ValueError(
            f"mask has shape {shape}, expected {space}: the spatial shape of {name}{per_item}"
        )


def check_mode(mode: object) -> str:
    if isinstance(mode, str) and mode in _MODES_BY_NDIMAGES_NAMES:
        raise ValueError(
            f"mode is {mode!r}, expected {_MODES_BY_NDIMAGES_NAMES[mode]!r}: pacx has numpy.pad's "
            "names, so scipy.ndimage's nearest is edge, mirror is reflect, and reflect is symmetric"
        )
    return check_choice("mode", mode, MODES)


def check_approximable(ndim: int, radius: object, mode: str) -> None:
    if ndim != 2:
        raise ValueError(f"exact=False is for pictures, but the image has {ndim} spatial axes")
    if radius is not None:
        raise ValueError(f"radius is {radius}, expected None: with exact=False the window has none")
    if mode != "inside":
        raise ValueError(f"mode is {mode!r}, expected 'inside' with exact=False")


def check_noise(noise: Any) -> Any:
    """As `check_sigma_color`, for one number that may be zero."""
    noise = None if noise is None else _numbers("noise", noise, 1, None, positive=False)
    if isinstance(noise, tuple) and noise[0] < 0:
        raise ValueError(f"noise must not be negative, got {noise[0]}")
    return noise


def check_strength(strength: object) -> float:
    number = check_number("strength", strength)
    if not 0 <= number <= MAX_STRENGTH:
        raise ValueError(f"strength must be from 0 to {MAX_STRENGTH:g}, got {strength}")
    return number


def check_sigma_color(sigma: Any, channels: int) -> Any:
    """Numbers as a tuple. An array of a framework with gradients, or None, stays as it is."""
    if sigma is None:
        return None
    return _numbers("sigma_color", sigma, channels, "guide channel", positive=True)


def check_sigma_spatial(sigma: object, ndim: int) -> tuple[float, ...]:
    numbers = _numbers("sigma_spatial", sigma, ndim, "spatial axis", positive=False)
    if not isinstance(numbers, tuple):
        raise TypeError(
            f"sigma_spatial sets the window's size, so it must be plain numbers, got "
            f"{type_name(sigma)}"
        )
    for number in numbers:
        if number and number < limits.MIN_SIGMA:
            raise ValueError(
                f"sigma_spatial must be positive (at least {limits.MIN_SIGMA}) or 0, got {number}"
            )
    return numbers


def check_radius(radius: object, ndim: int) -> Shape:
    plain = radius.tolist() if isinstance(radius, np.ndarray) else radius
    radii = check_per_axis("radius", plain, 0, limits.MAX_AXIS)
    if not isinstance(radii, tuple):
        return (radii,) * ndim
    if len(radii) != ndim:
        raise ValueError(f"radius is {radii}, expected one integer or {ndim}: one per spatial axis")
    return radii


def window_fits(radius: tuple[float, ...]) -> bool:
    return max(radius) <= MAX_RADIUS and prod([2 * r + 1 for r in radius]) <= limits.MAX_TAPS


def check_window(radius: tuple[float, ...], cause: str) -> Shape:
    if not window_fits(radius):
        raise ValueError(
            f"{cause} needs a window of radius {radius}, expected at most {MAX_RADIUS} on an axis "
            f"and {limits.MAX_TAPS} pixels in the window"
        )
    return tuple([int(r) for r in radius])


def _numbers(name: str, value: Any, count: int, each: str | None, positive: bool) -> Any:
    """`count` numbers as a tuple. An array that is not NumPy's stays as it is."""
    plain = value.tolist() if isinstance(value, np.ndarray) else value
    numbers = check_parameter(name, plain, positive)
    shape = shape_of(value) if numbers is None else numbers.shape
    if shape not in ((), (1,), (count,)):
        found = f"has shape {shape}" if numbers is None else f"is {value}"
        more = f" or {count}: one per {each}" if each else ""
        raise ValueError(f"{name} {found}, expected one number{more}")
    return value if numbers is None else numbers.values * (count // len(numbers.values))
