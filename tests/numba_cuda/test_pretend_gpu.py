"""The code that needs a GPU, and the GPU's own tests, over a stand-in for the driver."""

from tests.subprocesses import run_pytest


def test_the_gpu_tests_pass_through_real_cupy_arrays_and_the_real_numba_cuda():
    output = run_pytest(
        *("-p", "tests.gpu.pretend", "tests/gpu", "-v"),
        *("-k", "not huge and not thousand and not 65536 and not 70000"),
        PACX_TEST_BACKENDS="numba_cuda:cupy,numba_cuda:numba",
        NUMBA_OPT="1",
    )
    for module in ("arrays", "graphs", "streams", "two_devices"):
        assert f"test_{module}.py::" in output
