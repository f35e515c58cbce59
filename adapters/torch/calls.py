"""From the arguments of the layers and functions to one call of the adapter."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pacx.adapters.torch.adapter import ADAPTER, check_tensor
from pacx.adapters.torch.kernel_types import parse_kernel_type
from pacx.settings import chosen_backend, traced_backend
from pacx.spec.checks.arguments import check_options
from pacx.spec.problem import AffinityKind, Call, Numbers, Operator, Options

_UNIT_SIGMA = (Numbers("sigma", (), (1.0,)),)


def options_for(
    operator: Operator,
    transposed: object,
    kernel_size: object,
    stride: object,
    padding: object,
    output_padding: object,
    dilation: object,
    groups: object = 1,
    kernel_type: object = None,
    channel_wise: object = False,
    normalize: object = False,
    return_mask: bool = False,
    numbers: tuple[Numbers, ...] = (),
) -> Options:
    """Checks the arguments. With no `kernel_type`, the call brings its own `K`."""
    geometry = operator, transposed, kernel_size, stride, padding, output_padding, dilation, groups
    if kernel_type is None:
        return check_options(*geometry)
    inverse = parse_kernel_type(kernel_type)
    kind: AffinityKind = "gaussian" if inverse is None else "inverse_power"
    asymmetric = inverse is not None and inverse.asymmetric
    numbers = _UNIT_SIGMA + numbers if inverse is None else numbers
    return check_options(*geometry, kind, channel_wise, asymmetric, normalize, return_mask, numbers)


_remembered_options = lru_cache(maxsize=1024)(options_for)


def layer_options(*arguments: Any) -> Options:
    """`options_for`, without checking the same arguments twice."""
    if not torch.compiler.is_dynamo_compiling():
        try:
            return _remembered_options(*arguments)
        except TypeError:  # a list cannot be hashed; any other fault is raised again below
            pass
    return options_for(*arguments)


def run(options: Options, arrays: dict[str, Tensor], backend: str | None) -> tuple[Tensor, ...]:
    choose = traced_backend if torch.compiler.is_dynamo_compiling() else chosen_backend
    return ADAPTER.forward(Call(options, arrays, choose(backend)))


def shared_filter(name: str, weight: object) -> Tensor:
    """The window of a `(1, 1, *window)` tensor."""
    weight = check_tensor(name, weight)
    if weight.shape[:2] != (1, 1):
        raise ValueError(f"{name} has shape {tuple(weight.shape)}, expected (1, 1, *window)")
    return weight.squeeze((0, 1))


def is_unbatched(name: str, image: object, rank: int) -> bool:
    image = check_tensor(name, image)
    if image.ndim == rank + 2:
        return False
    if image.ndim == rank + 1:
        return True
    raise ValueError(
        f"{name} has shape {tuple(image.shape)}, expected (N, C, *space) or (C, *space) with "
        f"{rank} spatial axes"
    )


def add_batch(name: str, value: object, axes: int) -> Any:
    """Gives a batch axis to the optional companion of an unbatched image."""
    if value is None:
        return None
    tensor = check_tensor(name, value)
    if tensor.ndim != axes:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, expected {axes} axes: the input has no "
            "batch axis, so it must have none either"
        )
    return tensor[None]
