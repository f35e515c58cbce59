"""What an adapter tells pacx about one framework, and how a call then reaches a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import NDArray

from pacx.adapters.prepare import Description, Prepared, prepare
from pacx.kernels.contract import Buffer, Context, Device
from pacx.spec.checks.arrays import check_dtypes, check_gradient
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array, Call

Layout = Literal["any", "contiguous", "channels_last"]


class Adapter(ABC):
    """How one framework takes a call. The caller has resolved `call.backend`."""

    kind: str  # as errors name it: "a NumPy array"

    @abstractmethod
    def describe(self, name: str, array: Array) -> Description:
        """The array's shape, dtype and device; an error if pacx cannot read it."""

    @abstractmethod
    def forward(self, call: Call) -> tuple[Array, ...]:
        """The result and, if asked for, the output mask, known to the framework's autograd."""

    @abstractmethod
    def backward(self, call: Call, grad_y: Array, names: Sequence[str]) -> dict[str, Array]:
        """The gradients of the named arrays."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """The values on the host, bfloat16 as float32. Only for callers who ask for a move."""

    @abstractmethod
    def from_numpy(self, values: NDArray[Any], dtype: str, device: Device) -> Array:
        """The values as this framework's array. Only for callers who ask for a move."""

    def prepare(self, call: Call) -> Prepared:
        """Checks the call's arrays and finds its backend."""
        described = [(name, self.describe(name, array)) for name, array in call.arrays.items()]
        return prepare(call.options, tuple(described), call.backend)

    def check_grad_y(self, prepared: Prepared, grad_y: Array) -> None:
        shape, dtype, device = self.describe("grad_y", grad_y)
        check_dtypes({"grad_y": dtype})
        check_gradient(prepared.problem, shape)
        if device != prepared.device:
            raise ValueError(f"grad_y is on {device}, expected {prepared.device} like the result")


class EagerAdapter(Adapter):
    """An adapter for a framework whose arrays have memory when the call is made."""

    @abstractmethod
    def convert(self, array: Array, dtype: str, layout: Layout) -> Array:
        """The array in this dtype and layout, aligned; itself if it already is."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: str, device: Device, layout: Layout) -> Array: ...

    @abstractmethod
    def full(self, shape: Shape, value: int, dtype: str, device: Device) -> Array: ...

    @abstractmethod
    def view(self, array: Array) -> Buffer:
        """The memory of an array from `convert` or `empty`, with no copy and no wait."""

    @abstractmethod
    def context(self, device: Device) -> Context: ...

    def layout(self, array: Array) -> Layout:
        """The layout that results and gradients made from this array should have."""
        return "contiguous"

    def forward(self, call: Call) -> tuple[Array, ...]:
        return self.run_forward(call)

    def backward(self, call: Call, grad_y: Array, names: Sequence[str]) -> dict[str, Array]:
        return self.run_backward(call, grad_y, names)

    def run_forward(self, call: Call) -> tuple[Array, ...]:
        """Launches forward, out of any autograd's sight."""
        prepared = self.prepare(call)
        problem, device = prepared.problem, prepared.device
        layout = self.layout(call.arrays["x"]) if "x" in call.arrays else "contiguous"
        y = self._output(prepared, "y", problem.result_shape, layout)
        outputs, masks = {"y": y}, []
        if call.options.return_mask and problem.has_divisor:
            masks = [self.empty(problem.output_mask_shape, "bool", device, "contiguous")]
            outputs["output_mask"] = masks[0]
        elif call.options.return_mask:
            masks = [self.full(problem.output_mask_shape, 1, "bool", device)]
        if problem.batch:
            inputs = self._inputs(prepared, call.arrays)
            prepared.backend.forward(problem, inputs, self._views(outputs), self.context(device))
        return self.convert(y, prepared.dtypes["y"], layout), *masks

    def run_backward(self, call: Call, grad_y: Array, names: Sequence[str]) -> dict[str, Array]:
        """Launches backward, out of any autograd's sight."""
        prepared = self.prepare(call)
        self.check_grad_y(prepared, grad_y)
        problem, device, dtypes = prepared.problem, prepared.device, prepared.dtypes
        if not problem.batch or not names:
            return {
                name: self.full(prepared.shapes[name], 0, dtypes[name], device) for name in names
            }
        layouts = {name: self.layout(call.arrays[name]) for name in names}
        gradients = {
            name: self._output(prepared, name, prepared.shapes[name], layouts[name])
            for name in names
        }
        inputs = self._inputs(prepared, {**call.arrays, "grad_y": grad_y})
        prepared.backend.backward(problem, inputs, self._views(gradients), self.context(device))
        return {name: self.convert(gradients[name], dtypes[name], layouts[name]) for name in names}

    def scratch(self, device: Device, shape: Shape, dtype: str) -> Buffer:
        return self.view(self.empty(shape, dtype, device, "contiguous"))

    def _inputs(self, prepared: Prepared, arrays: dict[str, Array]) -> dict[str, Buffer]:
        dtypes, strided = prepared.kernel_dtypes, prepared.strided
        return {
            name: self.view(
                self.convert(array, dtypes[name], "any" if name in strided else "contiguous")
            )
            for name, array in arrays.items()
        }

    def _output(self, prepared: Prepared, name: str, shape: Shape, layout: Layout) -> Array:
        layout = layout if name in prepared.strided else "contiguous"
        return self.empty(shape, prepared.kernel_dtypes[name], prepared.device, layout)

    def _views(self, arrays: dict[str, Array]) -> dict[str, Buffer]:
        return {name: self.view(array) for name, array in arrays.items()}
