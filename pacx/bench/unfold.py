"""PAC as it is written without pacx: by unfolding whole images."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from pacx.bench.workloads import Workload


def _unfold(image: Tensor, workload: Workload) -> Tensor:
    """`(N, C, taps, pixels)`."""
    window, padding = workload.window, workload.padding
    if workload.rank == 2:
        columns = functional.unfold(image, window, workload.dilation, padding)
    else:
        columns = functional.pad(image, [padding] * 6)
        for axis in (2, 3, 4):
            columns = columns.unfold(axis, window, 1)
        columns = columns.permute(0, 1, 5, 6, 7, 2, 3, 4)
    return columns.reshape(*image.shape[:2], workload.taps, -1)


def unfolded_pac(workload: Workload, x: Tensor, guide: Tensor, *parameters: Tensor) -> Tensor:
    if workload.operator == "conv_transpose":
        spread = x.new_zeros(*x.shape[:2], *guide.shape[2:])
        spread[:, :, :: workload.stride, :: workload.stride] = x
        x = spread
    difference = _unfold(guide, workload) - guide.flatten(2)[:, :, None]
    kernel = torch.exp(-0.5 * (difference * difference).sum(1, keepdim=True))
    if workload.operator == "pool":
        kernel = kernel * _unfold(torch.ones_like(guide[:1, :1]), workload)
        kernel = kernel / kernel.sum(2, keepdim=True)
    products = _unfold(x, workload) * kernel.to(x.dtype)
    if workload.operator == "pool":
        return products.sum(2).reshape(x.shape)
    weight, bias = parameters
    layout = "oct" if workload.operator == "conv" else "cot"
    y = torch.einsum(f"nctq,{layout}->noq", products, weight.flatten(2)) + bias[:, None]
    return y.reshape(x.shape)
