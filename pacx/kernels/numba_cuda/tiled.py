# mypy: allow-untyped-decorators, no-warn-return-any
"""The scores and the pooling of `pairs`, from patches in shared memory: for many channels."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

import numpy as np

from pacx.kernels.numba_cuda import patch, views
from pacx.kernels.numba_cuda.arrays import (
    Image,
    Taps,
    channel_or_zero,
    channel_tile,
    channel_tiles,
    channels_at,
    load,
    load_tap,
    store_sums,
    store_tap,
    tap_or_zero,
)
from pacx.kernels.numba_cuda.builder import THREADS, WARP, Builder
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import ONLY, Point, plus, split
from pacx.kernels.numba_cuda.pairs import Pairs, counts
from pacx.kernels.numba_cuda.patch import ROWS, Tiling, in_patch, in_tile, piece_at, tile_of
from pacx.kernels.numba_cuda.reals import ONE, ZERO, Block, clear, entry
from pacx.kernels.numba_cuda.windows import Windows, contains
from pacx.kernels.stages import Box

FEWEST_CHANNELS = 8  # of a head: with fewer, staging does not pay
SLAB = 8  # the channels that `scores` stages at a time
SCORE_REGISTERS, POOL_CHANNELS = 64, 16


@device
def _stage(
    planes: Block,
    image: Image,
    n: int,
    channels: tuple[int, int],
    box: Box,
    corner: Point,
    mask: Image,
    masked: bool,
) -> None:
    """Some channels, from `corner` on. They are zero outside the box and under a mask of zero."""
    (first, count), (depth, rows, columns) = channels, planes.shape
    element = cuda.threadIdx.x
    while element < rows * columns:
        row, column, i = in_patch(element, columns, corner)
        is_read = contains(box, i) and (not masked or load(mask, n, ONLY, i) != ZERO)
        pixel = channels_at(image, n, first, i, is_read)
        for k in range(depth):
            planes[k, row, column] = channel_or_zero(pixel, k, count, is_read)
        element = np.int32(element + cuda.blockDim.x)


@cache
def scores_kernel(affinity: Any, piece: tuple[int, int], TILE_ROWS: int, WEIGHTED: bool) -> Any:
    PIECE_ROWS, (HEIGHT, WIDTH) = piece[0], patch.patch_shape(piece, TILE_ROWS)

    @cuda.jit
    def tiled_scores(w: Windows, tiling: Tiling, pairs: Pairs, result: Taps) -> None:
        """`result[n,h,t,q] = sum(c in head h) w[c,t] * term(f[n,c,i(q,t)], z[n,c,q])`.

        A block writes one piece of the window for a tile and a head. Each warp takes one column of
        the piece, and each of its threads one column of the tile.
        """
        f = cuda.shared.array((SLAB, HEIGHT, WIDTH), np.float32)
        z = cuda.shared.array((SLAB, TILE_ROWS, WARP), np.float32)
        rest, number = split(cuda.blockIdx.x, tiling.piece_count)
        rest, h = split(rest, split(pairs.channels, pairs.per_head)[0])
        n, corner = tile_of(w, tiling, rest)
        if n >= w.batch:
            return
        first_tap, patch_corner, rows, columns = piece_at(tiling, number, corner)
        dx, column = cuda.threadIdx.x >> 5 & 31, cuda.threadIdx.x & 31

        sums = cuda.local.array((PIECE_ROWS, TILE_ROWS), np.float32)
        clear(sums)
        for done in range(0, pairs.per_head, SLAB):
            slab = h * pairs.per_head + done, np.int32(min(SLAB, pairs.per_head - done))
            cuda.syncthreads()
            _stage(f, pairs.neighbours, n, slab, w.reached, patch_corner, pairs.mask, pairs.masked)
            _stage(z, pairs.centers, n, slab, w.owned, corner, pairs.mask, n < 0)
            cuda.syncthreads()
            for k in range(np.int32(slab[1] if dx < columns else 0)):
                c, plane = slab[0] + k, k & SLAB - 1
                parameter = affinity.prepare(entry(pairs.parameter, c))
                for dy in range(PIECE_ROWS):
                    t = plus(first_tap, (0, min(dy, rows - 1), dx))
                    weight = load(pairs.weight, ONLY, c, t) if WEIGHTED else ONE
                    for r in range(TILE_ROWS):
                        pair = f[plane, r + dy, column + dx], z[plane, r, column]
                        sums[dy, r] += weight * affinity.term(pair[0], pair[1], parameter)

        # Rows move up through the registers, so that this long loop need not be unrolled.
        for dy in range(rows if dx < columns else 0):
            t = plus(first_tap, (ONLY, dy, dx))
            for r in range(TILE_ROWS):
                q = plus(corner, (ONLY, r, column))
                i = plus(patch_corner, (ONLY, r + dy, column + dx))
                if contains(w.owned, q):
                    is_kept = counts(pairs, n, i, contains(w.reached, i))
                    store_tap(result, n, h, t, q, sums[0, r] if is_kept else ZERO)
                for above in range(PIECE_ROWS - 1):
                    sums[above, r] = sums[above + 1, r]

    return tiled_scores


def add_scores(
    b: Builder, affinity: Any, w: Windows, pairs: Pairs, weighted: bool, result: Taps
) -> None:
    piece = patch.piece_of(w)
    rows = min(SCORE_REGISTERS // piece[0], 8)
    tiling, threads = patch.tiling(w, piece, rows), WARP * piece[1]
    blocks = w.batch * prod(tiling.tiles) * pairs.channels // pairs.per_head * tiling.piece_count
    kernel = scores_kernel(affinity, piece, rows, weighted)
    b.add(kernel, blocks * threads, w, tiling, pairs, result, threads=threads)


@device
def _load_factors(
    factors: Block,
    w: Windows,
    kernel: Taps,
    n: int,
    h: int,
    t: Point,
    rows: int,
    own: Point,
    read: Point,
) -> None:
    """K for a column of taps from `t` down, and a thread's outputs from `own` down. The first pair
    reads the position `read`. Only at a picture's edge must each pair be tested."""
    height, q = factors.shape[0], read if w.adjoint else own
    last_read = plus(read, (0, ROWS + height - 2, 0))
    reads_all = contains(w.reached, read) & contains(w.reached, last_read)
    if reads_all & contains(w.owned, plus(own, (0, ROWS - 1, 0))) & (rows == height):
        for dy in range(height):
            for r in range(ROWS):
                output = plus(q, (0, r + dy * w.adjoint, 0))
                factors[dy, r] = load_tap(kernel, n, h, plus(t, (0, dy, 0)), output)
    else:
        for dy in range(height):
            for r in range(ROWS):
                output = plus(q, (0, r + dy * w.adjoint, 0))
                exists = contains(w.owned, plus(own, (0, r, 0))) & (dy < rows)
                exists &= contains(w.reached, plus(read, (0, r + dy, 0)))
                factors[dy, r] = tap_or_zero(kernel, n, h, plus(t, (0, dy, 0)), output, exists)


@device
def _pool_row(dy: int, arguments: tuple[Any, ...]) -> None:
    x, factors, weights, sums, row, column = arguments
    for k in range(sums.shape[1]):
        for r in range(ROWS):
            sums[r, k] += factors[dy, r] * weights[dy, k] * x[k, row + r + dy, column]


@cache
def pool_kernel(piece: tuple[int, int], IS_CUT: bool, CHANNELS: int, WEIGHTED: bool) -> Any:
    PIECE_ROWS, (HEIGHT, WIDTH) = piece[0], patch.patch_shape(piece)

    @cuda.jit
    def tiled_pool(
        w: Windows, tiling: Tiling, pairs: Pairs, tiles: int, kernel: Taps, start: Image, y: Image
    ) -> None:
        """`y[n,c,q] = start + sum(t) K[n,h(c),t,q] * w[c,t] * x[n,c,i(q,t)]`.

        A block writes a tile of some channels. The adjoint is the same with mirrored taps, but K
        belongs to the position that is read, and the mask to the one that is written.
        """
        x = cuda.shared.array((CHANNELS, HEIGHT, WIDTH), np.float32)
        rest, tile = split(cuda.blockIdx.x, tiles)
        n, corner = tile_of(w, tiling, rest)
        if n >= w.batch:
            return
        first, count = channel_tile(tile, pairs.per_head, CHANNELS)
        h, (row, column) = split(first, pairs.per_head)[0], in_tile()
        top = plus(corner, (0, row, column))
        source, masked = pairs.neighbours, pairs.masked

        sums = cuda.local.array((ROWS, CHANNELS), np.float32)
        factors = cuda.local.array((PIECE_ROWS, ROWS), np.float32)
        weights = cuda.local.array((PIECE_ROWS, CHANNELS), np.float32)
        clear(sums)
        for number in range(tiling.piece_count):
            first_tap, patch_corner, rows, columns = piece_at(tiling, number, corner)
            rows = rows if IS_CUT else np.int32(PIECE_ROWS)
            cuda.syncthreads()
            hides = masked and not w.adjoint
            _stage(x, source, n, (first, count), w.reached, patch_corner, pairs.mask, hides)
            cuda.syncthreads()
            for dx in range(columns):
                t, read = plus(first_tap, (0, 0, dx)), plus(patch_corner, (0, row, column + dx))
                _load_factors(factors, w, kernel, n, h, t, rows, top, read)
                for dy in range(PIECE_ROWS):
                    for k in range(CHANNELS):
                        c, tap = first + min(k, count - 1), plus(t, (0, min(dy, rows - 1), 0))
                        weights[dy, k] = load(pairs.weight, ONLY, c, tap) if WEIGHTED else ONE
                arguments = x, factors, weights, sums, row, column + dx & 63
                patch.for_each_row(_pool_row, rows, arguments)

        for r in range(ROWS):
            own = plus(top, (0, r, 0))
            if contains(w.owned, own):
                if masked and w.adjoint and load(pairs.mask, n, ONLY, own) == ZERO:
                    for k in range(CHANNELS):
                        sums[r, k] = ZERO
                store_sums(y, n, (first, count), own, start, sums, r)

    return tiled_pool


def add_pool(
    b: Builder, w: Windows, pairs: Pairs, weighted: bool, kernel: Taps, start: Image, y: Image
) -> None:
    piece = patch.piece_of(w)
    most = min(patch.SHARED_FLOATS // prod(patch.patch_shape(piece)), POOL_CHANNELS) // 4 * 4
    channels = min(range(most, 7, -4), key=lambda width: -(-pairs.per_head // width) * (width + 4))
    tiling, tiles = patch.tiling(w, piece), channel_tiles(pairs.channels, pairs.per_head, channels)
    if w.adjoint:
        last = tuple([size - 1 for size in tiling.window])
        tiling = tiling._replace(first_tap=tuple(map(int.__sub__, tiling.first_tap, last)))
        weight = views.sampled(pairs.weight, last, (-1, -1, -1))
        pairs = pairs._replace(neighbours=pairs.centers, weight=weight)
        mirrored = kernel.image._replace(start=kernel.image.start + views.dot(last, kernel.window))
        kernel = Taps(mirrored, tuple([-stride for stride in kernel.window]))
    threads = w.batch * prod(tiling.tiles) * tiles * THREADS
    launched = pool_kernel(piece, patch.is_cut(w, piece), channels, weighted)
    b.add(launched, threads, w, tiling, pairs, tiles, kernel, start, y)
