"""The index map `i(q, t)` in torch operations."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from pacx.spec.geometry import Axis, Geometry


def rows(image: Tensor, geometry: Geometry, outside: float = 0) -> Iterator[Tensor]:
    """`image[n, c, i(q, t)]` as `(N, C, tap, output)`, for one row of the window at a time.

    A row is a tap of the first axis, with all those of the others.
    """
    rank = len(geometry.axes)
    image = torch.nn.functional.pad(image, (0, 1) * rank, value=outside)  # the pixel for outside
    first, *others = [_table(geometry, axis, image) for axis in geometry.axes]
    for done, table in enumerate(others):
        along = 3 + 2 * done  # after the taps and the outputs of the axes that are done
        taps = image.index_select(along, table.flatten()).unflatten(along, table.shape)  # type: ignore[no-untyped-call]
        image = taps.movedim(along, 2 + done)
    image = image.flatten(2, rank) if others else image[:, :, None]
    for row in range(geometry.window[0]):
        yield image.index_select(3, first[row]).flatten(3)


def gather(image: Tensor, geometry: Geometry, outside: float = 0) -> Tensor:
    """All the rows, as `(N, C, tap, output)`."""
    return torch.cat(list(rows(image, geometry, outside)), 2)


def unfold(image: Tensor, geometry: Geometry) -> Tensor:
    """As `(N, C, *window, *output)`."""
    sizes = [axis.window for axis in geometry.axes] + [axis.output for axis in geometry.axes]
    return gather(image, geometry).reshape(*image.shape[:2], *sizes)


def flat(taps: Tensor, geometry: Geometry) -> Tensor:
    """`(N, C, *window, *output)` as `(N, C, tap, output)`."""
    return taps.flatten(2 + len(geometry.axes)).flatten(2, -2)


def by_row(taps: Tensor, geometry: Geometry) -> tuple[Tensor, ...]:
    """`(N, C, tap, output)`, cut as `rows` gives it."""
    length = geometry.taps // geometry.window[0]
    # Not `chunk` or `unbind`, which PyTorch exports in a form that opset 17 lacks.
    return tuple([taps[:, :, start : start + length] for start in range(0, geometry.taps, length)])


def offsets(geometry: Geometry, like: Tensor) -> Tensor:
    """The taps' spatial offsets, as `(1, axis, tap, output or 1)`."""
    rank, along = len(geometry.axes), []
    varies = geometry.cells or geometry.border == "shift"
    for number, axis in enumerate(geometry.axes):
        t, q = _ranges(axis.window, axis.output if varies else 1, like)
        numerator, denominator = geometry.offset(axis, t, q)
        shape = [1] * (2 * rank)
        shape[number], shape[rank + number] = numerator.shape
        along.append((numerator.to(like.dtype) / denominator).reshape(shape))
    return flat(torch.stack(torch.broadcast_tensors(*along))[None], geometry)  # type: ignore[no-untyped-call]


def _table(geometry: Geometry, axis: Axis, like: Tensor) -> Tensor:
    """One axis's input position for each tap and output."""
    i, inside = geometry.locate(axis, *_ranges(axis.window, axis.output, like))
    return torch.where(inside, i, axis.input)


def _ranges(taps: int, outputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    device = like.device
    return torch.arange(taps, device=device)[:, None], torch.arange(outputs, device=device)
