"""The commands that list, show, export and merge stored runs."""

from __future__ import annotations

import collections
import shlex
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.engine.results import result_of, with_project_patterns
from oloproof.model.calls import MASKED
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.codec import to_data
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, Run, RunInfo, Status, Suite
from oloproof.model.words import count, some
from oloproof.privacy import Masker, redacted_run
from oloproof.reports import causes, wording
from oloproof.reports.json import result_data
from oloproof.reports.terminal import summary
from oloproof.reports.transcript import transcript
from oloproof.reports.wording import start_time
from oloproof.store.bundles import case_line, write_bundle
from oloproof.store.project import Project, StoredRun
from oloproof.store.runs import RunStore


@click.command()
@click.option(
    "--limit", type=click.IntRange(1), default=20, metavar="N", help="How many, if not 20."
)
@json_option
@store_option
def runs(limit: int, as_json: bool, project: Project) -> None:
    """List the stored runs, newest first."""
    stored = project.runs()
    rows = []
    if stored:
        with RunStore(project.store) as store:
            rows = [_run_data(project, store, info, suites) for info, suites in stored[:limit]]
    if as_json:
        say_json(rows)
    elif not rows:
        say(f"there is no run in {project.store} yet; run pytest first")
    else:
        header = "run", "started (UTC)", "status", "answered", "suites", "systems"
        console.say_table(header, map(_run_row, rows))
        if len(stored) > limit:
            say(f"and {len(stored) - limit:,} older; see them with --limit {len(stored)}")


def _run_data(
    project: Project, store: RunStore, info: RunInfo, suites: tuple[Suite, ...]
) -> dict[str, Any]:
    answered, planned = store.progress(info.id)
    shown = redacted_run(with_project_patterns(project, Run(info=info, suites=()))).info
    return {
        **to_data(shown),
        "status": info.status.value,
        "answered": answered,
        "planned": planned,
        "suites": [suite.name for suite in suites],
        "systems": list(dict.fromkeys(name for suite in suites for name in suite.systems)),
    }


def _run_row(row: dict[str, Any]) -> list[str]:
    status = [row["status"].replace("_", " ")]
    if not row["suites"]:
        status.append("not collected")
    if "capped" in row:
        status.append("capped")
    if "shard" in row:
        status.append("shard {}/{}".format(*row["shard"]))
    if "resumed" in row:
        status.append("resumed")
    return [
        row["id"],
        start_time(row["started"]),
        ", ".join(status),
        f"{row['answered']:,} of {row['planned']:,}",
        some(row["suites"], 3),
        some(row["systems"], 3),
    ]


def _part(found: StoredRun, suite_name: str | None) -> Run:
    """The run, cut down to one system or suite. Its ordinary failures stay with it."""
    run = found.run
    kept = {(arm.suite.name, arm.system) for arm in console.in_suite(found, suite_name)}
    suites = (
        attrs.evolve(suite, systems=tuple(s for s in suite.systems if (suite.name, s) in kept))
        for suite in run.suites
    )
    paired = not found.system and any(system == run.info.baseline for _, system in kept)

    def own(records: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(record for record in records if record.key[:2] in kept)

    return attrs.evolve(
        run,
        info=run.info if paired else attrs.evolve(run.info, baseline=None),
        suites=tuple(suite for suite in suites if suite.systems),
        trials=own(run.trials),
        replays=own(run.replays),
        preferences=own(run.preferences),
        reevaluations=own(run.reevaluations),
        shrunk=own(run.shrunk),
        shrink_plays=own(run.shrink_plays),
    )


def _write(project: Project, run: Run, folder: Path) -> None:
    data = result_data(result_of(project, StoredRun(run), None))
    figures = {key: data[key] for key in ("run_id", "metrics", "differences")}
    shown = redacted_run(with_project_patterns(project, run))
    write_bundle(shown, folder, figures)
    size = count(len(run.trials), "conversation")
    if masked := sum(trial.recording.masked for trial in shown.trials):
        size += f", {masked:,} masked"
    say(f"wrote {run.id} ({size}) to {folder}")
    if live := sum(trial.tape.unusable == MASKED for trial in shown.trials if trial.tape):
        say(f"the replies of {count(live, 'conversation')} were masked, and cannot be reused")


@click.command()
@run_argument
@click.option("--output", type=PATH, metavar="DIR", help="The folder, if not the run's id.")
@click.option("--suite", metavar="NAME", help="Only this suite.")
@store_option
def export(reference: str, output: Path | None, suite: str | None, project: Project) -> None:
    """Write a run as a bundle, a folder that can be kept or sent."""
    found = console.resolve(project, reference)
    if stale := console.stale_latest(found):
        raise SetupError(f"nothing was exported: {stale}")
    for note in found.notes:
        console.warn(note)
    run = _part(found, suite)
    _write(project, run, output or Path(run.id))
    if not run.suites:
        console.warn(f"{run.id} ended before it had any case, and blocks wherever it is gated")
    elif run.info.status is Status.STOPPED_EARLY:
        console.warn(f"{run.id} stopped early: it can be gated again, but cannot be a baseline")
    elif run.info.status is not Status.COMPLETE and not run.info.shard:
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


@click.command()
@run_argument
@click.option("--failures", is_flag=True, help="Only those that failed or left a value missing.")
@click.option("--case", "case_ids", metavar="ID", multiple=True, help="Only this case. Repeatable.")
@json_option
@store_option
def inspect(
    reference: str, failures: bool, case_ids: tuple[str, ...], as_json: bool, project: Project
) -> None:
    """Show conversations whole, with the output and every verdict."""
    found = console.find(project, reference)
    wanted = set(console.case_ids(found, found.arms, case_ids))
    asked = [
        (arm, case, trial)
        for arm in found.arms
        for case, trial in arm
        if not wanted or case.id in wanted
    ]
    # Only the gate knows which cases a run that stopped early left out on purpose.
    is_whole = not failures and not case_ids
    result = None
    if found.run.info.stopping or (is_whole and not as_json):
        try:
            result = result_of(project, attrs.evolve(found, notes=()), None)
        except SetupError as error:  # Its conversations can still be read.
            console.warn(f"no figures are shown: {error}")
    not_reached = result.not_reached if result else frozenset()

    def is_trouble(arm: Arm, case: Case, trial: Trial | None) -> bool:
        if (arm.suite.name, arm.system, *case.key) in not_reached:
            return False
        return trial is None or trial.failed or _lacks_a_value(arm, trial)

    masker = Masker(found.run.info.redact)
    chosen = [
        (arm, masker.record(case), masker.record(trial))
        for arm, case, trial in asked
        if not failures or is_trouble(arm, case, trial)
    ]
    if as_json:
        say_json({"run_id": found.run.id, "cases": [case_line(*entry) for entry in chosen]})
        return
    if not found.run.suites:
        console.say_other_failures(found.run.info, has_cases=False)
        return
    follow_ups = _follow_ups(found.run, masker)
    for arm, case, trial in chosen:
        if trial or case_ids:
            _show(arm, case, trial, follow_ups.get(trial.key, []) if trial else [])
    absent = [wording.trial_name(case) for _, case, trial in chosen if not trial]
    shown = f"{len(chosen) - len(absent):,} of {count(len(asked), 'conversation')}"
    say(f"{found.run.id}: {shown} {'failed or left a value missing' if failures else 'shown'}")
    if absent:
        console.say_lines([(f"{len(absent):,} did not run: {some(absent)}", "yellow")])
    if failures and not case_ids:
        console.say_other_failures(found.run.info, has_cases=True)
    if result and is_whole:
        say()
        console.say_redacted(summary(result))


def _lacks_a_value(arm: Arm, trial: Trial) -> bool:
    return trial.missing or bool(arm.suite.unevaluated(trial))


def _follow_ups(run: Run, masker: Masker) -> dict[TrialKey, list[str]]:
    """What the run found out about each trial afterwards, in lines."""
    lines = collections.defaultdict(list)
    for preference in map(masker.record, run.preferences):
        lines[preference.key].append(wording.preference(preference.judgment))
    for replay in map(masker.record, run.replays):
        lines[replay.key].append(f"played again: {wording.trouble(replay.trial) or 'passed'}")
    for shrunk in map(masker.record, run.shrunk):
        lines[shrunk.key].append(f"shrunk: {causes.shrunk_title(shrunk)}")
        lines[shrunk.key] += [f"  {text}" for text in causes.shrunk_turns(shrunk)]
    return lines


def _show(arm: Arm, case: Case, trial: Trial | None, follow_ups: list[str]) -> None:
    colour = "yellow" if trial is None or _lacks_a_value(arm, trial) else "green"
    if trial and trial.failed:
        colour = "red"
    title = f"=== {wording.trial_name(case)} [{arm.suite.name}, {arm.system}]"
    console.say_lines([(title, colour)])
    say(transcript(arm.suite, case, trial) if trial else "did not run")
    for criterion in arm.suite.unevaluated(trial) if trial else ():
        say(f"{criterion}: was not evaluated", "yellow")
    console.say_lines((text, None) for text in follow_ups)
    say()
