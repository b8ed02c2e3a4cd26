"""Checks on the tools that an agent called: in the whole conversation, or turn by turn."""

from __future__ import annotations

import collections
import datetime
import difflib
import inspect
import os
import re
import uuid
from collections.abc import Mapping, Sequence, Set
from typing import Any

from oloproof.evaluators.base import flag
from oloproof.evaluators.flow import ConversationCheck, not_found, require_whole, turns_of
from oloproof.evaluators.matching import expected_value, opted_out, same
from oloproof.messages.unread_calls import is_call_in_answer
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.codec import digest
from oloproof.model.conversation import UNSEEN_CALLS, as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import some, suggest

Call = dict[str, Any]

# These define equality, and yet no JSON value is equal to one.
_NEVER_JSON = (bytes, range, Set, re.Pattern, os.PathLike, uuid.UUID, datetime.date, datetime.time)


def calls_of(subject: Subject) -> list[Call]:
    """The tool calls in the evaluator's scope, in order."""
    turns = turns_of(subject)
    calls = [call for turn in turns for call in turn.tool_calls]
    names = {call["name"] for call in calls}
    for turn in turns:
        if reason := turn.extra.get(UNSEEN_CALLS):
            raise Unavailable(f"tool calls are unseen in turn {turn.index}: {reason}")
        if not turn.tool_calls and is_call_in_answer(turn.answer, names):
            raise Unavailable(
                f'the answer in turn {turn.index} holds a call; list it under "tool_calls"'
            )
        # Calls under a misspelt key would make "never called" true of everything.
        keys = [key.casefold() for key in turn.extra]
        near = difflib.get_close_matches("tool_calls", keys, 1, 0.85)
        if near and not turn.tool_calls:
            raise Unavailable(f'the reply has "{near[0]}"; did you mean "tool_calls"?')
    return calls


def _opening_calls(subject: Subject) -> list[Call]:
    """The calls that the assistant made by itself before the first turn, which answers for them."""
    history = subject.conversation.history if subject.conversation else ()
    if not any("tool_calls" in message for message in history):
        return []
    if subject.turn is not None and subject.turn.index > 1:
        return []
    from oloproof.messages import history_in

    opening = history[len(history_in(subject.input)) :]
    if any(message["role"] == "user" for message in opening):
        return []  # A log has this from an earlier conversation.
    return [call for message in opening for call in message.get("tool_calls", ())]


def is_call(call: Call, name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether it is a call of that tool, with at least those arguments."""
    return call["name"] == name and (not arguments or _matches(call["arguments"], arguments))


def _matches(found: Any, wanted: Any) -> bool:
    """Mappings match on the wanted keys alone, and a callable is a test of the value."""
    if callable(wanted):
        return bool(wanted(found))
    if isinstance(wanted, Mapping):
        return isinstance(found, Mapping) and all(
            key in found and _matches(found[key], value) for key, value in wanted.items()
        )
    return same(found, wanted)


def _equals_no_json(value: object) -> bool:
    """Other objects may define an equality of their own, as `pytest.approx` does."""
    equals_only_itself = type(value).__eq__ is object.__eq__ or inspect.isroutine(value)
    return equals_only_itself or isinstance(value, _NEVER_JSON)


def _check_matchable(owner: str, wanted: Any, path: str, *, in_list: bool = False) -> None:
    """Refuse an argument that no call could have, since "not called" would always be true."""
    if wanted is None or (callable(wanted) and not in_list):
        return
    if isinstance(wanted, Mapping):
        for key, value in wanted.items():
            _check_matchable(owner, value, f"{path}.{key}" if path else key, in_list=in_list)
    elif isinstance(wanted, list | tuple):
        for position, value in enumerate(wanted):
            _check_matchable(owner, value, f"{path}[{position}]", in_list=True)
    elif _equals_no_json(wanted):
        raise SetupError(
            f'{owner}: the argument "{path}" is of type {type(wanted).__name__}, which no call '
            "could match; give JSON data, or a function that tests the whole argument"
        )


def check_spelling(subject: Subject, name: str, arguments: Mapping[str, Any]) -> None:
    """Refuse a name that could match no call, since "not called" would then always be true."""
    turns = subject.conversation.turns if subject.conversation else turns_of(subject)
    calls = [call for turn in turns for call in turn.tool_calls]
    given = [call["arguments"] for call in calls if call["name"] == name]
    if given:
        _check_keys(name, arguments, given, "")
        return
    for call in calls:
        if _letters(call["name"]) == _letters(name):
            raise Unavailable(f'no tool is called "{name}"; did you mean "{call["name"]}"?')


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _check_keys(tool: str, wanted: Mapping[str, Any], given: list[Any], path: str) -> None:
    mappings = [one for one in given if isinstance(one, Mapping)]
    for key, value in wanted.items():
        values = [one[key] for one in mappings if key in one]
        if mappings and not values:
            hint = suggest(str(key), {known for one in mappings for known in one})
            raise Unavailable(f'no call of {tool} has the argument "{path}{key}"; {hint}')
        if isinstance(value, Mapping):
            _check_keys(tool, value, values, f"{path}{key}.")


def show_call(call: Mapping[str, Any]) -> str:
    return f"{call['name']}({as_text(call['arguments']):.200})"


class _CallSearch(ConversationCheck):
    _wanted: bool

    def __init__(
        self,
        *,
        name: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        expected_name: str | None = None,
        expected_arguments: str | Mapping[str, str] | None = None,
        criterion: str | None = None,
        scope: str = "case",
    ) -> None:
        if (name is None) == (expected_name is None) or "" in (name, expected_name):
            raise SetupError(f"{type(self).__name__}: give either name or expected_name")
        super().__init__(criterion=criterion or self.type_name, scope=scope)
        self.name = name
        self.arguments = dict(arguments or {})
        _check_matchable(f'{type(self).__name__} "{self.criterion}"', self.arguments, "")
        self.expected_name = expected_name
        self.expected_arguments = expected_arguments

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if (self.expected_name or self.expected_arguments) and opted_out(subject):
            return NOT_APPLICABLE
        name = expected_value(subject, self.expected_name) if self.expected_name else self.name
        if not isinstance(name, str):
            raise Unavailable(f'expected "{self.expected_name}" is {name!r:.80}, not a tool name')
        arguments = self.arguments | self._from_expected(subject)
        calls = calls_of(subject)
        if not self._wanted:
            calls = [*_opening_calls(subject), *calls]
        named = [call for call in calls if call["name"] == name]
        found = [call for call in named if is_call(call, name, arguments)]
        if found:
            return Verdict(self._wanted, rationale=f"called {show_call(found[0])}")
        check_spelling(subject, name, arguments)
        if named:
            rationale = f"only called {some(map(show_call, named), 3)}"
        else:
            others = some(dict.fromkeys(call["name"] for call in calls)) or "no tool"
            rationale = f"{name} was not called; called {others}"
        if self._wanted:
            return not_found(subject, False, rationale)
        require_whole(subject)
        for call in named:
            if not isinstance(call["arguments"], Mapping):
                raise Unavailable(f"the arguments of {show_call(call)} cannot be read")
        return Verdict(True, rationale=rationale)

    def _from_expected(self, subject: Subject) -> dict[str, Any]:
        source = self.expected_arguments or {}
        if not isinstance(source, str):
            return {argument: expected_value(subject, key) for argument, key in source.items()}
        if not isinstance(arguments := expected_value(subject, source), dict):
            raise Unavailable(
                f'expected "{source}" is {arguments!r:.80}, not an object of arguments'
            )
        return arguments


class ToolCalled(_CallSearch):
    """Passes when the tool was called, with at least the given arguments.

    `expected_name` is the key of `expected` that names the tool. `expected_arguments` is the key
    that holds its arguments, or maps each argument to a key.
    """

    type_name = "tool_called"
    _wanted = True


class ToolNotCalled(_CallSearch):
    """Passes when there was no call that `ToolCalled` would accept."""

    type_name = "tool_not_called"
    _wanted = False


class ToolOrder(ConversationCheck):
    """Passes when no tool in `order` is called before the one listed ahead of it.

    With `require_all`, each of them must also have been called.
    """

    type_name = "tool_order"

    def __init__(
        self,
        *,
        order: Sequence[str],
        require_all: bool = False,
        criterion: str = "tool_order",
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        # A set has another order in each process.
        is_unordered = isinstance(order, str | set | frozenset)
        names = [] if is_unordered else list(order)
        if len({name for name in names if isinstance(name, str)}) < max(len(names), 2):
            raise SetupError(
                f'ToolOrder "{criterion}": order lists two or more different tools, by name'
            )
        self.order = names
        self.require_all = flag(self, "require_all", require_all)

    def evaluate(self, subject: Subject) -> Verdict:
        reached = 0
        for call in calls_of(subject):
            if call["name"] in self.order[reached + 1 :]:
                return Verdict(
                    False, rationale=f"{show_call(call)} came before {self.order[reached]}"
                )
            if call["name"] in self.order[reached : reached + 1]:
                reached += 1
        for name in self.order:
            check_spelling(subject, name, {})
        require_whole(subject)
        if self.require_all and reached < len(self.order):
            return Verdict(False, rationale=f"{self.order[reached]} was not called")
        return Verdict(True)


class NoToolLoop(ConversationCheck):
    """Passes when no tool is called with the same arguments more than `max_repeats` times."""

    type_name = "no_tool_loop"

    def __init__(
        self, *, max_repeats: int = 2, criterion: str = "no_tool_loop", scope: str = "case"
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        if type(max_repeats) is not int or max_repeats < 1:
            raise SetupError(f'NoToolLoop "{criterion}": max_repeats must be 1 or more')
        self.max_repeats = max_repeats

    def evaluate(self, subject: Subject) -> Verdict:
        seen: collections.Counter[str] = collections.Counter()
        for call in calls_of(subject):
            key = digest([call["name"], call["arguments"]])
            seen[key] += 1
            if seen[key] > self.max_repeats:
                return Verdict(False, rationale=f"{show_call(call)} was called {seen[key]} times")
        require_whole(subject)
        return Verdict(True)
