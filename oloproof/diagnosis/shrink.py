"""Find the shortest script that fails as a case did, by delta debugging.

The method is from Zeller and Hildebrandt, "Simplifying and isolating failure-inducing input"
(2002): take out large parts first, then smaller ones, until no single turn can go.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import attrs

from oloproof.diagnosis.groups import Failure, failures_in
from oloproof.model.case import Case, Trial
from oloproof.model.diagnosis import FailureGroup, FailureKind
from oloproof.model.result import Result
from oloproof.model.run import Arm, Shrunk

MAX_PLAYS = 50
"""For one case, the baseline's plays included."""

_LAST_PLAYS = 3
_READ_THE_LAST_ANSWER = (
    "contains",
    "exact_match",
    "json_match",
    "json_schema",
    "number_match",
    "regex",
)
_NO_BASELINE = (
    "No live baseline played the shorter script, so it may no longer ask for what is expected."
)

Play = Callable[[Case], Trial]
_Turns = tuple[int, ...]
"""Numbers of turns in the original script, from 1."""


def shrink_targets(result: Result, n: int) -> list[FailureGroup]:
    """Up to `n` groups that can be shrunk, each with the trial to shrink as its example.

    Those that block the release come first, and otherwise the largest do.
    """
    arms = {(arm.suite.name, arm.system): arm for arm in result.arms}
    cases = {key: {case.key: case for case in arm.suite.cases} for key, arm in arms.items()}
    targets: list[FailureGroup] = []
    taken = set()
    blocking = _blocking_criteria(result)
    for group in sorted(result.failure_groups, key=lambda one: one.criterion not in blocking):
        if len(targets) >= n:
            break
        arm = arms[group.suite, group.system]
        # A simulated user would write new turns in the place of those that were taken out.
        if group.kind not in (FailureKind.FAILED, FailureKind.CRASHED) or arm.suite.user:
            continue
        for key in group.trials:
            case = cases[key[:2]][key[2:]]
            if len(case.script or ()) > 1 and (key[:3], group.criterion) not in taken:
                taken.add((key[:3], group.criterion))
                others = (other for other in group.trials if other != key)
                turn = group.turn or _failing_turn(arm, case, group.criterion)
                targets.append(attrs.evolve(group, turn=turn, trials=(key, *others)))
                break
    return targets


def _blocking_criteria(result: Result) -> set[str]:
    facts = result.gate.account if result.gate else ()
    metrics = {decision.measured.metric for decision in result.decisions if decision.blocks}
    metrics |= {fact.metric for fact in facts if fact.exit_code and fact.metric}
    specs = [spec for arm in result.arms for spec in arm.suite.evaluators]
    named = {metric.partition(".pass^")[0] for metric in metrics}
    return {spec.criterion for spec in specs if named & {spec.criterion, *spec.metrics}}


def _failing_turn(arm: Arm, case: Case, criterion: str | None) -> int | None:
    """The turn that a verdict on the whole conversation is about, where that can be told."""
    spec = next((spec for spec in arm.suite.evaluators if spec.criterion == criterion), None)
    if spec is None:
        return None
    if spec.type_name in _READ_THE_LAST_ANSWER and case.expected is not None:
        return len(case.script or ())
    if spec.type_name == "every_turn":
        for judgment in arm.trials[case.key].judgments:
            named = re.match(r"turn (\d+):", judgment.rationale)
            if named and judgment.criterion == criterion:
                return int(named[1])
    return None


def shrink(
    case: Case, trial: Trial, group: FailureGroup, play: Play, play_baseline: Play | None
) -> Shrunk | None:
    """The shortest script found. None where no shorter one kept failing in the same way."""
    search = _Search(case, trial, group, play, play_baseline)
    turns = search.shortest()
    if len(turns) == len(case.script or ()):
        return None
    # Among the many scripts that were tried, one may have failed twice by luck.
    failed = sum(search.fails(turns) for _ in range(_LAST_PLAYS))
    if failed < _LAST_PLAYS - 1:
        return None
    notes = []
    if failed < _LAST_PLAYS:
        notes.append(f"It is flaky: it failed {failed} of {_LAST_PLAYS} further plays.")
    if search.ran_out:
        notes.append(f"A shorter one may exist, as the search ends at {MAX_PLAYS} plays.")
    seen_to_pass = turns in search.passed
    if not seen_to_pass:
        notes.append(_NO_BASELINE)
    return Shrunk(
        key=trial.key,
        criterion=group.criterion,
        case=_with_turns(case, turns),
        turn_numbers=turns,
        plays=search.plays,
        note=" ".join(notes),
        seen_to_pass=seen_to_pass,
    )


def _with_turns(case: Case, turns: _Turns) -> Case:
    """The case with only these turns, each with its own reference."""

    def chosen(entries: list[object]) -> list[object]:
        return [entries[turn - 1] for turn in turns if turn <= len(entries)]

    expected = case.expected
    if isinstance(expected, dict) and isinstance(expected.get("turns"), list):
        expected = {**expected, "turns": chosen(expected["turns"])}
    given = {**case.input, "turns": chosen(case.input["turns"])}
    return attrs.evolve(case, input=given, expected=expected, recording=None)


class _Search:
    def __init__(
        self, case: Case, trial: Trial, group: FailureGroup, play: Play, play_baseline: Play | None
    ) -> None:
        self.plays = 0
        self.ran_out = False
        self.passed: set[_Turns] = set()
        """The scripts that some system was seen to pass, be it only once."""
        self._case = case
        self._group = group
        self._play = play
        self._play_baseline = play_baseline
        self._rejected: set[_Turns] = set()
        self._whole = tuple(range(1, len(case.script or ()) + 1))
        # The group's own cause may be masked or generalised, so it is read from the trial again.
        self._causes = {failure.cause for failure in self._failures(trial, self._whole)}
        self._failing_before = {failure.criterion for failure in failures_in(case, trial)}

    def shortest(self) -> _Turns:
        turns = self._whole
        failing_turn = self._group.turn
        if not self._causes or failing_turn not in (None, *turns):
            return turns
        if failing_turn is not None:
            # Most failures need nothing before their turn, and hardly any need what follows it.
            for guess in (failing_turn,), turns[:failing_turn]:
                if guess != turns and self._counts(guess):
                    turns = guess
                    break
        size = len(turns)
        while not self.ran_out:
            size = (min(size, len(turns)) + 1) // 2
            before = turns
            turns = self._without_parts(turns, size)
            if size == 1 and turns == before:
                break
        return turns

    def _without_parts(self, turns: _Turns, size: int) -> _Turns:
        """Try to take out each stretch of `size` turns."""
        removable = [turn for turn in turns if turn != self._group.turn]
        for start in reversed(range(0, len(removable), size)):
            part = removable[start : start + size]
            rest = tuple(turn for turn in turns if turn not in part)
            if rest and self._counts(rest):
                turns = rest
        return turns

    def _counts(self, turns: _Turns) -> bool:
        """Whether the script fails twice in the same way, and a live baseline passes it."""
        if turns in self._rejected:
            return False
        needed = 2 if self._play_baseline is None else 3
        if self.plays + needed + _LAST_PLAYS > MAX_PLAYS:
            self.ran_out = True
            return False
        if self.fails(turns) and self._baseline_passes(turns) and self.fails(turns):
            return True
        self._rejected.add(turns)
        return False

    def fails(self, turns: _Turns) -> bool:
        trial = self._trial(self._play, turns)
        return any(failure.cause in self._causes for failure in self._failures(trial, turns))

    def _baseline_passes(self, turns: _Turns) -> bool:
        return not self._play_baseline or self._passes(self._trial(self._play_baseline, turns))

    def _trial(self, play: Play, turns: _Turns) -> Trial:
        self.plays += 1
        trial = play(_with_turns(self._case, turns))
        if self._passes(trial):
            self.passed.add(turns)
        return trial

    def _failures(self, trial: Trial, turns: _Turns) -> list[Failure]:
        """The trial's failures of the group's kind and criterion, on the failing turn."""
        group = self._group
        position = turns.index(group.turn) + 1 if group.turn in turns else None
        # A group has no cause where a judge gave the reasons, and any of its fails is the same.
        judges = [] if group.cause or group.criterion is None else [group.criterion]
        return [
            failure
            for failure in failures_in(self._case, trial, judges)
            if (failure.kind, failure.criterion) == (group.kind, group.criterion)
            and failure.turn in (None, position)
        ]

    def _passes(self, trial: Trial) -> bool:
        """It may still fail other criteria, but only those that the whole script failed too."""
        criterion = self._group.criterion
        failing = {failure.criterion for failure in failures_in(self._case, trial)}
        if not failing <= self._failing_before - {criterion}:
            return False
        return criterion is None or any(
            judgment.passed for judgment in trial.judgments if judgment.criterion == criterion
        )
