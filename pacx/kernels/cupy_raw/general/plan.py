"""The general path, which takes any stage that makes or applies K."""

from __future__ import annotations

from pacx.kernels.cupy_raw.general import conv, pool, pool_recomputed
from pacx.kernels.cupy_raw.general.adapt import AdaptStage
from pacx.kernels.cupy_raw.general_cells import plan as cells
from pacx.kernels.cupy_raw.plan.builder import Builder


def fuses(builder: Builder) -> bool:
    """Whether it can make K and apply it without storing it."""
    if builder.problem.options.operator != "pool" or cells.applies(builder):
        return False
    return (
        pool.Pooling(builder).can_fuse if builder.is_forward else pool_recomputed.applies(builder)
    )


def plan(builder: Builder) -> None:
    kind = builder.stage.kind
    if cells.applies(builder):
        cells.plan(builder)
    elif kind == "adapt":
        adapt = AdaptStage(builder)
        (adapt.forward if builder.is_forward else adapt.backward)()
    elif kind == "fused" and builder.is_forward:
        pool.Pooling(builder).forward_from_guide(AdaptStage(builder))
    elif kind == "fused":
        pool_recomputed.backward(builder, AdaptStage(builder))
    else:
        is_conv = builder.problem.options.operator == "conv"
        apply = conv.Dense(builder) if is_conv else pool.Pooling(builder)
        # A convolution's absent taps have no writer, and nor have pooling's fractional ones.
        has_gaps = is_conv or builder.problem.options.transposed
        if has_gaps and "kernel" in builder.wanted and not builder.stage.packing:
            builder.zero(builder.arrays["grad_kernel"])
        (apply.forward if builder.is_forward else apply.backward)()
