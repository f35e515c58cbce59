"""The tuned CUDA backend: the kernels in `cuda/`, compiled by NVRTC and launched through CuPy.

`plan/` turns a call's shapes into launches, as data, and `run/` queues them.
"""

from __future__ import annotations

from functools import lru_cache, partial

from pacx.kernels.contract import Buffers, Context
from pacx.kernels.cupy_raw.plan.arguments import Layout
from pacx.kernels.cupy_raw.plan.schedule import Target
from pacx.kernels.cupy_raw.run import launcher
from pacx.kernels.cupy_raw.run.plan import Plan
from pacx.spec.problem import Problem

READS_HALF = True
READS_STRIDES = True


def forward(problem: Problem, inputs: Buffers, outputs: Buffers, context: Context) -> None:
    _run(problem, {**inputs, **outputs}, context)


def backward(problem: Problem, inputs: Buffers, gradients: Buffers, context: Context) -> None:
    _run(problem, with_gradients(inputs, gradients), context)


def with_gradients(inputs: Buffers, gradients: Buffers) -> Buffers:
    return {**inputs, **{f"grad_{name}": buffer for name, buffer in gradients.items()}}


def layouts_of(buffers: Buffers) -> tuple[Layout, ...]:
    return tuple([Layout(name, b.shape, b.strides, b.dtype) for name, b in buffers.items()])


def _run(problem: Problem, buffers: Buffers, context: Context) -> None:
    plan = _plan(problem, layouts_of(buffers), context.device.ordinal, context.allow_tf32)
    plan.run([buffer.address for buffer in buffers.values()], context)


@lru_cache(maxsize=512)
def _plan(problem: Problem, layouts: tuple[Layout, ...], ordinal: int, allow_tf32: bool) -> Plan:
    target = Target(launcher.capability(ordinal), allow_tf32)
    return Plan(problem, layouts, target, partial(launcher.Launcher, ordinal))
