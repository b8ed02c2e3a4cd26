"""The cases that always passed on the baseline and now do not, for `max_regressions`."""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterable, Iterator

import attrs

from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy
from oloproof.gate.targets import Target, find_targets, unpairable
from oloproof.metrics.values import (
    NOT_RUN,
    Cell,
    Row,
    Series,
    Unknown,
    cells_of,
    series_of,
    trial_key,
)
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.result import Decision, Metric, Regressions, State
from oloproof.model.run import Arm
from oloproof.model.words import count

_ENOUGH_TRIALS = 3
_REMOVED = "the candidate has no such case"
_BASELINE = "baseline: "
_REASONS = {
    "observed_failures_within_limit": "regressions_within_limit",
    "observed_failures_exceed_limit": "regressions_exceed_limit",
}


class _Outcome(enum.Enum):
    """What one trial shows on one pass rate."""

    PASSED = enum.auto()
    FAILED = enum.auto()
    CRASHED = enum.auto()
    NOT_APPLICABLE = enum.auto()
    UNJUDGED = enum.auto()
    NOT_PLAYED = enum.auto()


_Seen = list[tuple[_Outcome, str]]
"""Each trial's outcome, with the cause where it has no verdict."""


@attrs.frozen(kw_only=True)
class Standing:
    """How one of the baseline's cases has fared."""

    case: Case
    cell: Cell
    """0 if it has regressed, 1 if it has not, and missing if that is not known."""
    flaky: bool = False
    """Whether only a replay passed."""
    replays: int = 0
    suspect: bool = False
    """Whether a passing replay would clear it."""
    replays_lost_to: str | None = None
    """Why no replay gave a verdict, where a planned trial did."""


def standings(series: Series, arm: Arm, baseline: Arm) -> Iterator[Standing]:
    mine = _by_case(arm)
    replays = _by_id(replay.trial for replay in arm.replays)
    for case_id, olds in _by_case(baseline).items():
        news = mine.get(case_id, [])
        case = (news or olds)[0][0]
        before = [_outcome(baseline, series, *pair) for pair in olds]
        now = [_outcome(arm, series, *pair) for pair in news]
        if _any(before, _Outcome.FAILED, _Outcome.NOT_APPLICABLE) or _any(now, _Outcome.PASSED):
            yield Standing(case=case, cell=1.0)
        elif not now:
            yield Standing(case=case, cell=_unknown(_REMOVED))
        elif _any(now, _Outcome.NOT_PLAYED):
            yield Standing(case=case, cell=_unknown(NOT_RUN))
        else:
            again = [_outcome(arm, series, case, trial) for trial in replays.get(case_id, ())]
            yield _after_replays(case, before, now, again)


def _any(seen: _Seen, *outcomes: _Outcome) -> bool:
    return any(outcome in outcomes for outcome, _ in seen)


def _after_replays(case: Case, before: _Seen, now: _Seen, again: _Seen) -> Standing:
    """For a case that no planned trial passed, and that the baseline is not known to fail."""
    if _any(again, _Outcome.PASSED):
        return Standing(case=case, cell=1.0, flaky=True, replays=len(again))
    cell: Cell = 0.0
    # A baseline that was made during an outage must not excuse everything after it.
    doubts = [_BASELINE + cause for outcome, cause in before if outcome is not _Outcome.PASSED]
    if doubts:
        cell = _unknown(doubts[0])
    elif not _any(now + again, _Outcome.FAILED, _Outcome.CRASHED):
        cell = _unknown(now[0][1])
    lost_to = None
    if again and _any(now, _Outcome.FAILED) and not _any(again, _Outcome.FAILED):
        lost_to = again[-1][1]
    return Standing(case=case, cell=cell, replays=len(again), suspect=True, replays_lost_to=lost_to)


def _unknown(cause: str) -> Unknown:
    return Unknown(0.0, 1.0, cause)


def _outcome(arm: Arm, series: Series, case: Case, trial: Trial | None) -> tuple[_Outcome, str]:
    if trial is None:
        return _Outcome.NOT_PLAYED, NOT_RUN
    if trial.recording.error is not None:
        return _Outcome.CRASHED, trial.recording.error
    cells = cells_of(arm.suite, series, case, trial)
    if 0.0 in cells:
        return _Outcome.FAILED, ""
    for cell in cells:
        if isinstance(cell, Unknown):
            return _Outcome.UNJUDGED, cell.cause
    if 1.0 in cells:
        return _Outcome.PASSED, ""
    return _Outcome.NOT_APPLICABLE, "only one side has a value"


def _by_case(arm: Arm) -> dict[str, list[tuple[Case, Trial | None]]]:
    found = collections.defaultdict(list)
    for case, trial in arm:
        found[case.id].append((case, trial))
    return found


def _by_id(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    found = collections.defaultdict(list)
    for trial in trials:
        found[trial.case_id].append(trial)
    return found


def suspects(policy: Policy | None, pairing: Pairing) -> list[TrialKey]:
    """A trial of each case that is to be played again, since it has yet to pass.

    With no policy, as in a shard, any pass rate may turn out to have such a rule.
    """
    keys: dict[TrialKey, None] = {}
    for series, arm, baseline, chosen in _watched(policy, pairing):
        for standing in standings(series, arm, baseline):
            if standing.suspect and standing.case.id in chosen:
                keys[trial_key(arm, standing.case)] = None
    return list(keys)


def _watched(
    policy: Policy | None, pairing: Pairing
) -> Iterator[tuple[Series, Arm, Arm, set[str]]]:
    if policy is not None:
        rules = tuple(rule for rule in policy.rules if rule.kind == "max_regressions")
        for target in find_targets(attrs.evolve(policy, rules=rules), pairing):
            assert target.baseline is not None
            chosen = {case.id for case in target.cases()}
            yield target.series, target.arm, target.baseline, chosen
        return
    for arm, baseline in pairing.candidates:
        if baseline is None:
            continue
        before = series_of(baseline.suite)
        for series in series_of(arm.suite).values():
            if series.is_pass_rate and not unpairable(series, before):
                yield series, arm, baseline, {case.id for case in arm.suite.cases}


def as_rows(found: Iterable[Standing]) -> list[Row]:
    """One value a case, so that regressions are counted just as failures are."""
    return [(standing.case, (standing.cell,)) for standing in found]


def reword(
    decision: Decision, target: Target, found: list[Standing], measured: Metric, *, capped: bool
) -> Decision:
    """A `max_failures` decision on those rows, as the decision of a `max_regressions` rule."""
    assert target.baseline is not None
    regressions = Regressions(
        broke=tuple(sorted(one.case.id for one in found if one.cell == 0.0)),
        flaky=tuple(sorted(one.case.id for one in found if one.flaky)),
        unknown=tuple(sorted(one.case.id for one in found if isinstance(one.cell, Unknown))),
    )
    reasons = tuple(_REASONS.get(reason, reason) for reason in decision.reasons)
    explanation = decision.explanation
    if set(reasons) <= {*_REASONS.values(), "missing_could_change_outcome"}:
        explanation = _counts(regressions)
    notes = list(decision.notes)
    if decision.state is State.FAIL and any(one.cell == 0.0 and not one.replays for one in found):
        remedy = "resuming the run" if capped else "--oloproof-confirm=4"
        notes.append(
            f"A case that broke was not played again, so it may only be flaky; {remedy} tells "
            "the two apart."
        )
    if lost := [one.replays_lost_to for one in found if one.cell == 0.0 and one.replays_lost_to]:
        notes.append(
            f"No replay of {count(len(lost), 'case')} that broke gave a verdict, so that may only "
            f"be flaky: {lost[0].splitlines()[0]}"
        )
    trials = collections.Counter(case.id for case in target.baseline.suite.cases)
    if (fewest := min(trials.values())) < _ENOUGH_TRIALS:
        notes.append(
            f"The baseline has {count(fewest, 'trial')} of a case, so a flaky case may have passed "
            f"there by luck; make it with --oloproof-repeats={_ENOUGH_TRIALS}."
        )
    return attrs.evolve(
        decision,
        reasons=reasons,
        measured=measured,
        requirement=f"at most {count(int(target.rule.limit), 'regression')}",
        explanation=explanation,
        advice=_advice(decision, found),
        regressions=regressions,
        notes=tuple(notes),
    )


def _advice(decision: Decision, found: list[Standing]) -> str:
    """Where nothing is wrong with this run, the usual advice to fix its errors would mislead."""
    causes = {one.cell.cause for one in found if isinstance(one.cell, Unknown)}
    if decision.reasons != ("missing_could_change_outcome",):
        return decision.advice
    if causes == {_REMOVED}:
        return "put back what was removed, or allow it with max_changed_fraction"
    if all(cause.startswith(_BASELINE) for cause in causes):
        return "make the baseline again: it has no verdict on a case that does not pass now"
    return decision.advice


def _counts(regressions: Regressions) -> str:
    parts = [f"{count(len(regressions.broke), 'case')} broke"]
    if regressions.flaky:
        parts.append(f"{len(regressions.flaky):,} flaky")
    if regressions.unknown:
        parts.append(f"{len(regressions.unknown):,} unknown")
    return ", ".join(parts)
