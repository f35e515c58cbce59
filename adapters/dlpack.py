"""Reads a DLPack capsule, versioned or not, as a `Buffer`: no copy and no synchronisation."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple

from pacx.kernels.contract import CPU, Buffer, Device, contiguous_strides

# DLTensor: data, device type and id, ndim, dtype code, bits and lanes, shape, strides, offset.
_TENSOR = struct.Struct("PiiiBBHPPQ")
_TensorBytes = ctypes.c_char * _TENSOR.size
_CODE_AT = struct.calcsize("Piii")
# A versioned capsule's tensor follows its version, context, deleter and flags.
_VERSIONED_HEAD = struct.calcsize("IIPPQ")
_MAJOR_VERSION = 1
_HOST, _CUDA, _PINNED_HOST, _MANAGED = 1, 2, 3, 13
_BFLOAT = 4
_CODES = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex"}

# Prototypes of our own: other libraries set other types on the shared ctypes.pythonapi ones.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Any, **options: int) -> object:
    """A versioned capsule if the producer makes those, since only they can be read-only."""
    try:
        return array.__dlpack__(max_version=(_MAJOR_VERSION, 0), **options)
    except (TypeError, NotImplementedError):
        return array.__dlpack__(**options)


def read(name: str, capsule: object) -> tuple[Buffer, Device]:
    """The tensor in a capsule.

    The capsule is not consumed. It becomes the buffer's owner, so the producer's own destructor
    releases the memory when the buffer goes.
    """
    header = _TENSOR.unpack(_TensorBytes.from_address(_tensor_address(name, capsule)))
    data, device_type, ordinal, rank, code, bits, lanes, sizes, steps, offset = header
    device = device_of(name, device_type, ordinal)
    dtype = "bool" if (code, bits) == (6, 8) else f"{_CODES.get(code)}{bits}"
    if lanes != 1 or bits < 8 or not (dtype == "bool" or code in _CODES):
        raise TypeError(
            f"{name} has DLPack's dtype code {code} with {bits} bits and {lanes} lanes, expected "
            "bool, an integer or a float"
        )
    integers = ctypes.c_int64 * rank
    shape = tuple(integers.from_address(sizes)) if rank else ()
    strides = tuple(integers.from_address(steps)) if steps and rank else contiguous_strides(shape)
    return Buffer(data + offset, shape, strides, dtype, capsule), device


def device_of(name: str, device_type: int, ordinal: int) -> Device:
    if device_type in (_HOST, _PINNED_HOST):
        return CPU
    if device_type in (_CUDA, _MANAGED):
        return Device("cuda", ordinal)
    raise ValueError(f"{name} is on DLPack's device type {device_type}, expected a cpu or cuda one")


class AsBfloat16(NamedTuple):
    """Exports 16-bit integers as bfloat16, which NumPy cannot export itself."""

    bits: Any

    def __dlpack__(self, **options: Any) -> object:
        capsule = self.bits.__dlpack__(**options)
        ctypes.c_uint8.from_address(_tensor_address("y", capsule) + _CODE_AT).value = _BFLOAT
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.bits.__dlpack_device__()


def _tensor_address(name: str, capsule: object) -> int:
    label = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if label not in (b"dltensor", b"dltensor_versioned"):
        raise TypeError(f"{name}.__dlpack__() gave {capsule!r}, expected an unused DLPack capsule")
    address: int = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        return address
    major = ctypes.c_uint32.from_address(address).value
    if major > _MAJOR_VERSION:
        raise TypeError(f"{name} has DLPack version {major}, expected at most {_MAJOR_VERSION}")
    return address + _VERSIONED_HEAD
