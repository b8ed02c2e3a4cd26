"""A ready session for any assistant behind an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import functools
import json
from typing import Any

from oloproof.integrations.chat import Chat
from oloproof.messages.fold import Reply
from oloproof.messages.streams import StreamReader
from oloproof.messages.vendors import read_vendor_response
from oloproof.model.errors import SetupError, Unavailable
from oloproof.providers import Settings, wire
from oloproof.providers.connection import Connection
from oloproof.providers.settings import COMPATIBLE
from oloproof.providers.transport import DONE, EVENT_STREAM, Response, quoted

# Sessions are made by users' fixtures, which know no run, yet must back off together.
_shared_connection = functools.lru_cache(maxsize=32)(Connection)


class OpenAIChat(Chat):
    """One conversation, with its own history. Its replies are never cached.

    With `base_url`, a key is sent only if `api_key_env` or `api_key` gives one; without, it talks
    to OpenAI. `settings` are `temperature`, `max_tokens`, `parameters`, `timeout`, `max_retries`,
    `headers` and `api_key`.
    """

    def __init__(
        self,
        *,
        model: str | None = None,
        base_url: str | None = None,
        system_prompt: str | None = None,
        api_key_env: str | None = None,
        stream: bool = False,
        greeting: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(greeting)
        if not model or not isinstance(system_prompt, str | None) or "provider" in settings:
            raise SetupError(
                'OpenAIChat takes model="NAME", a string as system_prompt, and base_url rather '
                "than provider"
            )
        if not isinstance(stream, bool):
            raise SetupError(f"OpenAIChat: stream must be True or False; found {stream!r:.80}")
        settings |= {
            "provider": COMPATIBLE if base_url else "openai",
            "model": model,
            "base_url": base_url,
            "api_key_env": False if base_url and api_key_env is None else api_key_env,
        }
        own = ("system_prompt", "stream", "greeting")
        self._settings = Settings.read("OpenAIChat", settings, own)
        self._connection = _shared_connection(self._settings.endpoint("OpenAIChat"))
        self._stream = stream
        self._system_prompt = system_prompt
        self._history: list[dict[str, Any]] = []
        if system_prompt:
            self._history.append({"role": "system", "content": system_prompt})

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        self._history += messages

    def ask(self, text: str) -> dict[str, Any]:
        """The reply, as its user would get it. One that reached the token limit says so."""
        settings = self._settings
        messages = [*self._history, {"role": "user", "content": text}]
        body = wire.request_body(
            self._connection.endpoint,
            messages,
            temperature=settings.temperature,
            max_tokens=settings.max_tokens,
        )
        if self._stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        body = wire.with_parameters(body, settings.parameters)
        with self._connection.post(body, settings, optional=["stream_options"]) as response:
            reply = self._read(response)
        model = self._connection.endpoint.model
        # The name that was asked for is the one that the project has a price for.
        reply.usages = [usage and usage | {"model": model} for usage in reply.usages or ()]
        mapping = reply.mapping()
        # No tool is run here, and servers refuse a history with calls that have no results.
        self._history = [*messages, {"role": "assistant", "content": mapping["answer"] or ""}]
        return mapping

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are unknown unless `parameters` lists some, since a server may have its own."""
        tools = self._settings.parameters.get("tools")
        return {"tools": tools, "instructions": self._system_prompt or None}

    def _read(self, response: Response) -> Reply:
        problem = f"{self._connection.endpoint} sent no chat completion"
        try:
            if response.media_type == EVENT_STREAM:
                reply = _read_stream(response)
            else:
                text = response.text()
                problem += f": {quoted(text)}"
                reply = read_vendor_response(json.loads(text))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise Unavailable(f"{problem} ({error})") from None
        if reply is None:
            raise Unavailable(problem)
        return reply


def _read_stream(response: Response) -> Reply | None:
    reader = StreamReader()
    for _, data in response.events():
        if data == DONE:
            break
        if data:
            reader.add(json.loads(data))
    return None if reader.only_text else reader.finish()
