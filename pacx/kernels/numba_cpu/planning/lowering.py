"""Turns the stages of a call into sweeps over their outputs. Most calls are one of each."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from math import prod

from pacx.kernels import lowering
from pacx.kernels.contract import Layouts
from pacx.kernels.numba_cpu.planning import neighbourhoods
from pacx.kernels.numba_cpu.planning.axes import is_sparse
from pacx.kernels.numba_cpu.planning.methods import PoolFewChannels, choose_method
from pacx.kernels.numba_cpu.planning.methods.conv import has_large_weights
from pacx.kernels.numba_cpu.planning.program import Program, itemsize_of
from pacx.kernels.numba_cpu.planning.sweep import add_sweep
from pacx.kernels.numba_cpu.simd.pointers import working_dtype
from pacx.kernels.stages import Array, Stage, is_result, scratch_of
from pacx.spec.geometry import Axis, Geometry
from pacx.spec.problem import Options, Problem

Arrays = Mapping[str, Array]


class _Choices:
    """No stage is cut into bands or into runs of items, so none pads, clears or has a `band`."""

    packs_kernel, shared_elements = False, sys.maxsize

    def reads_border(self, stage: Stage) -> bool:
        return True

    def fuses(self, stage: Stage) -> bool:
        """Backward with large weights shares the input channels among threads. Then K is made
        once for all of them, if it is no larger than `y`."""
        problem = stage.problem
        is_small = problem.heads * problem.geometry.taps <= problem.out_channels
        is_shared = not stage.is_forward and has_large_weights(problem, itemsize_of(stage.real))
        return not (is_shared and is_small)

    def band_outputs(self, stage: Stage) -> int:
        return stage.problem.batch * prod(stage.problem.geometry.output)


def lower(problem: Problem, layouts: Layouts) -> Program:
    stages = lowering.lower(problem, layouts, _Choices())
    dtype = working_dtype(layouts["grad_y" if "grad_y" in layouts else "y"].dtype)
    program = Program(dtype, layouts, scratch_of(stages))
    for index, (name, layout) in enumerate(layouts.items()):
        if is_result(name):
            program.result_bytes[index] = prod(layout.shape) * itemsize_of(layout.dtype)
    for stage in stages:
        _add_stage(program, stage)
    return program


def _add_stage(program: Program, stage: Stage) -> None:
    problem, arrays = stage.problem, dict(stage.arrays)
    if stage.kind == "reduce":
        program.add_copies(arrays["y"], arrays["x"], arrays["x"].size // arrays["y"].size)
        return
    arrays.pop("stored_kernel", None)  # making K again costs no more than reading it
    for name, shape, values in problem.options.numbers:
        arrays[name] = program.constant_array(values, shape)
    if stage.kind == "smooth":
        geometry = problem.geometry
        arrays["kernel"] = program.constant_array([1], (1, 1, *geometry.window, *geometry.output))
        add_sweep(program, problem, arrays, stage.adds)
    elif (
        "grad_x" in arrays
        and arrays["grad_x"].dtype != program.dtype
        and (choose_method(problem, arrays) is not PoolFewChannels)
    ):
        # Blocks add to it one after another, and each would round a half type again. To own its
        # rows, a block would have to repeat its neighbours' work: that only pooling in pairs does.
        sums = program.temporary_like(arrays["grad_x"])
        _add_sweeps(program, problem, arrays | {"grad_x": sums})
        program.add_copies(arrays["grad_x"], sums, 1)
    else:
        _add_sweeps(program, problem, arrays)


def _add_sweeps(program: Program, problem: Problem, arrays: dict[str, Array]) -> None:
    if neighbourhoods.serves(problem, arrays, program.itemsize):
        neighbourhoods.add(program, problem, arrays)
    elif "y" in arrays or not problem.options.normalize:
        _add_operator(program, problem, arrays)
    elif choose_method(problem, arrays) is PoolFewChannels:
        # Each pair needs the divisors and results of both its ends: see ops/pool_few_channels.py.
        divided = program.temporary(
            (problem.batch, problem.in_channels + 1, *problem.geometry.input)
        )
        inputs = {n: a for n, a in arrays.items() if n not in ("grad_x", "grad_guide")}
        add_sweep(program, problem, inputs | {"y": divided})
        add_sweep(program, problem, arrays | {"grad_y": divided})
    else:
        _add_operator(program, problem, arrays)


def _add_operator(program: Program, problem: Problem, arrays: Arrays) -> None:
    """A sweep of a sparse geometry visits only the outputs that have a tap. This does the rest."""
    if not is_sparse(problem.geometry):
        add_sweep(program, problem, arrays)
    elif problem.options.operator == "kernel" and not problem.has_divisor:
        # Absent taps count too, so the stride changes nothing.
        add_sweep(program, problem._replace(geometry=problem.geometry.neighbours()), arrays)
    else:
        if "grad_bias" in arrays or {"y", "bias"} <= arrays.keys():
            _add_bias_alone(program, problem, arrays)
        elif "y" in arrays:
            program.clear(arrays["y"])
        for name in sorted(arrays.keys() & {"output_mask", "grad_center"}):
            program.clear(arrays[name])
        add_sweep(program, problem, {n: a for n, a in arrays.items() if n != "grad_bias"})


def _add_bias_alone(program: Program, problem: Problem, arrays: Arrays) -> None:
    """`y = bias`, or its gradient, as the pooling of zeros with a window of one."""
    geometry = Geometry(tuple(Axis.ordinary(size, 1, 1, 0, 1) for size in problem.geometry.output))
    channels = problem.out_channels
    pooling = Problem(Options("pool"), geometry, problem.batch, channels, channels, 0, 1, False)
    own = {name: a for name, a in arrays.items() if name.removeprefix("grad_") in ("y", "bias")}
    own["x"] = program.constant_array([0], pooling.result_shape)
    own["kernel"] = program.constant_array([0], (1, 1, *geometry.window, *geometry.output))
    add_sweep(program, pooling, own)
