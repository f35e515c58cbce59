"""Puts files on disk whole, or leaves what was there."""

from __future__ import annotations

import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

_ENDING_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


def check_destination(path: Path) -> None:
    """Finds out before the work, not after it, that the result has nowhere to go."""
    with naming(path):
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            raise ValueError(f"the folder {path.parent} does not exist")
        if target.exists() and not target.is_file():
            raise ValueError("is a folder or a device, expected a file's name")
        if not all(os.access(p, os.W_OK) for p in (target.parent, target) if p.exists()):
            raise ValueError("no permission to write there")


def store(contents: Mapping[Path, memoryview]) -> None:
    """Writes each beside its destination, and renames them once all are on the disk."""
    targets = {}
    with ExitStack() as undo:
        # These end a process with no clean-up. Only the main thread can set a handler.
        for number in _ENDING_SIGNALS * (threading.current_thread() is threading.main_thread()):
            if signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, frame: sys.exit(128 + number))
        for path, content in contents.items():
            target = Path(os.path.realpath(path))
            draft = target.with_name(f".pacx-{secrets.token_hex(8)}.part")
            undo.callback(draft.unlink, missing_ok=True)
            with naming(path), draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            targets[draft] = target
        for draft, target in targets.items():
            draft.replace(target)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Starts any error's message with the file's name."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path}: {error.strerror or error}") from error
    except MemoryError as error:
        raise ValueError(f"{path}: too large for this machine's memory") from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from error
