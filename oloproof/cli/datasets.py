"""`oloproof dataset`: what a file holds, before anything is run on it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, say, say_json, say_lines, store_option, warn
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.secrets import map_text
from oloproof.model.words import count
from oloproof.privacy import Masker
from oloproof.reports.files import write_new
from oloproof.store.project import Project

if TYPE_CHECKING:
    from oloproof.datasets import Dataset

_SHOWN = 20


def _turns(case: Case) -> int:
    """A case that is no conversation is one exchange."""
    recorded = case.recording and case.recording.conversation
    return len(case.script or (recorded.turns if recorded else ())) or 1


def _census(found: Dataset) -> dict[str, Any]:
    cases = {case.id: case for case in found}.values()
    recordings = [case.recording for case in found if case.recording]
    return {
        "formats": found.formats,
        "conversations": len(found),
        "cases": len(cases),
        "turns": sum(map(_turns, found)),
        "clusters": len({case.group_id or (case.id,) for case in cases}),
        "duplicates": len(cases) - len({digest(case.input) for case in cases}),
        "recorded": len(recordings),
        "incomplete": sum(
            bool(r.error or (r.conversation and r.conversation.truncated)) for r in recordings
        ),
        "tool_calls": sum(
            len(t.tool_calls) for r in recordings if r.conversation for t in r.conversation.turns
        ),
        "left_out": [attrs.asdict(row) for row in found.left_out],
        "passed_over": [attrs.asdict(entry) for entry in found.passed_over],
        "warnings": found.warnings,
    }


def _rows_masker(project: Project, source: str | list[str]) -> Masker:
    """What masks the cases of a stored run. The user's own files are converted as they are."""
    from oloproof.engine.sources import names_run

    if isinstance(source, str) and names_run(source, Path()):
        return Masker(console.resolve(project, source).run.info.redact)
    return Masker(())


@click.command()
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option("--session", "sessions", metavar="ID", multiple=True, help="Keep only these.")
@click.option(
    "--on-unknown",
    type=click.Choice(["refuse", "skip"]),
    default="refuse",
    help="What to do with a conversation that has a role, part or key of unknown meaning.",
)
@click.option("--output", type=PATH, help="Write the cases to a new file, as native JSONL.")
@json_option
@store_option
def dataset(
    sources: tuple[str, ...],
    sessions: tuple[str, ...],
    on_unknown: str,
    output: Path | None,
    as_json: bool,
    project: Project,
) -> None:
    """Say what is recognised in files, a folder or a run, and convert it."""
    from oloproof.datasets import write_row
    from oloproof.engine.sources import open_dataset

    source = sources[0] if len(sources) == 1 else list(sources)
    found = open_dataset(source, Path(), project, sessions=sessions or None, on_unknown=on_unknown)
    masker = _rows_masker(project, source)
    if output is not None:
        rows = (write_row(masker.record(case)) for case in found)
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_new(output, text.encode(errors="backslashreplace"))
    census = _census(found)
    if as_json:
        shown = console.current_privacy().masked
        say_json({key: map_text(value, shown) for key, value in census.items()})
        return
    say(f"format: {', '.join(found.formats)}")
    repeated = "" if census["cases"] == len(found) else f" ({count(census['cases'], 'case')})"
    sizes = (count(census[f"{noun}s"], noun) for noun in ("turn", "cluster", "duplicate"))
    say(f"{count(len(found), 'conversation')}{repeated}, {', '.join(sizes)}")
    if census["recorded"]:
        say(
            f"{census['recorded']:,} with recorded answers ({census['incomplete']:,} incomplete, "
            f"{count(census['tool_calls'], 'tool call')}): score them with recorded=True"
        )
    first = f", first {_SHOWN}" if len(found.left_out) > _SHOWN else ""
    say(f"{count(len(found.left_out), 'row')} left out{first}")
    say_lines((f"  {row}", None) for row in found.left_out[:_SHOWN])
    if found.passed_over:
        say(f"{len(found.passed_over):,} passed over")
        say_lines((f"  {entry}", None) for entry in found.passed_over)
    for warning in attrs.evolve(found, left_out=(), passed_over=()).warnings:
        warn(warning)
    if output is not None:
        say(f"wrote {output}")
