"""`oloproof review` and `oloproof labels`: the commands that gather people's labels."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from oloproof.cli import console
from oloproof.cli.console import PATH, run_argument, say, store_option
from oloproof.files.tables import read_table
from oloproof.files.text import read_text
from oloproof.labelling import samples, validating
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import ToLabel
from oloproof.model.answers import read_answer
from oloproof.model.errors import DatasetError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count
from oloproof.reports.files import write_new
from oloproof.reports.tables import sheet
from oloproof.reports.wording import judge_id, printable
from oloproof.store.project import Project

_LARGEST_SHEET = 200_000_000  # bytes
_MOVES = ("skip", "back", "rubric", "quit")

_by_option = click.option("--by", required=True, metavar="NAME", help="Who is doing this.")


def _sample_options(command: Callable[..., Any]) -> Callable[..., Any]:
    criterion = click.option("--criterion", required=True, help="The judge's criterion, or id.")
    size = click.option(
        "--sample", default=20, show_default=True, metavar="N", help="More extends the same sample."
    )
    seed = click.option("--seed", default=0, show_default=True, metavar="N")
    return run_argument(criterion(size(seed(store_option(command)))))


def _draw(
    project: Project, reference: str, criterion: str, sample: int, seed: int
) -> tuple[EvaluatorSpec, dict[str, ToLabel]]:
    found = console.find(project, reference)
    judge = samples.judge_in(found, criterion)
    drawn = samples.draw(project, found, judge, sample, seed)
    if len(drawn) < sample:
        console.warn(f"the run has only {count(len(drawn), 'distinct transcript')} to label")
    return judge, drawn


def _next_validate(project: Project, judge: EvaluatorSpec, by: str) -> None:
    known = validating.known_evaluators(GivenLabels(project))
    newest = samples.choose_judge(known, judge.criterion, "")[0]
    name = judge.criterion if newest == judge else judge_id(judge)
    say(f"next: {shlex.join(['oloproof', 'evaluators', 'validate', name, '--by', by])}", "bold")


@click.command()
@_by_option
@_sample_options
def review(by: str, project: Project, **drawing: Any) -> None:
    """Label a random sample in the terminal, blind to the judge's verdicts."""
    by = samples.person(by)
    judge, drawn = _draw(project, **drawing)

    def unlabelled() -> list[ToLabel]:
        done = {x.item for x in GivenLabels(project).of(judge) if x.by == by}
        return [entry for item, entry in drawn.items() if item not in done]

    queue = unlabelled()
    position = 0
    if queue:
        _show_rubric(judge, queue[0])
    while position < len(queue):
        item = queue[position]
        number = len(drawn) - len(queue) + position + 1
        console.say_lines([("", None), (f"=== {number} of {len(drawn)}: {item.case.id}", "bold")])
        say(item.transcript)
        answer, move = _ask(judge, item)
        if answer is not None:
            samples.store_labels(project, [("review", item.label_id, answer)], by, replace=True)
        if move == "quit":
            break
        position = max(0, position - 1) if move == "back" else position + 1
    left = len(unlabelled())
    rest = f"; the same command goes on with the other {left:,}" if left else ""
    say(f"\n{by} has labelled {len(drawn) - left:,} of {len(drawn):,}{rest}")
    _next_validate(project, judge, by)


def _show_rubric(judge: EvaluatorSpec, item: ToLabel) -> None:
    say(f"The rubric of {judge.criterion}", "bold")
    say(item.rubric)


def _ask(judge: EvaluatorSpec, item: ToLabel) -> tuple[str | None, str | None]:
    """An answer, or else a move. Where a label is also a move's name, `/quit` is the move."""
    what = "Your label" if item.turn is None else f"Your label for turn {item.turn}"
    prompt = printable(f"\n{what}: {item.choices} (or {', '.join(_MOVES)})")
    while True:
        try:
            typed = click.prompt(prompt).strip()
        except click.Abort:
            return None, "quit"
        if not typed.startswith("/") and (answer := read_answer(judge, typed)) is not None:
            return answer, None
        move = next((m for m in _MOVES if typed.lower().lstrip("/") in (m, m[0])), None)
        if move == "rubric":
            _show_rubric(judge, item)
        elif move is not None:
            return None, move
        else:
            say(f"That is no label; type {item.choices}.", "yellow")


@click.group()
def labels() -> None:
    """Label a random sample in a spreadsheet."""


@labels.command("export")
@click.option("--out", "--output", type=PATH, required=True, help="The new CSV file.")
@_sample_options
def export_labels(out: Path, project: Project, **drawing: Any) -> None:
    """Write a random sample as CSV, with no verdicts and an empty label column."""
    _, drawn = _draw(project, **drawing)
    rows = [
        {
            "label_id": item.label_id,
            "case_id": item.case.id,
            **({"turn": str(item.turn)} if item.turn else {}),
            "rubric": item.rubric,
            "transcript": item.transcript,
            "choices": item.choices,
            "label": "",
        }
        for item in drawn.values()
    ]
    write_new(out, sheet(rows))
    say(f"wrote {count(len(rows), 'row')} to {out}; fill in the label column: {rows[0]['choices']}")
    say(f"next: oloproof labels import {shlex.quote(str(out))} --by NAME", "bold")


@labels.command("import")
@click.argument("path", metavar="FILE", type=PATH)
@_by_option
@click.option("--replace", is_flag=True, help="Withdraw this person's earlier, different labels.")
@store_option
def import_labels(path: Path, by: str, replace: bool, project: Project) -> None:
    """Store the labels in an exported file, all or none. Blank ones are passed over."""
    text = read_text(path, DatasetError, _LARGEST_SHEET)
    table = list(read_table(text, str(path), ("label_id", "label")))
    rows = [(f"{path}:{n}", row["label_id"], row["label"]) for n, row in table if row["label"]]
    if not rows:
        raise DatasetError(f"{path}: its label column is empty; fill it in and save the file")
    given = samples.store_labels(project, rows, by, replace=replace)
    known = len({label_id.casefold() for _, label_id, _ in rows}) - given.new
    say(
        f"{count(given.new, 'new label')}, {known:,} already stored, {len(table) - len(rows)} blank"
    )
    if given.changed and not replace:
        console.warn(
            f"{by} labelled {given.changed:,} of these differently before. Conflicts count against "
            "the judge; if the earlier labels were slips, import again with --replace"
        )
    for judge in given.judges:
        _next_validate(project, judge, by)
