import pytest


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)
