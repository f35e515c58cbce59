"""The caller's arrays, checked and viewed with channels first."""

from __future__ import annotations

from typing import Any, NamedTuple

from pacx.adapters import common_adapter
from pacx.image.toolkit import dtype_of, is_lazy, toolkit_of
from pacx.spec.checks import image as checks
from pacx.spec.checks.arrays import check_dtypes
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array


class Operands(NamedTuple):
    image: Array  # (C, *space)
    guide: Array  # (G, *guide space), or None if the image is its own
    mask: Array  # (1, *space), or None
    sigma_color: Any  # numbers, an array, or None for the default

    @property
    def space(self) -> Shape:
        return tuple(self.image.shape[1:])

    @property
    def guide_space(self) -> Shape:
        return self.space if self.guide is None else tuple(self.guide.shape[1:])


def arrange(
    name: str,
    image: Array,
    guide: Array,
    mask: Array,
    sigma_color: Any,
    ndim: object,
    channel_axis: object,
) -> tuple[Operands, int | None]:
    """The operands, and the axis that the result's channels go back to. `name` is the image's."""
    arrays = {name: image, "guide": guide} | ({} if mask is None else {"mask": mask})
    _check_kinds(arrays)
    guide_name = name if guide is image else "guide"
    rank = checks.check_ndim(ndim, channel_axis, guide_name, tuple(guide.shape))
    image_axis = checks.check_channel_axis(rank, channel_axis, name, tuple(image.shape))
    guide_axis = checks.check_channel_axis(rank, channel_axis, "guide", tuple(guide.shape))
    planes, guide_planes = _channels_first(image, image_axis), _channels_first(guide, guide_axis)
    if mask is not None:
        checks.check_mask(tuple(mask.shape), name, tuple(planes.shape[1:]))
        mask = mask[None]
    sigma_color = checks.check_sigma_color(sigma_color, guide_planes.shape[0])
    if hasattr(sigma_color, "shape"):
        _check_kinds({**arrays, "sigma_color": sigma_color})
    return Operands(planes, None if guide is image else guide_planes, mask, sigma_color), image_axis


def restore(planes: Array, channel_axis: int | None) -> Array:
    """The inverse of viewing with channels first."""
    if channel_axis is None:
        return planes[0]
    moved = _move_axis(planes, 0, channel_axis)
    return moved if is_lazy(moved) else toolkit_of("result", moved).contiguous(moved)


def _channels_first(array: Array, channel_axis: int | None) -> Array:
    return array[None] if channel_axis is None else _move_axis(array, channel_axis, 0)


def _move_axis(array: Array, source: int, destination: int) -> Array:
    if is_lazy(array):
        order = [axis for axis in range(array.ndim) if axis != source]
        order.insert(destination, source)
        return array.transpose(order)
    return toolkit_of("array", array).xp.moveaxis(array, source, destination)


def _check_kinds(arrays: dict[str, Array]) -> None:
    if any(is_lazy(array) for array in arrays.values()):
        from pacx.adapters.dask import example_chunk

        arrays = {name: example_chunk(name, array) for name, array in arrays.items()}
    for name, array in arrays.items():
        toolkit_of(name, array)
    check_dtypes({name: dtype_of(array) for name, array in arrays.items()})
    adapter = common_adapter(arrays)
    devices = {name: adapter.describe(name, array)[2] for name, array in arrays.items()}
    (first, device), *others = devices.items()
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, expected {device} like {first}")
