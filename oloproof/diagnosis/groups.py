"""Group a result's failures by criterion, turn and cause."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import attrs

from oloproof.diagnosis.concentration import Population, concentrations, values_of
from oloproof.diagnosis.reasons import (
    Failure,
    Mask,
    failures_in,
    first_difference,
    generalised,
    shortfalls,
)
from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.failures import Concentration, FailureGroup, FailureKind
from oloproof.model.result import Result
from oloproof.model.run import Arm
from oloproof.privacy import Masker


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
    masker = Masker(result.run.redact)
    tables = {}
    baselines = {}
    for arm in result.arms:
        if arm.is_baseline:
            continue
        counted = [(case, t) for case, t in arm if t and t.key not in result.not_reached]
        baseline = _baseline_of(result, arm)
        found = _by_cause(arm, list(_members(result, arm, counted, baseline, masker.text)))
        if not found:
            continue
        members.update(found)
        baselines[arm.suite.name, arm.system] = _best_trials(baseline)
        if not any(case.metadata for case, _ in counted):
            continue
        populations = {
            (kind, criterion): Population(_exposed(arm, counted, kind, criterion))
            for kind, criterion in {key[2:4] for key in found}
        }
        for key, own in found.items():
            tables[key] = populations[key[2:4]], {member.case.id for member in own}
    concentrated = concentrations(tables)
    groups = [
        _group(key, on_turn, concentrated.get(key), baselines[key[:2]], masker)
        for key, own in members.items()
        for on_turn in _by_turn(own)
    ]
    groups.sort(key=lambda g: (-len(g.trials), g.criterion or "", g.turn or 0, g.cause, g.example))
    return tuple(groups)


def _members(
    result: Result, arm: Arm, counted: list[tuple[Case, Trial]], baseline: Arm | None, mask: Mask
) -> Iterator[_Member]:
    judges = arm.suite.judges
    decisions = [
        decision
        for decision in result.decisions
        if (decision.measured.suite, decision.system) == (arm.suite.name, arm.system)
    ]
    for case, trial in counted:
        for failure in failures_in(case, trial, judges, mask):
            yield _Member(case, trial, failure)
    for case, trial, failure in shortfalls(arm, counted, decisions, baseline, mask):
        yield _Member(case, trial, failure)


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
    arm: Arm, counted: list[tuple[Case, Trial]], kind: FailureKind, criterion: str | None
) -> Iterator[Case]:
    """The cases that could have failed so. A check cannot fail where it does not apply."""

    def exposes(judgment: Judgment) -> bool:
        observed = judgment.error is None or kind is FailureKind.MISSING
        return judgment.criterion == criterion and observed and not judgment.excluded

    preferred = {found.key for found in arm.preferences if exposes(found.judgment)}
    for case, trial in counted:
        if criterion is None or trial.key in preferred or any(map(exposes, trial.judgments)):
            yield case


def _baseline_of(result: Result, arm: Arm) -> Arm | None:
    names = [
        (pair.baseline_suite, pair.baseline)
        for pair in result.comparisons
        if (pair.suite, pair.system) == (arm.suite.name, arm.system)
    ]
    return next((old for old in result.arms if (old.suite.name, old.system) in names), None)


def _best_trials(baseline: Arm | None) -> dict[str, Trial]:
    """A trial of the baseline for each case: one that passed, where there is one."""
    found: dict[str, Trial] = {}
    for _, trial in baseline or ():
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
    masker: Masker,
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
    if before is not None:
        sides = [example.trial.recording, before.recording]
        # A masked side would differ from an original wherever text was replaced.
        if any(side.masked for side in sides):
            sides = [masker.record(side) for side in sides]
        divergence = first_difference(*sides)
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
