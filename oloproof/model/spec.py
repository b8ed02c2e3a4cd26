"""An evaluator as data, and the words in which it and people give their verdicts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import attrs

from oloproof.model.case import Judgment
from oloproof.model.codec import digest

BODY = "test_body"
"""The `type_name` of the evaluator that stands for a marked test's own asserts."""
PAIR = "pair"
"""The `scope` of a judge that compares two systems' conversations of one case."""
GLOBAL = "global "
"""Begins the name of each fingerprint part that covers a function or value of the project's."""
SAID_IN_TURN = "said_in_turn"
"""The key of a verdict's metadata that gives an earlier turn in which a sought text was said."""
UNREPORTED = (
    "no reply reported its tool calls, so one may have gone unseen; return "
    '{"answer": ..., "tool_calls": [...]}, with [] where there were none'
)
"""Why a check cannot say that a tool was not called."""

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


@attrs.frozen(kw_only=True)
class EvaluatorSpec:
    """An evaluator as data, so that a stored run can be gated with no plugin loaded."""

    criterion: str
    type_name: str
    scope: str = "case"
    score_range: tuple[float, float] | None = None
    labels: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()
    """The labels that count as a pass."""
    is_judge: bool = False
    rubric: str = ""
    """What a person who labels the same transcripts must be told."""
    context: str = ""
    """Background that the judge and those people both see, such as the assistant's policy."""
    fingerprint: str
    parts: dict[str, str] = attrs.Factory(dict)
    """A digest of each part of the fingerprint (`rubric`, `model`), to name what changed."""
    transcript_only: bool = attrs.field(default=False, eq=False)
    """Whether it reads only what is stored, so that it can run after the session has closed."""
    tools: tuple[str, ...] = attrs.field(default=(), eq=False)
    """The tools that a check names, in its arguments or through the suite's rows."""
    skips_null_turns: bool = attrs.field(default=False, eq=False)
    """Whether it is known not to apply to a turn for which the row expects `null`."""

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """The fingerprints under which this evaluator may have been stored.

        Releases before 0.3 did not cover the functions and values that an evaluator names. What
        they stored is compared on the parts that it has.
        """
        own = {name: part for name, part in self.parts.items() if not name.startswith(GLOBAL)}
        if own == self.parts:
            return (self.fingerprint,)
        return self.fingerprint, own["test body"] if self.type_name == BODY else digest(own)

    def matches(self, stored_fingerprint: str) -> bool:
        """Whether verdicts or a validation with that fingerprint hold for this evaluator."""
        return stored_fingerprint in self.fingerprints

    @property
    def is_pass_rate(self) -> bool:
        return self.score_range is None and (not self.labels or bool(self.passing))

    @property
    def metrics(self) -> dict[str, str | None]:
        """Each metric's name, with the label that it counts (None for a pass rate or score)."""
        own = {self.criterion: None} if self.is_pass_rate or self.score_range else {}
        return {**own, **{f"{self.criterion}.{label}": label for label in self.labels}}

    @property
    def deciding(self) -> tuple[str, ...]:
        """The metrics on which a judge is validated: its own, or else one for each label."""
        return (self.criterion,) if self.criterion in self.metrics else tuple(self.metrics)

    def value(self, judgment: Judgment, label: str | None = None) -> float | None:
        """What an observed judgment adds to one of the metrics; None if it was not observed."""
        if label is not None:
            return None if judgment.label is None else float(judgment.label == label)
        return judgment.score if judgment.passed is None else float(judgment.passed)


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names of the fingerprint parts that differ."""
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


# The rest reads a person's or a judge's answer as one word: `pass`, `fail`, a label or a number.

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
