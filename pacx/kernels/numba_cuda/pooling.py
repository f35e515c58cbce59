"""Chooses among the kernels of `pairs` and `tiled`, and plans pooling with a stored K."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.numba_cuda import basic, borders, pairs, patch, tiled, views
from pacx.kernels.numba_cuda.affinities import dot_product
from pacx.kernels.numba_cuda.arrays import Image, Taps, channel_tiles
from pacx.kernels.numba_cuda.builder import WARP, Builder, positions
from pacx.kernels.numba_cuda.pairs import CENTER, NEIGHBOUR, RAGGED, Pairs
from pacx.kernels.numba_cuda.windows import EDGE, REFLECT, Windows

BUSY_THREADS = 2**18  # so many fill any card


class PairSums(NamedTuple):
    """Launches the sums of one term over one set of pairs."""

    b: Builder
    affinity: Any
    w: Windows  # forward's
    pairs: Pairs
    weighted: bool = False

    def scores(self, result: Taps) -> None:
        b, w, p = self.b, self.w, self.pairs
        if self._is_tiled():
            tiled.add_scores(b, self.affinity, w, p, self.weighted, result)
        else:
            kernel = pairs.scores_kernel(self.affinity, b.real, self._width(32), self.weighted)
            b.add(kernel, positions(w) * p.channels // p.per_head, w, p, result)

    def gather(self, wanted: int, slope: Taps, start: Image, result: Image) -> None:
        b, p = self.b, self.pairs
        w = b.adjoint(self.w) if wanted == NEIGHBOUR else self.w
        if self._is_tiled() and not p.skips_zeros:
            tiled.add_pool(b, w, p, self.weighted, slope, start, result)
        elif w.adjoint and w.axes[0].border in (EDGE, REFLECT):
            box = borders.with_border(w)
            padded = b.scratch("gradient with its border", w.batch, p.channels, *box.size)
            zeros, written = views.image(b.constant(0)), views.image(padded, box.start)
            self._gather_readers(w._replace(owned=box), slope, zeros, written)
            borders.add_fold(b, padded, start, result)
        elif w.adjoint and not views.is_linear(w):
            self._gather_readers(w, slope, start, result)
        else:
            width = self._width(32 if self.affinity is dot_product else 16)
            tiles = channel_tiles(p.channels, p.per_head, width)
            kernel = pairs.gather_kernel(self.affinity, b.real, width, self.weighted, wanted)
            b.add(kernel, positions(w) * tiles, w, p, tiles, slope, start, result)

    def _gather_readers(self, w: Windows, slope: Taps, start: Image, result: Image) -> None:
        p, width, columns = self.pairs, self._width(16), w.axes[2]
        tiles = channel_tiles(p.channels, p.per_head, width)
        lanes = min(1 << (-(-columns.output // columns.input) - 1).bit_length(), WARP)
        kernel = pairs.readers_kernel(self.affinity, self.b.real, width, self.weighted)
        self.b.add(kernel, positions(w) * tiles * lanes, w, p, tiles, lanes, slope, start, result)

    def _is_tiled(self) -> bool:
        return patch.suits(self.b, self.w) and self.pairs.per_head >= tiled.FEWEST_CHANNELS

    def _width(self, most: int) -> int:
        widths = [width for width in (32, 16) if width <= most and self.b.real is np.float32]
        return next((width for width in widths if self.pairs.per_head % width == 0), RAGGED)


def unweighted(b: Builder, x: Image, grad_y: Image, channels: int, per_head: int) -> Pairs:
    """Pooling's pairs, with no mask and no weight."""
    ones, unused = views.image(b.constant(1)), b.parameter(None)
    return Pairs(x, grad_y, ones, ones, unused, channels, per_head, False, False, False)


def add_launches(b: Builder, kernel: Taps) -> None:
    """Those of an apply or smooth stage. A depthwise convolution has a weight for each channel."""
    problem, w, window = b.problem, b.windows(), b.geometry.window
    channels = problem.in_channels
    p = unweighted(b, b.image("x"), b.image("grad_y"), channels, channels // problem.heads)
    p = p._replace(mask=b.image("mask"), masked=problem.masked)
    p = p._replace(keeps_outside=b.geometry.border == "zeros")
    if weight := b.arrays.get("weight"):
        shape = (1, 1, 1, 1, 1) if weight.size == 1 else (1, -1, *window)
        p = p._replace(weight=views.image(views.reshaped(weight, *shape)))
    sums = PairSums(b, dot_product, w, p, weighted=weight is not None)
    if b.stage.is_forward:
        sums.gather(CENTER, kernel, b.start_of("y"), b.image("y"))
    if b.wants("x"):
        sums.gather(NEIGHBOUR, kernel, b.start_of("grad_x"), b.image("grad_x"))
    if b.wants("kernel"):
        sums.scores(views.taps(b.arrays["grad_kernel"], b.outputs.start))
    if b.wants("weight"):
        w = b.adjoint(w) if b.geometry.transposed else w
        threads = channel_tiles(channels, p.per_head, RAGGED) * prod(window)
        most = min(BUSY_THREADS // threads, basic.MAX_PARTS // (channels * prod(window)))
        parts = max(min(most, positions(w) // basic.SHORT_SUM), 1)
        terms = b.scratch("terms of the weight's gradient", channels, *window, parts, 1, 1, 1)
        terms = views.permuted(terms, 4, 0, 1, 2, 3, 5, 6, 7)
        b.add(pairs.weight_kernel(b.real), threads * parts, w, p, parts, kernel, views.taps(terms))
        gradient = views.reshaped(b.arrays["grad_weight"], 1, -1, *window, 1, 1, 1)
        basic.sum_into(b, terms, gradient, "grad_weight" in b.stage.adds)
