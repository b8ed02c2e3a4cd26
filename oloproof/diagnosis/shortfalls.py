"""Values that are no fail by themselves, and yet keep a rule from passing.

A score of 2 is bad only under a rule that wants 4, and so is a label or a pairwise judge's loss.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oloproof.diagnosis.divergence import first_difference
from oloproof.diagnosis.reasons import Failure, error_cause
from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.failures import FailureKind
from oloproof.model.redaction import Mask
from oloproof.model.result import Decision, State
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec

_Trials = Sequence[tuple[Case, Trial]]
_Found = tuple[Case, Trial, Failure]


def shortfalls(
    arm: Arm, trials: _Trials, decisions: Sequence[Decision], baseline: Arm | None, mask: Mask
) -> Iterator[_Found]:
    """`decisions` are those on this arm. A pairwise judge's errors are given here too."""
    unmet = [decision for decision in decisions if decision.state is not State.PASS]
    for decision in unmet:
        if decision.measured.baseline is None:
            yield from _past_a_limit(arm, trials, decision)
    if baseline is not None and arm.preferences:
        yield from _lost(arm, trials, {decision.metric for decision in unmet}, baseline, mask)


def _outside(judgment: Judgment, cause: str) -> Failure:
    return Failure(
        kind=FailureKind.OUTSIDE,
        criterion=judgment.criterion,
        turn=judgment.turn,
        cause=cause,
        reason=judgment.rationale,
    )


def _past_a_limit(arm: Arm, trials: _Trials, decision: Decision) -> Iterator[_Found]:
    spec = next((spec for spec in arm.suite.evaluators if decision.metric in spec.metrics), None)
    if spec is None:
        return
    in_slice = None if decision.measured.case_ids is None else set(decision.measured.case_ids)
    for case, trial in trials:
        if in_slice is not None and case.id not in in_slice:
            continue
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion or judgment.passed is False:
                continue
            if cause := _wrong_side(decision, spec, judgment):
                yield case, trial, _outside(judgment, cause)


def _wrong_side(decision: Decision, spec: EvaluatorSpec, judgment: Judgment) -> str | None:
    low, high = decision.limits
    value = spec.value(judgment, spec.metrics[decision.metric])
    if value is None:
        return None
    if low is not None and value < low:
        cause = f"scored below {low:g}"
    elif high is not None and value > high:
        cause = f"scored above {high:g}"
    else:
        return None
    if judgment.label is not None:
        return f"labelled {judgment.label}"
    return cause if spec.score_range else "true, where a rule limits how often it may be"


def _lost(
    arm: Arm, trials: _Trials, unmet: set[str], baseline: Arm, mask: Mask
) -> Iterator[_Found]:
    by_key = {trial.key: (case, trial) for case, trial in trials}
    for preference in arm.preferences:
        judgment = preference.judgment
        if judgment.error is not None:
            failure = Failure(
                kind=FailureKind.MISSING,
                criterion=judgment.criterion,
                turn=None,
                cause=error_cause(mask(judgment.error), judgment.rationale),
                reason=judgment.error,
            )
        elif judgment.score == -1 and judgment.criterion in unmet:
            failure = _outside(judgment, "the judge preferred the baseline")
        else:
            continue
        # The verdict may be about another baseline than the one that is compared now.
        old = baseline.trials.get(preference.key[2:])
        is_current = old and first_difference(preference.against, old.recording) is None
        if is_current and preference.key in by_key:
            yield *by_key[preference.key], failure
