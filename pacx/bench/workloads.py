"""The layers that are measured, and the work that each has to do."""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

from pacx.spec.geometry import Shape

MODES = ("forward", "train")
RIVALS = ("plain", "unfold", "compiled", "opencv", "kornia")
STUDY_NAMES = (
    "threads",
    "between-layers",
    "awkward",
    "scaling",
    "underflow",
    "memory",
    "first-call",
)


class Workload(NamedTuple):
    name: str
    operator: Literal["conv", "conv_transpose", "pool"]  # pooling is normalised
    channels: int
    window: int
    guide_channels: int
    size: Shape  # the batch, then the input's spatial axes
    gpu_size: Shape
    cpu_targets: tuple[float, float]  # time over the plain convolution's: forward, train
    gpu_target: float | None = None
    dilation: int = 1

    @property
    def stride(self) -> int:
        return 2 if self.operator == "conv_transpose" else 1

    @property
    def padding(self) -> int:
        return self.dilation * (self.window - 1) // 2

    @property
    def rank(self) -> int:
        return len(self.size) - 1

    @property
    def taps(self) -> int:
        return prod([self.window] * self.rank)

    @property
    def output(self) -> Shape:
        return tuple(self.stride * size for size in self.size[1:])

    @property
    def products(self) -> int:
        """The multiply-adds of the plain convolution."""
        mixed = 1 if self.operator == "pool" else self.channels
        return prod(self.size) * self.taps * self.channels * mixed

    def flops(self, train: bool) -> int:
        """The least arithmetic, with an exponential as one operation. Training does it 3 times."""
        per_tap = 3 * self.guide_channels + 1 + self.channels * (self.operator != "pool")
        forward = 2 * self.products + prod(self.size) * self.taps * per_tap
        return forward * (3 if train else 1)

    def bytes_moved(self, train: bool, itemsize: int) -> int:
        """The least traffic: each array read or written once in each direction."""
        x = prod(self.size) * self.channels * itemsize
        outputs = self.size[0] * prod(self.output)
        guide, y = (
            outputs * self.guide_channels * max(4, itemsize),
            outputs * self.channels * itemsize,
        )
        return 3 * (x + guide) + 2 * y if train else x + guide + y


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("refine", "conv", 32, 5, 16, (1, 128, 128), (8, 256, 256), (1.25, 1.4), 1.5),
        Workload("swap", "conv", 256, 3, 128, (1, 56, 56), (16, 128, 128), (1.15, 1.25), 1.5),
        Workload(
            "upsample", "conv_transpose", 32, 5, 16, (1, 128, 128), (8, 256, 256), (1.25, 1.5), 1.5
        ),
        Workload(
            "crf", "conv", 21, 5, 3, (1, 256, 256), (4, 512, 512), (0.8, 0.4), 1.5, dilation=16
        ),
        Workload("features", "pool", 384, 7, 32, (1, 112, 112), (1, 448, 448), (1.2, 0.5)),
        Workload("bilateral", "pool", 3, 9, 3, (1, 512, 512), (1, 2160, 3840), (1.3, 1.0)),
        Workload("volume", "pool", 1, 5, 1, (1, 64, 64, 64), (1, 256, 256, 256), (1.3, 0.6)),
        Workload("tiny", "conv", 4, 3, 3, (1, 8, 8), (1, 8, 8), (3.0, 2.0), 3.0),
    )
}
