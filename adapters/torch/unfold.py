"""The index map `i(q, t)` in torch operations."""

from __future__ import annotations

import torch
from torch import Tensor

from pacx.spec.geometry import Geometry


def unfold(image: Tensor, geometry: Geometry) -> Tensor:
    """`image[n, c, i(q, t)]` as `(N, C, *window, *output)`, zero where the tap is absent."""
    rank = len(geometry.axes)
    taps = torch.nn.functional.pad(image, (0, 1) * rank)  # absent taps read this last cell
    for number, axis in enumerate(geometry.axes):
        t = torch.arange(axis.window, device=image.device)[:, None]
        q = torch.arange(axis.output, device=image.device)
        position = (q * axis.stride + t * axis.dilation - axis.pad).flatten()
        present = (position % axis.up == 0) & (position >= 0) & (position < axis.input * axis.up)
        taps = taps.index_select(2 + number, torch.where(present, position // axis.up, axis.input))
    pairs = [size for axis in geometry.axes for size in (axis.window, axis.output)]
    order = [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)]
    return taps.reshape(*image.shape[:2], *pairs).permute(order).contiguous()
