"""The tuned adapt stage, depthwise convolution and pooling, through CuPy."""

import pytest

from tests.cupy_raw import test_depthwise as depthwise
from tests.cupy_raw import test_pool_large_cells as large_cells
from tests.cupy_raw import test_pool_many_channels as many_channels
from tests.cupy_raw import test_pool_wide_windows as wide_windows
from tests.cupy_raw import test_tuned_guide as guide
from tests.cupy_raw.variants import check


def case(tests, name, precision, usual=False):
    marks = () if usual else pytest.mark.exhaustive
    return pytest.param(tests, name, precision, marks=marks, id=f"{name}-{precision}")


@pytest.mark.parametrize(
    ("tests", "name", "precision"),
    [
        case(many_channels, "ragged vectors", "bfloat16", usual=True),
        case(many_channels, "ragged vectors", "float32"),
        case(many_channels, "ragged rows", "float16"),
        case(many_channels, "ragged rows", "float32"),
        case(many_channels, "heads and an even window", "bfloat16"),
        case(large_cells, "a ragged ratio", "bfloat16", usual=True),
        case(large_cells, "a ragged ratio", "float32"),
        case(large_cells, "a ratio of 14", "float16"),
    ],
)
def test_pooling_is_right_on_ragged_sizes_and_offset_views(tests, name, precision):
    sample, where = tests.CASES[name]
    check(tests.VARIANT, sample, precision, "virtual", **where)


@pytest.mark.exhaustive
@pytest.mark.ampere
@pytest.mark.parametrize(("shape", "options", "where"), guide.CASES[1:4])
def test_the_adapt_stage_is_right_dilated_and_transposed(shape, options, where):
    guide.check_stage(shape, options, rig="virtual", **where)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tests", "kind"),
    [
        *[(depthwise, kind) for kind in ("a small map", "groups of 2 to 3", "transposed")],
        *[(many_channels, kind) for kind in ("dilated attention", "a mask and an edge")],
    ],
)
def test_small_groups_borders_and_masks_are_right(tests, kind):
    check(tests.VARIANT, *tests.KINDS[kind], "virtual")


@pytest.mark.exhaustive
@pytest.mark.ampere
@pytest.mark.parametrize("kind", ["attention", "a reflected border and a weight"])
def test_wide_windows_read_their_borders(kind):
    sample, precision, _ = wide_windows.KINDS[kind]
    check(wide_windows.VARIANT, sample, precision, "virtual")
