"""`torch.vmap` over a call.

The mapped axis joins the batch, for one launch. Where each entry has its own weights, or needs its
own gradient of them, there is one launch per entry. Every result has the mapped axis first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from pacx.adapters.torch.tensors import problem_of
from pacx.spec.operands import operand
from pacx.spec.problem import Call

Dims = Mapping[str, int | None]
Operands = dict[str, Tensor]
Tensors = tuple[Tensor, ...]


def mapped(
    run: Callable[[Call], Tensors], call: Call, mapped_dims: Sequence[int | None], size: int
) -> Tensors:
    options, operands = call
    dims = dict(zip(operands, mapped_dims, strict=False))
    apart = [*options.wanted, *(name for name, dim in dims.items() if dim is not None)]
    if size and not all(operand(name).is_image for name in apart):
        entries = [run(Call(options, _entry(operands, dims, index))) for index in range(size)]
        return tuple(map(torch.stack, zip(*entries, strict=True)))
    entry = _any_entry(operands, dims)
    batch = problem_of(Call(options, entry)).batch
    results = run(Call(options, entry | _joined(operands, dims, size, batch)))
    if "grad_y" not in operands:
        return tuple([result.unflatten(0, (size, batch)) for result in results])  # type: ignore[no-untyped-call]
    return tuple(
        gradient.reshape(size, batch, *entry[name].shape[1:]).sum_to_size(size, *entry[name].shape)
        if size  # the sum is for an operand that served the whole batch
        else entry[name].new_empty((0, *entry[name].shape))
        for name, gradient in zip(options.wanted, results, strict=True)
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


def _joined(operands: Operands, dims: Dims, size: int, batch: int) -> Operands:
    """The images, with all the entries' batches as one."""
    joined = {}
    for name, tensor in operands.items():
        if operand(name).is_image:
            dim = dims[name]
            stacked = tensor[None] if dim is None else tensor.movedim(dim, 0)
            joined[name] = stacked.expand(size, batch, *stacked.shape[2:]).flatten(0, 1)
    return joined
