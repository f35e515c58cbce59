"""Keeps compiled stages in Numba's disk cache, and never loads one that is stale or damaged."""

from __future__ import annotations

import hashlib
import re
import warnings
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import cfunc, config, njit

from pacx.kernels.numba_cpu.target import FEATURES

_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(rf"^from {__package__}\.([\w.]+) import", re.MULTILINE)


def load_or_compile(function: Any, dtype: str, signature: Any) -> Any:
    # Numba notices edits only in a function's own file, and processes that add two variants to
    # one index at once can mix them up. So each dtype, source and CPU gets a name of its own.
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = name = f"{function.__name__}_{dtype}_{_digest(function.__module__)}"
    try:
        folder = Path(njit(cache=True)(renamed).stats.cache_path)
        for path, seal in _seals(folder, name):
            if not seal.exists():
                path.unlink(missing_ok=True)
        stage = cfunc(signature, cache=True, error_model="numpy")(renamed)
        if not stage.cache_hits:
            for _, seal in _seals(folder, name):
                seal.touch()
    except (OSError, RuntimeError) as error:
        stage = cfunc(signature, error_model="numpy")(renamed)
        _warn_of_no_cache(type(error).__name__)
    return stage


def _seals(folder: Path, name: str) -> list[tuple[Path, Path]]:
    """A stage's files, each with the empty file that vouches for it by its checksum in its name.

    Numba checks nothing, and would run whatever machine code it finds.
    """
    found = []
    for path in folder.glob(f"*.{name}-*.nb[ic]"):
        try:
            checksum = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        except FileNotFoundError:  # another process has just removed it
            continue
        found.append((path, path.with_suffix(f".{checksum}.ok")))
    return found


@cache
def _sources(module: str) -> frozenset[Path]:
    """The files of a module or folder of this package, and of all that they import from it."""
    place = _PACKAGE.joinpath(*module.split("."))
    paths = [*place.glob("*.py")] if place.is_dir() else [place.with_suffix(".py")]
    imported = {name for path in paths for name in _IMPORT.findall(path.read_text("utf-8"))}
    others = [name for name in imported if not f"{name}.".startswith(f"{module}.")]
    return frozenset(paths).union(*map(_sources, others))


@cache
def _digest(module: str) -> str:
    digest = hashlib.sha256(repr((sorted(FEATURES), config.CPU_NAME)).encode())
    for path in sorted(_sources(module.removeprefix(f"{__package__}."))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@cache
def _warn_of_no_cache(cause: str) -> None:
    warnings.warn(
        f"pacx cannot keep its compiled kernels on disk ({cause}), so each process compiles them "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=2,
    )
