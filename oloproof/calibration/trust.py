"""How far a judge agrees with people, and whether that is enough for it to decide.

Labels become counts in a validation record. Each gate draws its own conclusions from those.
"""

from __future__ import annotations

import collections
import datetime
import functools
import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence

import attrs

from oloproof import stats
from oloproof.metrics.values import Standards
from oloproof.model.spec import TIE, EvaluatorSpec, can_give, changed_parts, extremes, share
from oloproof.model.validation import (
    Agreement,
    Interval,
    Label,
    LabelPattern,
    Rate,
    Trust,
    Validation,
)
from oloproof.model.words import some

MIN_PER_CLASS = 5
_MOST_LABELS = 20_000
_MOST_CLASSES = 7

Patterns = tuple[LabelPattern, ...]
_Share = Callable[[float, float], tuple[float, float]]
"""From the judge's value and people's, to one label's part and whole in a ratio."""


def _by_item(spec: EvaluatorSpec, labels: Iterable[Label]) -> list[list[Label]]:
    """The labels of each item. A pair counts only where both people and the judge chose a side."""
    items = collections.defaultdict(list)
    for label in labels:
        if spec.scope != "pair" or TIE not in (label.judge, label.people):
            items[label.item].append(label)
    return list(items.values())


def _settle(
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


def count_patterns(
    spec: EvaluatorSpec, metric: str, labels: Iterable[Label], *, kindly: bool = False
) -> Patterns:
    """The labels as counts for one metric, grouped by conversation.

    A transcript counts once, however many runs and people are behind its labels.
    """
    counted = spec.metrics[metric]
    conversations = collections.defaultdict(list)
    for own in _by_item(spec, labels):
        label = _settle(spec, own, counted, kindly=kindly)
        pair = share(spec, label.judge, counted), share(spec, label.people, counted)
        conversations[min(x.conversation for x in own)].append(pair)
    alike = collections.Counter(tuple(sorted(pairs)) for pairs in conversations.values())
    return tuple(LabelPattern(pairs=pairs, count=n) for pairs, n in sorted(alike.items()))


def _n_labels(patterns: Patterns) -> int:
    return sum(len(pattern.pairs) * pattern.count for pattern in patterns)


def _two_by_two(patterns: Patterns) -> list[list[int]]:
    """Counts by [people passed][judge passed]. A score passes from the middle of its range."""
    table = [[0, 0], [0, 0]]
    for pattern in patterns:
        for judge, people in pattern.pairs:
            table[people >= 0.5][judge >= 0.5] += pattern.count
    return table


def make_record(
    spec: EvaluatorSpec, given: Iterable[Label], tuned_on: Container[str], *, by: str
) -> Validation:
    """The record of these labels. Those on items that the rubric was tuned on are not counted."""
    distinct = dict.fromkeys(given)
    # A call that failed counts against a judge only until one succeeds.
    judged = {(label.item, label.by) for label in distinct if label.judge}
    standing = [x for x in distinct if x.judge or (x.item, x.by) not in judged]
    labels = tuple(label for label in standing if label.item not in tuned_on)
    metrics = {metric: count_patterns(spec, metric, labels) for metric in spec.metrics}
    return Validation(
        criterion=spec.criterion,
        fingerprint=spec.fingerprint,
        parts=spec.parts,
        validated_by=by,
        validated_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        labellers=tuple(sorted({label.by for label in standing})),
        metrics=metrics,
        kappa={metric: stats.kappa(_two_by_two(patterns)) for metric, patterns in metrics.items()},
        labels=labels,
        reading=tuple(label for label in standing if label.item in tuned_on),
    )


def has_foreign_answer(spec: EvaluatorSpec, record: Validation) -> bool:
    """Whether any label or verdict in the record is one that this judge cannot give."""
    labels = (*record.labels, *record.reading)
    answers = {label.people for label in labels} | {label.judge for label in labels if label.judge}
    answers |= {draw.judge for audit in record.audits for draw in audit.draws}
    return not all(can_give(spec, answer) for answer in answers)


def _contradicts_itself(spec: EvaluatorSpec, record: Validation) -> bool:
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
    records = [x for x in validations if x.criterion == spec.criterion and x.is_counted]
    records.sort(key=lambda record: record.validated_at)
    if not records:
        return NoRecord("it has not been validated")
    own = [record for record in records if spec.matches(record.fingerprint)]
    if not own:
        return NoRecord(what_changed(records[-1].parts, spec) + " after it was validated")
    if any(_contradicts_itself(spec, record) for record in own):
        return NoRecord("its validation record contradicts the labels in it", refused=True)
    if len(own) == 1:
        return own[0]
    # A committed record and a run's own measurement add up, so that no bad news is lost.
    tuned_on = {label.item for record in own for label in record.reading}
    labels = (label for record in own for label in (*record.labels, *record.reading))
    merged = make_record(spec, labels, tuned_on, by=own[-1].validated_by)
    return merged if merged.labels else own[-1]


def what_changed(old_parts: dict[str, str], spec: EvaluatorSpec) -> str:
    return f"its {some(changed_parts(old_parts, spec.parts)) or 'fingerprint'} changed"


def trust_in(
    spec: EvaluatorSpec, metric: str, validations: Iterable[Validation], levels: Standards
) -> Trust:
    """How far this version of a judge can be trusted on one of its metrics."""
    return trust_from(spec, metric, find_record(spec, validations), levels)


def trust_from(
    spec: EvaluatorSpec, metric: str, record: Validation | NoRecord, levels: Standards
) -> Trust:
    if isinstance(record, NoRecord):
        problem = record.problem
    elif patterns := record.metrics.get(metric):
        agreement, bias, passes, fails, _ = _rates(patterns, levels.confidence_level, 1.0)
        problems = _problems(patterns, levels, 1.0)
        return Trust(
            metric=metric,
            fingerprint=spec.fingerprint,
            valid=not problems,
            problems=problems,
            n_labels=_n_labels(patterns),
            agreement=agreement,
            pass_rate=passes,
            fail_rate=fails,
            bias=bias,
            kappa=record.kappa.get(metric),
        )
    elif spec.scope == "pair" and record.labels:
        problem = "no labelled pair was decided by both people and the judge"
    elif record.left_out and not record.labels:
        problem = "it could be measured on none of the kept labels"
    else:
        problem = f'its validation has no labels for "{metric}"'
    return Trust(metric=metric, fingerprint=spec.fingerprint, valid=False, problems=(problem,))


def labels_to_validate(patterns: Patterns, levels: Standards) -> int | None:
    """About how many more labels like these would make a judge valid; None if no number would."""
    now = _n_labels(patterns)

    def suffices(total: int) -> bool:
        return not _problems(patterns, levels, total / now)

    if now and suffices(now):
        return 0
    total = stats.fewest(suffices, now, max(_MOST_LABELS, 2 * now))
    return None if total is None else total - now


def class_samples(patterns: Patterns, scale: float = 1.0) -> tuple[stats.Sample, stats.Sample]:
    """The judge's passes among people's passes, and its fails among their fails.

    For scores, a class rate is the share of people's credit, or blame, that the judge also gives.
    On zeros and ones that is the usual rate, and it bounds a judged mean in the same way.
    """
    passes = _sample(patterns, lambda judge, people: (min(judge, people), people), scale)
    fails = _sample(patterns, lambda judge, people: (1 - max(judge, people), 1 - people), scale)
    return passes, fails


def _problems(patterns: Patterns, levels: Standards, scale: float) -> tuple[str, ...]:
    """The checks that fail, or that would with `scale` times as many labels like these."""
    agreement, bias, _, _, separation = _rates(patterns, levels.confidence_level, scale)
    failed, passed = (sum(row) * scale for row in _two_by_two(patterns))
    least = levels.minimum_evaluator_agreement
    most = levels.maximum_evaluator_bias
    problems = []
    if agreement.interval.lower < least:
        problems.append(
            f"its agreement with people may be as low as {agreement.interval.lower:.3f}, "
            f"under {least:g}"
        )
    if bias.interval.lower < -most or bias.interval.upper > most:
        problems.append(
            f"its bias may be from {bias.interval.lower:+.3f} to {bias.interval.upper:+.3f}, "
            f"beyond {most:g}"
        )
    if min(passed, failed) < MIN_PER_CLASS:
        problems.append(
            f"people passed {passed:.0f} and failed {failed:.0f}, and {MIN_PER_CLASS} of each "
            "are needed"
        )
    if separation <= 1:
        problems.append(
            "it is not shown to tell passes from fails: its two class rates' lower bounds sum to "
            f"{separation:.3f}, not over 1"
        )
    return tuple(problems)


@functools.lru_cache(maxsize=128)
def _rates(patterns: Patterns, level: float, scale: float) -> tuple[Rate, Rate, Rate, Rate, float]:
    """Agreement, bias, the two class rates, and the sum of the class rates' lower bounds."""

    def rate(share: _Share, low: float = 0.0) -> Rate:
        return _rate(_sample(patterns, share, scale, low), level)

    agreement = rate(lambda judge, people: ((judge >= 0.5) == (people >= 0.5), 1))
    bias = rate(lambda judge, people: (judge - people, 1), low=-1.0)
    passes, fails = (_rate(sample, level) for sample in class_samples(patterns, scale))
    separation = passes.interval.lower + fails.interval.lower
    if any(0 < value < 1 for pattern in patterns for pair in pattern.pairs for value in pair):
        # A score must also tell the two halves of its range apart.
        upper = rate(lambda judge, people: (min(judge, people) >= 0.5, people >= 0.5))
        lower = rate(lambda judge, people: (max(judge, people) < 0.5, people < 0.5))
        separation = min(separation, upper.interval.lower + lower.interval.lower)
    return agreement, bias, passes, fails, separation


def _sample(patterns: Patterns, share: _Share, scale: float, low: float = 0.0) -> stats.Sample:
    """A ratio of sums, clustered by conversation."""
    units: dict[tuple[float, float, float], float] = collections.defaultdict(float)
    for pattern in patterns:
        part, whole = map(math.fsum, zip(*(share(*pair) for pair in pattern.pairs), strict=True))
        if whole > 0:
            units[part, part, whole] += pattern.count * scale
    largest = max(len(pattern.pairs) for pattern in patterns)
    return stats.Sample(units=units, value_range=(low, 1.0), largest=largest)  # type: ignore[arg-type]


def _rate(sample: stats.Sample, level: float) -> Rate:
    whole = sum(size * count for (_, _, size), count in sample.units.items())
    part = sum(total * count for (total, _, _), count in sample.units.items())
    interval = Interval(*stats.dirichlet(sample, level))
    return Rate(estimate=part / whole if whole else None, interval=interval)


def measure_agreement(
    spec: EvaluatorSpec, record: Validation, levels: Standards, withheld: Collection[str]
) -> Agreement:
    """The report on a record. Disagreements on the `withheld` items are counted, not listed."""
    items = _by_item(spec, record.labels)
    counted = [_settle(spec, own, None) for own in items]
    reading = [_settle(spec, own, None) for own in _by_item(spec, record.reading)]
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
