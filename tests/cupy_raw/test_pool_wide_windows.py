"""Half-precision pooling in wide windows, on tensor cores."""

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from pacx.kernels.cupy_raw.plan import builder
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_wide_windows.plan import VARIANT
from pacx.testing import assert_matches_reference
from tests.cupy_raw.host.runner import HostBackend, installed
from tests.cupy_raw.variants import check
from tests.helpers import noise

exhaustive = pytest.mark.exhaustive


def given(shape, window, dilation=(1, 1), padding=None, heads=1, last=False):
    spans = (np.array(window) - 1) * dilation
    padding = spans // 2 if padding is None else np.array(padding)
    output = (shape[2:] + 2 * padding - spans).tolist()
    shapes = {"x": shape, "kernel": (shape[0], heads, *window, *output)}
    options = {"kernel_size": window, "dilation": dilation, "padding": padding.tolist()}
    return Sample("pool", shapes, options, channels_last=last)


def guided(window, shapes=(), **options):
    shapes = {"x": (2, 32, 12, 36), "guide": (2, 2, 12, 36), **dict(shapes)}
    return Sample("pool", shapes, {"kernel_size": window, "padding": "same", **options})


ATTENTION = {"affinity": pacx.DotProduct(0.5, heads=2), "normalize": True}
# Each with its dtype, and where its arrays lie or the card.
KINDS = {
    "attention": (
        guided(11, {"center": (2, 2, 12, 36)}, border="shift", **ATTENTION),
        "float16",
        {},
    ),
    "a reflected border and a weight": (
        guided(11, {"weight": (11, 11)}, border="reflect", **ATTENTION)._replace(
            channels_last=True
        ),
        "float16",
        {},
    ),
    "a border of zeros": (
        guided((9, 13), {"guide": (2, 17, 12, 36), "weight": (9, 13)}, border="zeros"),
        "bfloat16",
        {},
    ),
    "heads, channels last": (given((2, 32, 11, 35), (11, 11), heads=2, last=True), "float16", {}),
    "odd sizes": (given((1, 19, 19, 21), (11, 11), (2, 3)), "bfloat16", {}),
    "several shares": (given((1, 136, 3, 40), (5, 21), (1, 2)), "float16", {"capability": 86}),
    "an even window, little padding": (
        given((1, 16, 14, 20), (10, 12), (1, 1), (0, 3)),
        "float16",
        {},
    ),
    "much padding, offset": (
        given((1, 20, 2, 4), (21, 5), (1, 16), (20, 64), last=True),
        "bfloat16",
        {"offset": 1},
    ),
}


@exhaustive
@pytest.mark.parametrize("value", [1.0, np.nan, np.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_right_and_keeps_what_is_not_finite_in_its_windows(kind, value):
    def edit(arguments):
        arguments["x"][0, 1].flat[-1] = value

    sample, precision, where = KINDS[kind]
    assert check(VARIANT, sample, precision, edit=edit, **where).variants == [VARIANT.name] * 2


def test_what_k_holds_at_absent_taps_is_ignored_and_a_nan_elsewhere_stays_local():
    def edit(arguments):
        kernel = arguments["kernel"][0, 0]
        kernel[0, :, 0] = kernel[:, -1, :, -1] = kernel[4, 6, 2, 3] = np.nan

    found = check(VARIANT, VARIANT.samples[0], "bfloat16", edit=edit).results
    assert [np.isnan(found[name]).sum() for name in ("y", "grad_x", "grad_kernel")] == [56, 56, 0]


@exhaustive
def test_a_scaled_cost_volume():
    center, guide = noise((2, 16, 5, 12), (2, 16, 5, 12), dtype=np.float16)
    with installed(backend := HostBackend()) as name:
        options = {"padding": "same", "scale": 0.25, "backend": name}
        assert_matches_reference(pacx.correlate, center, guide, 11, **options)
    assert {kernel.name for kernel in backend.kernels_run} == {VARIANT.name, f"{VARIANT.name}_grad"}


@exhaustive
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(builder, "MAX_32_BIT_SIZE", 0)
    check(VARIANT, VARIANT.samples[0], "bfloat16", "machine")


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
@pytest.mark.parametrize("last", [False, True])
def test_flownetcs_cost_volume_fits_every_card_from_sm_80(capability, last):
    arguments = dict.fromkeys(("center", "guide"), shaped(4, 256, 48, 64))
    arguments |= {"kernel_size": 21, "dilation": 2, "padding": "same"}
    steps = plan_call(pacx.correlate, arguments, "bfloat16", capability, channels_last=last)
    assert [step.plan.variant for step in steps] == [VARIANT.name] * 2
