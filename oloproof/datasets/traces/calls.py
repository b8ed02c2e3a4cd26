"""A turn's tool calls, each counted once however many spans tell of it.

One call may stand in a model's output, in every later request, in the agent's final state and in
a span of its own. Each such source names a call once, so two mentions are the same call only if
they come from different sources.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any

import attrs

from oloproof.datasets.traces.spans import Span
from oloproof.messages import Message, ToolCall, ToolResult, is_message, read_message
from oloproof.messages.fields import embedded_json, spelling
from oloproof.messages.records import Part
from oloproof.model.codec import digest
from oloproof.model.conversation import NO_RESULT

_TOOLS = "the tools' spans"
_STATUSES = ("ok", "pending", "error", "denied")
"""From the least telling to the most. Where sources differ, the more telling one holds."""


@attrs.define(eq=False)
class _Entry:
    """One call, with when it was made and the sources that have told of it."""

    call: ToolCall
    time: float | None
    sources: set[object]

    def fill_in(self, outcome: ToolCall | ToolResult) -> None:
        """Add what a source knows of the result and the status, unless an earlier one knew it."""
        if outcome.result is not NO_RESULT and not self.call.has_result:
            self.call = attrs.evolve(self.call, result=outcome.result)
        if _STATUSES.index(outcome.status) > _STATUSES.index(self.call.status):
            self.call = attrs.evolve(self.call, status=outcome.status, error=outcome.error)


class CallLedger:
    """Takes every mention of a call in one turn, and gives the turn's parts in order."""

    def __init__(self) -> None:
        self._main: list[str | _Entry] = []
        self._others: list[_Entry] = []
        self._index: dict[Any, list[_Entry]] = collections.defaultdict(list)
        self._passed: dict[Any, int] = {}
        self._unfinished: dict[Any, _Entry] = {}
        self.has_lost_call = False
        """Whether a tool's result was seen, and its call was not."""

    @property
    def lacks_results(self) -> bool:
        return any(not entry.call.has_result for entry in self._index.get(("any",), ()))

    def say(self, text: str) -> None:
        self._main.append(text)

    def add(
        self, messages: Iterable[Message], source: object, time: float | None, *, main: bool = False
    ) -> None:
        """Take in a source's calls and results. The `main` ones give the text and the order."""
        for message in messages:
            listed: dict[str | None, ToolCall] = {}
            for part in message.parts:
                if isinstance(part, ToolCall):
                    if part.id is None or listed.get(part.id) != part:
                        self._add_call(part, source, time, main)
                    listed[part.id] = part
                elif isinstance(part, ToolResult):
                    self._add_result(part, source, time)
                elif main and message.role == "assistant" and (part or not message.calls):
                    self._main.append(part)

    def _claim(self, source: object, *keys: Any) -> _Entry | None:
        """The oldest call under the first of these keys that this source has not named yet."""
        for key in keys:
            entries = self._index.get(key, ())
            place = self._passed.get((source, key), 0)
            while place < len(entries) and source in entries[place].sources:
                place += 1
            self._passed[source, key] = place
            if place < len(entries):
                entries[place].sources.add(source)
                return entries[place]
        return None

    def _new(self, call: ToolCall, source: object, time: float | None) -> _Entry:
        entry = _Entry(ToolCall(call.name, call.arguments, call.id), time, {source})
        content = digest([call.name, call.arguments])
        keys = [("id", call.id), (call.id, call.name, "named"), ("name", _plain(call.name))]
        keys += [("content", content), ("any",)]
        for key in keys:
            self._index[key].append(entry)
        return entry

    def _add_call(self, call: ToolCall, source: object, time: float | None, main: bool) -> None:
        if (arguments := _arguments(call.arguments)) is not call.arguments:
            call = attrs.evolve(call, arguments=arguments)
        entry = self._claim(source, (call.id, call.name, "named")) if call.id else None
        if entry is None:
            # Some instrumentation gives a call one id in the output, and another when it is resent.
            entry = self._claim(source, ("content", digest([call.name, call.arguments])))
            if entry is not None and call.id not in (None, entry.call.id):
                self._index["id", call.id].append(entry)
        if entry is None:
            entry = self._new(call, source, time)
            (self._main if main else self._others).append(entry)
        elif entry.time is None:
            entry.time = time
        entry.fill_in(call)

    def _key_for(self, result: ToolResult) -> Any:
        """The key of the calls that a result may answer."""
        if result.id is not None and ("id", result.id) in self._index:
            return ("id", result.id)
        if result.name:
            return ("name", _plain(result.name))
        return ("any",) if result.id is None else ("id", None)

    def _add_result(self, result: ToolResult, source: object, time: float | None) -> None:
        key = self._key_for(result)
        entry = self._claim((source, "results"), key)
        if entry is None and key in self._index:
            # The result is listed again, perhaps with a status that was not known the first time.
            if result.result is NO_RESULT:
                self._index[key][-1].fill_in(result)
            return
        if entry is None and result.name is None:
            self.has_lost_call = True
            return
        if entry is None:
            entry = self._new(ToolCall(str(result.name), {}, result.id), source, time)
            self._others.append(entry)
        entry.fill_in(result)

    def add_tool_span(self, span: Span) -> None:
        """Take in a tool's run. Its span overrules the messages, since it says what really ran."""
        name = str(span.tool)
        arguments = _arguments(span.inputs)
        outcome = _outcome(span)
        call_id = span.call_id or outcome.id
        content = digest([name, arguments])
        keys: list[Any] = [("content", content), ("name", _plain(name))]
        if call_id is not None:
            keys.insert(0, ("id", call_id))
        # A call runs again after a pause, and when a framework retries it under the same id.
        again = self._unfinished.pop((span.call_id, content), None)
        entry = again or self._claim(_TOOLS, *keys)
        if entry is None:
            entry = self._new(ToolCall(name, arguments, call_id), _TOOLS, span.start)
            self._others.append(entry)
        elif _says_more(arguments, entry.call.arguments):
            entry.call = attrs.evolve(entry.call, arguments=arguments)
        if entry.time is None:
            entry.time = span.start
        if again is not None and again.call.status == "error":
            entry.call = attrs.evolve(entry.call, status="ok", error=None)
        if outcome.result is not NO_RESULT and not span.is_secondary:
            entry.call = attrs.evolve(entry.call, result=outcome.result)
        entry.fill_in(outcome)
        if span.is_paused or (span.error is not None and span.call_id is not None):
            self._unfinished[span.call_id, content] = entry

    def parts(self, *, is_paused: bool) -> list[Part]:
        """The main line in its own order, with the other calls put in by their time.

        In a turn that `is_paused`, a call that has not come to an end waits for approval.
        """
        timed: list[tuple[float, str | _Entry]] = []
        texts: list[str] = []
        time = -math.inf
        for step in self._main:
            if isinstance(step, str):
                texts.append(step)
                continue
            time = time if step.time is None else max(time, step.time)
            timed += [(time, text) for text in texts]
            timed.append((time, step))
            texts = []
        timed += [(math.inf if e.time is None else e.time, e) for e in self._others]
        timed.sort(key=lambda pair: pair[0])
        parts: list[Part] = []
        ids: set[str | None] = set()
        for _, step in timed:
            if isinstance(step, str):
                parts.append(step)
                continue
            # A trace may give two calls one id, and they must not be taken for one again.
            call = attrs.evolve(step.call, id=None) if step.call.id in ids else step.call
            ids.add(call.id)
            parts.append(_settled(call, is_paused))
        return parts + texts


def _settled(call: ToolCall, is_paused: bool) -> ToolCall:
    """The call with the status that it has at the end of its turn."""
    if call.status == "pending" and call.has_result:
        return attrs.evolve(call, status="ok", waited=True)
    if is_paused and call.status == "ok" and not call.has_result:
        return attrs.evolve(call, status="pending")
    return call


def _plain(name: str) -> str:
    """A tool's name without its spelling, in which a handoff's span and its call differ."""
    return spelling(name).replace("_", "")


def _arguments(inputs: Any) -> Any:
    """A call's own arguments, out of whatever the instrumentation wrapped them in."""
    if not isinstance(inputs, dict):
        return {} if inputs is None or inputs == "" else inputs
    if "input_str" in inputs:  # OpenLLMetry's record of a LangChain tool.
        return inputs.get("inputs") or embedded_json(inputs["input_str"])
    if inputs.get("type") == "tool_call" and "args" in inputs:
        return inputs["args"]
    named = inputs.get("kwargs")
    positional = inputs.get("args")
    if not isinstance(named, dict) or not (isinstance(positional, list) or len(inputs) == 1):
        return inputs
    if positional and len(positional) == 1 and isinstance(positional[0], dict):
        return _arguments(positional[0]) | named
    return {"args": positional, **named} if positional else named


def _says_more(traced: Any, asked: Any) -> bool:
    """Whether a span's arguments are those that the model asked for, as the tool then got them.

    Where they lack any of the model's, they are wrapped or positional, and the model's are clearer.
    """
    if not isinstance(traced, dict) or not traced:
        return False
    return not isinstance(asked, dict) or not asked or asked.keys() <= traced.keys()


def _outcome(span: Span) -> ToolResult:
    """What came of a tool's run, out of the message that LangChain wraps it in."""
    outputs = span.outputs
    data = embedded_json(outputs) if "tool_call_id" in str(outputs) else outputs
    if isinstance(data, dict) and data.keys() == {"output", "kwargs"}:
        outputs = data = data["output"]
    outcome = ToolResult(NO_RESULT if outputs is None else outputs)
    if isinstance(data, dict) and is_message(data) and "tool_call_id" in str(data):
        results = (part for part in read_message(data).parts if isinstance(part, ToolResult))
        outcome = next(results, outcome)
    if span.is_paused:
        return ToolResult(id=outcome.id, status="pending")
    if span.error is not None:
        return attrs.evolve(outcome, status="error", error=span.error)
    return outcome
