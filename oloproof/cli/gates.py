"""The commands that measure stored runs against a policy."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.engine.results import result_of
from oloproof.gate.policy import load_policy
from oloproof.model.errors import SetupError
from oloproof.model.result import Action, Result, State
from oloproof.model.words import count
from oloproof.privacy import redacted
from oloproof.reports.files import clear_reports, write_report
from oloproof.reports.json import decision_data, result_data
from oloproof.reports.terminal import SCREEN, decision_lines, gate_line, summary
from oloproof.store.project import Project, StoredRun

_KINDS = {".html": "html", ".htm": "html", ".md": "markdown", ".json": "json"}

_policy_option = click.option("--policy", type=PATH, required=True, help="The policy's YAML file.")
baseline_option = click.option(
    "--baseline", metavar="X", help="Compare with a system of this run, or with another RUN."
)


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


def _decide(
    reference: str,
    baseline: str | None,
    policy: Path,
    as_json: bool,
    verbose: bool,
    project: Project,
    **reports: Path | None,
) -> int:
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
@run_argument
@baseline_option
@_gate_options
def gate(**arguments: Any) -> int:
    """Apply a policy to a stored run.

    It exits 0 if the run may be released, 1 if something failed, and 3 if it is undecided.
    """
    return _decide(**arguments)


@click.command(cls=ReportingCommand)
@click.argument("reference", metavar="CANDIDATE")
@click.argument("baseline")
@_gate_options
def compare(**arguments: Any) -> int:
    """Apply a policy to two runs, compared case by case.

    CANDIDATE and BASELINE are each a RUN. It exits as gate does.
    """
    return _decide(**arguments)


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
    for warning in result.warnings:
        console.warn(warning)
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
    for warning in result.warnings:
        console.warn(warning)
    ungated = "; add --policy to show its gate" if policy is None else ""
    say(f"wrote the report of {result.run.id} to {output}{ungated}")
