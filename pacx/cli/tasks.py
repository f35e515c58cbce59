"""Which files a command reads and writes: one set, or one for each picture in a folder."""

from __future__ import annotations

import argparse
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pacx.cli import files

Outputs = tuple[Path, Path | None]  # the result, and any preview

_SEPARATOR = re.compile(r"[-_. ]")
# Any other word at the start of a name may be a scene's, as a city's is in Cityscapes.
_ROLE = re.compile(
    r"^(colou?r|depth|disp(arity)?|flow|gt|guide|ima?ge?|label|mask|photo|pred|rgb|seg)s?(?![a-z])\W?"
)


class Task(NamedTuple):
    image: Path
    guide: Path | None
    mask: Path | None
    output: Path
    preview: Path | None
    fault: str = ""  # why it cannot be done


def tasks_of(args: argparse.Namespace, warn: Callable[[str], None]) -> list[Task]:
    image, is_folder = args.image, args.image.is_dir()
    images, others = _listing(image)
    guides, masks = (_listing(path)[0] if path else [] for path in (args.guide, args.mask))
    if is_folder:
        written = _outputs_of_folder(args, images)
        if others:
            more = f" and {len(others) - 1} more" if len(others) > 1 else ""
            warn(f"{others[0]}{more}: left out, as no picture in a known format")
    else:
        written = [_outputs_of_file(args)]
    read = {_identity(path) for path in (*images, *guides, *masks)}
    writers = Counter(_identity(path) for paths in written for path in paths if path)
    guide_of = _partners(images, "guide", args.guide, guides)
    mask_of = _partners(images, "mask", args.mask, masks)
    tasks = []
    for path, (output, preview) in zip(images, written, strict=True):
        (guide, no_guide), (mask, no_mask) = guide_of[path], mask_of[path]
        fault = no_guide or no_mask
        for each in filter(None, (output, preview)):
            if _identity(each) in read:
                fault = _overwriting(each)
            elif writers[_identity(each)] > 1:
                fault = f"{each} would be written twice"
        tasks.append(Task(path, guide, mask, output, preview, fault))
    return tasks


def check_siblings(task: Task, pictures: Iterable[files.Picture]) -> None:
    """An OME-TIFF may lie in several files. None of those may be the output."""
    if _identity(task.output) in {_identity(s) for p in pictures for s in p.metadata.siblings}:
        raise ValueError(_overwriting(task.output))


def _overwriting(path: Path) -> str:
    return f"{path} is an input, and would be overwritten; name another file to write"


def _identity(path: Path) -> object:
    """The same for every name of one file, as through links or in another letter case."""
    return path.stat()[1:3] if path.exists() else os.path.realpath(path)


def _listing(path: Path) -> tuple[list[Path], list[Path]]:
    """A folder's pictures, and its other files. Hidden files and inner folders do not count."""
    if not path.exists():
        raise OSError(f"{path}: No such file or directory")
    if not path.is_dir():
        return [path], []
    paths = [p for p in sorted(path.iterdir()) if not p.name.startswith(".") and not p.is_dir()]
    pictures = [path for path in paths if files.is_picture(path)]
    return pictures, sorted({*paths} - {*pictures})


def _outputs_of_file(args: argparse.Namespace) -> Outputs:
    if args.suffix is not None:
        raise ValueError(f"--suffix is for a folder; the name {args.output} gives the format")
    if args.preview and args.preview.suffix.lower() != ".png":
        raise ValueError(f"{args.preview}: expected the name of a preview to end in .png")
    for path in filter(None, (args.output, args.preview)):
        files.check_destination(path)
    files.format_named(args.output)
    return args.output, args.preview


def _outputs_of_folder(args: argparse.Namespace, images: list[Path]) -> list[Outputs]:
    if not images:
        raise ValueError(f"{args.image}: the folder holds no pictures")
    sources = {_identity(path) for path in (args.image, args.guide, args.mask) if path}
    for folder in filter(None, (args.output, args.preview)):
        if not folder.is_dir() and (folder.exists() or files.is_picture(folder)):
            raise ValueError(f"{folder}: expected a folder to write to, as the input is a folder")
        if _identity(folder) in sources:
            raise ValueError(f"{folder}: holds inputs, which would be overwritten; name another")
        if not os.access(next(p for p in (folder, *folder.parents) if p.exists()), os.W_OK):
            raise ValueError(f"{folder}: no permission to write there")
    if args.preview and _identity(args.preview) == _identity(args.output):
        raise ValueError(f"{args.preview}: expected the previews to have a folder of their own")
    suffix = args.suffix and "." + args.suffix.lstrip(".")
    if suffix and not files.is_picture(Path(f"a{suffix}")):
        raise ValueError(f"--suffix is {args.suffix}, expected a known format's, such as .tif")
    stems = {path: files.split_name(path)[0] for path in images}
    names = {path: stem + suffix if suffix else path.name for path, stem in stems.items()}
    return [
        (args.output / names[p], args.preview and args.preview / f"{stems[p]}.png") for p in images
    ]


def _partners(
    images: Sequence[Path], role: str, given: Path | None, paths: Sequence[Path]
) -> dict[Path, tuple[Path | None, str]]:
    """For each image its guide or mask, or why it has none. In a folder, names pair them."""
    if given is None or not given.is_dir():
        return dict.fromkeys(images, (given, ""))
    stems, other_stems = ([files.split_name(path)[0] for path in each] for each in (images, paths))
    by_stem, by_scene = defaultdict(list), defaultdict(list)
    for path, stem, scene in zip(paths, other_stems, _scenes(other_stems, stems), strict=True):
        by_stem[stem].append(path)
        by_scene[scene].append(path)
    partners: dict[Path, tuple[Path | None, str]] = {}
    for image, stem, scene in zip(images, stems, _scenes(stems, other_stems), strict=True):
        found = by_stem[stem] or by_scene[scene]
        if len(found) == 1:
            partners[image] = found[0], ""
        elif found:
            partners[image] = None, f"{' and '.join(map(str, found[:3]))} could each be its {role}"
        else:
            partners[image] = None, f"{given} has no {role} named {stem}"
    return partners


def _scenes(stems: Sequence[str], others: Sequence[str]) -> list[str]:
    """The names without the words that say what kind of file each is, such as `_leftImg8bit`.

    Those come last, and are not found in the other folder. The first of them recurs in its own.
    """
    names = [_SEPARATOR.split(stem.lower()) for stem in stems]
    counts = Counter(word for name in names for word in {*name})
    own = {word for word in counts if not word[-1:].isdigit()}
    own -= {word for stem in others for word in _SEPARATOR.split(stem.lower())}
    for name in names:
        for start in range(1, len(name)):
            if own.issuperset(name[start:]) and counts[name[start]] >= min(2, len(names)):
                del name[start:]
                break
    return [_ROLE.sub("", " ".join(name)) or name[0] for name in names]
