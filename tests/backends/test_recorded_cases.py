"""Every backend against the numbers recorded from pacnet's three layers, through the array API."""

import numpy as np
import pytest

import pacx
from tests import recorded

GRADIENTS = {"inv_alpha": "alpha", "inv_lambda": "exponent", "smooth_kernel": "smoothing"}
FUNCTIONS = {
    "PacConv2d": (pacx.conv, pacx.pool),
    "PacConvTranspose2d": (pacx.conv_transpose, pacx.pool_transpose),
    "PacPool2d": (None, pacx.pool),
}


def affinity_options(args, arrays):
    options = {"channel_wise": args.get("channel_wise", False)}
    if "state/smooth_kernel" in arrays:
        options["smoothing"] = arrays["state/smooth_kernel"][0, 0]
    if args["kernel_type"] == "gaussian":
        affinity = pacx.Gaussian(**options)
    else:
        numbers = arrays["state/inv_alpha"], arrays["state/inv_lambda"]
        affinity = pacx.InversePower(*numbers, asymmetric="asym" in args["kernel_type"], **options)
    names = args.keys() & {"stride", "padding", "dilation", "output_padding"}
    return {name: args[name] for name in names} | {
        "affinity": affinity,
        "normalize": args["normalize_kernel"],
        "mask": arrays.get("mask"),
        "return_mask": True,
    }


@pytest.mark.parametrize("case", recorded.cases(*FUNCTIONS), ids=lambda case: case["name"])
def test_recorded_case(target, case):
    args, arrays = case["args"], recorded.arrays(case)
    options = affinity_options(args, arrays)
    x, guide, weight, bias = (arrays.get(k) for k in ("x", "guide", "state/weight", "state/bias"))
    dense, pooling = FUNCTIONS[case["layer"]]
    if dense and not args["shared_filters"]:
        (y, mask), pullback = target.vjp(dense, x, guide, weight, bias, **options)
        gradients = pullback(arrays["grad_y"])
    else:
        shared = None if weight is None else weight[0, 0]
        window = args["kernel_size"]
        (y, mask), pullback = target.vjp(pooling, x, guide, window, weight=shared, **options)
        y = y if bias is None else y + bias[:, None, None]
        gradients = pullback(arrays["grad_y"]) | {"bias": arrays["grad_y"].sum(axis=(0, 2, 3))}

    transposed = "Transpose" in case["layer"]
    kernel, _ = target.run(
        pacx.adapting_kernel, guide, args["kernel_size"], transposed=transposed, **options
    )
    recorded.assert_agrees(kernel, arrays["kernel"])
    recorded.assert_agrees(y, arrays["y"])
    if "output_mask" in arrays:
        np.testing.assert_array_equal(mask, arrays["output_mask"] != 0)
    for key, expected in arrays.items():
        if key.startswith("grad/"):
            name = key.removeprefix("grad/")
            recorded.assert_agrees(
                gradients[GRADIENTS.get(name, name)].reshape(expected.shape), expected
            )
