from importlib import import_module

import pytest


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs `widemargin-PROGRAM` in an empty directory and returns stdout.

    It asserts the exit code, and stores stderr in its attribute `stderr`.
    """
    monkeypatch.chdir(tmp_path)

    def run_program(program, *arguments, exit_code=0):
        command = import_module(f"widemargin.cli.libsvm.{program.removeprefix('svm-')}")
        assert command.main(list(map(str, arguments))) == exit_code
        stdout, run_program.stderr = capsys.readouterr()
        return stdout

    return run_program
