"""`torch.vmap` over a call.

The mapped axis joins the batch, for one launch. Where each entry has its own weights, or needs its
own gradient of them, there is one launch per entry. Every result has the mapped axis first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from pacx.adapters.torch.ops import problem_of
from pacx.kernels.contract import IMAGES
from pacx.spec.checks.arrays import check_gradient
from pacx.spec.problem import Call, Problem

Dims = Mapping[str, int | None]
Operands = dict[str, Tensor]


def map_forward(
    forward: Callable[[Call], tuple[Tensor, ...]], call: Call, dims: Dims, size: int
) -> tuple[Tensor, ...]:
    if size and any(dim is not None for name, dim in dims.items() if name not in IMAGES):
        entries = [call._replace(arrays=_entry(call.arrays, dims, i)) for i in range(size)]
        return tuple(map(torch.stack, zip(*map(forward, entries), strict=True)))
    batch = _entry_problem(call, dims).batch
    outputs = forward(call._replace(arrays=_join(call.arrays, dims, size, batch)))
    return tuple([output.unflatten(0, (size, batch)) for output in outputs])  # type: ignore[no-untyped-call]


def map_backward(
    backward: Callable[[Call, Tensor, Sequence[str]], Operands],
    call: Call,
    grad_y: Tensor,
    wanted: Sequence[str],
    dims: Dims,
    size: int,
) -> tuple[Tensor, ...]:
    def run(operands: Operands) -> Operands:
        gradient = operands.pop("grad_y")
        return backward(call._replace(arrays=operands), gradient, wanted)

    operands = {**call.arrays, "grad_y": grad_y}
    apart = [*wanted, *(name for name, dim in dims.items() if dim is not None)]
    if size and any(name not in IMAGES for name in apart):
        entries = [run(_entry(operands, dims, index)) for index in range(size)]
        return tuple([torch.stack([entry[name] for entry in entries]) for name in wanted])
    problem, entry = _entry_problem(call, dims), _any_entry(operands, dims)
    check_gradient(problem, tuple(entry["grad_y"].shape))
    found = run(_join(operands, dims, size, problem.batch))
    return tuple(
        found[name]
        .reshape(size, problem.batch, *entry[name].shape[1:])
        .sum_to_size(size, *entry[name].shape)  # an operand that served the whole batch
        if size
        else entry[name].new_empty((0, *entry[name].shape))
        for name in wanted
    )


def _entry(operands: Operands, dims: Dims, index: int) -> Operands:
    return {
        name: tensor if (dim := dims[name]) is None else tensor.select(dim, index)
        for name, tensor in operands.items()
    }


def _any_entry(operands: Operands, dims: Dims) -> Operands:
    """Tensors with one entry's shapes, even if there are no entries."""
    return {
        name: tensor
        if (dim := dims[name]) is None
        else tensor.new_zeros(()).expand(tensor.shape[:dim] + tensor.shape[dim + 1 :])
        for name, tensor in operands.items()
    }


def _entry_problem(call: Call, dims: Dims) -> Problem:
    return problem_of(call._replace(arrays=_any_entry(call.arrays, dims)))


def _join(operands: Operands, dims: Dims, size: int, batch: int) -> Operands:
    joined = _any_entry(operands, dims)
    for name, tensor in operands.items():
        if name in IMAGES:
            dim = dims[name]
            stacked = tensor[None] if dim is None else tensor.movedim(dim, 0)
            joined[name] = stacked.expand(size, batch, *stacked.shape[2:]).flatten(0, 1)
    return joined
