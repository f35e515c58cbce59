"""A fused function gives on CuPy arrays, in one kernel, what it gives on NumPy's."""

import importlib
from math import inf

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pacx.image import bilateral_filter, denoise, refine_labels, upsample
from pacx.image.arrays import cast, clamp, namespace, positions, sort, take, take_along
from pacx.image.denoising import plan_denoising
from pacx.image.fusion import fused, fused_reduction
from pacx.image.operands import Operands
from pacx.image.statistics import center, centered_integers
from pacx.image.upsampling import auto
from tests import virtual_gpu
from tests.image.scenes import defaults, noise, two_regions


def on_both(function, *arguments):
    """Its results on the device and on the host, as two lists of NumPy arrays."""
    moved = [cupy.asarray(each) if isinstance(each, np.ndarray) else each for each in arguments]
    found, expected = function(*moved), function(*arguments)
    if not isinstance(expected, tuple):
        found, expected = [found], [expected]
    assert [(a.shape, a.dtype) for a in found] == [(a.shape, a.dtype) for a in expected]
    return zip([each.get() for each in found], expected, strict=True)


@fused
def moved_about(x, shift):
    xp = namespace(x)
    index = clamp((positions(slice(-5, 21, 2), x) * 3 - shift) // 4, 0, x.shape[3] - 1)
    joined = xp.concat([x[:, ::-1, 1:, :], x[:, :1, :-1, :] * 2], axis=1)
    turned = xp.reshape(xp.permute_dims(joined, (0, 3, 1, 2)), (2, 1, 11, -1, 2))
    return take(joined, index, 3), xp.stack([turned[:, 0, ..., -1], -turned[:, 0, ..., 0]], axis=2)


def test_views_gathers_and_joins():
    for found, expected in on_both(moved_about, noise(2, 3, 10, 11), 9):
        assert_array_equal(found, expected)


@fused
def softmax(x):
    xp = namespace(x)
    odds = xp.exp(x - xp.max(x, axis=1, keepdims=True))
    return odds / xp.sum(odds, axis=1, keepdims=True)


def test_any_strides_and_a_nan_that_stays_in_its_pixel():
    x = noise(2, 9, 30, 21) * 200
    x[1, 4, 5, 6] = np.nan
    found = softmax(cupy.asarray(x).transpose(0, 3, 1, 2)[:, :, ::-2]).get()
    assert_allclose(found, softmax(x.transpose(0, 3, 1, 2)[:, :, ::-2]), rtol=1e-4, atol=1e-30)
    assert np.isnan(found).sum() == 21


@pytest.mark.virtual
def test_it_is_one_launch_and_another_size_or_number_compiles_nothing(monkeypatch):
    texts, raw_kernel = [], cupy.RawKernel
    monkeypatch.setattr(cupy, "RawKernel", lambda *a: texts.append(a[0]) or raw_kernel(*a))
    scaled = fused(lambda x, factor: softmax(x[..., 1:] * factor))
    for shape, factor in [((1, 3, 20, 30), 2.0), ((1, 3, 31, 17), 0.7)]:
        x = cupy.asarray(noise(*shape))
        with virtual_gpu.trace() as calls:
            scaled(x, factor)
        assert [call.kind for call in calls if call.kind != "allocate"] == ["launch"]
    assert len(texts) == 2
    assert texts[0] == texts[1]


@fused_reduction
def ranked_and_summed(rows, ranks):
    xp = namespace(rows)
    return take_along(sort(rows), ranks), xp.sum(rows > 0, axis=(0, 2)), xp.min(rows, axis=2)


@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        ("float32", 1100),
        *[pytest.param(d, 70, marks=pytest.mark.exhaustive) for d in ("float64", "int32", "int64")],
    ],
)
def test_selection_equals_a_sort_with_ties_signs_and_extremes(dtype, length):
    rows = ((noise(1, 2, length) - 0.5) * 90).astype(dtype)
    rows[0, 1] = rows[0, 1] // 10
    rows[0, 0, :2] = (-inf, inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    ranks = np.array([[[0, 1, length - 1], [length // 3, length // 2, length - 2]]])
    for found, expected in on_both(ranked_and_summed, rows, ranks):
        assert_array_equal(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_are_read_and_rounded(dtype):
    importlib.import_module("ml_dtypes")  # which gives NumPy its bfloat16

    @fused
    def tripled(x):
        return cast(cast(x, "float32") * 3, dtype), namespace(x).isfinite(x)

    x = np.append(noise(99) * 50 - 25, [np.inf, np.nan]).astype(dtype)
    for found, expected in on_both(tripled, x):
        assert_array_equal(found.astype(float), expected.astype(float))


def test_a_branch_on_values_is_refused():
    with pytest.raises(TypeError, match="cannot branch"):
        fused(lambda x: x if x[0] > 0 else -x)(cupy.empty(3))


def surveyed(image, mask):
    """Every figure that a default comes from, of `(N, C, H, W)`."""
    options = defaults(denoise) | {"ndim": 2, "channel_axis": 1}
    options["mask"] = None if mask is None else mask[:, 0]
    operation = auto.plan(image.shape[2:], (99, 99), None, None, None)
    surveys = operation.surveys(Operands(image, image, mask, None)).values()
    return plan_denoising(image, **options).scale(), center(image), *[s.run() for s in surveys]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "channels", "offset"), [("uint8", 3, 0), ("float64", 1, 1e9), ("uint32", 2, 4e9)]
)
def test_surveys_of_a_batch_with_holes(dtype, channels, offset):
    scale = np.array([9, 40]).reshape(2, 1, 1, 1)
    image = (offset + 150 * two_regions(32, 43) + noise(2, channels, 32, 43) * scale).astype(dtype)
    mask = noise(2, 1, 32, 43, seed=1) > 0.05
    for found, expected in on_both(surveyed, image, mask if channels > 1 else None):
        assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.exhaustive
def test_wide_integers_keep_their_differences():
    ids = (noise(1, 2, 5, 9) * 100).astype(np.uint64) + np.uint64(2**63 - 50)
    for found, expected in on_both(centered_integers, ids, "float32"):
        assert_array_equal(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, **more: bilateral_filter(x, radius=2, **more), [(12, 20, 3)]),
        (upsample, [(7, 8), (12, 20, 3)]),
        (lambda x, g, **more: refine_labels(x > 99, g, steps=1, **more), [(9, 20), (9, 20, 3)]),
    ],
    ids=["filter", "auto", "refine"],
)
def test_bytes(function, shapes):
    arrays = [(noise(*shape) * 255).astype(np.uint8) for shape in shapes]
    found, expected = function(*map(cupy.asarray, arrays)), function(*arrays, backend="reference")
    assert found.dtype == expected.dtype
    assert_allclose(found.get(), expected, atol=1 if expected.dtype == "uint8" else 1e-4)
