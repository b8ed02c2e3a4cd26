"""The `oloproof` command, run in this process."""

import io
import json
import types

import pytest

from oloproof.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(command, typed=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        words = command.split() if isinstance(command, str) else command
        code = main(words)
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in words and out else None
        return types.SimpleNamespace(code=code, out=out, err=err, data=data)

    return run
