"""`oloproof evaluators`: list evaluators, and validate judges against people's labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, say, say_json, store_option
from oloproof.gate.policy import Policy, load_policy
from oloproof.labelling import validating
from oloproof.labelling.given import GivenLabels
from oloproof.reports.agreement import agreement_lines
from oloproof.reports.wording import judge_id, rate
from oloproof.store.project import Project

_by_option = click.option("--by", required=True, metavar="NAME", help="Who is doing this.")
_policy_option = click.option("--policy", type=PATH, help="Use this policy's levels.")


@click.group()
def evaluators() -> None:
    """List evaluators, and validate judges against people's labels."""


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
