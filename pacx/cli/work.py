"""One task's computation: each kind of values goes into a job of `pacx.image`, and comes back."""

from __future__ import annotations

import argparse
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import nan
from typing import Any, NamedTuple

import numpy as np

from pacx import kernels
from pacx.cli import files, geometry, holes, value_kind
from pacx.cli.devices import to_backend, to_host
from pacx.cli.files import Array, Picture, colours, metadata
from pacx.cli.inputs import Inputs
from pacx.cli.options import FILTER_SIGMA_SPATIAL, Kind
from pacx.image.arrays import namespace
from pacx.image.bilateral import plan_filter
from pacx.image.classes import by_class
from pacx.image.denoising import plan_denoising
from pacx.image.job import Job
from pacx.image.labels import plan_refinement
from pacx.image.upsampling import plan_upsampling
from pacx.settings import chosen_backend

_PIXELS_PER_PIECE = 2**20
_KITTI_STEPS_PER_PIXEL = 64
_ROUNDING = 1e-3  # how far a probability may lie outside 0 to 1


class Result(NamedTuple):
    picture: Picture
    filled: Array  # false at the holes that are left


class Work(ABC):
    """Making one checks the values, and computes nothing yet."""

    def __init__(self, args: argparse.Namespace, inputs: Inputs, kind: Kind) -> None:
        self.args, self.inputs, self.kind, self.task = args, inputs, kind, inputs.task
        self.image = inputs.image if kind is Kind.LABELS else colours.unindexed(inputs.image)
        self.guide = holes.nodata_as_nan(colours.unindexed(inputs.guide)) if inputs.guide else None
        self.valid, self.marker = holes.find(inputs._replace(image=self.image), args.invalid)
        guide = self.guide or self.image
        self.ratios = np.divide(guide.space, self.image.space)
        spacing = geometry.relative_spacing(self.image, guide)
        self._thick_axis = geometry.thick_axis(spacing) if args.command == "denoise" else None
        # Where these two are None, the job finds them from this file.
        self.scale: Any = args.scale  # sigma_color, or the noise
        self.shoulder: float | None = None  # by which `--sampling auto` blends its results
        self.report: Callable[[float], None] = lambda share: None
        self._unit = float(np.abs((guide.metadata.scaling or (1, 0))[0]).mean())
        self.given, self.known = self.prepare()
        self._sigma_spatial = args.sigma_spatial
        if self._sigma_spatial is None and args.command != "denoise":
            self._sigma_spatial = geometry.even_reach(self.sigmas(), spacing, self.ratios > 1)

    @abstractmethod
    def prepare(self) -> tuple[Array, Array]:
        """The pixels to compute on, and where they count."""

    @abstractmethod
    def run(self) -> Result: ...

    def template(self) -> Picture:
        """Like the result in all but size and values, to find out whether it can be written."""
        return self.image

    def scales(self) -> Array:
        """The `scale` that it uses, as `(frames, 1 or channels)`, in the user's units."""
        return np.asarray(to_host(self.job(self.given, self.known).scale()) * self._unit)

    def shoulders(self) -> Array:
        """One for each frame, if the sampling is told from the data."""
        found = self.job(self.given, self.known).surveyed().operands.shoulder
        return np.empty(0) if found is None else to_host(found).ravel()

    def sigmas(self) -> tuple[float, ...]:
        return self.job(self.given, self.known).operation.sigma_spatial

    def leaves_holes(self) -> bool:
        """Whether some pixel of the result is out of the reach of every pixel that counts."""
        if self.valid.all() or self.known.all():
            return False
        operation, reached = self.job(self.given, self.known).operation, self._by_slices(self.known)
        for axis, length in enumerate(operation.shape):
            from_end = axis - len(operation.shape)
            lines = np.moveaxis(reached, from_end, 0)
            spans = [operation.fills_from(axis, pixel) for pixel in range(length)]
            reached = np.stack([lines[span].any(axis=0) for span in spans], from_end)
        return not self.without_holes(self._by_slices(reached)).all()

    def without_holes(self, reached: Array) -> Array:
        """Where the result has no hole, given where the job finds a value."""
        return reached

    def _by_slices(self, array: Array) -> Array:
        """With the axis of thick slices as the first of space, which makes them frames; or back."""
        first = self.image.frame_axes
        return array.swapaxes(first, first + self._thick_axis) if self._thick_axis else array

    def compute(self, given: Array, known: Array, guide: Array | None = None) -> Array:
        job = self.job(given, known, guide).surveyed()
        if self.shoulder is not None and (own := job.operands.shoulder) is not None:
            job = job._replace(operands=job.operands._replace(shoulder=0 * own + self.shoulder))
        return self._by_slices(to_host(job.run_in_pieces(_PIXELS_PER_PIECE, self.report)))

    def job(self, given: Array, known: Array, guide: Array | None = None) -> Job:
        """`guide` serves if the command has none."""
        args, backend = self.args, chosen_backend(self.args.backend) or kernels.DEFAULTS["cpu"]
        values = to_backend(self._by_slices(given), backend)
        guide = to_backend(self.guide.pixels() if self.guide else guide, backend)
        if self.guide:  # one for all frames
            shape = (*self.image.frames, *self.guide.space, self.guide.channels)
            guide = namespace(values).broadcast_to(guide, shape)
        mask = None if known.all() else to_backend(self._by_slices(known), backend)
        scale = None if self.scale is None else np.divide(self.scale, self._unit).tolist()
        options: dict[str, Any] = dict(ndim=self.image.ndim, channel_axis=-1, backend=backend)
        if args.command == "denoise":
            job = plan_denoising(values, mask=mask, noise=scale, **options)
            if self._thick_axis is None:
                return job
            noise = float(np.median(to_host(job.scale())))  # the whole volume's, for each slice
            options["ndim"] = 2
            return plan_denoising(values, mask=mask, noise=noise, **options)
        options |= dict(sigma_color=scale, sigma_spatial=self._sigma_spatial)
        if args.command == "refine":
            options |= dict(steps=args.steps, strength=args.strength)
            job = plan_refinement(values, guide, **options)
            planes = None if mask is None else job.arrangement.planes(mask[..., None])
            return job._replace(operands=job.operands._replace(mask=planes))  # for `by_class`
        options |= dict(mask=mask, radius=args.radius)
        if args.command == "upsample":
            # A label is no mean: holding each cell to it would bring the cell's outline back.
            sampling = "point" if self.kind is Kind.LABELS else args.sampling
            return plan_upsampling(values, guide, sampling=sampling, **options)
        if self._sigma_spatial is None:
            options["sigma_spatial"] = FILTER_SIGMA_SPATIAL
        return plan_filter(values, guide, mode=args.mode, exact=not args.approximate, **options)


class Measurements(Work):
    """And colours. They are averaged, each pixel counting as much as it is opaque."""

    def prepare(self) -> tuple[Array, Array]:
        shown = self.valid if self.image.alpha is None else self.valid & (self.image.alpha > 0)
        return self.image.pixels(), shown if shown.any() else self.valid

    def run(self) -> Result:
        image, alpha = self.image, self.image.alpha
        found = self.averaged(self.given if self.known.all() else _as_float(self.given))
        reached = np.asarray(np.isfinite(found).all(axis=-1))
        if alpha is not None and self.args.enlarges:
            alpha = self.compute(alpha[..., None], self.valid)[..., 0] * reached
        elif alpha is not None:
            found[alpha == 0] = self.given[alpha == 0]
        picture = image.with_pixels(_in_dtype_of(image, found))._replace(alpha=alpha)
        return Result(picture, self.without_holes(reached))

    def without_holes(self, reached: Array) -> Array:
        if not self.image.is_transparent:
            return reached
        if self.args.enlarges:  # what gets no colour becomes transparent
            return np.ones_like(reached)
        return np.where(self.image.alpha == 0, self.valid, reached)  # the unseen stays as it is

    def averaged(self, given: Array) -> Array:
        alpha, known = self.image.alpha, self.known
        if alpha is None or alpha[known].min() == alpha[known].max():
            return self.compute(given, known)
        if self.scale is None:  # of the colours alone
            self.scale = float(np.median(self.scales()))
        weights = _as_float(alpha)[..., None] / self.image.white
        guide = np.where(known[..., None], _as_float(given), nan)
        sums = self.compute(np.concatenate([given * weights, weights], axis=-1), known, guide)
        return np.clip(sums[..., :-1] / sums[..., -1:], given[known].min(), given[known].max())


class Vectors(Measurements):
    """They count pixels, and are scaled as those shrink. Flow has x first."""

    def prepare(self) -> tuple[Array, Array]:
        path, (given, known) = self.task.image, super().prepare()
        if self.image.metadata.is_moved:
            raise ValueError(f"{path}: its tag would turn its vectors; pass --ignore-orientation")
        if self.kind is Kind.FLOW and self.image.channels < 2:
            raise ValueError(f"{path} has one channel, expected flow; see --disparity")
        if holes.is_kitti_flow(self.image) and files.format_named(self.task.output) is files.FLO:
            given = (_as_float(given[..., :2]) - holes.KITTI_ZERO) / _KITTI_STEPS_PER_PIXEL
            self.image, self.marker = self.image._replace(values=given), None
        scaled = self._scaled(given[known])
        limits = np.finfo(given.dtype) if given.dtype.kind == "f" else np.iinfo(given.dtype)
        if scaled.min() < limits.min or scaled.max() > limits.max:
            raise ValueError(
                f"{path}: once scaled, its {self.kind.value} would not fit in {given.dtype.name}; "
                "write .flo or use floats, or pass --measurements to leave it unscaled"
            )
        return given, known

    def averaged(self, given: Array) -> Array:
        return self._scaled(super().averaged(_as_float(given)))

    def _scaled(self, vectors: Array) -> Array:
        """About the stored number that means no motion. Flow's further channels are not scaled."""
        channels, (slope, intercept) = self.image.channels, self.image.metadata.scaling or (1, 0)
        along = self.ratios[::-1] if self.kind is Kind.FLOW else [self.ratios[-1]] * channels
        factors = np.array([*along, *[1] * channels][:channels], _as_float(vectors).dtype)
        zero = holes.KITTI_ZERO if holes.is_kitti_flow(self.image) else -intercept / slope
        return np.asarray((vectors - np.float32(zero)) * factors + np.float32(zero))


class Labels(Work):
    """Every pixel of the result is a pixel of the image, with its alpha."""

    def prepare(self) -> tuple[Array, Array]:
        path, samples = self.task.image, self.image.samples()[self.valid]
        if samples.dtype.kind == "f" and (samples % 1).any():
            raise ValueError(f"{path} has values that are not whole, expected labels")
        if self.args.command == "denoise":
            raise ValueError(
                f"{path} looks like classes, which pacx refine cleans; if it holds a quantity, "
                "pass --measurements"
            )
        # Numbers the different pixels channel by channel, since NumPy's search for rows is slow.
        values, numbers = np.unique(samples[:, 0], return_inverse=True)
        classes = values[:, None]
        for channel in samples.T[1:]:
            values, within = np.unique(channel, return_inverse=True)
            pairs, numbers = np.unique(numbers * len(values) + within, return_inverse=True)
            classes = np.column_stack([classes[pairs // len(values)], values[pairs % len(values)]])
        given = np.zeros((*self.valid.shape, 1), np.uint16 if len(classes) < 2**16 else np.int32)
        given[self.valid, 0], self._classes = numbers, classes
        return given, self.valid

    def job(self, given: Array, known: Array, guide: Array | None = None) -> Job:
        return by_class(super().job(given, known, guide), len(self._classes))

    def run(self) -> Result:
        numbers = self.compute(self.given, self.known)[..., 0]
        samples = self._classes.take(numbers, axis=0, mode="clip")
        picture = self.image.with_pixels(samples[..., : self.image.channels])
        alpha = None if self.image.alpha is None else samples[..., -1]
        return Result(picture._replace(alpha=alpha), numbers < len(self._classes))


class Probabilities(Work):
    """No hole is left among them: where nothing is known, all classes are equally likely."""

    def prepare(self) -> tuple[Array, Array]:
        given, top = value_kind.probabilities(self.image), 1 if self.image.channels == 1 else np.inf
        least, greatest = given[self.valid].min(), given[self.valid].max()
        if least < -_ROUNDING or greatest > top + _ROUNDING:
            raise ValueError(
                f"{self.task.image} has values from {least:.3g} to {greatest:.3g}, expected "
                "probabilities; apply a softmax or a sigmoid to logits, or pass --labels"
            )
        self.marker = None
        return np.where(self.valid[..., None], given.clip(0, top), nan), np.ones((), bool)

    def run(self) -> Result:
        found = self.compute(self.given, self.known)
        return Result(self._picture(found), np.ones(found.shape[:-1], bool))

    def template(self) -> Picture:
        return self._picture(self.given)

    def _picture(self, found: Array) -> Picture:
        rough, dtype = self.image, self.image.values.dtype
        if self.args.argmax:
            classes = found[..., 0] > 0.5 if rough.channels == 1 else found.argmax(axis=-1)
            smallest = np.min_scalar_type(rough.channels - 1)
            return metadata.at_place_of(rough, classes.astype(smallest))
        if rough.metadata.scaling or not (dtype.kind == "f" or dtype.name in ("uint8", "uint16")):
            return metadata.at_place_of(rough, rough.with_pixels(found).values)
        stored = _in_dtype_of(rough, found * rough.white)
        return rough.with_pixels(stored).with_metadata(nodata=None)


WORK_BY_KIND: dict[Kind, type[Work]] = {
    Kind.MEASUREMENTS: Measurements,
    Kind.FLOW: Vectors,
    Kind.DISPARITY: Vectors,
    Kind.LABELS: Labels,
    Kind.PROBABILITIES: Probabilities,
}


def _as_float(values: Array) -> Array:
    """In which a hole that stays is NaN."""
    return values.astype(np.result_type(values, np.float32), copy=False)


def _in_dtype_of(like: Picture, values: Array) -> Array:
    dtype = like.values.dtype
    if dtype.kind == "f" or dtype == values.dtype:
        return values.astype(dtype, copy=False)
    top = 1 if dtype.kind == "b" else np.nextafter(float(np.iinfo(dtype).max + 1), 0)
    return np.asarray(np.minimum(np.nan_to_num(values).round(), top), dtype)
