# mypy: allow-untyped-decorators, no-warn-return-any
"""Convolution with a stored K, and its gradients. For each tap they are matrix products.

In `convolve` and `conv_grad_kernel`, a block stages a slab of the tap's weights in shared memory.
A thread owns two positions and `WIDTH` channels in registers, and reads its own column of the other
factor from global memory. So stride and dilation cost nothing.

All positions of a block have the same remainder by `up`, and so the same whole taps. A run is the
channels of `x` that share a head and a group. No tile of channels crosses from one to the next.
"""

from __future__ import annotations

from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.numba_cuda import basic, views
from pacx.kernels.numba_cuda.arrays import (
    Image,
    Taps,
    channel,
    channel_or_zero,
    channel_tile,
    channel_tiles,
    channels_at,
    load,
    store_sums,
    store_tap,
    tap_or_zero,
)
from pacx.kernels.numba_cuda.builder import THREADS, WARP, Builder, positions
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import ONLY, Point, plus, split, split_point, times, unsigned
from pacx.kernels.numba_cuda.reals import ONE, ZERO, Block, Real, add_exactly, clear
from pacx.kernels.numba_cuda.windows import (
    Window,
    Windows,
    advance,
    before_first,
    contains,
    owned_by,
    position_count,
    tap_at,
    window_at,
)
from pacx.kernels.stages import Array

PIXELS = 2  # of a thread
SLAB = 32  # the source channels whose weights are staged at a time
WARPS = THREADS // WARP
PITCH = THREADS + 4  # of a staged row of pixels: rows start in different banks, and stay aligned
BUSY_BLOCKS = 2048  # so many fill any card


class Runs(NamedTuple):
    per_group: int
    run: int  # of `x`; for `y` it is the group


class Factors(NamedTuple):
    """The source is `x` and the results are the channels of `y`, or in the adjoint the reverse."""

    source: Image
    mask: Image  # `x` is ignored where it is zero
    kernel: Taps
    weight: Image  # (result channel within its group, source channel, *window)
    sources: Runs
    results: Runs
    per_head: int
    masked: bool


class Grid(NamedTuple):
    """Blocks take the tiles of channels or the heads in turn, and then the remainders by `up`."""

    tiles: int
    lattice: Point  # how many positions have one remainder
    blocks: int


class Pixel(NamedTuple):
    n: int
    own: Point
    window: Window
    exists: bool


class Column(NamedTuple):
    """`factor` times a pixel of the source, or zeros if it does not count."""

    n: int
    position: Point
    factor: Real
    counts: bool


@device
def _pixel(w: Windows, lattice: Point, block: int, p: int) -> Pixel:
    up = w.axes[0].up, w.axes[1].up, w.axes[2].up
    rest, remainder = split_point(block, up)
    n, step = split_point((rest * PIXELS + p) * THREADS + cuda.threadIdx.x, lattice)
    own = plus(w.owned.start, plus(remainder, times(step, up)))
    return Pixel(n, own, window_at(w, own), n < w.batch and contains(w.owned, own))


@device
def _pair(w: Windows, f: Factors, pixel: Pixel, step: Point) -> tuple[Any, Point, Point, bool]:
    """A pixel's tap, the input and the output that it joins, and whether it counts."""
    tap = tap_at(w, pixel.window, step)
    i, q = (pixel.own, tap.position) if w.adjoint else (tap.position, pixel.own)
    counts = pixel.exists and tap.inside
    if counts and f.masked:
        counts = load(f.mask, pixel.n, ONLY, i) != ZERO
    return tap, i, q, counts


@device
def _column(w: Windows, f: Factors, pixel: Pixel, step: Point, h: int) -> Column:
    tap, _, q, counts = _pair(w, f, pixel, step)
    factor = tap_or_zero(f.kernel, pixel.n, h, tap.slot, q, counts)
    return Column(pixel.n, tap.position, factor, counts)


@device
def _multiply(
    sums: Block,
    weights: Block,
    f: Factors,
    t: Point,
    sources: tuple[int, int],
    results: tuple[int, int],
    columns: tuple[Column, Column],
) -> None:
    """`sums[p,r] += sum(s) W[s,r,t] * columns[p][s]`, for a tile of each kind of channel."""
    width, (first, count) = weights.shape[1], sources
    first_result = split(results[0], f.results.per_group)[1]
    cuda.syncthreads()
    warp, lane = cuda.threadIdx.x >> 5 & WARPS - 1, cuda.threadIdx.x & WARP - 1
    staged = channels_at(f.weight, first_result + lane, first, t, lane < results[1])
    for turn in range(SLAB // WARPS):
        row = np.int32(turn * WARPS + warp)
        if row < count and lane < width:
            weights[unsigned(row), lane] = channel(staged, row)
    cuda.syncthreads()
    a, b = columns
    first_pixel = channels_at(f.source, a.n, first, a.position, a.counts)
    second_pixel = channels_at(f.source, b.n, first, b.position, b.counts)
    s = np.uint32(0)
    while s < np.uint32(count):
        values = a.factor * channel(first_pixel, s), b.factor * channel(second_pixel, s)
        for r in range(width):  # a tile's spare sums get anything, and are dropped
            sums[0, r] += (values[0] if a.counts else ZERO) * weights[s, r]
            sums[1, r] += (values[1] if b.counts else ZERO) * weights[s, r]
        s = np.uint32(s + 1)


@device
def _slabs(f: Factors, first_result: int) -> range:
    """The numbers of the tiles of source channels in that result's group."""
    group, (per_group, run) = split(first_result, f.results.per_group)[0], f.sources
    count = split(per_group, run)[0] * split(run + SLAB - 1, SLAB)[0]
    return range(group * count, (group + 1) * count)


@cache
def convolve_kernel(real: type, WIDTH: int) -> Any:
    @cuda.jit
    def convolve(w: Windows, f: Factors, grid: Grid, start: Image, y: Image) -> None:
        """`y[n,o,q] = start + sum(t,c) W[o,c,t] * K[n,h(c),t,q] * x[n,c,i(q,t)]`.

        With adjoint windows it is `grad_x[n,c,i] = start + sum(t,o) W[o,c,t] * K * grad_y[n,o,q]`.
        One thread writes a tile of channels at two positions.
        """
        weights = cuda.shared.array((SLAB, WIDTH), real, alignment=16)
        sums = cuda.local.array((PIXELS, WIDTH), real)
        if cuda.blockIdx.x >= grid.blocks:
            return
        block, tile = split(cuda.blockIdx.x, grid.tiles)
        pixels = _pixel(w, grid.lattice, block, ONLY), _pixel(w, grid.lattice, block, ONLY + 1)
        results, window = channel_tile(tile, f.results.run, WIDTH), pixels[0].window
        clear(sums)
        step, slabs = before_first(window).step, _slabs(f, results[0])
        for _ in range(window.size):
            step = advance(step, window.counts)
            t = plus(window.first_tap, times(step, w.tap_step))
            for slab in slabs:
                sources = channel_tile(slab, f.sources.run, SLAB)
                h = split(results[0] if w.adjoint else sources[0], f.per_head)[0]
                columns = _column(w, f, pixels[0], step, h), _column(w, f, pixels[1], step, h)
                _multiply(sums, weights, f, t, sources, results, columns)

        for p in range(PIXELS):
            n, own, _, exists = pixels[p]
            if exists:
                store_sums(y, n, results, own, start, sums, p)

    return convolve


@cache
def grad_kernel_kernel(real: type, WIDTH: int) -> Any:
    @cuda.jit
    def conv_grad_kernel(w: Windows, f: Factors, grid: Grid, x: Image, result: Taps) -> None:
        """`grad_K[n,h,t,q] = sum(c in head h) x[n,c,i(q,t)] * sum(o) W[o,c,t] * grad_y[n,o,q]`.

        The windows are forward's, and the factors the adjoint's. One thread writes all taps of a
        head at two positions.
        """
        weights = cuda.shared.array((SLAB, WIDTH), real, alignment=16)
        sums, totals = cuda.local.array((PIXELS, WIDTH), real), cuda.local.array((PIXELS, 1), real)
        if cuda.blockIdx.x >= grid.blocks:
            return
        block, h = split(cuda.blockIdx.x, grid.tiles)
        a, b = _pixel(w, grid.lattice, block, ONLY), _pixel(w, grid.lattice, block, ONLY + 1)
        columns = Column(a.n, a.own, real(ONE), a.exists), Column(b.n, b.own, real(ONE), b.exists)
        tiles = split(f.per_head, f.results.run)[0] * split(f.results.run + WIDTH - 1, WIDTH)[0]
        step = before_first(a.window).step
        for _ in range(a.window.size):
            step = advance(step, a.window.counts)
            pairs = _pair(w, f, a, step), _pair(w, f, b, step)
            clear(totals)
            for tile in range(h * tiles, (h + 1) * tiles):
                results = channel_tile(tile, f.results.run, WIDTH)
                clear(sums)
                for slab in _slabs(f, results[0]):
                    sources = channel_tile(slab, f.sources.run, SLAB)
                    _multiply(sums, weights, f, pairs[0][0].t, sources, results, columns)
                for p in range(PIXELS):
                    _, i, _, counts = pairs[p]
                    pixel = channels_at(x, columns[p].n, results[0], i, counts)
                    for r in range(WIDTH):
                        if counts and r < results[1]:
                            totals[p, 0] += sums[p, r] * channel(pixel, r)
            for p in range(PIXELS):
                n, q, _, exists = columns[p]
                if exists:
                    store_tap(result, n, h, pairs[p][0].slot, q, totals[p, 0])

    return conv_grad_kernel


@device
def _multiply_rows(
    sums: Block, left: Block, right: Block, row: int, column: int, first: int
) -> None:
    """Adds the products over four pixels, which one vector load brings for each row."""
    for a in range(sums.shape[0]):
        for b in range(sums.shape[1]):
            for k in range(4):
                sums[a, b] += left[row + 8 * a, first + k] * right[column + 4 * b, first + k]


@cache
def grad_weight_kernel(real: type, WIDTH: int) -> Any:
    ROWS, COLUMNS = WIDTH // 8, WIDTH // 4  # of a thread; a warp's threads stand 8 by 4

    @cuda.jit
    def conv_grad_weight(w: Windows, f: Factors, tiles: Point, grad_y: Image, result: Taps) -> None:
        """`grad_W[o,c,t] = sum(n,q) grad_y[n,o,q] * K[n,h(c),t,q] * x[n,c,i(q,t)]`, in parts.

        `tiles` counts those of `c`, those of `o` in a group, and the parts. A block takes a tap, a
        tile of each, and a share of the positions, which it stages `THREADS` at a time. Each warp
        sums a quarter of those, and writes a copy `result[:,o,t,c]`. All taps of `w` are whole.
        """
        left = cuda.shared.array((WIDTH, PITCH), real, alignment=16)
        right = cuda.shared.array((WIDTH, PITCH), real, alignment=16)
        window = w.axes[0].window, w.axes[1].window, w.axes[2].window
        rest, t = split_point(cuda.blockIdx.x, window)
        spare, (c_tile, o_tile, part) = split_point(rest, tiles)
        if spare:
            return
        first_c, c_count = channel_tile(c_tile, f.sources.run, WIDTH)
        group, in_group = split(first_c, f.sources.per_group)
        first_o, o_count = channel_tile(group * tiles[1] + o_tile, f.results.run, WIDTH)
        h, thread = split(first_c, f.per_head)[0], cuda.threadIdx.x & THREADS - 1
        warp, row, column = thread >> 5, thread & 7, thread >> 3 & 3

        sums = cuda.local.array((ROWS, COLUMNS), real)
        totals = cuda.local.array((ROWS, COLUMNS), real)
        lost = cuda.local.array((ROWS, COLUMNS), real)
        clear(totals)
        clear(lost)
        for first in range(part * THREADS, position_count(w), tiles[2] * THREADS):
            n, _, own = owned_by(w, first + thread, 1)
            tap, i, q, counts = _pair(w, f, Pixel(n, own, window_at(w, own), n < w.batch), t)
            factor = tap_or_zero(f.kernel, n, h, tap.slot, q, counts)
            cuda.syncthreads()
            pixel = channels_at(grad_y, n, first_o, q, counts)
            for k in range(WIDTH):
                left[k, thread] = channel_or_zero(pixel, k, o_count, counts)
            pixel = channels_at(f.source, n, first_c, i, counts)
            for k in range(WIDTH):
                right[k, thread] = factor * channel_or_zero(pixel, k, c_count, counts)
            cuda.syncthreads()
            clear(sums)
            for vector in range(WARP // 4):
                _multiply_rows(sums, left, right, row, column, warp * WARP + 4 * (vector & 7))
            for a in range(ROWS):
                for b in range(COLUMNS):
                    totals[a, b], lost[a, b] = add_exactly(totals[a, b], lost[a, b], sums[a, b])

        for a in range(ROWS):
            for b in range(COLUMNS):
                o, c = row + 8 * a, column + 4 * b
                if o < o_count and c < c_count:
                    place = ONLY, ONLY, in_group + c
                    store_tap(result, part * WARPS + warp, first_o + o, t, place, totals[a, b])

    return conv_grad_weight


def add_launches(b: Builder, kernel: Taps) -> None:
    """Those of an apply stage."""
    problem, w = b.problem, b.windows()
    groups, per_head = problem.options.groups, problem.in_channels // problem.heads
    of_x = Runs(problem.in_channels // groups, gcd(problem.in_channels // groups, per_head))
    of_y = Runs(problem.out_channels // groups, problem.out_channels // groups)
    unused, x = views.image(b.constant(0)), b.image("x")
    forward = Factors(x, b.image("mask"), kernel, unused, of_x, of_y, per_head, problem.masked)
    weight = _by_group(b, b.arrays["weight"])
    if b.stage.is_forward:
        packed = _packed(b, views.permuted(weight, 0, 2, 1, 3, 4, 5))
        _add_convolve(b, w, forward._replace(weight=packed), "y")
        return
    if b.wants("x", "kernel"):
        back = forward._replace(
            source=b.image("grad_y"), weight=_packed(b, weight), sources=of_y, results=of_x
        )
        if b.wants("x"):
            _add_convolve(b, b.adjoint(w), back, "grad_x")
        if b.wants("kernel"):
            result = views.taps(b.arrays["grad_kernel"], b.outputs.start)
            grid = _grid(w, problem.heads)
            launched = grad_kernel_kernel(b.real, _width(b, of_x.run))
            b.add(launched, grid.blocks * THREADS, w, back, grid, x, result)
    if b.wants("weight"):
        _add_grad_weight(b, b.adjoint(w) if b.geometry.transposed else w, forward)


def _by_group(b: Builder, weight: Array) -> Array:
    """As `(groups, O / groups, C / groups, *window)`."""
    shape = (b.problem.options.groups, -1, weight.shape[1], *b.geometry.window)
    grouped = views.reshaped(weight, *shape)
    return views.permuted(grouped, 0, 2, 1, 3, 4, 5) if b.geometry.transposed else grouped


def _packed(b: Builder, weight: Array) -> Image:
    """A copy of `(groups, sources, results, *window)` in which a tap's slab lies together."""
    groups, sources, results, *window = weight.shape
    packed = b.scratch("packed weight", *window, groups, sources, results)
    b.schedule.launches.append(basic.copying(weight, views.permuted(packed, 3, 4, 5, 0, 1, 2)))
    return views.image(views.permuted(views.reshaped(packed, *window, -1, results), 4, 3, 0, 1, 2))


def _width(b: Builder, run: int) -> int:
    """Of the fewest equal tiles that registers hold, as a multiple of 8."""
    most = 32 if b.real is np.float32 else 16
    return -(-run // (8 * -(-run // most))) * 8


def _grid(w: Windows, tiles: int) -> Grid:
    lattice = tuple([-(-size // axis.up) for size, axis in zip(w.owned.size, w.axes, strict=True)])
    blocks = -(-w.batch * prod(lattice) // (PIXELS * THREADS)) * prod(axis.up for axis in w.axes)
    return Grid(tiles, lattice, blocks * tiles)


def _add_convolve(b: Builder, w: Windows, f: Factors, name: str) -> None:
    width = _width(b, f.results.run)
    grid = _grid(w, channel_tiles(b.arrays[name].shape[1], f.results.run, width))
    arguments = (w, f, grid, b.start_of(name), b.image(name))
    b.add(convolve_kernel(b.real, width), grid.blocks * THREADS, *arguments)


def _add_grad_weight(b: Builder, w: Windows, f: Factors) -> None:
    gradient = _by_group(b, b.arrays["grad_weight"])
    width = max(_width(b, f.sources.run), _width(b, f.results.run))
    tiles = channel_tiles(b.problem.in_channels, f.sources.run, width), -(-f.results.run // width)
    blocks = prod(tiles) * b.geometry.taps
    most = min(BUSY_BLOCKS // blocks, positions(w) // THREADS, basic.MAX_PARTS // gradient.size)
    parts = max(most, 1)
    copies = b.scratch("copies of the weight's gradient", parts * WARPS, *gradient.shape)
    by_output = views.reshaped(copies, parts * WARPS, -1, 1, 1, *gradient.shape[2:])
    result = views.taps(views.permuted(by_output, 0, 1, 5, 6, 7, 2, 3, 4))
    arguments = (w, f, (*tiles, parts), b.image("grad_y"), result)
    b.add(grad_weight_kernel(b.real, width), blocks * parts * THREADS, *arguments)
    total = gradient._replace(shape=(1, *gradient.shape), strides=(0, *gradient.strides))
    basic.sum_into(b, copies, total, "grad_weight" in b.stage.adds)
