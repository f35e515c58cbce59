"""`pacx upsample`: `pacx.image.upsample` on files."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from pacx.cli import file_command
from pacx.cli.file_command import size
from pacx.files import Picture
from pacx.image.upsampling import plan_upsampling

HELP = "Bring a small map, such as depth, to the size of a sharp guide, and fill small holes."

_ASPECT_TOLERANCE = 1.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"{file_command.FORMATS} So flow and disparity stay in the pixels of LOW. "
        "Example: pacx upsample depth.png photo.jpg --invalid 0 -o sharp.png"
    )
    parser.add_argument("low", type=Path, metavar="LOW", help="the small map")
    parser.add_argument("guide", type=Path, metavar="GUIDE", help="the same view, at full size")
    file_command.add_options(parser, sigma_spatial="follows the ratio", radius="follows the ratio")
    parser.add_argument(
        "--stretch", action="store_true", help="allow the two pictures' proportions to differ"
    )


def run(args: argparse.Namespace) -> int:
    inputs = file_command.load(args, args.low)
    low, guide = inputs.image, inputs.guide
    _check_fit(args, low, guide)
    plan = partial(plan_upsampling, sampling="point")
    result = low._replace(values=file_command.compute(args, plan, *inputs))
    if low.alpha is not None:
        alpha = file_command.compute(args, plan, Picture(low.alpha, low.ndim), guide)
        result = result._replace(alpha=alpha)
    file_command.save(args, inputs, result)
    return 0


def _check_fit(args: argparse.Namespace, low: Picture, guide: Picture) -> None:
    sizes = f"{args.low} is {size(low)} and {args.guide} is {size(guide)}"
    pairs = list(zip(low.space, guide.space, strict=True))
    if any(small > large for small, large in pairs):
        raise ValueError(f"{sizes}: expected LOW to be no larger than GUIDE on any axis")
    # Each side of LOW may have been rounded by a pixel. A volume's slices have their own spacing.
    least = max(large / (small + 1) for small, large in pairs[-2:])
    most = min(large / max(small - 1, 1e-9) for small, large in pairs[-2:])
    if least > most * _ASPECT_TOLERANCE and not args.stretch:
        raise ValueError(
            f"{sizes}: the proportions differ, so one may be turned or cropped; if they do show "
            "the same view, pass --stretch"
        )
