"""The result as JSON data. Keys may be added to this schema; none is removed or changed."""

from __future__ import annotations

import json
from typing import Any

import attrs

from oloproof.model.diagnosis import FailureGroup
from oloproof.model.result import Decision, Gate, Metric, Result
from oloproof.model.run import Arm, Shrunk
from oloproof.privacy import redacted
from oloproof.reports.causes import shrunk_scripts
from oloproof.reports.coverage import coverage_data, mutations_data
from oloproof.reports.wording import compared_arms, of_arm

SCHEMA = "oloproof.result/v1"


def result_data(result: Result) -> dict[str, Any]:
    result = redacted(result)
    run = result.run
    return {
        "schema": SCHEMA,
        "run_id": run.id,
        "status": run.status.value,
        "resumed": bool(run.resumed),
        "shard": run.shard,
        "seed": run.stopping.seed if run.stopping else None,
        "capped": run.capped,
        "revision": _record(run.revision),
        "confidence_level": result.confidence_level,
        "gate": _gate(result.gate) if result.gate else None,
        "metrics": [_metric(metric) for metric in result.metrics],
        "differences": [_metric(metric) for metric in result.differences],
        "comparisons": [attrs.asdict(comparison) for comparison in result.comparisons],
        "stability": [attrs.asdict(stability) for stability in result.stability],
        "costs": [attrs.asdict(cost) for cost in result.costs],
        "scoreboard": [_entrant(result, arm) for arm in compared_arms(result)],
        "judges": [attrs.asdict(trust) for trust in result.judges],
        "model_usage": attrs.asdict(run.usage),
        "reuse": _record(result.reuse),
        "warnings": result.warnings,
        "notes": result.notes,
        "failed_tests": run.failed_tests,
        "n_not_reached": len(result.not_reached),
        "failure_groups": [_group(group) for group in result.failure_groups],
        "shrunk": [_shrunk(shrunk) for shrunk in shrunk_scripts(result)],
        "coverage": coverage_data(result.coverage),
        **mutations_data(result.mutated),
    }


def result_json(result: Result) -> str:
    return json.dumps(result_data(result), indent=2) + "\n"


def _record(record: Any) -> dict[str, Any] | None:
    return None if record is None else attrs.asdict(record)


def _gate(gate: Gate) -> dict[str, Any]:
    return {
        "release_action": gate.release_action.value,
        "exit_code": gate.exit_code,
        "decisions": [decision_data(decision) for decision in gate.decisions],
        "blockers": gate.blockers,
        "account": [attrs.asdict(fact) for fact in gate.account],
        "not_gated": gate.not_gated,
    }


def _metric(metric: Metric) -> dict[str, Any]:
    data = attrs.asdict(metric, filter=attrs.filters.exclude("case_ids"))
    return {**data.pop("interval"), **data}


def _entrant(result: Result, arm: Arm) -> dict[str, Any]:
    """One system's line of the scoreboard: what it cost, and its estimate of each metric."""
    (cost,) = of_arm(result.costs, arm)
    estimates = {metric.metric: metric.estimate for metric in of_arm(result.metrics, arm)}
    return {**attrs.asdict(cost), "metrics": estimates}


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
        "adjusted": _record(decision.adjusted),
        "population": decision.population,
        "regressions": _record(decision.regressions),
        "notes": decision.notes,
    }


def _group(group: FailureGroup) -> dict[str, Any]:
    _, _, case_id, repeat = group.example
    return {
        "suite": group.suite,
        "system": group.system,
        "kind": group.kind.value,
        "criterion": group.criterion,
        "turn": group.turn,
        "cause": group.cause,
        "count": len(group.trials),
        "case_ids": sorted(group.case_ids),
        "example": {"case_id": case_id, "repeat": repeat, "reason": group.reason},
        "concentration": _record(group.concentration),
        "first_difference": _record(group.divergence),
    }


def _shrunk(shrunk: Shrunk) -> dict[str, Any]:
    suite, system, case_id, _ = shrunk.key
    return {
        "suite": suite,
        "system": system,
        "case_id": case_id,
        "criterion": shrunk.criterion,
        "turns": shrunk.case.script,
        "turn_numbers": shrunk.turn_numbers,
        "plays": shrunk.plays,
        "note": shrunk.note,
    }
