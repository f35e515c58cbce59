"""A case for each public layer and function that returns tensors. Its name begins with theirs.

A case is a module, and the shapes of its inputs for a batch `n` of pictures of `h` by `w`.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import pacx
from pacx import image
from pacx.adapters import torch as pac
from pacx.adapters.torch import compat
from tests.pytorch import models
from tests.pytorch.test_windows import attend, convex, reflected

TRACED, OTHER = (2, 7, 9), (3, 10, 8)


class Case(NamedTuple):
    build: Callable
    shapes: Callable
    is_image_operation: bool = False  # which fixes its sizes, and takes holes

    def inputs(self, *sizes):
        return tuple(2 * torch.rand(shape) + 0.2 for shape in self.shapes(*sizes))

    def reruns(self):
        """Inputs that show any value or size that a tracer has kept."""
        same, other = self.inputs(*TRACED), self.inputs(*OTHER)
        if not self.is_image_operation:
            return [same, other]
        holed = same[0].masked_fill(same[0] > 2.1, torch.nan)
        return [same, (holed.square(), *[50 * tensor - 9 for tensor in same[1:]])]


def layer(name, *args, **options):
    """With an input and a guide. A transposed one doubles the size."""
    rank, up = int(name[-2]) if name[-1] == "d" else 2, 1 + ("Transpose" in name)

    def shapes(n, h, w):
        space = (3, h, w)[-rank:]
        return [(n, 2, *space), (n, 3, *[up * size for size in space])]

    return Case(lambda: getattr(pac, name)(*args, **options), shapes)


class Function(nn.Module):
    """With named inputs, since `torch.fx` cannot unpack `*inputs`."""

    def __init__(self, call, count):
        super().__init__()
        self.call, self.count = call, count

    def forward(self, a, b=None, c=None, d=None, e=None, f=None):
        return self.call(*(a, b, c, d, e, f)[: self.count])


def function(call, shapes):
    return Case(lambda: Function(call, len(shapes(1, 1, 1))), shapes)


def image_operation(call, *shapes):
    return function(call, lambda *_: shapes)._replace(is_image_operation=True)


def pair(n, h, w):
    return [(n, 2, h, w), (n, 3, h, w)]


def pair_and_weight(n, h, w):
    return [*pair(n, h, w), (2, 2, 3, 3)]


def low_guide_and_weight(n, h, w):
    return [(n, 2, h, w), (n, 3, 2 * h, 2 * w), (2, 2, 3, 3)]


def given_kernel(ratio, *weight):
    return lambda n, h, w: [(n, 2, h, w), (n, 1, 3, 3, ratio * h, ratio * w), *weight]


def twins(n, h, w):
    return [(n, 4, h, w)] * 2


def attention(name):
    """One of NATTEN's calls, with two heads and a window of 3. It has a bias if it takes one."""
    call, rank = getattr(compat, name), int(re.search(r"\d", name)[0])
    rpb = (2, *[5] * rank)

    def shapes(n, h, w):
        space = (4, h, w)[-rank:]
        by_head = (n, 2, *space, 3)
        if name.endswith("av"):
            return [(n, 2, *space, 3**rank), by_head]
        return [*[(n, *space, 2, 3)] * 3, rpb] if name.endswith("d") else [by_head, by_head, rpb]

    def run(*tensors):
        if name.endswith(("d", "_qk")):
            return call(*tensors[:-1], 3, rpb=tensors[-1])
        return call(*tensors[: 2 + name.endswith("rpb")], 3, 2 if rank < 3 else 1)

    return function(run, shapes)


def valid(x):
    return x[:, :1] > 0.7


def pullback(x, guide, weight):
    y, pullback = pacx.vjp(pacx.conv, x, guide, weight, padding=1, normalize=True)
    gradients = pullback(y.cos())
    return y, gradients["x"], gradients["guide"], gradients["weight"]


class Sharper(pac.PacConv2d):
    def compute_kernel(self, input_for_kernel, input_mask=None):
        return super().compute_kernel(3 * input_for_kernel, input_mask)

    def forward(self, x, guide, mask=None):
        y, mask = super().forward(2 * x, guide, mask=mask)
        return y + 1, mask


def quarter(layer, inputs, y):
    return y / 4


class Network(nn.Module):
    """Layers inside a model, used in the less common ways."""

    def __init__(self):
        super().__init__()
        self.conv = Sharper(
            2, 2, 3, padding=1, affinity=pacx.Gaussian(nn.Parameter(torch.ones(3, device="cpu")))
        )
        self.pool = pac.PacPool2d(3, padding=1, border="reflect")
        self.pool.register_forward_hook(quarter)
        self.crf = pac.PacCRF(2, 1, pairwise_kernels=models.PAIRWISE[1:])

    def forward(self, x, guide):
        y, mask = self.conv(x, guide, valid(x))
        y = self.pool(y, None, self.pool.compute_kernel(guide)[0], valid(guide))
        return self.crf(y, [guide, x]), self.pool(x[0], guide[0]), mask


UP = {"stride": 2, "padding": 1, "output_padding": 1}
CASES = {
    "PacConv1d": layer("PacConv1d", 2, 4, 3, stride=2, groups=2),
    "PacConv2d": layer("PacConv2d", 2, 3, 3, padding=1),
    "PacConv2d in a model": Case(Network, pair),
    "PacConv3d": layer("PacConv3d", 2, 2, 3, 1, 1, kernel_type="inv_0.2_-0.7", shared_filters=True),
    "PacConvTranspose1d": layer("PacConvTranspose1d", 2, 2, 3, **UP, filler="linear"),
    "PacConvTranspose2d": layer("PacConvTranspose2d", 2, 3, 3, **UP, normalize_kernel=True),
    "PacConvTranspose3d": layer("PacConvTranspose3d", 2, 1, 3, **UP),
    "PacPool1d": layer("PacPool1d", 3, padding=1, kernel_type="inv_0.5_1.5_asym_fixed"),
    "PacPool2d": layer("PacPool2d", 3, 2, 1, smooth_kernel_type="full_3", normalize_kernel=True),
    "PacPool3d": layer("PacPool3d", 3, padding=1, smooth_kernel_type="gaussian"),
    "PacCRF": layer("PacCRF", 2, 2, "log_softmax", pairwise_kernels=models.PAIRWISE),
    "PacCRFLoose": layer("PacCRFLoose", 2, 2, pairwise_kernels={"blur": 3, "compat_type": "na"}),
    "packernel2d": function(
        lambda x, guide: pac.packernel2d(guide, valid(x), 3, 1, 1, 0, 1, "inv_0.1_0.5", "gaussian"),
        pair,
    ),
    "pacconv2d": function(
        lambda x, k, weight: pac.pacconv2d(x, k, weight, padding=1, shared_filters=True),
        given_kernel(1, (1, 1, 3, 3)),
    ),
    "pacconv_transpose2d": function(
        lambda *tensors: pac.pacconv_transpose2d(*tensors, **UP), given_kernel(2, (2, 3, 3, 3))
    ),
    "pacpool2d": function(lambda x, k: pac.pacpool2d(x, k, 3, padding=1), given_kernel(1)),
    "nd2col": function(
        lambda x, y: (pac.nd2col(x, 3, 2, 1), pac.nd2col(y, 3, 2, 1, 1, 1, True)), pair
    ),
    "create_position_feats": function(
        lambda x, scales: (
            x + pac.create_position_feats((x.shape[2], x.shape[3]), scales, x.shape[0])
        ),
        lambda n, h, w: [(n, 2, h, w), (2,)],
    ),
    "create_YXRGB": function(
        lambda colours, scales: pac.create_YXRGB(colours, 4.0, scales),
        lambda n, h, w: [(n, 3, h, w), (3,)],
    ),
    "adaptive_conv": function(
        compat.adaptive_conv, lambda n, h, w: [(n, 2, h + 2, w + 2), (n, h, w, 3, 3)]
    ),
    "carafe": function(
        lambda x, masks: compat.carafe(x, masks, 3, 2, 2),
        lambda n, h, w: [(n, 6, h, w), (n, 18, 2 * h, 2 * w)],  # enough to be unfolded in parts
    ),
    **{name: attention(name) for name in compat.__all__ if name.startswith("na")},
    "SpatialCorrelationSampler": Case(
        lambda: compat.SpatialCorrelationSampler(patch_size=3, dilation_patch=2), twins
    ),
    "spatial_correlation_sample": function(
        lambda first, second: compat.spatial_correlation_sample(first, second, 3, (2, 3), 2, 1),
        twins,
    ),
    "correlate": function(
        lambda center, guide: pacx.correlate(center, guide, 3, heads=2, scale=0.5, padding=1), twins
    ),
    "correlate over cells": function(
        lambda center, guide: pacx.correlate(
            center, guide, 3, size=center.shape[2:], border="edge"
        ),
        lambda n, h, w: [(1, 2, 2 * h, 3 * w), (n, 2, h, w)],
    ),
    "conv": function(reflected, lambda n, h, w: [*pair_and_weight(n, h, w), (n, 3, h, w), ()]),
    "conv_transpose": function(
        lambda x, guide, weight: pacx.conv_transpose(
            x, guide, weight, mask=valid(x), return_mask=True, normalize=True, **UP
        ),
        low_guide_and_weight,
    ),
    "pool as attention": function(
        attend,
        lambda n, h, w: [
            (n, 2, h, w),
            (n, 4, h, w),
            (n, 4, 2 * h + 1, 3 * w),
            (1, 1, 3, 3, 1, 1),
            (2,),
            (2,),
        ],
    ),
    "pool by logits": function(convex, lambda n, h, w: [(n, 2, h, w), (n, 2, 3, 3, 2 * h, 2 * w)]),
    "pool to a size that no tensor has": function(
        lambda x, guide: pacx.pool(x, guide, 3, size=(2 * x.shape[2], 20), normalize=True), pair
    ),
    "pool_transpose": function(
        lambda x, guide, weight: pacx.pool_transpose(
            x, guide, 3, weight=weight[0, 0], affinity=pacx.Gaussian(0.5, 2.0), **UP
        ),
        low_guide_and_weight,
    ),
    "adapting_kernel": function(
        lambda x, guide: pacx.adapting_kernel(
            guide, 3, size=3 * x.shape[3], border="edge", mask=valid(x)
        ),
        pair,
    ),
    "adapting_kernel with shared logits": function(
        lambda guide, logits: pacx.adapting_kernel(guide, 3, logits=logits),
        lambda n, h, w: [(n, 2, h, w), (1, 1, 3, 3, 1, 1)],
    ),
    "adapting_kernel with a shared guide": function(
        lambda guide, center: pacx.adapting_kernel(guide, 3, padding=1, center=center),
        lambda n, h, w: [(1, 2, h, w), (n, 2, h, w)],
    ),
    "adapting_kernel of logits": function(
        lambda logits: pacx.adapting_kernel(None, 3, padding=1, logits=logits, normalize=True),
        lambda n, h, w: [(n, 2, 3, 3, h, w)],
    ),
    "vjp": function(pullback, pair_and_weight),
    "bilateral_filter": image_operation(
        lambda x, trust: image.bilateral_filter(x, mask=trust > 0.5, radius=1), (9, 8, 2), (9, 8)
    ),
    "bilateral_filter approximately": image_operation(
        partial(image.bilateral_filter, sigma_spatial=16, sigma_color=20, exact=False),
        (56, 60),
        (56, 60),
    ),
    "denoise": image_operation(image.denoise, (12, 13)),
    "upsample": image_operation(image.upsample, (6, 7), (12, 14, 3)),
    "refine_labels": image_operation(
        partial(image.refine_labels, steps=1, sigma_spatial=1), (9, 8, 2), (9, 8, 3)
    ),
}
