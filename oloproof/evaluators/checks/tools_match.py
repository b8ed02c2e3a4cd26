"""`ToolsMatch`: the calls that an agent made, against the list that its row expects."""

from __future__ import annotations

import bisect
import collections
import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.evaluators.base import flag
from oloproof.evaluators.checks.conversation import ConversationCheck
from oloproof.evaluators.checks.matching import expected_value, json_in, listed_under, opted_out
from oloproof.evaluators.checks.tools import Calls, Status, read_status, show_call
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import ToolCall, as_text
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
        return show_call(ToolCall(self.name, self.arguments)) if self.arguments else self.name


class ToolsMatch(ConversationCheck):
    """Passes when each call that the row lists was made, with at least the listed arguments.

    `order` is `any`, `in_order` (other calls may come between) or `exact` (no other call). With
    `partial` the value is a score from 0 to 1, the share of the calls that match. Only the calls
    that worked count, unless `status` says otherwise.
    """

    type_name = "tools_match"

    def __init__(
        self,
        *,
        expected_field: str = "tools",
        order: str = "any",
        partial: bool = False,
        status: Status = None,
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
        self.statuses = read_status(self, status, "ok")
        # An empty list forbids every call, and then every attempt counts, as for ToolNotCalled.
        self._forbidden = read_status(self, status, "any")
        if partial:
            self.score_range = (0, 1)

    def tools_named(self, expected: Any) -> Iterable[str]:
        key = self.expected_field
        names: list[str] = []
        for listed in listed_under(expected, key):
            with contextlib.suppress(Unavailable):  # The row's verdict will say what is wrong.
                names += [_read_expected(entry, key).name for entry in _as_list(listed, key)]
        return names

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if opted_out(subject):
            return NOT_APPLICABLE
        wanted = [_read_expected(entry, self.expected_field) for entry in self._listed(subject)]
        calls = Calls(subject, with_opening=not wanted)
        statuses = self.statuses if wanted else self._forbidden
        counted = [call for call in calls.made if call.status in statuses]
        fits = _fitting_calls(wanted, counted)
        paired = _pair_freely(fits)
        absent = [one for position, one in enumerate(wanted) if position not in paired]
        for one in {(one.name, _shape(one.arguments)): one for one in absent}.values():
            calls.check_spelling(one.name, one.arguments)
        problems = [f"{one} was not called" for one in absent]
        if self.order != "any" and not absent and (late := _first_out_of_order(fits)) is not None:
            problems.append(f"{wanted[late]} was out of order")
        lacks_a_call = bool(problems)
        out_of = len(wanted)
        if self.order == "exact" or not wanted:
            out_of = max(len(wanted), len(counted))
            taken = set(paired.values())
            others = [call for position, call in enumerate(counted) if position not in taken]
            if others and not problems:
                problems.append(f"{some(map(show_call, others), 3)} was not expected")
            if not problems or (self.partial and wanted):
                calls.require_all_seen()
        if not problems:
            return Verdict(1.0 if self.partial else True)
        value: bool | float = False
        if self.partial:
            is_free = self.order == "any" or not lacks_a_call
            value = (len(paired) if is_free else _most_in_order(fits, len(counted))) / out_of
        rationale = f"{some(problems, 3)}; called {some(map(show_call, calls.made)) or 'no tool'}"
        if lacks_a_call:
            return calls.not_found(value, rationale, dict.fromkeys(one.name for one in wanted))
        return Verdict(value, rationale=rationale)

    def _listed(self, subject: Subject) -> list[Any]:
        key = self.expected_field
        reference = subject.reference
        # ADK lists the calls turn by turn, and a whole conversation expects them all.
        lists = listed_under(reference, key)
        if lists and key not in reference and subject.turn is None:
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


_Shape = tuple[tuple[str, Any], ...]
"""The keys of some expected arguments, each with the shape under it, or None for a value."""
_Fits = Sequence[list[int]]
"""For each expected call, the positions of the calls that fit it. Equal entries share one list."""


def _fitting_calls(wanted: Sequence[_ExpectedCall], calls: Sequence[ToolCall]) -> _Fits:
    """Calls are looked up by their values at the expected keys, so no two lists are crossed."""
    by_name = collections.defaultdict(list)
    for position, call in enumerate(calls):
        by_name[call.name].append(position)
    indexes: dict[tuple[str, _Shape], dict[Hashable, list[int]]] = {}
    fits = []
    for one in wanted:
        shape = _shape(one.arguments)
        if (one.name, shape) not in indexes:
            index = indexes[one.name, shape] = collections.defaultdict(list)
            for position in by_name[one.name]:
                index[_values_at(shape, calls[position].arguments) if shape else ()].append(
                    position
                )
        fits.append(indexes[one.name, shape][_values_at(shape, one.arguments)])
    return fits


def _shape(arguments: Mapping[str, Any]) -> _Shape:
    inner = {key: _shape(one) for key, one in arguments.items() if isinstance(one, Mapping)}
    return tuple((key, inner.get(key)) for key in sorted(arguments))


def _values_at(shape: _Shape | None, value: Any) -> Hashable:
    """A key that is equal for two values when they agree on everything in the shape."""
    if shape is None:
        return _frozen(value)
    if not isinstance(value, Mapping) or any(key not in value for key, _ in shape):
        return None
    return tuple(_values_at(inner, value[key]) for key, inner in shape)


def _frozen(value: Any) -> Hashable:
    if type(value) is str:  # Most values are, and the test for a mapping is slow.
        return False, value
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("list", *map(_frozen, value))
    return isinstance(value, bool), value  # In JSON, true is not 1.


def _pair_freely(fits: _Fits) -> dict[int, int]:
    """Give as many expected calls as possible a call of their own, in any order.

    Taking the first call that fits could use up the only one that fits a stricter entry. So an
    entry that finds none free searches for a chain of entries that can each move to another call.
    """
    call_of: dict[int, int] = {}
    taken_by: dict[int, int] = {}
    untried: dict[int, Iterator[int]] = {id(fitting): iter(fitting) for fitting in fits}
    hopeless: set[int] = set()
    for start in sorted(range(len(fits)), key=lambda entry: len(fits[entry])):
        displaced_by: dict[int, int | None] = {start: None}
        searched = {id(fits[start])}
        queue = [] if searched <= hopeless else [start]
        for entry in queue:
            free = next((call for call in untried[id(fits[entry])] if call not in taken_by), None)
            if free is not None:
                moving: int | None = entry
                while moving is not None and free is not None:
                    taken_by[free] = moving
                    call_of[moving], free = free, call_of.get(moving)
                    moving = displaced_by[moving]
                break
            for holder in map(taken_by.__getitem__, fits[entry]):
                if id(fits[holder]) not in searched and id(fits[holder]) not in hopeless:
                    searched.add(id(fits[holder]))
                    displaced_by[holder] = entry
                    queue.append(holder)
        else:
            hopeless |= searched
    return call_of


def _first_out_of_order(fits: _Fits) -> int | None:
    """The first expected call that was not made after all those listed ahead of it."""
    last = -1
    for entry, fitting in enumerate(fits):
        after = bisect.bisect_right(fitting, last)
        if after == len(fitting):
            return entry
        last = fitting[after]
    return None


def _most_in_order(fits: _Fits, calls: int) -> int:
    """The length of the two lists' longest common subsequence.

    This is the bit-vector method: one row of the usual table is one integer, which has a zero bit
    at each call where the subsequence grows.
    """
    everything = (1 << calls) - 1
    masks: dict[int, int] = {}
    row = everything
    for fitting in fits:
        if id(fitting) not in masks:
            masks[id(fitting)] = sum(1 << position for position in fitting)
        matched = row & masks[id(fitting)]
        row = ((row + matched) | (row - matched)) & everything
    return calls - row.bit_count()
