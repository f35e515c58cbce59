"""The PyTorch examples, with a few training steps each."""

import importlib
import re
from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)

    def run(name, steps):
        scores = importlib.import_module(name).main(["--steps", str(steps)])
        assert f"step {steps}/{steps}" in capsys.readouterr().out
        with Image.open(f"{name}.png") as picture:
            assert picture.size == (1472, 520)
        return scores

    return run


def test_sharpen_depth(run_example):
    before, after = run_example("sharpen_depth", 60)
    assert after < before


def test_refine_segmentation(run_example):
    before, after = run_example("refine_segmentation", 5)
    assert after > before + 0.03


@pytest.mark.parametrize("page", ["pytorch.md", "moving-from-pacnet.md"])
def test_the_manuals_code_runs(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})
