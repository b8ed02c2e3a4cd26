"""`oloproof evaluators`: list evaluators, and draft and validate judges from people's labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, say, say_json, store_option
from oloproof.cli.models import ModelChoice, asking, model_options
from oloproof.evaluators.judges.base import read_context
from oloproof.gate.policy import Policy, load_policy
from oloproof.labelling import validating
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import person
from oloproof.reports.agreement import agreement_lines, draft_lines
from oloproof.reports.wording import judge_id, rate
from oloproof.store.project import Project

_by_option = click.option("--by", required=True, metavar="NAME", help="Who is doing this.")
_policy_option = click.option("--policy", type=PATH, help="Use this policy's levels.")


@click.group()
def evaluators() -> None:
    """List evaluators, draft a judge's rubric, and validate judges against people's labels."""


@evaluators.command("list")
@_policy_option
@json_option
@store_option
def list_evaluators(policy: Path | None, as_json: bool, project: Project) -> None:
    """List every version of the stored runs' evaluators, newest first."""
    levels = Policy() if policy is None else load_policy(policy)
    rows = []
    given = GivenLabels(project)
    for spec in validating.known_evaluators(given):
        standing = validating.standing(given, spec, levels)
        row: dict[str, Any] = {
            "id": judge_id(spec),
            "criterion": spec.criterion,
            "type": spec.type_name,
            "scope": spec.scope,
            "labels": standing.n_labels,
        }
        for name in ("agreement", "pass_rate", "fail_rate"):
            found = getattr(standing.trust, name, None)
            if as_json:
                row[name] = attrs.asdict(found) if found else None
            else:
                row[name] = rate(found) if found else ""
        rows.append({**row, "status": standing.status})
    if as_json:
        say_json(rows)
    elif rows:
        console.say_table(list(rows[0]), (list(map(str, row.values())) for row in rows))
    else:
        say(f"there is no run in {project.store} yet; run pytest first")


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
    """Measure a judge against the labels, and write the record to commit. Exits 0 if valid."""
    found = validating.validate_judge(judge, by=by, keep=keep, policy=policy, store=project.store)
    if as_json:
        say_json({**attrs.asdict(found), "n_labels": found.n_labels})
    else:
        console.say_lines(agreement_lines(found))
    return 0 if found.valid else validating.NoLabels.exit_code


@evaluators.command()
@click.argument("criterion")
@model_options(required=True, purpose="The model that writes the rubric, and judges by it.")
@click.option(
    "--out",
    "--output",
    type=PATH,
    required=True,
    metavar="FILE",
    help="The rubric's file. If it exists, it is improved, and a copy is kept.",
)
@click.option("--context", type=PATH, metavar="FILE", help="Background, such as the policy.")
@click.option("--by", default="draft", metavar="NAME", help="Who is doing this.")
@json_option
@store_option
def draft(
    criterion: str,
    model: ModelChoice,
    out: Path,
    context: Path | None,
    by: str,
    as_json: bool,
    project: Project,
) -> None:
    """Write a rubric from a third of the labels and notes, and measure it on the rest."""
    from oloproof.labelling import drafting

    by = person(by)
    background = read_context("--context", context.absolute()) if context else ""
    material = drafting.gather(project, criterion, out, background)
    click.get_current_context().ensure_object(console.Privacy).add(material.masker.patterns)
    if material.borrowed:
        console.warn(f'"{criterion}" has no labels of its own, so it takes the good-or-bad ones')
    with asking(model, project) as client:
        drafted = drafting.draft(material, client, model.concurrency, by)
    drafted = drafting.save(project, material, drafted, out)
    if as_json:
        say_json(material.masker.data(attrs.asdict(drafted)))
    else:
        console.say_lines(draft_lines(drafted, model.name, context))
