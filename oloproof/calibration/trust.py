"""How far a judge agrees with people, and whether that is enough for it to decide."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from oloproof import stats
from oloproof.calibration.records import (
    NoRecord,
    Patterns,
    by_item,
    find_record,
    n_labels,
    settle,
    two_by_two,
)
from oloproof.model import answers
from oloproof.model.interval import Interval
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Agreement, Label, Rate, Trust, Validation

MIN_PER_CLASS = 5
_MOST_LABELS = 20_000
_MOST_CLASSES = 7

_Share = Callable[[float, float], tuple[float, float]]
"""From the judge's value and people's, to one label's part and whole in a ratio."""


class Levels(Protocol):
    """What a policy asks of a judge."""

    @property
    def confidence_level(self) -> float: ...
    @property
    def minimum_evaluator_agreement(self) -> float: ...
    @property
    def maximum_evaluator_bias(self) -> float: ...


def trust_in(
    spec: EvaluatorSpec, metric: str, validations: Iterable[Validation], levels: Levels
) -> Trust:
    """How far this version of a judge can be trusted on one of its metrics."""
    return trust_from(spec, metric, find_record(spec, validations), levels)


def trust_from(
    spec: EvaluatorSpec, metric: str, record: Validation | NoRecord, levels: Levels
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
            n_labels=n_labels(patterns),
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


def labels_to_validate(patterns: Patterns, levels: Levels) -> int | None:
    """About how many more labels like these would make a judge valid; None if no number would."""
    now = n_labels(patterns)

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


def _problems(patterns: Patterns, levels: Levels, scale: float) -> tuple[str, ...]:
    """The checks that fail, or that would with `scale` times as many labels like these."""
    agreement, bias, _, _, separation = _rates(patterns, levels.confidence_level, scale)
    failed, passed = (sum(row) * scale for row in two_by_two(patterns))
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
    spec: EvaluatorSpec, record: Validation, levels: Levels, withheld: Collection[str]
) -> Agreement:
    """The report on a record. Disagreements on the `withheld` items are counted, not listed."""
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
    return {x: "upper half" if answers.share(spec, x) >= 0.5 else "lower half" for x in scores}
