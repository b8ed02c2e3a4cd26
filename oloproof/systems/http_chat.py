"""A ready session for an assistant behind an HTTP endpoint of its own."""

from __future__ import annotations

import difflib
import json
import re
import uuid
from collections.abc import Mapping
from typing import Any

from oloproof.integrations.chat import Chat
from oloproof.model.codec import snapshot
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.providers.credentials import read_headers, read_url
from oloproof.providers.transport import EVENT_STREAM, Response, Transport, quoted
from oloproof.systems.http_replies import EventReply, Paths, read_json_reply
from oloproof.systems.replies import understanding

_BODY = {"session": "{session}", "text": "{text}"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_WORDS = ("session", "text")
_LISTS = ("history", "messages")


class HttpChat(Chat):
    """One conversation with a service that answers a POST with JSON or server-sent events.

    In `body`, "{text}" is the user's message and "{session}" this conversation's id; "{history}"
    is the list of earlier messages, and "{messages}" that list with the new one. `answer`,
    `tool_calls` and `usage` are paths in the reply, such as "data.reply". `done` names the event
    without which a stream is cut off. A turn is sent once, whatever goes wrong.
    """

    def __init__(
        self,
        url: str,
        body: Mapping[str, Any] | None = None,
        answer: str = "reply",
        headers: Mapping[str, str] | None = None,
        *,
        tool_calls: str | None = "tool_calls",
        usage: str | None = "usage",
        done: str | None = None,
        timeout: float = 120,
        greeting: str | None = None,
    ) -> None:
        super().__init__(greeting)
        _check_arguments(
            url, timeout, answer=answer, tool_calls=tool_calls, usage=usage, done=done or None
        )
        if not isinstance(body, Mapping | list | None):
            raise SetupError("HttpChat: body must be a mapping, which is sent as JSON")
        self.session = str(uuid.uuid4())
        """What stands for "{session}"."""
        try:
            self._body = snapshot(_BODY if body is None else body, strict=True)
        except (TypeError, ValueError) as error:
            raise SetupError(f"HttpChat: body must be JSON data: {error}") from None
        self._placeholders = _placeholders_in(self._body)
        if not self._placeholders & {"text", "messages"}:
            raise SetupError(
                'HttpChat: body must have "{text}" or "{messages}" in it, or the service would '
                "never get the user's message"
            )
        self._paths = Paths(answer=answer, tool_calls=tool_calls, usage=usage)
        self._done = done
        if not isinstance(headers, Mapping | None):
            raise SetupError("HttpChat: headers must be a mapping of names to their values")
        self._url = url
        self._place = url.partition("?")[0]
        self._timeout = timeout
        self._headers = {"Accept": f"application/json, {EVENT_STREAM}"}
        self._headers |= read_headers("HttpChat", headers or {})
        self._transport = Transport(_take_cookies(self._headers, self.session))
        self._history: list[dict[str, Any]] = []

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        only_greeting = messages == [{"role": "assistant", "content": self._greeting}]
        if not only_greeting and not self._placeholders.intersection(_LISTS):
            raise SetupError(
                'the case has a "history", which HttpChat has no way to send; put "{history}" or '
                '"{messages}" in its body'
            )
        self._history = messages

    def ask(self, text: str) -> dict[str, Any]:
        messages = [*self._history, {"role": "user", "content": text}]
        values = {
            "session": self.session,
            "text": text,
            "history": self._history,
            "messages": messages,
        }
        url = _filled(self._url, values)
        headers = _filled(self._headers, values)
        body = _filled(self._body, values)
        with (
            self._transport.post(url, body, lambda: headers, self._timeout) as response,
            understanding(f"HttpChat at {self._place}"),
        ):
            self._check_status(response)
            is_stream = response.media_type == EVENT_STREAM
            reply = self._read_events(response) if is_stream else self._read_json(response)
        said = "" if reply["answer"] is None else as_text(reply["answer"])
        self._history = [*messages, {"role": "assistant", "content": said}]
        return reply

    def _check_status(self, response: Response) -> None:
        if 200 <= response.status < 300:
            return
        problem = f"{self._place} answered HTTP {response.status}: {quoted(response.text())}"
        if 300 <= response.status < 400:
            problem += ". A redirect is never followed, so give its target as the URL"
        raise Unavailable(problem)

    def _read_json(self, response: Response) -> dict[str, Any]:
        text = response.text()
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            raise Unavailable(
                f"{self._place} sent neither JSON nor server-sent events, but "
                f"{response.media_type or 'this'}: {quoted(text)}"
            ) from None
        return read_json_reply(data, self._paths)

    def _read_events(self, response: Response) -> dict[str, Any]:
        events = EventReply(self._paths, self._done or None)
        reply = events.read(response.events())
        if not events.ended and self._done is not False:
            raise Unavailable(
                f"the stream from {self._place} was cut off: it has no last event, such as "
                f'"{self._done or "[DONE]"}". If the service has another, name that in done='
            )
        return reply


def _check_arguments(url: Any, timeout: Any, **paths: Any) -> None:
    if read_url(url) is None:
        # It is not quoted, since it may hold a password.
        raise SetupError(
            "HttpChat: the URL must look like http://localhost:8000/chat, with no user name or "
            "password; give those in headers="
        )
    if set(_PLACEHOLDER.findall(url)) - {"session"}:
        raise SetupError('HttpChat: the only placeholder that a URL may have is "{session}"')
    if type(timeout) not in (int, float) or not 0 < timeout <= 86_400:
        raise SetupError(f"HttpChat: timeout must be seconds, up to a day; found {timeout!r}")
    for name, path in paths.items():
        if not (isinstance(path, str) and path) and (path is not None or name == "answer"):
            raise SetupError(f"HttpChat: {name} must be a name; found {path!r}")


def _placeholders_in(body: Any) -> set[str]:
    if isinstance(body, dict | list):
        items = body.values() if isinstance(body, dict) else body
        return {name for item in items for name in _placeholders_in(item)}
    if not isinstance(body, str):
        return set()
    known = (*_WORDS, *_LISTS)
    names = set(_PLACEHOLDER.findall(body))
    for name in names:
        whole = body == f"{{{name}}}"
        if name in _LISTS and not whole:
            raise SetupError(f'HttpChat: "{{{name}}}" is a list, so it must be a value on its own')
        # Sent as it is, a misspelt "{session}" would put every conversation in one session.
        if name not in known and (whole or difflib.get_close_matches(name.lower(), known)):
            raise SetupError(
                f'HttpChat: body has the unknown placeholder "{{{name}}}"; use "{{text}}", '
                '"{session}", "{history}" or "{messages}"'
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
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), body)


def _take_cookies(headers: dict[str, str], session: str) -> dict[str, str]:
    """Take the cookies out of the headers, where they would displace those of the service."""
    cookies = {}
    for name in [name for name in headers if name.lower() == "cookie"]:
        for cookie in filter(str.strip, headers.pop(name).split(";")):
            key, _, value = cookie.strip().partition("=")
            cookies[key] = value.replace("{session}", session)
    return cookies
