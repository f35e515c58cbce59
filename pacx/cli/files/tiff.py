"""TIFF, through tifffile."""

from __future__ import annotations

import re
import sys
from functools import partial
from math import inf, isfinite, nan, prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pacx.cli.files import geotiff, ome
from pacx.cli.files.colours import PHOTOMETRICS, unmultiplied
from pacx.cli.files.picture import (
    METRES_PER_INCH,
    ORIENTATION_TAG,
    Array,
    Picture,
    Refusal,
    check_size,
    opaque,
    orientation_of,
)
from pacx.cli.files.stacks import Stack, plain_axes

_PROFILE_TAG, _EXIF_TAG = 34675, 34665
_METRES_PER_UNIT = {2: METRES_PER_INCH, 3: 1e-2, 4: 1e-3, 5: 1e-6}
_OME_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")
_JPEG_COMPRESSIONS = (6, 7)
_LARGEST_PLAIN_FILE = 2**32 - 2**25


def read(file: BinaryIO, max_pixels: int) -> Picture:
    import imagecodecs  # noqa: F401 - without it, tifffile takes a compressed file for damaged
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        siblings = ome.siblings(tiff.ome_metadata, Path(file.name)) if tiff.is_ome else ()
        first = tiff.series[0]
        # Pages written one by one are each a series of their own, and so are a microscope's places.
        alike = [
            i for i, s in enumerate(tiff.series) if (s.shape, s.dtype) == (first.shape, first.dtype)
        ]
        if any(i not in alike and not s.keyframe.subfiletype for i, s in enumerate(tiff.series)):
            raise Refusal("holds pictures of several sizes or types; save each as its own file")
        stack, page = _stack(tiff, alike), first.keyframe
        frames, space, others = ([stack.shape[i] for i in axes] for axes in stack.roles())
        check_size(frames + space, prod(others), max_pixels)
        _check_complete([page for i in alike for page in tiff.series[i].pages])
        samples = stack.to_samples(np.stack([tiff.series[i].asarray() for i in alike]))
        picture = _described(_interpreted(samples, page, stack), page, stack)
        picture = picture.with_metadata(siblings=siblings)
        if len(alike) < len(tiff.series) or len(first.levels) > 1:
            picture = picture.with_loss("its reduced copies or masks")
        if tiff.is_ome and stack.ome is None:
            picture = picture.with_loss("its OME metadata, which is in another file")
        return picture.with_loss("its EXIF data") if _EXIF_TAG in page.tags else picture


def _stack(tiff: Any, alike: list[int]) -> Stack:
    series = tiff.series[0]
    page, is_ome = series.keyframe, series.kind == "ome"
    stack = Stack(("R" if is_ome else "Q") + series.axes, (len(alike), *series.shape))
    if is_ome:
        return stack._replace(ome=ome.only_images(tiff.ome_metadata, alike), colormap=page.colormap)
    if page.is_imagej:
        resolution = page.resolution if all(0 < r < inf for r in page.resolution) else None
        fields = dict(tiff.imagej_metadata)
        return stack._replace(imagej=fields, resolution=resolution, colormap=page.colormap)
    return stack


def _check_complete(pages: list[Any]) -> None:
    if absent := sum(page is None for page in pages):
        raise Refusal(f"{absent} of its {len(pages)} planes are missing")
    for page in pages:
        if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
            raise ValueError(f"{page.parent.filename} ends before its pixels do")


def _interpreted(samples: Array, page: Any, stack: Stack) -> Picture:
    """As its tags on colour, bit depth and alpha say."""
    from tifffile import EXTRASAMPLE

    (frames, space, _), metadata = stack.roles(), dict[str, Any]()
    photometric, bits = getattr(page.photometric, "name", "").lower(), page.bitspersample
    is_jpeg = page.compression in _JPEG_COMPRESSIONS  # whose decoder gives RGB
    if photometric == "palette" and samples.shape[-1] == 1 and stack.colormap is None:
        colours = page.colormap.T
        metadata["palette"] = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    elif samples.dtype == bool:
        samples = np.where(samples == (photometric != "miniswhite"), np.uint8(255), np.uint8(0))
    else:
        if isinstance(bits, int) and bits < 8 and samples.dtype == np.uint8:
            samples = (samples * (255 / (2**bits - 1))).round().astype(np.uint8)
        elif isinstance(bits, int) and bits < 8 * samples.itemsize and samples.dtype.kind == "u":
            metadata["maximum"] = 2**bits - 1
        if photometric in PHOTOMETRICS:
            metadata["photometric"] = photometric
            samples = _with_signs_flipped(samples) if photometric == "cielab" else samples
        elif photometric == "ycbcr" and not (page.jpegtables or is_jpeg):
            samples = _from_ycbcr(samples)
    if photometric in ("rgb", "minisblack") and page.samplesperpixel > 1:
        metadata["is_rgb"] = photometric == "rgb"
    last = page.extrasamples[-1] if page.extrasamples else None
    has_alpha = last in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    has_alpha &= samples.shape[-1] == page.samplesperpixel
    if has_alpha and last == EXTRASAMPLE.ASSOCALPHA:
        samples = unmultiplied(samples)
    picture = Picture.from_samples(samples, has_alpha, len(space), len(frames))
    return picture.with_metadata(**metadata)


def _described(picture: Picture, page: Any, stack: Stack) -> Picture:
    spacing = stack.spacing()
    metres = _METRES_PER_UNIT.get(page.resolutionunit)
    has_resolution = all(0 < dots < inf and dots != 1 for dots in page.resolution)
    if metres and has_resolution and not isfinite(spacing[-1]):
        spacing = (*spacing[:-2], *[metres / dots for dots in page.resolution[::-1]])
    geo = geotiff.Tags.of(page)
    return picture.with_metadata(
        profile=page.tags.valueof(_PROFILE_TAG),
        nodata=geotiff.nodata_of(page),
        spacing=spacing if any(map(isfinite, spacing)) else None,
        orientation=orientation_of(page.tags.valueof(ORIENTATION_TAG)),
        geo=geo,
        scaling=(geo and geo.scaling()) or stack.scaling(),
        is_lossy=page.compression in _JPEG_COMPRESSIONS,
        is_timed="T" in stack.axes,
        has_unnamed_pages=stack.has_unnamed_pages,
        stack=stack if stack.is_named else None,
    )


def _with_signs_flipped(samples: Array) -> Array:
    """CIELAB stores a and b as signed numbers in unsigned samples. This toggles an offset."""
    flipped = samples.copy()
    if samples.dtype.kind == "u":
        flipped[..., 1:3] ^= 1 << 8 * samples.itemsize - 1
    return flipped


def _from_ycbcr(samples: Array) -> Array:
    from PIL import Image

    if samples.dtype != np.uint8 or samples.shape[-1] != 3:
        raise Refusal("holds YCbCr of other than three 8-bit samples; convert it to RGB")
    image = Image.frombytes("YCbCr", (samples.size // 3, 1), samples.tobytes())
    return np.asarray(image.convert("RGB")).reshape(samples.shape)


def write(file: BinaryIO, picture: Picture, as_ome: bool = False) -> None:
    import tifffile

    samples, stack = picture.samples(), picture.metadata.stack
    if picture.metadata.photometric == "cielab":
        samples = _with_signs_flipped(samples)
    if stack is None:
        axes = plain_axes(picture, samples.shape[-1])
        series = (samples if "S" in axes else samples[..., 0])[None]
    else:
        axes, series = stack.axes[1:], stack.to_stored(samples)
    options = _colour_options(picture, axes, series.shape[1:]) | _tag_options(picture)
    is_imagej, has_xml = bool(stack and stack.imagej), bool(stack and stack.ome)
    wants_ome = as_ome or (stack is None and _has_depth(picture))
    new_ome = wants_ome and not has_xml and _fits_ome(picture)
    fields: dict[str, Any] | None = {"axes": axes}
    if new_ome:
        steps = zip("XYZ", (picture.metadata.spacing or ())[::-1], strict=False)
        fields = {"axes": axes, **{f"PhysicalSize{a}": s * 1e6 for a, s in steps if isfinite(s)}}
    elif is_imagej:
        named = re.sub("[IQ]", "T" if picture.frame_axes else "Z", axes)
        fields = {**_ascii(stack.imagej), "axes": named}
        options |= {"resolution": stack.resolution} if stack.resolution else {}
        options |= {"resolutionunit": "none"}
    elif has_xml:
        fields, sizes = None, dict(zip(axes, series.shape[1:], strict=True))
        pages = prod(size for axis, size in sizes.items() if axis not in "YXS")
        options["description"] = ome.for_one_file(stack.ome, pages, "<>"[sys.byteorder == "big"])
    is_imagej &= not new_ome
    is_big = samples.nbytes > _LARGEST_PLAIN_FILE and not is_imagej
    with tifffile.TiffWriter(file, bigtiff=is_big, imagej=is_imagej, ome=new_ome) as writer:
        for each in series:
            writer.write(each, metadata=fields and dict(fields), **options)
            options.pop("description", None)


def _colour_options(picture: Picture, axes: str, shape: tuple[int, ...]) -> dict[str, Any]:
    metadata, count = picture.metadata, shape[axes.index("S")] if "S" in axes else 1
    has_alpha = picture.alpha is not None
    is_rgb = count - has_alpha == 3 if metadata.is_rgb is None else metadata.is_rgb and count >= 3
    photometric = metadata.photometric or ("rgb" if is_rgb else "minisblack")
    colours = {"minisblack": 1, "miniswhite": 1, "separated": 4}.get(photometric, 3)
    extras = ["unspecified"] * (count - has_alpha - colours) + ["unassalpha"] * has_alpha
    options: dict[str, Any] = {"photometric": photometric, "extrasamples": extras or None}
    if count > 1:
        options["planarconfig"] = "contig" if axes.endswith("S") else "separate"
    if metadata.palette is not None:
        colormap = np.zeros((3, opaque(picture.values) + 1), np.uint16)
        colormap[:, : len(metadata.palette)] = metadata.palette[:, :3].T * np.uint16(257)
        options |= {"photometric": "palette", "colormap": colormap}
    elif metadata.stack and metadata.stack.colormap is not None:
        options |= {"photometric": None, "colormap": metadata.stack.colormap}
    return options


def _tag_options(picture: Picture) -> dict[str, Any]:
    metadata = picture.metadata
    tags = [] if metadata.geo is None else list(metadata.geo.for_tifffile())
    if metadata.profile:
        tags.append((_PROFILE_TAG, 7, len(metadata.profile), metadata.profile, True))
    if metadata.nodata is not None:
        tags.append((geotiff.NODATA_TAG, "s", 0, f"{metadata.nodata:.17g}", True))
    if metadata.orientation != 1:
        tags.append((ORIENTATION_TAG, "H", 1, metadata.orientation, True))
    options: dict[str, Any] = {"extratags": tags}
    if metadata.maximum:
        options["bitspersample"] = metadata.maximum.bit_length()
    down, across = (metadata.spacing or (nan, nan))[-2:]
    if all(1e-9 < METRES_PER_INCH / step < 2**32 for step in (down, across)):
        resolution = (METRES_PER_INCH / across, METRES_PER_INCH / down)
        options |= {"resolution": resolution, "resolutionunit": "inch"}
    return options


def _ascii(fields: dict[str, Any]) -> dict[str, Any]:
    """ImageJ's description spells other letters as Java does. Capitalised fields are not in it."""
    escaped = partial(re.sub, r"[^\0-\x7f]", lambda letter: f"\\u{ord(letter[0]):04X}")
    texts = [name for name, value in fields.items() if isinstance(value, str) and name.islower()]
    return fields | {name: escaped(fields[name]) for name in texts}


def _has_depth(picture: Picture) -> bool:
    """Whether the distance between its slices is known, for which plain TIFF has no tag."""
    return picture.ndim == 3 and isfinite((picture.metadata.spacing or (nan,))[0])


def _fits_ome(picture: Picture) -> bool:
    is_plain = picture.frame_axes <= 1 and picture.metadata.palette is None
    return is_plain and picture.values.dtype.name in _OME_DTYPES


def _packs(picture: Picture) -> bool:
    """Whether its maximum can be stated as a number of bits, such as 12, and the values packed."""
    maximum, values = picture.metadata.maximum or 0, picture.values
    if picture.metadata.stack or values.dtype != np.uint16 or not maximum or maximum & maximum + 1:
        return False
    import imagecodecs

    try:
        imagecodecs.packints_encode(np.zeros((1, 8), np.uint16), maximum.bit_length(), runlen=8)
    except (NotImplementedError, TypeError):  # an older imagecodecs
        return False
    return bool(values.max() <= maximum)


def keeps(picture: Picture, as_ome: bool = False) -> list[str]:
    stack, geo = picture.metadata.stack, picture.metadata.geo
    has_stack = stack is not None and stack.holds(picture.samples())
    has_scaling = (geo and geo.scaling()) or (has_stack and not as_ome and stack.scaling())
    has_spacing = has_stack or not _has_depth(picture) or _fits_ome(picture)
    maybe = dict(spacing=has_spacing, scaling=has_scaling, maximum=_packs(picture), stack=has_stack)
    always = ["palette", "photometric", "profile", "nodata", "orientation", "geo"]
    return always + [field for field, is_kept in maybe.items() if is_kept]


def cannot_hold(picture: Picture) -> str:
    return "bool values" if picture.values.dtype == bool else ""
