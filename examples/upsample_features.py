"""Upsamples DINOv2's features to a photograph's size, and draws their principal components.

    pip install ".[torch,demo]" transformers
    python examples/upsample_features.py [PHOTO]

It downloads facebook/dinov2-small, about 90 MB. The model gives one vector for each patch of
14 x 14 pixels. Each pixel then takes a mean of the nearby patches, weighted by how close they are
and by how much their colour resembles its own.

The features' edges come to follow the photograph's. That does not show that they are better for any
task: colour is all that this guide knows.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.nn import functional

import pacx

MODEL, PATCH = "facebook/dinov2-small", 14
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of the model's training pictures


def dinov2(photo: Tensor) -> Tensor:
    """`(1, 3, H, W)` colours from 0 to 1, to `(1, 384, about H / 14, about W / 14)`."""
    from transformers import AutoModel

    cells = [max(1, round(size / PATCH)) for size in photo.shape[2:]]
    pixels = functional.interpolate(photo, [PATCH * n for n in cells], mode="bilinear")
    pixels = (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(DEVIATION)[:, None, None]
    tokens = AutoModel.from_pretrained(MODEL)(pixel_values=pixels).last_hidden_state
    return tokens[:, 1:].unflatten(1, cells).permute(0, 3, 1, 2)


def upsample(features: Tensor, photo: Tensor) -> Tensor:
    patch_colours = functional.adaptive_avg_pool2d(photo, features.shape[2:])
    affinity = pacx.Gaussian(sigma=0.15, spatial_sigma=0.8)
    options = {"center": photo, "size": photo.shape[2:], "affinity": affinity, "normalize": True}
    return pacx.pool(features, patch_colours, 5, **options)


def principal_colours(features: Tensor) -> Callable[[Tensor], Tensor]:
    """Maps feature pictures to colours, by the first three components of these."""
    vectors = features[0].flatten(1).T
    axes = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False).Vh[:3]
    low, high = (vectors @ axes.T).quantile(torch.tensor([0.02, 0.98]), dim=0)[..., None, None]
    return lambda picture: (torch.einsum("kc,nchw->nkhw", axes, picture) - low) / (high - low)


def draw(panels: dict[str, Tensor], path: Path) -> None:
    joined = torch.cat(list(panels.values()), 3)[0].permute(1, 2, 0).clamp(0, 1)
    sheet = ImageOps.expand(Image.fromarray((255 * joined).byte().numpy()), (0, 24, 0, 0), "white")
    for number, title in enumerate(panels):
        left = number * sheet.width // len(panels) + 4
        ImageDraw.Draw(sheet).text((left, 3), title, fill="black", font_size=16)
    sheet.save(path)


@torch.no_grad()
def main(
    arguments: Sequence[str] | None = None, model: Callable[[Tensor], Tensor] = dinov2
) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="default: scikit-image's astronaut")
    parser.add_argument("--longest-side", type=int, default=700, help="a larger photo is shrunk")
    parser.add_argument("-o", "--output", type=Path, default=Path("upsample_features.png"))
    args = parser.parse_args(arguments)
    if args.photo is None:
        from skimage.data import astronaut

        picture = Image.fromarray(astronaut())
    else:
        picture = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
    picture.thumbnail((args.longest_side, args.longest_side))
    photo = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255

    features = model(photo)
    colours, guided = principal_colours(features), upsample(features, photo)
    bilinear = functional.interpolate(features, photo.shape[2:], mode="bilinear")
    draw({"photograph": photo, "bilinear": colours(bilinear), "pacx": colours(guided)}, args.output)
    print(f"{tuple(features.shape)} to {tuple(guided.shape)}. Wrote {args.output}")


if __name__ == "__main__":
    main()
