"""A person's or a judge's answer as one word: `pass`, `fail`, a label or a number."""

from __future__ import annotations

import contextlib

from oloproof.model.case import Judgment
from oloproof.model.spec import PAIR, EvaluatorSpec

# Spreadsheets write TRUE and FALSE in their own language.
_YES = "pass passed p good yes y true t 1 1.0 1,0 wahr vrai verdadero verdadeiro vero waar"
_NO = "fail failed f bad no n false 0 0.0 0,0 falsch faux falso onwaar"
_TRUTH = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)

TIE = "tie"
PREFERENCES = {"candidate": 1.0, "baseline": 0.0, TIE: 0.5}
"""A pair's answers as they are stored. People see and type A and B, in a random order."""
_SIDES = {
    **dict.fromkeys(["a", "first", "conversation a"], "A"),
    **dict.fromkeys(["b", "second", "conversation b"], "B"),
    **dict.fromkeys([TIE, "t", "equal", "same", "neither", "="], TIE),
}

GOOD_OR_BAD = EvaluatorSpec(
    criterion="",
    type_name="good_or_bad",
    fingerprint="good-or-bad",
    labels=("good", "bad"),
    passing=("good",),
    rubric="Would you be happy for a real user to have had this conversation? If not, say why.",
)
"""What people are asked where there is no judge yet. It stands in for one in the label store."""


def choices(spec: EvaluatorSpec) -> str:
    """What a person may type, in words."""
    if spec.scope == PAIR:
        return "A or B or tie"
    if spec.score_range:
        return "a number from {:g} to {:g}".format(*spec.score_range)
    return " or ".join(spec.labels or ("pass", "fail"))


def can_give(spec: EvaluatorSpec, answer: str) -> bool:
    """Whether a stored answer is one of this judge's."""
    if spec.scope == PAIR:
        return answer in PREFERENCES
    return read_answer(spec, answer) == answer


def extremes(spec: EvaluatorSpec) -> tuple[str, ...]:
    """Answers among which is the furthest from any other, for a verdict that is not known."""
    if spec.scope == PAIR:
        return "candidate", "baseline"
    if spec.score_range:
        return tuple(_number(end) for end in spec.score_range)
    return spec.labels or ("pass", "fail")


def _number(score: float) -> str:
    return repr(score).removesuffix(".0")


def answer_of(spec: EvaluatorSpec, judgment: Judgment) -> str | None:
    """None where the judge gave no verdict."""
    if judgment.error is not None or judgment.excluded:
        return None
    if judgment.label is not None:
        return judgment.label
    if judgment.passed is not None or judgment.score is None:
        return judgment.word
    if spec.scope == PAIR:
        return {1: "candidate", -1: "baseline", 0: TIE}[round(judgment.score)]
    return _number(judgment.score)


def read_answer(spec: EvaluatorSpec, given: object) -> str | None:
    """What a person typed, as an answer; None if it is none of the judge's."""
    text = str(given).strip().removeprefix("'")
    if spec.scope == PAIR:
        return _SIDES.get(text.casefold())
    if spec.score_range:
        low, high = spec.score_range
        with contextlib.suppress(ValueError):
            score = float(text.replace(",", "."))
            if low <= score <= high:
                return _number(score)
        return None
    truth = _TRUTH.get(text.casefold())
    if spec.labels:
        named = (label for label in spec.labels if text.casefold() in _spellings(label))
        return next(named, None) or _binary_labels(spec).get(truth)
    if truth is None:
        return None
    return "pass" if truth else "fail"


def _spellings(label: str) -> tuple[str, str]:
    return label.casefold(), label.casefold().replace("_", " ")


def _binary_labels(spec: EvaluatorSpec) -> dict[bool | None, str]:
    """Which label TRUE and FALSE mean, unless that is open to doubt, as where `no` passes."""
    meanings: dict[bool | None, str] = {}
    for label in spec.labels:
        read = {_TRUTH.get(label.casefold()), label in spec.passing if spec.passing else None}
        if len(read := read - {None}) == 1:
            meanings[read.pop()] = label
    return meanings if len(meanings) == len(spec.labels) == 2 else {}


def share(spec: EvaluatorSpec, answer: str, label: str | None = None) -> float:
    """What an answer adds to the pass rate, the score or a label's metric, scaled to [0, 1]."""
    if label is not None:
        return float(answer == label)
    if spec.scope == PAIR:
        return PREFERENCES[answer]
    if spec.score_range:
        low, high = spec.score_range
        return (float(answer) - low) / (high - low)
    return float(answer in (spec.passing or ("pass",)))
