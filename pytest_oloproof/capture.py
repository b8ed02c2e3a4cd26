"""What pytest captures and reports of a conversation: kept with its own item, and masked."""

from __future__ import annotations

import contextvars
import re
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import pytest

from oloproof.privacy import Masker
from oloproof.reports.wording import printable
from pytest_oloproof import _compat
from pytest_oloproof.collect import JOB
from pytest_oloproof.options import Options

Printed = list[tuple[str, str]]
"""Pieces of text, each after the name of its stream."""

PRINTED: contextvars.ContextVar[Printed] = contextvars.ContextVar("oloproof_printed")

_COLOUR = re.compile(r"(\x1b\[[\d;]*m)")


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


def capture_threads(config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
    """pytest captures nothing between an item's phases, but other threads print then too."""
    for capture in _compat.stream_captures(config):
        name = capture.name
        between = _Stream(name, getattr(sys, name), capture.tmpfile.write)
        _compat.replace_suspended_stream(capture, patch, between)
        patch.setattr(sys, name, between)
        during = _Stream(name, capture.tmpfile, capture.tmpfile.write)
        patch.setattr(capture.tmpfile, "write", during.write)


def report_printed(item: pytest.Item, printed: Printed, when: str) -> None:
    """Move what has been printed so far into the item's report."""
    pieces = [printed.pop(0) for _ in range(len(printed))]
    for name in ("stdout", "stderr") if pieces else ():
        item.add_report_section(when, name, "".join(text for own, text in pieces if own == name))


class MaskedReports:
    """Masks what pytest has gathered, before the terminal, JUnit or any other plugin sees it."""

    def __init__(self, options: Options) -> None:
        self.item: pytest.Item | None = None
        """The item of ours whose reports are being made."""
        self._config = options.config
        self._masker = Masker(options.settings.redact)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if self.item is None or report.nodeid != self.item.nodeid:
            return
        if not (report.longrepr or report.sections or report.user_properties):
            return
        if self._masker.patterns:
            # The masker then knows the values of which pytest shows only a piece.
            job = self.item.stash[JOB]
            self._masker.record((job.case, job.trial))
        report.user_properties = [
            (name, value if self._shown(str(value)) == str(value) else self._shown(str(value)))
            for name, value in report.user_properties
        ]
        report.sections = [
            (title, self._shown(text, is_pytests=title.startswith("Captured log")))
            for title, text in report.sections
        ]
        self._mask_failure(report)
        if hasattr(report, "wasxfail"):
            report.wasxfail = self._shown(report.wasxfail)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._mask_failure(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        text = str(warning_message.message)
        if self._masker.text(text) != text:
            warning_message.message = self._masker.text(text)

    def _mask_failure(self, report: Any) -> None:
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], self._shown(report.longrepr[2]))
        elif report.longrepr:
            shown = self._shown(report.longreprtext, is_pytests=True)
            if shown != report.longreprtext:
                report.longrepr = shown

    def _shown(self, text: str, *, is_pytests: bool = False) -> str:
        """Masked, and unable to drive a terminal. Text that pytest coloured keeps its colours."""
        masked = self._masker.text(text)
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if not (is_pytests and getattr(reporter, "hasmarkup", False)):
            return printable(_COLOUR.sub("", masked))
        pieces = _COLOUR.split(masked)
        return "".join(one if _COLOUR.fullmatch(one) else printable(one) for one in pieces)
