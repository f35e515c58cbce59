"""The CPU backend: explicit vector kernels in Numba, on blocks that stay in the cache.

`plan` cuts a call into blocks and picks its stages, `launch` shares the blocks among threads, and
`sweeps` takes each through `staging`, `guide` and `conv` or `pool`. `bilateral` and `wide` are
forward pooling for few channels and for many. `simd` has the vector helpers.
"""

from __future__ import annotations

import numpy as np

from pacx.kernels.contract import Buffer, Buffers, Context, Shortcut
from pacx.kernels.numba_cpu import launch, pages
from pacx.kernels.numba_cpu.job import SUMS
from pacx.kernels.numba_cpu.small import SmallCall
from pacx.spec.problem import PARAMETERS, Problem

READS_HALF = False
READS_STRIDES = True
_PICTURES = ("x", "guide", "kernel")


def forward(problem: Problem, inputs: Buffers, outputs: Buffers, context: Context) -> None:
    operands = {**inputs, **outputs}
    pages.prefer_huge(outputs["y"].address, launch.size_in_bytes(outputs["y"]))
    _smooth_centres(problem, operands, context)
    launch.run(problem, operands, {}, context)


def backward(problem: Problem, inputs: Buffers, gradients: Buffers, context: Context) -> None:
    operands = dict(inputs)
    smoothing = _smooth_centres(problem, operands, context)
    for name in _PICTURES:
        if name in gradients:
            gradient = gradients[name]
            if gradient.shape[0] != problem.batch:  # shared by the batch: summed below
                gradient = context.allocate((problem.batch, *gradient.shape[1:]), gradient.dtype)
            pages.prefer_huge(gradient.address, launch.size_in_bytes(gradient))
            if _needs_clearing(problem, name):
                launch.clear(gradient, context)
            operands["grad_" + name] = gradient
    through_centre = smoothing and gradients.keys() & {"guide", "smoothing"}
    if through_centre:
        operands["grad_centre"] = context.allocate(operands["centre"].shape, inputs["guide"].dtype)
    launch.run(problem, operands, {n: gradients[n] for n in SUMS if n in gradients}, context)

    if smoothing and through_centre:
        pooling, pooled = smoothing
        pooled["grad_y"] = operands["grad_centre"]
        if "guide" in gradients:
            pooled["grad_x"] = operands["grad_guide"]
        totals = {"weight": gradients["smoothing"]} if "smoothing" in gradients else {}
        launch.run(pooling, pooled, totals, context)
    for name in ("guide", "kernel"):
        if name in gradients and operands["grad_" + name] is not gradients[name]:
            per_sample = operands["grad_" + name].to_numpy()
            with np.errstate(all="ignore"):
                per_sample.sum(axis=0, keepdims=True, out=gradients[name].to_numpy())


def shortcut(problem: Problem, inputs: Buffers, outputs: Buffers) -> Shortcut | None:
    """For a small call that is one launch and needs no arithmetic in NumPy."""
    if inputs.keys() & PARAMETERS or any(n.name == "smoothing" for n in problem.options.numbers):
        return None
    operands, totals, cleared, prefix = dict(inputs), {}, {}, ""
    if "grad_y" in inputs:
        totals, prefix = {n: outputs[n] for n in SUMS if n in outputs}, "grad_"
        for name in [n for n in _PICTURES if n in outputs]:
            if outputs[name].shape[0] != problem.batch:
                return None
            operands[prefix + name] = outputs[name]
            if _needs_clearing(problem, name):
                cleared[prefix + name] = launch.size_in_bytes(outputs[name])
    else:
        operands |= outputs
    plan = launch.plan_of(problem, operands, totals)
    names = [*inputs, *(prefix + name for name in outputs)]
    return SmallCall(plan, names, cleared) if plan.is_small else None


def _needs_clearing(problem: Problem, name: str) -> bool:
    """K's gradient is written, not added to, but a phase writes only its own taps."""
    return name != "kernel" or problem.geometry.transposed


def _smooth_centres(
    problem: Problem, operands: dict[str, Buffer], context: Context
) -> tuple[Problem, dict[str, Buffer]] | None:
    """Puts the smoothed centres in place of any smoothing filter.

    They are the guide pooled with `K = 1` and that filter as the weight. Returns that pooling.
    """
    weight = operands.pop("smoothing", None)
    for name, shape, values in problem.options.numbers:
        if name == "smoothing":
            weight = Buffer.from_numpy(np.array(values, operands["guide"].dtype).reshape(shape))
    if weight is None:
        return None
    geometry, channels = problem.geometry.centres(weight.shape), problem.guide_channels
    options = problem.options._replace(
        operator="pool", transposed=False, affinity=None, normalize=False, groups=1, numbers=()
    )
    pooling = Problem(options, geometry, problem.batch, channels, channels, 0, 1, masked=False)
    ones = np.broadcast_to(np.ones((), weight.dtype), (1, 1, *weight.shape, *geometry.output))
    pooled = {"x": operands["guide"], "kernel": Buffer.from_numpy(ones), "weight": weight}
    operands["centre"] = context.allocate(pooling.result_shape, weight.dtype)
    launch.run(pooling, {**pooled, "y": operands["centre"]}, {}, context)
    return pooling, pooled
