"""The tuned CUDA backend: the kernels in `cuda/`, compiled by NVRTC and launched through CuPy.

`operators.plan` turns a call's shapes into launches, as data. Only `launcher` needs a GPU.
"""

from __future__ import annotations

from pacx.kernels.contract import Buffers, Context
from pacx.kernels.cupy_raw import launcher, operators
from pacx.kernels.cupy_raw.plan import Target
from pacx.spec.problem import Problem

READS_HALF = True
READS_STRIDES = True


def forward(problem: Problem, inputs: Buffers, outputs: Buffers, context: Context) -> None:
    _run(problem, {**inputs, **outputs}, context)


def backward(problem: Problem, inputs: Buffers, gradients: Buffers, context: Context) -> None:
    _run(problem, operators.with_gradients(inputs, gradients), context)


def _run(problem: Problem, buffers: Buffers, context: Context) -> None:
    target = Target(launcher.capability(context.device.ordinal), context.allow_tf32)
    launcher.run(operators.plan(problem, buffers, target), buffers, context)
