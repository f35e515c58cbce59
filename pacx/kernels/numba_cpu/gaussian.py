"""The Gaussian affinity, `A = 2^-distance`, with its constants folded into the distance."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import log, sqrt

import numpy as np

from pacx.kernels.numba_cpu.guide import distances, head_inputs, mean_gradient, negated_distance
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_INDEX, TAP_WORDS, Job, Values
from pacx.kernels.numba_cpu.scalars import add_to_sum
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers
from pacx.kernels.numba_cpu.simd.tiles import exp2, lane_sum, largest, load, splat, store, where
from pacx.spec.problem import Problem

LN2 = log(2)
_UNIT = sqrt(0.5 / LN2)  # exp(-x^2 / 2) = 2^-((_UNIT * x)^2)


def _spatial_terms(problem: Problem, spatial_sigma: Values) -> Values:
    """Each axis's share of each tap's distance."""
    return (_UNIT * problem.geometry.offsets() / spatial_sigma[:, None]) ** 2


def distance_terms(problem: Problem, parameters: Mapping[str, Values]) -> tuple[Values, Values]:
    """Each guide channel's scale and each tap's falloff."""
    scales = np.broadcast_to(_UNIT / parameters["sigma"], problem.guide_channels)
    spatial_sigma = parameters.get("spatial_sigma", np.array([np.inf]))
    return scales, _spatial_terms(problem, spatial_sigma).sum(axis=0)


def finish(problem: Problem, parameters: Mapping[str, Values], name: str, sums: Values) -> Values:
    """A parameter's gradient, from the sums of `slope * e^2` by channel or of `slope` by tap."""
    if name == "spatial_sigma":
        sums = (_spatial_terms(problem, parameters[name]) * sums).sum(axis=1)
    return -sums / parameters[name]


def needs_shift(problem: Problem, smoothed: bool) -> bool:
    """A softmax needs no shift if the middle tap, whose distance is zero, always counts."""
    inside = all(a.pad <= a.middle * a.dilation for a in problem.geometry.axes)
    centred = inside and not (smoothed or problem.masked or problem.geometry.transposed)
    return problem.options.normalize and not centred


def choose_affinities(problem: Problem, smoothed: bool) -> Callable[..., None]:
    return softmax if needs_shift(problem, smoothed) else affinities


def affinities(job: Job, s: Pointer, tile: int, head: int, rows: Pointer) -> None:
    inputs, tap = head_inputs(job, s, tile, head), integers(job.tap_table)
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    total, row_pitch, weighted = splat(s, 0), job.heads * job.kernel_pitch, job.mask.address
    for t in range(job.tap_count):
        weight = load(weights, tap[DATA_OFFSET])
        affinity = where(weight, exp2(negated_distance(inputs, tap, 0)), 0)
        if weighted:
            affinity *= weight
        store(rows, t * row_pitch, affinity)
        total, tap = total + affinity, advance(tap, TAP_WORDS)
    if job.normalize:
        store(s, job.at.divisor, total)


def softmax(job: Job, s: Pointer, tile: int, head: int, rows: Pointer) -> None:
    """The nearest tap that counts gets `A = 1`, so that the sum cannot underflow."""
    nearest = distances(job, s, tile, head, rows, largest(s))
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    total = splat(s, 0)
    for t in range(job.tap_count):
        weight = load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
        affinity = exp2(nearest - load(rows, t * row_pitch)) * weight
        store(rows, t * row_pitch, affinity)
        total += affinity
    store(s, job.at.divisor, total)


def slopes(job: Job, s: Pointer, tile: int, head: int, kernel: Pointer, rows: Pointer) -> None:
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    mean, sums = mean_gradient(job, s, kernel, rows), job.sum_at.spatial_sigma
    for t in range(job.tap_count):
        k = load(kernel, t * row_pitch)
        slope = where(k, (mean - load(rows, t * row_pitch)) * k * (2 * LN2), 0)
        store(rows, t * row_pitch, slope)
        if sums >= 0:
            add_to_sum(job, sums, taps[t * TAP_WORDS + TAP_INDEX], lane_sum(slope))
