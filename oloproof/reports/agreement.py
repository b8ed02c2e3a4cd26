"""A judge's validation, or that of a drafted rubric, as lines for a terminal."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from oloproof.model.spec import PAIR
from oloproof.model.validation import Agreement, Draft, Keeping, Trust
from oloproof.model.words import count
from oloproof.reports import wording
from oloproof.reports.terminal import Line, aligned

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
            state, colour = ("valid", "green") if trust.valid else ("not valid", "yellow")
            yield from (("", None), (f"{trust.metric}: {state}", colour))
            yield from _side_by_side([trust])
    yield "", None
    yield from _disagreements(found)
    if found.record:
        yield f"wrote {found.record}", None
    if found.kept:
        yield from _kept(found.kept)
    yield f"next: {_advice(found)}", "green" if found.valid else "yellow"


def _table(found: Agreement) -> Iterator[Line]:
    rows = [["", *(f"judge: {name}" for name in found.classes)]]
    for name, counts in zip(found.classes, found.table, strict=True):
        rows.append([f"people: {name}", *map(str, counts)])
    yield from ((f"  {text}", None) for text in aligned(rows))
    if len(found.classes) > 2 and found.kappa is not None:
        yield f"  kappa over these {len(found.classes)} classes: {found.kappa:z.3f}", None


def _row(name: str, cells: Iterable[str]) -> Line:
    return f"  {name:<26} {''.join(f'{cell:<26}' for cell in cells)}".rstrip(), None


def _side_by_side(judges: list[Trust]) -> Iterator[Line]:
    """The figures of one judge or two, and then the problems of the last."""
    columns = [figures(trust) for trust in judges]
    yield from (_row(name, (column[name] for column in columns)) for name in columns[0])
    yield from ((f"  - {problem}", "yellow") for problem in judges[-1].problems)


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
    transcripts = count(kept.n_transcripts, "transcript")
    yield f"kept {transcripts} ({kept.n_new:,} new) in {kept.path}", None
    if kept.n_masked:
        why = "so no judge is run on them, and those that people failed count against the next"
        yield f"  {kept.n_masked:,} had text masked by redact, {why}", "yellow"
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


def draft_lines(draft: Draft, model: str, context: Path | None) -> Iterator[Line]:
    new = draft.new
    source = "good-or-bad labels" if draft.borrowed else "labels"
    read = count(draft.n_shown, "transcript")
    yield f"{new.judge.criterion}: a rubric from the {source} on {read}", "bold"
    yield from ((f"  {line}".rstrip(), None) for line in draft.rubric.split("\n"))
    yield "", None
    yield f"measured on the other {count(new.n_labels, 'transcript')}", "bold"
    if draft.record.left_out:
        yield draft.record.left_out, "yellow"
    for number, trust in enumerate(new.metrics):
        old = {"old rubric": draft.old.metrics[number]} if draft.old else {}
        judges = old | {"new rubric": trust}
        yield _row(trust.metric, judges)
        yield _row("valid", ("yes" if one.valid else "no" for one in judges.values()))
        yield from _side_by_side(list(judges.values()))
    yield "", None
    if previous := draft.files.get("previous"):
        yield f"copied the old rubric to {previous}", None
    yield f"wrote {draft.files['rubric']}", None
    yield f"kept the labelled transcripts in {draft.files['labels']}", None
    yield f"wrote {draft.files['validation']}, for this judge:", None
    yield f"  {_as_code(draft, model, context)}", None
    yield f"next: {_after_draft(draft)}", "green" if new.valid else "yellow"


def _as_code(draft: Draft, model: str, context: Path | None) -> str:
    """The judge that was measured, as the user would configure it."""
    judge = draft.new.judge
    path = draft.files["rubric"]
    kind = judge.type_name.title().replace("_", "")
    arguments = [f"criterion={judge.criterion!r}", f"rubric_file={path!r}"]
    if judge.labels or (judge.score_range and judge.scope != PAIR):
        kind = "make_judge"
        arguments = [f"name={judge.criterion!r}", f"instructions=Path({path!r}).read_text()"]
        arguments.append(f"feedback_value_type={list(judge.labels) or 'float'}")
        arguments += [f"passing={list(judge.passing)}"] if judge.passing else []
        arguments += [f"score_range={judge.score_range}"] if judge.score_range else []
    if judge.scope != PAIR and (judge.scope == "turn" or kind == "make_judge"):
        arguments.append(f"scope={judge.scope!r}")
    if judge.context:
        arguments.append(f"context={str(context)!r}" if context else "context=...")
    return f"{kind}({', '.join(arguments)}, model={model!r})"


def _after_draft(draft: Draft) -> str:
    new = draft.new
    if draft.old and _n_agreed(new) < _n_agreed(draft.old):
        kept = f", which is in {draft.files['previous']}" if "previous" in draft.files else ""
        return f"keep the old rubric{kept}: it agreed with people more often than this one"
    if new.valid:
        return "read the rubric, put this judge in your evaluators, and commit these files"
    own = "" if draft.borrowed else f" --criterion {shlex.quote(new.judge.criterion)}"
    if new.more_labels is not None:
        # A third of the new labels will be for reading.
        more = count(round(1.5 * new.more_labels), "more label")
        return f"give about {more}, and draft again: oloproof review RUN --web --by NAME{own}"
    if any(sum(row) < 5 for row in new.table):
        return (
            "some answers were too rare to measure the judge on; give more labels, and draft "
            f"again: oloproof review RUN --web --by NAME{own}"
        )
    return "more labels will not validate this judge: try a stronger model, or edit the rubric"


def _n_agreed(found: Agreement) -> int:
    return sum(row[number] for number, row in enumerate(found.table))
