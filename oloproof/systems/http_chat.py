"""`HttpChat`, the ready session for an assistant behind an HTTP endpoint of its own.

After the session come the checks of its arguments, the filling of placeholders, and the readers of
a service's own JSON and events. AG-UI and Vercel's stream are in `http_protocols`.
"""

from __future__ import annotations

import difflib
import itertools
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal
from urllib.parse import quote

import attrs

from oloproof.integrations.chat import Chat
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
from oloproof.messages.own import understanding
from oloproof.messages.parts import take_outcome
from oloproof.model.codec import snapshot
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import suggest
from oloproof.providers.settings import read_headers, read_url
from oloproof.providers.transport import DONE, EVENT_STREAM, Event, Response, Transport, quoted
from oloproof.systems.http_protocols import PROTOCOLS, ChatProtocol, new_id, protocol_of

_BODY = {"session": "{session}", "text": "{text}"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_IDS = ("session", "message_id")
_LISTS = ("history", "messages")
_ABSENT = object()

# The names that services usually give their events, as an event's name or as its `type`.
_ENDS = ("done", "end", "final", "finish", "finished", "complete", "completed", "close", DONE)
_TEXT_EVENTS = frozenset(("message", "token", "delta", "text", "chunk", "content"))
_CALL_EVENTS = frozenset(("tool_call", "tool_calls", "tool_use", "tool"))
_UNSAID_EVENTS = frozenset(("thinking", "reasoning", "status", "ping"))


class HttpChat(Chat):
    """One conversation with a service that answers a POST with JSON or server-sent events.

    `protocol` is "ag-ui" or "vercel", and decides the request and how the stream is read. `body`
    then only adds fields to the request.

    Otherwise `body` is the request. In it, "{text}" is the user's message, "{session}" this
    conversation's id and "{message_id}" this turn's; "{history}" is the list of earlier messages,
    and "{messages}" that list with the new one. `answer`, `tool_calls`, `usage` and `session_from`
    are paths in the reply, such as "data.reply". `done` names the event without which a stream is
    cut off, or is False if there is none.

    A turn is sent once, whatever goes wrong, since a second request could refund twice.
    """

    def __init__(
        self,
        url: str,
        body: Mapping[str, Any] | None = None,
        answer: str = "reply",
        headers: Mapping[str, str] | None = None,
        *,
        protocol: str | None = None,
        tool_calls: str | None = "tool_calls",
        usage: str | None = "usage",
        session_from: str | None = None,
        done: str | Literal[False] | None = None,
        timeout: float = 120,
        greeting: str | None = None,
    ) -> None:
        super().__init__(greeting)
        _check_url(url)
        _check_names(tool_calls=tool_calls, usage=usage, session_from=session_from)
        _check_names(answer=answer or "", done=None if done is False else done)
        if type(timeout) not in (int, float) or not 0 < timeout <= 86_400:
            raise SetupError(f"HttpChat: timeout must be seconds, up to a day; found {timeout!r}")
        if not isinstance(headers, Mapping | None):
            raise SetupError("HttpChat: headers must be a mapping of names to their values")
        self._protocol = _start_protocol(protocol)
        self._body = _read_body(body, has_protocol=protocol is not None)
        self.session: Any = new_id() if session_from is None or protocol else None
        """What stands for "{session}". With `session_from`, it is the service's own id."""
        self._session_from = session_from
        self._has_session_of_turn = False
        self._url = url
        self._place = url.partition("?")[0]  # The query may hold a key.
        self._paths = _Paths(answer=answer, tool_calls=tool_calls, usage=usage)
        self._done = done
        self._timeout = timeout
        self._headers = {"Accept": f"application/json, {EVENT_STREAM}"}
        self._headers |= read_headers("HttpChat", headers or {})
        cookies = _take_cookies(self._headers)
        self._transport = Transport(_filled_as_text(cookies, {"session": self.session}))
        self._history: list[dict[str, Any]] = []

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        only_greeting = messages == [{"role": "assistant", "content": self._greeting}]
        if self._protocol:
            self._protocol.remember(messages)
        elif not only_greeting and not _placeholders_in(self._body).intersection(_LISTS):
            raise SetupError(
                'the case has a "history", which HttpChat has no way to send; put "{history}" or '
                '"{messages}" in its body'
            )
        self._history = messages

    def ask(self, text: str) -> dict[str, Any]:
        message_id = new_id()
        request = self._protocol.say(text, self.session, message_id) if self._protocol else None
        return self._send(request, text, message_id)

    def answer_approval(self, approved: bool) -> dict[str, Any]:
        """Approve or deny the calls that wait, and give the reply that follows."""
        if self._protocol is None:
            raise SetupError(
                'HttpChat can answer an approval only with protocol="ag-ui" or "vercel"; for '
                "another service, script the answer as a message"
            )
        return self._send(self._protocol.answer_approval(approved, self.session), "", new_id())

    def _send(self, request: dict[str, Any] | None, text: str, message_id: str) -> dict[str, Any]:
        """Send one turn. `request` is the protocol's, if there is one."""
        messages = [*self._history, {"role": "user", "content": text}]
        ids = {"session": self.session, "message_id": message_id}
        values = {**ids, "text": text, "history": self._history, "messages": messages}
        body = _filled(self._body, values)
        if request is not None:
            # A given state is only where the conversation starts; the agent then changes it.
            kept = {"state": request["state"]} if request.get("state") else {}
            body = request | body | kept
        url = _in_text(self._url, ids | {"session": quote(str(self.session or ""), safe="")})
        self._has_session_of_turn = False
        headers = _filled_as_text(self._headers, ids)
        with (
            self._transport.post(url, body, lambda: headers, self._timeout) as response,
            understanding(f"HttpChat at {self._place}"),
        ):
            reply = self._read(response).mapping()
        if self.session is None:
            raise Unavailable(
                f'the service\'s reply has no id at "{self._session_from}", which session_from= '
                "names, so the next turn would begin another conversation"
            )
        said = "" if reply["answer"] is None else as_text(reply["answer"])
        self._history = [*messages, {"role": "assistant", "content": said}]
        return reply

    def _read(self, response: Response) -> Reply:
        if not 200 <= response.status < 300:
            problem = f"{self._place} answered HTTP {response.status}: {quoted(response.text())}"
            if 300 <= response.status < 400:
                problem += ". A redirect is never followed, so give its target as the URL"
            raise Unavailable(problem)
        if response.media_type == EVENT_STREAM:
            return self._read_stream(self._events(response))
        text = response.text()
        found = f"{response.media_type or 'this'}: {quoted(text)}"
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            problem = f"{self._place} sent neither JSON nor server-sent events, but {found}"
            raise Unavailable(problem) from None
        if isinstance(data, dict):
            raise_reported_error(data)
        if self._protocol:
            raise Unavailable(f"{self._place} sent no {self._protocol.name} stream, but {found}")
        self._take_session(data)
        return _read_json_reply(data, self._paths)

    def _events(self, response: Response) -> Iterator[tuple[Event, Any]]:
        """Each event with its data parsed, up to one that is sure to be the last."""
        for event in response.events():
            try:
                data = json.loads(event.data)
            except (ValueError, RecursionError):
                data = event.data
            self._take_session(data)
            yield event, data
            # After these, a service may stay connected. Any other end may be that of one step.
            if event.data == DONE or (self._done and _is_last_event(self._done, event, data)):
                return

    def _read_stream(self, events: Iterator[tuple[Event, Any]]) -> Reply:
        protocol = self._protocol
        if protocol is None:
            # Read as plain events, a protocol's stream would hide its calls.
            plain = _PlainStream(self._paths, self._done)
            # A stream may open with events that are no one protocol's, such as Vercel's "start".
            opening: list[tuple[Event, Any]] = []
            for event, data in events:
                if (kind := protocol_of(data)) is not None:
                    if plain.has_content:
                        raise ValueError(f"the stream mixes {kind.name} events with others")
                    protocol = kind()
                    events = itertools.chain(opening, [(event, data)], events)
                    break
                plain.add(event, data)
                if len(opening) < 10:
                    opening.append((event, data))
            else:
                return plain.finish(self._place)
        return protocol.read(
            data if isinstance(data, dict) else {"type": event.data} for event, data in events
        )

    def _take_session(self, data: Any) -> None:
        """Take the first id in a reply. A later event may have a call's id at the same path."""
        found = _at_path(data, self._session_from)
        if type(found) in (str, int) and found != "" and not self._has_session_of_turn:
            self.session = found
            self._has_session_of_turn = True


def _check_url(url: Any) -> None:
    if read_url(url) is None:
        # It is not quoted, since it may hold a password.
        raise SetupError(
            "HttpChat: the URL must look like http://localhost:8000/chat, with no user name or "
            "password; give those in headers="
        )
    if set(_PLACEHOLDER.findall(url)).difference(_IDS):
        raise SetupError('HttpChat: the only placeholders of a URL are "{session}", "{message_id}"')


def _check_names(**names: Any) -> None:
    for argument, name in names.items():
        if name is not None and not (isinstance(name, str) and name):
            raise SetupError(f"HttpChat: {argument} must be a name; found {name!r}")


def _start_protocol(name: Any) -> ChatProtocol | None:
    if name is None:
        return None
    if str(name) not in PROTOCOLS:
        raise SetupError(f'HttpChat: unknown protocol "{name}"; {suggest(str(name), PROTOCOLS)}')
    return PROTOCOLS[name]()


def _read_body(body: Any, *, has_protocol: bool) -> Any:
    """A checked copy of the `body` argument."""
    if body is None:
        return {} if has_protocol else _BODY
    if not isinstance(body, Mapping if has_protocol else Mapping | list):
        raise SetupError("HttpChat: body must be a mapping, which is sent as JSON")
    try:
        body = snapshot(body, strict=True)
    except (TypeError, ValueError) as error:
        raise SetupError(f"HttpChat: body must be JSON data: {error}") from None
    placeholders = _placeholders_in(body)
    if has_protocol and "messages" in body:
        raise SetupError('HttpChat: a protocol writes "messages" itself; remove it from body')
    if not has_protocol and not placeholders & {"text", "messages"}:
        raise SetupError(
            'HttpChat: body must have "{text}" or "{messages}" in it, or the service would '
            "never get the user's message"
        )
    return body


def _take_cookies(headers: dict[str, str]) -> dict[str, str]:
    """Take the cookies out of the headers, where they would displace those of the service."""
    cookies = {}
    for name in [name for name in headers if name.lower() == "cookie"]:
        for cookie in filter(str.strip, headers.pop(name).split(";")):
            key, _, value = cookie.strip().partition("=")
            cookies[key] = value
    return cookies


def _placeholders_in(body: Any) -> set[str]:
    if isinstance(body, dict | list):
        items = body.values() if isinstance(body, dict) else body
        return {name for item in items for name in _placeholders_in(item)}
    if not isinstance(body, str):
        return set()
    known = ("text", *_IDS, *_LISTS)
    names = set(_PLACEHOLDER.findall(body))
    for name in names:
        whole = body == f"{{{name}}}"
        if name in _LISTS and not whole:
            raise SetupError(f'HttpChat: "{{{name}}}" is a list, so it must be a value on its own')
        # Sent as it is, a misspelt "{session}" would put every conversation in one session.
        if name not in known and (whole or difflib.get_close_matches(name.lower(), known)):
            raise SetupError(
                f'HttpChat: body has the unknown placeholder "{{{name}}}"; use "{{text}}", '
                '"{session}", "{message_id}", "{history}" or "{messages}"'
            )
    return names


def _filled(body: Any, values: dict[str, Any]) -> Any:
    """The body with its placeholders replaced. What is put in is never itself looked at."""
    if isinstance(body, dict):
        return {key: _filled(item, values) for key, item in body.items()}
    if isinstance(body, list):
        return [_filled(item, values) for item in body]
    if not isinstance(body, str):
        return body
    if (whole := _PLACEHOLDER.fullmatch(body)) is not None:
        return values[whole[1]]
    return _in_text(body, values)


def _filled_as_text(fields: dict[str, str], values: dict[str, Any]) -> dict[str, str]:
    return {name: _in_text(text, values) for name, text in fields.items()}


def _in_text(text: str, values: dict[str, Any]) -> str:
    """The text with its placeholders replaced. A session that has no id yet is empty text."""

    def value_of(found: re.Match[str]) -> str:
        value = values.get(found[1], found[0])
        return "" if value is None else str(value)

    return _PLACEHOLDER.sub(value_of, text)


@attrs.frozen(kw_only=True)
class _Paths:
    """Where a service's JSON keeps each part of a reply: keys and list indexes, joined by dots."""

    answer: str
    tool_calls: str | None
    usage: str | None


def _at_path(data: Any, path: str | None) -> Any:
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


def _read_json_reply(data: Any, paths: _Paths) -> Reply:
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


def _fields_in(data: Any, paths: _Paths) -> dict[str, Any]:
    """What one JSON value has of a reply, under the keys of a session's own reply."""
    places = {**attrs.asdict(paths), "retrieval": "retrieval", "finish_reason": "finish_reason"}
    fields = {name: _at_path(data, path) for name, path in places.items()}
    fields = {name: value for name, value in fields.items() if value is not _ABSENT}
    if not isinstance(fields.get("retrieval"), dict) or "candidates" not in fields["retrieval"]:
        fields.pop("retrieval", None)
    if isinstance(fields.get("tool_calls"), dict):
        fields["tool_calls"] = [fields["tool_calls"]]
    return fields


def _has_calls(reply: Reply) -> bool:
    return any(message.calls for message in reply.messages)


def _lists_calls(data: Any, paths: _Paths) -> bool:
    """Whether the service says which calls were made, even if it says none.

    OpenAI's format alone does not say so: a service that imitates it runs its tools out of sight.
    """
    if paths.tool_calls is None:
        return False
    places = (paths.tool_calls, "choices.0.message.tool_calls", "choices.0.delta.tool_calls")
    return any(isinstance(_at_path(data, path), list) for path in places)


def _refuse_unread_call(data: Any, paths: _Paths) -> None:
    """A check that a tool was not called would pass on a call that nobody read."""
    # The fold looks for calls in the answer.
    if paths.tool_calls is None or holds_call(_at_path(data, paths.answer)):
        return
    if holds_call(data):
        raise ValueError(
            f'the service seems to report a tool call, but not under "{paths.tool_calls}": '
            f"{quoted(as_text(data))}. Give tool_calls= its place, or tool_calls=None to ignore it"
        )


def _no_answer(paths: _Paths, data: Any) -> Unavailable:
    hint = suggest(paths.answer, data) if isinstance(data, dict) and data else "check it"
    return Unavailable(
        f'the service\'s reply has no "{paths.answer}", which answer= names; {hint}. '
        f"It sent {quoted(as_text(data))}"
    )


def _is_last_event(done: str, event: Event, data: Any) -> bool:
    """Whether an event is the one that `done=` names."""
    return event.data == done or _is_named(done, event, data)


def _is_named(name: str, event: Event, data: Any) -> bool:
    """Whether an event has this name or type, or a flag of this name that is set."""
    return name in _names_of(event, data) or (isinstance(data, dict) and data.get(name) is True)


def _names_of(event: Event, data: Any) -> set[str]:
    fields = data if isinstance(data, dict) else {}
    return {event.name, *(str(fields[key]) for key in ("type", "event") if key in fields)}


class _PlainStream:
    """One turn's events, in no protocol. The answer's pieces are under its path, or plain text."""

    def __init__(self, paths: _Paths, done: str | bool | None) -> None:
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
            return _is_last_event(self._done, event, data)
        # A token may well be the word "done", so of the usual names only one counts as data.
        return event.data == DONE or any(_is_named(name, event, data) for name in _ENDS)

    def _add_tool_event(self, names: set[str], data: Any) -> bool:
        if "tool_result" in names:
            self._reader.add(_result_in(data))
        else:
            found = _at_path(data, self._paths.tool_calls)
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
