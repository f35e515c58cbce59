"""One phase of one block, forward and backward: the order in which the stages run.

Input channels go through in chunks. K is made for a tile when the first chunk reaches it, and its
gradient goes back to the guide when the last chunk leaves it, so K is never stored beyond a block.

Each output belongs to one block. The gradients of `x` and the guide are added to by every block
that reads them, but never by two of the same wave.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.conv import convolve, convolve_backward
from pacx.kernels.numba_cpu.guide import adapt, add_to_sum, parameter, pull_back
from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import CONV, GIVEN, KERNEL, POOL, Job
from pacx.kernels.numba_cpu.pool import pool, pool_backward, weigh_kernel
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, fill
from pacx.kernels.numba_cpu.simd.tiles import lane_sum, lanes, load, splat, store
from pacx.kernels.numba_cpu.spans import ADD, READ, WRITE, clear, transpose
from pacx.kernels.numba_cpu.staging import (
    drop_absent_taps,
    drop_masked,
    move_channels,
    move_kernel,
    read_data,
    read_kernel_inputs,
    write_output_mask,
)


@device
def _make_kernel(job: Job, s: Pointer, tile: int) -> None:
    if job.affinity == GIVEN:
        drop_absent_taps(job, s, tile, advance(s, job.at.kernel))
    else:
        adapt(job, s, tile)


@device
def _chunk_at(job: Job, first: int) -> tuple[int, int, int, bool, bool]:
    """The chunk's size, the outputs it adds to, and whether it is their first and their last."""
    inputs, outputs = job.in_channels // job.groups, job.out_channels // job.groups
    group, within = divmod(first, inputs)
    count = min(job.chunk, inputs - within)
    if job.operator == POOL:
        return count, first, count, True, True
    return count, group * outputs, outputs, within == 0, within + count == inputs


@device
def forward(job: Job, s: Pointer) -> None:
    read_kernel_inputs(job, s)
    spans, result = job.output_spans, advance(s, job.at.result)
    if job.operator == KERNEL:
        for tile in range(job.tile_count):
            _make_kernel(job, s, tile)
        move_kernel(job, advance(s, job.at.kernel), job.y, WRITE)
    first = 0
    while first < job.in_channels:
        count, first_output, outputs, opens, closes = _chunk_at(job, first)
        read_data(job, s, first, count)
        for o in range(outputs if opens else 0):
            bias = parameter(s, job.bias, first_output + o) if job.bias.address else 0.0
            fill(advance(result, o * spans.pitch), spans.cells, bias)
        for tile in range(job.tile_count):
            if first == 0:
                _make_kernel(job, s, tile)
            if job.operator == CONV:
                convolve(job, s, tile, first, count)
            else:
                if first == 0 and job.weight.address:
                    weigh_kernel(job, s, tile)
                pool(job, s, tile, first, count)
        if closes:
            move_channels(job, result, spans, job.y, first_output, outputs, WRITE)
        first += count
    if job.output_mask.address:
        write_output_mask(job, s)


@device
def _read_grad_y(job: Job, s: Pointer, first: int, outputs: int) -> None:
    spans, grad_y = job.output_spans, advance(s, job.at.result)
    move_channels(job, grad_y, spans, job.grad_y, first, outputs, READ)
    if job.wants_weight:
        to = advance(s, job.at.transposed)
        transpose(to, job.weight_pitch, grad_y, spans.pitch, outputs, spans.cells, False)
    for o in range(outputs if job.sum_at.bias >= 0 else 0):
        total = splat(s, 0)
        for lane in range(0, spans.cells, lanes(s)):
            total += load(grad_y, o * spans.pitch + lane)
        add_to_sum(job, job.sum_at.bias, first + o, lane_sum(total))


@device
def _backward_tile(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    grad_kernel = advance(s, job.at.grad_kernel)
    if first == 0:
        _make_kernel(job, s, tile)
        for row in range(0 if job.operator == KERNEL else job.tap_count * job.heads):
            store(grad_kernel, tile * job.kernel_step + row * job.kernel_pitch, 0)
    if job.operator == CONV:
        convolve_backward(job, s, tile, first, count)
    elif job.operator == POOL:
        pool_backward(job, s, tile, first, count)
    if first + count == job.in_channels and job.wants_kernel:
        if job.affinity == GIVEN:
            drop_absent_taps(job, s, tile, grad_kernel)
        else:
            pull_back(job, s, tile)


@device
def backward(job: Job, s: Pointer) -> None:
    read_kernel_inputs(job, s)
    grad_data, grad_guide = advance(s, job.at.grad_data), advance(s, job.at.grad_guide)
    guides = job.guide_channels
    if job.grad_guide.address:
        clear(grad_guide, guides * job.guide_spans.pitch)
    first = 0
    if job.operator == KERNEL:
        move_kernel(job, advance(s, job.at.grad_kernel), job.grad_y, READ)
        for tile in range(job.tile_count):
            _backward_tile(job, s, tile, 0, 0)
    while first < job.in_channels:
        count, first_output, outputs, opens, _ = _chunk_at(job, first)
        if opens:
            _read_grad_y(job, s, first_output, outputs)
        read_data(job, s, first, count)
        if job.grad_x.address:
            clear(grad_data, count * job.data_spans.pitch)
        for tile in range(job.tile_count):
            _backward_tile(job, s, tile, first, count)
        if job.grad_x.address:
            drop_masked(job, s, grad_data, count)
            move_channels(job, grad_data, job.data_spans, job.grad_x, first, count, ADD)
        first += count
    if job.grad_guide.address:
        move_channels(job, grad_guide, job.guide_spans, job.grad_guide, 0, guides, ADD)
    if job.grad_centre.address:
        grad_centres = advance(s, job.at.grad_centres)
        move_channels(job, grad_centres, job.output_spans, job.grad_centre, 0, guides, WRITE)
    if job.grad_kernel.address:
        move_kernel(job, advance(s, job.at.grad_kernel), job.grad_kernel, WRITE)
