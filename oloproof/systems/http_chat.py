"""A ready session for an assistant behind an HTTP endpoint of its own."""

from __future__ import annotations

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal
from urllib.parse import quote

from oloproof.integrations.chat import Chat
from oloproof.messages import Reply, raise_reported_error
from oloproof.messages.own import understanding
from oloproof.model.codec import snapshot
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import suggest
from oloproof.providers.settings import read_headers, read_url
from oloproof.providers.transport import DONE, EVENT_STREAM, Event, Response, Transport, quoted
from oloproof.systems.http_protocols import PROTOCOLS, ChatProtocol, new_id, protocol_of
from oloproof.systems.http_replies import (
    Paths,
    PlainStream,
    at_path,
    is_last_event,
    read_json_reply,
)

_BODY = {"session": "{session}", "text": "{text}"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_IDS = ("session", "message_id")
_LISTS = ("history", "messages")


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
        self._paths = Paths(answer=answer, tool_calls=tool_calls, usage=usage)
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
        return read_json_reply(data, self._paths)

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
            if event.data == DONE or (self._done and is_last_event(self._done, event, data)):
                return

    def _read_stream(self, events: Iterator[tuple[Event, Any]]) -> Reply:
        protocol = self._protocol
        if protocol is None:
            # Read as plain events, a protocol's stream would hide its calls.
            plain = PlainStream(self._paths, self._done)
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
        found = at_path(data, self._session_from)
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
