"""Every backend against `reference`, forward and backward, on generated calls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pacx
from tests.strategies import LAYOUTS, calls

PICTURES = ("guide", "x", "kernel", "center")


def may_be_all_far(arguments):
    """Whether a window can lack a tap that counts and equals its center."""
    is_product = isinstance(arguments["affinity"], pacx.DotProduct)
    return is_product or not arguments.keys().isdisjoint(("mask", "center", "logits"))


@pytest.mark.parametrize("windows", [False, True])
@given(data=st.data())
def test_any_call_matches_the_reference(target, windows, data):
    function, arguments = data.draw(calls(windows=windows))
    target.compare(function, **arguments)


@given(
    calls(
        dtypes=("float16", "float32", "float64"), layouts=LAYOUTS, largest=(20, 5, 2), windows=None
    )
)
def test_any_dtype_and_strides_match_the_reference(target, call):
    function, arguments = call
    before = {name: a.copy() for name, a in arguments.items() if isinstance(a, np.ndarray)}
    target.compare(function, **arguments)
    for name, array in before.items():
        np.testing.assert_array_equal(arguments[name], array)


@given(
    calls(largest=(20, 5, 2), windows=None), st.sampled_from([np.nan, np.inf, -np.inf]), st.data()
)
def test_nan_and_infinity_reach_what_they_reach_in_the_reference(target, call, junk, data):
    function, arguments = call
    pictures = [name for name in PICTURES if arguments.get(name) is not None]
    name = data.draw(st.sampled_from(pictures))
    if name in ("guide", "center") and arguments["normalize"] and may_be_all_far(arguments):
        junk = np.nan  # if only infinitely far taps count, a gradient is infinity times rounding
    picture = arguments[name]
    picture.flat[data.draw(st.integers(0, picture.size - 1))] = junk
    target.compare(function, **arguments)


@given(calls(largest=(20, 5, 2), windows=None), st.data())
def test_a_gradient_has_the_same_bits_alone_as_among_the_others(target, call, data):
    function, arguments = call
    result, pullback = target.vjp(function, **arguments)
    y = result[0] if arguments.get("return_mask") else result
    grad_y = np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype)
    everything = pullback(grad_y)
    name = data.draw(st.sampled_from(sorted(everything)))
    alone = target.vjp(function, **arguments, wrt=(name,))[1](grad_y)
    assert list(alone) == [name]
    np.testing.assert_array_equal(alone[name], everything[name])
