"""What a new user runs first: the README's example, the pipeline, and `pacx check`."""

import re
import runpy
import sys

import cupy
import numpy as np
import pytest

from pacx.cli import main
from pacx.kernels import driver
from pacx.testing import assert_matches_reference
from tests.subprocesses import ROOT

exhaustive = pytest.mark.exhaustive


def test_the_readmes_example_at_a_small_size():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    text, names = next(block for block in blocks if "import cupy" in block), {}
    assert "1080, 1920" in text
    exec(text.replace("1080, 1920", "18, 40"), names)
    photo, smooth = names["photo"], names["smooth"]
    assert isinstance(smooth, cupy.ndarray)
    assert float(smooth.std()) < float(photo.std())
    assert_matches_reference(names["pacx"].pool, photo, photo, 9, **names["options"])


def test_the_pipeline_fits_a_better_filter(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cupy_pipeline.py", "--size", "32", "--steps", "6"])
    runpy.run_path(str(ROOT / "examples/cupy_pipeline.py"), run_name="__main__")
    noisy, filtered, fitted = map(float, re.findall(r"RMSE (\S+)", capsys.readouterr().out))
    assert noisy > filtered > 1.5 * fitted


@pytest.mark.virtual  # a card has `make gpu-check`
@pytest.mark.parametrize(
    ("backend", "dtype", "cases"),
    [
        ("cupy_raw", "bfloat16", ["33 to 17", "attention", "logits alone"]),
        ("cupy_raw", "tf32", ["twice the size"]),
        ("numba_cuda", "bfloat16", ["twice the size", "attention", "logits", "smoothing"]),
        ("numba_cuda", "tf32", ["stride", "given kernel", "masked volume"]),
        *[
            pytest.param(backend, dtype, [""], marks=exhaustive)
            for backend in ("cupy_raw", "numba_cuda")
            for dtype in ("float16", "bfloat16", "tf32", "float32", "float64")
        ],
    ],
    ids=str,
)
def test_pacx_check_with_an_allocation_for_each_array(monkeypatch, capsys, backend, dtype, cases):
    """So no kernel reads outside an array, or reads scratch that nothing wrote."""
    found = driver.probe()
    monkeypatch.setattr(driver, "probe", lambda: found._replace(cards=found.cards[:1]))
    options = ["--backend", backend, "--arrays", "cupy", "--dtype", dtype]
    cupy.cuda.set_allocator(None)
    try:
        status = main(["check", *options, *[f"--case={case}" for case in cases]])
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    output = capsys.readouterr().out
    assert status == 0, output
    passed, error = re.search(rf"{dtype} +(\d+)/\1 +(\S+) +ok", output).groups()
    assert int(passed) >= len(cases)
    if (backend, dtype) == ("cupy_raw", "tf32"):
        assert float(error) > 100 * np.finfo(np.float32).eps, "the factors were not rounded"
