"""The short path for a repeated call, which a small layer needs to keep up with PyTorch's own.

A first call is checked, and its tensors are read through DLPack. If none needed converting, a
later call with the same options, shapes, strides and dtypes differs in its addresses alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pacx.adapters.prepare import Prepared
from pacx.adapters.torch.tensors import TENSORS, dtype_name
from pacx.geometry import Shape
from pacx.kernels.contract import Buffer
from pacx.problem import Call

_MAX_REMEMBERED = 512


class _Slot(NamedTuple):
    """An operand without its memory."""

    name: str
    view: tuple[Shape, Shape, str]  # a Buffer's shape, strides and dtype
    dtype: torch.dtype
    device: torch.device


class _Launch(NamedTuple):
    prepared: Prepared
    inputs: list[_Slot]
    outputs: list[_Slot]

    def run(self, step: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = {
            name: torch.empty_strided(view[0], view[1], dtype=dtype, device=device)
            for name, view, dtype, device in self.outputs
        }
        prepared = self.prepared
        buffers = _buffers(self.inputs, tensors), _buffers(self.outputs, results)
        getattr(prepared.backend, step)(
            prepared.problem, *buffers, TENSORS.context(prepared.device)
        )
        return results


_remembered: dict[Hashable, _Launch] = {}


def forward(call: Call) -> tuple[Tensor, ...]:
    """`TENSORS.run_forward`, for tensors that have memory."""
    key = _key(call, call.arrays, None)
    if launch := _remembered.get(key):
        return tuple(launch.run("forward", call.arrays).values())
    outputs = TENSORS.run_forward(call)
    _remember(key, call, call.arrays, dict(zip(("y", "output_mask"), outputs, strict=False)))
    return outputs


def backward(call: Call, grad_y: Tensor, wanted: Sequence[str]) -> dict[str, Tensor]:
    """`TENSORS.run_backward`, for tensors that have memory."""
    inputs = {**call.arrays, "grad_y": grad_y}
    key = _key(call, inputs, tuple(wanted))
    if launch := _remembered.get(key):
        return launch.run("backward", inputs)
    gradients = TENSORS.run_backward(call, grad_y, wanted)
    _remember(key, call, inputs, gradients)
    return gradients


def _key(call: Call, inputs: Mapping[str, Tensor], wanted: tuple[str, ...] | None) -> Hashable:
    try:
        layouts = [
            (n, t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for n, t in inputs.items()
        ]
    except RuntimeError:  # a tensor with no strides, which the long path refuses
        return None
    return call.options, call.backend, wanted, *layouts


def _remember(
    key: Hashable, call: Call, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> None:
    prepared = TENSORS.prepare(call)
    problem, dtypes = prepared.problem, {**prepared.kernel_dtypes, "output_mask": "bool"}
    if not problem.batch or not outputs or ("output_mask" in outputs and not problem.has_divisor):
        return  # the backend did not make these outputs
    for name, tensor in (*inputs.items(), *outputs.items()):
        as_it_lies = name in prepared.strided or tensor.is_contiguous()
        if not as_it_lies or tensor.is_neg() or dtype_name(tensor.dtype) != dtypes[name]:
            return
    if len(_remembered) >= _MAX_REMEMBERED:
        _remembered.clear()
    _remembered[key] = _Launch(prepared, _slots(inputs), _slots(outputs))


def _slots(tensors: Mapping[str, Tensor]) -> list[_Slot]:
    return [_Slot(name, TENSORS.view(t)[1:4], t.dtype, t.device) for name, t in tensors.items()]


def _buffers(slots: list[_Slot], tensors: Mapping[str, Tensor]) -> dict[str, Buffer]:
    pairs = zip(slots, tensors.values(), strict=True)
    return {slot.name: Buffer(tensor.data_ptr(), *slot.view, tensor) for slot, tensor in pairs}
