"""Group a result's failures by criterion, turn and cause."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import attrs

from oloproof.diagnosis.concentration import Population, concentrations, values_of
from oloproof.diagnosis.divergence import first_difference
from oloproof.diagnosis.reasons import Failure, failures_in, generalised
from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.failures import Concentration, FailureGroup, FailureKind
from oloproof.model.redaction import redactor
from oloproof.model.result import Decision, Result, State
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec


@attrs.frozen
class _Member:
    case: Case
    trial: Trial
    failure: Failure


_CauseKey = tuple[str, str, FailureKind, str | None, str]
"""Suite, system, kind, criterion and cause: all that a group shares but its turn."""


def failure_groups(result: Result) -> tuple[FailureGroup, ...]:
    """The candidates' failures, with the largest group first."""
    members: dict[_CauseKey, list[_Member]] = {}
    tables = {}
    baselines = {}
    for arm in result.arms:
        if arm.is_baseline:
            continue
        counted = [(case, t) for case, t in arm if t and t.key not in result.not_reached]
        found = _by_cause(arm, list(_members(result, arm, counted)))
        if not found:
            continue
        members.update(found)
        baselines[arm.suite.name, arm.system] = _baseline_trials(result, arm)
        if not any(case.metadata for case, _ in counted):
            continue
        populations = {
            (kind, criterion): Population(_exposed(counted, kind, criterion))
            for kind, criterion in {key[2:4] for key in found}
        }
        for key, own in found.items():
            tables[key] = populations[key[2:4]], {member.case.id for member in own}
    concentrated = concentrations(tables)
    groups = [
        _group(key, on_turn, concentrated.get(key), baselines[key[:2]])
        for key, own in members.items()
        for on_turn in _by_turn(own)
    ]
    groups.sort(key=lambda g: (-len(g.trials), g.criterion or "", g.turn or 0, g.cause, g.example))
    return tuple(groups)


def _members(result: Result, arm: Arm, counted: list[tuple[Case, Trial]]) -> Iterator[_Member]:
    judges = arm.suite.judges
    mask = redactor(result.run.redact)
    for case, trial in counted:
        for failure in failures_in(case, trial, judges, mask):
            yield _Member(case, trial, failure)
    for decision in result.decisions:
        if (decision.measured.suite, decision.system) == (arm.suite.name, arm.system):
            yield from _against_rule(decision, arm, counted)


def _against_rule(
    decision: Decision, arm: Arm, counted: list[tuple[Case, Trial]]
) -> Iterator[_Member]:
    """A score or a label is no fail by itself. It is one where it keeps a rule from passing."""
    measured = decision.measured
    spec = next((spec for spec in arm.suite.evaluators if measured.metric in spec.metrics), None)
    if spec is None or decision.state is State.PASS or measured.baseline is not None:
        return
    in_slice = None if measured.case_ids is None else set(measured.case_ids)
    for case, trial in counted:
        if in_slice is not None and case.id not in in_slice:
            continue
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion or judgment.passed is False:
                continue
            if cause := _wrong_side(decision, spec, judgment):
                failure = Failure(
                    kind=FailureKind.OUTSIDE,
                    criterion=spec.criterion,
                    turn=judgment.turn,
                    cause=cause,
                    reason=judgment.rationale,
                )
                yield _Member(case, trial, failure)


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


def _by_cause(arm: Arm, members: list[_Member]) -> dict[_CauseKey, list[_Member]]:
    written = collections.defaultdict(set)
    for member in members:
        written[member.failure.criterion].add(member.failure.cause)
    shapes = {criterion: generalised(causes) for criterion, causes in written.items()}
    found = collections.defaultdict(list)
    for member in members:
        failure = member.failure
        cause = shapes[failure.criterion].get(failure.cause, failure.cause)
        found[arm.suite.name, arm.system, failure.kind, failure.criterion, cause].append(member)
    return found


def _by_turn(members: list[_Member]) -> list[list[_Member]]:
    turns: dict[int | None, dict[object, _Member]] = collections.defaultdict(dict)
    for member in members:  # Two rules may have found one value on their wrong side.
        turns[member.failure.turn][member.case.key] = member
    return [list(on_turn.values()) for on_turn in turns.values()]


def _exposed(
    counted: list[tuple[Case, Trial]], kind: FailureKind, criterion: str | None
) -> Iterator[Case]:
    """The cases that could have failed so. A check cannot fail where it does not apply."""

    def exposes(judgment: Judgment) -> bool:
        observed = judgment.error is None or kind is FailureKind.MISSING
        return judgment.criterion == criterion and observed and not judgment.excluded

    return (case for case, t in counted if criterion is None or any(map(exposes, t.judgments)))


def _baseline_trials(result: Result, arm: Arm) -> dict[str, Trial]:
    """A trial of the baseline for each case: one that passed, where there is one."""
    names = {
        (pair.baseline_suite, pair.baseline)
        for pair in result.comparisons
        if (pair.suite, pair.system) == (arm.suite.name, arm.system)
    }
    found: dict[str, Trial] = {}
    for baseline in result.arms:
        if (baseline.suite.name, baseline.system) not in names:
            continue
        for _, trial in baseline:
            if trial and (trial.case_id not in found or not _passed(found[trial.case_id])):
                found[trial.case_id] = trial
    return found


def _passed(trial: Trial) -> bool:
    return not trial.failed and not trial.missing


def _group(
    key: _CauseKey,
    members: list[_Member],
    concentration: Concentration | None,
    baseline: dict[str, Trial],
) -> FailureGroup:
    def has_value(member: _Member) -> bool:
        if concentration is None:
            return False
        return (concentration.key, concentration.value) in values_of(member.case)

    def rank(member: _Member) -> tuple[bool, bool, int, tuple[str, int]]:
        """The best example passed on the baseline, is typical of the group, and is short."""
        before = baseline.get(member.case.id)
        regressed = before is not None and _passed(before)
        return not regressed, not has_value(member), len(member.case.script or ()), member.case.key

    members = sorted(members, key=rank)
    example = members[0]
    before = baseline.get(example.case.id)
    divergence = None
    # A masked baseline differs wherever text was replaced, which would say nothing.
    if before is not None and before.recording.masked == example.trial.recording.masked:
        divergence = first_difference(example.trial.recording, before.recording)
    suite, system, kind, criterion, cause = key
    return FailureGroup(
        suite=suite,
        system=system,
        kind=kind,
        criterion=criterion,
        turn=example.failure.turn,
        cause=cause,
        reason=example.failure.reason,
        trials=tuple(member.trial.key for member in members),
        concentration=concentration if any(map(has_value, members)) else None,
        divergence=divergence,
    )
