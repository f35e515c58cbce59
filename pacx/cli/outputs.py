"""From a result to its file: with its holes marked, its values in their unit, and its own axes."""

from __future__ import annotations

from math import nan
from typing import Any

import numpy as np

from pacx.cli import files, panels
from pacx.cli.files import Array, Picture, colours, metadata
from pacx.cli.options import VECTORS, Kind
from pacx.cli.work import Result, Work

_SHORTEST_PREVIEW, _LONGEST_PREVIEW = 200, 800  # of each picture's longer side


def check(work: Work) -> None:
    """Finds out before the work all that can be known of the file to write."""
    path, template = work.task.output, work.template()
    are_labels = work.kind is Kind.LABELS or work.args.argmax
    if files.format_named(path) is files.JPEG and (are_labels or work.marker is not None):
        blurred = "the classes" if are_labels else "the value that marks holes"
        raise ValueError(f"{path}: JPEG would blur {blurred}; use .png")
    template = _in_units(work, template)
    files.check_output(path, _with_own_axes(work, template))
    if work.marker is None and template.values.dtype.kind != "f" and work.leaves_holes():
        raise _unmarked(work)


def save(work: Work, result: Result) -> tuple[Picture, list[str]]:
    """Returns what it wrote, and in words what the file could not hold of the input's metadata."""
    task, picture = work.task, result.picture
    if work.args.enlarges:
        picture = metadata.enlarged(picture, work.image.space)
    if work.guide:
        kept = files.format_named(task.output).keeps(picture)
        picture = metadata.placed_like(picture, work.guide, kept)
    picture = _marked(work, Result(_in_units(work, picture), result.filled))
    content, lost = files.encode(task.output, _with_own_axes(work, picture))
    contents = {task.output: content}
    if task.preview is not None:
        contents[task.preview] = files.encode(task.preview, _preview(work, result))[0]
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
    files.store(contents)
    return picture, lost


def _in_units(work: Work, picture: Picture) -> Picture:
    """With any scale or colour profile applied that the output cannot state."""
    if work.args.drop_scale:
        return picture
    task, stated, format = work.task, picture.metadata, files.format_named(work.task.output)
    kept = format.keeps(picture)
    is_rgb = picture.channels == 3 and picture.values.dtype.kind == "u" and not stated.photometric
    is_photograph = is_rgb and work.kind is Kind.MEASUREMENTS and format in files.FOR_VIEWERS
    if is_photograph and stated.profile and "profile" not in kept:
        with files.naming(task.output):
            picture = colours.in_srgb(picture, stated.profile)
    if stated.scaling and "scaling" not in kept:
        if misfit := format.cannot_hold(picture.in_units()):
            raise ValueError(
                f"{task.output} can hold neither the slope and intercept of {task.image} nor "
                f"{misfit}; use .tif, or pass --drop-scale to write the stored numbers"
            )
        return picture.in_units()
    for name, number in (("maximum", stated.maximum or 1), ("scale", stated.scale)):
        if number != 1 and name not in kept and work.kind is not Kind.LABELS:
            raise ValueError(
                f"{task.output} cannot state the {name} of {number:g} that {task.image} does; use "
                "that file's format, or pass --drop-scale to write the stored numbers"
            )
    return picture


def _marked(work: Work, result: Result) -> Picture:
    """With the marker at each hole. Floats get NaN where no reader could know their marker."""
    (picture, filled), marker, task = result, work.marker, work.task
    pixels, is_float = picture.pixels(), picture.values.dtype.kind == "f"
    is_named = any(value is not None for value in work.args.invalid)
    is_tagged = picture.metadata.nodata is not None
    loses_tag = is_tagged and "nodata" not in files.format_named(task.output).keeps(picture)
    is_converted = picture.metadata.scaling is not work.image.metadata.scaling
    if is_float and (marker is None or is_converted or (loses_tag and not is_named)):
        marker, picture = np.array([nan]), picture.with_metadata(nodata=None)
    elif marker is not None and is_tagged and is_named:
        picture = picture.with_metadata(nodata=float(marker[0]))
    if marker is None:
        if not filled.all():  # how far `refine` and `--approximate` reach shows only now
            raise _unmarked(work)
        return picture
    if pixels.dtype.kind in "iu":  # a mean that happens to be the marker takes the next number
        pixels[(pixels == marker).all(axis=-1), 0] = int(marker[0]) + (1 if marker[0] <= 0 else -1)
    pixels[~filled] = marker
    return picture.with_pixels(pixels)


def _unmarked(work: Work) -> ValueError:
    advice = ", or a larger --radius" if hasattr(work.args, "radius") else ""
    return ValueError(
        f"{work.task.image}: some holes are too far from any value to be filled, and no number "
        f"marks them; pass --invalid with one{advice}"
    )


def _with_own_axes(work: Work, picture: Picture) -> Picture:
    """An array gets the axes that the input had, or its channels where `--channel-axis` says."""
    path, axis = work.task.output, work.args.channel_axis
    if files.split_name(path)[1] not in (".npy", ".npz"):
        return picture
    ones, axis = work.inputs.layout or (0, axis if isinstance(axis, int) else -1)
    values = picture.values if picture.alpha is None else picture.samples()
    if (count := values.ndim) > len(picture.frames + picture.space):
        if not -count <= axis < count:
            raise ValueError(f"--channel-axis is {axis}, expected one of {path}'s {count} axes")
        values = np.ascontiguousarray(np.moveaxis(values, -1, axis))
    return Picture(values[(None,) * ones], ndim=None, metadata=picture.metadata)


def _preview(work: Work, result: Result) -> Picture:
    """Guide, input and result side by side."""
    before, after = _plane(work.image, work.valid), _plane(*result)
    is_8_bit = result.picture.values.dtype == np.uint8
    is_photograph = is_8_bit and (after.shape[2] == 3 or not work.guide)
    limits = (0.0, 255.0) if is_photograph else panels.value_range(before)
    colors = panels.VALUE_COLORS if work.guide else panels.GREYS
    row = {}
    if work.guide:
        guide = _plane(work.guide, None)
        row["guide"] = panels.colored(guide, panels.value_range(guide), panels.GREYS)
    row["input"] = panels.colored(before, limits, colors)
    if work.args.argmax or work.kind in VECTORS:  # the result has another range
        limits = panels.value_range(after)
    row["result"] = panels.colored(after, limits, colors)
    size = result.picture.space[-2:]
    zoom = min(max(*size, _SHORTEST_PREVIEW), _LONGEST_PREVIEW) / max(size)
    height, width = (max(round(side * zoom), 1) for side in size)
    return Picture(panels.sheet([row], (height, width)))


def _plane(picture: Picture, valid: Array | None) -> Array:
    """`(height, width, C)` with NaN at the holes, thinned if large; of a stack, the middle."""
    step = max(max(picture.space[-2:]) // (2 * _LONGEST_PREVIEW), 1)
    middle = [length // 2 for length in (*picture.frames, *picture.space[:-2])]
    part: Any = (*middle, *[slice(None, None, step)] * 2)
    plane = Picture(picture.values[part], metadata=picture.metadata)
    values = colours.as_shown(colours.unindexed(plane)).pixels()[..., :3].astype(np.float64)
    return values if valid is None else np.where(valid[part][..., None], values, nan)
