"""Plans the launches of `pool_doubled.cu`: CARAFE in a half type, with contiguous rows."""

from __future__ import annotations

from math import prod

from pacx.kernels.cupy_raw.common import picture_tiles, pictures
from pacx.kernels.cupy_raw.common.pictures import WIDE, picture, rounded_up
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, WARP, ceil_div

STEP_CHANNELS, MARGIN = 16, 2
# In pixels of `x`. A warp takes 16 of them, or in the adjoint 32.
TILE, ADJOINT_TILES = (4, 32), ((8, 32), (8, 16))
ROOMY_CARD = 160 * 1024  # bytes of shared memory
LONGEST_RING = 4
ENOUGH_BLOCKS, SHORTEST_SHARE = 256, 64  # below that, blocks share out a head's channels


def suits_tensor_cores(builder: Builder) -> bool:
    problem, geometry = builder.problem, builder.problem.geometry
    names = ("x", "y") if builder.is_forward else ("grad_x", "grad_y")
    return (
        builder.target.capability >= 80
        and not builder.stage.band
        and geometry.border in ("absent", "zeros")
        and all(axis.output == 2 * axis.input for axis in geometry.axes)
        and max(geometry.window) <= 2 * MARGIN + 1
        and problem.is_kernel_given
        and not problem.masked
        and ITEM_BYTES[builder.stored] == 2
        and problem.in_channels >= STEP_CHANNELS * problem.heads
        and all(
            pictures.access(builder, builder.arrays[name], run) == WIDE
            for name, run in zip(names, (2, 4), strict=True)
        )
    )


def launch(builder: Builder) -> None:
    """Writes `y`, or in backward `grad_x`."""
    problem, geometry = builder.problem, builder.problem.geometry
    is_adjoint = not builder.is_forward
    names = ("grad_y", "grad_x") if is_adjoint else ("x", "y")
    scale, room = 1 + is_adjoint, builder.target.shared_bytes
    tile = TILE if not is_adjoint else ADJOINT_TILES[room < ROOMY_CARD]
    rows, columns = ((side + 2 * MARGIN) * scale for side in tile)
    patch = picture_tiles.patch_bytes(
        builder.stored, WIDE, STEP_CHANNELS, rows, rounded_up(columns, 8)
    )
    ring = min(room // patch, LONGEST_RING)

    channels = problem.in_channels // problem.heads
    tiles = picture_tiles.Tiles.over(builder, geometry.input, *tile)
    shares = max(min(ENOUGH_BLOCKS // tiles.grid[0], channels // SHORTEST_SHARE), 1)
    share = rounded_up(ceil_div(channels, shares), STEP_CHANNELS)
    tiles = tiles._replace(shares=problem.heads * ceil_div(channels, share))
    arguments = [
        (*tiles, channels, share),
        pictures.taps(builder.arrays["kernel"], geometry.window),
        *[picture(builder.arrays[name]) for name in names],
    ]
    constants = {
        **picture_tiles.constants(geometry, geometry.border, masked=False),
        "TILE_WIDTH": tile[1],
        "ADJOINT": is_adjoint,
        "TILE": (1, *tile),
        "RING_LENGTH": ring,
        "SHARED_BYTES": ring * patch,
    }
    builder.launch(
        "pool_doubled",
        tiles.grid,
        arguments,
        constants,
        ring * patch,
        prod(tile) // (16 * scale) * WARP,
        Stored=builder.stored,
    )
