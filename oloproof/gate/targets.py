"""What each rule applies to: its metrics, its systems, and the cases that `where` and `by` pick.

None of this needs results, so a policy that does not fit is refused before anything is paid for.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping

import attrs

from oloproof.gate.pairing import Pairing, unpairable
from oloproof.gate.policy import EVERY, NO_VALUE, Policy, Rule, percent_hint, slice_value
from oloproof.metrics.values import Row, Series, pairwise_series, series_of
from oloproof.model.case import Case
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, Suite
from oloproof.model.words import some, suggest


@attrs.frozen
class Target:
    """One rule, with one metric and one system that it decides on."""

    rule: Rule
    """Its `metric` is the series' name, also where the policy has `"*"`."""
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


def find_targets(policy: Policy, pairing: Pairing) -> list[Target]:
    """Each rule with each metric and system that it decides on. One that fits none is refused."""
    suites = {arm.suite.name: arm.suite for arm, _ in pairing.candidates}
    every = [*suites.values(), *(old for old, _ in pairing.successors)]
    known = {spec.criterion for suite in every for spec in suite.specs}
    known.update(suite.name for suite in every)
    for name, place in policy.report_only.items():
        if name != EVERY and name not in known:
            raise SetupError(f'{place}: report_only names "{name}"; {suggest(name, known)}')
    targets = []
    for rule in policy.rules:
        if rule.suite is not None and rule.suite not in suites:
            raise rule.error("suite", f'names suite "{rule.suite}"; {suggest(rule.suite, suites)}')
        named = {name: found for name in suites if (found := policy.named(rule, suites[name]))}
        if not named:
            raise _unknown_metric(rule, suites.values())
        if len(named) > 1 and rule.metric != EVERY:
            raise rule.error(
                "metric",
                f'names metric "{rule.metric}", which several suites have ({some(named)}); '
                f'add "suite: {next(iter(named))}"',
            )
        targets += _targets_of(rule, named, pairing)
    return targets


def _targets_of(rule: Rule, named: Mapping[str, list[Series]], pairing: Pairing) -> list[Target]:
    """`named` has the rule's metrics, by suite."""
    found = []
    for arm, baseline in pairing.candidates:
        for series in named.get(arm.suite.name, ()):
            own = attrs.evolve(rule, metric=series.name)
            series = attrs.evolve(series, low_is_good=rule.lower_is_better)
            _check_test(own, series)
            if arm.reuses and rule.metric == EVERY and rule.compares and series.is_timed:
                continue  # The account holds it, on the turns that were live.
            if arm.reuses:
                _check_reuse(own, series)
            found.append(Target(own, series, arm, baseline if rule.needs_baseline else None))
    if rule.needs_baseline:
        if rule.metric == EVERY:
            # A new suite or check has nothing to be compared with. The account then holds it.
            found = list(filter(_baseline_has_metric, found)) or found
        for target in found:
            _check_baseline(target)
    sides = {id(arm): arm for target in found for arm in (target.arm, target.baseline) if arm}
    _check_slices(rule, [case for arm in sides.values() for case in arm.suite.cases])
    # With several suites, `where` may pick rows from only some of them.
    return [t for t in found if any(selects(rule, case) for case in t.arm.suite.cases)] or found


def _baseline_has_metric(target: Target) -> bool:
    return target.baseline is not None and target.series.name in series_of(target.baseline.suite)


def _unknown_metric(rule: Rule, suites: Iterable[Suite]) -> SetupError:
    if rule.metric == EVERY:
        return rule.error("metric", 'names "*", but no evaluator has a pass rate for it to gate')
    eligible = [suite for suite in suites if rule.suite in (None, suite.name)]
    known = {name for suite in eligible for name in series_of(suite) | pairwise_series(suite)}
    criterion, _, power = rule.metric.partition(".pass^")
    hint = suggest(rule.metric, known)
    if power.isdigit() and criterion in known:
        hint = f"that needs a case-scope pass rate and repeats={max(int(power), 2)} or more"
    return rule.error("metric", f'names metric "{rule.metric}"; {hint}')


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


def _check_reuse(rule: Rule, series: Series) -> None:
    """Refuse a rule that needs the model to be sampled anew.

    A run that reuses replies says nothing new about a level. And a change that was fitted to the
    baseline's failures gets a second draw on just those, so a gain proves nothing.
    """
    if rule.kind in ("min", "max", "superiority"):
        raise rule.error(
            "kind",
            f"has {rule.kind}, which reused replies cannot show, since the model is not sampled "
            "anew; use non_inferiority, max_regressions or max_failures here, or run it live",
        )
    if rule.compares and series.is_timed:
        raise rule.error(
            "kind",
            "compares latency, which reused replies do not have; count it with max_failures or "
            "max_regressions here, or run it live",
        )


def _check_baseline(target: Target) -> None:
    rule = target.rule
    if target.baseline is None:
        raise rule.error(
            "kind",
            'compares, but there is no baseline; add a system named "baseline", or name one '
            "(--oloproof-baseline=SYSTEM, RUN or BUNDLE; oloproof compare CANDIDATE BASELINE)",
        )
    if problem := unpairable(target.series, series_of(target.baseline.suite)):
        raise rule.error("metric", f"cannot compare: {problem}; evaluate the baseline again")


def selects(rule: Rule, case: Case) -> bool:
    """Whether a case has what the rule's `where` asks for."""
    for key, wanted in rule.where.items():
        values = _values(case, key)
        # A tag that is switched off is no tag, also as a spreadsheet writes that.
        if all(_folded(value) in ("", "false") for value in values):
            values.add(NO_VALUE)
        if values.isdisjoint(wanted):
            return False
    return True


def slices(rule: Rule, rows: list[Row]) -> dict[str | None, list[Row]]:
    """The rows of each slice that a rule decides on, by name. None names the whole suite."""
    if not rule.where and rule.by is None:
        return {None: rows}
    names = [f"{key}={'|'.join(values)}" for key, values in rule.where.items()]
    chosen = [row for row in rows if selects(rule, row[0])]
    if rule.by is None or not chosen:
        return {", ".join(names): chosen}
    groups: dict[str, list[Row]] = collections.defaultdict(list)
    for row in chosen:
        for value in _values(row[0], rule.by):
            groups[", ".join([*names, f"{rule.by}={value}"])].append(row)
    return {name: groups[name] for name in sorted(groups)}


def _values(case: Case, key: str) -> set[str]:
    """A row whose value is a list, such as of tags, has each value in it."""
    found = case.metadata.get(key)
    if isinstance(found, list | tuple):
        return set(map(slice_value, found)) or {NO_VALUE}
    return {slice_value(found)}


def _check_slices(rule: Rule, cases: Collection[Case]) -> None:
    """Refuse what would leave a row out of its slice for the sake of a typing slip."""
    sliced = [("where", key, wanted) for key, wanted in rule.where.items()]
    if rule.by is not None:
        sliced.append(("by", rule.by, ()))
    for place, key, wanted in sliced:
        keys = {name: case for case in cases for name in case.metadata}
        holders = [case for case in cases if key in case.metadata]
        values = {value: case for case in holders for value in sorted(_values(case, key))}
        # A rule may leave out the rows with some tag, while no row has that tag.
        if not holders and NO_VALUE not in wanted:
            raise rule.error(place, f'slices on "{key}", which no row has; {suggest(key, keys)}')
        if slip := _misspelling([key], keys):
            raise rule.error(place, f"slices on {slip}")
        for value in wanted:
            if value not in values and value != NO_VALUE:
                hint = suggest(value, values)
                raise rule.error(place, f'wants {key} "{value}", which no row has; {hint}')
        # `by` wants every value, each as it is first spelt.
        firsts = {_folded(value): value for value in reversed(values)}
        if slip := _misspelling(wanted or firsts.values(), values):
            raise rule.error(place, f"wants {key} {slip}{', or list both' if wanted else ''}")
    if rule.where and not any(selects(rule, case) for case in cases):
        raise rule.error("where", "matches no row")


def _misspelling(right: Collection[str], found: Mapping[str, Case]) -> str | None:
    """Describes a word of a case that differs from a right one only by letter case or spaces."""
    spellings = {_folded(word): word for word in right}
    listed = set(right)
    for word, case in found.items():
        if word not in listed and (meant := spellings.get(_folded(word))) is not None:
            return f'"{meant}", but case "{case.id}" has "{word}"; spell them alike'
    return None


def _folded(text: str) -> str:
    return str(text).strip().casefold()
