# mypy: allow-untyped-decorators
"""`y = bias + sum(K * W * x)`, which is linear in each factor, and its partial derivatives.

Pooling is the convolution that has one group per channel, all with the same filter. A tap that
reads no cell is skipped, even under the border "zeros": it would add zero.
"""

from __future__ import annotations

from typing import NamedTuple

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
    split_point,
    split_tap,
    suspects,
    tap,
    taps,
)


class Factors(NamedTuple):
    axes: Axes
    x: Array  # (N, C, *input)
    mask: Array  # (N, 1, *input); x is ignored where it is zero
    kernel: Array  # (N, H, *window, *output)
    weight: Array  # (groups, O / groups, C / groups, *window)
    channels_per_head: int


@cuda.jit
def result(f: Factors, bias: Array, y: Array) -> None:
    """`y[n,o,q] = bias[o] + sum(t,c) K[n,h(c),t,q] * W[o,c,t] * x[n,c,i(q,t)]`.

    One thread writes each `y[n,o,q]`.
    """
    _, group_outputs, group_inputs = f.weight.shape[:3]
    for index in owned(y.size):
        n, o, q = split_pixel(index, y.shape)
        group, row = divmod(o, group_outputs)
        total = ZERO
        for number in taps(f.axes):
            t = tap(f.axes, number)
            inside, i = input_of(f.axes, q, t)
            if inside and f.mask[n, 0][i] != ZERO:
                for column in range(group_inputs):
                    c = group * group_inputs + column
                    k = f.kernel[n, c // f.channels_per_head][t][q]
                    total += k * f.weight[group, row, column][t] * f.x[n, c][i]
        y[n, o][q] = bias[o] + total


@cuda.jit(device=True)
def _through_weight(weight: Array, grad_y: Array, n: int, c: int, t: Point, q: Point) -> Real:
    """`Z[n,c,t,q] = sum(o) W[o,c,t] * grad_y[n,o,q]`."""
    _, group_outputs, group_inputs = weight.shape[:3]
    group, column = divmod(c, group_inputs)
    total = ZERO
    for row in range(group_outputs):
        total += weight[group, row, column][t] * grad_y[n, group * group_outputs + row][q]
    return total


@cuda.jit
def x_gradient(f: Factors, grad_y: Array, grad_x: Array) -> None:
    """`grad_x[n,c,i] = sum(t, q whose tap t reads i) K[n,h(c),t,q] * Z[n,c,t,q]`.

    One thread writes each `grad_x[n,c,i]`.
    """
    for index in owned(grad_x.size):
        n, c, i = split_pixel(index, grad_x.shape)
        total, lost = ZERO, ZERO
        for number in taps(f.axes):
            t = tap(f.axes, number)
            box, corner, sizes = suspects(f.axes, i, t)
            for suspect in box:
                reads, q = reader(f.axes, i, t, suspect, corner, sizes)
                if reads:
                    k = f.kernel[n, c // f.channels_per_head][t][q]
                    z = _through_weight(f.weight, grad_y, n, c, t, q)
                    total, lost = add(total, lost, k * z)
        grad_x[n, c][i] = total if f.mask[n, 0][i] != ZERO else ZERO


@cuda.jit
def kernel_gradient(f: Factors, grad_y: Array, grad_kernel: Array) -> None:
    """`grad_K[n,h,t,q] = sum(c in head h) Z[n,c,t,q] * x[n,c,i(q,t)]`.

    One thread writes each `grad_K[n,h,t,q]`.
    """
    for index in owned(grad_kernel.size):
        n, h, t, q = split_tap(index, grad_kernel.shape)
        inside, i = input_of(f.axes, q, t)
        total = ZERO
        if inside and f.mask[n, 0][i] != ZERO:
            for c in range(h * f.channels_per_head, (h + 1) * f.channels_per_head):
                total += _through_weight(f.weight, grad_y, n, c, t, q) * f.x[n, c][i]
        grad_kernel[n, h][t][q] = total


@cuda.jit
def weight_gradient(f: Factors, grad_y: Array, parts: Array) -> None:
    """`grad_W[o,c,t] = sum(n,q) grad_y[n,o,q] * K[n,h(c),t,q] * x[n,c,i(q,t)]`, in `P` parts.

    `parts` is `(*W's shape, P)`. One thread writes each part, the sum over every `P`-th pixel.
    """
    _, group_outputs, group_inputs = f.weight.shape[:3]
    pixels, part_count = grad_y.size // grad_y.shape[1], parts.shape[-1]
    for index in owned(parts.size):
        rest, part = divmod(index, part_count)
        rest, t = split_point(rest, f.weight.shape[3:])
        o, column = divmod(rest, group_inputs)
        group, row = divmod(o, group_outputs)
        c = group * group_inputs + column
        total, lost = ZERO, ZERO
        for pixel in range(part, pixels, part_count):
            n, q = split_point(pixel, grad_y.shape[2:])
            inside, i = input_of(f.axes, q, t)
            if inside and f.mask[n, 0][i] != ZERO:
                k = f.kernel[n, c // f.channels_per_head][t][q]
                total, lost = add(total, lost, grad_y[n, o][q] * k * f.x[n, c][i])
        parts[group, row, column][t][part] = total
