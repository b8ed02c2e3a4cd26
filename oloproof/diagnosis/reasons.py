"""What went wrong in a trial, in a form that is the same for failures with one cause."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PureWindowsPath

import attrs

from oloproof.model.case import Case, Trial
from oloproof.model.failures import FailureKind
from oloproof.model.redaction import Mask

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
_QUOTED = re.compile(r"""(?<!\w)b?(?:'(?:\\.|[^'\\]|'(?=\w))*+'?|"(?:\\.|[^"\\])*+"?|`[^`]*+`)""")
_BRACKETED = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|<[^<>\s][^<>]*>")
_UNCLOSED = re.compile(r"[{\[].*")
_ADDRESS = re.compile(r"(?<!\S)\S+(?:@|://)[^\s,;)]+")
_WITH_DIGIT = re.compile(r"(?<![^\s,;:().=…])[^\s,;:().=…\d]*\d[^\s,;:().=…]*")
_CONSTANT = re.compile(r"\b(?:None|null|True|False|true|false)\b")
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


@attrs.frozen(kw_only=True)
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
    """`judges` are the criteria whose reasons are a model's prose, which no two failures share.

    A cause is made from masked text: with values taken out, a pattern might no longer match it.
    """
    recording = trial.recording
    if recording.error is not None:
        yield Failure(
            kind=FailureKind.CRASHED,
            criterion=None,
            turn=_crashed_turn(case, trial),
            cause=error_cause(mask(recording.error), recording.traceback),
            reason=recording.error,
        )
        return
    for judgment in trial.judgments:
        if judgment.error is not None:
            yield Failure(
                kind=FailureKind.MISSING,
                criterion=judgment.criterion,
                turn=judgment.turn,
                cause=error_cause(mask(judgment.error), judgment.rationale),
                reason=judgment.error,
            )
        elif judgment.passed is False:
            if judgment.label is not None:
                cause = f"labelled {judgment.label}"
            elif judgment.criterion in judges:
                cause = ""
            else:
                cause = without_values(mask(judgment.rationale))
            yield Failure(
                kind=FailureKind.FAILED,
                criterion=judgment.criterion,
                turn=judgment.turn,
                cause=cause,
                reason=judgment.rationale,
            )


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
    text = _ARGUMENTS.sub(f"({BLANK})", reason.strip().partition("\n")[0][: 4 * _LONGEST])
    if len(text) > _LONGEST:
        text = text[:_LONGEST].rpartition(" ")[0]
    text = _QUOTED.sub(BLANK, text)
    replaced = 1
    while replaced:  # From the innermost brackets outwards.
        text, replaced = _BRACKETED.subn(BLANK, text)
    for value in _UNCLOSED, _ADDRESS, _WITH_DIGIT, _CONSTANT, _BLANKS:
        text = value.sub(BLANK, text)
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
