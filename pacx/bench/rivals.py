"""One workload's arrays, and each way of computing on them, checked before it is timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pacx.adapters import torch as layers
from pacx.bench.unfold import unfolded_pac
from pacx.bench.workloads import Workload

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


class Contest:
    def __init__(
        self, workload: Workload, setting: Setting, *, channels_last: bool = False
    ) -> None:
        self.workload, self.setting = workload, setting
        dtype, (batch, *space) = getattr(torch, setting.dtype), workload.size
        self.factory: dict[str, Any] = {"device": setting.device, "dtype": dtype}
        self.tolerance = max(_TOLERANCES[dtype], _TF32_TOLERANCE * (setting.device != "cpu"))
        torch.manual_seed(0)

        def noise(*shape: int, scale: float = 1.0, dtype: torch.dtype = dtype) -> Tensor:
            values = (scale * torch.randn(batch, *shape, device=setting.device)).to(dtype)
            return values.contiguous(memory_format=torch.channels_last) if channels_last else values

        guides, guide_dtype = workload.guide_channels, torch.promote_types(dtype, torch.float32)
        self.x = noise(workload.channels, *space).requires_grad_()
        self.guide = noise(guides, *workload.output, scale=1 / sqrt(guides), dtype=guide_dtype)
        self.guide.requires_grad_()
        self.grad_y = noise(workload.channels, *workload.output)
        self.geometry: dict[str, Any] = {"padding": workload.padding, "dilation": workload.dilation}
        if workload.operator == "conv_transpose":
            self.geometry |= {"stride": workload.stride, "output_padding": workload.stride - 1}
        self.layer = self._pac_layer()
        self.leaves = [self.x, self.guide, *self.layer.parameters()]
        self.pacx = Contender(partial(self.layer, self.x, self.guide), self.leaves, self.grad_y)

    def _pac_layer(self) -> nn.Module:
        w, options = self.workload, {**self.geometry, "backend": self.setting.backend}
        kind: Callable[..., nn.Module]
        if w.operator == "pool":
            kind = getattr(layers, f"PacPool{w.rank}d")
            layer: nn.Module = kind(w.window, normalize_kernel=True, **options)
            return layer
        kind = layers.PacConv2d if w.operator == "conv" else layers.PacConvTranspose2d
        return kind(w.channels, w.channels, w.window, **options, **self.factory)

    def check_pacx(self, whole_bytes: int = 4 << 30) -> None:
        """Against unfolding in float64: whole if that takes `whole_bytes`, else on a corner.

        The corner's result must equal the whole call's there, and so must the input's gradient.
        """
        w, found = self.workload, self.pacx.train()
        side = max(w.size[1:]) if self._unfolded_bytes(8) < whole_bytes else 4 * w.padding + 24

        def corner(array: Tensor, size: int) -> Tensor:
            return array[(slice(1), slice(None), *[slice(size)] * w.rank)]

        whole = side >= max(w.size[1:])
        sizes = (side, side * w.stride, side * w.stride)
        images = [self.x, self.guide, self.grad_y]
        x, guide, grad_y = images if whole else map(corner, images, sizes)
        leaves = [t.detach().double().requires_grad_() for t in (x, guide, *self.leaves[2:])]
        expected = Contender(partial(unfolded_pac, w, *leaves), leaves, grad_y.double()).train()
        if not whole:
            inner = side - 2 * w.padding
            found, expected = ([corner(t, inner) for t in ts[:3]] for ts in (found, expected))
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
            contender: Contender = getattr(self, f"_{name}")()
        except ModuleNotFoundError:
            raise UnavailableError("not installed") from None
        except torch.OutOfMemoryError:
            raise UnavailableError("does not fit") from None
        return contender

    def _plain(self) -> Contender:
        """Checked against the PAC layer with a flat guide, for which K is constant."""
        w, pools = self.workload, self.workload.operator == "pool"
        kind = nn.ConvTranspose2d if w.stride > 1 else getattr(nn, f"Conv{w.rank}d")
        options: dict[str, Any] = {"groups": w.channels, "bias": False} if pools else {}
        plain = kind(w.channels, w.channels, w.window, **self.geometry, **options, **self.factory)
        with torch.no_grad():
            if pools:
                plain.weight.fill_(1 / w.taps)
            else:
                weight, bias = self.leaves[2:]
                plain.weight.copy_(weight.flip(2, 3) if w.stride > 1 else weight)
                assert plain.bias is not None
                plain.bias.copy_(bias)
            inside = (..., *[slice(w.padding, -w.padding) if pools else slice(None)] * w.rank)
            expected = self.layer(self.x, torch.zeros_like(self.guide))
            self.assert_close("plain", [plain(self.x)[inside]], [expected[inside]])
        return Contender(partial(plain, self.x), [self.x, *plain.parameters()], self.grad_y)

    def _unfolded_bytes(self, itemsize: int) -> int:
        w = self.workload
        cells = w.size[0] * prod(w.output) * w.taps
        return int(_UNFOLDED_COPIES * cells * (w.channels + w.guide_channels) * itemsize)

    def _require_room(self) -> None:
        if self.setting.device == "cpu":
            import psutil

            free = psutil.virtual_memory().available
        else:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
        if self._unfolded_bytes(self.guide.element_size()) > free:
            raise UnavailableError("does not fit")

    def _unfolding(self, name: str, function: Callable[..., Tensor]) -> Contender:
        self._require_room()
        contender = Contender(
            partial(function, self.workload, *self.leaves), self.leaves, self.grad_y
        )
        self.assert_close(name, [contender.forward()], [self.pacx.forward()])
        self.assert_close(name, contender.train(), self.pacx.train())
        return contender

    def _unfold(self) -> Contender:
        return self._unfolding("unfold", unfolded_pac)

    def _compiled(self) -> Contender:
        torch.compiler.reset()
        compiled = torch.compile(unfolded_pac, fullgraph=True, dynamic=False)
        return self._unfolding("compiled unfold", compiled)

    def _kornia(self) -> Contender:
        from kornia.filters import joint_bilateral_blur

        self._require_room()
        w, flat = self.workload, (1e6, 1e6)

        def blur() -> Any:
            return joint_bilateral_blur(self.x, self.guide, w.window, 1.0, flat, "reflect", "l2")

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
        picture = self.guide.detach()[0].permute(1, 2, 0).contiguous().numpy()
        window, radius = self.workload.window, self.workload.padding
        contender = Contender(
            partial(cv2.bilateralFilter, picture, window, 1.0, 1e6), (), self.grad_y
        )
        dy, dx = np.indices((window, window)) - radius
        disc = picture[:window, :window][dy**2 + dx**2 <= radius**2]
        weights = np.exp(-0.5 * np.abs(disc - picture[radius, radius]).sum(axis=1) ** 2)
        found, expected = contender.forward()[radius, radius], weights @ disc / weights.sum()
        self.assert_close("opencv", [torch.tensor(found)], [torch.tensor(expected)])
        return contender
