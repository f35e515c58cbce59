"""A warm call can be captured in a CUDA graph, and replayed with new data."""

import cupy

from tests.gpu.helpers import (
    assert_step_of,
    layer_inputs,
    no_collection,
    overwrite,
    put,
    side_stream,
    train_step,
)


def test_a_cupy_graph_replays_with_new_data(on_cupy):
    arrays, stream = put(on_cupy, layer_inputs(0)), side_stream()
    pool = cupy.cuda.MemoryPool()  # the graph's own, since it goes on using the call's scratch
    with stream, cupy.cuda.using_allocator(pool.malloc), no_collection():
        train_step(on_cupy.backend, **arrays)
        stream.synchronize()
        stream.begin_capture()
        try:
            results = train_step(on_cupy.backend, **arrays)
        finally:
            graph = stream.end_capture()
    for seed in (1, 2):
        fresh = put(on_cupy, layer_inputs(seed))
        overwrite(on_cupy, arrays, fresh, stream)
        graph.launch(stream)
        stream.synchronize()
        assert_step_of(seed, on_cupy.get(results))
