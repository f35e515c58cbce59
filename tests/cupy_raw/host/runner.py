"""A backend that plans as cupy_raw does, and launches on the host."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import sys
import threading
from collections.abc import Callable

import numpy as np

from pacx import kernels
from pacx.kernels.cupy_raw import backend
from pacx.kernels.cupy_raw.plan.arguments import named
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, GpuTarget
from pacx.kernels.cupy_raw.run.binding import Binding
from pacx.kernels.cupy_raw.run.plan import Plan
from tests.cupy_raw.host import build

_ONE_AT_A_TIME = threading.Lock()  # the fibers are the process's
_NUMBERS = itertools.count()  # calls are cached by the backend's name, so none is used twice


class LaunchError(Exception):
    pass


@dataclasses.dataclass
class HostBackend:
    READS_HALF = backend.READS_HALF
    AFFINITIES = backend.AFFINITIES

    target: GpuTarget = dataclasses.field(default_factory=lambda: GpuTarget(90))
    sanitizer: str = ""
    backwards: bool = False  # the order of blocks, warps and threads
    fault: tuple[str, str] | None = None  # an edit to the kernels' text
    keeps_barrier: Callable[[str, str, int], bool] | None = None  # of a kernel, a file and a line
    kernels_run: set = dataclasses.field(default_factory=set)

    def plan(self, problem, layouts, target):
        names = list(layouts)
        first_result = names.index("y") if "y" in names else names.index("grad_y") + 1
        results = {name: layouts[name] for name in names[first_result:]}
        load = functools.partial(self.load, results=results)
        return Plan(problem, named(layouts), self.target, load)

    def load(self, schedule, names, results=()):
        """Each scratch array is an allocation of its own, so that an overrun shows."""

        def run(addresses, context):
            for name, address in zip(names, addresses, strict=True):
                if name in results:
                    shape, _, dtype = results[name]
                    _poison(address, np.prod(shape) * ITEM_BYTES[dtype])
            binding = Binding(schedule, names)
            scratch = [np.full(size, 0xFF, np.uint8) for size in schedule.scratch.values()]
            binding.fill([*addresses, *[array.ctypes.data for array in scratch]])
            for launch, arguments in zip(schedule.launches, binding.arguments, strict=True):
                self.launch(launch, arguments)

        return run

    def launch(self, launch, arguments):
        self.kernels_run.add(launch.kernel)
        options = (self.sanitizer, self.fault, self.backwards)
        with contextlib.ExitStack() as stack:
            if self.keeps_barrier:
                keeps = functools.partial(self.keeps_barrier, launch.kernel.name)
                stack.enter_context(build.barriers_filtered(keeps))
            run_on_host(launch.kernel, launch.grid, launch.shared_bytes, arguments, *options)


def run_on_host(kernel, grid, shared_bytes, arguments, sanitizer="", fault=None, backwards=False):
    constants = [int(n) for _, value in kernel.constants for n in np.ravel(value)]
    with _ONE_AT_A_TIME:
        failure = build.entry(kernel, sanitizer, fault)(
            _c_array(ctypes.c_int, constants),
            len(arguments),
            _c_array(ctypes.c_void_p, [argument.ctypes.data for argument in arguments]),
            _c_array(ctypes.c_int, [argument.nbytes for argument in arguments]),
            build.Dimensions(*(*grid, 1, 1)[:3]),
            kernel.threads,
            shared_bytes,
            backwards,
        )
    if failure:
        raise LaunchError(f"{kernel.name}: {failure.decode()}")


def _c_array(kind, values):
    return (kind * len(values))(*values)


def _poison(address, size):
    """NaN in every float type, so that an element which no thread writes cannot pass."""
    ctypes.memset(address, 0xFF, int(size))


@contextlib.contextmanager
def installed(backend):
    """Makes `backend` one that calls can name, and yields the name."""
    name = f"test_backend_{next(_NUMBERS)}"
    kernels.BACKENDS[name] = kernels.Entry(name, "cpu", lambda: "")
    sys.modules[name] = backend
    try:
        yield name
    finally:
        del kernels.BACKENDS[name], sys.modules[name]
