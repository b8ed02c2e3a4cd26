"""Write reports and exports to files, without ever losing a file that is not ours."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
import uuid
from collections.abc import Mapping
from pathlib import Path

from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.result import Result

_RENDERERS = {
    "html": "oloproof.reports.html:result_html",
    "json": "oloproof.reports.json:result_json",
    "markdown": "oloproof.reports.markdown:result_markdown",
}
_OUR_REPORT = re.compile(
    r"""
    \{\s*"schema":\s*"oloproof\.result/                                       # JSON
    | \#\#\ (?:\S+\ )?oloproof(?:\ gate)?:\ .*\n<sub>[^\n]*</sub>\s*\Z        # Markdown
    | <!doctype\ html>.{0,600}<title>\w+\ ·\ oloproof                         # HTML
    """,
    re.VERBOSE | re.DOTALL,
)
"""How the reports of every release begin. Markdown to which text was added is no longer ours."""
_ENOUGH = 100_000
"""Bytes. This holds a whole Markdown report."""

_NEVER_REPORTS = (
    *(".py", ".ini", ".cfg", ".toml", ".yaml", ".yml"),
    *(".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".sqlite"),
)
"""The endings of code, settings and data. Such a file matters even when it is empty."""


def _refuse_unless_ours(path: Path, writer: str) -> None:
    """An empty file may be replaced, since CI systems hand over a job's summary as one."""
    start = ""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_ENOUGH).decode(errors="replace")
    is_other = start and not _OUR_REPORT.match(start)
    if is_other or path.is_dir() or path.suffix.lower() in _NEVER_REPORTS:
        raise SetupError(
            f"{writer} would overwrite {path}, which is not one of our reports; name a new .html, "
            ".md or .json file, or delete that one yourself"
        )


def clear_reports(paths: Mapping[str, Path]) -> None:
    """Remove each option's last report, so that a command which stops early leaves no green one.

    A path that is refused does not keep the other reports in place.
    """
    refusals = []
    for option, path in paths.items():
        try:
            _refuse_unless_ours(path, option)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and path.stat().st_size:
                path.resolve().unlink()  # A link stays, and the new report is written through it.
        except SetupError as error:
            refusals.append(error)
        except OSError as error:
            refusals.append(SetupError(f"{option}: cannot write {path}: {error.strerror}"))
    if refusals:
        raise refusals[0]
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise SetupError(f"{' and '.join(paths)} must each name a file of their own")


def write_report(result: Result, kind: str, path: Path) -> None:
    """`kind` is json, html or markdown. Only its renderer is loaded, which redacts the result."""
    render = pkgutil.resolve_name(_RENDERERS[kind])
    write_rendered(path, render(result))


def write_rendered(path: Path, text: str) -> None:
    try:
        _refuse_unless_ours(path, "the report")
    except OSError as error:
        raise OloproofError(f"{path}: cannot be read: {error.strerror}") from None
    write_whole(path, text.encode(errors="backslashreplace"))  # Lone surrogates have no UTF-8.


def write_new(path: Path, content: bytes) -> None:
    """For files that people then edit: one that is there, and differs, is never replaced."""
    if not path.exists():
        write_whole(path, content)
    elif path.read_bytes() != content:
        raise SetupError(f"{path} exists, and may hold someone's work; name a new file")


def write_whole(path: Path, content: bytes) -> None:
    """Write a draft and rename it, so that a full disk or a kill leaves no half of a file."""
    target = path.resolve()
    draft = target.with_name(f".oloproof-{uuid.uuid4().hex[:8]}.part")
    try:
        if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout.
            path.write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        os.replace(draft, target)
    except OSError as error:
        raise OloproofError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
