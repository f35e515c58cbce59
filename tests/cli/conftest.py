import pytest

from pacx.cli import main


@pytest.fixture
def pacx_command(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder. Gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run
