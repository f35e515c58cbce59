"""Keeps what Numba compiles in its disk cache, and never loads what is stale or damaged."""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
import warnings
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from numba import config


def load_or_compile(function: Any, name: str, jit: Any, jit_at_once: Any) -> Any:
    """`jit` is the target's lazy decorator, and `jit_at_once` one that has been given a signature.

    Numba notices edits only in a function's own file, and processes that add two variants to one
    index at once can mix them up. So each variant must have its own `name`, with a `digest` in it.
    """
    code = function.__code__.replace(co_filename=_place(function.__globals__["__file__"]))
    renamed = FunctionType(code, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = name
    try:
        folder = Path(jit(cache=True)(renamed).stats.cache_path)
        for path, seal in _seals(folder, name):
            if not seal.exists():
                path.unlink(missing_ok=True)
        compiled = jit_at_once(cache=True)(renamed)
        if not getattr(compiled, "stats", compiled).cache_hits:  # a `cfunc` has no `stats`
            for _, seal in _seals(folder, name):
                seal.touch()
    except (OSError, RuntimeError) as error:
        compiled = jit_at_once()(renamed)
        _warn_of_no_cache(type(error).__name__)
    return compiled


def _seals(folder: Path, name: str) -> list[tuple[Path, Path]]:
    """A function's files, each with an empty file that has its checksum in its name.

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


def _place(file: str) -> str:
    """The file by which Numba is to choose a function's folder. It must exist, to be sure of one.

    A frozen program is the exception: without a file, it gets a folder among the user's caches.
    """
    if getattr(sys, "frozen", False):
        return sys.executable if config.CACHE_DIR else os.path.join(sys.executable, "pacx.py")
    return getattr(__spec__.loader, "archive", file)


@cache
def _code(module: str) -> CodeType:
    """Not its source, which a zip file or a frozen program may lack."""
    spec: Any = sys.modules[module].__spec__
    return _anonymous(spec.loader.get_code(module))


def _anonymous(code: CodeType) -> CodeType:
    inner = [_anonymous(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_filename="", co_consts=tuple(inner))


@cache
def _imports(module: str) -> frozenset[str]:
    """Those of its backend that `from a import b` may name in a module: `a`, and `a.b`."""
    names, backend = _code(module).co_names, ".".join(module.split(".")[:3])
    parents = [name for name in names if name.startswith(backend)]
    named = {*parents, *[f"{a}.{b}" for a in parents for b in names]} - {backend}
    return frozenset(name for name in named if name in sys.modules)


def _dependencies(*modules: str) -> set[str]:
    found = set(modules)
    while more := set().union(*map(_imports, found)) - found:
        found |= more
    return found


@cache
def digest(facts: str, *modules: str) -> str:
    """Of a text, and of the code of these modules with all that they import from their backend."""
    found = hashlib.sha256(facts.encode())
    for name in sorted(_dependencies(*modules)):
        found.update(marshal.dumps(_code(name), 2))  # later formats depend on reference counts
    return found.hexdigest()[:16]


@cache
def _warn_of_no_cache(cause: str) -> None:
    warnings.warn(
        f"pacx cannot keep its compiled kernels on disk ({cause}), so each process compiles them "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=2,
    )
