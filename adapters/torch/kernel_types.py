"""The strings `kernel_type` and `smooth_kernel_type`. Dynamo traces this, so it uses no regex."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pacx.affinity import Affinity, Gaussian, InversePower
from pacx.spec.checks import limits
from pacx.spec.checks.values import check_parameter, type_name

_SUFFIXES = ((), ("asym",), ("fixed",), ("asym", "fixed"))


class Inverse(NamedTuple):
    """What `inv_{alpha}_{lam}` and its suffixes say."""

    alpha: float
    exponent: float
    asymmetric: bool
    fixed: bool


class Smoothing(NamedTuple):
    """A separable filter's starting values on one axis, and whether the filter is learned."""

    profile: tuple[float, ...]
    learned: bool

    def filter(self, rank: int) -> Tensor:
        return outer([torch.tensor(self.profile, dtype=torch.float64, device="cpu")] * rank)


def affinity_of(
    kernel_type: object, channel_wise: bool, smoothing: Any, alpha: Any = None, exponent: Any = None
) -> Affinity:
    """What the type names, with the given parameters in place of its numbers."""
    inverse = parse_kernel_type(kernel_type)
    if inverse is None:
        return Gaussian(channel_wise=channel_wise, smoothing=smoothing)
    return InversePower(
        inverse.alpha if alpha is None else alpha,
        inverse.exponent if exponent is None else exponent,
        asymmetric=inverse.asymmetric,
        channel_wise=channel_wise,
        smoothing=smoothing,
    )


def parse_kernel_type(text: object) -> Inverse | None:
    """None for a Gaussian."""
    words = _words("kernel_type", text)
    if words == ("gaussian",):
        return None
    if words[0] == "inv" and len(words) >= 3 and words[3:] in _SUFFIXES:
        try:
            alpha, exponent = float(words[1]), float(words[2])
        except ValueError:
            pass
        else:
            check_parameter("kernel_type's numbers", (alpha, exponent))
            return Inverse(alpha, exponent, "asym" in words, "fixed" in words)
    raise ValueError(
        f"kernel_type is {text!r}, expected 'gaussian', or 'inv_{{alpha}}_{{lam}}' and then "
        "optionally '_asym' and '_fixed', such as 'inv_0.5_-1_asym'"
    )


def parse_smooth_kernel_type(text: object, rank: int) -> Smoothing | None:
    words = _words("smooth_kernel_type", text)
    if words == ("none",):
        return None
    if words == ("gaussian",):
        return Smoothing((0.25, 0.5, 0.25), learned=False)
    if len(words) == 2 and words[0] in ("average", "full") and words[1].isdecimal():
        size = int(words[1])
        if size % 2 == 1 and size <= limits.MAX_WINDOW and size**rank <= limits.MAX_TAPS:
            return Smoothing((1 / size,) * size, learned=words[0] == "full")
    raise ValueError(
        f"smooth_kernel_type is {text!r}, expected 'none', 'gaussian', 'average_{{r}}' or "
        f"'full_{{r}}', with an odd r of at most {limits.MAX_WINDOW} that gives at most "
        f"{limits.MAX_TAPS} taps"
    )


def outer(profiles: list[Tensor]) -> Tensor:
    """The product of one profile along each axis."""
    product = profiles[0]
    for profile in profiles[1:]:
        product = product[..., None] * profile
    return product


def _words(name: str, text: object) -> tuple[str, ...]:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, got {type_name(text)}")
    return tuple(text.split("_"))
