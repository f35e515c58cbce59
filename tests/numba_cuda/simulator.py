"""A pytest plugin that runs `numba_cuda` in Numba's simulator, on NumPy arrays.

    NUMBA_ENABLE_CUDASIM=1 PACX_TEST_BACKENDS=numba_cuda \
        python -m pytest -p tests.numba_cuda.simulator tests/backends

The plans are those that a GPU gets, on a smaller grid, since each thread is a thread of Python.
"""

import os
import threading
from math import prod

import hypothesis
import numpy as np
import pytest
from numba.cuda.simulator.kernel import BlockThread

from pacx import kernels
from pacx.adapters.numpy import ADAPTER
from pacx.kernels import numba_cuda
from pacx.kernels.numba_cuda import launch

BLOCKS, THREADS = 2, 3
MOST_PRODUCTS = 1000  # a generated call with more is drawn again
launched = set()


class Strict:
    """An array that refuses a negative index, which NumPy and Numba would wrap around."""

    def __init__(self, array):
        self.array = array

    def __getattr__(self, name):
        return getattr(self.array, name)

    def __getitem__(self, index):
        item = self.array[self._checked(index)]
        return Strict(item) if type(item) is np.ndarray else item

    def __setitem__(self, index, value):
        self.array[self._checked(index)] = value

    @staticmethod
    def _checked(index):
        if (min(index) if type(index) is tuple else index) < 0:
            raise IndexError(f"negative index {index}")
        return index


def run(launches, ordinal, stream):
    for step in launches:
        launched.add(step.kernel.__name__)
        arguments = launch.with_arrays(step.arguments, lambda buffer: Strict(buffer.to_numpy()))
        step.kernel[BLOCKS, THREADS](*arguments)


def run_to_the_end(thread):
    """The simulator would spin while it waits. These kernels have no barrier to meet at."""
    threading.Thread.start(thread)
    thread.join()


def poisoned(shape, dtype, device, layout):
    """So that a cell that no thread writes shows."""
    return np.full(shape, np.nan).astype(dtype)


def small_only(forward):
    def bounded(problem, *rest):
        channels = problem.in_channels * (
            problem.out_channels // problem.options.groups
            if problem.options.operator == "conv"
            else 1
        )
        pairs = problem.batch * prod(problem.geometry.output) * problem.geometry.taps
        if hypothesis.currently_in_test_context():
            hypothesis.assume(pairs * (channels + 3 * problem.guide_channels) <= MOST_PRODUCTS)
        forward(problem, *rest)

    return bounded


def pytest_configure(config):
    assert os.environ["NUMBA_ENABLE_CUDASIM"] == "1"
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning")
    hypothesis.settings.register_profile("simulator", hypothesis.settings(), max_examples=7)
    hypothesis.settings.load_profile("simulator")
    patch = pytest.MonkeyPatch()
    entry = kernels.BACKENDS["numba_cuda"]._replace(device="cpu", obstacle=lambda: "")
    patch.setitem(kernels.BACKENDS, "numba_cuda", entry)
    patch.setattr(launch, "run", run)
    patch.setattr(BlockThread, "start", run_to_the_end)
    patch.setattr(numba_cuda, "forward", small_only(numba_cuda.forward))
    patch.setattr(ADAPTER, "empty", poisoned)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"kernels launched: {' '.join(sorted(launched))}")
