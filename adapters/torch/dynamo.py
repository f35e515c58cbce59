"""Where Dynamo stops reading pacx. Only traced code imports this, since it loads the compiler.

Dynamo cannot follow a Function that has a `jvp`, and a bare operator has no forward-mode
derivative. So it records one opaque call, and the later stages trace through the Functions
inside, down to the registered operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pacx.adapters.torch import autograd
from pacx.spec.problem import Call, Numbers, Options


def forward(call: Call) -> tuple[Tensor, ...]:
    outputs: tuple[Tensor, ...] = pacx_forward(*_flatten(call))
    return outputs


def backward(call: Call, grad_y: Tensor, wanted: Sequence[str]) -> dict[str, Tensor]:
    return dict(zip(wanted, pacx_backward(grad_y, tuple(wanted), *_flatten(call)), strict=True))


def _flatten(call: Call) -> tuple[Any, ...]:
    """A graph holds only tensors, numbers, strings and plain tuples of them."""
    *options, numbers = call.options
    plain = tuple([(name, shape, values) for name, shape, values in numbers])
    return tuple(options), plain, call.backend, tuple(call.arrays), *call.arrays.values()


def _rebuild(options: Any, numbers: Any, backend: Any, names: Any, *tensors: Tensor) -> Call:
    fields = *_specialise(options), tuple([Numbers(*item) for item in _specialise(numbers)])
    return Call(Options._make(fields), dict(zip(names, tensors, strict=True)), backend)


def _specialise(value: Any) -> Any:
    """Kernels are built for their options, so a graph holds for one value of each."""
    if isinstance(value, (tuple, list)):
        return tuple([_specialise(item) for item in value])
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


def pacx_forward(*flat: Any) -> tuple[Tensor, ...]:
    return autograd.forward(_rebuild(*flat))


def pacx_backward(grad_y: Tensor, wanted: Sequence[str], *flat: Any) -> tuple[Tensor, ...]:
    found = autograd.backward(_rebuild(*flat), grad_y, tuple(wanted))
    return tuple([found[name] for name in wanted])


torch.compiler.allow_in_graph([pacx_forward, pacx_backward])  # type: ignore[no-untyped-call]
