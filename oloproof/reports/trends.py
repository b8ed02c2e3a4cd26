"""A history in words and as JSON."""

from __future__ import annotations

from typing import Any

import attrs

from oloproof.model.result import FlakyCase, History, Point, Trend
from oloproof.model.run import Revision, Status
from oloproof.reports import wording

SCHEMA = "oloproof.history/v1"


def owner(record: Trend | FlakyCase) -> str:
    return wording.place(record.suite, record.system)


def revision_words(revision: Revision | None) -> str:
    if revision is None:
        return ""
    words = revision.commit[:7]
    if revision.branch:
        words += f" on {revision.branch}"
    return words if revision.clean else f"{words}, with uncommitted changes"


def remarks(point: Point) -> list[str]:
    """Whatever a reader should know before comparing this point with the one before."""
    found = [
        f"{what} changed ({how})" if how else f"{what} changed"
        for what, how in point.changes.items()
    ]
    if point.run.status is not Status.COMPLETE or point.run.shard:
        found.append(wording.run_facts(point.run))
    if point.measured.n_missing:
        found.append(f"{point.measured.n_missing:,} missing")
    return found


def history_data(history: History) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "runs": [
            {
                "run_id": run.id,
                "started": run.started,
                "status": run.status.value,
                "revision": attrs.asdict(run.revision) if run.revision else None,
            }
            for run in history.runs
        ],
        "metrics": [
            {
                "suite": trend.suite,
                "system": trend.system,
                "metric": trend.metric,
                "points": [_point_data(point) for point in trend.points],
            }
            for trend in history.trends
        ],
        "flaky": [attrs.asdict(case) for case in history.flaky_cases],
    }


def _point_data(point: Point) -> dict[str, Any]:
    metric = point.measured
    return {
        "run_id": point.run.id,
        "estimate": metric.estimate,
        "lower": metric.interval.lower,
        "upper": metric.interval.upper,
        "n_observed": metric.n_observed,
        "n_missing": metric.n_missing,
        "changes": point.changes,
    }
