"""The Gaussian affinity, `A = 2^-distance`, with its constants folded into the distance."""

from __future__ import annotations

from collections.abc import Mapping
from math import log, sqrt

import numpy as np

from pacx.kernels.numba_cpu.guide import distances, mean_gradient
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_INDEX, TAP_WORDS, Job, Values
from pacx.kernels.numba_cpu.scalars import add_to_sum
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers
from pacx.kernels.numba_cpu.simd.tiles import exp2, lane_sum, load, splat, store, where
from pacx.problem import Problem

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


def affinities(job: Job, s: Pointer, tile: int, head: int, rows: Pointer) -> None:
    """Normalised, it is a softmax: the nearest tap that counts gets `A = 1`."""
    shift = where(splat(s, job.normalize), distances(job, s, tile, head, rows), 0)
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    total, weighted = splat(s, 0), job.mask.address
    for t in range(job.tap_count):
        affinity = exp2(shift - load(rows, t * row_pitch))
        if weighted:
            affinity *= load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
        store(rows, t * row_pitch, affinity)
        total += affinity
    if job.normalize:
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
