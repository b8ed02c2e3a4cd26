"""One rule, followed unit by unit through a run that may stop early."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from oloproof import stats
from oloproof.gate.limits import window
from oloproof.gate.measure import early_tail
from oloproof.gate.policy import Policy
from oloproof.gate.slices import slices
from oloproof.gate.table import Table
from oloproof.gate.targets import Target
from oloproof.gate.values import Cell, Row, Unknown, range_of, unit_of, units_of
from oloproof.model.validation import Validation

Window = tuple[float | None, float | None]


@attrs.frozen(kw_only=True)
class _Limits:
    """A rule's limits, on the scale of the values that the run observes."""

    passing: Window
    """The rule passes when the interval is inside these."""
    failing: Window
    """It fails when the interval is wholly outside these."""
    pass_tail: float
    fail_tail: float


class _Slice:
    """The bets on one slice, whose values are scaled to run from 0 to 1."""

    def __init__(self, limits: _Limits, value_range: tuple[float, float], largest: int) -> None:
        self.observed = 0
        self.missing = 0
        self._range = value_range
        self._largest = largest
        # Bets that the mean is under a limit are made on the values' distances from the top.
        self._over: list[stats.Bet] = []
        self._under: list[stats.Bet] = []
        low, high = value_range
        self._to_pass = []
        self._to_fail = []
        least, most = limits.passing
        if least is not None and least > low:
            self._to_pass.append(self._bet(self._over, least - low, limits.pass_tail))
        if most is not None and most < high:
            self._to_pass.append(self._bet(self._under, high - most, limits.pass_tail))
        least, most = limits.failing
        if least is not None and least > low:
            self._to_fail.append(self._bet(self._under, high - least, limits.fail_tail))
        if most is not None and most < high:
            self._to_fail.append(self._bet(self._over, most - low, limits.fail_tail))

    def _bet(self, side: list[stats.Bet], distance: float, tail: float) -> stats.Bet:
        low, high = self._range
        bet = stats.Bet(distance / (high - low), self._largest, tail)
        side.append(bet)
        return bet

    def add(self, cells: Sequence[Cell]) -> None:
        least, most, size = unit_of(cells)
        missing = sum(isinstance(cell, Unknown) for cell in cells)
        self.missing += missing
        self.observed += size - missing
        low, high = self._range
        for bet in self._over:
            bet.add(max(least - low * size, 0) / (high - low), size)
        for bet in self._under:
            bet.add(max(high * size - most, 0) / (high - low), size)

    @property
    def passes(self) -> bool:
        return all(bet.won for bet in self._to_pass)

    @property
    def fails(self) -> bool:
        return any(bet.won for bet in self._to_fail)


class Watch:
    """A rule on an interval. Its bets are won exactly when the gate's own interval decides it."""

    def __init__(
        self, target: Target, policy: Policy, planned: list[Row], by_trial: bool, limits: _Limits
    ) -> None:
        self.target = target
        self.failed = False
        self._by_trial = by_trial
        self._allowed = policy.missing_allowed(target.rule)
        value_range = range_of(target.series, target.baseline)
        self._slices = {
            name: _Slice(limits, value_range, max(map(len, units_of(rows, by_trial)), default=1))
            for name, rows in slices(target.rule, planned).items()
        }
        self._open = set(self._slices)

    @property
    def passed(self) -> bool:
        return not self._open

    def add(self, rows: list[Row]) -> None:
        """Take the rows of the next unit of the order, and look again."""
        for name, chosen in slices(self.target.rule, rows).items():
            if not chosen:
                continue
            part = self._slices[name]
            for cells in units_of(chosen, self._by_trial):
                part.add(cells)
            decidable = part.observed > 0 and (
                self._allowed is None
                or part.missing / (part.missing + part.observed) <= self._allowed
            )
            if decidable and part.passes:
                self._open.discard(name)
            else:
                self._open.add(name)
                self.failed = self.failed or (decidable and part.fails)


class CountWatch:
    """A `max_failures` rule. Its cases are all played, but its FAIL can spare the rest."""

    passed = True

    def __init__(self, target: Target, policy: Policy) -> None:
        self.target = target
        self.failed = False
        self._failures: collections.Counter[str | None] = collections.Counter()

    def add(self, rows: list[Row]) -> None:
        for name, chosen in slices(self.target.rule, rows).items():
            self._failures[name] += sum(cells.count(0.0) for _, cells in chosen)
            self.failed = self.failed or self._failures[name] > self.target.rule.limit


def watch(
    target: Target, policy: Policy, validations: Sequence[Validation], by_round: bool
) -> Watch | CountWatch | None:
    """None for a rule that cannot be decided before the end."""
    rule = target.rule
    if rule.requires_manual_review or rule.kind == "max_regressions":
        return None
    judged = target.series.spec.is_judge and policy.require_validated_evaluators
    if judged:
        return None
    if rule.counts:
        # Missing values could yet leave such a rule undecided, and its FAIL would not stand.
        return CountWatch(target, policy) if policy.missing_allowed(rule) is None else None
    if not _can_bet(target, policy, by_round):
        return None
    planned = Table().rows(target.series, target.arm, target.baseline, by_round)
    tail = early_tail(policy)
    limits = _Limits(
        passing=window(rule),
        failing=window(rule),
        pass_tail=tail,
        fail_tail=tail / len(slices(rule, planned)),
    )
    return Watch(target, policy, planned, by_round, limits)


def _can_bet(target: Target, policy: Policy, by_round: bool) -> bool:
    """Whether each unit of the order is a fair draw, of a size that is known beforehand."""
    series = target.series
    suite = target.arm.suite
    if series.is_pairwise:
        return False
    if by_round and (series.power or policy.population_of(target.rule) != "dataset"):
        return False
    if series.spec.scope == "turn" and any(not suite.planned_turns(c) for c in suite.cases):
        return False
    if target.baseline is None:
        return True
    trials = collections.Counter(case.id for case in target.baseline.suite.cases)
    if by_round and len(set(trials.values())) > 1:
        return False
    # A case that the candidate lacks has no place in the order, and must not be passed over.
    return trials.keys() <= {case.id for case in suite.cases}
