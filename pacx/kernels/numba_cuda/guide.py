# mypy: allow-untyped-decorators
"""From the guide to the adapting kernel `K`, and back.

Both affinities are functions of the squared distance `D = sum(g) (e / sigma)^2`, where `sigma` is
1 for the inverse power. Backward first finds `slope = 2 * dLoss/dD`, which is all that the guide's
gradient needs to know of the affinity.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from pacx.kernels.numba_cuda.indexing import (
    HALF,
    ZERO,
    Array,
    Axes,
    Point,
    Real,
    input_of,
    output_of,
    owned,
    split_pixel,
    window,
)


class Differences(NamedTuple):
    """What `e` and `D` are made of."""

    axes: Axes  # into the guide
    guide: Array  # (N, G, *space)
    centre: Array  # (N, G, *output)
    sigma: Array  # (G,)
    channels_per_head: int
    asymmetric: bool


class Weighting(NamedTuple):
    """The mask and the normalisation: `K = A * M / divisor`."""

    axes: Axes  # into the mask
    mask: Array  # (N, 1, *input)
    divisor: Array  # (N, H, *output), written with K
    absent: Real  # M of an absent tap: 1 if adapting_kernel has no divisor, else 0
    normalize: bool
    masked: bool


@cuda.jit(device=True)
def _difference(d: Differences, n: int, g: int, t: Point, q: Point) -> Real:
    """`e[n,g,t,q]`: the neighbour, which is zero outside the guide, less the centre."""
    inside, i = input_of(d.axes, q, t)
    e = (d.guide[n, g][i] if inside else ZERO) - d.centre[n, g][q]
    return ZERO if d.asymmetric and e < ZERO else e  # max() would lose a NaN


@cuda.jit(device=True)
def _distance(d: Differences, n: int, h: int, t: Point, q: Point) -> Real:
    total = ZERO
    for g in range(h * d.channels_per_head, (h + 1) * d.channels_per_head):
        scaled = _difference(d, n, g, t, q) / d.sigma[g]
        total += scaled * scaled
    return total


@cuda.jit(device=True)
def _spatial_distance(axes: Axes, spatial_sigma: Array, a: int, t: Point) -> Real:
    """`((t - m) * dilation / spatial_sigma)^2` on the caller's axis `a`."""
    lifted = a + 3 - spatial_sigma.size
    offset = (t[lifted] - axes[lifted].window // 2) * axes[lifted].dilation
    scaled = spatial_sigma.dtype.type(offset) / spatial_sigma[a]
    return scaled * scaled


@cuda.jit(device=True)
def _base(d: Differences, n: int, h: int, t: Point, q: Point) -> Real:
    """What the inverse power raises to `exponent / 2`."""
    return _distance(d, n, h, t, q) + d.guide.dtype.type(1e-4)


@cuda.jit(device=True)
def _mask(w: Weighting, n: int, t: Point, q: Point) -> Real:
    """`M[n,t,q]`."""
    present, i = input_of(w.axes, q, t)
    return w.mask[n, 0][i] if present else w.absent


@cuda.jit(device=True)
def _counts(w: Weighting, n: int, h: int, t: Point, q: Point) -> bool:
    """A tap that does not count has `K = 0` and no gradient, whatever the guide holds there."""
    return bool(w.divisor[n, h][q] != ZERO and _mask(w, n, t, q) != ZERO)


@cuda.jit(device=True)
def _weigh(w: Weighting, n: int, h: int, q: Point, kernel: Array) -> None:
    """Turns one output's affinities `A`, in `kernel`, into `K`, and writes their divisor."""
    real = kernel.dtype.type
    weighted_sum, mask_sum, present_taps = ZERO, ZERO, 0
    for t in np.ndindex(window(w.axes)):
        m = _mask(w, n, t, q)
        weighted = kernel[n, h][t][q] * m if m != ZERO else ZERO
        kernel[n, h][t][q] = weighted
        weighted_sum += weighted
        mask_sum += m
        present_taps += input_of(w.axes, q, t)[0]
    if w.normalize:
        divisor = weighted_sum
    elif w.masked:
        divisor = mask_sum / real(max(present_taps, 1))
    else:
        divisor = real(1)
    w.divisor[n, h][q] = divisor
    for t in np.ndindex(window(w.axes)):
        kernel[n, h][t][q] = kernel[n, h][t][q] / divisor if _counts(w, n, h, t, q) else ZERO


@cuda.jit
def gaussian(
    d: Differences, w: Weighting, spatial_sigma: Array, lowest: Real, kernel: Array
) -> None:
    """`K` from `A = exp(-D / 2 - sum(axes) ((t - m) * dilation / spatial_sigma)^2 / 2)`.

    Normalised, it is a softmax: the largest unmasked exponent is shifted to zero. `lowest`, the
    most negative finite number, stands in for exponents that overflow.
    One thread writes all taps of each `K[n,h,:,q]`.
    """
    for index in owned(w.divisor.size):
        n, h, q = split_pixel(index, w.divisor.shape)
        largest = lowest
        for t in np.ndindex(window(w.axes)):
            distance = _distance(d, n, h, t, q)
            for a in range(spatial_sigma.size):
                distance += _spatial_distance(w.axes, spatial_sigma, a, t)
            exponent = -HALF * distance
            if exponent < lowest:
                exponent = lowest
            if exponent > largest and _mask(w, n, t, q) != ZERO:
                largest = exponent
            kernel[n, h][t][q] = exponent
        shift = largest if w.normalize else ZERO
        for t in np.ndindex(window(w.axes)):
            if _mask(w, n, t, q) != ZERO:
                kernel[n, h][t][q] = math.exp(kernel[n, h][t][q] - shift)
        _weigh(w, n, h, q, kernel)


@cuda.jit
def inverse_power(
    d: Differences, w: Weighting, alpha: Array, exponent: Array, kernel: Array
) -> None:
    """`K` from `A = alpha + (D + 1e-4) ^ (exponent / 2)`.

    One thread writes all taps of each `K[n,h,:,q]`.
    """
    for index in owned(w.divisor.size):
        n, h, q = split_pixel(index, w.divisor.shape)
        for t in np.ndindex(window(w.axes)):
            kernel[n, h][t][q] = alpha[h] + math.pow(_base(d, n, h, t, q), HALF * exponent[h])
        _weigh(w, n, h, q, kernel)


@cuda.jit
def output_mask(divisor: Array, mask: Array) -> None:
    """`mask[n,0,q]` is whether some head's divisor is not zero. One thread writes each."""
    for index in owned(mask.size):
        n, _, q = split_pixel(index, mask.shape)
        defined = False
        for h in range(divisor.shape[1]):
            defined |= divisor[n, h][q] != ZERO
        mask[n, 0][q] = defined


@cuda.jit(device=True)
def _common_part(w: Weighting, kernel: Array, grad_kernel: Array, n: int, h: int, q: Point) -> Real:
    """`sum(t) grad_K * K` if normalised: the divisor takes it from every tap's gradient."""
    total = ZERO
    if w.normalize:
        for t in np.ndindex(window(w.axes)):
            if _counts(w, n, h, t, q):
                total += grad_kernel[n, h][t][q] * kernel[n, h][t][q]
    return total


@cuda.jit
def gaussian_slope(
    w: Weighting, spatial_sigma: Array, grad_kernel: Array, kernel: Array, spatial_terms: Array
) -> None:
    """Replaces `K` with `slope = -(grad_K - common part) * K`.

    `spatial_terms`, `(N, H, axes, *output)`, sum to the gradient of `spatial_sigma`.
    One thread writes all that belongs to each `[n,h,q]`.
    """
    for index in owned(w.divisor.size):
        n, h, q = split_pixel(index, w.divisor.shape)
        common = _common_part(w, kernel, grad_kernel, n, h, q)
        for t in np.ndindex(window(w.axes)):
            if _counts(w, n, h, t, q):
                kernel[n, h][t][q] *= common - grad_kernel[n, h][t][q]
        for a in range(spatial_terms.shape[2]):
            total = ZERO
            for t in np.ndindex(window(w.axes)):
                if kernel[n, h][t][q] != ZERO:  # where K underflowed, the distance may overflow
                    total -= kernel[n, h][t][q] * _spatial_distance(w.axes, spatial_sigma, a, t)
            spatial_terms[n, h, a][q] = total / spatial_sigma[a]


@cuda.jit
def inverse_power_slope(
    d: Differences,
    w: Weighting,
    exponent: Array,
    grad_kernel: Array,
    kernel: Array,
    alpha_terms: Array,
    exponent_terms: Array,
) -> None:
    """Replaces `K` with `slope = grad_A * exponent * base ^ (exponent / 2 - 1)`.

    `grad_A = (grad_K - common part) * M / divisor`. The terms, each `(N, H, *output)`, sum to the
    gradients of `alpha` and `exponent`. One thread writes all that belongs to each `[n,h,q]`.
    """
    for index in owned(w.divisor.size):
        n, h, q = split_pixel(index, w.divisor.shape)
        common = _common_part(w, kernel, grad_kernel, n, h, q)
        grad_alpha, grad_exponent = ZERO, ZERO
        for t in np.ndindex(window(w.axes)):
            if _counts(w, n, h, t, q):
                base = _base(d, n, h, t, q)
                gain = _mask(w, n, t, q) / w.divisor[n, h][q]
                grad_affinity = (grad_kernel[n, h][t][q] - common) * gain
                grad_log_power = grad_affinity * math.pow(base, HALF * exponent[h])
                grad_alpha += grad_affinity
                grad_exponent += grad_log_power * HALF * math.log(base)
                kernel[n, h][t][q] = grad_log_power * exponent[h] / base
        alpha_terms[n, h][q] = grad_alpha
        exponent_terms[n, h][q] = grad_exponent


@cuda.jit
def centre_gradient(d: Differences, slope: Array, grad_centre: Array, sigma_terms: Array) -> None:
    """`grad_centre[n,g,q] = -sum(t) grad_e`, where `grad_e = slope * e / sigma^2`.

    `sigma_terms`, of the same shape, sum to the gradient of `sigma`.
    One thread writes each `[n,g,q]` of both.
    """
    for index in owned(grad_centre.size):
        n, g, q = split_pixel(index, grad_centre.shape)
        h, sigma = g // d.channels_per_head, d.sigma[g]
        centre_total, sigma_total = ZERO, ZERO
        for t in np.ndindex(window(d.axes)):
            if slope[n, h][t][q] != ZERO:  # or `e` may be infinite
                e = _difference(d, n, g, t, q)
                grad_e = slope[n, h][t][q] * e / sigma / sigma  # sigma^2 may underflow
                centre_total -= grad_e
                sigma_total -= grad_e * e / sigma
        grad_centre[n, g][q] = centre_total
        sigma_terms[n, g][q] = sigma_total


@cuda.jit
def add_neighbour_gradient(d: Differences, slope: Array, grad_guide: Array) -> None:
    """`grad_guide[n,g,i] += sum(t) grad_e[n,g,t,q]`, with `q` the output whose neighbour is `i`.

    One thread writes each `grad_guide[n,g,i]`.
    """
    for index in owned(grad_guide.size):
        n, g, i = split_pixel(index, grad_guide.shape)
        h, sigma = g // d.channels_per_head, d.sigma[g]
        total = ZERO
        for t in np.ndindex(window(d.axes)):
            is_read, q = output_of(d.axes, i, t)
            if is_read and slope[n, h][t][q] != ZERO:
                total += slope[n, h][t][q] * _difference(d, n, g, t, q) / sigma / sigma
        grad_guide[n, g][i] += total
