"""Which files a command reads and writes: one set, or one for each picture in a folder."""

from __future__ import annotations

import argparse
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pacx.cli import files


class Task(NamedTuple):
    image: Path
    guide: Path | None
    mask: Path | None
    output: Path
    preview: Path | None
    fault: str = ""  # why it cannot be done


def tasks_of(args: argparse.Namespace, image: Path, warn: Callable[[str], None]) -> list[Task]:
    guides, masks = _Partners("guide", args.guide), _Partners("mask", args.mask)

    def task(path: Path, output: Path, preview: Path | None) -> Task:
        (guide, no_guide), (mask, no_mask) = guides.of(path), masks.of(path)
        return Task(path, guide, mask, output, preview, no_guide or no_mask)

    if not image.is_dir():
        if args.suffix is not None:
            raise ValueError(f"--suffix is for a folder; the name {args.output} gives the format")
        return [task(image, args.output, args.preview)]

    pictures, others = _listing(image)
    if not pictures:
        raise ValueError(f"{image}: the folder holds no pictures")
    sources = [path for path in (image, args.guide, args.mask) if path is not None]
    for folder in filter(None, (args.output, args.preview)):
        _check_folder(folder, sources)
    if args.preview is not None and os.path.realpath(args.preview) == os.path.realpath(args.output):
        raise ValueError(f"{args.preview}: expected the previews to have a folder of their own")
    suffix = None if args.suffix is None else _checked_suffix(args.suffix)
    if others:
        more = f" and {len(others) - 1} more" * (len(others) > 1)
        warn(f"{others[0]}{more}: left out, as no picture in a known format")
    tasks = []
    for path in pictures:
        stem = files.split_name(path)[0]
        output = args.output / (path.name if suffix is None else stem + suffix)
        tasks.append(task(path, output, args.preview and args.preview / f"{stem}.png"))
    return _without_collisions(tasks, [*pictures, *guides.all, *masks.all])


class _Partners:
    """The guides or the masks: none, one for all, or a folder of them, paired by stem."""

    def __init__(self, role: str, path: Path | None) -> None:
        self._role, self._path = role, path
        self._is_folder = path is not None and path.is_dir()
        if path is not None and not path.exists():
            raise OSError(f"{path}: No such file or directory")
        self.all = [] if path is None else _listing(path)[0] if self._is_folder else [path]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for each in self.all:
            self._by_stem[files.split_name(each)[0]].append(each)

    def of(self, image: Path) -> tuple[Path | None, str]:
        """The partner, or why there is none."""
        if not self._is_folder:
            return self._path, ""
        stem = files.split_name(image)[0]
        found = self._by_stem[stem]
        if len(found) == 1:
            return found[0], ""
        if not found:
            return None, f"{image}: {self._path} has no {self._role} named {stem}"
        return None, f"{image}: {' and '.join(map(str, found))} could each be its {self._role}"


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its pictures and its other files, but neither hidden ones nor those of its folders."""
    paths = [p for p in sorted(folder.iterdir()) if not p.name.startswith(".") and not p.is_dir()]
    kinds = {path: files.is_picture(path) for path in paths}
    return [path for path in paths if kinds[path]], [path for path in paths if not kinds[path]]


def _check_folder(folder: Path, sources: list[Path]) -> None:
    if not folder.is_dir() and (folder.exists() or files.is_picture(folder)):
        raise ValueError(f"{folder}: expected a folder to write to, since the input is a folder")
    if folder.is_dir() and any(folder.samefile(source) for source in sources):
        raise ValueError(f"{folder}: holds inputs, which would be overwritten; name another folder")


def _checked_suffix(text: str) -> str:
    suffix = "." + text.lstrip(".")
    if files.split_name(Path(f"a{suffix}"))[0] != "a" or not files.is_picture(Path(f"a{suffix}")):
        raise ValueError(f"--suffix is {text}, expected that of a known format, such as .tif")
    return suffix


def _without_collisions(tasks: list[Task], inputs: list[Path]) -> list[Task]:
    """Marks those that would overwrite an input, as through a link, or one another's files."""
    written = [[path for path in (task.output, task.preview) if path] for task in tasks]
    read = {os.path.realpath(path) for path in inputs}
    writers = Counter(os.path.realpath(path) for paths in written for path in paths)

    def fault(task: Task, paths: list[Path]) -> str:
        for path in paths:
            if os.path.realpath(path) in read:
                return f"{task.image}: {path} is an input, and would be overwritten"
            if writers[os.path.realpath(path)] > 1:
                return f"{task.image}: another input would be written to {path} too"
        return task.fault

    return [t._replace(fault=fault(t, paths)) for t, paths in zip(tasks, written, strict=True)]
