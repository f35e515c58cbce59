import pytest

from pacx.cli import main, progress


@pytest.fixture
def pacx_command(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder. Gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    # What is printed must not depend on how busy the machine is.
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 3600)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def typed(pacx_command):
    """Runs a line, which must succeed, and gives its standard error."""

    def run(line):
        status, _, errors = pacx_command(*line.split())
        assert status == 0, errors
        return errors

    return run
