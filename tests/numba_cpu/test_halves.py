"""float16 and bfloat16, which are read and written where they lie."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pacx
from pacx.kernels.numba_cpu.planning.methods import conv
from pacx.kernels.numba_cpu.run.arena import Arena
from tests.helpers import noise
from tests.numba_cpu.guards import compare_between_guard_pages
from tests.strategies import LAYOUTS, calls, with_layout
from tests.subprocesses import run_python

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [BFLOAT16, np.dtype(np.float16)]


def check_every_value(dtype):
    """Pooling by a window of one scales `x` by K, so it widens, multiplies once and rounds."""
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    for factor in np.float32([1, 1.5, 0.37, 2.0**-9]):
        kernel = np.broadcast_to(factor, (1, 1, 1, x.size))
        with np.errstate(all="ignore"):
            exact = x.astype(np.float32) * factor
            expected = exact.astype(dtype).astype(np.float32)
            counts = ~(np.abs(exact) < 2.0**-125)  # what is subnormal in float32 is flushed
        for step in (1, 5):  # in vectors, and one by one
            spread = np.repeat(x, step, axis=2)[..., ::step]
            y = pacx.pool(spread, None, 1, kernel=kernel, backend="numba_cpu").astype(np.float32)
            np.testing.assert_array_equal(y[counts], expected[counts])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_is_widened_exactly_and_rounded_to_the_nearest(dtype):
    check_every_value(dtype)


@pytest.mark.exhaustive
def test_the_same_on_a_cpu_with_no_instructions_for_that():
    program = """
    from tests.numba_cpu.test_halves import HALVES, check_every_value
    print(len([check_every_value(dtype) for dtype in HALVES]))
    """
    assert run_python(program, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "2"


@pytest.mark.usefixtures("any_blocks")
@settings(max_examples=25)
@given(
    calls(("bfloat16",), LAYOUTS, functions=[pacx.conv, pacx.conv_transpose], windows=None),
    st.booleans(),
)
def test_any_convolution_may_multiply_in_pairs(retune, call, at_end):
    retune(conv, "FEWEST_PAIRED", 1)
    compare_between_guard_pages(*call, at_end)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("inputs", "outputs"), [(9, 21), (32, 32), (131, 135)])
def test_bfloat16_products_lose_nothing_on_whole_numbers(layout, inputs, outputs):
    """Small whole numbers multiply exactly, so only a sum in bfloat16 could differ."""
    shapes = (1, inputs, 5, 29), (outputs, inputs, 3, 3), (1, outputs, 5, 29), (1, 1, 3, 3, 5, 29)
    x, weight, grad_y, kernel = (np.round(2 * array) for array in noise(*shapes))

    def results(dtype):
        pictures = [with_layout(picture.astype(dtype), layout) for picture in (x, grad_y)]
        y, pullback = pacx.vjp(pacx.conv, pictures[0], None, weight, kernel=kernel, padding=1)
        return pullback(pictures[1]) | {"y": y}

    expected = results(np.float32)
    for name, found in results(BFLOAT16).items():
        np.testing.assert_array_equal(found, expected[name].astype(found.dtype), name)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("channels", [3, 20, 48, 100])
@pytest.mark.parametrize("options", [{"padding": 1}, {"size": (12, 50)}], ids=["same", "cells"])
def test_pooling_rounds_only_its_results(layout, channels, options):
    x, guide = noise((2, channels, 6, 21), (2, 3, 6, 21))
    x = with_layout(x.astype(BFLOAT16), layout)
    y, pullback = pacx.vjp(pacx.pool, x, guide, 3, normalize=True, **options)
    wide, wide_pullback = pacx.vjp(pacx.pool, x.astype("f"), guide, 3, normalize=True, **options)
    expected = wide_pullback(y.astype("f")) | {"y": wide}
    for name, found in (pullback(y) | {"y": y}).items():
        np.testing.assert_array_equal(found, expected[name].astype(found.dtype), name)


def peak_over_result(function):
    function()
    Arena.spare.clear()
    tracemalloc.start()
    try:
        size = function().nbytes
        return tracemalloc.get_traced_memory()[1] / size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("operator", ["conv", "pool"])
def test_forward_makes_no_wider_copy(operator):
    x, guide, weight = noise((1, 16, 512, 512), (1, 1, 512, 512), (16, 16, 1, 1))
    x, third = x.astype(BFLOAT16), weight if operator == "conv" else 1
    assert 1 <= peak_over_result(lambda: getattr(pacx, operator)(x, guide, third)) < 2


def test_nor_does_the_gradient_of_x_where_blocks_own_their_rows():
    x, guide = noise((1, 3, 1024, 1024), (1, 3, 1024, 1024))
    y, pullback = pacx.vjp(pacx.pool, x.astype(BFLOAT16), guide, 3, padding=1, wrt=("x",))
    assert 1 <= peak_over_result(lambda: pullback(y)["x"]) < 2
