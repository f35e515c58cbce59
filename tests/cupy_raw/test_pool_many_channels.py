"""Tuned pooling of many channels, beyond what holds for every variant."""

from itertools import product

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from pacx.kernels.cupy_raw.plan import builder
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_many_channels.plan import VARIANT
from tests.cupy_raw.variants import check

exhaustive = pytest.mark.exhaustive


def guided(shape, guides, window, last=False, guide_batch=None, **options):
    shapes = {"x": shape, "guide": (guide_batch or shape[0], guides, *shape[2:])}
    options = {"kernel_size": window, "padding": "same", "normalize": True, **options}
    return Sample("pool", shapes, options, channels_last=last)


def given(shape, heads, window, padding, last=False):
    size = np.add(shape[2:], 2 * np.array(padding)) - window + 1
    shapes = {"x": shape, "kernel": (1, heads, *window, *size.tolist())}
    return Sample("pool", shapes, {"kernel_size": window, "padding": padding}, channels_last=last)


LEARNED = pacx.Gaussian(np.array([0.7, 1.0, 2.0]), np.array(2.0))
CASES = {
    "aligned rows": (guided((1, 72, 18, 56), 9, 7), {}),
    "aligned vectors": (guided((1, 40, 17, 50), 12, 7, last=True), {}),
    "ragged rows": (guided((2, 17, 5, 35), 3, 5, guide_batch=1, affinity=LEARNED), {}),
    "ragged vectors": (guided((1, 19, 18, 7), 5, 3, last=True, normalize=False), {"offset": 1}),
    "shared out": (guided((1, 136, 4, 8), 1, 3, padding=(0, 1)), {"capability": 80}),
    "the smallest card": (guided((1, 24, 10, 16), 8, 9), {"capability": 86}),
    "the largest window": (guided((1, 24, 17, 9), 4, 9, last=True), {}),
    "heads and an even window": (given((2, 24, 6, 37), 2, (2, 4), (1, 3), last=True), {}),
    "no padding": (given((1, 8, 9, 16), 1, (5, 9), (0, 0)), {}),
}


@exhaustive
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize("case", CASES)
def test_the_machine_code_matches_the_reference(case, precision):
    sample, where = CASES[case]
    assert check(VARIANT, sample, precision, "machine", **where).variants == [VARIANT.name] * 2


def with_arrays(sample, **shapes):
    return sample._replace(shapes={**sample.shapes, **shapes})


def attention(shape, window, last=False, scale=0.5, **options):
    affinity = pacx.DotProduct(scale, np.array([2.0, 3.0]), heads=2)
    sample = guided(shape, 8, window, last, affinity=affinity, **{"border": "shift", **options})
    return with_arrays(sample, center=sample.shapes["guide"])


def masked(sample):
    sample = with_arrays(sample, mask=(1, 1, *sample.shapes["x"][2:]))
    return sample._replace(options={**sample.options, "return_mask": True})


PRODUCT = pacx.DotProduct(np.array(0.5), 3.0)
KINDS = {
    "attention": (attention((1, 32, 18, 56), 5, scale=np.array([0.5, -0.3])), "float16"),
    "dilated attention": (attention((2, 16, 11, 14), 3, True, dilation=(3, 2)), "float32"),
    "reflected products": (
        guided((1, 9, 6, 72), 3, (3, 5), border="reflect", affinity=PRODUCT),
        "float32",
    ),
    "zeros and a weight": (
        with_arrays(guided((1, 8, 5, 8), 3, 3, border="zeros", affinity=LEARNED), weight=(3, 3)),
        "float16",
    ),
    "a mask and an edge": (masked(guided((2, 16, 9, 20), 4, 3, True, border="edge")), "float16"),
    "far apart": (guided((1, 9, 30, 70), 2, 3, True, dilation=(4, 33)), "float16"),
    "a given K, shifted": (
        Sample(
            "pool",
            {"x": (1, 8, 9, 12), "kernel": (1, 1, 3, 4, 9, 12)},
            {"kernel_size": (3, 4), "dilation": 2, "padding": (2, 3), "border": "shift"},
        ),
        "float32",
    ),
}


@exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_call_keeps_a_nan_where_the_reference_does(kind):
    def edit(arguments):
        arguments["x"][0, 1, -1, -1] = np.nan

    assert check(VARIANT, *KINDS[kind]).variants == [VARIANT.name] * 2
    check(VARIANT, *KINDS[kind], edit=edit)


@exhaustive
def test_what_lies_under_a_zero_mask_is_ignored():
    def edit(arguments):
        arguments["x"][..., arguments["mask"][0, 0] == 0] = np.nan
        arguments["mask"][..., :3, :3] = 0

    results = check(VARIANT, *KINDS["a mask and an edge"], edit=edit).results
    assert np.isfinite(results["y"]).all()
    assert not results["output_mask"].all()


@pytest.mark.parametrize("name", ["x", "guide"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("last", [False, pytest.param(True, marks=exhaustive)])
def test_the_bands_zeros_spread_nothing(last, value, name):
    def edit(arguments):
        arguments[name][0, 1, 4, 31] = arguments[name][0, -1, 0, 0] = value

    sample = VARIANT.samples[0]._replace(channels_last=last)
    checked = check(VARIANT, sample, "bfloat16", edit=edit)
    assert 0 < np.mean(~np.isfinite(checked.results["y"])) < 0.05


def test_float32_keeps_a_nan_in_its_windows():
    def edit(arguments):
        arguments["x"][0, 1, 4, 31] = arguments["guide"][0, -1, 0, 0] = np.nan

    check(VARIANT, VARIANT.samples[0], "float32", edit=edit)


def test_a_spread_nan_is_caught():
    def edit(arguments):
        arguments["x"][0, 1, 4, 31] = np.nan

    fault = ("if (not_finite & 0x7fff7fff)", "if (false)")
    with pytest.raises(AssertionError, match="y is inf off"):
        check(VARIANT, VARIANT.samples[0], "bfloat16", edit=edit, wrt=(), fault=fault)


def test_a_late_wait_is_caught():
    fault = ("wait_copies<LENGTH - 2>", "wait_copies<LENGTH - 1>")
    with pytest.raises(AssertionError, match="y is inf off"):
        check(VARIANT, VARIANT.samples[0], "bfloat16", wrt=(), fault=fault)


@pytest.mark.parametrize("name", ["x", "guide"])
def test_a_gradient_has_the_same_bits_alone(name):
    every, alone = (check(VARIANT, VARIANT.samples[0], "bfloat16", wrt=w) for w in (None, [name]))
    np.testing.assert_equal(alone.results[f"grad_{name}"], every.results[f"grad_{name}"])


def planned(sample, precision, capability):
    arguments = {"guide": None, **sample.options}
    arguments |= {name: shaped(*shape) for name, shape in sample.shapes.items()}
    steps = plan_call(
        pacx.pool, arguments, precision, capability, channels_last=sample.channels_last
    )
    return [step.plan for step in steps]


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_window_fits_every_card(capability):
    for window, precision, channels, last in product(
        (3, 5, 7, 9), ("float16", "float32"), (64, 65), (False, True)
    ):
        plans = planned(guided((1, channels, 40, 40), 33, window, last), precision, capability)
        assert [plan.variant for plan in plans] == [VARIANT.name] * 2


@pytest.mark.parametrize("last", [False, True])
def test_all_sizes_of_wide_pictures_share_two_variants(last):
    variants = set()
    for batch, size in product((1, 3), [(9, 56), (33, 60), (100, 127), (448, 448), (1080, 1922)]):
        plans = planned(guided((batch, 128, *size), 8, 7, last), "bfloat16", 90)
        variants.add(tuple(launch.kernel for plan in plans for launch in plan.launches))
    assert len(variants) == (1 if last else 2)


@exhaustive
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(builder, "MAX_32_BIT_SIZE", 0)
    forward, _ = check(VARIANT, VARIANT.samples[0], "bfloat16", "machine").schedules
    assert ("Index", "int64") in forward.launches[0].kernel.types
