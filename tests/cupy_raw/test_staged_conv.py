"""The staged convolutions against `reference`, and the rules on NaN and digits."""

from unittest import mock

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import compile_kernel, plan_call, shaped
from pacx.kernels.cupy_raw.plan.schedule import GpuTarget
from pacx.kernels.cupy_raw.plan.variant import Sample
from pacx.kernels.cupy_raw.staged_conv.convolution import MULTIPROCESSORS
from pacx.kernels.cupy_raw.staged_conv.plan import VARIANT
from pacx.spec.geometry import Axis
from tests.cupy_raw.host.runner import LaunchError
from tests.cupy_raw.test_sanitizers import sanitized
from tests.cupy_raw.variants import check

exhaustive = pytest.mark.exhaustive
LAST = {"channels_last": True}
UP = {"up": 2, "padding": 2, "output_padding": 1}


def layer(x, outputs, guides, window, *, heads=1, shared=False, masked=False, **options):
    """`x` is its shape. With no guide channels K is given. `up` is a transposed stride."""
    (batch, inputs, *size), channels_last = x, options.pop("channels_last", False)
    groups, items = options.get("groups", 1), 1 if shared else batch

    def per_axis(value):
        return np.broadcast_to(value, len(size)).tolist()

    window, dilation = per_axis(window), per_axis(options.get("dilation", 1))
    same = tuple(d * (k // 2) for d, k in zip(dilation, window, strict=True))
    padding, is_transposed = per_axis(options.setdefault("padding", same)), "up" in options
    if is_transposed:
        options["stride"] = options.pop("up")
    axes = zip(size, window, per_axis(options.get("stride", 1)), padding, dilation, strict=True)
    if is_transposed:
        output = [Axis.transposed(*axis, options.get("output_padding", 0)).output for axis in axes]
        function, weight, seen = "conv_transpose", (inputs, outputs // groups), output
    else:
        output = [Axis.ordinary(*axis).output for axis in axes]
        function, weight, seen = "conv", (outputs, inputs // groups), size
    shapes = {"x": x, "weight": (*weight, *window), "bias": (outputs,)}
    if guides:
        shapes["guide"] = (items, guides, *seen)
    else:
        shapes["kernel"] = (items, heads, *window, *output)
    if masked:
        shapes["mask"] = (items, 1, *size)
    return Sample(function, shapes, options, channels_last=channels_last)


DENSE, TRANSPOSED, *_ = VARIANT.samples
GIVEN = layer((2, 9, 30, 41), 9, 0, 3, dilation=4, shared=True, **LAST)
SMALL = layer((1, 17, 11, 37), 8, 2, 3)
LEARNED = pacx.Gaussian(np.linspace(0.7, 1.6, 5))
FIXED = pacx.Gaussian((0.7, 0.9, 1.1, 1.3, 1.6))
SPATIAL = pacx.Gaussian(np.array(1.3), np.array([1.5, 2.5]))
LAYERS = {
    "dense": (DENSE, "bfloat16"),
    "transposed": (TRANSPOSED, "float16"),
    "dilated, with K given": (GIVEN, "bfloat16"),
    "refine": (layer((2, 32, 19, 72), 32, 16, 5), "float16"),
    "refine, channels last": (layer((1, 32, 19, 37), 32, 16, 5, **LAST), "tf32"),
    "upsample": (layer((1, 32, 11, 68), 32, 16, 5, **UP), "tf32"),
    "crf": (layer((1, 21, 67, 72), 21, 3, 5, dilation=16), "float16"),
    "crf, channels last": (layer((1, 21, 70, 131), 21, 3, 5, dilation=16, **LAST), "float16"),
    "one buffer": (layer((1, 21, 33, 65), 21, 3, 5, dilation=(2, 16)), "tf32"),
    "wide": (layer((1, 128, 9, 35), 72, 12, 3), "float16"),
    "wide, channels last": (layer((1, 100, 15, 17), 70, 6, 3, normalize=True, **LAST), "float16"),
    "learned sigmas": (
        layer((2, 33, 17, 33), 33, 5, 5, normalize=True, affinity=LEARNED),
        "float16",
    ),
    "a spatial sigma": (layer((2, 8, 17, 33), 9, 2, (3, 7), affinity=SPATIAL, shared=True), "tf32"),
    "less padding": (layer((1, 5, 37, 45), 12, 9, 7, padding=(0, 2), dilation=(1, 2)), "float16"),
    "a window of 9": (layer((1, 16, 17, 33), 24, 4, 9, normalize=True, **LAST), "float16"),
    "a window of 15": (layer((1, 16, 17, 24), 8, 2, 15), "float16"),
    "one channel": (layer((3, 1, 16, 33), 1, 1, 3), "bfloat16"),
    "transposed and normalised": (layer((1, 9, 13, 37), 5, 3, 5, normalize=True, **UP), "float16"),
    "transposed with no padding": (
        layer((1, 12, 13, 37), 9, 5, 3, up=2, output_padding=1, padding=0, affinity=LEARNED),
        "float16",
    ),
    "transposed, with an even K given": (
        layer((2, 12, 13, 21), 18, 0, 4, up=2, padding=1, shared=True, **LAST),
        "tf32",
    ),
    "more padding, with K given": (layer((1, 9, 13, 37), 5, 0, (4, 1), padding=3), "float16"),
    "masked": (layer((2, 20, 11, 40), 12, 3, 5, masked=True, return_mask=True), "float16"),
    "masked and transposed": (
        layer((2, 9, 9, 24), 17, 2, 5, masked=True, normalize=True, shared=True, **UP),
        "float16",
    ),
    "inverse": (layer((1, 16, 13, 36), 8, 3, 3, affinity=pacx.InversePower(0.5, -1.0)), "tf32"),
    "grouped": (layer((2, 72, 9, 20), 60, 4, 3, groups=3), "tf32"),
    "grouped and transposed": (layer((1, 36, 9, 21), 20, 3, 3, groups=2, up=2, **LAST), "float16"),
    "heads across groups": (layer((2, 48, 9, 24), 18, 0, 3, heads=3, groups=2), "float16"),
    "strided": (layer((2, 40, 21, 72), 24, 3, 3, stride=2), "float16"),
    "strided, channels last": (layer((1, 20, 22, 45), 36, 0, (5, 4), stride=2, **LAST), "tf32"),
    "small maps": (layer((11, 96, 7, 7), 80, 8, 3), "float16"),
    "small maps, channels last": (layer((9, 72, 6, 7), 24, 0, 3, heads=2, **LAST), "tf32"),
    "a volume": (layer((1, 24, 4, 9, 24), 16, 2, 3, masked=True), "float16"),
    "a plain volume": (
        layer((2, 8, 5, 9, 21), 8, 5, (3, 5, 3), affinity=FIXED, dilation=(2, 1, 2)),
        "bfloat16",
    ),
    "a plain strided volume": (
        layer((1, 72, 7, 14, 27), 8, 8, 3, stride=(3, 2, 2), padding=(1, 0, 1), **LAST),
        "float16",
    ),
    "a strided volume": (layer((3, 72, 5, 13, 15), 12, 0, 3, stride=2, **LAST), "float16"),
    "a transposed volume": (layer((1, 12, 3, 7, 16), 9, 2, 3, up=2, output_padding=1), "tf32"),
    "a dilated volume": (layer((1, 8, 5, 16, 17), 8, 0, (3, 1, 3), heads=2, dilation=2), "float16"),
    "a border": (layer((1, 16, 12, 30), 16, 3, 3, border="reflect"), "float16"),
    "a line": (layer((2, 24, 520), 16, 3, 7, masked=True), "float16"),
    "a dilated line": (layer((1, 12, 1501), 16, 0, 3, dilation=64, **LAST), "tf32"),
    "a strided line": (layer((2, 16, 1040), 12, 2, 15, stride=4), "float16"),
    "a transposed line": (layer((1, 16, 333), 8, 0, 4, up=2, padding=1, **LAST), "float16"),
    "stride 4": (layer((2, 3, 38, 72), 24, 3, 11, stride=4), "tf32"),
    "stride 3 by 1": (
        layer((1, 12, 26, 40), 8, 0, (4, 3), stride=(3, 1), dilation=(1, 2)),
        "float16",
    ),
    "transposed by 4": (
        layer((1, 12, 7, 18), 8, 2, 7, up=4, padding=2, output_padding=1),
        "float16",
    ),
    "transposed by 2 and 3": (layer((1, 9, 9, 19), 8, 0, (3, 5), up=(2, 3), **LAST), "tf32"),
    "a border of zeros": (layer((1, 8, 13, 32), 8, 3, 5, border="zeros", normalize=True), "tf32"),
    "an edge, masked": (
        layer((2, 12, 13, 21), 8, 4, 3, border="edge", dilation=2, masked=True, **LAST),
        "float16",
    ),
    "a border, with K given": (
        layer((1, 8, 19, 35), 8, 0, 5, border="reflect", stride=2),
        "float16",
    ),
}


def check_layer(name, rig, offset=0, multiprocessors=1, **options):
    """On a card this small, a block goes through many tiles and all parts of the channels."""
    with mock.patch.dict(MULTIPROCESSORS, dict.fromkeys(MULTIPROCESSORS, multiprocessors)):
        checked = check(VARIANT, *LAYERS[name], rig, offset=offset, **options)
    assert all(VARIANT.name in variants for variants in checked.variants)
    return checked.results


def usual(*names):
    return [pytest.param(name, marks=() if name in names else exhaustive) for name in LAYERS]


@pytest.mark.parametrize("name", usual("dense", "transposed"))
def test_a_layer_is_right_and_any_order_of_warps_gives_its_bits(name):
    np.testing.assert_equal(
        check_layer(name, "machine", backwards=True), check_layer(name, "machine")
    )


@pytest.mark.parametrize("name", usual("dense")[:4])
def test_a_layer_is_right_in_an_offset_view(name):
    check_layer(name, "machine", offset=1)


@exhaustive
@pytest.mark.parametrize(
    "name", ["wide", "heads across groups", "a volume", "a plain strided volume"]
)
def test_a_layer_is_right_where_blocks_share_out_its_channels(name):
    check_layer(name, "machine", multiprocessors=132)


@pytest.mark.parametrize("name", ["masked", pytest.param("a volume", marks=exhaustive)])
def test_a_nan_under_the_mask_reaches_nothing(name):
    def edit(arguments):
        arguments["x"][np.broadcast_to(arguments["mask"] == 0, arguments["x"].shape)] = np.nan

    results = check_layer(name, "machine", edit=edit)
    assert all(np.isfinite(result).all() for result in results.values())


@exhaustive
@pytest.mark.parametrize("name", ["grouped", "strided", "small maps", "a volume", "a border"])
def test_a_nan_stays_in_its_own_item_group_and_window(name):
    def edit(arguments):
        arguments["x"][0, 0, ..., -1, -1] = np.nan
        if "mask" in arguments:
            arguments["mask"][..., -1, -1] = 1

    assert 0 < np.isnan(check_layer(name, "machine", edit=edit)["y"]).mean() < 0.1


@exhaustive
@pytest.mark.parametrize(
    ("name", "wrt"), [("upsample", None), ("crf", None), ("a window of 9", ())]
)
def test_a_layer_is_right_in_the_tiles_of_a_small_card(name, wrt):
    check_layer(name, "machine", capability=86, wrt=wrt)


@exhaustive
@pytest.mark.parametrize("name", ["dense", "masked", "a volume"])
def test_a_layer_has_no_race(name):
    result = sanitized("thread", name, module="tests.cupy_raw.sanitized_staged_conv")
    assert result.returncode == 0, result.stderr


@exhaustive
@pytest.mark.parametrize("wanted", [["x"], ["guide"], ["weight"], ["x", "bias"]], ids=" ".join)
def test_a_gradient_is_right_without_the_others(wanted):
    check_layer("dense", "machine", wrt=wanted)


def test_a_plain_gaussian_stores_no_float32_k_even_in_one_huge_volume():
    for plan in plans(layer((1, 16, 192, 192, 192), 16, 2, 3)):
        assert plan.variant == VARIANT.name
        assert plan.scratch["scratch kernel"] == 2 * 27 * 192**3


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", ["x", "guide"])
@pytest.mark.parametrize(
    "name",
    [
        "dense",
        pytest.param("transposed", marks=exhaustive),
        pytest.param("strided", marks=exhaustive),
    ],
)
def test_what_is_not_finite_reaches_what_it_reaches_in_the_reference(name, operand, value):
    def edit(arguments):
        arguments[operand][0, 1, 4, 16] = arguments[operand][0, 0, -1, -1] = value

    reached = ~np.isfinite(check_layer(name, "machine", edit=edit)["y"])
    assert reached.mean() < 0.1
    assert reached.any() or (operand, value) == ("guide", np.inf)


def test_a_nan_in_the_last_pixel_spares_the_weights_that_never_read_it():
    def edit(arguments):
        arguments["x"][0, 0, -1, -1] = np.nan

    reached = np.isnan(check_layer("dense", "machine", edit=edit)["grad_weight"])
    assert reached[0, 0].tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]


@exhaustive
def test_a_nan_in_a_lines_last_sample_spares_the_weights_that_never_read_it():
    def edit(arguments):
        arguments["x"][0, 0, -1], arguments["mask"][..., -1] = np.nan, 1

    is_nan = np.isnan(check_layer("a line", "machine", edit=edit)["grad_weight"])
    assert is_nan[0, 0].tolist() == [0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("border", ["zeros", "edge", "reflect"])
def test_a_border_is_read_in_place(border):
    names = {
        launch.kernel.name for launch in launches(layer((8, 16, 64, 64), 16, 3, 3, border=border))
    }
    assert "staged_conv" in names
    assert "pad" not in names


def test_a_given_k_is_ignored_at_absent_taps():
    def edit(arguments):
        arguments["kernel"][0, 0, 0, :, :4] = np.nan

    results = check_layer("dilated, with K given", "machine", edit=edit, wrt=())
    assert np.isfinite(results["y"]).all()


def test_coordinates_and_an_outlier_keep_their_digits():
    def edit(arguments):
        arguments["guide"] += 10_000
        arguments["guide"][0, 0, 4, 6:8] = -3e38

    check(VARIANT, SMALL, "float16", "machine", edit=edit, wrt=())


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_guides_unit_does_not_matter(unit):
    def edit(arguments):
        arguments["guide"] *= unit
        arguments["affinity"] = pacx.Gaussian(unit)

    check(VARIANT, SMALL, "float16", "machine", edit=edit, wrt=())


def test_tf32_is_rounded_and_not_truncated():
    def edit(arguments):
        just_below = 1 - 2**-13
        arguments["x"][...] = arguments["weight"][...] = just_below
        arguments["guide"][...] = arguments["bias"][...] = 0

    y = check(VARIANT, SMALL, "tf32", "machine", edit=edit, wrt=()).results["y"]
    assert (y[..., 1:-1, 1:-1] == 17 * 9).all()


FAULTS = {
    "a late wait": ("wait_copies<0>();", "wait_copies<1>();"),
    "a wrong lane layout": (
        "words[v + i / 2][i % 2] = pair[i]",
        "words[v + i % 2][i / 2] = pair[i]",
    ),
    "a missing barrier": ("__syncthreads();  // y is whole", ""),
}
ALIGNED = layer((1, 16, 15, 31), 8, 4, 3, **LAST)


@pytest.mark.parametrize("rig", ["host", pytest.param("machine", marks=exhaustive)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, rig):
    with pytest.raises(AssertionError, match=r"y is \S+ off"):
        check(VARIANT, ALIGNED, "float16", rig, wrt=(), fault=FAULTS[fault])


def test_the_host_refuses_a_misaligned_access():
    fault = ("spot.offset + channel)", "spot.offset + channel - (spot.offset > 0))")
    with pytest.raises(LaunchError, match="staged_conv: a misaligned access"):
        check(VARIANT, ALIGNED, "float16", wrt=(), fault=fault)


def plans(sample, precision="bfloat16", capability=90):
    arguments = {"guide": None, **sample.options}
    arguments |= {name: shaped(*shape) for name, shape in sample.shapes.items()}
    function = getattr(pacx, sample.function)
    steps = plan_call(
        function, arguments, precision, capability, channels_last=sample.channels_last
    )
    return [step.plan for step in steps]


def launches(*arguments):
    return [launch for plan in plans(*arguments) for launch in plan.launches]


@pytest.mark.parametrize("options", [{}, UP, {"dilation": 16, **LAST}], ids=str)
def test_a_new_large_size_of_the_same_alignment_compiles_nothing(options):
    first, *others = (
        {launch.kernel for launch in launches(layer((batch, 21, *size), 32, 3, 5, **options))}
        for batch, *size in [(8, 256, 256), (2, 1080, 1920), (5, 759, 1000)]
    )
    assert all(kernels == first for kernels in others)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
@pytest.mark.parametrize("window", [3, 5, 7, 9])
@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_card_has_room_for_the_usual_layers(capability, window, precision):
    forms = [{}, {"dilation": 2}, {**UP, "padding": window // 2}]
    for sample in [layer((1, 64, 99, 99), 64, 8, window, **form) for form in forms]:
        steps = plans(sample, precision, capability)
        assert [plan.variant for plan in steps] == [VARIANT.name] * 2
        for plan in steps:
            most = max(launch.shared_bytes for launch in plan.launches)
            assert most <= GpuTarget(capability).shared_bytes


@pytest.mark.parametrize(
    ("change", "precision", "capability"),
    [
        ({}, "float32", 90),
        ({}, "float64", 90),
        ({}, "bfloat16", 75),
        (
            {"shapes": {"x": (1, 17, 2, 2), "guide": (1, 2, 2, 2)}, "options": {"padding": 1}},
            "float16",
            90,
        ),
        ({"options": {"stride": 4}}, "float16", 90),
        ({"options": {"stride": 2, "dilation": 2}}, "float16", 90),
    ],
)
def test_the_rest_stays_on_the_general_path(change, precision, capability):
    sample = SMALL._replace(**{part: getattr(SMALL, part) | change[part] for part in change})
    assert [plan.variant.split("+")[-1] for plan in plans(sample, precision, capability)] == [
        "general"
    ] * 2


@exhaustive
def test_a_block_of_four_warps_compiles_with_no_warning():
    forward = plans(layer((1, 8, 15, 15), 8, 2, 3))[0].launches[-1].kernel
    assert (forward.name, forward.threads) == ("staged_conv", 128)
    assert "warning" not in compile_kernel(forward, 90).log


@exhaustive
@pytest.mark.parametrize(
    ("capability", "precision"),
    [(75, "float16"), (80, "tf32"), (86, "bfloat16"), (120, "bfloat16")],
)
def test_other_cards_compile_it(capability, precision):
    for launch in launches(DENSE, precision, capability):
        assert launch.variant == VARIANT.name
        assert "warning" not in compile_kernel(launch.kernel, capability).log
