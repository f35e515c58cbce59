"""Plans pooling of a few channels under a guide, which stores no K: see `guided_taps.cuh`."""

from __future__ import annotations

from pacx.affinity import Gaussian, InversePower
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant
from pacx.kernels.cupy_raw.pool_few_channels import blocks
from pacx.kernels.cupy_raw.pool_few_channels.gather import Gather
from pacx.kernels.cupy_raw.pool_few_channels.means import MOST_PLANES, Means

MOST_GUIDE_CHANNELS = 16


def needs(builder: Builder) -> Needs:
    problem, geometry = builder.problem, builder.problem.geometry
    yield problem.options.affinity in ("gaussian", "inverse_power"), "a Gaussian or an InversePower"
    yield from blocks.needs(builder)
    yield not (problem.has_center or problem.has_logits), "no center or logits"
    means = Means(builder)
    yield min(means.margins) >= 0, 'at most "same" padding'
    is_dilated = any(axis.dilation > 1 for axis in geometry.axes)
    yield not (geometry.transposed and is_dilated), "no dilation, if it is transposed"
    yield means.guide_channels <= MOST_GUIDE_CHANNELS, "at most 16 guide channels a head"
    yield not _suits_many_channels(builder), "fewer channels, or a wider window"
    if builder.is_forward:
        yield problem.heads == 1 or not builder.has("output_mask"), "one head, with return_mask"
        yield bool(means.cheapest()), "fewer channels, or a window that fits shared memory"
    else:
        yield from Gather(builder).needs()


def _suits_many_channels(builder: Builder) -> bool:
    """`pool_many_channels` keeps K in registers. That is quicker, except on ordinary cores beyond
    7 x 7, where it leaves a thread only two outputs."""
    problem, geometry = builder.problem, builder.problem.geometry
    channels = problem.in_channels // problem.heads
    if channels < 8 or builder.rank != 2 or max(geometry.window) > 9 or geometry.transposed:
        return False
    is_light = channels + problem.guide_channels // problem.heads < MOST_PLANES
    on_tensor_cores = builder.stored != "float32" and geometry.axes[1].dilation == 1
    is_cramped = geometry.taps > 49 and not on_tensor_cores
    return builder.target.capability >= 80 and not (builder.is_forward and is_light and is_cramped)


def plan(builder: Builder) -> None:
    if builder.is_forward:
        Means(builder).forward()
    else:
        Gather(builder).backward()


def _sample(shape: tuple[int, ...], guides: int, window: object, **options: object) -> Sample:
    shapes = {"x": shape, "guide": (shape[0], guides, *shape[2:])}
    return Sample("pool", shapes, {"kernel_size": window, "padding": "same", **options})


_PHOTOGRAPH = _sample(
    (1, 3, 9, 40), 3, 5, normalize=True, affinity=Gaussian(0.8, 2.0), border="reflect"
)
_IN_PARTS = _sample((1, 1, 3, 9, 40), 1, (3, 3, 21), normalize=True, dilation=(2, 2, 17))
_BY_CHANNEL = _sample((1, 11, 6, 35), 2, (3, 11))
_EACH_WAY = Sample(
    "pool",
    {"x": (1, 2, 6, 19), "guide": (1, 2, 6, 19), "mask": (1, 1, 6, 19), "weight": (3, 3)},
    {"kernel_size": 3, "padding": "same", "affinity": InversePower(0.5, -1.0)},
    ("float32",),
)
_UPSAMPLING = Sample(
    "pool_transpose",
    {"x": (1, 1, 5, 9), "guide": (1, 3, 20, 36), "mask": (1, 1, 5, 9)},
    {
        "kernel_size": 17,
        "stride": 4,
        "padding": 7,
        "output_padding": 1,
        "affinity": Gaussian(0.7, 2.4),
        "normalize": True,
        "return_mask": True,
    },
    ("float32", "bfloat16"),
)
VARIANT = Variant(
    "pool_few_channels",
    ("pool",),
    needs,
    plan,
    samples=(
        _PHOTOGRAPH,
        _IN_PARTS._replace(precisions=("float32",)),
        _EACH_WAY,
        _UPSAMPLING,
        _BY_CHANNEL._replace(precisions=("float16",), channels_last=True),
    ),
)
