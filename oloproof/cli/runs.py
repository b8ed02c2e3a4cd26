"""The commands that list, show, export, merge and gate stored runs."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.engine.results import result_of, with_project_patterns
from oloproof.gate.policy import load_policy
from oloproof.model.calls import MASKED
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.codec import to_data
from oloproof.model.errors import SetupError
from oloproof.model.result import Action, Result, State
from oloproof.model.run import Arm, Run, RunInfo, Status, Suite
from oloproof.model.words import count, some
from oloproof.privacy import Masker, redacted, redacted_run
from oloproof.reports import causes, wording
from oloproof.reports.files import clear_reports, write_report
from oloproof.reports.json import decision_data, result_data
from oloproof.reports.terminal import SCREEN, decision_lines, gate_line, summary, transcript
from oloproof.store.bundles import case_line, write_bundle
from oloproof.store.project import Project, StoredRun
from oloproof.store.runs import RunStore

_KINDS = {".html": "html", ".htm": "html", ".md": "markdown", ".json": "json"}
_BY_TRIAL = "trials", "replays", "preferences", "reevaluations", "shrunk", "shrink_plays"
"""The fields of a run whose records each belong to one trial."""

_policy_option = click.option("--policy", type=PATH, required=True, help="The policy's YAML file.")
baseline_option = click.option(
    "--baseline", metavar="X", help="Compare with a system of this run, or with another RUN."
)


@click.command()
@console.number_option("--limit", 20, "How many.")
@json_option
@store_option
def runs(limit: int, as_json: bool, project: Project) -> None:
    """List the stored runs, newest first."""
    stored = project.runs()
    rows = [_run_data(project, info, suites) for info, suites in stored[:limit]]
    if as_json:
        say_json(rows)
        return
    header = "run", "started (UTC)", "status", "answered", "suites", "systems"
    console.say_table(header, map(_run_row, rows))
    if not stored:
        say(f"there is no run in {project.store} yet; run pytest first")
    elif len(stored) > limit:
        say(f"and {len(stored) - limit:,} older; see them with --limit {len(stored)}")


def _run_data(project: Project, info: RunInfo, suites: tuple[Suite, ...]) -> dict[str, Any]:
    with RunStore(project.store) as store:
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
    status += [word for word in ("capped", "resumed") if word in row]
    if "shard" in row:
        status.append("shard {}/{}".format(*row["shard"]))
    if not row["suites"]:
        status.append("not collected")
    return [
        row["id"],
        wording.start_time(row["started"]),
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
    info = run.info if paired else attrs.evolve(run.info, baseline=None)
    own: dict[str, Any] = {
        name: tuple(record for record in getattr(run, name) if record.key[:2] in kept)
        for name in _BY_TRIAL
    }
    return attrs.evolve(run, info=info, suites=tuple(x for x in suites if x.systems), **own)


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
    found = console.find(project, reference)
    if stale := console.stale_latest(found):
        raise SetupError(f"nothing was exported: {stale}")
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
    from oloproof.engine.resume import merge as join

    run = join([(name, console.find(project, name).run) for name in references])
    with RunStore(project.store) as store:
        store.create(run)
    console.warn(*run.info.notes)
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
        return _colour(arm, trial) != "green" and arm.key_of(case) not in not_reached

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
        if trial is not None:
            _show(arm, case, trial, follow_ups[trial.key])
    absent = [wording.trial_name(case) for _, case, trial in chosen if not trial]
    shown = f"{len(chosen) - len(absent):,} of {count(len(asked), 'conversation')}"
    say(f"{found.run.id}: {shown} {'failed or left a value missing' if failures else 'shown'}")
    if absent:
        console.say_lines([(f"{len(absent):,} did not run: {some(absent)}", "yellow")])
    if failures and not case_ids:
        console.say_other_failures(found.run.info, has_cases=True)
    if result and is_whole:
        console.say_redacted([("", None), *summary(result)])


def _colour(arm: Arm, trial: Trial | None) -> str:
    if trial and trial.failed:
        return "red"
    return "yellow" if trial is None or trial.missing or arm.suite.unevaluated(trial) else "green"


def _follow_ups(run: Run, masker: Masker) -> dict[TrialKey, list[str]]:
    """What the run found out about each trial afterwards, in lines."""
    lines = collections.defaultdict(list)
    for preference in map(masker.record, run.preferences):
        judgment = preference.judgment
        text = f"{judgment.criterion}: {wording.preference_outcome(judgment)[1]}"
        reason = wording.one_line(wording.reason(judgment), 600)
        lines[preference.key].append(f"{text} ({reason})" if reason else text)
    for replay in map(masker.record, run.replays):
        lines[replay.key].append(f"played again: {wording.trouble(replay.trial) or 'passed'}")
    for shrunk in map(masker.record, run.shrunk):
        lines[shrunk.key].append(f"shrunk: {causes.shrunk_title(shrunk)}")
        lines[shrunk.key] += [f"  {text}" for text in causes.shrunk_lines(shrunk)]
    return lines


def _show(arm: Arm, case: Case, trial: Trial, follow_ups: list[str]) -> None:
    title = f"=== {wording.trial_name(case)} [{arm.suite.name}, {arm.system}]"
    console.say_lines([(title, _colour(arm, trial))])
    say(transcript(arm.suite, case, trial))
    for criterion in arm.suite.unevaluated(trial):
        say(f"{criterion}: was not evaluated", "yellow")
    console.say_lines((text, None) for text in follow_ups)
    say()


class ReportingCommand(click.Command):
    """Clears its reports before it checks anything, so that no refusal leaves an old one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A first, lenient reading passes over unknown options and runs no callback.
        lenient = click.Context(
            self, ctx.parent, resilient_parsing=True, ignore_unknown_options=True
        )
        given, _, _ = self.make_parser(lenient).parse_args(list(args))
        named = {name: given.get(name) for name in ("html", "markdown", "output")}
        paths = {f"--{name}": Path(path) for name, path in named.items() if isinstance(path, str)}
        if "--output" in paths and paths["--output"].suffix.lower() not in _KINDS:
            raise SetupError(f"--output {paths['--output']}: end the name in .html, .md or .json")
        if not {"-h", "--help"}.intersection(args):
            clear_reports(paths)
        return super().parse_args(ctx, args)


def _gate_options(command: Callable[..., Any]) -> Callable[..., Any]:
    html = click.option("--html", type=PATH, help="Also write the HTML report.")
    markdown = click.option("--markdown", type=PATH, help="Also write the Markdown report.")
    verbose = click.option("-v", "--verbose", is_flag=True, help="Print the whole summary.")
    return _policy_option(html(markdown(verbose(json_option(store_option(command))))))


def conclude(
    project: Project,
    reference: str,
    baseline: str | None,
    policy: Path | None,
    *,
    with_partner: bool = False,
) -> Result:
    """The redacted result of a run. `baseline` is one of its systems, or another run.

    With `with_partner`, it defaults to the run that was played beside this one, if that is stored.
    """
    rules = None if policy is None else load_policy(policy)
    found = console.resolve(project, reference)
    partner = found.run.info.baseline_run if with_partner else None
    if baseline is None and partner and any(info.id == partner for info, _ in project.runs()):
        baseline = partner
    result = result_of(project, found, rules, _baseline(project, reference, found, baseline))
    if result.gate is not None and (stale := console.stale_latest(found)):
        gate = attrs.evolve(
            result.gate,
            release_action=Action.BLOCK,
            exit_code=SetupError.exit_code,
            blockers=(*result.gate.blockers, stale),
        )
        result = attrs.evolve(result, gate=gate)
    return redacted(result)


def _baseline(
    project: Project, reference: str, found: StoredRun, name: str | None
) -> StoredRun | str | None:
    if not found.run.suites:
        return None  # A run that has no cases blocks, whatever it was to be compared with.
    if name is None or any(arm.system == name for arm in found.arms):
        return name
    if any(name in suite.systems for suite in found.run.suites):
        return console.resolve(project, f"{reference.removesuffix(f':{found.system}')}:{name}")
    return console.resolve(project, name, as_baseline=True)


@click.command(cls=ReportingCommand)
@run_argument
@baseline_option
@_gate_options
def gate(
    reference: str,
    baseline: str | None,
    policy: Path,
    as_json: bool,
    verbose: bool,
    project: Project,
    **reports: Path | None,
) -> int:
    """Apply a policy to a stored run.

    It exits 0 if the run may be released, 1 if something failed, and 3 if it is undecided.
    """
    result = conclude(project, reference, baseline, policy)
    assert result.gate is not None
    project.note_gate(result)
    for kind, path in reports.items():
        if path is not None:
            write_report(result, kind, path)
    compares = any(decision.measured.baseline for decision in result.decisions)
    if baseline is not None and result.arms and not compares:
        console.warn(f"{policy} has no comparison rule, so the baseline decides nothing")
    if as_json:
        say_json(result_data(result))
    else:
        lines = summary(result, room=None if verbose else SCREEN - 2)
        console.say_redacted([*lines, ("", None), gate_line(result.gate)])
    return result.gate.exit_code


@click.command(cls=ReportingCommand)
@click.argument("reference", metavar="CANDIDATE")
@click.argument("baseline")
@_gate_options
def compare(**arguments: Any) -> Any:
    """Apply a policy to two runs, compared case by case.

    CANDIDATE and BASELINE are each a RUN. It exits as gate does.
    """
    return click.get_current_context().invoke(gate, **arguments)


@click.command()
@run_argument
@_policy_option
@baseline_option
@json_option
@store_option
def plan(
    reference: str, policy: Path, baseline: str | None, as_json: bool, project: Project
) -> None:
    """Say what would settle each undecided rule, such as how many more cases."""
    result = conclude(project, reference, baseline, policy)
    undecided = [d for d in result.decisions if d.state is State.INSUFFICIENT_EVIDENCE]
    console.warn(*result.warnings)
    if as_json:
        say_json({"run_id": result.run.id, "undecided": list(map(decision_data, undecided))})
        return
    for decision in undecided:
        console.say_redacted(decision_lines(decision, result))
    decisions = count(len(result.decisions), "decision")
    say(f"{result.run.id}: {len(undecided) or 'none'} of {decisions} left open")
    console.say_other_failures(result.run, has_cases=bool(result.arms))


@click.command(cls=ReportingCommand)
@run_argument
@click.option("--output", type=PATH, required=True, help="A .html, .md or .json file.")
@click.option("--policy", type=PATH, help="Show this policy's gate.")
@baseline_option
@store_option
def report(
    reference: str, output: Path, policy: Path | None, baseline: str | None, project: Project
) -> None:
    """Write a run's report. Exits 0 whatever the gate says."""
    result = conclude(project, reference, baseline, policy)
    write_report(result, _KINDS[output.suffix.lower()], output)
    console.warn(*result.warnings)
    ungated = "; add --policy to show its gate" if policy is None else ""
    say(f"wrote the report of {result.run.id} to {output}{ungated}")
