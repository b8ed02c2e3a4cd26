"""The OpenAI and Anthropic wire formats: request bodies, and what a successful reply says.

A verdict is read more strictly than `messages` reads an application's reply: no stop reason but
the one for a finished reply will do.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from oloproof.model.errors import Unavailable
from oloproof.providers.settings import COMPATIBLE, Endpoint
from oloproof.providers.transport import quoted

_CUT_OFF = "the reply was cut off at the token limit; raise max_tokens, which reasoning also uses"
_STOPS = {
    "length": _CUT_OFF,
    "max_tokens": _CUT_OFF,
    "max_output_tokens": _CUT_OFF,
    "content_filter": "the provider's content filter withheld the reply",
    "refusal": "the model refused",
    "error": "the provider failed in the middle of the reply",
    "model_context_window_exceeded": "the reply overflowed the model's context",
}
_IDEOGRAPH = "[\u3400-\u9fff\uac00-\ud7af]"  # With Hangul, but not kana, which merge freely.
_MARK = r"!-/:-@\[-`{-~"  # ASCII only, as \w would split Hindi words at each vowel sign.
_PIECE = rf"[{_MARK}]?[^\s\d{_MARK}]+|\d{{1,3}}|[{_MARK}]+"


class EmptyReply(Unavailable):
    """The model finished, and had written nothing."""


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


def for_responses_api(body: dict[str, Any]) -> dict[str, Any]:
    """A Chat Completions request, in the form that the Responses API takes."""
    body = {"store": False, **body}  # This API keeps what it is sent, unless told not to.
    body["input"] = [item for message in body.pop("messages") for item in _input_items(message)]
    body.pop("stream_options", None)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if form := body.pop("response_format", None):
        text_format = {"type": form["type"], **form.get("json_schema", {})}
        body["text"] = {**body.get("text", {}), "format": text_format}
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {**body.get("reasoning", {}), "effort": effort}
    if "tools" in body:
        body["tools"] = [
            {"type": "function", **tool["function"]} if "function" in tool else tool
            for tool in body["tools"]
        ]
    return body


def _input_items(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A message as input to the Responses API, where each call and result is an item of its own."""
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        yield {"type": "function_call_output", **result}
    elif message.get("content"):
        yield {"role": message["role"], "content": message["content"]}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def read_reply(endpoint: Endpoint, content: str) -> dict[str, Any]:
    """The body of an HTTP 200."""
    with suppress(RecursionError, ValueError):
        if isinstance(reply := json.loads(content), dict):
            return reply
    raise _no_completion(endpoint, content)


def _no_completion(endpoint: Endpoint, content: str) -> Unavailable:
    return Unavailable(f"{endpoint} sent no chat completion: {quoted(content)}")


def whole_text(endpoint: Endpoint, reply: dict[str, Any]) -> str:
    """What the model answered, without its reasoning, provided that it finished."""
    readers = {"anthropic": _read_anthropic, "responses": _read_response, "chat": _read_chat}
    try:
        text, refusal, stop = readers[endpoint.api](reply)
    except (AttributeError, LookupError, TypeError):
        raise _no_completion(endpoint, json.dumps(reply, ensure_ascii=False)) from None
    if refusal:
        raise Unavailable(f"the model refused: {refusal!r:.200}")
    if stop is not None:
        cause = _STOPS.get(stop.partition(":")[0], "the model did not finish")
        raise Unavailable(f"{cause} (stop reason {stop!r:.80})")
    if not text or text.isspace():
        raise EmptyReply("the reply has no text")
    return text


# Each reader gives the text, a refusal, and the provider's reason unless the model simply finished.


def _read_chat(reply: Any) -> tuple[str | None, Any, str | None]:
    choice = reply["choices"][0]
    message = choice.get("message") or {}
    content = message.get("content")
    text = content if isinstance(content, str | None) else _joined(content, "text")
    stop = choice.get("finish_reason")
    return text, message.get("refusal"), None if stop in (None, "stop", "eos") else str(stop)


def _read_response(reply: Any) -> tuple[str | None, Any, str | None]:
    messages = [item for item in reply["output"] if item["type"] == "message"]
    parts = messages[-1]["content"] if messages else []  # Any before the last are commentary.
    refusal = _joined(parts, "refusal", key="refusal")
    stop = (reply.get("incomplete_details") or {}).get("reason") or reply.get("status")
    return _joined(parts, "output_text"), refusal, None if stop == "completed" else str(stop)


def _read_anthropic(reply: Any) -> tuple[str | None, Any, str | None]:
    stop = reply.get("stop_reason")
    category = (reply.get("stop_details") or {}).get("category")
    reason = f"{stop}: {category}" if category else str(stop)
    return _joined(reply["content"], "text"), None, None if stop == "end_turn" else reason


def _joined(parts: Any, kind: str, key: str = "text") -> str:
    return "".join(part[key] for part in parts if part["type"] == kind)


def check_prompt_was_read(
    endpoint: Endpoint, prompt: str, read: int, is_ollama: bool, count_padded: Callable[[], int]
) -> None:
    """Raise `Unavailable` if the server dropped part of the prompt and answered all the same.

    Ollama does so when a prompt exceeds its context, and the rubric is the first thing to go. It
    cuts every such prompt to one length. So where the tokens that it `read` leave a doubt,
    `count_padded` sends a longer prompt: if that has as many tokens, both were cut.
    """
    if endpoint.provider != COMPATIBLE or not 0 < read < len(prompt.encode(errors="replace")):
        return
    # Tokenizers do not merge across words, so the prompt has at least about this many tokens.
    rest, ideographs = re.subn(_IDEOGRAPH, " ", prompt)
    floor = len(re.findall(_PIECE, rest)) + int(0.6 * ideographs)
    is_far_too_short = floor > 1500 and read < 0.75 * floor
    # Behind a gateway, Ollama shows only by reading just a usual context, or half of one.
    is_round = min(read % 1024, -read % 1024) <= 4
    is_doubtful = read > 1000 and (is_ollama or is_round)
    if is_far_too_short or (is_doubtful and count_padded() == read):
        raise Unavailable(
            f"the prompt overflowed the context: {endpoint} read {read:,} tokens of it and "
            "dropped the rest; enlarge the context (for Ollama, OLLAMA_CONTEXT_LENGTH)"
        )
