"""What cupy_raw does on each GPU workload, computed from plans and the compiler, not measured.

python -m benchmarks.cuda_counts [--precision tf32] [--only refine swap]
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from typing import Any

from benchmarks.cuda_offline import Planned, compile_kernel
from benchmarks.cuda_workloads import PRECISIONS, plan_workload
from pacx.bench.workloads import WORKLOADS, Workload
from pacx.kernels.cupy_raw.plan.schedule import (
    ITEM_BYTES,
    THREADS,
    WARP,
    WARPS,
    Address,
    Launch,
    ceil_div,
)

# The device assumed: an H100 SXM at its nominal rates.
ARCHITECTURE = 90
BYTES_PER_SECOND = 3.35e12
FLOPS = {"float32": 67e12, "tf32": 495e12, "bfloat16": 989e12}
REGISTERS, SHARED_BYTES, RESERVED_BYTES, MAX_WARPS, BANKS = 65_536, 228 * 1024, 1024, 64, 32


def traffic(planned: Planned) -> int:
    """Bytes to and from memory, if each launch finds nothing in the cache and then misses once."""
    sizes = {name: prod(b.shape) * ITEM_BYTES[b.dtype] for name, b in planned.buffers.items()}
    sizes |= planned.plan.scratch
    total = 0
    for launch in planned.plan.launches:
        for argument in launch.arguments:
            for name in {field.array for field in argument if isinstance(field, Address)}:
                added_to = name == "grad_guide" and launch.kernel.name != "sum_rows"
                total += sizes[name] * (2 if added_to else 1)
    return total


def roofline(workload: Workload, precision: str, train: bool, moved: int) -> tuple[float, str]:
    """The least seconds that so many bytes and the least arithmetic allow, and which binds."""
    dense = 0 if workload.operator == "pool" else 2 * workload.products * (3 if train else 1)
    arithmetic = max(dense / FLOPS[precision], (workload.flops(train) - dense) / FLOPS["float32"])
    return max((moved / BYTES_PER_SECOND, "memory"), (arithmetic, "arithmetic"))


def resident_warps(registers: int, shared_bytes: int) -> int:
    by_registers = REGISTERS // (ceil_div(registers, 8) * 8 * THREADS)
    by_shared = SHARED_BYTES // (shared_bytes + RESERVED_BYTES)
    return min(min(by_registers, by_shared) * WARPS, MAX_WARPS)


def bank_ways(words: Iterable[int]) -> int:
    """How many turns one access to these words of shared memory takes."""
    return max(Counter(word % BANKS for word in set(words)).values())


def tile_counts(launch: Launch) -> tuple[str, int]:
    """For a kernel of tile.cuh: loads per channel, and the worst conflict among a warp's reads."""
    c: dict[str, Any] = dict(launch.kernel.constants)
    cells = {
        (z * c["TAP_CELLS"][0], y * c["TAP_CELLS"][1] + row * c["POSITION_CELLS"][1], x)
        for z, y, x, row in product(*map(range, (*c["CHUNK"], c["ROWS"])))
    }
    shared = len(cells) / (prod(c["CHUNK"]) * c["ROWS"])
    staged = prod(c["CHUNKS"]) * prod(c["PATCH"]) / prod(c["TILE"])
    ways = bank_ways(lane * c["POSITION_CELLS"][2] for lane in range(WARP))
    return f"{staged:.1f} global loads a pixel, {shared:.2f} shared a tap", ways


def product_counts(launch: Launch) -> tuple[str, int]:
    """For a kernel of product.cuh: padding, and the conflict among eight lines' vectors."""
    c: dict[str, Any] = dict(launch.kernel.constants)
    rows, others = c["OUTPUTS"], c["INPUTS"]
    issued = c["ROW_TILES"] * c["HEIGHT"] * c["SLABS"] * c["DEPTH"] / (rows * others)
    if launch.kernel.name == "conv_grad_weight":
        phases = product(*[range(step) for step in c["STEP"]])
        taps = [prod(map(len, map(range, first, c["WINDOW"], c["STEP"]))) for first in phases]
        strips = [count * c["SLABS"] for count in taps]
        issued *= sum(ceil_div(count, WARPS) * WARPS for count in strips) / sum(strips)
    line = c["DEPTH"] * ITEM_BYTES[dict(launch.kernel.types)["Operand"]] // 16 | 1
    ways = bank_ways(4 * line * lane + word for lane in range(8) for word in range(4))
    return f"{c['HEIGHT']} x {THREADS} x {c['DEPTH']}, {issued:.2f} products for each needed", ways


def workload_rows(workload: Workload, precision: str) -> Iterator[list[object]]:
    forward, backward = plan_workload(workload, precision, ARCHITECTURE)
    sized = workload._replace(size=workload.gpu_size)
    item = 2 if precision == "bfloat16" else 4
    for mode, steps in (("forward", [forward]), ("train", [forward, backward])):
        train = mode == "train"
        least, moved = sized.bytes_moved(train, item), sum(map(traffic, steps))
        (ideal, bound), (floor, _) = (roofline(sized, precision, train, b) for b in (least, moved))
        scratch = max(sum(step.plan.scratch.values()) for step in steps)
        yield [
            *(workload.name, mode, sum(len(step.plan.launches) for step in steps)),
            *(f"{size / 1e6:.0f}" for size in (least, moved, scratch)),
            *(f"{ideal * 1e6:.0f}, {bound}", f"{floor * 1e6:.0f}"),
        ]


def kernel_rows(workload: Workload, precision: str) -> Iterator[list[object]]:
    plans = plan_workload(workload, precision, ARCHITECTURE)
    launches = {launch.kernel: launch for step in plans for launch in step.plan.launches}
    for kernel, launch in launches.items():
        constants = dict(kernel.constants)
        if not constants:
            continue  # sums and repacking
        compiled = compile_kernel(kernel, ARCHITECTURE)
        work, ways = (tile_counts if "TILE" in constants else product_counts)(launch)
        vectors = re.findall(r"\b(?:ld|st)\.(?:global|shared)\S*\.v4\.[a-z]32", compiled.ptx)
        adjoint = " (adjoint)" if kernel.name == "pool" and constants["ADJOINT"] else ""
        yield [
            *(workload.name, f"`{kernel.name}`{adjoint}", compiled.registers),
            *(compiled.spilled_bytes, f"{launch.shared_bytes / 1024:.0f}"),
            *(resident_warps(compiled.registers, launch.shared_bytes), ways, len(vectors), work),
        ]


def print_table(header: str, rows: Iterable[list[object]]) -> None:
    print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=PRECISIONS, default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    workloads = [WORKLOADS[name] for name in args.only]
    print(f"Computed, not measured: {args.precision} on an H100 SXM at its nominal rates.")
    print_table(
        "Workload | Mode | Launches | Least MB | pacx MB | Scratch MB | Roofline us "
        "| With pacx's MB, us",
        (row for workload in workloads for row in workload_rows(workload, args.precision)),
    )
    print_table(
        "Workload | Kernel | Registers | Spilled | Shared KB | Warps of 64 | Bank ways "
        "| 16-byte accesses | Work",
        (row for workload in workloads for row in kernel_rows(workload, args.precision)),
    )


if __name__ == "__main__":
    main()
