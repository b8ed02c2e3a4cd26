"""The command that says what a run's cases and checks leave untested."""

from __future__ import annotations

import click

from oloproof.cli import console
from oloproof.cli.console import json_option, run_argument, say, say_json, store_option
from oloproof.diagnosis.coverage import coverage_of
from oloproof.model.coverage import Coverage
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm
from oloproof.model.words import count, some
from oloproof.reports.coverage import coverage_data, gaps, headline
from oloproof.reports.wording import one_line
from oloproof.store.project import Project, StoredRun

_TOO_FEW = 1
_NOT_KNOWN = 3
"""The exit codes of a rule that fails, and of one that lacks the evidence."""


@click.command()
@run_argument
@click.option(
    "--fail-under",
    type=float,
    metavar="SHARE",
    help="Exit 1 if a smaller share of the tools was called, and 3 if the share is not known.",
)
@click.option("--suite", metavar="NAME", help="Only this suite.")
@json_option
@store_option
def coverage(
    reference: str, fail_under: float | None, suite: str | None, as_json: bool, project: Project
) -> int:
    """Show the tools that no case reaches or no check names."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise SetupError(f"--fail-under is a share from 0 to 1, such as 0.8; found {fail_under:g}")
    found = console.find(project, reference)
    if not found.run.suites:
        raise SetupError(f"{found.run.id} ended before it had any case")
    if fail_under is not None and (stale := console.stale_latest(found)):
        raise SetupError(stale)
    # What a baseline called says nothing of the assistant that is to be released.
    baseline = None if found.system else found.run.info.baseline
    in_suite = console.in_suite(found, suite)
    arms = [arm for arm in in_suite if arm.system != baseline] or in_suite
    covered = console.current_masker().record(coverage_of(arms))
    if unplayed := sum(trial is None for arm in arms for _, trial in arm):
        console.warn(f"{count(unplayed, 'conversation')} of {found.run.id} did not run")
    if as_json:
        say_json({"run_id": found.run.id, **coverage_data(covered)})
    else:
        _show(covered, found, arms)
    if fail_under is None or (covered.share is not None and covered.share >= fail_under):
        return 0
    code = _NOT_KNOWN if covered.share is None else _TOO_FEW
    verdict = f"--fail-under {fail_under:g} is not met (exit {code}): {headline(covered)}"
    if as_json:
        console.warn(verdict)
    else:
        say(verdict, "red")
    return code


def _show(covered: Coverage, found: StoredRun, arms: list[Arm]) -> None:
    say(headline(covered), "bold")
    if covered.by_tool:
        console.say_table(
            ["tool", "cases", "errors", "checked", "called in"],
            (
                [
                    tool.name,
                    f"{len(tool.case_ids):,}",
                    f"{tool.errors:,}",
                    "yes" if tool.checked else "no",
                    some(tool.case_ids, 3),
                ]
                for tool in covered.by_tool
            ),
        )
    console.say_lines((gap, "yellow") for gap in gaps(covered))
    known = {arm.suite.name for arm in arms}.difference(covered.undescribed)
    if covered.undescribed and known:
        console.say_lines([(f'for the share in one suite: --suite "{min(known)}"', None)])
    if covered.never_called:
        say(f"next: oloproof generate --from {found.run.id} --model M --out cases.jsonl")
    if covered.by_source:
        say()
        console.say_table(
            ["source", "cases", "played", "failed", "quote"],
            (
                [
                    one.source,
                    f"{len(one.case_ids):,}",
                    f"{one.played:,}",
                    f"{one.failed:,}",
                    one_line(one.quote, 60),
                ]
                for one in covered.by_source
            ),
        )
