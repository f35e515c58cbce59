"""The pixel-adaptive layers, in one to three dimensions."""

from __future__ import annotations

from dataclasses import fields
from functools import lru_cache
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from pacx import kernels
from pacx.adapters.symbolic import traceable
from pacx.adapters.torch import fillers
from pacx.adapters.torch.adapter import ADAPTER
from pacx.adapters.torch.arguments import (
    add_batch,
    check_dtype,
    check_tensor,
    is_unbatched,
    shared_filter,
    without_masked,
)
from pacx.adapters.torch.fx import TraceableModule
from pacx.adapters.torch.kernel_types import (
    affinity_of,
    parse_kernel_type,
    parse_smooth_kernel_type,
)
from pacx.affinity import Affinity
from pacx.settings import chosen_backend
from pacx.spec.checks import limits
from pacx.spec.checks.arguments import check_affinity_type, check_call
from pacx.spec.checks.arrays import check_geometry, for_each_axis
from pacx.spec.checks.values import check_flag, check_integer, check_per_axis
from pacx.spec.geometry import Border, Shape
from pacx.spec.problem import Call, Operator, Options

Sizes = int | tuple[int, ...] | list[int]
Padding = Sizes | Literal["same"]
Device = torch.device | str | int | None


class PacLayer(TraceableModule):
    """What all the layers share: the geometry, the affinity and the call."""

    rank: ClassVar[int]
    transposed: ClassVar[bool] = False
    inv_alpha: Tensor | None
    inv_lambda: Tensor | None
    smooth_kernel: Tensor | None

    # Defaults of the class, since layers that the first release pickled lack them.
    border: Border = "absent"
    _affinity_class: type[Affinity] | None = None
    _affinity_values: tuple[tuple[str, Any], ...] = ()  # its fields that are no tensors
    _affinity_tensors: tuple[str, ...] = ()  # the others, which are the layer's own
    _affinity_starts: tuple[tuple[str, Tensor], ...] = ()  # their values at construction

    def __init__(
        self,
        *,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        kernel_type: str,
        smooth_kernel_type: str,
        normalize_kernel: bool,
        native_impl: object,
        backend: str | None,
        output_padding: Sizes = 0,
        channel_wise: bool = False,
        border: Border = "absent",
    ) -> None:
        super().__init__()
        self.kernel_size = self._per_axis("kernel_size", kernel_size, 1, limits.MAX_WINDOW)
        self.stride = self._per_axis("stride", stride, 1, limits.MAX_STRIDE)
        self.padding: Padding = padding
        if not isinstance(padding, str):
            self.padding = self._per_axis("padding", padding, 0, limits.MAX_PADDING)
        self.output_padding = self._per_axis(
            "output_padding", output_padding, 0, limits.MAX_DILATION
        )
        self.dilation = self._per_axis("dilation", dilation, 1, limits.MAX_DILATION)
        self.groups = 1
        self.border = border
        self.kernel_type = kernel_type
        self.smooth_kernel_type = smooth_kernel_type
        self.channel_wise = check_flag("channel_wise", channel_wise)
        self.normalize_kernel = check_flag("normalize_kernel", normalize_kernel)
        self.native_impl = native_impl
        self.backend = None if backend is None else kernels.check_name("backend", backend)

    def _per_axis(self, name: str, value: Any, lowest: int, highest: int) -> Shape:
        return for_each_axis(name, check_per_axis(name, value, lowest, highest), self.rank)

    def _finish_building(self, operator: Operator, affinity: Affinity | None) -> None:
        self._check_options(operator)
        self.reset_parameters()
        # Only now, so that building neither writes to the affinity's tensors nor needs values.
        given = {name: getattr(affinity, name).detach() for name in self._affinity_tensors}
        self._affinity_starts = tuple(
            [(name, t if t.is_meta else t.to("cpu", copy=True)) for name, t in given.items()]
        )

    def _check_options(self, operator: Operator) -> None:
        """What fails for the largest picture fails for all, so it is refused when building."""
        arrays = dict.fromkeys(("x", "guide", "weight"), ...)
        options = self._call(operator, arrays, self._guide_affinity(), None).options
        largest = (1, 1, *[limits.MAX_AXIS] * self.rank)
        check_geometry(options._replace(kernel_size=self.kernel_size), largest)

    @property
    def affinity(self) -> Affinity | None:
        """The constructor's `affinity=`, holding the layer's tensors as they now are."""
        if self._affinity_class is None:
            return None
        tensors = {name: getattr(self, name) for name in self._affinity_tensors}
        return self._affinity_class(**dict(self._affinity_values), **tensors)

    def _add_tensor(self, name: str, shape: Shape | None, learned: bool, **factory: Any) -> None:
        if shape is None:
            self.register_parameter(name, None)
        elif learned:
            self.register_parameter(name, nn.Parameter(torch.empty(shape, **factory)))
        else:
            self.register_buffer(name, torch.empty(shape, **factory))

    def _add_affinity(self, affinity: Affinity, **factory: Any) -> None:
        named = {"kernel_type": "gaussian", "smooth_kernel_type": "none", "channel_wise": False}
        if given := _changed(self, **named):
            raise ValueError(f"affinity was given together with {given}, expected only one")
        arrays: dict[str, Any] = {}
        affinity.split(arrays)
        for name, array in arrays.items():
            tensor = check_tensor(name, array)
            if tensor.is_cpu and factory["device"] is None:  # as under `with torch.device("meta")`
                tensor = tensor.to(torch.empty(0).device)
            tensor = tensor.to(**factory)
            if not isinstance(array, nn.Parameter):
                self.register_buffer(name, tensor)
            elif tensor is array:
                self.register_parameter(name, array)
            else:
                self.register_parameter(name, nn.Parameter(tensor.detach(), array.requires_grad))
        names = [field.name for field in fields(affinity) if field.name not in arrays]  # type: ignore[arg-type]
        self._affinity_class, self._affinity_tensors = type(affinity), tuple(arrays)
        self._affinity_values = tuple([(name, getattr(affinity, name)) for name in names])

    def _add_affinity_tensors(
        self, channels: int, affinity: Affinity | None, **factory: Any
    ) -> None:
        if affinity is not None:
            self._add_affinity(check_affinity_type(affinity), **factory)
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
        """Gives every parameter and buffer its starting value again.

        Raises:
            ValueError: A tensor of `affinity=` never had one, being on the meta device.
        """
        if unknown := [name for name, start in self._affinity_starts if start.is_meta]:
            raise ValueError(
                f"the affinity's {' and '.join(unknown)} had no value when the layer was built, "
                "being on the meta device; make it with device='cpu', or load a checkpoint"
            )
        for name, start in self._affinity_starts:
            fillers.assign(getattr(self, name), start)
        inverse = parse_kernel_type(self.kernel_type)
        if inverse and self.inv_alpha is not None and self.inv_lambda is not None:
            self.inv_alpha.fill_(inverse.alpha)
            self.inv_lambda.fill_(inverse.exponent)
        smoothing = parse_smooth_kernel_type(self.smooth_kernel_type, self.rank)
        if smoothing and self.smooth_kernel is not None:
            fillers.assign(self.smooth_kernel, smoothing.filter(self.rank))

    @traceable
    def compute_kernel(
        self, input_for_kernel: Tensor, input_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The adapting kernel that `forward` applies. A subclass may override it.

        Args:
            input_for_kernel: The guide, `(N, G, *space)` or `(G, *space)`.
            input_mask: `(N, 1, *input size)`, boolean or weights.

        Returns:
            `K` as `(N, H, *window, *output)`, where `H` is the affinity's number of heads, and
            the boolean output mask `(N, 1, *output)`, or None without a mask.
        """
        unbatched = is_unbatched("input_for_kernel", input_for_kernel, self.rank)
        if unbatched:
            input_for_kernel = input_for_kernel[None]
            input_mask = add_batch("input_mask", input_mask, self.rank + 1)
        outputs = self._run_with_guide("kernel", {}, input_for_kernel, input_mask)
        kernel, *masks = [output[0] for output in outputs] if unbatched else outputs
        return kernel, masks[0] if masks else None

    @traceable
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
            kernel: A ready `K`, `(N or 1, H, *window, *output)`. The guide then goes unused.
            mask: `(N or 1, 1, *space)`, boolean or weights. `x` is ignored where it is zero.

        Returns:
            `(N, O, *output)`. If `K` was computed with a mask, the pair of that and the boolean
            output mask, `(N, 1, *output)`.
        """
        x, guide = input_2d, input_for_kernel
        unbatched = is_unbatched("input_2d", x, self.rank)
        if unbatched:
            x, kernel = x[None], add_batch("kernel", kernel, 2 * self.rank + 1)
            mask = add_batch("mask", mask, self.rank + 1)
            if kernel is None:
                guide = add_batch("input_for_kernel", guide, self.rank + 1)

        masks: tuple[Tensor, ...] = ()
        if kernel is None and (
            type(self).compute_kernel is not PacLayer.compute_kernel
            or "compute_kernel" in self.__dict__
        ):  # otherwise K need never be stored
            kernel, output_mask = self.compute_kernel(guide, mask)  # type: ignore[arg-type]
            masks = () if output_mask is None else (output_mask,)

        operator, arrays = self._operands(x)
        if kernel is None:
            outputs = self._run_with_guide(operator, arrays, guide, mask)
        else:
            arrays["kernel"] = check_tensor("kernel", kernel)
            if mask is not None:
                arrays["x"] = without_masked(x, mask)
            call = self._call(operator, arrays, None, chosen_backend(self.backend))
            outputs = ADAPTER.run(call) + masks
        if unbatched:
            outputs = tuple([output[0] for output in outputs])
        return outputs[0] if len(outputs) == 1 else outputs

    def _operands(self, x: Tensor) -> tuple[Operator, dict[str, Tensor]]:
        return "pool", {"x": x}

    def _run_with_guide(
        self, operator: Operator, arrays: dict[str, Any], guide: object, mask: object
    ) -> tuple[Tensor, ...]:
        arrays["guide"] = check_tensor("input_for_kernel", guide)
        if mask is not None:
            arrays["mask"] = check_tensor("mask", mask)
        affinity = self._guide_affinity()
        return ADAPTER.run(self._call(operator, arrays, affinity, chosen_backend(self.backend)))

    def _guide_affinity(self) -> Affinity | None:
        """From `affinity=` or from the type strings. None is the default Gaussian."""
        if self._affinity_class is not None:
            return self.affinity
        smoothing = None
        if self.smooth_kernel_type != "none":
            smoothing = shared_filter("smooth_kernel", self.smooth_kernel)
        if self.kernel_type != "gaussian":
            alpha = check_tensor("inv_alpha", self.inv_alpha)
            exponent = check_tensor("inv_lambda", self.inv_lambda)
            return affinity_of(self.kernel_type, self.channel_wise, smoothing, alpha, exponent)
        if smoothing is None and not self.channel_wise:
            return None
        return affinity_of("gaussian", self.channel_wise, smoothing)

    def _call(
        self,
        operator: Operator,
        arrays: dict[str, Any],
        affinity: Affinity | None,
        backend: str | None,
    ) -> Call:
        options: dict[str, Any] = {
            "transposed": self.transposed,
            "kernel_size": self.kernel_size,
            "stride": self.stride,
            "padding": self.padding,
            "output_padding": self.output_padding,
            "dilation": self.dilation,
            "groups": self.groups if operator == "conv" else 1,
            "border": self.border,
            "normalize": "guide" in arrays and self.normalize_kernel,
            "backend": backend,
        }
        if affinity is None and not torch.compiler.is_dynamo_compiling():
            try:
                return Call(_checked_once(operator, *arrays, **options), arrays)
            except TypeError:  # a list cannot be hashed; any other fault is raised again below
                pass
        return check_call(
            operator, arrays, affinity=affinity, return_mask="mask" in arrays, **options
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
            affinity=None,
            border="absent",
            backend=None,
        )


@lru_cache(maxsize=1024)
def _checked_once(operator: Operator, *names: str, **options: Any) -> Options:
    """A layer's attributes seldom change, and checking them costs as much as a small call."""
    arrays = dict.fromkeys(names, ...)
    return check_call(operator, arrays, return_mask="mask" in arrays, **options).options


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
        affinity: Affinity | None,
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
        self._add_affinity_tensors(self.out_channels, affinity, **factory)
        self._finish_building("pool" if shared_filters else "conv", affinity)

    def reset_parameters(self) -> None:
        """Applies the filler again, and restarts the affinity's parameters."""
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
        arrays["weight"] = shared_filter("weight", arrays["weight"])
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
        affinity: Affinity | None = None,
        border: Border = "absent",
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            kernel_type=kernel_type,
            smooth_kernel_type=smooth_kernel_type,
            normalize_kernel=normalize_kernel,
            native_impl=native_impl,
            backend=backend,
            border=border,
        )
        self._add_filters(
            in_channels=in_channels,
            out_channels=out_channels,
            bias=bias,
            shared_filters=shared_filters,
            filler=filler,
            groups=groups,
            affinity=affinity,
            device=device,
            dtype=check_dtype(dtype),
        )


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
        affinity: Affinity | None = None,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            kernel_type=kernel_type,
            smooth_kernel_type=smooth_kernel_type,
            normalize_kernel=normalize_kernel,
            native_impl=native_impl,
            backend=backend,
            output_padding=output_padding,
        )
        self._add_filters(
            in_channels=in_channels,
            out_channels=out_channels,
            bias=bias,
            shared_filters=shared_filters,
            filler=filler,
            groups=groups,
            affinity=affinity,
            device=device,
            dtype=check_dtype(dtype),
        )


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
        affinity: Affinity | None = None,
        border: Border = "absent",
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            kernel_type=kernel_type,
            smooth_kernel_type=smooth_kernel_type,
            normalize_kernel=normalize_kernel,
            native_impl=native_impl,
            backend=backend,
            channel_wise=channel_wise,
            border=border,
        )
        self.out_channels = check_integer("out_channels", out_channels, -1, limits.MAX_AXIS)
        self._add_affinity_tensors(
            self.out_channels, affinity, device=device, dtype=check_dtype(dtype)
        )
        self._finish_building("pool", affinity)


class PacConv1d(_PacConv):
    """`PacConv2d` for signals: `(N, C, L)` to `(N, O, L')`."""

    rank = 1


class PacConv2d(_PacConv):
    """A convolution whose filter is multiplied, at each pixel, by a kernel made from a guide.

    `layer(x, guide)` takes `(N, C, H, W)` and `(N, G, H, W)` to `(N, O, H', W')`; see `forward`.
    `weight` is `(O, C / groups, *kernel_size)`. Arguments not listed are as in `nn.Conv2d`.

    Args:
        kernel_size: Odd: one integer or one per axis.
        padding: `"same"` works at any stride.
        kernel_type: `"gaussian"`, or `"inv_{alpha}_{lam}"` for `pacx.InversePower`, whose two
            numbers start the parameters `inv_alpha` and `inv_lambda`. Add `_asym` to count only
            positive differences, and then `_fixed` to keep the numbers from being learned.
        smooth_kernel_type: How the guide is averaged at the window's centre: `"none"`,
            `"gaussian"` (1/4, 1/2, 1/4), `"average_{r}"`, or `"full_{r}"`, which is learned.
        normalize_kernel: Make the kernel sum to one over the taps that are inside and unmasked.
        shared_filters: Filter each channel alone, with one `(1, 1, *kernel_size)` weight.
        filler: The starting weight. `"uniform"` is random. `"crf"` is a Gaussian with a zero
            middle, and `"crf_perturbed"` adds a little noise. For shared filters, `"pool"` is
            fixed at ones, and `"crf_pool"` has a zero middle. All but `"uniform"` zero the bias.
        native_impl: Accepted for pacnet's sake. It changes nothing.
        backend: A name from `pacx.backends()`. The default suits the tensors' device.
        affinity: Such as `pacx.Gaussian(sigma)`, in place of the two type strings. A parameter in
            it becomes the layer's, under the field's name, and any other tensor a buffer. They
            are not copied, so layers that are built from one affinity share them.
        border: What a tap outside the input reads, as in `pacx.conv`; for pooling, `pacx.pool`.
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
    `nn.ConvTranspose2d`. The arguments are `PacConv2d`'s, with `output_padding` and no `border`;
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
