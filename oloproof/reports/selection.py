"""Which of a result's records a report shows, and in which order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from oloproof.model.result import Action, Cost, Decision, Gate, Metric, Result, Stability, State

_Record = TypeVar("_Record", Metric, Cost, Stability)


def of_arm(records: Iterable[_Record], suite: str, system: str) -> list[_Record]:
    return [record for record in records if (record.suite, record.system) == (suite, system)]


def worth_showing(result: Result, metrics: Iterable[Metric]) -> Iterator[Metric]:
    """Of `pass^1` to `pass^k`, the first is the pass rate itself, and few are of interest."""
    named = {decision.metric for decision in result.decisions}
    listed = list(metrics)
    highest = max((metric.power or 0 for metric in listed), default=0)
    for metric in listed:
        is_of_interest = metric.estimate != 1 and metric.power in (2, 3, 4, highest)
        if metric.power is None or is_of_interest or metric.metric in named:
            yield metric


def urgency(decision: Decision) -> tuple[bool, bool, bool]:
    """Sorts what blocks first, and within that what failed."""
    return not decision.blocks, decision.state is State.PASS, decision.state is not State.FAIL


def unmet_rules(gate: Gate) -> dict[State, list[str]]:
    """The ids of the rules that made the gate block or warn, by their state, the worst first."""
    warns = gate.release_action is Action.WARN
    decisions = [decision for decision in gate.decisions if decision.blocks or warns]
    found = {
        state: list(dict.fromkeys(d.rule_id for d in decisions if d.state is state))
        for state in (State.FAIL, State.MANUAL_REVIEW, State.INSUFFICIENT_EVIDENCE)
    }
    return {state: rule_ids for state, rule_ids in found.items() if rule_ids}
