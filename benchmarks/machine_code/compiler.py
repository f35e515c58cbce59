"""NVRTC, with no GPU."""

from __future__ import annotations

import re
from importlib import metadata
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from benchmarks.cache import cached


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int
    spilled_bytes: int
    stack_bytes: int  # an array that could not stay in registers shows here
    static_shared_bytes: int
    log: str


def version() -> str:
    """NVRTC's, down to the patch if it came as a wheel."""
    _, major, minor = nvrtc.nvrtcVersion()
    try:
        return metadata.version("nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        return f"{major}.{minor}"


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


def _compile(text: str, options: tuple[str, ...]) -> tuple[str, bytes, str]:
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])

    def fetch(what: str) -> Any:
        data = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch("ProgramLog").decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC fails with {' '.join(options)}:\n{log}")
        return fetch("PTX").decode().rstrip("\0"), fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
