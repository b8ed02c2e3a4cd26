"""The summary that a person reads in ten seconds, as lines for any terminal writer."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator

from oloproof.model.case import Trial
from oloproof.model.result import Action, Decision, Gate, Metric, Result, State
from oloproof.model.run import Arm
from oloproof.model.words import count, some
from oloproof.reports import wording

Line = tuple[str, str | None]
"""Text, and its style: `bold`, `green`, `red` or `yellow`."""

Rerun = Callable[[Trial], str]

_SHOWN = 5
_COLOURS = {State.PASS: "green", State.FAIL: "red", Action.ALLOW: "green", Action.BLOCK: "red"}


def summary(result: Result, rerun: Rerun | None = None) -> Iterator[Line]:
    """Everything but the gate's line. `rerun` gives the command that plays one trial again."""
    sections = [
        *(_arm(result, arm) for arm in result.arms),
        _differences(result),
        _troubles(result, rerun),
        _rules(result),
        _notes(result),
    ]
    for position, lines in enumerate(filter(None, map(list, sections))):
        if position:
            yield "", None
        for text, style in lines:
            # Only the indent starts a line: a name with a line break cannot pose as our output.
            yield wording.printable(text).replace("\n", "\\n"), style


def gate_line(gate: Gate) -> Line:
    reason = wording.printable(" ".join(wording.gate_reason(gate).split()))
    text = f"oloproof gate: {gate.release_action} (exit {gate.exit_code}): {reason}"
    return text, _COLOURS.get(gate.release_action, "yellow")


def summary_text(result: Result) -> str:
    closing = [("", None), gate_line(result.gate)] if result.gate else []
    return "\n".join(text for text, _ in [*summary(result), *closing])


def _table(result: Result, metrics: Iterable[Metric]) -> Iterator[Line]:
    shown = list(wording.telling(result, metrics))
    width = max((len(metric.metric) for metric in shown), default=0)
    for metric in shown:
        yield (
            f"  {metric.metric:<{width}}  {wording.estimate(metric)}  {wording.counts(metric)}",
            None,
        )
        if len(metric.by_turn) > 1:
            turns = [
                f"{turn.turn}: {'none' if turn.estimate is None else format(turn.estimate, '.2f')}"
                + f" ({turn.n_missing} missing)" * bool(turn.n_missing)
                for turn in metric.by_turn
            ]
            yield f"  {'':<{width}}  by turn {some(turns, 8)}", None


def _arm(result: Result, arm: Arm) -> Iterator[Line]:
    key = arm.suite.name, arm.system
    yield f"{wording.arm_name(arm)}: {wording.size(arm)}, {wording.level(result)}s", "bold"
    yield from _table(result, wording.own(result.metrics, *key))
    for spent in filter(None, map(wording.spending, wording.own(result.costs, *key))):
        yield f"  {spent}", None
    for what, ids in wording.instability(result, arm):
        yield f"  {what} ({len(ids)}): {some(ids, 8)}", None


def _differences(result: Result) -> Iterator[Line]:
    for position, pair in enumerate(result.comparisons):
        if position:
            yield "", None
        suite = f"{pair.suite}, " if pair.suite != "default" else ""
        yield f"{suite}{pair.system} minus {pair.baseline}", "bold"
        yield from _table(result, wording.own(result.differences, pair.suite, pair.system))
        for what, ids in wording.pairing(pair).items():
            alarm = "red" if ids and what == "got worse" else None
            yield f"  {what} ({len(ids)}): {some(ids, 8) or 'none'}", alarm


def _troubles(result: Result, rerun: Rerun | None) -> Iterator[Line]:
    troubled = wording.troubled(result)
    if not troubled:
        return
    several = sum(not arm.is_baseline for arm in result.arms) > 1
    first = f", first {_SHOWN}" if len(troubled) > _SHOWN else ""
    yield f"failing or missing: {count(len(troubled), 'conversation')}{first}", "bold"
    for arm, case, trial in itertools.islice(troubled, _SHOWN):
        where = f" [{arm.suite.name}, {arm.system}]".replace(", default]", "]") if several else ""
        yield f"  {wording.trial_name(case)}{where}  {wording.trouble(trial)}", None
    if crashed := next((trial for _, _, trial in troubled if trial.recording.traceback), None):
        yield f"  the traceback of {crashed.case_id} ends:", None
        yield from (
            (f"    {x:.200}", None) for x in (crashed.recording.traceback or "").splitlines()[-4:]
        )
    trial = troubled[0][2]
    command = rerun or (lambda trial: shlex.join(["pytest", trial.node_id or ""]))
    if trial.node_id:
        yield f"  rerun one: {command(trial)}", None
    yield f"  read all:  oloproof inspect {result.run.id} --failures", None


def _rules(result: Result) -> Iterator[Line]:
    if result.decisions:
        yield "rules", "bold"
    for decision in result.decisions:
        yield from decision_lines(decision, result)


def decision_lines(decision: Decision, result: Result) -> Iterator[Line]:
    measured = decision.measured
    waived = " (does not block)" if decision.state != State.PASS and not decision.blocks else ""
    name = wording.rule_name(decision, result)
    yield f"  {decision.state}  {name}{waived}", _COLOURS.get(decision.state, "yellow")
    sliced = f" ({wording.counts(measured)})" if measured.slice else ""
    wanted = f"wanted {decision.requirement}"
    yield (
        f"    {measured.metric} {wording.estimate(measured, decision.limits)}{sliced}, {wanted}",
        None,
    )
    yield f"    {decision.explanation} ({', '.join(decision.reasons)})", None
    for position, line in enumerate(decision.advice.splitlines()):
        yield f"    {'' if position else 'next: '}{line}", None


def _notes(result: Result) -> Iterator[Line]:
    run = result.run
    for warning in result.warnings:
        yield f"warning: {warning}", "yellow"
    if usage := wording.model_usage(run.usage):
        yield f"models: {usage}", None
    yield f"run: {run.id} ({wording.run_facts(run)})", None
