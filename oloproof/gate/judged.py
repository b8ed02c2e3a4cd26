"""Rules on a judge's metric: from what the judge says to what people would have said.

`decide` first settles a rule at the judge's word. This module then says whether people's labels
bear that out, and explains what the decision rests on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from oloproof.calibration.adjustment import (
    Adjustment,
    Calibration,
    by_audit,
    by_older_labels,
    describe,
    with_known_errors,
)
from oloproof.calibration.audits import (
    FEWEST_LABELS,
    RunAudit,
    can_audit,
    find_audit,
    labels_to_decide,
    n_labelled,
    n_verdicts,
)
from oloproof.calibration.labels import BY_PEOPLE
from oloproof.calibration.trust import NoRecord, count_patterns, find_record, trust_from
from oloproof.gate.policy import MISSING_MATTERS, Policy, Rule
from oloproof.metrics.measure import Measurement
from oloproof.metrics.values import Series
from oloproof.model.case import Judgment
from oloproof.model.result import State
from oloproof.model.validation import Adjusted, Validation
from oloproof.model.words import count

NOT_VALIDATED = "evaluator_not_validated"
AUDIT_NEEDED = "audit_needed"
JUDGE_MATTERS = "judge_error_could_change_outcome"
UNDECIDED = State.INSUFFICIENT_EVIDENCE
GAPS_COULD_FAIL = {MISSING_MATTERS: "it would fail with its missing values at their worst"}


@attrs.frozen
class Outcome:
    """How a rule stands on one slice, before that is put into words."""

    state: State
    reasons: Mapping[str, str]
    """Each reason, with the words that explain it."""
    could_fail: bool = False
    """Whether it is undecided only for want of something that could hide a FAIL."""
    adjustment: Adjustment | None = None
    adjusted: Adjusted | None = None

    @property
    def may_fail(self) -> bool:
        return self.state is State.FAIL or self.could_fail

    def withheld(self, reasons: Mapping[str, str]) -> Outcome:
        """The outcome left undecided, for reasons that could hide a FAIL."""
        return attrs.evolve(self, state=UNDECIDED, reasons=reasons, could_fail=True)


def calibrate(
    rule: Rule, series: Series, policy: Policy, validations: Sequence[Validation]
) -> Calibration | None:
    """What is known of the judge behind a rule. None where the rule takes values as they are."""
    spec = series.spec
    asked = rule.judge_errors
    auditable = can_audit(spec) and not (series.power or rule.compares or rule.counts)
    checked = policy.require_validated_evaluators or (asked == "audited" and auditable)
    if not spec.is_judge or not checked:
        return None
    metric = spec.criterion if series.power else series.name
    found = find_record(spec, validations)
    record = None if isinstance(found, NoRecord) else found
    patterns = record.metrics.get(metric, ()) if record else ()
    kind_patterns = patterns
    if record and record.labels and asked == "corrected":
        kind_patterns = count_patterns(spec, metric, record.labels, kindly=True)
    return Calibration(
        series=series,
        compares=rule.compares,
        asked=asked,
        auditable=auditable,
        trust=trust_from(spec, metric, found, policy),
        record=record,
        refused=isinstance(found, NoRecord) and found.refused,
        patterns=patterns,
        kind_patterns=kind_patterns,
    )


class Scrutiny:
    """Holds one rule on one system's judged metric against people's labels."""

    def __init__(
        self,
        rule: Rule,
        measured: Measurement,
        policy: Policy,
        validations: Sequence[Validation],
        run_id: str,
    ) -> None:
        """`measured` is any of the rule's slices, since an audit is of the whole system."""
        self._rule = rule
        self._policy = policy
        self._validations = validations
        self.calibration = calibration = calibrate(rule, measured.series, policy, validations)
        self.audit = RunAudit(n_needed=FEWEST_LABELS)
        if calibration is not None and calibration.auditable:
            spec = measured.series.spec
            verdicts = n_verdicts(spec, measured.arm)
            needed = labels_to_decide(
                calibration.record, verdicts, required=calibration.needs_audit
            )
            metric = measured.series.name
            self.audit = find_audit(run_id, measured.arm, spec, metric, validations, needed)

    def review(self, measured: Measurement, own: Outcome) -> Outcome:
        """The outcome on what people would have said, given the outcome at the judge's word."""
        calibration = self.calibration
        if self._rule.counts:
            return self._count(measured, own, calibration) if calibration else own
        if calibration and self.audit.decides:
            return self._audited(measured, own, calibration)
        outcome = own
        if calibration:
            vetoed = self._veto(measured, own, calibration)
            outcome = vetoed or self._without_audit(measured, own, calibration)
        if outcome.state is not State.PASS:
            return outcome
        # Whatever the judge's record, no rule passes on verdicts that people have overturned.
        bounds = measured.bounds
        if outcome.adjusted and outcome.adjusted.basis == "corrected":
            # A correction can pass a rule that the judge's own interval does not.
            bounds = outcome.adjusted.lower, outcome.adjusted.upper
        level = self._policy.confidence_level
        known = self._rule.state(with_known_errors(bounds, measured, self._validations, level))
        if known is State.PASS:
            return outcome
        words = "it passes only on verdicts that people have overturned"
        return Outcome(UNDECIDED, {JUDGE_MATTERS: words}, could_fail=known is State.FAIL)

    def _audited(self, measured: Measurement, own: Outcome, calibration: Calibration) -> Outcome:
        """The outcome at the audit's last look.

        Nobody may get a PASS by stopping at a lucky moment. So short of the first size, a PASS must
        hold however the rest may be labelled. Between two looks it stands, unless the labels given
        since would FAIL the rule.
        """
        audit = self.audit
        outcome = self._on(by_audit(measured, calibration, audit), own)
        rest = audit.unreached or audit.beyond
        if outcome.state is not State.PASS or not rest:
            return outcome
        whole = self._on(by_audit(measured, calibration, audit.with_draws(rest)), own)
        if whole.state is State.PASS or (audit.beyond and whole.state is not State.FAIL):
            return outcome
        left = count(len({value.item for value in audit.unreached}), "transcript")
        words = f"it passes so far, but the sample that was asked for has {left} left to label"
        if audit.beyond:
            words = "the labels given since it passed would fail it"
        return outcome.withheld({AUDIT_NEEDED: words})

    def _count(self, measured: Measurement, own: Outcome, calibration: Calibration) -> Outcome:
        """A count has no interval to widen, so each verdict in it must be worth believing.

        People's labels are already in place of the verdicts that have one.
        """
        is_failures = self._rule.kind == "max_failures"
        if is_failures:
            by_people = [x.passed for x in _verdicts(measured) if BY_PEOPLE in x.metadata]
            by_judge = [x.passed for x in _verdicts(measured) if BY_PEOPLE not in x.metadata]
            if by_people.count(False) > self._rule.limit:
                return own
            if own.state is not State.FAIL and not any(by_judge):
                return own
        if not calibration.trust.valid:
            return Outcome(UNDECIDED, _invalid(calibration), own.may_fail or calibration.refused)
        caught = _caught_at_least(calibration)
        needed = self._policy.minimum_evaluator_agreement
        if is_failures and own.state is State.PASS and caught < needed:
            words = (
                f"the judge may fail as few as {caught:.0%} of what people fail, and a count "
                f"needs {needed:.0%}"
            )
            return Outcome(UNDECIDED, {JUDGE_MATTERS: words})
        return own

    def _veto(
        self, measured: Measurement, own: Outcome, calibration: Calibration
    ) -> Outcome | None:
        """The outcome where an audit that is too small to decide speaks against the rule.

        Such an audit never helps a rule, but labels from other runs must not outvote it.
        """
        audit = self.audit.with_draws(self.audit.beyond)
        needed = Outcome(UNDECIDED, {AUDIT_NEEDED: self._why_audit(calibration)}, could_fail=True)
        if audit.outgrown:
            return needed
        if not audit.n_labels:
            return None
        adjustment = by_audit(measured, calibration, audit)
        outcome = self._on(adjustment, own)
        if outcome.state is State.FAIL:
            return outcome if audit.n_labels >= FEWEST_LABELS else needed
        return needed if self._gaps_could_fail(adjustment) else None

    def _without_audit(
        self, measured: Measurement, own: Outcome, calibration: Calibration
    ) -> Outcome:
        """The outcome on labels from other runs. Where an audit is needed, they can only FAIL."""
        reasons = {}
        if calibration.trust.valid:
            outcome = self._on(by_older_labels(measured, calibration), own)
            if outcome.state is State.FAIL or not calibration.needs_audit:
                return outcome
        elif not (calibration.needs_audit and calibration.asked):
            reasons = _invalid(calibration)
        if calibration.needs_audit:
            reasons[AUDIT_NEEDED] = self._why_audit(calibration)
        # An audit or a correction can fail what the judge passes. Where the rule rests on one, or
        # a record was refused, losing the labels must not be a way past the gate.
        rests_on_labels = calibration.needs_audit or calibration.basis == "corrected"
        return Outcome(UNDECIDED, reasons, own.may_fail or calibration.refused or rests_on_labels)

    def _on(self, adjustment: Adjustment, own: Outcome) -> Outcome:
        """The outcome on an adjusted interval."""
        adjusted = adjustment.adjusted()
        state = self._rule.state((adjusted.lower, adjusted.upper))
        reason, words = self._rule.finding(state)
        if state is not UNDECIDED:
            reasons = {reason: f"on what people would say, {words}"}
            return Outcome(state, reasons, False, adjustment, adjusted)
        reasons = {reason: words}
        if own.state is not UNDECIDED:
            does = "fails" if own.state is State.FAIL else "passes"
            reasons = {JUDGE_MATTERS: f"it {does} only if the judge's measured error is ignored"}
        if own.could_fail or self._gaps_could_fail(adjustment):
            reasons |= GAPS_COULD_FAIL
        could_fail = own.state is State.FAIL or MISSING_MATTERS in reasons
        return Outcome(state, reasons, could_fail, adjustment, adjusted)

    def _gaps_could_fail(self, adjustment: Adjustment) -> bool:
        """Whether the rule would FAIL with its missing values and skipped labels at their worst."""
        at_either_end = (adjustment.bounds(missing_at=end) for end in (0, 1))
        return adjustment.has_gaps and State.FAIL in map(self._rule.state, at_either_end)

    def _why_audit(self, calibration: Calibration) -> str:
        """Why an audit that cannot yet decide has to be made or finished."""
        audit = self.audit
        if audit.outgrown:
            return "the run has gained verdicts since it was audited"
        if not calibration.needs_audit:
            given = count(audit.n_labels, "label")
            return f"the {given} on this run could fail it, and cannot yet decide"
        return (
            f"a PASS needs people's labels on at least {audit.n_needed} of these transcripts, "
            f"drawn at random, and there are {audit.n_labels or 'none'}"
        )

    def notes(self, outcome: Outcome) -> list[str]:
        """What the decision rests on, in whole sentences."""
        calibration = self.calibration
        if calibration is None:
            return []
        if self._rule.kind == "max_regressions" and calibration.trust.valid:
            return [
                f"The judge fails at least {_caught_at_least(calibration):.0%} of what people "
                "fail. A regression that it misses is not counted."
            ]
        if outcome.adjustment is None or outcome.adjusted is None:
            return []
        notes = [describe(outcome.adjustment, outcome.adjusted)]
        basis = outcome.adjusted.basis
        asked = calibration.asked
        if basis == "bounded" and asked not in (None, "bounded") and not calibration.needs_audit:
            notes.append(f"The policy asks for {asked}, which does not apply to these values.")
        if basis == "audited" and self.audit.has_grown:
            notes.append("The audit has grown, so its interval is wider than a first one's.")
        if basis == "audited" and self.audit.beyond and self.audit.ahead:
            later = count(n_labelled(self.audit.beyond), "later label")
            size = self.audit.ahead[0].sample
            notes.append(f"It is next decided at a sample of {size:,}, with the {later}.")
        if basis == "audited" and self.audit.is_tuned_on:
            notes.append("The labels count alone, since the judge may have been fitted to some.")
        if self.audit.n_labels and basis != "audited" and not calibration.needs_audit:
            notes.append(
                f"This run's own audit has {count(self.audit.n_labels, 'label')}, too few to "
                f"decide: it needs {FEWEST_LABELS}, and a quarter of all the judge's labels."
            )
        return notes


def _verdicts(measured: Measurement) -> Iterator[Judgment]:
    for case, _ in measured.rows:
        if trial := measured.arm.trials.get(case.key):
            yield from (x for x in trial.judgments if x.criterion == measured.series.spec.criterion)


def _invalid(calibration: Calibration) -> dict[str, str]:
    problems = "; ".join(calibration.trust.problems)
    return {NOT_VALIDATED: f"the judge cannot decide, since {problems}"}


def _caught_at_least(calibration: Calibration) -> float:
    """The lower bound of the share of people's failures that the judge also fails."""
    rate = calibration.trust.fail_rate
    return rate.interval.lower if rate else 0.0
