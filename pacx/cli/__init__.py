"""The `pacx` command.

All commands' modules are imported for `--help`, so they import what is heavy or optional inside
their `run`. For a command on files, start reading at `image_commands.py`.
"""

from __future__ import annotations

import argparse
import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pacx
from pacx.cli import bench, check, demo, options
from pacx.kernels import availability

__all__ = ["main"]

_COMMANDS = {
    "demo": (demo.add_arguments, "Upsample a real depth map, and draw it beside bilinear's."),
    "upsample": (options.for_upsample, "Bring a small map to the size and edges of a guide."),
    "filter": (options.for_filter, "Smooth a picture or a volume, keeping its edges or a guide's."),
    "denoise": (options.for_denoise, "Remove noise from a picture or volume, by non-local means."),
    "refine": (options.for_refine, "Move a rough segmentation's borders to the edges of a guide."),
    "check": (check.add_arguments, "Compare this machine's backends with the reference."),
    "bench": (bench.add_arguments, "Time pacx beside a plain convolution and other forms of PAC."),
}
# The packages that each extra installs, by the names that import them.
_EXTRAS = {
    "files": ("PIL", "nibabel", "imagecodecs", "tifffile", "tqdm", "OpenEXR", "pi_heif"),
    "demo": ("PIL", "skimage", "scipy"),
    "bench": ("PIL", "torch", "matplotlib"),
}
_EXPECTED_ERRORS = (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError)
_INTERRUPTED = 130  # as shells report SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. `argv` defaults to the process's."""
    args = build_parser().parse_args(argv)
    try:
        with _showing_notices(args):
            return int(args.run(args))
    except KeyboardInterrupt:
        message, status = "interrupted", _INTERRUPTED
    except _EXPECTED_ERRORS as error:
        if args.traceback:
            raise
        message, status = _explained(args.command, error), 1
    print(f"pacx {args.command}: {' '.join(message.splitlines())}", file=sys.stderr)
    return status


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pacx", description="Pixel-adaptive convolution.")
    parser.add_argument("--version", action="version", version=f"pacx {pacx.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, text) in _COMMANDS.items():
        add_arguments(commands.add_parser(name, help=text, description=text))
    return parser


@contextmanager
def _showing_notices(args: argparse.Namespace) -> Iterator[None]:
    """On a terminal, the user is told when kernels are being compiled."""
    logger, handler = logging.getLogger("pacx.numba_cpu"), logging.StreamHandler(sys.stderr)
    level = logger.level
    if sys.stderr and sys.stderr.isatty() and not getattr(args, "quiet", False):
        blank = " " * (shutil.get_terminal_size().columns - 1)  # over any progress bar
        handler.setFormatter(logging.Formatter(f"\r{blank}\rpacx {args.command}: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _explained(command: str, error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory: {error}" if str(error) else "out of memory"
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package == "cupy":  # whose extra depends on the driver
        return availability.cupy_raw() or str(error)
    for extra in (command, *_EXTRAS):
        if package in _EXTRAS.get(extra, ()):
            return f'{package} is not installed: run pip install ".[{extra}]" in a clone of pacx'
    return str(error)
