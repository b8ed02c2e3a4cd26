"""Which audit speaks for a run, and what people said of each verdict that it drew."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable

import attrs

from oloproof.model.answers import share
from oloproof.model.codec import digest
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Audit, Validation

FEWEST_LABELS = 20
_SHARE_OF_LABELS = 0.25


@attrs.frozen
class AuditedValue:
    """One drawn verdict, as it counts for one metric."""

    case: str
    item: str
    judge: float
    people: frozenset[float]
    """Empty where the item was skipped. It holds both values where people disagree."""


def arm_digest(run_id: str, arm: Arm) -> str:
    return digest([run_id, arm.suite.name, arm.system])[:16]


def case_digest(case_id: str) -> str:
    return digest(case_id)[:8]


def can_audit(spec: EvaluatorSpec) -> bool:
    """An audit sorts verdicts into passes and fails, which scores and preferences are not."""
    return spec.score_range is None


def labels_to_decide(record: Validation | None, *, required: bool) -> int:
    """How large an audit must be. A small one would waste many labels from other runs."""
    if required or record is None:
        return FEWEST_LABELS
    known = len({label.item for label in record.labels})
    return max(FEWEST_LABELS, math.ceil(_SHARE_OF_LABELS * known))


def size_of(audit: Audit, labelled: set[str]) -> int:
    """A transcript that was drawn twice is asked once, and counts twice."""
    return sum(draw.item in labelled for draw in audit.draws)


def labelled_items(record: Validation) -> set[str]:
    return {label.item for label in (*record.labels, *record.reading)}


def find_audit(record: Validation, run_id: str, arm: Arm) -> Audit | None:
    """The largest audit of this system's run. What people said plays no part in the choice."""
    key = arm_digest(run_id, arm)
    labelled = labelled_items(record)
    return max(
        (audit for audit in record.audits if audit.arm == key),
        key=lambda audit: (size_of(audit, labelled), audit.n_verdicts, -audit.seed),
        default=None,
    )


def n_verdicts(spec: EvaluatorSpec, arm: Arm) -> int:
    """All that a sample of this system is drawn from."""
    return sum(
        judgment.criterion == spec.criterion and judgment.error is None and not judgment.excluded
        for trial in arm.trials.values()
        for judgment in trial.judgments
    )


def audited_values(
    spec: EvaluatorSpec, metric: str, record: Validation, audit: Audit
) -> tuple[AuditedValue, ...]:
    counted = spec.metrics[metric]
    answers = collections.defaultdict(set)
    for label in (*record.labels, *record.reading):
        answers[label.item].add(share(spec, label.people, counted))
    return tuple(
        AuditedValue(
            case=draw.case,
            item=draw.item,
            judge=share(spec, draw.judge, counted),
            people=frozenset(answers[draw.item]),
        )
        for draw in audit.draws
    )


def n_labelled(values: Iterable[AuditedValue]) -> int:
    return sum(bool(value.people) for value in values)
