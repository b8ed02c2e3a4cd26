"""One rule and its measurements to decisions."""

from __future__ import annotations

import attrs

from oloproof import stats
from oloproof.gate import advice
from oloproof.gate.limits import requirement, survives_judge_error, verdict, window
from oloproof.gate.measure import Measurement
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.trust import Evidence
from oloproof.model.result import Decision, State
from oloproof.model.validation import Trust
from oloproof.model.words import count

MISSING_MATTERS = "missing_could_change_outcome"
WITHHELD = "family_correction_withheld"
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
    "missingness_exceeds_policy": "more values are missing than the policy allows",
    "judge_error_could_change_outcome": "it passes only if the judge's measured error is ignored",
    MISSING_MATTERS: "it would fail with its missing values at their worst",
    WITHHELD: "this slice fails alone, but among so many slices that could be chance",
}


@attrs.frozen
class Judge:
    """The judge behind a metric, where the policy requires it to be validated."""

    evidence: Evidence
    trust: Trust


def decide(
    rule: Rule, slices: list[Measurement], policy: Policy, judge: Judge | None, run_id: str
) -> list[Decision]:
    """A decision for each slice of one system."""
    outcomes = [_outcome(rule, measured, policy, judge) for measured in slices]
    failing = any(state is State.FAIL for state, _ in outcomes)
    if failing and len(slices) > 1 and rule.kind != "max_failures":
        alpha = (1 - policy.confidence_level) / 2
        stands = stats.holm([_p_value(rule, measured) for measured in slices], alpha)
        outcomes = [
            (_UNDECIDED, (WITHHELD,)) if outcome[0] is State.FAIL and not stood else outcome
            for outcome, stood in zip(outcomes, stands, strict=True)
        ]
    decisions = []
    for measured, (state, reasons) in zip(slices, outcomes, strict=True):
        could_fail = MISSING_MATTERS in reasons or WITHHELD in reasons
        blocks = (
            state in policy.block_on
            or not measured.metric.n_observed
            or (could_fail and State.FAIL in policy.block_on)
        )
        next_step, more_cases = "", None
        if state is _UNDECIDED:
            next_step, more_cases = _advise(rule, measured, reasons[0], policy, judge, run_id)
        elif state is State.MANUAL_REVIEW:
            next_step = f"read the conversations with: oloproof inspect {run_id} --failures"
        decisions.append(
            Decision(
                rule_id=rule.id,
                state=state,
                reasons=reasons,
                blocks=blocks,
                measured=measured.metric,
                requirement=requirement(rule),
                limits=window(rule),
                explanation=_explain(rule, measured, reasons, judge),
                advice=next_step,
                more_cases=more_cases,
            )
        )
    return decisions


def _outcome(
    rule: Rule, measured: Measurement, policy: Policy, judge: Judge | None
) -> tuple[State, tuple[str, ...]]:
    metric = measured.metric
    if rule.requires_manual_review:
        return State.MANUAL_REVIEW, ("policy_requires_review",)
    if not metric.n_observed:
        return _UNDECIDED, ("no_observations",)
    doubts = []
    allowed = rule.max_missing_fraction
    allowed = policy.max_missing_fraction if allowed is None else allowed
    if allowed is not None and metric.n_missing / (metric.n_missing + metric.n_observed) > allowed:
        doubts.append("missingness_exceeds_policy")
    if judge is not None and not judge.trust.valid:
        return _UNDECIDED, (*doubts, "evaluator_not_validated")
    if rule.kind == "max_failures":
        could_fail = measured.failures + metric.n_missing > rule.limit
        if measured.failures > rule.limit:
            state, reason = State.FAIL, "observed_failures_exceed_limit"
        elif could_fail:
            state, reason = _UNDECIDED, MISSING_MATTERS
        else:
            state, reason = State.PASS, "observed_failures_within_limit"
    else:
        bounds = metric.interval.lower, metric.interval.upper
        state, reason = verdict(rule, bounds)
        if state is State.PASS and judge is not None:  # noqa: SIM102
            if not survives_judge_error(rule, measured.series, bounds, judge.trust):
                state, reason = _UNDECIDED, "judge_error_could_change_outcome"
        could_fail = metric.n_missing > 0 and any(
            verdict(rule, measured.method(measured.with_missing_at(end)))[0] is State.FAIL
            for end in (0, 1)
        )
    if not doubts and state is not _UNDECIDED:
        return state, (reason,)
    reasons = [*(doubts or [reason]), *([MISSING_MATTERS] if could_fail else [])]
    return _UNDECIDED, tuple(dict.fromkeys(reasons))


def _p_value(rule: Rule, measured: Measurement) -> float:
    """The chance of looking this far outside the rule's limits while inside them."""
    least, most = window(rule)
    below = 1.0 if least is None else stats.tail_probability(measured.sample, least, "upper")
    above = 1.0 if most is None else stats.tail_probability(measured.sample, most, "lower")
    return min(below, above)


def _explain(
    rule: Rule, measured: Measurement, reasons: tuple[str, ...], judge: Judge | None
) -> str:
    def words(reason: str) -> str:
        if reason == "evaluator_not_validated" and judge is not None:
            return f"the judge cannot decide, since {'; '.join(judge.trust.problems)}"
        if rule.kind == "max_failures" and reason.startswith(("observed", MISSING_MATTERS)):
            missing = measured.metric.n_missing
            return count(measured.failures, "failure") + (f", {missing} missing" if missing else "")
        return _WORDS[reason]

    return "; ".join(map(words, reasons))


def _advise(
    rule: Rule, measured: Measurement, reason: str, policy: Policy, judge: Judge | None, run_id: str
) -> tuple[str, int | None]:
    steps = [advice.fix_missing(measured, run_id)] if measured.causes else []
    more_cases = None
    if judge is not None and not judge.trust.valid:
        steps.append(advice.validate(measured, judge.evidence, policy, run_id))
    elif judge is not None and reason == "judge_error_could_change_outcome":
        steps.append(advice.label_more(rule, measured, judge.evidence, policy, run_id))
    elif reason == WITHHELD:
        steps.append("add cases to this slice, or fix its failures")
    elif reason.startswith("interval_overlaps"):
        step, more_cases = advice.add_cases(rule, measured, judge.trust if judge else None)
        steps.append(step)
    elif not steps:
        steps.append("every value was NOT_APPLICABLE; add cases that the evaluator applies to")
    return "; then ".join(filter(None, steps)), more_cases
