# mypy: allow-untyped-decorators, no-warn-return-any
"""Gaussian pooling of few channels. It makes each weight where it is used, and never stores K.

    A[q,i] = 2 ^ -distance(q, i)       the squared differences of guide and position, over sigma
    y[c,q] = sum(i) A[q,i] * X[c,i] / sum(i) A[q,i] * X[C,i]

`X` is `x` times the mask, with the mask itself as one more channel, `C`. It is zero outside the
picture, so an absent tap needs no test. A patch has the planes of the guide, and then those of `X`.
"""

from __future__ import annotations

import math
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pacx.affinity.gaussian import SHRINK
from pacx.kernels.numba_cuda import basic, patch, views
from pacx.kernels.numba_cuda.arrays import Image, channel_or_zero, channels_at, load, store
from pacx.kernels.numba_cuda.builder import THREADS, WARP, Builder, positions
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import ONLY, Point, plus
from pacx.kernels.numba_cuda.patch import ROWS, Tiling, in_patch, in_tile, piece_at, tile_of
from pacx.kernels.numba_cuda.reals import ONE, ZERO, Block, Flat, Real, clear, entry, on_axes
from pacx.kernels.numba_cuda.weigh import output_mask
from pacx.kernels.numba_cuda.windows import Windows, contains, sum_of_lanes

TO_BASE_2 = np.float32(math.sqrt(0.5 / math.log(2)))  # exp(-e^2 / 2) = 2 ^ -(e * TO_BASE_2)^2
LN_2 = np.float32(math.log(2))
SHRUNK, UNSHRUNK = np.float32(SHRINK), np.float32(SHRINK**-2)
FARTHEST = np.finfo(np.float32).max
# Any fastmath flushes numbers below 2^-126 to zero, which makes exp2 one instruction and not five.
# This one allows no reordering, and keeps NaN and infinity.
FLUSHES = {"contract"}
MOST_PLANES = 16  # their sums fill a thread's registers


class Filter(NamedTuple):
    x: Image
    guide: Image
    mask: Image
    sigma: Flat
    spatial_sigma: Flat
    normalize: bool


@device
def _offsets(tiling: Tiling, first_tap: Point, dx: int) -> tuple[Real, Real, Real]:
    """From the middle of the window to the top of a piece's column."""
    return (
        np.float32(np.int32(first_tap[0] - (tiling.window[0] >> 1))),
        np.float32(np.int32(first_tap[1] - (tiling.window[1] >> 1))),
        np.float32(np.int32(first_tap[2] + dx - (tiling.window[2] >> 1))),
    )


@device
def _spatial_scales(spatial_sigma: Flat, unit: Real) -> tuple[Real, Real, Real]:
    a, b, c = on_axes(spatial_sigma)
    return TO_BASE_2 / a * unit, TO_BASE_2 / b * unit, TO_BASE_2 / c * unit


@device
def _falloffs(offsets: tuple[Real, ...], dy: int, scales: tuple[Real, ...]) -> tuple[Real, ...]:
    a, c = offsets[0] * scales[0], offsets[2] * scales[2]
    b = (offsets[1] + np.float32(dy)) * scales[1]
    return a * a, b * b, c * c


@device
def _smooth_row(dy: int, arguments: tuple[Any, ...]) -> None:
    """Adds one tap to each of a thread's outputs, or only looks for the nearest that has weight."""
    planes, z, scale, nearest, sums, (row, column, offsets, spatial), masked, searches = arguments
    guides, channels = z.shape[1], sums.shape[1]
    a, b, c = _falloffs(offsets, dy, spatial)
    for r in range(ROWS):
        distance = a + c + b
        for g in range(guides):
            e = (planes[g, row + r + dy, column] - z[r, g]) * scale[g] * (SHRUNK if masked else ONE)
            distance += e * e
        if masked:
            distance = FARTHEST if distance > FARTHEST else distance  # min() would lose a NaN
            has_weight = planes[guides + channels - 1, row + r + dy, column] != ZERO
            if searches:
                nearest[r] = distance if has_weight and distance < nearest[r] else nearest[r]
                continue
            weight = math.exp2((nearest[r] - distance) * UNSHRUNK) if has_weight else ZERO
        else:
            weight = math.exp2(-distance)
        for k in range(channels):
            sums[r, k] += weight * planes[guides + k, row + r + dy, column]


@cache
def forward_kernel(C: int, G: int, piece: tuple[int, int], IS_CUT: bool, MASKED: bool) -> Any:
    PIECE_ROWS, (HEIGHT, WIDTH) = piece[0], patch.patch_shape(piece)
    PLANES, SUMS = G + C + 1, C + 1

    @cuda.jit(fastmath=FLUSHES)
    def bilateral(
        w: Windows, tiling: Tiling, f: Filter, start: Image, y: Image, keeps: bool, divisors: Image
    ) -> None:
        """A block writes a tile of `y`, and if it `keeps` them, of the divisors.

        With no mask the middle tap has the largest weight, 1. With one, a first sweep finds the
        nearest tap that has weight, and its distance is subtracted from all.
        """
        planes = cuda.shared.array((PLANES, HEIGHT, WIDTH), np.float32)
        n, corner = tile_of(w, tiling, cuda.blockIdx.x)
        if n >= w.batch:
            return
        row, column = in_tile()
        z = cuda.local.array((ROWS, G), np.float32)
        sums = cuda.local.array((ROWS, SUMS), np.float32)
        scale, nearest = cuda.local.array(G, np.float32), cuda.local.array(ROWS, np.float32)
        spatial = _spatial_scales(f.spatial_sigma, SHRUNK if MASKED else ONE)
        middle = tiling.window[0] >> 1, tiling.window[1] >> 1, tiling.window[2] >> 1
        clear(sums)
        for g in range(G):
            scale[g] = TO_BASE_2 / entry(f.sigma, g)
        for r in range(ROWS):
            i = plus(plus(corner, (ONLY, row + r, column)), plus(tiling.first_tap, middle))
            nearest[r] = FARTHEST
            for g in range(G):
                z[r, g] = load(f.guide, n, g, i) if contains(w.reached, i) else ZERO

        for number in range(-tiling.piece_count if MASKED else 0, tiling.piece_count):
            searches = MASKED and number < 0
            index = abs(number + searches)
            first_tap, patch_corner, rows, columns = piece_at(tiling, index, corner)
            cuda.syncthreads()
            element = cuda.threadIdx.x
            while element < HEIGHT * WIDTH:
                a, b, i = in_patch(element, WIDTH, patch_corner)
                m = ZERO
                if contains(w.reached, i):
                    m = load(f.mask, n, ONLY, i) if MASKED else ONE
                guide = channels_at(f.guide, n, ONLY, i, m != ZERO)
                x = channels_at(f.x, n, ONLY, i, m != ZERO)
                for g in range(G):
                    planes[g, a, b] = channel_or_zero(guide, g, G, m != ZERO)
                for k in range(C):
                    planes[G + k, a, b] = m * channel_or_zero(x, k, C, m != ZERO)
                planes[G + C, a, b] = m
                element = np.int32(element + THREADS)
            cuda.syncthreads()
            for dx in range(columns):
                place = row, column + dx & 63, _offsets(tiling, first_tap, dx), spatial
                arguments = planes, z, scale, nearest, sums, place, MASKED, searches
                patch.for_each_row(_smooth_row, rows if IS_CUT else PIECE_ROWS, arguments)

        for r in range(ROWS):
            q, divisor = plus(corner, (ONLY, row + r, column)), sums[r, C] if f.normalize else ONE
            if contains(w.owned, q):
                for k in range(C):
                    mean = sums[r, k] / divisor if divisor != ZERO else ZERO
                    store(y, n, k, q, load(start, n, k, q) + mean)
                if keeps:
                    store(divisors, n, ONLY, q, divisor)

    return bilateral


class Gradients(NamedTuple):
    grad_y: Image
    y: Image  # these two only if normalised
    divisors: Image
    x: Image
    guide: Image
    sigmas: Image  # (blocks, G + 3, warps), yet to be summed: `sigma`, then `spatial_sigma`
    wants_x: bool
    wants_guide: bool


@device
def _gradient_planes(
    values: Block, guides: int, f: Filter, grads: Gradients, n: int, i: Point, inside: bool
) -> None:
    """A pixel's guide, `X` and `U`."""
    channels = (values.size - guides) // 2 - 1
    for j in range(values.size):
        values[j] = ZERO
    if inside:
        for g in range(guides):
            values[g] = load(f.guide, n, g, i)
        share, common = ONE / load(grads.divisors, n, ONLY, i), ZERO
        for k in range(channels):
            u = load(grads.grad_y, n, k, i) * share
            values[guides + k], values[guides + channels + 1 + k] = load(f.x, n, k, i), u
            common += u * load(grads.y, n, k, i) if f.normalize else ZERO
        values[guides + channels], values[values.size - 1] = ONE, -common


@device
def _gradient_row(dy: int, arguments: tuple[Any, ...]) -> None:
    planes, own, scale, grad_x, grad_guide, sigmas, (row, column, offsets, spatial) = arguments
    guides, channels = grad_guide.shape[1], grad_x.shape[1]
    first_x, first_u = guides, guides + channels + 1
    a, b, c = _falloffs(offsets, dy, spatial)
    for r in range(ROWS):
        distance, both, there = a + c + b, ZERO, row + r + dy
        for g in range(guides):
            e = (planes[g, there, column] - own[r, g]) * scale[g]
            distance += e * e
        weight = math.exp2(-distance)
        for k in range(channels):
            grad_x[r, k] += weight * planes[first_u + k, there, column]
        for k in range(channels + 1):
            both += own[r, first_u + k] * planes[first_x + k, there, column]
            both += own[r, first_x + k] * planes[first_u + k, there, column]
        slope = weight * both
        if slope != ZERO:  # a tap of no weight may be infinitely far
            for g in range(guides):
                e = (planes[g, there, column] - own[r, g]) * scale[g]
                grad_guide[r, g] += slope * e
                sigmas[0, g] += slope * e * e
            sigmas[0, guides] += slope * a
            sigmas[0, guides + 1] += slope * b
            sigmas[0, guides + 2] += slope * c


@cache
def gradient_kernel(C: int, G: int, piece: tuple[int, int], IS_CUT: bool, LEARNS: bool) -> Any:
    PIECE_ROWS, (HEIGHT, WIDTH) = piece[0], patch.patch_shape(piece)
    PLANES, SIGMAS = G + 2 * C + 2, G + 3

    @cuda.jit(fastmath=FLUSHES)
    def bilateral_gradient(w: Windows, tiling: Tiling, f: Filter, grads: Gradients) -> None:
        """With "same" padding and no mask, `A[p,i] = A[i,p]`, so one sweep serves both ways.

            U = (grad_y, -sum(c) grad_y * y) / divisor      the gradient of y's two sums
            slope[p,i] = A[p,i] * sum(c) U[c,p] * X[c,i] + U[c,i] * X[c,p]
            grad_x[c,p] = sum(i) A[p,i] * U[c,i]
            grad_guide[g,p] = sum(i) slope[p,i] * (guide[g,i] - guide[g,p]) / sigma^2

        A block writes a tile of both. If it `LEARNS`, each warp writes its terms of the sigmas'.
        """
        planes = cuda.shared.array((PLANES, HEIGHT, WIDTH), np.float32)
        n, corner = tile_of(w, tiling, cuda.blockIdx.x)
        if n >= w.batch:
            return
        row, column = in_tile()
        own = cuda.local.array((ROWS, PLANES), np.float32)
        values = cuda.local.array(PLANES, np.float32)
        grad_x = cuda.local.array((ROWS, C), np.float32)
        grad_guide = cuda.local.array((ROWS, G), np.float32)
        scale, sigmas = cuda.local.array(G, np.float32), cuda.local.array((1, SIGMAS), np.float32)
        spatial = _spatial_scales(f.spatial_sigma, ONE)
        clear(grad_x)
        clear(grad_guide)
        clear(sigmas)
        for g in range(G):
            scale[g] = TO_BASE_2 / entry(f.sigma, g)
        for r in range(ROWS):
            p = plus(corner, (ONLY, row + r, column))
            _gradient_planes(values, G, f, grads, n, p, contains(w.owned, p))
            for j in range(PLANES):
                own[r, j] = values[j]

        for number in range(tiling.piece_count):
            first_tap, patch_corner, rows, columns = piece_at(tiling, number, corner)
            cuda.syncthreads()
            for element in range(cuda.threadIdx.x & THREADS - 1, HEIGHT * WIDTH, THREADS):
                a, b, i = in_patch(element, WIDTH, patch_corner)
                _gradient_planes(values, G, f, grads, n, i, contains(w.owned, i))
                for j in range(PLANES):
                    planes[j, a, b] = values[j]
            cuda.syncthreads()
            for dx in range(columns):
                place = row, column + dx & 63, _offsets(tiling, first_tap, dx), spatial
                arguments = planes, own, scale, grad_x, grad_guide, sigmas, place
                patch.for_each_row(_gradient_row, rows if IS_CUT else PIECE_ROWS, arguments)

        for r in range(ROWS):
            p = plus(corner, (ONLY, row + r, column))
            for k in range(C):
                if grads.wants_x and contains(w.owned, p):
                    store(grads.x, n, k, p, grad_x[r, k])
            for g in range(G):
                if grads.wants_guide and contains(w.owned, p):
                    store(grads.guide, n, g, p, grad_guide[r, g] * scale[g] * (LN_2 + LN_2))
        if LEARNS:
            for j in range(SIGMAS):  # each pair was met from both its ends
                sigma = entry(f.sigma, j) if j < G else on_axes(f.spatial_sigma)[j - G]
                total = sum_of_lanes(sigmas[0, j], WARP) * LN_2 / sigma
                if column == 0:
                    store(grads.sigmas, cuda.blockIdx.x + ONLY, j, (ONLY, ONLY, row // ROWS), total)

    return bilateral_gradient


def _piece(w: Windows, planes: int) -> tuple[int, int]:
    pieces = (patch.piece_of(w, side) for side in range(patch.LONGEST_SIDE, 0, -1))
    return next(p for p in pieces if planes * prod(patch.patch_shape(p)) <= patch.SHARED_FLOATS)


def serves(b: Builder) -> bool:
    """Whether these kernels take a fused stage. What gradients are wanted must not decide."""
    problem, options, is_forward = b.problem, b.problem.options, b.stage.is_forward
    extras = problem.has_center or problem.has_logits or "weight" in b.arrays or problem.heads > 1
    is_gaussian = (options.operator, options.affinity) == ("pool", "gaussian")
    if extras or options.transposed or not is_gaussian or not patch.suits(b, b.windows()):
        return False
    if problem.guide_channels + (problem.in_channels + 1) * (1 if is_forward else 2) > MOST_PLANES:
        return False
    if problem.masked:
        return is_forward and options.normalize
    return all(a.pad <= a.middle if is_forward else a.pad == a.middle for a in b.geometry.axes)


def add_launches(b: Builder) -> None:
    problem, w = b.problem, b.windows()
    channels, guides, space = problem.in_channels, problem.guide_channels, b.geometry.output
    sigmas = b.parameter("sigma"), b.parameter("spatial_sigma", math.inf)
    f = Filter(b.image("x"), b.image("guide"), b.image("mask"), *sigmas, problem.options.normalize)

    def add(make: Any, planes: int, flag: bool, *arguments: Any) -> None:
        piece = _piece(w, planes)
        tiling = patch.tiling(w, piece)
        kernel = make(channels, guides, piece, patch.is_cut(w, piece), flag)
        b.add(kernel, w.batch * prod(tiling.tiles) * THREADS, w, tiling, f, *arguments)

    y, divisors = b.image("y"), views.image(b.constant(1))
    keeps = "output_mask" in b.arrays or (f.normalize and not b.stage.is_forward)
    if keeps:
        divisors = views.image(b.scratch("divisors", w.batch, 1, *space))
    if keeps and not b.stage.is_forward:
        y = views.image(b.scratch("y", w.batch, channels, *space))
    if keeps or b.stage.is_forward:
        start = b.start_of("y") if b.stage.is_forward else views.image(b.constant(0))
        add(forward_kernel, guides + channels + 1, problem.masked, start, y, keeps, divisors)
    if "output_mask" in b.arrays:
        b.add(output_mask, positions(w), w, 1, divisors, b.image("output_mask"))
    if b.stage.is_forward:
        return

    learns = not b.stage.arrays.keys().isdisjoint(("sigma", "spatial_sigma"))
    blocks = w.batch * prod(patch.tiling(w, (1, 1)).tiles)
    shape = (blocks, guides + 3, 1, 1, THREADS // WARP)
    terms = b.scratch("terms of the sigmas", *shape) if learns else b.constant(0)
    results = b.image("grad_x"), b.image("grad_guide"), views.image(terms)
    grads = Gradients(b.image("grad_y"), y, divisors, *results, b.wants("x"), b.wants("guide"))
    add(gradient_kernel, guides + 2 * channels + 2, learns, grads)
    if learns:
        basic.sum_by_channel(b, "sigma", views.part(terms, 1, 0, guides))
        basic.sum_by_channel(b, "spatial_sigma", views.part(terms, 1, guides + 3 - b.rank, b.rank))
