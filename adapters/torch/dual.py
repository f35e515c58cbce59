"""A tensor with its tangent, for differentiating an affinity's formula.

PyTorch's own forward mode cannot be nested in a Function's rule, and `torch.func` refuses to run
under saved-tensor hooks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Dual:
    value: Any  # a tensor or a number
    tangent: Tensor | None = None  # None for a constant

    def __add__(self, other: Any) -> Dual:
        other = dual(other)
        return Dual(self.value + other.value, _plus(self.tangent, other.tangent))

    def __mul__(self, other: Any) -> Dual:
        other = dual(other)
        tangent = _plus(_times(self.tangent, other.value), _times(other.tangent, self.value))
        return Dual(self.value * other.value, tangent)

    def __truediv__(self, other: Any) -> Dual:
        other = dual(other)
        value = self.value / other.value
        tangent = _plus(self.tangent, _times(other.tangent, -value))
        return Dual(value, None if tangent is None else tangent / other.value)

    def __pow__(self, other: Any) -> Dual:
        """For a positive base."""
        other = dual(other)
        value, of_log = self.value**other.value, _times(self.tangent, other.value / self.value)
        return Dual(value, _times(_plus(of_log, _times(other.tangent, self.value.log())), value))

    def __neg__(self) -> Dual:
        return self * -1

    def __sub__(self, other: Any) -> Dual:
        return self + -dual(other)

    def __rsub__(self, other: Any) -> Dual:
        return -self + dual(other)

    def __rtruediv__(self, other: Any) -> Dual:
        return dual(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def clip(self, low: float) -> Dual:
        return Dual(self.value.clip(low), _times(self.tangent, self.value > low))

    def sum(self, axis: int, keepdim: bool) -> Dual:
        tangent = None if self.tangent is None else self.tangent.expand_as(self.value)
        summed: Dual = linear(lambda terms: terms.sum(axis, keepdim), Dual(self.value, tangent))
        return summed


def dual(value: Any) -> Dual:
    return value if isinstance(value, Dual) else Dual(value)


def linear(function: Callable[[Tensor], Tensor], given: Any) -> Any:
    """A linear function of a tensor or of a `Dual`."""
    if not isinstance(given, Dual):
        return function(given)
    return Dual(function(given.value), None if given.tangent is None else function(given.tangent))


def _plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _times(tangent: Tensor | None, factor: Any) -> Tensor | None:
    return None if tangent is None else tangent * factor
