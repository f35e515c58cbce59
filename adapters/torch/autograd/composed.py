"""Keeps a forward-mode rule differentiable in forward mode.

PyTorch runs a Function's `jvp` with forward mode off, so in `jvp(jvp(f))` the outer derivative of
any ordinary operation in the rule is silently zero. It is on again inside another Function, so a
rule must be one Function from end to end, and so must that Function's own rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]


def apply_composed(function: Function, *tensors: Tensor) -> Tensors:
    """`function(*tensors)` as one Function. It must use no tensor but its arguments."""
    outputs: Tensors = _Composed.apply(function, *tensors)  # type: ignore[no-untyped-call]
    return outputs


def _pullback(
    function: Function, tensors: Sequence[Tensor], varied: Sequence[int]
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    def of_varied(*values: Tensor) -> Tensors:
        return function(
            *(dict(enumerate(tensors)) | dict(zip(varied, values, strict=True))).values()
        )

    outputs, pullback, *_ = torch.func.vjp(of_varied, *[tensors[index] for index in varied])
    return outputs, pullback


class _Composed(torch.autograd.Function):
    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> Tensors:
        # A Function's outputs must not be views, of its inputs or of each other.
        return tuple([output.clone() for output in function(*tensors)])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        varied = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        _, pullback = _pullback(ctx.function, tensors, varied)
        found = dict(zip(varied, pullback(cotangents), strict=True))
        return None, *map(found.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensors:
        function, saved = ctx.function, ctx.saved_tensors
        count = len(saved)
        varied = [index for index, tensor in enumerate(saved) if tensor.is_floating_point()]

        def push(*tensors: Tensor) -> Tensors:
            # A pullback is linear, and its own pullback pushes tangents forward.
            outputs, pullback = _pullback(function, tensors[:count], varied)
            transposed = torch.func.vjp(pullback, tuple(map(torch.zeros_like, outputs)))[1]
            pushed: Tensors = transposed(tensors[count:])[0]
            return pushed

        return apply_composed(push, *saved, *[tangents[index] for index in varied])

    @staticmethod
    def vmap(info: Any, dims: Any, function: Function, *tensors: Tensor) -> tuple[Tensors, int]:
        return apply_composed(torch.vmap(function, tuple(dims[1:])), *tensors), 0
