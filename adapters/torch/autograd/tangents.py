"""The derivative of a result along given directions, from differentiable parts.

`y` is linear in each of `x`, `K` and `W`, so its tangent is a sum of further calls of the kernels.
Only the tangent of `K` is written in torch operations. It unfolds the guide, and never `x`.
Scores are likewise linear in each of `center` and `guide`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from pacx.adapters.torch import formula
from pacx.adapters.torch.dual import Dual
from pacx.adapters.torch.tensors import problem_of, shapes_and_dtypes
from pacx.adapters.torch.unfold import flat
from pacx.spec.operands import operand
from pacx.spec.problem import Call, Problem, lead_of, result_dtype

Operands = dict[str, Tensor]
Run = Callable[[Call], tuple[Tensor, ...]]


def tangent(run: Run, call: Call, directions: Mapping[str, Tensor]) -> Tensor:
    """How the result changes as each named operand moves along its direction."""
    problem, options = problem_of(call), call.options._replace(return_mask=False)
    operands = formula.working_operands(problem, call)
    dtype = operands[lead_of(options, operands)].dtype
    result = getattr(torch, result_dtype(options, shapes_and_dtypes(call)[1]))
    moves = {name: tensor.to(dtype) for name, tensor in directions.items()}

    if options.operator == "correlate":
        pair = {name: operands[name] for name in call.arrays}
        first, *others = [run(Call(options, pair | {name: moves[name]}))[0] for name in moves]
        return sum(others, first).to(result)
    if not problem.is_kernel_given:
        kernel = operands["kernel"] = _kernel(run, problem, {n: operands[n] for n in call.arrays})
        if any(operand(name).shapes_kernel for name in moves):
            change = _kernel_tangent(problem, operands, moves, flat(kernel, problem.geometry))
            moves["kernel"] = change.reshape_as(kernel)
        if options.operator == "kernel":
            return (moves["kernel"] if moves else torch.zeros_like(kernel)).to(result)
        for table in (operands, moves):
            if problem.masked and "x" in table:
                table["x"] = torch.where(operands["mask"] != 0, table["x"], 0)

    given_kernel = options._replace(affinity=None, flags=(), normalize=False, numbers=())
    factors = {name: operands[name] for name in ("x", "kernel", "weight") if name in operands}
    total = torch.zeros(problem.result_shape, dtype=factors["x"].dtype, device=factors["x"].device)
    for name in factors:
        if name in moves:
            total = total + run(Call(given_kernel, factors | {name: moves[name]}))[0]
    if "bias" in moves:
        total = total + moves["bias"].reshape(-1, *[1] * len(problem.geometry.axes))
    return total.to(result)


def _kernel(run: Run, problem: Problem, arrays: Operands) -> Tensor:
    if problem.options.affinity is None:  # logits alone may not tell the input's size
        windows = formula.windows_of(problem, arrays)
        kernel = formula.adapt(problem, arrays, windows)[0].expand(problem.batch, -1, -1, -1)
        return kernel.reshape(*kernel.shape[:2], *problem.geometry.window, *problem.geometry.output)
    alone = problem.options._replace(
        operator="kernel", kernel_size=problem.geometry.window, groups=1, return_mask=False
    )
    return run(Call(alone, {n: t for n, t in arrays.items() if operand(n).shapes_kernel}))[0]


def _kernel_tangent(
    problem: Problem, operands: Operands, moves: Operands, kernel: Tensor
) -> Tensor:
    """Tensors here are `(batch, head, tap, output)`."""
    duals = {name: Dual(tensor, moves.get(name)) for name, tensor in operands.items()}
    windows = formula.windows_of(problem, operands)
    if formula.is_exponential(problem):
        # K is proportional to exp(s), so dK = K * (ds - sum(K * ds) if normalised).
        counts, ds = kernel != 0, torch.zeros_like(kernel)
        if problem.options.affinity is not None:
            change = _joined(formula.affinity(problem, duals, windows, counts)).tangent
            ds = ds if change is None else ds + change
        if "logits" in moves:
            ds = ds + torch.where(counts, flat(moves["logits"], problem.geometry), 0)
        if problem.options.normalize:
            ds = ds - (kernel * ds).sum(2, keepdim=True)
        return kernel * ds

    # K = A * M / D, so dK = (dA * M - K * dD) / D.
    mask = formula.tap_weights(problem, operands, windows)
    affinity = _joined(formula.affinity(problem, duals, windows, mask != 0))
    assert affinity.tangent is not None
    change = (affinity.tangent * mask).expand_as(kernel)
    if problem.options.normalize:
        change = change - kernel * change.sum(2, keepdim=True)
    by = formula.divisor(problem, operands, windows, affinity.value * mask, mask)
    return formula.divide(change, by)


def _joined(each: Iterable[Dual]) -> Dual:
    parts = list(each)
    tangents = [part.tangent.expand_as(part.value) for part in parts if part.tangent is not None]
    value = torch.cat([part.value for part in parts], 2)
    return Dual(value, torch.cat(tangents, 2) if tangents else None)
