"""Gives each stage of a call to a tuned variant, or else to the general path.

The choice follows shapes, layouts, alignment and the card. It never follows a timing, so that
results repeat to the bit.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from pacx.kernels import lowering
from pacx.kernels.contract import Layouts
from pacx.kernels.cupy_raw.adapt_tiled import plan as adapt_tiled
from pacx.kernels.cupy_raw.depthwise import plan as depthwise
from pacx.kernels.cupy_raw.general import plan as general
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout
from pacx.kernels.cupy_raw.plan.builder import Builder, PlanError, joined
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, GpuTarget, Schedule
from pacx.kernels.cupy_raw.plan.variant import Variant, lacking
from pacx.kernels.cupy_raw.pool_few_channels import given as pool_given_taps
from pacx.kernels.cupy_raw.pool_few_channels import plan as pool_few_channels
from pacx.kernels.cupy_raw.pool_large_cells import plan as pool_large_cells
from pacx.kernels.cupy_raw.pool_many_channels import plan as pool_many_channels
from pacx.kernels.cupy_raw.pool_tiled_cells import plan as pool_tiled_cells
from pacx.kernels.cupy_raw.pool_wide_windows import plan as pool_wide_windows
from pacx.kernels.cupy_raw.staged_conv import plan as staged_conv
from pacx.kernels.cupy_raw.support import plan as support
from pacx.kernels.stages import Stage, is_result
from pacx.spec.problem import Problem

SPARE_SCRATCH_BYTES = 2**29  # that a variant may have, beyond the size of the call's own arrays
# The first that can take a stage does.
VARIANTS: list[Variant] = [
    pool_few_channels.VARIANT,
    pool_many_channels.VARIANT,
    pool_wide_windows.VARIANT,
    depthwise.VARIANT,
    pool_given_taps.VARIANT,
    pool_large_cells.VARIANT,
    pool_tiled_cells.VARIANT,
    staged_conv.VARIANT,
    adapt_tiled.VARIANT,
]
STAGE_NAMES = {"adapt": "make K", "apply": "apply K", "fused": "make and apply K"}


def schedule(
    problem: Problem,
    arrays: Iterable[NamedLayout],
    target: GpuTarget,
    misaligned: Iterable[str] = (),
    tuned: bool = True,
) -> Schedule:
    """Of forward if `arrays` has `y`, else of backward."""
    layouts = {array.name: array.layout for array in arrays}
    choice = _Choice(layouts, target, frozenset(misaligned), VARIANTS if tuned else [])
    rest, bias = support.without_bias(problem, layouts)
    stages = lowering.lower(problem, rest, choice) if any(map(is_result, rest)) else []
    parts = [choice.planned(stage) for stage in stages]
    if bias and problem.batch:
        parts.append(choice.builder(bias))
        parts[-1].take("", support.plan_bias)
    return joined(parts, tuple(choice.reasons))


class _Choice:
    """For one call. It answers the lowering's questions by trying the variants."""

    packs_kernel = True

    def __init__(
        self, layouts: Layouts, target: GpuTarget, misaligned: frozenset[str], tuned: list[Variant]
    ) -> None:
        self._target, self._misaligned, self._variants = target, misaligned, tuned
        self._room = SPARE_SCRATCH_BYTES
        self._room += sum(prod(each.shape) * ITEM_BYTES[each.dtype] for each in layouts.values())
        self.shared_elements = target.band_elements[1]
        self.reasons: dict[str, None] = {}  # why variants passed a stage on, each said once

    def reads_border(self, stage: Stage) -> bool:
        return bool(self._tuned(stage)[0])

    def fuses(self, stage: Stage) -> bool:
        taker, reasons = self._tuned(stage)
        if taker:
            return True
        self.reasons |= dict.fromkeys(reasons)
        problem = stage.problem
        # A tuned apply pays for the K in memory only if that is no larger than `x` and `y`.
        is_small = problem.heads * problem.geometry.taps <= 2 * problem.in_channels
        return general.fuses(self.builder(stage)) and not (is_small and self._applies(stage))

    def band_outputs(self, stage: Stage) -> int:
        return lowering.usual_band(stage, self.packs_kernel, self._target.band_elements)

    def planned(self, stage: Stage) -> Builder:
        taker, reasons = self._tuned(stage)
        if taker:
            return taker
        self.reasons |= dict.fromkeys(reasons)
        builder = self.builder(stage)
        if stage.kind in support.PLANNERS:
            builder.take("", support.PLANNERS[stage.kind])
        else:
            builder.take("general", general.plan)
        return builder

    def builder(self, stage: Stage, room: int | None = None) -> Builder:
        return Builder(stage, self._target, self._misaligned, room)

    def _applies(self, stage: Stage) -> bool:
        """Whether a variant would apply this fused stage's K, if that were stored item by item."""
        has_room = self.band_outputs(stage) >= prod(stage.problem.geometry.output)
        return has_room and bool(self._tuned(lowering.apart(stage, self.packs_kernel)[1])[0])

    def _tuned(self, stage: Stage) -> tuple[Builder | None, list[str]]:
        """The plan of the first variant that takes the stage, and why those before it did not."""
        reasons: list[str] = []
        for variant in self._variants if stage.kind in STAGE_NAMES else []:
            if stage.problem.options.operator not in variant.operators:
                continue
            builder = self.builder(stage, self._room)
            try:
                if not (need := lacking(variant.all_needs(builder))):
                    builder.take(variant.name, variant.plan)
                    return builder, reasons
                reason = f"it needs {need}"
            except PlanError as error:
                reason = str(error)
            reasons.append(f"{variant.name} cannot {STAGE_NAMES[stage.kind]}: {reason}")
        return None, reasons
