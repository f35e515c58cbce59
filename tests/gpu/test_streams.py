"""Calls run on the caller's stream, and never wait for it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pacx
from tests.gpu.helpers import (
    assert_step_of,
    held,
    layer_inputs,
    overwrite,
    put,
    running_on,
    side_stream,
    train_step,
)


def test_a_step_is_queued_behind_the_side_streams_work_with_no_host_wait(target):
    stale, fresh, stream = put(target, layer_inputs(0)), put(target, layer_inputs(1)), side_stream()
    with running_on(target, stream, stale) as arrays:
        train_step(target.backend, **arrays)  # compiles, and fills the stream's memory pool
        stream.synchronize()
        with held(stream):
            overwrite(target, arrays, fresh, stream)
            found = train_step(target.backend, **arrays)
    assert_step_of(1, target.get(found))


def test_a_pullback_runs_on_the_stream_that_is_current_when_it_is_called(capturable):
    arrays, stream = put(capturable, layer_inputs(0)), side_stream()
    fresh = put(capturable, layer_inputs(1))
    grad_y = arrays["grad_y"]
    operands = [arrays[name] for name in ("x", "guide", "weight")]
    _, pullback = pacx.vjp(pacx.conv, *operands, padding=1, backend=capturable.backend)
    expected = capturable.get(pullback(fresh["grad_y"]))
    with running_on(capturable, stream, arrays):
        pullback(grad_y)
        stream.synchronize()
        with held(stream):
            overwrite(capturable, {"grad_y": grad_y}, fresh, stream)
            found = pullback(grad_y)
    np.testing.assert_equal(capturable.get(found), expected)


@pytest.mark.parametrize("count", [10, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_tiny_calls_in_a_chain(target, count):
    host = layer_inputs(0)
    arrays, stream = put(target, host), side_stream()

    def chain(x, guide, backend):
        for _ in range(count):
            x = pacx.pool(x, guide, 3, padding=1, normalize=True, backend=backend)
        return x

    with running_on(target, stream, arrays) as arrays:
        found = chain(arrays["x"], arrays["guide"], target.backend)
        stream.synchronize()
    expected = chain(host["x"].astype(np.float64), host["guide"], "reference")
    np.testing.assert_allclose(target.get(found), expected, atol=1e-3)  # a thousand roundings


def test_threads_with_a_stream_each(target):
    def work(seed):
        arrays, stream = put(target, layer_inputs(seed)), side_stream()
        with running_on(target, stream, arrays) as arrays:
            steps = [train_step(target.backend, **arrays) for _ in range(2)]
            stream.synchronize()
        return [target.get(step) for step in steps]

    with ThreadPoolExecutor(4) as pool:
        for seed, steps in enumerate(pool.map(work, range(4))):
            assert_step_of(seed, steps[0])
            np.testing.assert_equal(steps[1:], steps[:-1])


def test_numba_arrays_on_two_streams_are_ordered_on_the_device(on_numba):
    stale, fresh = put(on_numba, layer_inputs(1)), put(on_numba, layer_inputs(1))
    stale["weight"] = put(on_numba, layer_inputs(0))["weight"]
    first, second = side_stream(), side_stream()
    with (
        running_on(on_numba, first, stale) as arrays,
        running_on(on_numba, second, {"weight": stale["weight"]}) as late,
    ):
        train_step(on_numba.backend, **arrays)
        first.synchronize()
        with held(second):
            overwrite(on_numba, late, fresh, second)
            found = train_step(on_numba.backend, **arrays | late)
        first.synchronize()
    assert {int(array.stream) for array in found.values()} == {first.ptr}
    assert_step_of(1, on_numba.get(found))
