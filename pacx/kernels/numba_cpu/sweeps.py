"""One phase of one block, forward and backward: the order in which the stages run.

Input channels go through in chunks. K is made for a tile when the first chunk reaches it, and its
gradient goes back to the guide when the last chunk leaves it, so K is never stored beyond a block.

Each output belongs to one block. The gradients of `x` and the guide are added to by every block
that reads them, but never by two of the same wave.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import call, device
from pacx.kernels.numba_cpu.job import Job
from pacx.kernels.numba_cpu.scalars import add_to_sum, element
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, fill
from pacx.kernels.numba_cpu.simd.tiles import lane_sum, lanes, load, splat, store
from pacx.kernels.numba_cpu.spans import clear
from pacx.kernels.numba_cpu.staging import move


@device
def _chunk_at(job: Job, first: int) -> tuple[int, int, int, bool, bool]:
    """The chunk's size, the outputs it adds to, and whether it is their first and their last."""
    within = first % job.group_in
    count = min(job.chunk, job.group_in - within)
    if job.is_pool:
        return count, first, count, True, True
    first_output = first // job.group_in * job.group_out
    return count, first_output, job.group_out, within == 0, within + count == job.group_in


def forward(job: Job, s: Pointer) -> None:
    stages, spans = job.stages, job.output_spans
    data, result = advance(s, job.at.data), advance(s, job.at.result)
    call(stages.read, (job, s))
    first = 0
    while first < job.in_channels:
        count, first_output, outputs, opens, closes = _chunk_at(job, first)
        move(job, data, job.data_spans, job.x, first, count)
        call(stages.drop_masked, (job, s, data, count))
        for o in range(outputs * opens):
            bias = element(s, job.bias, first_output + o) if job.bias.address else 0.0
            fill(advance(result, o * spans.pitch), spans.cells, bias)
        coming = min(job.chunk, job.in_channels - first - count)
        for tile in range(job.tile_count):
            call(stages.fetch, (job, s, tile, job.data_spans, job.x, first + count, coming))
            call(stages.fetch, (job, s, tile, spans, job.y, first_output, outputs * closes))
            if first == 0:
                call(stages.make_kernel, (job, s, tile))
                call(stages.weigh, (job, s, tile))
            call(stages.apply, (job, s, tile, first, count))
        if closes:
            move(job, result, spans, job.y, first_output, outputs)
        first += count
    call(stages.write_output_mask, (job, s))


def kernel_forward(job: Job, s: Pointer) -> None:
    call(job.stages.read, (job, s))
    for tile in range(job.tile_count):
        call(job.stages.make_kernel, (job, s, tile))
    call(job.stages.move_kernel, (job, advance(s, job.at.kernel), job.y))
    call(job.stages.write_output_mask, (job, s))


def sum_bias(job: Job, s: Pointer, first: int, outputs: int) -> None:
    for o in range(outputs):
        total = splat(s, 0)
        for lane in range(0, job.output_spans.cells, lanes(s)):
            total += load(s, job.at.result + o * job.output_spans.pitch + lane)
        add_to_sum(job, job.sum_at.bias, first + o, lane_sum(total))


@device
def _open_backward(job: Job, s: Pointer) -> None:
    call(job.stages.read, (job, s))
    if job.grad_guide.address:
        clear(advance(s, job.at.grad_guide), job.guide_channels * job.guide_spans.pitch)


@device
def _close_backward(job: Job, s: Pointer) -> None:
    guides = job.guide_channels
    move(job, advance(s, job.at.grad_guide), job.guide_spans, job.grad_guide, 0, guides)
    move(job, advance(s, job.at.grad_centres), job.output_spans, job.grad_centre, 0, guides)
    if job.grad_kernel.address:
        call(job.stages.move_kernel, (job, advance(s, job.at.grad_kernel), job.grad_kernel))


def backward(job: Job, s: Pointer) -> None:
    stages, spans = job.stages, job.data_spans
    data, grad_data = advance(s, job.at.data), advance(s, job.at.grad_data)
    _open_backward(job, s)
    first = 0
    while first < job.in_channels:
        count, first_output, outputs, opens, _ = _chunk_at(job, first)
        if opens:
            move(
                job, advance(s, job.at.result), job.output_spans, job.grad_y, first_output, outputs
            )
            call(stages.transpose_grad_y, (job, s))
            call(stages.sum_bias, (job, s, first_output, outputs))
        move(job, data, spans, job.x, first, count)
        call(stages.drop_masked, (job, s, data, count))
        if job.grad_x.address:
            clear(grad_data, count * spans.pitch)
        coming = min(job.chunk, job.in_channels - first - count)
        guides = job.guide_channels * (coming == 0)
        for tile in range(job.tile_count):
            call(stages.fetch, (job, s, tile, spans, job.x, first + count, coming))
            call(stages.fetch, (job, s, tile, spans, job.grad_x, first, count))
            call(stages.fetch, (job, s, tile, job.guide_spans, job.grad_guide, 0, guides))
            if job.is_pool:
                call(
                    stages.fetch,
                    (job, s, tile, job.output_spans, job.grad_y, first + count, coming),
                )
            if first == 0:
                call(stages.make_kernel, (job, s, tile))
                grad_kernel = advance(s, job.at.grad_kernel + tile * job.kernel_step)
                for row in range(job.tap_count * job.heads):
                    store(grad_kernel, row * job.kernel_pitch, 0)
            call(stages.apply, (job, s, tile, first, count))
            if first + count == job.in_channels:
                call(stages.pull_back, (job, s, tile))
        if job.grad_x.address:
            call(stages.drop_masked, (job, s, grad_data, count))
            move(job, grad_data, spans, job.grad_x, first, count)
        first += count
    _close_backward(job, s)


def kernel_backward(job: Job, s: Pointer) -> None:
    _open_backward(job, s)
    call(job.stages.move_kernel, (job, advance(s, job.at.grad_kernel), job.grad_y))
    for tile in range(job.tile_count):
        call(job.stages.make_kernel, (job, s, tile))
        call(job.stages.pull_back, (job, s, tile))
    _close_backward(job, s)
