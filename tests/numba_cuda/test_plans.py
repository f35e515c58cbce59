"""Launches stay within CUDA's limits and their buffers, at sizes that no test could run."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings

import pacx
from pacx.kernels import numba_cuda
from pacx.kernels.numba_cuda import builder, launch
from pacx.kernels.numba_cuda.views import View
from tests.numba_cuda import plans
from tests.numba_cuda.plans import Shaped
from tests.strategies import calls

SIZES = {
    "a batch of 65,536": (65_536, 2, 8, 8),
    "a height of 70,000": (1, 2, 70_000, 8),
    "over 2^31 elements": (1, 513, 2048, 2048),
    "over 2^32 pixels": (1, 1, 70_000, 70_000),
}


def assert_within_limits(planned):
    for steps, sizes in planned:
        assert steps
        for step in steps:
            assert 0 < step.items < 2**63
            assert 1 <= step.blocks * builder.THREADS_PER_BLOCK < 2**31
            views = []
            launch.with_arrays(step.arguments, views.append)
            for view in views:
                reach = sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
                assert 0 <= view.start <= view.start + reach < sizes[view.array]


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("affinity", [pacx.Gaussian(), pacx.InversePower(1, -1)], ids=repr)
def test_large_launches(size, affinity):
    batch, channels, *space = size
    x, guide = Shaped(*size), Shaped(batch, 3, *space)
    options = {"padding": 1, "affinity": affinity}
    weight = Shaped(channels, channels, 3, 3)
    planned = [
        *plans.of(pacx.conv, x, guide, weight, Shaped(channels), **options),
        *plans.of(pacx.conv_transpose, x, guide, weight, **options),
        *plans.of(pacx.pool, x, guide, 3, normalize=True, return_mask=True, **options),
        *plans.of(pacx.adapting_kernel, guide, 3, **options),
    ]
    assert_within_limits(planned)
    assert max(step.items for step in plans.launches(planned)) >= prod(size)


@pytest.fixture(scope="module")
def signatures():
    return {step.kernel: launch.signature(step) for step in plans.of_every_kernel("float32")}


@settings(max_examples=30)
@given(call=calls())
def test_any_call_stays_in_its_buffers_and_needs_no_new_compilation(signatures, call):
    function, arguments = call
    planned = plans.of(function, **arguments)
    assert_within_limits(planned)
    for step in plans.launches(planned):
        assert launch.signature(step) == signatures[step.kernel]


def test_arguments_fit_the_4096_bytes_of_a_launch():
    def size(value):
        if isinstance(value, View):
            return 8 * (5 + 2 * len(value.shape))
        return sum(map(size, value)) if isinstance(value, tuple) else 8

    assert max(size(step.arguments) for step in plans.of_every_kernel("float64")) <= 4096


def test_plain_numbers_travel_in_the_launches_own_arguments():
    smoothing = np.arange(49.0).reshape(7, 7)
    affinity = pacx.Gaussian(smoothing=smoothing.tolist())
    steps = plans.of(pacx.adapting_kernel, Shaped(1, 1, 8, 8), 3, affinity=affinity)[0].launches
    table = {}
    for numbers, cells in (s.arguments for s in steps if s.kernel.__name__ == "write_numbers"):
        table |= {cells.start + j: numbers[j] for j in range(cells.size)}
    weight = next(step for step in steps if step.kernel.__name__ == "result").arguments[0].weight
    assert [table[weight.start + j] for j in range(49)] == smoothing.ravel().tolist()


def test_it_knows_every_affinity_that_pacx_has():
    assert numba_cuda.AFFINITIES.keys() == pacx.affinity.KINDS.keys()
