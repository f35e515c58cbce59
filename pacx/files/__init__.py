"""Pictures in files, for the commands. This is not public API.

Each format is a module with `read`, `write` and `objection`, which imports its library on use.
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

from pacx.files import flo, jpeg, npy, pfm, png, tiff
from pacx.files.picture import MAX_PIXELS, Format, Picture

__all__ = ["MAX_PIXELS", "Picture", "check_destination", "check_output", "read", "write"]

# In the order in which they are suggested.
_FORMATS: tuple[Format, ...] = (png, tiff, npy, pfm, flo, jpeg)
_SUFFIXES = ", ".join(suffix for format in _FORMATS for suffix in format.SUFFIXES)


def read(path: Path, max_pixels: int = MAX_PIXELS) -> Picture:
    """The picture in a file, whose format is told by its content. Errors name the file."""
    with _naming(path), path.open("rb") as file:
        start = file.read(8)
        format = next((f for f in _FORMATS if start.startswith(f.SIGNATURES)), None)
        if format is None:
            raise ValueError(
                f"not a picture in a known format ({_SUFFIXES})" if start else "the file is empty"
            )
        file.seek(0)
        try:
            with _strict_and_quiet():
                picture = format.read(file, max_pixels)
        except (ImportError, MemoryError, OverflowError):
            raise
        except Exception as error:  # decoders raise errors of every kind on damaged data
            raise ValueError(f"truncated or damaged {format.NAME} file: {error}") from error
        values = picture.values
        if values.dtype.kind not in "buif" or values.itemsize > 8:
            raise ValueError(f"holds {values.dtype} values, expected integers or floats")
        if not 2 <= values.ndim <= 4 or not values.size:
            raise ValueError(f"has shape {values.shape}, expected a picture or a volume")
    return picture._replace(values=values.astype(values.dtype.newbyteorder("="), copy=False))


def check_output(path: Path, like: Picture) -> Format:
    """The format that `path` names, if it holds such a picture without loss."""
    with _naming(path):
        format = next((f for f in _FORMATS if path.suffix.lower() in f.SUFFIXES), None)
        if format is None:
            raise ValueError(f"unknown format, expected a name that ends in one of {_SUFFIXES}")
        objection = format.objection(like)
        if objection:
            able = " or ".join([f.SUFFIXES[0] for f in _FORMATS if not f.objection(like)][:2])
            raise ValueError(f"{format.NAME} cannot hold {objection}; use {able}")
    return format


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


def write(path: Path, picture: Picture) -> None:
    """Writes the whole file, or leaves what was there."""
    format = check_output(path, picture)
    check_destination(path)
    with _naming(path), _replacing(Path(os.path.realpath(path))) as file:
        format.write(file, picture)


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

    loggers = [logging.getLogger(name) for name in ("tifffile", "imagecodecs")]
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
