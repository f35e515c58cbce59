"""From the guide and the logits to the adapting kernel, `nhtq`, and back."""

from __future__ import annotations

import numpy as np

from pacx.affinity import KINDS
from pacx.kernels.reference.affinities import AFFINITIES
from pacx.kernels.reference.taps import Operands, Real, Taps
from pacx.spec.problem import Problem


class Adapt:
    def __init__(self, problem: Problem, operands: Operands) -> None:
        self.problem, self.operands, options = problem, operands, problem.options
        self.taps = Taps(problem.geometry)
        self.guided = _Guided(problem, operands) if options.affinity else None
        self.is_exponential = not options.affinity or KINDS[options.affinity].is_exponential

        # The mask, M, and v.
        present = self.taps.present[None, None].astype(np.float64)
        mask = present * self.taps.gather(operands["mask"], 1.0) if problem.masked else present
        if options.operator == "kernel" and not problem.has_divisor:
            mask = np.ones_like(present)
        self.counts = mask != 0

        affinity = self.guided.affinity.value if self.guided else np.zeros(())
        if self.is_exponential:
            affinity = self._exponential(affinity)

        weighted = np.where(self.counts, affinity * mask, 0.0)
        divisor = np.ones_like(weighted[:, :, :1])
        if options.normalize:
            divisor = weighted.sum(axis=2, keepdims=True)
        elif problem.masked:
            divisor *= mask.sum(axis=2, keepdims=True)
            divisor /= np.maximum(present.sum(axis=2, keepdims=True), 1)
        self.defined = divisor != 0
        self.counts = self.counts & self.defined
        self.kernel = np.where(self.counts, weighted / divisor, 0.0)
        self.gain = np.where(self.counts, mask / divisor, 0.0)

    def _exponential(self, exponent: Real) -> Real:
        normalize = self.problem.options.normalize
        if "spatial_sigma" in self.operands:
            self.spatial_sigma = self.operands["spatial_sigma"].reshape(-1, 1, 1)
            self.falloff = (self.taps.offsets() / self.spatial_sigma) ** 2
            exponent = exponent - self.falloff.sum(axis=0) / 2
        if normalize:  # a tap that is infinitely far leaves no hole
            exponent = np.maximum(exponent, np.finfo(np.float64).min)
        if self.problem.has_logits:
            exponent = exponent + self.operands["logits"]
            self.counts = self.counts & (self.operands["logits"] != -np.inf)
        if normalize:
            exponent = exponent - np.where(self.counts, exponent, -np.inf).max(2, keepdims=True)
        return np.exp(exponent)

    def pullback(self, grad_kernel: Real) -> Operands:
        def counted(terms: Real) -> Real:
            return np.where(self.counts, terms, 0.0)

        if self.problem.options.normalize:
            grad_kernel = grad_kernel - counted(grad_kernel * self.kernel).sum(2, keepdims=True)
        slope = counted(grad_kernel * (self.kernel if self.is_exponential else self.gain))
        found = self.guided.pullback(slope, self.counts) if self.guided else {}
        if self.is_exponential and "spatial_sigma" in self.operands:
            terms = self.falloff / self.spatial_sigma * slope.sum(axis=(0, 1))
            found["spatial_sigma"] = terms.sum(axis=(1, 2))
        if self.problem.has_logits:
            shared = tuple(a for a in (1, 3) if self.operands["logits"].shape[a] == 1)
            found["logits"] = slope.sum(axis=shared)
        return found


class _Guided:
    """The neighbours, the centers, and the affinity between them."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        assert problem.options.affinity is not None
        self.problem, geometry, guide = problem, problem.geometry, operands["guide"]
        self.neighbours = Taps(geometry.neighbours())
        if problem.has_center:
            center = operands["center"].reshape(*guide.shape[:2], 1, -1)
        else:  # without smoothing, the filter is a single one
            smoothing = operands.get("smoothing", np.ones((1,) * len(geometry.axes)))
            self.centers = Taps(geometry.centers(smoothing.shape))
            self.smoothing, self.around = smoothing.reshape(-1, 1), self.centers.gather(guide)
            center = (self.smoothing * self.around).sum(axis=2, keepdims=True)
        f, z = (
            taps.reshape(problem.batch, problem.heads, -1, *taps.shape[2:])
            for taps in (self.neighbours.gather(guide), center)
        )
        self.affinity = AFFINITIES[problem.options.affinity](f, z, operands, problem.options)

    def pullback(self, slope: Real, counts: Real) -> Operands:
        grad_f, grad_z, found = self.affinity.pullback(slope, counts)
        by_channel = (self.problem.batch, self.problem.guide_channels, *slope.shape[2:])
        found["guide"] = self.neighbours.scatter(grad_f.reshape(by_channel))
        found["center"] = grad_center = grad_z.reshape(by_channel).sum(axis=2, keepdims=True)
        if not self.problem.has_center:
            terms = np.where(self.centers.inside, grad_center * self.around, 0.0)
            found["smoothing"] = terms.sum(axis=(0, 1, 3))
            found["guide"] += self.centers.scatter(grad_center * self.smoothing)
        return found
