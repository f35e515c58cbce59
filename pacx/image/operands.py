"""The caller's arrays, checked and viewed as `(N, C, *space)`, and the way back."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from pacx.adapters import common_adapter
from pacx.image import checks
from pacx.image.arrays import dtype_of, is_lazy, is_tracer, namespace, pinned, shape_of
from pacx.spec.checks.arrays import check_dtypes
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array


class Operands(NamedTuple):
    image: Array  # (N, C, *space)
    guide: Array  # (N, G, *guide space), or None if the image is its own
    mask: Array  # (N or 1, 1, *space), or None
    # `sigma_color` or `noise`: numbers, or an array of (N or 1, channels or 1, 1, ...). It is None
    # for the default, until the job has found that.
    scale: Any
    # Figures of each whole item, as (N, 1, 1, ...). A job finds those that its operation needs.
    guide_noise: Array = None
    image_spread: Array = None
    image_noise: Array = None
    shoulder: Array = None  # of the image's steps, which tells how it was sampled
    holds_probabilities: Array = None

    def with_scale(self, name: str, scale: Any) -> Operands:
        if hasattr(scale, "shape"):
            _check_kinds({"image": self.image, name: scale})
            scale = namespace(scale).reshape(scale, (1, -1, *[1] * len(self.space)))
        return self._replace(scale=scale)

    @property
    def guide_or_image(self) -> Array:
        return self.image if self.guide is None else self.guide

    @property
    def space(self) -> Shape:
        return shape_of(self.image)[2:]

    @property
    def guide_space(self) -> Shape:
        return shape_of(self.guide_or_image)[2:]


class Arrangement(NamedTuple):
    """Where an array of the caller's has its batch and its channels."""

    batch: Shape
    channel_axis: int | None

    def planes(self, array: Array) -> Array:
        """The array as `(N, C, *space)`."""
        xp, first = namespace(array), len(self.batch)
        if self.channel_axis is None:
            array = xp.expand_dims(array, axis=first)
        else:
            array = _moved(array, self.channel_axis, first)
        if first == 0:
            return array[None, ...]
        shape = (prod(self.batch), *shape_of(array)[first:])
        return array if first == 1 else xp.reshape(array, shape)

    def view(self, planes: Array) -> Array:
        """The inverse of `planes`."""
        xp, first = namespace(planes), len(self.batch)
        if first == 0:
            planes = planes[0, ...]
        elif first > 1:
            planes = xp.reshape(planes, (*self.batch, *shape_of(planes)[1:]))
        if self.channel_axis is None:
            return xp.squeeze(planes, axis=first)
        return _moved(planes, first, self.channel_axis)


def arrange(
    name: str,
    image: Array,
    guide: Array,
    mask: Array,
    sigma_color: Any,
    ndim: object,
    channel_axis: object,
) -> tuple[Operands, Arrangement]:
    """The operands, and the arrangement of image and result. `name` is the image's."""
    arrays = {name: image, "guide": guide} | ({} if mask is None else {"mask": mask})
    _check_kinds(arrays)
    guide_name = name if guide is image else "guide"
    axes = checks.check_axes(ndim, channel_axis, guide_name, shape_of(guide))
    arrangement = _arrangement(axes, channel_axis, name, image)
    guide_arrangement = _arrangement(axes, channel_axis, "guide", guide)
    checks.check_like_guide("batch", name, arrangement.batch, guide_arrangement.batch)
    planes = arrangement.planes(pinned(image))
    guide_planes = guide_arrangement.planes(pinned(guide))
    if mask is not None:
        checks.check_mask(shape_of(mask), name, arrangement.batch, shape_of(planes)[2:])
        mask = Arrangement(shape_of(mask)[: -axes.space], None).planes(pinned(mask))
    sigma_color = checks.check_sigma_color(sigma_color, shape_of(guide_planes)[1])
    operands = Operands(planes, None if guide is image else guide_planes, mask, None)
    return operands.with_scale("sigma_color", sigma_color), arrangement


def times(scale: Any, factor: float) -> Any:
    """Of numbers or of an array."""
    return tuple([factor * each for each in scale]) if isinstance(scale, tuple) else factor * scale


def _moved(array: Array, source: int, destination: int) -> Array:
    """`moveaxis`, which `torch.vmap` does not know."""
    order = [axis for axis in range(array.ndim) if axis != source]
    order.insert(destination, source)
    return namespace(array).permute_dims(array, tuple(order))


def _arrangement(axes: checks.Axes, channel_axis: object, name: str, array: Array) -> Arrangement:
    shape = shape_of(array)
    axis = checks.check_channel_axis(axes, channel_axis, name, shape)
    return Arrangement(shape[: axes.batch], axis)


def _check_kinds(arrays: dict[str, Array]) -> None:
    if any(is_lazy(array) for array in arrays.values()):
        from pacx.image.chunks import example_chunk

        arrays = {name: example_chunk(name, array) for name, array in arrays.items()}
    for name, array in arrays.items():
        checks.check_namespace(name, array)
    check_dtypes({name: dtype_of(array) for name, array in arrays.items()})
    adapter = common_adapter(arrays)
    devices = [
        (name, adapter.describe(name, array)[2])
        for name, array in arrays.items()
        if not is_tracer(array)
    ]
    for name, device in devices[1:]:
        if device != devices[0][1]:
            first, expected = devices[0]
            raise ValueError(f"{name} is on {device}, expected {expected} like {first}")
