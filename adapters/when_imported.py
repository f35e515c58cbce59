"""Registers pacx's operators as soon as both pacx and torch are imported, in either order.

A saved program names them before any call is made, and `FlopCounterMode` reads their formulas when
it is built. Importing torch from here would cost every other user seconds.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OLDEST_TORCH = "2.6"


def register_with_torch() -> None:
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _AfterTorch())
    else:
        _register(sys.modules["torch"])


def _register(torch: ModuleType) -> None:
    # An older torch must not stop a program that gives pacx no tensors.
    version: Any = getattr(torch, "__version__", "")
    if type(version).__name__ == "TorchVersion" and version >= OLDEST_TORCH:
        importlib.import_module("pacx.adapters.torch")


class _AfterTorch(MetaPathFinder):
    """Leaves the finding and the loading to whoever would have done them."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != "torch":
            return None
        others = [f for f in sys.meta_path if hasattr(f, "find_spec") and type(f) is not type(self)]
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenRegister(spec.loader)  # type: ignore[assignment]
        return spec


class _ThenRegister:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
