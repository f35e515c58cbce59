"""One workload's arrays, and each way of computing on them, checked before it is timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod, sqrt
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from pacx import api
from pacx.adapters import torch as layers
from pacx.adapters.torch import compat
from pacx.bench.unfold import unfolded_pac
from pacx.bench.workloads import Workload
from pacx.settings import use_backend
from pacx.spec.geometry import Shape

# Errors are root-mean-square, relative. A GPU may compute float32 in TF32.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 5e-3
_UNFOLDED_COPIES = 4  # of the unfolded x and guide that a train step holds at once


class Setting(NamedTuple):
    device: str = "cpu"
    dtype: str = "float32"
    backend: str | None = None


class UnavailableError(Exception):
    """A rival cannot run; the message is what the table shows."""


class Contender(NamedTuple):
    function: Callable[[], Any]
    leaves: Sequence[Tensor]  # what training differentiates; empty if it cannot train
    grad_y: Tensor

    def forward(self) -> Any:
        with torch.no_grad():
            return self.function()

    def train(self) -> list[Tensor]:
        y = self.function()
        return [y.detach(), *torch.autograd.grad(y, self.leaves, self.grad_y)]


def _na2d(
    workload: Workload, backend: str | None, x: Tensor, guide: Tensor, center: Tensor
) -> Tensor:
    """On views of the pictures. Of channels-last ones, those are what NATTEN's users have."""
    shape = (x.shape[0], *x.shape[2:], workload.heads, -1)
    query, key, value = [image.movedim(1, -1).view(shape) for image in (center, guide, x)]
    with nullcontext() if backend is None else use_backend(backend):
        y = compat.na2d(query, key, value, workload.window, scale=1.0)
    return y.flatten(3).movedim(-1, 1)


class Contest:
    """One workload in one layout."""

    def __init__(self, workload: Workload, setting: Setting, layout: str = "contiguous") -> None:
        self.workload, self.setting, self.layout = workload, setting, layout
        dtype = getattr(torch, setting.dtype)
        self.factory: dict[str, Any] = {"device": setting.device, "dtype": dtype}
        self.tolerance = max(_TOLERANCES[dtype], _TF32_TOLERANCE * (setting.device != "cpu"))
        torch.manual_seed(0)
        self.images = {name: self._noise(name, shape) for name, shape in workload.images().items()}
        self.grad_y = self._noise("y", workload.result_shape).detach()
        self.parameters: list[Tensor] = []
        self.apply = self._pacx()
        self.leaves = [*self.images.values(), *self.parameters]
        self.pacx = Contender(self.bound(*self.images.values()), self.leaves, self.grad_y)

    def bound(self, *images: Tensor) -> Callable[[], Tensor]:
        """pacx on these images, with no wrapper in Python: the plain layer has none either."""
        if self.workload.has_cells:
            return partial(self.apply, **dict(zip(self.images, images, strict=True)))
        return partial(self.apply, *images)

    def _noise(self, name: str, shape: Shape) -> Tensor:
        dtype, values = self.factory["dtype"], torch.randn(shape, device=self.setting.device)
        if name == "guide":
            values /= sqrt(self.workload.guide_channels / self.workload.heads)
        is_own = self.workload.has_own_dtype(name)
        values = values.to(dtype if is_own else torch.promote_types(dtype, values.dtype))
        if self.layout == "channels_last":  # K's taps count as channels
            channels = tuple(range(1, len(shape) - self.workload.rank))
            last = tuple(range(-len(channels), 0))
            values = values.movedim(channels, last).clone(memory_format=torch.contiguous_format)
            values = values.movedim(last, channels)
        return values.requires_grad_()

    def _pacx(self) -> Callable[..., Tensor]:
        """A layer, if there is one for the workload."""
        w, options = self.workload, self.workload.options()
        options["backend"] = self.setting.backend
        if w.is_neighbourhood_attention:
            return partial(_na2d, w, self.setting.backend)
        if w.has_cells:
            return partial(getattr(api, w.operator), **options)
        if w.operator == "pool":
            kind = getattr(layers, f"PacPool{w.rank}d")
            layer = kind(normalize_kernel=options.pop("normalize"), **options)
        else:
            kind = layers.PacConv2d if w.operator == "conv" else layers.PacConvTranspose2d
            layer = kind(w.channels, w.channels, w.window, **options, **self.factory)
        self.parameters = list(layer.parameters())
        return cast(Callable[..., Tensor], layer)

    def check_pacx(self, whole_bytes: int = 4 << 30) -> None:
        """Against unfolding in float64: whole if that takes `whole_bytes`, else on a corner.

        The corner's result must equal the whole call's there, and so must the images' gradients.
        """
        w, found = self.workload, self.pacx.train()
        side = 2 * w.window + 1 if w.has_cells else 4 * w.padding + 24
        whole = side >= max(w.size[1:]) or self._unfolded_bytes(8) < whole_bytes

        def corner(image: Tensor, cells: int) -> Tensor:
            pixels = cells * image.shape[-1] // w.size[-1]
            index: Any = (slice(1), ..., *[slice(pixels)] * w.rank)
            return image if whole else image[index]

        tensors = [*(corner(image, side) for image in self.images.values()), *self.parameters]
        leaves = [tensor.detach().double().requires_grad_() for tensor in tensors]
        grad_y = corner(self.grad_y, side).double()
        expected = Contender(partial(unfolded_pac, w, *leaves), leaves, grad_y).train()
        if not whole:  # leave out what the cut edge reaches, and the sums over all pixels
            found = [corner(t, side - 2 * w.padding - 1) for t in found[: 1 + len(self.images)]]
            pairs = zip(expected, found, strict=False)
            expected = [wanted[tuple(map(slice, got.shape))] for wanted, got in pairs]
        self.assert_close("pacx", found, expected)

    def assert_close(self, name: str, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        for got, wanted in zip(found, expected, strict=True):
            error = float((got.double() - wanted).norm() / wanted.double().norm().clamp_min(1e-30))
            if not error <= self.tolerance:
                raise RuntimeError(
                    f"{self.workload.name}: {name} is wrong by {error:.2g}, more than "
                    f"{self.tolerance:.2g}, so it is not timed"
                )

    def rival(self, name: str) -> Contender | None:
        """None if it does not apply to this workload."""
        if name in ("opencv", "kornia") and self.workload.name != "bilateral":
            return None
        try:
            return cast(Contender, getattr(self, f"_{name}")())
        except UnavailableError:
            raise
        except ModuleNotFoundError:
            raise UnavailableError("not installed") from None
        except torch.OutOfMemoryError:
            raise UnavailableError("does not fit") from None
        except Exception as error:  # its compiler may be missing; the others are still worth timing
            raise UnavailableError("failed") from error

    def _plain(self) -> Contender:
        """Depthwise at the output's size, unless pacx mixes channels. Checked on a constant `K`."""
        w, pools = self.workload, not self.workload.mixes_channels
        if pools:
            options = {"padding": w.padding, "groups": w.channels, "bias": False}
            kind = getattr(nn, f"Conv{w.rank}d")
        else:
            options, kind = w.options(), nn.Conv2d if w.ratio == 1 else nn.ConvTranspose2d
        plain = kind(w.channels, w.channels, w.window, **options, **self.factory)
        if self.layout == "channels_last":
            plain.to(memory_format=torch.channels_last if w.rank == 2 else torch.channels_last_3d)
        shape = (w.size[0], w.channels, *w.output)
        x = self._noise("x", shape) if w.has_cells else self.images["x"]
        grad_y = self.grad_y if shape == w.result_shape else self._noise("y", shape).detach()
        with torch.no_grad():
            flat = x.new_zeros(x.shape[0], 1, *w.output)
            if pools:
                plain.weight.fill_(1 / w.taps)
                expected = api.pool(x, flat, w.window, padding="same", normalize=True)
            else:
                weight, bias = self.parameters
                plain.weight.copy_(weight.flip(2, 3) if w.ratio > 1 else weight)
                plain.bias.copy_(bias)
                expected = self.apply(x, flat)
            inside = (..., *[slice(w.padding, -w.padding) if pools else slice(None)] * w.rank)
            self.assert_close("plain", [plain(x)[inside]], [expected[inside]])
        return Contender(partial(plain, x), [x, *plain.parameters()], grad_y)

    def _unfolded_bytes(self, itemsize: int) -> int:
        w = self.workload
        outputs = w.size[0] * prod(w.output)
        if w.has_cells:
            values = outputs * (w.channels + w.guide_channels + w.heads * w.taps)
            values += prod(w.size) * w.taps * (w.channels + w.guide_channels)
        else:
            values = outputs * w.taps * (w.channels + w.guide_channels)
        return _UNFOLDED_COPIES * values * itemsize

    def _require_room(self) -> None:
        if self.setting.device == "cpu":
            import psutil

            free = psutil.virtual_memory().available
        else:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
        if self._unfolded_bytes(max(4, self.grad_y.element_size())) > free:
            raise UnavailableError("does not fit")

    def _unfolding(self, name: str, function: Callable[..., Tensor]) -> Contender:
        self._require_room()
        bound = partial(function, self.workload, *self.leaves)
        contender = Contender(bound, self.leaves, self.grad_y)
        self.assert_close(name, [contender.forward()], [self.pacx.forward()])
        self.assert_close(name, contender.train(), self.pacx.train())
        return contender

    def _unfold(self) -> Contender:
        return self._unfolding("unfold", unfolded_pac)

    def _compiled(self) -> Contender:
        compiled = torch.compile(unfolded_pac, fullgraph=True, dynamic=False)
        return self._unfolding("compiled unfold", compiled)

    def _kornia(self) -> Contender:
        from kornia.filters import joint_bilateral_blur

        self._require_room()
        w, flat = self.workload, (1e6, 1e6)

        def blur() -> Any:
            return joint_bilateral_blur(*self.images.values(), w.window, 1.0, flat, "reflect", "l2")

        contender = Contender(blur, self.leaves, self.grad_y)
        inside = (..., *[slice(w.padding, -w.padding)] * 2)
        self.assert_close("kornia", [contender.forward()[inside]], [self.pacx.forward()[inside]])
        return contender

    def _opencv(self) -> Contender:
        """It filters the guide by itself, over a disc, by the L1 distance: checked on that."""
        import cv2

        if self.setting[:2] != ("cpu", "float32"):
            raise UnavailableError("CPU float32 only")
        cv2.setNumThreads(torch.get_num_threads())
        picture = self.images["guide"].detach()[0].permute(1, 2, 0).contiguous().numpy()
        window, radius = self.workload.window, self.workload.padding
        blur = partial(cv2.bilateralFilter, picture, window, 1.0, 1e6)
        dy, dx = np.indices((window, window)) - radius
        disc = picture[:window, :window][dy**2 + dx**2 <= radius**2]
        weights = np.exp(-0.5 * np.abs(disc - picture[radius, radius]).sum(axis=1) ** 2)
        found, expected = blur()[radius, radius], weights @ disc / weights.sum()
        self.assert_close("opencv", [torch.tensor(found)], [torch.tensor(expected)])
        return Contender(blur, (), self.grad_y)
