"""Values that are not plain grey or RGB, and how a viewer shows them."""

from __future__ import annotations

import numpy as np

from pacx.cli.files.picture import Picture, opaque

# As TIFF calls them. Lab's a and b are held with an offset, so that they can be averaged.
PHOTOMETRICS = {
    "miniswhite": "min-is-white",
    "separated": "CMYK",
    "cielab": "Lab",
    "icclab": "Lab",
}


def unindexed(picture: Picture) -> Picture:
    """With the colours of its palette, if it has one, in place of the indices."""
    palette = picture.metadata.palette
    if palette is None:
        return picture
    samples = palette[picture.values]
    values, alpha = samples[..., :3], samples[..., 3] if palette.shape[1] == 4 else picture.alpha
    if (values == values[..., :1]).all():
        values = values[..., 0]  # as optimisers store grey
    return picture._replace(values=values, alpha=alpha).described(palette=None)


def as_shown(picture: Picture) -> Picture:
    """In plain grey or RGB of the same type, if that can be done."""
    values, photometric = picture.values, picture.metadata.photometric
    if photometric is None or values.dtype.kind != "u":
        return picture
    white = values.dtype.type(picture.metadata.maximum or opaque(values))
    if photometric == "miniswhite":
        values = white - values
    elif photometric == "separated" and picture.channels == 4:
        paper = (white - values) / white
        values = (paper[..., :3] * paper[..., 3:] * white).round().astype(values.dtype)
    elif (PHOTOMETRICS[photometric], picture.channels, white) == ("Lab", 3, 255):
        from PIL import Image

        rows = values.reshape(-1, *values.shape[-2:])
        lab = Image.merge("LAB", [Image.fromarray(rows[..., band]) for band in range(3)])
        values = np.asarray(lab.convert("RGB")).reshape(values.shape)
        picture = picture.described(profile=None)  # Lab needs none, and this is now sRGB
    else:
        return picture
    return picture._replace(values=values).described(photometric=None)


def fits_profile(picture: Picture, profile: bytes) -> bool:
    """Whether an ICC profile is for colours of the kind that the picture has now."""
    kind = PHOTOMETRICS.get(picture.metadata.photometric or "")
    if kind not in ("CMYK", "Lab"):
        kind = "RGB" if picture.channels >= 3 or picture.metadata.palette is not None else "GRAY"
    return profile[16:20].strip() == kind.encode()
