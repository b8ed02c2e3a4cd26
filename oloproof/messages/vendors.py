"""The responses of models' APIs, whole or streamed, as JSON data."""

from __future__ import annotations

from typing import Any

from oloproof.messages.fields import fields_of, inside, take
from oloproof.messages.fold import Reply, after_last_user
from oloproof.messages.parts import read_arguments
from oloproof.messages.read import finish_reason_in, is_message, read_message, read_messages
from oloproof.messages.records import Message
from oloproof.messages.unread import key_with_calls
from oloproof.messages.usage import read_usage, usage_of
from oloproof.model.conversation import as_text
from oloproof.model.errors import Unavailable

CUT_OFF = "the stream was cut off before the model finished"
_DELTA_KEYS = ("content", "refusal", "tool_calls", "function_call")


def read_response(response: Any) -> Message | None:
    """The assistant's message in a vendor's whole response, or None for any other shape.

    It knows OpenAI's Chat Completions and Responses, Anthropic, Gemini and Bedrock Converse.
    """
    if not isinstance(response, dict):
        return None
    if is_message(response):
        return read_message(response)
    fields = fields_of(response)
    items = _response_items(fields)
    if items is None:
        return None
    messages = read_messages(items)
    if any(message.role == "user" for message in messages):
        return None
    # Gemini's client runs tools itself, and lists those steps with the history that it sent.
    sent = read_messages(fields.get("automatic_function_calling_history", []))
    messages = after_last_user(sent) + messages
    choice = _first_choice(fields) or _first_choice(fields, "candidates")
    return Message(
        "assistant",
        [part for message in messages for part in message.parts],
        read_usage(take(fields, "usage", "usage_metadata"), take(fields, "model", "model_version")),
        finish_reason=finish_reason_in(fields | fields_of(choice)),
        refusal=next((message.refusal for message in messages if message.refusal), None),
    )


def _response_items(fields: dict[str, Any]) -> list[Any] | None:
    output = fields.get("output")
    if isinstance(output, list) and (
        fields.get("object") == "response" or any(map(is_message, output))
    ):
        return output
    if is_message(message := inside(output, "message")):
        return [message]
    for key, inner in (("choices", "message"), ("candidates", "content")):
        choice = fields_of(_first_choice(fields, key))
        if isinstance(message := choice.get(inner), dict):
            return [*_searches(choice.get("grounding_metadata")), {**message, "role": "assistant"}]
    return None


def _searches(grounding: Any) -> list[Any]:
    """Gemini reports its own web search beside the message, and not as a part of it."""
    queries = fields_of(grounding).get("web_search_queries") if isinstance(grounding, dict) else []
    call = {"type": "tool_call", "name": "google_search", "arguments": {"queries": queries}}
    return [call] if queries else []


def read_vendor_response(data: Any) -> Reply | None:
    """A whole response, or the assistant's message out of one. None for any other shape."""
    if not is_vendor_response(data):
        return None
    raise_reported_error(data)
    status = data.get("status") if data.get("object") == "response" else None
    if status not in (None, "completed", "incomplete"):
        raise Unavailable(f'the response is not finished: its status is "{status}"')
    message = read_response(data)
    if message is None or message.role != "assistant":
        return None
    return Reply([message], [usage_of(message.usage)])


def is_vendor_response(data: Any) -> bool:
    """An application's own record may have a `role` or `candidates`, so look further."""
    if not isinstance(data, dict):
        return False
    if data.get("role") == "assistant":
        return "content" in data or "tool_calls" in data
    if isinstance(data.get("output"), list):
        return data.get("object") == "response"
    if isinstance(data.get("output"), dict):
        return "stopReason" in data
    if "candidates" in data:
        return "usage_metadata" in data or "usageMetadata" in data
    return isinstance(_first_choice(data).get("message"), dict)


def _first_choice(data: dict[str, Any], key: str = "choices") -> dict[str, Any]:
    choices = data.get(key)
    if not isinstance(choices, list):
        return {}
    return next((one for one in choices if isinstance(one, dict) and not one.get("index")), {})


def raise_reported_error(data: dict[str, Any]) -> None:
    """Once a server has sent HTTP 200, it can report a failure only in the body."""
    error = data.get("error") or _first_choice(data).get("error")
    if not error and data.get("type") == "error":
        error = data
    if error:
        said = inside(error, "message") or error
        raise Unavailable(f"the reply reports an error: {as_text(said):.300}")


class _VendorStream:
    """Puts a vendor's events together. A tool loop streams several responses in a row."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._open: dict[str, Any] | None = None
        """What has come of the response that has not ended yet."""

    def _end(self, response: dict[str, Any]) -> None:
        reply = read_vendor_response(response)
        if reply is None:
            raise ValueError(f"the stream holds no assistant's reply: {as_text(response):.200}")
        self._replies.append(reply)
        self._open = None

    def finish(self) -> list[Reply]:
        if self._open is not None:
            raise Unavailable(CUT_OFF)
        return self._replies


class CompletionChunks(_VendorStream):
    """OpenAI's Chat Completions. The usage comes after the reason, so no chunk is known as last."""

    @staticmethod
    def knows(data: dict[str, Any]) -> bool:
        if data.get("object") == "chat.completion.chunk" or data.get("choices") == []:
            return True
        choice = _first_choice(data)
        return "message" not in choice and ("delta" in choice or "finish_reason" in choice)

    def add(self, data: dict[str, Any]) -> bool:
        raise_reported_error(data)
        choice = _first_choice(data)
        delta = choice.get("delta") or {}
        if key := key_with_calls({key: delta[key] for key in delta.keys() - _DELTA_KEYS}):
            raise ValueError(f'a chunk has the unknown key "{key}", which holds a tool call')
        shows = any(delta.get(key) for key in _DELTA_KEYS)
        # Some servers give a reason with every chunk, so one alone does not start a new reply.
        if shows and self._open and "reason" in self._open and self._open["id"] != data.get("id"):
            self.finish()
        if self._open is None:
            self._open = {}
            self._texts: dict[str, list[str]] = {}
            self._calls: list[dict[str, Any]] = []
            self._by_index: dict[Any, dict[str, Any]] = {}
        self._open |= {key: data[key] for key in ("model", "usage") if data.get(key)}
        if choice.get("finish_reason"):
            self._open |= {"reason": choice["finish_reason"], "id": data.get("id")}
        for key in ("content", "refusal"):
            piece = delta.get(key)
            if isinstance(piece, list):  # Mistral's models send their reasoning as parts.
                piece = "".join(part["text"] for part in piece if part["type"] != "thinking")
            if piece is not None:
                self._texts.setdefault(key, []).append(piece)
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        if delta.get("function_call"):
            self._add_to_call({"function": delta["function_call"]})
        return shows

    def _add_to_call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or piece.get("custom") or {}
        call = self._by_index.get(piece.get("index"))
        if call is None or _begins_another(call, piece.get("id"), function):
            call = {"id": piece.get("id"), "name": None, "arguments": ""}
            self._calls.append(call)
            self._by_index[piece.get("index")] = call
        call["name"] = call["name"] or function.get("name")
        call["arguments"] += as_text(function.get("arguments") or function.get("input") or "")

    def finish(self) -> list[Reply]:
        if self._open and (reason := self._open.pop("reason", None)):
            texts = {key: "".join(pieces) for key, pieces in self._texts.items()}
            choice = {"message": {**texts, "tool_calls": self._calls}, "finish_reason": reason}
            self._end({"choices": [choice], **self._open})
        return super().finish()


def _begins_another(call: dict[str, Any], call_id: Any, function: dict[str, Any]) -> bool:
    """Gemini and Ollama give every call the same index, or none, and at times no id either."""
    name = function.get("name")
    if not name:
        return False
    if call_id not in (None, call["id"]) or call["name"] not in (None, name):
        return True
    # Some servers repeat the name with each piece, but whole arguments have no further piece.
    so_far = call["arguments"]
    is_whole = so_far.endswith("}") and isinstance(read_arguments(so_far), dict)
    return is_whole and bool(as_text(function.get("arguments") or "").strip())


class ResponseEvents(_VendorStream):
    """OpenAI's Responses API, whose last event holds the whole response."""

    @staticmethod
    def knows(data: dict[str, Any]) -> bool:
        return str(data.get("type")).startswith("response.")

    def add(self, data: dict[str, Any]) -> bool:
        kind = data["type"]
        self._open = {}
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            self._end({**data["response"], "object": "response"})
        return kind.endswith(".delta") and "reasoning" not in kind


class AnthropicEvents(_VendorStream):
    """Anthropic's Messages API."""

    @staticmethod
    def knows(data: dict[str, Any]) -> bool:
        kind = str(data.get("type"))
        if kind.startswith("content_block_"):
            return "index" in data
        return kind in ("message_start", "message_delta", "message_stop")

    def add(self, data: dict[str, Any]) -> bool:
        kind = data["type"]
        if (kind == "message_start") != (self._open is None):
            raise Unavailable(CUT_OFF)
        if self._open is None:
            self._open = {**data["message"], "usage": _counted(data["message"])}
            # A call that the model's own code makes comes whole, in the message's first event.
            self._blocks = dict(enumerate(data["message"].get("content") or ()))
        elif kind == "content_block_start":
            self._blocks[data["index"]] = dict(data["content_block"])
        elif kind == "content_block_delta":
            return _add_to_block(self._blocks[data["index"]], data["delta"])
        elif kind == "message_delta":
            self._open["stop_reason"] = data["delta"].get("stop_reason")
            self._open["usage"] |= _counted(data)  # These are totals so far, not increments.
        elif kind == "message_stop":
            self._end({**self._open, "role": "assistant", "content": list(self._blocks.values())})
        return False


def _add_to_block(block: dict[str, Any], delta: dict[str, Any]) -> bool:
    if delta["type"] == "text_delta":
        block["text"] = block.get("text", "") + delta["text"]
    elif delta["type"] == "input_json_delta":
        so_far = block["input"] if isinstance(block.get("input"), str) else ""
        block["input"] = so_far + delta["partial_json"]
    elif block["type"] == "text" and delta["type"] != "citations_delta":
        raise ValueError(f'a text block has the unknown delta "{delta["type"]}"')
    return delta["type"] in ("text_delta", "input_json_delta")


def _counted(data: dict[str, Any]) -> dict[str, Any]:
    return {name: count for name, count in (data.get("usage") or {}).items() if count is not None}


VENDOR_STREAMS = (CompletionChunks, ResponseEvents, AnthropicEvents)


def is_vendor_event(data: Any) -> bool:
    return isinstance(data, dict) and any(vendor.knows(data) for vendor in VENDOR_STREAMS)
