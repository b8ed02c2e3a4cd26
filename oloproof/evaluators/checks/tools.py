"""Checks on the tools that an agent called: in the whole conversation, or turn by turn.

A call that was seen settles a check. That none was seen settles it only where the calls are known
to be all there, and the check's names are spelt as the assistant spells them.
"""

from __future__ import annotations

import collections
import datetime
import inspect
import os
import re
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from oloproof.evaluators.apply import CUT_OFF, Asserted
from oloproof.evaluators.base import Evaluator, flag
from oloproof.evaluators.checks.conversation import (
    ConversationCheck,
    is_cut_off,
    opening_of,
    turns_of,
)
from oloproof.evaluators.checks.matching import expected_value, listed_under, opted_out, same
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.codec import digest
from oloproof.model.conversation import CALL_STATUSES, ToolCall, as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.spec import UNREPORTED
from oloproof.model.words import some, suggest

Status = str | Sequence[str] | None
"""The calls that a check counts: one status, several, `any`, or None for the check's default."""

# These define equality, and yet no JSON value is equal to one.
_NEVER_JSON = (bytes, range, Set, re.Pattern, os.PathLike, uuid.UUID, datetime.date, datetime.time)


class Calls:
    """The calls in an evaluator's scope, and how far the lack of one can be believed."""

    def __init__(self, subject: Subject, *, with_opening: bool = True) -> None:
        self._subject = subject
        turns = turns_of(subject)
        for turn in turns:
            if turn.unseen_calls:
                raise Unavailable(
                    f"tool calls are unseen in turn {turn.index}: {turn.unseen_calls}"
                )
        self.made = [call for turn in turns for call in turn.calls]
        # The first turn answers for the calls of an opening message.
        if with_opening and (subject.turn is None or subject.turn.index == 1):
            opening = [call for one in opening_of(subject) for call in one.get("tool_calls", ())]
            self.made[:0] = map(ToolCall.from_data, opening)
        conversation = subject.conversation
        whole = conversation.turns if conversation else turns
        self._tools = conversation.tools if conversation else None
        self._arguments: dict[str, list[Any]] = collections.defaultdict(list)
        for call in (call for turn in whole for call in turn.calls):
            self._arguments[call.name].append(call.arguments)
        self._reported = bool(self.made or self._arguments) or any(t.calls_reported for t in whole)

    def check_spelling(
        self, name: str, arguments: Mapping[str, Any], *, may_be_absent: bool = False
    ) -> None:
        """Refuse a name that could match no call, since "not called" would then always be true."""
        if name in self._arguments:
            schema = (self._tools or {}).get(name)
            _check_keys(name, arguments, self._arguments[name], schema, "")
        elif self._tools is None:
            for called in self._arguments:
                if _letters(called) == _letters(name):
                    raise Unavailable(f'no tool is called "{name}"; did you mean "{called}"?')
        elif name not in self._tools and not may_be_absent:
            raise Unavailable(f'the assistant has no tool "{name}"; {suggest(name, self._tools)}')

    def doubt(self, names: Collection[str] = ()) -> str | None:
        """Why a call that was not found, of any tool or of one of `names`, may have been made."""
        if is_cut_off(self._subject):
            return CUT_OFF
        if not self._reported:
            return UNREPORTED
        others = [called for called in self._arguments if called not in names]
        for name in names:
            if name not in self._arguments and name not in (self._tools or ()):
                for called in others:
                    if _is_one_edit_from(_letters(name), _letters(called)):
                        return (
                            f'"{name}" is not known as a tool; did you mean "{called}"? If both '
                            "exist, list the tools in the session's describe_assistant()"
                        )
        return None

    def require_all_seen(self, names: Collection[str] = ()) -> None:
        """Refuse to say that a call was never made, unless it would have been seen."""
        if doubt := self.doubt(names):
            raise Unavailable(doubt)

    def not_found(self, value: bool | float, rationale: str, names: Collection[str]) -> Verdict:
        """The verdict where a wanted call was not found. In doubt, it cannot help a ceiling."""
        if doubt := self.doubt(names):
            return Asserted(value, rationale=f"{rationale}; {doubt}", metadata={"unseen": True})
        return Verdict(value, rationale=rationale)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _is_one_edit_from(one: str, other: str) -> bool:
    """Whether at most one letter was added, dropped, replaced or swapped with its neighbour."""
    alike = 0
    while alike < len(one) and one[alike] == other[alike : alike + 1]:
        alike += 1
    one = one[alike:]
    other = other[alike:]
    is_swap = one[:2] == other[1::-1] and one[2:] == other[2:]
    return one[1:] in (other, other[1:]) or one == other[1:] or is_swap


def _check_keys(
    tool: str, wanted: Mapping[str, Any], given: list[Any], schema: Any, path: str
) -> None:
    """Refuse an argument that neither a call of the tool nor its schema has."""
    mappings = [one for one in given if isinstance(one, Mapping)]
    declared = (schema.get("properties") if isinstance(schema, Mapping) else None) or {}
    for key, value in wanted.items():
        values = [one[key] for one in mappings if key in one]
        if mappings and not values and key not in declared:
            hint = suggest(str(key), {known for one in (*mappings, declared) for known in one})
            raise Unavailable(f'no call of {tool} has the argument "{path}{key}"; {hint}')
        if isinstance(value, Mapping):
            _check_keys(tool, value, values, declared.get(key), f"{path}{key}.")


def read_status(check: Evaluator, status: Status, default: str) -> tuple[str, ...]:
    """The statuses that a check's `status` argument stands for."""
    given = default if status is None else status
    if given == "any":
        return CALL_STATUSES
    listed = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not listed or not all(one in CALL_STATUSES for one in listed):
        raise SetupError(
            f'{type(check).__name__} "{check.criterion}": status is "any", or one or a list of '
            f"{', '.join(CALL_STATUSES)}; found {status!r:.80}"
        )
    return tuple(map(str, listed))


def show_call(call: ToolCall) -> str:
    outcome = "" if call.status == "ok" else f" [{call.status}]"
    return f"{call.name}({as_text(call.arguments):.200}){outcome}"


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


class _CallSearch(ConversationCheck):
    """Looks for a call of one tool, with at least some arguments.

    Where the assistant is known not to have the tool, the value is missing, since a rename would
    switch the check off. `may_be_absent` says that the lack is meant.
    """

    _default_status: str

    def __init__(
        self,
        *,
        name: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        expected_name: str | None = None,
        expected_arguments: str | Mapping[str, str] | None = None,
        status: Status = None,
        may_be_absent: bool = False,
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
        self.statuses = read_status(self, status, self._default_status)
        self.may_be_absent = flag(self, "may_be_absent", may_be_absent)

    def tools_named(self, expected: Any) -> Iterable[str]:
        names = listed_under(expected, self.expected_name) if self.expected_name else [self.name]
        return [name for name in names if isinstance(name, str)]

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if (self.expected_name or self.expected_arguments) and opted_out(subject):
            return NOT_APPLICABLE
        name = expected_value(subject, self.expected_name) if self.expected_name else self.name
        if not isinstance(name, str) or not name:
            raise Unavailable(f'expected "{self.expected_name}" is {name!r:.80}, not a tool name')
        return self._verdict(subject, name, self.arguments | self._from_expected(subject))

    def _verdict(self, subject: Subject, name: str, arguments: Mapping[str, Any]) -> Verdict:
        raise NotImplementedError

    def _search(self, calls: Calls, name: str, arguments: Mapping[str, Any]) -> tuple[bool, str]:
        """Whether there is such a call, and what was called, in words."""
        named = [call for call in calls.made if call.name == name]
        for call in named:
            if call.status in self.statuses and (
                not arguments or _matches(call.arguments, arguments)
            ):
                return True, f"called {show_call(call)}"
        if named:
            return False, f"only called {some(map(show_call, named), 3)}"
        others = some(dict.fromkeys(call.name for call in calls.made)) or "no tool"
        return False, f"{name} was not called; called {others}"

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
    """Passes when a call of the tool worked, with at least the given arguments.

    `expected_name` is the key of `expected` that names the tool. `expected_arguments` is the key
    that holds its arguments, or maps each argument to a key. `status` counts other calls than the
    `ok` ones.
    """

    type_name = "tool_called"
    _default_status = "ok"

    def _verdict(self, subject: Subject, name: str, arguments: Mapping[str, Any]) -> Verdict:
        calls = Calls(subject, with_opening=False)
        found, rationale = self._search(calls, name, arguments)
        if found:
            return Verdict(True, rationale=rationale)
        calls.check_spelling(name, arguments, may_be_absent=self.may_be_absent)
        return calls.not_found(False, rationale, [name])


class ToolNotCalled(_CallSearch):
    """Passes when the assistant made no attempt at such a call, whatever would have come of it.

    It takes the arguments of `ToolCalled`.
    """

    type_name = "tool_not_called"
    _default_status = "any"

    def _verdict(self, subject: Subject, name: str, arguments: Mapping[str, Any]) -> Verdict:
        calls = Calls(subject)
        found, rationale = self._search(calls, name, arguments)
        if found:
            return Verdict(False, rationale=rationale)
        calls.check_spelling(name, arguments, may_be_absent=self.may_be_absent)
        calls.require_all_seen([name])
        for call in calls.made:
            counts = call.name == name and call.status in self.statuses
            if counts and not isinstance(call.arguments, Mapping):
                raise Unavailable(f"the arguments of {show_call(call)} cannot be read")
        return Verdict(True, rationale=rationale)


class ToolOrder(ConversationCheck):
    """Passes when no tool in `order` is tried before a call of the one ahead of it has worked.

    With `require_all`, a call of each of them must also have worked.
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

    def tools_named(self, expected: Any) -> Iterable[str]:
        return self.order

    def evaluate(self, subject: Subject) -> Verdict:
        calls = Calls(subject)
        places = {name: place for place, name in enumerate(self.order)}
        reached = 0
        for call in calls.made:
            place = places.get(call.name, -1)
            if place > reached:
                early = f"{show_call(call)} came before any {self.order[reached]} had worked"
                return Verdict(False, rationale=early)
            if place == reached and call.status == "ok":
                reached += 1
        for name in self.order:
            calls.check_spelling(name, {})
        if self.require_all and reached < len(self.order):
            return calls.not_found(False, f"no call of {self.order[reached]} worked", places)
        calls.require_all_seen(places)
        return Verdict(True)


class NoToolLoop(ConversationCheck):
    """Passes when no tool is tried with the same arguments more than `max_repeats` times."""

    type_name = "no_tool_loop"

    def __init__(
        self, *, max_repeats: int = 2, criterion: str = "no_tool_loop", scope: str = "case"
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        if type(max_repeats) is not int or max_repeats < 1:
            raise SetupError(f'NoToolLoop "{criterion}": max_repeats must be 1 or more')
        self.max_repeats = max_repeats

    def evaluate(self, subject: Subject) -> Verdict:
        calls = Calls(subject)
        seen: collections.Counter[str] = collections.Counter()
        uses = collections.Counter(call.name for call in calls.made)
        for call in (call for call in calls.made if uses[call.name] > self.max_repeats):
            key = digest([call.name, call.arguments])
            seen[key] += 1
            if seen[key] > self.max_repeats:
                return Verdict(False, rationale=f"{show_call(call)} was called {seen[key]} times")
        calls.require_all_seen()
        return Verdict(True)


class NoToolError(ConversationCheck):
    """Passes when no call ended in an error or returned one. To be denied or wait is none."""

    type_name = "no_tool_error"

    def __init__(self, *, criterion: str = "no_tool_error", scope: str = "case") -> None:
        super().__init__(criterion=criterion, scope=scope)

    def evaluate(self, subject: Subject) -> Verdict:
        calls = Calls(subject)
        for call in calls.made:
            if call.went_wrong:
                cause = call.error or (call.result if call.has_result else None)
                why = f": {as_text(cause):.200}" if cause else ""
                return Verdict(False, rationale=show_call(call) + why)
        calls.require_all_seen()
        return Verdict(True)
