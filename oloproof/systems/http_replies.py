"""Read the reply in a service's own JSON or server-sent events, by the paths that the user gave."""

from __future__ import annotations

import json
import time
from typing import Any

import attrs

from oloproof.messages import (
    Message,
    Reply,
    StreamReader,
    ToolResult,
    holds_call,
    is_vendor_event,
    raise_reported_error,
    read_own_reply,
    read_vendor_response,
)
from oloproof.messages.fields import fields_of, take, take_id
from oloproof.messages.parts import take_outcome
from oloproof.model.conversation import as_text
from oloproof.model.errors import Unavailable
from oloproof.model.words import suggest
from oloproof.providers.transport import DONE, Event, quoted

_ABSENT = object()

# The names that services usually give their events, as an event's name or as its `type`.
_ENDS = ("done", "end", "final", "finish", "finished", "complete", "completed", "close", DONE)
_TEXT_EVENTS = frozenset(("message", "token", "delta", "text", "chunk", "content"))
_CALL_EVENTS = frozenset(("tool_call", "tool_calls", "tool_use", "tool"))
_UNSAID_EVENTS = frozenset(("thinking", "reasoning", "status", "ping"))


@attrs.frozen(kw_only=True)
class Paths:
    """Where a service's JSON keeps each part of a reply: keys and list indexes, joined by dots."""

    answer: str
    tool_calls: str | None
    usage: str | None


def at_path(data: Any, path: str | None) -> Any:
    """The value at a path, or an object that is no JSON value if there is none."""
    if path is None:
        return _ABSENT
    if isinstance(data, dict) and path in data:
        return data[path]
    for step in path.split("."):
        if isinstance(data, dict) and step in data:
            data = data[step]
        elif isinstance(data, list) and step.removeprefix("-").isdecimal():
            if not -len(data) <= int(step) < len(data):
                return _ABSENT
            data = data[int(step)]
        else:
            return _ABSENT
    return data


def read_json_reply(data: Any, paths: Paths) -> Reply:
    """Raises `Unavailable` for a reply that has no answer."""
    fields = _fields_in(data, paths)
    response = read_vendor_response(data)
    if response is not None:
        reply = _with_fields(response, fields)
    elif "answer" in fields or fields.get("tool_calls"):
        reply = read_own_reply({"answer": None, **fields})
    else:
        raise _no_answer(paths, data)
    reply.calls_reported = _has_calls(reply) or _lists_calls(data, paths)
    if not _has_calls(reply):
        _refuse_unread_call(data, paths)
    return reply


def _with_fields(response: Reply, fields: dict[str, Any]) -> Reply:
    """A model's response, with what the service put beside it under the user's paths."""
    own = read_own_reply({"answer": None, **fields})
    if not _has_calls(response):
        response.messages[:0] = [message.without_text() for message in own.messages]
    return attrs.evolve(response, answer=fields.get("answer"), retrieval=own.retrieval)


def _fields_in(data: Any, paths: Paths) -> dict[str, Any]:
    """What one JSON value has of a reply, under the keys of a session's own reply."""
    places = {**attrs.asdict(paths), "retrieval": "retrieval", "finish_reason": "finish_reason"}
    fields = {name: at_path(data, path) for name, path in places.items()}
    fields = {name: value for name, value in fields.items() if value is not _ABSENT}
    if not isinstance(fields.get("retrieval"), dict) or "candidates" not in fields["retrieval"]:
        fields.pop("retrieval", None)
    if isinstance(fields.get("tool_calls"), dict):
        fields["tool_calls"] = [fields["tool_calls"]]
    return fields


def _has_calls(reply: Reply) -> bool:
    return any(message.calls for message in reply.messages)


def _lists_calls(data: Any, paths: Paths) -> bool:
    """Whether the service says which calls were made, even if it says none.

    OpenAI's format alone does not say so: a service that imitates it runs its tools out of sight.
    """
    if paths.tool_calls is None:
        return False
    places = (paths.tool_calls, "choices.0.message.tool_calls", "choices.0.delta.tool_calls")
    return any(isinstance(at_path(data, path), list) for path in places)


def _refuse_unread_call(data: Any, paths: Paths) -> None:
    """A check that a tool was not called would pass on a call that nobody read."""
    # The fold looks for calls in the answer.
    if paths.tool_calls is None or holds_call(at_path(data, paths.answer)):
        return
    if holds_call(data):
        raise ValueError(
            f'the service seems to report a tool call, but not under "{paths.tool_calls}": '
            f"{quoted(as_text(data))}. Give tool_calls= its place, or tool_calls=None to ignore it"
        )


def _no_answer(paths: Paths, data: Any) -> Unavailable:
    hint = suggest(paths.answer, data) if isinstance(data, dict) and data else "check it"
    return Unavailable(
        f'the service\'s reply has no "{paths.answer}", which answer= names; {hint}. '
        f"It sent {quoted(as_text(data))}"
    )


def is_last_event(done: str, event: Event, data: Any) -> bool:
    """Whether an event is the one that `done=` names."""
    return event.data == done or _is_named(done, event, data)


def _is_named(name: str, event: Event, data: Any) -> bool:
    """Whether an event has this name or type, or a flag of this name that is set."""
    return name in _names_of(event, data) or (isinstance(data, dict) and data.get(name) is True)


def _names_of(event: Event, data: Any) -> set[str]:
    fields = data if isinstance(data, dict) else {}
    return {event.name, *(str(fields[key]) for key in ("type", "event") if key in fields)}


class PlainStream:
    """One turn's events, in no protocol. The answer's pieces are under its path, or plain text."""

    def __init__(self, paths: Paths, done: str | bool | None) -> None:
        self._paths = paths
        self._done = done
        self._reader = StreamReader()
        self._ended = False
        self._lists_calls = False
        self._from_vendor = False
        self._calls: list[Any] = []
        self._last_piece: tuple[set[str], str] | None = None
        """The names of the last event that had text under the answer's path, and that text."""
        self._has_answer = False
        self._plain_texts: list[str] = []
        self._first_plain_text_at: float | None = None
        self._unread: Any = None
        """The last event that may have been meant as the answer, for the error that has none."""
        self._with_call: Any = None
        """The data of an event that seems to hold a call, from which none was read."""

    @property
    def has_content(self) -> bool:
        return bool(self._has_answer or self._from_vendor or self._calls or self._plain_texts)

    def add(self, event: Event, data: Any) -> None:
        """Take an event. `data` is its data as JSON, or else as text."""
        names = _names_of(event, data)
        fields = data if isinstance(data, dict) else {}
        if "error" in names:
            raise_reported_error({"error": fields.get("error") or data or "(no details)"})
        is_end = self._is_end(event, data)
        self._lists_calls = self._lists_calls or _lists_calls(data, self._paths)
        if names & {*_CALL_EVENTS, "tool_result"}:
            # Such an event may have a key with the answer's name, and yet the user never saw it.
            is_more = self._paths.tool_calls is not None and self._add_tool_event(names, data)
        else:
            raise_reported_error(fields)
            is_more = self._add_other(event, names, data, is_end)
        # An agent may mark the end of each of its steps, so more of the reply undoes an end.
        self._ended = is_end or (self._ended and not is_more)

    def _is_end(self, event: Event, data: Any) -> bool:
        if isinstance(self._done, str):
            return is_last_event(self._done, event, data)
        # A token may well be the word "done", so of the usual names only one counts as data.
        return event.data == DONE or any(_is_named(name, event, data) for name in _ENDS)

    def _add_tool_event(self, names: set[str], data: Any) -> bool:
        if "tool_result" in names:
            self._reader.add(_result_in(data))
        else:
            found = at_path(data, self._paths.tool_calls)
            self._add_calls(data if found is _ABSENT else found, is_end=False)
        return True

    def _add_other(self, event: Event, names: set[str], data: Any, is_end: bool) -> bool:
        """Take an event that is not about a tool, and say whether it added to the reply."""
        if is_vendor_event(data):
            self._from_vendor = True
            self._reader.add(data)
            return False  # A vendor's reader knows by itself whether its stream ended.
        is_more = False
        if names & _UNSAID_EVENTS:
            pass
        elif isinstance(data, dict):
            is_more = self._add_fields(names, data, is_end)
        elif not is_end and event.name in (*_TEXT_EVENTS, self._paths.answer):
            self._plain_texts.append(event.data)
            self._first_plain_text_at = self._first_plain_text_at or time.perf_counter()
            return True
        elif not is_end:
            self._unread = {"event": event.name, "data": event.data}
        # Text, such as reasoning, may only speak of a call.
        if self._with_call is None and not isinstance(data, str) and holds_call(data):
            self._with_call = data
        return is_more

    def _add_fields(self, names: set[str], data: dict[str, Any], is_end: bool) -> bool:
        fields = _fields_in(data, self._paths)
        if not fields and not is_end:
            self._unread = data
        calls = fields.pop("tool_calls", None)
        self._add_calls(calls or [], is_end)
        answer = fields.get("answer")
        self._has_answer = self._has_answer or answer not in (None, "")
        if isinstance(answer, str) and answer:
            kind = names | {"done"} if is_end else names
            last_kind, last_text = self._last_piece or (kind, "")
            # Text that comes again in another kind of event is the whole message, and no piece.
            if kind != last_kind and answer.startswith(last_text):
                self._reader.add(Message("assistant", [fields.pop("answer")]))
            self._last_piece = (kind, answer)
        if fields:
            self._reader.add({"answer": None, **fields})
        return bool(answer or calls)

    def _add_calls(self, calls: Any, is_end: bool) -> None:
        listed = calls if isinstance(calls, list) else [calls]
        earlier = list(self._calls) if is_end else []
        for number, call in enumerate(listed):
            if isinstance(call, dict):
                call = {key: value for key, value in call.items() if key not in ("type", "event")}
            # The last event often lists every call again, by then perhaps with its result.
            if number < len(earlier) and _is_same_call(call, earlier[number]):
                if call != earlier[number]:
                    self._reader.add(_result_in(call))
                continue
            self._calls.append(call)
            self._reader.add({"tool_calls": [call]})

    def finish(self, place: str) -> Reply:
        """The reply. Raises `Unavailable` if the stream was cut off, or has no answer."""
        # A proxy may end a broken stream cleanly, so only an event shows that the reply is whole.
        ends_by_itself = self._from_vendor and self._done is None and not self._has_answer
        if not (self._ended or ends_by_itself or self._done is False):
            raise Unavailable(
                f"the stream from {place} was cut off: it has no last event, such as "
                f'"{self._done or DONE}". If the service has another, name that in done=; if it '
                "has none, give done=False"
            )
        is_plain = not (self._has_answer or self._from_vendor)
        if is_plain and self._plain_texts:
            self._reader.add(_joined(self._plain_texts))
        elif is_plain and self._unread is not None and not self._calls:
            raise _no_answer(self._paths, self._unread)
        reply = self._reader.finish()
        if is_plain and self._plain_texts:
            reply.first_token_at = min(
                filter(None, [self._first_plain_text_at, reply.first_token_at])
            )
        reply.calls_reported = self._lists_calls or _has_calls(reply)
        if not _has_calls(reply):  # Otherwise a status may only repeat a call that was read.
            _refuse_unread_call(self._with_call, self._paths)
        return reply


def _is_same_call(call: Any, earlier: dict[str, Any]) -> bool:
    """Whether a call has all that an earlier one said, apart from how it stood then."""
    said = earlier.keys() - {"status"}
    return isinstance(call, dict) and all(call.get(key) == earlier[key] for key in said)


def _result_in(data: Any) -> ToolResult:
    """The result in an event, whose other keys are the service's own business."""
    fields = fields_of(data) if isinstance(data, dict) else {"result": data}
    outcome = take_outcome(fields, take(fields, "result", "output", "content"))
    call_id = take_id(fields, "tool_call_id", "call_id", "tool_use_id", "id")
    return attrs.evolve(outcome, id=call_id, name=take_id(fields, "name", "tool_name", "tool"))


def _joined(texts: list[str]) -> str:
    """Tokens are often sent as JSON strings, which keeps their spaces and line breaks."""
    try:
        if all(text.startswith('"') for text in texts):
            return "".join(map(json.loads, texts))
    except ValueError:
        pass
    return "".join(texts)
