import pytest
from assistant import ask, rows


@pytest.fixture
def adapter():
    yield ask


@pytest.mark.parametrize("row", rows(), ids=lambda row: row["id"])
def test_chat(adapter, row):
    answers = [adapter(text) for text in row["input"]["turns"]]
    assert all(answers)
    assert "Noted" in answers[-1]
