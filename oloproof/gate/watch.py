"""One rule, followed unit by unit through a run that may stop early."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import attrs

from oloproof import stats
from oloproof.gate.calibration import Calibration, calibrate
from oloproof.gate.copies import Copies
from oloproof.gate.differences import lacking_trials
from oloproof.gate.limits import window
from oloproof.gate.policy import Policy
from oloproof.gate.targets import Target, slices
from oloproof.metrics.measure import Table, early_tail
from oloproof.metrics.values import Cell, Row, Unknown, range_of, unit_of, units_of
from oloproof.model.result import State
from oloproof.model.run import Arm
from oloproof.model.validation import Validation

Window = tuple[float | None, float | None]

_BISECTIONS = 11


@attrs.frozen(kw_only=True)
class _Limits:
    """A rule's limits, on the scale of the values that the run observes."""

    passing: Window
    """The rule passes when the interval is inside these."""
    failing: Window
    """It fails when the interval is wholly outside these."""
    pass_tail: float
    fail_tail: float


class _Claim:
    """A bet that the mean lies past a limit, seen from one end of the values' range."""

    def __init__(self, limit: float, start: float, end: float, largest: int, tail: float) -> None:
        self._start = start
        self._width = end - start
        self.bet = stats.Bet((limit - start) / self._width, largest, tail)

    def add(self, least: float, most: float, size: int, *, hopeful: bool = False) -> None:
        """Missing values count against the claim, unless it is `hopeful`."""
        distances = [(total - self._start * size) / self._width for total in (least, most)]
        self.bet.add(max(max(distances) if hopeful else min(distances), 0), size)


class _Slice:
    """The bets on one slice. It passes on all of one kind, and fails on any of the other."""

    def __init__(self, limits: _Limits, value_range: tuple[float, float], largest: int) -> None:
        self.observed = 0
        self.missing = 0
        self.to_pass: list[_Claim] = []
        self.to_fail: list[_Claim] = []
        low, high = value_range
        least, most = limits.passing
        if least is not None and least > low:
            self.to_pass.append(_Claim(least, low, high, largest, limits.pass_tail))
        if most is not None and most < high:
            self.to_pass.append(_Claim(most, high, low, largest, limits.pass_tail))
        least, most = limits.failing
        if least is not None and least > low:
            self.to_fail.append(_Claim(least, high, low, largest, limits.fail_tail))
        if most is not None and most < high:
            self.to_fail.append(_Claim(most, low, high, largest, limits.fail_tail))

    def add(self, cells: Sequence[Cell], missing_fails: bool) -> None:
        least, most, size = unit_of(cells)
        missing = sum(isinstance(cell, Unknown) for cell in cells)
        self.missing += missing
        self.observed += size - missing
        for claim in self.to_pass:
            claim.add(least, most, size)
        for claim in self.to_fail:
            claim.add(least, most, size, hopeful=missing_fails)


class Watch:
    """A rule on an interval. Its bets are won exactly when the gate's own interval decides it."""

    def __init__(
        self,
        target: Target,
        policy: Policy,
        planned: list[Row],
        by_trial: bool,
        limits: _Limits,
        calibration: Calibration | None,
    ) -> None:
        self.target = target
        self.failed = False
        self._by_trial = by_trial
        self._allowed = policy.missing_allowed(target.rule)
        # Where an undecided rule only warns, losing a value must not get a run past its FAIL.
        self._missing_fails = State.INSUFFICIENT_EVIDENCE not in policy.block_on
        value_range = range_of(target.series, target.baseline)
        self._slices = {
            name: _Slice(limits, value_range, max(map(len, units_of(rows, by_trial)), default=1))
            for name, rows in slices(target.rule, planned).items()
        }
        self._open = set(self._slices)
        self._copies: dict[str | None, Copies] = {}
        if calibration is not None:
            self._copies = {name: Copies(calibration, by_trial=by_trial) for name in self._slices}

    @property
    def passed(self) -> bool:
        return not self._open

    def add(self, arm: Arm, rows: list[Row]) -> None:
        """Take the rows of the next unit of the order, and look again."""
        for name, chosen in slices(self.target.rule, rows).items():
            if not chosen:
                continue
            part = self._slices[name]
            for cells in units_of(chosen, self._by_trial):
                part.add(cells, self._missing_fails)
            if copies := self._copies.get(name):
                copies.add(arm, chosen)
                # The gate's interval is now wider than the one that the limits were moved for.
                if copies.chance:
                    self._open.add(name)
                    continue
            decidable = part.observed > 0 and (
                self._allowed is None
                or part.missing / (part.missing + part.observed) <= self._allowed
            )
            if decidable and all(claim.bet.won for claim in part.to_pass):
                self._open.discard(name)
                continue
            self._open.add(name)
            if (decidable or self._missing_fails) and any(c.bet.won for c in part.to_fail):
                self.failed = True


class CountWatch:
    """A `max_failures` rule. Its cases are all played, but its FAIL can spare the rest."""

    passed = True

    def __init__(self, target: Target) -> None:
        self.target = target
        self.failed = False
        self._failures: collections.Counter[str | None] = collections.Counter()

    def add(self, arm: Arm, rows: list[Row]) -> None:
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
    calibration = calibrate(rule, target.series, policy, validations)
    if calibration is not None and not calibration.carries:
        return None
    if rule.counts:
        # Missing values could yet leave such a rule undecided, and its FAIL would not stand.
        return CountWatch(target) if policy.missing_allowed(rule) is None else None
    if not _can_bet(target, policy, by_round):
        return None
    planned = Table().rows(target.series, target.arm, target.baseline, by_round)
    # Every slice must pass, but any one may fail, so only a FAIL shares out its error.
    pass_tail = early_tail(policy)
    fail_tail = pass_tail / len(slices(rule, planned))
    if calibration is None:
        limits = _Limits(
            passing=window(rule), failing=window(rule), pass_tail=pass_tail, fail_tail=fail_tail
        )
    else:
        limits = _on_the_judges_scale(target, calibration, pass_tail / 2, fail_tail / 2)
    return Watch(target, policy, planned, by_round, limits, calibration)


def _on_the_judges_scale(
    target: Target, calibration: Calibration, pass_tail: float, fail_tail: float
) -> _Limits:
    """The judge's figures beyond which people's are beyond the rule's limits.

    Moving a limit may miss with each tail given, and the bets may miss with as much again.
    """
    low, high = range_of(target.series, target.baseline)
    least, most = window(target.rule)

    def above(limit: float | None, tail: float) -> float | None:
        if limit is None:
            return None
        return _edge(lambda x: calibration.carry((x, x), tail)[0] > limit, low, high)

    def below(limit: float | None, tail: float) -> float | None:
        if limit is None:
            return None
        return _edge(lambda x: calibration.carry((x, x), tail)[1] < limit, high, low)

    return _Limits(
        passing=(above(least, pass_tail), below(most, pass_tail)),
        failing=(below(least, fail_tail), above(most, fail_tail)),
        pass_tail=pass_tail,
        fail_tail=fail_tail,
    )


def _edge(holds: Callable[[float], bool], start: float, end: float) -> float:
    """A point just past where `holds` becomes true, going from `start` to `end`; else `end`."""
    for _ in range(_BISECTIONS):
        middle = (start + end) / 2
        if holds(middle):
            end = middle
        else:
            start = middle
    return end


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
    # A trial that the candidate lacks has no place in the order, and must not be passed over.
    return not lacking_trials(suite.cases, target.baseline.suite.cases)
