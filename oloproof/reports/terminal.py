"""The summary that a person reads in ten seconds, as lines for any terminal writer."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator

from oloproof.model.case import Trial
from oloproof.model.masking import redacted
from oloproof.model.result import Action, Decision, Gate, Metric, Result, State, TurnCount
from oloproof.model.run import Arm
from oloproof.model.words import count, some
from oloproof.reports import causes, selection, wording

Line = tuple[str, str | None]
"""Text, and its style: `bold`, `green`, `red` or `yellow`."""

_RerunCommand = Callable[[Trial], str]

_SHOWN = 5
_COLOURS = {State.PASS: "green", State.FAIL: "red", Action.ALLOW: "green", Action.BLOCK: "red"}


def summary(result: Result, rerun: _RerunCommand | None = None) -> Iterator[Line]:
    """Everything but the gate's line. `rerun` gives the command that plays one trial again."""
    result = redacted(result)
    sections = [
        *(_arm(result, arm) for arm in result.arms),
        _differences(result),
        _failures(result, rerun),
        _shrunk(result),
        _rules(result),
        _notes(result),
    ]
    return _joined(sections)


def failure_lines(result: Result, limit: int) -> Iterator[Line]:
    """The causes alone, each with its cases."""
    result = redacted(result)
    return _joined([_failures(result, None, limit, with_cases=True), _shrunk(result)])


def _joined(sections: Iterable[Iterable[Line]]) -> Iterator[Line]:
    for position, lines in enumerate(filter(None, map(list, sections))):
        if position:
            yield "", None
        for text, style in lines:
            # Only the indent starts a line: a name with a line break cannot pose as our output.
            yield wording.printable(text).replace("\n", "\\n"), style


def gate_line(gate: Gate) -> Line:
    """Give it the gate of a redacted result: what blocks may quote an error."""
    reason = wording.printable(" ".join(wording.gate_reason(gate).split()))
    text = f"oloproof gate: {gate.release_action} (exit {gate.exit_code}): {reason}"
    return text, _COLOURS.get(gate.release_action, "yellow")


def summary_text(result: Result) -> str:
    result = redacted(result)
    closing = [("", None), gate_line(result.gate)] if result.gate else []
    return "\n".join(text for text, _ in [*summary(result), *closing])


def _table(result: Result, metrics: Iterable[Metric]) -> Iterator[Line]:
    shown = list(selection.worth_showing(result, metrics))
    width = max((len(metric.metric) for metric in shown), default=0)
    for metric in shown:
        yield (
            f"  {metric.metric:<{width}}  {wording.estimate(metric)}  {wording.counts(metric)}",
            None,
        )
        if len(metric.by_turn) > 1:
            yield f"  {'':<{width}}  by turn {some(map(_on_turn, metric.by_turn), 8)}", None
        if tally := wording.preferences(metric):
            yield f"  {'':<{width}}  {tally}", None


def _on_turn(turn: TurnCount) -> str:
    value = "none" if turn.estimate is None else format(turn.estimate, ".2f")
    missing = f" ({turn.n_missing} missing)" if turn.n_missing else ""
    return f"{turn.turn}: {value}{missing}"


def _arm(result: Result, arm: Arm) -> Iterator[Line]:
    key = arm.suite.name, arm.system
    yield f"{wording.arm_name(arm)}: {wording.size(arm)}, {wording.level(result)}s", "bold"
    yield from _table(result, selection.of_arm(result.metrics, *key))
    for spent in filter(None, map(wording.spending, selection.of_arm(result.costs, *key))):
        yield f"  {spent}", None
    for what, ids in wording.instability(result, arm):
        yield f"  {what} ({len(ids)}): {some(ids, 8)}", None


def _differences(result: Result) -> Iterator[Line]:
    for position, pair in enumerate(result.comparisons):
        if position:
            yield "", None
        suite = f"{pair.suite}, " if pair.suite != "default" else ""
        yield f"{suite}{pair.system} minus {pair.baseline}", "bold"
        yield from _table(result, selection.of_arm(result.differences, pair.suite, pair.system))
        for what, ids in wording.pairing(pair).items():
            alarm = "red" if ids and what == "got worse" else None
            yield f"  {what} ({len(ids)}): {some(ids, 8) or 'none'}", alarm


def _failures(
    result: Result, rerun: _RerunCommand | None, limit: int = _SHOWN, *, with_cases: bool = False
) -> Iterator[Line]:
    shown = causes.leading(result, limit)
    if not shown:
        return
    yield f"failing or missing: {causes.headline(result)}", "bold"
    width = len(f"{len(shown[0].trials):,}")
    margin = " " * (width + 4)
    for cause in shown:
        place = causes.place(cause, result)
        where = f" [{place}]" if place else ""
        yield f"  {len(cause.trials):>{width},}  {causes.title(cause)}{where}", None
        for phrase in causes.details(cause):
            yield margin + phrase, None
        if with_cases and len(cause.case_ids) > 1:
            yield f"{margin}cases: {some(cause.case_ids, 12)}", None
    if hidden := len(causes.causes(result.failure_groups)) - len(shown):
        every = f"oloproof failures {result.run.id} --limit {hidden + len(shown)}"
        yield f"  and {count(hidden, 'other cause')}: {every}", None
    _, _, trial = causes.find_trial(result, shown[0].first.example)
    if trial.node_id:
        command = rerun(trial) if rerun else shlex.join(["pytest", trial.node_id])
        yield f"  rerun one: {command}", None
    reading = ["oloproof", "inspect", result.run.id, "--case", trial.case_id]
    yield f"  read one:  {shlex.join(reading)}", None


def _shrunk(result: Result) -> Iterator[Line]:
    for shrunk in causes.shrunk_scripts(result):
        yield f"shrunk: {causes.shrunk_title(shrunk)}", "bold"
        for text in causes.shrunk_turns(shrunk):
            yield f"  {text}", None
        if shrunk.note:
            yield f"  {shrunk.note}", None
        yield f"  keep it: {causes.pin_command(shrunk, result)}", None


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
    found = f"{measured.metric} {wording.estimate(measured, decision.limits)}"
    if measured.slice:
        found += f" ({wording.counts(measured)})"
    if decision.adjusted:
        found += f" by the judge, {wording.adjusted(decision)} adjusted"
    yield f"    {found}, wanted {decision.requirement}", None
    yield f"    {decision.explanation} ({', '.join(decision.reasons)})", None
    for what, ids in wording.regressions(decision).items():
        yield f"    {what} ({len(ids)}): {some(ids, 8)}", "red" if what == "broke" else None
    for note in decision.notes:
        yield f"    {note}", None
    for position, line in enumerate(decision.advice.splitlines()):
        yield f"    {'' if position else 'next: '}{line}", None


def _notes(result: Result) -> Iterator[Line]:
    run = result.run
    if run.failed_tests:
        yield f"{wording.ordinary_failures(run)}: {some(run.failed_tests, 3)}", "red"
    for warning in result.warnings:
        yield f"warning: {warning}", "yellow"
    for note in result.notes:
        yield note, None
    if usage := wording.model_usage(run.usage):
        yield f"models: {usage}", None
    if cost := wording.run_cost(result):
        yield f"cost: {cost}", None
    yield f"run: {run.id} ({wording.run_facts(run)})", None
