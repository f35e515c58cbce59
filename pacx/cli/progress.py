"""Progress on standard error, shown only once the work has lasted a while."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0


@contextmanager
def progress(label: str, quiet: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. A terminal gets one line, and a log several."""
    start = last = time.monotonic()
    terminal, shown = sys.stderr.isatty(), False

    def report(done: float) -> None:
        nonlocal last, shown
        now = time.monotonic()
        if quiet or not (shown if done == 1 else now - last >= _QUIET_SECONDS):
            return
        last, shown = now, True
        line = f"{label}: {done:4.0%} after {now - start:.0f} s"
        sys.stderr.write(f"\r{line}" if terminal else f"{line}\n")
        sys.stderr.flush()

    # The first strip can be long in coming, above all while the kernels compile.
    opening = threading.Timer(_PATIENCE_SECONDS, report, [0.0])
    opening.start()

    def report_strip(done: float) -> None:
        opening.cancel()
        report(done)

    try:
        yield report_strip
    finally:
        opening.cancel()
        opening.join()
        if shown and terminal:
            sys.stderr.write("\n")
