"""NVRTC, with no GPU. It is the pinned wheel's, whichever one CuPy and torch use."""

from __future__ import annotations

import ctypes
import re
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from benchmarks.cache import cached

WHEEL, LIBRARY = "nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12"


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int
    spilled_bytes: int
    stack_bytes: int  # an array that could not stay in registers shows here
    static_shared_bytes: int
    log: str


def version() -> str:
    return metadata.version(WHEEL)


def compile_text(text: str, options: tuple[str, ...], architecture: int) -> Compiled:
    options = (*options, f"-arch=sm_{architecture}", "--ptxas-options=-v")
    ptx, cubin, log = cached("cubin", (text, options, version()), lambda: _compile(text, options))

    def numbers(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, log)]

    return Compiled(
        ptx,
        cubin,
        registers=max(numbers(r"Used (\d+) registers")),
        spilled_bytes=max(numbers(r"(\d+) bytes spill")),
        stack_bytes=max(numbers(r"(\d+) bytes stack frame")),
        static_shared_bytes=sum(numbers(r"(\d+) bytes smem")),
        log=log,
    )


@cache
def _nvrtc() -> Any:
    return ctypes.CDLL(
        str(next(f for f in metadata.files(WHEEL) or () if f.name == LIBRARY).locate())
    )


def _compile(text: str, options: tuple[str, ...]) -> tuple[str, bytes, str]:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    try:
        words = (ctypes.c_char_p * len(options))(*[option.encode() for option in options])
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = fetch("ProgramLog").decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC fails with {' '.join(options)}:\n{log}")
        return fetch("PTX").decode().rstrip("\0"), fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
