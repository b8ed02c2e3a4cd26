"""People's labels, set against a judge's verdicts."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence

import attrs

from oloproof import stats
from oloproof.gate.policy import Policy
from oloproof.gate.trust import Evidence
from oloproof.model.answers import share
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Agreement, Label, LabelPattern

_MOST_CLASSES = 7


def _at_worst(spec: EvaluatorSpec, labels: Sequence[Label], counted: str | None) -> Label:
    """Of one item's verdicts and answers, the pair furthest apart; of equals, the most lenient."""

    def badness(label: Label) -> tuple[bool, float, float, bool, str, str]:
        judge, people = (share(spec, x, counted) for x in (label.judge, label.people))
        crossed, gap = (judge >= 0.5) != (people >= 0.5), judge - people
        return crossed, abs(gap), gap, label.judge != label.people, label.judge, label.people

    pairs = itertools.product({label.judge for label in labels}, labels)
    return max((attrs.evolve(label, judge=verdict) for verdict, label in pairs), key=badness)


def _evidence(spec: EvaluatorSpec, metric: str, items: Iterable[Sequence[Label]]) -> Evidence:
    counted, conversations = spec.metrics[metric], collections.defaultdict(list)
    for labels in items:
        worst = _at_worst(spec, labels, counted)
        conversations[min(label.conversation for label in labels)].append(
            (share(spec, worst.judge, counted), share(spec, worst.people, counted))
        )
    alike = collections.Counter(tuple(sorted(pairs)) for pairs in conversations.values())
    patterns = tuple(LabelPattern(pairs=pairs, count=n) for pairs, n in sorted(alike.items()))
    found = Evidence(metric, spec.fingerprint, patterns)
    return attrs.evolve(found, kappa=stats.kappa(found.table()))


def _classes(spec: EvaluatorSpec, pairs: Sequence[Label]) -> dict[str, str]:
    """Each answer's row and column in the confusion table."""
    if not spec.score_range:
        return {answer: answer for answer in spec.labels or ("pass", "fail")}
    scores = sorted({x for label in pairs for x in (label.judge, label.people)}, key=float)
    if len(scores) <= _MOST_CLASSES:
        return {score: score for score in scores}
    return {x: "upper half" if share(spec, x) >= 0.5 else "lower half" for x in scores}


def measure_agreement(
    spec: EvaluatorSpec, labels: Iterable[Label], policy: Policy
) -> tuple[Agreement, list[Evidence]]:
    """An item counts once, however many runs and people are behind its labels."""
    items = collections.defaultdict(list)
    for label in labels:
        items[label.item].append(label)
    evidence = [_evidence(spec, metric, items.values()) for metric in spec.metrics]
    wanted = [
        0 if one.trust(policy).valid else one.more_labels(policy, lambda trust: trust.valid)
        for one in evidence
        if one.metric in spec.deciding
    ]
    pairs = [_at_worst(spec, own, None) for own in items.values()]
    class_of = _classes(spec, pairs)
    classes = tuple(dict.fromkeys(class_of.values()))
    cells = collections.Counter((class_of[pair.people], class_of[pair.judge]) for pair in pairs)
    table = tuple(tuple(cells[people, judge] for judge in classes) for people in classes)
    agreement = Agreement(
        judge=spec,
        valid=all(more == 0 for more in wanted),
        metrics=tuple(one.trust(policy) for one in evidence),
        classes=classes,
        table=table,
        kappa=stats.kappa(table),
        disagreements=tuple(p for p in pairs if class_of[p.people] != class_of[p.judge]),
        conflicts=sum(len({(x.judge, x.people) for x in own}) > 1 for own in items.values()),
        more_labels=None if None in wanted else max(more or 0 for more in wanted),
    )
    return agreement, evidence
