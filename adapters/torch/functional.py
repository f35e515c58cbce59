"""pacnet's functions: the two stages of a layer, apart."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pacx.adapters.torch import calls
from pacx.adapters.torch.adapter import check_tensor
from pacx.adapters.torch.kernel_types import parse_kernel_type, parse_smooth_kernel_type
from pacx.adapters.torch.layers import Padding, Sizes
from pacx.adapters.torch.unfold import unfold
from pacx.spec.checks.arrays import check_geometry
from pacx.spec.checks.values import check_flag, check_parameter
from pacx.spec.problem import Operator


def packernel2d(
    input: Tensor,
    mask: Tensor | None = None,
    kernel_size: Sizes = 0,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    kernel_type: str = "gaussian",
    smooth_kernel_type: str = "none",
    smooth_kernel: Tensor | None = None,
    inv_alpha: Tensor | float | None = None,
    inv_lambda: Tensor | float | None = None,
    channel_wise: bool = False,
    normalize_kernel: bool = False,
    transposed: bool = False,
    native_impl: object = False,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes the adapting kernel. Arguments not listed are as in the layers.

    Args:
        input: The guide, `(N, G, H, W)`: the size of the input or, if transposed, of the output.
        mask: `(N, 1, *input size)`, boolean or weights.
        smooth_kernel: `(1, 1, r, r)`, in place of the filter that `smooth_kernel_type` names.
        inv_alpha: One number or, channel-wise, `(G,)`, in place of that in `kernel_type`.
        inv_lambda: The same.

    Returns:
        `K` as `(N, G if channel_wise else 1, *kernel_size, H', W')`, and the boolean output mask
        `(N, 1, H', W')`, or None without a mask.
    """
    arrays = {"guide": _check_pictures(input)}
    if mask is not None:
        arrays["mask"] = check_tensor("mask", mask)
    inverse = parse_kernel_type(kernel_type)
    parameters: dict[str, Any] = {}
    if inverse is not None:
        parameters["alpha"] = inverse.alpha if inv_alpha is None else inv_alpha
        parameters["exponent"] = inverse.exponent if inv_lambda is None else inv_lambda
    if smooth_kernel is not None:
        arrays["smoothing"] = calls.shared_filter("smooth_kernel", smooth_kernel)
    elif smoothing := parse_smooth_kernel_type(smooth_kernel_type, rank=2):
        parameters["smoothing"] = [[a * b for a in smoothing.profile] for b in smoothing.profile]
    plain = []
    for name, value in parameters.items():
        numbers = check_parameter(name, value)
        if numbers is None:
            arrays[name] = check_tensor(name, value).flatten()
        else:
            plain.append(numbers)
    geometry = kernel_size, stride, padding, output_padding, dilation
    stage = kernel_type, channel_wise, check_flag("normalize_kernel", normalize_kernel)
    options = calls.options_for(
        "kernel", transposed, *geometry, 1, *stage, mask is not None, tuple(plain)
    )
    kernel, *masks = calls.run(options, arrays, backend)
    return kernel, masks[0] if masks else None


def pacconv2d(
    input: Tensor,
    kernel: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    shared_filters: bool = False,
    native_impl: object = False,
    *,
    groups: int = 1,
    backend: str | None = None,
) -> Tensor:
    """Convolves with `weight` times a ready adapting kernel.

    Args:
        input: `(N, C, H, W)`.
        kernel: `(N or 1, heads, kH, kW, H', W')`, where `heads` divides `C`.
        weight: `(O, C / groups, kH, kW)`, or `(1, 1, kH, kW)` with `shared_filters`.
        bias: `(O,)`.

    Returns:
        `(N, O, H', W')`.
    """
    geometry = stride, padding, 0, dilation
    return _convolve(False, input, kernel, weight, bias, geometry, shared_filters, groups, backend)


def pacconv_transpose2d(
    input: Tensor,
    kernel: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    shared_filters: bool = False,
    native_impl: object = False,
    *,
    groups: int = 1,
    backend: str | None = None,
) -> Tensor:
    """A transposed convolution with `weight` times a ready adapting kernel.

    Args:
        input: `(N, C, H, W)`.
        kernel: `(N or 1, heads, kH, kW, H', W')`, where `heads` divides `C`.
        weight: `(C, O / groups, kH, kW)`, or `(1, 1, kH, kW)` with `shared_filters`. It is flipped
            on both spatial axes compared with PyTorch's.
        bias: `(O,)`.

    Returns:
        `(N, O, H', W')`.
    """
    geometry = stride, padding, output_padding, dilation
    return _convolve(True, input, kernel, weight, bias, geometry, shared_filters, groups, backend)


def pacpool2d(
    input: Tensor,
    kernel: Tensor,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    native_impl: object = False,
    *,
    backend: str | None = None,
) -> Tensor:
    """Sums each channel over a window, weighted by a ready adapting kernel.

    Args:
        input: `(N, C, H, W)`.
        kernel: `(N or 1, heads, *kernel_size, H', W')`, where `heads` divides `C`.

    Returns:
        `(N, C, H', W')`.
    """
    options = calls.options_for("pool", False, kernel_size, stride, padding, 0, dilation)
    arrays = {"x": _check_pictures(input), "kernel": check_tensor("kernel", kernel)}
    return calls.run(options, arrays, backend)[0]


def nd2col(
    input_nd: Tensor,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    use_pyinn_if_possible: object = False,
) -> Tensor:
    """Copies out each output's window, with zeros for absent taps. The layers never need this.

    Args:
        input_nd: `(N, C, *space)` with one to three spatial axes.
        use_pyinn_if_possible: Accepted for pacnet's sake. It changes nothing.

    Returns:
        `(N, C, *kernel_size, *output)`.
    """
    shape = tuple(check_tensor("input_nd", input_nd).shape)
    if not 3 <= len(shape) <= 5:
        raise ValueError(
            f"input_nd has shape {shape}, expected (N, C, *space) with 1 to 3 spatial axes"
        )
    geometry = kernel_size, stride, padding, output_padding, dilation
    options = calls.options_for("pool", transposed, *geometry)
    return unfold(input_nd, check_geometry(options, shape))


def _convolve(
    transposed: bool,
    x: Tensor,
    kernel: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[Sizes, Padding, Sizes, Sizes],
    shared_filters: bool,
    groups: int,
    backend: str | None,
) -> Tensor:
    arrays = {"x": _check_pictures(x), "kernel": check_tensor("kernel", kernel)}
    operator: Operator = "pool" if check_flag("shared_filters", shared_filters) else "conv"
    arrays["weight"], window = check_tensor("weight", weight), None
    if shared_filters:
        if groups != 1:
            raise ValueError(f"groups is {groups!r}, expected 1 with shared_filters")
        arrays["weight"] = calls.shared_filter("weight", weight)
        window = tuple([int(size) for size in weight.shape[2:]])
    if bias is not None:
        arrays["bias"] = check_tensor("bias", bias)
    options = calls.options_for(operator, transposed, window, *geometry, groups)
    return calls.run(options, arrays, backend)[0]


def _check_pictures(value: object) -> Tensor:
    pictures = check_tensor("input", value)
    if pictures.ndim != 4:
        raise ValueError(f"input has shape {tuple(pictures.shape)}, expected (N, C, H, W)")
    return pictures
