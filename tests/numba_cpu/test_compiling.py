"""The kernel cache on disk, and other CPUs. Each case needs a process of its own."""

import platform
import shutil

import pytest

from tests.subprocesses import finish, run_python, start_python

# The call with the fewest stages. It prints its result, and how many stages came from disk.
CALL = """
import numpy as np, pacx
from pacx.kernels.numba_cpu import entries, jit, spans
x, kernel = np.arange(4.0).reshape(1, 1, 4), np.ones((1, 1, 3, 2))
y = pacx.pool(x, None, 3, kernel=kernel, backend="numba_cpu")
hits = jit.stage(spans.read_rows, "float64").cache_hits
print(y.ravel(), hits + len(entries.block_runner().stats.cache_hits))
"""
ONE_STAGE = """
from pacx.kernels.numba_cpu import jit, sweeps
print(jit.stage(sweeps.kernel_forward, "float64").address != 0)
"""


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that four processes filled together."""
    cache = tmp_path_factory.mktemp("cache")
    processes = [start_python(CALL, NUMBA_CACHE_DIR=cache) for _ in range(4)]
    assert [finish(process)[0][:7] for process in processes] == ["[3. 6.]"] * 4
    return cache


def test_a_new_process_loads_what_others_compiled(filled):
    assert run_python(CALL, NUMBA_CACHE_DIR=filled) == "[3. 6.] 2"


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_mended(filled, tmp_path, suffix):
    cache = shutil.copytree(filled, tmp_path / "cache")
    (path,) = cache.rglob(f"*read_rows*.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert run_python(CALL, NUMBA_CACHE_DIR=cache) == "[3. 6.] 1"
    assert run_python(CALL, NUMBA_CACHE_DIR=cache) == "[3. 6.] 2"


def test_with_nowhere_to_write_it_warns_and_works():
    # Permissions do not stop root, so the refusal is made where Numba tries a folder.
    read_only = """
import tempfile
def refuse(*args, **kwargs):
    raise PermissionError("read-only")
tempfile.TemporaryFile = refuse
"""
    printed, errors = finish(start_python(read_only + ONE_STAGE))
    assert printed == "True"
    assert "Set NUMBA_CACHE_DIR to a writable folder" in errors


X86_AVX2 = "+avx2,+avx,+fma,+sse4.2,+bmi2"


@pytest.mark.parametrize("features", ["", X86_AVX2], ids=["generic", "widest-below-avx512"])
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
        print(REGISTER_BYTES)
        """,
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES=features,
    )
    assert printed == ("32" if features else "16")
