"""The CPU workloads over the plain convolution, and over another checkout, in one run.

    python -m benchmarks.cpu_ratios [--before CHECKOUT] [--dtype bfloat16] [--isa avx2] [NAME...]

Each checkout runs in a process of its own, and they take turns sample by sample. Each side counts
with its faster layout. Unlike `pacx bench`, it checks only a corner and measures no memory.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
from itertools import product
from pathlib import Path

from pacx.bench.workloads import LAYOUTS, MODES, WORKLOADS, every_workload

# What holds both pacx and PyTorch to an instruction set. The second only rules out AMX.
HOLDS = {
    "avx2": {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "+avx2,+avx,+fma,+f16c",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    },
    "avx512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"},
}
# It answers each line with the seconds of one step. It uses only what earlier checkouts have too.
WORKER = """
import functools, sys, time, torch
from pacx.bench.measure import keeping_memory
from pacx.bench.rivals import Contest, Setting
from pacx.bench import workloads

@functools.lru_cache(2)
def contenders(name, layout):
    workload = workloads.WORKLOADS.get(name) or workloads.every_workload()[name]
    contest = Contest(workload, Setting("cpu", sys.argv[1]), layout)
    contest.check_pacx(whole_bytes=0)
    return {"pacx": contest.pacx, "plain": contest.rival("plain")}

torch.set_num_threads(1)
with keeping_memory():
    for line in sys.stdin:
        name, layout, side, mode = line.split()
        step, calls = getattr(contenders(name, layout)[side], mode), 0
        began = time.perf_counter()
        while (seconds := time.perf_counter() - began) < 0.02:
            step()
            calls += 1
        print(seconds / calls, flush=True)
"""


class Checkout:
    def __init__(self, root: Path, dtype: str, isa: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", WORKER, dtype],
            cwd=root,
            env=os.environ | HOLDS[isa] | {"PYTHONPATH": str(root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def seconds(self, *request: str) -> float:
        assert self._process.stdin
        assert self._process.stdout
        print(*request, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def medians(sides: dict[str, Checkout], name: str, mode: str, repeats: int) -> dict[str, float]:
    samples: dict[tuple[str, str], list[float]] = {key: [] for key in product(sides, LAYOUTS)}
    for turn in range(1 + repeats):  # the first only warms up
        for (side, layout), taken in samples.items():
            best = min(min(samples[side, each], default=float("inf")) for each in LAYOUTS)
            if not taken or min(taken) < 1.5 * best:  # else this layout is out of the race
                seconds = sides[side].seconds(
                    name, layout, side if side == "plain" else "pacx", mode
                )
                taken += [seconds] if turn else []
    return {side: min(statistics.median(samples[side, each]) for each in LAYOUTS) for side in sides}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(WORKLOADS))
    parser.add_argument("--before", type=Path, metavar="CHECKOUT")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--isa", choices=HOLDS, default="avx512")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    if unknown := set(args.names) - every_workload().keys():
        parser.error(f"no workload is called {min(unknown)}")

    here = Checkout(Path(__file__).parent.parent, args.dtype, args.isa)
    sides = {"pacx": here, "plain": here}
    if args.before:
        sides["before"] = Checkout(args.before.resolve(), args.dtype, args.isa)
    print("| workload | mode | ms | over plain | before, over plain | over before |")
    print("|---" * 6 + "|")
    for name, mode in product(args.names, args.modes):
        found = medians(sides, name, mode, args.repeats)
        ours, plain, before = found["pacx"], found["plain"], found.get("before")
        earlier = f"{before / plain:.2f} | {ours / before:.2f}" if before else " | "
        print(
            f"| {name} | {mode} | {1e3 * ours:.3g} | {ours / plain:.2f} | {earlier} |", flush=True
        )


if __name__ == "__main__":
    main()
