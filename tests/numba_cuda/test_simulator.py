"""A small form of the common suite in Numba's simulator, which needs a process of its own."""

import re

from tests import recorded
from tests.numba_cuda import plans
from tests.subprocesses import run_pytest

RECORDED = "tests/backends/test_recorded_cases.py::test_recorded_case"


def is_small(case):
    arrays = recorded.arrays(case)
    return arrays["kernel"].size * arrays["x"].shape[1] <= 200


def test_the_common_suite_in_small_reaches_every_kernel():
    cases = recorded.cases("PacConv2d", "PacConvTranspose2d", "PacPool2d")
    small = [f"{RECORDED}[numba_cuda-{case['name']}]" for case in cases if is_small(case)]
    assert len(small) >= 8
    output = run_pytest(
        *("-p", "tests.numba_cuda.simulator", "tests/backends/test_properties.py", *small),
        NUMBA_ENABLE_CUDASIM="1",
        PACX_TEST_BACKENDS="numba_cuda",
    )
    launched = re.search("kernels launched: (.*)", output)[1].split()
    # These two mostly serve Numba's arrays, which the pretend GPU runs.
    assert {*launched, "copy", "fill"} == {kernel.__name__ for kernel in plans.KERNELS}
