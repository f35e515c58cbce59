"""Trains a PacCRF to refine a coarse, noisy segmentation.

    pip install ".[torch,demo]"
    python examples/refine_segmentation.py

The classes are four bands of distance in the Middlebury 2014 "Motorcycle" scene (Scharstein et
al., GCPR 2014), which scikit-image ships. A network's output is imitated by coarsening the true
labels and adding noise. The CRF learns on the left half and is scored on the right half.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from sharpen_depth import load_scene, save_panels
from torch import Tensor, nn

from pacx.adapters.torch import PacCRF, create_YXRGB

PALETTE = torch.tensor([[0.15, 0.2, 0.45], [0.15, 0.6, 0.6], [0.95, 0.8, 0.3], [0.85, 0.3, 0.2]])
CLASSES = len(PALETTE)
COARSENING = 8
CROP = 64


class Refiner(nn.Module):
    """A near and a far pairwise kernel, each with its own learned scales."""

    def __init__(self) -> None:
        super().__init__()
        near = {"kernel_size": 5, "dilation": 1, "compat_type": "2d", "pairwise_weight": 0.1}
        self.crf = PacCRF(CLASSES, num_steps=4, pairwise_kernels=[near, near | {"dilation": 4}])
        scales = torch.tensor([[4, 4, 0.2, 0.2, 0.2], [16, 16, 0.1, 0.1, 0.1]])
        self.log_scales = nn.Parameter(scales.log())

    def forward(self, unary: Tensor, colours: Tensor) -> Tensor:
        features = [create_YXRGB(colours, scales=scales) for scales in self.log_scales.exp()]
        return self.crf(unary, features)


def load_labels() -> tuple[Tensor, Tensor]:
    """Colours `(1, 3, H, W)` and labels `(1, H, W)`."""
    scene = load_scene()
    depth = scene[:, 4]
    bounds = depth.quantile(torch.arange(1, CLASSES) / CLASSES)
    return scene[:, 1:4], torch.bucketize(depth, bounds)


def coarse_scores(labels: Tensor) -> Tensor:
    shares = nn.functional.one_hot(labels, CLASSES).movedim(-1, 1).float()
    coarse = 3 * nn.functional.avg_pool2d(shares, COARSENING)
    noisy = coarse + 1.5 * torch.randn_like(coarse)
    return nn.functional.interpolate(noisy, scale_factor=COARSENING, mode="bilinear")


def mean_iou(found: Tensor, labels: Tensor) -> float:
    pairs = [(found == label, labels == label) for label in range(CLASSES)]
    return sum(float((a & b).sum() / (a | b).sum()) for a, b in pairs) / CLASSES


def train(model: Refiner, colours: Tensor, labels: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, steps + 1):
        corners = [torch.randint(size - CROP, (4,)) for size in labels.shape[1:]]
        crops = [
            (..., slice(y, y + CROP), slice(x, x + CROP)) for y, x in zip(*corners, strict=True)
        ]
        picture, truth = (torch.cat([whole[crop] for crop in crops]) for whole in (colours, labels))
        loss = nn.functional.cross_entropy(model(coarse_scores(truth), picture), truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0 or step == steps:
            print(f"step {step}/{steps}: cross entropy {loss.item():.3f}", flush=True)


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the held-out mean IoU before and after."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("-o", "--output", type=Path, default=Path("refine_segmentation.png"))
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    left, (colours, labels) = zip(*(whole.chunk(2, dim=-1) for whole in load_labels()), strict=True)
    unary, model = coarse_scores(labels), Refiner()
    print("Training. The very first run also compiles the kernels.", flush=True)
    train(model, *left, options.steps)

    with torch.no_grad():
        coarse, refined = unary.argmax(1), model(unary, colours).argmax(1)
    before, after = mean_iou(coarse, labels), mean_iou(refined, labels)
    maps = {
        f"coarse: mean IoU {before:.3f}": coarse,
        f"PacCRF: mean IoU {after:.3f}": refined,
        "truth": labels,
    }
    painted = {title: PALETTE[classes].movedim(-1, 1) for title, classes in maps.items()}
    save_panels({"picture": colours, **painted}, options.output)
    print(f"Held-out mean IoU: {before:.3f} before, {after:.3f} after. Wrote {options.output}")
    return before, after


if __name__ == "__main__":
    main()
