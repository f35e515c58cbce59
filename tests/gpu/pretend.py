"""A pytest plugin that stands in for two GPUs, so that the tests of this folder run on the host.

    PACX_TEST_BACKENDS=numba_cuda:cupy,numba_cuda:numba \
        python -m pytest -p tests.gpu.pretend tests/gpu -k "not huge"

Only the bottom is replaced: the driver's functions, and those of CuPy that reach the driver, each
held to the real one's signature. CuPy's arrays and all of numba-cuda above the driver are real: it
compiles and links each kernel, and flattens each launch's arguments. These must fit the PTX. The
kernel's Python then runs on the CPU. Device memory is host memory, and a stream is a thread.

It shows that pacx uses the libraries as they are. It cannot show what a GPU does.
"""

import bisect
import contextlib
import ctypes
import dis
import inspect
import itertools
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import cupy
import numba
import numpy as np
import pytest
from cuda.bindings import driver as bindings
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver as numba_driver

from pacx.kernels import driver
from pacx.kernels.contract import Buffer

CARDS = (driver.Card("Pretend A", (8, 9)), driver.Card("Pretend B", (8, 9)))
SUCCESS = bindings.CUresult.CUDA_SUCCESS
patch = pytest.MonkeyPatch()


class Current(threading.local):
    def __init__(self):
        self.devices = []  # the driver's stack of contexts
        self.streams = {}  # CuPy's, by device

    @property
    def device(self):
        return self.devices[-1] if self.devices else 0


current = Current()
blocks = []  # (address, device, memory), in order; never freed, since streams run late
streams = {}
handles = itertools.count(1000)


def allocate(size):
    memory = np.full(size, 0xFF, np.uint8)  # NaN in every float dtype
    bisect.insort(blocks, (memory.ctypes.data, current.device, memory), key=lambda b: b[0])
    return memory.ctypes.data


def device_of(address):
    start, device, memory = blocks[bisect.bisect(blocks, address, key=lambda b: b[0]) - 1]
    return device if start <= address < start + memory.size else None


def host_view(address, shape, strides, dtype):
    steps = tuple(stride // np.dtype(dtype).itemsize for stride in strides)
    return Buffer(address, tuple(shape), steps, str(dtype), None).to_numpy().view(dtype)


class Stream:
    """With CuPy's methods. The null stream works at once, and waits for no other."""

    def __init__(self, non_blocking=False, null=False):
        self.ptr, self.device = 0 if null else next(handles), current.device
        self.worker, self.pending, self.captured = ThreadPoolExecutor(1), [], None
        streams[self.ptr] = self

    def submit(self, work):
        assert not self.ptr or self.device == current.device, "a stream of another device"
        if self.captured is not None:
            self.captured.append(work)
        elif self.ptr:
            self.pending.append(self.worker.submit(work))
        else:
            work()

    def synchronize(self):
        assert self.captured is None, "a wait during capture"
        for work in list(self.pending):
            work.result()

    def launch_host_func(self, callback, arg):
        self.submit(partial(callback, arg))

    def begin_capture(self, mode=None):
        self.captured = []

    def end_capture(self):
        works, self.captured = self.captured, None
        return types.SimpleNamespace(launch=lambda stream: [stream.submit(w) for w in works])

    def __enter__(self):
        current.streams[self.device] = self
        return self

    def __exit__(self, *error):
        del current.streams[self.device]


def synchronize_all():
    for stream in list(streams.values()):
        stream.synchronize()


def replace(owner, name, stand_in):
    """Calls must suit the real function's signature, which Cython may keep in the docstring."""
    real = getattr(owner, name)
    try:
        signature = inspect.signature(real)
    except ValueError:
        listed = re.search(r"\((.*)\)", real.__doc__.splitlines()[0])[1]
        untyped = re.sub(r"(^|, )\w+ (?=\w)", r"\1", listed)
        signature = inspect.signature(eval(f"lambda {untyped}: None"))

    def checked(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    patch.setattr(owner, name, checked)


def pretend_driver():
    events = {}

    def move(target, source, size, stream=0):
        streams[int(stream)].submit(lambda: ctypes.memmove(int(target), int(source), size))

    def move_and_wait(target, source, size, stream=0):
        move(target, source, size, stream)
        streams[int(stream)].synchronize()

    def record(event, stream):
        events[event] = threading.Event()
        streams[int(stream)].submit(events[event].set)

    functions = {
        "cuDeviceGetCount": lambda: len(CARDS),
        "cuCtxGetCurrent": lambda: bindings.CUcontext(current.device + 1 if current.devices else 0),
        "cuCtxGetDevice": lambda: current.device,
        "cuCtxPushCurrent": lambda context: current.devices.append(int(context) - 1),
        "cuCtxPopCurrent": lambda: bindings.CUcontext(current.devices.pop() + 1),
        "cuCtxSynchronize": synchronize_all,
        "cuMemAlloc": lambda size: bindings.CUdeviceptr(allocate(size)),
        "cuMemFree": lambda pointer: synchronize_all(),
        "cuMemcpyHtoD": move,
        "cuMemcpyDtoH": move,
        "cuMemcpyDtoHAsync": move_and_wait,
        "cuEventCreate": lambda flags: bindings.CUevent(next(handles)),
        "cuEventRecord": record,
        "cuStreamWaitEvent": lambda stream, event, flags: streams[stream].submit(
            events[event].wait
        ),
        "cuEventDestroy": lambda event: None,
    }
    for name, function in functions.items():
        replace(bindings, name, lambda *args, function=function: (SUCCESS, function(*args)))
    replace(bindings, "cuMemGetInfo", lambda: (SUCCESS, 2**36, 2**36))

    def pointer_attribute(attribute, address):
        assert attribute.name == "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"
        if device_of(address) is None:
            return bindings.CUresult.CUDA_ERROR_INVALID_VALUE, None
        return SUCCESS, device_of(address)

    replace(bindings, "cuPointerGetAttribute", pointer_attribute)
    replace(cupy.cuda.runtime, "memcpyAsync", lambda a, b, n, kind, stream: move(a, b, n, stream))
    patch.setattr(driver, "probe", lambda: driver.Driver((12, 9), CARDS))


def pretend_cupy():
    @contextlib.contextmanager
    def device(ordinal):
        current.devices.append(ordinal)
        try:
            yield
        finally:
            current.devices.pop()

    def current_stream(device_id=-1):
        return current.streams.get(current.device if device_id < 0 else device_id, streams[0])

    def malloc(size):
        memory = cupy.cuda.UnownedMemory(allocate(size + 1), size, None, current.device)
        return cupy.cuda.MemoryPointer(memory, 0)

    def on_host(array):
        assert array.data.device_id == current.device, "an array of another device"
        return host_view(array.data.ptr, array.shape, array.strides, array.dtype)

    def filled(values, dtype):
        result = cupy.empty(values.shape, dtype)
        current_stream().submit(partial(np.copyto, on_host(result), values, "unsafe"))
        return result

    def asnumpy(array):
        current_stream().synchronize()
        return on_host(array).copy()

    cupy.cuda.set_allocator(malloc)
    replace(cupy.cuda.runtime, "getDevice", lambda: current.device)
    replace(cupy.cuda.runtime, "deviceSynchronize", synchronize_all)
    replace(cupy.cuda, "Device", device)
    replace(cupy.cuda, "Stream", Stream)
    replace(cupy.cuda, "get_current_stream", current_stream)
    replace(cupy.cuda, "MemoryPool", lambda: types.SimpleNamespace(malloc=malloc))
    replace(cupy, "full", lambda shape, value, dtype: filled(np.full(shape, value), dtype))
    replace(cupy, "asarray", lambda values: filled(values.copy(), values.dtype))
    replace(cupy, "asnumpy", asnumpy)
    replace(cupy.ndarray, "astype", lambda self, dtype, order: filled(on_host(self), dtype))


@cache
def on_cpu(function, compiled):
    """A `cuda.jit` function as one CPU thread that owns all the work."""
    if function.__name__ == "owned":
        return range
    source = function.py_func
    used = {op.argval for op in dis.get_instructions(source) if op.opname == "LOAD_GLOBAL"}
    callees = {
        name: on_cpu(value, compiled)
        for name, value in source.__globals__.items()
        if name in used and isinstance(value, dispatcher.CUDADispatcher)
    }
    plain = types.FunctionType(source.__code__, source.__globals__ | callees)
    return numba.njit(error_model="numpy", nogil=True, _nrt=False)(plain) if compiled else plain


def unflatten(kind, values):
    """The inverse of what numba-cuda does to an argument."""
    if isinstance(kind, numba.types.Array):
        _, _, _, _, address, *sizes = itertools.islice(values, 5 + 2 * kind.ndim)
        assert device_of(address) == current.device, "memory of another device"
        dtype = np.dtype(str(kind.dtype))
        return host_view(address, sizes[: kind.ndim], sizes[kind.ndim :], dtype)
    if isinstance(kind, numba.types.BaseTuple):
        items = [unflatten(item, values) for item in kind]
        return kind.instance_class(*items) if hasattr(kind, "fields") else tuple(items)
    value = next(values)
    return np.dtype(str(kind)).type(getattr(value, "value", value))


def width(argument):
    """In bits, as cuda.core passes it."""
    return {bool: 8, int: 64}.get(type(argument)) or 8 * ctypes.sizeof(argument)


def pretend_numba():
    class Device(numba_driver.Device):
        def __init__(self, ordinal):
            self.id, (self.name, self.compute_capability) = ordinal, CARDS[ordinal]
            self.primary_context = numba_driver.Context(self, bindings.CUcontext(ordinal + 1))

    @cache
    def link(library):
        library.get_cubin()
        return types.SimpleNamespace(kernel=library, module=types.SimpleNamespace(initialized=True))

    def bind(kernel):
        library = link(kernel.library).kernel
        entry = re.search(r"\.entry [^(]*\(([^)]*)\)", library.get_asm_str())[1]
        widths = [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        loaded[library] = kernel, widths

    def launch(stream, config, library, *flat):
        kernel, widths = loaded[library]
        assert [width(argument) for argument in flat] == widths
        assert 1 <= config.grid[0] < 2**31
        assert config.block[0] <= 1024
        values = iter(flat)
        arguments = tuple(unflatten(kind, values) for kind in kernel.argument_types)
        streams[int(stream.handle)].submit(partial(runner(kernel), *arguments))

    @cache
    def runner(kernel):
        function = kernel.py_func.__globals__[kernel.py_func.__name__]
        if "float16" in str(kernel.argument_types):  # which Numba lacks on the CPU
            return on_cpu(function, False)
        return on_cpu(function, True).compile(kernel.argument_types)

    loaded = {}
    patch.setattr(numba_driver.driver, "initialization_error", None)
    patch.setattr(numba_driver, "_logger", numba_driver.make_logger(), raising=False)
    patch.setattr(numba_driver, "Device", Device)
    patch.setattr(codegen.CUDACodeLibrary, "get_cufunc", link)
    patch.setattr(dispatcher._Kernel, "bind", bind)
    replace(dispatcher, "launch", launch)


def install():
    Stream(null=True)
    pretend_driver()
    pretend_cupy()
    pretend_numba()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    install()
