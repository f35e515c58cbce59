"""The records that every method's own record starts with. The host fills them, and kernels read.

A routine may touch only what the record in its annotation has. These extend one another:

    Sweep              the blocks, x, y and their gradients
    Guided             the guide, and the affinity's parameters
    ├ Pairs            ops/pairs.py, for ops/pool_few_channels.py
    └ Adapting         ops/adapt.py: the making of K, tile by tile
      ├ ManyChannels   ops/pool_many_channels.py
      ├ Cells          pack/patches.py, for ops/pool_cells.py
      └ Chunked        ops/chunks.py: channels in chunks, for ops/pool.py
        ├ Softmax      ops/pool_logits.py
        └ Conv         ops/conv.py

All sizes are read at run time, so only the dtype is compiled in. The spatial axes are always three:
`z`, `y` and `x`. Offsets, pitches and strides count elements. A field of type `Call` is the address
of a routine, or 0 for one that the call does without.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.simd.pointers import Call, Doubles, Integers, Pointer, Reals, Stored
from pacx.kernels.numba_cpu.simd.prefetching import Queue
from pacx.kernels.numba_cpu.simd.records import Record

ABSENT = -(2**50)  # a position that no shift brings inside an array
OUTPUT, X, GUIDE = range(3)  # the three origins of a block on an axis


class Span(Record):
    """A piece of one row of an image, and where it starts in a plane."""

    offset: int
    z: int
    y: int
    x: int
    length: int


class Spans(Record):
    """All that a block reads or writes of an image, in the order of their offsets."""

    table: Pointer[Span]
    count: int
    step: int  # between the pixels of a span
    size: int  # of a plane
    pitch: int  # between planes
    origin: int  # OUTPUT, X or GUIDE


class Image(Record):
    """An array as large as a picture, and its place in scratch. Its address is null if the call
    has none."""

    address: Stored
    itemsize: int
    n: int
    c: int
    z: int
    y: int
    x: int
    step: int  # between the pixels of a span
    tap_z: int  # the strides of a window, in an array shaped like K
    tap_y: int
    tap_x: int
    taps_are_channels: int  # a pixel's taps lie side by side, and are moved as channels are
    is_channels_last: int  # or they do
    slot: int  # from one slot's copy of a gradient to the next; 0 if they all share one

    spans: Pointer[Spans]
    planes: Reals  # one for each channel in hand
    move: Call  # to or from the planes: see pack/moves.py
    move_plainly: Call  # what that calls, if it also expands rows or goes through taps
    move_span: Call  # in place of both, if channels fill the lanes: see pack/channels.py

    queue: Call  # these three are for pack/ahead.py
    first_read: int  # the channels that a block starts by reading
    read_next: Pointer[Image]


class Tap(Record):
    x_offset: int  # from a tile's place, in the planes of x and the mask
    guide_offset: int
    window_offset: int  # from a window's first pixel, among those that a block reads
    z: int
    y: int
    x: int
    index: int  # in the flattened window


class Phase(Record):
    first_tap: int
    tap_count: int


class Run(Record):
    """Neighbouring elements that hold evenly spaced positions of one axis."""

    offset: int
    position: int
    length: int


class Packing(Record):
    """One axis of x and the mask, or of the guide: see planning/axes.py."""

    size: int
    step: int  # between the positions of a run
    margin: int  # how far outside the array the border is read
    runs: Pointer[Run]  # by phase and chain, with positions that count from `base`
    chain_count: int
    run_count: int
    base: int  # of the block in hand
    pieces: Pointer[Run]  # the parts of one chain's runs that hold anything
    longest_piece: int


class Windows(Record):
    """Where the windows lie on one axis of cells: see pack/cells.py."""

    slope: int  # output q lies at input coordinate (q * slope + intercept) / divisor
    intercept: int
    divisor: int
    pad: int
    dilation: int
    last_start: int  # with the border "shift", the furthest position of a first tap; else -1
    placed: int  # the origin that the two tables below were last made for, or -1
    starts: Integers  # for each output of the block in hand, where its first tap is packed
    drifts: Reals  # and its middle tap's spatial offset


class Expansion(Record):
    """Rows of cells, expanded to the output's columns: see pack/cells.py."""

    compact: Reals  # the planes before that
    picks: Reals
    can_pick: int
    row: int  # its length when expanded
    column_step: int


class Axis(Record):
    """One axis of the output. A block holds the outputs `start + j * step`."""

    output: int
    block: int
    length: int  # of the packed input
    step: int
    phases: int
    phase_starts: Integers  # from the origin
    x: Packing
    guide: Packing
    windows: Windows
    # The block and phase in hand:
    origins: Integers  # by OUTPUT, X and GUIDE
    next_origins: Integers  # the same for the next block
    origin: int
    phase: int
    start: int
    extent: int


class Sweep(Record):
    """One pass over the output. A thread works on its own copy, at the start of its scratch.

    The planes of `x` are laid out like the input, so that a tap is a constant offset from a tile's
    place. Those of `y` are laid out like the output, with the block's tiles end to end.
    """

    x: Image
    y: Image
    grad_x: Image
    grad_y: Image
    channels: int  # of x
    x_size: int  # of a plane, as the kernels read it
    x_pitch: int

    axis_x: Axis
    axis_y: Axis
    axis_z: Axis
    axes: Pointer[Axis]  # those three
    phases: Pointer[Phase]
    phase_count: int
    phases_share_inputs: int
    tap_table: Pointer[Tap]  # phase after phase
    all_taps: int
    window_x: int
    all_present: int  # a tap outside the input counts
    x_spans: Spans
    guide_spans: Spans  # its table is null if those of x serve
    output_spans: Spans
    center_spans: Spans
    expansion: Expansion
    prefetches: Queue
    read_first: Pointer[Image]

    fold: Call  # brings a position of the border inside the array
    list_outputs: Call
    list_centers: Call
    compute: Call  # the method's work on one phase of one block

    # The block and phase in hand:
    first_item: int  # of the thread's task
    last_item: int
    slot: int
    sample: int
    next_sample: int  # of the block that this thread reads next, or -1 if that is not known
    phase: int
    holds_inputs: int  # an earlier phase has packed the guide and the mask
    tiles: Integers  # each one's place in the input's planes
    tile_count: int
    taps: Pointer[Tap]
    first_tap: int
    tap_count: int


class Parameter(Record):
    """The bias, pooling's weight, or a parameter of the affinity."""

    address: Reals
    step: int  # 0 if one number serves for all
    sums: Doubles  # its gradient in the first slot; null if that is not wanted
    slot: int  # from one slot's sums to the next


class Guided(Sweep):
    guide: Image
    grad_guide: Image
    guide_channels: int
    guide_pitch: int
    normalize: int

    parameters: Pointer[Parameter]  # in the order that the affinity's module names them
    flags: Integers
    scales: Reals  # for each guide channel; ones, unless the affinity prepares its own
    has_one_scale: int  # which may be applied to a sum of squares, instead of to each term
    is_shrunk: int  # exponents are in the units of the Gaussian's SHRINK

    falloff: Reals  # from `spatial_sigma`, for each tap; zeros without one, or if the offsets move
    offsets_move: int
    rank: int
    axis_scales: Reals  # 1 / spatial_sigma
    tap_offsets: Reals  # (t - m) * d, for each tap and axis
