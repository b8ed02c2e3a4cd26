"""A ready session for any assistant behind an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import functools
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from oloproof.messages.live_reply import ReplyMapping, ending
from oloproof.messages.live_vendors import CompletionChunks
from oloproof.model.conversation import read_tool_call
from oloproof.model.errors import SetupError, Unavailable
from oloproof.providers import Settings, wire
from oloproof.providers.connection import Connection
from oloproof.providers.settings import COMPATIBLE
from oloproof.systems.chat import Chat
from oloproof.systems.events import DONE, read_events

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
        self._history: list[dict[str, Any]] = []
        if system_prompt:
            self._history.append({"role": "system", "content": system_prompt})

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        self._history += messages

    def ask(self, text: str) -> dict[str, Any]:
        """The reply, as its user would get it: a refusal or a cut-off answer is the answer."""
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
        reply = ReplyMapping()
        if self._stream:
            completion, reply.first_token_at = self._streamed(body)
        else:
            completion = self._connection.complete(body, settings.timeout, settings.max_retries)
        reply["answer"] = completion.text or completion.refusal
        if usage := self._usage(completion):
            reply["usage"] = usage
        if completion.tool_calls:
            reply["tool_calls"] = [read_tool_call(call) for call in completion.tool_calls]
        reply |= ending(completion.stop)
        # No tool is run here, and servers refuse a history with calls that have no results.
        self._history = [*messages, {"role": "assistant", "content": reply["answer"] or ""}]
        return reply

    def _usage(self, completion: wire.Completion) -> dict[str, Any]:
        usage: dict[str, Any] = {}
        if completion.input_tokens or completion.output_tokens:
            usage["input_tokens"] = completion.input_tokens
            usage["output_tokens"] = completion.output_tokens
            usage["model"] = self._connection.endpoint.model
        if completion.cost is not None:
            usage["cost"] = completion.cost
        return usage

    def _streamed(self, body: dict[str, Any]) -> tuple[wire.Completion, float | None]:
        """The completion, and when its first words came."""
        endpoint = self._connection.endpoint
        pieces = self._connection.stream(body, self._settings.timeout, self._settings.max_retries)
        first = next(pieces, b"")
        if first.startswith(b"{"):  # The server cannot stream, and sent it all at once.
            return wire.read_completion(endpoint, first.decode(errors="replace")), None
        try:
            whole, first_token_at = _gather(itertools.chain([first], pieces))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise Unavailable(f"{endpoint} sent no stream of chat completions") from None
        except Unavailable as error:
            raise Unavailable(endpoint.credentials.redact(str(error))) from None
        return wire.read_completion(endpoint, json.dumps(whole)), first_token_at


def _gather(pieces: Iterator[bytes]) -> tuple[dict[str, Any], float | None]:
    chunks = CompletionChunks()
    first_token_at = None
    for event in read_events(pieces):
        if event.data and event.data != DONE and chunks.add(json.loads(event.data)):
            first_token_at = first_token_at or time.perf_counter()
    return chunks.whole(), first_token_at
