"""People's labels, set against a judge's verdicts: the record to store, and the report on it."""

from __future__ import annotations

import collections
import datetime
from collections.abc import Collection, Sequence

from oloproof import stats
from oloproof.model.answers import share
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Agreement, Label, Validation
from oloproof.validation.counts import by_item, count_patterns, settle, two_by_two
from oloproof.validation.trust import Levels, labels_to_validate, trust_from

_MOST_CLASSES = 7


def make_record(
    spec: EvaluatorSpec, labels: Sequence[Label], reading: Sequence[Label], *, by: str
) -> Validation:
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


def measure_agreement(
    spec: EvaluatorSpec, record: Validation, levels: Levels, withheld: Collection[str]
) -> Agreement:
    """Disagreements on the `withheld` items are counted and not listed."""
    items = by_item(spec, record.labels)
    counted = [settle(spec, own, None) for own in items]
    reading = [settle(spec, own, None) for own in by_item(spec, record.reading)]
    class_of = _classes(spec, [*counted, *reading])
    classes = tuple(dict.fromkeys(class_of.values()))
    cells = collections.Counter((class_of[x.people], class_of[x.judge]) for x in counted)
    table = tuple(tuple(cells[people, judge] for judge in classes) for people in classes)
    disagreements = [x for x in (*counted, *reading) if class_of[x.people] != class_of[x.judge]]
    listed = tuple(label for label in disagreements if label.item not in withheld)
    wanted = [labels_to_validate(record.metrics[metric], levels) for metric in spec.deciding]
    return Agreement(
        judge=spec,
        valid=all(more == 0 for more in wanted),
        metrics=tuple(trust_from(spec, metric, record, levels) for metric in spec.metrics),
        classes=classes,
        table=table,
        kappa=stats.kappa(table),
        disagreements=listed,
        conflicts=sum(len({(x.judge, x.people) for x in own}) > 1 for own in items),
        more_labels=None if None in wanted else max(more or 0 for more in wanted),
        n_reading=len({label.item for label in record.reading}),
        withheld=len(disagreements) - len(listed),
    )


def _classes(spec: EvaluatorSpec, labels: Sequence[Label]) -> dict[str, str]:
    """Each answer's row and column in the confusion table."""
    if spec.scope == "pair":
        return {side: side for side in ("candidate", "baseline")}
    if not spec.score_range:
        return {answer: answer for answer in spec.labels or ("pass", "fail")}
    scores = sorted({x for label in labels for x in (label.judge, label.people)}, key=float)
    if len(scores) <= _MOST_CLASSES:
        return {score: score for score in scores}
    return {x: "upper half" if share(spec, x) >= 0.5 else "lower half" for x in scores}
