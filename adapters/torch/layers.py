"""The pixel-adaptive layers, in one to three dimensions."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from pacx import kernels
from pacx.adapters.torch import calls, fillers
from pacx.adapters.torch.adapter import check_dtype, check_tensor
from pacx.adapters.torch.kernel_types import parse_kernel_type, parse_smooth_kernel_type
from pacx.spec.checks import limits
from pacx.spec.checks.arrays import check_geometry, for_each_axis
from pacx.spec.checks.values import check_flag, check_integer
from pacx.spec.geometry import Shape
from pacx.spec.problem import Operator, Options

Sizes = int | tuple[int, ...] | list[int]
Padding = Sizes | Literal["same"]
Device = torch.device | str | int | None


class PacLayer(nn.Module):
    """What all the layers share: the geometry, the guide stage and the call."""

    rank: ClassVar[int]
    transposed: ClassVar[bool] = False
    inv_alpha: Tensor | None
    inv_lambda: Tensor | None
    smooth_kernel: Tensor | None

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Padding,
        output_padding: Sizes,
        dilation: Sizes,
        kernel_type: str,
        smooth_kernel_type: str,
        channel_wise: bool,
        normalize_kernel: bool,
        native_impl: object,
        backend: str | None,
    ) -> None:
        super().__init__()
        geometry = kernel_size, stride, padding, output_padding, dilation
        options = calls.options_for("pool", self.transposed, *geometry)
        self.kernel_size = self._per_axis("kernel_size", options.kernel_size)
        self.stride = self._per_axis("stride", options.stride)
        self.padding = padding if padding == "same" else self._per_axis("padding", options.padding)
        self.output_padding = self._per_axis("output_padding", options.output_padding)
        self.dilation = self._per_axis("dilation", options.dilation)
        self.groups = 1
        self.kernel_type = kernel_type
        self.smooth_kernel_type = smooth_kernel_type
        self.channel_wise = check_flag("channel_wise", channel_wise)
        self.normalize_kernel = check_flag("normalize_kernel", normalize_kernel)
        self.native_impl = native_impl
        self.backend = None if backend is None else kernels.check_name("backend", backend)
        parse_kernel_type(kernel_type)
        # What fails for the largest picture fails for all, so it is refused now.
        largest = (1, 1, *[limits.MAX_AXIS] * self.rank)
        check_geometry(self._options("pool", kernel_type), largest)

    def _per_axis(self, name: str, value: Any) -> Shape:
        return for_each_axis(name, value, self.rank)

    def _add_tensor(self, name: str, shape: Shape | None, learned: bool, **factory: Any) -> None:
        if shape is None:
            self.register_parameter(name, None)
        elif learned:
            self.register_parameter(name, nn.Parameter(torch.empty(shape, **factory)))
        else:
            self.register_buffer(name, torch.empty(shape, **factory))

    def _add_guide_stage(self, channels: int, **factory: Any) -> None:
        inverse = parse_kernel_type(self.kernel_type)
        learned = inverse is not None and not inverse.fixed
        shape: Shape | None = None if inverse is None else ()
        if learned and self.channel_wise:
            if channels < 1:
                raise ValueError(
                    f"out_channels is {channels}, expected the number of channels: a channel-wise "
                    f"{self.kernel_type!r} learns one inv_alpha and inv_lambda for each"
                )
            shape = (channels,)
        self._add_tensor("inv_alpha", shape, learned, **factory)
        self._add_tensor("inv_lambda", shape, learned, **factory)
        smoothing = parse_smooth_kernel_type(self.smooth_kernel_type, self.rank)
        shape = None if smoothing is None else (1, 1, *[len(smoothing.profile)] * self.rank)
        self._add_tensor("smooth_kernel", shape, bool(smoothing and smoothing.learned), **factory)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Gives every parameter and buffer its starting value again."""
        inverse = parse_kernel_type(self.kernel_type)
        if inverse and self.inv_alpha is not None and self.inv_lambda is not None:
            self.inv_alpha.fill_(inverse.alpha)
            self.inv_lambda.fill_(inverse.exponent)
        smoothing = parse_smooth_kernel_type(self.smooth_kernel_type, self.rank)
        if smoothing and self.smooth_kernel is not None:
            self.smooth_kernel.copy_(smoothing.filter(self.rank))

    def compute_kernel(
        self, input_for_kernel: Tensor, input_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The adapting kernel that `forward` applies. A subclass may override it.

        Args:
            input_for_kernel: The guide, `(N, G, *space)` or `(G, *space)`.
            input_mask: `(N, 1, *input size)`, boolean or weights.

        Returns:
            `K` as `(N, H, *window, *output)`, where `H` is `G` if channel-wise and else 1, and the
            boolean output mask `(N, 1, *output)`, or None without a mask.
        """
        unbatched = calls.is_unbatched("input_for_kernel", input_for_kernel, self.rank)
        if unbatched:
            input_for_kernel = input_for_kernel[None]
            input_mask = calls.add_batch("input_mask", input_mask, self.rank + 1)
        outputs = self._run_with_guide("kernel", {}, input_for_kernel, input_mask)
        kernel, *masks = [output[0] for output in outputs] if unbatched else outputs
        return kernel, masks[0] if masks else None

    def forward(
        self,
        input_2d: Tensor,
        input_for_kernel: Tensor | None,
        kernel: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Any:
        """Applies the layer. If `input_2d` has no batch axis, nor do the others.

        Args:
            input_2d: `x`, as `(N, C, *space)` or `(C, *space)`.
            input_for_kernel: The guide, `(N or 1, G, *space)`; of the output's size if transposed.
            kernel: A ready `K`, `(N or 1, H, *window, *output)`. Guide and mask then go unused.
            mask: `(N or 1, 1, *space)`, boolean or weights. `x` is ignored where it is zero.

        Returns:
            `(N, O, *output)`. If `K` was computed with a mask, the pair of that and the boolean
            output mask, `(N, 1, *output)`.
        """
        x, guide = input_2d, input_for_kernel
        unbatched = calls.is_unbatched("input_2d", x, self.rank)
        if unbatched:
            x, kernel = x[None], calls.add_batch("kernel", kernel, 2 * self.rank + 1)
            if kernel is None:
                guide = calls.add_batch("input_for_kernel", guide, self.rank + 1)
                mask = calls.add_batch("mask", mask, self.rank + 1)

        masks: tuple[Tensor, ...] = ()
        if kernel is None and self._has_own_kernel():
            kernel, output_mask = self.compute_kernel(guide, mask)  # type: ignore[arg-type]
            if output_mask is not None:
                masks = (output_mask,)
                x = x if mask is None else torch.where(mask != 0, x, 0)

        operator, arrays = self._operands(x)
        if kernel is None:
            outputs = self._run_with_guide(operator, arrays, guide, mask)
        else:
            arrays["kernel"] = check_tensor("kernel", kernel)
            outputs = calls.run(self._options(operator, None), arrays, self.backend) + masks
        if unbatched:
            outputs = tuple([output[0] for output in outputs])
        return outputs[0] if len(outputs) == 1 else outputs

    def _has_own_kernel(self) -> bool:
        """If not, `K` need never be stored."""
        overridden = type(self).compute_kernel is not PacLayer.compute_kernel
        return overridden or "compute_kernel" in self.__dict__

    def _operands(self, x: Tensor) -> tuple[Operator, dict[str, Tensor]]:
        return "pool", {"x": x}

    def _run_with_guide(
        self, operator: Operator, arrays: dict[str, Any], guide: object, mask: object
    ) -> tuple[Tensor, ...]:
        arrays["guide"] = check_tensor("input_for_kernel", guide)
        if mask is not None:
            arrays["mask"] = check_tensor("mask", mask)
        if self.kernel_type != "gaussian":
            arrays["alpha"] = check_tensor("inv_alpha", self.inv_alpha)
            arrays["exponent"] = check_tensor("inv_lambda", self.inv_lambda)
        if self.smooth_kernel_type != "none":
            arrays["smoothing"] = calls.shared_filter("smooth_kernel", self.smooth_kernel)
        options = self._options(operator, self.kernel_type, mask is not None)
        return calls.run(options, arrays, self.backend)

    def _options(
        self, operator: Operator, kernel_type: str | None, masked: bool = False
    ) -> Options:
        return calls.layer_options(
            operator,
            self.transposed,
            self.kernel_size,
            self.stride,
            self.padding,
            self.output_padding,
            self.dilation,
            self.groups if operator == "conv" else 1,
            kernel_type,
            self.channel_wise,
            self.normalize_kernel,
            masked,
        )

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self.rank, (1,) * self.rank
        return _changed(
            self,
            kernel_size=None,
            stride=ones,
            padding=zeros,
            output_padding=zeros,
            dilation=ones,
            groups=1,
            kernel_type="gaussian",
            smooth_kernel_type="none",
            channel_wise=False,
            normalize_kernel=False,
            backend=None,
        )


def _changed(layer: nn.Module, **defaults: object) -> str:
    values = {name: getattr(layer, name) for name in defaults}
    return ", ".join(
        f"{name}={value!r}" for name, value in values.items() if value != defaults[name]
    )


class PacConvNd(PacLayer):
    """The weight and bias of an ordinary or transposed convolution."""

    weight: Tensor
    bias: Tensor | None

    def _add_filters(
        self,
        in_channels: int,
        out_channels: int,
        bias: object,
        shared_filters: bool,
        filler: str,
        groups: int,
        **factory: Any,
    ) -> None:
        self.in_channels = check_integer("in_channels", in_channels, 1, limits.MAX_AXIS)
        self.out_channels = check_integer("out_channels", out_channels, 1, limits.MAX_AXIS)
        self.groups = check_integer("groups", groups, 1, limits.MAX_AXIS)
        self.shared_filters = check_flag("shared_filters", shared_filters)
        self.filler = filler
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups is {groups}, expected a divisor of in_channels {in_channels} and "
                f"out_channels {out_channels}"
            )
        if shared_filters and (in_channels != out_channels or groups != 1):
            raise ValueError(
                f"shared_filters needs equal channel counts and groups=1, got in_channels "
                f"{in_channels}, out_channels {out_channels} and groups {groups}"
            )
        self._add_tensor("weight", None, learned=True)
        self._add_tensor("bias", (self.out_channels,) if bias else None, learned=True, **factory)
        fillers.check(self)

        first, second = self.out_channels, self.in_channels
        if self.transposed:
            first, second = second, first
        channels = (1, 1) if shared_filters else (first, second // self.groups)
        if filler in fillers.CONSTANT:
            del self.weight
        shape = (*channels, *self.kernel_size)
        self._add_tensor("weight", shape, learned=filler not in fillers.CONSTANT, **factory)
        self._add_guide_stage(self.out_channels, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Applies the filler again, and restarts the guide stage's parameters."""
        super().reset_parameters()
        fillers.fill(self)

    def _operands(self, x: Tensor) -> tuple[Operator, dict[str, Tensor]]:
        arrays, bias = {"x": x, "weight": self.weight}, self.bias
        if bias is not None:
            arrays["bias"] = bias
        if not self.shared_filters:
            return "conv", arrays
        if x.shape[1] != self.in_channels:
            raise ValueError(
                f"input_2d has shape {tuple(x.shape)}, expected {self.in_channels} channels"
            )
        arrays["weight"] = calls.shared_filter("weight", arrays["weight"])
        return "pool", arrays

    def extra_repr(self) -> str:
        parts = (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}",
            "bias=False" if self.bias is None else "",
            _changed(self, shared_filters=False, filler="uniform"),
        )
        return ", ".join(filter(None, parts))


class _PacConv(PacConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        bias: object = True,
        kernel_type: str = "gaussian",
        smooth_kernel_type: str = "none",
        normalize_kernel: bool = False,
        shared_filters: bool = False,
        filler: str = "uniform",
        native_impl: object = False,
        *,
        groups: int = 1,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, 0, dilation
        stage = kernel_type, smooth_kernel_type, False, normalize_kernel
        super().__init__(*geometry, *stage, native_impl, backend)
        filters = in_channels, out_channels, bias, shared_filters, filler, groups
        self._add_filters(*filters, device=device, dtype=check_dtype(dtype))


class _PacConvTranspose(PacConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        bias: object = True,
        kernel_type: str = "gaussian",
        smooth_kernel_type: str = "none",
        normalize_kernel: bool = False,
        shared_filters: bool = False,
        filler: str = "uniform",
        native_impl: object = False,
        *,
        groups: int = 1,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, output_padding, dilation
        stage = kernel_type, smooth_kernel_type, False, normalize_kernel
        super().__init__(*geometry, *stage, native_impl, backend)
        filters = in_channels, out_channels, bias, shared_filters, filler, groups
        self._add_filters(*filters, device=device, dtype=check_dtype(dtype))


class _PacPool(PacLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        kernel_type: str = "gaussian",
        smooth_kernel_type: str = "none",
        channel_wise: bool = False,
        normalize_kernel: bool = False,
        out_channels: int = -1,
        native_impl: object = False,
        *,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, 0, dilation
        stage = kernel_type, smooth_kernel_type, channel_wise, normalize_kernel
        super().__init__(*geometry, *stage, native_impl, backend)
        self.out_channels = check_integer("out_channels", out_channels, -1, limits.MAX_AXIS)
        self._add_guide_stage(self.out_channels, device=device, dtype=check_dtype(dtype))
        self.reset_parameters()


class PacConv1d(_PacConv):
    """`PacConv2d` for signals: `(N, C, L)` to `(N, O, L')`."""

    rank = 1


class PacConv2d(_PacConv):
    """A convolution whose filter is multiplied, at each pixel, by a kernel made from a guide.

    `layer(x, guide)` takes `(N, C, H, W)` and `(N, G, H, W)` to `(N, O, H', W')`; see `forward`.
    `weight` is `(O, C / groups, *kernel_size)`. Arguments not listed are as in `nn.Conv2d`.

    Args:
        kernel_size: Odd: one integer or one per axis.
        kernel_type: `"gaussian"`, or `"inv_{alpha}_{lam}"` and then optionally `_asym` and
            `_fixed`. The numbers start `inv_alpha` and `inv_lambda`, learned unless fixed.
        smooth_kernel_type: How the guide is averaged at the window's centre: `"none"`,
            `"gaussian"`, `"average_{r}"`, or `"full_{r}"`, which is learned.
        normalize_kernel: Make the kernel sum to one over the taps that are inside and unmasked.
        shared_filters: Filter each channel alone, with one `(1, 1, *kernel_size)` weight.
        filler: The starting weight: `"uniform"`, `"pool"`, `"crf_pool"`, `"crf"` or
            `"crf_perturbed"`.
        native_impl: Accepted for pacnet's sake. It changes nothing.
        backend: A name from `pacx.backends()`. The default suits the tensors' device.
    """

    rank = 2


class PacConv3d(_PacConv):
    """`PacConv2d` for volumes: `(N, C, D, H, W)` to `(N, O, D', H', W')`."""

    rank = 3


class PacConvTranspose1d(_PacConvTranspose):
    """`PacConvTranspose2d` for signals: `(N, C, L)` to `(N, O, L')`."""

    rank = 1


class PacConvTranspose2d(_PacConvTranspose):
    """A transposed convolution that adapts to a guide of the output's size.

    `layer(x, guide)` takes `(N, C, H, W)` and `(N, G, H', W')` to `(N, O, H', W')`. `weight` is
    `(C, O / groups, *kernel_size)`, and flipped on each spatial axis compared with that of
    `nn.ConvTranspose2d`. The arguments are those of `PacConv2d`, and `output_padding`;
    `filler="linear"` starts the layer as linear interpolation.
    """

    rank = 2


class PacConvTranspose3d(_PacConvTranspose):
    """`PacConvTranspose2d` for volumes: `(N, C, D, H, W)` to `(N, O, D', H', W')`."""

    rank = 3


class PacPool1d(_PacPool):
    """`PacPool2d` for signals: `(N, C, L)` to `(N, C, L')`."""

    rank = 1


class PacPool2d(_PacPool):
    """Sums each channel over a window, weighted by a kernel made from a guide.

    `layer(x, guide)` takes `(N, C, H, W)` and `(N, G, H, W)` to `(N, C, H', W')`. With
    `normalize_kernel` it is a joint bilateral filter. Arguments not listed are as in `PacConv2d`.

    Args:
        channel_wise: Make one kernel from each guide channel; `G` must divide `C`.
        out_channels: `G`, needed only to learn a channel-wise `inv_alpha` and `inv_lambda`.
    """

    rank = 2


class PacPool3d(_PacPool):
    """`PacPool2d` for volumes: `(N, C, D, H, W)` to `(N, C, D', H', W')`."""

    rank = 3
