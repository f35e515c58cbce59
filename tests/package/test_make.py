"""The steps of `make test-gpu`, with a stand-in for Python that only logs and fails."""

import re

import pytest

from tests.subprocesses import ROOT, run

pytestmark = pytest.mark.linux


def test_a_failing_step_hides_no_later_one(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "RAN $*"\ncase "$*" in *"m pacx check"*) exit 1;; esac\n')
    python.chmod(0o755)
    done = run("make", "test-gpu", f"PYTHON={python}", f"SANITIZER={python}")
    assert done.returncode != 0
    assert "FAILED: gpu-check\n" in done.stderr
    commands = "\n".join(re.findall(r"^RAN .*", done.stdout, re.MULTILINE))
    for part in ("tests/gpu ", "pacx bench", "--tool initcheck", "tests/backends", "test_huge"):
        assert part in commands


def test_the_steps_fit_a_short_rental():
    minutes = [*map(int, re.findall(r"call within,(\d+)", (ROOT / "Makefile").read_text()))]
    assert max(minutes) < 8
    assert sum(minutes) < 30
