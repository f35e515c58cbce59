import re

import numpy as np
import pytest

import pacx
from pacx import kernels
from pacx.cli import main
from pacx.kernels import driver
from tests.watching import watch

ONE_ROW = ["check", "--backend", "reference", "--arrays", "numpy", "--dtype", "float32"]
TWO_CASES = ["--case", "33 to 17", "--case", "one pixel"]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "probe", lambda: driver.Driver(error="there is no NVIDIA driver"))
    monkeypatch.delitem(kernels.BACKENDS, "cupy_raw_host", raising=False)
    kernels.load.cache_clear()


def rows(output):
    return [line.split() for line in output.splitlines() if re.search(r" \d+/\d+ ", line)]


def test_by_default_it_checks_each_backend_that_can_run_and_explains_the_rest(capsys):
    assert main(["check", "--dtype", "float32", "--arrays", "numpy", "--arrays", "cupy"]) == 0
    output = capsys.readouterr().out
    assert f"pacx {pacx.__version__}" in output
    assert f"numpy {np.__version__}" in output
    assert "cupy_raw cannot run here: there is no NVIDIA driver" in output
    [(*row, error, result)] = rows(output)
    assert row == ["numba_cpu", "numpy", "cpu", "float32", "16/16"]
    assert 0 < float(error) <= 5e-5
    assert result == "ok"


def test_each_kind_of_array_gets_the_dtypes_that_it_has(capsys):
    dtypes = ["--dtype=float16", "--dtype=bfloat16", "--dtype=tf32"]
    assert main(["check", "--backend", "reference", *dtypes, "--case", "one pixel"]) == 0
    assert [" ".join(row[1:5]) for row in rows(capsys.readouterr().out)] == [
        "numpy cpu float16 1/1",
        *[f"{kind} cpu {d} 1/1" for kind in ("torch", "jax") for d in ("float16", "bfloat16")],
    ]


@pytest.mark.parametrize(
    ("direction", "name", "reported"), [("forward", "y", "y"), ("backward", "guide", "grad_guide")]
)
def test_one_wrong_element_fails_the_command(capsys, monkeypatch, direction, name, reported):
    def wrong(run):
        is_wide = run.inputs["x"].shape[1] == 33
        if run.step == direction and is_wide and run.outputs[name].dtype == "float32":  # no oracle
            run.outputs[name].to_numpy().flat[-1] += 0.01

    watch(monkeypatch, "reference", wrong)
    assert main([*ONE_ROW, *TWO_CASES]) == 1
    output = capsys.readouterr().out
    assert rows(output) == [["reference", "numpy", "cpu", "float32", "1/2", "FAILED"]]
    assert f"33 to 17 channels: AssertionError: conv: {reported} differs" in output


def test_a_backend_that_raises_is_reported_and_the_table_goes_on(capsys, monkeypatch):
    def broken(*_):
        raise KeyError("no such kernel")

    watch(monkeypatch, "reference", broken)
    assert main([*ONE_ROW, *TWO_CASES, "--dtype", "float64"]) == 1
    output = capsys.readouterr().out
    assert [row[-1] for row in rows(output)] == ["FAILED", "FAILED"]
    assert "no such kernel" in output


def test_a_backend_that_cannot_run_fails_the_command_but_stops_no_other(capsys):
    assert main([*ONE_ROW, "--backend", "numba_cuda", "--case", "one pixel"]) == 1
    printed = capsys.readouterr()
    assert [row[-1] for row in rows(printed.out)] == ["ok"]
    assert "'numba_cuda' cannot run here" in printed.err


def test_a_failure_is_printed_before_the_next_case_runs(capsys, monkeypatch):
    printed = []

    def broken(*_):
        printed.append(capsys.readouterr().out)
        raise KeyError("no such kernel")

    watch(monkeypatch, "reference", broken)
    assert main([*ONE_ROW, *TWO_CASES]) == 1
    assert "33 to 17 channels: KeyError" in printed[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "numba_cuda"], "'numba_cuda' cannot run here: there is no NVIDIA driver"),
        (["--arrays", "numpy", "--case", "no such case"], "nothing to check"),
        (["--arrays", "cupy"], "nothing to check"),
        (["--arrays", "numpy", "--dtype", "bfloat16"], "nothing to check"),
    ],
)
def test_checking_nothing_is_no_success(capsys, options, message):
    assert main(["check", *options]) == 1
    assert message in capsys.readouterr().err
