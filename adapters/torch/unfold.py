"""The index map `i(q, t)` in torch operations."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from pacx.spec.geometry import Axis, Geometry

_ALL_TAPS = slice(None)


class Windows:
    """Unfolds pictures by one geometry. They share its tables, which keeps a trace short."""

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry = geometry
        first, *self._others = [_table(geometry, axis, like) for axis in geometry.axes]
        # The other axes are unfolded first. Each of their taps then has its own copy of this axis.
        copies = torch.arange(geometry.taps // geometry.window[0], device=like.device)
        starts = copies[:, None] * (geometry.axes[0].input + 1)
        self._first = (first[:, None] + starts).flatten(0, 1)

    def in_parts(self, image: Tensor, parts: list[slice], outside: float = 0) -> Iterator[Tensor]:
        """`image[n, c, i(q, t)]` as `(N, C, tap, output)`, for one span of the taps at a time."""
        rank = len(self.geometry.axes)
        image = torch.nn.functional.pad(image, (0, 1) * rank, value=outside)  # a pixel for outside
        for done, table in enumerate(self._others):
            along = 3 + 2 * done  # after the taps and the outputs of the axes that are done
            image = _indexed(image, along, table).movedim(along, 2 + done)
        image = image.flatten(2, 1 + rank)
        for part in parts:
            yield _indexed(image, 2, taps_in(self._first, part, 0)).flatten(3)

    def whole(self, image: Tensor, outside: float = 0) -> Tensor:
        return next(self.in_parts(image, [_ALL_TAPS], outside))


def parts_of(geometry: Geometry, channels: int) -> list[slice]:
    """Spans of the taps, each some whole rows of the window, to unfold one at a time.

    More parts need less memory. Fewer make a smaller graph, and ONNX's optimiser takes a time that
    grows faster than the graph. So a part is a third of the size of `K`, which is stored anyway.
    """
    rows, taps = int(geometry.window[0]), int(geometry.taps)
    count = rows if isinstance(channels, torch.SymInt) else 3 * int(channels)
    step = -(-rows // count) * taps // rows
    return [_ALL_TAPS] if step == taps else [slice(t, t + step) for t in range(0, taps, step)]


def taps_in(tensor: Tensor, part: slice, axis: int = 2) -> Tensor:
    """Not by `chunk` or `unbind`, which PyTorch exports in a form that opset 17 lacks."""
    return tensor if part == _ALL_TAPS else tensor[(*[slice(None)] * axis, part)]


def split(tensor: Tensor, axis: int, outer: int, inner: int | None = None) -> Tensor:
    """`unflatten`, whose result TorchScript's ONNX exporter would take to have constant sizes."""
    shape = tensor.shape
    inner = shape[axis] // outer if inner is None else inner
    return tensor.reshape(*shape[:axis], outer, inner, *shape[axis + 1 :])


def unfold(image: Tensor, geometry: Geometry) -> Tensor:
    """As `(N, C, *window, *output)`."""
    # Joined from rows, it has plain strides. Inductor cannot order a view's symbolic ones.
    rows = parts_of(geometry, channels=geometry.window[0])
    taps = torch.cat(list(Windows(geometry, image).in_parts(image, rows)), 2)
    return taps.reshape(*image.shape[:2], *geometry.window, *geometry.output)


def flat(taps: Tensor, geometry: Geometry) -> Tensor:
    """`(N, C, *window, *output)` as `(N, C, tap, output)`."""
    return taps.flatten(2 + len(geometry.axes)).flatten(2, -2)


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


def _indexed(image: Tensor, axis: int, table: Tensor) -> Tensor:
    """With the table's two axes in the place of `axis`."""
    return split(image.index_select(axis, table.flatten()), axis, *table.shape)


def _table(geometry: Geometry, axis: Axis, like: Tensor) -> Tensor:
    """One axis's input position for each tap and output."""
    i, inside = geometry.locate(axis, *_ranges(axis.window, axis.output, like))
    return torch.where(inside, i, axis.input)


def _ranges(taps: int, outputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    device = like.device
    return torch.arange(taps, device=device)[:, None], torch.arange(outputs, device=device)
