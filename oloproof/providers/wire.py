"""The OpenAI and Anthropic wire formats: request bodies, and what a successful reply says."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import attrs

from oloproof.model.errors import Unavailable
from oloproof.providers.failures import EmptyReply
from oloproof.providers.settings import COMPATIBLE, Endpoint

_CUT_OFF = "the reply was cut off at the token limit; raise max_tokens, which reasoning also uses"
_STOPS = {
    "length": _CUT_OFF,
    "max_tokens": _CUT_OFF,
    "content_filter": "the provider's content filter withheld the reply",
    "refusal": "the model refused",
    "error": "the provider failed in the middle of the reply",
    "model_context_window_exceeded": "the reply overflowed the model's context",
}
_IDEOGRAPH = "[\u3400-\u9fff\uac00-\ud7af]"  # With Hangul, but not kana, which merge freely.
_MARK = r"!-/:-@\[-`{-~"  # ASCII only, as \w would split Hindi words at each vowel sign.
_PIECE = rf"[{_MARK}]?[^\s\d{_MARK}]+|\d{{1,3}}|[{_MARK}]+"


@attrs.frozen(kw_only=True)
class Completion:
    """A reply without its reasoning."""

    text: str | None
    stop: str | None = None
    """The provider's reason, unless the model simply finished."""
    refusal: str | None = None
    tool_calls: list[Any] = attrs.Factory(list)
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """What a gateway says that it charged."""

    def whole_text(self) -> str:
        """The text, provided that the model finished it."""
        if self.refusal:
            raise Unavailable(f"the model refused: {self.refusal!r:.200}")
        if self.stop is not None:
            cause = _STOPS.get(self.stop.partition(":")[0], "the model did not finish")
            raise Unavailable(f"{cause} (stop reason {self.stop!r:.80})")
        if not self.text or self.text.isspace():
            raise EmptyReply("the reply has no text")
        return self.text


def headers(endpoint: Endpoint, key: str) -> dict[str, str]:
    """A request's headers. Of two names that differ only by case, `requests` sends the later."""
    own = {"Content-Type": "application/json"}
    if endpoint.provider == "anthropic":
        own["anthropic-version"] = "2023-06-01"
    return own | dict(endpoint.credentials.headers_with(key))


def request_body(
    endpoint: Endpoint,
    messages: list[dict[str, str]],
    *,
    schema: dict[str, Any] | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
) -> dict[str, Any]:
    """With a schema, `messages` is one system message and one user message."""
    body: dict[str, Any] = {
        "model": endpoint.model,
        "messages": messages,
        "temperature": temperature,
    }
    form = {"type": "json_schema"}
    if endpoint.provider == "anthropic":
        body |= {"system": messages[0]["content"], "messages": messages[1:]}
        body["output_config"] = {"format": {**form, "schema": schema}}
    elif schema is not None:
        named = {"name": "reply", "strict": True, "schema": schema}
        body["response_format"] = {**form, "json_schema": named}
    if endpoint.provider == "openai":
        body["store"] = False
    # Ollama silently ignores the newer field, and OpenAI's reasoning models refuse the older one.
    newer = endpoint.provider == "openai" or endpoint.host.endswith(".azure.com")
    body["max_completion_tokens" if newer else "max_tokens"] = max_tokens
    return {name: value for name, value in body.items() if value is not None}


def with_parameters(body: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """`body` with the user's own fields. A value of None removes one."""
    merged = body | parameters
    for name, value in parameters.items():
        if name == "output_config" and isinstance(value, dict):
            merged[name] = body.get(name, {}) | value  # Anthropic's effort sits beside the schema.
    return {name: value for name, value in merged.items() if value is not None}


def read_completion(endpoint: Endpoint, content: str) -> Completion:
    """Read the body of an HTTP 200."""
    # A header's value may be an ordinary word, and an application's answer must stay as it is.
    content = endpoint.credentials.redact(content, headers=False, short=False)
    read = _read_anthropic if endpoint.provider == "anthropic" else _read_openai
    try:
        return read(json.loads(content))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        found = endpoint.credentials.redact(content)
        raise Unavailable(f"{endpoint} sent no chat completion: {found!r:.200}") from None


def _read_openai(data: Any) -> Completion:
    choice = data["choices"][0]
    message = choice.get("message") or {}
    text = message.get("content")
    refusal = message.get("refusal")
    stop = choice.get("finish_reason")
    usage = data.get("usage")
    cost = usage.get("cost") if isinstance(usage, dict) else None
    input_tokens = _tokens(usage, "prompt_tokens")
    # Gemini counts its thinking in the total only.
    beyond_input = _tokens(usage, "total_tokens") - input_tokens
    return Completion(
        text=text if isinstance(text, str | None) else _text_of(text),
        stop=None if stop in (None, "stop", "eos") else str(stop),
        refusal=str(refusal) if refusal else None,
        tool_calls=list(message.get("tool_calls") or ()),
        input_tokens=input_tokens,
        output_tokens=max(_tokens(usage, "completion_tokens"), beyond_input),
        cost=cost if isinstance(cost, int | float) and 0 <= cost < math.inf else None,
    )


def _read_anthropic(data: Any) -> Completion:
    stop = data.get("stop_reason")
    usage = data.get("usage")
    category = (data.get("stop_details") or {}).get("category")
    cached = ("cache_creation_input_tokens", "cache_read_input_tokens")
    reason = f"{stop}: {category}" if category else str(stop)
    return Completion(
        text=_text_of(data["content"]),
        stop=None if stop == "end_turn" else reason,
        input_tokens=_tokens(usage, "input_tokens", *cached),
        output_tokens=_tokens(usage, "output_tokens"),
    )


def _text_of(blocks: Any) -> str:
    return "".join(part["text"] for part in blocks if part["type"] == "text")


def _tokens(usage: Any, *names: str) -> int:
    counts = [usage.get(name) for name in names] if isinstance(usage, dict) else []
    return sum(count for count in counts if type(count) is int and count > 0)


def check_prompt_was_read(endpoint: Endpoint, prompt: str, completion: Completion) -> None:
    """Ollama answers 200 after cutting a long prompt to half its context, rubric and all."""
    if endpoint.provider != COMPATIBLE or not completion.input_tokens:
        return
    # A floor on the prompt's tokens: tokenizers do not merge across words.
    rest, ideographs = re.subn(_IDEOGRAPH, " ", prompt)
    floor = len(re.findall(_PIECE, rest)) + int(0.6 * ideographs)
    if floor > 1500 and completion.input_tokens < 0.75 * floor:  # Less fits any context.
        raise Unavailable(
            f"the prompt overflowed the context: {endpoint} read {completion.input_tokens:,} "
            f"tokens of about {floor:,} or more; enlarge it (for Ollama, OLLAMA_CONTEXT_LENGTH)"
        )
