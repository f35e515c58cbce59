"""The index map `i(q, t)` in torch operations."""

from __future__ import annotations

import torch
from torch import Tensor

from pacx.spec.geometry import Geometry


def unfold(image: Tensor, geometry: Geometry, row: int | None = None, outside: float = 0) -> Tensor:
    """`image[n, c, i(q, t)]` as `(N, C, *window, *output)`, or for one `row` of the first axis."""
    rank = len(geometry.axes)
    taps = torch.nn.functional.pad(image, (0, 1) * rank, value=outside)  # the cell for outside
    pairs: list[int] = []
    for number, (axis, (t, q)) in enumerate(
        zip(geometry.axes, _ranges(geometry, row, image), strict=True)
    ):
        i, inside = geometry.locate(axis, t, q)
        taps = taps.index_select(2 + number, torch.where(inside, i, axis.input).flatten())
        pairs += t.shape[0], axis.output
    order = [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)]
    return taps.reshape(*image.shape[:2], *pairs).permute(order).contiguous()


def gather(image: Tensor, geometry: Geometry, row: int | None = None, outside: float = 0) -> Tensor:
    """`unfold`, as `(N, C, tap, output)`."""
    return flat(unfold(image, geometry, row, outside), geometry)


def flat(taps: Tensor, geometry: Geometry) -> Tensor:
    """`(N, C, *window, *output)` as `(N, C, tap, output)`."""
    return taps.flatten(2 + len(geometry.axes)).flatten(2, -2)


def offsets(geometry: Geometry, row: int | None, like: Tensor) -> Tensor:
    """The taps' spatial offsets, as `(1, axis, tap, output or 1)`."""
    rank, along = len(geometry.axes), []
    varies = geometry.cells or geometry.border == "shift"
    for number, (axis, (t, q)) in enumerate(
        zip(geometry.axes, _ranges(geometry, row, like), strict=True)
    ):
        numerator, denominator = geometry.offset(axis, t, q if varies else q[:1])
        shape = [1] * (2 * rank)
        shape[number], shape[rank + number] = numerator.shape
        along.append((numerator.to(like.dtype) / denominator).reshape(shape))
    return flat(torch.stack(torch.broadcast_tensors(*along))[None], geometry)  # type: ignore[no-untyped-call]


def _ranges(geometry: Geometry, row: int | None, like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each axis's taps, as a column, and its outputs."""
    ranges = []
    for axis in geometry.axes:
        t = torch.arange(axis.window, device=like.device)[:, None]
        t = t if row is None or ranges else t[row : row + 1]
        ranges.append((t, torch.arange(axis.output, device=like.device)))
    return ranges
