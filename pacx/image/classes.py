"""Pictures of class numbers, for the commands: no number comes out that did not go in.

Each class becomes a channel that is 1 where the picture has it. An operation runs on those, and
each pixel takes the class that scores highest. A piece has channels only for the classes it holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from pacx.image.arrays import cast, namespace
from pacx.image.job import Job, Operation, Region, Survey
from pacx.image.operands import Operands
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_FEW_CLASSES = 16  # more are worked on in tiles, each of which holds only some
_TILE_PIXELS = 2**16
_LEAST_TILE_IN_OVERLAPS = 4
_MOST_SCORES = 2**25  # in memory at once; more classes than that allows take turns


def by_class(job: Job, count: int) -> Job:
    """The job on one channel of numbers below `count`, in NumPy or CuPy. A hole gets `count`."""
    inner = job.operation
    operation = _ByClass(inner.shape, inner.backend, inner.sigma_spatial, inner, count)
    return job._replace(operation=operation, dtype=job.operands.image.dtype.name, hole=count)


@dataclass(frozen=True)
class _ByClass(Operation):
    inner: Operation
    count: int

    def default_scale(self, operands: Operands) -> Survey:
        return self.inner.default_scale(operands)

    def surveys(self, operands: Operands) -> dict[str, Survey]:
        """Those of the guide: the image holds no values to measure."""
        surveys = self.inner.surveys(operands)
        return {name: survey for name, survey in surveys.items() if name.startswith("guide_")}

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        return self.inner.windows(axis, span)

    def fills_from(self, axis: int, pixel: int) -> slice:
        return self.inner.fills_from(axis, pixel)

    def piece(self, pixels: int) -> Shape:
        if self.count <= _FEW_CLASSES:
            return self.inner.piece(pixels // self.count)
        side = round(_TILE_PIXELS ** (1 / len(self.shape)))
        sides = [
            max(side, _LEAST_TILE_IN_OVERLAPS * self.overlap(a)) for a in range(len(self.shape))
        ]
        return tuple(map(min, sides, self.shape))

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        xp, labels, mask = namespace(operands.image), operands.image, operands.mask
        if mask is not None:
            labels = xp.where(mask, labels, labels.dtype.type(self.count))
        present = xp.unique_values(labels)
        classes = xp.sort(present[present < self.count])
        shape = (labels.shape[0], 1, *[span.stop - span.start for span in region])
        winner, best = xp.zeros(shape, dtype=dtype), xp.zeros(shape, dtype="float32")
        turn = max(_MOST_SCORES // prod(operands.guide_space) // shape[0], _FEW_CLASSES)
        for first in range(0, classes.size, turn):
            some = classes[first : first + turn]
            shares = labels == some.reshape(-1, *[1] * len(region))
            if some.size < present.size:
                # A channel for the other classes. With none, it ties where nothing is known.
                others = (labels < self.count) & ~xp.any(shares, axis=1, keepdims=True)
                shares = xp.concat([shares, others], axis=1)
            given = operands._replace(image=cast(shares, "float32"))
            scores, defined = self.inner.apply(given, region, "float32")
            score = xp.max(scores[:, : some.size], axis=1, keepdims=True)
            better = score > best if defined is None else (score > best) & defined
            if some.size == classes.size < present.size:
                better &= score > scores[:, -1:]
            choice = some[xp.argmax(scores[:, : some.size], axis=1, keepdims=True)]
            winner, best = xp.where(better, choice, winner), xp.where(better, score, best)
        return cast(winner, dtype), best > 0
