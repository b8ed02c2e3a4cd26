"""Failures that share a cause."""

from __future__ import annotations

import attrs

from oloproof.model.case import TrialKey


@attrs.frozen(kw_only=True)
class FailureGroup:
    suite: str
    system: str
    criterion: str | None
    """None where the application itself failed."""
    turn: int | None
    cause: str
    trials: tuple[TrialKey, ...]
    """The first is the example."""
