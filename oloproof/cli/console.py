"""What the commands share: their options, and their ways to print."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from oloproof.reports.terminal import Line
from oloproof.reports.wording import printable
from oloproof.store.project import Project, StoredRun

PATH = click.Path(path_type=Path)

run_argument = click.argument("reference", metavar="RUN")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
store_option = click.option(
    "--store",
    "project",
    metavar="DIR",
    callback=lambda _, __, store: Project.find(store),
    help="The store's folder, if not .oloproof in the project's root.",
)


def find(project: Project, reference: str) -> StoredRun:
    """The run, with a word on standard error where `latest` passed over another."""
    found = project.resolve(reference)
    for note in found.notes:
        warn(note)
    return found


def warn(text: str) -> None:
    click.secho(f"warning: {printable(text)}", err=True, fg="yellow")


def say(text: str = "", style: str | None = None) -> None:
    click.secho(
        printable(text), bold=style == "bold" or None, fg=None if style == "bold" else style
    )


def say_lines(lines: Iterable[Line]) -> None:
    for text, style in lines:
        say(text.replace("\n", "\\n"), style)


def say_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """No cell is wrapped or cut, so that ids can be copied and lines searched."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(" ".join(printable(cell).split())) for cell in row))
    Console(width=10_000).print(table)
