"""Tell someone who is labelling an audit how far to go, and when to stop."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import attrs

from oloproof.calibration.audits import FEWEST_LABELS, can_audit, find_audit, sample_reaching
from oloproof.gate.conclude import conclude
from oloproof.gate.judged import AUDIT_NEEDED, JUDGE_MATTERS
from oloproof.gate.pairing import within_run
from oloproof.gate.policy import Policy
from oloproof.labelling.given import GivenLabels
from oloproof.model.result import Decision, State
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Validation
from oloproof.model.words import some
from oloproof.store.project import Project, StoredRun

FIRST_SAMPLE = 60
_LABELS_HELP = (AUDIT_NEEDED, JUDGE_MATTERS, "interval_overlaps_threshold")


@attrs.frozen(kw_only=True)
class Progress:
    """Where an audit stands."""

    size: int
    """The sample to label up to: the first, or else the next at which the audit is decided."""
    settled: bool
    """Whether to stop, since the rules are decided or no more labels on this run could help."""
    message: str


def progress(
    project: Project,
    found: StoredRun,
    judge: EvaluatorSpec,
    seed: int = 0,
    policy: Policy | None = None,
) -> Progress:
    """How the labels given so far leave a policy's `min` and `max` rules on a judge.

    With no such rule there is nothing to settle, and a sample that is finished is enough.
    """
    if not can_audit(judge):
        message = "The next step is to validate the judge with these labels."
        return Progress(size=FIRST_SAMPLE, settled=True, message=message)
    known = [*GivenLabels(project).for_the_gate([judge.criterion]), *found.run.validations]
    audits = {
        (arm.suite.name, arm.system): find_audit(
            found.run.id, arm, judge, judge.deciding[0], known, n_needed=1
        )
        for arm in found.arms
        if any(judge.matches(spec.fingerprint) for spec in arm.suite.evaluators)
    }

    def sample(draws: dict[tuple[str, str], int]) -> int:
        return sample_reaching(found.arms, judge, seed, draws)

    now = sample({key: len(x.values) + len(x.unreached) for key, x in audits.items()})
    if not any(audit.ahead or audit.has_grown for audit in audits.values()):
        everything = sample(dict.fromkeys(audits, sys.maxsize))
        if now < everything:
            message = f"An audit needs {FEWEST_LABELS} labels or more."
            return Progress(size=min(FIRST_SAMPLE, everything), settled=False, message=message)
    decisions = _decisions(found, judge, policy, known) if policy else []
    undecided = [x for x in decisions if x.state is State.INSUFFICIENT_EVIDENCE]
    waiting = {(x.measured.suite, x.system) for x in undecided if x.reasons[0] in _LABELS_HELP}
    if not decisions:
        waiting = {key for key, audit in audits.items() if audit.unreached or audit.beyond}
    looks = {key: x.ahead[0].draws for key, x in audits.items() if key in waiting and x.ahead}
    if size := sample(looks):
        message = f"It is not settled yet. Label on to {size:,}, where it is next decided."
        return Progress(size=size, settled=False, message=message)
    return Progress(size=now, settled=True, message=_why_to_stop(decisions, undecided))


def _decisions(
    found: StoredRun, judge: EvaluatorSpec, policy: Policy, known: Sequence[Validation]
) -> list[Decision]:
    """The decisions that an audit of this judge bears on."""
    rules = tuple(
        rule
        for rule in policy.rules
        if rule.kind in ("min", "max")
        and any(
            x.name in judge.metrics for arm in found.arms for x in policy.named(rule, arm.suite)
        )
    )
    if not rules:
        return []
    info = found.run.info
    pairing = within_run(found.arms, None if found.system else info.baseline)
    result = conclude(info, pairing, attrs.evolve(policy, rules=rules), known)
    return [x for x in result.decisions if x.metric in judge.metrics]


def _why_to_stop(decisions: Sequence[Decision], undecided: Sequence[Decision]) -> str:
    if not decisions:
        return "This sample is finished. If a rule needs more labels, the gate will say how many."
    if undecided:
        names = some(dict.fromkeys(decision.rule_id for decision in undecided))
        return f"You can stop: more labels on this run cannot settle {names}. The gate says why."
    states = dict.fromkeys(f"{decision.rule_id} is {decision.state}" for decision in decisions)
    return f"You can stop, as it is settled: {some(states)}."
