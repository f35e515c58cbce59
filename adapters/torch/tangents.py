"""The derivative of a result along given directions, from differentiable parts.

`y` is linear in each of `x`, `K` and `W`, so its tangent is a sum of further calls of the kernels.
Only the tangent of `K` is written in torch operations. It unfolds the guide, and never `x`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from pacx.adapters.torch.ops import problem_of
from pacx.adapters.torch.unfold import unfold
from pacx.spec.geometry import Geometry
from pacx.spec.problem import PARAMETERS, Call, Problem

Operands = dict[str, Tensor]

_GUIDE_STAGE = ("guide", "mask", *PARAMETERS)


def tangent(
    forward: Callable[[Call], tuple[Tensor, ...]], call: Call, directions: Mapping[str, Tensor]
) -> Tensor:
    """How the result changes as each named operand moves along its direction."""
    problem, options = problem_of(call), call.options._replace(return_mask=False)
    lead = call.arrays["guide" if options.operator == "kernel" else "x"]
    working = torch.float64 if lead.dtype is torch.float64 else torch.float32
    operands = {name: tensor.to(working) for name, tensor in call.arrays.items()}
    moves = {name: tensor.to(working) for name, tensor in directions.items()}

    if options.affinity is not None:
        stage = {name: operands.pop(name) for name in _GUIDE_STAGE if name in operands}
        alone = options._replace(operator="kernel", kernel_size=problem.geometry.window, groups=1)
        (operands["kernel"],) = forward(Call(alone, stage, call.backend))
        if moves.keys() & stage.keys():
            moves["kernel"] = _KernelTangent(problem, stage, moves).of(operands["kernel"])
        if options.operator == "kernel":
            return moves["kernel"] if moves else torch.zeros_like(operands["kernel"])
        for table in (operands, moves):
            if "mask" in stage and "x" in table:
                table["x"] = torch.where(stage["mask"] != 0, table["x"], 0)

    given_kernel = options._replace(
        affinity=None, channel_wise=False, asymmetric=False, normalize=False, numbers=()
    )
    factors = {name: operands[name] for name in ("x", "kernel", "weight") if name in operands}
    total = torch.zeros(problem.result_shape, dtype=working, device=lead.device)
    for name in factors:
        if name in moves:
            moved = Call(given_kernel, factors | {name: moves[name]}, call.backend)
            total = total + forward(moved)[0]
    if "bias" in moves:
        total = total + moves["bias"].reshape(-1, *[1] * len(problem.geometry.axes))
    return total.to(lead.dtype)


class _KernelTangent:
    """Tensors here are `(batch, channel, tap, output)`, and `dv` is the tangent of `v`."""

    def __init__(self, problem: Problem, operands: Operands, moves: Operands) -> None:
        self.problem, self.options, self.moves = problem, problem.options, moves
        self.guide = operands["guide"]
        # Filled on the device: a copy from the host would wait, and break a graph's capture.
        filled = partial(torch.full, (), dtype=self.guide.dtype, device=self.guide.device)
        self.operands = operands | {
            name: torch.stack([filled(value) for value in values]).view(shape)
            for name, shape, values in problem.options.numbers
        }

    def of(self, kernel: Tensor) -> Tensor:
        flat = kernel.flatten(2 + len(self.problem.geometry.axes)).flatten(2, -2)
        gaussian = self.options.affinity == "gaussian"
        return (self._gaussian(flat) if gaussian else self._inverse_power(flat)).reshape_as(kernel)

    def _gaussian(self, kernel: Tensor) -> Tensor:
        """`K` is proportional to `exp(s)`, so `dK = K * (ds - sum(K * ds) if normalised)`."""
        e, de = self._difference(counts=kernel != 0)
        sigma, dsigma = self._parameter("sigma")
        ds = self._over_channels(e / sigma * (e / sigma * dsigma - de) / sigma)
        if "spatial_sigma" in self.moves:
            spatial, dspatial = self._parameter("spatial_sigma")
            ds = ds + ((self._offsets() / spatial) ** 2 * dspatial / spatial).sum(0)
        if self.options.normalize:
            ds = ds - (kernel * ds).sum(2, keepdim=True)
        return kernel * ds

    def _inverse_power(self, kernel: Tensor) -> Tensor:
        """`K = A * M / D`, so `dK = (dA * M - K * dD) / D`."""
        geometry = self.problem.geometry
        present = _taps(self.guide.new_ones((1, 1, *geometry.input)), geometry)
        weights = _taps(self.operands["mask"], geometry) if self.problem.masked else present
        if self.options.operator == "kernel" and not self.problem.has_divisor:
            weights = torch.ones_like(present)
        e, de = self._difference(counts=weights != 0)
        (alpha, dalpha), (exponent, dexponent) = map(self._parameter, ("alpha", "exponent"))
        base = self._over_channels(e * e) + 1e-4
        power = base ** (exponent / 2)
        dlog = exponent * self._over_channels(e * de) / base + dexponent * base.log() / 2
        change = (dalpha + power * dlog) * weights
        if self.options.normalize:
            divisor = ((alpha + power) * weights).sum(2, keepdim=True)
            change = change - kernel * change.sum(2, keepdim=True)
        elif self.problem.masked:
            divisor = weights.sum(2, keepdim=True) / present.sum(2, keepdim=True).clamp(min=1)
        else:
            return change
        return torch.where(divisor != 0, change / torch.where(divisor != 0, divisor, 1), 0)

    def _difference(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """`e` and `de`, zero at the taps that do not count, whatever the guide holds there."""
        geometry = self.problem.geometry
        smoothing = self.operands.get("smoothing", self.guide.new_ones((1,) * len(geometry.axes)))

        def centre(guide: Tensor, weights: Tensor) -> Tensor:
            around = _taps(guide, geometry.centres(tuple(weights.shape)))
            return (around * weights.reshape(-1, 1)).sum(2, keepdim=True)

        def difference(guide: Tensor) -> Tensor:
            return _taps(guide, geometry.neighbours()) - centre(guide, smoothing)

        e = difference(self.guide)
        de = difference(self.moves["guide"]) if "guide" in self.moves else e.new_zeros(())
        if "smoothing" in self.moves:
            de = de - centre(self.guide, self.moves["smoothing"])
        if self.options.asymmetric:
            e = e.relu()
        return torch.where(counts, e, 0), torch.where(counts, de, 0)

    def _parameter(self, name: str) -> tuple[Tensor, Tensor]:
        value = self.operands[name]
        move = self.moves[name] if name in self.moves else torch.zeros_like(value)
        return value.reshape(-1, 1, 1), move.reshape(-1, 1, 1)

    def _over_channels(self, terms: Tensor) -> Tensor:
        return terms if self.options.channel_wise else terms.sum(1, keepdim=True)

    def _offsets(self) -> Tensor:
        """`(t - m) * d` as `(axis, tap, 1)`."""
        steps = [
            (torch.arange(axis.window, device=self.guide.device) - axis.middle) * axis.dilation
            for axis in self.problem.geometry.axes
        ]
        return torch.stack(torch.meshgrid(steps, indexing="ij")).reshape(len(steps), -1, 1)


def _taps(image: Tensor, geometry: Geometry) -> Tensor:
    return unfold(image, geometry).flatten(2 + len(geometry.axes)).flatten(2, -2)
