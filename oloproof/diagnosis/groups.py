"""Group a result's failures by criterion, turn and cause, and say where each is concentrated.

A cause is concentrated in a metadata value if it is more common there than chance explains. The
test is Fisher's exact one (1935), one-sided, on clusters. Holm's method (1979) corrects it over
every cause, key and value of a run together. It is computed here, since importing scipy would take
longer than a small run does.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

import attrs

from oloproof.diagnosis.reasons import (
    Failure,
    Mask,
    failures_in,
    first_difference,
    generalised,
    shortfalls,
)
from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.codec import digest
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


# The rest finds the metadata value in which a cause is concentrated.

_LEVEL = 0.025
"""The most often that a run whose failures are spread at random has any value named."""

_Cause = TypeVar("_Cause", bound=Hashable)
_Value = tuple[str, str]
"""A metadata key, and one of its values."""


def values_of(case: Case) -> set[_Value]:
    """Each item of a list is a value by itself, as with tags."""
    return {
        (key, str(item).lower() if isinstance(item, bool) else str(item))
        for key, value in case.metadata.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None and not isinstance(item, dict | list)
    }


class Population:
    """The cases that could have failed for some cause, counted by cluster and metadata value."""

    def __init__(self, cases: Iterable[Case]) -> None:
        distinct = {case.id: case for case in cases}
        self._values = {case.id: values_of(case) for case in distinct.values()}
        self._cluster = {case.id: case.cluster for case in distinct.values()}
        members = collections.defaultdict(list)
        for case_id, cluster in self._cluster.items():
            members[cluster].append(case_id)
        # Where a key varies within clusters, one case stands for each. Its digest picks it, so
        # that the choice knows nothing of what failed.
        self._delegate = {
            cluster: ids[0] if len(ids) == 1 else min(ids, key=digest)
            for cluster, ids in members.items()
        }
        self._varying = {
            key
            for case_id, cluster in self._cluster.items()
            for key, _ in self._values[case_id] ^ self._values[self._delegate[cluster]]
        }
        having = collections.Counter(
            value for case_id in self._delegate.values() for value in self._values[case_id]
        )
        self.testable = {value: n for value, n in having.items() if 1 < n < len(members)}
        """How many clusters have each value, for those that could show anything."""

    def tests(self, failing: Collection[str]) -> Iterator[tuple[float, _Value]]:
        """The p-value of each value that has more than its share of these failing cases."""
        delegates = {self._delegate[self._cluster[case_id]] for case_id in failing}
        failing_delegates = sum(case_id in failing for case_id in delegates)
        hits = collections.Counter(
            value
            for case_id in delegates
            for value in self._values[case_id]
            if value in self.testable and (case_id in failing or value[0] not in self._varying)
        )
        clusters = len(self._delegate)
        for value, both in hits.items():
            failed = failing_delegates if value[0] in self._varying else len(delegates)
            if both * clusters > failed * self.testable[value]:
                yield fisher_upper(both, failed, self.testable[value], clusters), value

    def describe(self, value: _Value, failing: Collection[str], p_value: float) -> Concentration:
        having = [case_id for case_id, values in self._values.items() if value in values]
        both = sum(case_id in failing for case_id in having)
        return Concentration(
            key=value[0],
            value=value[1],
            failing=both,
            total=len(having),
            failing_elsewhere=len(failing) - both,
            total_elsewhere=len(self._values) - len(having),
            p_value=p_value,
        )


def concentrations(
    causes: Mapping[_Cause, tuple[Population, Collection[str]]],
) -> dict[_Cause, Concentration]:
    """Each cause comes with the ids of its failing cases. Its strongest value is given, if any."""
    tested = {cause: entry for cause, entry in causes.items() if len(entry[1]) > 1}
    tests = [
        (p_value, value, cause)
        for cause, (population, failing) in tested.items()
        for p_value, value in population.tests(failing)
    ]
    # The values that have no more than their share were tested too, and count in the correction.
    remaining = sum(len(population.testable) for population, _ in tested.values())
    found: dict[_Cause, Concentration] = {}
    adjusted = 0.0
    for p_value, value, cause in sorted(tests, key=lambda test: test[:2]):
        adjusted = max(adjusted, p_value * remaining)
        if adjusted > _LEVEL:
            break
        remaining -= 1
        if cause not in found:
            population, failing = tested[cause]
            found[cause] = population.describe(value, failing, adjusted)
    return found


def fisher_upper(both: int, failed: int, having: int, total: int) -> float:
    """The chance that `both` or more of `failed` clusters are among `having`, out of `total`.

    `both` must be above its expectation: the terms then only shrink, and the sum can end early.
    """
    term = math.exp(
        _log_choose(having, both)
        + _log_choose(total - having, failed - both)
        - _log_choose(total, failed)
    )
    tail = term
    for k in range(both, min(failed, having)):
        term *= (having - k) * (failed - k) / ((k + 1) * (total - having - failed + k + 1))
        if term <= tail * 1e-15:
            break
        tail += term
    return min(tail, 1.0)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
