"""A backend that plans as cupy_raw does, and launches on the host."""

import contextlib
import ctypes
import dataclasses
import itertools
import sys
import threading

import numpy as np

from pacx import kernels
from pacx.kernels import cupy_raw
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, Target
from pacx.kernels.cupy_raw.run.binding import Binding
from pacx.kernels.cupy_raw.run.plan import Plan
from tests.cupy_raw.host import build

_ONE_AT_A_TIME = threading.Lock()  # the fibers are the process's
_NUMBERS = itertools.count()  # calls are cached by the backend's name, so none is used twice


class LaunchError(Exception):
    pass


@dataclasses.dataclass
class HostBackend:
    READS_HALF = cupy_raw.READS_HALF
    READS_STRIDES = cupy_raw.READS_STRIDES

    target: Target = dataclasses.field(default_factory=lambda: Target(90))
    sanitizer: str = ""
    backwards: bool = False  # the order of blocks, warps and threads
    fault: tuple[str, str] | None = None  # an edit to the kernels' text
    plans: dict = dataclasses.field(default_factory=dict)
    kernels_run: set = dataclasses.field(default_factory=set)

    def forward(self, problem, inputs, outputs, context):
        self.run(problem, inputs, outputs, context)

    def backward(self, problem, inputs, gradients, context):
        self.run(problem, inputs, cupy_raw.with_gradients({}, gradients), context)

    def run(self, problem, inputs, outputs, context):
        buffers = {**inputs, **outputs}
        for buffer in outputs.values():
            _poison(buffer.address, np.prod(buffer.shape) * ITEM_BYTES[buffer.dtype])
        layouts = cupy_raw.layouts_of(buffers)
        plan = self.plans.setdefault(
            (problem, layouts), Plan(problem, layouts, self.target, self.load)
        )
        plan.run([buffer.address for buffer in buffers.values()], context)

    def load(self, schedule, names):
        """Each scratch array is an allocation of its own, so that an overrun shows."""

        def run(addresses, context):
            binding = Binding(schedule, names)
            scratch = [np.full(size, 0xFF, np.uint8) for size in schedule.scratch.values()]
            binding.fill([*addresses, *[array.ctypes.data for array in scratch]])
            for launch, arguments in zip(schedule.launches, binding.arguments, strict=True):
                self.launch(launch, arguments)

        return run

    def launch(self, launch, arguments):
        self.kernels_run.add(launch.kernel)
        options = (self.sanitizer, self.fault, self.backwards)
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
    """NaN in every float type, so that a cell which no thread writes cannot pass."""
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
