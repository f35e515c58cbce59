"""Which stages a call needs. Only those are compiled."""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import ModuleType

from pacx.kernels.numba_cpu import (
    bilateral,
    conv,
    gaussian,
    guide,
    inverse_power,
    pool,
    scalars,
    spans,
    staging,
    sweeps,
    weights,
    wide,
)
from pacx.kernels.numba_cpu.job import SUMS, Record
from pacx.kernels.numba_cpu.scratch import Scratch
from pacx.spec.problem import Problem

Stage = Callable[..., None]

AFFINITIES: dict[str | None, ModuleType] = {"gaussian": gaussian, "inverse_power": inverse_power}


def wants_kernel_gradient(operands: Collection[str], totals: Collection[str]) -> bool:
    return bool({*operands, *totals} & {"grad_guide", "grad_kernel", "grad_centre", *SUMS[2:]})


def choose_stages(
    problem: Problem, operands: Collection[str], totals: Collection[str], scratch: Scratch
) -> dict[str, Stage]:
    operator, affinity = problem.options.operator, AFFINITIES.get(problem.options.affinity)
    backward = "grad_y" in operands
    stages: dict[str, Stage] = {"read": staging.read_block}
    if bilateral.suits(problem, operands):
        return stages | {"sweep": sweeps.forward, "apply": bilateral.pool}

    if operator == "kernel":
        stages["sweep"] = sweeps.kernel_backward if backward else sweeps.kernel_forward
    else:
        stages["sweep"] = sweeps.backward if backward else sweeps.forward
        stages["fetch"] = staging.fetch
        if problem.masked:
            stages["drop_masked"] = staging.drop_masked
    if operator == "conv":
        stages["arrange"] = weights.arrange_transposed if backward else weights.arrange
        stages["apply"] = conv.convolve_backward if backward else conv.convolve
        if scratch.is_deep:
            stages["apply"] = conv.convolve_deep
        if "weight" in totals:
            stages["transpose_grad_y"] = conv.transpose_grad_y
            stages["gather_gradient"] = weights.gather_gradient
    elif operator == "pool":
        stages["apply"] = pool.pool_backward if backward else pool.pool
        if "weight" in operands and not backward:
            stages["weigh"] = pool.weigh_kernel
        if scratch.is_wide:
            stages |= {"sweep": wide.sweep, "pack": wide.read, "apply": wide.pool}

    if affinity:
        stages["make_kernel"] = guide.adapt
        stages["affinities"] = affinity.choose_affinities(problem, "centre" in operands)
        if problem.masked and not problem.options.normalize:
            stages["masked_share"] = guide.masked_share
        if wants_kernel_gradient(operands, totals):
            stages |= {"pull_back": guide.pull_back, "slopes": affinity.slopes}
    else:
        stages["make_kernel"] = staging.trim_kernel
        if "grad_kernel" in operands:
            stages["pull_back"] = staging.trim_grad_kernel
    if operator == "kernel" or not affinity:
        stages["move_kernel"] = staging.move_kernel
    if "output_mask" in operands:
        stages["write_output_mask"] = staging.write_output_mask
    if "bias" in totals:
        stages["sum_bias"] = sweeps.sum_bias
    if "bias" in totals or ("weight" in totals and operator == "pool"):
        stages["write_sums"] = scalars.write_sums
    return stages


def choose_mover(name: str, operand: Record, channels: int) -> Stage:
    channels_last = operand["c"] == 1 and operand["x"] != 1 and channels > 3
    if name in ("grad_x", "grad_guide"):
        return spans.add_pixels if channels_last else spans.add_rows
    if name in ("y", "grad_kernel", "grad_centre"):
        return spans.write_pixels if channels_last else spans.write_rows
    return spans.read_pixels if channels_last else spans.read_rows
