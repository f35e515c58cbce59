"""Chooses how each staged convolution shares its work among blocks and warps.

Of the ways that fit the card's registers and shared memory, it takes the one with the fewest
estimated clocks. The estimate is fitted to the replay of `benchmarks.cuda_cost`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from pacx.kernels.cupy_raw.common.pictures import rounded_up
from pacx.kernels.cupy_raw.plan.schedule import RESERVED_BYTES, VECTOR_BYTES, WARP, Triple, ceil_div
from pacx.kernels.cupy_raw.staged_conv.lattice import (
    FRAGMENT_CHANNELS,
    STRIP,
    Access,
    Lattice,
    Patch,
    Work,
    shifts,
)
from pacx.spec.geometry import Shape

MMA_CLOCKS = 1.625  # of a multiprocessor, for one m16n8k16
L2_BYTES = 100  # that delay it by a clock
MEMORY_BYTES = 10  # that it moves in a clock
WAIT_CLOCKS = 550
FLOOR_WEIGHT = 0.6
MOST_WARPS = {255: 8, 168: 12, 128: 16}  # on a multiprocessor, by the registers of a thread
GAUSSIAN_REGISTERS = 100  # for a thread's share of a K that the convolution makes
FENCED_REGISTERS = 210  # see `fence` in staged_conv_grad_input.cu
PACKED_ROWS = 4  # of tap_tile.cuh
FORWARD_SLAB = 2  # vectors
# A picture's size changes the tiling, and so compiles another kernel, only for this much gain.
WORTH_COMPILING = 1.15
LARGE: Shape = (64, 1, 2**12, 2**12)


class Layer(NamedTuple):
    """All that the choice depends on, beside the size. Channels are those of one group."""

    lattices: tuple[Lattice, ...]
    groups: int
    heads: int
    inputs: int
    outputs: int
    x: Access
    y: Access
    shared_bytes: int  # the most that a block can have
    multiprocessors: int

    @property
    def segment(self) -> int:
        return gcd(self.inputs, self.groups * self.inputs // self.heads)

    def vectors(self, channels: int) -> int:
        return ceil_div(channels, FRAGMENT_CHANNELS) * FRAGMENT_CHANNELS // self.y.length


class Tiling(NamedTuple):
    lattice: Lattice
    warps: int
    registers: int  # of a thread
    buffers: int
    shared_bytes: int
    sizes: dict[str, int]  # the kernel's own constants
    setup: Work  # of a block
    each: Work  # of each part that it takes
    parts: int  # of the channels; one block may take them all
    apart: int = 1  # and how many times as many never share a block
    shares: int = 1  # how many blocks share out the parts

    def resident(self, room: int) -> int:
        """How many blocks share a multiprocessor, if one can have `room` bytes."""
        fitting = (room + RESERVED_BYTES) // (self.shared_bytes + RESERVED_BYTES)
        warps = [n for registers, n in MOST_WARPS.items() if self.registers <= registers]
        return min(fitting, max(warps, default=0) // self.warps)

    def estimate(self, layer: Layer, size: Shape) -> tuple[float, float]:
        """The clocks of the replay and of the floor. The fewer warps, the less pipes overlap."""
        blocks = ceil_div(
            self.lattice.count(size) * self.apart * self.shares, layer.multiprocessors
        )
        resident = min(self.resident(layer.shared_bytes), blocks)
        work = self.each.times(ceil_div(self.parts, self.shares)).plus(self.setup)
        tensor, issue = work.products * MMA_CLOCKS, work.instructions / 4
        busiest = max(tensor, issue, work.wavefronts)
        in_series = (6.3 * issue + work.wavefronts) / (self.warps * resident)
        idle = work.l2_bytes / L2_BYTES + WAIT_CLOCKS * work.waits / resident**2
        replay = max((0.66 if resident == 1 else 0.58) * busiest + in_series + idle, 1.2 * busiest)
        return blocks * replay, blocks * busiest

    def cost(self, layer: Layer, size: Shape) -> float:
        """Of two that the replay rates alike, the one with the lower floor is safer. But a block
        that makes its own K needs every warp that it can get."""
        replay, floor = self.estimate(layer, size)
        if self.sizes.get("GUIDES"):
            return replay * (0.95 if self.warps * self.resident(layer.shared_bytes) > 8 else 1)
        return replay + FLOOR_WEIGHT * floor

    def constants(self, room: int) -> dict[str, int | Triple]:
        limits = {"SHARED_BYTES": self.shared_bytes, "RESIDENT": self.resident(room)}
        usual = {"BUFFERS": self.buffers, "MOVING_WARPS": self.warps}
        return {**self.lattice.constants(), **usual, **limits, **self.sizes}


Ways = Callable[..., Iterator[Tiling]]


@lru_cache(maxsize=1024)
def choose(ways: Ways, layer: Layer, size: Shape, *options: object) -> Tiling | None:
    """Of the tilings that `ways(layer, *options)` lists, for `(N, slices, rows, columns)` sites."""
    tilings, usual = _fitting(ways, layer, *options)
    if not usual:
        return None

    def cost(tiling: Tiling) -> float:
        return tiling.cost(layer, size)

    def shared_out(tiling: Tiling) -> Tiling:
        enough = ceil_div(8 * layer.multiprocessors, tiling.lattice.count(size) * tiling.apart)
        counts = {ceil_div(tiling.parts, n) for n in range(1, min(tiling.parts, 64) + 1)}
        counts = {1} | {n for n in counts if n <= enough}
        return min([tiling._replace(shares=n) for n in sorted(counts)], key=cost)

    covering = [t for t in tilings if t.sizes.get("WARP_ROWS") != 7 or size[2] <= 7]
    fitted, usual = min(map(shared_out, covering), key=cost), shared_out(usual)
    return fitted if WORTH_COMPILING * cost(fitted) < cost(usual) else usual


@lru_cache(maxsize=64)
def _fitting(ways: Ways, layer: Layer, *options: object) -> tuple[list[Tiling], Tiling | None]:
    """The best for each shape of block and count of parts, and the best for large pictures."""
    listed = ways(layer, *options) if layer.lattices else ()
    tilings = [tiling for tiling in listed if tiling.resident(layer.shared_bytes)]
    tilings.sort(key=lambda tiling: tiling.cost(layer, LARGE))
    best: dict[object, Tiling] = {}
    for tiling in tilings:
        key = (tiling.lattice, tiling.parts, tiling.warps, tiling.sizes.get("WARP_ROWS") == 7)
        best.setdefault(key, tiling)
    return list(best.values()), next((t for t in tilings if t.sizes.get("WARP_ROWS") != 7), None)


def _channel_warps(lattice: Lattice, warps: int, rows: int) -> int:
    """How many warps have the same `rows` strips, or 0 if the block cannot be shared out so."""
    fits = rows <= lattice.rows and 1 <= lattice.sites / (warps * WARP) <= PACKED_ROWS
    return warps * rows * STRIP // lattice.sites if fits else 0


def _accesses(x: Patch, y: Patch) -> dict[str, int]:
    return {"X_ACCESS": x.access.kind, "Y_ACCESS": y.access.kind}


def _reading_kernel(layer: Layer, lattice: Lattice) -> Work:
    loads = lattice.taps * lattice.sites / WARP
    return Work(0, 3 * loads, 5 * loads, loads * WARP * layer.y.item, waits=1)


def adapting(layer: Layer, size: Shape, guides: int) -> float:
    """The clocks of a launch that makes K and stores it."""
    lattice, sites = layer.lattices[0], prod(size) / layer.multiprocessors
    moved = 4 * guides * lattice.phases**2 + lattice.taps * layer.y.item
    return sites * max(lattice.taps * (0.7 * guides + 12) / WARP, moved / MEMORY_BYTES) + 4000


def forward(layer: Layer, guides: int, guide: Access) -> Iterator[Tiling]:
    """With `guides`, each block makes its K from so many channels."""
    vectors, guide_vectors = layer.vectors(layer.segment), ceil_div(guides, 4)
    most = min(ceil_div(layer.outputs, FRAGMENT_CHANNELS), 8)
    for lattice, warps, rows, fragments in product(
        layer.lattices, (4, 8), (8, 4, 7), range(1, most + 1)
    ):
        (depth, down, across), sites, phases = lattice.axes, lattice.sites, lattice.phases
        up, channel_warps = across.up, _channel_warps(lattice, warps, 8 if rows == 7 else rows)
        strips, own_rows = rows + lattice.tap_rows - 1, sites // (warps * WARP)
        if not channel_warps or (rows == 7 and lattice.rows > 8):
            continue
        registers = 4 * (up * rows * fragments + strips + fragments) + 40
        if guides:
            if lattice.items > 1 or lattice.taps * own_rows * up > GAUSSIAN_REGISTERS:
                continue
            registers = max(registers, (lattice.taps + 8 * up * up) * own_rows + 40)
        part = channel_warps * fragments * FRAGMENT_CHANNELS
        parts, part_vectors = layer.groups * ceil_div(layer.outputs, part), layer.vectors(part)
        passes = layer.inputs // layer.segment * depth.window
        used = lattice._replace(rows=7) if rows == 7 else lattice
        patch, result = used.haloed(layer.x), used.own(layer.y, of_y=True)
        seen = lattice.haloed(guide)._replace(rows=lattice.rows + shifts(down) - 1)

        # One pass through the inputs, and then a part's.
        slabs, steps = ceil_div(vectors, FORWARD_SLAB), across.window * phases
        products = lattice.taps * rows * fragments * vectors / 2
        loaded = (shifts(across) * phases if up > 1 else steps) * strips * vectors * 2
        per_tap = vectors * fragments + slabs * rows * layer.y.item / 4
        scaling = lattice.taps * rows * (vectors * 2 * layer.y.item + slabs)
        each = Work(products, lattice.taps * per_tap + loaded, 2 * products + scaling + 40 * steps)
        each = each.times(warps).plus(patch.moving(vectors).times(phases))
        each = each.plus(Work(l2_bytes=lattice.taps * part * vectors * VECTOR_BYTES))
        setup = _reading_kernel(layer, lattice)
        if lattice.rank == 3 or layer.heads > 1:
            each, setup = each.plus(setup), Work()
        if guides:
            pairs = lattice.taps * sites / WARP
            neighbours = warps * guides * shifts(across) * (own_rows + shifts(down) - 1)
            setup = Work(0, neighbours + pairs, pairs * (2.2 * guides + 6), waits=1)
            staging = seen.moving(guide_vectors).times(up * up)
            # Transposed, the guide comes from memory in half-used sectors, so its halo costs more.
            setup = setup.plus(staging, Work(l2_bytes=staging.l2_bytes * (up - 1) * 1.5))
        leaving = result.moving(part_vectors, is_load=False).plus(Work(waits=0.5))

        sizes = {"WARP_ROWS": rows, "WARP_FRAGMENTS": fragments, "CHANNEL_WARPS": channel_warps}
        sizes["GUIDES"] = guides
        sizes |= {**_accesses(patch, result), "GUIDE_ACCESS": seen.access.kind if guides else 0}
        kernel_bytes = lattice.taps * sites * layer.y.item
        plane = max(patch.plane_bytes(FORWARD_SLAB), bool(guides) * seen.plane_bytes(FORWARD_SLAB))
        is_single = parts * passes * phases == 1
        second = min(max(vectors - FORWARD_SLAB, guide_vectors), 2) if is_single else FORWARD_SLAB
        for buffers in (2, 1):
            first, last = FORWARD_SLAB * plane, (buffers - 1) * second * plane
            if parts * down.up > 1:
                shared = kernel_bytes + max(first, result.bytes(part_vectors)) + last
            else:
                shared = max(kernel_bytes + first + last, result.bytes(part_vectors))
            stalled = Work(waits=(2 - buffers) * slabs * phases)
            total = each.plus(stalled).times(passes).plus(leaving.times(down.up))
            yield Tiling(lattice, warps, registers, buffers, shared, sizes, setup, total, parts)


def grad_input(layer: Layer, result: Access, wants_kernel: bool) -> Iterator[Tiling]:
    vectors, rows = layer.vectors(layer.outputs), PACKED_ROWS
    slab_sizes = sorted({min(vectors, size) for size in (2, 4, 6, 8)})
    most = min(ceil_div(layer.segment, FRAGMENT_CHANNELS), 6)
    # Beside a wide window's K and its gradient, there may be room for only two warps' sites.
    counts = (4, 8, 2) if layer.lattices[0].taps > 64 else (4, 8)
    for lattice, warps, fragments, slab in product(
        layer.lattices, counts, range(1, most + 1), slab_sizes
    ):
        (depth, down, across), sites, phases = lattice.axes, lattice.sites, lattice.phases
        channel_warps = _channel_warps(lattice, warps, rows)
        if not channel_warps or (slab > 6 and fragments > 1):
            continue
        sums = 16 * fragments * across.stride * (1 + wants_kernel)
        live = rows + lattice.tap_rows - 1 if across.stride > 1 else rows + 1  # strips
        registers = sums + slab * (2 * live + fragments) + 66
        part = channel_warps * fragments * FRAGMENT_CHANNELS
        segments = layer.groups * layer.inputs // (layer.heads * layer.segment)
        parts, part_vectors = segments * ceil_div(layer.segment, part), layer.vectors(part)
        patch, own = lattice.haloed(layer.y, of_y=True), lattice.own(layer.x)
        written, slabs = lattice.own(result), ceil_div(vectors, slab)

        # One depth of the window, and then a part.
        products = lattice.taps * rows * fragments * vectors / 2
        steps = shifts(across) if across.stride > 1 else across.window
        strips = phases * steps * (rows + lattice.tap_rows - 1)
        loaded = lattice.taps * (vectors * fragments + 12 * slabs) + strips * 2 * vectors
        issued = products + lattice.taps * slabs * (32 * fragments + 60)
        each = Work(products, loaded, issued).times(warps)
        each = each.plus(patch.moving(vectors).times(phases))
        each = each.plus(Work(l2_bytes=lattice.taps * part * vectors * VECTOR_BYTES))
        setup = _reading_kernel(layer, lattice).times(1 + wants_kernel)
        if lattice.rank == 3:
            each, setup = each.plus(setup), Work()
        ends = own.moving(part_vectors).plus(written.moving(part_vectors, False), Work(waits=1.5))

        sizes = {"WARP_FRAGMENTS": fragments, "CHANNEL_WARPS": channel_warps, "SLAB_VECTORS": slab}
        sizes["FENCED"] = registers > FENCED_REGISTERS
        sizes |= {**_accesses(own, patch), "GRAD_X_ACCESS": written.access.kind}
        tiles = lattice.taps * sites * (layer.y.item + 4 * wants_kernel * channel_warps)
        second = min(vectors - slab, slab) if down.up * depth.window == 1 else slab
        for buffers in (2, 1):
            last = (second if buffers == 2 else slab) * patch.plane_bytes(slab)
            shared = tiles + (buffers - 1) * patch.bytes(slab)
            shared += max(last, own.bytes(part_vectors), written.bytes(part_vectors))
            stalled = Work(waits=(2 - buffers) * slabs * phases)
            total = each.plus(stalled).times(depth.window).plus(ends.times(down.stride))
            yield Tiling(
                lattice, warps, registers, buffers, shared, sizes, setup, total, parts, layer.heads
            )


def grad_weight(layer: Layer) -> Iterator[Tiling]:
    """Here a block takes many tiles and one part, and the estimate is of one tile."""
    summed = 2 * layer.y.length
    counts = [s for s in product(range(1, 5), repeat=3) if prod(s) <= 4]
    lattices = [lattice for lattice in layer.lattices if lattice.rows <= 8]
    depth, down, across = layer.lattices[0].axes
    most = [ceil_div(n, FRAGMENT_CHANNELS) for n in (layer.segment, layer.outputs)]
    widest = [8] * (down.window == 1 or most[0] == 1)  # where a warp has few rows of sums
    fragments = product(*[[n for n in [1, 2, 3, 4, 5, *widest] if n <= each] for each in most])
    for lattice, count, (input_fragments, output_fragments) in product(lattices, counts, fragments):
        input_warps, output_warps, column_warps = count
        warps, tap_rows = across.window * prod(count), lattice.tap_rows
        pairs = ceil_div(tap_rows * input_fragments, 2)
        registers = 4 * pairs * output_fragments + 2 * tap_rows * input_fragments + 48
        inputs = input_warps * input_fragments * FRAGMENT_CHANNELS
        outputs = output_warps * output_fragments * FRAGMENT_CHANNELS
        if warps > max(across.window, 12) or lattice.columns % (summed * column_warps):
            continue
        parts = layer.groups * layer.inputs // layer.segment * ceil_div(layer.segment, inputs)
        parts *= ceil_div(layer.outputs, outputs) * depth.window * lattice.phases
        patch, own = lattice.haloed(layer.x), lattice.own(layer.y, of_y=True)
        input_vectors, output_vectors = layer.vectors(inputs), layer.vectors(outputs)
        kernel_bytes = tap_rows * across.window * lattice.sites * layer.y.item

        loaded = input_fragments * (lattice.rows + tap_rows - 1) / lattice.rows + output_fragments
        products = pairs * output_fragments
        step = Work(
            products, 2 * (loaded + tap_rows), 2 * products + (4 * pairs + loaded) * layer.y.item
        )
        summing = step.times(warps * lattice.sites / (summed * column_warps))
        moving = patch.moving(input_vectors).plus(own.moving(output_vectors))
        moving = moving.plus(Work(0, kernel_bytes / 100, kernel_bytes / 50, kernel_bytes))
        moving = moving._replace(waits=moving.waits * min(4 / warps, 1))  # more warps take turns

        sizes = {"INPUT_FRAGMENTS": input_fragments, "OUTPUT_FRAGMENTS": output_fragments}
        sizes |= dict(zip(("INPUT_WARPS", "OUTPUT_WARPS", "COLUMN_WARPS"), count, strict=True))
        sizes |= _accesses(patch, own)
        shared = 2 * (kernel_bytes + patch.bytes(input_vectors) + own.bytes(output_vectors))
        # Warps that only load take the places that those which sum leave on the four schedulers.
        is_async = patch.access.is_async and own.access.is_async
        for loaders in sorted({0, -warps % 4, 4}) if is_async else [0]:
            every = {**sizes, "MOVING_WARPS": loaders or warps}
            tiling = Tiling(
                lattice, warps + loaders, registers, 2, shared, every, Work(), Work(), 1, parts
            )
            resident = max(tiling.resident(layer.shared_bytes), 1)
            uneven = rounded_up(warps * resident, 4) / (warps * resident)
            waits = moving.instructions / (loaders * 8 or warps) / 300 + (0.25 if loaders else 0.5)
            each = summing._replace(products=summing.products * uneven, waits=waits)
            yield tiling._replace(each=each.plus(moving))
