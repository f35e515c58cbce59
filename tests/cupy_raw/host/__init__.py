"""Runs the shipped `.cu` text on the host, from the plans that a GPU gets. Test equipment.

This package is a backend, which tests/targets.py registers as `cupy_raw_host`.
"""

from tests.cupy_raw.host.runner import HostBackend

_BACKEND = HostBackend()
READS_HALF, AFFINITIES, plan = _BACKEND.READS_HALF, _BACKEND.AFFINITIES, _BACKEND.plan
