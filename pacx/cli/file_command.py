"""What `pacx upsample` and `pacx filter` share: options, and the way from files to a file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pacx import files, kernels
from pacx.cli import panels
from pacx.cli.devices import to_backend, to_host
from pacx.cli.progress import progress
from pacx.files import Picture, jpeg
from pacx.image.checks import Axes, check_axes, check_channel_axis
from pacx.image.job import Job
from pacx.settings import chosen_backend

FORMATS = "Files: PNG, JPEG, TIFF, PFM, .npy and .flo. Values keep their type and scale."

_PIXELS_PER_STRIP = 2**20
_LONGEST_PREVIEW_SIDE = 800
_SHORTEST_PREVIEW_SIDE = 200


class Inputs(NamedTuple):
    """With `ndim` known and any channels last."""

    image: Picture
    guide: Picture  # the image itself if there is no other
    valid: NDArray[np.bool_]
    hole: float | None  # what marks a hole in the file


def add_options(parser: argparse.ArgumentParser, *, sigma_spatial: str, radius: str) -> None:
    """The keywords describe the command's defaults."""
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the file to write")
    add(
        "--sigma-color",
        type=_per_axis(float),
        metavar="S[,S...]",
        help="the difference of guide values that counts as an edge, in the guide's units: one "
        "number or one per channel (default: a share of the guide's spread)",
    )
    add(
        "--sigma-spatial",
        type=_per_axis(float),
        metavar="S[,S...]",
        help=f"the reach, in guide pixels: one number or one per axis (default: {sigma_spatial})",
    )
    add(
        "--radius",
        type=_per_axis(int),
        metavar="R[,R...]",
        help=f"half the window, in guide pixels; raise it to fill wider holes (default: {radius})",
    )
    add(
        "--invalid",
        type=float,
        metavar="VALUE",
        help="the number that marks a hole, such as 0; NaN and infinity always do",
    )
    add("--mask", type=Path, metavar="FILE", help="a picture that is 0 at the holes")
    add("--preview", type=Path, metavar="PNG", help="also write guide, input and result to look at")
    add("--backend", choices=list(kernels.BACKENDS), help="default: numba_cpu")
    add("--ndim", type=int, choices=(2, 3), help="for .npy: 2 for a picture, 3 for a volume")
    add(
        "--channel-axis",
        type=int,
        default=-1,
        metavar="AXIS",
        help="for .npy: where the channels are (default: last)",
    )
    add(
        "--max-pixels",
        type=int,
        default=files.MAX_PIXELS,
        metavar="N",
        help="refuse larger files (default: %(default)s)",
    )
    add("-q", "--quiet", action="store_true", help="print nothing but errors")


def _per_axis(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def numbers(text: str) -> Any:
        values = [kind(part) for part in text.split(",")]
        return values[0] if len(values) == 1 else values

    return numbers


def size(picture: Picture) -> str:
    """Width first, as picture viewers say it."""
    return " x ".join(str(length) for length in reversed(picture.space))


def load(args: argparse.Namespace, path: Path) -> Inputs:
    """Reads the files, and checks all that can be known of the outputs before the work."""
    image = files.read(path, args.max_pixels)
    guide = image if args.guide is None else files.read(args.guide, args.max_pixels)
    ndim = args.ndim or guide.ndim or image.ndim or _ndim_of_array(args, args.guide or path, guide)
    image = _with_ndim(args, path, image, ndim)
    guide = image if args.guide is None else _with_ndim(args, args.guide, guide, ndim)

    values = image.values.reshape(*image.space, -1)
    valid, hole = np.isfinite(values).all(axis=-1), args.invalid
    if hole is not None:
        valid &= (values != _marker(hole, path, values.dtype)).any(axis=-1)
    elif np.isposinf(values).any() and not np.isnan(values).any():
        hole = np.inf  # as Middlebury's disparities have it
    if args.mask is not None:
        mask = _with_ndim(args, args.mask, files.read(args.mask, args.max_pixels), ndim)
        if mask.space != image.space:
            raise ValueError(f"{args.mask} is {size(mask)}, expected {size(image)} like {path}")
        valid &= mask.values.reshape(*mask.space, -1).any(axis=-1)
    if not valid.any():
        raise ValueError(f"{path}: every pixel is a hole")

    if files.check_output(args.output, image) is jpeg and args.invalid is not None:
        raise ValueError(f"{args.output}: JPEG would blur the value that marks holes; use .png")
    files.check_destination(args.output)
    if args.preview is not None:
        _check_preview(args.preview, [path, args.guide, args.mask, args.output])
    return Inputs(image, guide, valid, hole)


def _ndim_of_array(args: argparse.Namespace, path: Path, picture: Picture) -> int:
    try:
        return check_axes(None, args.channel_axis, str(path), picture.values.shape).space
    except ValueError as error:
        raise ValueError(str(error).replace("ndim=", "--ndim ")) from error


def _with_ndim(args: argparse.Namespace, path: Path, picture: Picture, ndim: int) -> Picture:
    if picture.ndim is None:
        axis = check_channel_axis(Axes(0, ndim), args.channel_axis, str(path), picture.values.shape)
        values = picture.values if axis is None else np.moveaxis(picture.values, axis, -1)
        return picture._replace(values=values, ndim=ndim)
    if picture.ndim != ndim or ndim > 3:
        raise ValueError(f"{path} is {size(picture)}, expected {min(ndim, 3)} spatial axes")
    return picture


def _marker(number: float, path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        marker = np.array(number).astype(dtype)
    if marker != number if dtype.kind != "f" else np.isinf(marker) != np.isinf(number):
        raise ValueError(f"{path} holds {dtype.name} values, so none can be --invalid {number:g}")
    return marker


def _check_preview(path: Path, others: list[Path | None]) -> None:
    if path.suffix.lower() != ".png":
        raise ValueError(f"{path}: expected the name of a preview to end in .png")
    if os.path.realpath(path) in [os.path.realpath(other) for other in others if other]:
        raise ValueError(f"{path}: the preview would overwrite an input or the output")
    files.check_destination(path)


def compute(
    args: argparse.Namespace,
    plan: Callable[..., Job],
    image: Picture,
    guide: Picture,
    valid: NDArray[np.bool_] | None = None,
    hole: float | None = None,
) -> NDArray[Any]:
    backend = chosen_backend(args.backend) or kernels.DEFAULTS["cpu"]
    values = to_backend(image.values, backend)
    job = plan(
        values,
        values if guide is image else to_backend(guide.values, backend),
        sigma_color=args.sigma_color,
        sigma_spatial=args.sigma_spatial,
        radius=args.radius,
        mask=to_backend(valid, backend),
        ndim=image.ndim,
        channel_axis=-1,
        backend=backend,
    )
    with progress(args.command, args.quiet) as report:
        return to_host(job._replace(hole=hole).run_in_pieces(_PIXELS_PER_STRIP, report))


def save(args: argparse.Namespace, inputs: Inputs, result: Picture) -> None:
    values = result.values.reshape(*result.space, -1)
    filled = np.isfinite(values).all(axis=-1)
    if args.invalid is not None:
        filled &= (values != np.array(args.invalid).astype(values.dtype)).any(axis=-1)
    preview = None if args.preview is None else _preview(inputs, result, filled)

    stored = result
    if args.output.suffix.lower() == ".npy" and result.values.ndim > len(result.space):
        samples = np.moveaxis(result.samples(), -1, args.channel_axis)
        stored = Picture(np.ascontiguousarray(samples), ndim=None)
    files.write(args.output, stored)
    if preview is not None:
        files.write(args.preview, Picture(preview))
    if not args.quiet:
        holes = filled.size - np.count_nonzero(filled)
        remark = f"; {holes} pixels are still holes (a larger --radius fills more)" * bool(holes)
        print(f"Wrote {args.output}: {size(result)}, {result.values.dtype.name}{remark}")


def _preview(inputs: Inputs, result: Picture, filled: NDArray[np.bool_]) -> panels.Pixels:
    before, after = _shown(inputs.image, inputs.valid), _shown(result, filled)
    guided = inputs.guide is not inputs.image
    photograph = result.values.dtype == np.uint8 and (result.channels == 3 or not guided)
    limits = (0.0, 255.0) if photograph else panels.value_range(before)
    colors = panels.VALUE_COLORS if guided else panels.GREYS
    row = {}
    if guided:
        guide = _shown(inputs.guide, np.ones(inputs.guide.space, bool))
        row["guide"] = panels.colored(guide, panels.value_range(guide), panels.GREYS)
    row["input"] = panels.colored(before, limits, colors)
    row["result"] = panels.colored(after, limits, colors)
    height, width = result.space[-2:]
    longest = max(height, width)
    zoom = min(max(longest, _SHORTEST_PREVIEW_SIDE), _LONGEST_PREVIEW_SIDE) / longest
    return panels.sheet([row], (max(round(height * zoom), 1), max(round(width * zoom), 1)))


def _shown(picture: Picture, valid: NDArray[np.bool_]) -> NDArray[Any]:
    """`(height, width, C)` with NaN at the holes, thinned if large; of a volume, the middle."""
    step = max(max(picture.space[-2:]) // (2 * _LONGEST_PREVIEW_SIDE), 1)
    part: Any = (*[length // 2 for length in picture.space[:-2]], *[slice(None, None, step)] * 2)
    values = np.atleast_3d(picture.values[part])[..., :3].astype(np.float64)
    return np.where(valid[part][..., None], values, np.nan)
