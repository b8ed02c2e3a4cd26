"""One turn out of LangGraph's states and streams, or out of a stream of LangChain's messages."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from oloproof.messages.keys import as_list
from oloproof.messages.live_langchain import (
    details_of,
    is_langchain_message,
    read_any_message,
    role_in,
)
from oloproof.messages.live_reply import LiveReply, ending
from oloproof.messages.read import is_message
from oloproof.messages.records import Message, ToolCall, ToolResult
from oloproof.model.codec import digest, snapshot

INTERRUPT = "__interrupt__"
_MODES = ("values", "updates", "messages", "custom", "debug", "tasks", "checkpoints", "tools")


def is_state(value: Any) -> bool:
    """Whether a value is a graph's state, with the conversation under `messages`."""
    if _is_graph_output(value):
        value = value.value
    messages = value.get("messages") if isinstance(value, Mapping) else None
    return isinstance(messages, list | tuple) and any(map(_is_any_message, messages))


def read_state(state: Any, asked: str | None) -> LiveReply:
    """The last turn in a graph's state, which has the whole history."""
    steps = GraphSteps(asked)
    steps.add(state if _is_graph_output(state) else ("values", state))
    return steps.finish()[0]


def _is_any_message(value: Any) -> bool:
    return is_langchain_message(value) or is_message(value)


def _identity(message: Any) -> Any:
    return getattr(message, "id", None) or id(message)


class GraphSteps:
    """Gathers one turn from a graph's states and updates, and from messages whole or in chunks.

    The graph's own state says what the user was told. Tool calls are taken from everywhere, since
    a subgraph may keep its messages to itself and a node may remove some.
    """

    def __init__(self, asked: str | None, before: Sequence[Any] | None = None) -> None:
        """`before` is the messages of earlier turns. Without it, `asked` marks where they end."""
        self._asked = asked
        self._before = before
        self._known = {_identity(message) for message in before or ()}
        self._seen: list[Any] = []
        """Messages, lists of one message's chunks, and tools that were run without a model."""
        self._chunks: dict[Any, list[Any]] = {}
        self._unclear: Any = None
        self._written: set[str] = set()
        """The keys of the state that this turn wrote."""
        self.state: Mapping[str, Any] | None = None
        self.interrupts: list[Any] = []

    @staticmethod
    def knows(chunk: Any) -> bool:
        if isinstance(chunk, tuple):
            return len(chunk) in (2, 3) and (
                is_langchain_message(chunk[0]) or isinstance(chunk[0], tuple) or chunk[0] in _MODES
            )
        if not isinstance(chunk, Mapping):
            return is_langchain_message(chunk) or _is_graph_output(chunk)
        return (
            _is_part(chunk)
            or _is_event(chunk)
            or isinstance(chunk.get("messages"), list | tuple)
            or all(isinstance(update, Mapping | list | tuple | None) for update in chunk.values())
        )

    def add(self, chunk: Any) -> bool:
        """Take an item of any stream mode, and say whether it had any of the reply in it."""
        if _is_graph_output(chunk):
            return self._add("values", {**chunk.value, INTERRUPT: chunk.interrupts})
        if isinstance(chunk, Mapping) and _is_part(chunk):
            self.interrupts += chunk.get("interrupts") or ()
            return self._add(chunk["type"], chunk["data"], nested=bool(chunk["ns"]))
        if isinstance(chunk, Mapping) and _is_event(chunk):
            return self._add_event(chunk)
        if not isinstance(chunk, tuple) or is_langchain_message(chunk[0]):
            return self._add(None, chunk)
        # A tuple has the subgraph's path, the mode or both, and then the data.
        mode = chunk[-2] if isinstance(chunk[-2], str) else None
        return self._add(mode, chunk[-1], nested=isinstance(chunk[0], tuple) and bool(chunk[0]))

    def add_run(self, call: ToolCall) -> None:
        """Note that a tool ran. It becomes a call of its own if no model asked for it."""
        self._seen.append(call)

    def _add(self, mode: str | None, data: Any, nested: bool = False) -> bool:
        if mode not in (None, "values", "updates", "messages"):
            return False
        if not isinstance(data, Mapping):
            return self._add_messages([data[0] if isinstance(data, tuple) else data])
        if not nested:
            self.interrupts += data.get(INTERRUPT) or ()
        if mode == "values" or (mode is None and isinstance(data.get("messages"), list | tuple)):
            return self._add_state(data, nested)
        if mode is None:
            self._unclear = data
        messages = []
        for updates in data.values():
            for update in filter(_is_mapping, as_list(updates)):
                if not nested:
                    self._written.update(update)
                messages += self._of_this_turn(_messages_in(update))
        return self._add_messages(messages)

    def _add_state(self, state: Mapping[str, Any], nested: bool) -> bool:
        new = list(filter(is_langchain_message, self._of_this_turn(state.get("messages") or [])))
        if nested:
            # A subgraph may have a history of its own, which ends with the task that it was given.
            tasks = [place for place, message in enumerate(new) if role_in(message) == "user"]
            self._add_messages(new[max(tasks, default=-1) + 1 :])
            return False
        if state.keys() != {INTERRUPT}:
            self.state = state
        return self._add_messages(new)

    def _add_event(self, event: Mapping[str, Any]) -> bool:
        """One of `astream_events`."""
        kind = event["event"]
        output = event["data"].get("output")
        if kind == "on_chain_end" and not event.get("parent_ids") and is_state(output):
            self._add("values", output)
        elif kind in ("on_chat_model_end", "on_tool_end") and is_langchain_message(output):
            return self._add_messages([output])
        return bool(kind == "on_chat_model_stream" and event["data"]["chunk"].content)

    def _add_messages(self, messages: list[Any]) -> bool:
        shows = False
        for message in messages:
            if not _is_any_message(message):
                continue
            if role_in(message) not in ("assistant", "tool"):
                continue
            if getattr(message, "type", None) == "AIMessageChunk":
                self._add_chunk(message)
            else:
                self._chunks.pop(None, None)
                self._seen.append(message)
            shows = shows or bool(getattr(message, "content", True) or _calls_of(message))
        return shows

    def _add_chunk(self, chunk: Any) -> None:
        if chunk.id not in self._chunks:
            self._chunks[chunk.id] = []
            self._seen.append(self._chunks[chunk.id])
        self._chunks[chunk.id].append(chunk)

    def _of_this_turn(self, messages: Sequence[Any]) -> list[Any]:
        if self._before is not None:
            start = 0
            for old, new in zip(self._before, messages, strict=False):
                if old != new:
                    break
                start += 1
            return [
                message for message in messages[start:] if _identity(message) not in self._known
            ]
        # A graph may write messages in the user's name too, such as a critic's.
        questions = [place for place, message in enumerate(messages) if role_in(message) == "user"]
        asked = [place for place in questions if _text(messages[place]) == self._asked]
        return list(messages[max(asked or questions or [-1]) + 1 :])

    def finish(self) -> list[LiveReply]:
        if self._unclear is not None and not (self._seen or self.state or self.interrupts):
            raise ValueError(f"a chunk of the stream has the unknown keys {list(self._unclear)}")
        steps, told = self._steps()
        read = {
            key: read_any_message(step)
            for key, step in steps.items()
            if not isinstance(step, ToolCall)
        }
        reply = LiveReply(_in_order(steps, read, told))
        for key, message in read.items():
            details = details_of(steps[key])
            # A message that a node wrote itself has no details, and cost nothing.
            if message.role == "assistant" and (message.usage or details):
                reply.usages.append(message.usage)
            if message.role == "assistant" and key in told:
                reply.extra = ending(details.get("finish_reason") or details.get("stop_reason"))
        self._add_outcome(reply)
        return [reply]

    def _steps(self) -> tuple[dict[Any, Any], set[Any]]:
        """Each message once, in its last version, and the keys of those that the user saw."""
        steps = {}
        for step in self._seen:
            if isinstance(step, list):
                step = functools.reduce(operator.add, step)
            # The state has the same message again, once the graph has made an object of it.
            if self.state is None or isinstance(step, ToolCall) or is_langchain_message(step):
                steps[_identity(step)] = step
        if self.state is None:
            return steps, set(steps)
        kept = self._of_this_turn(self.state.get("messages") or [])
        told = {_identity(one): one for one in kept if role_in(one) in ("assistant", "tool")}
        return steps | told, set(told)

    def _add_outcome(self, reply: LiveReply) -> None:
        """A question with which the graph paused, or its structured response."""
        questions = {digest(snapshot(one.value)): one.value for one in self.interrupts}
        for question in questions.values():
            if isinstance(question, str):
                reply.messages.append(Message("assistant", [question]))
            else:
                reply.final = question
        if questions:
            return
        if self._fresh("structured_response") is not None:
            reply.final = self._fresh("structured_response")
            # The model gave it by calling a tool named after its class, which is no action.
            _drop_tool(reply.messages, type(reply.final).__name__)
        elif not any(message.text for message in reply.messages):
            reply.final = self._fresh("answer")

    def _fresh(self, key: str) -> Any:
        """A value of the state, unless it is known to be left over from an earlier turn."""
        is_stale = self._before is not None and key not in self._written
        return None if is_stale or self.state is None else self.state.get(key)


def _in_order(steps: dict[Any, Any], read: dict[Any, Message], told: set[Any]) -> list[Message]:
    """The turn's messages, where those that the user never saw give only their calls."""
    shown = {_call_key(part) for key in told for part in read[key].parts}
    messages = {}
    for key, message in read.items():
        parts = message.parts
        if key not in told:
            parts = [p for p in parts if not isinstance(p, str) and _call_key(p) not in shown]
            shown.update(map(_call_key, parts))
        messages[key] = Message(message.role, parts)
    requested = collections.Counter(call.name for one in messages.values() for call in one.calls)
    ordered = []
    for key, step in steps.items():
        if key in messages:
            ordered.append(messages[key])
        elif requested[step.name]:
            requested[step.name] -= 1
        else:
            ordered.append(Message("assistant", [step]))
    return ordered


def _call_key(part: Any) -> Any:
    if isinstance(part, ToolCall):
        return digest([part.id, part.name, part.arguments])
    return digest([part.id, part.outcome]) if isinstance(part, ToolResult) else None


def _drop_tool(messages: list[Message], name: str) -> None:
    for message in messages:
        message.parts = [part for part in message.parts if getattr(part, "name", None) != name]


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def _messages_in(update: Mapping[str, Any]) -> list[Any]:
    """What a node wrote to `messages`: one message, a list, or an `Overwrite` that holds a list."""
    written = update.get("messages") or []
    return as_list(getattr(written, "value", written))


def _calls_of(message: Any) -> Any:
    return getattr(message, "tool_calls", None) or getattr(message, "tool_call_chunks", None)


def _text(message: Any) -> str | None:
    return message if isinstance(message, str) else read_any_message(message).text


def _is_graph_output(value: Any) -> bool:
    return hasattr(value, "interrupts") and isinstance(getattr(value, "value", None), Mapping)


def _is_part(chunk: Mapping[str, Any]) -> bool:
    return chunk.get("type") in _MODES and "ns" in chunk and "data" in chunk


def _is_event(chunk: Mapping[str, Any]) -> bool:
    return str(chunk.get("event")).startswith("on_") and "run_id" in chunk and "data" in chunk
