"""The interpreter of machine code, on kernels whose results and counts are known."""

import struct

import ml_dtypes
import numpy as np
import pytest

from benchmarks.cuda_cost import counts, h100
from benchmarks.machine_code import interpreter
from benchmarks.machine_code.compiler import compile_text
from benchmarks.machine_code.interpreter import MachineError, Region, Start
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.run import source
from tests.cupy_raw.variants import check


def start(body, addresses, threads=32, blocks=1, shared_bytes=0):
    """Of a kernel on the arrays `float* a` and `float* b`, and on floats `s` in shared memory."""
    primitives = source.files()["primitives.cuh"].read_text().replace('#include "hardware.cuh"', "")
    text = f"""{source.files()["hardware.cuh"].read_text()}{primitives}
        extern "C" __global__ void kernel(float* a, float* b) {{
          const unsigned t = threadIdx.x;
          float* s = (float*)shared_memory();
          {body}
        }}""".replace("#pragma once", "")
    compiled = compile_text(text, ("--std=c++17",), interpreter.ARCHITECTURE)
    return Start(compiled, (blocks,), threads, shared_bytes, struct.pack("2Q", *addresses))


def run(body, a, threads=32, size=None, backwards=False):
    b = np.zeros(size or threads, np.float32)
    regions = [Region(array.ctypes.data, array.ctypes.data + array.nbytes) for array in (a, b)]
    launch = start(body, [region.begin for region in regions], threads, shared_bytes=1024)
    interpreter.run(launch, regions, backwards)
    return b


def count(body, **options):
    regions = [Region(begin, begin + 2**22) for begin in (2**40, 2**41)]
    launch = start(body, [region.begin for region in regions], shared_bytes=2**14, **options)
    return counts.count_launch(launch, regions)


RAMP = np.arange(64, dtype=np.float32)


def test_integer_arithmetic():
    a = np.random.default_rng(0).integers(-(2**31), 2**31, 64).astype(np.int32)
    a[32:] >>= np.arange(32) % 28
    body = """const int p = ((int*)a)[t], q = ((int*)a)[t + 32] | 1;
        const long long wide = 1ll * p * q;
        const int all[] = {p / q, p % q, int(wide >> 29), max(p, q) - min(p, 7),
                           __popc(p), int(wide / 12345)};
        for (int i = 0; i < 6; ++i) ((int*)b)[32 * i + t] = all[i];"""
    p, q = a[:32].astype(np.int64), a[32:].astype(np.int64) | 1
    expected = [
        (p - np.fmod(p, q)) // q,
        np.fmod(p, q),
        p * q >> 29,
        np.maximum(p, q) - np.minimum(p, 7),
        [(int(v) & 0xFFFFFFFF).bit_count() for v in p],
        (p * q - np.fmod(p * q, 12345)) // 12345,
    ]
    found = run(body, a, size=6 * 32).view(np.int32)
    np.testing.assert_array_equal(found, np.ravel(expected).astype(np.int32))


def test_a_division_takes_its_slow_path_and_returns():
    a = np.float32(10.0) ** np.linspace(-38, 38, 64, dtype=np.float32)
    a[32:] = a[:31:-1] ** -1 * np.float32(3)
    np.testing.assert_array_equal(run("b[t] = a[t] / a[t + 32];", a), a[:32] / a[32:])


def test_lanes_diverge_in_a_loop_and_meet_for_a_shuffle():
    body = """float sum = 0;
        for (int i = 0; i < a[t]; ++i) sum += a[i];
        b[t] = shuffle_xor(sum, 1) + __syncthreads_count(t < 40);"""
    sums = RAMP * (RAMP - 1) / 2
    np.testing.assert_array_equal(run(body, RAMP, 64), sums[np.arange(64) ^ 1] + 40)


PRODUCT = """for (int i = t; i < 192; i += 32) s[i] = a[i];
    __syncwarp();
    Word left[4], right[2];
    load_matrices(left, s + t % 16 * 8 + t / 16 * 4);
    load_matrices<true>(right, s + 128 + t % 16 * 4);
    float c[4] = {};
    mma<BFloat16>(c, left, right[0], right[1]);
    for (int i = 0; i < 4; ++i) b[(t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = c[i];"""


def test_a_tensor_core_product_and_a_wrong_lane_layout():
    a = np.random.default_rng(0).integers(-9, 9, 384).astype(np.float32)
    expected = (a[:256].reshape(16, 16) @ a[256:].reshape(16, 8)).ravel()
    halves = a.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(run(PRODUCT, halves, size=128), expected)
    wrong = PRODUCT.replace("t % 16 * 8 + t / 16 * 4", "t / 2 * 8 + t % 2 * 4")
    assert np.mean(run(wrong, halves, size=128) == expected) < 0.2


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "tf32", "float32"])
def test_the_general_convolution_is_right_as_machine_code(precision):
    """There NVIDIA's compiler chooses the lanes, so it checks the tables from another side."""
    shapes = {"x": (1, 32, 5, 9), "guide": (1, 2, 5, 9), "weight": (32, 32, 3, 3)}
    check(None, Sample("conv", shapes, {"padding": 1}), precision, "machine", tuned=False)


def test_a_copy_is_poison_until_its_group_is_waited_for():
    body = """s[t] = s[t + 32] = 0;
        copy_async<4>(s + t, a + t, t < 30), commit_copies();
        copy_async<4>(s + 32 + t, a + 32 + t), commit_copies();
        wait_copies<1>();
        b[t] = s[t], b[t + 32] = s[t + 32];"""
    found = run(body, RAMP, size=64)
    np.testing.assert_array_equal(found, [*range(30), 0, 0, *[np.nan] * 32])


@pytest.mark.parametrize("backwards", [False, True])
def test_a_missing_barrier_shows_as_poison(backwards):
    body = "s[t] = a[t]; __syncthreads(); b[t] = s[63 - t];"
    np.testing.assert_array_equal(run(body, RAMP, 64, backwards=backwards), RAMP[::-1])
    found = run(body.replace("__syncthreads();", ""), RAMP, 64, backwards=backwards)
    assert np.flatnonzero(np.isnan(found)).tolist() == [32 * backwards + t for t in range(32)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("b[t] = a[t - 4096];", "outside every array"),
        ("b[t] = s[t + 256];", "outside the block's memory"),
        ("b[t] = load_global<Packet<float, 2>>(a + t)[t % 2];", "misaligned"),
        ("atomicAdd(b, a[t]);", "unknown opcode.*RED"),
        ('asm("tanh.approx.f32 %0, %1;" : "=f"(b[t]) : "f"(a[t]));', "unknown modifier TANH"),
    ],
)
def test_what_is_wrong_or_unknown_raises(body, message):
    with pytest.raises(MachineError, match=message):
        run(body, RAMP)


@pytest.mark.parametrize(
    ("gap", "waves", "sectors"), [(1, 1, 4), (2, 2, 8), (32, 32, 32), (33, 1, 32)]
)
def test_bank_conflicts_and_sectors(gap, waves, sectors):
    traffic = count(f"b[t] = s[t * {gap}] + a[t * {gap}];").traffic
    assert (traffic.shared_waves, traffic.load_sectors, traffic.store_sectors) == (
        waves,
        sectors,
        4,
    )


def test_a_sample_is_scaled_to_the_grid_and_priced():
    body = """float v = a[blockIdx.x * 128 + t];
        _Pragma("unroll 4") for (int i = 0; i < 100; ++i) v = fast_exp2(v);
        b[blockIdx.x * 128 + t] = v;"""
    found = count(body, threads=128, blocks=4096)
    assert found.opcodes()["MUFU.EX2"] == pytest.approx(4096 * 4 * 100)
    assert found.memory_bytes == pytest.approx(2 * 4096 * 128 * 4)
    assert 4 * 16 < found.loop_bytes <= 8 * 16
    times = h100.pipe_times(found)
    assert (
        times["mufu"] == max(times.values()) == pytest.approx(4096 * 128 * 100 / (16 * 132 * 1980))
    )


def test_local_memory_in_a_loop_is_reported():
    body = """float table[64] = {};
        _Pragma("unroll 1") for (int i = 0; i < 9; ++i) table[int(a[i]) + i] += 1;
        b[t] = table[t];"""
    assert count(body).spills_in_loops == 2
    assert count("b[t] = a[t];").spills_in_loops == 0
