"""`ToolsMatch`: the calls that an agent made, against the list that its row expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from oloproof.evaluators.base import flag
from oloproof.evaluators.flow import ConversationCheck, not_found, require_whole
from oloproof.evaluators.matching import expected_value, opted_out
from oloproof.evaluators.prose import json_in
from oloproof.evaluators.tools import calls_of, check_spelling, is_call, show_call
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import some, suggest

_ORDERS = ("any", "in_order", "exact")
# Ours and OpenAI's, then Ragas's and ADK's, Anthropic's, and DeepEval's two spellings.
_ARGUMENTS = ("arguments", "args", "input", "input_parameters", "inputParameters")
_IGNORED = ("id", "type", "result", "output", "description", "reasoning")


@attrs.frozen
class _ExpectedCall:
    name: str
    arguments: Mapping[str, Any]

    def __str__(self) -> str:
        return show_call(attrs.asdict(self)) if self.arguments else self.name


class ToolsMatch(ConversationCheck):
    """Passes when each call that the row lists was made, with at least the listed arguments.

    `order` is `any`, `in_order` (other calls may come between) or `exact` (no other call). With
    `partial` the value is a score from 0 to 1, the share of the calls that match.
    """

    type_name = "tools_match"

    def __init__(
        self,
        *,
        expected_field: str = "tools",
        order: str = "any",
        partial: bool = False,
        criterion: str = "tools_match",
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        if order not in _ORDERS:
            hint = suggest(str(order), _ORDERS)
            raise SetupError(f'ToolsMatch "{criterion}": there is no order {order!r:.80}; {hint}')
        self.expected_field = expected_field
        self.order = order
        self.partial = flag(self, "partial", partial)
        if partial:
            self.score_range = (0, 1)

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if opted_out(subject):
            return NOT_APPLICABLE
        wanted = [_read_expected(entry, self.expected_field) for entry in self._listed(subject)]
        calls = calls_of(subject)
        fits = [[is_call(call, one.name, one.arguments) for call in calls] for one in wanted]
        pairs = _pair_freely(fits) if self.order == "any" else _pair_in_order(fits)
        problems = []
        for position, one in enumerate(wanted):
            if position not in pairs:
                check_spelling(subject, one.name, one.arguments)
                misplaced = self.order != "any" and position in _pair_freely(fits)
                problems.append(f"{one} was {'out of order' if misplaced else 'not called'}")
        out_of = len(wanted)
        # An empty list can only mean that no tool is to be called, whatever the order.
        if self.order == "exact" or not wanted:
            out_of = max(len(wanted), len(calls))
            others = [call for n, call in enumerate(calls) if n not in pairs.values()]
            if others and not problems:
                problems.append(f"{some(map(show_call, others), 3)} was not expected")
            if self.partial or not problems:
                require_whole(subject)
        if not problems:
            return Verdict(1.0 if self.partial else True)
        rationale = f"{some(problems, 3)}; called {some(map(show_call, calls)) or 'no tool'}"
        value = len(pairs) / out_of if self.partial else False
        if len(pairs) < len(wanted):
            return not_found(subject, value, rationale)
        return Verdict(value, rationale=rationale)

    def _listed(self, subject: Subject) -> list[Any]:
        key = self.expected_field
        reference = subject.reference
        # ADK lists the calls turn by turn, and a whole conversation expects them all.
        if isinstance(reference, dict) and key not in reference and subject.turn is None:
            turns = reference.get("turns")
            if isinstance(turns, list):
                lists = [turn[key] for turn in turns if isinstance(turn, dict) and key in turn]
                if lists:
                    return [entry for listed in lists for entry in _as_list(listed, key)]
        return _as_list(expected_value(subject, key), key)


def _as_list(value: Any, key: str) -> list[Any]:
    try:
        listed = json_in(value)  # A table's cell holds it as text.
    except ValueError:
        listed = None
    if not isinstance(listed, list):
        raise Unavailable(f'expected "{key}" is {as_text(value):.80}, not a list of tool calls')
    return listed


def _read_expected(entry: Any, key: str) -> _ExpectedCall:
    """One expected call: a name, or a mapping in any of the shapes that test sets have."""
    if isinstance(entry, str) and entry:
        return _ExpectedCall(entry, {})
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        entry = entry["function"]
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise Unavailable(f'a call in expected "{key}" needs a "name"; found {as_text(entry):.80}')
    given = {name: value for name, value in entry.items() if value is not None}
    # Arguments under a key that is not read would make every call of that tool match.
    if unknown := given.keys() - {"name", *_ARGUMENTS, *_IGNORED}:
        word = min(unknown)
        raise Unavailable(f'a call in expected "{key}" has "{word}"; {suggest(word, _ARGUMENTS)}')
    arguments: dict[str, Any] = {}
    for name in _ARGUMENTS:
        try:
            arguments |= {**json_in(given.get(name, {}))}
        except (TypeError, ValueError):
            raise Unavailable(
                f'in expected "{key}", the arguments of {entry["name"]} must be a mapping; '
                f"found {as_text(given[name]):.80}"
            ) from None
    return _ExpectedCall(entry["name"], arguments)


def _pair_freely(fits: list[list[bool]]) -> dict[int, int]:
    """As many expected calls as can be, each with a call of its own (Kuhn's algorithm).

    Taking the first call that fits could use up the only one that fits a stricter entry.
    """
    taken_by: dict[int, int] = {}

    def place(expected: int, tried: set[int]) -> bool:
        fitting = [call for call, fit in enumerate(fits[expected]) if fit]
        for call in sorted(fitting, key=lambda call: call in taken_by):
            if call not in tried:
                tried.add(call)
                if call not in taken_by or place(taken_by[call], tried):
                    taken_by[call] = expected
                    return True
        return False

    for expected in range(len(fits)):
        place(expected, set())
    return {expected: call for call, expected in taken_by.items()}


def _pair_in_order(fits: list[list[bool]]) -> dict[int, int]:
    """The same, keeping the order of both lists: their longest common subsequence."""
    # best[n] pairs the expected calls seen so far with the first n calls.
    best: list[dict[int, int]] = [{}] * (len(fits[0]) + 1 if fits else 1)
    for expected, row in enumerate(fits):
        before = best
        best = [{}]
        for call, fit in enumerate(row):
            choices = [before[call + 1], best[call]]
            if fit:
                choices.append(before[call] | {expected: call})
            best.append(max(choices, key=len))
    return best[-1]
