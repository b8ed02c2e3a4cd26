"""The reply in a service's own JSON or server-sent events."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterable
from typing import Any

import attrs

from oloproof.messages.live_reply import ReplyMapping, ending
from oloproof.messages.streams import StreamReader
from oloproof.messages.unread import holds_call
from oloproof.messages.vendors import VENDOR_STREAMS, raise_reported_error, read_vendor_response
from oloproof.model.errors import Unavailable
from oloproof.model.words import suggest
from oloproof.providers.transport import DONE, Event

ABSENT = object()
_ENDS = frozenset(
    ("done", "end", "final", "finish", "finished", "complete", "completed", "close", DONE)
)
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
    if path is None:
        return ABSENT
    if isinstance(data, dict) and path in data:
        return data[path]
    for step in path.split("."):
        if isinstance(data, dict) and step in data:
            data = data[step]
        elif isinstance(data, list) and step.removeprefix("-").isdecimal():
            if not -len(data) <= int(step) < len(data):
                return ABSENT
            data = data[int(step)]
        else:
            return ABSENT
    return data


def read_json_reply(data: Any, paths: Paths) -> ReplyMapping:
    """Raises `Unavailable` for a reply that reports an error or has no answer."""
    if (response := read_vendor_response(data)) is not None:
        reply = response.mapping()
        return ReplyMapping(reply | _parts(data, attrs.evolve(paths, usage=None), seen=True))
    if isinstance(data, dict):
        raise_reported_error(data)
    parts = _parts(data, paths)
    if "answer" not in parts and not parts.get("tool_calls"):
        raise _no_answer(paths, data)
    return ReplyMapping({"answer": None} | parts)


def _parts(data: Any, paths: Paths, seen: bool = False) -> dict[str, Any]:
    """What one JSON value has of a reply. `seen` says that its tool calls have been read."""
    places = {**attrs.asdict(paths), "retrieval": "retrieval"}
    parts = {name: at_path(data, path) for name, path in places.items()}
    parts = {name: value for name, value in parts.items() if value is not ABSENT}
    if not _is_retrieval(parts.get("retrieval")):
        parts.pop("retrieval", None)
    if isinstance(parts.get("tool_calls"), dict):
        parts["tool_calls"] = [parts["tool_calls"]]
    if isinstance(data, dict):
        parts |= ending(data.get("finish_reason"))
    if not (seen or parts.get("tool_calls") or holds_call(parts.get("answer"))):
        _refuse_unread_call(data, paths)
    return parts


def _refuse_unread_call(data: Any, paths: Paths) -> None:
    """A check that a tool was not called would pass on a call that nobody read."""
    if paths.tool_calls is not None and holds_call(data):
        raise ValueError(
            f'the service seems to report a tool call, but not under "{paths.tool_calls}": '
            f"{json.dumps(data):.200}. Give tool_calls= its place, or tool_calls=None to ignore it"
        )


def _is_retrieval(value: Any) -> bool:
    return isinstance(value, dict) and "candidates" in value


def _no_answer(paths: Paths, data: Any) -> Unavailable:
    hint = suggest(paths.answer, data) if isinstance(data, dict) and data else "check it"
    return Unavailable(
        f'the service\'s reply has no "{paths.answer}", which answer= names; {hint}. '
        f"It sent {json.dumps(data, ensure_ascii=False):.200}"
    )


class EventReply:
    """One turn's events. The answer is in pieces: under its path, or as the events' own text."""

    def __init__(self, paths: Paths, done: str | None) -> None:
        self.ended = False
        """Whether an event said that the reply is complete."""
        self._paths = paths
        self._done = done
        self._ends = _ENDS if done is None else frozenset((done,))
        self._reader = StreamReader()
        self._pieces: list[str] = []
        self._raw: list[str] = []
        self._first_raw_at: float | None = None
        self._has_answer = False
        self._calls: list[Any] = []
        self._unread: Any = None
        """The last event that may have been meant as the answer, for the error that has none."""
        self._unused: list[Any] = []
        """The data of events, such as a status, from which nothing was taken."""

    def read(self, events: Iterable[Event]) -> ReplyMapping:
        for event in events:
            size = self._size()
            is_end = self._add(event)
            # An agent may mark the end of each of its steps, so more of the reply undoes an end.
            self.ended = is_end or (self.ended and self._size() == size)
            # Only these ends are sure to be the last. After them, a service may stay connected.
            if event.data == DONE or (is_end and self._done is not None):
                break
        return self._finish()

    def _size(self) -> int:
        return len(self._pieces) + len(self._raw) + len(self._calls)

    def _add(self, event: Event) -> bool:
        """Take an event, and say whether it marks an end."""
        data = _parsed(event.data)
        fields = data if isinstance(data, dict) else {}
        names = {event.name, *(str(fields[key]) for key in ("type", "event") if key in fields)}
        if "error" in names:
            raise_reported_error({"error": fields.get("error") or data or "(no details)"})
        raise_reported_error(fields)
        is_end = self._is_end(event, names, fields)
        if any(vendor.knows(fields) for vendor in VENDOR_STREAMS):
            self._has_answer = True
            self._reader.add(data)
        elif names & {*_CALL_EVENTS, "tool_result"} and self._paths.tool_calls is None:
            pass  # It may have a key with the answer's name, and yet the user never saw it.
        elif names & _CALL_EVENTS:
            found = at_path(data, self._paths.tool_calls)
            self._add_calls(data if found is ABSENT else found)
        elif "tool_result" in names:
            self._add_result(fields)
        elif names & _UNSAID_EVENTS:
            self._unused.append(data)
        elif fields:
            self._add_parts(fields, is_end)
        elif not is_end and (event.name in _TEXT_EVENTS or event.name == self._paths.answer):
            self._raw.append(event.data)
            self._first_raw_at = self._first_raw_at or time.perf_counter()
        else:
            self._unused.append(data)
            if not is_end:
                self._unread = {"event": event.name, "data": event.data}
        return is_end

    def _is_end(self, event: Event, names: set[str], fields: dict[str, Any]) -> bool:
        if names & self._ends or any(fields.get(name) is True for name in self._ends):
            return True
        # A token may well be the word "done", so data counts only as the one end that was named.
        return event.data in self._ends and event.data in (DONE, self._done)

    def _add_parts(self, fields: dict[str, Any], is_end: bool) -> None:
        parts = _parts(fields, self._paths)
        self._add_calls(parts.pop("tool_calls", None) or [], is_end)
        answer = parts.get("answer")
        self._has_answer = self._has_answer or "answer" in parts
        if isinstance(answer, str):
            so_far = "".join(self._pieces or self._raw) if is_end else ""
            if so_far and answer.startswith(so_far):
                # The last event often has the whole answer again.
                parts["answer"] = answer.removeprefix("".join(self._pieces))
            self._pieces.append(parts["answer"])
        if parts:
            self._reader.add({"answer": None, **parts})
        elif not is_end:
            self._unread = fields

    def _add_calls(self, calls: Any, is_end: bool = False) -> None:
        listed = calls if isinstance(calls, list) else [calls]
        if is_end and listed[: len(self._calls)] == self._calls:
            listed = listed[len(self._calls) :]
        for call in listed:
            if not isinstance(call, dict):
                raise ValueError(f'a tool call needs a "name"; found {call!r:.200}')
            self._calls.append({k: v for k, v in call.items() if k not in ("type", "event")})
            # The reader keeps this very mapping, so a later event can still add the result.
            self._reader.add({"tool_calls": self._calls[-1:]})

    def _add_result(self, fields: dict[str, Any]) -> None:
        """Put a result beside the oldest call that it fits."""
        wanted = {
            "id": fields.get("id", fields.get("tool_call_id")),
            "name": fields.get("name"),
        }
        for call in self._calls:
            fits = all(value in (None, call.get(key, value)) for key, value in wanted.items())
            if fits and "result" not in call:
                keys = [key for key in ("result", "output", "content") if key in fields]
                call["result"] = fields[keys[0]] if keys else None
                return
        raise ValueError(f"a tool's result answers no call: {json.dumps(fields):.200}")

    def _finish(self) -> ReplyMapping:
        if self._raw and not self._has_answer:
            # Tokens are often sent as JSON strings, which keeps their spaces and line breaks.
            quoted = all(map(_is_quoted, self._raw))
            self._reader.add("".join(map(_parsed, self._raw) if quoted else self._raw))
        elif not self._has_answer and self._unread is not None:
            raise _no_answer(self._paths, self._unread)
        reply = self._reader.finish()
        if not reply.get("tool_calls"):  # Otherwise a status may only repeat a call that was read.
            for data in self._unused:
                if not isinstance(data, str):  # Text, such as reasoning, may only speak of a call.
                    _refuse_unread_call(data, self._paths)
        if self._first_raw_at is not None and not self._has_answer:
            reply.first_token_at = min(self._first_raw_at, reply.first_token_at or math.inf)
        return reply


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _is_quoted(text: str) -> bool:
    return text.startswith('"') and _parsed(text) != text
