"""The Gaussian, as `A = 2^-distance` with its constants folded into the distance."""

from __future__ import annotations

from math import sqrt

from pacx.kernels.numba_cpu.affinity import exponential
from pacx.kernels.numba_cpu.affinity.base import Affinity, Stages
from pacx.kernels.numba_cpu.affinity.distance import negated_distance, spread
from pacx.kernels.numba_cpu.affinity.exponential import LN2, prepare_falloff, put_exponent
from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Job, Link, Task
from pacx.kernels.numba_cpu.ops.adapt import kernel_rows, load_centers
from pacx.kernels.numba_cpu.ops.vectors import add_to_gradient, element
from pacx.kernels.numba_cpu.simd.tiles import (
    at_least,
    exp2,
    fma,
    lane_sum,
    lanes,
    largest,
    load,
    splat,
    store,
    where,
)
from pacx.spec.problem import Problem

SIGMA = 1
_UNIT = sqrt(0.5 / LN2)  # exp(-x^2 / 2) = 2^-((_UNIT * x)^2)


def prepare(job: Job, task: Task) -> None:
    for g in range(job.guide_channels):
        job.scales[g] = _UNIT / element(job.parameters[SIGMA], g)
    prepare_falloff(job, 1 / LN2)


def affinities(job: Job, tile: int, head: int) -> None:
    """`A * M` in one pass, where there are no logits and the exponents need no shift."""
    rows = kernel_rows(job, job.planes.kernel, tile, head)
    masks, total = job.planes.mask + job.tiles[tile], splat(job, 0)
    for t in range(job.tap_count):
        mask = load(masks, job.taps[t].x_offset)
        affinity = where(mask, exp2(negated_distance(job, tile, head, job.taps[t], False)), 0)
        if job.mask.address:
            affinity *= mask
        store(rows, t * job.tap_pitch, affinity)
        total += affinity
    if job.normalize:
        store(job.planes.divisor, 0, total)


def exponents(job: Job, tile: int, head: int) -> None:
    """They stay finite, so that even taps that are all infinitely far leave no hole."""
    rows = kernel_rows(job, job.planes.kernel, tile, head)
    for t in range(job.tap_count):
        power = at_least(negated_distance(job, tile, head, job.taps[t], False), -largest(job))
        put_exponent(job, rows, t, power * LN2)


def pull_back(job: Job, tile: int, head: int) -> None:
    """The exponent is `-ln(2) * sum(g) e^2`."""
    slopes, sigma = kernel_rows(job, job.planes.grad_kernel, tile, head), job.parameters[SIGMA]
    load_centers(job, tile, head)
    for g in range(head * job.head_guides, (head + 1) * job.head_guides):
        squares = spread(job, tile, g, slopes, -2 * LN2, False)
        if sigma.wants_gradient:
            add_to_gradient(job, sigma, g, 2 * LN2 * lane_sum(squares) / element(sigma, g))


@inlined
def _link_row(job: Job, link: Link, length: int, guides: int, one_scale: bool) -> None:
    z, f = job.planes.guide + link.cell, job.planes.guide + (link.cell + link.pair[0].offset)
    row, falloff = job.planes.ring + link.ring, splat(job, -job.falloff[link.pair[0].index])
    first_scale, pitch = splat(job, job.scales[0]), job.guide_pitch
    for i in range(0, length, lanes(job)):
        e = load(f, i) - load(z, i)
        if one_scale:
            power = e * e
            for g in range(1, guides):
                e = load(f, g * pitch + i) - load(z, g * pitch + i)
                power = fma(e, e, power)
            power = fma(power, -first_scale * first_scale, falloff)
        else:
            e *= first_scale
            power = fma(-e, e, falloff)
            for g in range(1, guides):
                e = (load(f, g * pitch + i) - load(z, g * pitch + i)) * job.scales[g]
                power = fma(-e, e, power)
        store(row, i, power)


def pair_affinities(job: Job, length: int) -> None:
    """`A` for the first `length` cells of each link. Grey and colour have their own loops."""
    scales = job.scales
    # Scaling the sum of squares saves products, where neither of the two can overflow.
    is_colour = job.guide_channels == 3 and scales[0] == scales[1] == scales[2]
    for i in range(job.pairs.link_count):
        if is_colour and 1e-12 < scales[0] < 1e12:
            _link_row(job, job.pairs.links[i], length, 3, True)
        elif job.guide_channels == 1:
            _link_row(job, job.pairs.links[i], length, 1, False)
        else:
            _link_row(job, job.pairs.links[i], length, job.guide_channels, False)
    for link in range(job.pairs.link_count):  # apart, so that each loop's chain is short
        row = job.planes.ring + job.pairs.links[link].ring
        for i in range(0, length, lanes(job)):
            store(row, i, exp2(load(row, i)))


def pull_back_pairs(job: Job, cell: int, lane: int) -> None:
    """`grad_guide = sum(t) slope * (f - z) / sigma^2` for a row; a slope counts both its ends."""
    terms, slopes = job.pairs.terms, job.planes.ring + job.pairs.ring_size
    for g in range(job.guide_channels):
        guide, scale = job.planes.guide + g * job.guide_pitch, job.scales[g]
        for i in range(0, job.axis_x.extent, lanes(job)):
            center, total = load(guide, cell + i), splat(job, 0)
            for t in range(job.pairs.term_count):
                e = load(guide + i, terms[t].neighbour) - center
                total = fma(load(slopes + i, terms[t].ring), e, total)
            at = g * job.output_spans.pitch + lane + i
            store(job.planes.grad_centers, at, total * scale * (2 * LN2 * scale))


def _needs_no_shift(problem: Problem) -> bool:
    """A softmax needs none if the middle tap, whose distance is zero, always counts."""
    if problem.has_logits or exponential.has_moving_offsets(problem):
        return False
    inside = all(a.pad <= a.middle * a.dilation for a in problem.geometry.axes)
    centred = inside and not (problem.has_center or problem.masked or problem.geometry.transposed)
    return centred or not problem.options.normalize


def _forward(problem: Problem) -> Stages:
    if _needs_no_shift(problem):
        return {"affinities": affinities}
    return exponential.forward(problem) | {"exponents": exponents}


def _for_pairs(problem: Problem) -> Stages | None:
    stages: Stages = {"affinities": pair_affinities, "pull_back": pull_back_pairs}
    return stages if _needs_no_shift(problem) else None


AFFINITY = Affinity(
    parameters=("spatial_sigma", "sigma"),
    flags=(),
    prepare=prepare,
    forward=_forward,
    backward=lambda problem: exponential.backward(problem) | {"pull_back": pull_back},
    for_pairs=_for_pairs,
)
