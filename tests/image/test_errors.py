import dask.array as da
import numpy as np
import pytest

from pacx.image import bilateral_filter, denoise, refine_labels, upsample
from tests.image.scenes import noise

GREY, COLOUR = noise(8, 9), noise(8, 9, 3)


@pytest.mark.parametrize("function", [bilateral_filter, upsample, refine_labels])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"guide": noise(8, 9, 5)}, ValueError, "ambiguous: expected ndim=2 .* or ndim=3"),
        ({"guide": noise(1, 8, 9, 3, 1)}, ValueError, "or ndim: the number of spatial axes"),
        ({"guide": noise(9, 8)}, ValueError, r"spatial shape .*\(9, 8\)"),
        ({"guide": noise(8, 0)}, ValueError, "guide .* no empty axis"),
        ({"guide": [[1.0]]}, TypeError, "guide must be an array"),
        ({"guide": GREY.astype(complex)}, TypeError, "guide has dtype complex128"),
        ({"guide": np.ma.masked_less(GREY, 0.5)}, TypeError, "guide is a NumPy masked array"),
        ({"guide": da.ones((8, 9))[da.ones(8) > 0]}, ValueError, "guide .* known sizes"),
        ({"ndim": 3}, ValueError, "expected 3 spatial axes"),
        ({"ndim": 2.0}, TypeError, "ndim must be an integer"),
        ({"channel_axis": 3}, ValueError, "channel_axis is 3"),
        ({"sigma_color": 0}, ValueError, "sigma_color must be positive"),
        ({"sigma_color": np.nan}, ValueError, "sigma_color must be positive"),
        ({"sigma_color": (1, 2)}, ValueError, "sigma_color .* one per guide channel"),
        ({"sigma_color": "1"}, TypeError, "sigma_color must be a number"),
        ({"sigma_spatial": -1}, ValueError, "sigma_spatial must be positive"),
        ({"sigma_spatial": (1, 2, 3)}, ValueError, "sigma_spatial .* one per spatial axis"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'"),
    ],
)
def test_shared_arguments(function, change, error, message):
    with pytest.raises(error, match=message):
        function(GREY, **{"guide": COLOUR, **change})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bilateral_filter(GREY, mode="wrap"), "mode is 'wrap'"),
        (lambda: bilateral_filter(GREY, mode="nearest"), "mode is 'nearest', expected 'edge'"),
        (lambda: bilateral_filter(GREY, mode="mirror"), "mode is 'mirror', expected 'reflect'"),
        (lambda: bilateral_filter(GREY, exact=False, radius=3), "radius is 3, expected None"),
        (lambda: bilateral_filter(GREY, exact=False, mode="edge"), "expected 'inside'"),
        (lambda: bilateral_filter(COLOUR, exact=False, ndim=3), "exact=False is for pictures"),
        (lambda: denoise(GREY, noise=-1), "noise must not be negative"),
        (lambda: denoise(GREY, noise=np.inf), "noise must be finite"),
        (lambda: denoise(COLOUR, noise=[1, 2, 3]), "noise .* expected one number"),
        (lambda: bilateral_filter(GREY, radius=-1), "radius must be from 0"),
        (lambda: bilateral_filter(GREY, radius=10**6, mode="edge"), "radius needs a window"),
        (lambda: bilateral_filter(noise(400, 400), sigma_spatial=1e9), "sigma_spatial needs"),
        (lambda: bilateral_filter(COLOUR, mask=COLOUR > 0), r"mask .* expected \(8, 9\)"),
        (lambda: upsample(GREY, noise(64, 72), mask=noise(64, 72) > 0), r"expected \(8, 9\)"),
        (lambda: upsample(GREY, noise(64, 72), radius=2), r"radius is 2, .* \(4, 4\)"),
        (
            lambda: upsample(GREY, COLOUR, sampling="mean"),
            "sampling is 'mean', .* auto, point, area",
        ),
        (lambda: refine_labels(COLOUR, GREY, steps=-1), "steps must be from 0"),
        (lambda: refine_labels(COLOUR, GREY, strength=-1), "strength must be from 0"),
        (lambda: refine_labels(COLOUR, GREY, strength=np.nan), "strength must be finite"),
    ],
)
def test_own_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
