"""Failures that share a cause."""

from __future__ import annotations

import enum

import attrs

from oloproof.model.case import TrialKey


class FailureKind(enum.StrEnum):
    FAILED = "failed"
    """An evaluator gave a fail."""
    CRASHED = "crashed"
    """The application raised or timed out, so the whole conversation is missing."""
    MISSING = "missing"
    """An evaluator gave no value or, with no criterion, the conversation was not played."""
    OUTSIDE = "outside"
    """A score, a label or a pairwise verdict is on the wrong side of a rule that did not pass."""


@attrs.frozen(kw_only=True)
class Concentration:
    """A metadata value in which a cause is more common than chance explains.

    The counts are of cases, and take the cause's failures on every turn together.
    """

    key: str
    value: str
    failing: int
    total: int
    failing_elsewhere: int
    total_elsewhere: int
    p_value: float
    """From Fisher's exact test on clusters, after Holm's correction."""


@attrs.frozen(kw_only=True)
class Divergence:
    """The first place in which a conversation differs from the baseline's."""

    turn: int | None
    part: str
    """`message`, `retrieval`, `tool calls`, `tool results`, `answer`, `output` or `end state`."""
    candidate: str
    baseline: str


@attrs.frozen(kw_only=True)
class FailureGroup:
    """The trials of one system that failed on one criterion and turn, for one cause."""

    suite: str
    system: str
    criterion: str | None
    """None where the whole conversation is missing."""
    turn: int | None
    cause: str
    """An exception's type and place, or a check's reason with its values taken out."""
    trials: tuple[TrialKey, ...]
    """The first is the example."""
    kind: FailureKind = FailureKind.FAILED
    reason: str = ""
    """The example's own error or rationale."""
    concentration: Concentration | None = None
    divergence: Divergence | None = None
    """Of the example, where it has a baseline."""

    @property
    def example(self) -> TrialKey:
        return self.trials[0]

    @property
    def case_ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(case_id for _, _, case_id, _ in self.trials))
