"""From the guide to K, for one tile and one head. The affinity's own routines do the arithmetic.

K is zero on lanes that hold no output, unless it is left undivided, which only forward does.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.job import Guided, Image, Parameter, Sweep
from pacx.kernels.numba_cpu.pack.moves import move
from pacx.kernels.numba_cpu.simd.integers import ceil_div, max, min, quotient
from pacx.kernels.numba_cpu.simd.memory import fill
from pacx.kernels.numba_cpu.simd.pointers import Call, Flags, Reals, call
from pacx.kernels.numba_cpu.simd.records import Record
from pacx.kernels.numba_cpu.simd.tiles import Tile, at_least, fma, lanes, load, splat, store, where


class OutputMask(Record):
    address: Flags
    n: int
    z: int
    y: int
    x: int


class Adapting(Guided):
    """The record of `adapting_kernel`, and the start of that of every method that holds K."""

    center: Image
    grad_center: Image
    kernel: Image  # the given K, or the logits. Its planes hold K either way: see `kernel_rows`
    grad_kernel: Image
    mask: Image  # M; with no mask, its plane is that of `presence`
    presence: Image  # v, laid out like x
    valid: Image  # one where a lane holds an output
    output_mask: OutputMask
    tap_weight: Parameter  # of pooling; a one if the call has none

    heads: int
    head_channels: int
    head_guides: int
    has_logits: int
    center_offset: int  # of the middle tap
    applies_gain: int  # K is divided by the divisor when it is made
    defers_gain: int  # pooling divides its sums instead
    wants_kernel: int  # K's gradient is needed
    tile_pitch: int  # these three place the rows of K
    head_pitch: int
    tap_pitch: int

    divisors: Reals  # a plane for each head, laid out like y
    defined: Reals  # the output mask, likewise
    tile_center: Reals  # z and the divisor, for the tile in hand
    tile_divisor: Reals

    read_mask: Call
    write_output_mask: Call
    masked_share: Call
    # Each of these takes `(job, tile, head)`. See affinity/base.py for those of an affinity.
    make_kernel: Call
    exponents: Call
    add_falloff: Call
    affinities: Call
    divide: Call
    weigh: Call
    slopes: Call
    sum_spatial_sigma: Call
    pull_back: Call


@inlined
def element(parameter: Parameter, index: int) -> float:
    return parameter.address[index * parameter.step]


@inlined
def add_to_gradient(job: Sweep, parameter: Parameter, index: int, term: float) -> None:
    """Adds to the sum of the slot that this thread holds."""
    parameter.sums[job.slot * parameter.slot + index * parameter.step] += term


@inlined
def kernel_rows(job: Adapting, image: Image, tile: int, head: int) -> Reals:
    """Where a tile's K, or its gradient, starts. Its taps lie `job.tap_pitch` apart."""
    return image.planes + (tile * job.tile_pitch + head * job.head_pitch)


@inlined
def heads_of(job: Adapting, first: int, count: int) -> tuple[int, int]:
    """The range of heads that these channels belong to. Most calls are spared the divisions."""
    if job.heads == 1:
        return 0, 1
    return quotient(first, job.head_channels), ceil_div(first + count, job.head_channels)


@inlined
def channels_of(job: Adapting, head: int, first: int, count: int) -> tuple[int, int]:
    """The range of those channels, counted from the first, that belong to this head."""
    low = head * job.head_channels - first
    return max(0, low), min(count, low + job.head_channels)


@called
def read_block(job: Adapting, heads: int) -> None:
    """All that K is made from, with the logits or the given K of the first so many heads."""
    move(job, job.valid, 0, 1)
    move(job, job.center, 0, job.guide_channels)
    if not job.holds_inputs:
        move(job, job.presence, 0, 1)
        call(job.read_mask, job)
        if job.all_present:
            fill(job.presence.planes, job.x_size, 1)
        move(job, job.guide, 0, job.guide_channels)
    if heads:
        move(job, job.kernel, 0, heads)


def read_mask(job: Adapting) -> None:
    """It is one at a tap that counts although it lies outside."""
    move(job, job.mask, 0, 1)
    if job.all_present:
        mask = job.mask.planes
        for i in range(0, job.x_size, lanes(job)):
            store(mask, i, where(load(job.presence.planes, i), load(mask, i), 1))


def write_output_mask(job: Adapting) -> None:
    spans, image = job.output_spans, job.output_mask
    for i in range(spans.count):
        span = spans.table[i]
        start = job.sample * image.n + span.z * image.z + span.y * image.y + span.x * image.x
        for j in range(span.length):
            image.address[start + j * spans.step * image.x] = job.defined[span.offset + j] != 0


@called
def load_centers(job: Adapting, tile: int, head: int) -> None:
    """Puts the head's `z` in `tile_center`."""
    source, pitch = job.guide.planes + (job.tiles[tile] + job.center_offset), job.guide_pitch
    if job.center.move:
        source, pitch = job.center.planes + tile * lanes(job), job.output_spans.pitch
    if job.guide.move:
        for g in range(job.head_guides):
            center = load(source, (head * job.head_guides + g) * pitch)
            store(job.tile_center, g * lanes(job), center)


@inlined
def load_divisor(job: Adapting, tile: int, head: int) -> tuple[Tile, Tile]:
    """The divisor and the gain, which is one over it. Both are zero on a lane with no output."""
    divisor = load(job.divisors, head * job.output_spans.pitch + tile * lanes(job))
    return divisor, where(divisor, 1 / divisor, 0)


def adapt(job: Adapting, tile: int, head: int) -> None:
    """`K = A * M / divisor`."""
    load_centers(job, tile, head)
    call(job.exponents, job, tile, head)
    call(job.add_falloff, job, tile, head)
    call(job.affinities, job, tile, head)
    call(job.divide, job, tile, head)


def masked_share(job: Adapting, tile: int) -> None:
    """`divisor = sum(t) M / sum(t) v`."""
    mask = present = splat(job, 0)
    for t in range(job.tap_count):
        at = job.tiles[tile] + job.taps[t].x_offset
        mask += load(job.mask.planes, at)
        present += load(job.presence.planes, at)
    store(job.tile_divisor, 0, mask / at_least(present, 1))


def divide(job: Adapting, tile: int, head: int) -> None:
    """Writes the tile's `divisors` and `defined`, and divides K unless pooling defers that."""
    if not job.normalize:
        store(job.tile_divisor, 0, 1)
    call(job.masked_share, job, tile)
    lane = tile * lanes(job)
    divisor = where(load(job.valid.planes, lane), load(job.tile_divisor, 0), 0)
    store(job.divisors, head * job.output_spans.pitch + lane, divisor)
    defined = load(job.defined, lane) if head else splat(job, 0)
    store(job.defined, lane, where(divisor, 1, defined))
    if job.applies_gain:
        kernel, gain = kernel_rows(job, job.kernel, tile, head), 1 / divisor
        mask = job.mask.planes + job.tiles[tile]
        for t in range(job.tap_count):
            row = t * job.tap_pitch
            counts, weight = where(load(mask, job.taps[t].x_offset), divisor, 0), load(kernel, row)
            if job.has_logits:  # one of minus infinity has no weight, even beside NaN
                counts = where(weight, counts, 0)
            store(kernel, row, where(counts, weight * gain, 0))


@called
def _drop_absent_taps(job: Adapting, image: Image, tile: int, head: int) -> None:
    rows, presence = kernel_rows(job, image, tile, head), job.presence.planes + job.tiles[tile]
    for t in range(job.tap_count):
        row = t * job.tap_pitch
        store(rows, row, where(load(presence, job.taps[t].x_offset), load(rows, row), 0))


def trim_kernel(job: Adapting, tile: int, head: int) -> None:
    """In place of `adapt` for a given K: not even a NaN counts at an absent tap."""
    _drop_absent_taps(job, job.kernel, tile, head)


def trim_grad_kernel(job: Adapting, tile: int, head: int) -> None:
    _drop_absent_taps(job, job.grad_kernel, tile, head)


@inlined
def mean_gradient(job: Adapting, kernel: Reals, grad_kernel: Reals) -> Tile:
    """`sum(t) K * grad_K`: what normalising takes from each tap's gradient."""
    mean = splat(job, 0)
    if job.normalize:
        for t in range(job.tap_count):
            mean = fma(load(grad_kernel, t * job.tap_pitch), load(kernel, t * job.tap_pitch), mean)
    return mean


@inlined
def adapt_backward(job: Adapting, tile: int, head: int) -> None:
    """From K's gradient to the block's guide gradient and the slot's sums."""
    call(job.slopes, job, tile, head)
    call(job.sum_spatial_sigma, job, tile, head)
    call(job.pull_back, job, tile, head)


@inlined
def put_center_gradient(job: Adapting, tile: int, g: int, gradient: Tile) -> None:
    """Hands on the gradient of guide channel `g`'s `z`, to wherever that came from."""
    if job.grad_center.address:
        store(job.grad_center.planes, g * job.output_spans.pitch + tile * lanes(job), gradient)
    elif job.grad_guide.address and not job.center.address:
        at = g * job.guide_pitch + job.tiles[tile] + job.center_offset
        store(job.grad_guide.planes, at, gradient + load(job.grad_guide.planes, at))


@inlined
def clear_guide_gradient(job: Adapting) -> None:
    if job.grad_guide.move:
        fill(job.grad_guide.planes, job.guide_channels * job.guide_pitch, 0)


@inlined
def write_guide_gradient(job: Adapting) -> None:
    move(job, job.grad_guide, 0, job.guide_channels)
    move(job, job.grad_center, 0, job.guide_channels)


def forward(job: Adapting) -> None:
    """For `adapting_kernel`, whose `y` is K and has its planes."""
    read_block(job, job.heads)
    for tile in range(job.tile_count):
        for head in range(job.heads):
            call(job.make_kernel, job, tile, head)
    move(job, job.y, 0, job.heads)
    call(job.write_output_mask, job)


def backward(job: Adapting) -> None:
    """The same, where `grad_y` is K's gradient."""
    read_block(job, job.heads)
    clear_guide_gradient(job)
    move(job, job.grad_y, 0, job.heads)
    for tile in range(job.tile_count):
        for head in range(job.heads):
            call(job.make_kernel, job, tile, head)
            adapt_backward(job, tile, head)
    write_guide_gradient(job)
    move(job, job.grad_kernel, 0, job.heads)
