"""What went wrong in a trial, in a form that is the same for failures with one cause.

That is a crash, a failed or missing verdict, or a value that holds a rule back. Against a baseline,
it is also the place where the two conversations first differ.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Any

import attrs

from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import CALL_STATUSES, Turn
from oloproof.model.failures import Divergence, FailureKind
from oloproof.model.result import Decision, State
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec

Mask = Callable[[str], str]
_Trials = Sequence[tuple[Case, Trial]]

BLANK = "…"
"""What stands for a value that is taken out. It ends as three dots, which any console shows."""

_LONGEST = 600
_MANY_VALUES = 6

_FRAME = re.compile(r'^[ |]+File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_PLACE = re.compile(r" at \S+:\d+ in \S+$")
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\][Ll]ib[/\\]python[\d.]+[/\\]|^<")

# A check may have cut a long value short, so a quote or a bracket need not be closed.
_ARGUMENTS = re.compile(
    r"(?<=\w)\(\{.*?\)(?= was (?:not|out|called) | came before |, [\w.-]+\(| and \d+ more|; |$)"
)
_STATUS = re.compile(rf"(?<=\)) \[(?:{'|'.join(CALL_STATUSES)})\]")
_QUOTED = re.compile(r"""(?<!\w)b?(?:'(?:\\.|[^'\\]|'(?=\w))*+'?|"(?:\\.|[^"\\])*+"?|`[^`]*+`)""")
_BRACKETED = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|<[^<>\s][^<>]*>")
_UNCLOSED = re.compile(r"[{\[].*")
_ADDRESS = re.compile(r"(?<!\S)\S+(?:@|://)[^\s,;)]+")
_WITH_DIGIT = re.compile(r"(?<![^\s,;:().=…])[^\s,;:().=…\d]*\d[^\s,;:().=…]*")
_SHARE = re.compile(r"\b\d[\d,]*(?: of | out of )\d[\d,]*\b")
_CONSTANT = re.compile(r"\b(?:None|null|True|False|true|false)\b")
_TELLING_WORD = re.compile(r"[a-zA-Z]{4}|[^\W\x00-\x7f]")
_BLANKS = re.compile(r"…(?:[ ,:.]*…)+")
_FURTHER = re.compile(
    r"""
    ;\ called\ .*
    | (?:(?<=not\ called) | (?<=out\ of\ order) | (?<=expected\ …) | (?<=not\ expected)) ,\ .*
    | (?<=\(…\)) ,\ \S+\(…\)
    | \ and\ …\ more
    """,
    re.VERBOSE,
)
"""What our own checks list after the first problem. It varies within one cause."""

_NO_TURN = Turn(index=0)


@attrs.frozen
class Failure:
    """One thing that went wrong in one trial."""

    kind: FailureKind
    criterion: str | None
    turn: int | None
    cause: str
    reason: str


def failures_in(
    case: Case, trial: Trial, judges: Collection[str] = (), mask: Mask = str
) -> Iterator[Failure]:
    """The trial's crash, or else each of its failed and missing verdicts.

    `judges` are the criteria whose reasons are a model's prose, which no two failures share.
    A cause is made from masked text: with values taken out, a pattern might no longer match it.
    """
    recording = trial.recording
    if recording.error is not None:
        yield Failure(
            kind=FailureKind.MISSING if recording.skipped else FailureKind.CRASHED,
            criterion=None,
            turn=_crashed_turn(case, trial),
            cause=error_cause(mask(recording.error), recording.traceback),
            reason=recording.error,
        )
        return
    for judgment in trial.judgments:
        if judgment.error is not None:
            yield _missing(judgment, judgment.error, mask)
        elif judgment.passed is False:
            if judgment.label is not None:
                cause = f"labelled {judgment.label}"
            elif judgment.criterion in judges:
                cause = ""
            else:
                cause = without_values(mask(judgment.rationale))
            yield _of_verdict(FailureKind.FAILED, judgment, cause)


def shortfalls(
    arm: Arm, trials: _Trials, decisions: Sequence[Decision], baseline: Arm | None, mask: Mask
) -> Iterator[tuple[Case, Trial, Failure]]:
    """The values that are no fail by themselves, and yet keep a rule from passing.

    A score of 2 is bad only under a rule that wants 4, and so is a label or a pairwise judge's
    loss. `decisions` are those on this arm. A pairwise judge's missing verdicts are given here too.
    """
    unmet = [decision for decision in decisions if decision.state is not State.PASS]
    for decision in unmet:
        if decision.measured.baseline is None:
            yield from _past_a_limit(arm, trials, decision)
    if baseline is not None and arm.preferences:
        yield from _lost(arm, trials, {decision.metric for decision in unmet}, baseline, mask)


def _of_verdict(kind: FailureKind, judgment: Judgment, cause: str, reason: str = "") -> Failure:
    reason = reason or judgment.rationale
    return Failure(kind, judgment.criterion, judgment.turn, cause, reason)


def _missing(judgment: Judgment, error: str, mask: Mask) -> Failure:
    cause = error_cause(mask(error), judgment.rationale)
    return _of_verdict(FailureKind.MISSING, judgment, cause, error)


def _past_a_limit(
    arm: Arm, trials: _Trials, decision: Decision
) -> Iterator[tuple[Case, Trial, Failure]]:
    spec = next((spec for spec in arm.suite.evaluators if decision.metric in spec.metrics), None)
    if spec is None:
        return
    in_slice = None if decision.measured.case_ids is None else set(decision.measured.case_ids)
    for case, trial in trials:
        if in_slice is not None and case.id not in in_slice:
            continue
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion or judgment.passed is False:
                continue
            if cause := _wrong_side(decision, spec, judgment):
                yield case, trial, _of_verdict(FailureKind.OUTSIDE, judgment, cause)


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


def _lost(
    arm: Arm, trials: _Trials, unmet: set[str], baseline: Arm, mask: Mask
) -> Iterator[tuple[Case, Trial, Failure]]:
    by_key = {trial.key: (case, trial) for case, trial in trials}
    for preference in arm.preferences:
        judgment = preference.judgment
        disagree = judgment.metadata.get("order_mattered") and "the two orders disagree"
        if error := judgment.error or disagree:
            failure = _missing(judgment, error, mask)
        elif judgment.score == -1 and judgment.criterion in unmet:
            failure = _of_verdict(FailureKind.OUTSIDE, judgment, "the judge preferred the baseline")
        else:
            continue
        # The verdict may be about another baseline than the one that is compared now.
        old = baseline.trials.get(preference.key[2:])
        is_current = old and first_difference(preference.against, old.recording) is None
        if is_current and preference.key in by_key:
            yield *by_key[preference.key], failure


def _crashed_turn(case: Case, trial: Trial) -> int | None:
    """The turn that got no reply. None where the crash was not within a turn, or may not be."""
    conversation = trial.recording.conversation
    if conversation is None:
        # With no turn recorded, only the traceback shows that a session was being asked.
        was_asked = ", in ask\n" in (trial.recording.traceback or "")
        return 1 if case.script and was_asked else None
    answered = len(conversation.turns)
    return answered + 1 if answered < conversation.declared_turns else None


def error_cause(error: str, traceback: str | None) -> str:
    """The exception's type, and the last place in the user's own code that it passed."""
    last_raised = (traceback or "").rpartition("Traceback (most recent call last):\n")[2]
    frames = _FRAME.findall(last_raised)
    if not frames:
        return without_values(error)
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    path, line, function = (own or frames)[-1]
    name = PureWindowsPath(path).name  # It splits at either slash: a bundle may be from anywhere.
    return f"{error.partition(':')[0]} at {name}:{line} in {function}"


@functools.lru_cache(maxsize=1024)
def without_values(reason: str) -> str:
    """The reason's first line, less what is quoted or bracketed, numbers, ids and addresses."""
    text = _STATUS.sub("", reason.strip().partition("\n")[0][: 4 * _LONGEST])
    text = _ARGUMENTS.sub(f"({BLANK})", text)
    if len(text) > _LONGEST:
        text = text[:_LONGEST].rpartition(" ")[0] + f" {BLANK}"
    text = _QUOTED.sub(BLANK, text)
    replaced = 1
    while replaced:  # From the innermost brackets outwards.
        text, replaced = _BRACKETED.subn(BLANK, text)
    text = _SHARE.sub("N of M", text)
    for value in _UNCLOSED, _ADDRESS, _WITH_DIGIT, _CONSTANT, _BLANKS:
        text = value.sub(BLANK, text)
    if BLANK in text and not _TELLING_WORD.search(text):
        return ""  # `... > ...` says nothing, and the example's own reason is shown anyway.
    return " ".join(_FURTHER.sub("", text).replace(BLANK, "...").split())


def generalised(causes: Iterable[str]) -> dict[str, str]:
    """The causes that hold a value with no quotes around it, each with that value taken out.

    `no flight to Oslo` and `no flight to Lima` could be two causes. Where many differ in just
    one word, that word is a value.
    """
    variants: dict[str, list[str]] = collections.defaultdict(list)
    for cause in sorted(set(causes)):
        words = cause.split()
        if not 2 < len(words) < 40 or _PLACE.search(cause):
            continue
        for position in range(len(words)):
            variants[" ".join([*words[:position], "...", *words[position + 1 :]])].append(cause)
    common = [shape for shape, alike in variants.items() if len(alike) >= _MANY_VALUES]
    # The shape that covers most is written last, and so wins.
    common.sort(key=lambda shape: len(variants[shape]))
    return {cause: shape for shape in common for cause in variants[shape]}


def first_difference(candidate: Recording, baseline: Recording) -> Divergence | None:
    """Where two conversations first differ, if they do. Timings, tokens and ids do not count."""
    for turn, part, new, old in _parts(candidate, baseline):
        if new != old:
            return Divergence(turn=turn, part=part, candidate=new, baseline=old)
    return None


def _parts(candidate: Recording, baseline: Recording) -> Iterator[tuple[int | None, str, str, str]]:
    """Both sides of each part, in the order in which they happened."""
    pairs = itertools.zip_longest(_turns(candidate), _turns(baseline), fillvalue=_NO_TURN)
    for number, (new, old) in enumerate(pairs, 1):
        # A turn that only one side has was not answered by the other, whatever it was asked.
        if new is not _NO_TURN and old is not _NO_TURN:
            yield number, "message", _text(new.asked), _text(old.asked)
            yield number, "retrieval", _documents(new), _documents(old)
            yield number, "tool calls", _calls(new), _calls(old)
            yield number, "tool results", _results(new), _results(old)
        yield number, "answer", _text(new.answer), _text(old.answer)
    yield None, "output", _output(candidate), _output(baseline)
    yield None, "end state", _state(candidate), _state(baseline)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _turns(recording: Recording) -> tuple[Turn, ...]:
    return recording.conversation.turns if recording.conversation else ()


def _documents(turn: Turn) -> str:
    found = turn.retrieval["candidates"] if turn.retrieval else ()
    return ", ".join(_text(candidate["doc_id"]) for candidate in found)


def _calls(turn: Turn) -> str:
    return ", ".join(f"{call.name}({_text(call.arguments)})" for call in turn.calls)


def _results(turn: Turn) -> str:
    outcomes = []
    for call in turn.calls:
        if call.status != "ok":
            outcomes.append(f"[{call.status}]")
        if call.has_result:
            outcomes.append(_text(call.result))
    return ", ".join(outcomes)


def _output(recording: Recording) -> str:
    output = recording.output
    if isinstance(output, dict):
        output = {key: value for key, value in output.items() if key != "usage"}
    return _text(output)


def _state(recording: Recording) -> str:
    if recording.state is None and recording.conversation is not None:
        return _text(recording.conversation.end_state)
    return _text(recording.state)
