"""General schedules for calls too large to run, against CUDA's limits and bounds on memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from benchmarks.cuda_workloads import plan_workload
from pacx.bench.workloads import WORKLOADS
from pacx.kernels.cupy_raw.plan.schedule import Address
from pacx.spec.checks import limits

FUNCTIONS = [pacx.conv, pacx.conv_transpose, pacx.pool, pacx.pool_transpose, pacx.adapting_kernel]


def plans(function, batch, channels, size, window=3, guides=3, precision="float32", **options):
    arguments = {"guide": shaped(batch, guides, *size), "kernel_size": window}
    arguments["padding"] = options.get("dilation", 1) * (window // 2)
    if function is not pacx.adapting_kernel:
        arguments["x"] = shaped(batch, channels, *size)
    if "conv" in function.__name__:
        del arguments["kernel_size"]
        arguments["weight"] = shaped(channels, channels, *[window] * len(size))
        arguments["bias"] = shaped(channels)
    return plan_call(function, arguments | options, precision, 90, tuned=False)


def scratch_bytes(plan):
    return sum(plan.scratch.values())


def assert_within_limits(planned):
    known = planned.buffers.keys() | planned.plan.scratch.keys()
    for launch in planned.plan.launches:
        assert 1 <= launch.grid[0] <= 2**31 - 1
        assert 1 <= launch.grid[1] <= 65_535
        assert launch.shared_bytes <= 48 * 1024
        assert 8 * sum(map(len, launch.arguments)) <= 4096
        fields = [field for argument in launch.arguments for field in argument]
        if dict(launch.kernel.types)["Index"] == "int32":
            assert all(abs(field) < 2**31 for field in fields if isinstance(field, int))
        assert {field.array for field in fields if isinstance(field, Address)} <= known
        constants = dict(launch.kernel.constants)
        if "PLANES" in constants and not launch.kernel.name.startswith("pool_recomputed"):
            assert np.prod(constants["CHUNK"]) * constants["ROWS"] <= 128  # MAX_SLOTS


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("batch", "channels", "size", "index"),
    [
        (65_536, 2, (8, 8), "int32"),
        (1, 2, (70_000, 8), "int32"),
        (1, 2, (70_000, 1, 1), "int32"),
        (1, 33, (8192, 8192 * 4), "int64"),
        (3, 1, (2**30,), "int64"),
        (2**32, 1, (1, 1), "int64"),
    ],
)
def test_large_calls_stay_within_cudas_limits(function, batch, channels, size, index):
    for planned in plans(function, batch, channels, size):
        assert_within_limits(planned)
        assert {dict(launch.kernel.types)["Index"] for launch in planned.plan.launches} == {index}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_empty_batch_launches_nothing(function):
    # CuPy would run one block for a grid of zero.
    assert [planned.plan.launches for planned in plans(function, 0, 2, (8, 8))] == [(), ()]


@given(
    st.sampled_from([pacx.conv, pacx.pool, pacx.adapting_kernel]),
    st.sampled_from([(1, 4095), (1, 129), (2, 361), (2, 65), (2, 11), (3, 49), (3, 7), (3, 1)]),
    st.sampled_from([1, 2, 7, limits.MAX_STRIDE]),
    st.sampled_from([1, 2, 16, 500]),
    st.sampled_from([1, 4, 33, 513]),
    st.sampled_from(["float64", "float32", "tf32", "bfloat16"]),
    st.booleans(),
)
def test_any_window_fits_in_shared_memory(function, window, stride, dilation, channels, kind, mask):
    rank, taps = window
    options = {"stride": stride, "dilation": dilation, "precision": kind}
    options["mask"] = shaped(1, 1, *[3] * rank) if mask else None
    for planned in plans(function, 1, channels, [3] * rank, taps, channels, **options):
        assert_within_limits(planned)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_new_size_compiles_nothing(function):
    def kernels(size):
        found = plans(function, 1 + size % 3, 8, (size, 2 * size + 1))
        return {launch.kernel for planned in found for launch in planned.plan.launches}

    assert all(kernels(size) == kernels(8) for size in range(1, 1000, 50))


def test_a_bilateral_filter_stores_no_kernel():
    forward, backward = plans(pacx.pool, 1, 3, (1080, 1920), window=15, normalize=True)
    assert scratch_bytes(forward.plan) == 0
    assert scratch_bytes(backward.plan) == 3 * 1080 * 1920 * 4  # K would be 225 such planes


@pytest.mark.parametrize("channels", [8, 32])
def test_a_large_kernel_exists_only_in_bands(channels):
    data_bytes = 2 * channels * 1080 * 1920 * 4
    for planned in plans(pacx.pool, 1, channels, (1080, 1920), window=15, guides=8):
        assert scratch_bytes(planned.plan) <= min(2 * data_bytes, 2**29)


def test_upsampling_takes_less_scratch_than_its_result():
    arguments = {"x": shaped(1, 32, 540, 960), "guide": shaped(1, 16, 1080, 1920)}
    arguments |= {"weight": shaped(32, 32, 5, 5), "stride": 2, "padding": 2, "output_padding": 1}
    forward, backward = plan_call(pacx.conv_transpose, arguments, "float32", 90)
    result_bytes = 32 * 1080 * 1920 * 4
    assert scratch_bytes(forward.plan) <= 0.3 * result_bytes
    assert scratch_bytes(backward.plan) <= 0.7 * result_bytes


@pytest.mark.parametrize("name", ["features", "bilateral", "volume"])
def test_pooling_forward_is_one_launch(name):
    forward, _ = plan_workload(WORKLOADS[name], "float32", 90, tuned=False)
    assert [launch.kernel.name for launch in forward.plan.launches] == ["pool"]
