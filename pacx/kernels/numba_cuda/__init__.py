"""The CUDA backend that is written to be read: plain `cuda.jit` kernels, with no CuPy.

Each output has one thread, which gathers what it needs from global memory. So there are no
atomics, no shared memory and no barriers, and results repeat bit for bit.

    indexing   which outputs a thread owns, and the index map
    guide      from the guide to K, and back
    apply      y = bias + sum(K * W * x), and its three partial derivatives
    basic      sums, copies and plain numbers
    views      buffers reshaped and broadcast, so that kernels have no special cases
    plan       from a problem to a list of launches
    launch     the only part that needs a GPU
"""

from __future__ import annotations

from pacx.kernels.contract import Buffers, Context
from pacx.kernels.numba_cuda import launch, plan
from pacx.spec.problem import Problem

READS_HALF = False
READS_STRIDES = True


def forward(problem: Problem, inputs: Buffers, outputs: Buffers, context: Context) -> None:
    launches = plan.forward(problem, inputs, outputs, context.allocate)
    launch.run(launches, context.device.ordinal, context.stream)


def backward(problem: Problem, inputs: Buffers, gradients: Buffers, context: Context) -> None:
    launches = plan.backward(problem, inputs, gradients, context.allocate)
    launch.run(launches, context.device.ordinal, context.stream)
