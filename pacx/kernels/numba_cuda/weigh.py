# mypy: allow-untyped-decorators, no-warn-return-any
"""From an affinity's sums over channels to the adapting kernel `K = A * M / divisor`, and back.

If the affinity is an exponential, `A = exp(value - falloff / 2 + logits - shift)`, where
`falloff = sum(axes) (offset / spatial_sigma)^2`. Otherwise `A` is the value. Normalised, an
exponential is a softmax, and the shift is the largest exponent that has weight.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

from pacx.kernels.numba_cuda.arrays import Image, Taps, load, load_tap, store, store_tap
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import ONLY, Point, narrow
from pacx.kernels.numba_cuda.reals import HALF, INFINITY, ONE, ZERO, Flat, Real, entry, on_axes
from pacx.kernels.numba_cuda.windows import (
    ZEROS,
    Axis,
    Tap,
    Window,
    Windows,
    before_first,
    next_tap,
    owned_by,
    window_at,
)

PARAMETER_TERMS = 5  # the head's two parameters, and `spatial_sigma` on each axis


class Weighting(NamedTuple):
    totals: Taps  # of the affinity's terms
    mask: Image
    logits: Taps
    first: Flat  # the heads' two parameters
    second: Flat
    spatial_sigma: Flat
    heads: int
    outside: Real  # M of a tap outside the picture
    lowest: Real  # the most negative finite number, which stands in for exponents that overflow
    normalize: bool
    extras: tuple[bool, bool, bool]  # whether there are a mask, logits and a falloff


class Output(NamedTuple):
    """What a thread owns, and what all its taps share."""

    n: int
    h: int
    q: Point
    window: Window
    first: Real
    second: Real
    scales: tuple[Real, Real, Real]  # turn `_offset` into `offset / spatial_sigma`
    masked: bool
    has_logits: bool
    has_falloff: bool


@device
def _offset(axis: Axis, q: int, origin: int, t: int) -> Any:
    """A tap's spatial offset. With cells it is times `2 * output`, to be a whole number."""
    i = origin + t * axis.dilation
    if axis.cells:
        return (2 * i + 1) * axis.output - (2 * q + 1) * axis.input
    return i - (q * axis.stride + (axis.window >> 1) * axis.dilation - axis.pad)


@device
def _scale(axis: Axis, sigma: Real) -> Real:
    return ONE / sigma / type(sigma)(2 * axis.output if axis.cells else 1)


@device
def _scaled_offsets(axes: tuple[Axis, ...], out: Output, t: Point) -> tuple[Real, Real, Real]:
    real, q, origin = type(out.first), out.q, out.window.origin
    return (
        real(_offset(axes[0], q[0], origin[0], t[0])) * out.scales[0],
        real(_offset(axes[1], q[1], origin[1], t[1])) * out.scales[1],
        real(_offset(axes[2], q[2], origin[2], t[2])) * out.scales[2],
    )


@device
def _output(w: Windows, g: Weighting, n: int, h: int, q: Point, has_extras: bool) -> Output:
    """Most calls have no extras, and their kernel is compiled without them."""
    a, b, c = on_axes(g.spatial_sigma)
    scales = _scale(w.axes[0], a), _scale(w.axes[1], b), _scale(w.axes[2], c)
    masked, has_logits, has_falloff = g.extras if has_extras else (False, False, False)
    first, second = entry(g.first, h), entry(g.second, h)
    return Output(n, h, q, window_at(w, q), first, second, scales, masked, has_logits, has_falloff)


@device
def _value(
    affinity: Any, axes: tuple[Axis, ...], g: Weighting, out: Output, tap: Tap
) -> tuple[Real, Real, bool]:
    """`A` or its exponent, `M`, and whether the tap has weight. One that has none gets `K = 0` and
    no gradient, whatever the guide holds there."""
    n, h, q, unit = out.n, out.h, out.q, affinity.UNIT
    value = affinity.weight(load_tap(g.totals, n, h, tap.slot, q), out.first, out.second)
    logit = load_tap(g.logits, n, h, tap.slot, q) if out.has_logits else ZERO
    if affinity.IS_EXPONENTIAL:
        if out.has_falloff:
            a, b, c = _scaled_offsets(axes, out, tap.t)
            a, b, c = a * unit, b * unit, c * unit
            value -= HALF * (a * a + b * b + c * c)
        if g.normalize and value < g.lowest:
            value = g.lowest
        value += logit * (unit * unit)
    m = g.outside
    if tap.inside:
        m = load(g.mask, n, ONLY, tap.position) if out.masked else ONE
    return value, m, m != ZERO and logit != -INFINITY


@device
def _affinity(affinity: Any, value: Real, shift: Real) -> Real:
    if affinity.IS_EXPONENTIAL:
        return math.exp((value - shift) * (ONE / (affinity.UNIT * affinity.UNIT)))
    return value


@device
def _shift_and_divisor(affinity: Any, w: Windows, g: Weighting, out: Output) -> tuple[Real, Real]:
    if not (g.normalize or out.masked):
        return ZERO, ONE
    shift, weighted_sum, mask_sum, present_taps = g.lowest, ZERO, ZERO, ZERO
    tap = before_first(out.window)
    for _ in range(out.window.size):
        tap = next_tap(w, out.window, tap)
        value, m, has_weight = _value(affinity, w.axes, g, out, tap)
        mask_sum += m
        present_taps += ONE if tap.inside or w.axes[0].border == ZEROS else ZERO
        if has_weight:
            if affinity.IS_EXPONENTIAL and value > shift:
                weighted_sum *= _affinity(affinity, shift, value)
                shift = value
            weighted_sum += _affinity(affinity, value, shift) * m
    if g.normalize:
        return shift, weighted_sum
    return ZERO, mask_sum / max(present_taps, ONE)


@cache
def weigh_kernel(affinity: Any, HAS_EXTRAS: bool) -> Any:
    @cuda.jit
    def weigh(w: Windows, g: Weighting, kernel: Taps, keeps_divisor: bool, divisors: Image) -> None:
        """`kernel = K`; it may be `g.totals`. One thread writes all taps of each `[n,h,:,q]`."""
        n, h, q = owned_by(w, cuda.grid(1), g.heads)
        if n >= w.batch:
            return
        out = _output(w, g, n, h, q, HAS_EXTRAS)
        tap = before_first(out.window)
        shift, divisor = _shift_and_divisor(affinity, w, g, out)
        if keeps_divisor:
            store(divisors, n, h, q, divisor)
        for _ in range(out.window.size):
            tap = next_tap(w, out.window, tap)
            value, m, has_weight = _value(affinity, w.axes, g, out, tap)
            k = _affinity(affinity, value, shift) * m / divisor
            store_tap(kernel, n, h, tap.slot, q, k if has_weight and divisor != ZERO else ZERO)

    return weigh


@cuda.jit
def output_mask(w: Windows, heads: int, divisors: Image, mask: Image) -> None:
    """`mask[n,0,q]` is whether some head's divisor is not zero. One thread writes each."""
    n, _, q = owned_by(w, cuda.grid(1), 1)
    if n < w.batch:
        is_defined = False
        for h in range(heads):
            is_defined |= load(divisors, n, h, q) != ZERO
        store(mask, n, ONLY, q, is_defined)


class Gradients(NamedTuple):
    totals: Taps  # it may be `Weighting.totals`
    logits: Taps  # it may be `grad_kernel`
    parameters: Taps  # each output's PARAMETER_TERMS, as a row of taps, yet to be summed
    wants_logits: bool
    wants_parameters: bool


@cache
def weigh_gradient_kernel(affinity: Any, HAS_EXTRAS: bool) -> Any:
    @cuda.jit
    def weigh_gradient(w: Windows, g: Weighting, grad_kernel: Taps, grads: Gradients) -> None:
        """The gradient of the value is `(grad_K - common) * (K if exponential else M / divisor)`.

        `common` is `sum(t) grad_K * K` if normalised. One thread writes all that belongs to each
        `[n,h,q]`.
        """
        n, h, q = owned_by(w, cuda.grid(1), g.heads)
        if n >= w.batch:
            return
        out = _output(w, g, n, h, q, HAS_EXTRAS)
        shift, divisor = _shift_and_divisor(affinity, w, g, out)
        common, tap = ZERO, before_first(out.window)
        for _ in range(narrow(out.window.size * g.normalize, n)):
            tap = next_tap(w, out.window, tap)
            value, m, has_weight = _value(affinity, w.axes, g, out, tap)
            if has_weight:
                k = _affinity(affinity, value, shift) * m / divisor
                common += load_tap(grad_kernel, n, h, tap.slot, q) * k

        first = second = layers = rows = columns = ZERO
        tap = before_first(out.window)
        for _ in range(out.window.size):
            tap = next_tap(w, out.window, tap)
            value, m, has_weight = _value(affinity, w.axes, g, out, tap)
            slope = grad_total = ZERO
            if has_weight and divisor != ZERO:
                gain = _affinity(affinity, value, shift) * m if affinity.IS_EXPONENTIAL else m
                slope = (load_tap(grad_kernel, n, h, tap.slot, q) - common) * (gain / divisor)
            if slope != ZERO:
                total = load_tap(g.totals, n, h, tap.slot, q)
                found = affinity.weight_pullback(slope, total, out.first, out.second)
                grad_total, first, second = found[0], first + found[1], second + found[2]
                if out.has_falloff:
                    a, b, c = _scaled_offsets(w.axes, out, tap.t)
                    layers, rows = layers + slope * a * a, rows + slope * b * b
                    columns += slope * c * c
            store_tap(grads.totals, n, h, tap.slot, q, grad_total)
            if grads.wants_logits:
                store_tap(grads.logits, n, h, tap.slot, q, slope)

        if grads.wants_parameters:
            a, b, c = on_axes(g.spatial_sigma)
            real = type(a)
            terms = real(first), real(second), layers / a, rows / b, columns / c
            for j in range(PARAMETER_TERMS):
                store_tap(grads.parameters, n, h, (ONLY, ONLY, j), q, terms[j])

    return weigh_gradient
