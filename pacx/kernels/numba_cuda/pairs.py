# mypy: allow-untyped-decorators, no-warn-return-any
"""Sums over the pairs of an output and a tap, for any window. They read global memory.

    S[n,h,t,q] = sum(c in head h) w[c,t] * term(f[n,c,i(q,t)], z[n,c,q], parameter[c])

`scores` computes that, and `gather` its gradients. For an affinity, `f` is the guide and `z` the
center. With `term = f * z`, `f = x` and `z = grad_y`, `S` is pooling's gradient for K. And with K
in the place of the gradient of `S`, the gradient for `z` is pooling itself, and that for `f` is
pooling's gradient for `x`.

A thread keeps a tile of `WIDTH` channels in registers, so it finds each tap once for all of them.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from pacx.kernels.numba_cuda.arrays import (
    Image,
    Taps,
    channel_tile,
    load,
    load_channels,
    load_tap,
    store_sums,
    store_tap,
)
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import ONLY, Point, narrow, split, split_point
from pacx.kernels.numba_cuda.reals import ONE, ZERO, Flat, add_exactly, clear, entry
from pacx.kernels.numba_cuda.windows import (
    SHIFT,
    Axis,
    Windows,
    before_first,
    in_picture,
    next_tap,
    origin_of,
    owned_by,
    position_count,
    sum_of_lanes,
    tap_at,
    window_at,
)

NEIGHBOUR, CENTER, PARAMETER = range(3)  # the results of a term's pullback
RAGGED = 8  # only a tile of this width may have fewer channels, so that wider ones test nothing


class Pairs(NamedTuple):
    neighbours: Image  # f, which is zero outside the picture
    centers: Image  # z
    mask: Image  # a tap where it is zero adds nothing
    weight: Image  # w, as (1, C, *window)
    parameter: Flat
    channels: int
    per_head: int
    masked: bool
    keeps_outside: bool  # whether a tap outside the picture counts
    skips_zeros: bool  # whether a gradient of zero adds nothing, even beside a NaN


@device
def counts(pairs: Pairs, n: int, i: Point, inside: bool) -> Any:
    if not inside:
        return pairs.keeps_outside
    return not pairs.masked or load(pairs.mask, n, ONLY, i) != ZERO


@cache
def scores_kernel(affinity: Any, real: type, WIDTH: int, WEIGHTED: bool) -> Any:
    @cuda.jit
    def scores(w: Windows, pairs: Pairs, result: Taps) -> None:
        """`result = S`. One thread writes all taps of each `[n,h,:,q]`."""
        n, h, q = owned_by(w, cuda.grid(1), split(pairs.channels, pairs.per_head)[0])
        if n >= w.batch:
            return
        window = window_at(w, q)
        f, z = cuda.local.array(WIDTH, real), cuda.local.array(WIDTH, real)
        parameter = cuda.local.array(WIDTH, real)
        for done in range(0, pairs.per_head, WIDTH):
            first = narrow(h * pairs.per_head + done, n)
            count = narrow(pairs.per_head - done if WIDTH == RAGGED else WIDTH, n)
            load_channels(z, pairs.centers, n, (first, count), q, True)
            for k in range(WIDTH):
                parameter[k] = affinity.prepare(entry(pairs.parameter, first + k))
            tap = before_first(window)
            for _ in range(window.size):
                tap = next_tap(w, window, tap)
                total = load_tap(result, n, h, tap.slot, q) if done else ZERO
                if counts(pairs, n, tap.position, tap.inside):
                    load_channels(f, pairs.neighbours, n, (first, count), tap.position, tap.inside)
                    for k in range(WIDTH):
                        if k < count:
                            weight = load(pairs.weight, ONLY, first + k, tap.t) if WEIGHTED else ONE
                            total += weight * affinity.term(f[k], z[k], parameter[k])
                store_tap(result, n, h, tap.slot, q, total)

    return scores


@cache
def gather_kernel(affinity: Any, real: type, WIDTH: int, WEIGHTED: bool, WANTED: int) -> Any:
    @cuda.jit
    def gather(
        w: Windows, pairs: Pairs, tiles: int, slope: Taps, start: Image, result: Image
    ) -> None:
        """`result[n,c,own] = start + sum(t) slope[n,h(c),t,q] * w[c,t] * dterm/d(WANTED)`.

        `own` is `q`, or for the neighbours `i`, with adjoint windows. One thread writes a tile of
        channels at one position.
        """
        n, tile, own = owned_by(w, cuda.grid(1), tiles)
        if n >= w.batch:
            return
        first, count = channel_tile(tile, pairs.per_head, WIDTH)
        h, count = split(first, pairs.per_head)[0], narrow(count if WIDTH == RAGGED else WIDTH, n)
        here = pairs.neighbours if WANTED == NEIGHBOUR else pairs.centers
        there = pairs.centers if WANTED == NEIGHBOUR else pairs.neighbours
        mine, other = cuda.local.array(WIDTH, real), cuda.local.array(WIDTH, real)
        parameter, sums = cuda.local.array(WIDTH, real), cuda.local.array((1, WIDTH), real)
        clear(sums)
        load_channels(mine, here, n, (first, count), own, True)
        for k in range(WIDTH):
            parameter[k] = affinity.prepare(entry(pairs.parameter, first + k))

        window = window_at(w, own)
        tap = before_first(window)
        for _ in range(window.size):
            tap = next_tap(w, window, tap)
            i, q = (own, tap.position) if WANTED == NEIGHBOUR else (tap.position, own)
            if (WANTED == NEIGHBOUR and not tap.inside) or not counts(pairs, n, i, tap.inside):
                continue
            s = load_tap(slope, n, h, tap.slot, q)
            if pairs.skips_zeros and s == ZERO:
                continue
            load_channels(other, there, n, (first, count), tap.position, tap.inside)
            for k in range(WIDTH):
                if k < count:
                    f, z = (mine[k], other[k]) if WANTED == NEIGHBOUR else (other[k], mine[k])
                    weight = load(pairs.weight, ONLY, first + k, tap.t) if WEIGHTED else ONE
                    sums[0, k] += affinity.term_pullback(s * weight, f, z, parameter[k])[WANTED]

        store_sums(result, n, (first, count), own, start, sums, 0)

    return gather


@device
def _first_output(axis: Axis, origin: int) -> Any:
    """The first output whose window, before any shift, starts at `origin` or later."""
    center = max(origin + axis.pad, 0)
    if axis.cells:
        return split(2 * center * axis.output + axis.input - 1, 2 * axis.input)[0]
    return split(center + axis.stride - 1, axis.stride)[0]


@device
def _candidates(axis: Axis, i: int, start: int, size: int) -> tuple[int, int, int]:
    """The start, end and step of a range that holds each of these outputs that reads `i`."""
    span, is_shifted = axis.window * axis.dilation, axis.border == SHIFT
    first, end = start, start + size
    if not (is_shifted and i < span):
        first = max(first, _first_output(axis, i - span + axis.dilation))
    if not (is_shifted and i >= axis.input - span):
        end = min(end, _first_output(axis, i + 1))
    step = axis.dilation if axis.input == axis.output and axis.stride == 1 else 1
    return narrow(first + (i - first) % step, i), narrow(end, i), narrow(step, i)


@device
def _tap_reading(axis: Axis, q: int, i: int) -> Any:
    """The tap with which output `q` reads `i`, or -1."""
    distance = narrow(i - origin_of(axis, q), axis.input)
    t, rest = split(abs(distance), axis.dilation)
    return t if distance >= 0 and rest == 0 and t < axis.window else narrow(-1, t)


@cache
def readers_kernel(affinity: Any, real: type, WIDTH: int, WEIGHTED: bool) -> Any:
    @cuda.jit
    def gather_readers(
        w: Windows, pairs: Pairs, tiles: int, lanes: int, slope: Taps, start: Image, result: Image
    ) -> None:
        """`gather` for the neighbours, where cells or shifts give an input many readers a tap.

        A run of `lanes` threads owns a tile of channels of one input, which may lie in the border.
        They share out the columns of its readers, and the first thread writes.
        """
        thread, lane = split(cuda.grid(1), lanes)
        n, tile, own = owned_by(w, thread, tiles)
        if n >= w.batch:
            return
        first, count = channel_tile(tile, pairs.per_head, WIDTH)
        h, count = split(first, pairs.per_head)[0], narrow(count if WIDTH == RAGGED else WIDTH, n)
        i, (corner, size) = in_picture(w.axes, own), w.reached
        f, z = cuda.local.array(WIDTH, real), cuda.local.array(WIDTH, real)
        parameter = cuda.local.array(WIDTH, real)
        sums = cuda.local.array((2, WIDTH), real)  # in all, and of a row: long sums lose digits
        clear(sums)
        load_channels(f, pairs.neighbours, n, (first, count), i, True)
        for k in range(WIDTH):
            parameter[k] = affinity.prepare(entry(pairs.parameter, first + k))

        depth = size[0] if counts(pairs, n, i, True) else 0
        layers = _candidates(w.axes[0], own[0], corner[0], depth)
        rows = _candidates(w.axes[1], own[1], corner[1], size[1])
        left, right, step = _candidates(w.axes[2], own[2], corner[2], size[2])
        for layer in range(*layers):
            t0 = _tap_reading(w.axes[0], layer, own[0])
            for row in range(*rows):
                t1 = _tap_reading(w.axes[1], row, own[1])
                column = narrow(left + lane * step, left)
                while column < right and min(t0, t1) >= 0:
                    q, t = (layer, row, column), (t0, t1, _tap_reading(w.axes[2], column, own[2]))
                    column = narrow(column + lanes * step, left)
                    s = load_tap(slope, n, h, t, q) if t[2] >= 0 else ZERO
                    if t[2] < 0 or (pairs.skips_zeros and s == ZERO):
                        continue
                    load_channels(z, pairs.centers, n, (first, count), q, True)
                    for k in range(WIDTH):
                        if k < count:
                            weight = load(pairs.weight, ONLY, first + k, t) if WEIGHTED else ONE
                            found = affinity.term_pullback(s * weight, f[k], z[k], parameter[k])
                            sums[1, k] += found[NEIGHBOUR]
                for k in range(WIDTH):
                    sums[0, k], sums[1, k] = sums[0, k] + sums[1, k], ZERO

        for k in range(WIDTH):
            sums[0, k] = sum_of_lanes(sums[0, k], lanes)
        if lane == 0:
            store_sums(result, n, (first, count), own, start, sums, 0)

    return gather_readers


@cache
def weight_kernel(real: type) -> Any:
    @cuda.jit
    def pool_grad_weight(w: Windows, pairs: Pairs, parts: int, kernel: Taps, result: Taps) -> None:
        """`grad_w[c,t] = sum(n,q) K[n,h(c),t,q] * x[n,c,i(q,t)] * grad_y[n,c,q]`, in parts.

        One thread writes `result[part,c,t]` for a tile of channels: the sum over every `parts`-th
        position. All taps of `w` are whole.
        """
        rest, part = split(cuda.grid(1), parts)
        tile, t = split_point(rest, (w.axes[0].window, w.axes[1].window, w.axes[2].window))
        first, count = channel_tile(tile, pairs.per_head, RAGGED)
        if first >= pairs.channels:
            return
        h, sums = split(first, pairs.per_head)[0], cuda.local.array((2, RAGGED), real)
        clear(sums)
        for index in range(part, position_count(w), parts):
            n, _, own = owned_by(w, index, 1)
            tap = tap_at(w, window_at(w, own), t)
            i, q = (own, tap.position) if w.adjoint else (tap.position, own)
            if counts(pairs, n, i, tap.inside):
                factor = load_tap(kernel, n, h, tap.slot, q)
                for k in range(RAGGED):
                    if k < count:
                        x = load(pairs.neighbours, n, first + k, i) if tap.inside else ZERO
                        term = factor * x * load(pairs.centers, n, first + k, q)
                        sums[0, k], sums[1, k] = add_exactly(sums[0, k], sums[1, k], term)
        for k in range(RAGGED):
            if k < count:
                store_tap(result, part, first + k, t, t, sums[0, k])

    return pool_grad_weight
