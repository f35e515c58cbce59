"""Tries CUDA cases in other processes: after one bad address, all of a process's calls fail."""

from __future__ import annotations

import multiprocessing
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module

from pacx.check.cases import Case
from pacx.check.rows import Outcome, Row, try_case

Trial = tuple[Row, Case]


def outcomes(trials: Sequence[Trial], jobs: int) -> Iterator[tuple[Row, Case, Outcome]]:
    """Each trial's, as soon as it is known. Up to `jobs` processes share the CUDA ones."""
    on_cards = [trial for trial in trials if trial[0].device.kind == "cuda"]
    # A case stays with one process in all rows, or several would compile its kernels at once.
    names = list(dict.fromkeys(case.name for _, case in on_cards))
    shares: list[list[Trial]] = [[] for _ in names[:jobs]]
    for row, case in on_cards:
        shares[names.index(case.name) % jobs].append((row, case))

    for row, case in trials:
        if row.device.kind != "cuda":
            yield row, case, try_case(row, case)

    known: queue.SimpleQueue[tuple[Row, Case, Outcome]] = queue.SimpleQueue()
    stopped = threading.Event()

    def work(share: list[Trial]) -> None:
        """Starts a fresh process after each failure."""
        while share and not stopped.is_set():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                outcome: Outcome = 0.0
                while share and not stopped.is_set() and not isinstance(outcome, str):
                    row, case = share.pop(0)
                    known.put((row, case, outcome := _in_process(process, row, case)))

    threads = [threading.Thread(target=work, args=(share,)) for share in shares]
    for thread in threads:
        thread.start()
    try:
        for _ in on_cards:
            yield known.get()
    finally:
        stopped.set()
        for thread in threads:
            thread.join()


def _in_process(process: ProcessPoolExecutor, row: Row, case: Case) -> Outcome:
    try:
        return process.submit(_try_unpooled, row, case).result()
    except BrokenProcessPool:
        return "its process crashed"
    except (Exception, KeyboardInterrupt) as error:  # Ctrl-C reaches every process
        return f"{type(error).__name__}: {error}"


def _try_unpooled(row: Row, case: Case) -> Outcome:
    if row.framework == "cupy":  # a memory pool would hide an overrun from compute-sanitizer
        import_module("cupy").cuda.set_allocator(None)
    return try_case(row, case)
