"""The shapes that the manual defines: a reply with `answer`, conversation/v1, and a row's mocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.messages.fields import as_list, inside, tool_result
from oloproof.messages.fold import Fold, Reply, ReplyMapping
from oloproof.messages.parts import read_call
from oloproof.messages.records import Message, Part, calls_in
from oloproof.messages.unread import calls_under, key_with_calls
from oloproof.messages.usage import usage_of
from oloproof.model.codec import as_data, snapshot
from oloproof.model.conversation import (
    Conversation,
    ToolCall,
    Turn,
    as_text,
    interleaved,
    read_conversation,
)
from oloproof.model.errors import SystemContractError, Unavailable, describe

_READ_ELSEWHERE = frozenset(
    ("turns", "declared_turns", "truncated", "history", "state", "tools", "instructions")
)


def read_own_reply(fields: Mapping[str, Any], positions: Sequence[int] = ()) -> Reply:
    """A mapping with `answer`. Raises ValueError or TypeError for what breaks the contract.

    `positions` is conversation/v1's way to say where the calls stand in the answer.
    """
    if not isinstance(fields, ReplyMapping):
        return _read_fields(fields, positions)
    source = fields.reply
    as_made = source.mapping()
    if fields == as_made:
        return source
    # Code around a ready session has changed the mapping. What it left alone keeps its order.
    reply = _read_fields(fields, ())
    if fields.get("tool_calls") == as_made.get("tool_calls"):
        is_same = fields["answer"] == as_made["answer"]
        reply.answer = source.answer if is_same else snapshot(fields["answer"], strict=True)
        reply.messages = [one if is_same else one.without_text() for one in source.messages]
    return attrs.evolve(reply, paused=source.paused, first_token_at=source.first_token_at)


def _read_fields(fields: Mapping[str, Any], positions: Sequence[int]) -> Reply:
    """The reply for a mapping with `answer`. The keys that we do not know go to `extra`."""
    extra = {str(key): value for key, value in fields.items()}
    answer = snapshot(extra.pop("answer"), strict=True)
    reply = Reply(calls_reported=extra.get("tool_calls") is not None, usages=[])
    calls = read_own_calls(extra.pop("tool_calls", None))
    reply.usage = plain_usage(extra.pop("usage", None))
    reply.retrieval = _retrieval(extra.pop("retrieval", None))
    reply.extra = {key: kept(value) for key, value in extra.items()}
    # A reply may have keys of its own with these names. In another shape, they stay in `extra`.
    if isinstance(extra.get("refusal"), str):
        reply.refusal = reply.extra.pop("refusal") or None
    if isinstance(extra.get("cut_short"), bool):
        reply.cut_short = reply.extra.pop("cut_short")
    reason = extra.get("finish_reason")
    parts: list[Part] = list(calls)
    if isinstance(answer, str) and answer:
        parts = list(interleaved(answer, calls, positions))
    else:
        reply.answer = answer
    reply.messages = [
        Message("assistant", parts, finish_reason=reason if isinstance(reason, str) else None)
    ]
    return reply


def read_own_calls(listed: Any) -> list[ToolCall]:
    if not isinstance(listed, list | tuple | None):
        raise ValueError(f'"tool_calls" must be a list; found {listed!r:.200}')
    return [read_call(_call_as_data(call), keep_rest=True) for call in listed or ()]


def _call_as_data(call: Any) -> Any:
    """A check reads a call's arguments, so they must be data. Its result may be any object."""
    if isinstance(call, Mapping) and not isinstance(call.get("result"), str | None):
        call = {**call, "result": kept(call["result"])}
    return _data_under("tool_calls", call)


def _data_under(key: str, value: Any, form: str = "it as plain data") -> Any:
    try:
        return as_data(value)
    except TypeError as error:
        raise TypeError(f'in "{key}", {error}; give {form}') from None


def kept(value: Any) -> Any:
    """A value as JSON data. A repr is never taken for data, so an object leaves only its type."""
    if isinstance(value, Mapping):
        return {str(key): kept(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [kept(item) for item in value]
    return tool_result(value)


def plain_usage(usage: Any) -> Any:
    """A reply's `usage` as data. An object of any class will do if it has the token counts."""
    try:
        return _data_under("usage", usage, 'a mapping with "input_tokens" and "output_tokens"')
    except TypeError:
        if (counted := usage_of(usage)) is None:
            raise
        return counted


def _retrieval(value: Any) -> Any:
    value = _data_under("retrieval", value)
    candidates = inside(value, "candidates")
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


def read_beside_messages(reply: Reply, beside: Mapping[str, Any]) -> Reply:
    """Look in a live reply's other keys, as in a log's, for an error or for further calls."""
    check_no_error(beside)
    listed = {call.name for call in calls_in(reply.messages)}
    if reply.unseen_calls is None and (key := key_with_calls(beside, listed)):
        reply.unseen_calls = calls_under(key)
    return reply


def check_no_error(fields: Mapping[str, Any]) -> None:
    """Raise `Unavailable` if a live reply has a true `error` among its keys."""
    if error := fields.get("error"):
        raise Unavailable(f"the reply reports an error: {as_text(kept(error)):.300}")


@contextlib.contextmanager
def understanding(place: str) -> Iterator[None]:
    """Goes around our own reading of a reply, where an error means that its shape is not known."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise SystemContractError(f"{place}: {error}") from None
    except (AttributeError, LookupError, RecursionError) as error:
        problem = f"the reply is not in the shape that it seemed to be ({describe(error)})"
        raise SystemContractError(f"{place}: {problem}") from None


def read_payload(payload: Any, script: Sequence[Any] | None) -> Conversation:
    """A conversation/v1 payload from an application or a dataset. Raises SystemContractError."""
    fold = Fold()

    def add_turn(reply: dict[str, Any], **known: Any) -> Turn:
        positions = known.pop("call_positions", ())
        if len(reply) == 1 and type(reply["answer"]) is str:
            fold.add_text(reply["answer"], **known)
        else:
            with understanding(f"turn {known['index']}"):
                fold.add(read_own_reply(reply, positions), **known)
        return fold.turns[-1]

    conversation = read_conversation(payload, script, add_turn)
    for message in conversation.history:
        if "tool_calls" in message:
            with understanding('conversation/v1: "history"'):
                calls = read_own_calls(message["tool_calls"])
            message["tool_calls"] = [call.to_data() for call in calls]
    # A later turn may have settled an earlier one's call.
    if conversation.turns != tuple(fold.turns):
        conversation = attrs.evolve(conversation, turns=tuple(fold.turns))
    beside = {key: value for key, value in payload.items() if key not in _READ_ELSEWHERE}
    return with_calls_elsewhere(conversation, beside)


def with_calls_elsewhere(
    conversation: Conversation, beside: Mapping[str, Any], *, is_log: bool = False
) -> Conversation:
    """Mark the turns that may have made a call which a key beside the conversation tells of.

    Where an application gave a turn `tool_calls`, even an empty list, it is trusted unless the key
    is named as a list of calls. A log makes no such promise, so there any key counts.
    """
    if not key_with_calls(beside):
        return conversation
    listed = {call.name for turn in conversation.turns for call in turn.calls}
    for message in conversation.history:
        listed.update(call["name"] for call in message.get("tool_calls", ()))
    any_key = key_with_calls(beside, listed)
    named_key = key_with_calls(beside, listed, by_name_only=not is_log)
    turns = []
    for turn in conversation.turns:
        if not turn.unseen_calls and (key := named_key if turn.calls_reported else any_key):
            turn = attrs.evolve(turn, unseen_calls=calls_under(key))
        turns.append(turn)
    return attrs.evolve(conversation, turns=tuple(turns))


def check_mocks_in(given: Any) -> dict[str, list[dict[str, Any]]]:
    """The `mocks` in a case's input, as a list of outcomes for each tool. Raises ValueError."""
    if (mocks := inside(given, "mocks")) is None:
        return {}
    if not isinstance(mocks, dict):
        raise ValueError(f'"mocks" maps each tool\'s name to what it does; found {mocks!r:.80}')
    outcomes = {name: as_list(one) for name, one in mocks.items()}
    for name, entries in outcomes.items():
        if not entries or not all(map(_is_outcome, entries)):
            raise ValueError(
                f'the mock of "{name:.60}" must be {{"result": ...}} or {{"error": "why"}}, or a '
                f"list of those for successive calls; found {as_text(mocks[name]):.80}"
            )
    return outcomes


def _is_outcome(entry: Any) -> bool:
    keys = list(entry) if isinstance(entry, dict) else []
    return keys == ["result"] or (keys == ["error"] and isinstance(entry["error"], str))
