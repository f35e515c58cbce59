"""Pictures in files, for the commands. This is not public API.

Each format is a module that follows `picture.Format`, and imports its library on use.
"""

from __future__ import annotations

import logging
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pacx.cli.files import bmp, carrying, flo, jpeg, nifti, npy, pfm, png, pnm, tiff, webp
from pacx.cli.files.picture import MAX_PIXELS, Format, Picture, Refusal

__all__ = [
    "MAX_PIXELS",
    "Picture",
    "check_destination",
    "check_output",
    "is_picture",
    "read",
    "split_name",
    "write",
]

# In the order in which they are suggested.
_FORMATS: tuple[Format, ...] = (png, tiff, npy, pfm, flo, nifti, pnm, webp, bmp, jpeg)
_FOR_NUMBERS: tuple[Format, ...] = (npy, pfm, flo, nifti)  # the others are for viewers
_BY_SUFFIX = {suffix: format for format in _FORMATS for suffix in format.SUFFIXES}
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
    return _is_dicom(path, start) or _format_of(start) not in (None, nifti)


def read(path: Path, max_pixels: int = MAX_PIXELS) -> Picture:
    """The picture as it is stored, in a format told by the file's content. Errors name the file."""
    with _naming(path), path.open("rb") as file:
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
            damaged = f"truncated or damaged {format.NAME} file: {error}"
            raise ValueError(_DICOM if is_dicom else damaged) from error
        values = picture.values
        if values.dtype.kind not in "buif" or values.itemsize > 8:
            raise ValueError(f"holds {values.dtype} values, expected integers or floats")
        if len(picture.space) < 2 or not values.size:
            raise ValueError(f"has shape {values.shape}, expected a picture or a volume")
    return picture._replace(values=values.astype(values.dtype.newbyteorder("="), copy=False))


def _format_of(start: bytes) -> Format | None:
    return next((format for format in _FORMATS if format.SIGNATURE.match(start)), None)


def _is_dicom(path: Path, start: bytes) -> bool:
    """Old ones have no preamble, and start with an element of group 2 or 8."""
    is_old = start.startswith((b"\2\0\0\0", b"\2\0\1\0", b"\x08\0\0\0", b"\x08\0\5\0"))
    return start[128:132] == b"DICM" or is_old or path.suffix.lower() == ".dcm"


def check_output(path: Path, like: Picture) -> Format:
    """The format that `path` names, if it holds the values of such a picture without loss."""
    with _naming(path):
        suffix = split_name(path)[1]
        if suffix not in _BY_SUFFIX:
            raise ValueError(f"unknown format, expected a name that ends in one of {_SUFFIXES}")
        format = _BY_SUFFIX[suffix]
        if objection := _objection(format, like):
            able = " or ".join([f.SUFFIXES[0] for f in _FORMATS if not _objection(f, like)][:2])
            raise ValueError(f"{format.NAME} cannot hold {objection}; use {able}")
        if suffix == ".pgm" and like.channels > 1:
            raise ValueError("PGM cannot hold colours; use .ppm")
    return format


def _objection(format: Format, picture: Picture) -> str:
    if format in _FOR_NUMBERS:
        return format.objection(picture)
    shown = carrying.for_viewers(picture, format)
    return format.objection(shown) or carrying.unshown_colours(shown, format)


def check_destination(path: Path) -> None:
    """Finds out before the work, not after it, that the result has nowhere to go."""
    with _naming(path):
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            raise ValueError(f"the folder {path.parent} does not exist")
        if target.exists() and not target.is_file():
            raise ValueError("is a folder or a device, expected a file's name")
        if not all(os.access(p, os.W_OK) for p in (target.parent, target) if p.exists()):
            raise ValueError("no permission to write there")


def write(path: Path, picture: Picture) -> list[str]:
    """Writes the whole file, or leaves what was there. Returns what it lacks, in words."""
    format = check_output(path, picture)
    check_destination(path)
    shown = picture if format in _FOR_NUMBERS else carrying.for_viewers(picture, format)
    stored, lost = carrying.into(shown, format)
    with _naming(path), _replacing(Path(os.path.realpath(path))) as file:
        format.write(file, stored, split_name(path)[1])
    return lost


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


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".pacx-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{path}: {error.strerror or error}") from error
    except MemoryError as error:
        raise ValueError(f"{path}: too large for this machine's memory") from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from error
