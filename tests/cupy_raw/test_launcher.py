"""The one module that needs a GPU, held against the installed CuPy.

CuPy makes devices, streams and kernels with no driver, so those are real here. The calls that
would reach the driver are replaced, and checked against the signatures in CuPy's docstrings.
"""

import inspect
import re
import types

import cupy
import numpy as np
import pytest

import pacx
from pacx.kernels import cupy_raw
from pacx.kernels.contract import Device
from pacx.kernels.cupy_raw.plan.schedule import THREADS
from pacx.kernels.cupy_raw.run import launcher, source
from pacx.testing import assert_matches_reference
from tests.cupy_raw.cases import edge_cases
from tests.cupy_raw.host.runner import installed, run_on_host


def documented(function, name):
    """A Cython function's signature, from the last line of its docstring that gives one."""
    text = re.findall(rf"^\s*(?:\w+\.)?{name}\((.*)\)$", function.__doc__, re.MULTILINE)[-1]
    text = re.sub(r"\b(str|tuple|bool|int) (?=\w)", "", text.replace("\\*", "*"))
    return inspect.signature(eval(f"lambda {text}: 0"))


class PretendGpu:
    """CuPy with the driver's part played by the host runner."""

    def __init__(self, current_stream):
        gpu = self
        self.device, self.stream, self.launches = 0, self.real_stream(current_stream), []

        class PretendDevice(cupy.cuda.Device):
            compute_capability = "90"

            def __enter__(self):
                self.before, gpu.device = gpu.device, self.id

            def __exit__(self, *_):
                gpu.device = self.before

        def get_current_stream(*args, **kwargs):
            documented(cupy.cuda.get_current_stream, "get_current_stream").bind(*args, **kwargs)
            return self.stream

        stream = types.SimpleNamespace(
            from_external=lambda handle: self.usable(cupy.cuda.Stream.from_external(handle))
        )
        self.cuda = types.SimpleNamespace(
            Device=PretendDevice,
            Stream=stream,
            ExternalStream=lambda handle: self.usable(cupy.cuda.ExternalStream(handle)),
            get_current_stream=get_current_stream,
        )

    def real_stream(self, handle):
        return self.usable(cupy.cuda.Stream.from_external(launcher._StreamHandle(handle)))

    def usable(self, real):
        documented(real.use, "use").bind(real)
        stream = types.SimpleNamespace(ptr=real.ptr)
        stream.use = lambda: setattr(self, "stream", stream)
        return stream

    def RawKernel(self, *args, **kwargs):
        real = cupy.RawKernel(*args, **kwargs)

        def call(*args, **kwargs):
            signature = documented(cupy.RawKernel.__call__, "__call__")
            stream = {"stream": kwargs.pop("stream")}
            self.launch(real, signature.bind(None, *args, **kwargs).arguments | stream)

        return call

    def launch(self, real, call):
        grid, block, args = call["grid"], call["block"], call["args"]
        assert (type(grid), block, type(args)) == (tuple, (THREADS,), tuple)
        # CuPy passes a NumPy array by value, from its data's address, if it has one element.
        assert all(type(argument) is np.ndarray and argument.size == 1 for argument in args)
        self.launches.append((self.device, call["stream"].ptr))
        kernel = next(k for k in self.kernels if source.specialised(k) == real.code)
        assert (real.name, real.options) == (source.symbol(kernel), source.OPTIONS)
        run_on_host(kernel, grid, call["shared_mem"], args)


@pytest.fixture
def gpu(monkeypatch):
    gpu = PretendGpu(current_stream=7)
    gpu.kernels = set()
    compiled = launcher._compiled.__wrapped__
    monkeypatch.setattr(launcher, "_cupy", lambda: gpu)
    monkeypatch.setattr(launcher, "capability", launcher.capability.__wrapped__)
    monkeypatch.setattr(launcher, "_compiled", lambda k: gpu.kernels.add(k) or compiled(k))
    monkeypatch.setattr(launcher, "_stream", launcher._stream.__wrapped__)
    monkeypatch.setattr(cupy_raw, "_plan", cupy_raw._plan.__wrapped__)
    return gpu


def on_second_device(stream):
    """The shipped backend, told that host arrays are on cuda:1."""

    def moved(direction):
        return lambda problem, inputs, outputs, context: direction(
            problem, inputs, outputs, context._replace(device=Device("cuda", 1), stream=stream)
        )

    directions = {"forward": moved(cupy_raw.forward), "backward": moved(cupy_raw.backward)}
    return installed(types.SimpleNamespace(**vars(cupy_raw) | directions))


@pytest.mark.parametrize(("stream", "used"), [(7, 7), (9, 9), (0, launcher.LEGACY_STREAM)])
def test_launches_use_the_arrays_device_and_the_callers_stream(gpu, stream, used):
    function, arguments = edge_cases()["phases, heads and groups"]
    with on_second_device(stream) as name:
        assert_matches_reference(function, **arguments, backend=name)
    assert set(gpu.launches) == {(1, used)}
    assert (gpu.device, gpu.stream.ptr) == (0, 7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cupy_13_takes_a_stream_its_own_way(gpu):
    del gpu.cuda.Stream.from_external
    with on_second_device(9) as name:
        pacx.adapting_kernel(np.ones((1, 1, 4)), 3, backend=name)
    assert gpu.launches == [(1, 9)]


def test_a_failed_launch_restores_the_device_and_the_stream(gpu):
    def fail(*args, **kwargs):
        raise RuntimeError("out of resources")

    gpu.launch = fail
    with on_second_device(9) as name, pytest.raises(RuntimeError, match="out of resources"):
        pacx.adapting_kernel(np.ones((1, 1, 4)), 3, backend=name)
    assert (gpu.device, gpu.stream.ptr) == (0, 7)


def test_what_is_replaced_exists_in_cupy():
    assert "represented by a string" in cupy.cuda.Device.compute_capability.__doc__
    assert {"__enter__", "__exit__"} <= vars(cupy.cuda.Device).keys()
    with pytest.raises(TypeError):
        documented(cupy.RawKernel.__call__, "__call__").bind(None, (1,), (1,), (), shared_bytes=0)
