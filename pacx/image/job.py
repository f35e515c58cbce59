"""A planned operation, and the three ways to run it: whole, in strips, or lazily by chunks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import nan, prod
from typing import ClassVar, NamedTuple

import numpy as np

from pacx.image.operands import Operands, restore
from pacx.image.spread import sample, spread
from pacx.image.toolkit import Toolkit, dtype_of, is_lazy, on_device_of, toolkit_of
from pacx.spec.geometry import Shape
from pacx.spec.problem import FLOAT_DTYPES, Array

Region = tuple[slice, ...]  # one span of the result per spatial axis

_LEAST_STRIP_IN_OVERLAPS = 8  # overlaps are computed twice
_EXACT_IN_FLOAT32 = ("bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Operation(ABC):
    """Computes any region of the result from a window of the operands. It holds no array."""

    COLOR_SHARE: ClassVar[float]  # the default sigma_color, over the guide's spread

    shape: Shape  # the result's spatial shape
    backend: str | None

    @abstractmethod
    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        """What this span of the result reads: of the image and mask, and of the guide."""

    @abstractmethod
    def apply(self, kit: Toolkit, operands: Operands, region: Region, dtype: str) -> Array:
        """The region as `(C, *space)`, computed in `dtype` from the operands' windows."""

    def around(self, axis: int, span: slice, reach: int) -> slice:
        return slice(max(span.start - reach, 0), min(span.stop + reach, self.shape[axis]))

    def crop(self, planes: Array, region: Region) -> Array:
        """The region, out of planes that cover its window of the guide."""
        starts = [self.windows(axis, span)[1].start for axis, span in enumerate(region)]
        spans = [slice(s.start - at, s.stop - at) for s, at in zip(region, starts, strict=True)]
        return planes[(slice(None), *spans)]


class Job(NamedTuple):
    operation: Operation
    operands: Operands
    channel_axis: int | None
    dtype: str  # of the result
    hole: float | None = None  # the value of an unfilled pixel, in place of NaN or 0

    def run(self) -> Array:
        if any(is_lazy(array) for array in self.operands):
            return restore(self._lazily(), self.channel_axis)
        with on_device_of(self.operands.image):
            return restore(self._strip(self._with_sigma(), self._whole()), self.channel_axis)

    def run_in_strips(self, pixels: int, report: Callable[[float], None]) -> Array:
        """The same result, about `pixels` at a time, telling `report` the share that is done."""
        operands, (height, *others), strips = self._with_sigma(), self.operation.shape, []
        overlap = self.operation.windows(0, slice(0, 1))[1].stop
        rows = max(pixels // prod(others), _LEAST_STRIP_IN_OVERLAPS * overlap)
        for start in range(0, height, rows):
            span = slice(start, min(start + rows, height))
            strips.append(self._strip(operands, (span, *self._whole()[1:])))
            report(span.stop / height)
        planes = toolkit_of("result", strips[0]).xp.concatenate(strips, axis=1)
        return restore(planes, self.channel_axis)

    def _whole(self) -> Region:
        return tuple([slice(0, size) for size in self.operation.shape])

    def _with_sigma(self) -> Operands:
        if self.operands.sigma_color is not None:
            return self.operands
        sigma = _default_sigma(self.operation.COLOR_SHARE, *_guide_sample(self.operands))
        return self.operands._replace(sigma_color=sigma)

    def _strip(self, operands: Operands, region: Region) -> Array:
        windows = [self.operation.windows(axis, span) for axis, span in enumerate(region)]
        of_image, of_guide = zip(*windows, strict=True)
        cut = [
            None if array is None else array[(slice(None), *window)]
            for array, window in zip(operands[:3], (of_image, of_guide, of_image), strict=True)
        ]
        return _compute(self.operation, self.dtype, self.hole, region, *cut, operands.sigma_color)

    def _lazily(self) -> Array:
        from pacx.adapters import dask

        operation, (*arrays, sigma) = self.operation, self.operands
        spans = dask.result_spans(arrays[1::-1], operation.shape)
        if sigma is None:
            default = partial(_default_sigma, operation.COLOR_SHARE)
            sigma = dask.survey(default, _guide_sample(self.operands))
        windows = [[operation.windows(a, span) for span in along] for a, along in enumerate(spans)]
        cut = [
            None
            if array is None
            else dask.overlapping(array, [[pair[side] for pair in along] for along in windows])
            for array, side in zip(arrays, (0, 1, 0), strict=True)
        ]
        compute = partial(_compute, operation, self.dtype, self.hole)
        return dask.map_regions(compute, [*cut, sigma], spans, self.dtype)


def with_holes(kit: Toolkit, planes: Array, defined: Array) -> Array:
    return planes if kit.surely_all(defined) else kit.xp.where(defined, planes, nan)


def _guide_sample(operands: Operands) -> tuple[Array, Array]:
    if operands.guide is not None:
        return sample(operands.guide), None
    return sample(operands.image), None if operands.mask is None else sample(operands.mask)


def _default_sigma(share: float, guide: Array, mask: Array) -> Array:
    sigma = share * spread(guide, mask)
    return np.asarray(sigma) if isinstance(sigma, np.generic) else sigma


def _compute(
    operation: Operation, dtype: str, hole: float | None, region: Region, *arrays: Array
) -> Array:
    operands = Operands(*arrays)
    kit = toolkit_of("image", operands.image)
    working = "float32" if dtype in _EXACT_IN_FLOAT32 else kit.widest_float()
    planes = operation.apply(kit, operands, region, working)
    if hole is not None:
        planes = kit.xp.where(kit.xp.isnan(planes), hole, planes)
    return kit.cast(planes if dtype in FLOAT_DTYPES else _rounded(kit, planes, dtype), dtype)


def _rounded(kit: Toolkit, planes: Array, dtype: str) -> Array:
    """Whole numbers that fit in `dtype`, with 0 for NaN."""
    lowest, highest = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    top = np.dtype(dtype_of(planes)).type(highest)
    if int(top) > highest:  # the largest wide integer rounds up as a float
        top = np.nextafter(top, np.zeros_like(top))
    whole = kit.xp.round(kit.xp.where(kit.xp.isnan(planes), 0, planes))
    return kit.xp.clip(whole, float(lowest), float(top))
