"""A queue of cache lines that will be needed soon, which kernels prefetch a few at a time.

A core has room for about twenty misses. Prefetching more at once stalls it as the misses would.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.extending import intrinsic

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Type, Value
from pacx.kernels.numba_cpu.simd.pointers import Pointer
from pacx.kernels.numba_cpu.simd.records import Record, word_count

GROUP = 4  # lines that are prefetched at once


class Lines(Record):
    """Lines that lie `step` bytes apart, from the address `first` on. They are prefetched in
    groups, of which the last starts at `last`."""

    first: int
    step: int
    last: int


class Queue(Record):
    done: int  # `emit_group` counts on the order of these three, and on that of `Lines`
    count: int
    table: Pointer[Lines]
    room: int


def _three_words(builder: Builder, record: Value) -> list[Value]:
    return [emit.read(builder, builder.gep(record, [emit.index(word)])) for word in range(3)]


def emit_group(builder: Builder, queue: Value) -> None:
    done, count, table = _three_words(builder, queue)
    with builder.if_then(builder.icmp_signed("<", done, count)):
        start = builder.mul(done, emit.index(word_count(Lines)))
        lines = builder.gep(builder.inttoptr(table, queue.type), [start])
        address, step, last = _three_words(builder, lines)
        is_last = builder.icmp_signed(">=", address, last)
        address = builder.select(is_last, last, address)
        for _ in range(GROUP):
            emit.prefetch(builder, builder.inttoptr(address, queue.type), emit.index(0), level=2)
            address = builder.add(address, step)
        emit.write(builder, lines, address)
        emit.write(builder, queue, builder.add(done, builder.zext(is_last, emit.INDEX)))


@intrinsic
def prefetch_queued(typing: Any, queue: Type, groups: Type) -> Any:
    """Prefetches the next groups. Memory keeps up with one in about a hundred cycles."""

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> None:
        emit.repeat(builder, arguments[1], 1, lambda _: emit_group(builder, arguments[0]))

    return types.void(queue, types.int64), lower


def _prefetcher(level: int) -> Any:
    @intrinsic
    def prefetch(typing: Any, pointer: Type, offset: Type) -> Any:
        return types.void(pointer, types.int64), lambda _, builder, __, values: emit.prefetch(
            builder, values[0], values[1], level
        )

    return prefetch


# These start to bring `pointer[offset]` into the second-level cache, and into the first.
prefetch, prefetch_near = _prefetcher(2), _prefetcher(1)
