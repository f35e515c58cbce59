"""Windows of cells, centers, dot products, logits and borders on the general path: what the common
suite's calls do not reach, such as bands, shared arrays and several blocks."""

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import plan_call, shaped
from pacx.kernels.cupy_raw.plan.variant import Sample
from tests.cupy_raw.variants import check

BORDERS = ("absent", "zeros", "edge", "reflect", "shift")
ATTENTION = pacx.DotProduct(np.array([0.5, -1.5]), np.array(2.0), heads=2)


def drawn(seed):
    """A call with some of these options, and the most elements that a band of its K may hold."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    function = pick("pool", "pool", "pool", "adapting_kernel", "conv", "conv_transpose")
    rank, batch, heads, border = pick(1, 2, 2, 3), pick(1, 3), pick(1, 2), pick(*BORDERS)
    has_size = "conv" not in function and pick(True, True, False)
    if function == "conv_transpose" or (function, border) == ("conv", "shift"):
        border = "absent"
    window = np.array([pick(3, 3, 1, 5 if rank < 3 else 3) for _ in range(rank)])
    dilation, stride = rng.choice([1, 1, 2, 3][: 6 - rank], (2, rank))
    size = rng.integers(1, (30, 7, 3)[rank - 1], rank) + (border == "shift") * window * dilation
    options = {"dilation": tuple(dilation.tolist())}
    if has_size:
        output = size + rng.integers(0, size * (9, 3, 1)[rank - 1] + 1)
        options["size"] = tuple(output.tolist())
    else:
        is_transposed = function == "conv_transpose"
        output = (size - 1) * stride + 1 if is_transposed else (size - 1) // stride + 1
        padding = dilation * (window // 2)
        options |= {"stride": tuple(stride.tolist()), "padding": tuple(padding.tolist())}
    size, output, window = (tuple(axes.tolist()) for axes in (size, output, window))
    if function != "conv_transpose":
        options["border"] = border

    channels, guides = heads * pick(1, 3, 9, 9 if "conv" in function else 35), heads * pick(1, 2, 9)
    shapes = {} if function == "adapting_kernel" else {"x": (batch, channels, *size)}
    if "conv" in function:
        shapes["weight"] = (channels, channels, *window)
    else:
        options["kernel_size"] = window
    if function == "pool" and pick(False, False, True):
        shapes["weight"] = window
    source = pick("gaussian", "power", "dot", "dot", *(("logits", "kernel") if shapes else ()))
    if source == "kernel":
        shapes["kernel"] = (pick(1, batch), heads, *window, *output)
        return Sample(function, shapes, options), None

    options |= {"normalize": pick(True, False), "return_mask": pick(True, False)}
    if source == "logits" or (source != "power" and pick(True, False)):
        shared = pick(output, output, (1,) * rank)
        shapes["logits"] = (pick(1, batch), pick(1, heads), *window, *shared)
    if source != "logits":
        guides = guides if source == "dot" or heads == 1 else heads
        spatial = pick(None, rng.uniform(2, 4, rank))
        options["affinity"] = {
            "gaussian": pacx.Gaussian(rng.uniform(1, 2, guides), spatial, channel_wise=heads > 1),
            "power": pacx.InversePower(np.array(0.3), np.array(0.8), channel_wise=heads > 1),
            "dot": pacx.DotProduct(rng.uniform(-1, 2, pick((), heads)), spatial, heads=heads),
        }[source]
        space = output if function == "conv_transpose" else size
        shapes["guide"] = (pick(1, batch) if "x" in shapes else batch, guides, *space)
        if pick(True, False):
            shapes["center"] = (pick(1, batch), guides, *output)
    if pick(True, False):
        shapes["mask"] = (pick(1, batch), 1, *size)
    elements = batch * heads * int(np.prod(window) * np.prod(output))
    return Sample(function, shapes, options, channels_last=pick(True, False)), pick(
        None, elements // 2, elements // 5
    )


def with_holes(arguments):
    if "logits" in arguments:
        logits = arguments["logits"]
        logits[logits < -0.8] = -np.inf


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.exhaustive)], ids=len
)
def test_any_call_matches_the_reference(seeds):
    for seed in seeds:
        sample, elements = drawn(seed)
        print(seed, sample, elements)
        check(None, sample, "float64", edit=with_holes, tuned=False, band_elements=elements)


def attention(size=(7, 9), output=(9, 20), **options):
    shapes = {"x": (1, 4, *size), "guide": (1, 4, *size), "center": (1, 4, *output)}
    options = {"kernel_size": 3, "affinity": ATTENTION, "normalize": True, **options}
    return Sample("pool", shapes, options | ({"size": output} if size != output else {}))


@pytest.mark.parametrize("sample", [attention(), attention((9, 20), padding=1)], ids=["size", ""])
def test_scores_of_10000_and_a_row_with_no_weight_stay_finite(sample):
    def edit(arguments):
        arguments["center"] *= 10_000
        arguments["logits"][..., 2, 3] = -np.inf

    sample = sample._replace(shapes={**sample.shapes, "logits": (1, 1, 3, 3, 9, 20)})
    sample = sample._replace(options={**sample.options, "return_mask": True})
    results = check(None, sample, "float64", edit=edit, tuned=False, wrt=("x",)).results
    assert all(np.isfinite(array).all() for array in results.values())
    assert np.argwhere(results["output_mask"] == 0).tolist() == [[0, 0, 2, 3]]


@pytest.mark.parametrize("border", BORDERS[:4])
def test_one_pixel_at_a_ratio_of_100(border):
    check(None, attention((1, 1), (2, 100), border=border), "float64", tuned=False)


@pytest.mark.parametrize("name", ["x", "guide", "center"])
@pytest.mark.parametrize("sample", [attention(), attention((9, 20), padding=1)], ids=["size", ""])
def test_a_nan_reaches_only_the_windows_that_hold_it(sample, name):
    def edit(arguments):
        arguments[name][0, 0, 1, 1] = np.nan

    assert np.isfinite(check(None, sample, "float64", edit=edit, tuned=False).results["y"]).any()


def test_a_half_gradient_is_rounded_once_however_many_bands_add_to_it():
    whole, banded = (
        check(None, attention(), "float16", tuned=False, wrt=("x",), band_elements=elements)
        for elements in (None, 200)
    )
    assert len(banded.schedules[1].launches) > 40
    np.testing.assert_allclose(banded.results["grad_x"], whole.results["grad_x"], rtol=2**-10)


def test_a_ratio_whose_products_pass_32_bits_gets_wide_indices():
    shapes = {"x": (1, 1, 40_000), "logits": (1, 1, 3, 1)}
    sample = Sample("pool", shapes, {"kernel_size": 3, "size": 40_001})
    (schedule,) = check(None, sample, "float64", wrt=()).schedules
    assert {dict(launch.kernel.types)["Index"] for launch in schedule.launches} == {"int64"}


@pytest.mark.parametrize("tuned", [False, True])
def test_attention_to_a_large_size_takes_little_scratch(tuned):
    arguments = {"x": shaped(1, 384, 64, 64), "guide": shaped(1, 256, 64, 64), "size": 896}
    arguments |= {"center": shaped(1, 256, 896, 896), "affinity": pacx.DotProduct(heads=4)}
    arguments |= {"kernel_size": 9, "border": "shift", "normalize": True}
    forward, _ = plan_call(pacx.pool, arguments, "float32", 90, tuned=tuned)
    assert sum(forward.plan.scratch.values()) <= 2**25  # K would be 1 GB
