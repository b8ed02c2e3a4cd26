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
from oloproof.messages.turns import Step
from oloproof.model.codec import digest

_TOOLS = "the tools' spans"


@attrs.define(eq=False)
class _Entry:
    call: dict[str, Any]
    id: str | None
    time: float | None
    sources: set[object]

    def fill_in(self, outcome: dict[str, Any]) -> None:
        """Add a result or an error, unless an earlier source gave one."""
        for key, value in outcome.items():
            self.call.setdefault(key, value)


class CallLedger:
    def __init__(self) -> None:
        self._main: list[str | _Entry] = []
        self._others: list[_Entry] = []
        self._index: dict[Any, list[_Entry]] = collections.defaultdict(list)
        self._passed: dict[Any, int] = {}
        self.has_lost_call = False
        """Whether a tool's result was seen, and its call was not."""

    @property
    def has_calls(self) -> bool:
        return bool(self._index)

    @property
    def lacks_results(self) -> bool:
        return any("result" not in entry.call for entry in self._index.get(("any",), ()))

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
        entry = _Entry({"name": call.name, "arguments": call.arguments}, call.id, time, {source})
        content = digest([call.name, call.arguments])
        keys = [("id", call.id), (call.id, call.name, "named"), ("name", _plain(call.name))]
        keys += [("content", content), ("any",)]
        for key in keys:
            self._index[key].append(entry)
        return entry

    def _add_call(self, call: ToolCall, source: object, time: float | None, main: bool) -> None:
        entry = self._claim(source, (call.id, call.name, "named")) if call.id else None
        if entry is None:
            # Some instrumentation gives a call one id in the output, and another when it is resent.
            entry = self._claim(source, ("content", digest([call.name, call.arguments])))
            if entry is not None and call.id not in (None, entry.id):
                self._index["id", call.id].append(entry)
        if entry is None:
            entry = self._new(call, source, time)
            (self._main if main else self._others).append(entry)
        elif entry.time is None:
            entry.time = time
        entry.fill_in(call.outcome)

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
            return  # The same result, listed again.
        if entry is None and result.name is None:
            self.has_lost_call = True
            return
        if entry is None:
            entry = self._new(ToolCall(str(result.name), {}, result.id), source, time)
            self._others.append(entry)
        entry.fill_in(result.outcome)

    def add_tool_span(self, span: Span) -> None:
        """A tool's span says what really ran, so it overrules the messages where it knows."""
        name = str(span.tool)
        arguments = _arguments(span.inputs)
        outcome, call_id = _outcome(span.outputs)
        call_id = span.call_id or call_id
        keys: list[Any] = [("content", digest([name, arguments])), ("name", _plain(name))]
        if call_id is not None:
            keys.insert(0, ("id", call_id))
        entry = self._claim(_TOOLS, *keys)
        if entry is None:
            entry = self._new(ToolCall(name, arguments, call_id), _TOOLS, span.start)
            self._others.append(entry)
        elif isinstance(arguments, dict) and arguments:
            entry.call["arguments"] = arguments
        if entry.time is None:
            entry.time = span.start
        if not (span.is_secondary and "result" in entry.call):
            entry.call.update(outcome)
        if span.error is not None:
            entry.call["error"] = span.error

    def steps(self) -> list[Step]:
        """The main line in its own order, with the other calls put in by their time."""
        timed: list[tuple[float, Step]] = []
        texts: list[str] = []
        time = -math.inf
        for step in self._main:
            if isinstance(step, str):
                texts.append(step)
                continue
            time = time if step.time is None else max(time, step.time)
            timed += [(time, text) for text in texts]
            timed.append((time, step.call))
            texts = []
        timed += [(math.inf if e.time is None else e.time, e.call) for e in self._others]
        timed.sort(key=lambda pair: pair[0])
        return [step for _, step in timed] + list(texts)


def _plain(name: str) -> str:
    """A handoff's span has the agent's name as it was written, and its call has it as a tool's."""
    return spelling(name).replace("_", "")


def _arguments(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        if "input_str" in inputs:  # OpenLLMetry's record of a LangChain tool.
            return inputs.get("inputs") or embedded_json(inputs["input_str"])
        if inputs.get("type") == "tool_call" and "args" in inputs:
            return inputs["args"]
        if inputs.keys() == {"args", "kwargs"} and not inputs["args"]:
            return inputs["kwargs"]
    return {} if inputs is None or inputs == "" else inputs


def _outcome(outputs: Any) -> tuple[dict[str, Any], str | None]:
    """A tool's result and the id of its call, out of the message that LangChain wraps them in."""
    data = outputs
    if isinstance(data, str) and "tool_call_id" in data:
        data = embedded_json(data)
    if isinstance(data, dict) and data.keys() == {"output", "kwargs"}:
        outputs = data["output"]
        data = outputs
    if isinstance(data, dict) and is_message(data) and "tool_call_id" in str(data):
        for part in read_message(data).parts:
            if isinstance(part, ToolResult):
                return part.outcome, part.id
    return ({} if outputs is None else {"result": outputs}), None
