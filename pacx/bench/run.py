"""One whole run of the benchmark."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import date

import torch

from pacx import kernels
from pacx.bench.compare import compare
from pacx.bench.measure import keeping_memory, machine_peaks
from pacx.bench.report import FORMAT_VERSION, Report, describe_machine
from pacx.bench.rivals import Setting
from pacx.bench.studies import run_studies
from pacx.bench.workloads import LAYOUTS, WORKLOADS
from pacx.kernels.contract import CPU, Device
from pacx.settings import chosen_backend


def run(
    names: Sequence[str],
    rivals: Sequence[str],
    studies: Sequence[str],
    setting: Setting,
    threads: int,
    repeats: int,
    progress: Callable[[str], None],
) -> Iterator[Report]:
    """Gives the report so far after each workload and each study, so that it can be saved."""
    device = CPU if setting.device == "cpu" else Device("cuda")
    backend = chosen_backend(setting.backend) or kernels.DEFAULTS[device.kind]
    kernels.select(backend, device)
    machine, workloads = describe_machine(), [WORKLOADS[name] for name in names]
    if device != CPU:
        if studies:
            raise ValueError("--studies measure the CPU backend, expected --device cpu")
        if not torch.cuda.is_available():
            raise RuntimeError("--device cuda needs a PyTorch that was built for CUDA")
        machine["gpu"] = torch.cuda.get_device_name()
        workloads = [workload._replace(size=workload.gpu_size) for workload in workloads]
        torch.backends.cudnn.benchmark = True

    torch.set_num_threads(threads)
    progress("measuring the machine's peaks")
    flops, bandwidth = machine_peaks(setting.device, getattr(torch, setting.dtype))
    with keeping_memory() as kept:
        report: Report = {
            "format_version": FORMAT_VERSION,
            "date": date.today().isoformat(),
            "machine": machine,
            "settings": setting._asdict()
            | {"backend": backend, "threads": threads, "repeats": repeats},
            "compared": {"layouts": list(LAYOUTS), "fresh_pages": device == CPU and not kept},
            "peaks": {"flops_per_second": flops, "bytes_per_second": bandwidth},
            "workloads": [],
            "studies": [],
        }
        for workload in workloads:
            report["workloads"].append(compare(workload, setting, rivals, repeats, progress))
            yield report
        for rows in run_studies(studies, workloads, setting, repeats, progress):
            report["studies"] += rows
            yield report
