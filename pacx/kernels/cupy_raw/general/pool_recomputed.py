"""Plans the general backward that stores no K, for few channels: see `recomputed.cuh`."""

from __future__ import annotations

from pacx.kernels.cupy_raw.general import tiles
from pacx.kernels.cupy_raw.general.adapt import AdaptStage
from pacx.kernels.cupy_raw.general.bands import Map
from pacx.kernels.cupy_raw.plan.arguments import View
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.variant import lacking, needs_plain_windows
from pacx.spec.operands import is_parameter

MAX_CHANNELS = 4  # of x and of the guide, in one head
SUMMARIES = 3


def applies(builder: Builder) -> bool:
    """It asks what could be wanted, not what is, so that a gradient's bits are always the same."""
    problem = builder.problem
    return (
        not lacking(needs_plain_windows(builder))
        and problem.options.affinity == "gaussian"
        and max(problem.in_channels, problem.guide_channels) <= MAX_CHANNELS * problem.heads
        and not builder.has("weight")
        and not any(map(is_parameter, builder.arrays))
    )


def backward(builder: Builder, stage: AdaptStage) -> None:
    grad_guide, forward = builder.from_zero("grad_guide"), stage.band.map
    problem, heads = builder.problem, stage.heads
    channels = {"CHANNELS": problem.in_channels // heads, "GUIDE_CHANNELS": stage.guide.channels}
    shape = (problem.batch, heads * SUMMARIES, *forward.own)
    guide = stage.guide
    summaries = builder.scratch("summaries", shape).view(3)

    def launch(name: str, mapping: Map, extra_planes: int, *results: View) -> None:
        planes = sum(channels.values()) + extra_planes
        tiling = tiles.all_at_once(mapping, planes, builder.real, problem.masked)
        images = (builder.view("x"), builder.view("grad_y"), summaries, *results)
        builder.launch(
            name,
            tiling.tiles * heads,
            (tiling.cover.extent, heads, guide.argument(), *[v.image() for v in images]),
            {**tiling.constants, **guide.constants, **channels},
            tiling.shared_bytes,
            Stored=builder.stored,
        )

    launch("pool_recomputed_grad_centers", forward, problem.masked, stage.centers(grad_guide))
    results = (builder.view("grad_x"), stage.neighbours(grad_guide).cropped(stage.band.inputs))
    launch("pool_recomputed_grad_inputs", forward.adjoint(), SUMMARIES, *results)
