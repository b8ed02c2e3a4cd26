"""Measure what each rule names, and decide it. What to do about a decision is left to `advice`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from oloproof.calibration.labels import with_labels
from oloproof.gate import regressions
from oloproof.gate.judged import (
    AUDIT_NEEDED,
    NOT_VALIDATED,
    UNDECIDED,
    Outcome,
    Scrutiny,
)
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import MISSING_MATTERS, Policy, Rule
from oloproof.gate.stopping import not_reached, played_together
from oloproof.gate.targets import Target, slices
from oloproof.metrics.measure import Measurement, Sampling, Table, measure
from oloproof.metrics.values import Series
from oloproof.model.result import Decision, State
from oloproof.model.run import Arm, RunInfo
from oloproof.model.validation import Validation
from oloproof.model.words import count

WITHHELD = "family_correction_withheld"
_TOO_MANY_MISSING = "missingness_exceeds_policy"

_WORDS = {
    "lower_bound_meets_minimum": "the whole interval meets the minimum",
    "upper_bound_below_minimum": "the whole interval is under the minimum",
    "upper_bound_meets_maximum": "the whole interval meets the maximum",
    "lower_bound_above_maximum": "the whole interval is over the maximum",
    "interval_overlaps_threshold": "the interval lies on both sides of the threshold",
    "difference_above_zero": "the candidate is better",
    "difference_below_zero": "the candidate is not better",
    "interval_overlaps_zero": "the candidate may or may not be better",
    "lower_bound_above_margin": "any loss is within the margin",
    "upper_bound_below_margin": "the loss is larger than the margin",
    "interval_overlaps_margin": "a loss larger than the margin is not ruled out",
    "interval_within_margins": "any change is within the margins",
    "interval_outside_margins": "the change is larger than the margins",
    "interval_overlaps_margins": "a change larger than the margins is not ruled out",
    "policy_requires_review": "the policy asks a person to decide",
    "no_observations": "no value was observed",
    _TOO_MANY_MISSING: "more values are missing than the policy allows",
    MISSING_MATTERS: "it would fail with its missing values at their worst",
    WITHHELD: "this slice fails alone, but among so many slices that could be chance",
}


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
            self._measured[key] = measure(rows, series, arm, baseline, self._policy, None, sampling)
        return self._measured[key]

    def decide(self, target: Target) -> list[Ruling]:
        """A ruling for each of the rule's slices."""
        rule = target.rule
        if rule.counts:
            baseline = target.baseline and self._with_labels(target.baseline)
            target = attrs.evolve(target, arm=self._with_labels(target.arm), baseline=baseline)
            if rule.kind == "max_regressions":
                return self._count_regressions(target)
            return self._count_failures(target)
        measured = self._slices(target)
        decisions = self._decide(rule, measured)
        return [Ruling(one, rule, on) for one, on in zip(decisions, measured, strict=True)]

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
            return Sampling(population=population)
        return Sampling(
            population=population,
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
        parts = slices(rule, table.rows(*sides, sampling.by_trial))
        return [measure(rows, *sides, self._policy, name, sampling) for name, rows in parts.items()]

    @functools.cached_property
    def _replays_asked_for(self) -> set[tuple[str, str, str]]:
        return regressions.replays_asked_for(self._policy, self._pairing)

    def _count_failures(self, target: Target) -> list[Ruling]:
        """A replay enters no metric, but whatever went wrong in it counts all the same."""
        arm = target.arm
        rows = self._whole_plan.rows(target.series, arm)
        found = regressions.found_in_replays(target.series, arm, rows, self._replays_asked_for)
        extra = slices(target.rule, found)
        planned = self._slices(target)
        counted = [
            measure([*one.rows, *more], target.series, arm, None, self._policy, one.metric.slice)
            if (more := extra.get(one.metric.slice))
            else one
            for one in planned
        ]
        rulings = []
        decisions = self._decide(target.rule, counted)
        for decision, one, shown in zip(decisions, counted, planned, strict=True):
            if more := extra.get(shown.metric.slice):
                notes = (*decision.notes, f"This includes {count(len(more), 'replay')}.")
                decision = attrs.evolve(decision, measured=shown.metric, notes=notes)
            rulings.append(Ruling(decision, target.rule, one))
        return rulings

    def _count_regressions(self, target: Target) -> list[Ruling]:
        """Each case has one value, 0 if it broke, so regressions are counted as failures are."""
        assert target.baseline is not None
        rule = target.rule
        found = regressions.standings(target.series, target.arm, target.baseline)
        standings = {standing.case.id: standing for standing in found}
        parts = slices(rule, [(one.case, (one.cell,)) for one in standings.values()])
        counted = [
            measure(rows, target.series, target.arm, None, self._policy, name)
            for name, rows in parts.items()
        ]
        differences = {one.metric.slice: one.metric for one in self._slices(target)}
        rulings = []
        for decision, one in zip(self._decide(rule, counted), counted, strict=True):
            own = [standings[case.id] for case, _ in one.rows]
            doubts = regressions.doubts(rule, own, capped=self._info.capped is not None)
            decision = attrs.evolve(
                regressions.complete(decision, rule, own, self._policy, len(parts)),
                measured=differences.get(one.metric.slice, one.metric),
                notes=(*decision.notes, *doubts),
            )
            rulings.append(Ruling(decision, rule, one))
        return rulings

    def _decide(self, rule: Rule, measured: list[Measurement]) -> list[Decision]:
        return decide(rule, measured, self._policy, self._validations, self._info.id)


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
        outcomes = _withhold_chance_failures(rule, parts, outcomes, policy)
    return [
        _decision(rule, measured, outcome, policy, judge)
        for measured, outcome in zip(parts, outcomes, strict=True)
    ]


def _outcome(rule: Rule, measured: Measurement, judge: Scrutiny | None) -> Outcome:
    metric = measured.metric
    if rule.requires_manual_review:
        return Outcome(State.MANUAL_REVIEW, ("policy_requires_review",))
    if not metric.n_observed:
        return Outcome(UNDECIDED, ("no_observations",))
    outcome = _count(rule, measured) if rule.counts else _bound(rule, measured)
    if judge is not None:
        outcome = judge.review(measured, outcome)
    if rule.allows_missing(metric.n_missing, metric.n_observed):
        return outcome
    failed = outcome.state is State.FAIL
    kept = [x for x in outcome.reasons if x in (NOT_VALIDATED, AUDIT_NEEDED, MISSING_MATTERS)]
    return attrs.evolve(
        outcome,
        state=UNDECIDED,
        reasons=(_TOO_MANY_MISSING, *([MISSING_MATTERS] if failed else kept)),
        could_fail=outcome.could_fail or failed,
    )


def _count(rule: Rule, measured: Measurement) -> Outcome:
    state = State.PASS
    if measured.failures > rule.limit:
        state = State.FAIL
    elif measured.failures + measured.metric.n_missing > rule.limit:
        state = UNDECIDED
    return Outcome(state, (rule.reason(state),), could_fail=state is UNDECIDED, own_state=state)


def _bound(rule: Rule, measured: Measurement) -> Outcome:
    metric = measured.metric
    state = rule.state((metric.interval.lower, metric.interval.upper))
    reason = rule.reason(state)
    if state is UNDECIDED and metric.n_missing:
        at_either_end = (measured.method(measured.with_missing_at(end)) for end in (0, 1))
        if State.FAIL in map(rule.state, at_either_end):
            return Outcome(state, (reason, MISSING_MATTERS), could_fail=True, own_state=state)
    return Outcome(state, (reason,), own_state=state)


def _withhold_chance_failures(
    rule: Rule, parts: list[Measurement], outcomes: list[Outcome], policy: Policy
) -> list[Outcome]:
    """Holm's procedure: each FAIL that stands leaves more of the error for the others."""

    def stands(index: int, divisor: int) -> bool:
        if adjustment := outcomes[index].adjustment:
            return rule.state(adjustment.bounds(divisor=divisor)) is State.FAIL
        return _p_value(rule, parts[index]) <= (1 - policy.confidence_level) / 2 / divisor

    doubted = {index for index, outcome in enumerate(outcomes) if outcome.state is State.FAIL}
    divisor = len(parts)
    while standing := {index for index in doubted if stands(index, divisor)}:
        doubted -= standing
        divisor -= len(standing)
    return [
        attrs.evolve(outcome, state=UNDECIDED, reasons=(WITHHELD,), could_fail=True)
        if index in doubted
        else outcome
        for index, outcome in enumerate(outcomes)
    ]


def _p_value(rule: Rule, measured: Measurement) -> float:
    """The chance of looking this far outside the rule's limits while inside them."""
    least, most = rule.window
    below = 1.0 if least is None else measured.tail_probability(least, "upper")
    above = 1.0 if most is None else measured.tail_probability(most, "lower")
    return min(below, above)


def _decision(
    rule: Rule, measured: Measurement, outcome: Outcome, policy: Policy, judge: Scrutiny | None
) -> Decision:
    blocks = outcome.state in policy.block_on or not measured.metric.n_observed
    blocks_as_fail = not blocks and outcome.could_fail and State.FAIL in policy.block_on
    notes = judge.notes(outcome) if judge else []
    if judge and blocks_as_fail and not {MISSING_MATTERS, WITHHELD} & set(outcome.reasons):
        if outcome.own_state is State.FAIL:
            notes.append("It blocks as a FAIL does, since at the judge's word it would FAIL.")
        else:
            notes.append("It blocks as a FAIL does, since what is not yet known could be one.")
    # Only an interval is about a population, or rests on where the run stopped.
    on_these_cases = rule.population == "dataset" and not rule.counts
    was_cut_short = measured.level is None and not rule.counts and outcome.state is UNDECIDED
    if was_cut_short and not (blocks or blocks_as_fail) and State.FAIL in policy.block_on:
        blocks = True
        notes.append(
            "It blocks as a FAIL does, since the cases that were not reached could fail it."
        )
    explanations = (_explain(rule, measured, outcome, reason, judge) for reason in outcome.reasons)
    return Decision(
        rule_id=rule.id,
        state=outcome.state,
        reasons=outcome.reasons,
        blocks=blocks or blocks_as_fail,
        measured=measured.metric,
        requirement=rule.requirement + (" on these cases" if on_these_cases else ""),
        limits=rule.window,
        explanation="; ".join(explanations),
        adjusted=outcome.adjusted,
        population="dataset" if on_these_cases else "traffic",
        notes=tuple(notes),
    )


def _explain(
    rule: Rule, measured: Measurement, outcome: Outcome, reason: str, judge: Scrutiny | None
) -> str:
    if judge and (words := judge.explain(outcome, reason)):
        return words
    if rule.counts and reason in map(rule.reason, State):
        missing = measured.metric.n_missing
        return count(measured.failures, "failure") + (f", {missing} missing" if missing else "")
    if outcome.adjusted and outcome.state is not UNDECIDED:
        return f"on what people would say, {_WORDS[reason]}"
    return _WORDS[reason]
