"""Shares work among threads in a way that survives a fork and calls from several threads.

Numba's own threading layers each fail one of the two, so the kernels release the GIL and run on a
plain pool.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from pacx.checks.limits import MAX_THREADS

Task = TypeVar("Task")


def _renew_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="pacx")  # started on demand


_pool: ThreadPoolExecutor
_renew_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_pool)


def share(
    work: Callable[[Iterator[Task]], None],
    tasks: Iterable[Task],
    threads: int,
    abandon: Callable[[], None],
) -> None:
    """Calls `work` on this thread and on up to `threads - 1` more; each task goes to one.

    If this thread is interrupted, it calls `abandon` and waits for the others.
    """
    queue = deque(tasks)

    def take() -> Iterator[Task]:
        while True:
            try:
                yield queue.popleft()
            except IndexError:
                return

    helpers = []
    try:
        for _ in range(min(threads, len(queue)) - 1):
            try:
                helpers.append(_pool.submit(work, take()))
            except RuntimeError:  # the interpreter is exiting, or the system has no thread left
                break
        work(take())
    except BaseException:
        abandon()
        raise
    finally:
        queue.clear()
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
