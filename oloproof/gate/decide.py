"""One rule and its measurements to decisions."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from oloproof.gate import advice, judge_advice
from oloproof.gate.adjust import Adjustment, RunAudit, adjust, audit_of, by_audit, describe
from oloproof.gate.calibration import Calibration, calibrate
from oloproof.gate.limits import requirement, verdict, window
from oloproof.gate.measure import Measurement
from oloproof.gate.policy import Policy, Rule
from oloproof.model.result import Decision, State
from oloproof.model.validation import Adjusted, Validation
from oloproof.model.words import count
from oloproof.validation.audit import FEWEST_LABELS

MISSING_MATTERS = "missing_could_change_outcome"
WITHHELD = "family_correction_withheld"
_TOO_MANY_MISSING = "missingness_exceeds_policy"
_NOT_VALIDATED = "evaluator_not_validated"
_AUDIT_NEEDED = "audit_needed"
_JUDGE_MATTERS = "judge_error_could_change_outcome"
_UNDECIDED = State.INSUFFICIENT_EVIDENCE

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


@attrs.frozen
class _Outcome:
    state: State
    reasons: tuple[str, ...]
    could_fail: bool = False
    """Whether it is undecided only for want of something that could hide a FAIL."""
    own_state: State | None = None
    """What the values say as they are, which for a judge is at its word."""
    adjustment: Adjustment | None = None
    adjusted: Adjusted | None = None


@attrs.frozen
class _KnownErrors:
    """The judge behind a rule, and the audit of the system that the rule is about."""

    calibration: Calibration
    audit: RunAudit


def decide(
    rule: Rule,
    slices: list[Measurement],
    policy: Policy,
    validations: Sequence[Validation],
    run_id: str,
) -> list[Decision]:
    """A decision for each slice of one system."""
    judge = None
    if calibration := calibrate(rule, slices[0].series, policy, validations):
        judge = _KnownErrors(calibration, audit_of(slices[0], calibration, run_id))
    outcomes = [_outcome(rule, measured, policy, judge) for measured in slices]
    if len(slices) > 1 and not rule.counts:
        outcomes = _withhold_chance_failures(rule, slices, outcomes, policy)
    return [
        _decision(rule, measured, outcome, policy, judge, run_id)
        for measured, outcome in zip(slices, outcomes, strict=True)
    ]


def _outcome(
    rule: Rule, measured: Measurement, policy: Policy, judge: _KnownErrors | None
) -> _Outcome:
    metric = measured.metric
    if rule.requires_manual_review:
        return _Outcome(State.MANUAL_REVIEW, ("policy_requires_review",))
    if not metric.n_observed:
        return _Outcome(_UNDECIDED, ("no_observations",))
    outcome = _count(rule, measured) if rule.counts else _bound(rule, measured)
    if judge is not None:
        outcome = _allow_for_judge(rule, measured, outcome, judge)
    allowed = policy.missing_allowed(rule)
    if allowed is None or metric.n_missing / (metric.n_missing + metric.n_observed) <= allowed:
        return outcome
    failed = outcome.state is State.FAIL
    kept = [x for x in outcome.reasons if x in (_NOT_VALIDATED, _AUDIT_NEEDED, MISSING_MATTERS)]
    return attrs.evolve(
        outcome,
        state=_UNDECIDED,
        reasons=(_TOO_MANY_MISSING, *([MISSING_MATTERS] if failed else kept)),
        could_fail=outcome.could_fail or failed,
    )


def _count(rule: Rule, measured: Measurement) -> _Outcome:
    if measured.failures > rule.limit:
        return _Outcome(State.FAIL, ("observed_failures_exceed_limit",), own_state=State.FAIL)
    if measured.failures + measured.metric.n_missing > rule.limit:
        return _Outcome(_UNDECIDED, (MISSING_MATTERS,), could_fail=True, own_state=_UNDECIDED)
    return _Outcome(State.PASS, ("observed_failures_within_limit",), own_state=State.PASS)


def _bound(rule: Rule, measured: Measurement) -> _Outcome:
    metric = measured.metric
    state, reason = verdict(rule, (metric.interval.lower, metric.interval.upper))
    if state is _UNDECIDED and metric.n_missing:
        at_either_end = (measured.method(measured.with_missing_at(end)) for end in (0, 1))
        if any(verdict(rule, bounds)[0] is State.FAIL for bounds in at_either_end):
            return _Outcome(state, (reason, MISSING_MATTERS), could_fail=True, own_state=state)
    return _Outcome(state, (reason,), own_state=state)


def _allow_for_judge(
    rule: Rule, measured: Measurement, own: _Outcome, judge: _KnownErrors
) -> _Outcome:
    """The outcome on what people would have said, given the outcome at the judge's word."""
    if vetoed := _veto(rule, measured, own, judge):
        return vetoed
    calibration = judge.calibration
    could_fail = own.could_fail or own.state is State.FAIL
    adjustment = adjust(measured, calibration, judge.audit)
    if adjustment is None:
        # An audit or a correction can fail what the judge passes. Where the policy asks for one,
        # or a record was refused, losing the labels must not be a way past the gate.
        relies_on_labels = calibration.needs_audit or calibration.basis == "corrected"
        could_fail = could_fail or calibration.refused or (relies_on_labels and not rule.counts)
        reason = _AUDIT_NEEDED if calibration.needs_audit else _NOT_VALIDATED
        return _Outcome(_UNDECIDED, (reason,), could_fail, own.state)
    if rule.counts:
        return own
    adjusted = adjustment.adjusted()
    state, reason = verdict(rule, (adjusted.lower, adjusted.upper))
    if state is not _UNDECIDED:
        return _Outcome(state, (reason,), False, own.state, adjustment, adjusted)
    reasons = [reason if own.state is _UNDECIDED else _JUDGE_MATTERS]
    if own.could_fail or _gaps_could_fail(rule, adjustment):
        reasons.append(MISSING_MATTERS)
        could_fail = True
    return _Outcome(state, tuple(reasons), could_fail, own.state, adjustment, adjusted)


def _veto(rule: Rule, measured: Measurement, own: _Outcome, judge: _KnownErrors) -> _Outcome | None:
    """An audit that cannot decide never helps a rule, but other runs' labels cannot outvote it."""
    audit = judge.audit
    if audit.decides or not audit.n_labels:
        return None
    needed = _Outcome(_UNDECIDED, (_AUDIT_NEEDED,), could_fail=True, own_state=own.state)
    if audit.outgrown and audit.n_labels >= FEWEST_LABELS:
        return needed
    adjustment = by_audit(measured, judge.calibration, audit)
    adjusted = adjustment.adjusted()
    state, reason = verdict(rule, (adjusted.lower, adjusted.upper))
    if state is State.FAIL and audit.n_labels >= FEWEST_LABELS:
        return _Outcome(state, (reason,), False, own.state, adjustment, adjusted)
    return needed if state is State.FAIL or _gaps_could_fail(rule, adjustment) else None


def _gaps_could_fail(rule: Rule, adjustment: Adjustment) -> bool:
    at_either_end = (adjustment.bounds(missing_at=end) for end in (0, 1))
    return adjustment.has_gaps and any(verdict(rule, x)[0] is State.FAIL for x in at_either_end)


def _withhold_chance_failures(
    rule: Rule, slices: list[Measurement], outcomes: list[_Outcome], policy: Policy
) -> list[_Outcome]:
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
        attrs.evolve(outcome, state=_UNDECIDED, reasons=(WITHHELD,), could_fail=True)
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
    rule: Rule,
    measured: Measurement,
    outcome: _Outcome,
    policy: Policy,
    judge: _KnownErrors | None,
    run_id: str,
) -> Decision:
    blocks = outcome.state in policy.block_on or not measured.metric.n_observed
    blocks_as_fail = not blocks and outcome.could_fail and State.FAIL in policy.block_on
    next_step = advice.Step("")
    if outcome.state is _UNDECIDED:
        next_step = _advise(rule, measured, outcome, policy, judge, run_id)
    elif outcome.state is State.MANUAL_REVIEW:
        command = f"oloproof inspect {run_id} --failures"
        next_step = advice.Step(f"read the conversations with: {command}")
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
        advice=next_step.words,
        more_cases=next_step.more_cases,
        adjusted=outcome.adjusted,
        notes=_notes(outcome, judge, blocks_as_fail) if judge else (),
    )


def _explain(
    rule: Rule, measured: Measurement, outcome: _Outcome, reason: str, judge: _KnownErrors | None
) -> str:
    if judge is not None and reason == _NOT_VALIDATED:
        return f"the judge cannot decide, since {'; '.join(judge.calibration.trust.problems)}"
    if judge is not None and reason == _AUDIT_NEEDED:
        if judge.audit.outgrown:
            return "the run has gained verdicts since it was audited"
        if not judge.calibration.needs_audit:
            given = count(judge.audit.n_labels, "label")
            return f"the {given} on this run could fail it, and cannot yet decide"
        return (
            f"the policy asks for an audit of at least {judge.audit.n_needed} labels on this run, "
            f"and it has {judge.audit.n_labels or 'none'}"
        )
    if reason == _JUDGE_MATTERS:
        does = "fails" if outcome.own_state is State.FAIL else "passes"
        return f"it {does} only if the judge's measured error is ignored"
    if rule.counts and reason.startswith(("observed", MISSING_MATTERS)):
        missing = measured.metric.n_missing
        return count(measured.failures, "failure") + (f", {missing} missing" if missing else "")
    if outcome.adjusted and outcome.state is not _UNDECIDED:
        return f"on what people would say, {_WORDS[reason]}"
    return _WORDS[reason]


def _notes(outcome: _Outcome, judge: _KnownErrors, blocks_as_fail: bool) -> tuple[str, ...]:
    notes = []
    if outcome.adjustment and outcome.adjusted:
        notes.append(describe(outcome.adjustment, outcome.adjusted))
        asked = judge.calibration.asked
        if outcome.adjusted.basis == "bounded" and asked != "bounded":
            notes.append(f"The policy asks for {asked}, which does not apply to this kind of rule.")
        if judge.audit.n_labels and outcome.adjusted.basis != "audited":
            notes.append(
                f"This run's own audit has {count(judge.audit.n_labels, 'label')}, too few to "
                f"decide: it needs {FEWEST_LABELS}, and a quarter of all the judge's labels."
            )
    if blocks_as_fail and not {MISSING_MATTERS, WITHHELD} & set(outcome.reasons):
        if outcome.own_state is State.FAIL:
            notes.append("It blocks as a FAIL does, since at the judge's word it would FAIL.")
        else:
            notes.append("It blocks as a FAIL does, since what is not yet known could be one.")
    return tuple(notes)


def _advise(
    rule: Rule,
    measured: Measurement,
    outcome: _Outcome,
    policy: Policy,
    judge: _KnownErrors | None,
    run_id: str,
) -> advice.Step:
    reason = outcome.reasons[0]
    unsettled = reason == _JUDGE_MATTERS or reason.startswith("interval_overlaps")
    step = advice.Step("")
    if judge is not None and {_NOT_VALIDATED, _AUDIT_NEEDED} & set(outcome.reasons):
        if _AUDIT_NEEDED in outcome.reasons and judge.audit.n_labels:
            step = judge_advice.finish_audit(measured, judge.audit, run_id)
        else:
            step = judge_advice.first_labels(
                rule, measured, judge.calibration, judge.audit, policy, run_id
            )
    elif judge is not None and outcome.adjustment and unsettled:
        step = judge_advice.settle(rule, outcome.adjustment, judge.audit, policy, run_id)
    elif reason == WITHHELD:
        step = advice.Step("add cases to this slice, or fix its failures")
    elif unsettled:
        step = advice.add_cases(rule, measured)
    elif not measured.causes:
        words = "every value was NOT_APPLICABLE; add cases that the evaluator applies to"
        step = advice.Step(words)
    if not measured.causes:
        return step
    words = "; then ".join(filter(None, [advice.fix_missing(measured), step.words]))
    return advice.Step(words, step.more_cases)
