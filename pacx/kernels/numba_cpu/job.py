"""The record that tells the compiled kernels everything about a call.

All sizes are read from it at run time, so only the dtype is compiled in. Every field is an int64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Job = Any
Record = Any

OPERATORS = CONV, POOL, KERNEL = range(3)
AFFINITIES = GIVEN, GAUSSIAN, INVERSE_POWER = range(3)
ABSENT = -(2**50)  # a position that no shift brings inside an array


def _record(names: str, **nested: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([*nested.items(), *((name, np.int64) for name in names.split())])


# A caller's array: its address, or 0 if there is none, and its strides. `tz`, `ty` and `tx` are
# those of an adapting kernel's window. A parameter has only `c`, which is 0 for a single number.
OPERAND = _record("address n c z y x tz ty tx")
OPERANDS = (
    *("x", "guide", "kernel", "mask", "centre", "weight", "bias", "y", "output_mask"),
    *("sigma", "spatial_sigma", "alpha", "exponent"),
    *("grad_y", "grad_x", "grad_guide", "grad_kernel", "grad_centre"),
)

# How one axis of `x` and the mask, or of the guide, is packed: see blocking.Packing.
PACKING = _record("size step multiplier divisor runs run_count offsets")
# One axis of the output: see blocking.AxisBlocks. `first` and `count` pick a wave's origins, and
# the last three describe the block in hand.
AXIS = _record(
    "number output window dilation block length step phases phase_taps taps origins first count "
    "origin phase extent",
    data=PACKING,
    guide=PACKING,
)

# A list of row pieces in scratch: see spans.py. `count` is that of the block in hand.
SPANS = _record("address count step cells pitch")
SPAN_WORDS = 5  # cell, z, y, x, length

# The words of one entry in the block's table of taps.
TAP_WORDS = 6
DATA_OFFSET, GUIDE_OFFSET, TAP_Z, TAP_Y, TAP_X, TAP_INDEX = range(TAP_WORDS)

# Regions of a thread's scratch, in elements from its start.
PLANES = (
    "data grad_data guide grad_guide presence weights valid result transposed panel "
    "kernel grad_kernel centres grad_centres centre gains defined scales falloff"
)
# The float64 sums of one slot, in elements from its start, or -1 if not wanted.
SUMS = ("bias", "weight", "spatial_sigma", "sigma", "alpha", "exponent")

JOB = _record(
    "arranged partials sums "  # addresses of the arranged weights, and of the slots' totals
    "operator affinity asymmetric normalize keeps_absent "
    "in_channels out_channels guide_channels heads groups taps "
    "chunk panel_taps weight_pitch weight_size weight_order weight_in weight_out sums_size "
    "kernel_step kernel_pitch wants_kernel wants_weight tap_table tile_table "
    # The block in hand:
    "sample slot tile_count tap_count first_tap centre_offset",
    **dict.fromkeys(OPERANDS, OPERAND),
    **dict.fromkeys(("axis_z", "axis_y", "axis_x"), AXIS),
    **dict.fromkeys(("data_spans", "guide_spans", "output_spans"), SPANS),
    at=_record(PLANES),
    sum_at=_record(" ".join(SUMS)),
)
JOB_WORDS = JOB.itemsize // 8


def word(*path: str) -> int:
    """The index of a field when the record is seen as an array of int64."""
    kind, offset = JOB, 0
    for name in path:
        assert kind.fields is not None
        kind, start = kind.fields[name][:2]
        offset += start
    return offset // 8
