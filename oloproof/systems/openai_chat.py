"""A ready session for any assistant behind an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import functools
from typing import Any, Self

from oloproof.model.conversation import read_tool_call
from oloproof.model.errors import SetupError
from oloproof.providers import Settings, wire
from oloproof.providers.link import Link
from oloproof.providers.settings import COMPATIBLE

# Sessions are made by users' fixtures, which know no run, yet must back off together.
_shared_link = functools.lru_cache(maxsize=32)(Link)


class OpenAIChat:
    """One conversation, with its own history. Its replies are never cached.

    With `base_url`, a key is sent only if `api_key_env` names one; without, it talks to OpenAI.
    `settings` are `temperature`, `max_tokens`, `parameters`, `timeout` and `max_retries`.
    """

    def __init__(
        self,
        *,
        model: str | None = None,
        base_url: str | None = None,
        system_prompt: str | None = None,
        api_key_env: str | None = None,
        **settings: Any,
    ) -> None:
        if not model or not isinstance(system_prompt, str | None) or "provider" in settings:
            raise SetupError(
                'OpenAIChat takes model="NAME", a string as system_prompt, and base_url rather '
                "than provider"
            )
        settings |= {
            "provider": COMPATIBLE if base_url else "openai",
            "model": model,
            "base_url": base_url,
            "api_key_env": False if base_url and api_key_env is None else api_key_env,
        }
        self._settings = Settings.read("OpenAIChat", settings, ("system_prompt",))
        self._link = _shared_link(self._settings.endpoint("OpenAIChat"))
        self._history = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def ask(self, text: str) -> dict[str, Any]:
        """The reply, as its user would get it: a refusal or a cut-off answer is the answer."""
        settings, messages = self._settings, [*self._history, {"role": "user", "content": text}]
        body = wire.request_body(
            self._link.endpoint,
            messages,
            temperature=settings.temperature,
            max_tokens=settings.max_tokens,
        )
        body = wire.with_parameters(body, settings.parameters)
        completion = self._link.complete(body, settings.timeout, settings.max_retries)
        answer = completion.text or completion.refusal
        reply: dict[str, Any] = {"answer": answer}
        if completion.input_tokens or completion.output_tokens:
            reply["usage"] = {
                "input_tokens": completion.input_tokens,
                "output_tokens": completion.output_tokens,
            }
        if completion.tool_calls:
            reply["tool_calls"] = [read_tool_call(call) for call in completion.tool_calls]
        if completion.stop not in (None, "tool_calls"):
            reply["finish_reason"] = completion.stop
        # No tool is run here, and servers refuse a history with calls that have no results.
        self._history = [*messages, {"role": "assistant", "content": answer or ""}]
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Nothing to release: connections belong to the endpoint, and serve the next session."""
