"""The GPU workloads of `pacx bench`, as calls on arrays that take no memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pacx
from benchmarks.cuda_offline import Planned, plan_call, shaped
from pacx.bench.workloads import Workload

PRECISIONS = ("bfloat16", "tf32", "float32")  # tf32 is float32 where the framework allows it


def as_call(workload: Workload) -> tuple[Callable[..., Any], dict[str, Any]]:
    workload, channels = workload._replace(size=workload.gpu_size), workload.channels
    arguments = workload.options() | {n: shaped(*shape) for n, shape in workload.images().items()}
    if workload.operator != "pool":
        arguments["weight"] = shaped(channels, channels, *[workload.window] * workload.rank)
    return getattr(pacx, workload.operator), arguments


def plan_workload(
    workload: Workload, precision: str, architecture: int, **options: bool
) -> tuple[Planned, Planned]:
    function, arguments = as_call(workload)
    return plan_call(function, arguments, precision, architecture, **options)
