"""Torch tensors with autograd."""

from __future__ import annotations

from typing import Any

import torch

from pacx.adapters.torch.tensors import Tensors
from pacx.problem import Array, Call


class _Pac(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call, ctx.names = call._replace(arrays={}), tuple(call.arrays)
        ctx.save_for_backward(*tensors)
        outputs = ADAPTER.run_forward(call)
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_y: torch.Tensor, *_: object) -> tuple[torch.Tensor | None, ...]:
        call = ctx.call._replace(arrays=dict(zip(ctx.names, ctx.saved_tensors, strict=True)))
        needed = zip(ctx.names, ctx.needs_input_grad[1:], strict=True)
        wanted = [name for name, need in needed if need and name != "mask"]
        gradients = ADAPTER.run_backward(call, grad_y, wanted)
        return None, *(gradients.get(name) for name in ctx.names)


class TorchAdapter(Tensors):
    def forward(self, call: Call) -> tuple[Array, ...]:
        outputs: tuple[Array, ...] = _Pac.apply(call, *call.arrays.values())  # type: ignore[no-untyped-call]
        return outputs


ADAPTER = TorchAdapter()
