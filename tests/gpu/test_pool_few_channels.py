"""Tuned pooling of a few channels, through CuPy."""

import pytest

from tests.cupy_raw.test_pool_few_channels import LAYERS, check_layer

USUAL = ("learned sigmas", "a mask in a volume")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in USUAL else pytest.mark.exhaustive) for n in LAYERS]
)
def test_a_layer_is_right_whole_and_in_an_offset_view(name):
    check_layer(name, "virtual")
