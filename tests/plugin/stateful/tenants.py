"""Another plugin, with a function-scoped fixture that changes the process."""

import os

import pytest


@pytest.fixture
def tenant():
    os.environ["TENANT"] = "right"
    yield
    del os.environ["TENANT"]
