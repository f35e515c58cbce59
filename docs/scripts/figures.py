"""Draws the README's figure and the tutorial's pictures: python docs/scripts/figures.py"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage.data import astronaut

import pacx

DOCS = Path(__file__).parents[1]
MARK = "#00e5ff"


def row(panels: int, width: float = 2.6) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * panels, width + 0.4), layout="constrained")
    return figure, figure.subplots(1, panels)


def show(axes: Any, picture: Any, title: str, high: float = 1, colours: str = "viridis") -> None:
    axes.imshow(picture.clip(0, high), vmin=0, vmax=high, cmap=colours, interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[])


def outline(axes: Any, y: int, x: int, radius: int) -> None:
    corner, side = (x - radius - 0.5, y - radius - 0.5), 2 * radius + 1
    axes.add_patch(Rectangle(corner, side, side, fill=False, color=MARK, linewidth=1.5))


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / "pictures" / f"{name}.png", dpi=80)


def filter_times_kernel() -> None:
    photo, (y, x), radius = astronaut()[238:298, 122:182] / 255, (28, 33), 7
    guide, window = photo.transpose(2, 0, 1)[None], 2 * radius + 1
    kernel = pacx.adapting_kernel(guide, window, padding="same", affinity=pacx.Gaussian(0.25))
    kernel = kernel[0, 0, :, :, y, x]
    weight = np.exp(-(np.mgrid[-radius : radius + 1, -radius : radius + 1] ** 2).sum(0) / 40)

    figure, panels = row(5, 2.3)
    show(panels[0], photo, "a guide image")
    outline(panels[0], y, x, radius)
    show(panels[1], photo[y - radius : y + radius + 1, x - radius : x + radius + 1], "one window")
    outline(panels[1], radius, radius, 0)
    show(panels[2], kernel, "K: like the centre?", colours="magma")
    show(panels[3], weight, "W: the same everywhere", colours="magma")
    show(
        panels[4],
        weight * kernel,
        "W \N{MULTIPLICATION SIGN} K: this pixel's filter",
        colours="magma",
    )
    save(figure, "pac")


def tutorial() -> None:
    page: dict[str, Any] = {}
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / "tutorial.md").read_text(), re.S | re.M)
    exec("\n".join(blocks), page)
    photo = page["photo"].transpose(1, 2, 0)

    def scored(axes: Any, name: str) -> None:
        show(axes, page[name], f"{name}: error {page['error'](page[name]):.3f}")

    figure, panels = row(3)
    show(panels[0], photo, "photo")
    scored(panels[1], "noisy")
    show(panels[2], page["truth"], "truth")
    save(figure, "tutorial-scene")

    figure, panels = row(3)
    for axes, name in zip(panels, ("noisy", "blurred", "guided"), strict=True):
        scored(axes, name)
    save(figure, "tutorial-loop")

    figure, panels = row(5, 1.9)
    show(panels[0], photo, "photo")
    kernels = page["K"][0, 0]
    inner = kernels[..., 4:-4, 4:-4].max(axis=(0, 1))  # larger where fewer taps share the weight
    order = np.argsort(inner, axis=None)
    for axes, share in zip(panels[1:], (0.1, 0.75, 0.9, 0.98), strict=True):
        y, x = np.add(np.unravel_index(order[int(share * inner.size)], inner.shape), 4)
        outline(panels[0], y, x, 3)
        show(axes, kernels[..., y, x], f"K at ({y}, {x})", kernels[..., y, x].max(), "magma")
    save(figure, "tutorial-kernels")

    figure, panels = row(3)
    panels[0].semilogy(page["losses"])
    panels[0].set(title="loss", xlabel="step")
    scored(panels[1], "untrained")
    scored(panels[2], "trained")
    save(figure, "tutorial-training")


if __name__ == "__main__":
    filter_times_kernel()
    tutorial()
