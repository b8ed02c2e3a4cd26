"""Find what each rule applies to. It needs no results, so it runs before anything is paid for."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import attrs

from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy, Rule, percent_hint
from oloproof.gate.slices import check_slices, selects
from oloproof.gate.values import Series, pairwise_series, series_of
from oloproof.model.case import Case
from oloproof.model.run import Arm
from oloproof.model.spec import BODY, changed_parts
from oloproof.model.words import some, suggest


@attrs.frozen
class Target:
    """One rule, and one system that it decides on."""

    rule: Rule
    series: Series
    arm: Arm
    baseline: Arm | None
    """Only for a rule that needs one."""

    def cases(self) -> list[Case]:
        """The system's planned trials on whose values the rule rests."""
        chosen = [case for case in self.arm.suite.cases if selects(self.rule, case)]
        if self.baseline is None:
            return chosen
        paired = {case.id for case in self.baseline.suite.cases}
        return [case for case in chosen if case.id in paired]


def find_targets(policy: Policy, pairing: Pairing, idle: Collection[str] = ()) -> list[Target]:
    """An `idle` suite has no test selected: a rule only means it if no other has the metric."""
    suites = {arm.suite.name: arm.suite for arm, _ in pairing.candidates}
    metrics = {name: series_of(suite) | pairwise_series(suite) for name, suite in suites.items()}
    targets = []
    for rule in policy.rules:
        name = _suite_for(rule, metrics, idle)
        series = attrs.evolve(metrics[name][rule.metric], low_is_good=rule.lower_is_better)
        _check_test(rule, series)
        for arm, baseline in pairing.candidates:
            if arm.suite.name != name:
                continue
            if not rule.needs_baseline:
                check_slices(rule, arm.suite.cases)
                targets.append(Target(rule, series, arm, None))
                continue
            checked = _check_baseline(rule, series, baseline)
            check_slices(rule, [*arm.suite.cases, *checked.suite.cases])
            targets.append(Target(rule, series, arm, checked))
    return targets


def strict_bodies(pairing: Pairing, targets: Iterable[Target]) -> set[tuple[str, str]]:
    """The suites and systems whose failed asserts are ordinary failures: no rule measures them."""
    measured = {t.arm.suite.name for t in targets if t.series.spec.type_name == BODY}
    return {
        (arm.suite.name, arm.system)
        for arm, _ in pairing.candidates
        if arm.suite.name not in measured
    }


def _suite_for(rule: Rule, metrics: dict[str, dict[str, Series]], idle: Collection[str]) -> str:
    if rule.suite is not None and rule.suite not in metrics:
        raise rule.error("suite", f'names suite "{rule.suite}"; {suggest(rule.suite, metrics)}')
    eligible = [name for name in metrics if rule.suite in (None, name)]
    having = [name for name in eligible if rule.metric in metrics[name]]
    having = [name for name in having if name not in idle] or having
    if not having:
        known = {metric for name in eligible for metric in metrics[name]}
        criterion, _, power = rule.metric.partition(".pass^")
        hint = suggest(rule.metric, known)
        if power.isdigit() and criterion in known:
            hint = f"that needs a case-scope pass rate and repeats={max(int(power), 2)} or more"
        raise rule.error("metric", f'names metric "{rule.metric}"; {hint}')
    if len(having) > 1:
        raise rule.error(
            "metric",
            f'names metric "{rule.metric}", which several suites have ({some(having)}); '
            f'add "suite: {having[0]}"',
        )
    return having[0]


def _check_test(rule: Rule, series: Series) -> None:
    """Refuse a test that does not fit the metric."""
    if series.is_pairwise and not rule.compares:
        raise rule.error(
            "metric",
            f'names "{rule.metric}", which compares two systems; give it a kind: superiority, '
            "non_inferiority or equivalence",
        )
    low, high = series.value_range
    key = "margin" if "margin" in rule.places else rule.kind
    if key == "margin":
        high = high if series.is_pairwise else high - low
        low = 0
    if key in ("min", "max", "margin") and not low <= rule.limit <= high:
        hint = percent_hint(rule.limit) if high == 1 else ""
        raise rule.error(
            key, f"has {key} {rule.limit:g}, outside the range {low:g} to {high:g}{hint}"
        )
    if rule.counts and not series.is_pass_rate:
        instead = "kind: non_inferiority" if rule.needs_baseline else "min or max"
        raise rule.error(
            key, f'counts failures, but "{rule.metric}" is no pass rate; use {instead}'
        )


def _check_baseline(rule: Rule, series: Series, baseline: Arm | None) -> Arm:
    if baseline is None:
        raise rule.error(
            "kind" if rule.compares else rule.kind,
            'compares, but there is no baseline; add a system named "baseline", or name one '
            "(--oloproof-baseline=SYSTEM, RUN or BUNDLE; oloproof compare CANDIDATE BASELINE)",
        )
    if problem := unpairable(series, series_of(baseline.suite)):
        raise rule.error("metric", f"cannot compare: {problem}; evaluate the baseline again")
    return baseline


def unpairable(series: Series, baseline: dict[str, Series]) -> str | None:
    """Why a metric cannot be compared with the baseline's."""
    if series.is_pairwise:
        return None
    if (old := baseline.get(series.name)) is None:
        return f'the baseline has no metric "{series.name}"'
    if old.spec.fingerprint != series.spec.fingerprint:
        parts = some(changed_parts(old.spec.parts, series.spec.parts))
        return f'the evaluator of "{series.name}" differs from the baseline\'s ({parts})'
    return None
