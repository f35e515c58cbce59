"""One task's files, read, with their axes told apart and their pixels paired."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pacx.cli import geometry
from pacx.cli.files import colours
from pacx.cli.files.picture import MOST_COLOUR_CHANNELS, Picture
from pacx.cli.tasks import Task, check_siblings


class Layout(NamedTuple):
    """How an array had its axes."""

    leading_ones: int
    channel_axis: int


class Inputs(NamedTuple):
    """With `ndim` known, any channels last, and all the same way up."""

    task: Task
    image: Picture
    guide: Picture | None
    mask: Picture | None
    layout: Layout | None  # of the image, if it is an array


def load(args: Namespace, task: Task, read: Callable[[Path], Picture]) -> Inputs:
    """Tags may be applied or not, and an array's channels may be first or last.

    Each such reading is tried. It takes the one in which the files fit, and refuses several.
    """
    stored = {path: read(path) for path in (task.image, task.guide, task.mask) if path}
    check_siblings(task, stored.values())
    tagged = [path for path, picture in stored.items() if picture.orientation != 1]
    untagged = [path for path in stored if path not in tagged]
    is_open = tagged and untagged and not (args.apply_orientation or args.ignore_orientation)
    turns = [True, False] if is_open else [not args.ignore_orientation]
    readings: dict[tuple[Any, ...], Inputs] = {}
    ndim, errors = _ndim(args, task, stored), []
    for turn, channels_first in product(turns, (False, True)):
        pictures = {path: p.upright() if turn else p for path, p in stored.items()}
        try:
            inputs = _paired(args, task, pictures, ndim, channels_first)
            key = turn, inputs.image.space, (inputs.guide or inputs.image).space
            readings.setdefault(key, inputs)
        except ValueError as error:
            errors.append(error)
    if len({turn for turn, *_ in readings}) > 1:
        raise ValueError(
            f"{tagged[0]} has a tag that turns it, and {untagged[0]} has none; if that is upright, "
            "pass --apply-orientation, or if both are stored the same way up, --ignore-orientation"
        )
    for path, picture in stored.items() if len(readings) > 1 else ():
        shape = picture.values.shape
        if picture.ndim is None and len(shape) > ndim and shape[-1] >= min(shape[-ndim - 1 : -1]):
            raise ValueError(
                f"{path} has shape {shape}; pass --channel-axis with the axis of its channels, "
                "such as 0 or -1, or none if it holds frames"
            )
    if not readings:
        raise errors[0]
    return next(iter(readings.values()))


def _ndim(args: Namespace, task: Task, stored: dict[Path, Picture]) -> int:
    """How many axes are space: as the command line says, or else the files, or else a shape."""
    paths = [path for path in (task.guide, task.image) if path]
    pictures = sorted((stored[path] for path in paths), key=lambda picture: not picture.frames)
    stated = [p.ndim for p in pictures if p.ndim and not p.metadata.has_unnamed_pages]
    if args.ndim or stated:
        return int(args.ndim or stated[0])
    if unnamed := [path for path in paths if stored[path].metadata.has_unnamed_pages]:
        raise ValueError(
            f"{unnamed[0]} does not say what its pages are; pass --ndim 3 if they are the slices "
            "of a volume, or --ndim 2 if they are frames"
        )
    for picture in pictures:
        shape = picture.values.shape[_leading_ones(args, picture, 2) :]
        axis = -1 if args.channel_axis is ... else args.channel_axis
        if len(shape) == 2 or (len(shape) == 3 and axis is None):
            return len(shape)
        if len(shape) == 3 and -3 <= axis < 3 and shape[axis] <= MOST_COLOUR_CHANNELS:
            return 2
    raise ValueError(
        f"{paths[0]} has shape {stored[paths[0]].values.shape}, which is ambiguous; pass --ndim 3 "
        "for a volume, or --ndim 2 for a picture or a batch, with --channel-axis if need be"
    )


def _leading_ones(args: Namespace, array: Picture, ndim: int) -> int:
    """How many axes of one entry, as networks add them, can go."""
    spare = array.values.shape[:-ndim] if args.channel_axis is ... else ()
    return next((axis for axis, length in enumerate(spare) if length > 1), len(spare))


def _paired(
    args: Namespace, task: Task, pictures: dict[Path, Picture], ndim: int, first: bool
) -> Inputs:
    """One reading, or an error if it does not fit. With `first`, channels may come first."""
    pictures, layouts = pictures if args.ignore_position else geometry.aligned(pictures), {}

    def arranged(path: Path | None, frames: tuple[int, ...]) -> Picture | None:
        if path is None:
            return None
        if pictures[path].ndim is not None:
            return _with_ndim(args, path, pictures[path], ndim, frames)
        picture, layouts[path] = _from_array(args, path, pictures[path], ndim, frames, first)
        return picture

    guide = arranged(task.guide, pictures[task.image].frames)
    image = arranged(task.image, guide.frames if guide else ())
    assert image is not None
    mask = arranged(task.mask, image.frames)
    for path, other, is_guide in ((task.guide, guide, True), (task.mask, mask, False)):
        if other is not None:
            sizes = f"{task.image} is {image.size_in_words} and {path} is {other.size_in_words}"
            if other.frames not in ((), image.frames):
                raise ValueError(f"{sizes}: expected the second to have one frame, or as many")
            if args.enlarges and is_guide:
                geometry.check_proportions(sizes, image.space, other.space, args.stretch)
            elif other.space != image.space:
                raise ValueError(f"{sizes}: expected one size; pacx upsample enlarges a map")
    if args.command == "refine" and task.image not in layouts:
        image = colours.grey_if_equal(image)  # as programs save a foreground's probability
    return Inputs(task, image, guide, mask, layouts.get(task.image))


def _with_ndim(
    args: Namespace, path: Path, picture: Picture, ndim: int, frames: tuple[int, ...]
) -> Picture:
    """For a file that names its axes. `frames` are those that it is expected to have."""
    sizes = picture.frames + picture.space
    pages_are_frames = picture.metadata.has_unnamed_pages and frames and sizes[:-ndim] == frames
    if (args.ndim and ndim <= len(sizes)) or pages_are_frames:
        return picture.with_ndim(ndim)
    if picture.ndim != ndim or ndim > 3:
        advice = "; --ndim says how many of its axes are space" if len(sizes) > 2 else ""
        expected = f"expected {min(ndim, 3)} spatial axes{advice}"
        raise ValueError(f"{path} is {picture.size_in_words}, {expected}")
    return picture


def _from_array(
    args: Namespace, path: Path, array: Picture, ndim: int, frames: tuple[int, ...], first: bool
) -> tuple[Picture, Layout]:
    """For a file that does not name its axes."""
    ones, axis = _leading_ones(args, array, ndim), args.channel_axis
    values = array.values[(0,) * ones]
    shape, extra = values.shape, values.ndim - ndim
    if extra < 0:
        raise ValueError(f"{path} has shape {shape}, expected {ndim} spatial axes")
    if axis is None or shape[:extra] in ((), frames):
        return array._replace(values=values, ndim=ndim, frame_axes=extra), Layout(ones, -1)
    if axis is ...:
        axis = extra - 1 if first and shape[-1] > MOST_COLOUR_CHANNELS else -1
    if not -len(shape) <= axis < len(shape) or axis % len(shape) < extra - 1:
        raise ValueError(f"--channel-axis is {axis}, expected an axis of {path} after any frames")
    values = np.moveaxis(values, axis, -1)
    return array._replace(values=values, ndim=ndim, frame_axes=extra - 1), Layout(ones, axis)
