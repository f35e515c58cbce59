"""From a call to its stages, and from each stage to its launches, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from pacx.kernels import lowering
from pacx.kernels.contract import Layout, Layouts
from pacx.kernels.numba_cuda import basic, bilateral, borders, conv, pooling, views
from pacx.kernels.numba_cuda.adapting import Adapting
from pacx.kernels.numba_cuda.builder import NUMBERS, Builder, Schedule
from pacx.kernels.stages import SCRATCH, Stage, scratch_of
from pacx.spec.problem import Problem


@dataclass
class _Choices:
    packs_kernel: bool
    uses_patches: bool
    shared_elements: int = lowering.BAND_ELEMENTS[0]

    def reads_border(self, stage: Stage) -> bool:
        """With its border written out, an input has at most one reader for each tap."""
        return False

    def fuses(self, stage: Stage) -> bool:
        return bilateral.serves(Builder(Schedule([], {}, [], self.uses_patches), stage))

    def band_outputs(self, stage: Stage) -> int:
        return lowering.usual_band(stage, self.packs_kernel, lowering.BAND_ELEMENTS)


def schedule(problem: Problem, layouts: Layouts, uses_patches: bool = True) -> Schedule:
    # The kernels index logits as they do K.
    stages = lowering.lower(problem, layouts, _Choices(not problem.has_logits, uses_patches))
    found, real = Schedule([], scratch_of(stages), [], uses_patches), stages[0].real
    for stage in stages:
        _add_launches(Builder(found, stage))
    found.launches[:0] = basic.writing_numbers(found.numbers, real)
    found.scratch[SCRATCH + NUMBERS] = Layout.dense((len(found.numbers),), real)
    return found


def _add_launches(b: Builder) -> None:
    stage, arrays = b.stage, b.arrays
    if stage.kind == "clear":
        b.schedule.launches.append(basic.filling(0, stage.arrays["y"]))
    elif stage.kind == "reduce":
        basic.sum_into(b, stage.arrays["x"], stage.arrays["y"], "y" in stage.adds)
    elif stage.kind == "pad" and stage.is_forward:
        borders.add_pad(b, arrays["x"], arrays["y"], stage.fill)
    elif stage.kind == "pad":
        borders.add_fold(b, arrays["grad_y"], b.start_of("grad_x"), b.image("grad_x"))
    elif stage.kind == "adapt":
        (Adapting.forward if stage.is_forward else Adapting.backward)(Adapting(b))
    else:
        _apply(b)


def _apply(b: Builder) -> None:
    """Also a fused stage, and a smooth stage, whose K is ones."""
    problem = b.problem
    if b.wants("bias"):
        basic.sum_by_channel(b, "bias", views.cropped(b.arrays["grad_y"], b.outputs))
    if b.stage.kind == "fused":
        bilateral.add_launches(b)
        return
    if b.wants("kernel") and b.windows().tap_step != b.packing:
        basic.clear_result(b, "grad_kernel")  # no kernel visits a tap between two inputs
    kernel = views.taps(b.arrays.get("kernel") or b.constant(1, 8), b.outputs.start)
    is_depthwise = problem.in_channels == problem.out_channels == problem.options.groups
    family = pooling if problem.options.operator == "pool" or is_depthwise else conv
    family.add_launches(b, kernel)
