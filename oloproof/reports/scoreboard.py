"""The one table that sets several systems side by side: quality, cost, tokens and latency."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import attrs

from oloproof.model.result import Metric, Result
from oloproof.model.run import Arm
from oloproof.reports import wording

MISSING = "*"
"""Marks an estimate that stands without its interval, where some values are missing."""
_UNKNOWN = "-"
_SPENDING: dict[str, tuple[str, Callable[[float], str]]] = {
    "cost": ("cost", wording.money),
    "tokens": ("total_tokens", "{:,}".format),
    "median latency": ("latency_median", wording.seconds),
    "p95 latency": ("latency_p95", wording.seconds),
}
"""The rows below the metrics, each with its field of `Cost` and the way to write it."""


@attrs.frozen
class Scoreboard:
    systems: list[str]
    rows: list[list[str]]
    """Each has what was measured, and then a cell for each system."""


def compared_arms(result: Result) -> list[Arm]:
    """The arms of the suites that this run played with several systems."""
    played = [arm for arm in result.arms if wording.was_played(result, arm.system)]
    suites = [arm.suite.name for arm in played]
    return [arm for arm in played if suites.count(arm.suite.name) > 1]


def scoreboard(result: Result, *, with_intervals: bool = True) -> Scoreboard | None:
    """None where there is only one system. It names no winner, since that is a rule's job."""
    arms = compared_arms(result)
    if not arms:
        return None
    systems = list(dict.fromkeys(arm.system for arm in arms))
    suites = list(dict.fromkeys(arm.suite.name for arm in arms))
    rows = []
    for suite in suites:
        prefix = f"{suite}: " if len(suites) > 1 else ""
        own = [arm for arm in arms if arm.suite.name == suite]
        for name, cells in _measures(result, own, with_intervals):
            rows.append([prefix + name, *(cells.get(system, _UNKNOWN) for system in systems)])
    names = {arm.system: wording.own_name(arm) for arm in arms}
    if len(set(names.values())) == len(systems):
        systems = list(names.values())
    return Scoreboard(systems, rows)


def _measures(
    result: Result, arms: list[Arm], with_intervals: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows of one suite, each with its cells by system."""
    metrics = [metric for arm in arms for metric in wording.of_arm(result.metrics, arm)]
    named = {decision.metric for decision in result.decisions}
    shown = (m for m in wording.worth_showing(result, metrics) if not m.power or m.metric in named)
    for name in dict.fromkeys(metric.metric for metric in shown):
        yield name, {m.system: _estimate(m, with_intervals) for m in metrics if m.metric == name}
    costs = [cost for arm in arms for cost in wording.of_arm(result.costs, arm)]
    for name, (field, write) in _SPENDING.items():
        values = {cost.system: getattr(cost, field) for cost in costs}
        yield name, {system: write(value) for system, value in values.items() if value is not None}


def _estimate(metric: Metric, with_interval: bool) -> str:
    """A system that crashed on its hard cases must not look the best."""
    if not with_interval:
        return wording.estimate(metric).partition(" ")[0] + (MISSING if metric.n_missing else "")
    missing = f" ({metric.n_missing:,} missing)" if metric.n_missing else ""
    return wording.estimate(metric) + missing
