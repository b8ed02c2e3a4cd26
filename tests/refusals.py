"""What a caller sees of input that cannot be read."""

import contextlib

import pytest

from oloproof import OloproofError


@contextlib.contextmanager
def refused(match):
    """Expects the error of a bad dataset, which leads to exit code 2."""
    with pytest.raises(OloproofError, match=match) as caught:
        yield
    assert caught.value.exit_code == 2
