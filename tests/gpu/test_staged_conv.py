"""The staged convolutions, through CuPy."""

import pytest

from tests.cupy_raw.test_staged_conv import check_layer, usual


@pytest.mark.parametrize("name", usual("dilated, with K given"))
def test_a_layer_is_right_in_an_offset_view(name):
    check_layer(name, "virtual", offset=1)


@pytest.mark.parametrize("name", usual("transposed")[:3])
def test_a_layer_is_right_where_it_is_aligned(name):
    check_layer(name, "virtual")
