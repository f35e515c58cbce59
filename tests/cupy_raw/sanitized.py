"""Runs kernels under a sanitizer. It needs a process that started with the sanitizer's library.

python -m tests.cupy_raw.sanitized address                all the edge cases
python -m tests.cupy_raw.sanitized address FIRST END      some calls of test_cells.py
python -m tests.cupy_raw.sanitized thread CASE OLD NEW    one forward, with its text edited
"""

import os
import sys

from pacx.kernels.cupy_raw.plan.schedule import GpuTarget
from pacx.testing import assert_matches_reference
from tests.cupy_raw.cases import edge_cases, in_dtype
from tests.cupy_raw.host.runner import HostBackend, installed
from tests.cupy_raw.test_cells import drawn, with_holes
from tests.cupy_raw.variants import check


def run_all(sanitizer):
    backend = HostBackend(GpuTarget(90, band_elements=(2500, 2500)), sanitizer)
    with installed(backend) as name:
        for function, arguments in edge_cases().values():
            assert_matches_reference(function, **in_dtype(arguments, "float32"), backend=name)
        # Half types take other paths through the matrix products.
        function, arguments = edge_cases()["phases, heads and groups"]
        assert_matches_reference(function, **in_dtype(arguments, "float16"), backend=name)
    print(*sorted({kernel.name for kernel in backend.kernels_run}))


def run_cells(sanitizer, first, end):
    for seed in range(int(first), int(end)):
        sample, elements = drawn(seed)
        options = {"tuned": False, "band_elements": elements, "sanitizer": sanitizer}
        check(None, sample, "float64", edit=with_holes, **options)


def run_faulty(sanitizer, case, old, new):
    function, arguments = edge_cases()[case]
    with installed(HostBackend(sanitizer=sanitizer, fault=(old, new))) as name:
        function(**in_dtype(arguments, "float32"), backend=name)


if __name__ == "__main__":
    os.environ["PACX_CUDA_TUNED"] = "0"
    del os.environ["LD_PRELOAD"]  # g++ is not what is being tested
    {2: run_all, 4: run_cells, 5: run_faulty}[len(sys.argv)](*sys.argv[1:])
