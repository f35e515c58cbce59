"""Plans an adapt stage: K from the guide and the logits, and the way back."""

from __future__ import annotations

from math import inf

import numpy as np

from pacx.kernels.numba_cuda import basic, views, weigh
from pacx.kernels.numba_cuda.affinities import AFFINITIES, dot_product
from pacx.kernels.numba_cuda.arrays import Image, Taps
from pacx.kernels.numba_cuda.builder import Builder, positions
from pacx.kernels.numba_cuda.pairs import CENTER, NEIGHBOUR, PARAMETER
from pacx.kernels.numba_cuda.pooling import PairSums, unweighted


class Adapting:
    def __init__(self, b: Builder) -> None:
        self.b, problem, self.corner = b, b.problem, b.outputs.start
        self.affinity = AFFINITIES.get(problem.options.affinity or "", dot_product)
        # With no divisor, the caller's own K holds `A` at absent taps too.
        self.shows_absent = not (b.stage.packing or problem.has_divisor)
        geometry = b.geometry.neighbours() if self.shows_absent else b.geometry
        self.w = views.windows(geometry, problem.batch, b.outputs, b.packing)
        self.skips_taps = self.w.tap_step != b.packing
        self.extras = (problem.masked, problem.has_logits, "spatial_sigma" in b.arrays)
        self.guide = _Guide(self) if problem.options.affinity else None

    def forward(self) -> None:
        b, w, heads = self.b, self.w, self.b.problem.heads
        kernel, keeps = views.taps(b.arrays["y"], self.corner), "output_mask" in b.arrays
        # A kernel that needs no K loads the first element all the same, so that must be written.
        steps = zip(w.axes, w.tap_step, strict=True)
        if self.skips_taps or any(not a.up == step <= a.window for a, step in steps):
            basic.clear_result(b, "y")
        divisors = b.scratch("divisors", w.batch, heads, *w.owned.size) if keeps else b.constant(0)
        written = views.image(divisors, self.corner)
        arguments = (w, self._weighting(kernel), kernel, keeps, written)
        b.add(weigh.weigh_kernel(self.affinity, any(self.extras)), positions(w) * heads, *arguments)
        if keeps:
            b.add(weigh.output_mask, positions(w), w, heads, written, b.image("output_mask"))

    def backward(self) -> None:
        """It makes the affinity's sums again, in the place of K, and turns them to gradients."""
        b, w, grad_kernel = self.b, self.w, self.b.arrays["grad_y"]
        shape = (w.batch, *grad_kernel.shape[1:])
        totals = views.taps(b.arrays.get("stored_kernel") or b.scratch("sums", *shape), self.corner)

        grad_logits, written = b.arrays.get("grad_logits"), views.taps(b.constant(0, 8))
        is_summed = grad_logits and grad_logits.shape != (*shape[:5], *b.geometry.output)
        if is_summed:  # a stored K's gradient is not needed again, and its skipped taps are zero
            logit_terms = grad_kernel if b.stage.packing else b.scratch("logits' terms", *shape)
            written = views.taps(logit_terms, self.corner)
            if self.skips_taps and not b.stage.packing:
                b.schedule.launches.append(basic.filling(0, logit_terms))
        elif grad_logits:
            written = views.taps(grad_logits)
            if self.skips_taps:
                basic.clear_result(b, "grad_logits")

        names = (*self.affinity.HEAD_PARAMETERS, "spatial_sigma")
        terms = b.constant(0, 8)
        if b.wants(*names):
            terms = b.scratch("terms", *shape[:2], 1, 1, weigh.PARAMETER_TERMS, *w.owned.size)
        parameters = views.taps(terms, self.corner)
        grads = weigh.Gradients(totals, written, parameters, b.wants("logits"), b.wants(*names))
        arguments = (w, self._weighting(totals), views.taps(grad_kernel, self.corner), grads)
        kernel = weigh.weigh_gradient_kernel(self.affinity, any(self.extras))
        b.add(kernel, positions(w) * shape[1], *arguments)

        if grad_logits and is_summed:
            adds = "grad_logits" in b.stage.adds
            basic.sum_into(b, logit_terms, views.cropped(grad_logits, b.outputs), adds)
        for column, name in enumerate(self.affinity.HEAD_PARAMETERS):
            basic.sum_by_channel(b, name, views.part(terms, 4, column, 1))
        by_axis = views.part(terms, 4, weigh.PARAMETER_TERMS - b.rank, b.rank)
        basic.sum_by_channel(b, "spatial_sigma", views.permuted(by_axis, 0, 4, 1, 5, 6, 7))
        if self.guide:
            self.guide.backward(totals)

    def _weighting(self, totals: Taps) -> weigh.Weighting:
        """With a guide, it first has `totals` filled."""
        b, problem, zeros = self.b, self.b.problem, self.b.constant(0, 8)
        if self.guide:
            self.guide.sums.scores(totals)
        first, second = map(b.parameter, self.affinity.HEAD_PARAMETERS)
        return weigh.Weighting(
            totals if self.guide else views.taps(zeros),
            b.image("mask"),
            views.taps(b.arrays.get("logits", zeros)),
            first,
            second,
            b.parameter("spatial_sigma", inf),
            problem.heads,
            b.real(self.shows_absent or b.geometry.border == "zeros"),
            np.finfo(b.real).min,
            problem.options.normalize,
            self.extras,
        )


class _Guide:
    """The neighbours, the centers, and the affinity's sums over both."""

    def __init__(self, stage: Adapting) -> None:
        self.b = b = stage.b
        problem, w, guide = b.problem, stage.w, b.image("guide")
        self.shape = (w.batch, problem.guide_channels, *w.owned.size)
        pairs = unweighted(b, guide, guide, self.shape[1], self.shape[1] // problem.heads)

        # Without `center`, the centers are the guide's middle taps: a view, or else a pooled copy.
        middles = b.geometry.centers((1, 1, 1))
        self.middles = views.windows(middles, w.batch, b.outputs)
        self.is_view = not middles.cells and all(axis.pad <= 0 for axis in middles.axes)
        one_head = pairs._replace(per_head=self.shape[1])
        self.pooling = PairSums(b, dot_product, self.middles, one_head)
        self.ones, self.zeros = views.taps(b.constant(1, 8)), views.image(b.constant(0))
        if problem.has_center or self.is_view:
            centers = b.image("center") if problem.has_center else self._at_middles(guide)
        else:
            centers = views.image(b.scratch("centers", *self.shape), b.outputs.start)
            self.pooling.gather(CENTER, self.ones, self.zeros, centers)

        # A transposed operator's whole taps meet its guide only where an input lies.
        self.lattice = [0, 0, 0], [1, 1, 1]
        if b.geometry.transposed and not stage.shows_absent:
            axes = b.geometry.axes
            self.lattice = [a.pad - a.middle * a.dilation for a in axes], [a.up for a in axes]
            first = [-(start // step) for start, step in zip(*self.lattice, strict=True)]
            last = [(a.output - 1 - s) // a.up for a, s in zip(axes, self.lattice[0], strict=True)]
            w = w._replace(reached=views.between(first, last, w.reached))
        pairs = pairs._replace(
            neighbours=views.sampled(guide, *self.lattice),
            centers=centers,
            parameter=b.parameter(stage.affinity.CHANNEL_PARAMETER),
            keeps_outside=True,
            skips_zeros=True,
        )
        self.sums = PairSums(b, stage.affinity, w, pairs)

    def _at_middles(self, picture: Image) -> Image:
        axes = self.middles.axes
        return views.sampled(picture, [-a.pad for a in axes], [a.stride for a in axes])

    def backward(self, slope: Taps) -> None:
        """From the gradient of the sums."""
        b, sums, name = self.b, self.sums, self.sums.affinity.CHANNEL_PARAMETER
        if b.wants(name):
            terms = b.scratch("terms by guide channel", *self.shape)
            sums.gather(PARAMETER, slope, self.zeros, views.image(terms, b.outputs.start))
            basic.sum_by_channel(b, name, terms)
        if b.wants("center"):
            sums.gather(CENTER, slope, b.start_of("grad_center"), b.image("grad_center"))
        if not b.wants("guide"):
            return

        basic.clear_result(b, "grad_guide")
        gradient = b.image("grad_guide")
        of_neighbours = views.sampled(gradient, *self.lattice)
        sums.gather(NEIGHBOUR, slope, of_neighbours, of_neighbours)
        if b.problem.has_center:
            return
        if self.is_view:
            sums.gather(CENTER, slope, self._at_middles(gradient), self._at_middles(gradient))
        else:
            copy = views.image(b.scratch("terms by guide channel", *self.shape), b.outputs.start)
            sums.gather(CENTER, slope, self.zeros, copy)
            back = self.pooling._replace(pairs=self.pooling.pairs._replace(centers=copy))
            back.gather(NEIGHBOUR, self.ones, gradient, gradient)
