"""Metrics and flaky cases over a series of runs."""

from __future__ import annotations

import attrs

from oloproof.model.result import Metric
from oloproof.model.run import RunInfo


@attrs.frozen(kw_only=True)
class Point:
    """A metric in one run."""

    run: RunInfo
    measured: Metric
    changes: dict[str, str] = attrs.Factory(dict)
    """What makes it unlike the point before: `dataset`, `evaluator` or `simulated user`, each
    with how it changed."""


@attrs.frozen(kw_only=True)
class Trend:
    """One system's metric in every run that has it, oldest first."""

    suite: str
    system: str
    metric: str
    by_judge: bool
    """Whether these are a judge's own rates, with no allowance for its errors."""
    points: tuple[Point, ...]


@attrs.frozen(kw_only=True)
class FlakyCase:
    """A case that both passes and fails a criterion, while its row and evaluator stay the same."""

    suite: str
    system: str
    case_id: str
    criterion: str
    passes: int
    failures: int
    evidence: str
    """Why this is taken for chance and not for a change in the application."""
    outcomes: dict[str, str]
    """`pass`, `fail` or `both` by run id, oldest first."""


@attrs.frozen(kw_only=True)
class History:
    runs: tuple[RunInfo, ...]
    """Oldest first."""
    trends: tuple[Trend, ...]
    flaky_cases: tuple[FlakyCase, ...]
    """Those that fail most often come first."""
