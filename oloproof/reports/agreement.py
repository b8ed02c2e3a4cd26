"""A judge's validation, as lines for a terminal."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from oloproof.model.validation import Agreement, Trust
from oloproof.model.words import count
from oloproof.reports import wording
from oloproof.reports.terminal import Line

_SHOWN = 20


def figures(trust: Trust) -> dict[str, str]:
    return {
        "agreement": wording.rate(trust.agreement),
        "passes what people pass": wording.rate(trust.pass_rate),
        "fails what people fail": wording.rate(trust.fail_rate),
        "bias (judge minus people)": wording.rate(trust.bias, "+"),
        "kappa": "undefined" if trust.kappa is None else f"{trust.kappa:z.3f}",
    }


def agreement_lines(found: Agreement) -> Iterator[Line]:
    judge = found.judge
    yield f"{judge.criterion} ({wording.judge_id(judge)}): {count(found.n_labels, 'label')}", "bold"
    width = max(map(len, found.classes)) + len("people: ")
    yield " " * (width + 2) + "".join(f"  {'judge: ' + c:>{width}}" for c in found.classes), None
    for name, row in zip(found.classes, found.table, strict=True):
        yield f"  {'people: ' + name:<{width}}" + "".join(f"  {n:>{width}}" for n in row), None
    if len(found.classes) > 2 and found.kappa is not None:
        yield f"  kappa over these {len(found.classes)} classes: {found.kappa:z.3f}", None
    for trust in found.metrics:
        yield "", None
        state = "valid" if trust.valid else "not valid"
        yield f"{trust.metric}: {state}", "green" if trust.valid else "yellow"
        yield from ((f"  {name:<26} {value}", None) for name, value in figures(trust).items())
        yield from ((f"  - {problem}", None) for problem in trust.problems)
    yield "", None
    if found.disagreements:
        first = f", first {_SHOWN}" if len(found.disagreements) > _SHOWN else ""
        yield f"{count(len(found.disagreements), 'disagreement')}{first}", "bold"
        for label in found.disagreements[:_SHOWN]:
            where = label.where or "(labelled in another checkout)"
            yield f"  {where}: judge {label.judge}, {label.by} {label.people}", None
        yield "  read one: oloproof inspect RUN --case ID", None
    if found.conflicts:
        conflicts = count(found.conflicts, "transcript")
        yield f"{conflicts} got conflicting answers, which count against the judge", "yellow"
    yield f"wrote {found.record}", None
    yield f"next: {_advice(found)}", "green" if found.valid else "yellow"


def _advice(found: Agreement) -> str:
    if found.valid:
        return "commit that file, so that every checkout trusts this version of the judge"
    review = f"oloproof review RUN --criterion {shlex.quote(found.judge.criterion)} --by NAME"
    if found.more_labels is not None:
        total = found.n_labels + found.more_labels
        return f"add about {count(found.more_labels, 'more label')}: {review} --sample {total}"
    rates = [rate for trust in found.metrics for rate in (trust.pass_rate, trust.fail_rate)]
    if any(rate is None or rate.estimate is None for rate in rates):
        return (
            "people never gave one of the answers, so the judge is untested on it; label a run "
            f"that has both good and bad conversations, such as a weaker system's: {review}"
        )
    return "more labels will not validate this judge: improve its rubric or model, and run again"
