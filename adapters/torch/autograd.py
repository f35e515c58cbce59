"""Derivatives of every order, in reverse and forward mode, and under `torch.func`.

Results and first gradients are one launch each. All else follows from `tangent`, the derivative
of the result along given directions, which is itself differentiable.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import Tensor

from pacx.adapters.torch import batching, launches, ops
from pacx.adapters.torch.composed import apply_composed
from pacx.adapters.torch.tangents import tangent
from pacx.spec.problem import Call, Options

Tensors = tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]
Method = TypeVar("Method", bound=Callable[..., Any])


def forward(call: Call) -> Tensors:
    """The result and any output mask, differentiable in every way."""
    tensors = call.arrays.values()
    outputs: Tensors
    if not ops.are_plain(tensors):
        outputs = _Forward.apply(_Form.of(call), *tensors)  # type: ignore[no-untyped-call]
    elif _needs_graph(tensors):
        outputs = _PlainForward.apply(call, *tensors)  # type: ignore[no-untyped-call]
    else:
        outputs = launches.forward(call)
    return outputs


def backward(call: Call, grad_y: Tensor, wanted: Sequence[str]) -> dict[str, Tensor]:
    """The gradients of the wanted operands, differentiable in every way."""
    tensors = (grad_y, *call.arrays.values())
    if not _needs_graph(tensors) and ops.are_plain(tensors):
        return launches.backward(call, grad_y, wanted)
    found = _Backward.apply(_Form.of(call, wanted), *tensors)  # type: ignore[no-untyped-call]
    return dict(zip(wanted, found, strict=True))


def _needs_graph(tensors: Collection[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


@dataclass(slots=True)
class _Form:
    """A call without its tensors. It is no tuple, which torch.func would take apart."""

    options: Options
    names: tuple[str, ...]
    backend: str | None
    wanted: Sequence[str]

    @classmethod
    def of(cls, call: Call, wanted: Sequence[str] = ()) -> _Form:
        return cls(call.options, tuple(call.arrays), call.backend, wanted)

    def call(self, tensors: Iterable[Tensor]) -> Call:
        return Call(self.options, dict(zip(self.names, tensors, strict=True)), self.backend)


def _with_signature(method: Method) -> Method:
    """Spares `Function.apply` from working out the signature again on every call."""
    method.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return method


def _save(ctx: Any, form: _Form, tensors: Sequence[Tensor]) -> None:
    ctx.form = form
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


@cache
def _needed(names: tuple[str, ...], flags: tuple[bool, ...]) -> tuple[str, ...]:
    """From `needs_input_grad`, whose first flag is for the argument that is no tensor."""
    return tuple([name for name in compress(names, flags[1:]) if name != "mask"])


def _given(names: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    named = zip(names, tensors, strict=True)
    return {name: tensor for name, tensor in named if tensor is not None and name != "mask"}


class _Forward(torch.autograd.Function):
    @staticmethod
    @_with_signature
    def forward(*inputs: Any) -> Tensors:
        return ops.forward(inputs[0].call(inputs[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:])
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, *_: Any) -> Gradients:
        found = _pull_forward(ctx, ctx.form.names, grad_y)
        return None, *map(found.get, ctx.form.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Gradients:
        form: _Form = ctx.form
        directions, count = _given(form.names, tangents), len(form.names)

        def push(*tensors: Tensor) -> Tensors:
            along = dict(zip(directions, tensors[count:], strict=True))
            return (tangent(forward, form.call(tensors[:count]), along),)

        (pushed,) = apply_composed(push, *ctx.saved_tensors, *directions.values())
        return (pushed, None) if form.options.return_mask else (pushed,)

    @staticmethod
    def vmap(info: Any, dims: Any, form: _Form, *tensors: Tensor) -> tuple[Tensors, int]:
        mapped = dict(zip(form.names, dims[1:], strict=True))
        return batching.map_forward(forward, form.call(tensors), mapped, info.batch_size), 0


class _PlainForward(torch.autograd.Function):
    """`_Forward` for reverse mode alone. Without `setup_context`, it is much cheaper to apply."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> Tensors:
        ctx.form = _Form.of(call)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return launches.forward(call)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, *_: Any) -> Gradients:
        form: _Form = ctx.form
        wanted = _needed(form.names, ctx.needs_input_grad)
        if grad_y is None or not wanted:
            return (None,) * (1 + len(form.names))
        tensors, found = (*ctx.saved_tensors, grad_y), None
        if not _needs_graph(tensors) and ops.are_plain(tensors):
            found = launches.repeat((form.options, form.backend, form.names, wanted), tensors)
        if found and len(found) == len(form.names):
            return None, *found
        if found:
            return None, *map(dict(zip(wanted, found, strict=True)).get, form.names)
        return None, *map(backward(form.call(tensors[:-1]), grad_y, wanted).get, form.names)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(form: _Form, grad_y: Tensor, *tensors: Tensor) -> Tensors:
        found = ops.backward(form.call(tensors), grad_y, form.wanted)
        return tuple([found[name] for name in form.wanted])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        names = ("grad_y", *ctx.form.names)
        found = _pull_backward(ctx, names, _given(ctx.form.wanted, cotangents))
        return None, *map(found.get, names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensors:
        form: _Form = ctx.form
        directions, count = _given(("grad_y", *form.names), tangents), len(form.names)

        def push(grad_y: Tensor, *tensors: Tensor) -> Tensors:
            call = form.call(tensors[:count])
            along = dict(zip(directions, tensors[count:], strict=True))
            change = along.pop("grad_y", None)
            # A Hessian is symmetric, so its product with a tangent is that with a cotangent.
            found = _second_derivatives(call, grad_y, along, form.wanted)
            if change is None:
                return tuple([found[name] for name in form.wanted])
            linear = backward(call, change, form.wanted)
            return tuple([found[name] + linear[name] for name in form.wanted])

        return apply_composed(push, *ctx.saved_tensors, *directions.values())

    @staticmethod
    def vmap(
        info: Any, dims: Any, form: _Form, grad_y: Tensor, *tensors: Tensor
    ) -> tuple[Tensors, int]:
        mapped = dict(zip(("grad_y", *form.names), dims[1:], strict=True))
        call, size = form.call(tensors), info.batch_size
        return batching.map_backward(backward, call, grad_y, form.wanted, mapped, size), 0


def _pull_forward(ctx: Any, inputs: tuple[str, ...], grad_y: Tensor | None) -> dict[str, Tensor]:
    wanted = _needed(inputs, ctx.needs_input_grad)
    if grad_y is None or not wanted:
        return {}
    return backward(ctx.form.call(ctx.saved_tensors), grad_y, wanted)


def _pull_backward(
    ctx: Any, inputs: tuple[str, ...], cotangents: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if not cotangents:
        return {}
    grad_y, *tensors = ctx.saved_tensors
    wanted = [name for name in _needed(inputs, ctx.needs_input_grad) if name != "grad_y"]
    return _second_derivatives(ctx.form.call(tensors), grad_y, cotangents, wanted)


def _second_derivatives(
    call: Call, grad_y: Tensor, directions: Mapping[str, Tensor], wanted: Sequence[str]
) -> dict[str, Tensor]:
    """The gradients of `sum(grad_y * tangent)`, for `grad_y` and the wanted operands."""

    def along(varied: dict[str, Tensor]) -> Tensor:
        return tangent(forward, call._replace(arrays=call.arrays | varied), directions)

    if not wanted:
        return {"grad_y": along({}).to(grad_y.dtype)}
    pushed, pullback, *_ = torch.func.vjp(along, {name: call.arrays[name] for name in wanted})
    return {"grad_y": pushed.to(grad_y.dtype), **pullback(grad_y.to(pushed.dtype))[0]}


# An exported program calls the operators with no Function around them, so they need rules too.


def _save_operator(ctx: Any, inputs: Any, output: Tensors) -> None:
    settings, end = ops.parse(inputs[0]), 1 + len(ops.OPERANDS)
    call = settings.call(inputs[1:end])
    _save(ctx, _Form.of(call, settings.wanted), (*inputs[end:], *call.arrays.values()))


def _forward_operator_rule(ctx: Any, grad_y: Tensor | None, _: Any) -> Gradients:
    return None, *map(_pull_forward(ctx, ops.OPERANDS, grad_y).get, ops.OPERANDS)


def _backward_operator_rule(ctx: Any, *cotangents: Tensor | None) -> Gradients:
    names, given = (*ops.OPERANDS, "grad_y"), _given(ops.OPERANDS, cotangents)
    found = _pull_backward(ctx, names, {n: t for n, t in given.items() if n in ctx.form.wanted})
    return None, *map(found.get, names)


torch.library.register_autograd(
    "pacx::forward", _forward_operator_rule, setup_context=_save_operator
)
torch.library.register_autograd(
    "pacx::backward", _backward_operator_rule, setup_context=_save_operator
)
