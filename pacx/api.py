"""The array API: the five functions and `vjp`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from pacx.adapters import common_adapter
from pacx.adapters.base import Adapter
from pacx.affinity import Gaussian, InversePower
from pacx.settings import chosen_backend, traced_backend
from pacx.spec.checks.arguments import check_arguments, check_wrt
from pacx.spec.problem import Array, Call, Operator

Affinity = Gaussian | InversePower
Sizes = int | Sequence[int]


def conv(
    x: Array,
    guide: Array,
    weight: Array,
    bias: Array = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | Literal["same"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    affinity: Affinity | None = None,
    normalize: bool = False,
    mask: Array = None,
    return_mask: bool = False,
    kernel: Array = None,
    backend: str | None = None,
) -> Any:
    """Convolves `x` with `weight` times the adapting kernel `K` that `guide` gives.

    `y[n,o,q] = bias[o] + sum(t,c) K[n,h(c),t,q] * weight[o,c,t] * x[n,c,i(q,t)]`

    Args:
        x: `(N, C, *space)` with one to three spatial axes, of a float dtype.
        guide: `(N or 1, G, *space)`, or None with `kernel`.
        weight: `(O, C / groups, *window)`. With a guide, the window is odd.
        bias: `(O,)`.
        stride: One integer or one per axis, like `padding` and `dilation`.
        padding: Zeros on each side. `"same"` is `dilation * (window - 1) / 2`.
        dilation: The distance between taps.
        groups: Splits the channels as PyTorch's convolutions do.
        affinity: How guide differences become weights. The default is `Gaussian()`.
        normalize: Make `K` sum to one over the taps that are inside and unmasked.
        mask: `(N or 1, 1, *space)`, boolean or weights. `x` is ignored where it is zero.
        return_mask: Also return the boolean output mask, `(N, 1, *output)`.
        kernel: A ready `K`, `(N or 1, H, *window, *output)`, in place of a guide.
        backend: A name from `backends()`. The default suits the arrays' device.

    Returns:
        `(N, O, *output)`, of `x`'s kind, dtype and device; with `return_mask`, a pair.
    """
    geometry = None, stride, padding, 0, dilation, groups
    stage = guide, kernel, mask, affinity, normalize, return_mask
    return _run(check_arguments("conv", False, x, weight, bias, *geometry, *stage, backend))


def conv_transpose(
    x: Array,
    guide: Array,
    weight: Array,
    bias: Array = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    affinity: Affinity | None = None,
    normalize: bool = False,
    mask: Array = None,
    return_mask: bool = False,
    kernel: Array = None,
    backend: str | None = None,
) -> Any:
    """Upsamples `x` by a transposed convolution that adapts to a guide of the output's size.

    With `K = 1` it equals PyTorch's transposed convolution with `weight` flipped on every
    spatial axis. Arguments not listed are as in `conv`.

    Args:
        x: `(N, C, *space)`.
        guide: `(N or 1, G, *output)`, where an axis of `n` gives an output of
            `(n - 1) * stride - 2 * padding + dilation * (window - 1) + 1 + output_padding`.
        weight: `(C, O / groups, *window)`.
        output_padding: Added to the end of each axis; less than the stride or the dilation.
        mask: `(N or 1, 1, *space)`: the size of `x`.

    Returns:
        `(N, O, *output)`, of `x`'s kind, dtype and device; with `return_mask`, a pair.
    """
    geometry = None, stride, padding, output_padding, dilation, groups
    stage = guide, kernel, mask, affinity, normalize, return_mask
    return _run(check_arguments("conv", True, x, weight, bias, *geometry, *stage, backend))


def pool(
    x: Array,
    guide: Array,
    kernel_size: Sizes,
    *,
    weight: Array = None,
    stride: Sizes = 1,
    padding: Sizes | Literal["same"] = 0,
    dilation: Sizes = 1,
    affinity: Affinity | None = None,
    normalize: bool = False,
    mask: Array = None,
    return_mask: bool = False,
    kernel: Array = None,
    backend: str | None = None,
) -> Any:
    """Filters each channel of `x` with the adapting kernel `K` that `guide` gives.

    `y[n,c,q] = sum(t) K[n,h(c),t,q] * weight[t] * x[n,c,i(q,t)]`

    It is a sum; with `normalize=True` it is a joint bilateral filter. Arguments not listed are
    as in `conv`.

    Args:
        x: `(N, C, *space)`.
        guide: `(N or 1, G, *space)`, or None with `kernel`.
        kernel_size: The window: one integer or one per axis, odd with a guide.
        weight: `window`-shaped and shared by all channels. The default is ones.

    Returns:
        `(N, C, *output)`, of `x`'s kind, dtype and device; with `return_mask`, a pair.
    """
    geometry = kernel_size, stride, padding, 0, dilation, 1
    stage = guide, kernel, mask, affinity, normalize, return_mask
    return _run(check_arguments("pool", False, x, weight, None, *geometry, *stage, backend))


def pool_transpose(
    x: Array,
    guide: Array,
    kernel_size: Sizes,
    *,
    weight: Array = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    affinity: Affinity | None = None,
    normalize: bool = False,
    mask: Array = None,
    return_mask: bool = False,
    kernel: Array = None,
    backend: str | None = None,
) -> Any:
    """Upsamples each channel of `x`: `pool` with the geometry of `conv_transpose`.

    With `normalize=True` it is joint bilateral upsampling.

    Args:
        x: `(N, C, *space)`.
        guide: `(N or 1, G, *output)`, or None with `kernel`.
        kernel_size: The window, in output pixels.

    Returns:
        `(N, C, *output)`, of `x`'s kind, dtype and device; with `return_mask`, a pair.
    """
    geometry = kernel_size, stride, padding, output_padding, dilation, 1
    stage = guide, kernel, mask, affinity, normalize, return_mask
    return _run(check_arguments("pool", True, x, weight, None, *geometry, *stage, backend))


def adapting_kernel(
    guide: Array,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Sizes | Literal["same"] = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    affinity: Affinity | None = None,
    normalize: bool = False,
    mask: Array = None,
    return_mask: bool = False,
    backend: str | None = None,
) -> Any:
    """Computes `K` alone, to inspect it or to pass it as `kernel=` to several calls.

    Arguments not listed are as in `conv` and `conv_transpose`.

    Args:
        guide: `(N, G, *space)`: the size of the input or, if transposed, of the output.
        kernel_size: The window: one odd integer or one per axis.
        transposed: Make the kernel of a transposed operator.

    Returns:
        `(N, H, *window, *output)`, where `H` is `G` for a channel-wise affinity and else 1;
        float64 for a float64 guide and else float32. With `return_mask`, a pair.
    """
    geometry = kernel_size, stride, padding, output_padding, dilation, 1
    stage = guide, None, mask, affinity, normalize, return_mask
    return _run(check_arguments("kernel", transposed, None, None, None, *geometry, *stage, backend))


_OPERATORS: dict[Callable[..., Any], tuple[Operator, bool]] = {
    conv: ("conv", False),
    conv_transpose: ("conv", True),
    pool: ("pool", False),
    pool_transpose: ("pool", True),
    adapting_kernel: ("kernel", False),
}


def vjp(
    function: Callable[..., Any], /, *args: Any, wrt: Iterable[str] | None = None, **kwargs: Any
) -> tuple[Any, Callable[[Array], dict[str, Array]]]:
    """Calls one of the five functions, and returns its result with a pullback.

    `pullback(grad_y)` takes an array of the result's shape and returns a dict of gradients, each
    with its argument's shape and dtype, under the name of each float array that was passed: the
    affinity's too, but not the mask. It runs on the backend that the call used, any number of
    times. It reads the arguments again, so do not change them in between.

    Args:
        function: `conv`, `conv_transpose`, `pool`, `pool_transpose` or `adapting_kernel`.
        wrt: The names of the gradients to compute. The default is all.
    """
    adapter, call = _route(bind(function, args, kwargs))
    dtypes = {name: adapter.describe(name, array)[1] for name, array in call.arrays.items()}
    names = check_wrt(wrt, dtypes)

    def pullback(grad_y: Array) -> dict[str, Array]:
        _adapter({**call.arrays, "grad_y": grad_y})
        return adapter.backward(call, grad_y, names)

    return _unpack(adapter.forward(call)), pullback


def bind(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """The call that `function(*args, **kwargs)` would make."""
    if not any(function is known for known in _OPERATORS):
        names = ", ".join(f"pacx.{known.__name__}" for known in _OPERATORS)
        raise TypeError(f"function must be one of {names}, got {function!r}")
    operator, transposed = _OPERATORS[function]
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    return check_arguments(operator, **{"transposed": transposed, **arguments})


def _route(call: Call) -> tuple[Adapter, Call]:
    """Fixes the backend now, so that backward gets the one that forward had."""
    choose = traced_backend if _is_traced_by_torch() else chosen_backend
    return _adapter(call.arrays), Call(call.options, call.arrays, choose(call.backend))


def _adapter(arrays: Mapping[str, Array]) -> Adapter:
    if _is_traced_by_torch():
        # torch.compile follows an import statement, but not the table of adapters.
        from pacx.adapters.torch.adapter import ADAPTER, are_tensors

        if are_tensors(arrays.values()):
            return ADAPTER
    return common_adapter(arrays)


def _is_traced_by_torch() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def _run(call: Call) -> Any:
    adapter, call = _route(call)
    return _unpack(adapter.forward(call))


def _unpack(outputs: tuple[Array, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs
