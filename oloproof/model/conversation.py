"""What was said, and the conversation/v1 contract that a recording must meet."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from oloproof.model.codec import snapshot
from oloproof.model.errors import SystemContractError, Unavailable

CONVERSATION = "conversation/v1"


@attrs.frozen(kw_only=True)
class Turn:
    """One user message and the assistant's reply to it."""

    index: int
    asked: str | None = None
    answer: Any = None
    retrieval: Any = None
    tool_calls: list[Any] = attrs.Factory(list)
    """Mappings with `name`, `arguments` and, where known, `result`."""
    usage: Any = None
    extra: dict[str, Any] = attrs.Factory(dict)
    asked_by: str = "script"
    """`script` or `simulator`."""
    latency: float | None = None
    """Seconds that the assistant took."""
    first_token: float | None = None
    """Seconds to the first chunk of a streamed reply."""

    @property
    def answered(self) -> bool:
        """Whether the assistant did anything at all: an answer, or at least a tool call."""
        return self.answer is not None or bool(self.tool_calls)

    @property
    def reply(self) -> dict[str, Any]:
        """The assistant's side as a mapping."""
        parts = {"retrieval": self.retrieval, "tool_calls": self.tool_calls, "usage": self.usage}
        return {"answer": self.answer, **{k: v for k, v in parts.items() if v}, **self.extra}


@attrs.frozen(kw_only=True)
class Conversation:
    """The turns that took place, out of those that were meant to."""

    turns: tuple[Turn, ...]
    declared_turns: int
    truncated: bool = False
    ended: str | None = None
    """Why it ended, unless a script simply ran out: `user_ended`, `max_turns` or what cut it."""
    history: tuple[dict[str, Any], ...] = ()
    """What was said before the first turn, an opening message from the assistant included.

    Each message has `role` and `content`, and an assistant's may have `tool_calls`.
    """
    cut_off: bool = False
    """Whether the last message was sent and got no reply, so that what it caused is unseen."""
    end_state: Any = None
    state_error: str | None = None

    @property
    def state(self) -> Any:
        """What the session's `end_state()` gave. If that failed, reading this fails too."""
        if self.state_error is not None:
            raise Unavailable(self.state_error)
        return self.end_state


def as_text(value: Any) -> str:
    """A JSON value as people and judges read it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_reply(reply: object, *, index: int, **known: Any) -> Turn:
    """The turn for an assistant's reply. `known` has the fields that the reply does not decide."""
    if reply is None or isinstance(reply, str):
        return Turn(index=index, answer=reply if reply is None else str(reply), **known)
    if not isinstance(reply, Mapping) or "answer" not in reply:
        found = f"keys {list(reply)}" if isinstance(reply, Mapping) else type(reply).__name__
        raise SystemContractError(
            f'turn {index}: a reply is a string, None or a mapping with "answer"; found {found}'
        )
    try:
        answer = snapshot(reply["answer"], strict=True)
        extra = (
            snapshot({k: v for k, v in reply.items() if k != "answer"}) if len(reply) > 1 else {}
        )
        return Turn(
            index=index,
            answer=answer,
            retrieval=_retrieval(extra.pop("retrieval", None)),
            tool_calls=_tool_calls(extra.pop("tool_calls", None)),
            usage=extra.pop("usage", None),
            extra=extra,
            **known,
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise SystemContractError(f"turn {index}: {error}") from None


def _retrieval(value: Any) -> Any:
    candidates = value.get("candidates") if isinstance(value, dict) else None
    if value is None or (
        isinstance(candidates, list)
        and "query" in value
        and all(isinstance(candidate, dict) and "doc_id" in candidate for candidate in candidates)
    ):
        return value
    raise ValueError(
        '"retrieval" must be retrieval/v1, {"query": ..., "candidates": [{"doc_id": ...}]}; '
        f"found {as_text(value):.200}"
    )


def _tool_calls(value: Any) -> list[Any]:
    if not isinstance(value, list | None):
        raise ValueError(f'"tool_calls" must be a list; found {as_text(value):.200}')
    return [read_tool_call(call) for call in value or ()]


def read_tool_call(call: Any) -> dict[str, Any]:
    """A tool call with `name` and parsed `arguments`, from that shape, OpenAI's or Anthropic's."""
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = {
            **{k: v for k, v in call.items() if k not in ("function", "type")},
            **call["function"],
        }
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError(f'a tool call needs a "name"; found {as_text(call):.200}')
    arguments = call.get("arguments", call.get("input", call.get("args", {})))
    if isinstance(arguments, str):
        try:
            arguments = snapshot(json.loads(arguments or "{}"), strict=True)  # 1e999 is no JSON.
        except ValueError:
            return call  # Malformed arguments are the assistant's doing: evaluators must see them.
    return {**{k: v for k, v in call.items() if k not in ("input", "args")}, "arguments": arguments}


def read_conversation(payload: object, script: Sequence[str] | None) -> Conversation:
    """Check a conversation/v1 payload against the contract and the case's script."""

    def breach(problem: str) -> SystemContractError:
        return SystemContractError(f"{CONVERSATION}: {problem}")

    if not isinstance(payload, Mapping) or not isinstance(payload.get("turns"), list | tuple):
        found = f"keys {list(payload)}" if isinstance(payload, Mapping) else type(payload).__name__
        raise breach(f'must be a mapping with a list of "turns"; found {found}')
    declared, truncated = payload.get("declared_turns"), payload.get("truncated", False)
    recorded = len(payload["turns"])
    if type(declared) is not int or declared < 1:
        raise breach(f'"declared_turns" must be a positive integer; found {declared!r}')
    if not isinstance(truncated, bool):
        raise breach(f'"truncated" must be true or false; found {truncated!r}')
    if script is not None and declared != len(script):
        raise breach(f'"declared_turns" is {declared}, but the script has {len(script)}')
    if recorded > declared:
        raise breach(f'{recorded} turns were recorded, but "declared_turns" is {declared}')
    if recorded < declared and not truncated:
        raise breach(f'{recorded} of {declared} turns were recorded, so "truncated" must be true')
    turns = []
    for index, entry in enumerate(payload["turns"], 1):
        reply = dict(entry) if isinstance(entry, Mapping) else {}
        found_index = reply.pop("index", None)
        if type(found_index) is not int or found_index != index:
            raise breach(f'indexes must run 1, 2, 3; turn {index} has "index" {found_index!r}')
        asked, latency = reply.pop("asked", None), reply.pop("latency", None)
        if latency is not None and not (isinstance(latency, int | float) and latency >= 0):
            raise breach(f'turn {index}: "latency" must be seconds; found {latency!r}')
        if asked is None and script is not None:
            asked = script[index - 1]
        asked = None if asked is None else as_text(snapshot(asked))
        asked_by = str(reply.pop("asked_by", "script"))
        turns.append(
            read_reply(reply, index=index, asked=asked, asked_by=asked_by, latency=latency)
        )
    ended = payload.get("ended")
    return Conversation(
        turns=tuple(turns),
        declared_turns=declared,
        truncated=truncated,
        ended=None if ended is None else str(ended),
    )


def write_conversation(conversation: Conversation) -> dict[str, Any]:
    """The conversation/v1 payload that `read_conversation` reads back."""
    turns = []
    for turn in conversation.turns:
        entry = {**turn.reply, "index": turn.index, "asked": turn.asked}
        if turn.asked_by != "script":
            entry["asked_by"] = turn.asked_by
        if turn.latency is not None:
            entry["latency"] = turn.latency
        turns.append(entry)
    return {
        "turns": turns,
        "declared_turns": conversation.declared_turns,
        "truncated": conversation.truncated,
        **({"ended": conversation.ended} if conversation.ended else {}),
    }
