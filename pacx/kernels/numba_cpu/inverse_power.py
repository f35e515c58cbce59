"""The inverse-power affinity, `A = alpha + distance^(exponent / 2)`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf, log

import numpy as np

from pacx.kernels.numba_cpu.guide import distances, load_divisor, mean_gradient
from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_WORDS, Job, Values
from pacx.kernels.numba_cpu.scalars import add_to_sum, element
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers
from pacx.kernels.numba_cpu.simd.tiles import (
    Tile,
    at_most,
    exp2,
    lane_sum,
    load,
    log2,
    max_exponent,
    splat,
    store,
    where,
)
from pacx.spec.problem import Problem

LN2 = log(2)


def distance_terms(problem: Problem, parameters: Mapping[str, Values]) -> tuple[Values, Values]:
    """Each guide channel's scale and each tap's falloff."""
    return np.ones(problem.guide_channels), np.full(problem.geometry.taps, 1e-4)


def finish(problem: Problem, parameters: Mapping[str, Values], name: str, sums: Values) -> Values:
    """A parameter's gradient, from the sums by head."""
    return sums * (LN2 / 2) if name == "exponent" else sums


def choose_affinities(problem: Problem, smoothed: bool) -> Callable[..., None]:
    return affinities


@device
def _power(s: Pointer, logarithm: Tile, exponent: float) -> Tile:
    return exp2(at_most(logarithm * (exponent / 2), max_exponent(s)))


def affinities(job: Job, s: Pointer, tile: int, head: int, rows: Pointer) -> None:
    distances(job, s, tile, head, rows, inf)
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    alpha, exponent = element(s, job.alpha, head), element(s, job.exponent, head)
    total = splat(s, 0)
    for t in range(job.tap_count):
        weight = load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
        affinity = _power(s, log2(load(rows, t * row_pitch)), exponent) + alpha
        affinity = where(weight, affinity * weight, 0)
        store(rows, t * row_pitch, affinity)
        total += affinity
    if job.normalize:
        store(s, job.at.divisor, total)


def slopes(job: Job, s: Pointer, tile: int, head: int, kernel: Pointer, rows: Pointer) -> None:
    mean = mean_gradient(job, s, kernel, rows)
    distances(job, s, tile, head, kernel, inf)
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    divisor, gain = load_divisor(job, s, tile, head)
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    exponent = element(s, job.exponent, head)
    grad_alpha = grad_exponent = splat(s, 0)
    for t in range(job.tap_count):
        weight = load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
        counts = where(divisor, weight, 0)
        grad_affinity = where(counts, (load(rows, t * row_pitch) - mean) * (weight * gain), 0)
        distance = load(kernel, t * row_pitch)
        logarithm = log2(distance)
        grad_log = grad_affinity * _power(s, logarithm, exponent)
        store(rows, t * row_pitch, where(counts, grad_log * exponent / distance, 0))
        grad_alpha += grad_affinity
        grad_exponent += where(counts, grad_log * logarithm, 0)
    if job.sum_at.alpha >= 0:
        add_to_sum(job, job.sum_at.alpha, head, lane_sum(grad_alpha))
    if job.sum_at.exponent >= 0:
        add_to_sum(job, job.sum_at.exponent, head, lane_sum(grad_exponent))
