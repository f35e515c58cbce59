"""Convolutions in small groups, and pooling in wide or strided windows, against `reference`."""

from itertools import product

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from pacx.kernels.cupy_raw.depthwise.plan import VARIANT
from pacx.kernels.cupy_raw.plan import builder
from pacx.kernels.cupy_raw.plan.variant import Sample
from tests.cupy_raw.test_pool_many_channels import attention, guided, masked, with_arrays
from tests.cupy_raw.variants import check

exhaustive = pytest.mark.exhaustive


def grouped(shape, groups, outputs, window, last=False, **options):
    sample = guided(shape, 3, window, last, groups=groups, **options)
    del sample.options["kernel_size"]
    weight = (outputs, shape[1] // groups, *np.broadcast_to(window, len(shape) - 2).tolist())
    return with_arrays(sample, weight=weight, bias=(outputs,))._replace(function="conv")


def drawn(seed):
    """A call with a given K, of any rank, operator, geometry, groups and layout."""
    rng = np.random.default_rng(seed)
    rank, is_conv, is_transposed = (2, 2, 1, 3)[seed % 4], seed % 3 > 0, rng.random() < 0.3
    window = rng.integers(1, (4, 8, 8)[-rank:])
    window[rng.integers(-min(rank, 2), 0)] += 9 * (rank == 1 or not is_conv)
    stride = rng.choice([1, 1, 2, 2, 3], rank)
    dilation = np.where(stride == 1, rng.choice([1, 1, 2, 9], rank), 1)
    reach = (window - 1) * dilation
    padding = rng.integers(reach // 3, reach // 2 + 1 + 3 * (not is_transposed))
    size = np.maximum(reach - 2 * padding, 0) + rng.integers(1, (4, 20, 40)[-rank:])
    size[-1] += -size[-1] % rng.choice([1, 4])
    output = (size + 2 * padding - reach - 1) // stride + 1
    if is_transposed:
        output = (size - 1) * stride - 2 * padding + reach + 1
    batch, heads, groups = rng.integers(1, 4), rng.integers(1, 3), rng.choice([8, 13, 24])
    sources, owns = [(1, 1), (1, 1), (1, 2), (3, 2)][rng.integers(4) * is_conv]
    shapes = {
        "x": (batch, heads * groups * sources, *size),
        "kernel": (rng.choice([1, batch]), heads, *window, *output),
    }
    options = dict(stride=stride.tolist(), dilation=dilation.tolist(), padding=padding.tolist())
    if is_conv:
        rows, columns = (sources, owns) if is_transposed else (owns, sources)
        shapes["weight"] = (heads * groups * rows, columns, *window)
        shapes["bias"] = (heads * groups * owns,)
        options["groups"] = int(heads * groups)
    else:
        shapes |= {"weight": window} if rng.random() < 0.3 else {}
        options["kernel_size"] = window.tolist()
    shapes = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
    function = ("conv" if is_conv else "pool") + "_transpose" * is_transposed
    return Sample(function, shapes, options, (), rng.random() < 0.5)


@exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_any_geometry_groups_and_layout(seed):
    precision = ("float32", "bfloat16", "float32", "float16", "float32")[seed % 5]
    where = {"offset": int(seed % 7 == 6), "capability": (90, 86, 75)[seed // 2 % 3]}
    assert check(VARIANT, drawn(seed), precision, **where).variants == [VARIANT.name] * 2


INVERSE = pacx.InversePower(np.array(0.5), np.array(-1.0))
UPSAMPLING = Sample(
    "conv_transpose",
    {"x": (2, 6, 5, 9), "guide": (2, 2, 10, 18), "weight": (6, 1, 3, 3), "bias": (6,)},
    {"stride": 2, "padding": 1, "output_padding": 1, "groups": 6, "normalize": True},
)
KINDS = {
    "ConvNeXt": (grouped((2, 12, 19, 52), 12, 12, 7, normalize=False), "float32"),
    "a small map": (grouped((2, 136, 7, 7), 136, 136, (3, 5), last=True), "bfloat16"),
    "a wide window": (grouped((1, 3, 9, 20), 3, 3, (19, 15), normalize=False), "float32"),
    "groups of 2 to 3": (
        grouped((1, 12, 14, 14), 6, 18, 3, border="edge", affinity=INVERSE),
        "float32",
    ),
    "a stride and a mask": (masked(grouped((2, 8, 9, 20), 8, 8, 3, True, stride=2)), "float16"),
    "a masked signal": (masked(grouped((3, 8, 45), 8, 8, 15)), "float32"),
    "a stride and a border": (
        Sample(
            "pool",
            {"x": (1, 8, 9, 12), "kernel": (1, 1, 5, 3, 5, 6)},
            {"kernel_size": (5, 3), "stride": 2, "padding": "same", "border": "reflect"},
        ),
        "float32",
    ),
    "transposed": (UPSAMPLING, "float32"),
    "attention": (
        attention((1, 16, 13, 24), (11, 11), scale=np.array(0.4), dilation=(1, 2)),
        "float32",
    ),
}


@exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_call_keeps_a_nan_where_the_reference_does(kind):
    def edit(arguments):
        arguments["x"][0, 1].flat[-1] = np.nan

    for variants in check(VARIANT, *KINDS[kind]).variants:
        assert VARIANT.name in variants.split("+")
    check(VARIANT, *KINDS[kind], edit=edit)


@exhaustive
def test_a_k_too_large_to_store_is_applied_in_bands():
    sample = grouped((1, 8, 12, 8), 8, 8, 3, True, stride=2)
    for schedule in check(VARIANT, sample, "bfloat16", band_elements=9 * 3 * 4).schedules:
        assert [launch.kernel.name for launch in schedule.launches].count("depthwise") == 2


@exhaustive
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_k_holds_at_absent_taps_is_ignored(value):
    def edit(arguments):
        kernel = arguments["kernel"][0, 0]
        kernel[0, :, 0] = kernel[:, 0, :, 0] = kernel[:, 2, :, -1] = value

    shapes = {"x": (1, 8, 5, 9), "kernel": (1, 1, 3, 3, 3, 5)}
    sample = Sample("pool", shapes, {"kernel_size": 3, "stride": 2, "padding": 1})
    found = check(VARIANT, sample, "float32", edit=edit).results
    assert all(np.isfinite(result).all() for result in found.values())


@exhaustive
def test_a_gradient_has_the_same_bits_alone():
    every, alone = (check(VARIANT, *KINDS["ConvNeXt"], wrt=wrt) for wrt in (None, ["guide"]))
    np.testing.assert_equal(alone.results["grad_guide"], every.results["grad_guide"])


@exhaustive
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(builder, "MAX_32_BIT_SIZE", 0)
    check(VARIANT, VARIANT.samples[1], "float32", "machine")


def variants(function, arguments, capability, last):
    steps = plan_call(function, arguments, "float16", capability, channels_last=last)
    return [step.plan.variant.split("+") for step in steps]


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_wide_and_strided_windows_fit_every_card(capability):
    for (window, stride), last in product([(13, 1), (31, 1), (5, 2), (7, 4)], (False, True)):
        arrays = {"x": shaped(2, 64, 56, 56), "guide": shaped(2, 8, 56, 56)}
        arguments = {**arrays, "weight": shaped(64, 1, window, window), "groups": 64}
        arguments |= {"stride": stride, "padding": "same"}
        assert all(
            VARIANT.name in each for each in variants(pacx.conv, arguments, capability, last)
        )
        arguments = {"center": arrays["x"], "guide": arrays["x"], "kernel_size": max(window, 11)}
        arguments |= {"dilation": 2, "padding": "same"}
        steps = variants(pacx.correlate, arguments, capability, last)
        assert {name for step in steps for name in step} <= {VARIANT.name, "pool_wide_windows"}
