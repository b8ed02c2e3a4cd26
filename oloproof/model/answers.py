"""A person's or a judge's answer as one word: `pass`, `fail`, a label or a number."""

from __future__ import annotations

import contextlib

from oloproof.model.case import Judgment
from oloproof.model.spec import EvaluatorSpec

# Spreadsheets write TRUE and FALSE in their own language.
_YES = "pass passed p yes y true t 1 1.0 1,0 wahr vrai verdadero verdadeiro vero waar"
_NO = "fail failed f no n false 0 0.0 0,0 falsch faux falso onwaar"
_TRUTH = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)


def choices(spec: EvaluatorSpec) -> str:
    if spec.score_range:
        return "a number from {:g} to {:g}".format(*spec.score_range)
    return " or ".join(spec.labels or ("pass", "fail"))


def answer_of(judgment: Judgment) -> str | None:
    """None where the judge gave no verdict."""
    if judgment.error is not None or judgment.excluded:
        return None
    if judgment.label is not None:
        return judgment.label
    return repr(judgment.score).removesuffix(".0") if judgment.passed is None else judgment.word


def read_answer(spec: EvaluatorSpec, given: object) -> str | None:
    """What a person typed, as an answer; None if it is none of the judge's."""
    text = str(given).strip().removeprefix("'")
    truth = _TRUTH.get(text.casefold())
    if spec.score_range:
        with contextlib.suppress(ValueError):
            if (
                spec.score_range[0]
                <= (score := float(text.replace(",", ".")))
                <= spec.score_range[1]
            ):
                return repr(score).removesuffix(".0")
        return None
    if not spec.labels:
        return None if truth is None else "pass" if truth else "fail"
    named = (x for x in spec.labels if text.casefold() in _spellings(x))
    return next(named, None) or _binary_labels(spec).get(truth)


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
    if spec.score_range:
        low, high = spec.score_range
        return (float(answer) - low) / (high - low)
    return float(answer in (spec.passing or ("pass",)))
