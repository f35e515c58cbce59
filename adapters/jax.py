"""JAX arrays. The kernels run on XLA's own buffers, from a callback inside the computation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from pacx import kernels
from pacx.adapters import dlpack
from pacx.adapters.base import Adapter
from pacx.adapters.numpy import ADAPTER as NUMPY
from pacx.adapters.prepare import Description, Prepared, prepare
from pacx.kernels.contract import CPU, Buffer, Context, Device
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array, Call, Problem

_DLPACK_CUDA = 2


class _Launch(NamedTuple):
    """The static part of a call, on which `jax.jit` caches."""

    problem: Problem
    backend: str | None
    names: tuple[str, ...]


class JaxAdapter(Adapter):
    kind = "a JAX array"

    def describe(self, name: str, array: Array) -> Description:
        device = _default_device() if _is_traced(array) else _device_of(name, array)
        return tuple(array.shape), array.dtype.name, device

    def prepare(self, call: Call) -> Prepared:
        if not any(_is_traced(array) for array in call.arrays.values()):
            return super().prepare(call)
        # A tracer has no device yet. The callback will see the real one.
        device = Device(kernels.BACKENDS[call.backend].device) if call.backend else None
        described = [
            (name, (tuple(array.shape), array.dtype.name, device or _default_device()))
            for name, array in call.arrays.items()
        ]
        return prepare(call.options, tuple(described), call.backend)

    def forward(self, call: Call) -> tuple[Array, ...]:
        prepared = self.prepare(call)
        launch = _Launch(prepared.problem, call.backend, tuple(call.arrays))
        outputs: tuple[Array, ...] = _forward(launch, prepared.dtypes["y"], *call.arrays.values())
        return outputs

    def backward(self, call: Call, grad_y: Array, names: Sequence[str]) -> dict[str, Array]:
        prepared = self.prepare(call)
        if any(_is_traced(array) for array in (grad_y, *call.arrays.values())):
            prepared = prepared._replace(device=self.describe("grad_y", grad_y)[2])
        self.check_grad_y(prepared, grad_y)
        launch = _Launch(prepared.problem, call.backend, tuple(call.arrays))
        arrays = _in_working_dtype(prepared.dtypes["y"], (grad_y, *call.arrays.values()))
        gradients = _backward(launch, tuple(names), *arrays)
        return {name: gradients[name].astype(prepared.dtypes[name]) for name in names}

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return NUMPY.to_numpy(np.asarray(array))

    def from_numpy(self, values: NDArray[Any], dtype: str, device: Device) -> Array:
        native = values.astype(jnp.dtype(dtype))
        return jax.device_put(native, jax.local_devices(backend=device.kind)[device.ordinal])


def _is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


def _default_device() -> Device:
    return CPU if jax.default_backend() == "cpu" else Device("cuda")


def _device_of(name: str, array: Array) -> Device:
    device, *others = array.devices()
    if others or device.platform not in ("cpu", "gpu"):
        raise ValueError(f"{name} is on {array.devices()}, expected one cpu or cuda device")
    return CPU if device.platform == "cpu" else Device("cuda", device.local_hardware_id)


def _in_working_dtype(result_dtype: str, arrays: Sequence[Array]) -> list[Array]:
    # Half types are widened here: which backend will run is not known while tracing.
    working = "float64" if result_dtype == "float64" else "float32"
    return [array.astype(working) for array in arrays]


@partial(jax.jit, static_argnums=(0, 1))
def _forward(launch: _Launch, dtype: str, *arrays: Array) -> tuple[Array, ...]:
    operands = [
        jax.lax.stop_gradient(array) if name == "mask" else array
        for name, array in zip(launch.names, _in_working_dtype(dtype, arrays), strict=True)
    ]
    outputs = _differentiable(launch, *operands)
    y = outputs["y"].astype(dtype)
    if not launch.problem.options.return_mask:
        return (y,)
    return y, outputs.get("output_mask", jnp.ones(launch.problem.output_mask_shape, bool))


def _outputs(launch: _Launch, *arrays: Array) -> dict[str, Array]:
    problem = launch.problem
    outputs = {"y": (problem.result_shape, arrays[0].dtype)}
    if problem.options.return_mask and problem.has_divisor:
        outputs["output_mask"] = (problem.output_mask_shape, bool)
    return _call_backend("forward", launch, dict(zip(launch.names, arrays, strict=True)), outputs)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(
    launch: _Launch, wanted: tuple[str, ...], grad_y: Array, *arrays: Array
) -> dict[str, Array]:
    inputs = dict(zip(launch.names, arrays, strict=True), grad_y=grad_y)
    outputs = {name: (inputs[name].shape, grad_y.dtype) for name in wanted}
    return _call_backend("backward", launch, inputs, outputs)


def _outputs_and_residuals(launch: _Launch, *primals: CustomVJPPrimal) -> tuple[Any, Any]:
    arrays = [primal.value for primal in primals]
    # Residuals must be arrays, but a dict's keys are structure: they carry the names.
    wanted = dict.fromkeys(n for n, p in zip(launch.names, primals, strict=True) if p.perturbed)
    return _outputs(launch, *arrays), (arrays, wanted)


def _cotangents(launch: _Launch, residuals: Any, given: dict[str, Array]) -> tuple[Array, ...]:
    arrays, wanted = residuals
    if isinstance(given["y"], SymbolicZero):
        return (None,) * len(arrays)
    names = tuple([name for name in wanted if name != "mask"])
    gradients = _backward(launch, names, given["y"], *arrays)
    return tuple([gradients.get(name) for name in launch.names])


_differentiable = jax.custom_vjp(_outputs, nondiff_argnums=(0,))
_differentiable.defvjp(_outputs_and_residuals, _cotangents, symbolic_zeros=True)


def _call_backend(
    direction: str, launch: _Launch, inputs: dict[str, Array], outputs: dict[str, tuple[Shape, Any]]
) -> dict[str, Array]:
    if not launch.problem.batch or not outputs:
        return {name: jnp.zeros(*output) for name, output in outputs.items()}
    types = {name: jax.ShapeDtypeStruct(*output) for name, output in outputs.items()}  # type: ignore[no-untyped-call]
    callback = partial(_run_kernels, direction, launch)
    call: Callable[..., dict[str, Array]] = buffer_callback(
        callback, types, vmap_method="sequential"
    )
    return call(inputs)


def _run_kernels(
    direction: str, launch: _Launch, execution: Any, outputs: dict[str, Any], inputs: dict[str, Any]
) -> None:
    """XLA calls this with its buffers, each time the computation runs."""
    kind, ordinal = next(iter(outputs.values())).__dlpack_device__()
    if kind == _DLPACK_CUDA:
        device, stream = Device("cuda", ordinal), execution.stream
        context = Context(device, partial(_cuda_scratch, device, stream), stream=stream)
    else:
        context = NUMPY.context(CPU)
    run = getattr(kernels.select(launch.backend, context.device), direction)
    run(launch.problem, _views(inputs), _views(outputs), context)


def _views(buffers: dict[str, Any]) -> dict[str, Buffer]:
    return {name: dlpack.view(buffer.__dlpack__()) for name, buffer in buffers.items()}


class _XlaStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _cuda_scratch(device: Device, handle: int, shape: Shape, dtype: str) -> Buffer:
    """A callback cannot allocate from XLA, so scratch is CuPy's, ordered on XLA's stream."""
    import cupy

    with cupy.cuda.Device(device.ordinal):
        if hasattr(cupy.cuda.Stream, "from_external"):
            stream = cupy.cuda.Stream.from_external(_XlaStream(handle))
        else:
            stream = cupy.cuda.ExternalStream(handle)
        with stream:
            array = cupy.empty(shape, dtype)
    return Buffer(array.data.ptr, shape, dlpack.contiguous_strides(shape), dtype, array)


ADAPTER = JaxAdapter()
