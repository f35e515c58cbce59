"""Plans convolutions in small groups, and pooling of many channels: see `depthwise.cuh`."""

from __future__ import annotations

from pacx.kernels.cupy_raw.adapt_tiled.guide import TunedGuide
from pacx.kernels.cupy_raw.common import picture_tiles
from pacx.kernels.cupy_raw.depthwise.launches import Launches
from pacx.kernels.cupy_raw.general.bands import Band
from pacx.kernels.cupy_raw.plan.arguments import ABSENT, NamedLayout, View, contiguous_strides
from pacx.kernels.cupy_raw.plan.builder import MAX_32_BIT_SIZE, Builder
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant, needs_float32
from pacx.spec.problem import Problem

FEWEST_CHANNELS = 8  # of one head, in pooling
LARGEST_GROUP, MOST_PAIRS = 8, 16  # a group's inputs or outputs, and their product
LARGEST_STRIDE = 8


def has_small_groups(problem: Problem) -> bool:
    """Whether a convolution's groups would leave a tensor core's tiles nearly empty."""
    groups, channels = problem.options.groups, max(problem.in_channels, problem.out_channels)
    pairs = problem.in_channels * problem.out_channels // groups**2
    return groups > 1 and channels <= LARGEST_GROUP * groups and pairs <= MOST_PAIRS


def needs(builder: Builder) -> Needs:
    problem, geometry, axes = (
        builder.problem,
        builder.problem.geometry,
        builder.problem.geometry.axes,
    )
    if problem.options.operator == "conv":
        yield has_small_groups(problem), f"groups of at most {MOST_PAIRS} pairs of channels"
        yield problem.options.groups % problem.heads == 0, "whole groups in each head"
    else:
        yield problem.in_channels >= FEWEST_CHANNELS * problem.heads, "8 channels a head or more"
    yield from needs_float32(builder, picture_tiles.OLDEST_CAPABILITY)
    yield not geometry.cells, "no size"
    strides = [axis.stride * axis.up for axis in axes]
    yield max(strides) <= LARGEST_STRIDE, f"a stride of at most {LARGEST_STRIDE}"
    is_plain = all(1 in (stride, a.dilation) for stride, a in zip(strides, axes, strict=True))
    yield is_plain, "no axis with both a stride and a dilation"
    reach = max(max(a.input, a.output) + abs(a.pad) + a.window * a.dilation * 256 for a in axes)
    yield reach <= MAX_32_BIT_SIZE // LARGEST_STRIDE, "axes that 32 bits can index"
    if geometry.border != "absent":
        yield builder.rank == 2 and not builder.stage.band, "whole pictures, with a border"
        yield from picture_tiles.needs_border(builder)
    if geometry.border == "shift":
        yield max(strides) == 1 and not builder.has("weight"), 'no stride or weight, with "shift"'
    if "kernel" not in builder.arrays:
        yield not geometry.transposed, "no transposition, or else a stored K"
        yield from TunedGuide.needs(builder)


def plan(builder: Builder) -> None:
    band, weight = Band.of(builder, builder.problem.geometry), builder.weight_or_scale()
    guide = None if "kernel" in builder.arrays else TunedGuide(builder)
    made = guide.adapt("float32") if guide else None
    kernel = _stack_view(builder, made) if made else builder.view("kernel")
    x, mask = (builder.view(name).cropped(band.inputs) for name in ("x", "mask"))
    own = builder.view("y" if builder.is_forward else "grad_y").cropped(band.outputs)
    launches = Launches(builder, band.map, x, own, weight, mask)
    if builder.is_forward:
        launches.apply(kernel)
        return

    if "x" in builder.wanted:
        _grad_input(builder, band, own, kernel, weight)
    if builder.wanted == {"x"}:
        return
    if builder.wanted <= {"x", "weight", "bias"}:
        launches.gradients(kernel, ABSENT)
    elif guide and made:
        guide.pull_back(
            made,
            lambda stack, times: launches.gradients(kernel, _stack_view(builder, stack), times),
        )
    else:
        launches.gradients(kernel, builder.view("grad_kernel"))


def _stack_view(builder: Builder, stack: NamedLayout) -> View:
    """Of one of `TunedGuide`'s."""
    problem = builder.problem
    shape = (problem.batch, problem.heads, *problem.geometry.window, *stack.shape[2:])
    return stack._replace(shape=shape, strides=contiguous_strides(shape)).view(2)


def _grad_input(
    builder: Builder, band: Band, grad_y: View, kernel: View, weight: NamedLayout | float
) -> None:
    if builder.problem.geometry.border in ("absent", "zeros"):
        grad_x = builder.view("grad_x").cropped(band.inputs)
        Launches(builder, band.map.adjoint(), grad_y, grad_x, weight).apply(kernel)
        return
    axes = tuple([axis._replace(input=axis.input + 2 * axis.pad, pad=0) for axis in band.map.axes])
    adjoint = band.map._replace(axes=axes).adjoint()
    with picture_tiles.folded_afterwards(builder, builder.arrays["grad_x"]) as padded:
        Launches(builder, adjoint, grad_y, padded.view(2), weight).apply(kernel)


_SAMPLES = (
    Sample(
        "conv",
        {
            "x": (1, 20, 6, 19),
            "guide": (1, 2, 6, 19),
            "mask": (1, 1, 6, 19),
            "weight": (40, 1, 3, 3),
            "bias": (40,),
        },
        {"padding": "same", "groups": 20, "dilation": 2, "normalize": True},
        ("float32", "float16"),
    ),
    # It goes round the ring, and its results leave through shared memory.
    Sample(
        "pool",
        {"x": (1, 136, 2, 5, 9), "guide": (1, 2, 2, 5, 9)},
        {"kernel_size": 3, "stride": (1, 2, 2), "padding": "same"},
        ("bfloat16",),
        channels_last=True,
    ),
)
VARIANT = Variant(
    "depthwise", ("pool", "conv"), needs, plan, _SAMPLES, takes_boxes=True, takes_packed=True
)
