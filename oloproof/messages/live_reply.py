"""One turn of a running application, as the readers of frameworks' objects put it together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from oloproof.messages.records import Message
from oloproof.messages.turns import reply_turn
from oloproof.messages.usage import read_usage, total_usage
from oloproof.model.codec import as_data
from oloproof.model.errors import Unavailable

_FINISHED = ("stop", "eos", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call")
_COUNTS = ("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens", "total_tokens")


class ReplyMapping(dict[str, Any]):
    """A reply as any session may return it, with what only we can know kept out of its keys."""

    call_positions: tuple[int, ...] = ()
    first_token_at: float | None = None
    """When a stream's first words came, by `time.perf_counter`."""
    only_text = False
    """Whether it came as a stream of nothing but strings."""


@attrs.define
class LiveReply:
    messages: list[Message] = attrs.Factory(list)
    usages: list[dict[str, Any] | None] = attrs.Factory(list)
    """One for each call of a model, or None for a call whose tokens are unknown."""
    final: Any = None
    """The answer, where it is not what the messages say: a structured output, for example."""
    extra: dict[str, Any] = attrs.Factory(dict)

    def mapping(self) -> ReplyMapping:
        turn = reply_turn(self.messages, index=0, usage=_sum(self.usages))
        reply = ReplyMapping({"tool_calls": []} | turn.reply | self.extra)
        if self.final is None:
            reply.call_positions = tuple(turn.to_data().get("call_positions", ()))
        else:
            reply["answer"] = self.final
        return reply


def _sum(usages: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    total = total_usage(usages)
    known = [usage for usage in usages if usage]
    if total and len({usage.get("model") for usage in known}) > 1:
        total["models"] = known  # Each has its own price.
    return total


def usage_of(usage: Any, model: Any = None) -> dict[str, Any] | None:
    """One call's usage, from a mapping or any object that has the counts as attributes."""
    if not isinstance(usage, dict):
        usage = {name: getattr(usage, name, None) for name in _COUNTS}
    found = read_usage(usage, model)
    # Frameworks write zeros where the server said nothing, and no call is free of tokens.
    return found if found and (found.get("total_tokens") or "cost" in found) else None


def ending(reason: Any) -> dict[str, Any]:
    """What a reply says of why the model stopped: nothing, if it simply finished."""
    if reason is None or str(reason).lower() in _FINISHED:
        return {}
    if str(reason).lower() == "error":
        raise Unavailable('the model failed part of the way through (finish_reason "error")')
    return {"finish_reason": str(reason)}


def is_model(value: Any) -> bool:
    """Whether a value is a pydantic model, which nearly every vendor's objects are."""
    return hasattr(type(value), "model_dump")


def dumped(value: Any) -> Any:
    """A vendor's object as JSON data."""
    if hasattr(type(value), "__pydantic_serializer__") and is_model(value):
        # The SDKs fill their models unchecked, which makes pydantic warn of what it finds.
        return value.model_dump(mode="json", warnings=False)
    return as_data(value)


def tool_result(value: Any) -> Any:
    """What a tool returned, as data. Of what JSON cannot hold, only the type's name is kept."""
    try:
        return as_data(value)
    except (TypeError, ValueError):
        return f"<{type(value).__name__}>"


def package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
