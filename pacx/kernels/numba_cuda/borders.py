# mypy: allow-untyped-decorators, no-warn-return-any
"""A picture with its border written out, and the gradient folded back."""

from __future__ import annotations

from pacx.kernels.numba_cuda import views
from pacx.kernels.numba_cuda.arrays import Image, load, store
from pacx.kernels.numba_cuda.builder import Builder, positions
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.reals import Real
from pacx.kernels.numba_cuda.windows import (
    ZEROS,
    Axis,
    Windows,
    contains,
    folded,
    in_picture,
    owned_by,
)
from pacx.kernels.stages import Array, Box


def with_border(w: Windows) -> Box:
    """Every position that a tap can have."""
    return Box(tuple([-a.pad for a in w.axes]), tuple([a.input + 2 * a.pad for a in w.axes]))


@cuda.jit
def pad(w: Windows, channels: int, x: Image, outside: Real, padded: Image) -> None:
    """`padded[n,c,j] = x[n,c,j turned into the picture]`. One thread writes each."""
    n, c, j = owned_by(w, cuda.grid(1), channels)
    if n < w.batch:
        i = in_picture(w.axes, j)
        store(padded, n, c, j, load(x, n, c, i) if contains(w.reached, i) else outside)


def add_pad(b: Builder, x: Array, padded: Array, outside: float) -> None:
    w, (batch, channels) = b.windows(), x.shape[:2]
    w = w._replace(batch=batch, owned=with_border(w))
    arguments = (views.image(x), b.real(outside), views.image(padded, w.owned.start))
    b.add(pad, positions(w) * channels, w, channels, *arguments)


@device
def _candidates(axis: Axis, i: int) -> range:
    """The numbers of the positions that may turn into `i`: itself, and the border if it is near."""
    is_far = axis.border == ZEROS or axis.pad < i < axis.input - 1 - axis.pad
    return range(1 if is_far else 1 + 2 * axis.pad)


@device
def _candidate(axis: Axis, i: int, number: int) -> tuple[int, bool]:
    j = i if number == 0 else -number if number <= axis.pad else axis.input - 1 - axis.pad + number
    return j, folded(axis, j) == i


@cuda.jit
def fold(w: Windows, channels: int, padded: Image, start: Image, result: Image) -> None:
    """`result[n,c,i] = start + sum(j that turns into i) padded[n,c,j]`. One thread writes each."""
    n, c, i = owned_by(w, cuda.grid(1), channels)
    if n >= w.batch:
        return
    total = load(start, n, c, i)
    for first in _candidates(w.axes[0], i[0]):
        layer, is_layer = _candidate(w.axes[0], i[0], first)
        for second in _candidates(w.axes[1], i[1]):
            row, is_row = _candidate(w.axes[1], i[1], second)
            if is_layer and is_row:
                for third in _candidates(w.axes[2], i[2]):
                    column, is_column = _candidate(w.axes[2], i[2], third)
                    if is_column:
                        total += load(padded, n, c, (layer, row, column))
    store(result, n, c, i, total)


def add_fold(b: Builder, padded: Array, start: Image, result: Image) -> None:
    w, (batch, channels) = b.windows(), padded.shape[:2]
    w = w._replace(batch=batch, owned=w.reached)
    source = views.image(padded, with_border(w).start)
    b.add(fold, positions(w) * channels, w, channels, source, start, result)
