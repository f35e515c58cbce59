"""The affinity of attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pacx.affinity.base import SPATIAL_SIGMA, Affinity, Flags, Parameter, Taps, falloff, total
from pacx.spec.problem import Array


@dataclass(frozen=True, eq=False)
class DotProduct(Affinity):
    """`A = exp(scale * sum(f * z) - sum((offset / spatial_sigma)^2) / 2)`.

    `f` is the guide at a tap and `z` the window's centre: attention's key and query. Parameters
    given as arrays must be of the call's kind, and get gradients.

    Args:
        scale: A finite number, or `(heads,)`.
        spatial_sigma: A positive number of pixels, or one per spatial axis. None: no falloff.
        heads: Splits the guide's channels into this many equal runs, each with its own kernel.
    """

    scale: Any = 1.0
    spatial_sigma: Any = None
    _: KW_ONLY
    heads: int = 1

    kind = "dot_product"
    parameters = (Parameter("scale", "head"), SPATIAL_SIGMA)
    counts = ("heads",)
    is_exponential = True

    @staticmethod
    def formula(taps: Taps, flags: Flags, parameters: Mapping[str, Any]) -> Array:
        score = parameters["scale"] * total(taps.neighbour * taps.center)
        return score - falloff(taps, parameters)
