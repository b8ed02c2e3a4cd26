"""`oloproof dataset`: what a file holds, before anything is run on it."""

from __future__ import annotations

import json
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, say, say_json, say_lines, store_option
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation
from oloproof.model.errors import SetupError, describe
from oloproof.model.words import count
from oloproof.privacy import Masker
from oloproof.reports.files import write_new
from oloproof.store.project import Project

if TYPE_CHECKING:
    from oloproof.datasets import Dataset, DatasetFormat

_SHOWN = 20


def _turns(case: Case) -> int:
    """How many turns a case has. One that is no conversation counts as one."""
    recorded = case.recording and case.recording.conversation
    return len(case.script or (recorded.turns if recorded else ())) or 1


def _shows_calls(said: Conversation) -> bool:
    """Whether a check that a tool was not called can pass on this recording."""
    if any(turn.unseen_calls for turn in said.turns):
        return False
    return said.calls_reported or not said.turns


def _census(found: Dataset) -> dict[str, Any]:
    """What `--json` prints."""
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
        "calls_unknown": sum(
            not _shows_calls(r.conversation) for r in recordings if r.conversation
        ),
        "with_reference": sum(case.expected is not None for case in found),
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


def installed_formats() -> Iterator[DatasetFormat]:
    """The formats of installed plugins. Only those that build on this package are imported."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="pytest11"):
        about = [entry.value, *((entry.dist and entry.dist.requires) or ())]
        if "oloproof" in str(about) and not entry.value.startswith("pytest_oloproof."):
            try:
                yield from getattr(entry.load(), "pytest_oloproof_dataset_formats", list)()
            except Exception as error:
                raise SetupError(f'the plugin "{entry.name}" failed: {describe(error)}') from None


def _imported(name: str) -> Any:
    """The format that `MODULE:OBJECT` names, from the working directory or an installed package."""
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise SetupError(f"--format {name} cannot be loaded: {describe(error)}") from None
    finally:
        sys.path.remove(str(Path.cwd()))


@click.command()
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option("--session", "sessions", metavar="ID", multiple=True, help="Keep only these.")
@click.option(
    "--format",
    "format_name",
    metavar="NAME",
    help="Read every row in this format: a format's name, or MODULE:OBJECT for one of your own.",
)
@click.option(
    "--on-unknown",
    type=click.Choice(["refuse", "skip"]),
    default="refuse",
    help="What to do with a conversation that cannot be understood.",
)
@click.option("--output", type=PATH, help="Write the cases to a new file, as native JSONL.")
@json_option
@store_option
def dataset(
    sources: tuple[str, ...],
    sessions: tuple[str, ...],
    format_name: str | None,
    on_unknown: str,
    output: Path | None,
    as_json: bool,
    project: Project,
) -> None:
    """Say what is recognised in files, a folder or a run, and convert it."""
    from oloproof.datasets import write_row
    from oloproof.engine.sources import open_dataset

    source = sources[0] if len(sources) == 1 else list(sources)
    found = open_dataset(
        source,
        Path(),
        project,
        format=_imported(format_name) if format_name and ":" in format_name else format_name,
        plugins=installed_formats(),
        sessions=sessions or None,
        on_unknown=on_unknown,
    )
    masker = _rows_masker(project, source)
    if output is not None:
        rows = (write_row(masker.record(case)) for case in found)
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_new(output, text.encode(errors="backslashreplace"))
    census = _census(found)
    if as_json:
        masker = console.current_masker()
        say_json({key: masker.data(value) for key, value in census.items()})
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
    if census["calls_unknown"]:
        say(f"{census['calls_unknown']:,} with no record of whether tools were called")
    say(f"{census['with_reference']:,} with a reference (expected)")
    first = f", first {_SHOWN}" if len(found.left_out) > _SHOWN else ""
    say(f"{count(len(found.left_out), 'row')} left out{first}")
    say_lines((f"  {row}", None) for row in found.left_out[:_SHOWN])
    if found.passed_over:
        say(f"{len(found.passed_over):,} passed over")
        say_lines((f"  {entry}", None) for entry in found.passed_over)
    if output is not None:
        say(f"wrote {output}")
