"""Checks on the tools that an agent called: in the whole conversation, or turn by turn.

A call that was seen settles a check. That none was seen settles it only where the calls are known
to be all there, and the check's names are spelt as the assistant spells them.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import datetime
import functools
import inspect
import itertools
import os
import re
import uuid
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, ClassVar

from oloproof.evaluators.base import CUT_OFF, Asserted
from oloproof.evaluators.checks.base import (
    BY_TYPE,
    Check,
    ConversationCheck,
    declared,
    is_cut_off,
    opening_calls,
    require_calls_seen,
    turns_of,
)
from oloproof.evaluators.checks.matching import (
    expected_value,
    json_in,
    listed_under,
    opted_out,
    same,
)
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.codec import digest
from oloproof.model.conversation import CALL_STATUSES, ToolCall, as_text
from oloproof.model.errors import Unavailable
from oloproof.model.spec import UNREPORTED
from oloproof.model.words import some, suggest

Status = str | Sequence[str] | None
"""The calls that a check counts: one status, several, `any`, or None for the check's default."""

# These define equality, and yet no JSON value is equal to one.
_NEVER_JSON = (bytes, range, Set, re.Pattern, os.PathLike, uuid.UUID, datetime.date, datetime.time)
_ORDERS = ("any", "in_order", "exact")
# The keys of an expected call's arguments: ours and OpenAI's, then Ragas's and ADK's, Anthropic's,
# and DeepEval's two spellings.
_ARGUMENTS = ("arguments", "args", "input", "input_parameters", "inputParameters")
_IGNORED = ("id", "type", "result", "output", "description", "reasoning")


class Calls:
    """The calls in an evaluator's scope, and how far the lack of one can be believed."""

    def __init__(self, subject: Subject, *, with_opening: bool = True) -> None:
        self._subject = subject
        turns = turns_of(subject)
        require_calls_seen(turns)
        self.made = [call for turn in turns for call in turn.calls]
        # The calls of an opening message count with the first turn.
        if with_opening and (subject.turn is None or subject.turn.index == 1):
            self.made[:0] = opening_calls(subject)
        self._whole = subject.conversation.turns if subject.conversation else turns
        self._tools = subject.conversation.tools if subject.conversation else None

    @functools.cached_property
    def _arguments(self) -> dict[str, list[Any]]:
        """The arguments of each tool's calls in the whole conversation, whatever the scope."""
        found = collections.defaultdict(list)
        for call in (call for turn in self._whole for call in turn.calls):
            found[call.name].append(call.arguments)
        return found

    @functools.cached_property
    def _by_letters(self) -> dict[str, str]:
        return {_letters(name): name for name in self._arguments}

    def check_spelling(
        self, name: str, arguments: Mapping[str, Any], *, may_be_absent: bool = False
    ) -> None:
        """Refuse a name that could match no call, since "not called" would then always be true."""
        if name in self._arguments:
            schema = (self._tools or {}).get(name)
            _check_keys(name, arguments, self._arguments[name], schema, "")
        elif self._tools is None:
            if called := self._by_letters.get(_letters(name)):
                raise Unavailable(f'no tool is called "{name}"; did you mean "{called}"?')
        elif name not in self._tools and not may_be_absent:
            raise Unavailable(f'the assistant has no tool "{name}"; {suggest(name, self._tools)}')

    def doubt(self, names: Collection[str] = ()) -> str | None:
        """Why a call that was not found, of any tool or of one of `names`, may have been made."""
        if is_cut_off(self._subject):
            return CUT_OFF
        if not (self.made or any(turn.calls_reported or turn.calls for turn in self._whole)):
            return UNREPORTED
        known = self._tools or ()
        unknown = [name for name in names if name not in self._arguments and name not in known]
        if not unknown:
            return None
        others = [called for called in self._arguments if called not in names]
        nearby = {typo: called for called in others for typo in _typos(called)}
        for name in unknown:
            if called := next(filter(None, map(nearby.get, _typos(name))), None):
                return (
                    f'"{name}" is not known as a tool; did you mean "{called}"? If both exist, '
                    "list the tools in the session's describe_assistant()"
                )
        return None

    def require_all_seen(self, names: Collection[str] = ()) -> None:
        """Refuse to say that a call was never made, unless it would have been seen."""
        if doubt := self.doubt(names):
            raise Unavailable(doubt)

    def not_found(self, value: bool | float, rationale: str, names: Collection[str]) -> Verdict:
        """The verdict where a wanted call was not found. In doubt, it helps no `max` rule."""
        if doubt := self.doubt(names):
            return Asserted(value, rationale=f"{rationale}; {doubt}", metadata={"unseen": True})
        return Verdict(value, rationale=rationale)


@functools.lru_cache(maxsize=1024)
def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@functools.lru_cache(maxsize=1024)
def _typos(name: str) -> tuple[str, ...]:
    """Patterns of which two names share one if a letter was added, dropped, replaced or swapped."""
    word = _letters(name)
    patterns = []
    for at in range(len(word) + 1):
        before = word[:at]
        patterns.append(f"{before}?{word[at:]}")
        patterns.append(f"{before}?{word[at + 1 :]}")
        patterns.append(f"{before}{sorted(word[at : at + 2])}{word[at + 2 :]}")
    return tuple(patterns)


def _check_keys(
    tool: str, wanted: Mapping[str, Any], given: list[Any], schema: Any, path: str
) -> None:
    """Refuse an argument that neither a call of the tool nor its schema has."""
    mappings = [one for one in given if isinstance(one, Mapping)]
    in_schema = (schema.get("properties") if isinstance(schema, Mapping) else None) or {}
    for key, value in wanted.items():
        values = [one[key] for one in mappings if key in one]
        if mappings and not values and key not in in_schema:
            hint = suggest(str(key), {known for one in (*mappings, in_schema) for known in one})
            raise Unavailable(f'no call of {tool} has the argument "{path}{key}"; {hint}')
        if isinstance(value, Mapping):
            _check_keys(tool, value, values, in_schema.get(key), f"{path}{key}.")


def _statuses(check: Check, status: Status, default: str) -> Collection[str]:
    """The statuses that a check's `status` argument stands for."""
    given = default if status is None else status
    if given == "any":
        return CALL_STATUSES
    listed = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    is_known = listed and all(one in CALL_STATUSES for one in listed)
    check._require("status", f'"any", or one or a list of {", ".join(CALL_STATUSES)}', is_known)
    return tuple(map(str, listed))


def _show_call(call: ToolCall) -> str:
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


def _check_matchable(owner: Check, wanted: Any, path: str, *, in_list: bool = False) -> None:
    """Refuse an argument that no call could have, since "not called" would always be true."""
    if wanted is None or (callable(wanted) and not in_list):
        return
    # Other objects may define an equality of their own, as `pytest.approx` does.
    kind: Any = type(wanted)
    equals_only_itself = kind.__eq__ is object.__eq__ or inspect.isroutine(wanted)
    if isinstance(wanted, Mapping):
        for key, value in wanted.items():
            _check_matchable(owner, value, f"{path}.{key}" if path else key, in_list=in_list)
    elif isinstance(wanted, list | tuple):
        for position, value in enumerate(wanted):
            _check_matchable(owner, value, f"{path}[{position}]", in_list=True)
    elif equals_only_itself or isinstance(wanted, _NEVER_JSON):
        owner._refuse(
            f'the argument "{path}" is of type {kind.__name__}, which no call could '
            "match; give JSON data, or a function that tests the whole argument"
        )


@declared
class _CallSearch(ConversationCheck):
    """Looks for a call of one tool, with at least some arguments.

    Where the assistant is known not to have the tool, the value is missing, since a rename would
    switch the check off. `may_be_absent` says that the lack is meant.
    """

    _wants_the_call: ClassVar[bool]
    name: str | None = None
    arguments: Mapping[str, Any] | None = None
    expected_name: str | None = None
    expected_arguments: str | Mapping[str, str] | None = None
    status: Status = None
    may_be_absent: bool = False
    criterion: str = BY_TYPE
    scope: str = "case"

    def _set_up(self) -> None:
        names = (self.name, self.expected_name)
        if names.count(None) != 1 or "" in names:
            self._refuse("give either name or expected_name")
        self.arguments = dict(self.arguments or {})
        _check_matchable(self, self.arguments, "")
        self._counted = _statuses(self, self.status, "ok" if self._wants_the_call else "any")

    def tools_named(self, expected: Any) -> Iterable[str]:
        names = listed_under(expected, self.expected_name) if self.expected_name else [self.name]
        return [name for name in names if isinstance(name, str)]

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if (self.expected_name or self.expected_arguments) and opted_out(subject):
            return NOT_APPLICABLE
        name = expected_value(subject, self.expected_name) if self.expected_name else self.name
        if not isinstance(name, str) or not name:
            raise Unavailable(f'expected "{self.expected_name}" is {name!r:.80}, not a tool name')
        arguments = {**(self.arguments or {}), **self._from_expected(subject)}
        calls = Calls(subject, with_opening=not self._wants_the_call)
        named = [call for call in calls.made if call.name == name]
        counted = [call for call in named if call.status in self._counted]
        for call in counted:
            if not arguments or _matches(call.arguments, arguments):
                return Verdict(self._wants_the_call, rationale=f"called {_show_call(call)}")

        calls.check_spelling(name, arguments, may_be_absent=self.may_be_absent)
        if named:
            rationale = f"only called {some(map(_show_call, named), 3)}"
        else:
            others = some(dict.fromkeys(call.name for call in calls.made)) or "no tool"
            rationale = f"{name} was not called; called {others}"
        if self._wants_the_call:
            return calls.not_found(False, rationale, [name])
        calls.require_all_seen([name])
        for call in counted:
            if not isinstance(call.arguments, Mapping):
                raise Unavailable(f"the arguments of {_show_call(call)} cannot be read")
        return Verdict(True, rationale=rationale)

    def _from_expected(self, subject: Subject) -> dict[str, Any]:
        source = self.expected_arguments or {}
        if not isinstance(source, str):
            return {argument: expected_value(subject, key) for argument, key in source.items()}
        if not isinstance(found := expected_value(subject, source), dict):
            raise Unavailable(f'expected "{source}" is {found!r:.80}, not an object of arguments')
        return found


class ToolCalled(_CallSearch):
    """Passes when a call of the tool worked, with at least the given arguments.

    `expected_name` is the key of `expected` that names the tool. `expected_arguments` is the key
    that holds its arguments, or maps each argument to a key. `status` counts other calls than the
    `ok` ones.
    """

    type_name = "tool_called"
    _wants_the_call = True


class ToolNotCalled(_CallSearch):
    """Passes when the assistant made no attempt at such a call, whatever would have come of it.

    It takes the arguments of `ToolCalled`.
    """

    type_name = "tool_not_called"
    _wants_the_call = False


@declared
class ToolOrder(ConversationCheck):
    """Passes when no tool in `order` is tried before a call of the one ahead of it has worked.

    With `require_all`, a call of each of them must also have worked.
    """

    type_name = "tool_order"
    order: Sequence[str]
    require_all: bool = False
    criterion: str = "tool_order"
    scope: str = "case"

    def _set_up(self) -> None:
        # A set has another order in each process.
        is_unordered = isinstance(self.order, str | set | frozenset)
        self.order = (
            [] if is_unordered or not isinstance(self.order, Iterable) else list(self.order)
        )
        if len({name for name in self.order if isinstance(name, str)}) < max(len(self.order), 2):
            self._refuse("order lists two or more different tools, by name")

    def tools_named(self, expected: Any) -> Iterable[str]:
        return self.order

    def evaluate(self, subject: Subject) -> Verdict:
        calls = Calls(subject)
        places = {name: place for place, name in enumerate(self.order)}
        reached = 0
        for call in calls.made:
            place = places.get(call.name, -1)
            if place > reached:
                early = f"{_show_call(call)} came before any {self.order[reached]} had worked"
                return Verdict(False, rationale=early)
            if place == reached and call.status == "ok":
                reached += 1
        for name in self.order:
            calls.check_spelling(name, {})
        if self.require_all and reached < len(self.order):
            return calls.not_found(False, f"no call of {self.order[reached]} worked", places)
        calls.require_all_seen(places)
        return Verdict(True)


@declared
class NoToolLoop(ConversationCheck):
    """Passes when no tool is tried with the same arguments more than `max_repeats` times."""

    type_name = "no_tool_loop"
    max_repeats: int = 2
    criterion: str = "no_tool_loop"
    scope: str = "case"

    def _set_up(self) -> None:
        is_count = type(self.max_repeats) is int and self.max_repeats >= 1
        self._require("max_repeats", "a whole number, 1 or more", is_count)

    def evaluate(self, subject: Subject) -> Verdict:
        calls = Calls(subject)
        seen: collections.Counter[str] = collections.Counter()
        # A digest takes time, so the tools that were seldom called are passed over.
        uses = collections.Counter(call.name for call in calls.made)
        for call in (call for call in calls.made if uses[call.name] > self.max_repeats):
            key = digest([call.name, call.arguments])
            seen[key] += 1
            if seen[key] > self.max_repeats:
                return Verdict(False, rationale=f"{_show_call(call)} was called {seen[key]} times")
        calls.require_all_seen()
        return Verdict(True)


@declared
class NoToolError(ConversationCheck):
    """Passes when no call ended in an error or returned one. A denied or pending call is fine."""

    type_name = "no_tool_error"
    criterion: str = "no_tool_error"
    scope: str = "case"

    def evaluate(self, subject: Subject) -> Verdict:
        calls = Calls(subject)
        for call in calls.made:
            if call.went_wrong:
                cause = call.error or (call.result if call.has_result else None)
                why = f": {as_text(cause):.200}" if cause else ""
                return Verdict(False, rationale=_show_call(call) + why)
        calls.require_all_seen()
        return Verdict(True)


@declared
class ToolsMatch(ConversationCheck):
    """Passes when each call that the row lists was made, with at least the listed arguments.

    `order` is `any`, `in_order` (other calls may come between) or `exact` (no other call). With
    `partial` the value is a score from 0 to 1, the share of the calls that match. Only the calls
    that worked count, unless `status` says otherwise.
    """

    type_name = "tools_match"
    expected_field: str = "tools"
    order: str = "any"
    partial: bool = False
    status: Status = None
    criterion: str = "tools_match"
    scope: str = "case"

    def _set_up(self) -> None:
        self._require("order", '"any", "in_order" or "exact"', self.order in _ORDERS)
        self._counted = _statuses(self, self.status, "ok")
        # An empty list forbids every call, and then every attempt counts, as for ToolNotCalled.
        self._forbidden = _statuses(self, self.status, "any")
        if self.partial:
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
        statuses = self._counted if wanted else self._forbidden
        counted = [call for call in calls.made if call.status in statuses]
        fits = _fitting_calls(wanted, counted)
        entry_of = _pair_freely(fits)
        paired = set(entry_of.values())
        absent = [one for position, one in enumerate(wanted) if position not in paired]
        for one in {(one.name, _shape(one.arguments)): one for one in absent}.values():
            calls.check_spelling(one.name, one.arguments)
        problems = [f"{_show_expected(one)} was not called" for one in absent]
        if self.order != "any" and not absent and (late := _first_out_of_order(fits)) is not None:
            problems.append(f"{_show_expected(wanted[late])} was out of order")
        lacks_a_call = bool(problems)
        out_of = len(wanted)
        if self.order == "exact" or not wanted:
            out_of = max(len(wanted), len(counted))
            others = [call for position, call in enumerate(counted) if position not in entry_of]
            if others and not problems:
                problems.append(f"{some(map(_show_call, others), 3)} was not expected")
            if not problems or (self.partial and wanted):
                calls.require_all_seen()
        if not problems:
            return Verdict(1.0 if self.partial else True)
        value: bool | float = False
        if self.partial:
            is_free = self.order == "any" or not lacks_a_call
            value = (len(paired) if is_free else _most_in_order(fits, len(counted))) / out_of
        rationale = f"{some(problems, 3)}; called {some(map(_show_call, calls.made)) or 'no tool'}"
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


def _show_expected(call: ToolCall) -> str:
    return _show_call(call) if call.arguments else call.name


def _as_list(value: Any, key: str) -> list[Any]:
    try:
        listed = json_in(value)  # A table's cell holds it as text.
    except ValueError:
        listed = None
    if not isinstance(listed, list):
        raise Unavailable(f'expected "{key}" is {as_text(value):.80}, not a list of tool calls')
    return listed


def _read_expected(entry: Any, key: str) -> ToolCall:
    """One expected call: a name, or a mapping in any of the shapes that test sets have."""
    if isinstance(entry, str) and entry:
        return ToolCall(entry)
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
    for name in filter(given.__contains__, _ARGUMENTS):
        try:
            arguments |= {**json_in(given[name])}
        except (TypeError, ValueError):
            raise Unavailable(
                f'in expected "{key}", the arguments of {entry["name"]} must be a mapping; '
                f"found {as_text(given[name]):.80}"
            ) from None
    return ToolCall(entry["name"], arguments)


# The rest pairs the calls that a row lists with those that were made.

_Shape = tuple[tuple[str, Any], ...]
"""The keys of some expected arguments, each with the shape under it, or None for a value."""
_Fits = Sequence[list[int]]
"""For each expected call, the positions of the calls that fit it. Equal entries share one list."""


def _fitting_calls(wanted: Sequence[ToolCall], calls: Sequence[ToolCall]) -> _Fits:
    """The calls are indexed by their values at the expected keys, to keep the time linear."""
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
                values = _values_at(shape, calls[position].arguments) if shape else ()
                index[values].append(position)
        fits.append(indexes[one.name, shape][_values_at(shape, one.arguments)])
    return fits


def _shape(arguments: Mapping[str, Any]) -> _Shape:
    inner = {key: _shape(one) for key, one in arguments.items() if isinstance(one, Mapping)}
    return tuple((key, inner.get(key)) for key in sorted(arguments))


def _values_at(shape: _Shape | None, value: Any) -> Hashable:
    """A key that is equal for two values when they agree on everything in the shape."""
    if shape is None:
        return _frozen(value)
    if not isinstance(value, dict | Mapping):  # The test for a dict is much the quicker.
        return None
    return tuple([_values_at(inner, value[key]) if key in value else None for key, inner in shape])


def _frozen(value: Any) -> Hashable:
    if type(value) is str:  # Most values are, and the test for a mapping is slow.
        return False, value
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("list", *map(_frozen, value))
    return isinstance(value, bool), value  # In JSON, true is not 1.


def _pair_freely(fits: _Fits) -> dict[int, int]:
    """The entry of each call, where as many entries as possible get one (Kuhn's algorithm).

    Taking the first call that fits could use up the only one that fits a stricter entry. So an
    entry that finds none free looks for another entry that can move, and takes its call.
    """
    entry_of: dict[int, int] = {}
    # Equal entries share their progress, so that many of them cost no more than a few.
    untried = {id(fitting): iter(fitting) for fitting in fits}
    searched: set[int] = set()

    def place(entry: int) -> bool:
        fitting = fits[entry]
        if id(fitting) in searched:
            return False
        searched.add(id(fitting))
        free = (call for call in untried[id(fitting)] if call not in entry_of)
        freed = (call for call in fitting if place(entry_of[call]))
        call = next(itertools.chain(free, freed), None)
        if call is not None:
            entry_of[call] = entry
        return call is not None

    for entry in sorted(range(len(fits)), key=lambda entry: len(fits[entry])):
        if place(entry):
            searched.clear()
    return entry_of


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

    Where each entry fits few calls, Hunt and Szymanski's method (1977) takes nearly linear time.
    Where many entries fit many calls no linear method is known, and the bit-vector method is the
    quickest: one row of the usual table is one integer, with a zero bit wherever the length grows.
    """
    if sum(map(len, fits)) <= 32 * (len(fits) + calls):
        ends: list[int] = []  # For each length, the earliest call at which a subsequence can end.
        for position in (position for fitting in fits for position in reversed(fitting)):
            length = bisect.bisect_left(ends, position)
            ends[length : length + 1] = [position]
        return len(ends)
    everything = (1 << calls) - 1
    masks: dict[int, int] = {}
    row = everything
    for fitting in fits:
        if id(fitting) not in masks:
            masks[id(fitting)] = sum(1 << position for position in fitting)
        matched = row & masks[id(fitting)]
        row = ((row + matched) | (row - matched)) & everything
    return calls - row.bit_count()
