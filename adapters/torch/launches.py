"""The short path for a repeated call, which a small layer needs to keep up with PyTorch's own.

A first call is checked, and its tensors are read through DLPack. If none needed converting, a
later call with the same options, shapes, strides and dtypes differs in its addresses alone.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pacx.adapters.prepare import Prepared
from pacx.adapters.torch.tensors import TENSORS, dtype_name
from pacx.kernels.contract import Buffer, Shortcut
from pacx.spec.geometry import Shape
from pacx.spec.problem import Call, Options

_MAX_REMEMBERED = 512

# All of a call but its tensors: options, backend, the operands' names and the wanted gradients'.
Form = tuple[Options, str | None, tuple[str, ...], tuple[str, ...] | None]


class _Slot(NamedTuple):
    """An operand without its memory."""

    name: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class _Launch(NamedTuple):
    prepared: Prepared
    inputs: list[_Slot]
    outputs: list[_Slot]
    shortcut: Shortcut | None


_remembered: dict[Hashable, _Launch] = {}


def forward(call: Call) -> tuple[Tensor, ...]:
    """`TENSORS.run_forward`, for tensors that have memory."""
    form = call.options, call.backend, tuple(call.arrays), None
    if found := repeat(form, call.arrays.values()):
        return tuple(found)
    outputs = TENSORS.run_forward(call)
    _remember(form, call, call.arrays, dict(zip(("y", "output_mask"), outputs, strict=False)))
    return outputs


def backward(call: Call, grad_y: Tensor, wanted: Sequence[str]) -> dict[str, Tensor]:
    """`TENSORS.run_backward`, for tensors that have memory."""
    form = call.options, call.backend, tuple(call.arrays), tuple(wanted)
    inputs = {**call.arrays, "grad_y": grad_y}
    if found := repeat(form, inputs.values()):
        return dict(zip(wanted, found, strict=True))
    gradients = TENSORS.run_backward(call, grad_y, wanted)
    _remember(form, call, inputs, gradients)
    return gradients


def repeat(form: Form, tensors: Collection[Tensor]) -> list[Tensor] | None:
    """The outputs, if such a call is remembered. In backward, the last tensor is `grad_y`."""
    launch = _remembered.get(_key(form, tensors))
    if launch is None:
        return None
    prepared, inputs, outputs, shortcut = launch
    results = []
    for _, shape, strides, dtype, device in outputs:
        results.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
    if shortcut:
        shortcut(map(Tensor.data_ptr, (*tensors, *results)))
    else:
        buffers = _buffers(inputs, tensors), _buffers(outputs, results)
        context = TENSORS.context(prepared.device)
        step = prepared.backend.backward if form[-1] else prepared.backend.forward
        step(prepared.problem, *buffers, context)
    return results


def _key(form: Form, tensors: Iterable[Tensor]) -> Hashable:
    key: list[Hashable] = [form]
    try:
        for t in tensors:
            key += t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.is_neg()
    except RuntimeError:  # a tensor with no strides, which the long path refuses
        return None
    return tuple(key)


def _remember(
    form: Form, call: Call, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> None:
    prepared = TENSORS.prepare(call)
    problem, dtypes = prepared.problem, {**prepared.kernel_dtypes, "output_mask": "bool"}
    if not problem.batch or not outputs or ("output_mask" in outputs and not problem.has_divisor):
        return  # the backend did not make these outputs
    for name, tensor in (*inputs.items(), *outputs.items()):
        as_it_lies = name in prepared.strided or tensor.is_contiguous()
        if not as_it_lies or tensor.is_neg() or dtype_name(tensor.dtype) != dtypes[name]:
            return
    slots, shortcut = (_slots(inputs), _slots(outputs)), None
    if find := getattr(prepared.backend, "shortcut", None):
        shortcut = find(problem, *map(_buffers, slots, (inputs.values(), outputs.values())))
    if len(_remembered) >= _MAX_REMEMBERED:
        _remembered.clear()
    _remembered[_key(form, inputs.values())] = _Launch(prepared, *slots, shortcut)


def _slots(tensors: Mapping[str, Tensor]) -> list[_Slot]:
    return [_Slot(name, *TENSORS.view(t)[1:3], t.dtype, t.device) for name, t in tensors.items()]


def _buffers(slots: list[_Slot], tensors: Iterable[Tensor]) -> dict[str, Buffer]:
    return {
        name: Buffer(tensor.data_ptr(), shape, strides, dtype_name(dtype), tensor)
        for (name, shape, strides, dtype, _), tensor in zip(slots, tensors, strict=True)
    }
