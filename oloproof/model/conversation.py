"""What was said, and the conversation/v1 contract that a recording must meet."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import attrs

from oloproof.model.codec import snapshot
from oloproof.model.errors import SystemContractError, Unavailable

CONVERSATION = "conversation/v1"
PARAGRAPH = "\n\n"
"""What stands between the things that one side said in a turn."""
UNSEEN_CALLS = "unseen_calls"
"""The key of `Turn.extra` that says why a turn may have made calls that it does not list."""
ARGUMENT_KEYS = ("arguments", "input", "args", "parameters", "params", "input_parameters")
"""Where a tool call may keep its arguments."""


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
    call_positions: tuple[int, ...] = ()
    """How many paragraphs of the answer came before each tool call. Empty if none did.

    A count, unlike a copy of the text or an offset in it, stays right when the text is masked.
    """

    @property
    def answered(self) -> bool:
        """Whether the assistant did anything at all: an answer, or at least a tool call."""
        return self.answer is not None or bool(self.tool_calls)

    @property
    def reply(self) -> dict[str, Any]:
        """The assistant's side as a mapping."""
        parts = {"retrieval": self.retrieval, "tool_calls": self.tool_calls, "usage": self.usage}
        return {"answer": self.answer, **{k: v for k, v in parts.items() if v}, **self.extra}

    def in_order(self) -> Iterator[tuple[list[Any], Any]]:
        """The assistant's side as it happened: pairs of some calls and what was said after them.

        There is always a pair. The first may have no calls, and the last may have None as its text.
        """
        if not isinstance(self.answer, str) or not self.call_positions:
            yield self.tool_calls, self.answer
            return
        paragraphs = self.answer.split(PARAGRAPH)
        calls: list[Any] = []
        said = 0
        for number, call in enumerate(self.tool_calls):
            position = self.call_positions[number] if number < len(self.call_positions) else said
            if position > said:
                yield calls, PARAGRAPH.join(paragraphs[said:position])
                calls = []
                said = position
            calls.append(call)
        yield calls, PARAGRAPH.join(paragraphs[said:]) or None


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
    cut_off: bool | None = None
    """Whether the last message was sent and got no reply, so that what it caused is unseen.

    None where the recording does not say.
    """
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
        extra = {str(key): _copy(value, key) for key, value in reply.items() if key != "answer"}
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


def _copy(value: Any, within: Any) -> Any:
    """Part of a reply as JSON data. `within` is the reply's key that it is under.

    A repr is never taken for data. An object that a check would read is refused, and of any other
    only the type's name is kept.
    """
    try:
        return snapshot(value, strict=True)
    except (TypeError, ValueError) as error:
        problem = error
    if isinstance(value, Mapping):
        return {
            str(key): _copy(item, None if (within, key) == ("tool_calls", "result") else within)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_copy(item, within) for item in value]
    if isinstance(value, float):
        return None  # JSON has no NaN and no infinity.
    if within in ("usage", "tool_calls", "retrieval"):
        raise TypeError(f'in "{within}", {problem}; give it as plain data')
    return f"<{type(value).__name__}>"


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
    source = next((key for key in ARGUMENT_KEYS if key in call), "arguments")
    arguments = call.get(source, {})
    call = {key: value for key, value in call.items() if key == "arguments" or key != source}
    if isinstance(arguments, str):
        # Malformed arguments are the assistant's doing, so they stay for evaluators to see.
        with contextlib.suppress(ValueError):
            arguments = snapshot(json.loads(arguments or "{}"), strict=True)  # 1e999 is no JSON.
    return {**call, "arguments": arguments}


def _breach(problem: str) -> SystemContractError:
    return SystemContractError(f"{CONVERSATION}: {problem}")


def read_conversation(payload: object, script: Sequence[str] | None) -> Conversation:
    """Check a conversation/v1 payload against the contract and the case's script."""
    if not isinstance(payload, Mapping) or not isinstance(payload.get("turns"), list | tuple):
        found = f"keys {list(payload)}" if isinstance(payload, Mapping) else type(payload).__name__
        raise _breach(f'must be a mapping with a list of "turns"; found {found}')
    declared = payload.get("declared_turns")
    if type(declared) is not int or declared < 1:
        raise _breach(f'"declared_turns" must be a positive integer; found {declared!r}')
    truncated = _flag(payload, "truncated")
    recorded = len(payload["turns"])
    if script is not None and declared != len(script):
        raise _breach(f'"declared_turns" is {declared}, but the script has {len(script)}')
    if recorded > declared:
        raise _breach(f'{recorded} turns were recorded, but "declared_turns" is {declared}')
    if recorded < declared and not truncated:
        raise _breach(f'{recorded} of {declared} turns were recorded, so "truncated" must be true')
    turns = [_read_turn(entry, index, script) for index, entry in enumerate(payload["turns"], 1)]
    ended = payload.get("ended")
    state_error = payload.get("state_error")
    return Conversation(
        turns=tuple(turns),
        declared_turns=declared,
        truncated=truncated,
        ended=None if ended is None else str(ended),
        history=_read_history(payload) if payload.get("history") else (),
        cut_off=None if payload.get("cut_off") is None else _flag(payload, "cut_off"),
        end_state=_json_at(payload, "state"),
        state_error=None if state_error is None else str(state_error),
    )


def _flag(payload: Mapping[str, Any], key: str) -> bool:
    value = payload.get(key, False)
    if not isinstance(value, bool):
        raise _breach(f'"{key}" must be true or false; found {value!r}')
    return value


def _json_at(payload: Mapping[str, Any], key: str) -> Any:
    try:
        return snapshot(payload.get(key), strict=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise _breach(f'"{key}" must be JSON data: {error}') from None


def _read_history(payload: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    history = _json_at(payload, "history")
    if not isinstance(history, list) or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) and "content" in message
        for message in history
    ):
        raise _breach(
            f'"history" must be a list of messages with "role" and "content"; found {history!r:.80}'
        )
    for message in history:
        if "tool_calls" in message:
            try:
                message["tool_calls"] = _tool_calls(message["tool_calls"])
            except ValueError as error:
                raise _breach(f'"history": {error}') from None
    return tuple(history)


def _is_seconds(value: object) -> TypeGuard[float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 <= value <= sys.float_info.max


def _read_turn(entry: object, index: int, script: Sequence[str] | None) -> Turn:
    reply = dict(entry) if isinstance(entry, Mapping) else {}
    found_index = reply.pop("index", None)
    if type(found_index) is not int or found_index != index:
        raise _breach(f'indexes must run 1, 2, 3; turn {index} has "index" {found_index!r}')
    latency = reply.pop("latency", None)
    if latency is not None and not (isinstance(latency, int | float) and latency >= 0):
        raise _breach(f'turn {index}: "latency" must be seconds; found {latency!r}')
    asked = reply.pop("asked", None)
    if asked is None and script is not None:
        asked = script[index - 1]
    known: dict[str, Any] = {
        "asked": None if asked is None else as_text(snapshot(asked)),
        "asked_by": str(reply.pop("asked_by", "script")),
        # Stored runs may hold an infinite or boolean latency, and must still open.
        "latency": latency if _is_seconds(latency) else None,
    }
    # A reply may have keys of its own with these names. In another shape, they stay in `extra`.
    if _is_seconds(reply.get("first_token")):
        known["first_token"] = reply.pop("first_token")
    positions = reply.get("call_positions")
    if isinstance(positions, list | tuple) and all(type(number) is int for number in positions):
        known["call_positions"] = tuple(reply.pop("call_positions"))
    return read_reply(reply, index=index, **known)


def write_conversation(conversation: Conversation) -> dict[str, Any]:
    """The conversation/v1 payload that `read_conversation` reads back."""
    payload = {
        "turns": [_write_turn(turn) for turn in conversation.turns],
        "declared_turns": conversation.declared_turns,
        "truncated": conversation.truncated,
    }
    optional = {
        "ended": conversation.ended or None,
        "history": list(conversation.history) or None,
        "cut_off": conversation.cut_off,
        "state": conversation.end_state,
        "state_error": conversation.state_error,
    }
    return payload | {key: value for key, value in optional.items() if value is not None}


def _write_turn(turn: Turn) -> dict[str, Any]:
    entry = {**turn.reply, "index": turn.index, "asked": turn.asked}
    if turn.asked_by != "script":
        entry["asked_by"] = turn.asked_by
    if turn.latency is not None:
        entry["latency"] = turn.latency
    if turn.first_token is not None:
        entry["first_token"] = turn.first_token
    if turn.call_positions:
        entry["call_positions"] = list(turn.call_positions)
    return entry
