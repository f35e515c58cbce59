"""Results kept on disk under the hash of all that they depend on. Checkouts share them."""

from __future__ import annotations

import fcntl
import hashlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """The cache's file of this name. If it is missing, one process writes it and others wait."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(home, "pacx-benchmarks", name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        lock, partial = (path.with_name(f"{name}.{suffix}") for suffix in ("lock", "partial"))
        with lock.open("w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            if not path.exists():
                write(partial)
                partial.replace(path)
        lock.unlink(missing_ok=True)
    return path


def cached(kind: str, key: object, compute: Callable[[], T]) -> T:
    """What `compute` returns. The key's `repr` must tell everything that it depends on."""
    name = f"{kind}-{digest(key)}.pickle"
    path = cached_file(name, lambda path: path.write_bytes(pickle.dumps(compute())))
    result: T = pickle.loads(path.read_bytes())
    return result
