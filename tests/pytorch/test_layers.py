"""The layers' interface, their fillers, and the input that they refuse."""

import inspect
from math import sqrt

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pacx
from pacx.adapters import torch as pac
from tests.pytorch import models

STAGE = "kernel_type='gaussian', smooth_kernel_type='none'"
FILTERS = f"bias=True, {STAGE}, normalize_kernel=False, shared_filters=False, filler='uniform'"
CRF = (
    "channels, num_steps, final_output='log_Q', perturbed_init=True, native_impl=False, "
    "fixed_weighting=False, unary_weight=1.0, pairwise_kernels=None"
)
PAIRWISE = (
    "self, kernel_size=3, dilation=1, blur=1, compat_type='4d', spatial_filter=True, "
    "pairwise_weight=1.0"
)
POSITIONAL = {
    pac.PacConv2d: "in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, "
    f"{FILTERS}, native_impl=False",
    pac.PacConvTranspose2d: "in_channels, out_channels, kernel_size, stride=1, padding=0, "
    f"output_padding=0, dilation=1, {FILTERS}, native_impl=False",
    pac.PacPool2d: f"kernel_size, stride=1, padding=0, dilation=1, {STAGE}, channel_wise=False, "
    "normalize_kernel=False, out_channels=-1, native_impl=False",
    pac.PacConv2d.forward: "self, input_2d, input_for_kernel, kernel=None, mask=None",
    pac.PacConv2d.compute_kernel: "self, input_for_kernel, input_mask=None",
    pac.packernel2d: "input, mask=None, kernel_size=0, stride=1, padding=0, output_padding=0, "
    f"dilation=1, {STAGE}, smooth_kernel=None, inv_alpha=None, inv_lambda=None, "
    "channel_wise=False, normalize_kernel=False, transposed=False, native_impl=False",
    pac.pacconv2d: "input, kernel, weight, bias=None, stride=1, padding=0, dilation=1, "
    "shared_filters=False, native_impl=False",
    pac.pacconv_transpose2d: "input, kernel, weight, bias=None, stride=1, padding=0, "
    "output_padding=0, dilation=1, shared_filters=False, native_impl=False",
    pac.pacpool2d: "input, kernel, kernel_size, stride=1, padding=0, dilation=1, native_impl=False",
    pac.nd2col: "input_nd, kernel_size, stride=1, padding=0, output_padding=0, dilation=1, "
    "transposed=False, use_pyinn_if_possible=False",
    pac.PacCRF: CRF,
    pac.PacCRFLoose: CRF,
    pac.PacCRF.add_pairwise_kernel: PAIRWISE,
    pac.PacCRFLoose.add_pairwise_kernel: PAIRWISE,
    pac.PacCRF.forward: "self, unary, edge_feat, edge_kernel=None, logQ=None",
    pac.PacCRFLoose.forward: "self, unary, edge_feat, edge_kernel=None",
    pac.create_position_feats: "shape, scales=None, bs=1, device=None",
    pac.create_YXRGB: "img, yx_scale=None, rgb_scale=None, scales=None",
}


@pytest.mark.parametrize("function", POSITIONAL, ids=lambda function: function.__qualname__)
def test_positional_arguments_are_pacnets(function):
    parameters = inspect.signature(function).parameters.values()
    found = [str(p.replace(annotation=p.empty)) for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert ", ".join(found) == POSITIONAL[function]


def test_the_one_line_brings_every_name():
    names = {}
    exec("from pacx.adapters.torch import *", names)
    layers = {f"Pac{kind}{rank}d" for kind in ("Conv", "ConvTranspose", "Pool") for rank in "123"}
    others = {function.__name__ for function in POSITIONAL if "." not in function.__qualname__}
    assert names.keys() - {"__builtins__"} == layers | others


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_constant_guide_gives_pytorchs_convolution(rank, groups):
    layer = getattr(pac, f"PacConv{rank}d")(4, 6, 3, stride=2, groups=groups)
    plain = getattr(nn, f"Conv{rank}d")(4, 6, 3, stride=2, groups=groups)
    layer.weight.data[:], layer.bias.data = plain.weight.data, plain.bias.data
    x = torch.randn(2, 4, *(5, 6, 7)[:rank])
    assert_close(layer(x, torch.ones_like(x)), plain(x))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_transposed_weight_is_pytorchs_flipped(rank, groups):
    layer = getattr(pac, f"PacConvTranspose{rank}d")(4, 6, 3, 2, 1, 1, groups=groups)
    plain = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, 2, 1, 1, groups=groups)
    layer.weight.data, layer.bias.data = plain.weight.flip([*range(2, 2 + rank)]), plain.bias.data
    x = torch.randn(1, 4, *(4, 5, 6)[:rank])
    expected = plain(x)
    assert_close(layer(x, torch.zeros_like(expected)), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_normalised_pooling_on_a_flat_guide_is_an_average(rank):
    x = torch.randn(2, 3, *(5, 6, 7)[:rank])
    layer = getattr(pac, f"PacPool{rank}d")(3, 2, "same", normalize_kernel=True)
    plain = getattr(nn, f"AvgPool{rank}d")(3, 2, 1, count_include_pad=False)
    assert_close(layer(x, torch.ones_like(x)), plain(x))


@pytest.mark.parametrize("kind", models.LAYERS)
def test_unbatched_input(kind):
    layer, x, guide = models.build(kind, batch=1)
    mask = torch.rand_like(x[:, :1]) > 0.3
    assert_close(layer(x[0], guide[0]), layer(x, guide)[0])
    assert_close(layer(x[0], guide[0], mask=mask[0]), [t[0] for t in layer(x, guide, mask=mask)])
    kernel, output_mask = layer.compute_kernel(guide[0], mask[0])
    assert_close((kernel[None], output_mask[None]), layer.compute_kernel(guide, mask))
    assert_close(layer(x[0], None, kernel), layer(x, guide, mask=mask)[0][0])


@pytest.mark.parametrize("kind", models.LAYERS)
def test_a_ready_kernel_leaves_the_guide_unused(kind):
    layer, x, guide = models.build(kind)
    kernel, output_mask = layer.compute_kernel(guide)
    assert output_mask is None
    assert_close(layer(x, "unused", kernel), layer(x, guide))


def test_options_read_back():
    layer = pac.PacConvTranspose2d(2, 2, [3, 5], np.int64(2), 1, 1, 1, 0, "inv_1_2", native_impl=7)
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.output_padding, layer.dilation
    assert geometry == ((3, 5), (2, 2), (1, 1), (1, 1), (1, 1))
    assert (layer.in_channels, layer.out_channels, layer.bias, layer.groups) == (2, 2, None, 1)
    assert (layer.kernel_type, layer.smooth_kernel_type) == ("inv_1_2", "none")
    assert (layer.filler, layer.native_impl, layer.shared_filters) == ("uniform", 7, False)
    assert repr(layer) == (
        "PacConvTranspose2d(2, 2, kernel_size=(3, 5), stride=(2, 2), padding=(1, 1), "
        "output_padding=(1, 1), kernel_type='inv_1_2', bias=False)"
    )


def test_a_changed_option_takes_effect():
    layer, x, guide = models.build("conv")
    before = layer(x, guide)
    layer.stride = [2, 2]
    assert_close(layer(x, guide), before[..., ::2, ::2])
    layer.stride = 0
    with pytest.raises(ValueError, match="stride"):
        layer(x, guide)


def test_a_subclass_computes_its_own_kernel():
    class Doubled(pac.PacConv2d):
        def compute_kernel(self, input_for_kernel, input_mask=None):
            kernel, output_mask = super().compute_kernel(input_for_kernel, input_mask)
            return 2 * kernel, output_mask

    layer, plain = Doubled(2, 3, 3, bias=False), pac.PacConv2d(2, 3, 3, bias=False)
    plain.weight.data = 2 * layer.weight.data
    x, guide, mask = torch.randn(1, 2, 6, 6), torch.randn(1, 3, 6, 6), torch.rand(1, 1, 6, 6) > 0.3
    assert_close(layer(x, guide), plain(x, guide))
    holed = x.masked_fill(~mask, torch.nan)
    assert_close(layer(holed, guide, mask=mask), plain(holed, guide, mask=mask))
    plain.compute_kernel = layer.compute_kernel
    assert_close(plain(x, guide), 2 * layer(x, guide))


def test_a_parametrised_weight():
    layer, x, guide = models.build("conv")
    expected = layer(x, guide)
    assert_close(nn.utils.parametrizations.weight_norm(layer)(x, guide), expected)


@pytest.mark.parametrize(
    ("layer", "parameters", "buffers"),
    [
        (pac.PacPool2d(3), {}, {}),
        (
            pac.PacPool3d(3, 1, 0, 1, "inv_0_1_asym", "full_5", True, out_channels=4),
            {"inv_alpha": (4,), "inv_lambda": (4,), "smooth_kernel": (1, 1, 5, 5, 5)},
            {},
        ),
        (
            pac.PacPool1d(3, 1, 0, 1, "inv_0_1_fixed", "average_3", True),
            {},
            {"inv_alpha": (), "inv_lambda": (), "smooth_kernel": (1, 1, 3)},
        ),
        (
            pac.PacConv2d(2, 2, 3, shared_filters=True, filler="pool"),
            {"bias": (2,)},
            {"weight": (1, 1, 3, 3)},
        ),
    ],
)
def test_state(layer, parameters, buffers):
    assert {name: tensor.shape for name, tensor in layer.named_parameters()} == parameters
    assert {name: t.shape for name, t in layer.state_dict().items()} == parameters | buffers


def test_starting_values_of_the_affinity():
    layer = pac.PacPool2d(3, 1, 0, 1, "inv_1e-1_-0.7", "gaussian", dtype=torch.float64)
    assert (layer.inv_alpha.item(), layer.inv_lambda.item()) == (0.1, -0.7)
    assert (layer.smooth_kernel[0, 0] * 16).tolist() == [[1, 2, 1], [2, 4, 2], [1, 2, 1]]
    full = pac.PacPool2d(3, smooth_kernel_type="full_5").smooth_kernel
    assert_close(full, torch.full((1, 1, 5, 5), 1 / 25))


@pytest.mark.parametrize(
    ("layer", "bound"),
    [
        (lambda: pac.PacConv2d(8, 200, 5), 1 / sqrt(8 * 25)),
        (lambda: pac.PacConvTranspose1d(8, 200, 5, groups=4), 1 / sqrt(2 * 5)),
        (lambda: pac.PacConv2d(200, 200, 15, shared_filters=True), 200 / sqrt(200 * 225)),
    ],
)
def test_uniform_filler(layer, bound):
    for tensor in layer().parameters():
        assert 0.9 * bound < tensor.max() <= bound
        assert 0.9 * bound < -tensor.min() <= bound


def test_perturbed_filler_and_reset():
    exact = pac.PacConv2d(4, 4, 5, filler="crf").weight
    layer = pac.PacConv2d(4, 4, 5, filler="crf_perturbed")
    layer.weight.data.zero_()
    layer.reset_parameters()
    assert 0.0004 < (layer.weight - exact).abs().max() < 0.000501


@pytest.mark.parametrize("normalize", [False, True])
def test_linear_filler_interpolates(normalize):
    layer = pac.PacConvTranspose3d(2, 2, 5, 2, 2, filler="linear", normalize_kernel=normalize)
    x = torch.randn(1, 2, 5, 5, 5)
    expected = nn.functional.interpolate(x, size=9, mode="trilinear", align_corners=True)
    inner = (..., *[slice(1, -1)] * 3)
    assert_close(layer(x, torch.zeros(1, 1, 9, 9, 9))[inner], expected[inner])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kernel_size": 8}, ValueError, "kernel_size.*odd"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size.*one per spatial axis"),
        ({"kernel_size": 3.0}, TypeError, "kernel_size"),
        ({"stride": 0}, ValueError, "stride"),
        ({"padding": "same"}, ValueError, "padding"),
        ({"output_padding": 1}, ValueError, "output_padding"),
        ({"in_channels": 0}, ValueError, "in_channels"),
        ({"groups": 3}, ValueError, "groups"),
        ({"kernel_type": "gausian"}, ValueError, "kernel_type"),
        ({"kernel_type": "inv_1_x"}, ValueError, "kernel_type"),
        ({"kernel_type": "inv_1_nan"}, ValueError, "kernel_type"),
        ({"kernel_type": "inv_1_2_fix"}, ValueError, "kernel_type"),
        ({"kernel_type": None}, TypeError, "kernel_type"),
        ({"smooth_kernel_type": "full_4"}, ValueError, "smooth_kernel_type"),
        ({"smooth_kernel_type": "average_99999"}, ValueError, "smooth_kernel_type"),
        ({"normalize_kernel": "no"}, TypeError, "normalize_kernel"),
        ({"shared_filters": True, "out_channels": 4}, ValueError, "shared_filters"),
        ({"shared_filters": True, "groups": 2}, ValueError, "shared_filters"),
        ({"filler": "xavier"}, ValueError, "filler.*uniform"),
        ({"filler": "pool"}, ValueError, "filler.*needs shared_filters"),
        ({"filler": "crf", "out_channels": 4}, ValueError, "filler.*equal"),
        ({"filler": "crf", "groups": 2}, ValueError, "filler.*groups=1"),
        ({"filler": "linear", "stride": 3}, ValueError, "filler.*2 \\* stride - 1"),
        ({"backend": "numba"}, ValueError, "backend.*numba_cpu"),
        ({"dtype": torch.int64}, TypeError, "dtype"),
    ],
)
def test_refused_options(options, error, message):
    with pytest.raises(error, match=message):
        pac.PacConvTranspose2d(**{"in_channels": 2, "out_channels": 2, "kernel_size": 3, **options})


def test_options_that_one_kind_of_layer_refuses():
    with pytest.raises(ValueError, match="transposed"):
        pac.PacConv2d(2, 2, 3, filler="linear")
    with pytest.raises(ValueError, match="out_channels"):
        pac.PacPool2d(3, kernel_type="inv_0_1", channel_wise=True)


X, GUIDE = torch.ones(1, 2, 8, 8), torch.ones(1, 3, 8, 8)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((torch.ones(1, 2, 9, 9), GUIDE), ValueError, r"\(1, 3, 8, 8\).*\(1, 2, 9, 9\)"),
        ((X, None, torch.ones(1, 3, 3, 3, 8, 8)), ValueError, r"3 heads.*\(1, H, 3, 3, 8, 8\)"),
        ((X[:, :1], GUIDE), ValueError, r"\(1, 1, 8, 8\)"),
        ((X[0, 0], GUIDE), ValueError, "input_2d has shape"),
        ((X[0], GUIDE), ValueError, "input_for_kernel has shape"),
        ((X, GUIDE[0]), ValueError, "guide has shape"),
        ((X, GUIDE, None, GUIDE), ValueError, "mask has shape"),
        ((X, None), TypeError, "input_for_kernel is NoneType"),
        ((X.numpy(), GUIDE), TypeError, "input_2d is numpy.ndarray"),
        ((X, GUIDE.numpy()), TypeError, "input_for_kernel is numpy.ndarray"),
        ((X.long(), GUIDE), TypeError, "x has dtype int64"),
        ((X, GUIDE.cfloat()), TypeError, "guide has dtype complex64"),
        ((X.to_sparse(), GUIDE), TypeError, "x is a sparse"),
        ((X, GUIDE.to("meta")), ValueError, "guide is on meta, expected cpu"),
    ],
)
def test_a_refused_call_and_then_a_valid_one(shared, inputs, error, message):
    layer = pac.PacConv2d(2, 2, 3, padding=1, bias=False, shared_filters=shared)
    before = layer(X, GUIDE)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(error, match=message):
            layer(*inputs)
    assert torch.equal(layer(X, GUIDE), before)


def test_the_layers_backend_beats_the_contexts(launches):
    with pacx.use_backend("numba_cpu"):
        pac.PacPool2d(3, backend="reference")(X, GUIDE)
    assert len(launches) == 1
