"""The tuned adapt stage by itself: K in memory, and the gradients that given slopes lead to."""

from itertools import product

import numpy as np
import pytest

import pacx
from pacx import api
from pacx.kernels.cupy_raw.adapt_tiled.guide import TunedGuide
from pacx.kernels.cupy_raw.adapt_tiled.plan import VARIANT
from pacx.kernels.cupy_raw.plan.builder import Builder, joined
from pacx.kernels.cupy_raw.plan.schedule import GpuTarget
from pacx.kernels.cupy_raw.plan.variant import Sample, lacking
from pacx.kernels.stages import Stage
from pacx.spec.checks.arrays import check_shapes
from tests.cupy_raw.variants import RIGS, TOLERANCES, _error, _Placed, as_run, check

exhaustive = pytest.mark.exhaustive
LEARNED = pacx.Gaussian(np.array([0.7, 1.0, 2.0, 1.5, 0.9]), np.array([2.0, 3.0]))
UP = {"transposed": True, "stride": 2}


def tap_places(geometry, by_input):
    """For each tap: its index, its present outputs, and their places in a stack."""
    for number, tap in enumerate(product(*map(range, geometry.window))):
        outputs, places = [], []
        for axis, t in zip(geometry.axes, tap, strict=True):
            q = np.arange(axis.output)
            i, fraction = np.divmod(q + t * axis.dilation - axis.pad, axis.up)
            present = (fraction == 0) & (i >= 0) & (i < axis.input)
            outputs.append(q[present])
            places.append((i if by_input else q // axis.up)[present])
        yield (slice(None), 0, *tap, *np.ix_(*outputs)), (slice(None), number, *np.ix_(*places))


def check_stage(shape, options, *, dtype="float32", by_input=False, edit=None, rig="host", **where):
    last, offset = where.pop("channels_last", False), where.pop("offset", 0)
    target = as_run(GpuTarget(where.pop("capability", 90)), rig)
    rng = np.random.default_rng(0)
    guide = (rng.standard_normal(shape) / shape[1] ** 0.5).astype(np.float32).astype(np.float64)
    if edit:
        edit(guide)
    call = api.bind(pacx.adapting_kernel, (guide,), options)
    problem = check_shapes(call.options, {name: a.shape for name, a in call.arrays.items()})
    kernel, pullback = pacx.vjp(pacx.adapting_kernel, guide, **options, backend="reference")

    def place(name, shape, values=None):
        return _Placed(name, shape, "float32", last and "guide" in name, offset, values)

    arrays = {name: place(name, a.shape, a) for name, a in call.arrays.items()}
    arrays |= {f"grad_{name}": place(f"grad_{name}", a.shape) for name, a in call.arrays.items()}
    arrays["grad_y"] = place("grad_y", (1,))
    misaligned = [name for name, array in arrays.items() if array.start % 16]
    layouts = {name: array.layout for name, array in arrays.items()}
    builder = Builder(Stage("fused", problem, layouts), target, misaligned)
    assert not lacking(TunedGuide.needs(builder))

    class Watched(TunedGuide):
        def stack(self, name, dtype, by_input=False):
            shape = super().stack(name, dtype, by_input).shape
            arrays[name] = _Placed(name, shape, dtype, False, 0, None)
            return arrays[name].layout

    stage = Watched(builder)
    stored = stage.adapt(dtype)
    stage.backward(stage.stack("slopes", dtype, by_input), by_input, stored)

    grad_kernel, expected = np.zeros_like(kernel), np.zeros(stored.shape)
    for taps, places in tap_places(problem.geometry, by_input):
        grad_kernel[taps] = rng.standard_normal(kernel[taps].shape)
        arrays["slopes"].array[places] = kernel[taps] * grad_kernel[taps]  # the rest stay NaN
    for taps, places in tap_places(problem.geometry, by_input=False):
        expected[places] = kernel[taps]
    RIGS[rig](joined([builder]), list(arrays.values()), target, **where)

    truths = {f"grad_{name}": value for name, value in pullback(grad_kernel).items()}
    for name, truth in {"kernel": expected, **truths}.items():
        assert arrays[name].margins_are_whole()
        assert _error(arrays[name].values(), truth) <= TOLERANCES[dtype], name


def case(name, shape, options, quick=False, **where):
    return pytest.param(shape, options, where, id=name, marks=() if quick else exhaustive)


CASES = [
    case("plain", (2, 9, 18, 51), {"kernel_size": 5, "padding": 2}, dtype="bfloat16"),
    case(
        "dilated and learned",
        (1, 5, 37, 37),
        {"kernel_size": 3, "dilation": (2, 34), "padding": (1, 34), "affinity": LEARNED},
        quick=True,
        channels_last=True,
        offset=1,
    ),
    case(
        "transposed",
        (1, 12, 18, 70),
        {"kernel_size": 3, "padding": 1, "output_padding": 1, "normalize": True, **UP},
        quick=True,
        channels_last=True,
        by_input=True,
    ),
    case(
        "transposed, odd and learned",
        (2, 5, 19, 67),
        {"kernel_size": 5, "padding": (1, 2), "normalize": True, "affinity": LEARNED, **UP},
    ),
    case(
        "transposed by one",
        (1, 2, 9, 9),
        {"kernel_size": (3, 7), "transposed": True, "affinity": pacx.Gaussian([1, 2], 3.0)},
        by_input=True,
    ),
    case(
        "the largest window on the smallest card",
        (1, 8, 11, 33),
        {"kernel_size": 9, "normalize": True, "affinity": pacx.Gaussian(np.array(0.8))},
        channels_last=True,
        capability=86,
        dtype="float16",
    ),
    case(
        "paired threads",
        (1, 5, 11, 7),
        {"kernel_size": (9, 13), "padding": (4, 6), "normalize": True, "affinity": LEARNED},
    ),
    case("one pixel", (3, 1, 1, 1), {"kernel_size": 3, "padding": 1, "normalize": True}),
]


@pytest.mark.parametrize("rig", ["host", pytest.param("machine", marks=exhaustive)])
@pytest.mark.parametrize(("shape", "options", "where"), CASES)
def test_k_and_the_gradients_match_the_reference(shape, options, where, rig):
    check_stage(shape, options, rig=rig, **where)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("shape", "options", "where"), CASES[:4])
def test_a_value_that_is_not_finite_reaches_what_it_does_in_the_reference(
    shape, options, where, value
):
    def edit(guide):
        guide[0, 1, 4, 32] = guide[0, 2, 9, 1] = value

    check_stage(shape, options, edit=edit, **where)


@pytest.mark.parametrize(("shape", "options", "where"), CASES[:4])
def test_coordinates_near_ten_thousand_lose_no_digits(shape, options, where):
    def edit(guide):
        guide[...] = (guide + 1e4).astype(np.float32)

    check_stage(shape, options, edit=edit, **where)


@pytest.mark.parametrize(("shape", "options", "where"), CASES[:2])
def test_a_huge_outlier_costs_its_neighbours_no_digits(shape, options, where):
    check_stage(shape, options, edit=lambda guide: guide.put(300, 2.0**100), **where)


@exhaustive
@pytest.mark.parametrize("sigma", [2.0**-70, 2.0**70])
def test_the_guides_scale_does_not_matter(sigma):
    options = {"kernel_size": 3, "affinity": pacx.Gaussian(sigma)}
    check_stage((1, 2, 5, 5), options, edit=lambda guide: np.multiply(guide, sigma, out=guide))


def adapting(guide, options, channels_last=False, **shapes):
    options = {"kernel_size": 3, "padding": "same", **options}
    return Sample("adapting_kernel", {"guide": guide, **shapes}, options, (), channels_last)


HOLES = (1, 1, 18, 15)
HEADS = pacx.InversePower(np.array([0.5, 1]), np.array(1.5), channel_wise=True)
ADAPTING = {
    "a mask": adapting((2, 5, 18, 15), {"affinity": LEARNED, "return_mask": True}, mask=HOLES),
    "heads": adapting((1, 2, 18, 15), {"affinity": HEADS, "normalize": True}, mask=HOLES),
    "absent taps": adapting((10, 5, 6, 7), {"affinity": LEARNED, "padding": (0, 1)}),
    "one side": adapting(
        (10, 4, 6, 9),
        {"affinity": pacx.InversePower(1, 1, asymmetric=True), "padding": 0},
        channels_last=True,
        center=(10, 4, 4, 7),
    ),
    "a shift": adapting(
        (2, 5, 7, 20),
        {"affinity": LEARNED, "border": "shift", "normalize": True, "dilation": 2},
        logits=(1, 1, 3, 3, 7, 20),
    ),
}


@exhaustive
@pytest.mark.parametrize("name", ADAPTING)
def test_adapting_kernel_matches_the_reference(name):
    assert check(VARIANT, ADAPTING[name], "float32").variants == [VARIANT.name] * 2


@exhaustive
def test_a_stored_k_comes_from_it_whatever_applies_that():
    shapes = {"x": (1, 2, 18, 15), "guide": (1, 12, 18, 15), "mask": HOLES, "weight": (2, 2, 3, 3)}
    options = {"padding": 1, "normalize": True, "affinity": pacx.DotProduct(0.5, heads=2)}
    checked = check(VARIANT, Sample("conv", shapes, options), "float32")
    assert checked.variants == [f"{VARIANT.name}+general"] * 2
