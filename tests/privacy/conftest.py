import pytest
from commands import cli  # noqa: F401
from workshop import shop  # noqa: F401


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path
