"""Dask arrays: overlapping chunks, each of which is computed as an array in memory.

Arrays here are `(N, C, *space)`. Nothing is computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import isnan
from typing import Any

import dask
import dask.array as da
from dask.array.utils import meta_from_array
from dask.task_spec import Alias, DataNode, Task

from pacx.image.arrays import along
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

Spans = Sequence[Sequence[slice]]  # for the batch and each spatial axis, one span per chunk


def example_chunk(name: str, array: Array) -> Array:
    """An empty array of the kind and dtype of the chunks. An array in memory is its own."""
    if not isinstance(array, da.Array):
        return array
    if any(isnan(size) for size in array.shape):
        raise ValueError(
            f"{name} has shape {array.shape}, expected known sizes: call compute_chunk_sizes()"
        )
    return meta_from_array(array)


def result_spans(arrays: Sequence[Array], shape: Shape) -> Spans:
    """The chunks of the first Dask array among these, stretched to `shape`: `(N, *space)`."""
    lazy = [array.chunks for array in arrays if isinstance(array, da.Array)]
    chunks = [lazy[0][0], *lazy[0][2:]] if lazy else [(size,) for size in shape]
    spans = []
    for sizes, size in zip(chunks, shape, strict=True):
        total = max(sum(sizes), 1)
        cuts = sorted({0, size, *(end * size // total for end in accumulate(sizes))})
        spans.append([slice(start, stop) for start, stop in pairwise(cuts)] or [slice(0, 0)])
    return spans


def survey(
    function: Callable[..., Array], samples: Sequence[Array], items: Sequence[slice]
) -> Array:
    """`function(*samples)` on whole pictures, which gives a number for each, for `map_regions`."""
    apart = [_read_apart(s) if isinstance(s, da.Array) else s for s in samples]
    cut = [
        None if s is None else overlapping(s, [items, *[[slice(0, size)] for size in s.shape[2:]]])
        for s in apart
    ]
    first: Any = cut[0]
    return da.map_blocks(
        function,
        *cut,
        chunks=(first.chunks[0], *[1] * (first.ndim - 1)),
        meta=meta_from_array(first, dtype=float),
        token="pacx-survey",
    )


def _read_apart(array: Array) -> Array:
    """The same array from tasks of its own.

    If a survey shared its reads with the work that waits for it, every chunk would be held until
    it ends. `dask.graph_manipulation.clone` is meant for this, but breaks on sliced arrays.
    """
    (optimised,) = dask.optimize(array)
    graph = dict(optimised.__dask_graph__())
    for node in graph.values():
        plain = type(node) in (Task, Alias, DataNode) and node.dependencies <= graph.keys()
        if not plain or (isinstance(node, Alias) and node.target == node.key):
            return array  # persisted chunks, or a shuffle that depends on its keys
    suffix = f"-survey-{array.name[-32:]}"
    names = {
        key: (f"{key[0]}{suffix}", *key[1:]) if isinstance(key, tuple) else f"{key}{suffix}"
        for key in graph
    }
    renamed = {names[key]: node.substitute(names, names[key]) for key, node in graph.items()}
    return da.Array(renamed, optimised.name + suffix, array.chunks, meta=meta_from_array(array))


def overlapping(array: Array, windows: Spans) -> Array:
    """An array whose chunks are these windows of `array`, each with all its channels."""
    items, *others = windows
    batch = -1 if array.shape[0] == 1 else _sizes(items)  # one mask may serve the whole batch
    array = da.asarray(array).rechunk({0: batch, 1: -1}, method="tasks")
    for axis, spans in enumerate(others, 2):
        parts = [along(array, axis, span).rechunk({axis: -1}, method="tasks") for span in spans]
        array = da.concatenate(parts, axis)
    return array


def map_regions(
    compute: Callable[..., Array], arguments: Sequence[Any], spans: Spans, dtype: str
) -> Array:
    """The array whose chunks are `compute(region, *arguments)`, with each array's own chunk."""
    image = arguments[0]
    return da.map_blocks(
        partial(_compute_region, compute, spans[1:]),
        *arguments,
        chunks=(*image.chunks[:2], *map(_sizes, spans[1:])),
        meta=meta_from_array(image, dtype=dtype),
        token="pacx",
    )


def _sizes(spans: Sequence[slice]) -> Shape:
    return tuple([span.stop - span.start for span in spans])


def _compute_region(
    compute: Callable[..., Array], spans: Spans, *arguments: Any, block_id: Shape
) -> Array:
    region = tuple([each[index] for each, index in zip(spans, block_id[2:], strict=True)])
    return compute(region, *arguments)
