"""The summary that a person reads in ten seconds, as lines for any terminal writer."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator

from oloproof.model.case import Trial
from oloproof.model.errors import count, some
from oloproof.model.result import Action, Decision, Gate, Metric, Result, State
from oloproof.model.run import Arm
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
    """Of `pass^1` to `pass^k`, the first is the pass rate itself, and few are of interest."""
    named = {decision.metric for decision in result.decisions}
    listed = list(metrics)
    names = {metric.metric for metric in listed}
    shown = []
    for metric in listed:
        criterion, _, j = metric.metric.rpartition(".pass^")
        last = criterion and f"{criterion}.pass^{int(j) + 1}" not in names
        telling = criterion and metric.estimate != 1 and (last or 1 < int(j) <= 4)
        if not criterion or telling or metric.metric in named:
            shown.append(metric)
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
    def own(record: object) -> bool:
        return (record.suite, record.system) == (arm.suite.name, arm.system)  # type: ignore[attr-defined]

    names = [name for name in (arm.suite.name, arm.system) if name != "default"]
    role = " (the baseline)" if arm.is_baseline and arm.system != "baseline" else ""
    size = count(len({case.id for case in arm.suite.cases}), "case")
    level = f"{result.confidence_level * 100:g}% intervals"
    yield f"{', '.join(names) or 'metrics'}{role}: {size}, {level}", "bold"
    yield from _table(result, filter(own, result.metrics))
    for cost in filter(own, result.costs):
        if spent := wording.spending(cost):
            yield f"  {spent}", None
    for found in filter(own, result.stability):
        for what, ids in ("flaky", found.flaky), ("always failing", found.always_failing):
            if ids:
                yield f"  {what} on {found.criterion} ({len(ids)}): {some(ids, 8)}", None


def _differences(result: Result) -> Iterator[Line]:
    for position, pair in enumerate(result.comparisons):
        if position:
            yield "", None
        suite = f"{pair.suite}, " if pair.suite != "default" else ""
        yield f"{suite}{pair.system} minus {pair.baseline}", "bold"
        own = (m for m in result.differences if (m.suite, m.system) == (pair.suite, pair.system))
        yield from _table(result, own)
        worse = [f"{case} ({', '.join(metrics)})" for case, metrics in pair.worse.items()]
        yield f"  got worse ({len(worse)}): {some(worse, 8) or 'none'}", "red" if worse else None
        if pair.new_cases:
            new = f"({len(pair.new_cases)}): {some(pair.new_cases, 8)}"
            yield f"  new, so counted in thresholds only {new}", None
        if pair.absent_cases:
            absent = f"({len(pair.absent_cases)}): {some(pair.absent_cases, 8)}"
            yield f"  not in the candidate, so missing pairs {absent}", None


def _troubles(result: Result, rerun: Rerun | None) -> Iterator[Line]:
    troubled = list(wording.troubled(result))
    if not troubled:
        return
    several = sum(not arm.is_baseline for arm in result.arms) > 1
    # Those that fail what blocks the release come first.
    blocking = {d.metric.partition(".pass^")[0] for d in result.decisions if d.blocks}
    troubled.sort(
        key=lambda t: all(j.passed or j.criterion not in blocking for j in t[2].judgments)
    )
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
    facts = [run.status.value, *["resumed"] * bool(run.resumed)]
    if run.shard:
        facts.append("shard {}/{}".format(*run.shard))
    yield f"run: {run.id} ({', '.join(facts)})", None
