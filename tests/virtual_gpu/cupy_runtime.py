"""Turns CuPy's calls of the CUDA runtime to the stand-in driver, and changes no installed file.

The wheel links the runtime statically, and that runtime needs NVIDIA's private driver tables. But
all calls pass through one Cython module. The others take its functions from its `__pyx_capi__` when
they are imported, so this puts stand-ins there, and on the module, before CuPy is imported.
"""

import ctypes
import itertools
import re
import sys
from functools import partial

from cupy_backends.cuda.api import runtime

from tests.virtual_gpu import library

driver = library.loaded
DEVICE_ORDINAL = 9  # of CUpointer_attribute
NEED_NO_DRIVER = {"runtimeGetVersion", "_getCUDAMajorVersion", "_is_hip_environment"}


def check(status):
    if status:
        raise runtime.CUDARuntimeError(status)  # the codes in use mean the same in both APIs


def status_of(name, *arguments):
    words = [ctypes.c_int64(value) if isinstance(value, int) else value for value in arguments]
    return getattr(driver, name)(*words)


def call(name, *arguments):
    """As the runtime does, it first makes sure that the thread has a context."""
    set_device(driver.virtualGetDevice())
    check(status_of(name, *arguments))


def get(name, *arguments, kind=ctypes.c_int64, place=0, call=call):
    """What a function writes through its argument at `place`."""
    result = kind()
    call(name, *arguments[:place], ctypes.byref(result), *arguments[place:])
    return result.value


def ask(name, *arguments):
    """Like `get`, for questions that create no context."""
    return get(name, *arguments, kind=ctypes.c_int, call=lambda *all: check(status_of(*all)))


def set_device(ordinal):
    check(driver.virtualSetDevice(ordinal))


def pointer_attributes(pointer):
    ordinal = ctypes.c_int()
    if status_of("cuPointerGetAttribute", ctypes.byref(ordinal), DEVICE_ORDINAL, pointer):
        return runtime.PointerAttributes(-2, 0, pointer, runtime.memoryTypeUnregistered)
    return runtime.PointerAttributes(ordinal.value, pointer, 0, runtime.memoryTypeDevice)


def device_properties(device):
    keys = {"maxThreadsPerBlock": 1, "sharedMemPerBlock": 8, "warpSize": 10}
    keys |= {"multiProcessorCount": 16, "l2CacheSize": 38, "major": 75, "minor": 76}
    found = {name: ask("cuDeviceGetAttribute", key, device) for name, key in keys.items()}
    return found | {"name": b"Virtual GPU", "totalGlobalMem": get("cuMemGetInfo", SCRAP)}


SCRAP = ctypes.byref(ctypes.c_int64())
_queued, _keys = {}, itertools.count()


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _run_queued(key):
    _queued.pop(key)()


def launch_host_function(stream, function, argument):
    _queued[key := next(_keys)] = partial(function, argument)
    call("cuLaunchHostFunc", stream, _run_queued, key)


def copy(target, source, size, stream):
    call("cuMemcpyAsync", target, source, size, stream)


STAND_INS = {
    "check_status": check,
    "driverGetVersion": partial(ask, "cuDriverGetVersion"),
    "getDeviceCount": partial(ask, "cuDeviceGetCount"),
    "getDevice": driver.virtualGetDevice,
    "setDevice": set_device,
    "_ensure_context": lambda: set_device(driver.virtualGetDevice()),
    "deviceGetAttribute": partial(ask, "cuDeviceGetAttribute"),
    "getDeviceProperties": device_properties,
    "deviceCanAccessPeer": lambda device, peer: 0,
    "deviceSynchronize": partial(call, "cuCtxSynchronize"),
    "malloc": lambda size: get("cuMemAlloc", size) if size else 0,
    "free": lambda pointer: call("cuMemFree", pointer) if pointer else None,
    "hostAlloc": partial(get, "cuMemHostAlloc"),
    "freeHost": lambda pointer: check(status_of("cuMemFreeHost", pointer)),
    "memGetInfo": lambda: (get("cuMemGetInfo", SCRAP),) * 2,
    "memcpy": lambda target, source, size, kind: call("cuMemcpy", target, source, size),
    "memcpyAsync": lambda target, source, size, kind, stream: copy(target, source, size, stream),
    "memcpyPeer": lambda target, _, source, __, size: call("cuMemcpy", target, source, size),
    "memcpyPeerAsync": lambda target, _, source, __, size, stream: copy(
        target, source, size, stream
    ),
    "memset": partial(call, "cuMemsetD8"),
    "memsetAsync": partial(call, "cuMemsetD8Async"),
    "pointerGetAttributes": pointer_attributes,
    "pointerGetMemoryType": lambda pointer: pointer_attributes(pointer).type,
    "streamCreate": partial(get, "cuStreamCreate", 0),
    "streamCreateWithFlags": partial(get, "cuStreamCreate"),
    "streamCreateWithPriority": partial(get, "cuStreamCreateWithPriority"),
    "streamDestroy": lambda stream: check(status_of("cuStreamDestroy", stream)),
    "streamGetFlags": partial(get, "cuStreamGetFlags", place=1),
    "streamQuery": partial(status_of, "cuStreamQuery"),
    "streamSynchronize": partial(call, "cuStreamSynchronize"),
    "streamWaitEvent": lambda stream, event, flags=0: call("cuStreamWaitEvent", stream, event, 0),
    "streamBeginCapture": lambda stream, mode=0: call("cuStreamBeginCapture", stream, mode),
    "streamEndCapture": partial(get, "cuStreamEndCapture", place=1),
    "streamIsCapturing": lambda stream: bool(get("cuStreamIsCapturing", stream, place=1)),
    "launchHostFunc": launch_host_function,
    "eventCreate": partial(get, "cuEventCreate", 0),
    "eventCreateWithFlags": partial(get, "cuEventCreate"),
    "eventDestroy": lambda event: check(status_of("cuEventDestroy", event)),
    "eventRecord": partial(call, "cuEventRecord"),
    "eventQuery": partial(status_of, "cuEventQuery"),
    "eventSynchronize": partial(call, "cuEventSynchronize"),
    "eventElapsedTime": partial(get, "cuEventElapsedTime", kind=ctypes.c_float),
    "graphInstantiate": lambda graph: get("cuGraphInstantiateWithFlags", graph, 0),
    "graphUpload": lambda graph, stream: None,
    "graphLaunch": partial(call, "cuGraphLaunch"),
    "graphDestroy": lambda graph: check(status_of("cuGraphDestroy", graph)),
    "graphExecDestroy": lambda graph: check(status_of("cuGraphExecDestroy", graph)),
}
# Cython calls these with no bridge: the first is called very often, and the second gives a float.
DIRECT = {
    "getDevice": driver.virtualGetDevice,
    "eventElapsedTime": ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_int64)(
        STAND_INS["eventElapsedTime"]
    ),
}


def _c_function(owner, name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, owner))


_python = partial(_c_function, ctypes.pythonapi)
_capsule_name = _python("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_new_capsule = _python(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
_keep_forever = _python("Py_IncRef", None, ctypes.py_object)
_bridge = _c_function(
    driver, "virtualBridge", ctypes.c_void_p, ctypes.py_object, ctypes.c_bool, ctypes.c_long
)


def install():
    assert "cupy" not in sys.modules, "the virtual GPU must start before CuPy is imported"
    _keep_forever(dict(globals()))  # CuPy frees its memory while Python shuts down
    for name, capsule in list(runtime.__pyx_capi__.items()):
        signature = _capsule_name(capsule)
        if b"(" in signature and name not in NEED_NO_DRIVER:
            function = STAND_INS.get(name, partial(_refuse, name))
            address = DIRECT.get(name) or _bridged(name, function, signature.decode())
            _keep_forever(signature)
            runtime.__pyx_capi__[name] = _new_capsule(address, signature, None)
            if hasattr(runtime, name):
                setattr(runtime, name, function)


def _refuse(name, *arguments):
    raise NotImplementedError(f"the virtual GPU has no stand-in for CuPy's runtime.{name}")


def _bridged(name, function, signature):
    """A capsule's name is its C signature, such as `int (intptr_t, int __pyx_skip_dispatch)`."""
    result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    required = re.split(r"(?:, )?int __pyx_skip_dispatch|^void$", parameters)[0]
    decoders = [_decoder(kind) for kind in required.split(", ") if kind]

    def from_c(*words):
        return function(*[decode(word) for decode, word in zip(decoders, words, strict=False)])

    _keep_forever(from_c)
    on_error = -1 if result in ("int", "size_t") and name != "streamGetPriority" else 0
    return _bridge(from_c, result.endswith("*"), on_error)


def _decoder(kind):
    if kind == "PyObject *":
        return lambda word: ctypes.cast(word, ctypes.py_object).value
    narrow = {"int": ctypes.c_int, "unsigned int": ctypes.c_uint}.get(kind)
    return (lambda word: narrow(word).value) if narrow else int
