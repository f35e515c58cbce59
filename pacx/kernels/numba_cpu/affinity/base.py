"""What an affinity's module offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pacx.kernels.numba_cpu.jit import Stage
from pacx.spec.problem import Problem

Stages = dict[str, Stage]  # by their names in `job.Stages`


class Affinity(NamedTuple):
    """`forward` and `backward` choose stages that take `(job, tile, head)`.

    - `affinities` leaves `A * M` in K's rows and, if normalising, their sum in `planes.divisor`.
      An exponential affinity may bring only `exponents`: see exponential.py.
    - `slopes` and then `pull_back` take K's gradient to those of the guide, the center and the
      parameters. They may overwrite K.
    """

    parameters: tuple[str, ...]  # the order of `job.parameters`
    flags: tuple[str, ...]  # and of `job.affinity_flags`
    prepare: Stage  # a step that fills `job.scales` and `job.falloff`
    forward: Callable[[Problem], Stages]
    backward: Callable[[Problem], Stages]
    # If `A` is the same from both ends of a pair, the stages for ops/pool_few_channels.py.
    for_pairs: Callable[[Problem], Stages | None] = lambda problem: None
    # If it depends on the guide through `sum(f * z)` alone, those for ops/pool_cells.py.
    from_dots: Stages | None = None
