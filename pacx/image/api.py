"""The public functions. Each plans a job and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pacx.adapters.symbolic import traceable
from pacx.image.bilateral import plan_filter
from pacx.image.denoising import plan_denoising
from pacx.image.labels import plan_refinement
from pacx.image.upsampling import plan_upsampling
from pacx.spec.problem import Array


@traceable
def bilateral_filter(
    image: Array,
    guide: Array = None,
    *,
    sigma_color: Any = None,
    sigma_spatial: float | Sequence[float] = 2.0,
    radius: int | Sequence[int] | None = None,
    mode: Literal["inside", "reflect", "symmetric", "edge"] = "inside",
    mask: Array = None,
    exact: bool = True,
    ndim: int | None = None,
    channel_axis: int | None = -1,
    backend: str | None = None,
) -> Array:
    """Smooths `image`, but not across the edges of `guide`.

    A pixel is missing where `mask` is false or a channel is not finite. It never spreads, and is
    filled from the valid pixels in its window: with none, it becomes NaN, or zero for integers.

    Args:
        image: `(*space)`, or the same with `channel_axis`; integers or floats.
        guide: The same spatial shape, with any number of channels. The default is `image`.
        sigma_color: In the guide's units: a number or one per guide channel, which may be
            infinite. The default follows the noise of an image that is its own guide, and is a
            tenth of the spread of any other guide's values.
        sigma_spatial: In pixels: a number or one per axis. Zero leaves its axis alone.
        radius: The window is a box of `2 * radius + 1`. The default is `2 * sigma_spatial`.
        mode: `"inside"` counts only real pixels. The others extend the picture as `numpy.pad` does.
        mask: `(*space)`, false or zero where `image` is missing. It may have the batch axes too.
        exact: False approximates the filter with no radius, at a cost that does not grow with
            `sigma_spatial`. It is for pictures, with `mode="inside"`.
        ndim: The number of spatial axes. By default a guide of two axes is a picture, and so is
            one of three if `channel_axis` has at most four entries. Four axes need `ndim`.
            When it is given, the guide's axes beyond these and `channel_axis` are a batch's. They
            come first in every array, and each item gets the result that it would get alone.
        channel_axis: Of each array that has one, counting batch axes. None: no array has one.
        backend: A name from `pacx.backends()`.

    Returns:
        An array of `image`'s kind, shape and dtype. Integers are rounded.
    """
    return plan_filter(**locals()).run()


@traceable
def denoise(
    image: Array,
    *,
    noise: Any = None,
    mask: Array = None,
    ndim: int | None = None,
    channel_axis: int | None = -1,
    backend: str | None = None,
) -> Array:
    """Removes noise by non-local means: a mean of the pixels nearby whose patches are alike.

    Missing pixels, and the arguments not listed, are as in `bilateral_filter`.

    Args:
        image: `(*space)`, or the same with `channel_axis`; integers or floats.
        noise: The noise's standard deviation, in the image's units. By default it is estimated.
            A larger number smooths more.

    Returns:
        An array of `image`'s kind, shape and dtype. Integers are rounded.
    """
    return plan_denoising(**locals()).run()


@traceable
def upsample(
    low: Array,
    guide: Array,
    *,
    sigma_color: Any = None,
    sigma_spatial: float | Sequence[float] | None = None,
    radius: int | Sequence[int] | None = None,
    mask: Array = None,
    sampling: Literal["auto", "point", "area"] = "auto",
    ndim: int | None = None,
    channel_axis: int | None = -1,
    backend: str | None = None,
) -> Array:
    """Brings `low` to the size of `guide`, with its edges: joint bilateral upsampling.

    The two cover the same field of view, at any ratio of at least 1 on each axis. Missing pixels,
    and the arguments not listed, are as in `bilateral_filter`.

    Args:
        low: `(*small)`, or the same with `channel_axis`; integers or floats.
        guide: `(*space)`, or the same with `channel_axis`.
        sigma_color: In the guide's units. The default is a share of the spread of its values:
            0.125 with `"point"`, 0.05 with `"area"`, and with `"auto"` 0.11 for a guide of three
            channels and 0.09 for any other.
        sigma_spatial: In guide pixels. The default is 0.6 times the ratio. With `"area"` it is
            that of the last and finest step: by default 3, or 2 in a volume.
        radius: In guide pixels. The default is `2 * sigma_spatial`, and at least twice the ratio.
            With `"area"` it says only how far holes are filled: by default twice the ratio.
        mask: `(*small)`, false or zero where `low` is missing.
        sampling: What a pixel of `low` is. `"point"`: the value at one place, which at a whole
            ratio `f` is guide pixel `j * f + (f - 1) // 2`. `"area"`: the mean over the part of
            the picture that it covers, as from a sensor or a resize. `"auto"`: it is not known,
            and the two are weighed by the data; for more than four channels it is `"point"`.

    Returns:
        An array of the guide's spatial shape, with the kind, channels and dtype of `low`.
    """
    return plan_upsampling(**locals()).run()


@traceable
def refine_labels(
    probabilities: Array,
    guide: Array,
    *,
    steps: int = 5,
    strength: float = 1.0,
    sigma_color: Any = None,
    sigma_spatial: float | Sequence[float] | None = None,
    ndim: int | None = None,
    channel_axis: int | None = -1,
    backend: str | None = None,
) -> Array:
    """Moves the borders of a rough segmentation to the edges of `guide`, by a mean-field CRF.

    It needs no training. Arguments not listed are as in `bilateral_filter`.

    Args:
        probabilities: `(*space)` with one entry per label on `channel_axis`: not logits, though
            one-hot labels will do. With one channel or none, it is a foreground's probability;
            of integers, a mask of zero and one other value.
            A pixel that is not finite takes its label from its neighbours.
        guide: The same spatial shape, with any number of channels.
        steps: Rounds of inference.
        strength: How much the neighbours count against a pixel's own probabilities. 0: not at all.
        sigma_color: In the guide's units. The default is 0.07 of the spread of its values.
        sigma_spatial: In pixels: about how far the borders may be off. The default is 8.

    Returns:
        Probabilities of the same kind, shape and dtype; float32 for integers.

    Raises:
        ValueError: For a negative value, or one integer channel with two values besides zero.
            Where values cannot be read without waiting, as on a GPU, the result is NaN.
    """
    return plan_refinement(**locals()).run()
