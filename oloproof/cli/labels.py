"""`oloproof review`, `labels` and `evaluators`: from people's labels to a validated judge."""

from __future__ import annotations

import shlex
import sys
import threading
import webbrowser
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.cli.datasets import installed_formats
from oloproof.engine.interpreter import collecting_rarely
from oloproof.evaluators.judges.base import read_context
from oloproof.gate.policy import Policy, load_policy
from oloproof.labelling import samples, validating
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import ToLabel, Typed
from oloproof.labelling.server import ReviewServer
from oloproof.labelling.sitting import FIRST_SAMPLE, Sitting, next_commands
from oloproof.model.errors import SetupError
from oloproof.model.spec import EvaluatorSpec, read_answer
from oloproof.model.words import count
from oloproof.reports.agreement import agreement_lines, draft_lines
from oloproof.reports.files import write_new
from oloproof.reports.wording import judge_id, printable, rate
from oloproof.store.project import Project, StoredRun

_MOVES = ("skip", "back", "rubric", "quit")
_SIZE = 20
_POLICY = "release.yaml"

_by_option = click.option("--by", required=True, metavar="NAME", help="The person's name.")
_policy_option = click.option("--policy", type=PATH, help="Take what valid means from this policy.")


def _sample_options(command: Callable[..., Any]) -> Callable[..., Any]:
    criterion = click.option(
        "--criterion",
        metavar="NAME",
        help="Label by this judge's rubric. Without it, the labels are good and bad.",
    )
    size = click.option(
        "--sample",
        type=int,
        metavar="N",
        help=f"How many: {_SIZE}, or {FIRST_SAMPLE} on a page. More extends the same sample.",
    )
    seed = click.option("--seed", default=0, metavar="N", help="Another seed draws another sample.")
    return run_argument(criterion(size(seed(store_option(command)))))


def run_or_log(project: Project, reference: str) -> StoredRun:
    """The run or the bundle that RUN names, or else the conversations in that file or folder."""
    from oloproof.engine.sources import names_run, open_dataset

    path = Path(reference)
    is_path = path.exists() or Path(reference.partition(":")[0]).suffix
    if not reference or not is_path or names_run(reference, Path()):
        return console.find(project, reference)
    cases = open_dataset(reference, Path(), project, plugins=installed_formats())
    console.warn(*cases.warnings)
    return samples.log_as_run(path.resolve().name, cases, console.current_masker().patterns)


def _warn_if_fewer(drawn: Sized, size: int) -> None:
    if len(drawn) < size:
        console.warn(f"the run has only {count(len(drawn), 'distinct transcript')} to label")


def _say_rows(rows: list[dict[str, Any]], as_json: bool, if_none: str) -> None:
    if as_json:
        say_json(rows)
    elif rows:
        cells = (["" if cell is None else str(cell) for cell in row.values()] for row in rows)
        console.say_table(list(rows[0]), cells)
    else:
        say(if_none)


def _say_next(project: Project, judge: EvaluatorSpec, by: str, reference: str) -> None:
    for _, command in next_commands(project, judge, by, reference):
        say(f"next: {command}", "bold")


@click.command()
@_by_option
@click.option("--web", is_flag=True, help="Label on a page that is served on this machine.")
@click.option("--out", type=PATH, metavar="FILE.html", help="Write that page as a file to send.")
@click.option(
    "--policy", type=PATH, help=f"The rules that the page is to settle, if not {_POLICY}."
)
@_sample_options
def review(
    *,
    by: str,
    web: bool,
    out: Path | None,
    policy: Path | None,
    project: Project,
    reference: str,
    criterion: str | None,
    sample: int | None,
    seed: int,
) -> None:
    """Read and label a random sample of a run or a log file.

    No verdict is shown. Without --web or --out, the labels are asked for in the terminal.
    """
    on_a_page = web or out is not None
    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"--out names a page, so {out} must end in .html")
    if web and policy is None and criterion is not None and (project.root / _POLICY).exists():
        policy = project.root / _POLICY
    # A large log is read once and kept, so searching it for cycles would only delay the page.
    click.get_current_context().with_resource(collecting_rarely())
    found = run_or_log(project, reference)
    judge = samples.judge_in(found, criterion)
    size = _SIZE if sample is None and not on_a_page else sample
    rules = Policy() if policy is None else load_policy(policy)
    sitting = Sitting(project, found, judge, by, reference, size, seed, rules)
    _warn_if_fewer(sitting.sample.drawn, size or 0)
    if on_a_page:
        sitting.resume()
    if out is not None:
        _write_page(sitting, out)
        return
    if web:
        _serve(sitting)
    else:
        _in_terminal(sitting)
    done = len(sitting.labels())
    left = len(sitting.sample.drawn) - done
    rest = f"; the same command goes on with the other {left:,}" if left else ""
    say(f"\n{sitting.by} has labelled {done:,} of {done + left:,}{rest}")
    _say_next(project, judge, sitting.by, reference)


def _write_page(sitting: Sitting, out: Path) -> None:
    write_new(out, sitting.page(to_send=True))
    size = count(len(sitting.sample.drawn), "conversation")
    say(f"wrote {out} with {size}; send it to {sitting.by}, who sends back the file that it saves")
    # Each download has the person's last word, so a label that they changed is no conflict.
    say(f"next: oloproof labels import FILE.csv --by {shlex.quote(sitting.by)} --replace", "bold")


def _serve(sitting: Sitting) -> None:
    server = ReviewServer(sitting)
    say(f"{count(len(sitting.sample.drawn), 'conversation')} for {sitting.by} to label, at")
    click.echo(server.address)  # A pattern of `redact:` must not spoil the address.
    say("Each label is saved at once. Stop with Ctrl-C; the same command goes on from there.")
    if sys.stdout.isatty():
        threading.Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
    server.serve()


def _in_terminal(sitting: Sitting) -> None:
    drawn = sitting.sample.to_label()
    done = sitting.labels()
    queue = [item for item in drawn if item.label_id not in done]
    position = 0
    if queue:
        _show_rubric(sitting.judge, queue[0])
        say("To label on a page instead, add --web to this command.")
    while position < len(queue):
        item = queue[position]
        number = len(done) + position + 1
        console.say_lines([("", None), (f"=== {number} of {len(drawn)}: {item.case.id}", "bold")])
        say(item.transcript)
        move = _ask(sitting, item)
        if move == "quit":
            break
        position = max(0, position - 1) if move == "back" else position + 1


def _show_rubric(judge: EvaluatorSpec, item: ToLabel) -> None:
    say(f"The rubric of {judge.criterion}" if judge.is_judge else "Good or bad?", "bold")
    say(item.rubric)
    if item.context:
        say("Background", "bold")
        say(item.context)
    say("A note may follow the label, after a colon.")


def _ask(sitting: Sitting, item: ToLabel) -> str | None:
    """Save a label, or return a move. Where a label is also a move's name, `/quit` is the move."""
    what = "Your label" if item.turn is None else f"Your label for turn {item.turn}"
    prompt = printable(f"\n{what}: {item.choices} (or {', '.join(_MOVES)})")
    while True:
        try:
            typed = click.prompt(prompt).strip()
        except click.Abort:
            return "quit"
        for label, note in (typed, ""), typed.partition(":")[::2]:
            if not typed.startswith("/") and read_answer(sitting.judge, label) is not None:
                sitting.save(Typed("review", item.label_id, label, note or None))
                return None
        move = next((m for m in _MOVES if typed.lower().lstrip("/") in (m, m[0])), None)
        if move == "rubric":
            _show_rubric(sitting.judge, item)
        elif move is not None:
            return move
        else:
            say(f"That is no label; type {item.choices}.", "yellow")


@click.group()
def labels() -> None:
    """List people's labels, or gather them in a spreadsheet."""


@labels.command("export")
@click.option("--out", "--output", type=PATH, required=True, help="The new CSV file.")
@_sample_options
def export_labels(
    out: Path,
    project: Project,
    reference: str,
    criterion: str | None,
    sample: int | None,
    seed: int,
) -> None:
    """Write a random sample as CSV, to label.

    It has no verdicts. RUN may also be a log file.
    """
    found = run_or_log(project, reference)
    size = _SIZE if sample is None else sample
    drawn = samples.draw(project, found, samples.judge_in(found, criterion), size, seed).to_label()
    _warn_if_fewer(drawn, size)
    write_new(out, samples.write_sheet(drawn))
    say(f"wrote {count(len(drawn), 'row')} to {out}; fill in the label column: {drawn[0].choices}")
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
    help="The run or log file that the case_id column refers to. By default, the latest run.",
)
@store_option
def import_labels(path: Path, by: str, replace: bool, reference: str, project: Project) -> None:
    """Store the labels and notes in a CSV file, all or none.

    Its columns are label_id, label and, if you like, note. With case_id in place of label_id, the
    labels are good and bad. Blank labels are passed over.
    """
    rows, by_case = samples.read_sheet(path)
    filled = [row for row in rows if row.label]
    if by_case:
        if reference == "latest" and not project.runs():
            raise SetupError(f"{path} names cases, and there is no run yet; add --run LOG_FILE")
        filled = samples.with_label_ids(filled, project, run_or_log(project, reference))
    given = samples.store_labels(project, filled, by, replace=replace)
    blank = len(rows) - len(filled)
    say(f"{count(given.new, 'new label')}, {given.known:,} already stored, {blank} blank")
    if notes := sum(bool(row.note) for row in rows if not row.label):
        console.warn(f"not stored for want of a label: {count(notes, 'note')}")
    if given.changed and not replace:
        console.warn(
            f"{by} labelled {given.changed:,} of these differently before. Conflicts count against "
            "the judge; if the earlier labels were slips, import again with --replace"
        )
    for judge in given.judges:
        _say_next(project, judge, by, reference if by_case else "RUN_OR_LOG")


@labels.command("list")
@json_option
@store_option
def list_labels(as_json: bool, project: Project) -> None:
    """List this checkout's labels and notes, oldest first."""
    given = GivenLabels(project)
    masker = given.masker()
    # A judge keeps its fingerprint when it is renamed, and the newest name is the one to show.
    names = {x: spec.criterion for spec in reversed(given.evaluators) for x in spec.fingerprints}
    rows = [
        {
            "case_id": masker.id(label.case_id),
            "criterion": names.get(label.judge.fingerprint),
            "label": label.answer,
            "by": label.by,
            "note_turn": label.note_turn,
            "note": masker.text(label.note),
            "where": masker.text(label.place) if as_json else None,
        }
        for label in given.listed
    ]
    nothing = "there are no labels yet; give some with: oloproof review RUN --web --by NAME"
    _say_rows(rows, as_json, nothing)


@click.group()
def evaluators() -> None:
    """List evaluators, draft a judge's rubric, and validate judges against people's labels."""


@evaluators.command("list")
@_policy_option
@json_option
@store_option
def list_evaluators(policy: Path | None, as_json: bool, project: Project) -> None:
    """List each version of each evaluator, newest first."""
    levels = Policy() if policy is None else load_policy(policy)
    rows = []
    given = GivenLabels(project)
    show = attrs.asdict if as_json else rate
    for spec in given.evaluators:
        n_labels, trust, status = validating.standing(given, spec, levels)
        row: dict[str, Any] = {
            "id": judge_id(spec),
            "criterion": spec.criterion,
            "type": spec.type_name,
            "scope": spec.scope,
            "labels": n_labels,
        }
        for name in ("agreement", "pass_rate", "fail_rate"):
            row[name] = show(found) if (found := getattr(trust, name, None)) else None
        rows.append({**row, "status": status})
    _say_rows(rows, as_json, f"there is no run in {project.store} yet; run pytest first")


@evaluators.command()
@click.argument("judge", metavar="ID_OR_CRITERION")
@_by_option
@click.option(
    "--keep", is_flag=True, help="Also write the labelled transcripts, to measure later versions."
)
@_policy_option
@json_option
@store_option
def validate(
    judge: str, by: str, keep: bool, policy: Path | None, as_json: bool, project: Project
) -> int:
    """Measure a judge against people's labels.

    It writes a record to commit, and exits 0 if the judge is valid and 3 if not.
    """
    found = validating.validate_judge(judge, by=by, keep=keep, policy=policy, store=project.store)
    if as_json:
        audited = validating.n_audited(project, found.judge)
        say_json({**attrs.asdict(found), "n_labels": found.n_labels, "audited": audited})
    else:
        console.say_lines(agreement_lines(found))
    return 0 if found.valid else validating.NoLabels.exit_code


@evaluators.command()
@click.argument("criterion")
@console.model_options(required=True, purpose="The model that writes the rubric, and judges by it.")
@click.option(
    "--out",
    "--output",
    type=PATH,
    required=True,
    metavar="FILE",
    help="The rubric's file. If it exists, it is improved, and a copy is kept.",
)
@click.option("--context", type=PATH, metavar="FILE", help="Such as the assistant's policy.")
@click.option("--by", default="draft", metavar="NAME", help="The name on the validation record.")
@json_option
@store_option
def draft(
    criterion: str,
    model: console.ModelChoice,
    out: Path,
    context: Path | None,
    by: str,
    as_json: bool,
    project: Project,
) -> None:
    """Have a model write a judge's rubric from labels and notes.

    The model reads a third of them, and the rubric is measured on the rest. CRITERION is a judge's
    name, or a new name, which takes the good-or-bad labels.
    """
    from oloproof.labelling.drafting import Drafter

    by = samples.person(by)
    background = read_context("--context", context.absolute()) if context else ""
    drafter = Drafter(project, criterion, out, background)
    console.add_patterns(drafter.masker.patterns)
    if drafter.borrowed:
        console.warn(f'"{criterion}" has no labels of its own, so it takes the good-or-bad ones')
    with console.asking(model, project) as client:
        drafted = drafter.draft(client, model.concurrency, by)
    if as_json:
        say_json(drafter.masker.data(attrs.asdict(drafted)))
    else:
        console.say_lines(draft_lines(drafted, model.name, context))
