"""What a backend is given, and what it must do. It knows buffers and no framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pacx.spec.geometry import Shape
from pacx.spec.problem import Problem

DeviceKind = Literal["cpu", "cuda"]

# The operands as large as a picture. The rest are always contiguous.
IMAGES = ("x", "guide", "kernel", "mask", "y", "grad_y")


class Device(NamedTuple):
    kind: DeviceKind
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.ordinal}"


CPU = Device("cpu")


class Buffer(NamedTuple):
    """A view of an array's memory, on the host or a device, aligned for its dtype."""

    address: int
    shape: Shape
    strides: Shape  # in elements; meaningless on an axis of size one
    dtype: str
    owner: object  # keeps the memory alive

    @classmethod
    def from_numpy(cls, array: NDArray[Any]) -> Buffer:
        size = array.itemsize
        strides = tuple([stride // size for stride in array.strides])
        return cls(array.ctypes.data, array.shape, strides, array.dtype.type.__name__, array)

    def to_numpy(self) -> NDArray[Any]:
        """The same memory as a NumPy array. For host buffers only."""
        return np.asarray(_HostView(self))


class _HostView:
    def __init__(self, buffer: Buffer) -> None:
        dtype = np.dtype(buffer.dtype)
        self.owner = buffer.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (buffer.address, False),
            "shape": buffer.shape,
            "strides": tuple(stride * dtype.itemsize for stride in buffer.strides),
            "typestr": dtype.str,
        }


Buffers = Mapping[str, Buffer]
Shortcut = Callable[[Iterable[int]], None]


class Context(NamedTuple):
    """Where and how to run, asked of the caller's framework once per call."""

    device: Device
    # Uninitialised contiguous scratch from the caller's allocator, valid while it is referenced.
    allocate: Callable[[Shape, str], Buffer]
    threads: int = 1
    has_openmp: bool = False  # the caller's framework runs on OpenMP threads, which may be used
    stream: int = 0  # the CUDA stream's handle
    allow_tf32: bool = False


class Backend(Protocol):
    """The kernels of one backend: usually a module.

    `inputs` holds the call's arrays under their names, in the shapes that the user gave. A guide,
    mask or kernel may have batch size 1, and a parameter one element for all. Parameters that
    came as plain numbers are in `problem.options.numbers` instead. No array is empty.

    Every buffer has the working dtype, float32 or float64, but for the boolean `output_mask`
    and, if `READS_HALF`, `x`, its gradient, `y` and `grad_y`, which share one dtype.
    Every buffer is C-contiguous, but for `IMAGES` and their gradients if `READS_STRIDES`.

    Outputs are dense, in some order of axes, and arrive uninitialised. Nothing is kept from
    forward for backward: recomputing the adapting kernel is cheaper than storing it.

    A backend may also have `shortcut(problem, inputs, outputs)`, which an adapter calls after a
    `forward` or `backward` with the same arguments. It returns None, or a `Shortcut` that does that
    call again on other memory, given only the addresses of the inputs and then of the outputs.
    """

    READS_HALF: bool
    READS_STRIDES: bool

    def forward(
        self, problem: Problem, inputs: Buffers, outputs: Buffers, context: Context
    ) -> None:
        """Fills `outputs["y"]`, which for adapting_kernel is K, and any `output_mask`."""

    def backward(
        self, problem: Problem, inputs: Buffers, gradients: Buffers, context: Context
    ) -> None:
        """Given `inputs["grad_y"]` too, fills the gradient of each input named in `gradients`."""
