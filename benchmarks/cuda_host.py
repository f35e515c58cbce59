"""What a warm tiny call on CuPy arrays costs the host, as a multiple of `x + x`.

    python -m tests.virtual_gpu --skip-execution -m benchmarks.cuda_host

Both are timed by the calling thread's CPU time, in turns, and the least of each counts.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import cupy

import pacx

TARGET = 8
ROUNDS, CALLS = 30, 200


def microseconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    elapsed = time.thread_time() - start
    cupy.cuda.get_current_stream().synchronize()
    return 1e6 * elapsed / CALLS


def main() -> None:
    shapes = ((1, 4, 8, 8), (1, 3, 8, 8), (4, 4, 3, 3))
    x, guide, weight = (cupy.ones(shape, "float32") for shape in shapes)
    calls = {
        "x + x": lambda: x + x,
        "conv": lambda: pacx.conv(x, guide, weight, padding=1),
        "pool": lambda: pacx.pool(x, guide, 3, padding=1),
    }
    rounds = [[microseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
    least = [min(times) for times in zip(*rounds, strict=True)]
    for name, cost in zip(calls, least, strict=True):
        print(f"{name:6} {cost:6.1f} us {cost / least[0]:5.1f} x")
    print(f"The target for conv is {TARGET} x.")


if __name__ == "__main__":
    main()
