"""Plans pooling of many channels: see `pool_many_channels.cu`."""

from __future__ import annotations

from pacx.affinity import DotProduct
from pacx.kernels.cupy_raw.adapt_tiled.guide import TunedGuide
from pacx.kernels.cupy_raw.common import picture_tiles
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.variant import Needs, Sample, Variant
from pacx.kernels.cupy_raw.pool_many_channels.sweep import Sweep

FEWEST_CHANNELS = 8  # of one head
LARGEST_WINDOW = 9  # a thread keeps all the taps of two outputs in registers


def needs(builder: Builder) -> Needs:
    problem, geometry = builder.problem, builder.problem.geometry
    yield problem.in_channels >= FEWEST_CHANNELS * problem.heads, "8 channels a head or more"
    yield not geometry.transposed, "no transposition"
    yield from picture_tiles.needs(builder, LARGEST_WINDOW)
    is_met = all(axis.pad <= (axis.window - 1) * axis.dilation for axis in geometry.axes)
    yield is_met, "less padding than the window spans"
    yield geometry.border != "shift" or not builder.has("weight"), 'no weight, with "shift"'
    if "kernel" not in builder.arrays:
        yield from TunedGuide.needs(builder)


def plan(builder: Builder) -> None:
    arrays, weight = builder.arrays, builder.pooling_weight()
    pad = tuple([axis.pad for axis in builder.problem.geometry.axes])
    guide = None if "kernel" in arrays else TunedGuide(builder)
    if builder.is_forward:
        Sweep(builder, arrays["x"], arrays["y"], pad, weight).apply(guide or arrays["kernel"])
        return

    kernel = guide.adapt("float32") if guide else arrays["kernel"]
    if "x" in builder.wanted:
        with picture_tiles.adjoint_result(builder) as (result, back):
            Sweep(builder, arrays["grad_y"], result, back, weight, adjoint=True).apply(kernel)
    if builder.wanted == {"x"}:
        return
    sweep = Sweep(builder, arrays["x"], arrays["grad_y"], pad, weight)
    if not guide or builder.wanted <= {"x", "weight"}:
        sweep.gradients(kernel, arrays.get("grad_kernel"), slopes=False)
        return
    # K's last reader replaces it by the slopes.
    sweep.gradients(kernel, kernel, slopes=not guide.takes_plain_gradient)
    guide.backward(kernel)


_GUIDED = Sample(
    "pool",
    {"x": (1, 24, 9, 56), "guide": (1, 4, 9, 56)},
    {"kernel_size": 3, "padding": "same", "normalize": True},
)
_GIVEN = Sample(
    "pool",
    {"x": (1, 16, 7, 9), "kernel": (1, 2, 3, 3, 5, 7), "weight": (3, 3)},
    {"kernel_size": 3},
    ("float16",),
)
# It goes round both rings, of the guide and of x.
_DEEP = _GUIDED._replace(shapes={"x": (1, 88, 3, 9), "guide": (1, 20, 3, 9)}, channels_last=True)
_ON_CORES = _DEEP._replace(precisions=("float32",))
_ATTENTION = Sample(
    "pool",
    {
        **dict.fromkeys(("x", "guide", "center"), (1, 16, 5, 12)),
        "logits": (1, 2, 3, 3, 5, 12),
    },
    {**_GUIDED.options, "border": "shift", "affinity": DotProduct(0.7, 2.0, heads=2)},
    ("bfloat16",),
)
_SAMPLES = (_GUIDED, _DEEP._replace(precisions=("bfloat16",)), _ON_CORES, _ATTENTION, _GIVEN)
VARIANT = Variant("pool_many_channels", ("pool",), needs, plan, _SAMPLES)
