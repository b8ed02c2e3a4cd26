"""Failure groups and shrunk scripts in words, the same in every report.

The phrases hold the user's text as it is. Each report escapes them in its own way.
"""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterable, Iterator

import attrs

from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.conversation import user_side
from oloproof.model.diagnosis import Divergence, FailureGroup, FailureKind
from oloproof.model.result import Result
from oloproof.model.run import Arm, Shrunk
from oloproof.model.words import count, some
from oloproof.reports import wording
from oloproof.reports.wording import one_line

_EXCERPT = 60
_LEAD_IN = 20


@attrs.frozen
class Cause:
    """The groups that differ only in their turn, which a report shows as one entry."""

    groups: list[FailureGroup]
    first: FailureGroup
    """The largest group. It gives the example."""
    trials: list[TrialKey]
    case_ids: list[str]


def causes(groups: Iterable[FailureGroup]) -> list[Cause]:
    """The groups joined across their turns, with the largest cause first."""
    alike: dict[object, list[FailureGroup]] = {}
    for group in groups:
        key = group.suite, group.system, group.kind, group.criterion, group.cause
        alike.setdefault(key, []).append(group)
    found = []
    for own in alike.values():
        trials = list(dict.fromkeys(trial for group in own for trial in group.trials))
        found.append(Cause(own, own[0], trials, sorted({case_id for _, _, case_id, _ in trials})))
    return sorted(found, key=lambda cause: -len(cause.trials))


def is_aside(cause: Cause, result: Result) -> bool:
    """Whether it is of a criterion that does not make the gate block. A crash is of them all."""
    metrics = [decision.metric for decision in result.decisions if decision.blocks]
    metrics += [fact.metric or "" for fact in wording.unmeasured(result) if wording.blocks(fact)]
    blocking = {metric.partition(".")[0] for metric in metrics}
    criterion = cause.first.criterion
    return criterion is not None and criterion.partition(".")[0] not in blocking


def leading(result: Result, limit: int) -> list[Cause]:
    """The largest causes. One that makes the gate block is never crowded out by others."""
    chosen = sorted(causes(result.failure_groups), key=lambda x: is_aside(x, result))[:limit]
    return sorted(chosen, key=lambda cause: -len(cause.trials))


def headline(result: Result) -> str:
    """How much went wrong, such as `41 conversations, 3 causes`."""
    trials = {key for group in result.failure_groups for key in group.trials}
    found = causes(result.failure_groups)
    return f"{count(len(trials), 'conversation')}, {count(len(found), 'cause')}"


def title(cause: Cause) -> str:
    """A cause in a line, such as `failed polite on turn 2: answer does not contain ...`."""
    why = cause.first.cause
    return f"{what_failed(cause)}: {one_line(why)}" if why else what_failed(cause)


def what_failed(cause: Cause) -> str:
    """The first half of the title, such as `failed polite on turns 2, 3`."""
    group = cause.first
    turns = sorted(own.turn for own in cause.groups if own.turn is not None)
    text = "crashed" if group.criterion is None else f"{group.kind} {group.criterion}"
    if group.kind is FailureKind.OUTSIDE:
        text = str(group.criterion)
    elif group.kind is FailureKind.MISSING and group.criterion is None:
        text = "not played"
    if turns:
        text += f" on {'turn' if len(turns) == 1 else 'turns'} {some(map(str, turns))}"
    return text


def place(cause: Cause, result: Result) -> str:
    """The suite and the system, where the run has several to tell apart."""
    if sum(not arm.is_baseline for arm in result.arms) < 2:
        return ""
    return wording.place(cause.first.suite, cause.first.system)


def concentration(cause: Cause, most_words: int | None = None) -> str:
    """The metadata value in which the cause is unusually common. Empty if there is none.

    A value of more than `most_words` is left out, as it may be a prompt or a message.
    """
    found = next((group.concentration for group in cause.groups if group.concentration), None)
    if found is None:
        return ""
    is_text = most_words is not None and len(found.value.split()) > most_words
    value = "..." if is_text else one_line(found.value, _EXCERPT)
    return (
        f"concentrated in {one_line(found.key, _EXCERPT)}={value}: "
        f"{found.failing:,} of its {count(found.total, 'case')}, "
        f"against {found.failing_elsewhere:,} of the other {found.total_elsewhere:,}"
    )


def divergence_place(found: Divergence) -> str:
    """`turn 3's answer`."""
    return f"the {found.part}" if found.turn is None else f"turn {found.turn}'s {found.part}"


def divergence(cause: Cause) -> str:
    """Where the example parts from the baseline's conversation. Empty without a baseline."""
    found = cause.first.divergence
    if found is None:
        return ""
    # Two long texts that begin alike are shown from shortly before they part.
    pairs = zip(found.candidate, found.baseline, strict=False)
    start = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)) - _LEAD_IN

    def excerpt(text: str) -> str:
        if not text:
            return "nothing"
        shown = "..." + text[start:] if start > _LEAD_IN else text
        return f'"{one_line(shown, _EXCERPT)}"'

    return (
        f"first differs in {divergence_place(found)}: {excerpt(found.candidate)}, "
        f"where the baseline has {excerpt(found.baseline)}"
    )


def details(cause: Cause) -> list[str]:
    """The phrases under a cause's title. The example has its reason where that says more."""
    group = cause.first
    _, _, case_id, repeat = group.example
    example = f"example {case_id} (repeat {repeat})" if repeat else f"example {case_id}"
    if group.reason not in ("", group.cause):
        example += f": {one_line(group.reason)}"
    return [text for text in (concentration(cause), example, divergence(cause)) if text]


def find_trial(result: Result, key: TrialKey) -> tuple[Arm, Case, Trial]:
    arm = next(arm for arm in result.arms if (arm.suite.name, arm.system) == key[:2])
    case = next(case for case in arm.suite.cases if case.key == key[2:])
    return arm, case, arm.trials[case.key]


def shrunk_scripts(result: Result) -> list[Shrunk]:
    return [shrunk for arm in result.arms if not arm.is_baseline for shrunk in arm.shrunk]


def shrunk_title(shrunk: Shrunk) -> str:
    """`c12 still fails polite with 2 turns (found in 21 plays)`."""
    what = "crashes" if shrunk.criterion is None else f"fails {shrunk.criterion}"
    turns = count(len(shrunk.turn_numbers), "turn")
    return f"{shrunk.key[2]} still {what} with {turns} (found in {count(shrunk.plays, 'play')})"


def shrunk_turns(shrunk: Shrunk) -> Iterator[tuple[int, str]]:
    """The messages that are left, each after its number in the original script."""
    for number, entry in zip(shrunk.turn_numbers, shrunk.case.script or (), strict=True):
        yield number, user_side(entry)["asked"]


def shrunk_lines(shrunk: Shrunk) -> list[str]:
    return [f"turn {number}: {one_line(text)}" for number, text in shrunk_turns(shrunk)]


def shrunk_for(cause: Cause, result: Result) -> list[Shrunk]:
    """The shortest scripts that were found for this cause."""
    own = (s for s in shrunk_scripts(result) if s.criterion == cause.first.criterion)
    return [shrunk for shrunk in own if shrunk.key in cause.trials]


def why_not_shrunk(cause: Cause, result: Result) -> str:
    _, case, trial = find_trial(result, cause.first.example)
    conversation = trial.recording.conversation
    if cause.first.kind not in (FailureKind.FAILED, FailureKind.CRASHED):
        return "only failed checks and crashes are shrunk"
    if wording.was_recorded(trial.recording):
        return "a recorded conversation cannot be played again"
    if conversation and any(turn.asked_by != "script" for turn in conversation.turns):
        return "a simulated user's conversation has no script"
    if len(case.script or ()) < 2:
        return "the example has no turn to take out"
    if result.run.shrinking_capped:
        return "the budget ended the shrinking"
    option = f"--oloproof-shrink={result.failure_groups.index(cause.first) + 1}"
    return f"this run has none; {option} looks for one, if the case fails again"


def pin_command(shrunk: Shrunk, result: Result) -> str:
    """The command that keeps a shrunk script as a case."""
    suite, system, case_id, _ = shrunk.key
    run = result.run.id if system == "default" else f"{result.run.id}:{system}"
    words = ["oloproof", "pin", run, "--case", case_id, "--shrunk"]
    if any(other.key[0] != suite and other.key[2] == case_id for other in shrunk_scripts(result)):
        words += ["--suite", suite]
    return shlex.join([*words, "--to", "FILE"])
