# mypy: allow-untyped-decorators, no-warn-return-any
"""Which position a thread owns, and which position each of its taps reaches.

Forward, a thread owns an output `q` and reaches inputs `i(q, t)`. In the adjoint it owns an input,
and reaches the outputs that read it. With no cells and no border, that is a map of the same form.
A kernel walks a window like this, and meets no tap that falls between two positions:

    window = window_at(w, own)
    tap = before_first(window)
    for _ in range(window.size):
        tap = next_tap(w, window, tap)
"""

from __future__ import annotations

from typing import Any, NamedTuple

from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import Point, narrow, plus, split, split_point, times, unsigned
from pacx.kernels.numba_cuda.reals import Real
from pacx.kernels.stages import Box
from pacx.spec.geometry import BORDERS

ALL_LANES = 0xFFFFFFFF
ZEROS, EDGE, REFLECT, SHIFT = (BORDERS.index(b) for b in ("zeros", "edge", "reflect", "shift"))


class Axis(NamedTuple):
    """Tap `t` of position `own` reaches `(own * stride + t * dilation - pad) / up`."""

    input: int
    output: int
    window: int
    stride: int
    dilation: int
    pad: int
    up: int
    cells: bool  # the input cell that holds the output's center takes the place of `own * stride`
    border: int


class Windows(NamedTuple):
    axes: tuple[Axis, ...]
    batch: int
    owned: Box  # the positions that the launch computes
    reached: Box  # the positions that its taps may read
    tap_step: Point  # from one whole tap to the next
    position_step: Point  # and from its position to the next
    packing: Point  # a stored K keeps tap `t` at `t // packing`
    adjoint: bool


class Window(NamedTuple):
    """The whole taps of one position."""

    origin: Point  # the position of tap 0, times `up`
    first_tap: Point
    first_position: Point
    counts: Point
    size: int


class Tap(NamedTuple):
    step: Point  # among the whole taps
    t: Point
    slot: Point  # in a stored K
    position: Point
    inside: bool  # whether that is among those reached


@device
def owned_by(w: Windows, thread: int, tiles: int) -> tuple[int, int, Point]:
    """The batch item, the head or tile of channels, and the position. Spare threads get an item
    beyond the batch."""
    rest, position = split_point(thread, w.owned.size)
    n, tile = split(rest, tiles)
    return n, tile, plus(w.owned.start, position)


@device
def position_count(w: Windows) -> int:
    return w.batch * w.owned.size[0] * w.owned.size[1] * w.owned.size[2]


@device
def _within(position: int, start: int, size: int) -> Any:
    return unsigned(narrow(position - start, size)) < unsigned(size)


@device
def contains(box: Box, i: Point) -> Any:
    start, size = box
    in_plane = _within(i[1], start[1], size[1]) & _within(i[2], start[2], size[2])
    return _within(i[0], start[0], size[0]) & in_plane


@device
def origin_of(axis: Axis, own: int) -> Any:
    """The position of tap 0, times `up`."""
    origin = own * axis.stride - axis.pad
    if axis.cells:
        origin = split((2 * own + 1) * axis.input, 2 * axis.output)[0] - axis.pad
    if axis.border == SHIFT:
        before, beyond = -origin, origin + (axis.window - 1) * axis.dilation - (axis.input - 1)
        steps = split(max(before, beyond, 0) + axis.dilation - 1, axis.dilation)[0]
        origin += axis.dilation * (steps if before > 0 else -steps)
    return origin


@device
def _whole_taps(axis: Axis, own: int, tap_step: int) -> tuple[int, int, int, int]:
    origin, t = narrow(origin_of(axis, own), tap_step), narrow(0, tap_step)
    if axis.up == 1:
        return origin, t, origin, axis.window
    while t < tap_step and split(abs(origin + t * axis.dilation), axis.up)[1] != 0:
        t = narrow(t + 1, t)
    position = origin + t * axis.dilation
    distance = split(abs(position), axis.up)[0]
    count = split(axis.window - t + tap_step - 1 if t < tap_step else 0, tap_step)[0]
    return origin, t, narrow(distance if position > 0 else -distance, t), count


@device
def window_at(w: Windows, own: Point) -> Window:
    a = _whole_taps(w.axes[0], own[0], w.tap_step[0])
    b = _whole_taps(w.axes[1], own[1], w.tap_step[1])
    c = _whole_taps(w.axes[2], own[2], w.tap_step[2])
    counts, size = (a[3], b[3], c[3]), narrow(a[3] * b[3] * c[3], w.batch)
    return Window((a[0], b[0], c[0]), (a[1], b[1], c[1]), (a[2], b[2], c[2]), counts, size)


@device
def folded(axis: Axis, position: int) -> Any:
    """Where a border that repeats the input turns a position to."""
    last = axis.input - 1
    if axis.border == REFLECT:
        position = last - abs(split(abs(position), narrow(max(2 * last, 1), axis.input))[1] - last)
    return narrow(min(max(position, 0), last), axis.input)


@device
def in_picture(axes: tuple[Axis, ...], i: Point) -> Point:
    if axes[0].border == EDGE or axes[0].border == REFLECT:
        return folded(axes[0], i[0]), folded(axes[1], i[1]), folded(axes[2], i[2])
    return i


@device
def tap_at(w: Windows, window: Window, step: Point) -> Tap:
    t = slot = plus(window.first_tap, times(w.tap_step, step))
    p = w.packing
    if p[0] + p[1] + p[2] > 3:
        slot = split(t[0], p[0])[0], split(t[1], p[1])[0], split(t[2], p[2])[0]
    position = in_picture(w.axes, plus(window.first_position, times(w.position_step, step)))
    return Tap(step, t, slot, position, contains(w.reached, position))


@device
def advance(step: Point, counts: Point) -> Point:
    """The next point of a box in C order. It takes no division."""
    layer, row, column = plus(step, (0, 0, 1))
    if column == counts[2]:
        row, column = narrow(row + 1, row), narrow(0, row)
    if row == counts[1]:
        layer, row = narrow(layer + 1, row), narrow(0, row)
    return layer, row, column


@device
def before_first(window: Window) -> Tap:
    step = narrow(0, window.size), narrow(0, window.size), narrow(-1, window.size)
    return Tap(step, step, step, step, window.size < 0)


@device
def next_tap(w: Windows, window: Window, tap: Tap) -> Any:
    return tap_at(w, window, advance(tap.step, window.counts))


@device
def sum_of_lanes(value: Real, lanes: int) -> Real:
    """The sum over each run of so many threads, a power of two up to a warp."""
    gap = 1
    while gap < lanes:
        value += cuda.shfl_xor_sync(ALL_LANES, value, gap)
        gap *= 2
    return value
