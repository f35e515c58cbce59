"""Tuned pooling of a few channels with a given K or logits, against `reference`."""

import numpy as np
import pytest

from pacx.kernels.cupy_raw.plan import builder
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_few_channels.given import VARIANT
from tests.cupy_raw.variants import check

exhaustive = pytest.mark.exhaustive
LOGITS, GIVEN = VARIANT.samples


def call(x, source, stack, **options):
    window = stack[2 : len(x)]
    return Sample("pool", {"x": x, source: stack}, {"kernel_size": window, **options})


SAME = {"padding": "same", "normalize": True}
CASES = {
    "a denoiser": call((2, 3, 19, 35), "logits", (2, 1, 21, 21, 19, 35), **SAME),
    "logits in parts": call((1, 4, 5, 40), "logits", (1, 2, 3, 9, 5, 40), dilation=(1, 32), **SAME),
    "no softmax": call((1, 2, 9, 33), "logits", (1, 1, 3, 3, 9, 33), padding=1, border="zeros"),
    "much padding": call((2, 1, 5, 30), "kernel", (1, 1, 2, 4, 10, 37), padding=(3, 5)),
    "groups in a volume": call((1, 11, 3, 5, 9), "logits", (1, 1, 3, 3, 3, 3, 5, 9), padding=1),
    "an edge": call((1, 2, 6, 9), "kernel", (1, 1, 5, 5, 6, 9), padding=2, border="edge"),
}


def with_holes(arguments):
    """NaN at absent taps, an infinity in x, and for logits taps and an output with no weight."""
    stack = arguments.get("logits", arguments.get("kernel"))
    if "logits" in arguments:
        stack[stack < -1] = stack[..., 1, 2] = -np.inf
    if "border" not in arguments:
        stack[0, 0].reshape(-1)[0] = np.nan
    arguments["x"][0, 0].reshape(-1)[-1] = np.inf


@exhaustive
@pytest.mark.parametrize("name", CASES)
def test_as_machine_code(name):
    for edit in (None, with_holes):
        with np.errstate(invalid="ignore"):
            found = check(VARIANT, CASES[name], "float32", "machine", offset=1, edit=edit)
        assert found.variants == [VARIANT.name] * 2


@pytest.mark.parametrize("sample", [LOGITS, GIVEN], ids=["logits", "given"])
def test_what_is_not_finite_reaches_what_it_reaches_in_the_reference(sample):
    with np.errstate(invalid="ignore"):
        found = check(VARIANT, sample, sample.precisions[0], edit=with_holes).results
    assert 0 < (~np.isfinite(found["y"])).mean() < 0.1


def test_an_infinity_under_a_tap_with_no_weight_reaches_no_gradient():
    def edit(arguments):
        arguments["x"][0, 0, 0, 0], arguments["logits"][0, 0, 0, 0, 2, 2] = np.inf, -np.inf

    with np.errstate(invalid="ignore"):
        found = check(VARIANT, LOGITS, LOGITS.precisions[0], edit=edit).results
    assert np.isfinite(found["grad_logits"][..., 2, 2]).all()


def test_large_logits_keep_their_differences():
    def edit(arguments):
        arguments["logits"] += 10_000

    check(VARIANT, LOGITS, LOGITS.precisions[0], edit=edit)


@pytest.mark.parametrize("name", ["x", "logits"])
def test_a_gradient_has_the_same_bits_alone(name):
    every, alone = (check(VARIANT, LOGITS, LOGITS.precisions[0], wrt=w) for w in (None, [name]))
    np.testing.assert_equal(alone.results[f"grad_{name}"], every.results[f"grad_{name}"])


@exhaustive
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(builder, "MAX_32_BIT_SIZE", 0)
    check(VARIANT, LOGITS, "float32", "machine")
