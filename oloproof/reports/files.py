"""Write reports and exports to files."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.masking import redacted
from oloproof.model.result import Result


def clear_report(path: Path, option: str) -> None:
    """So that a command which stops early cannot leave the last one's green report in place."""
    if path.is_dir() or path.suffix in (".py", ".jsonl", ".yaml", ".yml", ".csv", ".ini"):
        raise SetupError(f"{option} would overwrite {path}; name a file for the report")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and path.is_file():
            path.write_text("")
        elif path.is_file():
            path.unlink()
    except OSError as error:
        raise SetupError(f"{option}: cannot write {path}: {error.strerror}") from None


def write_report(result: Result, kind: str, path: Path) -> None:
    """`kind` is json, html or markdown. Only that renderer is loaded."""
    render = getattr(import_module(f"oloproof.reports.{kind}"), f"result_{kind}")
    text = render(redacted(result))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Lone surrogates have no UTF-8.
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise OloproofError(f"{path}: cannot write the report: {error.strerror}") from None


def write_new(path: Path, content: bytes) -> None:
    """For files that people then edit: one that is there, and differs, is never replaced."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        elif path.read_bytes() != content:
            raise SetupError(f"{path} exists, and may hold someone's work; name a new file")
    except OSError as error:
        raise OloproofError(f"{path}: cannot be written: {error.strerror}") from None
