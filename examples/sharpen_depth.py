"""Trains a small PAC layer to sharpen a bilinearly upsampled depth map.

    pip install ".[torch,demo]"
    python examples/sharpen_depth.py

It learns on the left half of the Middlebury 2014 "Motorcycle" scene (Scharstein et al., GCPR
2014), which scikit-image ships, and is scored on the right half.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt
from skimage.data import stereo_motorcycle
from torch import Tensor, nn

from pacx.adapters.torch import PacConv2d

FACTOR = 4
CROP = 48


class Sharpener(nn.Module):
    """Each pixel moves toward the neighbours that learned features say are on its surface."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(5, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 3, padding=1)
        )
        self.pac = PacConv2d(1, 1, 7, padding="same", dilation=2, normalize_kernel=True, bias=False)
        nn.init.ones_(self.pac.weight)

    def forward(self, depth: Tensor, colours: Tensor) -> Tensor:
        around = nn.functional.avg_pool2d(depth, 7, 1, 3, count_include_pad=False)
        relief = (depth - around) / 4
        guide = 8 * self.features(torch.cat([4 * colours - 2, relief, relief.abs()], dim=1))
        # Dividing by the response to a constant keeps flat depth as it is, whatever the weights.
        kernel, _ = self.pac.compute_kernel(guide)
        return self.pac(depth, None, kernel) / self.pac(torch.ones_like(depth), None, kernel)


def load_scene() -> Tensor:
    """`(1, 6, H, W)`: bilinear depth, three colours, true depth, and where that is known."""
    colours, _, truth = (array[:496, :736] for array in stereo_motorcycle())
    known = np.isfinite(truth)
    nearest = distance_transform_edt(~known, return_distances=False, return_indices=True)
    depth = torch.from_numpy(truth[tuple(nearest)])[None, None]
    low = nn.functional.avg_pool2d(depth, FACTOR)
    blurred = nn.functional.interpolate(low, scale_factor=FACTOR, mode="bilinear")
    picture = torch.from_numpy(colours / np.float32(255)).permute(2, 0, 1)[None]
    return torch.cat([blurred, picture, depth, torch.from_numpy(known)[None, None]], dim=1)


def rmse(depth: Tensor, scene: Tensor) -> Tensor:
    return (depth - scene[:, 4:5])[scene[:, 5:] != 0].square().mean().sqrt()


def train(model: Sharpener, scene: Tensor, steps: int) -> None:
    weights = {"params": model.pac.parameters(), "lr": 1e-3}
    optimizer = torch.optim.Adam([{"params": model.features.parameters()}, weights], lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        corners = [torch.randint(size - CROP, (8,)) for size in scene.shape[2:]]
        crops = [scene[..., y : y + CROP, x : x + CROP] for y, x in zip(*corners, strict=True)]
        batch = torch.cat(crops).flip([axis for axis in (2, 3) if torch.rand(()) < 0.5])
        loss = rmse(model(batch[:, :1], batch[:, 1:4]), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps:
            print(f"step {step}/{steps}: RMSE {loss.item():.2f} on this batch", flush=True)


def save_panels(panels: dict[str, Tensor], path: Path) -> None:
    """Writes `(1, 1 or 3, H, W)` pictures with values from 0 to 1 side by side, with titles."""
    row = torch.cat([panel[0].expand(3, -1, -1) for panel in panels.values()], dim=2)
    pixels = nn.functional.pad(row.clamp(0, 1), (0, 0, 24, 0)).mul(255).byte()
    sheet = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    for index, title in enumerate(panels):
        ImageDraw.Draw(sheet).text((index * sheet.width // len(panels) + 6, 3), title, font_size=15)
    sheet.save(path)


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the held-out RMSE before and after."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("-o", "--output", type=Path, default=Path("sharpen_depth.png"))
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    left, right = load_scene().chunk(2, dim=3)
    model = Sharpener()
    print("Training. The very first run also compiles the kernels.", flush=True)
    train(model, left, options.steps)

    blurred, colours, truth = right[:, :1], right[:, 1:4], right[:, 4:5]
    with torch.no_grad():
        sharpened = model(blurred, colours)
    before, after = rmse(blurred, right).item(), rmse(sharpened, right).item()
    panels = {
        "guide": colours,
        f"bilinear: RMSE {before:.2f}": blurred / truth.max(),
        f"PAC layer: RMSE {after:.2f}": sharpened / truth.max(),
        "truth": truth / truth.max(),
    }
    save_panels(panels, options.output)
    print(f"Held-out RMSE: {before:.2f} before, {after:.2f} after. Wrote {options.output}")
    return before, after


if __name__ == "__main__":
    main()
