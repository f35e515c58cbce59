"""Arrays in CUDA memory that pacx knows only by `__dlpack__`."""

from types import SimpleNamespace

import cupy
import numpy as np
import pytest

import pacx
from pacx.testing import assert_matches_reference
from tests.gpu.helpers import (
    assert_step_of,
    held,
    layer_inputs,
    overwrite,
    put,
    side_stream,
    train_step,
)


class Foreign:
    """Its own work is on `stream`, which a consumer's must wait for."""

    def __init__(self, array, stream=cupy.cuda.Stream.null):
        self.array, self.stream = array, stream

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


class WithNamespace(Foreign):
    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda array: WithNamespace(cupy.from_dlpack(array)))


@pytest.mark.parametrize(("wrap", "result"), [(Foreign, cupy.ndarray), (WithNamespace,) * 2])
def test_results_and_gradients(on_cupy, wrap, result):
    arrays, options = put(on_cupy, layer_inputs(0)), {"padding": 1, "backend": on_cupy.backend}
    operands = [wrap(arrays[name][..., 1:]) for name in ("x", "guide")] + [wrap(arrays["weight"])]
    assert type(pacx.conv(*operands, **options)) is result
    assert_matches_reference(pacx.conv, *operands, **options)


def test_a_call_waits_for_the_producer_on_the_device_and_not_on_the_host(on_cupy):
    stale, fresh = put(on_cupy, layer_inputs(0)), put(on_cupy, layer_inputs(1))
    producer, consumer = side_stream(), side_stream()
    foreign = {name: WithNamespace(array, producer) for name, array in stale.items()}
    with consumer:
        train_step(on_cupy.backend, **foreign)
        consumer.synchronize()
        with held(producer):
            overwrite(on_cupy, stale, fresh, producer)
            found = train_step(on_cupy.backend, **foreign)
        assert_step_of(1, {name: result.array.get() for name, result in found.items()})


def test_host_and_device_memory_do_not_mix():
    x = np.ones((1, 1, 4), np.float32)
    with pytest.raises(ValueError, match="guide is on cpu, expected cuda:0 like x"):
        pacx.pool(Foreign(cupy.asarray(x)), Foreign(x), 3)
