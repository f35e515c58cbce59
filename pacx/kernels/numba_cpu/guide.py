"""The guide stage on one tile: from the packed guide to K, and from K's gradient back.

Row `tap * heads + head` of the kernel's planes is K for that tap and head; it is zero on lanes
that hold no output. An affinity is a function of one distance, and brings two stages:

- `affinities` leaves `A * M` in the head's rows and, if normalising, their sum in `divisor`;
- `slopes` turns the rows of K's gradient into twice the distance's. It may overwrite K.
"""

from __future__ import annotations

from math import inf

from pacx.kernels.numba_cpu.jit import call, device
from pacx.kernels.numba_cpu.job import DATA_OFFSET, GUIDE_OFFSET, TAP_INDEX, TAP_WORDS, Job
from pacx.kernels.numba_cpu.scalars import add_to_sum
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers, reals
from pacx.kernels.numba_cpu.simd.tiles import (
    Tile,
    at_least,
    at_most,
    fma,
    lane_sum,
    lanes,
    largest,
    load,
    splat,
    store,
    where,
)

Head = tuple[Pointer, Pointer, Pointer, Pointer, int, int]


@device
def load_centres(job: Job, s: Pointer, tile: int) -> None:
    source = job.at.guide + integers(job.tile_table)[tile] + job.centre_offset
    pitch = job.guide_spans.pitch
    if job.centre.address:
        source, pitch = job.at.centres + tile * lanes(s), job.output_spans.pitch
    for g in range(job.guide_channels):
        store(s, job.at.centre + g * lanes(s), load(s, source + g * pitch))


@device
def head_inputs(job: Job, s: Pointer, tile: int, head: int) -> Head:
    """What `negated_distance` reads, fetched once before a loop over taps."""
    channels, pitch = job.guide_channels // job.heads, job.guide_spans.pitch
    first = head * channels
    guide = advance(s, job.at.guide + first * pitch + integers(job.tile_table)[tile])
    centre, scales = advance(s, job.at.centre + first * lanes(s)), reals(s, job.scales.address)
    return guide, centre, advance(scales, first), reals(s, job.falloff.address), channels, pitch


@device
def _less_square(total: Tile, e: Tile, scale: float, asymmetric: int) -> Tile:
    e = at_least(e, 0) if asymmetric else e * scale
    return fma(-e, e, total)


@device
def negated_distance(head: Head, tap: Pointer, asymmetric: int) -> Tile:
    """`-falloff[t] - sum(g) (scale[g] * e)^2`: the sign that the exponential wants is free here."""
    guide, centre, scales, falloff, channels, pitch = head
    neighbour = advance(guide, tap[GUIDE_OFFSET])
    total = splat(guide, -falloff[tap[TAP_INDEX]])
    total = _less_square(total, load(neighbour, 0) - load(centre, 0), scales[0], asymmetric)
    for g in range(1, channels):
        e = load(neighbour, g * pitch) - load(centre, g * lanes(guide))
        total = _less_square(total, e, scales[g], asymmetric)
    return total


@device
def distances(job: Job, s: Pointer, tile: int, head: int, rows: Pointer, ceiling: float) -> Tile:
    """Puts each tap's distance in `rows`, or infinity if it does not count. Returns the least."""
    inputs, tap = head_inputs(job, s, tile, head), integers(job.tap_table)
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    asymmetric, row_pitch = job.asymmetric, job.heads * job.kernel_pitch
    nearest = splat(s, largest(s))
    for t in range(job.tap_count):
        distance = at_most(-negated_distance(inputs, tap, asymmetric), ceiling)
        counted = where(load(weights, tap[DATA_OFFSET]), distance, inf)
        store(rows, t * row_pitch, counted)
        nearest, tap = at_most(nearest, counted), advance(tap, TAP_WORDS)
    return nearest


def masked_share(job: Job, s: Pointer, tile: int) -> None:
    """`divisor = sum(t) M / sum(t) v`."""
    cell, taps = integers(job.tile_table)[tile], integers(job.tap_table)
    weight = present = splat(s, 0)
    for t in range(job.tap_count):
        weight += load(s, job.at.weights + cell + taps[t * TAP_WORDS + DATA_OFFSET])
        present += load(s, job.at.presence + cell + taps[t * TAP_WORDS + DATA_OFFSET])
    store(s, job.at.divisor, weight / at_least(present, 1))


@device
def load_divisor(job: Job, s: Pointer, tile: int, head: int) -> tuple[Tile, Tile]:
    """The divisor and the gain. Both are zero on a lane that has no output."""
    divisor = load(s, job.at.divisors + head * job.output_spans.pitch + tile * lanes(s))
    return divisor, where(divisor, 1 / divisor, 0)


def adapt(job: Job, s: Pointer, tile: int) -> None:
    """`K = A * M * gain`, with `gain` one over the divisor. Writes K, `divisors` and `defined`.

    Forward leaves the gain out where it is one, or where pooling can apply it to its sums.
    """
    load_centres(job, s, tile)
    lane, row_pitch = tile * lanes(s), job.heads * job.kernel_pitch
    valid, defined = load(s, job.at.valid + lane), splat(s, 0)
    taps = integers(job.tap_table)
    weights = advance(s, job.at.weights + integers(job.tile_table)[tile])
    store(s, job.at.divisor, 1)
    call(job.stages.masked_share, (job, s, tile))
    for head in range(job.heads):
        rows = advance(s, job.at.kernel + tile * job.kernel_step + head * job.kernel_pitch)
        call(job.stages.affinities, (job, s, tile, head, rows))
        at = job.at.divisors + head * job.output_spans.pitch + lane
        store(s, at, where(valid, load(s, job.at.divisor), 0))
        divisor, gain = load_divisor(job, s, tile, head)
        defined = where(divisor, 1, defined)
        for t in range(job.tap_count * job.applies_gain):
            counts = where(load(weights, taps[t * TAP_WORDS + DATA_OFFSET]), divisor, 0)
            store(rows, t * row_pitch, where(counts, load(rows, t * row_pitch) * gain, 0))
    store(s, job.at.defined + lane, defined)


@device
def mean_gradient(job: Job, s: Pointer, kernel: Pointer, gradient: Pointer) -> Tile:
    """`sum(t) K * grad_K`: what normalising takes from each tap's gradient."""
    mean, row_pitch = splat(s, 0), job.heads * job.kernel_pitch
    for t in range(job.tap_count * job.normalize):
        mean = fma(load(gradient, t * row_pitch), load(kernel, t * row_pitch), mean)
    return mean


@device
def _spread(job: Job, s: Pointer, tile: int, g: int, slopes: Pointer) -> None:
    """Adds `slope * e * scale` to each neighbour's gradient, and takes it from the centre's."""
    taps, row_pitch = integers(job.tap_table), job.heads * job.kernel_pitch
    cell = g * job.guide_spans.pitch + integers(job.tile_table)[tile]
    guide, gradient = advance(s, job.at.guide + cell), advance(s, job.at.grad_guide + cell)
    centre, scale = load(s, job.at.centre + g * lanes(s)), reals(s, job.scales.address)[g]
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


def pull_back(job: Job, s: Pointer, tile: int) -> None:
    """From K's gradient on one tile to the block's guide gradient and the slot's sums."""
    load_centres(job, s, tile)
    channels = job.guide_channels // job.heads
    for head in range(job.heads):
        row = tile * job.kernel_step + head * job.kernel_pitch
        kernel, rows = advance(s, job.at.kernel + row), advance(s, job.at.grad_kernel + row)
        call(job.stages.slopes, (job, s, tile, head, kernel, rows))
        for g in range(head * channels, (head + 1) * channels):
            _spread(job, s, tile, g, rows)
