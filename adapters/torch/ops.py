"""The operators `pacx::forward` and `pacx::backward`, through which tracers see a call.

Both take every operand as an optional tensor and all else as JSON. A result that was not asked
for is an empty tensor. Saved programs hold these schemas and that JSON, so neither may change
its meaning. `autograd` registers their derivatives.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import has_torch_function

from pacx.adapters.prepare import result_dtype
from pacx.adapters.torch import launches
from pacx.adapters.torch.tensors import TENSORS, check_dense, dtype_name, memory_format
from pacx.spec.checks.arrays import check_dtypes, check_gradient, check_shapes
from pacx.spec.problem import PARAMETERS, Call, Numbers, Options, Problem

OPERANDS = ("x", "guide", "kernel", "mask", "weight", "bias", *PARAMETERS)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Settings(NamedTuple):
    """An operator's JSON argument."""

    options: Options
    backend: str | None
    wanted: tuple[str, ...]  # the gradients to compute
    # Fixed while tracing, since a compiler may later hand over other strides.
    channels_last: tuple[str, ...]
    forward_mode: bool  # whether a Function around this call pushes tangents through it

    def call(self, operands: Sequence[Tensor | None]) -> Call:
        named = zip(OPERANDS, operands, strict=True)
        return Call(self.options, {name: t for name, t in named if t is not None}, self.backend)

    def format_of(self, name: str, rank: int) -> torch.memory_format:
        return memory_format("channels_last" if name in self.channels_last else "contiguous", rank)


def arguments(call: Call, wanted: Sequence[str] = ()) -> tuple[Any, ...]:
    """The JSON and the operands that make an operator do `call`."""
    for name, tensor in call.arrays.items():
        check_dense(name, tensor)
    last = [name for name, t in call.arrays.items() if TENSORS.layout(t) == "channels_last"]
    fields: dict[str, Any] = {"backend": call.backend, "wanted": wanted, "channels_last": last}
    fields["forward_mode"] = in_forward_mode(next(iter(call.arrays.values())))
    text = json.dumps(call.options._asdict() | fields)
    return text, *[call.arrays.get(name) for name in OPERANDS]


@lru_cache(maxsize=512)
def parse(text: str) -> Settings:
    fields = {name: _as_tuples(value) for name, value in json.loads(text).items()}
    fields["numbers"] = tuple([Numbers(*numbers) for numbers in fields["numbers"]])
    rest = [fields.pop(name) for name in Settings._fields[1:]]
    return Settings(Options(**fields), *rest)


def _as_tuples(value: Any) -> Any:
    return tuple([_as_tuples(item) for item in value]) if isinstance(value, list) else value


def have_memory(tensors: Collection[Tensor]) -> bool:
    """Whether kernels may read these directly: no tracer, transform or subclass stands between."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if traced or has_torch_function(tensors):
        return False
    try:
        for tensor in tensors:
            if type(tensor) not in _PLAIN_TYPES or not tensor.data_ptr():
                return False
    except RuntimeError:  # the wrappers of torch.func have no storage
        return False
    return True


def are_plain(tensors: Collection[Tensor]) -> bool:
    """Whether they have memory, no transform is active, and forward mode is off."""
    if not have_memory(tensors):
        return False
    first = next(iter(tensors))
    try:  # inside torch.func.grad every new tensor is a wrapper, even one made from constants
        fresh = first.detach()
        has_memory = type(fresh) is Tensor and fresh.data_ptr()
    except RuntimeError:
        return False
    return bool(has_memory) and not in_forward_mode(first)


def in_forward_mode(tensor: Tensor) -> bool:
    """Whether forward-mode differentiation is on: only then does unpacking make a new tensor."""
    return unpack_dual(tensor).primal is not tensor  # type: ignore[no-untyped-call]


def forward(call: Call) -> tuple[Tensor, ...]:
    """Launches forward, through the operator if something must see it."""
    if have_memory(call.arrays.values()):
        return launches.forward(call)
    y, output_mask = torch.ops.pacx.forward.default(*arguments(call))
    return (y, output_mask) if call.options.return_mask else (y,)


def backward(call: Call, grad_y: Tensor, wanted: Sequence[str]) -> dict[str, Tensor]:
    """Launches backward, through the operator if something must see it."""
    if have_memory((grad_y, *call.arrays.values())):
        return launches.backward(call, grad_y, wanted)
    check_dense("grad_y", grad_y)
    gradients = torch.ops.pacx.backward.default(*arguments(call, wanted), grad_y)
    return {name: gradients[OPERANDS.index(name)] for name in wanted}


def problem_of(call: Call) -> Problem:
    """Checks tensors that may have no memory, and symbolic sizes."""
    _check_devices(call.arrays.items())
    check_dtypes({name: dtype_name(tensor.dtype) for name, tensor in call.arrays.items()})
    return check_shapes(call.options, {name: tuple(t.shape) for name, t in call.arrays.items()})


def _check_devices(tensors: Iterable[tuple[str, Tensor]]) -> None:
    (first, lead), *others = tensors
    for name, tensor in others:
        if tensor.device != lead.device:
            raise ValueError(f"{name} is on {tensor.device}, expected {lead.device} like {first}")


def _refuse_lost_tangents(settings: Settings) -> None:
    """A registered operator can have no forward-mode rule, and PyTorch would take it for zero."""
    if not settings.forward_mode and in_forward_mode(torch.empty(0)):
        raise RuntimeError(
            "forward-mode derivatives cannot pass through pacx in an exported or compiled program; "
            "apply jvp to the model itself, and compile the function that does so"
        )


def _real_forward(text: str, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
    settings = parse(text)
    _refuse_lost_tangents(settings)
    y, *masks = launches.forward(settings.call(operands))
    output_mask = masks[0] if masks else y.new_empty(0, dtype=torch.bool)
    return y.contiguous(memory_format=settings.format_of("x", y.ndim)), output_mask


def _fake_forward(text: str, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
    settings = parse(text)
    call = settings.call(operands)
    problem = problem_of(call)
    dtype = result_dtype({name: dtype_name(t.dtype) for name, t in call.arrays.items()})
    y = torch.empty(
        problem.result_shape,
        dtype=getattr(torch, dtype),
        device=next(iter(call.arrays.values())).device,
        memory_format=settings.format_of("x", len(problem.result_shape)),
    )
    mask_shape = problem.output_mask_shape if call.options.return_mask else (0,)
    return y, y.new_empty(mask_shape, dtype=torch.bool)


def _real_backward(text: str, *tensors: Any) -> tuple[Tensor, ...]:
    settings, (*operands, grad_y) = parse(text), tensors
    _refuse_lost_tangents(settings)
    found = launches.backward(settings.call(operands), grad_y, settings.wanted)
    for name, gradient in found.items():
        found[name] = gradient.contiguous(memory_format=settings.format_of(name, gradient.ndim))
    return tuple([found[name] if name in found else grad_y.new_empty(0) for name in OPERANDS])


def _fake_backward(text: str, *tensors: Any) -> tuple[Tensor, ...]:
    settings, (*operands, grad_y) = parse(text), tensors
    call = settings.call(operands)
    _check_devices([*call.arrays.items(), ("grad_y", grad_y)])
    check_dtypes({"grad_y": dtype_name(grad_y.dtype)})
    check_gradient(problem_of(call), tuple(grad_y.shape))
    return tuple(
        torch.empty_like(tensor, memory_format=settings.format_of(name, tensor.ndim))
        if name in settings.wanted
        else grad_y.new_empty(0)
        for name, tensor in zip(OPERANDS, operands, strict=True)
    )


def _register(name: str, more_inputs: str, outputs: int, real: Any, fake: Any) -> None:
    inputs = ", ".join(f"Tensor? {operand}" for operand in OPERANDS)
    schema = f"(str settings, {inputs}{more_inputs}) -> ({', '.join(['Tensor'] * outputs)})"
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)


_register("pacx::forward", "", 2, _real_forward, _fake_forward)
_register("pacx::backward", ", Tensor grad_y", len(OPERANDS), _real_backward, _fake_backward)
