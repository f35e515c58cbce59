"""`pacx filter`: `pacx.image.bilateral_filter` on files."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from pacx.cli import file_command
from pacx.cli.file_command import size
from pacx.image import bilateral_filter
from pacx.image.bilateral import plan_filter
from pacx.image.checks import MODES

HELP = "Smooth a picture or a volume, keeping its edges or those of a guide, and fill small holes."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = bilateral_filter.__kwdefaults__ or {}
    parser.epilog = f"{file_command.FORMATS} Example: pacx filter scan.tif -o smooth.tif"
    parser.add_argument("image", type=Path, metavar="IMAGE", help="the file to smooth")
    parser.add_argument("--guide", type=Path, help="a picture of the same size (default: IMAGE)")
    file_command.add_options(parser, sigma_spatial="%(default)s", radius="twice --sigma-spatial")
    parser.add_argument(
        "--mode",
        choices=MODES,
        help="at the border, count only real pixels, or extend the picture (default: %(default)s)",
    )
    parser.set_defaults(sigma_spatial=defaults["sigma_spatial"], mode=defaults["mode"])


def run(args: argparse.Namespace) -> int:
    inputs = file_command.load(args, args.image)
    image, guide = inputs.image, inputs.guide
    if guide.space != image.space:
        raise ValueError(f"{args.guide} is {size(guide)}, expected {size(image)} like {args.image}")
    values = file_command.compute(args, partial(plan_filter, mode=args.mode), *inputs)
    file_command.save(args, inputs, image._replace(values=values))
    return 0
