"""Pictures in files, for the commands. This is not public API.

Each format's module imports its library on use.
"""

from __future__ import annotations

import io
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pacx.cli.files import colours, exr, metadata, middlebury, netpbm, nifti, npy, pillow, png, tiff
from pacx.cli.files.disk import check_destination, naming, store
from pacx.cli.files.picture import MAX_PIXELS, Array, Picture, Refusal

__all__ = ["MAX_PIXELS", "Array", "Picture", "check_destination", "naming", "store"]


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    signature: bytes  # a pattern that matches the start of such a file
    read: Callable[[BinaryIO, int], Picture]  # of at most so many pixels
    write: Callable[[BinaryIO, Picture], None] | None
    cannot_hold: Callable[[Picture], str] = lambda picture: ""  # of the values, in words
    keeps: Callable[[Picture], Collection[str]] = lambda picture: ()  # fields of the metadata


@dataclass(frozen=True)
class _Plane:
    """The `cannot_hold` of a format for one two-dimensional picture."""

    dtypes: Collection[str]
    channels: Collection[int]
    has_alpha: bool = False
    longest_side: int = 2**63

    def __call__(self, picture: Picture) -> str:
        if picture.ndim != 2 or picture.frame_axes:
            return "a series of frames" if picture.frame_axes else "a volume"
        if picture.values.dtype.name not in self.dtypes:
            return f"{picture.values.dtype.name} values"
        if picture.channels not in self.channels:
            return f"{picture.channels} channel{'s' * (picture.channels != 1)}"
        if max(picture.space) > self.longest_side:
            return f"a side of more than {self.longest_side} pixels"
        return "transparency" if not self.has_alpha and picture.is_transparent else ""


_8_BITS, _8_OR_16_BITS = ("uint8",), ("uint8", "uint16")
_EXACT_IN_FLOAT32 = ("uint8", "int8", "uint16", "int16", "float16", "float32")

# fmt: off
PNG = Format("PNG", (".png",), rb"\x89PNG", png.read, png.write,
             _Plane(_8_OR_16_BITS, (1, 3), has_alpha=True), png.keeps)
TIFF = Format("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", tiff.read, tiff.write,
              tiff.cannot_hold, tiff.keeps)
OME_TIFF = TIFF._replace(suffixes=(".ome.tif", ".ome.tiff"), write=partial(tiff.write, as_ome=True),
                         keeps=partial(tiff.keeps, as_ome=True))
WEBP = Format("WebP", (".webp",), rb"RIFF.{4}WEBP", pillow.read_webp, partial(pillow.write, "WebP"),
              _Plane(_8_BITS, (1, 3), has_alpha=True, longest_side=16383), pillow.kept_by_webp)
BMP = Format("BMP", (".bmp",), rb"BM.{13}\0\0\0", pillow.read_bmp, partial(pillow.write, "BMP"),
             _Plane(_8_BITS, (1, 3)), pillow.kept_by_bmp)
JPEG = Format("JPEG", (".jpg", ".jpeg"), rb"\xff\xd8\xff", pillow.read_jpeg,
              partial(pillow.write, "JPEG"), _Plane(_8_BITS, (1, 3), longest_side=65500),
              pillow.kept_by_jpeg)
PNM = Format("PGM or PPM", (".pnm",), rb"P[2356][\s#]", netpbm.read, netpbm.write,
             _Plane(_8_OR_16_BITS, (1, 3)), netpbm.keeps)
PGM = PNM._replace(name="PGM", suffixes=(".pgm",), cannot_hold=_Plane(_8_OR_16_BITS, (1,)))
PPM = PNM._replace(name="PPM", suffixes=(".ppm",), write=partial(netpbm.write, least_channels=3))
HEIC = Format("HEIC", (".heic", ".heif"), rb".{4}ftyp(he[iv][cxms]|mif1)", pillow.read_heic, None)
NPY = Format("NumPy", (".npy",), rb"\x93NUMPY", npy.read, npy.write)
NPZ = Format("NumPy", (".npz",), rb"PK\x03\x04.{26}[^\0]*?\.npy", npy.read_archive,
             npy.write_archive)
NII = Format("NIfTI", (".nii",), rb"\x1f\x8b|.{344}n[+i]1\0|.{4}n[+i]2\0", nifti.read, nifti.write,
             nifti.cannot_hold, nifti.keeps)
NII_GZ = NII._replace(suffixes=(".nii.gz",), write=partial(nifti.write, packed=True))
PFM = Format("PFM", (".pfm",), rb"P[fF]", netpbm.read, netpbm.write_floats,
             _Plane(_EXACT_IN_FLOAT32, (1, 3)), lambda picture: ["scale"])
EXR = Format("OpenEXR", (".exr",), rb"\x76\x2f\x31\x01", exr.read, exr.write,
             _Plane(("float16", "float32", "uint32"), range(1000), has_alpha=True))
FLO = Format("Middlebury flow", (".flo",), middlebury.TAG, middlebury.read, middlebury.write,
             _Plane(_EXACT_IN_FLOAT32, (2,)))
DPT = FLO._replace(name="Sintel depth", suffixes=(".dpt",),
                   cannot_hold=_Plane(_EXACT_IN_FLOAT32, (1,)))
# fmt: on

# In the first, colours are converted so that they look right. The second get the numbers.
FOR_VIEWERS = (PNG, TIFF, OME_TIFF, WEBP, BMP, JPEG, PNM, PGM, PPM, HEIC)
_FOR_NUMBERS = (NPY, NPZ, NII, NII_GZ, PFM, EXR, FLO, DPT)
_BY_SUFFIX = {s: format for format in FOR_VIEWERS + _FOR_NUMBERS for s in format.suffixes}
_SUFFIXES = ", ".join(suffix for suffix in _BY_SUFFIX if not suffix.startswith(".ome"))
_SIGNATURE_BYTES = 348
_DICOM = "a DICOM file, which pacx does not read; convert it to NIfTI (as dcm2niix does) or TIFF"


def split_name(path: Path) -> tuple[str, str]:
    """The stem, and the suffix in lower case. That may be of two parts, as in `.nii.gz`."""
    known = [suffix for suffix in _BY_SUFFIX if path.name.lower().endswith(suffix)]
    suffix = max(known, key=len, default=path.suffix.lower())
    return path.name[: len(path.name) - len(suffix)], suffix


def is_picture(path: Path) -> bool:
    """By its name or by its start. It may still be damaged."""
    if split_name(path)[1] in _BY_SUFFIX:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(_SIGNATURE_BYTES)
    except OSError:
        return False
    return _is_dicom(path, start) or _format_of(start) not in (None, NII)


def read(path: Path, max_pixels: int = MAX_PIXELS) -> Picture:
    """The picture as it is stored, in a format told by the file's content. Errors name the file."""
    with naming(path), path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
        format, is_dicom = _format_of(start), _is_dicom(path, start)
        if format is None:
            unknown = f"not a picture in a known format ({_SUFFIXES})"
            raise ValueError(_DICOM if is_dicom else unknown if start else "the file is empty")
        file.seek(0)
        try:
            with _strict_and_quiet():
                picture = format.read(file, max_pixels)
        except (ImportError, MemoryError, Refusal):
            raise
        except Exception as error:  # decoders raise errors of every kind on damaged data
            # A DICOM file may start as a TIFF does, and only some are both.
            damaged = f"truncated or damaged {format.name} file: {error}"
            raise ValueError(_DICOM if is_dicom else damaged) from error
        values = picture.values
        if values.dtype.kind not in "buif" or values.itemsize > 8:
            raise ValueError(f"holds {values.dtype} values, expected integers or floats")
        if len(picture.space) < 2 or not values.size:
            raise ValueError(f"has shape {values.shape}, expected a picture or a volume")
    return picture._replace(values=values.astype(values.dtype.newbyteorder("="), copy=False))


def _format_of(start: bytes) -> Format | None:
    return next((f for f in _BY_SUFFIX.values() if re.match(f.signature, start, re.DOTALL)), None)


def _is_dicom(path: Path, start: bytes) -> bool:
    """Old ones have no preamble, and start with an element of group 2 or 8."""
    is_old = start.startswith((b"\2\0\0\0", b"\2\0\1\0", b"\x08\0\0\0", b"\x08\0\5\0"))
    return start[128:132] == b"DICM" or is_old or path.suffix.lower() == ".dcm"


def format_named(path: Path) -> Format:
    """The format to write there."""
    format = _BY_SUFFIX.get(split_name(path)[1])
    if format is None:
        raise ValueError(f"{path}: unknown format, expected a name that ends in one of {_SUFFIXES}")
    if format.write is None:
        raise ValueError(f"{path}: {format.name} is only read; use .png, or --suffix for a folder")
    return format


def check_output(path: Path, like: Picture) -> None:
    """That the format which `path` names holds the values of such a picture without loss."""
    if misfit := _cannot_hold(format := format_named(path), like):
        able = [other.suffixes[0] for other in (PNG, TIFF, NPY) if not _cannot_hold(other, like)]
        raise ValueError(f"{path}: {format.name} cannot hold {misfit}; use {' or '.join(able[:2])}")


def _converted(picture: Picture, format: Format) -> Picture:
    """With values that look in this format as they did in the picture's own, if that can be."""
    is_kept = format in _FOR_NUMBERS or "photometric" in format.keeps(picture)
    return picture if is_kept else colours.as_shown(picture)


def _cannot_hold(format: Format, picture: Picture) -> str:
    picture = _converted(picture, format)
    photometric, palette = picture.metadata.photometric, picture.metadata.palette
    if (misfit := format.cannot_hold(picture)) or format in _FOR_NUMBERS:
        return misfit
    if palette is not None and format is not PNG and (palette[:, 3:] != 255).any():
        return "a palette with transparency"
    if photometric and "photometric" not in format.keeps(picture):
        return f"{colours.PHOTOMETRICS[photometric]} in {picture.values.dtype.name}"
    return ""


def encode(path: Path, picture: Picture) -> tuple[memoryview, list[str]]:
    """The content of that file, and what it lacks, in words.

    It is made in memory: given a real file, the libraries write to its descriptor, and miss errors.
    """
    check_output(path, picture)
    format, content = format_named(path), io.BytesIO()
    picture = _converted(picture, format)
    stored, lost = metadata.only(picture, format.keeps(picture))
    assert format.write is not None
    with naming(path):
        format.write(content, stored)
    return content.getbuffer(), lost


def write(path: Path, picture: Picture) -> None:
    store({path: encode(path, picture)[0]})


@contextmanager
def _strict_and_quiet() -> Iterator[None]:
    """Drops the decoders' remarks on metadata, and raises the errors that they only log.

    Given a broken chain of pages, tifffile would carry on with fewer.
    """
    errors: list[str] = []

    def intercept(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return False

    loggers = [logging.getLogger(name) for name in ("tifffile", "imagecodecs", "nibabel.global")]
    for logger in loggers:
        logger.addFilter(intercept)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(intercept)
    if errors:
        raise ValueError(errors[0])
