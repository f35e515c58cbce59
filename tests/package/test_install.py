"""The package as users get it: a wheel built from the sdist, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.subprocesses import ROOT, run_python

SOURCES = ("*.py", "*.cu", "*.cuh", "py.typed")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    work = tmp_path_factory.mktemp("package")
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source = shutil.copytree(ROOT, work / "source", symlinks=True, ignore=unwanted)
    (source / "pacx/adapters").unlink()  # as in a clone with no symbolic links
    (source / "pacx/adapters").write_text("../adapters")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", work / "dist", source]
    subprocess.run(build, check=True, capture_output=True, cwd=work)
    (wheel,) = (work / "dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(work / "site")
    return work / "site"


def sources(package):
    return {p.relative_to(package) for kind in SOURCES for p in package.rglob(kind)}


def test_the_wheel_holds_every_source_file_and_nothing_beside_pacx(installed):
    adapters = {"adapters" / path for path in sources(ROOT / "adapters")}
    assert sources(installed / "pacx") == sources(ROOT / "pacx") | adapters
    assert [p.name for p in installed.iterdir() if p.suffix != ".dist-info"] == ["pacx"]


def test_a_clone_with_no_symbolic_links_runs_in_place(installed):
    program = "import pacx.adapters.numpy as adapter; print(adapter.__file__)"
    source = installed.parent / "source"
    found = subprocess.check_output([sys.executable, "-c", program], cwd=source, text=True)
    assert found.strip() == str(source / "adapters/numpy.py")


def test_it_runs_with_no_extra_and_names_the_one_that_is_missing(installed):
    printed = run_python(
        f"""
        import sys
        sys.path[0] = {str(installed)!r}
        extras = "torch cupy cuda jax dask PIL skimage scipy matplotlib tifffile imagecodecs"
        sys.modules.update(dict.fromkeys(extras.split()))
        sys.stderr = sys.stdout
        import numpy as np, pacx, pacx.cli
        assert pacx.__file__.startswith(sys.path[0])
        ones = np.ones((1, 1, 3))
        print(pacx.pool(ones, ones, 3, backend="reference"), pacx.backends()["numba_cpu"].available)
        for command in ("demo", "bench"):
            assert pacx.cli.main([command]) == 1
        try:
            import pacx.adapters.torch
        except ModuleNotFoundError as error:
            print(error)
        """
    )
    assert printed.startswith("[[[3.]]] True")
    for extra in ("demo", "bench", "torch"):
        assert f'pip install ".[{extra}]"' in printed
