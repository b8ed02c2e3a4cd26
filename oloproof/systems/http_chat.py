"""`HttpChat`, the ready session for an assistant behind an HTTP endpoint of its own.

After the session come the filling of placeholders, and the readers of a service's own JSON and
events. AG-UI and Vercel's stream are in `http_protocols`.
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
from oloproof.messages.fields import as_list, embedded_json, fields_of, take, take_id
from oloproof.messages.fold import Reply
from oloproof.messages.own import read_own_reply, understanding
from oloproof.messages.parts import take_outcome
from oloproof.messages.records import Message, ToolResult, calls_in
from oloproof.messages.streams import StreamReader
from oloproof.messages.unread import holds_call
from oloproof.messages.vendors import is_vendor_event, raise_reported_error, read_vendor_response
from oloproof.model.codec import snapshot
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import suggest
from oloproof.providers.settings import read_headers, read_url
from oloproof.providers.transport import DONE, EVENT_STREAM, Response, Transport, quoted
from oloproof.systems.http_protocols import PROTOCOLS, new_id

_BODY = {"session": "{session}", "text": "{text}"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_IDS = ("session", "message_id")
_LISTS = ("history", "messages")
_ABSENT = object()

# The names that services usually give their events, as an event's name or as its `type`.
_ENDS = ("done", "end", "final", "finish", "finished", "complete", "completed", "close", DONE)
_TEXT_EVENTS = frozenset(("message", "token", "delta", "text", "chunk", "content"))
_TOOL_EVENTS = frozenset(("tool_call", "tool_calls", "tool_use", "tool", "tool_result"))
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
        _check_names(answer=answer or "", done=None if done is False else done, protocol=protocol)
        if type(timeout) not in (int, float) or not 0 < timeout <= 86_400:
            raise SetupError(f"HttpChat: timeout must be seconds, up to a day; found {timeout!r}")
        if not isinstance(headers, Mapping | None):
            raise SetupError("HttpChat: headers must be a mapping of names to their values")
        if protocol and protocol not in PROTOCOLS:
            hint = suggest(protocol, PROTOCOLS)
            raise SetupError(f'HttpChat: unknown protocol "{protocol}"; {hint}')
        self._protocol = PROTOCOLS[protocol]() if protocol else None
        self._body = _read_body(body, has_protocol=bool(protocol))
        self.session: Any = new_id() if session_from is None or protocol else None
        """What stands for "{session}". With `session_from`, it is the service's own id."""
        self._session_from = session_from
        self._has_session_of_turn = False
        self._url = url
        self._place = url.partition("?")[0]  # The query may hold a key.
        self._layout = _Layout(answer=answer, tool_calls=tool_calls, usage=usage, done=done)
        self._timeout = timeout
        self._headers = {"Accept": f"application/json, {EVENT_STREAM}"}
        self._headers |= read_headers("HttpChat", headers or {})
        self._transport = Transport(self._take_cookies())
        self._history: list[dict[str, Any]] = []

    def _take_cookies(self) -> dict[str, str]:
        """Take the cookies out of the headers, where they would displace those of the service."""
        cookies = {}
        for name in [name for name in self._headers if name.lower() == "cookie"]:
            for cookie in filter(str.strip, self._headers.pop(name).split(";")):
                key, _, value = cookie.strip().partition("=")
                cookies[key] = _in_text(value, {"session": self.session})
        return cookies

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        only_greeting = messages == [{"role": "assistant", "content": self._greeting}]
        if self._protocol:
            self._protocol.remember(messages)
        elif not only_greeting and not _sends(self._body, *_LISTS):
            raise SetupError(
                'the case has a "history", which HttpChat has no way to send; put "{history}" or '
                '"{messages}" in its body'
            )
        self._history = messages

    def ask(self, text: str) -> dict[str, Any]:
        """Send a message. It denies the calls that wait for approval."""
        return self._send(text, approved=False)

    def answer_approval(self, approved: bool) -> dict[str, Any]:
        """Approve or deny the calls that wait, and give the reply that follows."""
        if self._protocol is None:
            raise SetupError(
                'HttpChat can answer an approval only with protocol="ag-ui" or "vercel"; for '
                "another service, script the answer as a message"
            )
        return self._send(None, approved)

    def _send(self, text: str | None, approved: bool) -> dict[str, Any]:
        messages = [*self._history, {"role": "user", "content": text or ""}]
        ids = {"session": self.session, "message_id": new_id()}
        said = {"text": text or "", "history": self._history, "messages": messages}
        body = _filled(self._body, ids | said)
        if self._protocol:
            request = self._protocol.request(self.session, ids["message_id"], text, approved)
            # A given state is only where the conversation starts; the agent then changes it.
            body = request | body | ({"state": request["state"]} if request.get("state") else {})
        url = _in_text(self._url, ids | {"session": quote(str(self.session or ""), safe="")})
        headers = {name: _in_text(value, ids) for name, value in self._headers.items()}
        self._has_session_of_turn = False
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
        answer = "" if reply["answer"] is None else as_text(reply["answer"])
        self._history = [*messages, {"role": "assistant", "content": answer}]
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
        if self._protocol:
            raise Unavailable(f"{self._place} sent no {self._protocol.name} stream, but {found}")
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            problem = f"{self._place} sent neither JSON nor server-sent events, but {found}"
            raise Unavailable(problem) from None
        self._take_session(data)
        return self._layout.read_json(data)

    def _events(self, response: Response) -> Iterator[_Event]:
        """Each event, up to one that is sure to be the last."""
        done = self._layout.done
        for event in itertools.starmap(_Event, response.events()):
            self._take_session(event.data)
            yield event
            # After these, a service may stay connected. Any other end may be that of one step.
            if event.text == DONE or (done and event.is_end(done)):
                return

    def _read_stream(self, events: Iterator[_Event]) -> Reply:
        if self._protocol:
            return self._protocol.read(event.typed for event in events)
        plain = _PlainStream(self._layout)
        about_calls: list[_Event] = []
        for event in events:
            # Read as plain events, a protocol's stream would hide its calls.
            for protocol in PROTOCOLS.values():
                if protocol.claims(str(event.fields.get("type")), event.fields):
                    if plain.has_content:
                        raise ValueError(f"the stream mixes {protocol.name} events with others")
                    stream = itertools.chain(about_calls, [event], events)
                    return protocol().read(one.typed for one in stream)
            if "toolCallId" in event.fields:
                about_calls.append(event)
            plain.add(event)
        return plain.finish(self._place)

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
    if has_protocol and "messages" in body:
        raise SetupError('HttpChat: a protocol writes "messages" itself; remove it from body')
    if not _sends(body, "text", "messages") and not has_protocol:
        raise SetupError(
            'HttpChat: body must have "{text}" or "{messages}" in it, or the service would '
            "never get the user's message"
        )
    return body


def _sends(body: Any, *names: str) -> bool:
    """Whether a body has any of these placeholders. It is filled in, and so checked, to see."""
    blank = dict.fromkeys(("text", *_IDS, *_LISTS), "")
    return bool(_filled(body, blank) != _filled(body, blank | dict.fromkeys(names, "something")))


def _filled(body: Any, values: dict[str, Any]) -> Any:
    """The body with its placeholders replaced. What is put in is never itself looked at."""
    if isinstance(body, dict):
        return {key: _filled(item, values) for key, item in body.items()}
    if isinstance(body, list):
        return [_filled(item, values) for item in body]
    if not isinstance(body, str):
        return body
    whole = _PLACEHOLDER.fullmatch(body)
    for name in _PLACEHOLDER.findall(body):
        if name in _LISTS and not whole:
            raise SetupError(f'HttpChat: "{{{name}}}" is a list, so it must be a value on its own')
        # Sent as it is, a misspelt "{session}" would put every conversation in one session.
        if name not in values and (whole or difflib.get_close_matches(name.lower(), values)):
            raise SetupError(
                f'HttpChat: body has the unknown placeholder "{{{name}}}"; use "{{text}}", '
                '"{session}", "{message_id}", "{history}" or "{messages}"'
            )
    return values[whole[1]] if whole else _in_text(body, values)


def _in_text(text: str, values: dict[str, Any]) -> str:
    """The text with its placeholders replaced. A session that has no id yet is empty text."""
    texts = {name: "" if value is None else value for name, value in values.items()}
    return _PLACEHOLDER.sub(lambda found: str(texts.get(found[1], found[0])), text)


def _at_path(data: Any, path: str | None) -> Any:
    """The value at some keys and list indexes, which are joined by dots, or else `_ABSENT`."""
    if path is None:
        return _ABSENT
    if isinstance(data, dict) and path in data:
        return data[path]
    try:
        for step in path.split("."):
            data = data[int(step) if isinstance(data, list) else step]
    except (LookupError, TypeError, ValueError):
        return _ABSENT
    return data


@attrs.frozen(kw_only=True)
class _Layout:
    """The paths at which a service keeps each part of a reply, and the name of its last event."""

    answer: str
    tool_calls: str | None
    usage: str | None
    done: str | Literal[False] | None

    def read_json(self, data: Any) -> Reply:
        """Raises `Unavailable` for a reply that reports an error or has no answer."""
        if isinstance(data, dict):
            raise_reported_error(data)
        fields = self.fields_in(data)
        reply = read_own_reply({"answer": None, **fields})
        if (response := read_vendor_response(data)) is not None:
            # The service may have put more beside a model's response, under the user's paths.
            if not calls_in(response.messages):
                response.messages[:0] = [message.without_text() for message in reply.messages]
            reply = attrs.evolve(response, answer=fields.get("answer"), retrieval=reply.retrieval)
        elif "answer" not in fields and not fields.get("tool_calls"):
            raise self.no_answer(data)
        return self.with_calls_checked(reply, self.lists_calls(data), data)

    def fields_in(self, data: Any) -> dict[str, Any]:
        """What one JSON value has of a reply, under the keys of a session's own reply."""
        paths = {"answer": self.answer, "tool_calls": self.tool_calls, "usage": self.usage}
        paths["finish_reason"] = "finish_reason"
        if _at_path(data, "retrieval.candidates") is not _ABSENT:
            paths["retrieval"] = "retrieval"
        fields = {name: _at_path(data, path) for name, path in paths.items()}
        if isinstance(fields["tool_calls"], dict):
            fields["tool_calls"] = [fields["tool_calls"]]
        return {name: value for name, value in fields.items() if value is not _ABSENT}

    def lists_calls(self, data: Any) -> bool:
        """Whether the service says which calls were made, even if it says none.

        OpenAI's format alone does not: a service that imitates it runs its tools out of sight.
        """
        paths = (self.tool_calls, "choices.0.message.tool_calls", "choices.0.delta.tool_calls")
        return bool(self.tool_calls) and any(isinstance(_at_path(data, p), list) for p in paths)

    def with_calls_checked(self, reply: Reply, is_listed: bool, data: Any) -> Reply:
        """A check that a tool was not called must not pass on a call in `data` that nobody read."""
        has_calls = bool(calls_in(reply.messages))
        # A status may only repeat a call that was read, and the fold looks for calls in the answer.
        is_read = has_calls or holds_call(_at_path(data, self.answer))
        if self.tool_calls and not is_read and holds_call(data):
            raise ValueError(
                f'the service seems to report a tool call, but not under "{self.tool_calls}": '
                f"{quoted(as_text(data))}. Give tool_calls= its place, or tool_calls=None to "
                "ignore it"
            )
        return attrs.evolve(reply, calls_reported=has_calls or is_listed)

    def no_answer(self, data: Any) -> Unavailable:
        hint = suggest(self.answer, data) if isinstance(data, dict) and data else "check it"
        return Unavailable(
            f'the service\'s reply has no "{self.answer}", which answer= names; {hint}. '
            f"It sent {quoted(as_text(data))}"
        )


class _Event:
    """A server-sent event, with its text read as JSON where it is that."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self.data = embedded_json(text)
        self.fields: dict[str, Any] = self.data if isinstance(self.data, dict) else {}
        self.names = {name, *(str(self.fields[k]) for k in ("type", "event") if k in self.fields)}

    @property
    def typed(self) -> dict[str, Any]:
        """The event as a protocol takes it, for which a text such as "[DONE]" is a type."""
        return self.fields or {"type": self.text}

    def is_end(self, done: str | Literal[False] | None) -> bool:
        """Whether it has the name of a last event, or a flag of that name which is set."""
        ends = (done,) if done else _ENDS
        is_named = any(end in self.names or self.fields.get(end) is True for end in ends)
        # A token may well be the word "done", so of the usual names only one counts as data.
        return is_named or self.text == (done or DONE)


class _PlainStream:
    """One turn's events, in no protocol. The answer's pieces are under its path, or plain text."""

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout
        self._reader = StreamReader()
        self._ended = False
        """An agent may mark the end of each of its steps, so more of the reply undoes an end."""
        self._lists_calls = False
        self._from_vendor = False
        self._has_answer = False
        self._calls: list[dict[str, Any]] = []
        self._last_piece: tuple[set[str], str] | None = None
        """The names of the last event that had text under the answer's path, and that text."""
        self._texts: list[str] = []
        """The events of plain text, which are the answer only if no other event has one."""
        self._first_text_at: float | None = None
        self._unread: Any = None
        """The last event that may have been meant as the answer, for the error that has none."""
        self._with_call: Any = None
        """The data of the first event, other than a tool's, that seems to hold a call."""

    @property
    def has_content(self) -> bool:
        return any((self._has_answer, self._from_vendor, self._calls, self._texts, self._with_call))

    def add(self, event: _Event) -> None:
        if "error" in event.names:
            raise_reported_error({"error": event.fields.get("error") or event.data or "no details"})
        is_end = event.is_end(self._layout.done)
        self._lists_calls = self._lists_calls or self._layout.lists_calls(event.data)
        if event.names & _TOOL_EVENTS:
            self._add_tool_event(event)
        elif is_vendor_event(event.data):
            raise_reported_error(event.fields)
            self._from_vendor = True
            self._reader.add(event.data)
        else:
            self._add_other(event, is_end)
        self._ended = self._ended or is_end

    def _add_tool_event(self, event: _Event) -> None:
        if self._layout.tool_calls is None:
            return  # It may have a key with the answer's name, and yet the user never saw it.
        self._ended = False
        if "tool_result" in event.names:
            self._reader.add(_result_in(event.data))
        else:
            found = _at_path(event.data, self._layout.tool_calls)
            self._add_calls(event.data if found is _ABSENT else found, is_end=False)

    def _add_other(self, event: _Event, is_end: bool) -> None:
        raise_reported_error(event.fields)
        # Text, such as reasoning, may only speak of a call.
        if self._with_call is None and not isinstance(event.data, str) and holds_call(event.data):
            self._with_call = event.data
        if event.names & _UNSAID_EVENTS:
            return
        if fields := self._layout.fields_in(event.fields):
            self._add_fields(fields, event.names, is_end)
        elif is_end:
            return
        elif isinstance(event.data, dict):
            self._unread = event.data
        elif event.name not in (*_TEXT_EVENTS, self._layout.answer):
            self._unread = {"event": event.name, "data": event.text}
        else:
            self._texts.append(event.text)
            self._first_text_at = self._first_text_at or time.perf_counter()
            self._ended = False

    def _add_fields(self, fields: dict[str, Any], names: set[str], is_end: bool) -> None:
        answer = fields.get("answer")
        calls = fields.pop("tool_calls", None)
        self._ended = self._ended and not (answer or calls)
        self._has_answer = self._has_answer or answer not in (None, "")
        self._add_calls(calls or [], is_end)
        if isinstance(answer, str) and answer:
            kind = names | {"done"} if is_end else names
            last_kind, last_text = self._last_piece or (kind, "")
            # Text that comes again in another kind of event is the whole message, and no piece.
            if kind != last_kind and answer.startswith(last_text):
                self._reader.add(Message("assistant", [fields.pop("answer")]))
            self._last_piece = (kind, answer)
        if fields:
            self._reader.add({"answer": None, **fields})

    def _add_calls(self, calls: Any, is_end: bool) -> None:
        # The last event often lists every call again, by then perhaps with its result.
        earlier = iter(list(self._calls) if is_end else ())
        for call in as_list(calls):
            if isinstance(call, dict):
                call = {key: value for key, value in call.items() if key not in ("type", "event")}
            before = next(earlier, {})
            said = before.keys() - {"status"}
            if not before or any(call.get(key) != before[key] for key in said):
                self._reader.add({"tool_calls": [call]})
                self._calls.append(call)
            elif call != before:
                self._reader.add(_result_in(call))

    def finish(self, place: str) -> Reply:
        """The reply. Raises `Unavailable` if the stream was cut off, or has no answer."""
        done = self._layout.done
        # A proxy may end a broken stream cleanly, so only an event shows that the reply is whole.
        # A vendor's reader knows by itself whether its stream ended.
        ends_by_itself = self._from_vendor and done is None and not self._has_answer
        if not (self._ended or ends_by_itself or done is False):
            raise Unavailable(
                f"the stream from {place} was cut off: it has no last event, such as "
                f'"{done or DONE}". If the service has another, name that in done=; if it has '
                "none, give done=False"
            )
        is_plain = not (self._has_answer or self._from_vendor)
        if is_plain and self._texts:
            # Tokens are often sent as JSON strings, which keeps their spaces and line breaks.
            is_json = all(text.startswith('"') for text in self._texts)
            self._reader.add("".join(map(embedded_json, self._texts) if is_json else self._texts))
        elif is_plain and self._unread is not None and not self._calls:
            raise self._layout.no_answer(self._unread)
        reply = self._reader.finish()
        if is_plain and self._texts:
            reply.first_token_at = min(filter(None, [self._first_text_at, reply.first_token_at]))
        return self._layout.with_calls_checked(reply, self._lists_calls, self._with_call)


def _result_in(data: Any) -> ToolResult:
    """The result in an event, whose other keys are the service's own business."""
    fields = fields_of(data) if isinstance(data, dict) else {"result": data}
    outcome = take_outcome(fields, take(fields, "result", "output", "content"))
    call_id = take_id(fields, "tool_call_id", "call_id", "tool_use_id", "id")
    return attrs.evolve(outcome, id=call_id, name=take_id(fields, "name", "tool_name", "tool"))
