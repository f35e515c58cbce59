"""What affinities of a squared distance share. `e = (f - z) * scale`, or `max(f - z, 0)`."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Tap
from pacx.kernels.numba_cpu.ops.adapt import Adapting, put_center_gradient
from pacx.kernels.numba_cpu.simd.pointers import Reals
from pacx.kernels.numba_cpu.simd.tiles import Tile, at_least, fma, lanes, load, splat, store, where


@inlined
def _difference(f: Tile, z: Tile, scale: float, asymmetric: bool) -> Tile:
    return at_least(f - z, 0) if asymmetric else (f - z) * scale


@inlined
def negated_distance(
    job: Adapting, tile: int, head: int, tap: Tap, asymmetric: bool, unit: float, offset: float
) -> Tile:
    """`-offset - sum(g) (e * unit)^2`: the sign that an exponential wants is free here."""
    first, center, pitch = head * job.head_guides, job.tile_center, job.guide_pitch
    guide = job.guide.planes + (first * pitch + job.tiles[tile] + tap.guide_offset)
    e = _difference(load(guide, 0), load(center, 0), job.scales[first], asymmetric) * unit
    total = fma(-e, e, -offset)
    for g in range(1, job.head_guides):
        z = load(center, g * lanes(job))
        e = _difference(load(guide, g * pitch), z, job.scales[first + g], asymmetric) * unit
        total = fma(-e, e, total)
    return total


@inlined
def spread(
    job: Adapting, tile: int, g: int, slopes: Reals, factor: float, asymmetric: bool
) -> None:
    """Adds `factor * slope * e * scale` to the gradient of each neighbour in guide channel `g`, and
    takes it from the center's."""
    place = g * job.guide_pitch + job.tiles[tile]
    guide, gradient = job.guide.planes + place, job.grad_guide.planes + place
    center, scale = load(job.tile_center, g % job.head_guides * lanes(job)), job.scales[g]
    total = splat(job, 0)
    # Column by column: a load must wait for a store that it overlaps to leave the core.
    for column in range(job.window_x):
        t = column
        while t < job.tap_count:
            offset, slope = job.taps[t].guide_offset, load(slopes, t * job.tap_pitch)
            e = where(slope, _difference(load(guide, offset), center, scale, asymmetric), 0)
            pull = slope * e
            total += pull
            if job.grad_guide.address:
                store(gradient, offset, fma(pull, factor * scale, load(gradient, offset)))
            t += job.window_x
    put_center_gradient(job, tile, g, total * (-factor * scale))


@inlined
def weighted_squares(job: Adapting, tile: int, g: int, slopes: Reals) -> Tile:
    """`sum(t) slope * e^2` in guide channel `g`."""
    guide = job.guide.planes + (g * job.guide_pitch + job.tiles[tile])
    center, total = load(job.tile_center, g % job.head_guides * lanes(job)), splat(job, 0)
    for t in range(job.tap_count):
        slope = load(slopes, t * job.tap_pitch)
        e = where(slope, (load(guide, job.taps[t].guide_offset) - center) * job.scales[g], 0)
        total = fma(slope * e, e, total)
    return total
