"""Plans the stages that only move or add up values, and the bias that no pooling kernel adds."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from pacx.kernels.contract import Layouts
from pacx.kernels.cupy_raw.common.cells import CellBand
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout, View, partials, pointer
from pacx.kernels.cupy_raw.plan.builder import BUSY_BLOCKS, Builder
from pacx.kernels.cupy_raw.plan.schedule import THREADS, WARP, WARPS, Constants, ceil_div
from pacx.kernels.stages import Array, Stage, is_result
from pacx.spec.geometry import BORDERS
from pacx.spec.problem import Problem

PIECE = 16 * WARP  # the elements of a line that one warp of pad.cu takes
FOLDED_CHANNELS = 8  # of a thread of fold.cu


def _pad(builder: Builder) -> None:
    if not builder.is_forward:
        fold(builder, builder.arrays["grad_y"], builder.arrays["grad_x"])
        return
    x, y = builder.arrays["x"], builder.arrays["y"]
    batch, channels, *others, length = y.shape
    interleaved = channels if y.is_channels_last else 1
    lines = (ceil_div(length * interleaved, PIECE), channels // interleaved)
    cells, fill = CellBand.of(builder)._replace(batch=batch), (float(builder.stage.fill),)
    picture, padded = (array.view(builder.rank).image() for array in (x, y))
    constants = {key: cells.constants()[key] for key in ("BORDER", "RANK", "PACKING")}
    builder.launch(
        "pad",
        ceil_div(batch * prod(others) * prod(lines), WARPS),
        (cells.argument(), *lines, picture, fill, padded),
        {**constants, "INTERLEAVED": interleaved},
        Stored=y.dtype,
    )


def fold(builder: Builder, padded: NamedLayout, result: NamedLayout) -> None:
    """From the gradient of a picture with its border to that of the picture."""
    geometry, (batch, channels, *size) = builder.problem.geometry.lifted(), result.shape
    leap, axes = ceil_div(channels, FOLDED_CHANNELS), geometry.axes
    margins = (*[axis.pad for axis in axes], *[axis.window * axis.dilation for axis in axes])
    images = [array.view(builder.rank).image() for array in (padded, result)]
    constants: Constants = {
        "BORDER": BORDERS.index(geometry.border),
        "RANK": builder.rank,
        "PACKING": (1, 1, 1),
        "THREAD_CHANNELS": min(FOLDED_CHANNELS, channels),
        "CHANNELS_FASTEST": result.is_channels_last,
    }
    blocks, arguments = ceil_div(batch * leap * prod(size), THREADS), (batch, channels, leap)
    builder.launch("fold", blocks, (*arguments, margins, *images), constants, Stored=result.dtype)


PLANNERS: dict[str, Callable[[Builder], None]] = {
    "pad": _pad,
    "reduce": lambda builder: builder.total(builder.arrays["x"], builder.arrays["y"]),
    "clear": lambda builder: builder.zero(builder.arrays["y"]),
}


def without_bias(problem: Problem, layouts: Layouts) -> tuple[Layouts, Stage | None]:
    """The rest of the call and the bias's own stage, if it is pooling's or all that is wanted."""
    is_alone = [name for name in layouts if is_result(name)] == ["grad_bias"]
    if "bias" not in layouts or not (problem.options.operator == "pool" or is_alone):
        return layouts, None
    rest = {name: each for name, each in layouts.items() if name not in ("bias", "grad_bias")}
    names = ("bias", "y") if "y" in layouts else ("grad_y", "grad_bias")
    if names[1] not in layouts:
        return rest, None
    return rest, Stage("apply", problem, {name: Array(name, *layouts[name]) for name in names})


def plan_bias(builder: Builder) -> None:
    if not builder.is_forward:
        grad_bias(builder, builder.view("grad_y"))
        return
    bias, y = builder.arrays["bias"], builder.arrays["y"]
    arguments = (pointer(bias), y.size, max(y.strides[1], 1), bias.size, pointer(y))
    builder.launch("add_bias", ceil_div(y.size, THREADS), arguments, Stored=builder.stored)


def grad_bias(builder: Builder, grad_y: View) -> None:
    result, pixels = builder.arrays["grad_bias"], builder.problem.batch * prod(grad_y.size)
    splits = min(ceil_div(pixels, 8 * THREADS), ceil_div(4 * BUSY_BLOCKS, result.size))
    table = builder.scratch("partials", (splits * WARPS, result.size))
    arguments = (grad_y.image(), pixels, splits, partials(table))
    builder.launch("grad_bias", splits * result.size, arguments, Stored=builder.stored)
    builder.total(table, result)
