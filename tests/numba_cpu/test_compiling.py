"""The kernel cache on disk, and other CPUs. Each case needs a process of its own."""

import platform
import shutil

import pytest

from pacx.kernels import disk_cache
from pacx.kernels.numba_cpu import jit
from pacx.kernels.numba_cpu.ops import conv
from tests.subprocesses import finish, run_python, start_python

# It prints what a small routine computes, and whether that came from disk.
ONE_ROUTINE = """
import ctypes, numpy as np
from pacx.kernels.numba_cpu import jit
from pacx.kernels.numba_cpu import jit
from pacx.kernels.numba_cpu.ops import steps
routine, values = jit.compiled(steps.clear, "float64"), np.ones(3)
array, task = np.int64([values.ctypes.data]), np.int64([0, 0, 16, 0])
ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(routine.address)(array.ctypes.data, task.ctypes.data)
print(values, routine.cache_hits)
"""
COMPILED, LOADED = "[0. 0. 1.] 0", "[0. 0. 1.] 1"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that four processes filled together."""
    cache = tmp_path_factory.mktemp("cache")
    processes = [start_python(ONE_ROUTINE, NUMBA_CACHE_DIR=cache) for _ in range(4)]
    assert {finish(process)[0] for process in processes} <= {COMPILED, LOADED}
    return cache


def test_a_new_process_loads_what_others_compiled(filled):
    assert run_python(ONE_ROUTINE, NUMBA_CACHE_DIR=filled) == LOADED


def cut_short(data):
    return data[: len(data) // 2]


def zero_machine_code(data):
    """The pickle around it stays whole, so Numba loads it."""
    start = 64 + max(data.find(b"\x7fELF"), 0)
    return data[:start] + bytes(512) + data[start + 512 :]


@pytest.mark.parametrize(("suffix", "damage"), [("nbi", cut_short), ("nbc", zero_machine_code)])
def test_a_damaged_cache_is_compiled_again(filled, tmp_path, suffix, damage):
    cache = shutil.copytree(filled, tmp_path / "cache")
    (path,) = cache.rglob(f"*clear*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert run_python(ONE_ROUTINE, NUMBA_CACHE_DIR=cache) == COMPILED
    assert run_python(ONE_ROUTINE, NUMBA_CACHE_DIR=cache) == LOADED


def test_a_routine_is_stale_once_anything_that_it_imports_changes():
    names = {name.rpartition(".")[2] for name in disk_cache._dependencies(conv.__name__)}
    assert {"conv", "adapt", "transpose", "product", "emit", "job"} <= names
    assert "blocking" not in names


def test_a_routine_that_is_specialised_twice_is_named_for_both_constants():
    twice = [jit.specialised(jit.specialised(conv.convolve_deep, A=a), B=1) for a in (0, 1)]
    assert [routine.__name__ for routine in twice] == ["convolve_deep_0_1", "convolve_deep_1_1"]


def test_numba_disable_jit_holds_for_the_users_functions_alone(tmp_path):
    users = """
from pacx.kernels.numba_cpu.pack import blocks
jit.compiled(blocks.list_outputs, "float64")  # which has inlined functions, and Numba's own
import numba
print(numba.njit(lambda: 0).__class__.__name__)
"""
    printed = run_python(ONE_ROUTINE + users, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1)
    assert printed == f"{COMPILED}\nfunction"


def test_with_nowhere_to_write_it_warns_and_works():
    # Permissions do not stop root, so the refusal is made where Numba tries a folder.
    read_only = """
import tempfile
def refuse(*args, **kwargs):
    raise PermissionError("read-only")
tempfile.TemporaryFile = refuse
"""
    printed, errors = finish(start_python(read_only + ONE_ROUTINE))
    assert printed == COMPILED
    assert "Set NUMBA_CACHE_DIR to a writable folder" in errors


X86_AVX2 = "+avx2,+avx,+fma,+sse4.2,+bmi2"


@pytest.mark.parametrize(
    "features",
    ["", pytest.param(X86_AVX2, marks=pytest.mark.exhaustive)],
    ids=["generic", "widest-below-avx512"],
)
def test_other_vector_widths(features):
    from pacx.kernels.numba_cpu.target import FEATURES

    if platform.machine() != "x86_64" or "avx2" not in FEATURES:
        features = ""
    printed = run_python(
        """
        import pacx
        from pacx.kernels.numba_cpu.target import REGISTER_BYTES
        from pacx.testing import assert_matches_reference
        from tests.helpers import noise
        from tests.strategies import with_layout

        x, guide, weight = noise((2, 11, 9, 31), (2, 3, 17, 61), (11, 23, 3, 3))
        x = with_layout(x, "channels_last")
        options = {"padding": 1, "stride": 2, "normalize": True, "backend": "numba_cpu"}
        assert_matches_reference(pacx.conv_transpose, x, guide, weight, **options)
        assert_matches_reference(pacx.pool_transpose, x, guide, 3, **options)
        assert_matches_reference(pacx.pool, x[:, :3], x, 3, **options)
        assert_matches_reference(pacx.pool, *noise((1, 45, 9, 31), (1, 2, 9, 31)), 5, **options)
        assert_matches_reference(pacx.pool, guide, guide, 3, **options | {"stride": 1})
        x, guide, center = noise((1, 13, 3, 4), (1, 13, 3, 4), (1, 13, 10, 9))
        options = {"size": (10, 9), "center": center / 4, "affinity": pacx.DotProduct()}
        assert_matches_reference(pacx.pool, x, guide, 3, backend="numba_cpu", **options)
        print(REGISTER_BYTES)
        """,
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES=features,
    )
    assert printed == ("32" if features else "16")
