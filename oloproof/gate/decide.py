"""Measure what each rule names, and decide it. What to do about a decision is left to `advice`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs

from oloproof.calibration.labels import with_labels
from oloproof.gate import regressions
from oloproof.gate.judged import (
    AUDIT_NEEDED,
    GAPS_COULD_FAIL,
    NOT_VALIDATED,
    UNDECIDED,
    Outcome,
    Scrutiny,
)
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import MISSING_MATTERS, Policy, Rule
from oloproof.gate.stopping import not_reached, played_together
from oloproof.gate.targets import Target, slices
from oloproof.metrics.measure import Measurement, Sampling
from oloproof.metrics.values import Row, Series, Table
from oloproof.model.result import Decision, State
from oloproof.model.run import Arm, RunInfo
from oloproof.model.validation import Validation
from oloproof.model.words import count

WITHHELD = "family_correction_withheld"


@attrs.frozen
class Ruling:
    """A decision with what it was made from, which is all that advice on it needs."""

    decision: Decision
    rule: Rule
    measured: Measurement


class Measurer:
    """Measures one run's metrics, each only once, and puts its rules to them."""

    def __init__(
        self, info: RunInfo, pairing: Pairing, policy: Policy, validations: Sequence[Validation]
    ) -> None:
        self._info = info
        self._pairing = pairing
        self._policy = policy
        self._validations = validations
        self.not_reached = not_reached(info, pairing)
        self.table = Table(self.not_reached)
        # A rule that counts is about every case that it names, wherever the run stopped.
        self._whole_plan = Table() if self.not_reached else self.table
        self._labelled: dict[int, Arm] = {}
        self._leading_suites = {
            (arm.suite.name, arm.system): leader.suite.name
            for arm, leader in played_together(info, pairing)
        }
        self._measured: dict[object, Measurement] = {}

    def whole(
        self, series: Series, arm: Arm, baseline: Arm | None = None, population: str | None = None
    ) -> Measurement:
        """A metric over the whole suite or, with a `baseline`, its difference from that."""
        sampling = self._sampling(arm, population or self._policy.population)
        key = id(arm), id(baseline), series.name, series.low_is_good, sampling.population
        if key not in self._measured:
            rows = self.table.rows(series, arm, baseline, sampling.by_trial)
            self._measured[key] = Measurement(rows, series, arm, baseline, sampling)
        return self._measured[key]

    def decide(self, target: Target) -> list[Ruling]:
        """A ruling for each of the rule's slices."""
        if not target.rule.counts:
            return self._rule_on(target.rule, self._slices(target))
        baseline = target.baseline and self._with_labels(target.baseline)
        target = attrs.evolve(target, arm=self._with_labels(target.arm), baseline=baseline)
        if target.rule.kind == "max_regressions":
            return list(self._count_regressions(target))
        return list(self._count_failures(target))

    def _with_labels(self, arm: Arm) -> Arm:
        """The arm with people's labels in place of its judges' verdicts, as counts take it."""
        if id(arm) not in self._labelled:
            self._labelled[id(arm)] = with_labels(arm, self._validations)
        return self._labelled[id(arm)]

    def _sampling(self, arm: Arm, population: str) -> Sampling:
        """How a system's values were gathered. A stored baseline had no part in an early stop."""
        stopping = self._info.stopping
        suite = self._leading_suites.get((arm.suite.name, arm.system))
        if stopping is None or suite is None:
            return Sampling(self._policy, population)
        return Sampling(
            self._policy,
            population,
            could_stop=True,
            stopped=suite in stopping.reached,
            by_round=suite in stopping.by_round,
        )

    def _slices(self, target: Target) -> list[Measurement]:
        """A measurement of each slice that the rule decides on."""
        rule = target.rule
        sides = target.series, target.arm, target.baseline
        table = self._whole_plan if rule.counts else self.table
        if table is self.table and not rule.where and rule.by is None:
            return [self.whole(*sides, rule.population)]
        sampling = self._sampling(target.arm, rule.population)
        return measure_slices(target, table.rows(*sides, sampling.by_trial), sampling)

    @functools.cached_property
    def _replays_asked_for(self) -> set[tuple[str, str, str]]:
        return regressions.replays_asked_for(self._policy, self._pairing)

    def _count_failures(self, target: Target) -> Iterator[Ruling]:
        """A replay enters no metric, but whatever went wrong in it counts all the same."""
        rows = self._whole_plan.rows(target.series, target.arm)
        found = regressions.found_in_replays(target, rows, self._replays_asked_for)
        planned = self._slices(target)
        counted = measure_slices(target, rows + found, Sampling(self._policy)) if found else planned
        for ruling, shown in zip(self._rule_on(target.rule, counted), planned, strict=True):
            notes = ruling.decision.notes
            if replays := len(ruling.measured.rows) - len(shown.rows):
                notes = (*notes, f"This includes {count(replays, 'replay')}.")
            decision = attrs.evolve(ruling.decision, measured=shown.metric, notes=notes)
            yield attrs.evolve(ruling, decision=decision)

    def _count_regressions(self, target: Target) -> Iterator[Ruling]:
        """Each case has one value, 0 if it broke, so regressions are counted as failures are."""
        rule = target.rule
        standings = {standing.case.id: standing for standing in regressions.standings(target)}
        rows: list[Row] = [(one.case, (one.cell,)) for one in standings.values()]
        counted = measure_slices(attrs.evolve(target, baseline=None), rows, Sampling(self._policy))
        differences = {one.metric.slice: one.metric for one in self._slices(target)}
        for ruling in self._rule_on(rule, counted):
            metric = ruling.measured.metric
            own = [standings[case.id] for case, _ in ruling.measured.rows]
            doubts = regressions.doubts(rule, own, capped=self._info.capped is not None)
            decision = attrs.evolve(
                regressions.complete(ruling.decision, own, self._policy, len(counted)),
                measured=differences.get(metric.slice, metric),
                notes=(*ruling.decision.notes, *doubts),
            )
            yield attrs.evolve(ruling, decision=decision)

    def _rule_on(self, rule: Rule, parts: list[Measurement]) -> list[Ruling]:
        decisions = decide(rule, parts, self._policy, self._validations, self._info.id)
        return [Ruling(one, rule, on) for one, on in zip(decisions, parts, strict=True)]


def measure_slices(target: Target, rows: list[Row], sampling: Sampling) -> list[Measurement]:
    """A measurement of each of the rule's slices of these rows."""
    return [
        Measurement(chosen, target.series, target.arm, target.baseline, sampling, name)
        for name, chosen in slices(target.rule, rows).items()
    ]


def decide(
    rule: Rule,
    parts: list[Measurement],
    policy: Policy,
    validations: Sequence[Validation],
    run_id: str,
) -> list[Decision]:
    """A decision for each slice of one system."""
    judge = None
    if parts[0].series.spec.is_judge:
        judge = Scrutiny(rule, parts[0], policy, validations, run_id)
    outcomes = [_outcome(rule, measured, judge) for measured in parts]
    if len(parts) > 1 and not rule.counts:
        words = "this slice fails alone, but among so many slices that could be chance"
        for index in _chance_failures(rule, parts, outcomes, policy):
            outcomes[index] = outcomes[index].withheld({WITHHELD: words})
    return [
        _decision(rule, measured, outcome, policy, judge)
        for measured, outcome in zip(parts, outcomes, strict=True)
    ]


def _outcome(rule: Rule, measured: Measurement, judge: Scrutiny | None) -> Outcome:
    metric = measured.metric
    if rule.requires_manual_review:
        words = "the policy asks a person to decide"
        return Outcome(State.MANUAL_REVIEW, {"policy_requires_review": words})
    if not metric.n_observed:
        return Outcome(UNDECIDED, {"no_observations": "no value was observed"})
    outcome = _count(rule, measured) if rule.counts else _bound(rule, measured)
    if judge is not None:
        outcome = judge.review(measured, outcome)
    if rule.allows_missing(metric.n_missing, metric.n_observed):
        return outcome
    reasons = {"missingness_exceeds_policy": "more values are missing than the policy allows"}
    if outcome.state is State.FAIL:
        gaps = {MISSING_MATTERS: _tally(measured)} if rule.counts else GAPS_COULD_FAIL
        return outcome.withheld(reasons | gaps)
    for reason, words in outcome.reasons.items():
        if reason in (NOT_VALIDATED, AUDIT_NEEDED, MISSING_MATTERS):
            reasons[reason] = words
    return attrs.evolve(outcome, state=UNDECIDED, reasons=reasons)


def _tally(measured: Measurement) -> str:
    missing = measured.metric.n_missing
    return count(measured.failures, "failure") + (f", {missing} missing" if missing else "")


def _count(rule: Rule, measured: Measurement) -> Outcome:
    words = _tally(measured)
    counted = "observed_failures" if rule.kind == "max_failures" else "regressions"
    if measured.failures > rule.limit:
        return Outcome(State.FAIL, {f"{counted}_exceed_limit": words})
    if measured.failures + measured.metric.n_missing > rule.limit:
        return Outcome(UNDECIDED, {MISSING_MATTERS: words}, could_fail=True)
    return Outcome(State.PASS, {f"{counted}_within_limit": words})


def _bound(rule: Rule, measured: Measurement) -> Outcome:
    state = rule.state(measured.bounds)
    reason, words = rule.finding(state)
    if state is UNDECIDED and measured.metric.n_missing:
        at_either_end = (measured.method(measured.with_missing_at(end)) for end in (0, 1))
        if State.FAIL in map(rule.state, at_either_end):
            return Outcome(state, {reason: words} | GAPS_COULD_FAIL, could_fail=True)
    return Outcome(state, {reason: words})


def _chance_failures(
    rule: Rule, parts: list[Measurement], outcomes: list[Outcome], policy: Policy
) -> set[int]:
    """The slices whose FAIL does not survive Holm's procedure.

    Each FAIL that stands leaves more of the error for the others.
    """
    least, most = rule.window

    def stands(index: int, divisor: int) -> bool:
        if adjustment := outcomes[index].adjustment:
            return rule.state(adjustment.bounds(divisor=divisor)) is State.FAIL
        below = 1.0 if least is None else parts[index].tail_probability(least, "upper")
        above = 1.0 if most is None else parts[index].tail_probability(most, "lower")
        return min(below, above) <= (1 - policy.confidence_level) / 2 / divisor

    doubted = {index for index, outcome in enumerate(outcomes) if outcome.state is State.FAIL}
    divisor = len(parts)
    while standing := {index for index in doubted if stands(index, divisor)}:
        doubted -= standing
        divisor -= len(standing)
    return doubted


def _decision(
    rule: Rule, measured: Measurement, outcome: Outcome, policy: Policy, judge: Scrutiny | None
) -> Decision:
    blocks = outcome.state in policy.block_on or not measured.metric.n_observed
    notes = judge.notes(outcome) if judge else []
    # Only an interval is about a population, or rests on where the run stopped.
    on_these_cases = rule.population == "dataset" and not rule.counts
    was_cut_short = measured.level is None and not rule.counts and outcome.state is UNDECIDED
    if (outcome.could_fail or was_cut_short) and State.FAIL in policy.block_on and not blocks:
        blocks = True
        notes.append("It blocks as a FAIL does, since what is not yet known could be one.")
    return Decision(
        rule_id=rule.id,
        state=outcome.state,
        reasons=tuple(outcome.reasons),
        blocks=blocks,
        measured=measured.metric,
        requirement=rule.requirement + (" on these cases" if on_these_cases else ""),
        limits=rule.window,
        explanation="; ".join(outcome.reasons.values()),
        adjusted=outcome.adjusted,
        population="dataset" if on_these_cases else "traffic",
        notes=tuple(notes),
    )
