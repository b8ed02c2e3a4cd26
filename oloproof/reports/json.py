"""The result as JSON data. Keys may be added to this schema; none is removed or changed."""

from __future__ import annotations

import json
from typing import Any

import attrs

from oloproof.model.result import Decision, Metric, Result

SCHEMA = "oloproof.result/v1"


def result_data(result: Result) -> dict[str, Any]:
    gate, run = result.gate, result.run
    return {
        "schema": SCHEMA,
        "run_id": run.id,
        "status": run.status.value,
        "resumed": bool(run.resumed),
        "shard": run.shard,
        "confidence_level": result.confidence_level,
        "gate": gate
        and {
            "release_action": gate.release_action.value,
            "exit_code": gate.exit_code,
            "decisions": [decision_data(decision) for decision in gate.decisions],
            "blockers": gate.blockers,
        },
        "metrics": [_metric(metric) for metric in result.metrics],
        "differences": [_metric(metric) for metric in result.differences],
        "comparisons": [attrs.asdict(comparison) for comparison in result.comparisons],
        "stability": [attrs.asdict(stability) for stability in result.stability],
        "costs": [attrs.asdict(cost) for cost in result.costs],
        "judges": [attrs.asdict(trust) for trust in result.judges],
        "model_usage": attrs.asdict(run.usage),
        "warnings": result.warnings,
    }


def result_json(result: Result) -> str:
    return json.dumps(result_data(result), indent=2) + "\n"


def _metric(metric: Metric) -> dict[str, Any]:
    data = attrs.asdict(metric)
    return {**data.pop("interval"), **data}


def decision_data(decision: Decision) -> dict[str, Any]:
    measured = decision.measured
    return {
        "rule_id": decision.rule_id,
        "metric": measured.metric,
        "suite": measured.suite,
        "system": measured.system,
        "baseline": measured.baseline,
        "slice": measured.slice,
        "state": decision.state.value,
        "reasons": decision.reasons,
        "blocks": decision.blocks,
        "requirement": decision.requirement,
        "estimate": measured.estimate,
        "lower": measured.interval.lower,
        "upper": measured.interval.upper,
        "n_observed": measured.n_observed,
        "n_missing": measured.n_missing,
        "n_excluded": measured.n_excluded,
        "explanation": decision.explanation,
        "advice": decision.advice,
        "more_cases": decision.more_cases,
    }
