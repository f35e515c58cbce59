"""What the planner asks of any variant: one writer for each result, and bounded scratch."""

from itertools import product

import pytest

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from pacx.kernels.cupy_raw.general import plan as general
from pacx.kernels.cupy_raw.plan import choice
from pacx.kernels.cupy_raw.plan.arguments import pointer
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES
from pacx.kernels.cupy_raw.plan.variant import Sample, Variant
from tests.cupy_raw.variants import check, ragged

MB = 10**6
SMALL = Sample("pool", {"x": (1, 2, 3, 5), "guide": (1, 2, 3, 5)}, {"kernel_size": 3})


def planned(sample, precision="float32", **options):
    arrays = {name: shaped(*shape) for name, shape in sample.shapes.items()}
    arguments = {"guide": None, **arrays, **sample.options}
    return plan_call(getattr(pacx, sample.function), arguments, precision, 90, **options)


def scratch_bytes(step):
    return sum(step.plan.scratch.values())


def array_bytes(step):
    return sum(shaped(*a.shape).size * ITEM_BYTES[a.dtype] for a in step.buffers.values())


def careless(fault):
    """The general path's plan of fused stages, with a fault."""

    def plan(builder):
        arrays = builder.arrays
        fault(builder)
        general.plan(builder)
        builder.arrays = arrays

    def needs(builder):
        yield builder.stage.kind == "fused", "a guide"

    return Variant("careless", ("pool",), needs, plan, ())


def blind_to(result):
    def fault(builder):
        builder.arrays = {name: array for name, array in builder.arrays.items() if name != result}

    return fault


def writing_twice(builder):
    if builder.is_forward:
        builder.launch("put_numbers", 1, [pointer(builder.arrays["y"])])


@pytest.mark.parametrize(
    ("fault", "takes", "reason"),
    [
        (blind_to("output_mask"), ["general", "careless"], "no launch writes output_mask"),
        (blind_to("grad_guide"), ["careless", "general"], "no launch writes grad_guide"),
        (writing_twice, ["general", "careless"], "pool and put_numbers all write y"),
        (
            lambda b: b.scratch("K", (2**28,)),
            ["general"] * 2,
            "it needs more than 512 MiB of scratch",
        ),
    ],
)
def test_a_variant_whose_plan_breaks_a_rule_is_passed_over(monkeypatch, fault, takes, reason):
    monkeypatch.setattr(choice, "VARIANTS", [careless(fault)])
    sample = SMALL._replace(options={"kernel_size": 3, "normalize": True, "return_mask": True})
    checked = check(None, sample, "float32")
    assert checked.variants == takes
    declined = checked.schedules[takes.index("general")]
    assert declined.reasons == (f"careless cannot make and apply K: {reason}",)


def test_no_schedule_leaves_out_a_result(monkeypatch):
    monkeypatch.setattr(general, "plan", lambda builder: None)
    with pytest.raises(RuntimeError, match="no launch writes y"):
        planned(SMALL, tuned=False)


CONV = {"x": (2, 16, 20, 40), "guide": (2, 3, 20, 40), "weight": (16, 16, 3, 3)}


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"mask": (2, 1, 20, 40)}, {"return_mask": True}),
        ({}, {"affinity": pacx.InversePower(1.0, 1.0)}),
        ({}, {"affinity": pacx.Gaussian(smoothing=[[1 / 9] * 3] * 3)}),
        ({"logits": (1, 1, 3, 3, 20, 40)}, {"normalize": True}),
    ],
    ids=["mask", "inverse power", "smoothing", "logits"],
)
def test_a_convolution_applies_any_k_with_the_tuned_kernel(shapes, options):
    sample = Sample("conv", CONV | shapes, {"padding": "same", **options})
    for schedule in check(None, sample, "bfloat16").schedules:
        names = {launch.kernel.name for launch in schedule.launches}
        assert names & {"staged_conv", "staged_conv_grad_input"}
        assert names.isdisjoint({"conv", "conv_grad_input", "conv_grad_weight"})


@pytest.mark.parametrize("shared", [(), ("guide",)])
def test_tuned_kernels_take_a_stored_k_in_runs_of_items(shared):
    shapes = {n: (1 if n in shared else 5, *s[1:]) for n, s in CONV.items() if n != "weight"}
    shapes |= {"weight": CONV["weight"], "bias": (16,), "logits": (5, 1, 3, 3, 22, 42)}
    sample = Sample("conv", shapes, {"padding": 2})  # too much for a tuned guide stage
    for schedule in check(None, sample, "bfloat16", band_elements=2 * 9 * 22 * 42).schedules:
        assert "staged_conv" in schedule.variant.split("+")
        assert schedule.scratch["scratch stored K"] == 2 * 9 * 22 * 42 * 4


@pytest.mark.parametrize("guides", [3, 8, 16])
def test_backward_of_eight_channels_at_4k_stores_only_bands_of_k(guides):
    shapes = {"x": (1, 8, 2160, 3840), "guide": (1, guides, 2160, 3840)}
    options = {"kernel_size": 9, "padding": "same", "normalize": True}
    forward, backward = planned(Sample("pool", shapes, options))
    assert forward.plan.variant != "general"
    assert scratch_bytes(forward) == 0
    assert scratch_bytes(backward) <= 500 * MB


def enlarged(sample, window, batch):
    """With pictures of some millions of pixels, and a window of this size if the sample has one."""
    shapes, lead = sample.shapes, sample.shapes.get("x") or sample.shapes["guide"]
    rank, ratio = len(lead) - 2, max(max(shape[-1] for shape in shapes.values()) // lead[-1], 1)
    shapes = (sample := ragged(sample, [{1: 2**22, 2: 2000, 3: 160}[rank] // ratio] * rank)).shapes
    shapes = {n: (batch, *s[1:]) if n not in ("weight", "bias") else s for n, s in shapes.items()}
    is_free = sample.options.get("padding") == "same" or "size" in sample.options
    if is_free and shapes.keys().isdisjoint(("kernel", "logits")):
        if "weight" in shapes:
            shapes["weight"] = (*shapes["weight"][:-rank], *[window] * rank)
        if "kernel_size" in sample.options:
            sample = sample._replace(options={**sample.options, "kernel_size": window})
    return sample._replace(shapes=shapes)


@pytest.mark.parametrize("variant", choice.VARIANTS, ids=lambda variant: variant.name)
def test_scratch_stays_within_512_mib_and_the_size_of_the_calls_arrays(variant):
    takers = set()
    for sample, window, batch in product(variant.samples, (3, 9), (1, 4)):
        for step in planned(enlarged(sample, window, batch), sample.precisions[0]):
            takers.update(step.plan.variant.split("+"))
            assert scratch_bytes(step) <= 2**29 + array_bytes(step), (sample, window, batch)
    assert variant.name in takers


SHARED_K = {
    "conv": ("conv", {"x": (5, 3, 6, 7), "weight": (2, 3, 3, 3)}, {"padding": 1}),
    "pool": ("pool", {"x": (5, 3, 6, 7), "weight": (3, 3)}, {"kernel_size": 3, "padding": 1}),
    "cells": ("pool", {"x": (5, 3, 3, 4)}, {"kernel_size": 3, "size": (6, 7)}),
}


@pytest.mark.parametrize("name", SHARED_K)
def test_a_k_that_the_batch_shares_gets_its_gradient_a_few_items_at_a_time(name):
    function, shapes, options = SHARED_K[name]
    sample = Sample(function, {**shapes, "kernel": (1, 1, 3, 3, 6, 7)}, options)
    _, backward = check(None, sample, "float32", band_elements=2 * 9 * 6 * 7).schedules
    assert backward.scratch["scratch terms of grad_kernel"] == 2 * 9 * 6 * 7 * 4


def test_a_variant_does_not_store_a_shared_ks_gradient_for_a_whole_large_batch():
    shapes = {"x": (32, 8, 512, 512), "kernel": (1, 1, 9, 9, 512, 512)}
    _, backward = planned(Sample("pool", shapes, {"kernel_size": 9, "padding": 4}))
    assert scratch_bytes(backward) <= 300 * MB
