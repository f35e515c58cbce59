"""Tuned pooling of a few channels against `reference`, and the rules on NaN and digits."""

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import compile_kernel, plan_call, shaped
from pacx.kernels.cupy_raw.plan.schedule import GpuTarget
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.pool_few_channels.plan import VARIANT
from tests.cupy_raw.variants import check

exhaustive = pytest.mark.exhaustive


def call(x, guide, window, *, channels_last=False, shapes=None, **options):
    """`x` is its shape, and `guide` the guide's batch and channels."""
    shapes = {"x": x, "guide": (*guide, *x[2:]), **(shapes or {})}
    options = {"kernel_size": window, "padding": "same", "normalize": True, **options}
    return Sample("pool", shapes, options, channels_last=channels_last)


PICTURE = call((1, 2, 11, 37), (1, 2), 3)
MASKED = call((1, 2, 11, 37), (1, 2), 3, shapes={"mask": (1, 1, 11, 37)}, return_mask=True)
LEARNED = pacx.Gaussian(np.array([0.7, 1.0, 1.6]), np.array([1.5, 2.5]))
PER_HEAD = pacx.Gaussian(np.array([0.7, 1.3]), np.array(1.5), channel_wise=True)
LEARNED_POWER = pacx.InversePower(np.array([0.1, 0.4]), np.array([-1.0, 0.5]), channel_wise=True)
LAYERS = {
    "a photograph": (call((2, 3, 67, 35), (2, 3), 9, channels_last=True), "bfloat16"),
    "a volume": (call((1, 1, 9, 18, 33), (1, 1), 5), "float16"),
    "learned sigmas": (call((2, 1, 35, 37), (1, 3), (3, 7), affinity=LEARNED), "float32"),
    "channel-wise": (call((2, 2, 5, 36), (2, 2), 3, affinity=PER_HEAD), "float32"),
    "not normalised": (call((1, 4, 34, 8), (1, 1), 7, normalize=False), "bfloat16"),
    "sigmas as numbers, in a volume": (
        call((2, 2, 5, 9, 7), (2, 2), (3, 1, 5), affinity=pacx.Gaussian([0.6, 2], [1, 2, 3])),
        "float32",
    ),
    "the most planes": (call((1, 4, 9, 36), (1, 8), 5, channels_last=True), "float32"),
    "a wide window": (call((1, 1, 20, 40), (1, 1), (15, 21)), "float32"),
    "a window in parts": (call((1, 3, 20, 40), (1, 3), (37, 47)), "float32"),
    "dilated": (call((2, 2, 23, 70), (2, 1), (5, 3), dilation=(3, 40)), "float32"),
    "a dilated volume, with less padding": (
        call((1, 4, 14, 15, 20), (1, 1), 7, dilation=2, padding=(6, 3, 5), channels_last=True),
        "float32",
    ),
    "one pixel": (call((3, 3, 1, 1), (3, 3), 5), "float32"),
    "less padding": (call((2, 2, 5, 12, 37), (2, 1), 3, padding=(0, 1, 0)), "float32"),
    "a reflected border": (call((1, 3, 33, 30), (1, 3), 9, border="reflect"), "bfloat16"),
    "less padding and a weight": (
        call((1, 3, 40, 41), (1, 2), 5, padding=(0, 1), shapes={"weight": (5, 5)}),
        "float32",
    ),
    "groups of channels": (
        call((1, 29, 4, 5, 18), (1, 1), 3, dilation=2, border="edge"),
        "bfloat16",
    ),
    "groups of masked channels, channels-last": (
        call(
            (2, 29, 13, 35),
            (2, 2),
            11,
            channels_last=True,
            shapes={"mask": (2, 1, 13, 35)},
            return_mask=True,
        ),
        "float32",
    ),
    "groups of learned channels": (
        call(
            (2, 14, 9, 20), (2, 3), (3, 11), affinity=LEARNED, channels_last=True, normalize=False
        ),
        "float32",
    ),
    "a learned InversePower": (call((1, 4, 9, 35), (1, 2), 5, affinity=LEARNED_POWER), "float32"),
    "a mask, not normalised": (
        call(
            (1, 2, 9, 35),
            (1, 3),
            (3, 5),
            shapes={"mask": (1, 1, 9, 35)},
            affinity=LEARNED,
            dilation=2,
            padding=(2, 3),
            normalize=False,
            return_mask=True,
        ),
        "float32",
    ),
    "a mask in a volume": (
        call((2, 1, 6, 7, 38), (2, 1), 3, padding=0, shapes={"mask": (1, 1, 6, 7, 38)}),
        "float16",
    ),
}


def check_layer(name, rig):
    aligned, offset = (check(VARIANT, *LAYERS[name], rig, offset=n) for n in (0, 1))
    np.testing.assert_equal(offset.results, aligned.results)
    assert aligned.variants == [VARIANT.name] * 2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=exhaustive if i else ()) for i, name in enumerate(LAYERS)]
)
def test_a_layer_is_right_whole_and_in_an_offset_view(name):
    check_layer(name, "machine")


@exhaustive
def test_forward_reads_a_border_of_zeros_beside_a_mask():
    sample, precision = LAYERS["groups of masked channels, channels-last"]
    sample = sample._replace(options={**sample.options, "border": "zeros"})
    assert check(VARIANT, sample, precision, "machine", wrt=()).variants == [VARIANT.name]


def on_machine(sample, edit, **options):
    return check(VARIANT, sample, "float32", "machine", edit=edit, **options).results


def test_coordinates_and_an_outlier_keep_their_digits():
    def edit(arguments):
        arguments["guide"] += 10_000
        arguments["guide"][0, 0, 4, 6:8] = -3e38
        arguments["affinity"] = pacx.Gaussian(0.7)

    on_machine(PICTURE, edit)


@pytest.mark.parametrize("unit", [1e-25, pytest.param(1e25, marks=exhaustive)])
def test_the_guides_unit_does_not_matter(unit):
    def edit(arguments):
        arguments["guide"] *= unit
        arguments["affinity"] = pacx.Gaussian(unit)

    on_machine(PICTURE, edit)


@pytest.mark.parametrize("name", ["x", "guide"])
@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({}, 9 + 4),
        ({"padding": 0}, 9 + 1),
        pytest.param({"normalize": False}, 9 + 4, marks=exhaustive),
    ],
)
def test_a_nan_reaches_what_it_reaches_in_the_reference(name, options, reached):
    def edit(arguments):
        arguments[name][0, 1, 4, 31] = arguments[name][0, 0, -1, -1] = np.nan
        arguments |= options

    assert np.isnan(on_machine(PICTURE, edit)["y"]).any(axis=1).sum() == reached


@exhaustive
@pytest.mark.parametrize("distance", [0, 14, 1e25])
def test_a_hole_is_filled_from_any_part_of_the_window(distance):
    def edit(arguments):
        arguments["mask"][..., 4:45] = 0
        arguments["guide"] += distance * (arguments["mask"] == 0)

    sample = call((1, 3, 3, 50), (1, 3), (35, 45), shapes={"mask": (1, 1, 3, 50)})
    (schedule,) = check(VARIANT, sample, "float32", "machine", edit=edit, wrt=()).schedules
    assert dict(schedule.launches[0].kernel.constants)["PART"][2] < 45


@pytest.mark.parametrize("distance", [5, 14, 300, 1e25])
def test_a_hidden_center_far_from_its_neighbours_leaves_no_hole(distance):
    def edit(arguments):
        hidden = arguments["mask"][:, 0] == 0
        arguments["guide"][...] = distance * hidden
        arguments["mask"][..., 3:8, 10:15] = 0
        arguments["x"][:, 0][hidden] = np.nan

    results = on_machine(MASKED, edit, wrt=())
    assert np.isfinite(results["y"]).all()
    assert not results["output_mask"][..., 4:7, 11:14].any()


@exhaustive
@pytest.mark.parametrize("name", ["x", "guide"])
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("sample", [MASKED, VARIANT.samples[2]], ids=["softmax", "inverse power"])
def test_a_nan_beside_a_mask_reaches_what_it_reaches_in_the_reference(sample, hidden, name):
    def edit(arguments):
        arguments["mask"][..., :5, :5] = 0
        arguments["mask"][..., 3, 12] = not hidden
        arguments[name][0, 1, 3, 12] = arguments[name][0, 0, 2, 2] = np.nan

    with np.errstate(invalid="ignore"):
        assert np.isfinite(on_machine(sample, edit)["grad_guide"][..., :5, :5]).all()


@exhaustive
def test_a_far_tap_with_all_the_weight_pulls_nothing():
    def edit(arguments):
        arguments["mask"][...] = 0
        arguments["mask"][..., ::3, ::3], arguments["guide"][..., ::3, ::3] = 0.3, 1e6

    assert not on_machine(MASKED, edit)["grad_guide"].any()


def test_a_softmax_without_its_shift_is_caught():
    def edit(arguments):
        arguments["guide"] += 14 * (arguments["mask"] == 0)

    with pytest.raises(AssertionError, match=r"y is \S+ off"):
        on_machine(MASKED, edit, wrt=(), fault=("if (!applies_to_any)", "if (true)"))


def test_a_missing_barrier_is_caught():
    with pytest.raises(AssertionError, match="y is inf off"):
        on_machine(PICTURE, None, wrt=(), fault=("__syncthreads();", ""))


@exhaustive
@pytest.mark.parametrize("name", ["x", "guide", "sigma", "spatial_sigma"])
def test_a_gradient_has_the_same_bits_alone(name):
    every, alone = (on_machine(LAYERS["learned sigmas"][0], None, wrt=w) for w in (None, [name]))
    np.testing.assert_equal(alone[f"grad_{name}"], every[f"grad_{name}"])


def plans(channels, guide_channels, size, window, capability=90):
    arguments = {
        "x": shaped(1, channels, *size),
        "guide": shaped(1, guide_channels, *size),
        "kernel_size": window,
        "padding": "same",
        "normalize": True,
    }
    return [step.plan for step in plan_call(pacx.pool, arguments, "bfloat16", capability)]


def test_a_new_size_compiles_nothing():
    kernels = [
        [launch.kernel for plan in plans(3, 3, size, 9) for launch in plan.launches]
        for size in [(2160, 3840), (2160, 3839), (5, 7)]
    ]
    assert kernels[0] == kernels[1] == kernels[2]


@pytest.mark.parametrize("capability", [75, 80, 86, 90, 120])
@pytest.mark.parametrize("window", [3, 9, 31])
def test_every_card_has_room_for_the_usual_layers(window, capability):
    layers = [
        plans(4, 4, (99, 99), window, capability),
        plans(1, 1, (9,) * 3, window, capability),
    ]
    for plan in [plan for layer in layers for plan in layer]:
        assert plan.variant == VARIANT.name
        assert (
            max(launch.shared_bytes for launch in plan.launches)
            <= GpuTarget(capability).shared_bytes
        )


@exhaustive
@pytest.mark.parametrize("capability", [75, 80, 89, 90, 120])
@pytest.mark.parametrize("layer", [(3, 3, (99, 99), 9), (4, 4, (99, 99), 5), (1, 1, (9, 9, 9), 5)])
def test_nothing_spills(layer, capability):
    for plan in plans(*layer, capability):
        for launch in plan.launches:
            assert compile_kernel(launch.kernel, capability).spilled_bytes == 0, launch.kernel.name
