"""Values that are not plain grey or RGB, and how a viewer shows them."""

from __future__ import annotations

from io import BytesIO

import numpy as np

from pacx.cli.files.picture import Array, Picture, opaque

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
    return grey_if_equal(picture._replace(values=values, alpha=alpha).with_metadata(palette=None))


def grey_if_equal(picture: Picture) -> Picture:
    """With one channel, if its three are equal: so optimisers and some formats store grey."""
    values = picture.values
    if picture.channels != 3 or (values != values[..., :1]).any():
        return picture
    return picture._replace(values=values[..., 0])


def as_shown(picture: Picture) -> Picture:
    """In plain grey or RGB of the same type, if that can be done."""
    values, photometric = picture.values, picture.metadata.photometric
    if photometric is None or values.dtype.kind != "u":
        return picture
    white = values.dtype.type(picture.white)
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
        picture = picture.with_metadata(profile=None)  # Lab needs none, and this is now sRGB
    else:
        return picture
    return picture._replace(values=values).with_metadata(photometric=None)


def in_srgb(picture: Picture, profile: bytes) -> Picture:
    """RGB as viewers take it if a file has no profile."""
    from PIL import Image, ImageCms

    rows = picture.values.reshape(-1, *picture.values.shape[-2:])
    levels = (rows * np.float32(255 / picture.white)).round().astype(np.uint8)
    try:
        srgb = ImageCms.createProfile("sRGB")
        shown = ImageCms.profileToProfile(Image.fromarray(levels), BytesIO(profile), srgb)
    except ImageCms.PyCMSError:  # viewers cannot use it either
        return picture
    if np.abs(np.asarray(shown, np.int16) - levels).max() > 1:
        if picture.white != 255:
            raise ValueError("would lose the colour profile; use .png or .tif, or --drop-scale")
        picture = picture._replace(values=np.array(shown).reshape(picture.values.shape))
    return picture.with_metadata(profile=None)


def unmultiplied(samples: Array) -> Array:
    """Colours that were stored times their alpha, which comes last."""
    alpha, full = samples[..., -1:], opaque(samples)
    colours = samples[..., :-1] / np.where(alpha > 0, alpha / full, 1)
    if samples.dtype.kind != "f":
        colours = colours.round().clip(None, full)
    return np.concatenate([colours.astype(samples.dtype), alpha], axis=-1)


def fits_profile(picture: Picture, profile: bytes) -> bool:
    """Whether an ICC profile is for colours of the kind that the picture has now."""
    kind = PHOTOMETRICS.get(picture.metadata.photometric or "")
    if kind not in ("CMYK", "Lab"):
        kind = "RGB" if picture.channels >= 3 or picture.metadata.palette is not None else "GRAY"
    return profile[16:20].strip() == kind.encode()
