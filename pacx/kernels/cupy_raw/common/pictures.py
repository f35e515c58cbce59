"""The arguments of `picture.cuh`."""

from __future__ import annotations

from pacx.kernels.cupy_raw.plan.arguments import NamedLayout, View, pointer
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, VECTOR_BYTES, Argument, ceil_div
from pacx.kernels.cupy_raw.plan.variant import Needs, needs_float32
from pacx.spec.geometry import Shape

OLDEST_CAPABILITY = 80
LARGEST_WINDOW = 9
LONGEST_AXIS = 2**30  # kernels count positions in 32 bits
CHANNELS_LAST, WIDE = 1, 2  # the bits of an access


def needs(builder: Builder) -> Needs:
    """What a kernel over these headers needs, if it uses tensor cores and reads no mask."""
    geometry = builder.problem.geometry
    yield from needs_float32(builder, OLDEST_CAPABILITY)
    yield builder.rank == 2, "two spatial axes"
    yield not builder.problem.masked, "no mask"
    yield max(geometry.window) <= LARGEST_WINDOW, f"a window of at most {LARGEST_WINDOW}"
    yield max(*geometry.input, *geometry.output) <= LONGEST_AXIS, "axes of at most 2^30"


def rounded_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def _strides(array: NamedLayout) -> Shape:
    """An axis of size one serves all."""
    return tuple([s * (n > 1) for n, s in zip(array.shape, array.strides, strict=True)])


def picture(array: NamedLayout | None) -> Argument:
    return (*pointer(array), *_strides(array), *array.shape[2:]) if array else (0,) * 7


def taps(array: NamedLayout | None, window: Shape, heads: int = 1) -> Argument:
    """Of `(N, H, *window, y, x)`, or of `(N * H, taps, y, x)`."""
    if array is None:
        return (0,) * 9
    strides = _strides(array)
    if len(strides) == 4:
        head, tap, row, column = strides
        strides = (heads * head, head, tap * window[1], tap, row, column)
    return (*pointer(array), *strides, *array.shape[-2:])


def access(builder: Builder, array: NamedLayout, run: int = 0, heads: int = 1) -> int:
    """How a patch meets the array. Along a row, `run` elements may move at once."""
    return view_access(builder, array.view(2), run, heads)


def view_access(builder: Builder, view: View, run: int = 0, heads: int = 1) -> int:
    assert view.array
    channels, (plane, row, column) = view.array.shape[1], view.space
    vector = VECTOR_BYTES // ITEM_BYTES[view.dtype]
    if view.channel == 1 and column != 1 and channels >= vector:
        kind, run, steps = CHANNELS_LAST, vector, (column, channels // heads)
    elif column == 1 and run:
        kind, steps = 0, (view.channel, view.size[2])
    else:
        return 0
    is_wide = all(step % run == 0 for step in (view.offset, view.item, plane, row, *steps))
    return kind | WIDE * (is_wide and builder.aligned(view.array.name))
