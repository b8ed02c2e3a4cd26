"""`oloproof inspect`: a stored run's conversations, whole."""

from __future__ import annotations

import collections

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import json_option, run_argument, say, say_json, store_option
from oloproof.engine.results import result_of
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, Run
from oloproof.model.words import count, some
from oloproof.privacy import Masker
from oloproof.reports import causes, wording
from oloproof.reports.terminal import summary
from oloproof.reports.transcript import transcript
from oloproof.store.bundles import case_line
from oloproof.store.project import Project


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
