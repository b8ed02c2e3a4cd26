"""One rule and its measurements to decisions. What to do about them is left to `advice`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from oloproof.gate.judged import (
    AUDIT_NEEDED,
    MISSING_MATTERS,
    NOT_VALIDATED,
    UNDECIDED,
    Outcome,
    Scrutiny,
)
from oloproof.gate.limits import requirement, verdict, window
from oloproof.gate.policy import Policy, Rule
from oloproof.metrics.measure import Measurement
from oloproof.model.result import Decision, State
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


def decide(
    rule: Rule,
    slices: list[Measurement],
    policy: Policy,
    validations: Sequence[Validation],
    run_id: str,
) -> list[Decision]:
    """A decision for each slice of one system."""
    judge = None
    if slices[0].series.spec.is_judge:
        judge = Scrutiny(rule, slices[0], policy, validations, run_id)
    outcomes = [_outcome(rule, measured, policy, judge) for measured in slices]
    if len(slices) > 1 and not rule.counts:
        outcomes = _withhold_chance_failures(rule, slices, outcomes, policy)
    return [
        _decision(rule, measured, outcome, policy, judge)
        for measured, outcome in zip(slices, outcomes, strict=True)
    ]


def _outcome(rule: Rule, measured: Measurement, policy: Policy, judge: Scrutiny | None) -> Outcome:
    metric = measured.metric
    if rule.requires_manual_review:
        return Outcome(State.MANUAL_REVIEW, ("policy_requires_review",))
    if not metric.n_observed:
        return Outcome(UNDECIDED, ("no_observations",))
    outcome = _count(rule, measured) if rule.counts else _bound(rule, measured)
    if judge is not None:
        outcome = judge.review(measured, outcome)
    allowed = policy.missing_allowed(rule)
    if allowed is None or metric.n_missing / (metric.n_missing + metric.n_observed) <= allowed:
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
    if measured.failures > rule.limit:
        return Outcome(State.FAIL, ("observed_failures_exceed_limit",), own_state=State.FAIL)
    if measured.failures + measured.metric.n_missing > rule.limit:
        return Outcome(UNDECIDED, (MISSING_MATTERS,), could_fail=True, own_state=UNDECIDED)
    return Outcome(State.PASS, ("observed_failures_within_limit",), own_state=State.PASS)


def _bound(rule: Rule, measured: Measurement) -> Outcome:
    metric = measured.metric
    state, reason = verdict(rule, (metric.interval.lower, metric.interval.upper))
    if state is UNDECIDED and metric.n_missing:
        at_either_end = (measured.method(measured.with_missing_at(end)) for end in (0, 1))
        if any(verdict(rule, bounds)[0] is State.FAIL for bounds in at_either_end):
            return Outcome(state, (reason, MISSING_MATTERS), could_fail=True, own_state=state)
    return Outcome(state, (reason,), own_state=state)


def _withhold_chance_failures(
    rule: Rule, slices: list[Measurement], outcomes: list[Outcome], policy: Policy
) -> list[Outcome]:
    """Holm's procedure: each FAIL that stands leaves more of the error for the others."""

    def stands(index: int, divisor: int) -> bool:
        if adjustment := outcomes[index].adjustment:
            return verdict(rule, adjustment.bounds(divisor=divisor))[0] is State.FAIL
        return _p_value(rule, slices[index]) <= (1 - policy.confidence_level) / 2 / divisor

    doubted = {index for index, outcome in enumerate(outcomes) if outcome.state is State.FAIL}
    divisor = len(slices)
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
    least, most = window(rule)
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
    explanations = (_explain(rule, measured, outcome, reason, judge) for reason in outcome.reasons)
    return Decision(
        rule_id=rule.id,
        state=outcome.state,
        reasons=outcome.reasons,
        blocks=blocks or blocks_as_fail,
        measured=measured.metric,
        requirement=requirement(rule),
        limits=window(rule),
        explanation="; ".join(explanations),
        adjusted=outcome.adjusted,
        notes=tuple(notes),
    )


def _explain(
    rule: Rule, measured: Measurement, outcome: Outcome, reason: str, judge: Scrutiny | None
) -> str:
    if judge and (words := judge.explain(outcome, reason)):
        return words
    if rule.counts and reason.startswith(("observed", MISSING_MATTERS)):
        missing = measured.metric.n_missing
        return count(measured.failures, "failure") + (f", {missing} missing" if missing else "")
    if outcome.adjusted and outcome.state is not UNDECIDED:
        return f"on what people would say, {_WORDS[reason]}"
    return _WORDS[reason]
