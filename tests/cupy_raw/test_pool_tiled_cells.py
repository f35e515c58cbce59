"""The tuned kernels for windows of cells."""

import numpy as np
import pytest

import pacx
from benchmarks.cuda_workloads import plan_workload
from pacx.bench.workloads import WORKLOADS
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_tiled_cells.plan import VARIANT
from tests.cupy_raw.variants import check

CONVEX = VARIANT.samples[2]


def case(channels, size, output, window, source="kernel", heads=1, last=False, **options):
    window = np.broadcast_to(window, 2).tolist()
    shapes = {"x": (2, channels, *size), source: (2, heads, *window, *output)}
    options |= {"kernel_size": tuple(window)}
    options |= {"padding": "same"} if size == output else {"size": output}
    return Sample("pool", shapes, options, channels_last=last)


SOFTMAX = {"source": "logits", "normalize": True}
QUICK = {
    "twice, with a ragged tail": (case(9, (9, 35), (18, 70), 3, **SOFTMAX), "bfloat16", 0),
    "twice, on tensor cores": (case(42, (7, 36), (14, 72), (3, 5), heads=2), "float16", 0),
    "not whole, in lanes": (case(48, (9, 10), (13, 33), 3, heads=2, last=True), "float16", 0),
}
REST = {
    "twice, in shares": (case(130, (17, 18), (34, 36), (5, 3), border="zeros"), "bfloat16", 0),
    "twice, in lanes": (case(80, (9, 11), (18, 22), 5, heads=2, last=True), "bfloat16", 0),
    "twice, a window of 7": (case(20, (9, 11), (18, 22), 7, last=True), "float32", 0),
    "four times": (case(9, (9, 5), (36, 20), (3, 5), border="edge", **SOFTMAX), "bfloat16", 0),
    "the largest window": (case(5, (4, 12), (4, 13), 11, border="reflect"), "float32", 0),
    "twice, in ragged lanes": (case(37, (5, 9), (10, 18), 3, last=True), "float16", 0),
    "twice, offset": (case(8, (17, 17), (34, 34), (5, 3), border="zeros"), "bfloat16", 1),
    "offset lanes": (case(32, (3, 9), (6, 18), 3, last=True, **SOFTMAX), "float32", 1),
    "edge": (case(3, (4, 5), (13, 41), 7, border="edge", **SOFTMAX), "float32", 0),
    "reflect": (case(5, (1, 2), (9, 200), 5, "logits", border="reflect"), "float16", 0),
    "shift": (case(17, (10, 37), (21, 37), 9, border="shift", last=True), "float32", 0),
    "shift with no size": (case(4, (12, 40), (12, 40), (7, 3), border="shift"), "float32", 0),
}


def with_holes(arguments):
    """Logits of minus infinity, all of one output's among them, and NaN and an infinity."""
    if "logits" in arguments:
        logits = arguments["logits"]
        logits[logits < -1] = logits[..., 1, 2] = -np.inf
    if "kernel" in arguments:
        arguments["kernel"][0, 0, 0, 0, 0, 0] = arguments["kernel"][-1, 0, 1, 1, 2, 3] = np.nan
    arguments["x"][0, 0, -1, -1], arguments["x"][-1, -1, 0, 0] = np.nan, np.inf


@pytest.mark.parametrize(
    "name", [*QUICK, *[pytest.param(name, marks=pytest.mark.exhaustive) for name in REST]]
)
def test_as_machine_code(name):
    sample, precision, offset = (QUICK | REST)[name]
    for edit in (None, with_holes):
        found = check(VARIANT, sample, precision, "machine", offset=offset, edit=edit)
        assert found.variants == [VARIANT.name] * 2


@pytest.mark.parametrize(
    ("name", "backward_bytes"), [("carafe", 0), ("convex", 8 * 8 * 440 * 1024)]
)
def test_a_workload_stores_no_kernel(name, backward_bytes):
    planned = plan_workload(WORKLOADS[name], "float32", 90)
    assert [sum(each.plan.scratch.values()) for each in planned] == [0, backward_bytes]


@pytest.mark.exhaustive
@pytest.mark.parametrize("wanted", ["x", "logits"])
def test_one_gradient_alone_has_the_same_bits(wanted):
    both, one = (check(VARIANT, CONVEX, "float32", "machine", wrt=w) for w in (None, (wanted,)))
    np.testing.assert_equal(one.results[f"grad_{wanted}"], both.results[f"grad_{wanted}"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("elements", [None, 900, 100])
def test_a_guided_kernel_in_bands_of_rows_and_of_columns(elements):
    def edit(arguments):
        arguments["x"][np.broadcast_to(arguments["mask"] == 0, arguments["x"].shape)] = np.nan

    shapes = {"x": (2, 8, 4, 9), "guide": (1, 2, 4, 9), "mask": (2, 1, 4, 9)}
    options = {"kernel_size": 3, "size": (8, 18), "affinity": pacx.Gaussian(1.0, 2.0)}
    sample = Sample("pool", shapes, options | {"normalize": True, "return_mask": True})
    check(VARIANT, sample, "bfloat16", "machine", edit=edit, band_elements=elements)


@pytest.mark.exhaustive
def test_large_logits_that_outputs_share():
    def edit(arguments):
        arguments["logits"] += 10_000

    sample = CONVEX._replace(shapes={**CONVEX.shapes, "logits": (1, 1, 3, 3, 1, 1)})
    check(VARIANT, sample, "float32", "machine", edit=edit)
