"""The CUDA backend that is written to be read: plain `cuda.jit` kernels, with no CuPy.

Each kernel stands under its formula. Each output has one writer, so there are no atomics, and
results repeat bit for bit. A kernel that a function returns is compiled for that function's
arguments. No size of a picture is among them.

    indices, reals   arithmetic on integers, and on numbers of the working dtype
    arrays, windows  how a kernel addresses an array, and which input each tap reads
    affinities       each affinity's formula and its derivatives
    pairs            sums over the pairs of an output and a tap, for any window
    patch, tiled     the same sums from shared memory, for dense windows and many channels
    weigh            from an affinity's sums to K, and back
    conv             convolution with a stored K, as matrix products
    bilateral        Gaussian pooling of few channels, which never stores K
    basic, borders   sums, copies and plain numbers; borders written out
    centering        a wide guide less its offset, for Numba's arrays

    schedule         from a call to its stages, and from each stage to its launches
    adapting         the launches of an adapt stage; `pooling` has those of pooling
    views, builder   arrays with no address yet, and the launches so far
    launch           the only part that needs a GPU
    compiler         numba-cuda, and how its kernels are kept on disk
"""

from __future__ import annotations

from pacx.kernels.contract import Layouts, Target
from pacx.kernels.numba_cuda.affinities import AFFINITIES as AFFINITIES
from pacx.kernels.numba_cuda.launch import Plan
from pacx.kernels.numba_cuda.schedule import schedule
from pacx.spec.problem import Problem

READS_HALF = False


def plan(problem: Problem, layouts: Layouts, target: Target) -> Plan:
    return Plan(list(layouts), schedule(problem, layouts))
