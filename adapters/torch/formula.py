"""A call in standard torch operations, for ONNX. Higher derivatives share its affinities.

Tensors here are `(batch, channel, tap, output)`. Many channels are unfolded in parts of the window.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import repeat
from math import inf
from typing import Any

import torch
from torch import Tensor

from pacx.adapters.torch.dual import Dual, linear
from pacx.adapters.torch.tensors import problem_of, shapes_and_dtypes
from pacx.adapters.torch.unfold import Windows, flat, offsets, parts_of, split, taps_in
from pacx.adapters.wide_guides import Precision
from pacx.affinity import KINDS, Gaussian
from pacx.affinity.base import Taps
from pacx.affinity.gaussian import SHRINK
from pacx.spec.problem import Call, Problem, result_dtype

Operands = dict[str, Tensor]

_TINY_SIGMA = 1e-8


def evaluate(call: Call) -> tuple[Tensor, ...]:
    if "grad_y" in call.arrays:
        raise RuntimeError(
            "a pullback of pacx.vjp cannot be exported to ONNX, as PyTorch's own gradients cannot; "
            "torch.export, torch.jit.trace and AOTInductor take one"
        )
    problem, (_, dtypes) = problem_of(call), shapes_and_dtypes(call)
    operands = working_operands(problem, call)
    windows = windows_of(problem, operands)
    if call.options.operator == "correlate":
        return (_correlate(problem, operands, windows).to(call.arrays["center"].dtype),)
    if problem.is_kernel_given:
        kernel = flat(operands["kernel"], problem.geometry)
        defined = torch.ones_like(kernel[:, :1, :1], dtype=torch.bool)
    else:
        kernel, defined = adapt(problem, operands, windows)
    y = kernel if call.options.operator == "kernel" else _apply(problem, operands, windows, kernel)
    # A trace of one item does not tell which picture has the batch. A convolution's own result will
    # not do: TorchScript's exporter takes its batch for a constant.
    batch = operands.get("x", kernel).shape[0]
    y = y.reshape(batch, *problem.result_shape[1:])
    y = y.to(getattr(torch, result_dtype(call.options, dtypes)))
    if not call.options.return_mask:
        return (y,)
    defined = defined.sum(1) > 0  # PyTorch cannot convert `any` to opset 17
    return y, defined.expand(batch, -1, -1).reshape(batch, *problem.output_mask_shape[1:])


def working_operands(problem: Problem, call: Call) -> Operands:
    """The arrays and the affinity's plain numbers, as tensors of the working dtype."""
    working, centers = Precision.of(problem, shapes_and_dtypes(call)[1])
    # A wide guide keeps its edges in float64. The kernels' way, centering it, does not export.
    dtype = torch.float64 if centers else getattr(torch, working)
    # Filled on the device: a copy from the host would wait, and break a graph's capture.
    filled = partial(torch.full, (), dtype=dtype, device=next(iter(call.arrays.values())).device)
    largest = torch.finfo(dtype).max  # a sigma may be larger, and torch refuses to round that
    numbers = {
        name: torch.stack([filled(v if v <= largest else inf) for v in values]).view(shape)
        for name, shape, values in call.options.numbers
    }
    return numbers | {name: tensor.to(dtype) for name, tensor in call.arrays.items()}


def windows_of(problem: Problem, operands: Operands) -> Windows:
    return Windows(problem.geometry, next(iter(operands.values())))


def is_exponential(problem: Problem) -> bool:
    return problem.options.affinity is None or KINDS[problem.options.affinity].is_exponential


def affinity(
    problem: Problem, operands: Mapping[str, Any], windows: Windows, counts: Tensor | None = None
) -> Iterator[Any]:
    """The affinity's formula, part by part, of tensors or of `Dual`s.

    It reads no tap where `counts` is false.
    """
    assert problem.options.affinity is not None
    kind, geometry, guide = KINDS[problem.options.affinity], problem.geometry, operands["guide"]
    shapes = {"guide channel": (problem.heads, -1), "head": (-1, 1), "spatial axis": (1, -1)}
    parameters = {
        name: linear(partial(_per_channel, shapes[per]), operands[name])
        for name, per, _, _ in kind.parameters
        if name in operands and per in shapes
    }

    def by_head(counted: Tensor | None, taps: Tensor) -> Tensor:
        taps = split(taps, 1, problem.heads)
        return taps if counted is None else torch.where(counted[:, :, None], taps, 0)

    center, tap_offsets = _center(problem, operands), offsets(geometry, _value(guide))
    parts = parts_of(geometry, problem.guide_channels)
    in_guide = Windows(geometry.neighbours(), _value(guide)) if geometry.transposed else windows
    for part, neighbour in zip(parts, _in_parts(guide, in_guide, parts), strict=True):
        counted = None if counts is None else taps_in(counts, part)
        offset = taps_in(tap_offsets, part)[:, None]
        f, z = (linear(partial(by_head, counted), taps) for taps in (neighbour, center))
        taps = Taps(f, z, Dual(offset) if isinstance(guide, Dual) else offset)
        found = kind.formula(taps, dict(problem.options.flags), parameters)
        yield linear(lambda values: values.squeeze(-3), found)


def tap_weights(problem: Problem, operands: Operands, windows: Windows) -> Tensor:
    """`M`."""
    if problem.masked:
        return windows.whole(operands["mask"], float(problem.geometry.border == "zeros"))
    present = _present(operands, windows)
    keeps_absent = problem.options.operator == "kernel" and not problem.has_divisor
    return torch.ones_like(present) if keeps_absent else present


def _present(operands: Operands, windows: Windows) -> Tensor:
    """`v`: one where a tap is present."""
    ones = next(iter(operands.values())).new_ones((1, 1, *windows.geometry.input))
    return windows.whole(ones, float(windows.geometry.border == "zeros"))


def divisor(
    problem: Problem, operands: Operands, windows: Windows, weighted: Tensor, mask: Tensor
) -> Tensor:
    if problem.options.normalize:
        return weighted.sum(2, keepdim=True)
    if problem.masked:
        present = _present(operands, windows).sum(2, keepdim=True)
        return mask.sum(2, keepdim=True) / present.clamp(min=1)
    return torch.ones_like(mask[:, :, :1])


def divide(terms: Tensor, by: Tensor) -> Tensor:
    return torch.where(by != 0, terms / torch.where(by != 0, by, 1), 0)


def _value(operand: Any) -> Tensor:
    value: Tensor = operand.value if isinstance(operand, Dual) else operand
    return value


def _in_parts(image: Any, windows: Windows, parts: list[slice]) -> Iterator[Any]:
    if not isinstance(image, Dual):
        return windows.in_parts(image, parts)
    tangents = repeat(None) if image.tangent is None else windows.in_parts(image.tangent, parts)
    return map(Dual, windows.in_parts(image.value, parts), tangents)


def _per_channel(shape: tuple[int, int], parameter: Tensor) -> Tensor:
    return parameter.reshape(*(shape if parameter.numel() > 1 else (1, 1)), 1, 1)


def _center(problem: Problem, operands: Mapping[str, Any]) -> Any:
    geometry, smoothing = problem.geometry, operands.get("smoothing")
    keeps_size = not geometry.cells and all(
        axis.stride == 1 and axis.window % 2 == 1 and axis.pad == axis.middle * axis.dilation
        for axis in geometry.neighbours().axes
    )
    center = operands.get("center", operands["guide"])
    if problem.has_center or (keeps_size and smoothing is None):
        return linear(lambda pixels: pixels.flatten(2)[:, :, None], center)
    rank = len(geometry.axes)
    window = (1,) * rank if smoothing is None else tuple(map(int, _value(smoothing).shape))
    around = linear(Windows(geometry.centers(window), _value(center)).whole, center)
    if smoothing is None:
        return around
    return (around * linear(lambda taps: taps.reshape(-1, 1), smoothing)).sum(2, keepdim=True)


def adapt(problem: Problem, operands: Operands, windows: Windows) -> tuple[Tensor, Tensor]:
    """`K`, and where its divisor is not zero."""
    mask = tap_weights(problem, operands, windows)
    counts = mask != 0
    is_gaussian = problem.options.affinity == Gaussian.kind
    if is_gaussian and problem.options.normalize:
        value = _gaussian_from_nearest(problem, operands, windows, counts)
    elif problem.options.affinity is not None:
        value = torch.cat(list(affinity(problem, operands, windows)), 2)
    else:
        value = mask.new_zeros((1, 1, problem.geometry.taps, 1))
    if is_exponential(problem):
        lowest = torch.finfo(value.dtype).min
        if problem.options.normalize and not is_gaussian:  # as `_gaussian_from_nearest` does
            value = torch.where(value == -inf, lowest, value)
        if problem.has_logits:
            logits = flat(operands["logits"], problem.geometry)
            value, counts = value + logits, counts & (logits != -inf)
        if problem.options.normalize and (problem.has_logits or not is_gaussian):
            value = value - torch.where(counts, value, lowest).amax(2, keepdim=True)
        value = torch.where(counts, value, 0).exp()  # an overflow would make the gradient NaN
    weighted = torch.where(counts, value * mask, 0)
    by = divisor(problem, operands, windows, weighted, mask)
    return divide(weighted, by) if problem.has_divisor else weighted, by != 0


def _gaussian_from_nearest(
    problem: Problem, operands: Operands, windows: Windows, counts: Tensor
) -> Tensor:
    """The exponents, less the largest that counts. At a tiny sigma they alone would overflow."""
    sigmas = {name: operands[name] for name in ("sigma", "spatial_sigma") if name in operands}
    least = torch.cat([sigma.reshape(-1) for sigma in sigmas.values()]).amin(0)
    # One for any usual sigma, so that the model can be converted to float16.
    shrink = torch.where(least < _TINY_SIGMA, SHRINK, torch.ones_like(least))
    widened = {name: sigma / shrink for name, sigma in sigmas.items()}
    value = torch.cat(list(affinity(problem, operands | widened, windows)), 2)
    if problem.has_logits:
        counts = counts & (flat(operands["logits"], problem.geometry) != -inf)
    lowest = torch.finfo(value.dtype).min
    value = torch.where(value == -inf, lowest, value)  # an infinitely far tap leaves no hole
    nearest = torch.where(counts, value, lowest).amax(2, keepdim=True)
    return (value - nearest) / (shrink * shrink)


def _correlate(problem: Problem, operands: Operands, windows: Windows) -> Tensor:
    guide, center = operands["guide"], _center(problem, operands)
    by_head = [
        split(taps * center, 1, problem.heads).sum(2)
        for taps in windows.in_parts(guide, parts_of(problem.geometry, problem.guide_channels))
    ]
    present = _present(operands, windows)
    scores = torch.where(present != 0, torch.cat(by_head, 2) * operands["scale"], 0)
    # A trace of one item does not tell which picture has the batch.
    return scores.reshape(scores.shape[0], *problem.result_shape[1:])


def _apply(problem: Problem, operands: Operands, windows: Windows, kernel: Tensor) -> Tensor:
    geometry, options, x = problem.geometry, problem.options, operands["x"]
    if problem.masked:
        x = torch.where(operands["mask"] != 0, x, 0)
    if problem.is_kernel_given:  # it may hold anything where a tap is absent
        kernel = torch.where(_present(operands, windows) != 0, kernel, 0)
    if options.operator == "pool" and "weight" in operands:
        kernel = kernel * operands["weight"].reshape(-1, 1)
    if options.operator == "conv":
        weight = split(operands["weight"], 0, options.groups)
        weight = (weight.transpose(1, 2) if options.transposed else weight).flatten(3)
    terms, parts = [], parts_of(geometry, problem.in_channels)
    for part, taps in zip(parts, windows.in_parts(x, parts), strict=True):
        products = split(taps, 1, problem.heads) * taps_in(kernel, part)[:, :, None]
        if options.operator == "pool":
            terms.append(products.sum(3))
        else:
            columns = split(products.flatten(1, 3), 1, options.groups)
            terms.append(taps_in(weight, part, 3).flatten(2) @ columns)
    y: Tensor = sum(terms[1:], terms[0]).flatten(1, 2)
    return y + operands["bias"][:, None] if "bias" in operands else y
