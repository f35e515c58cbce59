"""The oracle: the operators as their formulas state them, in plain NumPy and float64.

It unfolds whole arrays, so it is slow and large. Axes are named `n` batch, `c` input channel,
`o` output channel, `g` guide channel, `h` head, `j` group, `t` tap and `q` output position.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacx.kernels.contract import Buffers, Context
from pacx.spec.geometry import Geometry
from pacx.spec.problem import Problem

READS_HALF = False
READS_STRIDES = True

Real = NDArray[Any]
Operands = dict[str, Real]


def forward(problem: Problem, inputs: Buffers, outputs: Buffers, context: Context) -> None:
    with np.errstate(all="ignore"):
        operands = _operands(problem, inputs)
        results = {}
        if "kernel" in operands:
            kernel = operands["kernel"]
        else:
            stage = _GuideStage(problem, operands)
            kernel, results["output_mask"] = stage.kernel, stage.defined.any(axis=1)
        is_kernel = problem.options.operator == "kernel"
        results["y"] = kernel if is_kernel else _ApplyStage(problem, operands, kernel).result()
        for name, buffer in outputs.items():
            buffer.to_numpy()[...] = results[name].reshape(buffer.shape)


def backward(problem: Problem, inputs: Buffers, gradients: Buffers, context: Context) -> None:
    with np.errstate(all="ignore"):
        operands = _operands(problem, inputs)
        stage = None if "kernel" in operands else _GuideStage(problem, operands)
        kernel = stage.kernel if stage else operands["kernel"]
        if problem.options.operator == "kernel":
            found = {"kernel": operands["grad_y"].reshape(kernel.shape)}
        else:
            found = _ApplyStage(problem, operands, kernel).pullback(operands["grad_y"])
        if stage:
            found |= stage.pullback(found["kernel"])
        for name, buffer in gradients.items():
            # An operand that was shared, by the batch or by the channels, gets the sum.
            shared = found[name].reshape(-1, prod(buffer.shape)).sum(axis=0)
            buffer.to_numpy()[...] = shared.reshape(buffer.shape)


def _require_room(problem: Problem) -> None:
    """Raises at once, not midway, if the unfolded arrays that are held together cannot be had."""
    planes = 3 * problem.batch * (problem.in_channels + problem.guide_channels + problem.heads)
    size = 8 * planes * problem.geometry.taps * prod(problem.geometry.output)
    np.empty(min(size, 2**62), np.uint8)


def _operands(problem: Problem, inputs: Buffers) -> Operands:
    _require_room(problem)
    operands = {name: buffer.to_numpy().astype(np.float64) for name, buffer in inputs.items()}
    for name, shape, values in problem.options.numbers:
        operands[name] = np.reshape(values, shape)
    for name in operands.keys() & {"guide", "mask", "kernel"}:
        operands[name] = np.broadcast_to(operands[name], (problem.batch, *operands[name].shape[1:]))
    if "kernel" in operands:
        shape = (problem.batch, problem.heads, problem.geometry.taps, -1)
        operands["kernel"] = operands["kernel"].reshape(shape)
    return operands


class _Taps:
    """The index map `i(q, t)` as a table."""

    def __init__(self, geometry: Geometry) -> None:
        t = np.indices(geometry.window).reshape(len(geometry.axes), -1, 1)
        q = np.indices(geometry.output).reshape(len(geometry.axes), 1, -1)
        index, present = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
        for a, axis in enumerate(geometry.axes):
            i, fraction = np.divmod(q[a] * axis.stride + t[a] * axis.dilation - axis.pad, axis.up)
            present = present & (fraction == 0) & (i >= 0) & (i < axis.input)
            index = index * axis.input + i
        self.size = prod(geometry.input)
        self.present = present
        self.index = np.where(present, index, 0)

    def gather(self, image: Real) -> Real:
        """`image[n, c, i(q, t)]` as `nctq`, zero where the tap is absent."""
        return np.where(self.present, image.reshape(*image.shape[:2], -1)[:, :, self.index], 0.0)

    def scatter(self, taps: Real) -> Real:
        """The adjoint of `gather`."""
        image = np.zeros((*taps.shape[:2], self.size))
        cells: Any = (..., self.index[self.present])
        np.add.at(image, cells, taps[:, :, self.present])
        return image


class _GuideStage:
    """From the guide to the adapting kernel, `nhtq`, and back."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self.options, self.operands, geometry = problem.options, operands, problem.geometry
        guide = operands["guide"]

        # 1. Neighbour and 2. centre; without smoothing, the filter is a single one.
        self.neighbours = _Taps(geometry.neighbours())
        smoothing = operands.get("smoothing", np.ones((1,) * len(geometry.axes)))
        self.centres = _Taps(geometry.centres(smoothing.shape))
        self.smoothing, self.around_centre = smoothing.reshape(-1, 1), self.centres.gather(guide)
        centre = (self.smoothing * self.around_centre).sum(axis=2, keepdims=True)

        # 3. Difference.
        self.e = self.neighbours.gather(guide) - centre
        if self.options.asymmetric:
            self.e = np.maximum(self.e, 0.0)

        # The mask, M, and v.
        taps = _Taps(geometry)
        present = taps.present[None, None].astype(np.float64)
        weights = taps.gather(operands["mask"]) if problem.masked else present
        if self.options.operator == "kernel" and not problem.has_divisor:
            weights = np.ones_like(present)
        self.counts = weights != 0

        # 4. Affinity.
        if self.options.affinity == "gaussian":
            self.offsets = geometry.offsets()[:, :, None]
            affinity = self._gaussian()
        else:
            self.base = self._over_channels(self.e**2) + 1e-4
            self.power = self.base ** (self._per_channel("exponent") / 2)
            affinity = self._per_channel("alpha") + self.power

        # 5. Mask and normalisation.
        weighted = np.where(self.counts, affinity * weights, 0.0)
        divisor = np.ones_like(weighted[:, :, :1])
        if self.options.normalize:
            divisor = weighted.sum(axis=2, keepdims=True)
        elif problem.masked:
            divisor *= weights.sum(axis=2, keepdims=True)
            divisor /= np.maximum(present.sum(axis=2, keepdims=True), 1)
        self.defined = divisor != 0
        self.counts = self.counts & self.defined
        self.kernel = np.where(self.counts, weighted / divisor, 0.0)
        self.gain = np.where(self.counts, weights / divisor, 0.0)

    def _per_channel(self, name: str) -> Real:
        return self.operands[name].reshape(-1, 1, 1)

    def _over_channels(self, terms: Real) -> Real:
        return terms if self.options.channel_wise else terms.sum(axis=1, keepdims=True)

    def _gaussian(self) -> Real:
        exponent = -self._over_channels((self.e / self._per_channel("sigma")) ** 2) / 2
        if "spatial_sigma" in self.operands:
            exponent -= ((self.offsets / self._per_channel("spatial_sigma")) ** 2).sum(axis=0) / 2
        if self.options.normalize:
            exponent = np.maximum(exponent, np.finfo(np.float64).min)
            exponent -= np.where(self.counts, exponent, -np.inf).max(axis=2, keepdims=True)
        return np.exp(exponent)

    def _weighted_e(self, slope: Real) -> Real:
        """A difference with no weight in a gradient adds nothing, even if it is infinite."""
        return np.where(slope != 0, self.e, 0.0)

    def pullback(self, grad_kernel: Real) -> Operands:
        def counted(terms: Real) -> Real:
            return np.where(self.counts, terms, 0.0)

        if self.options.normalize:
            grad_kernel = grad_kernel - counted(grad_kernel * self.kernel).sum(2, keepdims=True)
        found = {}
        if self.options.affinity == "gaussian":
            grad_exponent = counted(grad_kernel * self.kernel)
            sigma, e = self._per_channel("sigma"), self._weighted_e(grad_exponent)
            grad_e = -grad_exponent * e / sigma**2
            found["sigma"] = (-grad_e * e / sigma).sum(axis=(0, 2, 3))
            if "spatial_sigma" in self.operands:
                slope = self.offsets**2 / self._per_channel("spatial_sigma") ** 3
                found["spatial_sigma"] = (slope * grad_exponent.sum(axis=(0, 1))).sum(axis=(1, 2))
        else:
            grad_affinity = counted(grad_kernel * self.gain)
            grad_log = grad_affinity * self.power
            slope = counted(grad_log * self._per_channel("exponent") / self.base)
            grad_e = slope * self._weighted_e(slope)
            found["alpha"] = grad_affinity.sum(axis=(0, 2, 3))
            found["exponent"] = counted(grad_log * np.log(self.base) / 2).sum(axis=(0, 2, 3))
        grad_centre = -grad_e.sum(axis=2, keepdims=True)
        terms = np.where(self.centres.present, grad_centre * self.around_centre, 0.0)
        found["smoothing"] = terms.sum(axis=(0, 1, 3))
        found["guide"] = self.neighbours.scatter(grad_e)
        found["guide"] += self.centres.scatter(grad_centre * self.smoothing)
        return found


class _ApplyStage:
    """`y = bias + sum(K * W * x)`, which is linear in each factor, and its partial derivatives."""

    def __init__(self, problem: Problem, operands: Operands, kernel: Real) -> None:
        self.problem, self.taps = problem, _Taps(problem.geometry)
        self.unmasked = operands["mask"] != 0 if problem.masked else np.True_
        self.x = self.taps.gather(np.where(self.unmasked, operands["x"], 0.0))
        per_channel = np.repeat(kernel, problem.in_channels // problem.heads, axis=1)
        self.kernel = np.where(self.taps.present, per_channel, 0.0)
        self.bias = operands.get("bias", np.zeros(1)).reshape(-1, 1)
        weight = operands.get("weight", np.ones(problem.geometry.window))
        taps = problem.geometry.taps
        if problem.options.operator == "pool":
            # Pooling is a convolution with one group per channel, all with the same filter.
            self.groups = problem.in_channels
            self.weight = np.broadcast_to(weight.reshape(taps), (self.groups, 1, 1, taps))
        else:
            self.groups = problem.options.groups
            self.weight = weight.reshape(self.groups, -1, weight.shape[1], taps)
        self.layout = "jcot" if problem.options.transposed else "joct"

    def _grouped(self, array: Real) -> Real:
        return array.reshape(array.shape[0], self.groups, -1, *array.shape[2:])

    def result(self) -> Real:
        products = self._grouped(self.kernel * self.x)
        y: Real = np.einsum(f"{self.layout},njctq->njoq", self.weight, products)
        return y.reshape(self.problem.batch, self.problem.out_channels, -1) + self.bias

    def pullback(self, grad_y: Real) -> Operands:
        batch, heads = self.problem.batch, self.problem.heads
        grad_y = grad_y.reshape(batch, self.problem.out_channels, -1)
        g, products = self._grouped(grad_y), self._grouped(self.kernel * self.x)
        z = np.einsum(f"{self.layout},njoq->njctq", self.weight, g).reshape(self.x.shape)
        grad_x = self.taps.scatter(z * self.kernel).reshape(batch, -1, *self.problem.geometry.input)
        grad_kernel = np.where(self.taps.present, z * self.x, 0.0)
        return {
            "x": np.where(self.unmasked, grad_x, 0.0),
            "kernel": grad_kernel.reshape(batch, heads, -1, *z.shape[2:]).sum(axis=2),
            "weight": np.einsum(f"njoq,njctq->{self.layout}", g, products),
            "bias": grad_y.sum(axis=(0, 2)),
        }
