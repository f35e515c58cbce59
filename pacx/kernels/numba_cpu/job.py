"""The record that tells the compiled kernels everything about a call.

All sizes are read from it at run time, so only the dtype is compiled in. Every field is an int64.
A thread works on its own copy, at the start of its scratch; the kernels call that scratch `s`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Job = Any
Spans = Any
Operand = Any
Record = Any
Values = NDArray[Any]

ABSENT = -(2**50)  # a position that no shift brings inside an array


def _record(names: str, **nested: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([*nested.items(), *((name, np.int64) for name in names.split())])


# A caller's array: its address, or 0 if there is none, the stage that moves it, and its strides.
# `tz`, `ty` and `tx` are those of K's window. A vector has only `c`, 0 for a single number.
OPERAND = _record("address mover n c z y x tz ty tx")
IMAGES = (
    *("x", "guide", "kernel", "mask", "centre", "y", "output_mask"),
    *("grad_y", "grad_x", "grad_guide", "grad_kernel", "grad_centre"),
)
VECTORS = ("weight", "bias", "alpha", "exponent", "sigma", "spatial_sigma", "scales", "falloff")

# How one axis of `x` and the mask, or of the guide, is packed: see blocking.Packing.
PACKING = _record("size step multiplier divisor runs chain_count run_count")
# One axis of the output: see blocking.AxisBlocks. `first` and `count` pick a wave's origins, and
# the last three describe the block in hand.
AXIS = _record(
    "output block length step phases origins first count origin phase extent",
    data=PACKING,
    guide=PACKING,
)
AXES = ("axis_z", "axis_y", "axis_x")

# A list of row pieces in scratch, and the planes they fill: see spans.py.
SPANS = _record("address count step cells pitch")
SPAN_WORDS = 5  # cell, z, y, x, length

# An entry in the table of taps, which lists those of one phase after another.
TAP_WORDS = 6
DATA_OFFSET, GUIDE_OFFSET, TAP_Z, TAP_Y, TAP_X, TAP_INDEX = range(TAP_WORDS)
PHASE_WORDS = 3  # first tap, number of taps, the centre's offset in the guide

# Regions of a thread's scratch, in elements from its start: see scratch.py.
PLANES = (
    "data grad_data guide grad_guide presence weights valid result transposed panel "
    "kernel grad_kernel centres grad_centres centre divisor divisors defined"
)
# The float64 sums of one slot, in elements from its start, or -1 if not wanted.
SUMS = ("bias", "weight", "spatial_sigma", "sigma", "alpha", "exponent")
# The addresses of the stages, or 0: see stages.py.
STAGES = (
    "sweep arrange gather_gradient read make_kernel masked_share affinities weigh apply "
    "drop_masked write_output_mask transpose_grad_y sum_bias pull_back slopes move_kernel "
    "write_sums fetch pack blocks"
)

JOB = _record(
    "arranged partials sums "  # addresses of the arranged weights, and of the slots' totals
    "is_pool asymmetric normalize keeps_absent applies_gain wants_kernel wants_weight "
    "in_channels guide_channels heads head_channels group_in group_out taps lanes "
    "chunk panel_taps weight_pitch weight_size weight_order weight_in weight_out "
    "slots sums_size kernel_step kernel_pitch all_taps phase_table "
    # The block and phase in hand:
    "sample slot tile_table tile_count tap_table tap_count first_tap centre_offset",
    **dict.fromkeys((*IMAGES, *VECTORS), OPERAND),
    **dict.fromkeys(AXES, AXIS),
    **dict.fromkeys(("data_spans", "guide_spans", "output_spans"), SPANS),
    at=_record(PLANES),
    sum_at=_record(" ".join(SUMS)),
    stages=_record(STAGES),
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


def assign(record: Record, **values: int) -> None:
    for name, value in values.items():
        record[name] = value
