"""What an affinity's module offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pacx.kernels.numba_cpu.jit import Routine
from pacx.spec.problem import Problem

Routines = dict[str, Routine]  # by their fields in a method's record


class Affinity(NamedTuple):
    """`forward` and `backward` choose routines of `Adapting`, which take `(job, tile, head)`.

    - `affinities` leaves `A * M` in K's rows and, if normalising, their sum in `tile_divisor`.
      An exponential affinity may bring only `exponents`: see exponential.py.
    - `slopes` and then `pull_back` take K's gradient to those of the guide, the center and the
      parameters. They may overwrite K.
    """

    parameters: tuple[str, ...]  # the order of `job.parameters`
    flags: tuple[str, ...]  # and of `job.flags`
    forward: Callable[[Problem], Routines]
    backward: Callable[[Problem], Routines]
    prepare_scales: Routine | None = None  # a step that fills `job.scales`
    prepare_falloff: Routine | None = None  # and one for `job.falloff`, from a `spatial_sigma`
    is_shrunk: Callable[[Problem], bool] = lambda problem: False  # see exponential.py
    # If it depends on the guide through `sum(f * z)` alone, those for ops/pool_cells.py.
    from_dots: Routines | None = None
