import pytest
from model_server import server  # noqa: F401
from reusing import Desk
from workshop import shop  # noqa: F401


@pytest.fixture
def desk(server, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)
    return Desk(server)
