"""The options of the four commands on files, each of which calls a function of `pacx.image`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from pacx import kernels
from pacx.cli import files

FILTER_SIGMA_SPATIAL = 2.0

_ABOUT_FILES = (
    "Files: PNG, JPEG, TIFF, WebP, BMP, HEIC, PGM, PPM, PFM, OpenEXR, NIfTI, .npy, .npz, .flo and "
    ".dpt. Given a folder, it works on each picture in it, with the guide and mask of the same "
    "name, and OUT is a folder."
)


class Kind(Enum):
    """What values are, and the flag that says so. Colours are averaged as measurements are."""

    MEASUREMENTS = "measurements"
    LABELS = "labels"
    PROBABILITIES = "probabilities"
    FLOW = "flow"
    DISPARITY = "disparity"


VECTORS = (Kind.FLOW, Kind.DISPARITY)
_ABOUT_KINDS = {
    Kind.MEASUREMENTS: "it holds a quantity or colours, which are averaged and never scaled",
    Kind.LABELS: "it holds classes, as numbers or colours, which are never averaged",
    Kind.PROBABILITIES: "it has a channel for each class, or one for a foreground; integers run up "
    "to their maximum",
    Kind.FLOW: "it holds vectors in its own pixels, x first, which are scaled to the result's",
    Kind.DISPARITY: "it holds shifts along x in its own pixels, which are scaled to the result's",
}


def for_upsample(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path, metavar="LOW", help="the small map, such as depth, or a folder of them")
    add("guide", type=Path, metavar="GUIDE", help="the same view, at full size")
    _add_sigmas(parser, "follows the ratio", radius="follows the ratio")
    text = "what a pixel of LOW is: the value at one point, or the mean over its area, as from a "
    text += "sensor or a resize (default: auto, which weighs the two by the data)"
    add("--sampling", choices=("auto", "point", "area"), default="auto", help=text)
    add("--stretch", action="store_true", help="allow the two pictures' proportions to differ")
    kinds = Kind.MEASUREMENTS, Kind.LABELS, Kind.FLOW, Kind.DISPARITY
    _add_shared(parser, "depth.png photo.jpg --invalid 0 -o sharp.png", *kinds)
    parser.set_defaults(enlarges=True)


def for_filter(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path, metavar="IMAGE", help="the file to smooth, or a folder")
    add("--guide", type=Path, help="a picture of the same size (default: IMAGE)")
    _add_sigmas(parser, f"{FILTER_SIGMA_SPATIAL:g} on the finest axis", radius="twice the sigma")
    text = "at the border: inside (the default) counts only real pixels; reflect, symmetric and "
    add("--mode", default="inside", help=text + "edge extend the picture")
    text = "for wide filters on pictures: its time does not grow with the sigma"
    add("--approximate", action="store_true", help=text)
    _add_shared(parser, "scan.tif -o smooth.tif", Kind.MEASUREMENTS, Kind.LABELS)


def for_denoise(parser: ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE", help="the noisy file, or a folder")
    text = "its standard deviation, in the picture's units (default: estimated)"
    parser.add_argument("--noise", dest="scale", type=float, metavar="S", help=text)
    _add_shared(parser, "noisy.png -o clean.png", Kind.MEASUREMENTS)


def for_refine(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path, metavar="ROUGH", help="labels or probabilities, or a folder of them")
    add("guide", type=Path, metavar="GUIDE", help="the same view, at the same size")
    _add_sigmas(parser, "8 on the finest axis")
    add("--steps", type=int, default=5, metavar="N", help="rounds of inference (default: 5)")
    add("--strength", type=float, default=1, metavar="S", help="of the neighbours (default: 1)")
    add("--argmax", action="store_true", help="write the likeliest class, not the probabilities")
    _add_shared(parser, "mask.png photo.jpg -o better.png", Kind.PROBABILITIES, Kind.LABELS)


def _add_sigmas(parser: ArgumentParser, sigma_spatial: str, radius: str = "") -> None:
    """The arguments describe the command's defaults. With no `radius` it has no such option."""
    add = partial(parser.add_argument, type=_numbers(float), metavar="S[,S...]")
    text = "the difference of guide values that counts as an edge, in the guide's units: one number"
    add("--sigma-color", dest="scale", help=f"{text} or one per channel (default: from the guide)")
    text = "the reach in guide pixels: one number, or one per axis as z,y,x"
    add("--sigma-spatial", help=f"{text} (default: {sigma_spatial})")
    if radius:
        text = f"half the window, in guide pixels; raise it to fill wider holes (default: {radius})"
        add("--radius", type=_numbers(int), metavar="R[,R...]", help=text)


def _add_shared(parser: ArgumentParser, example: str, *kinds: Kind) -> None:
    """The first kind is what values are taken for if they are no labels."""
    parser.epilog = f"{_ABOUT_FILES} Example: {parser.prog} {example}"
    parser.set_defaults(run=_run, default_kind=kinds[0], guide=None, sigma_spatial=None)
    parser.set_defaults(enlarges=False, stretch=False, argmax=False)
    add, flag = parser.add_argument, dict[str, Any](action="store_true")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="a file or a folder")
    text = "also draw guide, input and result, with holes in magenta; of a stack, the middle slice"
    add("--preview", type=Path, metavar="PNG", help=text)
    add("--suffix", metavar=".EXT", help="for a folder: the format to write (default: the input's)")
    add("--separately", **flag, help="give each file of a folder, and each frame, its own defaults")
    add("--backend", choices=list(kernels.BACKENDS), help="default: numba_cpu; CUDA needs CuPy")
    text = "refuse a file whose header states more pixels (default: 2^28)"
    add("--max-pixels", type=int, default=files.MAX_PIXELS, metavar="N", help=text)
    add("-q", "--quiet", **flag, help="print nothing but errors and warnings")

    values = parser.add_argument_group("what the first file holds (default: told from the file)")
    add_kind = partial(values.add_mutually_exclusive_group().add_argument, action="store_const")
    for kind in kinds:
        add_kind(f"--{kind.value}", dest="kind", const=kind, help=_ABOUT_KINDS[kind])
    add, marker = values.add_argument, _or_none(_numbers(float))
    text = "a number that marks holes, or one per channel with commas, or none; may be repeated. "
    text += "From 1e9 on, it also marks all beyond it. Write a negative one as --invalid=-3e38"
    add("--invalid", type=marker, action="append", default=[], metavar="VALUE", help=text)
    add("--mask", type=Path, metavar="FILE", help="a picture that is 0 or transparent at the holes")
    add("--drop-scale", **flag, help="write the stored numbers if OUT lacks their scale or profile")

    axes = parser.add_argument_group("axes and places (default: as the files say)")
    add = axes.add_argument
    add("--ndim", type=int, choices=(2, 3), help="how many axes are space; the rest are frames")
    text = "where an array has its channels, or none"
    add("--channel-axis", type=_or_none(int), default=..., metavar="AXIS", help=text)
    text = "pair pixels as they are stored, wherever the files say that they lie"
    add("--ignore-position", **flag, help=text)
    add = axes.add_mutually_exclusive_group().add_argument
    text = "turn pictures as their tags say, and take those with no tag for upright"
    add("--apply-orientation", **flag, help=text)
    add("--ignore-orientation", **flag, help="take all pictures as they are stored")


def _run(args: Namespace) -> int:
    from pacx.cli import image_commands

    return image_commands.run(args)


def _numbers(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """One number, or a list of those between commas. argparse's errors show the inner name."""

    def numbers(text: str) -> Any:
        return [parse(part) for part in text.split(",")] if "," in text else parse(text)

    return numbers


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        return None if text.lower() == "none" else parse(text)

    return number
