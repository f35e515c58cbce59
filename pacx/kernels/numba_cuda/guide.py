# mypy: allow-untyped-decorators
"""From the guide to the affinity's value at each tap, and back. It is compiled for each affinity.

Backward starts from `slope`, the gradient of the value. A tap whose slope is zero adds nothing,
whatever the guide holds there.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from pacx.kernels.numba_cuda.affinities import Affinity
from pacx.kernels.numba_cuda.basic import add
from pacx.kernels.numba_cuda.compiler import cuda
from pacx.kernels.numba_cuda.indexing import (
    ZERO,
    Array,
    Axes,
    Point,
    Real,
    input_of,
    owned,
    reader,
    split_pixel,
    split_tap,
    suspects,
    tap,
    taps,
)


class Pairs(NamedTuple):
    """What the terms are made of."""

    axes: Axes  # into the guide
    guide: Array  # (N, G, *space)
    center: Array  # (N, G, *output)
    parameter: Array  # (G,)
    channels_per_head: int


class Kernels(NamedTuple):
    values: Any
    total_gradient: Any
    center_gradient: Any
    add_neighbour_gradient: Any


@cuda.jit(device=True)
def _neighbour(p: Pairs, n: int, g: int, t: Point, q: Point) -> Real:
    """`f[n,g,t,q]`, which is zero outside the guide."""
    inside, i = input_of(p.axes, q, t)
    return p.guide[n, g][i] if inside else ZERO


@cache
def kernels_of(affinity: Affinity) -> Kernels:
    term, term_pullback, weight, weight_pullback = affinity[:4]

    @cuda.jit(device=True)
    def total_of(p: Pairs, n: int, h: int, t: Point, q: Point) -> Real:
        total = ZERO
        for g in range(h * p.channels_per_head, (h + 1) * p.channels_per_head):
            total += term(_neighbour(p, n, g, t, q), p.center[n, g][q], p.parameter[g])
        return total

    @cuda.jit
    def values(p: Pairs, first: Array, second: Array, value: Array) -> None:
        """`value[n,h,t,q] = weight(sum(g in head h) term(f[n,g,t,q], z[n,g,q]))`.

        `first` and `second` are the heads' parameters. One thread writes each value.
        """
        for index in owned(value.size):
            n, h, t, q = split_tap(index, value.shape)
            value[n, h][t][q] = weight(total_of(p, n, h, t, q), first[h], second[h])

    @cuda.jit
    def total_gradient(
        p: Pairs, first: Array, second: Array, slope: Array, first_terms: Array, second_terms: Array
    ) -> None:
        """Turns `slope` from the gradient of the value into that of the sum of terms.

        The terms, each `(N, H, *output)`, sum to the gradients of the heads' parameters.
        One thread writes all that belongs to each `[n,h,q]`.
        """
        for index in owned(first_terms.size):
            n, h, q = split_pixel(index, first_terms.shape)
            grad_first, grad_second = ZERO, ZERO
            for number in taps(p.axes):
                t = tap(p.axes, number)
                if slope[n, h][t][q] != ZERO:
                    total = total_of(p, n, h, t, q)
                    found = weight_pullback(slope[n, h][t][q], total, first[h], second[h])
                    slope[n, h][t][q] = found[0]
                    grad_first += found[1]
                    grad_second += found[2]
            first_terms[n, h][q] = grad_first
            second_terms[n, h][q] = grad_second

    @cuda.jit
    def center_gradient(p: Pairs, slope: Array, grad_center: Array, terms: Array) -> None:
        """`grad_center[n,g,q] = sum(t) slope[n,h(g),t,q] * dterm/dz`.

        `terms`, of the same shape, sum to the gradient of the channels' parameter.
        One thread writes each `[n,g,q]` of both.
        """
        for index in owned(grad_center.size):
            n, g, q = split_pixel(index, grad_center.shape)
            h, z = g // p.channels_per_head, p.center[n, g][q]
            grad_z, grad_parameter = ZERO, ZERO
            for number in taps(p.axes):
                t = tap(p.axes, number)
                if slope[n, h][t][q] != ZERO:
                    f = _neighbour(p, n, g, t, q)
                    found = term_pullback(slope[n, h][t][q], f, z, p.parameter[g])
                    grad_z += found[1]
                    grad_parameter += found[2]
            grad_center[n, g][q] = grad_z
            terms[n, g][q] = grad_parameter

    @cuda.jit
    def add_neighbour_gradient(p: Pairs, slope: Array, start: Array, grad_guide: Array) -> None:
        """`grad_guide[n,g,i] = start + sum(t, q whose tap t reads i) slope[n,h(g),t,q] * dterm/df`.

        One thread writes each `grad_guide[n,g,i]`.
        """
        for index in owned(grad_guide.size):
            n, g, i = split_pixel(index, grad_guide.shape)
            h, f = g // p.channels_per_head, p.guide[n, g][i]
            total, lost = start[n, g][i], ZERO
            for number in taps(p.axes):
                t = tap(p.axes, number)
                box, corner, sizes = suspects(p.axes, i, t)
                for suspect in box:
                    reads, q = reader(p.axes, i, t, suspect, corner, sizes)
                    if reads and slope[n, h][t][q] != ZERO:
                        z = p.center[n, g][q]
                        found = term_pullback(slope[n, h][t][q], f, z, p.parameter[g])
                        total, lost = add(total, lost, found[0])
            grad_guide[n, g][i] = total

    return Kernels(values, total_gradient, center_gradient, add_neighbour_gradient)
