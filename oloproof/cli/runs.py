"""The commands that list, show, export and merge stored runs."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.engine.results import result_of
from oloproof.model.case import Case, Trial
from oloproof.model.codec import to_data
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, Run, Status
from oloproof.model.words import count, some, suggest
from oloproof.reports import wording
from oloproof.reports.json import result_data
from oloproof.reports.terminal import summary
from oloproof.reports.transcript import transcript
from oloproof.store.bundles import case_line, write_bundle
from oloproof.store.project import Project, StoredRun
from oloproof.store.runs import RunStore


@click.command()
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, metavar="N")
@json_option
@store_option
def runs(limit: int, as_json: bool, project: Project) -> None:
    """List the stored runs, newest first."""
    stored = project.runs()
    rows: list[dict[str, Any]] = []
    if stored:
        with RunStore(project.store) as store:
            rows = [
                {
                    **to_data(info),
                    "status": info.status.value,
                    **dict(zip(("answered", "planned"), store.progress(info.id), strict=True)),
                    "suites": [suite.name for suite in suites],
                    "systems": list(dict.fromkeys(x for suite in suites for x in suite.systems)),
                }
                for info, suites in stored[:limit]
            ]
    if as_json:
        say_json(rows)
    elif not rows:
        say(f"there is no run in {project.store} yet; run pytest first")
    else:
        header = "run", "started (UTC)", "status", "answered", "suites", "systems"
        console.say_table(header, map(_run_row, rows))
        if len(stored) > limit:
            say(f"and {len(stored) - limit:,} older; see them with --limit {len(stored)}")


def _run_row(row: dict[str, Any]) -> list[str]:
    shard = ", shard {}/{}".format(*row["shard"]) if "shard" in row else ""
    return [
        row["id"],
        row["started"][:16].replace("T", " "),
        row["status"] + shard + ", resumed" * ("resumed" in row),
        f"{row['answered']:,} of {row['planned']:,}",
        some(row["suites"], 3),
        some(row["systems"], 3),
    ]


@click.command()
@run_argument
@click.option("--failures", is_flag=True, help="Only those that failed or left a value missing.")
@click.option("--case", "case_ids", metavar="ID", multiple=True, help="Only this case.")
@json_option
@store_option
def inspect(
    reference: str, failures: bool, case_ids: tuple[str, ...], as_json: bool, project: Project
) -> None:
    """Show conversations whole, with the output and every verdict."""
    found = console.find(project, reference)
    planned = [(arm, case, trial) for arm in found.arms for case, trial in arm]
    known = {case.id for _, case, _ in planned}
    if unknown := [case_id for case_id in case_ids if case_id not in known]:
        raise SetupError(f'{found.run.id} has no case "{unknown[0]}"; {suggest(unknown[0], known)}')
    asked = [entry for entry in planned if not case_ids or entry[1].id in case_ids]
    chosen = [(a, c, t) for a, c, t in asked if not failures or not t or t.failed or t.missing]
    if as_json:
        say_json({"run_id": found.run.id, "cases": [case_line(*entry) for entry in chosen]})
        return
    for arm, case, trial in chosen:
        if trial or case_ids:
            _show(arm, case, trial)
    absent = [wording.trial_name(case) for _, case, trial in chosen if not trial]
    shown = f"{len(chosen) - len(absent):,} of {count(len(asked), 'conversation')}"
    say(f"{found.run.id}: {shown} {'failed or left a value missing' if failures else 'shown'}")
    if absent:
        console.say_lines([(f"{len(absent):,} did not run: {some(absent)}", "yellow")])
    if not failures and not case_ids:
        say()
        console.say_lines(summary(result_of(project, attrs.evolve(found, notes=()), None)))


def _show(arm: Arm, case: Case, trial: Trial | None) -> None:
    colour = (
        "red" if trial and trial.failed else "yellow" if not trial or trial.missing else "green"
    )
    title = f"=== {wording.trial_name(case)} [{arm.suite.name}, {arm.system}]"
    console.say_lines([(title, colour)])
    say(transcript(arm.suite, case, trial) if trial else "did not run")
    say()


def _part(found: StoredRun, suite_name: str | None) -> Run:
    """The run, cut down to one system or suite. Its ordinary failures stay with it."""
    run, names = found.run, {arm.suite.name for arm in found.arms}
    if suite_name is not None and suite_name not in names:
        raise SetupError(f'{run.id} has no suite "{suite_name}"; {suggest(suite_name, names)}')
    kept = {(a.suite.name, a.system) for a in found.arms if suite_name in (None, a.suite.name)}
    suites = (
        attrs.evolve(suite, systems=tuple(s for s in suite.systems if (suite.name, s) in kept))
        for suite in run.suites
    )
    paired = not found.system and any(system == run.info.baseline for _, system in kept)
    return Run(
        info=run.info if paired else attrs.evolve(run.info, baseline=None),
        suites=tuple(suite for suite in suites if suite.systems),
        trials=tuple(trial for trial in run.trials if trial.key[:2] in kept),
    )


def _write(project: Project, run: Run, folder: Path) -> None:
    data = result_data(result_of(project, StoredRun(run), None))
    write_bundle(run, folder, {key: data[key] for key in ("run_id", "metrics", "differences")})
    say(f"wrote {run.id} ({count(len(run.trials), 'conversation')}) to {folder}")


@click.command()
@run_argument
@click.option("--output", type=PATH, metavar="DIR", help="By default, a folder named as the run.")
@click.option("--suite", metavar="NAME", help="Only this suite.")
@store_option
def export(reference: str, output: Path | None, suite: str | None, project: Project) -> None:
    """Write a run as a bundle: run.json and cases.jsonl."""
    run = _part(console.find(project, reference), suite)
    _write(project, run, output or Path(run.id))
    if run.info.status is not Status.COMPLETE and not run.info.shard:
        console.warn(f"{run.id} is {run.info.status}: the cases that did not run count as missing")


@click.command()
@click.argument("references", metavar="BUNDLE...", nargs=-1, required=True)
@click.option("--output", type=PATH, metavar="DIR", help="Also write the result as a bundle.")
@store_option
def merge(references: tuple[str, ...], output: Path | None, project: Project) -> None:
    """Join the shards of one run, and store the result as the latest run."""
    from oloproof.engine.merge import merge as join

    run = join([(name, console.find(project, name).run) for name in references])
    with RunStore(project.store) as store:
        store.create(run)
    for note in run.info.notes:
        console.warn(note)
    say(f"merged {count(len(references), 'shard')} into {run.id}")
    if output is not None:
        _write(project, run, output)
    say(f"next: oloproof gate {shlex.quote(str(output or run.id))} --policy POLICY", "bold")
