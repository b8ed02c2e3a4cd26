"""What passes between the side that runs items and the side that decides. Plain data, for xdist."""

from __future__ import annotations

import attrs

from oloproof.model.case import TrialKey
from oloproof.model.run import Suite
from oloproof.model.usage import Usage


@attrs.frozen
class Problem:
    """An error that stops the run."""

    message: str
    exit_code: int


@attrs.frozen(kw_only=True)
class Manifest:
    """Everything that was planned, as it was before any selection."""

    suites: tuple[Suite, ...]
    idle: tuple[str, ...]
    """The suites of which nothing was selected."""
    partial: bool
    selected: dict[str, TrialKey]
    """By node id."""
    problem: Problem | None
    collection_failed: bool
    result_hooks: tuple[str, ...]


@attrs.frozen
class Tally:
    """What one process has to add to the run when it ends."""

    usage: Usage
    notes: tuple[str, ...]
    seconds: float
    """Spent waiting for conversations and their judges."""
