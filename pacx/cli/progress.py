"""All that a file command says on standard error: progress, hints, warnings and skipped files."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter

_QUIET_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0
_BAR_WIDTH = 24


class Console:
    """Progress shows once the work has lasted a while: one bar on a terminal, lines in a log."""

    def __init__(self, command: str, quiet: bool) -> None:
        self._command, self._quiet, self._is_terminal = command, quiet, sys.stderr.isatty()
        self._start = self._last = time.monotonic()
        self._done, self._count = 0, 1  # files
        self._bar, self._has_shown = "", False
        self._said: Counter[str] = Counter()
        self._lock = threading.Lock()
        # The first piece can be long in coming, above all while the kernels compile.
        self._opening = threading.Timer(_PATIENCE_SECONDS, self._show, [0.0])

    def __enter__(self) -> Console:
        self._opening.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._opening.cancel()
        self._opening.join()
        sys.stderr.write("\n" * bool(self._bar))
        self._bar = ""
        if repeats := sum(n - 1 for kind, n in self._said.items() if kind.startswith("warning")):
            self.say(f"{repeats} more warning{'s' * (repeats > 1)} like those above")

    def begin_file(self, index: int, count: int) -> None:
        self._done, self._count = index, count

    def report(self, share: float) -> None:
        """How much of the file in hand is done."""
        self._opening.cancel()
        self._show((self._done + share) / self._count)

    def warn(self, text: str, kind: str = "") -> None:
        """Of the warnings of one `kind`, as a folder's files give them, only the first is shown."""
        self._once(f"warning {kind or text}", f"warning: {text}")

    def wants_hint(self, kind: str) -> bool:
        return not self._quiet and not self._said[f"hint {kind}"]

    def hint(self, text: str, kind: str) -> None:
        if self.wants_hint(kind):
            self._once(f"hint {kind}", f"hint: {text}")

    def say(self, text: str) -> None:
        line = f"pacx {self._command}: {' '.join(text.splitlines())}"
        with self._lock:
            over = f"\r{line:{len(self._bar)}}" if self._bar else line
            sys.stderr.write(f"{over}\n{self._bar}")
            sys.stderr.flush()

    def _once(self, kind: str, text: str) -> None:
        self._said[kind] += 1
        if self._said[kind] == 1:
            self.say(text)

    def _show(self, done: float) -> None:
        now = time.monotonic()
        is_due = self._has_shown if done == 1 else now - self._last >= _QUIET_SECONDS
        if self._quiet or not is_due:
            return
        line = f"{self._command}: {done:4.0%} after {now - self._start:.0f} s"
        line += f", file {self._done + 1} of {self._count}" * (self._count > 1)
        with self._lock:
            self._last, self._has_shown = now, True
            if self._is_terminal:
                self._bar = f"[{'#' * round(done * _BAR_WIDTH):{_BAR_WIDTH}}] {line}"
            sys.stderr.write(f"\r{self._bar}" if self._is_terminal else f"{line}\n")
            sys.stderr.flush()
