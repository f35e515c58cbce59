"""Runs programs from the root of the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def run_pytest(*arguments, **variables):
    """The output of a run in which every test passed."""
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # some take seconds to import
    done = run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
    return done.stdout
