"""The policy's rules as test cases in pytest's JUnit file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest

from oloproof.model.result import Result, State
from oloproof.reports.terminal import decision_lines
from oloproof.reports.wording import printable
from pytest_oloproof import _compat


def log_rules(config: pytest.Config, result: Result) -> None:
    if (log := _compat.junit_logger(config)) is None:
        return
    for name, outcome, text in _rule_cases(result):
        node_id = f"oloproof.rules::{printable(name).replace('::', ':')}"
        place = ("", 0, name)
        details: Any = {"failed": text, "skipped": ("policy", 0, text)}.get(outcome)
        log(pytest.TestReport(node_id, place, {}, outcome, details, "call"))
        log(pytest.TestReport(node_id, place, {}, "passed", None, "teardown"))


def _rule_cases(result: Result) -> Iterator[tuple[str, Any, str]]:
    """One for each rule, whatever its systems and slices."""
    for rule_id in dict.fromkeys(decision.rule_id for decision in result.decisions):
        unmet = [d for d in result.decisions if d.rule_id == rule_id and d.state is not State.PASS]
        outcome = "failed" if any(d.blocks for d in unmet) else "skipped" if unmet else "passed"
        yield (
            rule_id,
            outcome,
            "\n".join(t.strip() for d in unmet for t, _ in decision_lines(d, result)),
        )
    if result.gate and result.gate.blockers:
        yield "gate", "failed", "; ".join(result.gate.blockers)
