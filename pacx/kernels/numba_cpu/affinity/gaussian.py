"""The Gaussian, as `A = 2^-distance` with its constants folded into the distance."""

from __future__ import annotations

from math import sqrt

from pacx.affinity.gaussian import SHRINK
from pacx.kernels.numba_cpu.affinity import exponential
from pacx.kernels.numba_cpu.affinity.base import Affinity, Routines
from pacx.kernels.numba_cpu.affinity.distance import negated_distance, spread, weighted_squares
from pacx.kernels.numba_cpu.affinity.exponential import LN2, prepare_falloff, put_exponent
from pacx.kernels.numba_cpu.jit import specialised
from pacx.kernels.numba_cpu.job import Guided
from pacx.kernels.numba_cpu.ops.adapt import (
    Adapting,
    add_to_gradient,
    element,
    kernel_rows,
    load_centers,
)
from pacx.kernels.numba_cpu.ops.steps import Task
from pacx.kernels.numba_cpu.simd.integers import min
from pacx.kernels.numba_cpu.simd.tiles import (
    exp2,
    fma,
    lane_sum,
    lanes,
    load,
    splat,
    store,
    where,
)
from pacx.spec.problem import Problem

SIGMA = 1
WANTS_SIGMA = False  # the plan specialises `pull_back` for this
_UNIT = sqrt(0.5 / LN2)  # exp(-x^2 / 2) = 2^-((_UNIT * x)^2)


def prepare_scales(job: Guided, task: Task) -> None:
    sigma, scales = job.parameters[SIGMA], job.scales
    job.has_one_scale = 1
    for g in range(job.guide_channels):
        scales[g] = _UNIT / element(sigma, g)
        if not 1e-12 < scales[g] == scales[0] < 1e12:  # beyond those, a square might overflow
            job.has_one_scale = 0


def affinities(job: Adapting, tile: int, head: int) -> None:
    """`A * M`, where there are no logits and the exponents need no shift.

    Three taps share each load of the center. A last group repeats its last tap.
    """
    rows, pitch = kernel_rows(job, job.kernel, tile, head), job.guide_pitch
    first = head * job.head_guides
    guide, last = job.guide.planes + (first * pitch + job.tiles[tile]), job.tap_count - 1
    factor = -job.scales[0] * job.scales[0] if job.has_one_scale else -1.0
    for t in range(0, job.tap_count, 3):
        t1, t2 = min(t + 1, last), min(t + 2, last)
        f0, f1 = guide + job.taps[t].guide_offset, guide + job.taps[t1].guide_offset
        f2 = guide + job.taps[t2].guide_offset
        sum0 = sum1 = sum2 = splat(job, 0)
        for g in range(job.head_guides):
            z, at = load(job.tile_center, g * lanes(job)), g * pitch
            e0, e1, e2 = z - load(f0, at), z - load(f1, at), z - load(f2, at)
            if not job.has_one_scale:
                scale = job.scales[first + g]
                e0, e1, e2 = e0 * scale, e1 * scale, e2 * scale
            sum0, sum1, sum2 = fma(e0, e0, sum0), fma(e1, e1, sum1), fma(e2, e2, sum2)
        store(rows, t * job.tap_pitch, sum0)
        store(rows, t1 * job.tap_pitch, sum1)
        store(rows, t2 * job.tap_pitch, sum2)
    masks, total = job.mask.planes + job.tiles[tile], splat(job, 0)
    for t in range(job.tap_count):
        tap, row = job.taps[t], t * job.tap_pitch
        mask = load(masks, tap.x_offset)
        affinity = where(mask, exp2(fma(load(rows, row), factor, -job.falloff[tap.index])), 0)
        if job.mask.address:
            affinity *= mask
        store(rows, row, affinity)
        total += affinity
    store(job.tile_divisor, 0, total)


def exponents(job: Adapting, tile: int, head: int) -> None:
    """For a softmax that needs its shift, and beside logits."""
    rows = kernel_rows(job, job.kernel, tile, head)
    for t in range(job.tap_count):
        tap = job.taps[t]
        power = negated_distance(job, tile, head, tap, False, SHRINK, job.falloff[tap.index])
        put_exponent(job, rows, t, power * LN2)


def pull_back(job: Adapting, tile: int, head: int) -> None:
    """The exponent is `-ln(2) * sum(g) e^2`."""
    slopes = kernel_rows(job, job.grad_kernel, tile, head)
    load_centers(job, tile, head)
    for g in range(head * job.head_guides, (head + 1) * job.head_guides):
        spread(job, tile, g, slopes, -2 * LN2, False)
        if WANTS_SIGMA:
            sigma, squares = job.parameters[SIGMA], weighted_squares(job, tile, g, slopes)
            add_to_gradient(job, sigma, g, 2 * LN2 * lane_sum(squares) / element(sigma, g))


def needs_no_shift(problem: Problem) -> bool:
    """A softmax needs none if the middle tap, whose distance is zero, always counts."""
    if problem.has_logits or exponential.has_moving_offsets(problem):
        return False
    inside = all(a.pad <= a.middle * a.dilation for a in problem.geometry.axes)
    centred = inside and not (problem.has_center or problem.masked or problem.geometry.transposed)
    return centred or not problem.options.normalize


def _forward(problem: Problem) -> Routines:
    if needs_no_shift(problem):
        return {"affinities": affinities}
    return exponential.forward(problem) | {"exponents": exponents}


def _backward(problem: Problem) -> Routines:
    routine = specialised(pull_back, WANTS_SIGMA="sigma" in problem.options.wanted)
    return exponential.backward(problem) | {"pull_back": routine}


AFFINITY = Affinity(
    parameters=("spatial_sigma", "sigma"),
    flags=(),
    prepare_scales=prepare_scales,
    prepare_falloff=specialised(prepare_falloff, IN_BITS=True),
    is_shrunk=lambda problem: not needs_no_shift(problem),
    forward=_forward,
    backward=_backward,
)
