"""Reads a DLPack capsule as a `Buffer`, with no copy and no synchronisation."""

from __future__ import annotations

import ctypes
import struct

from pacx.kernels.contract import Buffer
from pacx.spec.geometry import Shape

# DLTensor: data, device type and id, ndim, dtype code, bits and lanes, shape, strides, offset.
_TENSOR = struct.Struct("PiiiBBHPPQ")
_TensorBytes = ctypes.c_char * _TENSOR.size
_SIZES = [(struct.Struct(f"{rank}q").unpack, ctypes.c_int64 * rank) for rank in range(65)]
_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DTYPES = {
    (code, bits): f"{kind}{bits}" for code, kind in _CODES.items() for bits in (8, 16, 32, 64)
}
_DTYPES[6, 8] = "bool"

# A prototype of our own: other libraries set other types on the shared ctypes.pythonapi one.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view(capsule: object) -> Buffer:
    """The tensor in an unversioned capsule.

    The capsule is not consumed. It becomes the buffer's owner, so the producer's own destructor
    releases the memory when the buffer goes.
    """
    header = _TensorBytes.from_address(_capsule_pointer(capsule, b"dltensor"))
    data, _, _, rank, code, bits, _, sizes, steps, offset = _TENSOR.unpack(header)
    unpack, integers = _SIZES[rank]
    shape = unpack(integers.from_address(sizes)) if rank else ()
    strides = unpack(integers.from_address(steps)) if steps else contiguous_strides(shape)
    return Buffer(data + offset, shape, strides, _DTYPES[code, bits], capsule)


def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))
