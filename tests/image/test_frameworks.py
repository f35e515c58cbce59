"""PyTorch and JAX arrays give NumPy's results, and true gradients."""

import subprocess
import sys
from functools import partial

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pacx.image import bilateral_filter, denoise, refine_labels, upsample
from tests.image.scenes import noise, wide_filter

HOLED = noise(6, 7, 2)
HOLED[2, 3, 0] = np.nan
CALLS = {
    "filter": (partial(bilateral_filter, radius=2, mode="reflect"), (HOLED, noise(6, 7, 3))),
    "own guide": (partial(bilateral_filter, radius=2), (HOLED,)),
    "denoise": (denoise, (HOLED,)),
    "wide": (partial(wide_filter, sigma_spatial=3, sigma_color=0.3), (HOLED, noise(6, 7))),
    "points": (partial(upsample, sampling="point"), (HOLED, noise(9, 14))),
    "blend": (upsample, (HOLED, noise(9, 14))),
    "many channels": (upsample, (noise(3, 4, 25), noise(7, 9))),
    "areas": (partial(upsample, sampling="area"), (HOLED, noise(9, 14))),
    "refine": (partial(refine_labels, steps=2, strength=0.3), (HOLED, noise(6, 7, 3))),
}
each_call = pytest.mark.parametrize(("function", "arrays"), CALLS.values(), ids=CALLS)
SLOW_IN_XLA = ("areas", "blend", "denoise", "wide", "many channels", "own guide")


def slope(function, arrays):
    """Random directions, and the derivative along them of the sum of squares, by differences."""
    directions = [noise(*array.shape, seed=5) - 0.5 for array in arrays]

    def loss(step):
        moved = [a + step * d.astype(float) for a, d in zip(arrays, directions, strict=True)]
        return (function(*moved, backend="reference") ** 2).sum()

    return directions, (loss(1e-7) - loss(-1e-7)) / 2e-7


@each_call
def test_torch(function, arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors)
    assert_allclose(result.detach(), function(*arrays), atol=1e-5)
    gradients = torch.autograd.grad((result**2).sum(), tensors)
    directions, expected = slope(function, arrays)
    found = [(g.numpy() * d).sum() for g, d in zip(gradients, directions, strict=True)]
    assert_allclose(sum(found), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        pytest.param(*call, id=name, marks=[pytest.mark.exhaustive] * (name in SLOW_IN_XLA))
        for name, call in CALLS.items()
    ],
)
def test_jax_under_jit_vmap_and_grad(function, arrays):
    def loss(arrays):
        result = function(*arrays)
        return (result**2).sum(), result

    batch = [jnp.asarray(np.stack([2 * array[::-1], array])) for array in arrays]
    gradients, results = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(batch)
    assert_allclose(results[1], function(*arrays), atol=1e-5)
    directions, expected = slope(function, arrays)
    found = [(np.asarray(g)[1] * d).sum() for g, d in zip(gradients, directions, strict=True)]
    assert_allclose(sum(found), expected, rtol=1e-3)


@each_call
def test_any_array_with_a_namespace(function, arrays):
    found = function(*map(array_api_strict.asarray, arrays))
    assert found.__array_namespace__() is array_api_strict
    assert_allclose(np.from_dlpack(found), function(*arrays), atol=1e-5)


@each_call
def test_torch_neither_reads_values_nor_copies_tables_from_the_host(function, arrays):
    """Either would wait on a GPU. Meta tensors take the same way, and have no values to read."""
    sources = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            sources.extend(tensor.device.type for tensor in tensors)
            return operator(*args, **kwargs or {})

    tensors = [torch.empty(array.shape, device="meta") for array in arrays]
    with Watch():
        found = function(*tensors)
    assert found.shape == function(*arrays).shape
    assert set(sources) == {"meta"}


@pytest.mark.exhaustive
@each_call
def test_torch_compiles_it_whole(function, arrays):
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: function(*given), backend="eager", fullgraph=True)
    assert_allclose(compiled(*map(torch.tensor, arrays)), function(*arrays), atol=1e-5)


def test_an_array_with_no_namespace_is_told_how_to_get_one():
    class OnDevice:
        __cuda_array_interface__ = None

    with pytest.raises(TypeError, match=r"image must be an array .* cupy.asarray views it"):
        bilateral_filter(OnDevice())


def test_sigma_color_can_be_learned():
    image, sigma = noise(6, 7), torch.tensor(0.3, requires_grad=True)
    (bilateral_filter(torch.tensor(image), sigma_color=sigma) ** 2).sum().backward()
    ends = [
        bilateral_filter(image.astype(float), sigma_color=s, backend="reference")
        for s in (0.3001, 0.2999)
    ]
    assert_allclose(sigma.grad, (ends[0] ** 2 - ends[1] ** 2).sum() / 0.0002, rtol=1e-3)


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16"])
def test_narrow_dtypes_with_a_mask(convert, dtype):
    low, guide = (noise(4, 5) * 200).astype(dtype), (noise(10, 12, 3) * 255).astype("uint8")
    mask = noise(4, 5, seed=1) > 0.3
    found = np.asarray(upsample(convert(low), convert(guide), mask=convert(mask)))
    assert found.dtype == dtype
    assert_allclose(found, upsample(low, guide, mask=mask), atol=1)


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        array_api_strict.asarray,
        pytest.param(jnp.asarray, marks=pytest.mark.exhaustive),
    ],
)
def test_wide_integers_with_a_mask(convert):
    mask = noise(6, 7, seed=1) > 0.6
    image = np.where(mask, noise(6, 7) * 50, -(2**31)).astype(np.int32)
    found = bilateral_filter(convert(image), mask=convert(mask))
    assert_allclose(np.from_dlpack(found), bilateral_filter(image, mask=mask), atol=1)


def test_mixed_kinds_are_refused():
    with pytest.raises(TypeError, match="mask is a NumPy array, expected a torch tensor"):
        bilateral_filter(torch.ones(4, 4), mask=np.ones((4, 4), bool))


def test_plain_import_reaches_image_and_loads_no_framework():
    heavy = "{'torch', 'jax', 'cupy', 'numba', 'dask', 'PIL'}"
    code = f"import sys, pacx; pacx.image.upsample; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
