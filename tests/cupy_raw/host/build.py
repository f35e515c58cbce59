"""Compiles kernels for the host with g++, into a cache that is keyed by all that went in.

Where NVRTC gets a plan's constants as macros, g++ gets variables of the same names, so that one
library serves every window, stride and tile. A tuned kernel sizes its registers by its constants,
and gets macros here too.
"""

import contextlib
import ctypes
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from pacx.kernels.cupy_raw.run import source

HERE = Path(__file__).parent
LANES = HERE.parents[1] / "lanes"
CACHE = Path(tempfile.gettempdir()) / f"pacx-host-kernels-{os.getuid()}"
COMMON = ("-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none")
GENERAL_FOLDERS = ("general", "general_cells", "support")
SANITIZERS = {
    "": ("-O1",),
    "address": ("-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    "thread": ("-O0", "-g1", "-fsanitize=thread"),
}

ENTRY = """
extern "C" const char* launch(const int* constants, int count, char* const* arguments,
                              const int* widths, Dimensions grid, int threads, int shared,
                              bool backwards) {{
  for (int i = 0; i < {count}; ++i) host_constants[i] = constants[i];
  return host::launch({name}, count, arguments, widths, grid, threads, shared, backwards);
}}
"""


class Dimensions(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint), ("z", ctypes.c_uint))


def _compile(text, options):
    if sys.platform != "linux":
        pytest.skip("the host runner needs GCC and its linker, on Linux")
    headers = [path.read_text() for path in sorted([*HERE.glob("*.h"), *LANES.glob("*.h")])]
    digest = hashlib.sha256(repr((text, options, headers)).encode()).hexdigest()[:24]
    library = CACHE / f"{digest}.so"
    if not library.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *COMMON, f"-I{HERE}", "-o", unfinished, "-x", "c++", "-", "-x", "none"]
        result = subprocess.run([*command, *options], input=text, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr
        unfinished.replace(library)
    return str(library)


@cache
def _threads(sanitizer):
    named = (f"-D{sanitizer.upper()}_SANITIZER",) if sanitizer else ()
    text = "".join((HERE / name).read_text() for name in ("threads.cpp", "fragments.cpp"))
    # The sanitizers would take the library's memcpy and memset for a kernel's own accesses.
    plain = ("-U_FORTIFY_SOURCE", "-fno-tree-loop-distribute-patterns")
    return _compile(text, ("-O3", "-march=native", "-ffp-contract=off", *plain, *named))


@contextlib.contextmanager
def barriers_filtered(keeps):
    """Within it, a barrier is left out unless `keeps(file, line)`. Nothing is compiled again."""
    install = ctypes.CDLL(_threads("")).filter_barriers
    signature = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_int)
    callback = signature(lambda file, line: keeps(file.decode(), line))
    install(callback)
    try:
        yield
    finally:
        install(None)


def entry(kernel, sanitizer="", fault=None):
    """The C function that runs the kernel. `fault` is an edit to its text: (old, new)."""
    if source.files()[f"{kernel.name}.cu"].parent.name in GENERAL_FOLDERS:
        kernel = kernel._replace(constants=_as_variables(kernel.constants))
    return _entry(kernel, sanitizer, fault)


def _as_variables(constants):
    variables = (f"host_constants[{i}]" for i in itertools.count())
    return tuple(
        (name, tuple(next(variables) for _ in n) if isinstance(n, tuple) else next(variables))
        for name, n in constants
    )


@cache
def _entry(kernel, sanitizer, fault):
    macros, count = [], 0
    for name, constant in kernel.constants:
        is_point = isinstance(constant, tuple)
        parts = [str(part).lower() for part in (constant if is_point else [constant])]
        value = f"(Point{{{', '.join(parts)}}})" if is_point else parts[0]
        macros.append(f"#define {name} {value}\n")
        count += len(parts)
    text = source.text(kernel.name)
    head = f'{source.type_definitions(kernel)}#include "cuda.h"\n{"".join(macros)}'
    program = (
        f"static int host_constants[{count + 1}];\n{head}{text.replace(*fault) if fault else text}"
        + ENTRY.format(name=kernel.name, count=count)
    )
    options = (*SANITIZERS[sanitizer], "-fno-gnu-unique", "-Wl,-Bsymbolic", _threads(sanitizer))
    function = ctypes.CDLL(_compile(program, options)).launch
    function.restype = ctypes.c_char_p
    return function


def preload(sanitizer):
    """The library that a process must start with to run kernels under this sanitizer."""
    name = {"address": "libasan.so", "thread": "libtsan.so"}[sanitizer]
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
