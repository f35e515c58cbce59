"""The affinities. Each one's module holds all that this backend knows of it."""

from __future__ import annotations

from pacx.kernels.numba_cpu.affinity import dot_product, gaussian, inverse_power
from pacx.kernels.numba_cpu.affinity.base import Affinity

AFFINITIES: dict[str, Affinity] = {
    "gaussian": gaussian.AFFINITY,
    "inverse_power": inverse_power.AFFINITY,
    "dot_product": dot_product.AFFINITY,
}
