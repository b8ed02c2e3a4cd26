"""Write a report to a file."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from oloproof.model.errors import OloproofError
from oloproof.model.result import Result


def write_report(result: Result, kind: str, path: Path) -> None:
    """`kind` is json, html or markdown. Only that renderer is loaded."""
    text = getattr(import_module(f"oloproof.reports.{kind}"), f"result_{kind}")(result)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise OloproofError(f"{path}: cannot write the report: {error.strerror}") from None
