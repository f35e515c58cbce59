"""What this package needs of arrays beyond the array API standard."""

from __future__ import annotations

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat as compat
import numpy as np

from pacx.kernels.driver import entered
from pacx.spec.geometry import Shape
from pacx.spec.operands import FLOAT_DTYPES
from pacx.spec.problem import Array

_MOST_ARRAYS_JOINED = 8
_namespaces: dict[type, Any] = {}  # looking one up costs as much as a small array operation


def namespace(array: Array) -> Any:
    if type(array) not in _namespaces:
        _namespaces[type(array)] = compat.array_namespace(array)
    return _namespaces[type(array)]


def has_namespace(array: Array) -> bool:
    return (_is_tensor(array) or compat.is_array_api_obj(array)) and not isinstance(
        array, np.generic
    )


def is_lazy(array: Array) -> bool:
    return _is(array, "dask.array", "Array")


def is_tracer(array: Array) -> bool:
    """JAX's stand-in for an array, which has no device yet."""
    return _is(array, "jax.core", "Tracer")


def shape_of(array: Array) -> Shape:
    """Plain integers, also under `torch.jit.trace`, where sizes are tensors."""
    if not is_jit_traced(array):
        return tuple(array.shape)
    with warnings.catch_warnings():  # that the sizes are then constants, which `pinned` makes safe
        warnings.simplefilter("ignore", sys.modules["torch"].jit.TracerWarning)
        return tuple([int(size) for size in array.shape])


def pinned(array: Array) -> Array:
    """The array. A trace of it fails on another shape, which its slices would crop silently."""
    return array.expand(shape_of(array)) if is_jit_traced(array) else array


def is_jit_traced(array: Array) -> bool:
    return _is_tensor(array) and sys.modules["torch"].jit.is_tracing()


def is_compiled(array: Array) -> bool:
    return _is_tensor(array) and sys.modules["torch"].compiler.is_compiling()


def is_recorded(array: Array) -> bool:
    """Whether PyTorch is tracing, compiling or exporting what is done to it."""
    return is_jit_traced(array) or is_compiled(array)


def is_on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray) or (_is_tensor(array) and array.is_cpu)


def is_cupy(array: Array) -> bool:
    return _is(array, "cupy", "ndarray")


def is_cuda(array: Array) -> bool:
    return is_cupy(array) or (_is_tensor(array) and array.is_cuda)


def dtype_of(array: Array) -> str:
    return getattr(array.dtype, "name", None) or str(array.dtype).rpartition(".")[2]


def is_float(array: Array) -> bool:
    return dtype_of(array) in FLOAT_DTYPES


def cast(array: Array, dtype: str) -> Array:
    xp = namespace(array)
    return xp.astype(array, getattr(xp, dtype, dtype), copy=False)  # NumPy names no bfloat16


def widest_float(like: Array) -> str:
    """float64, unless JAX has it switched off."""
    xp = namespace(like)
    return str(xp.result_type(float).name) if _is(like, "jax", "Array") else "float64"


def contiguous(array: Array) -> Array:
    if _is_tensor(array):
        return array.contiguous()
    return getattr(namespace(array), "ascontiguousarray", lambda same: same)(array)


def planar(planes: Array) -> Array:
    """For many array operations in a row: on the host, channels-last planes double their time."""
    return contiguous(planes) if is_on_host(planes) else planes


def along(array: Array, axis: int, key: Any) -> Array:
    """Indexed on that one axis."""
    return array[(*[slice(None)] * axis, key, ...)]


def take(planes: Array, index: Array, axis: int) -> Array:
    if _is_tensor(planes):  # its index_select is slow along the last axis
        return along(planes, axis, index)
    return namespace(planes).take(planes, index, axis=axis)


def concat(arrays: list[Array], axis: int) -> Array:
    """For any number of arrays. Of more than eight, CuPy would copy a table from the host."""
    if len(arrays) > _MOST_ARRAYS_JOINED and is_cupy(arrays[0]):
        step = -(-len(arrays) // _MOST_ARRAYS_JOINED)
        arrays = [concat(arrays[i : i + step], axis) for i in range(0, len(arrays), step)]
    return arrays[0] if len(arrays) == 1 else namespace(arrays[0]).concat(arrays, axis=axis)


def sort(rows: Array) -> Array:
    """Along the last axis. ONNX has no translation of the `stable` that the standard passes."""
    if _is_tensor(rows):
        return rows.sort(-1).values
    return namespace(rows).sort(rows, axis=-1, stable=False)


def take_along(rows: Array, index: Array) -> Array:
    """`take_along_axis` on the last axis, in a form that ONNX has."""
    if _is_tensor(rows):
        return rows.gather(rows.ndim - 1, index.long())
    return namespace(rows).take_along_axis(rows, index, axis=rows.ndim - 1)


def on_device_of(array: Array) -> AbstractContextManager[Any]:
    """CuPy computes on its current device, which need not be the array's."""
    return entered(array.device.id) if is_cupy(array) else nullcontext()


def positions(span: slice, like: Array) -> Array:
    """The span's indices in 64 bits, from which to compute tables for `like`.

    They are made on its device, since a copy to there would block the host. JAX may have no such
    integers, and gets NumPy's, which it takes in without waiting.
    """
    xp, bounds = namespace(like), (span.start, span.stop, span.step or 1)
    if _is(like, "jax", "Array"):
        return np.arange(*bounds, dtype=np.int64)
    return xp.arange(*bounds, dtype=xp.int64, device=getattr(like, "device", None))


def table_for(like: Array, table: Array) -> Array:
    """A table that was computed from `positions`, as an array of `like`'s kind."""
    return namespace(like).asarray(table) if _is(like, "jax", "Array") else table


def clamp(array: Array, lowest: float, highest: float) -> Array:
    """Unlike array-api-compat's `clip`, this never indexes by a mask, which waits on a device."""
    if is_float(array):  # torch's ONNX exporter fails on bounds of mixed types
        lowest, highest = float(lowest), float(highest)
    # Inductor folds a clip of integers into its index arithmetic, and then fails on a division.
    if hasattr(array, "clip") and (is_float(array) or not is_compiled(array)):
        return array.clip(lowest, highest)
    xp = namespace(array)
    return xp.where(array < lowest, lowest, xp.where(array > highest, highest, array))


def between(array: Array, least: Array, greatest: Array) -> Array:
    """`clamp`, to bounds that are arrays."""
    xp = namespace(array)
    return xp.minimum(xp.maximum(array, least), greatest)


def mean_over(array: Array, axis: int) -> Array:
    """It keeps the axis. PyTorch exports `mean`, `any` and `all` in a form that opset 17 lacks."""
    if is_recorded(array):
        return array.sum(axis, keepdim=True) / shape_of(array)[axis]
    return namespace(array).mean(array, axis=axis, keepdims=True)


def any_over(flags: Array, axis: int) -> Array:
    if is_recorded(flags):
        return flags.sum(axis, keepdim=True) > 0
    return namespace(flags).any(flags, axis=axis, keepdims=True)


def all_over(flags: Array, axis: int) -> Array:
    if is_recorded(flags):
        return ~any_over(~flags, axis)
    return namespace(flags).all(flags, axis=axis, keepdims=True)


def peek_all(flags: Array) -> bool | None:
    """Whether all are true. None where looking would wait on a device or break a trace."""
    if _is_tensor(flags):
        if is_recorded(flags) or type(flags) is not sys.modules["torch"].Tensor or not flags.is_cpu:
            return None
        try:
            return bool(flags.all())
        except RuntimeError:  # vmap and make_fx show no values
            return None
    if _is(flags, "jax", "Array") and not is_tracer(flags):
        is_near = all(device.platform == "cpu" for device in flags.devices())
        return bool(flags.all()) if is_near else None
    return bool(flags.all()) if isinstance(flags, np.ndarray) else None


def overwrite(array: Array, keep: Array, value: Any) -> Array:
    """`where(keep, array, value)`, in the array's own memory if its kind allows that."""
    xp = namespace(array)
    if _is_tensor(array):
        return (array.masked_fill if is_recorded(array) else array.masked_fill_)(~keep, value)
    if hasattr(xp, "copyto"):
        xp.copyto(array, value, where=~keep)
        return array
    return xp.where(keep, array, value)


def _is_tensor(array: Array) -> bool:
    return _is(array, "torch", "Tensor")


def _is(array: Array, module: str, kind: str) -> bool:
    """As array-api-compat's own tests, whose caches make `torch.compile` warn."""
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))
