"""The arithmetic of ops/pool_few_channels.py, on one strip.

A strip is a run of pixels `p`, its near end. Each is paired with the pixels `q` of one row of the
window, which are its far end. Its affinities and slopes stay in the first-level cache, a row for
each tap, and are added at once to the sums of both ends.

Loads bound these loops, so each serves as much as it can: channels go in groups of three, and those
that are left one by one.

With `u = grad_y / divisor` and `v = sum(c) u * y` (`grad_y` and zero, if not normalised):

    grad_x[p] = sum(q) A[p, q] * u[q]
    slope[p, q] = A[p, q] * (sum(c) (u[p] * x[q] + u[q] * x[p]) - v[p] - v[q])
    grad_guide[p] = sum(q) slope[p, q] * (guide[q] - guide[p]) / sigma^2
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.job import Guided, Image
from pacx.kernels.numba_cpu.simd.pointers import Call, Pointer, Reals
from pacx.kernels.numba_cpu.simd.prefetching import prefetch_queued
from pacx.kernels.numba_cpu.simd.records import Record
from pacx.kernels.numba_cpu.simd.stacks import (
    load_stack,
    next_stack,
    plus_dot,
    repeated,
    store_stack,
)
from pacx.kernels.numba_cpu.simd.tiles import (
    exp2,
    fma,
    lanes,
    load,
    load_like,
    register_lanes,
    splat,
    splat_single,
    store,
    where,
)
from pacx.kernels.numba_cpu.target import HAS_32_REGISTERS

# The plan specialises the routines for these.
REGISTERS = 1  # of pixels at a time
CHANNELS = 1  # in a group
HAS_MORE = False  # the guide has more than one group
SUMS_DIVISORS = PULLS = False  # see `add_terms`


class End(Record):
    """One end of a strip. Its pixel `i` has the affinities `first + t * row_step + i`, for
    `t < taps`, to the pixels `neighbour + t + i`."""

    start: int
    length: int
    taps: int
    first: int
    row_step: int
    neighbour: int
    has_outputs: int  # or else it lies in a slice of the halo, whose sums are not needed


class WindowRow(Record):
    """A row of the window's first half. The last is the middle row, up to the middle tap."""

    z: int  # from the middle
    y: int
    taps: int
    index: int  # of its first tap, in the flattened window


class Step(Record):
    """One group's share of the work on a strip."""

    routine: Call  # takes `(job, end, channel)`
    is_far: int
    channel: int


class Pairs(Guided):
    """The planes of `y` are the sums, and those of `grad_y` the values that are summed: `u`, with
    `v` after it. In forward they are the planes of `x`. Those of `grad_x` are the sums."""

    room: Reals  # a strip's far end reads up to a window before the first plane
    presence: Image  # in the plane of the divisors, before those are summed
    divisors: Reals
    scale_tiles: Reals  # each guide channel's scale, in all lanes
    sum_planes: int  # those of y, the divisors and the guide's gradient, which lie end to end
    radius_z: int
    radius_y: int
    radius_x: int
    window_rows: Pointer[WindowRow]
    window_row_count: int

    near: End  # of the strip in hand
    far: End
    first_index: int  # of its first tap, in the flattened window
    longest_strip: int
    margin: Reals  # a row of zeros, which the rows of the next two follow
    affinities: Reals
    slopes: Reals
    row_pitch: int
    row_count: int  # of those two

    make_affinities: Call
    steps: Pointer[Step]  # first those of `make_slopes`, and then those of `add_terms`
    slope_steps: int
    step_count: int
    divide: Call


def make_affinities(job: Pairs) -> None:
    """The guide's first channel is infinite where there is no input, so `A` is zero there.

    Its first group stays in registers for all taps.
    """
    near, pitch, zero, scales = job.near, job.x_pitch, splat(job, 0), job.scale_tiles
    factor = -job.scales[0] * job.scales[0] if job.has_one_scale else -1.0
    falloff, taps, row_pitch = job.falloff + job.first_index, near.taps, job.row_pitch
    has_one_scale, guides = job.has_one_scale, job.guide_channels
    for i in range(0, near.length, lanes(job)):
        own, others = job.guide.planes + (near.start + i), job.guide.planes + (near.neighbour + i)
        center, row = load_stack(zero, own, pitch, CHANNELS), job.affinities + i
        for t in range(taps):
            differences = load_stack(zero, others + t, pitch, CHANNELS) - center
            if not has_one_scale:
                differences *= load_stack(zero, scales, lanes(job), CHANNELS)
            squares = plus_dot(zero, differences, differences)
            if HAS_MORE:
                for g in range(CHANNELS, guides):
                    difference = load(others, g * pitch + t) - load(own, g * pitch)
                    if not has_one_scale:
                        difference *= job.scales[g]
                    squares = fma(difference, difference, squares)
            power = fma(squares, factor, -falloff[t])
            store(row, t * row_pitch, exp2(power) if HAS_32_REGISTERS else power)
        prefetch_queued(job.prefetches, 3)
    if not HAS_32_REGISTERS:  # which the exponential needs to itself
        for t in range(near.taps):
            row = job.affinities + t * job.row_pitch
            for i in range(0, near.length, lanes(job)):
                store(row, i, exp2(load(row, i)))


def make_slopes(job: Pairs, near: End, channel: int) -> None:
    """The first group starts each slope with `v`, and the last multiplies it by `A`."""
    pitch, zero = job.x_pitch, repeated(splat_single(job, 0), REGISTERS)
    x, u = job.x.planes + channel * pitch, job.grad_y.planes + channel * pitch
    v, is_last = job.grad_y.planes + job.channels * pitch, channel + CHANNELS == job.channels
    affinities, slopes, row_pitch = job.affinities, job.slopes, job.row_pitch
    start, neighbour, taps = near.start, near.neighbour, near.taps
    for i in range(0, near.length, REGISTERS * register_lanes(job)):
        p, row = start + i, i
        own_x = load_stack(zero, x + p, pitch, CHANNELS)
        own_u, own_v = load_stack(zero, u + p, pitch, CHANNELS), load_like(zero, v, p)
        for q in range(neighbour + i, neighbour + i + taps):
            slope = load_like(zero, slopes, row) if channel else -own_v - load_like(zero, v, q)
            slope = plus_dot(slope, own_u, load_stack(zero, x + q, pitch, CHANNELS))
            slope = plus_dot(slope, own_x, load_stack(zero, u + q, pitch, CHANNELS))
            store(slopes, row, slope * load_like(zero, affinities, row) if is_last else slope)
            row += row_pitch


def add_terms(job: Pairs, end: End, channel: int) -> None:
    """At one end, `y += sum(t) A[t] * values[t]`, and perhaps `divisors += sum(t) A[t]`.

    If it `PULLS`, `grad_guide += sum(t) slope[t] * (guide[t] - guide)` instead. The sums go on from
    where they were, so it does not matter where a strip ends.
    """
    pitch, zero = job.x_pitch, repeated(splat_single(job, 0), REGISTERS)
    if PULLS:
        rows, inputs, outputs = job.slopes, job.guide.planes, job.grad_guide.planes
    else:
        rows, inputs, outputs = job.affinities, job.grad_y.planes, job.y.planes
    rows, row_step, taps = rows + end.first, end.row_step, end.taps
    own, others = channel * pitch + end.start, inputs + (channel * pitch + end.neighbour)
    divisors = job.divisors + end.start
    for i in range(0, end.length, REGISTERS * register_lanes(job)):
        sums = load_stack(zero, outputs + (own + i), pitch, CHANNELS)
        values = load_stack(zero, others + i, pitch, CHANNELS)
        if PULLS:
            center = load_stack(zero, inputs + (own + i), pitch, CHANNELS)
        if SUMS_DIVISORS:
            total = load_like(zero, divisors, i)
        for t in range(taps):
            weight = load_like(zero, rows, t * row_step + i)
            if PULLS:
                sums = fma(weight, where(weight, values - center, 0), sums)
            else:
                sums = fma(weight, values, sums)
            if SUMS_DIVISORS:
                total += weight
            values = next_stack(zero, others + (i + t + 1), pitch, values)
        store_stack(zero, outputs + (own + i), pitch, sums)
        if SUMS_DIVISORS:
            store(divisors, i, total)
