"""Keep what a conversation prints with its own item, whichever item pytest has reached."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from pytest_oloproof import _compat

Printed = list[tuple[str, str]]
"""Pieces of text, each after the name of its stream."""

PRINTED: contextvars.ContextVar[Printed] = contextvars.ContextVar("oloproof_printed")


class _Stream:
    """Sends a conversation's text to its list, and other threads' text to `stray`."""

    def __init__(self, name: str, stream: Any, stray: Callable[[str], object]) -> None:
        self._name = name
        self._stream = stream
        self._write = stream.write
        self._stray = stray
        self._owner = threading.current_thread()

    def write(self, text: str) -> int:
        if (printed := PRINTED.get(None)) is not None:
            printed.append((self._name, text))
        elif threading.current_thread() is self._owner:
            self._write(text)
        else:
            self._stray(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def capturing_threads(config: pytest.Config) -> Iterator[None]:
    """pytest captures nothing between an item's phases, but other threads print then too."""
    with pytest.MonkeyPatch.context() as patch:
        for capture in _compat.stream_captures(config):
            name = capture.name
            between = _Stream(name, getattr(sys, name), capture.tmpfile.write)
            _compat.replace_suspended_stream(capture, patch, between)
            patch.setattr(sys, name, between)
            during = _Stream(name, capture.tmpfile, capture.tmpfile.write)
            patch.setattr(capture.tmpfile, "write", during.write)
        yield


def report_printed(item: pytest.Item, printed: Printed, when: str) -> None:
    """Move what has been printed so far into the item's report."""
    pieces = [printed.pop(0) for _ in range(len(printed))]
    for name in ("stdout", "stderr") if pieces else ():
        item.add_report_section(when, name, "".join(text for own, text in pieces if own == name))
