import pytest
from assistant import ask_async
from test_plugin import test_chat  # noqa: F401


@pytest.fixture
def adapter():
    yield ask_async
