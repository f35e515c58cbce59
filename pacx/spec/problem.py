"""What a call asks for, as plain hashable values.

Operands go by one set of names everywhere: `x`, `guide`, `kernel`, `mask`, `weight`, `bias` and
the affinity's `PARAMETERS`.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from pacx.spec.geometry import Geometry, Shape

Array = Any  # of NumPy, CuPy, PyTorch, JAX or Numba
Operator = Literal["conv", "pool", "kernel"]
AffinityKind = Literal["gaussian", "inverse_power"]
PerAxis = int | tuple[int, ...]

PARAMETERS = ("sigma", "spatial_sigma", "alpha", "exponent", "smoothing")
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Numbers(NamedTuple):
    """An affinity parameter that came as plain numbers, flattened in C order."""

    name: str
    shape: Shape
    values: tuple[float, ...]


class Options(NamedTuple):
    """Everything about a call but its arrays. It holds no size, so it serves any image."""

    operator: Operator  # "kernel" is adapting_kernel
    transposed: bool
    kernel_size: PerAxis | None  # None for conv, whose weight has it
    stride: PerAxis
    padding: PerAxis | Literal["same"]
    output_padding: PerAxis
    dilation: PerAxis
    groups: int
    affinity: AffinityKind | None  # None when the caller brings the kernel
    channel_wise: bool
    asymmetric: bool
    normalize: bool
    return_mask: bool
    numbers: tuple[Numbers, ...]


class Call(NamedTuple):
    """A call as an adapter gets it. Absent operands are left out of `arrays`."""

    options: Options
    arrays: dict[str, Array]
    backend: str | None  # None: the default for the arrays' device


class Problem(NamedTuple):
    """A call whose shapes have been checked, as a backend gets it."""

    options: Options
    geometry: Geometry
    batch: int
    in_channels: int  # 0 for adapting_kernel
    out_channels: int  # 0 for adapting_kernel
    guide_channels: int  # 0 when the caller brings the kernel
    heads: int
    masked: bool

    @property
    def result_shape(self) -> Shape:
        if self.options.operator == "kernel":
            return (self.batch, self.heads, *self.geometry.window, *self.geometry.output)
        return (self.batch, self.out_channels, *self.geometry.output)

    @property
    def output_mask_shape(self) -> Shape:
        return (self.batch, 1, *self.geometry.output)

    @property
    def has_divisor(self) -> bool:
        """Without one, the output mask is true everywhere."""
        return self.masked or self.options.normalize
