"""Joint bilateral upsampling. Each module is the `sampling` of its name."""

from __future__ import annotations

from typing import Any

from pacx.image.arrays import contiguous, dtype_of, is_lazy, shape_of
from pacx.image.job import Job
from pacx.image.operands import arrange
from pacx.image.upsampling import area, auto, point
from pacx.settings import chosen_backend
from pacx.spec.checks.values import check_choice
from pacx.spec.problem import Array

_MOST_CHANNELS_OF_A_BLEND = 4
_MODULES = {"auto": auto, "point": point, "area": area}


def plan_upsampling(
    low: Array,
    guide: Array,
    *,
    sigma_color: Any,
    sigma_spatial: object,
    radius: object,
    mask: Array,
    sampling: object,
    ndim: object,
    channel_axis: object,
    backend: str | None,
) -> Job:
    operands, arrangement = arrange("low", low, guide, mask, sigma_color, ndim, channel_axis)
    small, shape = operands.space, operands.guide_space
    if any(size > large for size, large in zip(small, shape, strict=True)):
        raise ValueError(
            f"low has spatial shape {small}, expected no axis longer than the guide's {shape}"
        )
    way = check_choice("sampling", sampling, tuple(_MODULES))
    if way == "auto" and shape_of(operands.image)[1] > _MOST_CHANNELS_OF_A_BLEND:
        way = "point"
    operation = _MODULES[way].plan(small, shape, sigma_spatial, radius, chosen_backend(backend))
    # A kernel's result has its input's order. Reordering the small picture spares the large one.
    if not is_lazy(low):
        packed = arrangement.planes(contiguous(arrangement.view(operands.image)))
        operands = operands._replace(image=packed)
    return Job(operation, operands, arrangement, dtype_of(low))
