"""The commands that list, export and merge stored runs."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.engine.results import result_of, with_project_patterns
from oloproof.model.calls import MASKED
from oloproof.model.codec import to_data
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, RunInfo, Status, Suite
from oloproof.model.words import count, some
from oloproof.privacy import redacted_run
from oloproof.reports.json import result_data
from oloproof.reports.wording import start_time
from oloproof.store.bundles import write_bundle
from oloproof.store.project import Project, StoredRun
from oloproof.store.runs import RunStore


@click.command()
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, metavar="N")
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
@click.option("--output", type=PATH, metavar="DIR", help="By default, a folder named as the run.")
@click.option("--suite", metavar="NAME", help="Only this suite.")
@store_option
def export(reference: str, output: Path | None, suite: str | None, project: Project) -> None:
    """Write a run as a bundle: run.json and cases.jsonl."""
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
