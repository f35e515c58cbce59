"""Every backend on `size`, `center`, `DotProduct`, `logits` and `border`, without `reference`."""

import numpy as np
import pytest

import pacx
from pacx.testing import relative_error
from tests import recorded
from tests.backends.differences import assert_gradients_equal_differences
from tests.helpers import noise


@pytest.mark.parametrize("case", recorded.upsamplers(), ids=lambda case: case["name"])
def test_recorded_upsampler(target, case):
    arrays, options = recorded.arrays(case, "upsamplers.npz"), dict(case["options"])
    if fields := dict(case["affinity"] or {}):
        options["affinity"] = getattr(pacx, fields.pop("kind"))(**fields)
    given = {name: arrays.get(name) for name in ("x", "guide", "center", "logits", "kernel")}
    y, pullback = target.vjp(pacx.pool, **given, **options)
    assert relative_error(y, arrays["y"]) <= case["tolerance"]
    gradients = pullback(arrays["grad_y"]) if "grad_y" in arrays else {}
    for key in [key for key in arrays if key.startswith("grad/")]:
        assert (
            relative_error(gradients[key.removeprefix("grad/")], arrays[key]) <= case["tolerance"]
        )


@pytest.mark.parametrize("length", [1, 2, 3, 9])
@pytest.mark.parametrize("border", ["zeros", "edge", "reflect"])
def test_a_border_reads_what_numpy_pads_with(target, border, length):
    x, guide, weight = noise((1, 2, length), (1, 2, length), (3, 2, 5), dtype="float64")
    mask = np.linspace(0.5, 2, length).reshape(1, 1, -1)

    def padded(image, outside=0):
        mode = {"constant_values": outside} if border == "zeros" else {"mode": border}
        return np.pad(image, ((0, 0), (0, 0), (4, 4)), **mode)

    options = {"dilation": 2, "normalize": True}
    y = target.run(pacx.conv, x, guide, weight, padding=4, border=border, mask=mask, **options)
    expected = target.run(
        pacx.conv, padded(x), padded(guide), weight, mask=padded(mask, 1), **options
    )
    assert relative_error(y, expected) < 1e-12


def test_cells_and_their_offsets_by_hand(target):
    guide = np.zeros((1, 1, 3))
    affinity = pacx.Gaussian(spatial_sigma=2.0)
    kernel = target.run(pacx.adapting_kernel, guide, 3, size=7, affinity=affinity)
    cells = np.array([0, 0, 1, 1, 1, 2, 2]) + np.array([[-1], [0], [1]])
    offsets = cells + 0.5 - (np.arange(7) + 0.5) * 3 / 7
    np.testing.assert_allclose(kernel[0, 0], np.exp(-(offsets**2) / 8), rtol=1e-12)


def test_a_shifted_window_keeps_its_center_and_moves_its_offsets(target):
    guide = np.arange(6.0).reshape(1, 1, 6) ** 2 / 10
    options = {"dilation": 2, "padding": "same", "border": "shift"}
    kernel = target.run(pacx.adapting_kernel, guide, 3, affinity=pacx.Gaussian(1, 3), **options)
    taps = np.array([0, 1, 0, 1, 0, 1]) + np.array([[0], [2], [4]])
    exponent = (guide[0, 0, taps] - guide[0, 0]) ** 2 + ((taps - np.arange(6)) / 3) ** 2
    np.testing.assert_allclose(kernel[0, 0], np.exp(-exponent / 2), rtol=1e-12)


@pytest.mark.parametrize("ratio", [1, 100])
@pytest.mark.parametrize("length", [1, 4])
def test_huge_scores_pick_the_best_tap(target, length, ratio):
    x = noise((1, 2, length))
    guide = np.arange(1, length + 1, dtype=np.float32).reshape(1, 1, -1)
    center = np.full((1, 1, length * ratio), 10_000, np.float32)
    options = {"size": length * ratio, "normalize": True, "affinity": pacx.DotProduct()}
    y, pullback = target.vjp(pacx.pool, x, guide, 3, center=center, **options)
    best = np.minimum(np.arange(length).repeat(ratio) + 1, length - 1)
    np.testing.assert_allclose(y, x[:, :, best], rtol=1e-6)
    assert all(np.isfinite(gradient).all() for gradient in pullback(y).values())


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_logits_of_minus_infinity_give_no_weight_and_no_gradient(target, guided, normalize):
    x, guide, logits = noise((1, 2, 3, 4), (1, 2, 3, 4), (1, 1, 3, 3, 6, 8))
    logits[..., 2, :] = logits[:, :, 0, 1] = -np.inf
    options = {"size": (6, 8), "logits": logits, "normalize": normalize, "return_mask": True}
    (y, mask), pullback = target.vjp(pacx.pool, x, guide if guided else None, 3, **options)
    assert (y[:, :, 2] == 0).all()
    assert y[:, :, 3].all()
    assert mask[0, 0].all(axis=1).tolist() == [row != 2 or not normalize for row in range(6)]
    gradients = pullback(np.ones_like(y))
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    assert not gradients["logits"][logits == -np.inf].any()


def test_a_masked_tap_is_zero_even_where_its_affinity_overflows(target):
    guide, mask = np.array([[[1, 1e4, 1]]], np.float32), np.array([[[True, False, True]]])
    options = {"padding": 1, "affinity": pacx.DotProduct(), "mask": mask}
    kernel = target.run(pacx.adapting_kernel, guide, 3, **options)
    assert kernel[0, 0, 2, 0] == kernel[0, 0, 1, 1] == kernel[0, 0, 0, 2] == 0


@pytest.mark.parametrize("border", ["absent", "zeros", "reflect", "shift"])
@pytest.mark.parametrize("kind", [pacx.Gaussian, pacx.DotProduct])
def test_every_gradient_equals_a_finite_difference(target, kind, border):
    rng = np.random.default_rng(2)
    shapes = {"x": (2, 4, 3, 4), "guide": (1, 4, 3, 4), "center": (2, 4, 7, 8), "weight": (3, 3)}
    shapes["logits"] = (1, 1, 3, 3, 1, 1) if border == "zeros" else (1, 1, 3, 3, 7, 8)
    arrays = {name: rng.standard_normal(shape) / 2 for name, shape in shapes.items()}
    fields, own = ({"heads": 2}, "scale") if kind is pacx.DotProduct else ({}, "sigma")
    arrays[own] = rng.uniform(0.8, 1.5, fields.get("heads", 4))
    arrays["spatial_sigma"] = rng.uniform(0.8, 1.5, 2)
    options = {"kernel_size": 3, "size": (7, 8), "border": border, "normalize": border != "reflect"}
    options["mask"] = rng.random((2, 1, 3, 4)).round(1)

    def arguments(**given):
        affinity = kind(given.pop(own), given.pop("spatial_sigma"), **fields)
        return {**given, "affinity": affinity, **options}

    assert_gradients_equal_differences(target, pacx.pool, arguments, arrays, rng)


@pytest.mark.against_reference
@pytest.mark.parametrize("channels", [2, 8])
def test_an_even_window_moves_inward_too(target, channels):
    x, kernel = noise((1, channels, 9, 11), (1, 1, 2, 4, 9, 11))
    options = {"padding": "same", "dilation": 2, "border": "shift"}
    target.compare(pacx.pool, x, None, (2, 4), kernel=kernel, **options)
