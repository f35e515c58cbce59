"""Launches stay within CUDA's limits and their buffers, at sizes that no test could run."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings

import pacx
from benchmarks.cuda_workloads import as_call
from pacx.bench.workloads import WORKLOADS
from pacx.kernels import disk_cache, lowering, numba_cuda
from pacx.kernels.contract import span
from pacx.kernels.numba_cuda import launch, pairs
from pacx.kernels.numba_cuda.affinities import dot_product, gaussian
from pacx.kernels.numba_cuda.compiler import unique_name
from pacx.kernels.numba_cuda.views import Memory
from tests.numba_cuda import plans
from tests.numba_cuda.plans import Shaped
from tests.strategies import calls

SIZES = {
    "a batch of 65,536": (65_536, 2, 8, 8),
    "a height of 70,000": (1, 2, 70_000, 8),
    "over 2^31 elements": (1, 513, 2048, 2048),
    "over 2^32 pixels": (1, 1, 70_000, 70_000),
}


def memories(step):
    found = []
    launch.replaced(step.arguments, Memory, found.append)
    return found


def assert_within_limits(planned):
    for steps, arrays, scratch, _ in planned:
        assert steps
        for step in steps:
            assert 1 <= step.blocks < 2**31
            for memory in memories(step):
                shape, strides, dtype = (arrays | scratch)[memory.name]
                assert 0 <= memory.first < memory.first + memory.size <= span(shape, strides)
                assert memory.dtype == dtype
                assert memory.size < 2**31 or step.index is np.int64


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_large_launches(size, monkeypatch):
    monkeypatch.setattr(lowering, "BAND_ELEMENTS", (2**33, 2**33))  # few bands are quick to plan
    batch, channels, *space = size
    x, guide = Shaped(*size), Shaped(batch, 3, *space)
    weight = Shaped(channels, channels, 3, 3)
    planned = [
        *plans.of(pacx.conv, x, guide, weight, Shaped(channels), padding=1),
        *plans.of(pacx.conv_transpose, x, guide, weight, padding=1),
        *plans.of(pacx.pool, x, guide, 3, normalize=True, return_mask=True, padding=1),
        *plans.of(pacx.adapting_kernel, guide, 3, padding=1),
    ]
    assert_within_limits(planned)
    is_wide = any(step.index is np.int64 for step in plans.launches(planned))
    assert is_wide == (prod(size) >= 2**31)


@settings(max_examples=30)
@given(call=calls(windows=None))
def test_any_call_stays_in_its_buffers(call):
    function, arguments = call
    assert_within_limits(plans.of(function, **arguments))


def workload(name, size=None):
    found = WORKLOADS[name]
    function, arguments = as_call(found._replace(gpu_size=size or found.gpu_size))
    return plans.of(function, **arguments)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_new_size_needs_no_new_kernel(name):
    def compiled(size):
        steps = plans.launches(workload(name, size))
        return {(step.kernel, step.index) for step in steps if step.kernel.__name__ != "fill"}

    assert compiled(None) == compiled((3, *[11] * WORKLOADS[name].rank))


@pytest.mark.parametrize("affinity", [pacx.Gaussian(), pacx.InversePower(1, -1)], ids=repr)
def test_the_scratch_of_a_volume_is_capped(affinity):
    volume = Shaped(1, 1, 256, 256, 256)
    forward, backward = plans.of(pacx.pool, volume, volume, 5, padding=2, affinity=affinity)
    for planned, bands in ((forward, 1), (backward, 2)):
        elements = sum(prod(layout.shape) for layout in planned.scratch.values())
        assert elements <= bands * 2 * 256**3 + 100  # K and its gradient, each as large as x and y


def test_arguments_fit_the_4096_bytes_of_a_launch():
    def size(value):
        if isinstance(value, Memory):
            return 8 * 7
        return sum(map(size, value)) if isinstance(value, tuple) else 8

    steps = [
        step for name in WORKLOADS for step in plans.launches(workload(name, WORKLOADS[name].size))
    ]
    assert max(size(step.arguments) for step in steps) <= 4096


def test_plain_numbers_travel_in_the_launches_own_arguments():
    smoothing = np.arange(2.0, 51).reshape(7, 7)
    affinity = pacx.Gaussian(smoothing=smoothing.tolist())
    steps = plans.of(pacx.adapting_kernel, Shaped(1, 1, 8, 8), 3, affinity=affinity)[0].launches
    table = {}
    for numbers, memory in (s.arguments for s in steps if s.kernel.__name__ == "write_numbers"):
        table |= {memory.first + j: numbers[j] for j in range(memory.size)}
    weight = next(step for step in steps if step.kernel.__name__ == "gather").arguments[1].weight
    assert [table[weight.data.first + j] for j in range(49)] == smoothing.ravel().tolist()


def test_a_kernels_name_on_disk_changes_with_its_constants_and_the_code_that_it_uses(monkeypatch):
    def name(affinity=gaussian, width=16, edited="nothing"):
        def code(module, real=disk_cache._code):
            return real(module).replace(co_name="edited" * module.endswith(edited))

        with monkeypatch.context() as patch:
            patch.setattr(disk_cache, "_code", code)
            patch.setattr(disk_cache, "digest", disk_cache.digest.__wrapped__)
            return unique_name(pairs.scores_kernel(affinity, np.float32, width, False))

    assert name() == name(edited="conv")
    others = [name(dot_product), name(width=32), name(edited="indices"), name(edited="gaussian")]
    assert name() not in others


def test_it_knows_every_affinity_that_pacx_has():
    assert numba_cuda.AFFINITIES.keys() == pacx.affinity.KINDS.keys()
