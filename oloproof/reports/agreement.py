"""A judge's validation, as lines for a terminal."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from oloproof.model.spec import PAIR
from oloproof.model.validation import Agreement, Keeping, Trust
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
    if found.n_reading:
        reading = count(found.n_reading, "more kept transcript")
        yield f"  not counted: {reading}, which are for reading", None
    if judge.scope == PAIR:
        yield "  only pairs in which both people and the judge chose a side are counted", None
    if found.n_labels:
        yield from _table(found)
        for trust in found.metrics:
            yield "", None
            yield from _trust(trust)
    yield "", None
    yield from _disagreements(found)
    if found.record:
        yield f"wrote {found.record}", None
    if found.kept:
        yield from _kept(found.kept)
    yield f"next: {_advice(found)}", "green" if found.valid else "yellow"


def _table(found: Agreement) -> Iterator[Line]:
    width = max(map(len, found.classes)) + len("people: ")
    yield " " * (width + 2) + "".join(f"  {'judge: ' + c:>{width}}" for c in found.classes), None
    for name, row in zip(found.classes, found.table, strict=True):
        yield f"  {'people: ' + name:<{width}}" + "".join(f"  {n:>{width}}" for n in row), None
    if len(found.classes) > 2 and found.kappa is not None:
        yield f"  kappa over these {len(found.classes)} classes: {found.kappa:z.3f}", None


def _trust(trust: Trust) -> Iterator[Line]:
    if trust.valid:
        yield f"{trust.metric}: valid", "green"
    else:
        yield f"{trust.metric}: not valid", "yellow"
    yield from ((f"  {name:<26} {value}", None) for name, value in figures(trust).items())
    yield from ((f"  - {problem}", None) for problem in trust.problems)


def _disagreements(found: Agreement) -> Iterator[Line]:
    if found.disagreements:
        first = f", first {_SHOWN}" if len(found.disagreements) > _SHOWN else ""
        yield f"{count(len(found.disagreements), 'disagreement')}{first}", "bold"
        for label in found.disagreements[:_SHOWN]:
            where = label.where or "(labelled in another checkout)"
            yield f"  {where}: judge {label.judge}, {label.by} {label.people}", None
        if any(label.where.startswith("run_") for label in found.disagreements):
            yield "  read one: oloproof inspect RUN --case ID", None
    if found.withheld:
        withheld = count(found.withheld, "disagreement")
        yield f"not listed: {withheld} on the kept transcripts that measure the next rubric", None
    if found.conflicts:
        conflicts = count(found.conflicts, "transcript")
        yield f"{conflicts} got conflicting answers, which count against the judge", "yellow"


def _kept(kept: Keeping) -> Iterator[Line]:
    yield (
        f"kept {count(kept.n_transcripts, 'transcript')} ({kept.n_new:,} new) in {kept.path}",
        None,
    )
    if kept.n_masked:
        yield (
            f"  {kept.n_masked:,} had text masked by redact, so no judge is run on them, and those "
            "that people failed count against the next",
            "yellow",
        )
    if kept.n_lost:
        yield f"  {kept.n_lost:,} more could not be kept: their runs are not stored here", "yellow"


def _advice(found: Agreement) -> str:
    criterion = shlex.quote(found.judge.criterion)
    if not found.record:
        return "commit that file and run again: the run measures this judge on the kept labels"
    files = "both" if found.kept else "that file"
    if found.valid:
        keep = "" if found.kept else "; with --keep, the labels also outlive an edit to the judge"
        return (
            f"commit {files}, so that every checkout has these labels, and gate the run again{keep}"
        )
    advice = _way_to_valid(found, f"oloproof review RUN --criterion {criterion} --by NAME")
    if found.judge.score_range:
        return advice
    return (
        f"commit {files} and gate the labelled run again: a min, max or max_failures can rest on "
        f"its labels alone. For other rules and runs, {advice}"
    )


def _way_to_valid(found: Agreement, review: str) -> str:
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
