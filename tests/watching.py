"""Sees each run of a backend's plans."""

from typing import NamedTuple

from pacx import kernels
from pacx.adapters import launch


class Run(NamedTuple):
    step: str  # "forward" or "backward"
    operator: str
    inputs: dict  # of buffers
    outputs: dict  # in backward, under the names of the operands


def watch(monkeypatch, backend, then):
    """Calls `then(run)` after each run, while its memory is still there."""
    module = kernels.load(backend)
    make = module.plan

    class Watched:
        def __init__(self, problem, layouts, target):
            self.options, self.layouts = problem.options, layouts
            self.plan = make(problem, layouts, target)

        def run(self, addresses, context):
            self.plan.run(addresses, context)
            found = {n: v.at(a) for (n, v), a in zip(self.layouts.items(), addresses, strict=True)}
            outputs = {n: found.pop(f"grad_{n}") for n in self.options.wanted}
            outputs |= {n: found.pop(n) for n in ("y", "output_mask") if n in found}
            step = "backward" if "grad_y" in found else "forward"
            then(Run(step, self.options.operator, found, outputs))

    monkeypatch.setattr(module, "plan", Watched)
    monkeypatch.setattr(launch, "_launches", {})
