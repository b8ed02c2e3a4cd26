"""References under the names that other tools give them, as our `expected`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oloproof.messages.fields import fields_of, spelling
from oloproof.messages.parts import read_call
from oloproof.messages.unread import ARGUMENT_NAMES

_PARTS = {
    **dict.fromkeys(("expected_output", "expected_answer", "expected_response"), "answer"),
    **dict.fromkeys(("expected_tools", "reference_tool_calls", "expected_tool_use"), "tools"),
    "expected_outcome": "outcome",
    "reference_contexts": "context",
    "reference_topics": "topics",
}
_DOUBTFUL = ("reference", "target", "ground_truth", "ideal", "reference_answer", "gold_answer")
"""Names for the answer that may also mean something else, unless the row is a known tool's."""


def expected_in(row: dict[str, Any], answer_keys: Sequence[str] = ()) -> dict[str, Any] | None:
    """The references among a row's keys. `answer_keys` are the doubtful names that count here."""
    expected: dict[str, Any] = {}
    for key, value in row.items():
        name = spelling(key)
        part = "answer" if name in answer_keys else _PARTS.get(name)
        if part is None or value is None or value == "":
            continue
        if name == "target" and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if part == "tools":
            value = expected_tools(value)
        if expected.setdefault(part, value) != value:
            raise ValueError(f'"{key}" and another key give different references; keep one')
    return expected or None


def refuse_doubtful(row: dict[str, Any]) -> None:
    """In a row with no reference, refuse a key that may be meant as one: no check sees it."""
    for key, value in row.items():
        name = spelling(key)
        # A list under "reference" is MT-Bench's note for its own judge.
        if value in (None, "", [], {}) or (name == "reference" and isinstance(value, list)):
            continue
        if name in _DOUBTFUL or name == "expectations":
            raise ValueError(
                f'"{key}" may be the reference. If it is, name it "expected"; if not, move it '
                'into "metadata"'
            )


def expected_tools(calls: Any) -> list[dict[str, Any]]:
    """The calls that a reference asks for: each `name`, with `arguments` if it gives any."""
    tools: list[dict[str, Any]] = []
    for item in calls if isinstance(calls, list) else [calls]:
        if isinstance(item, str):
            tools.append({"name": item})
            continue
        if isinstance(item, dict):
            item = {key: value for key, value in item.items() if key != "mock_tool_output"}
        call = read_call(item)
        given = call.arguments or not fields_of(item).keys().isdisjoint(ARGUMENT_NAMES)
        tools.append({"name": call.name, **({"arguments": call.arguments} if given else {})})
    return tools


def expected_by_turn(references: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """One `expected` for each turn's own. The whole has the last answer, and all the tools."""
    if not any(references):
        return None
    expected = {"turns": [reference or None for reference in references], **references[-1]}
    if any("tools" in reference for reference in references):
        expected["tools"] = [tool for entry in references for tool in entry.get("tools", ())]
    return expected
