"""The next step for each decision that is not a PASS. Advice never changes a decision."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

import attrs

from oloproof.advice.cases import Step, add_cases, fix_missing, improve
from oloproof.advice.judged import JudgedAdvice
from oloproof.gate.decide import WITHHELD, Ruling
from oloproof.gate.judged import AUDIT_NEEDED, JUDGE_MATTERS, NOT_VALIDATED, Scrutiny
from oloproof.gate.policy import MISSING_MATTERS, Policy
from oloproof.gate.regressions import BROAD_DROP
from oloproof.model.result import Decision, State
from oloproof.model.run import RunInfo
from oloproof.model.validation import Validation
from oloproof.model.words import count


@attrs.frozen
class Adviser:
    """Called with each of a run's rulings, it returns the decision with its advice."""

    info: RunInfo
    policy: Policy
    validations: Sequence[Validation] = ()

    def __call__(self, ruling: Ruling) -> Decision:
        decision = ruling.decision
        if decision.state is State.PASS:
            return decision
        if decision.state is State.FAIL:
            step = Step(self._after_fail(ruling))
        elif decision.state is State.MANUAL_REVIEW:
            step = Step(f"read the conversations with: {self._inspect()}")
        else:
            step = self._to_settle(ruling)
        return attrs.evolve(decision, advice=step.words, more_cases=step.more_cases)

    def _inspect(self, case_id: str | None = None) -> str:
        which = "--failures" if case_id is None else f"--case {shlex.quote(case_id)}"
        return f"oloproof inspect {self.info.id} {which}"

    def _after_fail(self, ruling: Ruling) -> str:
        decision = ruling.decision
        if regressions := decision.regressions:
            if BROAD_DROP in decision.reasons or not regressions.broke:
                return f"find what made cases fail more often than before: {self._inspect()}"
            return f"fix what broke; start with: {self._inspect(regressions.broke[0])}"
        if ruling.rule.counts:
            failures = count(ruling.measured.failures, "failure")
            return f"fix the {failures}, which this shows: {self._inspect()}"
        if ruling.rule.kind == "equivalence":
            return "undo the change, or use kind: non_inferiority if a gain is welcome"
        if ruling.rule.compares:
            return f"fix or undo the change; see what fails with: {self._inspect()}"
        return f"improve the system; see what fails with: {self._inspect()}"

    def _to_settle(self, ruling: Ruling) -> Step:
        """Missing values come first, since no other step can make up for them."""
        step = self._more_evidence(ruling)
        if not ruling.measured.causes:
            return step
        first = fix_missing(ruling.measured, self.info.id)
        return Step("; then ".join(filter(None, [first, step.words])), step.more_cases)

    def _more_evidence(self, ruling: Ruling) -> Step:
        measured = ruling.measured
        reason = ruling.decision.reasons[0]
        overlaps = reason.startswith("interval_overlaps")
        was_stopped = measured.level is None and not ruling.rule.counts
        if was_stopped and (overlaps or reason == "no_observations"):
            if self.info.capped is not None:
                return Step("resume the run: its budget ran out before this rule was settled")
            return Step("run again under this policy: the run stopped before this rule was settled")
        if measured.series.spec.is_judge and (step := self._about_the_judge(ruling, overlaps)):
            return step
        if reason == WITHHELD:
            return Step("add cases to this slice, or fix its failures")
        if overlaps:
            return add_cases(ruling.rule, measured, self.info.id)
        if measured.causes:
            return Step("")
        if ruling.rule.kind == "max_regressions" and reason == "no_observations":
            return Step("make the baseline again, from a version that passes some cases")
        if ruling.rule.kind == "max_regressions" and reason == MISSING_MATTERS:
            return Step(
                "make the baseline again if it has crashes; otherwise see what left trials with "
                f"no pass or fail: oloproof inspect {self.info.id}"
            )
        if reason == "no_observations":
            return Step("every value was NOT_APPLICABLE; add cases that the evaluator applies to")
        return Step(f"see what fails with: {self._inspect()}")

    def _about_the_judge(self, ruling: Ruling, overlaps: bool) -> Step | None:
        rule = ruling.rule
        reasons = ruling.decision.reasons
        if not (overlaps or {AUDIT_NEEDED, NOT_VALIDATED, JUDGE_MATTERS} & set(reasons)):
            return None
        if JUDGE_MATTERS in reasons and not rule.counts and ruling.decision.adjusted is None:
            return Step(improve("people have failed what the judge passed", self.info.id))
        judge = Scrutiny(rule, ruling.measured, self.policy, self.validations, self.info.id)
        if judge.calibration is None:
            return None
        advice = JudgedAdvice(
            rule, ruling.measured, judge.calibration, judge.audit, self.policy, self.info.id
        )
        if judge.calibration.refused:
            return advice.validate()
        if AUDIT_NEEDED in reasons:
            return advice.audit()
        if rule.kind == "max_failures":
            return advice.label_all()
        return advice.validate() if NOT_VALIDATED in reasons else advice.settle()
