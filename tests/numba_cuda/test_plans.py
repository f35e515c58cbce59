"""Launches stay within CUDA's limits and their buffers, at sizes that no test could run."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings

import pacx
from pacx import kernels
from pacx.kernels import numba_cuda
from pacx.kernels.numba_cuda import launch, plan
from tests.numba_cuda import plans
from tests.numba_cuda.plans import Shaped
from tests.strategies import calls

SIZES = {
    "a batch of 65,536": (65_536, 2, 8, 8),
    "a height of 70,000": (1, 2, 70_000, 8),
    "over 2^31 elements": (1, 513, 2048, 2048),
    "over 2^32 pixels": (1, 1, 70_000, 70_000),
}


def buffers_of(step):
    found = []
    launch.with_arrays(step.arguments, found.append)
    return found


def assert_within_limits(steps, memory):
    assert steps
    for step in steps:
        assert 0 < step.items < 2**63
        assert 1 <= step.blocks * plan.THREADS_PER_BLOCK < 2**31
        assert plan.THREADS_PER_BLOCK <= 1024
        for buffer in buffers_of(step):
            first = (buffer.address - buffer.owner) // np.dtype(buffer.dtype).itemsize
            reach = sum((n - 1) * s for n, s in zip(buffer.shape, buffer.strides, strict=True))
            assert 0 <= first <= first + reach < memory.extents[buffer.owner]


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("affinity", [pacx.Gaussian(), pacx.InversePower(1, -1)], ids=repr)
def test_large_launches(size, affinity):
    batch, channels, *space = size
    x, guide, memory = Shaped(*size), Shaped(batch, 3, *space), plans.Memory()
    options = {"padding": 1, "affinity": affinity, "memory": memory}
    weight = Shaped(channels, channels, 3, 3)
    steps = [
        *plans.launches(pacx.conv, x, guide, weight, Shaped(channels), **options),
        *plans.launches(pacx.conv_transpose, x, guide, weight, **options),
        *plans.launches(pacx.pool, x, guide, 3, normalize=True, return_mask=True, **options),
        *plans.launches(pacx.adapting_kernel, guide, 3, **options),
    ]
    assert_within_limits(steps, memory)
    assert max(step.items for step in steps) >= prod(size)


def test_an_empty_batch_launches_nothing(monkeypatch):
    entry = kernels.BACKENDS["numba_cuda"]._replace(device="cpu")
    monkeypatch.setitem(kernels.BACKENDS, "numba_cuda", entry)
    monkeypatch.setattr(kernels, "load", lambda name: numba_cuda)
    monkeypatch.setattr(launch, "run", lambda *_: pytest.fail("a launch"))
    x, guide, weight = np.ones((0, 2, 7, 8)), np.ones((0, 3, 7, 8)), np.ones((4, 2, 3, 3))
    y, pullback = pacx.vjp(pacx.conv, x, guide, weight, backend="numba_cuda")
    assert y.shape == (0, 4, 5, 6)
    np.testing.assert_array_equal(pullback(y)["weight"], 0 * weight)


@pytest.fixture(scope="module")
def signatures():
    return {step.kernel: launch.signature(step) for step in plans.of_every_kernel("float32")}


@settings(max_examples=30)
@given(call=calls())
def test_any_call_stays_in_its_buffers_and_needs_no_new_compilation(signatures, call):
    function, arguments = call
    memory = plans.Memory()
    steps = plans.launches(function, memory=memory, **arguments)
    assert_within_limits(steps, memory)
    for step in steps:
        if step.kernel.__name__ != "copy":  # which has one form per rank
            assert launch.signature(step) == signatures[step.kernel]


def test_arguments_fit_the_4096_bytes_of_a_launch():
    def size(value):
        if isinstance(value, plan.Buffer):
            return 8 * (5 + 2 * len(value.shape))
        return sum(map(size, value)) if isinstance(value, tuple) else 8

    assert max(size(step.arguments) for step in plans.of_every_kernel("float64")) <= 4096


def test_plain_numbers_travel_in_the_launches_own_arguments():
    smoothing = np.arange(49.0).reshape(7, 7)
    affinity = pacx.Gaussian(smoothing=smoothing.tolist())
    steps = plans.launches(pacx.adapting_kernel, Shaped(1, 1, 8, 8), 3, affinity=affinity)
    writes = [step for step in steps if step.kernel.__name__ == "write_numbers"]
    table = {}
    for numbers, cells in (step.arguments for step in writes):
        table |= {cells.address + 4 * j: numbers[j] for j in range(cells.shape[0])}
    weight = next(step for step in steps if step.kernel.__name__ == "result").arguments[0].weight
    assert [table[weight.address + 4 * j] for j in range(49)] == smoothing.ravel().tolist()
