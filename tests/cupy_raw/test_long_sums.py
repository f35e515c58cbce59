"""Tensor cores cut off each sum that they add to, so no kernel may keep one in them for long."""

from unittest import mock

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_large_cells import plan as pool_large_cells
from pacx.kernels.cupy_raw.staged_conv import plan as staged_conv
from pacx.kernels.cupy_raw.staged_conv.convolution import MULTIPROCESSORS
from tests.cupy_raw.variants import check, ragged

exhaustive = pytest.mark.exhaustive


def attention(ratio):
    shapes = {"x": (1, 2, 1, 2), "guide": (1, 2, 1, 2), "center": (1, 2, ratio, 2 * ratio)}
    options = {"kernel_size": 3, "size": (ratio, 2 * ratio), "affinity": pacx.DotProduct()}
    return Sample("pool", shapes, {**options, "normalize": True})


@pytest.mark.parametrize("ratio", [96, *[pytest.param(n, marks=exhaustive) for n in (64, 256)]])
def test_the_gradients_of_a_huge_cell_do_not_drift(ratio):
    check(pool_large_cells.VARIANT, attention(ratio), "float32", "machine")


def test_they_would_in_one_run():
    endless = ("RUN_OUTPUTS = 512", "RUN_OUTPUTS = 1000000")
    with pytest.raises(AssertionError, match=r"grad_\w+ is \S+ off"):
        check(pool_large_cells.VARIANT, attention(96), "float32", "machine", fault=endless)


def weight_launches(schedule):
    return [launch for launch in schedule.launches if launch.kernel.name.endswith("grad_weight")]


def test_a_weights_gradient_is_right_in_several_runs():
    sample = ragged(staged_conv.VARIANT.samples[0], (16, 0))
    with (
        mock.patch.object(staged_conv, "RUN_PRODUCTS", 1),
        mock.patch.dict(MULTIPROCESSORS, {90: 1}),
    ):
        found = check(staged_conv.VARIANT, sample, "bfloat16", "machine", wrt=("weight", "bias"))
    assert len(weight_launches(found.schedules[1])) > 1


@pytest.mark.parametrize(("precision", "depth"), [("tf32", 8), ("float16", 16)])
def test_no_run_of_a_weights_gradient_grows_with_the_batch(precision, depth):
    x, weight = shaped(128, 256, 128, 128), shaped(256, 256, 3, 3)
    arguments = {"x": x, "guide": shaped(128, 3, 128, 128), "weight": weight, "padding": 1}
    _, backward = plan_call(pacx.conv, arguments, precision, 90)
    launches = weight_launches(backward.plan)
    assert backward.plan.variant == staged_conv.VARIANT.name
    sums = sum(each.grid[1] * dict(each.kernel.constants)["COLUMN_WARPS"] for each in launches)
    assert np.prod((128, 128, 128)) / depth / sums <= 4096


@pytest.mark.parametrize("function", [pacx.conv, pacx.conv_transpose])
@pytest.mark.parametrize(("window", "operand"), [(9, "float16"), (17, "float32")])
def test_a_convolution_of_too_many_terms_stays_off_tensor_cores(function, window, operand):
    arguments = {"x": shaped(1, 512, 32, 32), "guide": shaped(1, 3, 32, 32), "padding": window // 2}
    arguments["weight"] = shaped(512, 512, window, window)
    for planned in plan_call(function, arguments, "float16", 90):
        products = [each.kernel for each in planned.plan.launches if "conv" in each.kernel.name]
        assert {dict(kernel.types)["Operand"] for kernel in products} == {operand}
