"""`max_regressions`: the cases that used to pass and no longer do, and the test for a broad drop.

A case that fails is played again before it counts, so that one flaky case does not block a release.
Replays would also clear a system that has become flaky everywhere, so the planned trials are
tested against the baseline's as a whole.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterable, Iterator, Sequence

import attrs

from oloproof import stats
from oloproof.gate.pairing import Pairing, unpairable
from oloproof.gate.policy import MISSING_MATTERS, Policy, Rule
from oloproof.gate.targets import Target, find_targets
from oloproof.metrics import values
from oloproof.metrics.values import IN_BASELINE, NOT_RUN, REMOVED, Cell, Row, Series, Unknown
from oloproof.model.calls import Reuse
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.result import Decision, Regressions, State
from oloproof.model.run import Arm
from oloproof.model.words import count

BROAD_DROP = "more_failures_than_baseline"
_DROP_CHANCE = 0.005
"""How often the test for a broad drop may fail a system that has not changed."""
_ENOUGH_TRIALS = 3
_NO_REUSE = Reuse()
_BY_COUNT = ("regressions_within_limit",), ("regressions_exceed_limit",), (MISSING_MATTERS,)
"""The reasons of a decision that neither the judge nor the policy has kept from the count."""


class _Outcome(enum.Enum):
    """What one trial, or one turn of it, shows on one pass rate."""

    PASSED = enum.auto()
    FAILED = enum.auto()
    CRASHED = enum.auto()
    NOT_APPLICABLE = enum.auto()
    CUT_SHORT = enum.auto()
    """It has no verdict, in a conversation that the assistant ended early."""
    UNJUDGED = enum.auto()
    NOT_PLAYED = enum.auto()


_FAILURES = _Outcome.FAILED, _Outcome.CRASHED
_GAPS = _Outcome.UNJUDGED, _Outcome.NOT_PLAYED
_NO_PASS = *_FAILURES, _Outcome.CUT_SHORT, _Outcome.NOT_APPLICABLE


@attrs.frozen
class _Seen:
    """One trial's outcome."""

    outcome: _Outcome
    cause: str = ""
    """Why there is no verdict."""
    turns: tuple[Cell, ...] = ()
    """Each turn's value, under a turn metric."""
    is_cut_short: bool = False
    repeat: int = 0
    reuse: Reuse = _NO_REUSE
    untouched: bool = False
    """Whether every reply behind this outcome was the baseline's."""

    def at(self, turn: int) -> _Seen:
        """The outcome of one turn, counted from 0."""
        if self.outcome in (_Outcome.CRASHED, _Outcome.NOT_PLAYED):
            return self
        seen = _seen_in(self.turns[turn : turn + 1], self.is_cut_short)
        # A spoilt answer goes into the history, and so makes the next request a new one. The turn
        # that spoilt it is untouched all the same, if no reply up to its end was live.
        is_reused = set(self.reuse.free_turns).issuperset(range(1, turn + 2))
        untouched = self.untouched or is_reused
        return _Seen(seen.outcome, seen.cause, repeat=self.repeat, untouched=untouched)


@attrs.frozen(kw_only=True)
class Standing:
    """How one of the baseline's cases has fared."""

    case: Case
    cell: Cell
    """0 if it has regressed, 1 if it has not, and missing if that is not known."""
    watched: bool = False
    """Whether the baseline always passed it, or one of its turns, so that it could regress."""
    flaky: bool = False
    """Whether only a replay passed."""
    replays: int = 0
    suspect: bool = False
    """Whether a passing replay could clear it."""
    is_in_code: bool = False
    """Whether `case` failed on the very replies with which the baseline's trial passed."""
    replays_lost_to: str | None = None
    """Why no replay gave a verdict, where a planned trial did."""
    before: Sequence[_Seen] = ()
    now: Sequence[_Seen] = ()
    """The planned trials of the baseline and of the candidate, in order."""


def standings(target: Target) -> Iterator[Standing]:
    """A standing for each of the baseline's cases."""
    series, arm, baseline = target.series, target.arm, target.baseline
    assert baseline is not None
    mine = values.by_case(arm)
    # Removing a case must not help, so it is taken as planned and not played.
    removed = [_Seen(_Outcome.NOT_PLAYED, REMOVED)] * max(map(len, mine.values()), default=1)
    replays = collections.defaultdict(list)
    for replay in arm.replays:
        replays[replay.trial.case_id].append(replay.trial)
    for case_id, olds in values.by_case(baseline).items():
        news = mine.get(case_id, [])
        case = (news or olds)[0][0]
        before = [_seen(baseline, series, *pair) for pair in olds]
        now = [_seen(arm, series, *pair) for pair in news] or removed
        again = [_seen(arm, series, case, trial) for trial in replays.get(case_id, ())]
        parts = [_standing(case, before, now, again, is_turn=False)]
        # Each turn is also held by itself, so one that always fails cannot hide the others.
        for turn in range(max(len(seen.turns) for seen in before + now)):
            old, new, replayed = ([x.at(turn) for x in trials] for trials in (before, now, again))
            parts.append(_standing(case, old, new, replayed, is_turn=True))
        worst = max(parts, key=_how_bad)
        watched = any(part.watched for part in parts)
        yield attrs.evolve(worst, watched=watched, before=before, now=now)


def _how_bad(part: Standing) -> tuple[bool, ...]:
    return part.cell == 0.0, part.cell != 1.0, part.is_in_code, part.flaky


def _standing(
    case: Case, before: list[_Seen], now: list[_Seen], again: list[_Seen], *, is_turn: bool
) -> Standing:
    """How a case or one turn stands, from the baseline's trials, the planned ones and the replays.

    A check that has stopped applying to a case is no evidence that the case is fine. That is
    harmless only on a single turn, or where it did not always apply on the baseline either.
    """
    fine = [_Outcome.PASSED]
    if is_turn or _count(before, _Outcome.NOT_APPLICABLE):
        fine.append(_Outcome.NOT_APPLICABLE)
    doubts = [IN_BASELINE + seen.cause for seen in before if seen.outcome not in fine]
    clear = Standing(case=case, cell=1.0, watched=_count(before, _Outcome.PASSED) == len(before))
    # A conversation that ends early just as the baseline's did, say by a handoff, has not changed.
    endings = {seen.cause for seen in before if seen.outcome is _Outcome.CUT_SHORT}

    def any_fine(trials: list[_Seen]) -> bool:
        return any(
            seen.outcome in fine or (seen.outcome is _Outcome.CUT_SHORT and seen.cause in endings)
            for seen in trials
        )

    # A failure on the very replies that passed on the baseline is not the model's doing, so a pass
    # on other replies does not excuse it.
    passed = {seen.repeat for seen in before if seen.outcome is _Outcome.PASSED}
    lost = (*_FAILURES, _Outcome.CUT_SHORT)
    in_code = [x.repeat for x in now if x.untouched and x.outcome in lost and x.repeat in passed]
    if _count(before, _Outcome.FAILED) or (any_fine(now) and not in_code):
        return clear
    uncleared = [
        repeat
        for repeat in in_code
        if not any_fine([seen for seen in again if seen.repeat == repeat and seen.untouched])
    ]
    if uncleared:
        clear = attrs.evolve(clear, case=attrs.evolve(case, repeat=uncleared[0]), is_in_code=True)
    elif unplayed := [seen for seen in now if seen.outcome is _Outcome.NOT_PLAYED]:
        return attrs.evolve(clear, cell=Unknown(0.0, 1.0, unplayed[0].cause))
    elif any_fine(again):
        return attrs.evolve(clear, flaky=True)
    cell: Cell = 0.0
    if doubts:  # A baseline that was made during an outage must not excuse everything after it.
        cell = Unknown(0.0, 1.0, doubts[0])
    elif not _count(now + again, *_FAILURES):
        cell = Unknown(0.0, 1.0, now[0].cause)
    lost_to = None
    if again and _count(now, _Outcome.FAILED) and not _count(again, _Outcome.FAILED):
        lost_to = again[-1].cause
    return attrs.evolve(clear, cell=cell, replays=len(again), suspect=True, replays_lost_to=lost_to)


def _count(trials: Iterable[_Seen], *outcomes: _Outcome) -> int:
    return sum(seen.outcome in outcomes for seen in trials)


def _seen(arm: Arm, series: Series, case: Case, trial: Trial | None) -> _Seen:
    if trial is None:
        return _Seen(_Outcome.NOT_PLAYED, NOT_RUN, repeat=case.repeat)
    reuse = trial.reuse or _NO_REUSE
    if (error := trial.recording.error) is not None:
        outcome = _Outcome.NOT_PLAYED if trial.recording.skipped else _Outcome.CRASHED
        cause = NOT_RUN if trial.recording.skipped and not reuse.refused else error
        return _Seen(outcome, cause, repeat=trial.repeat, reuse=reuse, untouched=reuse.untouched)
    cells = values.cells_of(arm.suite, series, case, trial)
    cut = values.is_cut_short(trial)
    seen = _seen_in(cells, cut)
    if seen.outcome is _Outcome.NOT_APPLICABLE and arm.reuses and series.is_timed:
        seen = _Seen(_Outcome.PASSED)  # Reused replies have no latency, so none can have regressed.
    turns = cells if series.spec.scope == "turn" else ()
    return _Seen(seen.outcome, seen.cause, turns, cut, trial.repeat, reuse, reuse.untouched)


def _seen_in(cells: Sequence[Cell], cut_short: bool) -> _Seen:
    """Several turns fail if any of them does."""
    if 0.0 in cells:
        return _Seen(_Outcome.FAILED)
    for cell in cells:
        if isinstance(cell, Unknown):
            return _Seen(_Outcome.CUT_SHORT if cut_short else _Outcome.UNJUDGED, cell.cause)
    if 1.0 in cells:
        return _Seen(_Outcome.PASSED)
    return _Seen(_Outcome.NOT_APPLICABLE, "only one side has a value")


def suspects(policy: Policy | None, pairing: Pairing) -> dict[TrialKey, bool]:
    """A trial of each case that is to be played again, and whether that replay reuses replies."""
    keys: dict[TrialKey, bool] = {}
    for target in _watched(policy, pairing):
        chosen = {case.id for case in target.cases()}
        for standing in standings(target):
            if standing.suspect and standing.case.id in chosen:
                key = target.arm.key_of(standing.case)
                keys[key] = keys.get(key, False) or standing.is_in_code
    return keys


def _watched(policy: Policy | None, pairing: Pairing) -> list[Target]:
    """With no policy, as in a shard, any pass rate may turn out to have such a rule."""
    if policy is not None:
        rules = tuple(rule for rule in policy.rules if rule.kind == "max_regressions")
        return find_targets(attrs.evolve(policy, rules=rules), pairing)
    return [
        Target(Rule(id=name, metric=name, kind="max_regressions"), series, arm, baseline)
        for arm, baseline in pairing.candidates
        if baseline is not None
        for name, series in values.series_of(arm.suite).items()
        if series.is_pass_rate and not unpairable(series, values.series_of(baseline.suite))
    ]


def replays_asked_for(policy: Policy, pairing: Pairing) -> set[tuple[str, str, str]]:
    """The suite, system and id of each case that this policy's own rules would play again."""
    if not any(arm.replays for arm, _ in pairing.candidates):
        return set()
    planned = tuple((attrs.evolve(arm, replays=()), old) for arm, old in pairing.candidates)
    return {key[:3] for key in suspects(policy, attrs.evolve(pairing, candidates=planned))}


def found_in_replays(
    target: Target, planned: list[Row], asked_for: set[tuple[str, str, str]]
) -> list[Row]:
    """The failed and missing values of an arm's replays, for `max_failures` to count.

    A shard knows no policy, and so replays cases that were not `asked_for`. Those count only if
    they had not failed yet, or a run would fare worse in shards than whole. A missing value counts
    only in a case that had nothing against it.
    """
    arm = target.arm
    found: list[Row] = []
    trials = values.by_case(planned) if arm.replays else {}
    for replay in arm.replays:
        rows = trials[replay.trial.case_id]
        case = rows[0][0]
        known = [cell for _, cells in rows for cell in cells]
        if 0.0 in known and replay.key[:3] not in asked_for:
            continue
        cells = values.cells_of(arm.suite, target.series, case, replay.trial)
        new: list[Cell] = [cell for cell in cells if cell == 0.0]
        if not any(cell == 0.0 or isinstance(cell, Unknown) for cell in known):
            new += [cell for cell in cells if isinstance(cell, Unknown)]
        if new:
            found.append((case, tuple(new)))
    return found


def _exchangeable(standing: Standing) -> Iterator[tuple[Sequence[_Seen], Sequence[_Seen]]]:
    """The sets of the baseline's and the candidate's trials that are alike if nothing changed.

    A trial that reused replies forms a set with the trial that it took them from. All the others
    are independent plays of the case, and form one set.
    """
    reusing = {seen.repeat: seen for seen in standing.now if seen.reuse.reused_calls}
    # A failure that was drawn again because its reply was masked must not count as mended.
    redrawn = {seen.repeat for seen in standing.now if seen.reuse.was_redrawn}
    others = []
    for old in standing.before:
        if old.repeat in reusing:
            yield [old], [reusing[old.repeat]]
        elif old.repeat not in redrawn or old.outcome not in _FAILURES:
            others.append(old)
    yield others, [seen for seen in standing.now if seen.repeat not in reusing]


def _strata(
    found: Iterable[Standing], failing: Sequence[_Outcome], left_out: Sequence[_Outcome] = ()
) -> tuple[stats.Stratum, ...]:
    """The planned trials' passes and failures.

    A trial that was not played or judged counts against the candidate, unless it is `left_out`:
    as a pass if it is the baseline's, and as a failure if it is the candidate's.
    """
    strata = []
    gaps = [outcome for outcome in _GAPS if outcome not in left_out]
    for standing in found:
        for before, now in _exchangeable(standing):
            old_failures = _count(before, *failing)
            new_failures = _count(now, *failing, *gaps)
            old_passes = len(before) - old_failures - _count(before, *left_out)
            new_passes = len(now) - new_failures - _count(now, *left_out)
            strata.append(stats.Stratum(old_passes, old_failures, new_passes, new_failures))
    return tuple(strata)


def _objection(found: Sequence[Standing], n_slices: int) -> tuple[State, str, str] | None:
    """What speaks against a count that is within its limit: a state, a reason and its words."""
    # The broken cases are those that the rule's limit allows, so they are no sign of a drop.
    rest = [standing for standing in found if standing.cell != 0.0]
    allowed = _DROP_CHANCE / n_slices
    seen = _strata(rest, _FAILURES, left_out=(*_GAPS, _Outcome.CUT_SHORT))
    chance = stats.chance_of_so_many_failures(seen)
    if chance <= allowed:
        old_passes, old_failures, new_passes, new_failures = map(sum, zip(*seen, strict=True))
        words = (
            f"{new_failures:,} of {count(new_passes + new_failures, 'trial')} failed, against the "
            f"baseline's {old_failures:,} of {old_passes + old_failures:,}, which is too many for "
            f"chance (p {'< 0.0001' if chance < 1e-4 else f'= {chance:.4f}'})"
        )
        return State.FAIL, BROAD_DROP, words
    unpassed = any(_count(one.now, *_FAILURES, *_GAPS, _Outcome.CUT_SHORT) for one in found)
    if unpassed and not any(standing.watched for standing in found):
        words = "no case always passed on the baseline, so the rule watches none"
        return State.INSUFFICIENT_EVIDENCE, "no_observations", words
    # Trials with no verdict can hide a drop in two ways. The candidate's may stand for failures.
    # And the baseline's crashes, say in an outage, would excuse as many wrong answers after it.
    doubtful = {_strata(rest, _NO_PASS), _strata(rest, [_Outcome.FAILED])} - {seen}
    if any(stats.chance_of_so_many_failures(strata) <= allowed for strata in doubtful):
        words = "trials with no pass or fail, here or on the baseline, could hide a broad drop"
        return State.INSUFFICIENT_EVIDENCE, MISSING_MATTERS, words
    return None


def complete(
    counted: Decision, found: Sequence[Standing], policy: Policy, n_slices: int
) -> Decision:
    """The decision of a `max_regressions` rule, given the one on its count of broken cases."""
    regressions = Regressions(
        broke=tuple(sorted(one.case.id for one in found if one.cell == 0.0)),
        flaky=tuple(sorted(one.case.id for one in found if one.flaky)),
        unknown=tuple(sorted(one.case.id for one in found if isinstance(one.cell, Unknown))),
    )
    decision = attrs.evolve(counted, regressions=regressions)
    if by_count := counted.reasons in _BY_COUNT:
        words = f"{count(len(regressions.broke), 'case')} broke"
        words += f", {len(regressions.flaky):,} flaky" if regressions.flaky else ""
        words += f", {len(regressions.unknown):,} unknown" if regressions.unknown else ""
        decision = attrs.evolve(decision, explanation=words)
    if decision.state is State.FAIL or not (objection := _objection(found, n_slices)):
        return decision
    state, reason, words = objection
    if {state, State.FAIL} & policy.block_on or reason == "no_observations":
        decision = attrs.evolve(decision, blocks=True)
    if by_count and decision.state is not state:
        return attrs.evolve(decision, state=state, reasons=(reason,), explanation=words)
    if reason == MISSING_MATTERS and counted.blocks:
        return decision  # It already waits for what is missing.
    return attrs.evolve(decision, explanation=f"{decision.explanation}; {words}")


def doubts(rule: Rule, found: Sequence[Standing], *, capped: bool) -> Iterator[str]:
    """Notes on why the cases that broke may only be flaky, or cannot be."""
    if in_code := sum(one.cell == 0.0 and one.is_in_code for one in found):
        yield (
            f"{count(in_code, 'case')} broke on the very replies that passed on the baseline, so "
            "the fault is in the code, and not in the model."
        )
    broke = [one for one in found if one.cell == 0.0 and not one.is_in_code]
    if not broke:
        return
    if len(broke) > rule.limit and any(not one.replays for one in broke):
        remedy = "resuming the run" if capped else "--oloproof-confirm=4"
        yield (
            f"A case that broke was not played again, so it may only be flaky; {remedy} tells "
            "the two apart."
        )
    if lost := [one.replays_lost_to for one in broke if one.replays_lost_to]:
        yield (
            f"No replay of {count(len(lost), 'case')} that broke gave a verdict, so that may only "
            f"be flaky: {lost[0].splitlines()[0]}"
        )
    if (fewest := min(len(one.before) for one in broke)) < _ENOUGH_TRIALS:
        yield (
            f"The baseline has {count(fewest, 'trial')} of a case, so a flaky case may have passed "
            f"there by luck; make it with --oloproof-repeats={_ENOUGH_TRIALS}."
        )
