"""Ready-made edge-aware operations on pictures and volumes.

They take NumPy, CuPy, PyTorch, JAX and Dask arrays with no batch axis.
"""

from pacx.image.api import bilateral_filter, refine_labels, upsample

__all__ = ["bilateral_filter", "refine_labels", "upsample"]
