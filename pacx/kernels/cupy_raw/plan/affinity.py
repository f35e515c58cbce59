"""The `Guide` argument of `cuda/include/affinity.cuh`, and the constants that go with it."""

from __future__ import annotations

from typing import NamedTuple

from pacx.kernels.cupy_raw.plan.arguments import ABSENT, View
from pacx.kernels.cupy_raw.plan.bands import Band
from pacx.kernels.cupy_raw.plan.schedule import Argument, Constants

PARAMETERS = ("sigma", "spatial_sigma", "alpha", "exponent")
FLAGS = ("GAUSSIAN", "SPATIAL", "ASYMMETRIC", "NORMALIZE", "KEEP_ABSENT")


def by_value(number: float) -> Argument:
    return (0, 0, float(number))


class Guide(NamedTuple):
    neighbours: View  # by input position
    centres: View  # by output position
    mask: View
    parameters: Argument  # each of PARAMETERS in turn
    channels: int  # of one head
    constants: Constants  # FLAGS

    def cropped(self, band: Band) -> Guide:
        return self._replace(
            neighbours=self.neighbours.cropped(band.inputs),
            centres=self.centres.cropped(band.outputs),
            mask=self.mask.cropped(band.inputs),
        )

    def argument(self) -> Argument:
        images = (*self.neighbours.image(), *self.centres.image(), *self.mask.image())
        return (*images, *self.parameters, self.channels)


def mask_alone(mask: View) -> Guide:
    """For pooling that is given its K."""
    return Guide(ABSENT, ABSENT, mask, by_value(1) * len(PARAMETERS), 0, dict.fromkeys(FLAGS, 0))
