"""Runs `upsample`, `filter`, `denoise` and `refine`, on one file or on a folder.

`tasks` pairs the files' names. Each task is then read (`inputs`) and examined (`value_kind`), so
that a folder is decided once. Only then is each computed (`work`) and written (`outputs`).
"""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from math import ceil
from typing import Any

import numpy as np
from tqdm import tqdm

from pacx.cli import files, inputs, outputs, tasks, value_kind
from pacx.cli.files import Picture
from pacx.cli.options import VECTORS, Kind
from pacx.cli.tasks import Task
from pacx.cli.work import WORK_BY_KIND, Work
from pacx.image import checks
from pacx.spec.checks.values import check_integer

_FILES_FOR_DEFAULTS = 9
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def run(args: argparse.Namespace) -> int:
    """In a folder, a bad file is named and the rest go on."""
    _check_options(args)
    command = _Command(args)
    groups = command.examine()
    with command.progress_bar(args.command, len(command.kinds)) as bar:

        def report(files_done: int, share_of_next: float) -> None:
            bar.update(max(files_done + share_of_next - bar.n, 0))

        shared: dict[Task, Any] = {}
        for group in groups:
            if len(group) > 1 and not args.separately:
                shared |= dict.fromkeys(group, _shared_defaults(command.sample_of(group)))
        for done, task in enumerate(sorted(command.kinds)):
            with command.skipping(task):
                command.process(task, shared.get(task), partial(report, done))
    if not args.quiet:
        print(command.summary())
    return int(len(command.written) < len(command.tasks))


def _check_options(args: argparse.Namespace) -> None:
    """Once, so that a folder does not get the same error for each of its files."""
    if args.command == "filter":
        checks.check_mode(args.mode)
    if args.command == "refine":
        check_integer("steps", args.steps, 0, checks.MAX_STEPS)
        checks.check_strength(args.strength)
    if args.sigma_spatial:
        checks.check_sigma_spatial(args.sigma_spatial, np.size(args.sigma_spatial))
    if args.command == "denoise":
        checks.check_noise(args.scale)
    else:
        checks.check_sigma_color(args.scale, np.size(args.scale))


class _Command:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.is_folder = args, args.image.is_dir()
        self.tasks = tasks.tasks_of(args, self._warn)
        self.kinds: dict[Task, Kind] = {}  # of the tasks that can be done
        self._read = lru_cache(3)(partial(files.read, max_pixels=args.max_pixels))
        self._warned_of = set[str]()
        # For the summary:
        self.written: list[str] = []
        self._holes, self._remarks = 0, set[str]()
        self._scales: list[Any] = []
        self._sigmas: list[Any] = []

    def examine(self) -> list[list[Task]]:
        """Fills in `kinds`, and returns the groups of tasks whose files have one size and type."""
        evidence: dict[Any, dict[Task, value_kind.Evidence]] = defaultdict(dict)
        groups = defaultdict(list)
        with self.progress_bar("reading", len(self.tasks)) as bar:
            for task in self.tasks:
                with self.skipping(task):
                    if task.fault:
                        raise ValueError(task.fault)
                    loaded = inputs.load(self.args, task, self._read)
                    image, guide = loaded.image, loaded.guide or loaded.image
                    found = value_kind.examine(self.args, loaded)
                    key = found.kind, _type_of(image)
                    evidence[key][task] = found
                    groups[key, image.space, _type_of(guide), guide.space].append(task)
                bar.update()
        for alike in evidence.values():
            kind = value_kind.decide(self.args, {task.image: alike[task] for task in alike})
            self.kinds |= dict.fromkeys(alike, kind)
        return list(groups.values())

    def sample_of(self, group: Sequence[Task]) -> Iterator[Work]:
        for task in group[:: ceil(len(group) / _FILES_FOR_DEFAULTS)]:
            with suppress(ValueError):  # which its own turn will report
                yield self._work(task)

    def process(self, task: Task, defaults: Any, report: Callable[[float], None]) -> None:
        work = self._work(task)
        outputs.check(work)
        if defaults is None and work.image.metadata.is_timed and not self.args.separately:
            defaults = _shared_defaults([work])
        scale, work.shoulder = defaults or (None, None)
        work.scale, work.report = scale if work.scale is None else work.scale, report
        result = work.run()
        picture, lost = outputs.save(work, result)
        if (words := ", ".join(dict.fromkeys(lost))) and words not in self._warned_of:
            self._warned_of.add(words)
            self._warn(f"{task.output} lacks part of {task.image}: {words}")
        self.written.append(f"{picture.size_in_words}, {picture.values.dtype.name}")
        if work.kind in VECTORS and self.args.enlarges:
            self._remarks.add(f"taken for {work.kind.value}, and scaled")
        elif work.kind in (Kind.LABELS, *VECTORS):
            self._remarks.add(f"taken for {work.kind.value}")
        self._holes += int(np.count_nonzero(~result.filled))
        self._scales.extend(work.scales())
        self._sigmas.append(work.sigmas())

    def _work(self, task: Task) -> Work:
        kind = self.kinds[task]
        return WORK_BY_KIND[kind](self.args, inputs.load(self.args, task, self._read), kind)

    @contextmanager
    def skipping(self, task: Task) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, OSError, MemoryError) as error:
            if not self.is_folder or self.args.traceback:
                raise
            reason = str(error).removeprefix(f"{task.image}: ") or "out of memory"
            self._say(f"skipped {task.image}: {reason}")

    def progress_bar(self, name: str, total: int) -> Any:
        hidden = self.args.quiet or None  # None: shown on a terminal only
        return tqdm(desc=name, total=total, disable=hidden, leave=False, bar_format=_BAR)

    def _warn(self, text: str) -> None:
        self._say(f"warning: {text}")

    def _say(self, text: str) -> None:
        tqdm.write(f"pacx {self.args.command}: {' '.join(text.splitlines())}", sys.stderr)

    def summary(self) -> str:
        args, count = self.args, len(self.tasks)
        line = f"Wrote {len(self.written)} of {count} file{'s' * (count > 1)} to {args.output}"
        if not self.written:
            return line
        parts = [line if self.is_folder else f"Wrote {args.output}: {self.written[0]}"]
        parts += sorted(self._remarks)
        if self._holes:
            advice = " (a larger --radius fills more)" if hasattr(args, "radius") else ""
            parts.append(f"{self._holes} pixels are still holes{advice}")
        sigmas = f"sigma-color {_range(self._scales)}, sigma-spatial {_range(self._sigmas)}"
        noise = f"noise {_range(self._scales)}"
        return "; ".join([*parts, noise if args.command == "denoise" else sigmas])


def _type_of(picture: Picture) -> tuple[Any, ...]:
    return picture.values.dtype, picture.channels, picture.white, picture.metadata.palette is None


def _shared_defaults(works: Iterable[Work]) -> list[float | None]:
    """The median `scale` and `shoulder`: frames that each had their own would flicker."""
    scales: list[float] = []
    shoulders: list[float] = []
    for work in works:
        scales.extend(work.scales().ravel())
        shoulders.extend(work.shoulders())
    # Rounded as the summary prints it, so that the printed number gives the same result.
    return [float(f"{np.median(found):.6g}") if found else None for found in (scales, shoulders)]


def _range(rows: Sequence[Any]) -> str:
    """Numbers as an option takes them; the least and the greatest if they differ by frame."""
    ends = []
    for row in (min(rows, key=max), max(rows, key=max)):
        numbers = [f"{number:.6g}" for number in row]
        ends.append(numbers[0] if len({*numbers}) == 1 else ",".join(numbers))
    return " to ".join(dict.fromkeys(ends))
