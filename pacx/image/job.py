"""A planned operation, and the three ways to run it: whole, in pieces, or lazily by chunks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import nan, prod
from typing import Any, NamedTuple

import numpy as np

from pacx import api
from pacx.affinity import Gaussian
from pacx.image import arrays
from pacx.image.arrays import cast, dtype_of, is_lazy, namespace, shape_of
from pacx.image.fusion import fused
from pacx.image.operands import Arrangement, Operands
from pacx.image.resampling import select, within
from pacx.spec.geometry import Shape
from pacx.spec.operands import FLOAT_DTYPES
from pacx.spec.problem import Array

Region = tuple[slice, ...]  # one span of the result per spatial axis
Windows = list[tuple[slice, slice]]  # `Operation.windows` on each axis

_PIXELS_IN_CACHE = 2**18
_PIXELS_ON_A_DEVICE = 2**21  # enough to fill it, so that launches stay few
_LEAST_STRIP_IN_OVERLAPS = 8  # overlaps are computed twice
_EXACT_IN_FLOAT32 = ("bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32")


class Survey(NamedTuple):
    """How to find a figure of each whole item: a measure, and the small arrays that it takes."""

    measure: Callable[..., Array]
    samples: list[Array]

    @classmethod
    def of(
        cls, measure: Callable[..., Array], take: Callable[[Array], Array], *pictures: Array
    ) -> Survey:
        return cls(measure, [None if planes is None else take(planes) for planes in pictures])

    def run(self) -> Array:
        return self.measure(*self.samples)


@dataclass(frozen=True)
class Operation(ABC):
    """Computes any region of the result from a window of the operands. It holds no array."""

    shape: Shape  # the result's spatial shape
    backend: str | None
    sigma_spatial: tuple[float, ...]  # in guide pixels; zero leaves an axis alone

    @abstractmethod
    def default_scale(self, operands: Operands) -> Survey:
        """For the `sigma_color`, or the noise, that the caller did not give."""

    def surveys(self, operands: Operands) -> dict[str, Survey]:
        """For the other figures that it needs, by their names in `Operands`."""
        return {}

    def pixels_at_once(self, image: Array) -> int | None:
        """The size of the strips that spare it large temporary arrays. None: it needs no strips."""
        return None

    @abstractmethod
    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        """What this span of the result reads: of the image and mask, and of the guide."""

    def fills_from(self, axis: int, pixel: int) -> slice:
        """The image's pixels, one of which must be valid for this pixel of the result to be."""
        return self.windows(axis, slice(pixel, pixel + 1))[0]

    @abstractmethod
    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        """The region, computed in `dtype` from the operands' windows into memory of its own.

        With it comes a mask of where it is defined, or None for everywhere.
        """

    def pooled(
        self, planes: Array, guide: Array, radius: Sequence[int], affinity: Gaussian, **options: Any
    ) -> Any:
        """A joint bilateral mean over a box of that radius, unless the options say otherwise."""
        options = {"padding": "same", "normalize": True, "backend": self.backend, **options}
        return api.pool(planes, guide, [2 * r + 1 for r in radius], affinity=affinity, **options)

    def piece(self, pixels: int) -> Shape:
        """The shape of a region of about this many pixels, or more if overlaps ask for it."""
        piece = list(self.shape)
        for axis, size in enumerate(self.shape):
            most = max(pixels * size // prod(piece), _LEAST_STRIP_IN_OVERLAPS * self.overlap(axis))
            piece[axis] = -(-size // -(-size // most))
        return tuple(piece)

    def overlap(self, axis: int) -> int:
        """About how many pixels of the guide a region reads beyond each of its sides."""
        return int(self.windows(axis, slice(0, 1))[1].stop)

    def around(self, axis: int, span: slice, reach: int) -> slice:
        return slice(max(span.start - reach, 0), min(span.stop + reach, self.shape[axis]))

    def windows_of(self, region: Region) -> Windows:
        return [self.windows(axis, span) for axis, span in enumerate(region)]

    def cut(self, operands: Operands, region: Region, held: Windows | None = None) -> Operands:
        """The region's windows, out of whole operands or out of those windows of them."""
        windows = self.windows_of(region)
        if held is not None:
            pairs = zip(windows, held, strict=True)
            windows = [(within(a[0], b[0]), within(a[1], b[1])) for a, b in pairs]
        of_image, of_guide = zip(*windows, strict=True)
        image, guide, mask = (
            None if array is None else array[(..., *window)]
            for array, window in zip(operands[:3], (of_image, of_guide, of_image), strict=True)
        )
        return operands._replace(image=image, guide=guide, mask=mask)

    def crop(self, planes: Array, region: Region) -> Array:
        """The region, out of planes that cover its window of the guide."""
        spans = [within(span, self.windows(axis, span)[1]) for axis, span in enumerate(region)]
        return select(planes, spans)


class Job(NamedTuple):
    operation: Operation
    operands: Operands
    arrangement: Arrangement  # of the result
    dtype: str  # of the result
    hole: int | None = None  # the value of an unfilled pixel, in place of NaN or 0
    is_surveyed: bool = False

    def run(self) -> Array:
        if any(is_lazy(array) for array in self.operands):
            return self.arrangement.view(self._lazily())
        image = self.operands.image
        with arrays.on_device_of(image):
            job = self.surveyed()
            cuts = [[slice(None)], *[[slice(0, size)] for size in self.operation.shape]]
            if pixels := self.operation.pixels_at_once(image):
                cuts = self._cuts(pixels)
                # Writing into a tensor in parts would break its trace or gradient.
                is_writable = isinstance(image, np.ndarray) or arrays.is_cupy(image)
                if is_writable and prod(map(len, cuts)) > 1:
                    return job.run_in_pieces(pixels)
            return arrays.contiguous(self.arrangement.view(job._joined(cuts)))

    def run_in_pieces(self, pixels: int, report: Callable[[float], None] = lambda _: None) -> Array:
        """The same result for NumPy or CuPy, about `pixels` at a time.

        `report` is told the share that is done.
        """
        job, shape, image = self.surveyed(), self.operation.shape, self.operands.image
        xp, cuts = namespace(image), self._cuts(pixels)
        seen = self.arrangement.view(xp.broadcast_to(xp.empty(()), (*shape_of(image)[:2], *shape)))
        result = xp.empty(seen.shape, dtype=self.dtype)
        planes = self.arrangement.planes(result)
        for done, (items, *region) in enumerate(product(*cuts), 1):
            planes[(items, ..., *region)] = job._piece(items, tuple(region))
            report(done / prod(map(len, cuts)))
        return result

    def surveyed(self, run: Callable[[Survey], Array] = Survey.run) -> Job:
        """With the figures that the operation needs. They are those of whole pictures."""
        if self.is_surveyed:
            return self
        surveys = self.operation.surveys(self.operands)
        if self.operands.scale is None:
            surveys["scale"] = self.operation.default_scale(self.operands)
        figures = {name: run(survey) for name, survey in surveys.items()}
        return self._replace(operands=self.operands._replace(**figures), is_surveyed=True)

    def scale(self) -> Array:
        """The `sigma_color` or the noise that it uses, as `(items or 1, channels or 1)`."""
        scale = (
            self.surveyed().operands.scale if self.operands.scale is None else self.operands.scale
        )
        if isinstance(scale, tuple):
            return np.array([scale])
        return namespace(scale).reshape(scale, shape_of(scale)[:2])

    def _cuts(self, pixels: int) -> list[list[slice]]:
        """The spans of the pieces: in the batch, and on each spatial axis."""
        sizes = (max(shape_of(self.operands.image)[0], 1), *self.operation.shape)
        piece = self.operation.piece(pixels)
        steps = zip(sizes, (max(pixels // prod(piece), 1), *piece), strict=True)
        return [[slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in steps]

    def _joined(self, cuts: list[list[slice]], *chosen: slice) -> Array:
        """All the pieces that have the `chosen` spans on their first axes, as one array."""
        if len(chosen) == len(cuts):
            return self._piece(chosen[0], chosen[1:])
        parts = [self._joined(cuts, *chosen, span) for span in cuts[len(chosen)]]
        axis = len(chosen) + bool(chosen)  # the channels are never cut
        return arrays.concat(parts, axis)

    def _piece(self, items: slice, region: Region) -> Array:
        operands = self.operation.cut(_items(self.operands, items), region)
        return _compute(self.operation, self.dtype, self.hole, region, *operands)

    def _lazily(self) -> Array:
        from pacx.image import chunks

        operation, (image, guide, mask, *_) = self.operation, self.operands
        items, *spans = chunks.result_spans([guide, image], (shape_of(image)[0], *operation.shape))
        job = self.surveyed(lambda survey: chunks.survey(*survey, items))
        windows = [[operation.windows(a, span) for span in along] for a, along in enumerate(spans)]
        cut = [
            None
            if array is None
            else chunks.overlapping(array, [items, *[[w[side] for w in ws] for ws in windows]])
            for array, side in ((image, 0), (guide, 1), (mask, 0))
        ]
        compute = partial(_compute, operation, self.dtype, self.hole)
        return chunks.map_regions(compute, [*cut, *job.operands[3:]], [items, *spans], self.dtype)


def strip_size(image: Array) -> int:
    """The pixels of a strip that overlaps its neighbours little."""
    return _PIXELS_IN_CACHE if arrays.is_on_host(image) else _PIXELS_ON_A_DEVICE


def in_order_of(function: Callable[..., Any], x: Array, /, *args: Any, **options: Any) -> Any:
    """`function(x, ...)`, channels-last if `x` is. All kinds but NumPy get that anyway."""
    if isinstance(x, np.ndarray) and x.shape[1] > 1 and x.strides[1] == x.itemsize:
        return api.run_channels_last(function, x, *args, **options)
    return function(x, *args, **options)


def falloff(sigma_spatial: tuple[float, ...]) -> tuple[float, ...]:
    """For a kernel. Where a sigma is zero, so is the window's radius, and any number will do."""
    return tuple([sigma or 1.0 for sigma in sigma_spatial])


def _items(operands: Operands, items: slice) -> Operands:
    """Part of the batch. What serves all of it stays as it is."""
    return Operands(*[each[items, ...] if _is_per_item(each) else each for each in operands])


def _is_per_item(operand: Any) -> bool:
    return hasattr(operand, "shape") and shape_of(operand)[0] > 1


def _compute(operation: Operation, dtype: str, hole: Any, region: Region, *fields: Any) -> Array:
    operands = Operands(*fields)
    batch, is_float = shape_of(operands.image)[0], dtype in FLOAT_DTYPES
    if not is_float and _is_per_item(operands.scale):
        # In one launch, items with sigmas of their own would differ from lone pictures in the last
        # bit, and that can tip the rounding to integers.
        alone = [_items(operands, slice(i, i + 1)) for i in range(batch)]
        return arrays.concat([_compute(operation, dtype, hole, region, *i) for i in alone], 0)
    working = "float32" if dtype in _EXACT_IN_FLOAT32 else arrays.widest_float(operands.image)
    planes, defined = operation.apply(operands, region, working)
    if is_float:
        return cast(_with_holes(planes, defined, nan if hole is None else hole), dtype)
    return _as_integers(planes, defined, hole or 0, dtype)


def _with_holes(planes: Array, defined: Array, hole: float) -> Array:
    if defined is None or arrays.peek_all(defined):
        return planes
    return arrays.overwrite(planes, defined, hole)


@fused
def _as_integers(planes: Array, defined: Array, hole: int, dtype: str) -> Array:
    """Rounded, and held to the range of `dtype`."""
    whole = namespace(planes).round(_with_holes(planes, defined, hole))
    if dtype != "bool":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        top = np.dtype(dtype_of(planes)).type(highest)
        if int(top) > highest:  # the largest wide integer rounds up as a float
            top = np.nextafter(top, np.zeros_like(top))
        whole = arrays.clamp(whole, float(lowest), float(top))
    return cast(whole, dtype)
