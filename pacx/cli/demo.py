"""`pacx demo`: upsamples a real disparity map, and scores it against the truth."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pacx
from pacx import kernels
from pacx.cli import files, panels
from pacx.cli.devices import to_backend, to_host
from pacx.cli.files import Array
from pacx.settings import chosen_backend

_CREDIT = 'Middlebury 2014 "Motorcycle": Scharstein et al., GCPR 2014. Grey: no truth, not scored.'
_LARGEST_ERROR_SHOWN = 8.0
_UNSCORED = (128, 128, 128)
_DETAIL = (slice(96, 220), slice(410, 594))  # the handlebars


class Scene(NamedTuple):
    guide: Array
    truth: Array  # not finite where it is unknown
    low: Array
    factor: int

    @classmethod
    def sampled(cls, guide: Array, truth: Array, factor: int) -> Scene:
        """Crops to a multiple of 16, fills the unknown, and keeps every `factor`-th pixel."""
        from scipy import ndimage

        crop = tuple([slice(size // 16 * 16) for size in truth.shape])
        guide, truth = guide[crop], truth[crop]
        nearest = ndimage.distance_transform_edt(
            ~np.isfinite(truth), return_distances=False, return_indices=True
        )
        kept = slice((factor - 1) // 2, None, factor)
        return cls(guide, truth, truth[tuple(nearest)][kept, kept], factor)

    def bilinear(self) -> Array:
        """Through the samples, where they were taken. The usual resize would shift them."""
        from scipy import ndimage

        places = (np.indices(self.truth.shape) - (self.factor - 1) // 2) / self.factor
        return np.asarray(ndimage.map_coordinates(self.low, places, order=1, mode="nearest"))

    def rmse(self, estimate: Array) -> float:
        known = np.isfinite(self.truth)
        return float(np.sqrt(np.mean((estimate[known] - self.truth[known]) ** 2, dtype=float)))


def motorcycle(factor: int) -> Scene:
    from skimage.data import stereo_motorcycle

    guide, _, disparity = stereo_motorcycle()
    return Scene.sampled(guide, disparity.astype(np.float32), factor)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, default="pacx-demo.png", help="default: %(default)s")
    add("--factor", type=int, choices=(2, 4, 8, 16), default=4, help="default: %(default)s")
    text = "default: cupy_raw if it can run here, else numba_cpu"
    add("--backend", choices=list(kernels.BACKENDS), help=text)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    files.check_output(args.output, files.Picture(np.zeros((1, 1, 3), np.uint8)))
    files.check_destination(args.output)
    backend = chosen_backend(args.backend)
    backend = backend or ("cupy_raw" if pacx.backends()["cupy_raw"].available else "numba_cpu")
    scene = motorcycle(args.factor)
    low, guide = to_backend(scene.low, backend), to_backend(scene.guide, backend)
    (height, width), (rows, columns) = scene.truth.shape, low.shape
    print(f"Upsampling a disparity map from {columns} x {rows} to {width} x {height}")
    print("The first run on a machine also compiles the kernels, which takes a while.")
    print(f"backend        {backend}", flush=True)

    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = to_host(pacx.image.upsample(low, guide, backend=backend))
        times.append(time.perf_counter() - start)
    bilinear = scene.bilinear()
    print(f"time           {times[1] * 1e3:.1f} ms (first call, with set-up: {times[0]:.1f} s)")
    print(f"bilinear RMSE  {scene.rmse(bilinear):.2f}")
    print(f"pacx RMSE      {scene.rmse(result):.2f}")
    files.write(args.output, files.Picture(_comparison(scene, bilinear, result)))
    print(f"Wrote {args.output}")
    return 0


def _comparison(scene: Scene, bilinear: Array, result: Array) -> panels.Pixels:
    limits = panels.value_range(scene.truth)
    maps = {"bilinear": bilinear, "pacx": result, "truth": scene.truth}
    whole = {"guide": scene.guide}
    whole |= {name: panels.colored(maps[name], limits, hole=_UNSCORED) for name in maps}
    errors, colors = {}, panels.ERROR_COLORS
    for name in ("bilinear", "pacx"):
        caption = f"{name} error: RMSE {scene.rmse(maps[name]):.2f}"
        error = np.abs(maps[name] - scene.truth)
        errors[caption] = panels.colored(error, (0, _LARGEST_ERROR_SHOWN), colors, hole=colors[0])
    low = panels.colored(scene.low, limits)
    detail = low.repeat(scene.factor, 0).repeat(scene.factor, 1)[_DETAIL]
    last = {f"input: 1/{scene.factor} of the size": low, **errors, "input, enlarged": detail}
    details = {f"{name}, enlarged": pixels[_DETAIL] for name, pixels in whole.items()}
    height, width = scene.truth.shape
    return panels.sheet([whole, details, last], (height // 2, width // 2), _CREDIT)
