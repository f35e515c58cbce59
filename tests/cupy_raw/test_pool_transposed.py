"""Tuned joint bilateral upsampling against `reference`, and the rules on NaN and digits."""

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import compile_kernel, plan_call, shaped
from pacx.kernels.cupy_raw.plan import builder
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_few_channels.plan import VARIANT
from tests.cupy_raw.variants import check

exhaustive = pytest.mark.exhaustive
(DEPTH,) = [sample for sample in VARIANT.samples if sample.function == "pool_transpose"]


def results(sample, precision="float32", **options):
    """Backward is checked where the variant takes it."""
    takes_backward = sample.shapes["x"][1] <= 3 and "weight" not in sample.shapes
    options = {"wrt": None if takes_backward else (), **options}
    checked = check(VARIANT, sample, precision, "machine", **options)
    assert set(checked.variants) == {VARIANT.name}
    return checked.results


def drawn(seed):
    """Any strides, windows and paddings, so some outputs have no tap."""
    rng = np.random.default_rng(seed)
    rank = 3 if seed % 5 == 4 else 2
    strides = rng.choice([1, 2, 3, 4, 5, 7][: 3 if rank == 3 else 6], rank)
    windows = 2 * rng.integers(0, (4 - rank) * strides + 1) + 1
    small = rng.integers(2, [3, 5, 9][-rank:], endpoint=True)
    paddings, extra = rng.integers(windows // 4, windows // 2 + 1), rng.integers(0, strides)
    large = (small - 1) * strides - 2 * paddings + windows + extra
    batch, channels, guides = rng.integers(1, 3), [1, 3, 2, 14, 1][seed % 5], rng.integers(1, 6)
    shapes = {"x": (batch, channels, *small), "guide": (rng.choice([1, batch]), guides, *large)}
    if seed % 3:
        shapes["mask"] = (rng.choice([1, batch]), 1, *small)
    sigma = rng.uniform(0.3, 3, guides if seed % 2 else ())
    spatial_sigma = [None, 2.0, rng.uniform(1, 5, rank)][rng.integers(3)]
    geometry = dict(kernel_size=windows, stride=strides, padding=paddings, output_padding=extra)
    options = {name: values.tolist() for name, values in geometry.items()}
    affinity = pacx.Gaussian(np.asarray(sigma), spatial_sigma)
    options |= {"affinity": affinity if seed % 7 != 3 else pacx.InversePower(0.1, -1.0)}
    options |= {"normalize": seed % 4 != 2, "return_mask": seed % 4 != 2 or "mask" in shapes}
    if seed % 6 == 5:
        shapes["weight"] = windows
    shapes = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
    return Sample("pool_transpose", shapes, options, (), rng.random() < 0.5)


@exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_any_geometry_channels_and_layout(seed):
    results(drawn(seed), ("float32", "bfloat16", "float32", "float16")[seed % 4], offset=seed % 2)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("operand", ["x", "guide"])
@pytest.mark.parametrize("hidden", [False, True])
def test_an_extreme_value_reaches_what_it_reaches_in_the_reference(operand, value, hidden):
    def edit(arguments):
        place = (1, 4) if operand == "x" else (5, 17)  # the same input, and its site
        arguments[operand][(0, 0, *place)] = value
        arguments["guide"][0, 1, 18, 2] = value
        arguments["mask"][0, 0, 1, 4] = not hidden

    with np.errstate(all="ignore"):
        assert np.isfinite(results(DEPTH, edit=edit)["y"]).mean() > 0.5


def test_a_hole_wider_than_the_window_is_zero_and_masked_even_under_a_nan():
    def edit(arguments):
        arguments["mask"][..., 3:] = 0
        arguments["x"][..., 3:] = arguments["guide"][..., 30:] = np.nan

    found = results(DEPTH, edit=edit)
    assert found["output_mask"][..., :10].all()
    assert not found["output_mask"][..., 18:].any()
    assert not found["y"][..., 18:].any()


@pytest.mark.parametrize(("unit", "sigma"), [(1, 1e-20), (1, 1e-4), (1e-20, 1e-20), (1e30, 1e30)])
def test_sigmas_far_from_one(unit, sigma):
    def edit(arguments):
        arguments["guide"] *= unit

    options = {**DEPTH.options, "affinity": pacx.Gaussian(sigma, 2.4)}
    results(DEPTH._replace(options=options), edit=edit, wrt=())


def test_coordinates_and_an_outlier_keep_their_digits():
    def edit(arguments):
        arguments["guide"] += 10_000
        arguments["guide"][0, 0, 9, 9] = 1e9  # at a site, which its own output then takes
        arguments["mask"][0, 0, 2, 2] = 1

    results(DEPTH, edit=edit)


@exhaustive
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(builder, "MAX_32_BIT_SIZE", 0)
    results(DEPTH)


def planned(channels, ratio, capability=90, channels_last=True, size=(27, 48)):
    """The call that `pacx.image.upsample` makes."""
    offset = (ratio - 1) // 2
    arguments = DEPTH.options | {
        "x": shaped(1, channels, *size),
        "guide": shaped(1, 3, *[ratio * side for side in size]),
        "mask": shaped(1, 1, *size),
        "kernel_size": 4 * ratio + 1,
        "stride": ratio,
        "padding": 2 * ratio - offset,
        "output_padding": ratio - 1 - 2 * offset,
    }
    steps = plan_call(
        pacx.pool_transpose, arguments, "float32", capability, True, channels_last, ()
    )
    return steps[0].plan


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_it_takes_every_ratio_and_channel_count_on_every_card_in_one_launch(capability):
    for ratio in (1, 2, 3, 7, 16, 64):
        for channels in (1, 3, 21, 25, 1000):
            for channels_last in (False, True):
                plan = planned(channels, ratio, capability, channels_last)
                assert (plan.variant, len(plan.launches), plan.scratch) == (VARIANT.name, 1, {})


def test_another_size_compiles_nothing():
    assert planned(3, 4).launches[0].kernel == planned(3, 4, size=(7, 999)).launches[0].kernel


@exhaustive
@pytest.mark.parametrize(("channels", "ratio"), [(1, 4), (3, 5), (384, 14)])
def test_nothing_spills(channels, ratio):
    compiled = compile_kernel(planned(channels, ratio).launches[0].kernel, 90)
    assert compiled.stack_bytes == 0
