"""Pixel-adaptive convolution (Su et al., CVPR 2019) for NumPy, CuPy, PyTorch and JAX."""

from pacx import _checkout, image  # noqa: F401
from pacx.adapters.when_imported import register_with_torch as _register_with_torch
from pacx.affinity import DotProduct, Gaussian, InversePower
from pacx.api import adapting_kernel, conv, conv_transpose, pool, pool_transpose, vjp
from pacx.kernels import backends
from pacx.settings import set_num_threads, use_backend

__version__ = "0.1.0"

__all__ = [
    "DotProduct",
    "Gaussian",
    "InversePower",
    "adapting_kernel",
    "backends",
    "conv",
    "conv_transpose",
    "image",
    "pool",
    "pool_transpose",
    "set_num_threads",
    "use_backend",
    "vjp",
]

_register_with_torch()
