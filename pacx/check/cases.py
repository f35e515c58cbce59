"""The calls that `pacx check` makes, as float64 NumPy arguments."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import pacx


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    channels_last: bool = False


def common_cases() -> list[Case]:
    """Each operator, rank, affinity and border, at sizes just off those of vectors and tiles."""
    rng = np.random.default_rng(0)

    def data(*shape: int, scale: float = 1.0) -> Any:
        return scale * rng.standard_normal(shape)

    def guide(*shape: int) -> Any:
        return data(*shape) / np.sqrt(shape[1])

    def parameter(*shape: int) -> Any:
        return np.asarray(rng.uniform(0.5, 1.5, shape))

    def mask(*shape: int) -> Any:
        return rng.random(shape) > 0.3

    def case(name: str, function: Callable[..., Any], **arguments: Any) -> Case:
        return Case(name, function, {"guide": None, **arguments})

    # fmt: off
    return [
        case("33 to 17 channels", pacx.conv, x=data(2, 33, 9, 35), guide=guide(2, 3, 9, 35),
             weight=data(17, 33, 3, 3, scale=0.1), bias=data(17), padding=1),
        case("stride, dilation and groups", pacx.conv, x=data(2, 6, 13, 18),
             guide=guide(1, 2, 13, 18), weight=data(9, 2, 3, 3, scale=0.3), stride=(2, 1),
             padding=(1, 3), dilation=2, groups=3,
             affinity=pacx.Gaussian(parameter(2), parameter(2))),
        case("a given kernel with heads", pacx.conv, x=data(3, 4, 131),
             weight=data(5, 4, 4, scale=0.3), kernel=guide(1, 2, 4, 128)),
        case("one pixel", pacx.conv, x=data(1, 1, 1, 1), guide=guide(1, 1, 1, 1),
             weight=data(1, 1, 3, 3), padding=1),
        case("twice the size", pacx.conv_transpose, x=data(1, 5, 7, 17), guide=guide(1, 3, 14, 34),
             weight=data(5, 3, 5, 5, scale=0.3), bias=data(3), stride=2, padding=2,
             output_padding=1),
        case("a masked volume", pacx.conv_transpose, x=data(1, 2, 3, 4, 5),
             guide=guide(1, 1, 5, 4, 9), weight=data(2, 3, 3, 3, 3, scale=0.3), stride=(2, 1, 2),
             padding=1, mask=mask(1, 1, 3, 4, 5), return_mask=True),
        case("a bilateral filter with holes", pacx.pool, x=data(1, 3, 19, 37),
             guide=guide(1, 3, 19, 37), kernel_size=7, padding="same", normalize=True,
             affinity=pacx.Gaussian(0.7, 2.0), mask=mask(1, 1, 19, 37), return_mask=True),
        case("channel-wise inverse power", pacx.pool, x=data(2, 6, 8, 11), guide=guide(2, 3, 8, 11),
             kernel_size=3, weight=data(3, 3), stride=2, affinity=pacx.InversePower(
                 parameter(3), parameter(3), asymmetric=True, channel_wise=True)),
        case("three times the length", pacx.pool_transpose, x=data(2, 17, 23),
             guide=guide(2, 2, 69), kernel_size=7, stride=3, padding=2, normalize=True),
        case("smoothing", pacx.adapting_kernel, guide=guide(2, 17, 6, 9), kernel_size=(3, 5),
             padding="same", affinity=pacx.Gaussian(parameter(), smoothing=guide(3, 3)),
             normalize=True),
        case("attention over shifted cells", pacx.pool, x=data(2, 6, 5, 7), guide=guide(2, 4, 5, 7),
             kernel_size=3, size=(13, 18), center=guide(1, 4, 13, 18), border="shift",
             affinity=pacx.DotProduct(parameter(2), parameter(), heads=2), normalize=True),
        case("logits alone, with zeros outside", pacx.pool, x=data(2, 4, 5, 9), kernel_size=3,
             size=(10, 18), logits=data(2, 2, 3, 3, 10, 18), border="zeros", normalize=True),
        case("a reflected border, with logits for all", pacx.conv, x=data(2, 3, 3, 11),
             guide=guide(2, 2, 3, 11), weight=data(5, 3, 5, 3, scale=0.3), padding="same",
             dilation=(2, 1), border="reflect", logits=data(1, 1, 5, 3, 1, 1, scale=0.5),
             mask=mask(2, 1, 3, 11)),
        case("a cost volume", pacx.correlate, center=guide(2, 17, 9, 35), guide=data(2, 17, 9, 35),
             kernel_size=(3, 4), padding="same", dilation=2, scale=0.5),
        case("scores of shifted windows, with a guide for all", pacx.correlate,
             center=guide(2, 6, 7, 11), guide=data(1, 6, 7, 11), kernel_size=3, heads=2,
             padding="same", border="shift"),
        case("an empty batch", pacx.conv, x=data(0, 2, 8, 8), guide=guide(0, 3, 8, 8),
             weight=data(2, 2, 3, 3), bias=data(2)),
    ]
    # fmt: on


def tuned_cases(precision: str) -> Iterator[Case]:
    """The calls that reach each of cupy_raw's tuned variants, in this dtype or "tf32"."""
    for variant in importlib.import_module("pacx.kernels.cupy_raw.plan.choice").VARIANTS:
        for number, sample in enumerate(variant.samples, 1):
            if precision in sample.precisions:
                name, function = f"tuned {variant.name} {number}", getattr(pacx, sample.function)
                yield Case(name, function, sample.arguments(), sample.channels_last)
