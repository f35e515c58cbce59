"""The GPU workloads of `pacx bench`, as calls on arrays that take no memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pacx
from benchmarks.cuda_offline import shaped

Workload = tuple[Callable[..., Any], dict[str, Any]]


def _conv(n: int, size: int, channels: int, window: int, guide: int, **options: Any) -> Workload:
    up = options.get("stride", 1)
    return pacx.conv_transpose if up > 1 else pacx.conv, {
        "x": shaped(n, channels, size, size),
        "guide": shaped(n, guide, up * size, up * size),
        "weight": shaped(channels, channels, window, window),
        "padding": "same",
    } | options


def _pool(size: tuple[int, ...], channels: int, window: int, guide: int) -> Workload:
    arrays = {"x": shaped(1, channels, *size), "guide": shaped(1, guide, *size)}
    return pacx.pool, arrays | {"kernel_size": window, "padding": "same", "normalize": True}


WORKLOADS = {
    "refine": _conv(8, 256, 32, 5, 16),
    "swap": _conv(16, 128, 256, 3, 128),
    "upsample": _conv(8, 256, 32, 5, 16, stride=2, padding=2, output_padding=1),
    "crf": _conv(4, 512, 21, 5, 3, dilation=16),
    "features": _pool((448, 448), 384, 7, 32),
    "bilateral": _pool((2160, 3840), 3, 9, 3),
    "volume": _pool((256, 256, 256), 1, 5, 1),
    "tiny": _conv(1, 8, 4, 3, 3),
}
