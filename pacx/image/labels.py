"""Mean-field inference in a CRF with Potts costs, whose kernels are normalised poolings.

    Q = softmax(log(prior + offset) + strength * (votes + sum(j) weight[j] * pool[j](Q)))

One kernel is wide and follows the guide; the other is narrow and removes specks. Both would erase
a faint, small object. So the neighbours that equal a pixel to within the guide's noise first vote
for their own labels, and count the more, the more of them there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, nan
from typing import Any, NamedTuple

from pacx.affinity import Gaussian
from pacx.image import checks, guiding, holes
from pacx.image.arrays import (
    all_over,
    cast,
    clamp,
    dtype_of,
    is_float,
    namespace,
    peek_all,
    shape_of,
    widest_float,
)
from pacx.image.fusion import fused, fused_reduction
from pacx.image.job import Job, Operation, Region, Survey, falloff
from pacx.image.noise import survey_noise
from pacx.image.operands import Operands, arrange, times
from pacx.image.statistics import is_wide_integer
from pacx.settings import chosen_backend
from pacx.spec.checks import limits
from pacx.spec.checks.values import check_integer
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_COLOR_SHARE = 0.07
_SIGMA_SPATIAL = 8.0
_WIDE_WEIGHT = 6.0
_NARROW_WEIGHT = 4.0
_NARROW_SOFTNESS = 4.0  # its sigma_color, over the wide kernel's
_VOTES_WEIGHT = 8.0
_VOTERS_SHARE = 0.5  # their sigma_spatial, over the wide kernel's
_VOTERS_AT_HALF_WEIGHT = 3.0  # more equal neighbours than that add less and less
_EQUAL_IN_DEVIATIONS = 2.0  # the votes' sigma_color, over the noise
_MOST_SHARPNESS = 1000.0  # the wide kernel's sigma_color, over the votes'
_TAPS_PER_SIDE = {1: 16, 2: 5, 3: 3}  # by the number of axes; a wider kernel is dilated
_PRIOR_OFFSET = 0.1  # added to each probability, so that one-hot labels can still move
_LEAST_OFFSET = 1e-30


class _Kernel(NamedTuple):
    sigma_spatial: tuple[float, ...]
    taps_per_side: Shape
    dilation: Shape

    @classmethod
    def dilated(cls, sigmas: Sequence[float], space: Shape) -> _Kernel:
        """One that reaches two sigmas."""
        most = _TAPS_PER_SIDE[len(space)]
        reaches = [min(ceil(2 * s), size - 1) for s, size in zip(sigmas, space, strict=True)]
        dilation = [min(max(ceil(r / most), 1), limits.MAX_DILATION) for r in reaches]
        taps = [min(ceil(r / d), most) for r, d in zip(reaches, dilation, strict=True)]
        return cls(tuple(sigmas), tuple(taps), tuple(dilation))

    def reach(self, axis: int) -> int:
        return self.taps_per_side[axis] * self.dilation[axis]


def plan_refinement(
    probabilities: Array,
    guide: Array,
    *,
    steps: object,
    strength: object,
    sigma_color: Any,
    sigma_spatial: object,
    ndim: object,
    channel_axis: object,
    backend: str | None,
) -> Job:
    name = "probabilities"
    operands, arrangement = arrange(
        name, probabilities, guide, None, sigma_color, ndim, channel_axis
    )
    space, rank = operands.space, len(operands.space)
    checks.check_like_guide("spatial", name, space, operands.guide_space)
    rounds = check_integer("steps", steps, 0, checks.MAX_STEPS)
    pull = checks.check_strength(strength)
    sigma_spatial = _SIGMA_SPATIAL if sigma_spatial is None else sigma_spatial
    sigmas = checks.check_sigma_spatial(sigma_spatial, rank)
    wide = _Kernel.dilated(sigmas, space)
    voters = _Kernel.dilated([_VOTERS_SHARE * sigma for sigma in sigmas], space)
    near = tuple([(1 if rank == 3 else 2) * bool(sigma) for sigma in sigmas])
    narrow = _Kernel(tuple([sigma / 4 for sigma in sigmas]), near, (1,) * rank)
    operation = _MeanField(
        space, chosen_backend(backend), sigmas, wide, narrow, voters, rounds if pull else 0, pull
    )
    dtype = dtype_of(probabilities) if is_float(probabilities) else "float32"
    return Job(operation, operands, arrangement, dtype)


@dataclass(frozen=True)
class _MeanField(Operation):
    wide: _Kernel
    narrow: _Kernel
    voters: _Kernel
    steps: int
    strength: float

    def default_scale(self, operands: Operands) -> Survey:
        return guiding.share_of_spread(_COLOR_SHARE, operands)

    def surveys(self, operands: Operands) -> dict[str, Survey]:
        return {
            "holds_probabilities": Survey(_check_probabilities, _extremes(operands.image)),
            "guide_noise": survey_noise(operands.guide_or_image, None),
        }

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        step = max(self.wide.reach(axis), self.narrow.reach(axis))
        reach = self.steps * step + max(self.voters.reach(axis) - step, 0)  # it may be rounded up
        return (self.around(axis, span, reach + holes.GUIDE_FILL_RADIUS),) * 2

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        given, xp = operands.image, namespace(operands.image)
        guide = guiding.prepared(operands.guide_or_image, dtype, self.backend)
        beliefs = _distributions(given, dtype)
        if self.steps:
            beliefs = self._inferred(beliefs, guide, operands)
        result = self.crop(beliefs[:, : shape_of(given)[1], ...], region)
        is_proper = operands.holds_probabilities  # None for class numbers in a file
        if is_proper is None or peek_all(is_proper):
            return result, None
        return xp.where(is_proper, result, nan), None

    def _inferred(self, beliefs: Array, guide: Array, operands: Operands) -> Array:
        def pool(
            beliefs: Array, kernel: _Kernel, guide: Array, sigma: Any, **options: bool
        ) -> Array:
            affinity = Gaussian(sigma, falloff(kernel.sigma_spatial))
            radius, dilation = kernel.taps_per_side, kernel.dilation
            return self.pooled(beliefs, guide, radius, affinity, dilation=dilation, **options)

        guide, sigma = guiding.with_sigma(guide, operands.scale)
        sharpened = _sharpened(guide, operands.guide_noise, operands.scale)
        voted = pool(beliefs, self.voters, sharpened, sigma, normalize=False)
        unary, softer = _unary(beliefs, voted, self.strength), times(sigma, _NARROW_SOFTNESS)
        for _ in range(self.steps):
            wide = pool(beliefs, self.wide, guide, sigma)
            narrow = pool(beliefs, self.narrow, guide, softer)
            beliefs = _updated(unary, wide, narrow, self.strength)
        return beliefs


@fused
def _sharpened(guide: Array, noise: Array, sigma: Any) -> Array:
    """The guide in units in which pixels within `sigma` of each other are equal but for noise."""
    xp = namespace(guide)
    largest = max(sigma) if isinstance(sigma, tuple) else xp.max(sigma, axis=1, keepdims=True)
    share = _EQUAL_IN_DEVIATIONS * noise / largest
    return guide / cast(clamp(share, 1 / _MOST_SHARPNESS, 1), dtype_of(guide))


@fused
def _unary(beliefs: Array, voted: Array, strength: float) -> Array:
    """The scores that no step changes. `voted` includes each pixel's vote for itself."""
    xp, offset = namespace(beliefs), max(_PRIOR_OFFSET * min(strength, 1), _LEAST_OFFSET)
    votes = voted - beliefs
    votes = votes / (xp.sum(votes, axis=1, keepdims=True) + _VOTERS_AT_HALF_WEIGHT)
    return xp.log(beliefs + offset) + strength * _VOTES_WEIGHT * votes


@fused
def _updated(unary: Array, wide: Array, narrow: Array, strength: float) -> Array:
    xp = namespace(unary)
    scores = unary + strength * _WIDE_WEIGHT * wide + strength * _NARROW_WEIGHT * narrow
    odds = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    return odds / xp.sum(odds, axis=1, keepdims=True)


@fused_reduction
def _extremes(given: Array) -> list[Array]:
    """Each row's least finite value; of one integer channel, also the range of those above 0.

    By rows, so that a GPU has many reductions to run side by side. A signal is one row.
    """
    xp, axes = namespace(given), (1, *range(min(3, given.ndim - 1), given.ndim))
    if is_float(given):
        return [xp.min(xp.where(xp.isfinite(given), given, 0), axis=axes, keepdims=True)]
    values = cast(given, widest_float(given) if is_wide_integer(given) else "float32")
    found = [xp.min(values, axis=axes, keepdims=True)]
    if shape_of(given)[1] == 1:
        found.append(xp.min(xp.where(values > 0, values, inf), axis=axes, keepdims=True))
        found.append(xp.max(values, axis=axes, keepdims=True))
    return found


@fused_reduction
def _check_probabilities(least: Array, *positive: Array) -> Array:
    """Whether each item holds probabilities. It raises if one does not, and that can be seen."""
    xp = namespace(least)
    is_proper = xp.min(least, axis=2, keepdims=True) >= 0
    if peek_all(is_proper) is False:
        raise ValueError(
            "probabilities has negative values, expected none: apply a softmax or a sigmoid to "
            "logits, or exp to the result of log_softmax"
        )
    if positive:
        lowest = xp.min(positive[0], axis=2, keepdims=True)
        is_proper = is_proper & (lowest >= xp.max(positive[1], axis=2, keepdims=True))
        if peek_all(is_proper) is False:
            raise ValueError(
                "probabilities is one integer channel with different values besides 0, expected a "
                "mask of zero and one other value: divide a grey mask by its maximum, or give "
                "class numbers a channel each"
            )
    return is_proper


@fused
def _distributions(given: Array, dtype: str) -> Array:
    """`(N, labels, *space)`, summing to one at each pixel: evenly where nothing is known."""
    xp, given = namespace(given), cast(given, dtype)
    if shape_of(given)[1] == 1:
        given = xp.concat([given, clamp(1 - given, 0, inf)], axis=1)
    known = all_over(xp.isfinite(given), 1)
    shares = xp.where(known, given, 0)
    total = xp.sum(shares, axis=1, keepdims=True)
    return xp.where(total > 0, shares / xp.where(total > 0, total, 1), 1 / shape_of(given)[1])
