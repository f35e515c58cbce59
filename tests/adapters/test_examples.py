"""The examples that use a GPU if there is one, on the host."""

import re
import runpy
import sys

import pytest

from pacx import kernels
from pacx.kernels import driver
from tests.subprocesses import ROOT


@pytest.fixture
def example(monkeypatch, capsys):
    monkeypatch.setattr(driver, "probe", lambda: driver.Driver(error="there is no NVIDIA driver"))
    monkeypatch.delitem(kernels.BACKENDS, "cupy_raw_host", raising=False)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_pipeline_fits_a_better_filter(example):
    output = example("cupy_pipeline.py", "--cpu", "--size", "48")
    noisy, filtered, fitted = map(float, re.findall(r"RMSE (\S+)", output))
    assert noisy > filtered > 2 * fitted


def test_the_pipeline_says_why_it_cannot_use_a_gpu(example):
    with pytest.raises(SystemExit, match=r"no NVIDIA driver.* Try --cpu"):
        example("cupy_pipeline.py")


def test_the_comparison_has_a_line_for_each_backend(example):
    lines = dict(line.split(maxsplit=1) for line in example("compare_backends.py").splitlines())
    assert list(lines)[1:] == ["reference", "numba_cpu", "cupy_raw", "numba_cuda"]
    assert lines["numba_cpu"].endswith(" ms")
    assert lines["cupy_raw"].startswith("cannot run here: there is no NVIDIA driver")
