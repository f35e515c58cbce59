"""Plans the general stages with windows of cells: those with `size`, or the border "shift"."""

from __future__ import annotations

from pacx.kernels.cupy_raw.common.affinity import Affinity, sum_parameter_gradients
from pacx.kernels.cupy_raw.common.cells import CellBand
from pacx.kernels.cupy_raw.general import adapt
from pacx.kernels.cupy_raw.general.logits import grad_logits
from pacx.kernels.cupy_raw.general_cells.pool import GROUP, CellPooling
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, View
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import WARPS, Argument, ceil_div


def applies(builder: Builder) -> bool:
    return builder.problem.geometry.cells or builder.problem.geometry.border == "shift"


def plan(builder: Builder) -> None:
    if builder.stage.kind == "apply":
        CellPooling(builder).apply()
        return
    stage = _AdaptStage(builder)
    (stage.forward if builder.is_forward else stage.backward)()


class _AdaptStage:
    """From the guide and the logits to K, and back."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.band, self.affinity = builder, CellBand.of(builder), Affinity(builder)
        centers = builder.view("center" if builder.problem.has_center else "guide")
        guide = self.affinity.guide(builder.view("guide"), centers)
        self.guide = guide._replace(logits=guide.logits.cropped(builder.outputs))

    def forward(self) -> None:
        builder = self.builder
        divisors = adapt.divisors(builder) if builder.has("output_mask") else ABSENT
        self._adapt(builder.view("y"), divisors)
        if divisors.array:
            adapt.output_mask(builder, divisors)

    def backward(self) -> None:
        """The slopes take the place of K."""
        builder, problem, band = self.builder, self.builder.problem, self.band
        kernel, is_unmade = adapt.kernel_to_overwrite(builder, self.affinity)
        divisors = adapt.divisors(builder) if self.affinity.needs_divisors else ABSENT
        if is_unmade:
            self._adapt(kernel, divisors)

        grad_centers, grad_guide = builder.view("grad_center"), builder.view("grad_guide")
        if grad_guide.array and not problem.has_center:
            shape = (band.batch, problem.guide_channels, *band.outputs.size)
            grad_centers = self._placed(builder.scratch("grad_centers", shape).view(3))
        tables = self.affinity.tables(band.blocks * WARPS)
        arguments: tuple[Argument | int, ...] = (
            kernel.stack(),
            self._placed(divisors).image(),
            builder.view("grad_y").stack(),
            grad_centers.image(),
            self.affinity.gradients(tables),
        )
        self._launch("adapt_cells_grad_centers", band.blocks, (), arguments)
        sum_parameter_gradients(builder, tables)
        grad_logits(builder, band.as_map(), kernel)
        if grad_guide.array:
            reach, blocks = band.reach()
            own = ABSENT if problem.has_center else grad_centers  # the guide's, as its own center
            arguments = (kernel.stack(), own.image(), grad_guide.image(), not band.is_whole)
            blocks *= ceil_div(self.guide.channels, GROUP)
            self._launch("adapt_cells_grad_neighbours", blocks, (reach,), arguments)

    def _adapt(self, kernel: View, divisors: View) -> None:
        arguments = (kernel.stack(), self._placed(divisors).image())
        self._launch("adapt_cells", self.band.blocks, (), arguments)

    def _placed(self, scratch: View) -> View:
        """Scratch that spans the band, at the band's place among all outputs."""
        return scratch._replace(origin=self.band.outputs.start)

    def _launch(
        self,
        name: str,
        blocks: int,
        reach: tuple[Argument, ...],
        arguments: tuple[Argument | int, ...],
    ) -> None:
        problem, band = self.builder.problem, self.band
        arguments = (problem.heads, self.guide.argument(), problem.has_center, *arguments)
        constants = {**band.constants(), **self.guide.constants, "MASKED": problem.masked}
        self.builder.launch(
            name, blocks * problem.heads, (band.argument(), *reach, *arguments), constants
        )
