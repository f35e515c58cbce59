"""cupy_raw's launcher, and its kernels for windows of cells as PTX."""

import cupy
import pytest

import pacx
from pacx.kernels.cupy_raw.pool_tiled_cells.plan import VARIANT
from pacx.kernels.cupy_raw.run import launcher
from tests import virtual_gpu
from tests.cupy_raw.test_cells import drawn, with_holes
from tests.cupy_raw.variants import check, ragged


def tiny_call():
    x, guide, weight = (cupy.ones(s, "float32") for s in [(1, 4, 8, 8), (1, 3, 8, 8), (4, 4, 3, 3)])
    return lambda: pacx.conv(x, guide, weight, padding=1, backend="cupy_raw")


@pytest.mark.virtual
def test_a_warm_call_allocates_its_result_and_one_scratch_array_and_only_launches():
    call = tiny_call()
    call()
    with cupy.cuda.using_allocator(None), virtual_gpu.trace() as calls:
        result = call()
    kinds = [each.kind for each in calls]
    assert kinds[:2] == ["allocate"] * 2
    assert set(kinds[2 : 2 + kinds.count("launch")]) == {"launch"}
    assert (kinds.count("allocate"), int(result[0, 0, 4, 4])) == (2, 36)
    assert kinds.count("launch") <= 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cupy_13_names_a_stream_its_own_way(monkeypatch):
    stream = cupy.cuda.Stream(non_blocking=True)
    monkeypatch.setattr(cupy.cuda, "Stream", object)
    assert launcher.cupy_stream.__wrapped__(stream.ptr).ptr == stream.ptr


def test_a_call_leaves_the_stream_that_was_chosen_by_use():
    call, stream = tiny_call(), cupy.cuda.Stream()
    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        call()
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        before.use()


@pytest.mark.ampere
def test_a_kernel_is_opted_into_the_shared_memory_that_it_needs():
    found = check(VARIANT, ragged(VARIANT.samples[1], (0, 1)), "bfloat16", "virtual")
    assert max(launch.shared_bytes for launch in found.schedules[1].launches) > 48 * 1024


@pytest.mark.exhaustive
@pytest.mark.parametrize("sample", VARIANT.samples, ids=lambda sample: " ".join(sample.shapes))
def test_windows_of_cells_on_ragged_sizes_and_offset_views(sample):
    check(VARIANT, ragged(sample, (1, 3)), sample.precisions[0], "virtual", offset=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_the_general_path_reads_nothing_unwritten(seed):
    sample, elements = drawn(seed)
    options = {"edit": with_holes, "tuned": False, "band_elements": elements}
    check(None, sample, "float64", "virtual", **options)
