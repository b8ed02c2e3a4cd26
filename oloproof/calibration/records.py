"""Validation records: labels and verdicts as counts, and the record that holds for a judge."""

from __future__ import annotations

import collections
import datetime
import itertools
from collections.abc import Iterable, Sequence

import attrs

from oloproof import stats
from oloproof.model.answers import TIE, can_give, extremes, share
from oloproof.model.spec import EvaluatorSpec, changed_parts
from oloproof.model.validation import Label, LabelPattern, Validation
from oloproof.model.words import some

Patterns = tuple[LabelPattern, ...]


def by_item(spec: EvaluatorSpec, labels: Iterable[Label]) -> list[list[Label]]:
    """The labels of each item. A pair counts only where both people and the judge chose a side."""
    items = collections.defaultdict(list)
    for label in labels:
        if spec.scope != "pair" or TIE not in (label.judge, label.people):
            items[label.item].append(label)
    return list(items.values())


def settle(
    spec: EvaluatorSpec, labels: Sequence[Label], counted: str | None, *, kindly: bool = False
) -> Label:
    """One verdict and one answer for an item that has several, or that the judge failed on.

    They are the two that lie furthest apart and, of equals, the most lenient. With `kindly`, they
    are the two that lie nearest.
    """
    if len(labels) == 1 and labels[0].judge:
        return labels[0]

    def badness(label: Label) -> tuple[bool, float, float, bool, str, str]:
        judge = share(spec, label.judge, counted)
        people = share(spec, label.people, counted)
        crossed = (judge >= 0.5) != (people >= 0.5)
        gap = judge - people
        return crossed, abs(gap), gap, label.judge != label.people, label.judge, label.people

    verdicts = {label.judge for label in labels}
    if "" in verdicts:
        verdicts = (verdicts - {""}) | set(extremes(spec))
    pairs = (attrs.evolve(x, judge=verdict) for verdict, x in itertools.product(verdicts, labels))
    return min(pairs, key=badness) if kindly else max(pairs, key=badness)


def without_retried(labels: Iterable[Label]) -> list[Label]:
    """The distinct labels. A call that failed counts against a judge only until one succeeds."""
    distinct = dict.fromkeys(labels)
    judged = {(label.item, label.by) for label in distinct if label.judge}
    return [label for label in distinct if label.judge or (label.item, label.by) not in judged]


def count_patterns(
    spec: EvaluatorSpec, metric: str, labels: Iterable[Label], *, kindly: bool = False
) -> Patterns:
    """The labels as counts for one metric, grouped by conversation.

    A transcript counts once, however many runs and people are behind its labels.
    """
    counted = spec.metrics[metric]
    conversations = collections.defaultdict(list)
    for own in by_item(spec, labels):
        label = settle(spec, own, counted, kindly=kindly)
        pair = share(spec, label.judge, counted), share(spec, label.people, counted)
        conversations[min(x.conversation for x in own)].append(pair)
    alike = collections.Counter(tuple(sorted(pairs)) for pairs in conversations.values())
    return tuple(LabelPattern(pairs=pairs, count=n) for pairs, n in sorted(alike.items()))


def n_labels(patterns: Patterns) -> int:
    return sum(len(pattern.pairs) * pattern.count for pattern in patterns)


def two_by_two(patterns: Patterns) -> list[list[int]]:
    """Counts by [people passed][judge passed]. A score passes from the middle of its range."""
    table = [[0, 0], [0, 0]]
    for pattern in patterns:
        for judge, people in pattern.pairs:
            table[people >= 0.5][judge >= 0.5] += pattern.count
    return table


def make_record(
    spec: EvaluatorSpec, labels: Sequence[Label], reading: Sequence[Label], *, by: str
) -> Validation:
    """The record of these labels. Those in `reading` are carried along and not counted."""
    metrics = {metric: count_patterns(spec, metric, labels) for metric in spec.metrics}
    return Validation(
        criterion=spec.criterion,
        fingerprint=spec.fingerprint,
        parts=spec.parts,
        validated_by=by,
        validated_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        labellers=tuple(sorted({label.by for label in (*labels, *reading)})),
        metrics=metrics,
        kappa={metric: stats.kappa(two_by_two(patterns)) for metric, patterns in metrics.items()},
        labels=tuple(labels),
        reading=tuple(reading),
    )


def has_foreign_answer(spec: EvaluatorSpec, record: Validation) -> bool:
    """Whether any label or verdict in the record is one that this judge cannot give."""
    labels = (*record.labels, *record.reading)
    answers = {label.people for label in labels} | {label.judge for label in labels if label.judge}
    answers |= {draw.judge for audit in record.audits for draw in audit.draws}
    return not all(can_give(spec, answer) for answer in answers)


def contradicts_itself(spec: EvaluatorSpec, record: Validation) -> bool:
    """Whether its counts are not those of its labels, as after a merge that kept one side's."""
    if has_foreign_answer(spec, record):
        return True
    return bool(record.labels) and any(
        record.metrics.get(metric) != count_patterns(spec, metric, record.labels)
        for metric in spec.metrics
    )


@attrs.frozen
class NoRecord:
    """Why no record holds for a judge."""

    problem: str
    refused: bool = False
    """Whether it has one, which cannot be believed."""


def find_record(spec: EvaluatorSpec, validations: Iterable[Validation]) -> Validation | NoRecord:
    """All that is known of exactly this version of a judge, as one record."""
    records = sorted(
        (
            record
            for record in validations
            if record.criterion == spec.criterion and record.is_counted
        ),
        key=lambda record: record.validated_at,
    )
    if not records:
        return NoRecord("it has not been validated")
    own = [record for record in records if spec.matches(record.fingerprint)]
    if not own:
        return NoRecord(what_changed(records[-1].parts, spec) + " after it was validated")
    if any(contradicts_itself(spec, record) for record in own):
        return NoRecord("its validation record contradicts the labels in it", refused=True)
    return own[0] if len(own) == 1 else _merged(spec, own)


def what_changed(old_parts: dict[str, str], spec: EvaluatorSpec) -> str:
    return f"its {some(changed_parts(old_parts, spec.parts)) or 'fingerprint'} changed"


def _merged(spec: EvaluatorSpec, records: list[Validation]) -> Validation:
    """Add up a committed record and a run's own measurement, so that no bad news is lost."""
    newest = records[-1]
    reading = dict.fromkeys(label for record in records for label in record.reading)
    tuned_on = {label.item for label in reading}
    everything = without_retried(label for record in records for label in record.labels)
    labels = tuple(label for label in everything if label.item not in tuned_on)
    reading.update(dict.fromkeys(label for label in everything if label.item in tuned_on))
    if not labels:
        return newest
    return attrs.evolve(
        newest,
        labels=labels,
        reading=tuple(reading),
        metrics={metric: count_patterns(spec, metric, labels) for metric in spec.metrics},
        kappa=newest.kappa if set(labels) == set(newest.labels) else {},
        audits=tuple(dict.fromkeys(audit for record in records for audit in record.audits)),
    )
