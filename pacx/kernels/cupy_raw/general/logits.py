"""Plans the gradient of the logits, which items, heads and outputs may share."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.general.bands import Map
from pacx.kernels.cupy_raw.plan.arguments import View, partials
from pacx.kernels.cupy_raw.plan.builder import BUSY_BLOCKS, Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARPS, ceil_div


def grad_logits(builder: Builder, mapping: Map, slope: View) -> None:
    """From the slopes of the stage's outputs."""
    result = builder.arrays.get("grad_logits")
    if result is None:
        return
    view, (batch, heads) = result.view(builder.rank), result.shape[:2]
    sharing = ((batch, mapping.batch // batch), (heads, builder.problem.heads // heads))
    elements, pixels = batch * heads * prod(mapping.window), prod(mapping.own)
    is_shared = view.size != builder.problem.geometry.lifted().output
    splits, blocks, table = 1, ceil_div(batch * heads * pixels, THREADS), None
    if is_shared:
        splits = min(ceil_div(pixels, 8 * THREADS), ceil_div(BUSY_BLOCKS, elements))
        blocks = splits * elements
        table = builder.scratch("logits partials", (splits * WARPS, result.size))
    extent = mapping.cover((1, 1, 1), (1, 1, 1)).extent
    stacks = slope.stack(), (view if is_shared else view.cropped(builder.outputs)).stack()
    constants = {**mapping.constants(), "SHARED_OUTPUTS": is_shared}
    arguments = (extent, *sharing, splits, *stacks, partials(table))
    builder.launch("grad_logits", blocks, arguments, constants)
    if table:
        builder.total(table, result)
