"""pacnet's functions equal the layers, which the recorded cases hold."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from pacx.adapters import torch as pac

STAGES = [
    {},
    {"kernel_type": "inv_0.2_-0.7_asym", "smooth_kernel_type": "full_3"},
    {"smooth_kernel_type": "gaussian", "normalize_kernel": True},
]


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("native_impl", [False, True])
def test_two_stages_equal_the_layers(stage, shared, native_impl):
    small, large = random(2, 2, 4, 5), random(2, 2, 8, 10)
    options = {"shared_filters": shared, "dtype": torch.float64, **stage}

    down = pac.PacConv2d(2, 2, 3, 2, 1, **options)
    kernel, none = pac.packernel2d(large, None, 3, 2, 1, native_impl=native_impl, **stage)
    found = pac.pacconv2d(large, kernel, down.weight, down.bias, 2, 1, 1, shared, native_impl)
    assert none is None
    assert_close(found, down(large, large))
    pooled = pac.pacpool2d(large, kernel, 3, 2, 1, 1, native_impl)
    assert_close(pooled, pac.PacPool2d(3, 2, 1, dtype=torch.float64, **stage)(large, large))

    up, mask = pac.PacConvTranspose2d(2, 2, 3, 2, 1, 1, **options), small[:, :1] > 0.5
    kernel, valid = pac.packernel2d(large, mask, 3, 2, 1, 1, transposed=True, **stage)
    found = pac.pacconv_transpose2d(
        small, kernel, up.weight, up.bias, 2, 1, 1, 1, shared, native_impl
    )
    assert_close((found, valid), up(small, large, mask=mask))


def test_given_tensors_beat_the_type_strings():
    guide = random(1, 2, 4, 5)
    given = {
        "inv_alpha": torch.tensor([0.5, 0.5]),
        "inv_lambda": torch.tensor(2.0),
        "smooth_kernel": torch.ones(1, 1, 1, 1),
    }
    found, _ = pac.packernel2d(
        guide, None, 3, 1, 0, 0, 1, "inv_9_9", "average_5", channel_wise=True, **given
    )
    expected, _ = pac.packernel2d(guide, kernel_size=3, kernel_type="inv_0.5_2", channel_wise=True)
    assert_close(found, expected)


def test_gradcheck_through_both_stages():
    def function(x, guide, weight, bias, alpha, exponent, smoothing):
        kernel, _ = pac.packernel2d(
            guide, None, 3, 1, 2, 0, 2, "inv_0_1", "full_3", smoothing, alpha, exponent
        )
        return pac.pacconv2d(x, kernel, weight, bias, padding=2, dilation=2)

    shapes = (1, 2, 3, 4), (1, 2, 3, 4), (2, 2, 3, 3), (2,), (1,), (), (1, 1, 3, 3)
    assert gradcheck(function, [random(*shape) for shape in shapes], rtol=1e-3, atol=1e-8)


def test_a_ready_kernel_may_be_even_and_grouped():
    x, weight = torch.randn(1, 4, 6, 6), torch.randn(6, 2, 2, 4)
    found = pac.pacconv2d(x, torch.ones(1, 1, 2, 4, 5, 3), weight, groups=2)
    assert_close(found, torch.nn.functional.conv2d(x, weight, groups=2))


def test_nd2col_equals_unfold():
    x, geometry = random(2, 3, 7, 9), {"stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)}
    columns = pac.nd2col(x, (2, 3), **geometry)
    assert columns.shape == (2, 3, 2, 3, 4, 11)
    assert_close(columns.view(2, 18, 44), torch.nn.functional.unfold(x, (2, 3), **geometry))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", [0, 5])
def test_transposed_nd2col_gives_pytorchs_convolution(rank, padding):
    x, weight = random(1, 2, *(4, 5, 6)[:rank]), random(2, 1, *[3] * rank)
    columns = pac.nd2col(x, 3, 3, padding, 1, 2, transposed=True)
    found = torch.tensordot(weight[:, 0], columns[0], 1 + rank)
    plain = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    flipped = weight.flip([*range(2, 2 + rank)])
    assert_close(found, plain(x, flipped, None, 3, padding, 1, dilation=2)[0, 0])


X, KERNEL, WEIGHT = torch.ones(1, 2, 4, 4), torch.ones(1, 1, 3, 3, 2, 2), torch.ones(2, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pac.packernel2d(X), ValueError, "kernel_size"),
        (lambda: pac.packernel2d(X, None, 3, kernel_type=None), TypeError, "kernel_type"),
        (lambda: pac.packernel2d(X, None, 3, smooth_kernel=WEIGHT), ValueError, "smooth_kernel"),
        (lambda: pac.pacconv2d(X[0], KERNEL, WEIGHT), ValueError, "input has shape"),
        (lambda: pac.pacconv2d(X, None, WEIGHT), TypeError, "kernel"),
        (lambda: pac.pacconv2d(X, KERNEL, WEIGHT, shared_filters=True), ValueError, "weight"),
        (lambda: pac.pacpool2d(X, KERNEL, 3, padding=1), ValueError, "kernel has shape"),
        (lambda: pac.nd2col(X[0, 0], 3), ValueError, "input_nd"),
        (lambda: pac.nd2col(X, 5), ValueError, "too small"),
    ],
)
def test_refused_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
