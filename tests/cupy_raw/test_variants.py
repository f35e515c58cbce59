"""What holds for every tuned variant, by way of its samples."""

import logging
import re
from functools import partial
from itertools import product

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import compile_kernel, plan_call
from pacx.kernels.cupy_raw.general import plan as general
from pacx.kernels.cupy_raw.plan import choice
from pacx.kernels.cupy_raw.plan.variant import Sample, Variant
from pacx.kernels.cupy_raw.run import source
from tests.cupy_raw.cases import KERNELS, declared
from tests.cupy_raw.host.runner import HostBackend, installed
from tests.cupy_raw.variants import check, ragged

# What a block can opt into, from the table of compute capabilities in CUDA's programming guide.
SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# These need no later instruction.
ON_SM_75 = {
    "adapt_tiled",
    "depthwise",
    "general",
    "pool_few_channels",
    "pool_given_taps",
    "pool_many_channels",
    "pool_tiled_cells",
    "staged_conv",
}
SMALL = Sample("pool", {"x": (1, 2, 3, 5), "guide": (1, 2, 3, 5)}, {"kernel_size": 3})


def every_sample():
    """The first precision of each stands for the rest."""
    for variant in choice.VARIANTS:
        for number, sample in enumerate(variant.samples):
            for precision in sample.precisions:
                marks = () if precision == sample.precisions[0] else pytest.mark.exhaustive
                name = f"{variant.name}-{number}-{precision}"
                yield pytest.param(variant, sample, precision, marks=marks, id=name)


def check_in_both_orders(variant, sample, precision, **host):
    """A last sample that is channels-last also has results that are not aligned. Those leave by
    other threads than the inputs came by."""
    for result_offset in range(1 + (sample.channels_last and sample is variant.samples[-1])):
        run = partial(check, variant, sample, precision, result_offset=result_offset, **host)
        first = run()
        np.testing.assert_equal(first.results, run(backwards=True).results)
    return first


@pytest.mark.parametrize(("variant", "sample", "precision"), list(every_sample()))
def test_a_sample_reaches_its_variant_and_any_block_order_gives_its_bits(
    variant, sample, precision
):
    first = check_in_both_orders(variant, sample, precision)
    for kernel in {launch.kernel for schedule in first.schedules for launch in schedule.launches}:
        used = set(re.findall(r"\w+", source.text(kernel.name)))
        assert used.intersection(dict(kernel.constants)) <= declared(kernel.name)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("variant", "sample", "precision"), list(every_sample()))
def test_ragged_sizes_and_offset_views_are_right_whatever_serves_them(variant, sample, precision):
    rank = len(sample.shapes.get("x", sample.shapes.get("guide"))) - 2
    check(None, ragged(sample, (1, 3, 5)[-rank:]), precision)
    check(None, sample, precision, offset=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("variant", "sample", "precision"), list(every_sample()))
def test_a_sample_is_right_as_machine_code(variant, sample, precision):
    check(variant, sample, precision, "machine")


def schedules(sample, precision, architecture):
    function, options = getattr(pacx, sample.function), {"channels_last": sample.channels_last}
    planned = plan_call(function, sample.arguments(), precision, architecture, **options)
    return [each.plan for each in planned]


@pytest.mark.parametrize("variant", choice.VARIANTS, ids=lambda variant: variant.name)
def test_each_card_gets_what_fits_it(variant):
    for sample, (architecture, kilobytes) in product(variant.samples, SHARED_KB.items()):
        for schedule in schedules(sample, sample.precisions[0], architecture):
            assert max(launch.shared_bytes for launch in schedule.launches) <= 1024 * kilobytes
            assert architecture >= 80 or set(schedule.variant.split("+")) <= ON_SM_75


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [75, 80, 89, 120])
@pytest.mark.parametrize("variant", choice.VARIANTS, ids=lambda variant: variant.name)
def test_a_variant_compiles_for_other_cards_with_no_atomic(variant, architecture):
    sample = variant.samples[0]
    for schedule in schedules(sample, sample.precisions[0], architecture):
        for launch in schedule.launches:
            compiled = compile_kernel(launch.kernel, architecture)
            assert compiled.static_shared_bytes == 0
            assert not re.search(r"\s(atom|red)\.", compiled.ptx)


def test_the_check_can_fail():
    fault = ("sum[row] * gain[row]", "sum[row] * 1.001f")
    with pytest.raises(AssertionError, match=r"y is \S+ off"):
        check(None, SMALL, "float32", wrt=(), tuned=False, fault=fault)
    with pytest.raises(AssertionError, match="it took"):
        check(Variant("other", (), None, None, ()), SMALL, "float32", wrt=(), tuned=False)


def test_alignment_and_the_variable_choose_within_one_plan_and_the_log_tells(monkeypatch, caplog):
    aligned = Variant(
        "aligned",
        ("pool", "conv"),
        lambda b: iter([(b.aligned("x"), "an aligned x")]),
        general.plan,
        (),
    )
    monkeypatch.setattr(choice, "VARIANTS", [aligned])
    cells = np.ones(8, np.float32)
    with installed(HostBackend()) as name, caplog.at_level(logging.DEBUG, "pacx"):
        for start, tuned in [(0, "1"), (1, "1"), (0, "0"), (4, "1")]:
            monkeypatch.setenv("PACX_CUDA_TUNED", tuned)
            x = cells[start : start + 4].reshape(1, 1, 4)
            assert pacx.pool(x, x, 3, backend=name).tolist() == [[[3, 3]]]
        monkeypatch.setenv("PACX_CUDA_TUNED", "off")
        with pytest.raises(ValueError, match="PACX_CUDA_TUNED is 'off', expected 0 or 1"):
            pacx.pool(x, x, 3, backend=name)
    takes = ("aligned", "general", "general", "aligned")
    lines = [f"forward takes {variant}: pacx_pool_float32_1x1x3" for variant in takes]
    lines.insert(1, "forward: aligned cannot make and apply K: it needs an aligned x")
    assert caplog.messages == lines


def test_no_two_files_share_a_name():
    folder = source.files()["common.cuh"].parents[1]
    assert len(list(folder.rglob("*.cu*"))) == len(source.files()) > len(KERNELS)


@pytest.mark.parametrize("file", source.files())
def test_an_editor_can_follow_each_include(file):
    path = source.files()[file]
    for included in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
        assert (path.parent / included).is_file()
