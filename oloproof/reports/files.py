"""Write reports and exports to files."""

from __future__ import annotations

import json
from pathlib import Path

from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.result import Result

_NEVER_REPORTS = (
    *(".py", ".ini", ".cfg", ".toml", ".yaml", ".yml"),
    *(".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".sqlite"),
)
"""The endings of code, settings, datasets and the store."""


def _is_no_report(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in _NEVER_REPORTS:
        return True
    if path.name == "run.json" and path.with_name("cases.jsonl").exists():
        return True
    return path.suffix.lower() == ".json" and path.is_file() and _is_input(path)


def _is_input(path: Path) -> bool:
    """Whether a JSON file is a list of rows, a policy or a validation record."""
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    if not isinstance(data, dict):
        return isinstance(data, list) and bool(data)
    if "schema" in data:
        return str(data["schema"]).startswith("oloproof.validation/")
    return "rules" in data


def clear_report(path: Path, option: str) -> None:
    """So that a command which stops early cannot leave the last one's green report in place."""
    try:
        if _is_no_report(path):
            raise SetupError(f"{option} would overwrite {path}; name a file for the report")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and path.is_file():
            path.write_text("")
        elif path.is_file():
            path.unlink()
    except OSError as error:
        raise SetupError(f"{option}: cannot write {path}: {error.strerror}") from None


def write_report(result: Result, kind: str, path: Path) -> None:
    """`kind` is json, html or markdown."""
    write_rendered(path, _render(result, kind))


def _render(result: Result, kind: str) -> str:
    """Only the renderer that is needed is loaded. Each one redacts the result."""
    if kind == "html":
        from oloproof.reports.html import result_html

        return result_html(result)
    if kind == "markdown":
        from oloproof.reports.markdown import result_markdown

        return result_markdown(result)
    from oloproof.reports.json import result_json

    return result_json(result)


def write_rendered(path: Path, text: str) -> None:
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
