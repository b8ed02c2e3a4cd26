"""A result as JSON. Its keys are public: some may be added, and none is removed or changed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import attrs

from oloproof.model.codec import as_data, fields_of
from oloproof.model.diagnosis import Coverage, FailureGroup, Mutated
from oloproof.model.result import Decision, History, Metric, Result, Trend
from oloproof.model.run import Shrunk
from oloproof.privacy import redacted
from oloproof.reports import causes, coverage

Data = dict[str, Any]


def some_fields(record: object, *names: str) -> Data:
    return {name: getattr(record, name) for name in names}


def _all_but(record: object, *names: str) -> Data:
    return {name: value for name, value in (fields_of(record) or {}).items() if name not in names}


def result_json(result: Result) -> str:
    return json.dumps(result_data(result), indent=2) + "\n"


def result_data(result: Result) -> Data:
    result = redacted(result)
    run = result.run
    gate = result.gate
    data = {
        "schema": "oloproof.result/v1",
        "run_id": run.id,
        **some_fields(run, "status", "shard", "capped", "revision", "failed_tests"),
        "resumed": bool(run.resumed),
        "seed": run.stopping.seed if run.stopping else None,
        "gate": gate and _all_but(gate) | {"decisions": list(map(decision_data, gate.decisions))},
        "metrics": [_metric(metric) for metric in result.metrics],
        "differences": [_metric(metric) for metric in result.differences],
        **some_fields(result, "confidence_level", "comparisons", "stability", "costs", "judges"),
        **some_fields(result, "reuse", "warnings", "notes"),
        "model_usage": run.usage,
        "n_not_reached": len(result.not_reached),
        "failure_groups": [_group(group) for group in result.failure_groups],
        "shrunk": [_shrunk(shrunk) for shrunk in causes.shrunk_scripts(result)],
        "coverage": coverage_data(result.coverage),
        "mutations": _mutations(result.mutated),
    }
    return {**as_data(data), "mutated": [_mutated(mutated) for mutated in result.mutated]}


def _metric(metric: Metric) -> Data:
    return _all_but(metric, "interval") | attrs.asdict(metric.interval)


def decision_data(decision: Decision) -> Any:
    """The decision's own fields, and those of what it measured."""
    fields = _metric(decision.measured) | _all_but(decision, "measured", "limits")
    return as_data({"rule_id": decision.rule_id} | fields)


def _group(group: FailureGroup) -> Data:
    _, _, case_id, repeat = group.example
    return {
        **some_fields(
            group, "suite", "system", "kind", "criterion", "turn", "cause", "concentration"
        ),
        "count": len(group.trials),
        "case_ids": sorted(group.case_ids),
        "example": {"case_id": case_id, "repeat": repeat, "reason": group.reason},
        "first_difference": group.divergence,
    }


def _shrunk(shrunk: Shrunk) -> Data:
    suite, system, case_id, _ = shrunk.key
    data = {"suite": suite, "system": system, "case_id": case_id, "turns": shrunk.case.script}
    return data | some_fields(shrunk, "criterion", "turn_numbers", "plays", "note")


def coverage_data(covered: Coverage) -> Data:
    def counted(use: Any) -> Data:
        return _all_but(use, "case_ids") | {"cases": len(use.case_ids)}

    return {
        "share": covered.share,
        "tools": [counted(tool) for tool in covered.by_tool],
        "unlisted_tools": covered.strangers,
        "sources": [counted(source) for source in covered.by_source],
    }


def _mutations(records: Sequence[Mutated]) -> list[Data]:
    """The totals over all suites and systems."""
    totals: dict[tuple[str, str | None], Data] = {}
    for one in (mutation for record in records for mutation in record.mutations):
        blank = {"kind": one.kind, "tool": one.tool, "tried": 0, "caught": 0}
        total = totals.setdefault((one.kind, one.tool), blank)
        total["tried"] += one.tried
        total["caught"] += one.caught
    return list(totals.values())


def _mutated(mutated: Mutated) -> Data:
    found = coverage.unnoticed(mutated)
    return {
        **some_fields(mutated, "suite", "system", "conversations"),
        **some_fields(mutated, "never_failed", "not_applied", "notes"),
        "unnoticed": [_all_but(one) | {"check": coverage.remedy(one)} for one in found],
    }


def history_data(history: History) -> Any:
    runs = [
        {"run_id": run.id, **some_fields(run, "started", "status", "revision")}
        for run in history.runs
    ]
    data = {"schema": "oloproof.history/v1", "runs": runs, "flaky": history.flaky_cases}
    return as_data(data | {"metrics": [_trend(trend) for trend in history.trends]})


def _trend(trend: Trend) -> Data:
    points = [
        {
            "run_id": point.run.id,
            **some_fields(point.measured, "estimate", "n_observed", "n_missing"),
            **attrs.asdict(point.measured.interval),
            "changes": point.changes,
        }
        for point in trend.points
    ]
    return some_fields(trend, "suite", "system", "metric") | {"points": points}
