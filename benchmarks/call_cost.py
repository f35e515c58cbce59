"""The tiny workload on NumPy arrays, over PyTorch's convolution: python -m benchmarks.call_cost"""

from __future__ import annotations

import torch

import pacx
from pacx.bench.measure import time_in_turns
from pacx.bench.rivals import Contest, Setting
from pacx.bench.workloads import WORKLOADS

if __name__ == "__main__":
    torch.set_num_threads(1)
    contest = Contest(WORKLOADS["tiny"], Setting())
    plain, arrays = contest.rival("plain"), [leaf.detach().numpy() for leaf in contest.leaves]
    assert plain is not None
    contest.check_pacx()
    found = torch.tensor(pacx.conv(*arrays, padding=1))
    contest.assert_close("pacx.conv", [found], [contest.pacx.forward()])
    steps = {"numpy": lambda: pacx.conv(*arrays, padding=1), "plain": plain.forward}
    ours, theirs = (timing["median"] for timing in time_in_turns(steps, 51).values())
    print(f"pacx.conv: {1e6 * ours:.1f} us, {ours / theirs:.2f} times the plain convolution")
