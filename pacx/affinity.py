"""The functions that turn a difference of guide values into a weight."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from pacx.spec.checks.values import check_flag, check_parameter


@dataclass(frozen=True, eq=False)
class Gaussian:
    """`A = exp(-sum((e / sigma)^2) / 2 - sum((offset / spatial_sigma)^2) / 2)`.

    `e` is the guide at a tap less the guide at the window's centre. Parameters given as arrays
    must be of the call's kind, and get gradients.

    Args:
        sigma: A positive number, or `(G,)`: one per guide channel.
        spatial_sigma: A positive number of pixels, or one per spatial axis. None: no falloff.
        channel_wise: Do not sum over guide channels: the kernel has one head for each.
        smoothing: A filter of odd sizes, one axis per spatial axis, that averages the centre.
    """

    sigma: Any = 1.0
    spatial_sigma: Any = None
    _: KW_ONLY
    channel_wise: bool = False
    smoothing: Any = None

    def __post_init__(self) -> None:
        check_flag("channel_wise", self.channel_wise)
        check_parameter("sigma", self.sigma)
        for name in ("spatial_sigma", "smoothing"):
            if getattr(self, name) is not None:
                check_parameter(name, getattr(self, name))


@dataclass(frozen=True, eq=False)
class InversePower:
    """`A = alpha + (sum(e^2) + 1e-4) ^ (exponent / 2)`.

    `e` is the guide at a tap less the guide at the window's centre. Parameters given as arrays
    must be of the call's kind, and get gradients.

    Args:
        alpha: A number or, if channel-wise, `(G,)`: one per guide channel.
        exponent: The same.
        asymmetric: Use `max(e, 0)` for `e`.
        channel_wise: Do not sum over guide channels: the kernel has one head for each.
        smoothing: A filter of odd sizes, one axis per spatial axis, that averages the centre.
    """

    alpha: Any
    exponent: Any
    _: KW_ONLY
    asymmetric: bool = False
    channel_wise: bool = False
    smoothing: Any = None

    def __post_init__(self) -> None:
        check_flag("asymmetric", self.asymmetric)
        check_flag("channel_wise", self.channel_wise)
        check_parameter("alpha", self.alpha)
        check_parameter("exponent", self.exponent)
        if self.smoothing is not None:
            check_parameter("smoothing", self.smoothing)
