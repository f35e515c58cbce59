"""Gives a `plan` to a backend that has only `forward` and `backward`. It goes with the last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pacx.kernels.contract import Context, Layouts, Target
from pacx.spec.problem import Problem


class Bridge:
    AFFINITIES = ("gaussian", "inverse_power")

    def __init__(self, module: Any) -> None:
        self.module, self.READS_HALF = module, module.READS_HALF

    def plan(self, problem: Problem, layouts: Layouts, target: Target) -> _Plan:
        geometry = problem.geometry
        if (
            problem.has_center
            or problem.has_logits
            or geometry.cells
            or geometry.border != "absent"
        ):
            raise RuntimeError("this backend takes no size, center, logits or border")
        return _Plan(self.module, problem, layouts)


class _Plan(NamedTuple):
    module: Any
    problem: Problem
    layouts: Layouts

    def run(self, addresses: Sequence[int], context: Context) -> None:
        inputs = {n: v.at(a) for (n, v), a in zip(self.layouts.items(), addresses, strict=True)}
        if "y" in inputs:
            outputs = {n: inputs.pop(n) for n in ("y", "output_mask") if n in inputs}
            self.module.forward(self.problem, inputs, outputs, context)
        else:
            gradients = {n: inputs.pop(f"grad_{n}") for n in self.problem.options.wanted}
            self.module.backward(self.problem, inputs, gradients, context)
