"""`oloproof failures`: from a failing run to its causes, and to the themes of what was said."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console, gates
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.cli.labels import run_or_log
from oloproof.cli.models import ModelChoice, asking, model_options
from oloproof.diagnosis import themes as theming
from oloproof.diagnosis.themes import Sorting
from oloproof.labelling.given import GivenLabels
from oloproof.model.errors import OloproofError
from oloproof.model.failures import FailureGroup
from oloproof.model.result import Result
from oloproof.model.run import Arm
from oloproof.model.words import count
from oloproof.reports.json import result_data
from oloproof.reports.terminal import failure_lines
from oloproof.reports.wording import one_line
from oloproof.store.project import Project

_QUOTED = 2


@click.command()
@run_argument
@gates.baseline_option
@click.option("--policy", type=PATH, help="Also group the scores and labels that its rules miss.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, metavar="N")
@model_options(required=False, purpose="Also sort notes and judges' reasons into themes with it.")
@json_option
@store_option
def failures(
    reference: str,
    baseline: str | None,
    policy: Path | None,
    limit: int,
    model: ModelChoice | None,
    as_json: bool,
    project: Project,
) -> None:
    """Group a run's failures by cause, largest first. With --model, RUN may be a log file."""
    found = run_or_log(project, reference) if model else None
    if model and found and not found.run.info.started:  # A log is no stored run.
        sorting = _sort(project, found.arms, (), model)
        if as_json:
            say_json({"run_id": None, "failure_groups": [], "shrunk": [], **_as_data(sorting)})
        else:
            _say_themes(sorting, reference)
        return
    result = gates.conclude(project, reference, baseline, policy, with_partner=True)
    for note in result.run.notes:
        console.warn(note)
    if not as_json:
        _say_causes(result, limit)
    themes: dict[str, Any] = {}
    if model and found:
        candidates = {(arm.suite.name, arm.system) for arm in result.arms if not arm.is_baseline}
        arms = [arm for arm in found.arms if (arm.suite.name, arm.system) in candidates]
        sorting = _sort(project, arms, result.failure_groups, model)
        themes = _as_data(sorting)
        if not as_json:
            _say_themes(sorting, reference)
    if as_json:
        data = result_data(result)
        say_json({key: data[key] for key in ("run_id", "failure_groups", "shrunk")} | themes)


def _say_causes(result: Result, limit: int) -> None:
    counted = [
        (arm, trial)
        for arm in result.arms
        if not arm.is_baseline
        for case, trial in arm
        if (arm.suite.name, arm.system, *case.key) not in result.not_reached
    ]
    unplayed = sum(trial is None for _, trial in counted)
    unevaluated = sum(bool(trial and arm.suite.unevaluated(trial)) for arm, trial in counted)
    if result.failure_groups:
        console.say_redacted(failure_lines(result, limit))
    elif result.arms and not unevaluated:
        say(f"{result.run.id}: no conversation failed or left a value missing")
    if unplayed:
        say(f"{count(unplayed, 'conversation')} did not run", "yellow")
    if unevaluated:
        say(f"{count(unevaluated, 'conversation')} not fully evaluated", "yellow")
    console.say_other_failures(result.run, has_cases=bool(result.arms))


def _sort(
    project: Project, arms: Sequence[Arm], groups: Sequence[FailureGroup], model: ModelChoice
) -> Sorting:
    given = GivenLabels(project)
    console.add_patterns(given.patterns())
    masker = console.current_masker()
    remarks = [
        *theming.notes_on(arms, given.listed, masker),
        *theming.reasons_in(arms, groups, masker),
    ]
    if not remarks:
        return Sorting(themes=(), problems=(), n_unsorted=0)
    with asking(model, project) as client:
        sorting = theming.sort_remarks(remarks, client, masker, model.concurrency)
    if sorting.n_unsorted == len(remarks):
        raise OloproofError(
            f"the model sorted no remark into its themes: {sorting.problems[0]}; try again, or "
            "name another with --model"
        )
    for problem in sorting.problems[:3]:
        console.warn(f"an answer of the model's was not valid: {problem}")
    if sorting.n_unsorted:
        console.warn(f'{count(sorting.n_unsorted, "remark")} got no theme, and went to "other"')
    elif [theme.name for theme in sorting.themes] == [theming.OTHER]:
        console.warn("the model put no remark into any of its own themes; try a stronger one")
    return sorting


def _as_data(sorting: Sorting) -> dict[str, Any]:
    themes = [{"count": len(theme.remarks), **attrs.asdict(theme)} for theme in sorting.themes]
    return {"themes": themes, "unsorted": sorting.n_unsorted}


def _say_themes(sorting: Sorting, reference: str) -> None:
    remarks = [remark for theme in sorting.themes for remark in theme.remarks]
    if not remarks:
        review = f"oloproof review {shlex.quote(reference)} --web --by NAME"
        say(f"no failure has a note or a judge's reason to sort; write some with: {review}")
        return
    notes = sum(remark.source == "note" for remark in remarks)
    sources = [count(notes, "note")] if notes else []
    sources += [f"{count(len(remarks) - notes, 'reason')} of judges"] if remarks[notes:] else []
    say(f"themes of {' and '.join(sources)}", "bold")
    width = len(f"{len(remarks):,}")
    for theme in sorting.themes:
        title = ": ".join(filter(None, [theme.name, theme.description]))
        lines = [f"  {len(theme.remarks):>{width},}  {title}"]
        distinct = {remark.text: remark for remark in reversed(theme.remarks)}
        for remark in [x for x in theme.remarks if distinct[x.text] is x][:_QUOTED]:
            where = remark.case_id + (f" turn {remark.turn}" if remark.turn else "")
            lines.append(f'{"":{width + 4}}{where}, {remark.by}: "{one_line(remark.text, 200)}"')
        console.say_redacted((line, None) for line in lines)
    if notes:
        say("next: oloproof evaluators draft CRITERION --model M --out rubric.md", "bold")
