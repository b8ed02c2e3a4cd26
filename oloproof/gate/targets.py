"""Find what each rule applies to. It needs no results, so it runs before anything is paid for."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable
from typing import Any

import attrs

from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy, Rule, percent_hint
from oloproof.gate.values import Row, Series, series_of
from oloproof.model.case import Case
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm
from oloproof.model.spec import BODY, changed_parts
from oloproof.model.words import some, suggest


@attrs.frozen
class Target:
    rule: Rule
    series: Series
    arm: Arm
    baseline: Arm | None
    """Only for a comparison rule."""


def find_targets(policy: Policy, pairing: Pairing, idle: Collection[str] = ()) -> list[Target]:
    """An `idle` suite has no test selected: a rule only means it if no other has the metric."""
    suites = {arm.suite.name: arm.suite for arm, _ in pairing.candidates}
    metrics = {name: series_of(suite) for name, suite in suites.items()}
    targets = []
    for rule in policy.rules:
        refuse = _refusal(rule)
        name = _suite_for(rule, metrics, idle, refuse)
        series = metrics[name][rule.metric]
        _check_limit(rule, series, refuse)
        for arm, baseline in pairing.candidates:
            if arm.suite.name != name:
                continue
            if rule.compares:
                _check_baseline(series, baseline, refuse)
            base = baseline if rule.compares else None
            _check_slices(rule, (base or arm).suite.cases, refuse)
            targets.append(Target(rule, series, arm, base))
    return targets


def strict_bodies(pairing: Pairing, targets: Iterable[Target]) -> set[tuple[str, str]]:
    """The suites and systems whose failed asserts are ordinary failures: no rule measures them."""
    measured = {t.arm.suite.name for t in targets if t.series.spec.type_name == BODY}
    return {
        (arm.suite.name, arm.system)
        for arm, _ in pairing.candidates
        if arm.suite.name not in measured
    }


_Refuse = Callable[[str, str], SetupError]


def _refusal(rule: Rule) -> _Refuse:
    return lambda key, problem: SetupError(f'{rule.places[key]}: rule "{rule.id}" {problem}')


def _suite_for(
    rule: Rule, metrics: dict[str, dict[str, Series]], idle: Collection[str], refuse: _Refuse
) -> str:
    if rule.suite is not None and rule.suite not in metrics:
        raise refuse("suite", f'names suite "{rule.suite}"; {suggest(rule.suite, metrics)}')
    eligible = [name for name in metrics if rule.suite in (None, name)]
    having = [name for name in eligible if rule.metric in metrics[name]]
    having = [name for name in having if name not in idle] or having
    if not having:
        known = {metric for name in eligible for metric in metrics[name]}
        criterion, _, power = rule.metric.partition(".pass^")
        hint = suggest(rule.metric, known)
        if power.isdigit() and criterion in known:
            hint = f"that needs a case-scope pass rate and repeats={max(int(power), 2)} or more"
        raise refuse("metric", f'names metric "{rule.metric}"; {hint}')
    if len(having) > 1:
        raise refuse(
            "metric",
            f'names metric "{rule.metric}", which several suites have ({some(having)}); '
            f'add "suite: {having[0]}"',
        )
    return having[0]


def _check_limit(rule: Rule, series: Series, refuse: _Refuse) -> None:
    low, high = series.value_range
    key = "margin" if "margin" in rule.places else rule.kind
    if key == "margin":
        low, high = 0, high - low
    if key in ("min", "max", "margin") and not low <= rule.limit <= high:
        hint = percent_hint(rule.limit) if high == 1 else ""
        raise refuse(key, f"has {key} {rule.limit:g}, outside the range {low:g} to {high:g}{hint}")
    if key == "max_failures" and not series.is_pass_rate:
        raise refuse(key, f'counts failures, but "{rule.metric}" is no pass rate; use min or max')


def _check_baseline(series: Series, baseline: Arm | None, refuse: _Refuse) -> None:
    if baseline is None:
        raise refuse(
            "kind",
            'compares, but there is no baseline; add a system named "baseline", or name one '
            "(--oloproof-baseline=SYSTEM, RUN or BUNDLE; oloproof compare CANDIDATE BASELINE)",
        )
    if problem := unpairable(series, series_of(baseline.suite)):
        raise refuse("metric", f"cannot compare: {problem}; evaluate the baseline again")


def unpairable(series: Series, baseline: dict[str, Series]) -> str | None:
    """Why a metric cannot be compared with the baseline's."""
    if (old := baseline.get(series.name)) is None:
        return f'the baseline has no metric "{series.name}"'
    if old.spec.fingerprint != series.spec.fingerprint:
        parts = some(changed_parts(old.spec.parts, series.spec.parts))
        return f'the evaluator of "{series.name}" differs from the baseline\'s ({parts})'
    return None


def _check_slices(rule: Rule, cases: Collection[Case], refuse: _Refuse) -> None:
    named = [("where", key) for key in rule.where] + ([("by", rule.by)] if rule.by else [])
    for place, key in named:
        values = {_text(case.metadata[key]) for case in cases if key in case.metadata}
        if not values:
            known = {name for case in cases for name in case.metadata}
            raise refuse(place, f'slices on "{key}", which no row has; {suggest(key, known)}')
        for value in map(_text, rule.where[key] if place == "where" else ()):
            if value not in values and value != _NONE:
                raise refuse(
                    place, f'wants {key} "{value}", which no row has; {suggest(value, values)}'
                )
    if rule.where and not any(_selected(rule, case) for case in cases):
        raise refuse("where", "matches no row")


_NONE = "(none)"


def _text(value: Any) -> str:
    """As text, since a spreadsheet's `3` and a policy's `3` differ in type."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _NONE if value is None else as_text(value) if isinstance(value, bool) else str(value)


def _selected(rule: Rule, case: Case) -> bool:
    return all(
        _text(case.metadata.get(key)) in map(_text, values) for key, values in rule.where.items()
    )


def slices(rule: Rule, rows: list[Row]) -> dict[str, list[Row]]:
    """The rows of each slice that a rule with `where` or `by` decides on, by name."""
    names = [f"{key}={'|'.join(map(_text, values))}" for key, values in rule.where.items()]
    chosen = [row for row in rows if _selected(rule, row[0])]
    if rule.by is None or not chosen:
        return {", ".join(names): chosen}
    groups: dict[str, list[Row]] = collections.defaultdict(list)
    for row in chosen:
        value = _text(row[0].metadata.get(rule.by))
        groups[", ".join([*names, f"{rule.by}={value}"])].append(row)
    return dict(sorted(groups.items()))
