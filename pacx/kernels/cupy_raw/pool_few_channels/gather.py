"""Plans backward of guided pooling of a few channels: see `pool_few_channels_grad.cu`.

No choice follows which gradients are wanted, so that the bits of one do not depend on the others.
"""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.common.affinity import sum_parameter_gradients
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, View, partials
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARP, Argument, Constants, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Needs
from pacx.kernels.cupy_raw.pool_few_channels import blocks
from pacx.kernels.cupy_raw.pool_few_channels.blocks import Block
from pacx.kernels.cupy_raw.pool_few_channels.means import OCCUPANCIES, Means
from pacx.spec.geometry import Axis, Geometry
from pacx.spec.operands import is_parameter

MOST_PLANES = 20  # more would spill registers
PARAMETER_PLANES = 3  # the parameters' gradients take about as many registers as so many planes
MOST_REPEATED = 200  # as in `means.py`


class Gather(Means):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        normalize = builder.problem.options.normalize
        is_plain = self.is_gaussian and not (builder.has("mask", "weight") or self.transposed)
        # Beside an output's shares lie nothing, its level, or also its gain and least distance.
        self.beside_shares = normalize if is_plain and (normalize or not any(self.margins)) else 3
        others = self.guide_channels + self.beside_shares + bool(self.beside_shares)
        self.gathered = blocks.group_channels(self.channels, max((MOST_PLANES - others) // 2, 1))
        self.groups = ceil_div(self.channels, self.gathered)
        self.planes = others + 2 * self.gathered

    def needs(self) -> Needs:
        builder = self.builder
        yield not builder.problem.options.flag("asymmetric"), "a symmetric affinity"
        yield self.geometry.border == "absent", 'the border "absent"'
        yield not (self.transposed and builder.has("weight")), "no weight, if it is transposed"
        repeated = (self.groups - 1) * (2 * self.weighing + self.guide_channels)
        yield repeated <= (0 if self.transposed else MOST_REPEATED), "fewer channels"
        walks = (self.geometry, self._over_sites()) if self.transposed else (self._over_inputs(),)
        fits = self.grouping(self.gathered) and all(map(self._block, walks))
        yield bool(fits), "a window that fits shared memory"

    def backward(self) -> None:
        builder, sources = self.builder, self.sources()
        shares = self._shares(sources) if self.beside_shares else builder.view("grad_y")
        grad_x, grad_guide = builder.view("grad_x"), builder.view("grad_guide")
        if not self.transposed:
            self._gather(self._over_inputs(), sources, shares, grad_x, grad_guide, {})
            return
        if builder.wanted != {"x"}:
            grad_guide = builder.from_zero("grad_guide")  # so that two kernels may write it
            self._gather(self.geometry, sources, shares, ABSENT, grad_guide, {"AS_INPUT": False})
        if grad_x.array or grad_guide.array:
            self._gather_sites(shares, grad_x, self.at_inputs(grad_guide))

    def _over_inputs(self) -> Geometry:
        """Only the inputs that are centers have shares."""
        axes = [a._replace(output=a.input, pad=a.middle * a.dilation) for a in self.geometry.axes]
        return Geometry(tuple(axes))

    def _over_sites(self) -> Geometry:
        """Each input has a site of `up` positions. They share out the outputs that read it."""
        axes = [
            Axis(a.output, a.input * a.up, ceil_div(a.window, a.up), 1, a.up, a.middle - margin)
            for a, margin in zip(self.geometry.axes, self.margins, strict=True)
        ]
        return Geometry(tuple(axes))

    def _block(self, geometry: Geometry) -> Block | None:
        learned = PARAMETER_PLANES * any(map(is_parameter, self.builder.arrays))
        return blocks.choose(
            self.builder, geometry, self.planes, OCCUPANCIES, self.planes + learned
        )

    def _shares(self, sources: Argument) -> View:
        """Each output's lie where the guide has its center."""
        builder, count = self.builder, self.gathered + self.beside_shares
        channels = builder.problem.heads * self.groups * count
        shape = (builder.problem.batch, channels, *builder.view("guide").size)
        array = builder.scratch("shares", shape)
        if any(self.margins) and not self.transposed:
            builder.zero(array)
        images = [view.image() for view in (builder.view("grad_y"), self.at_outputs(array.view(3)))]
        grouping = self.grouping(self.gathered)
        self.launch("pool_few_channels_shares", grouping, [sources, *images], {"SHARES": count})
        return array.view(3)

    def _gather_sites(self, shares: View, grad_x: View, grad_guide: View) -> None:
        builder, sites = self.builder, self._over_sites()
        up = tuple([axis.up for axis in self.geometry.axes])
        results = {"x": grad_x, "guide": grad_guide}
        shapes = {
            name: (builder.problem.batch, result.array.shape[1], *sites.output)
            for name, result in results.items()
            if result.array
        }
        terms = {n: builder.scratch(f"sites of {n}", shape).view(3) for n, shape in shapes.items()}
        of_x, of_guide = (terms.get(name, ABSENT) for name in results)
        ways: Constants = {"AS_OUTPUT": False, "TAP_STEP": up, "FULL_WINDOW": self.geometry.window}
        self._gather(sites, self.sources(is_swapped=True), shares, of_x, of_guide, ways)
        for name, (batch, channels, *_) in shapes.items():
            builder.launch(
                "sum_sites",
                ceil_div(batch * channels * prod(self.geometry.input), THREADS),
                (batch, channels, terms[name].image(), results[name].image(), name == "guide"),
                {"UP": up},
                Result=results[name].dtype,
            )

    def _gather(
        self,
        geometry: Geometry,
        sources: Argument,
        shares: View,
        grad_x: View,
        grad_guide: View,
        ways: Constants,
    ) -> None:
        builder, problem, block = self.builder, self.builder.problem, self._block(geometry)
        assert block
        warps = block.occupancy.threads // WARP
        rows = problem.batch * self.groups * prod(block.counts(geometry)) * warps
        tables, totals = self.affinity.tables(rows) if ways.get("AS_OUTPUT", True) else {}, {}
        if "weight" in builder.wanted:
            shape = (rows * problem.heads, geometry.taps)
            totals["grad_weight"] = builder.scratch("partials", shape)
            builder.zero(totals["grad_weight"])
        size = grad_guide.array.size if grad_guide.array and self.groups > 1 else 0
        if size:
            totals["grad_guide"] = builder.scratch("groups' terms", (self.groups, size))
            grad_guide = grad_guide._replace(array=totals["grad_guide"])

        arguments = [sources, shares.image(), grad_x.image(), grad_guide.image(), (size,)]
        arguments += [self.affinity.gradients(tables), partials(totals.get("grad_weight"))]
        constants: Constants = {
            **self.constants(),
            "SHARES": self.gathered + self.beside_shares,
            "GRAD_X": bool(grad_x.array),
            "GRAD_GUIDE": bool(grad_guide.array),
            "GRAD_PARAMETERS": bool(tables),
            "GRAD_WEIGHT": "grad_weight" in totals,
            "AS_OUTPUT": True,
            "AS_INPUT": True,
            **ways,
        }
        name, types = "pool_few_channels_grad", {"Result": grad_x.dtype or builder.real}
        types["Operand"] = shares.dtype
        blocks.launch(builder, name, block, geometry, self.gathered, arguments, constants, **types)
        sum_parameter_gradients(builder, tables)
        for name, table in totals.items():
            builder.total(table, builder.arrays[name])
