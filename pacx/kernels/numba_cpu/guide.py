"""The guide stage on one tile: from the packed guide to K, and from K's gradient back.

Row `tap * heads + head` of the kernel's planes is K for that tap and head. Exponents are in base
two, with the constant folded into `scales` and `falloff`. K is zero on lanes that hold no output.
"""

from __future__ import annotations

from math import inf, log, sqrt

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import (
    DATA_OFFSET,
    GAUSSIAN,
    GUIDE_OFFSET,
    TAP_INDEX,
    TAP_WORDS,
    TAP_X,
    TAP_Y,
    TAP_Z,
    Job,
    Record,
)
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, doubles, integers, reals
from pacx.kernels.numba_cpu.simd.tiles import (
    Tile,
    at_least,
    at_most,
    exp2,
    fma,
    lane_sum,
    lanes,
    largest,
    load,
    log2,
    max_exponent,
    splat,
    store,
    where,
)

LN2 = log(2)
ROOT_HALF_LOG2E = sqrt(0.5 / LN2)
EPSILON = 1e-4  # of InversePower


@device
def parameter(s: Pointer, operand: Record, index: int) -> float:
    return float(reals(s, operand.address)[index * operand.c])


@device
def add_to_sum(job: Job, at: int, index: int, value: float) -> None:
    doubles(job.sums)[job.slot * job.sums_size + at + index] += value


@device
def _spatial_term(job: Job, s: Pointer, axis: Record, tap: int) -> float:
    if axis.window == 1:
        return 0.0
    sigma = parameter(s, job.spatial_sigma, axis.number)
    offset: float = ROOT_HALF_LOG2E * (tap - axis.window // 2) * axis.dilation / sigma
    return offset * offset


@device
def scale_parameters(job: Job, s: Pointer) -> None:
    """Each guide channel's factor on a difference, and each tap's start for the distance."""
    gaussian, taps = job.affinity == GAUSSIAN, integers(job.tap_table)
    for g in range(job.guide_channels):
        s[job.at.scales + g] = ROOT_HALF_LOG2E / parameter(s, job.sigma, g) if gaussian else 1.0
    for t in range(job.tap_count):
        start, tap = 0.0 if gaussian else EPSILON, advance(taps, t * TAP_WORDS)
        if job.spatial_sigma.address:
            start += _spatial_term(job, s, job.axis_z, tap[TAP_Z])
            start += _spatial_term(job, s, job.axis_y, tap[TAP_Y])
            start += _spatial_term(job, s, job.axis_x, tap[TAP_X])
        s[job.at.falloff + t] = start


@device
def _load_centres(job: Job, s: Pointer, tile: int) -> None:
    source = job.at.guide + integers(job.tile_table)[tile] + job.centre_offset
    pitch = job.guide_spans.pitch
    if job.centre.address:
        source, pitch = job.at.centres + tile * lanes(s), job.output_spans.pitch
    for g in range(job.guide_channels):
        store(s, job.at.centre + g * lanes(s), load(s, source + g * pitch))


@device
def _distances(job: Job, s: Pointer, tile: int, head: int, rows: Pointer) -> Tile:
    """`rows[t] = falloff[t] + sum(g) (scale[g] * e)^2`, or infinity for a tap that does not count.

    Returns the least of them.
    """
    cell, taps, pitch = (
        integers(job.tile_table)[tile],
        integers(job.tap_table),
        job.guide_spans.pitch,
    )
    channels, row_pitch = job.guide_channels // job.heads, job.heads * job.kernel_pitch
    guide = advance(s, job.at.guide + head * channels * pitch + cell)
    centre = advance(s, job.at.centre + head * channels * lanes(s))
    scales, falloff = advance(s, job.at.scales + head * channels), advance(s, job.at.falloff)
    weights, asymmetric = advance(s, job.at.weights + cell), job.asymmetric
    nearest = splat(s, largest(s))
    for t in range(job.tap_count):
        offset, distance = taps[t * TAP_WORDS + GUIDE_OFFSET], splat(s, falloff[t])
        for g in range(channels):
            e = load(guide, g * pitch + offset) - load(centre, g * lanes(s))
            e = at_least(e, 0) if asymmetric else e * scales[g]
            distance = fma(e, e, distance)
        weight = load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
        distance = where(weight, at_most(distance, largest(s)), inf)
        store(rows, t * row_pitch, distance)
        nearest = at_most(nearest, distance)
    return nearest


@device
def _power(s: Pointer, logarithm: Tile, exponent: float) -> Tile:
    return exp2(at_most(logarithm * (exponent / 2), max_exponent(s)))


@device
def _affinities(job: Job, s: Pointer, tile: int, head: int, rows: Pointer, shift: Tile) -> Tile:
    """Turns `rows` from distances into `A * M`, and returns their sum."""
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    weights, weighted = (
        advance(s, job.at.weights + integers(job.tile_table)[tile]),
        job.mask.address,
    )
    total = splat(s, 0)
    if job.affinity == GAUSSIAN:
        for t in range(job.tap_count):
            affinity = exp2(shift - load(rows, t * row_pitch))
            if weighted:
                affinity *= load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
            store(rows, t * row_pitch, affinity)
            total += affinity
        return total
    alpha, exponent = parameter(s, job.alpha, head), parameter(s, job.exponent, head)
    for t in range(job.tap_count):
        weight = load(weights, taps[t * TAP_WORDS + DATA_OFFSET])
        affinity = _power(s, log2(load(rows, t * row_pitch)), exponent) + alpha
        affinity = where(weight, affinity * weight, 0)
        store(rows, t * row_pitch, affinity)
        total += affinity
    return total


@device
def _masked_share(job: Job, s: Pointer, tile: int) -> Tile:
    """`sum(t) M / sum(t) v`."""
    cell, taps = integers(job.tile_table)[tile], integers(job.tap_table)
    weight = present = splat(s, 0)
    for t in range(job.tap_count):
        weight += load(s, job.at.weights + cell + taps[t * TAP_WORDS + DATA_OFFSET])
        present += load(s, job.at.presence + cell + taps[t * TAP_WORDS + DATA_OFFSET])
    return weight / at_least(present, 1)


@device
def adapt(job: Job, s: Pointer, tile: int) -> None:
    """`K = A * M * gain`, with `gain` one over the divisor. Writes K, `gains` and `defined`."""
    _load_centres(job, s, tile)
    lane, row_pitch = tile * lanes(s), job.heads * job.kernel_pitch
    valid, defined, divisor = load(s, job.at.valid + lane), splat(s, 0), splat(s, 1)
    if job.mask.address and not job.normalize:
        divisor = _masked_share(job, s, tile)
    for head in range(job.heads):
        rows = advance(s, job.at.kernel + tile * job.kernel_step + head * job.kernel_pitch)
        nearest = _distances(job, s, tile, head, rows)
        total = _affinities(job, s, tile, head, rows, nearest if job.normalize else splat(s, 0))
        if job.normalize:
            divisor = total
        counts = where(valid, divisor, 0)
        gain, defined = where(counts, 1 / divisor, 0), where(counts, 1, defined)
        store(s, job.at.gains + head * job.output_spans.pitch + lane, gain)
        for t in range(job.tap_count):
            store(rows, t * row_pitch, where(gain, load(rows, t * row_pitch) * gain, 0))
    store(s, job.at.defined + lane, defined)


@device
def _slopes(job: Job, s: Pointer, tile: int, head: int, kernel: Pointer, rows: Pointer) -> None:
    """Turns `rows` from K's gradient into twice the distance's. It may overwrite K."""
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    mean = splat(s, 0)
    if job.normalize:
        for t in range(job.tap_count):
            mean = fma(load(rows, t * row_pitch), load(kernel, t * row_pitch), mean)
    if job.affinity == GAUSSIAN:
        for t in range(job.tap_count):
            k = load(kernel, t * row_pitch)
            slope = where(k, (mean - load(rows, t * row_pitch)) * k * (2 * LN2), 0)
            store(rows, t * row_pitch, slope)
            if job.sum_at.spatial_sigma >= 0:
                tap = taps[t * TAP_WORDS + TAP_INDEX]
                add_to_sum(job, job.sum_at.spatial_sigma, tap, lane_sum(slope))
        return
    _distances(job, s, tile, head, kernel)
    gain = load(s, job.at.gains + head * job.output_spans.pitch + tile * lanes(s))
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    exponent = parameter(s, job.exponent, head)
    grad_alpha = grad_exponent = splat(s, 0)
    for t in range(job.tap_count):
        weight, distance = (
            load(weights, taps[t * TAP_WORDS + DATA_OFFSET]),
            load(kernel, t * row_pitch),
        )
        factor = where(gain, where(weight, weight * gain, 0), 0)
        grad_affinity = where(factor, (load(rows, t * row_pitch) - mean) * factor, 0)
        logarithm = log2(distance)
        grad_log = grad_affinity * _power(s, logarithm, exponent)
        store(rows, t * row_pitch, where(factor, grad_log * exponent / distance, 0))
        grad_alpha += grad_affinity
        grad_exponent += where(factor, grad_log * logarithm, 0)
    if job.sum_at.alpha >= 0:
        add_to_sum(job, job.sum_at.alpha, head, lane_sum(grad_alpha))
    if job.sum_at.exponent >= 0:
        add_to_sum(job, job.sum_at.exponent, head, lane_sum(grad_exponent) * (LN2 / 2))


@device
def _spread(job: Job, s: Pointer, tile: int, g: int, slopes: Pointer) -> None:
    """Adds `slope * e * scale` to each neighbour's gradient, and takes it from the centre's."""
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    cell = g * job.guide_spans.pitch + integers(job.tile_table)[tile]
    guide, gradient = advance(s, job.at.guide + cell), advance(s, job.at.grad_guide + cell)
    centre, scale = load(s, job.at.centre + g * lanes(s)), s[job.at.scales + g]
    asymmetric, wanted = job.asymmetric, job.grad_guide.address
    grad_centre = grad_scale = splat(s, 0)
    for t in range(job.tap_count):
        offset, slope = taps[t * TAP_WORDS + GUIDE_OFFSET], load(slopes, t * row_pitch)
        e = load(guide, offset) - centre
        e = where(slope, at_least(e, 0) if asymmetric else e * scale, 0)
        grad_e = slope * e
        grad_centre -= grad_e
        grad_scale = fma(grad_e, e, grad_scale)
        if wanted:
            store(gradient, offset, fma(grad_e, scale, load(gradient, offset)))
    if job.grad_centre.address:
        at = job.at.grad_centres + g * job.output_spans.pitch + tile * lanes(s)
        store(s, at, grad_centre * scale)
    elif wanted:
        offset = job.centre_offset
        store(gradient, offset, fma(grad_centre, scale, load(gradient, offset)))
    if job.sum_at.sigma >= 0:
        add_to_sum(job, job.sum_at.sigma, g, lane_sum(grad_scale))


@device
def pull_back(job: Job, s: Pointer, tile: int) -> None:
    """From K's gradient on one tile to the block's guide gradient and the slot's sums."""
    _load_centres(job, s, tile)
    channels = job.guide_channels // job.heads
    for head in range(job.heads):
        row = tile * job.kernel_step + head * job.kernel_pitch
        slopes = advance(s, job.at.grad_kernel + row)
        _slopes(job, s, tile, head, advance(s, job.at.kernel + row), slopes)
        for g in range(head * channels, (head + 1) * channels):
            _spread(job, s, tile, g, slopes)
