"""The dot product, `A = exp(scale * sum(g) f * z - falloff)`."""

from __future__ import annotations

from pacx.kernels.numba_cpu.affinity import exponential
from pacx.kernels.numba_cpu.affinity.base import Affinity
from pacx.kernels.numba_cpu.affinity.exponential import prepare_falloff, put_exponent
from pacx.kernels.numba_cpu.job import Job, Task
from pacx.kernels.numba_cpu.ops.adapt import kernel_rows, load_centers, put_center_gradient
from pacx.kernels.numba_cpu.ops.vectors import add_to_gradient, element
from pacx.kernels.numba_cpu.simd.tiles import fma, lane_sum, lanes, load, splat, store, where

SCALE = 1


def prepare(job: Job, task: Task) -> None:
    prepare_falloff(job, 1.0)


def exponents(job: Job, tile: int, head: int) -> None:
    rows, pitch = kernel_rows(job, job.planes.kernel, tile, head), job.guide_pitch
    guide = job.planes.guide + (head * job.head_guides * pitch + job.tiles[tile])
    scale = element(job.parameters[SCALE], head)
    for t in range(job.tap_count):
        tap, dot = job.taps[t], splat(job, 0)
        for g in range(job.head_guides):
            z = load(job.planes.center, g * lanes(job))
            dot = fma(load(guide + tap.guide_offset, g * pitch), z, dot)
        put_exponent(job, rows, t, fma(dot, scale, -job.falloff[tap.index]))


def pull_back(job: Job, tile: int, head: int) -> None:
    """`grad_f += scale * slope * z` and `grad_z = scale * sum(t) slope * f`."""
    slopes = kernel_rows(job, job.planes.grad_kernel, tile, head)
    scale, grad_scale = element(job.parameters[SCALE], head), splat(job, 0)
    load_centers(job, tile, head)
    for i in range(job.head_guides):
        g, z = head * job.head_guides + i, load(job.planes.center, i * lanes(job))
        cell, total = g * job.guide_pitch + job.tiles[tile], splat(job, 0)
        for t in range(job.tap_count):
            slope, at = load(slopes, t * job.tap_pitch), cell + job.taps[t].guide_offset
            total = fma(slope, where(slope, load(job.planes.guide, at), 0), total)
            if job.grad_guide.address:
                grad_f = fma(slope, where(slope, z * scale, 0), load(job.planes.grad_guide, at))
                store(job.planes.grad_guide, at, grad_f)
        put_center_gradient(job, tile, g, total * scale)
        grad_scale += where(total, total * z, 0)
    if job.parameters[SCALE].wants_gradient:
        add_to_gradient(job, job.parameters[SCALE], head, lane_sum(grad_scale))


def exponents_from_dots(job: Job, tile: int, head: int) -> None:
    rows, scale = kernel_rows(job, job.planes.kernel, tile, head), job.parameters[SCALE]
    dots, factor = kernel_rows(job, job.planes.dots, tile, head), element(scale, head)
    for t in range(job.tap_count):
        score = fma(load(dots, t * job.tap_pitch), factor, -job.falloff[job.taps[t].index])
        put_exponent(job, rows, t, score)


def pull_back_to_dots(job: Job, tile: int, head: int) -> None:
    """Puts each dot product's gradient in its place."""
    slopes, scale = kernel_rows(job, job.planes.grad_kernel, tile, head), job.parameters[SCALE]
    dots, factor = kernel_rows(job, job.planes.dots, tile, head), element(scale, head)
    grad_scale = splat(job, 0)
    for t in range(job.tap_count):
        slope = load(slopes, t * job.tap_pitch)
        grad_scale += where(slope, slope * load(dots, t * job.tap_pitch), 0)
        store(dots, t * job.tap_pitch, slope * factor)
    if scale.wants_gradient:
        add_to_gradient(job, scale, head, lane_sum(grad_scale))


AFFINITY = Affinity(
    parameters=("spatial_sigma", "scale"),
    flags=(),
    prepare=prepare,
    forward=lambda problem: exponential.forward(problem) | {"exponents": exponents},
    backward=lambda problem: exponential.backward(problem) | {"pull_back": pull_back},
    from_dots={"exponents": exponents_from_dots, "pull_back": pull_back_to_dots},
)
