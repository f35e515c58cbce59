"""Shares work among threads in a way that survives a fork and calls from several threads.

Numba's own threading layers each fail one of the two, so the kernels release the GIL and run on a
plain pool. A caller that has OpenMP threads lends those instead: they spin for milliseconds after
each of its operations, and a second pool would have to fight them for the cores.
"""

from __future__ import annotations

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from pacx.kernels.contract import Context
from pacx.spec.checks.limits import MAX_THREADS

Task = TypeVar("Task")

_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_Member = ctypes.CFUNCTYPE(None, ctypes.py_object)


class Team(Generic[Task]):
    """Runs `work` on several threads. Each takes tasks from its own iterator until none is left.

    After an error or an interruption on any thread, `stopped` is true, and the error is raised
    once every thread is out of `work`.
    """

    def __init__(self, work: Callable[[Team[Task]], None], tasks: Iterable[Task]) -> None:
        self._work, self._queue = work, deque(tasks)
        self._errors: list[BaseException] = []

    @property
    def stopped(self) -> bool:
        return bool(self._errors)

    def __iter__(self) -> Iterator[Task]:
        while not self._errors:
            try:
                yield self._queue.popleft()
            except IndexError:
                return

    def take_part(self) -> None:
        try:
            self._work(self)
        except BaseException as error:
            self._errors.append(error)

    def run(self, context: Context) -> None:
        parallel = _openmp_parallel() if context.has_openmp and context.threads > 1 else None
        if parallel and len(self._queue) > 1:
            parallel(_take_part, self, context.threads, 0)
        if self._queue:
            self._run_on_pool(min(context.threads, len(self._queue)))
        if self._errors:
            raise self._errors[0]

    def _run_on_pool(self, threads: int) -> None:
        helpers = []
        for _ in range(threads - 1):
            try:
                helpers.append(_pool().submit(self.take_part))
            except RuntimeError:  # the interpreter is exiting, or the system has no thread left
                break
        self.take_part()
        self._wait([helper for helper in helpers if not helper.cancel()])

    def _wait(self, helpers: list[Future[None]]) -> None:
        """Even through Ctrl-C: the caller's memory must outlive the threads that write to it."""
        while not all(helper.done() for helper in helpers):
            try:
                wait(helpers)
            except BaseException as error:
                self._errors.append(error)


_take_part = _Member(Team.take_part)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="pacx")  # they start on demand


@cache
def _openmp_parallel() -> Any:
    """The loaded OpenMP's `GOMP_parallel`, unless this is a fork, where its threads are gone."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (_Member, ctypes.py_object, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return None if flags & _FORKED_WITHOUT_EXEC else parallel


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_openmp_parallel.cache_clear)
