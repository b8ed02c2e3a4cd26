"""`oloproof review` and `oloproof labels`: the commands that gather people's labels."""

from __future__ import annotations

import shlex
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.cli.datasets import installed_formats
from oloproof.engine.threads import LARGE, collecting_rarely
from oloproof.gate.policy import load_policy
from oloproof.labelling import samples, sheets
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import ToLabel, Typed
from oloproof.labelling.settling import FIRST_SAMPLE
from oloproof.labelling.sitting import Sitting, next_commands
from oloproof.model.answers import GOOD_OR_BAD, read_answer
from oloproof.model.errors import SetupError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count
from oloproof.privacy import Masker
from oloproof.reports.files import write_new
from oloproof.reports.wording import printable
from oloproof.store.project import Project, StoredRun

_MOVES = ("skip", "back", "rubric", "quit")
_SIZE = 20
_POLICY = "release.yaml"

_by_option = click.option("--by", required=True, metavar="NAME", help="Who is doing this.")


def _sample_options(command: Callable[..., Any]) -> Callable[..., Any]:
    criterion = click.option(
        "--criterion", help="A judge's criterion, or id. Without it, the labels are good and bad."
    )
    size = click.option(
        "--sample",
        type=int,
        metavar="N",
        help=f"How many: {_SIZE}, or {FIRST_SAMPLE} on a page. More extends the same sample.",
    )
    seed = click.option("--seed", default=0, show_default=True, metavar="N")
    return run_argument(criterion(size(seed(store_option(command)))))


def run_or_log(project: Project, reference: str) -> StoredRun:
    """The run or the bundle that RUN names, or else the conversations in that file or folder."""
    from oloproof.engine.sources import names_run, open_dataset

    path = Path(reference)
    is_path = path.exists() or Path(reference.partition(":")[0]).suffix
    if not reference or not is_path or names_run(reference, Path()):
        return console.find(project, reference)
    cases = open_dataset(reference, Path(), project, plugins=installed_formats())
    for warning in cases.warnings:
        console.warn(warning)
    return samples.log_as_run(path.resolve().name, cases, console.current_masker().patterns)


def _asked(found: StoredRun, criterion: str | None) -> EvaluatorSpec:
    if criterion is not None and not samples.evaluators_of(found.run.suites):
        raise SetupError(
            "no judge has seen these conversations; leave --criterion out to label them good or "
            "bad, or name a run"
        )
    return GOOD_OR_BAD if criterion is None else samples.judge_in(found, criterion)


def _draw(
    project: Project, reference: str, criterion: str | None, sample: int | None, seed: int
) -> tuple[EvaluatorSpec, dict[str, ToLabel]]:
    found = run_or_log(project, reference)
    judge = _asked(found, criterion)
    size = _SIZE if sample is None else sample
    drawn = samples.draw(project, found, judge, size, seed).to_label()
    if len(drawn) < size:
        console.warn(f"the run has only {count(len(drawn), 'distinct transcript')} to label")
    return judge, drawn


def _say_next(
    project: Project, judge: EvaluatorSpec, by: str, reference: str | None = None
) -> None:
    for _, command in next_commands(project, judge, by, reference):
        say(f"next: {command}", "bold")


@click.command()
@_by_option
@click.option("--web", is_flag=True, help="Serve a page on this machine, and label there.")
@click.option("--out", type=PATH, metavar="FILE.html", help="Write that page as a file to send.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The page's port.")
@click.option("--policy", type=PATH, help=f"The rules to settle on the page, if not {_POLICY}.")
@_sample_options
def review(
    *,
    by: str,
    web: bool,
    out: Path | None,
    port: int,
    policy: Path | None,
    project: Project,
    reference: str,
    criterion: str | None,
    sample: int | None,
    seed: int,
) -> None:
    """Label a random sample, blind to any verdict. RUN may also be a log file."""
    by = samples.person(by)
    if not web and out is None:
        _in_terminal(project, by, *_draw(project, reference, criterion, sample, seed))
        return
    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"--out names a page, so {out} must end in .html")
    # A large log is read once and kept, so searching it for cycles would only delay the page.
    click.get_current_context().with_resource(collecting_rarely(LARGE))
    found = run_or_log(project, reference)
    if policy is None and criterion is not None and (project.root / _POLICY).exists():
        policy = project.root / _POLICY
    sitting = Sitting(
        project,
        found,
        _asked(found, criterion),
        reference=reference,
        by=by,
        size=sample,
        seed=seed,
        policy=None if policy is None else load_policy(policy),
    )
    if out is None:
        _serve(sitting, port)
        return
    write_new(out, sitting.page(to_send=True).encode(errors="backslashreplace"))
    size = count(len(sitting.sample.drawn), "conversation")
    say(f"wrote {out} with {size}; send it to {by}, who sends back the file that it downloads")
    say(f"next: {shlex.join(['oloproof', 'labels', 'import', 'FILE.csv', '--by', by])}", "bold")


def _serve(sitting: Sitting, port: int) -> None:
    import webbrowser

    from oloproof.labelling.server import ReviewServer

    server = ReviewServer(sitting, port)
    say(f"{count(len(sitting.sample.drawn), 'conversation')} for {sitting.by} to label, at")
    click.echo(server.address)  # A pattern of `redact:` must not spoil the address.
    say("Each label is saved at once. Stop with Ctrl-C; the same command goes on from there.")
    if sys.stdout.isatty():
        threading.Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
    server.serve()
    say(f"\n{sitting.by} has labelled {len(sitting.labels()):,} of {len(sitting.sample.drawn):,}")
    _say_next(sitting.project, sitting.judge, sitting.by, sitting.reference)


def _in_terminal(
    project: Project, by: str, judge: EvaluatorSpec, drawn: dict[str, ToLabel]
) -> None:
    def unlabelled() -> list[ToLabel]:
        given = GivenLabels(project)
        done = {x.item for x in given.of(judge) if x.by == by}
        done |= {x.item for x in given.listed if (x.by, x.judge) == (by, judge)}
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
        label, move = _ask(judge, item)
        if label is not None:
            samples.store_labels(project, [label], by, replace=True)
        if move == "quit":
            break
        position = max(0, position - 1) if move == "back" else position + 1
    left = len(unlabelled())
    rest = f"; the same command goes on with the other {left:,}" if left else ""
    say(f"\n{by} has labelled {len(drawn) - left:,} of {len(drawn):,}{rest}")
    _say_next(project, judge, by)


def _show_rubric(judge: EvaluatorSpec, item: ToLabel) -> None:
    say(f"The rubric of {judge.criterion}" if judge.is_judge else "Good or bad?", "bold")
    say(item.rubric)
    if item.context:
        say("Background", "bold")
        say(item.context)
    say("A note may follow the label, after a colon.")


def _ask(judge: EvaluatorSpec, item: ToLabel) -> tuple[Typed | None, str | None]:
    """An answer, or else a move. Where a label is also a move's name, `/quit` is the move."""
    what = "Your label" if item.turn is None else f"Your label for turn {item.turn}"
    prompt = printable(f"\n{what}: {item.choices} (or {', '.join(_MOVES)})")
    while True:
        try:
            typed = click.prompt(prompt).strip()
        except click.Abort:
            return None, "quit"
        for label, note in (typed, ""), typed.partition(":")[::2]:
            if not typed.startswith("/") and read_answer(judge, label) is not None:
                return Typed("review", item.label_id, label, note or None), None
        move = next((m for m in _MOVES if typed.lower().lstrip("/") in (m, m[0])), None)
        if move == "rubric":
            _show_rubric(judge, item)
        elif move is not None:
            return None, move
        else:
            say(f"That is no label; type {item.choices}.", "yellow")


@click.group()
def labels() -> None:
    """List labels, or give them in a spreadsheet."""


@labels.command("export")
@click.option("--out", "--output", type=PATH, required=True, help="The new CSV file.")
@_sample_options
def export_labels(out: Path, project: Project, **drawing: Any) -> None:
    """Write a random sample as CSV, with no verdicts and an empty label column."""
    _, drawn = _draw(project, **drawing)
    write_new(out, sheets.write_sheet(drawn.values()))
    allowed = next(iter(drawn.values())).choices
    say(f"wrote {count(len(drawn), 'row')} to {out}; fill in the label column: {allowed}")
    say(f"next: oloproof labels import {shlex.quote(str(out))} --by NAME", "bold")


@labels.command("import")
@click.argument("path", metavar="FILE", type=PATH)
@_by_option
@click.option("--replace", is_flag=True, help="Withdraw this person's earlier, different labels.")
@click.option(
    "--run",
    "reference",
    metavar="RUN",
    default="latest",
    help="The run or the log whose cases a file without label_id calls good or bad.",
)
@store_option
def import_labels(path: Path, by: str, replace: bool, reference: str, project: Project) -> None:
    """Store the labels and notes in a file, all or none. Blank labels are passed over."""

    def open_run() -> StoredRun:
        if reference == "latest" and not project.runs():
            raise SetupError(f"{path} names cases, and there is no run yet; add --run LOG_FILE")
        return run_or_log(project, reference)

    filled = sheets.read_sheet(path, project, open_run)
    given = samples.store_labels(project, filled.labels, by, replace=replace)
    say(f"{count(given.new, 'new label')}, {given.known:,} already stored, {filled.blank} blank")
    if filled.unlabelled_notes:
        console.warn(f"not stored for want of a label: {count(filled.unlabelled_notes, 'note')}")
    if given.changed and not replace:
        console.warn(
            f"{by} labelled {given.changed:,} of these differently before. Conflicts count against "
            "the judge; if the earlier labels were slips, import again with --replace"
        )
    for judge in given.judges:
        _say_next(project, judge, by)


@labels.command("list")
@click.option("--criterion", help="Only the labels on this criterion.")
@json_option
@store_option
def list_labels(criterion: str | None, as_json: bool, project: Project) -> None:
    """List the labels that were given in this checkout, with their notes, oldest first."""
    given = GivenLabels(project)
    masker = Masker([*console.current_masker().patterns, *given.patterns()])
    rows = [
        {
            "case_id": masker.id(label.case_id),
            "criterion": label.judge.criterion or None,
            "label": label.answer,
            "by": label.by,
            "note_turn": label.note_turn,
            "note": masker.text(label.note),
            "where": masker.text(label.place),
        }
        for label in given.listed
        if criterion in (None, label.judge.criterion)
    ]
    if as_json:
        say_json(rows)
    elif rows:
        shown = [name for name in rows[0] if name != "where" and any(row[name] for row in rows)]
        console.say_table(shown, ([str(row[name] or "") for name in shown] for row in rows))
    else:
        say("there are no such labels yet; give some with: oloproof review RUN --web --by NAME")
