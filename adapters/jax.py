"""JAX arrays. The kernels run on XLA's own buffers, from a callback inside the computation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from pacx import kernels
from pacx.adapters import dlpack
from pacx.adapters.base import Adapter, Description, Memory, tf32_is_overridden
from pacx.adapters.launch import launch
from pacx.adapters.numpy import ADAPTER as NUMPY
from pacx.adapters.wide_guides import Precision, centered
from pacx.kernels.contract import CPU, Buffer, Context, Device, Layout
from pacx.kernels.driver import entered
from pacx.spec.checks.arrays import check_arrays, check_devices
from pacx.spec.geometry import Shape
from pacx.spec.operands import operand
from pacx.spec.problem import Array, Call, Options, Problem, Result

Arrays = dict[str, Array]
# The values of `jax_default_matmul_precision` at which XLA's own convolutions use TF32.
TF32_PRECISIONS = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


class JaxAdapter(Adapter):
    kind = "a JAX array"

    def describe(self, name: str, array: Array) -> Description:
        """A tracer has no device yet, and is said to be on the default one."""
        device = _default_device() if _is_traced(array) else _device_of(name, array)
        return Description(tuple(array.shape), array.dtype.name, device)

    def run(self, call: Call) -> tuple[Array, ...]:
        options, arrays = call
        _, results = _check(call)
        if not any(map(_is_traced, arrays.values())):
            devices = {name: _device_of(name, array) for name, array in arrays.items()}
            check_devices(devices)
            kernels.select(options.backend, next(iter(devices.values())), options.affinity)
        elif options.backend is not None:  # else the callback will see which device it is
            device = Device(kernels.BACKENDS[options.backend].device)
            kernels.select(options.backend, device, options.affinity)
        found = _run(options, self.allows_tf32(), arrays)
        return tuple([found[name] for name in results])

    def allows_tf32(self) -> bool:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        return precision in TF32_PRECISIONS and not tf32_is_overridden()

    def snapshot(self, array: Array) -> Array:
        return array  # it cannot change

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


def _dtypes(arrays: Arrays) -> dict[str, str]:
    return {name: array.dtype.name for name, array in arrays.items()}


def _check(call: Call) -> tuple[Problem, dict[str, Result]]:
    shapes, dtypes = {name: tuple(a.shape) for name, a in call.arrays.items()}, _dtypes(call.arrays)
    problem = check_arrays(call.options, shapes, dtypes)
    return problem, problem.results(shapes, dtypes)


def _reads_half(backend: str | None) -> bool:
    """While tracing the device is not known, so every backend that might run must read them."""
    defaults = [kernels.DEFAULTS[kind] for kind in ("cpu", _default_device().kind)]
    answers = []
    for name in [backend] if backend else defaults:
        with suppress(RuntimeError):  # if it comes to this one, the callback raises
            answers.append(kernels.load(name).READS_HALF)
    return all(answers)


@partial(jax.jit, static_argnums=(0, 1))
def _run(options: Options, allow_tf32: bool, arrays: Arrays) -> Arrays:
    problem, results = _check(Call(options, arrays))
    working, centers = Precision.of(problem, _dtypes(arrays))
    widest = jax.dtypes.canonicalize_dtype("float64").name
    working = widest if working == "float64" else working
    if centers:
        arrays = arrays | centered(jnp, arrays, widest, jax.lax.stop_gradient)
    dtypes = dict.fromkeys(arrays, working)
    is_half = "x" in arrays and arrays["x"].dtype.itemsize == 2 and working == "float32"
    if is_half and _reads_half(options.backend):
        dtypes["x"] = dtypes["grad_y"] = arrays["x"].dtype.name
    operands = {
        name: (array if operand(name).has_gradient else jax.lax.stop_gradient(array)).astype(
            dtypes[name]
        )
        for name, array in arrays.items()
    }
    step = _call_backend if "grad_y" in arrays else _differentiable
    found = step(options, allow_tf32, _varying_alike(operands))
    return {name: found[name].astype(dtype) for name, (_, dtype) in results.items()}


def _varying_axes(arrays: Arrays) -> frozenset[Any]:
    """The axes of a `shard_map` along which any of the arrays differs from device to device."""
    return reduce(
        frozenset.union, [jax.typeof(a).manual_axis_type.varying for a in arrays.values()]
    )


def _varying(array: Array, axes: frozenset[Any]) -> Array:
    missing = axes - _varying_axes({"array": array})
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def _varying_alike(arrays: Arrays) -> Arrays:
    """JAX then sums a replicated operand's gradient over the devices, as for its own operators."""
    axes = _varying_axes(arrays)
    return {name: _varying(array, axes) for name, array in arrays.items()}


def _call_backend(options: Options, allow_tf32: bool, arrays: Arrays) -> Arrays:
    problem, results = _check(Call(options, arrays))
    found = {}
    if not problem.batch:
        found = {name: jnp.zeros(*result) for name, result in results.items()}
    elif "output_mask" in results and not problem.has_divisor:
        found["output_mask"] = jnp.ones(*results["output_mask"])
        options = options._replace(return_mask=False)
    types = {n: jax.ShapeDtypeStruct(*r) for n, r in results.items() if n not in found}  # type: ignore[no-untyped-call]
    if types:
        callback: Callable[..., Arrays] = buffer_callback(
            partial(_launch, options, tuple(types), allow_tf32=allow_tf32),
            types,
            vmap_method="sequential",
        )
        found |= callback(arrays)
    return {name: _varying(array, _varying_axes(arrays)) for name, array in found.items()}


def _outputs_and_residuals(
    options: Options, allow_tf32: bool, primals: Mapping[str, CustomVJPPrimal]
) -> Any:
    arrays = {name: primal.value for name, primal in primals.items()}
    # Residuals must be arrays, but a dict's keys are structure: they carry the names.
    wanted = dict.fromkeys(name for name, primal in primals.items() if primal.perturbed)
    return _call_backend(options, allow_tf32, arrays), (arrays, wanted)


def _cotangents(options: Options, allow_tf32: bool, residuals: Any, given: Arrays) -> tuple[Arrays]:
    arrays, perturbed = residuals
    if isinstance(given["y"], SymbolicZero):
        return (dict.fromkeys(arrays),)
    wanted = tuple([name for name in perturbed if operand(name).has_gradient])
    backward = Call(options, arrays).backward(given["y"], wanted)
    found = _run(backward.options, allow_tf32, backward.arrays)
    return ({name: found.get(f"grad_{name}") for name in arrays},)


_differentiable = jax.custom_vjp(_call_backend, nondiff_argnums=(0, 1))
_differentiable.defvjp(_outputs_and_residuals, _cotangents, symbolic_zeros=True)


def _launch(
    options: Options,
    results: tuple[str, ...],
    execution: Any,
    outputs: Arrays,
    inputs: Arrays,
    allow_tf32: bool = False,
) -> None:
    """XLA calls this with its buffers, each time the computation runs."""
    device = dlpack.device_of("y", *outputs[results[0]].__dlpack_device__())
    views = {n: dlpack.read(n, buffer.__dlpack__())[0] for n, buffer in (inputs | outputs).items()}
    names = sorted(inputs, key=lambda name: name == "grad_y")
    call = Call(options._replace(channels_last=()), {name: views[name] for name in names})
    buffers = [views[name] for name in results]
    if device.kind == "cpu":
        launch(XlaBuffers(buffers, device), call)
    else:
        with entered(device.ordinal):
            launch(XlaBuffers(buffers, device, execution.stream, allow_tf32), call)


class XlaBuffers(Memory):
    """The memory of one callback. XLA has converted the inputs, and allocated the results."""

    def __init__(
        self, results: list[Buffer], device: Device, stream: int = 0, allow_tf32: bool = False
    ) -> None:
        self._results, self._device = iter(results), device
        self._stream, self._allow_tf32 = stream, allow_tf32

    def signature(self, array: Buffer) -> Hashable:
        return array.layout, self._device

    def describe(self, name: str, array: Buffer) -> Description:
        return Description(array.shape, array.dtype, self._device)

    def strides(self, array: Buffer) -> Shape:
        return array.strides

    def address(self, array: Buffer) -> int:
        return array.address

    def empty(self, layout: Layout, device: Device) -> Buffer:
        return next(self._results)

    def full(self, layout: Layout, value: int, device: Device) -> Buffer:
        raise AssertionError("constant results are made outside the callback")

    def convert(self, array: Buffer, layout: Layout, device: Device) -> Buffer:
        raise AssertionError("operands are converted outside the callback")

    def context(self, device: Device) -> Context:
        if device.kind == "cpu":
            return NUMPY.context(device)
        allocate = partial(_cuda_scratch, self._stream)
        return Context(device, allocate, stream=self._stream, allow_tf32=self._allow_tf32)


def _cuda_scratch(handle: int, shape: Shape, dtype: str) -> Buffer:
    """A callback cannot allocate from XLA, so scratch is CuPy's, ordered on XLA's stream."""
    import cupy

    from pacx.kernels.cupy_raw.run.launcher import cupy_stream

    current = cupy.cuda.get_current_stream()
    cupy_stream(handle).use()  # leaving a `with` would forget a stream that was chosen by `use`
    try:
        array = cupy.empty(shape, dtype)
    finally:
        current.use()
    return Layout.dense(shape, dtype).at(array.data.ptr, array)


ADAPTER = JaxAdapter()
