"""Calls that reach every general kernel, and cross each kind of edge that a tile has."""

import re

import numpy as np

import pacx
from pacx.kernels.cupy_raw.run import source

# Those of the general path, but for cells, logits and borders: see test_cells.py.
KERNELS = {
    *("adapt", "adapt_grad_centers", "adapt_grad_neighbours", "output_mask"),
    *("conv", "conv_grad_input", "conv_grad_weight", "grad_bias", "pack_weight"),
    *(
        "pool",
        "pool_grad_kernel",
        "pool_recomputed_grad_centers",
        "pool_recomputed_grad_inputs",
    ),
    *("put_numbers", "sum_rows", "zero"),
}


def declared(kernel):
    """The constants that a kernel's text declares for its readers."""
    blocks = re.findall(r"#ifndef PLANNED\n(.*?)#endif", source.text(kernel), re.DOTALL)
    return set(re.findall(r"(\w+) =", "".join(blocks)))


def edge_cases():
    """Each case's name, with its function and its float64 keyword arguments."""
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return scale * rng.standard_normal(shape)

    def pictures(batch, channels, guides, *size, guide_size=None):
        guide = normal(batch, guides, *(guide_size or size), scale=guides**-0.5)
        return {"x": normal(batch, channels, *size), "guide": guide}

    def mask(*size):
        return rng.uniform(0.2, 2, (1, 1, *size)) * (rng.random((1, 1, *size)) > 0.3)

    def case(function, arrays, **options):
        return function, arrays | {"padding": "same"} | options

    learned = pacx.Gaussian(np.array([1.0, 2.0]), np.array([2.0, 3.0]))
    smoothed = pacx.InversePower(np.array(0.5), np.array(-0.6), smoothing=normal(3, 3, scale=0.2))
    return {
        "several tiles of pixels and of channels": case(
            pacx.conv, pictures(2, 35, 9, 3, 35), weight=normal(5, 35, 1, 3, scale=0.1)
        ),
        "several tiles of outputs": case(
            pacx.conv, pictures(1, 2, 1, 9), weight=normal(131, 2, 3), bias=normal(131)
        ),
        "phases, heads and groups": case(
            pacx.conv_transpose,
            pictures(1, 6, 3, 3, 18, guide_size=(6, 36)),
            weight=normal(6, 2, 3, 3, scale=0.3),
            groups=2,
            stride=2,
            padding=1,
            output_padding=1,
            affinity=pacx.Gaussian([1.0, 2.0, 0.7], channel_wise=True),
            mask=mask(3, 18),
            return_mask=True,
        ),
        "several tiles and planes": case(
            pacx.pool,
            pictures(1, 9, 2, 10, 34),
            kernel_size=3,
            weight=normal(3, 3),
            affinity=learned,
            normalize=True,
        ),
        "a smoothed guide that the batch shares": case(
            pacx.pool,
            {"x": normal(2, 2, 7, 67), "guide": normal(1, 2, 7, 67)},
            kernel_size=3,
            stride=2,
            dilation=(2, 1),
            affinity=smoothed,
            normalize=True,
            mask=mask(7, 67),
        ),
        "chunks of a window": case(
            pacx.pool,
            pictures(1, 9, 2, 3, 5),
            kernel_size=13,
            affinity=learned,
            normalize=True,
            mask=mask(3, 5),
        ),
        "few channels": case(
            pacx.pool, pictures(1, 3, 3, 6, 34), kernel_size=5, normalize=True, mask=mask(6, 34)
        ),
        "few channels in chunks": case(
            pacx.pool,
            pictures(1, 4, 4, 133),
            kernel_size=5,
            dilation=(400,),
            affinity=pacx.Gaussian(1.5, 900.0),
            normalize=True,
        ),
        "a volume": case(pacx.pool, pictures(1, 1, 1, 3, 3, 34), kernel_size=3),
        "a given kernel that the batch shares": case(
            pacx.pool_transpose,
            {"x": normal(2, 4, 70), "guide": None, "kernel": normal(1, 2, 4, 140)},
            kernel_size=4,
            stride=2,
            padding=1,
        ),
        "the kernel alone": case(
            pacx.adapting_kernel,
            {"guide": normal(1, 2, 5, 35)},
            kernel_size=3,
            transposed=True,
            stride=2,
            padding=1,
            normalize=True,
        ),
    }


def in_dtype(arguments, dtype):
    """With `x` in this dtype, which sets the working precision; or the guide, if there is none."""
    lead = "x" if "x" in arguments else "guide"
    return arguments | {lead: arguments[lead].astype(dtype)}
