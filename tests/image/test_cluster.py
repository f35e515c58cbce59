"""Zarr volumes on a real cluster of two processes, on loopback.

With PACX_TEST_FULL_VOLUME=1 the volume is four times the memory limit of both workers together.
That takes some minutes, 8 GiB of disk, and 16 GiB of memory for the result to compare with.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

from pacx.image import bilateral_filter
from tests.image.scenes import noise

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "filter_zarr_volume.py")
SIDE, CHUNK = (1024, 128) if os.environ.get("PACX_TEST_FULL_VOLUME") else (96, 32)
OPTIONS = {"sigma_spatial": 1.0, "radius": 1, "ndim": 3}


@pytest.fixture(scope="module")
def client():
    bilateral_filter(noise(4, 4, 4), **OPTIONS)  # compiles once, for the workers to load
    with EXAMPLE["local_cluster"](2, "512MiB") as cluster, Client(cluster) as client:
        yield client


def test_the_cluster_listens_on_loopback_only(client):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_the_example_on_a_given_scheduler(client, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--size", "48", "--scheduler", client.scheduler.address])
    EXAMPLE["main"]()
    expected = bilateral_filter(zarr.open("noisy.zarr")[:], sigma_spatial=1.0, ndim=3)
    assert_allclose(zarr.open("filtered.zarr")[:], expected, atol=1e-6)
    assert "0.100 before" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="exists already"):
        EXAMPLE["main"]()


@pytest.mark.parametrize("source", ["persisted", "shuffled"])
def test_arrays_that_cannot_be_read_twice(client, source):
    values = noise(12, 12, 12)
    lazy = da.from_array(values, 6) + 0
    lazy = client.persist(lazy) if source == "persisted" else lazy.rechunk(4, method="p2p")
    found = client.compute(bilateral_filter(lazy, **OPTIONS)).result()
    assert_allclose(found, bilateral_filter(values, **OPTIONS), atol=1e-6)


def test_a_worker_lost_midway_changes_nothing(client, tmp_path):
    shape, chunks = (SIDE,) * 3, (CHUNK,) * 3
    source, result = (
        zarr.create_array(tmp_path / name, shape=shape, chunks=chunks, dtype="f4", compressors=None)
        for name in ("source.zarr", "result.zarr")
    )
    for start in range(0, SIDE, CHUNK):
        source[start : start + CHUNK] = noise(CHUNK, SIDE, SIDE, seed=start) + start / SIDE

    smooth = bilateral_filter(da.from_zarr(source), **OPTIONS)
    victim = min(client.run(os.getpid).values())
    writing = client.compute(da.store(smooth, result, lock=False, compute=False))
    while result.nchunks_initialized < result.nchunks // 4 and not writing.done():
        time.sleep(0.02 * SIDE / 128)
    os.kill(victim, signal.SIGKILL)
    assert result.nchunks_initialized < result.nchunks
    writing.result()

    assert victim not in client.run(os.getpid).values()
    expected = bilateral_filter(source[:], **OPTIONS)
    for start in range(0, SIDE, CHUNK):
        assert_array_equal(result[start : start + CHUNK], expected[start : start + CHUNK])
    assert np.isfinite(expected).all()
