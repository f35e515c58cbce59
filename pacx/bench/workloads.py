"""The layers that are measured, and the work that each has to do."""

from __future__ import annotations

from math import prod
from typing import Any, Literal, NamedTuple

from pacx.affinity import DotProduct
from pacx.spec.geometry import Shape

MODES = ("forward", "train")
LAYOUTS = ("contiguous", "channels_last")
RIVALS = ("plain", "unfold", "compiled", "opencv", "kornia")
STUDY_NAMES = "threads", "between-layers", "awkward", "scaling", "underflow", "memory", "first-call"
# On a CPU with AVX512-BF16, these have this target in bfloat16. Others have none.
_BFLOAT16_WORKLOADS, _BFLOAT16_TARGET = ("refine", "swap", "upsample", "features"), 1.6


class Workload(NamedTuple):
    name: str
    operator: Literal["conv", "conv_transpose", "pool", "correlate"]
    channels: int
    window: int
    guide_channels: int
    size: Shape  # the batch, then the input's spatial axes
    gpu_size: Shape
    cpu_targets: tuple[float, float] | None  # time over the plain convolution's: forward, train
    gpu_target: float | None = None
    dilation: int = 1
    ratio: int = 1  # of the output's size to the input's
    # What K is made from. All but the first pool by cells; pooling is normalised unless K is given.
    # Scores count as attention's.
    source: Literal["gaussian", "attention", "logits", "kernel"] = "gaussian"
    heads: int = 1
    least_speedup: float | None = None  # on a CPU, over the faster form of unfolding

    @property
    def mixes_channels(self) -> bool:
        return self.operator in ("conv", "conv_transpose")

    @property
    def has_cells(self) -> bool:
        return self.source != "gaussian"

    @property
    def is_neighbourhood_attention(self) -> bool:
        return (self.operator, self.source, self.ratio) == ("pool", "attention", 1)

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
        return tuple(self.ratio * size for size in self.size[1:])

    @property
    def result_shape(self) -> Shape:
        if self.operator == "correlate":
            return (self.size[0], self.heads, *[self.window] * self.rank, *self.output)
        return (self.size[0], self.channels, *self.output)

    def targets(self, device: str, dtype: str) -> tuple[float | None, ...]:
        """The most time over the plain convolution's, for each of the modes."""
        if device != "cpu":
            return (self.gpu_target,) * 2
        if dtype == "bfloat16":
            return (_BFLOAT16_TARGET if self.name in _BFLOAT16_WORKLOADS else None,) * 2
        return self.cpu_targets or (None, None)

    def images(self) -> dict[str, Shape]:
        """The shapes of the call's pictures."""
        (batch, *space), guides = self.size, self.guide_channels
        x, at_output = (batch, self.channels, *space), (batch, guides, *self.output)
        if self.operator == "correlate":
            return {"guide": x, "center": x}
        if self.source == "gaussian":
            return {"x": x, "guide": at_output}
        if self.source == "attention":
            return {"x": x, "guide": (batch, guides, *space), "center": at_output}
        return {"x": x, self.source: (batch, 1, *[self.window] * self.rank, *self.output)}

    def has_own_dtype(self, name: str) -> bool:
        """Whether an array is of a half type where that is measured. Others are float32 then."""
        return name in ("x", "y") or self.operator == "correlate"

    def options(self) -> dict[str, Any]:
        """The other arguments of the array function that `operator` names, but for the weight."""
        if self.operator == "correlate":
            return {"kernel_size": self.window, "padding": self.padding}
        if not self.has_cells:
            options: dict[str, Any] = {"padding": self.padding, "dilation": self.dilation}
            if self.operator == "pool":
                return options | {"kernel_size": self.window, "normalize": True}
            extra = {"stride": self.ratio, "output_padding": self.ratio - 1}
            return options | extra if self.operator == "conv_transpose" else options
        options = {"kernel_size": self.window, "size": self.output}
        if self.source == "attention":
            affinity = DotProduct(heads=self.heads)
            return options | {"affinity": affinity, "border": "shift", "normalize": True}
        normalised = {"border": "zeros", "normalize": True} if self.source == "logits" else {}
        return options | normalised | {"guide": None}

    @property
    def pairs(self) -> int:
        """Of an output and a tap that is present."""
        return self.size[0] * prod(self.output if self.has_cells else self.size[1:]) * self.taps

    @property
    def products(self) -> int:
        """The multiply-adds of the plain convolution."""
        return self.pairs * self.channels * (self.channels if self.mixes_channels else 1)

    def flops(self, train: bool) -> int:
        """The least arithmetic, with an exponential as one operation. Training does it 3 times."""
        per_tap = (2 if self.has_cells else 3) * self.guide_channels
        per_tap += self.heads * (self.source != "kernel") + self.channels * self.mixes_channels
        per_tap *= self.operator != "correlate"
        return (2 * self.products + self.pairs * per_tap) * (3 if train else 1)

    def bytes_moved(self, train: bool, itemsize: int) -> int:
        """The least traffic: each array read or written once in each direction."""
        inputs = sum(
            prod(shape) * (itemsize if self.has_own_dtype(name) else max(4, itemsize))
            for name, shape in self.images().items()
        )
        y = prod(self.result_shape) * itemsize
        return 3 * inputs + 2 * y if train else inputs + y


# fmt: off
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("refine", "conv", 32, 5, 16, (1, 128, 128), (8, 256, 256), (1.2, 1.2), 1.0),
        Workload("swap", "conv", 256, 3, 128, (1, 56, 56), (16, 128, 128), (1.15, 1.1), 1.8),
        Workload("upsample", "conv_transpose", 32, 5, 16, (1, 128, 128), (8, 256, 256),
                 (1.25, 1.2), 1.2, ratio=2),
        Workload("crf", "conv", 21, 5, 3, (1, 256, 256), (4, 512, 512), (1.0, 0.65), 1.0,
                 dilation=16),
        Workload("features", "pool", 384, 7, 32, (1, 112, 112), (1, 448, 448), (1.2, 0.4)),
        Workload("bilateral", "pool", 3, 9, 3, (1, 512, 512), (1, 2160, 3840), (1.3, 0.8)),
        Workload("volume", "pool", 1, 5, 1, (1, 64, 64, 64), (1, 256, 256, 256), (0.9, 1.05)),
        Workload("tiny", "conv", 4, 3, 3, (1, 8, 8), (1, 8, 8), (2.5, 2.0), 3.0),
        Workload("carafe", "pool", 256, 5, 0, (1, 64, 64), (8, 128, 128), (0.7, 0.2),
                 ratio=2, source="kernel"),
        Workload("attend", "pool", 384, 9, 256, (1, 16, 16), (1, 32, 32), (1.3, 0.25),
                 ratio=14, source="attention", heads=4),
        Workload("convex", "pool", 2, 3, 0, (1, 55, 128), (8, 55, 128), (3.0, 2.0),
                 ratio=8, source="logits"),
    )
}
# These have no counted floors on a GPU.
SCORE_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("cost", "correlate", 64, 9, 64, (1, 96, 128), (8, 96, 128), None,
                 source="attention", least_speedup=4),
        Workload("neighbours", "pool", 128, 7, 128, (1, 56, 56), (32, 56, 56), None,
                 source="attention", heads=4, least_speedup=10),
    )
}
# fmt: on


def every_workload() -> dict[str, Workload]:
    return WORKLOADS | SCORE_WORKLOADS
