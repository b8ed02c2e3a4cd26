import pytest
from commands import cli  # noqa: F401


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)
