"""Runs one layer on every backend that this machine has, and compares errors and times.

    python examples/compare_backends.py

Only `backend=` changes, and where the arrays are. For careful timing, use `pacx bench`.
"""

import statistics
import time

import numpy as np

import pacx
from pacx.testing import assert_matches_reference


def placement(backend):
    """How to move a NumPy array to where `backend` runs, and how to wait for its work."""
    if backend == "cupy_raw":
        import cupy

        return cupy.asarray, cupy.cuda.Device().synchronize
    if backend == "numba_cuda":
        from numba import cuda

        return cuda.to_device, cuda.synchronize
    return np.asarray, lambda: None


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 8, 48, 48), np.float32)
    guide = rng.standard_normal((1, 4, 48, 48), np.float32) / 2
    weight = rng.standard_normal((8, 8, 5, 5), np.float32) / 10

    print(f"{'backend':<12}{'result':>9}{'gradients':>11}{'forward':>12}")
    for backend, status in pacx.backends().items():
        if not status.available:
            print(f"{backend:<12}cannot run here: {status.reason}")
            continue
        move, wait = placement(backend)
        arrays = move(x), move(guide), move(weight)

        # Raises if the backend is wrong. It also compiles the kernels, ahead of the timing.
        errors = assert_matches_reference(pacx.conv, *arrays, padding="same", backend=backend)

        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            pacx.conv(*arrays, padding="same", backend=backend)
            wait()
            seconds.append(time.perf_counter() - start)
        result, median = errors.pop("y"), 1000 * statistics.median(seconds)
        print(f"{backend:<12}{result:>9.1e}{max(errors.values()):>11.1e}{median:>9.2f} ms")


if __name__ == "__main__":
    main()
