"""What was said, and the conversation/v1 contract that a recording must meet."""

from __future__ import annotations

import enum
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeGuard, get_args

import attrs

from oloproof.model.codec import snapshot
from oloproof.model.errors import SystemContractError, Unavailable

CONVERSATION = "conversation/v1"
PARAGRAPH = "\n\n"
"""What stands between the things that one side said in a turn."""
UNSEEN_CALLS = "unseen_calls"
"""The key under which a reply, and `Turn.extra`, say why some calls may be missing."""
NOTHING_TO_APPROVE = "nothing_to_approve"
"""Why a conversation ends when its script answers an approval that was not asked for."""

CallStatus = Literal["ok", "error", "pending", "denied"]
CALL_STATUSES: tuple[CallStatus, ...] = get_args(CallStatus)
_ERROR_AS_TEXT = re.compile(r'\s*(\w*error:|\{\s*"error":\s*("[^"]|\{\s*"|true))', re.IGNORECASE)
_STORED_AS_THEY_ARE: dict[str, Any] = {
    "asked": None,
    "approval": None,
    "asked_by": "script",
    "refusal": None,
    "cut_short": False,
    "retrieval": None,
    "usage": None,
    "latency": None,
    "first_token": None,
    "replies_reused": False,
}
"""The fields of a turn that are stored under their own names, with their defaults."""


class NoResult(enum.Enum):
    NO_RESULT = "NO_RESULT"


NO_RESULT = NoResult.NO_RESULT
"""The result of a call that has none on record. None cannot say that, since tools return it."""


@attrs.frozen
class ToolCall:
    """One call of a tool, and what came of it."""

    name: str
    arguments: Any = attrs.Factory(dict)
    id: str | None = None
    """What a vendor's messages know the call by, so that its result finds it."""
    status: CallStatus = "ok"
    """A call of which nothing more is known is `ok`. A `pending` one waits for approval."""
    result: Any = NO_RESULT
    error: Any = None
    """What went wrong, where that is told apart from the result."""
    waited: bool = False
    """Whether it was held for approval, and has been answered since."""
    extra: dict[str, Any] = attrs.Factory(dict)
    """Whatever else the application said of the call."""

    @property
    def has_result(self) -> bool:
        return self.result is not NO_RESULT

    @property
    def went_wrong(self) -> bool:
        """Whether it ended in an error, or its result is one.

        Many tools catch their own errors and return them for the model to read, so that no
        framework marks the call as failed.
        """
        if self.status != "ok":
            return self.status == "error"
        if isinstance(self.result, Mapping):
            return bool(self.result.get("error"))
        return isinstance(self.result, str) and _ERROR_AS_TEXT.match(self.result) is not None

    def to_data(self) -> dict[str, Any]:
        """The call as `turn.tool_calls` and stored runs have it."""
        data = _CallMapping() if self.id is None else _CallMapping(id=self.id)
        data.update(name=self.name, arguments=self.arguments)
        if self.has_result:
            data["result"] = self.result
        if self.status == "error":
            data["error"] = self.error or True
        elif self.status != "ok":
            data["status"] = self.status
        if self.waited:
            data["waited_for_approval"] = True
        data.update(self.extra)
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> ToolCall:
        """The reverse of `to_data`. A key in a shape that we do not write stays in `extra`."""
        extra = dict(data)
        error = extra.pop("error") if extra.get("error") else None
        status: CallStatus = extra.pop("status") if extra.get("status") in CALL_STATUSES else "ok"
        return cls(
            name=extra.pop("name"),
            arguments=extra.pop("arguments", {}),
            id=extra.pop("id") if isinstance(extra.get("id"), str) else None,
            status="error" if error and status == "ok" else status,
            result=extra.pop("result", NO_RESULT),
            error=None if error is True else error,
            waited=bool(extra.pop("waited_for_approval", False)),
            extra=extra,
        )


class _CallMapping(dict[str, Any]):
    """A call as a mapping. It always gives `status`, but lists it only where no other key tells.

    A call that simply worked therefore equals `{"name": ..., "arguments": ..., "result": ...}`.
    """

    def __missing__(self, key: str) -> str:
        if key != "status":
            raise KeyError(key)
        return "error" if self.get("error") else "ok"

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or key == "status" else default


TurnPart = str | ToolCall


@attrs.frozen(kw_only=True, slots=False)  # With so many fields, slots take twice as long to fill.
class Turn:
    """One move of the user's, and the assistant's reply to it."""

    index: int
    asked: str | None = None
    """The user's message. For an approval it is `[approved]` or `[denied]`."""
    approval: bool | None = None
    """The user's answer to calls that were pending, where the turn is that and not a message."""
    asked_by: str = "script"
    """`script` or `simulator`."""
    parts: Sequence[TurnPart] = ()
    """What the assistant said and called, in order. No two texts stand side by side."""
    structured: Any = None
    """The answer, where it is data and not text."""
    refusal: str | None = None
    """Set where the model refused or a guardrail tripped: its words, or the guardrail's name."""
    cut_short: bool = False
    """Whether the reply stopped before its end, as it does at the token limit."""
    calls_reported: bool = False
    """Whether the reply came in a form that lists calls, so that none listed means none made."""
    unseen_calls: str | None = None
    """Why the turn may have made calls that it does not list."""
    retrieval: Any = None
    usage: Any = None
    extra: dict[str, Any] = attrs.Factory(dict)
    latency: float | None = None
    """Seconds that the assistant took."""
    first_token: float | None = None
    """Seconds to the first chunk of a streamed reply."""
    replies_reused: bool = False
    """Whether any of the model's replies in it were the baseline's. It then has no latency."""
    _answer: Any = attrs.field(default=None, repr=False, eq=False)
    """Only an argument: `answer=` replaces the texts in `parts`, and follows the calls."""
    _tool_calls: Iterable[Mapping[str, Any]] | None = attrs.field(
        default=None, repr=False, eq=False
    )
    """Only an argument: `tool_calls=` replaces the calls in `parts`."""

    def __attrs_post_init__(self) -> None:
        """Put the parts in their one form, so that equal turns compare equal."""
        fields = vars(self)  # The record is frozen, so its fields are set through this.
        parts = self.parts
        if self._tool_calls is not None:
            texts = [part for part in parts if isinstance(part, str)]
            parts = (*map(ToolCall.from_data, self._tool_calls), *texts)
            fields.update(calls_reported=True, _tool_calls=None)
        if isinstance(self._answer, str):
            parts = (*(part for part in parts if isinstance(part, ToolCall)), self._answer)
            fields.update(structured=None, _answer=None)
        elif self._answer is not None:
            parts = [part for part in parts if isinstance(part, ToolCall)]
            fields.update(structured=self._answer, _answer=None)
        fields["parts"] = _with_texts_joined(parts) if len(parts) > 1 else tuple(parts)
        # The manual shows the reason in `extra`, and a reply gives it among its other keys.
        if why := self.unseen_calls or self.extra.get(UNSEEN_CALLS):
            fields.update(unseen_calls=str(why), extra={**self.extra, UNSEEN_CALLS: why})

    @property
    def answer(self) -> Any:
        """All that the assistant said, or its structured answer. None if it said nothing."""
        if self.structured is not None:
            return self.structured
        return text_of(self.parts)

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The calls as mappings, with `name`, `arguments`, `status` and, where known, `result`."""
        return [call.to_data() for call in self.calls]

    @property
    def answered(self) -> bool:
        """Whether the assistant did anything at all: an answer, a call or a refusal."""
        return bool(self.parts) or self.structured is not None or self.refusal is not None

    @property
    def script_entry(self) -> str | dict[str, bool] | None:
        """What a script needs in `input.turns` to play the user's side of this turn again."""
        return self.asked if self.approval is None else {"approve": self.approval}

    @property
    def reply(self) -> dict[str, Any]:
        """The assistant's side as a mapping."""
        parts = {"retrieval": self.retrieval, "tool_calls": self.tool_calls, "usage": self.usage}
        parts |= {"refusal": self.refusal, "cut_short": self.cut_short}
        return {"answer": self.answer, **{k: v for k, v in parts.items() if v}, **self.extra}

    def in_order(self) -> Iterator[tuple[list[dict[str, Any]], Any]]:
        """The assistant's side as it happened: pairs of some calls and what was said after them.

        There is always a pair. The first may have no calls, and the last may have None as its text.
        """
        calls: list[dict[str, Any]] = []
        for part in self.parts:
            if isinstance(part, ToolCall):
                calls.append(part.to_data())
            else:
                yield calls, part
                calls = []
        if calls or self.structured is not None or not self.parts:
            yield calls, self.structured

    def to_data(self) -> dict[str, Any]:
        """The turn as stored runs have it. What is at its default is left out."""
        data: dict[str, Any] = {"index": self.index}
        fields = vars(self)
        for name, default in _STORED_AS_THEY_ARE.items():
            if fields[name] != default:
                data[name] = fields[name]
        if (answer := self.answer) is not None:
            data["answer"] = answer
        if self.extra:
            data["extra"] = self.extra
        calls = [dict(part.to_data()) for part in self.parts if isinstance(part, ToolCall)]
        if calls or self.calls_reported:
            data["tool_calls"] = calls
        if calls and any(positions := _call_positions(self.parts)):
            data["call_positions"] = positions
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Turn:
        """The reverse of `to_data`, which also reads what every release has stored."""
        fields = {name: data[name] for name in _STORED_AS_THEY_ARE if name in data}
        answer = data.get("answer")
        calls = [ToolCall.from_data(call) for call in data.get("tool_calls", ())]
        if isinstance(answer, str):
            fields["parts"] = interleaved(answer, calls, data.get("call_positions", ()))
        else:
            fields |= {"parts": calls, "structured": answer}
        return cls(
            index=data["index"],
            calls_reported="tool_calls" in data,
            extra=dict(data.get("extra", {})),
            **fields,
        )


def text_of(parts: Sequence[object]) -> str | None:
    """The texts among some parts, as paragraphs. None if there are none."""
    if len(parts) == 1 and isinstance(parts[0], str):  # This is by far the commonest case.
        return parts[0]
    texts = [part for part in parts if isinstance(part, str)]
    return PARAGRAPH.join(filter(None, texts)) if texts else None


def _with_texts_joined(parts: Sequence[TurnPart]) -> tuple[TurnPart, ...]:
    """Neighbouring texts become paragraphs of one. An empty text stays only as the whole answer."""
    joined: list[TurnPart] = []
    for is_text, group in itertools.groupby(filter(None, parts), lambda one: isinstance(one, str)):
        neighbours: list[Any] = list(group)
        joined += [PARAGRAPH.join(neighbours)] if is_text else neighbours
    if "" in parts and text_of(joined) is None:
        joined.append("")
    return tuple(joined)


def _call_positions(parts: Sequence[TurnPart]) -> list[int]:
    """Stored turns have the answer whole, and for each call how many paragraphs came before it."""
    positions = []
    paragraphs = 0
    for part in parts:
        if isinstance(part, ToolCall):
            positions.append(paragraphs)
        else:
            paragraphs += part.count(PARAGRAPH) + 1
    return positions


def interleaved(answer: str, calls: list[ToolCall], positions: Sequence[int]) -> list[TurnPart]:
    """A stored turn's parts: the reverse of `_call_positions`."""
    if not positions:
        return [*calls, answer]
    paragraphs = answer.split(PARAGRAPH)
    parts: list[TurnPart] = []
    said = 0
    for number, call in enumerate(calls):
        if number < len(positions) and positions[number] > said:
            parts.append(PARAGRAPH.join(paragraphs[said : positions[number]]))
            said = positions[number]
        parts.append(call)
    parts.append(PARAGRAPH.join(paragraphs[said:]))
    is_whole = PARAGRAPH.join(part for part in parts if part and isinstance(part, str)) == answer
    return parts if is_whole else [*calls, answer]


def approval_in(entry: object) -> bool | None:
    """What a script's turn answers, if it is `{"approve": true}` or `{"approve": false}`."""
    if isinstance(entry, str) or not isinstance(entry, Mapping) or len(entry) != 1:
        return None
    return entry["approve"] if isinstance(entry.get("approve"), bool) else None


def user_side(entry: Any) -> dict[str, Any]:
    """A turn's `asked` and `approval`, for one entry of a script."""
    approval = approval_in(entry)
    if approval is None:
        return {"asked": entry}
    return {"asked": "[approved]" if approval else "[denied]", "approval": approval}


@attrs.frozen(kw_only=True)
class Conversation:
    """The turns that took place, out of those that were meant to."""

    turns: tuple[Turn, ...]
    declared_turns: int
    truncated: bool = False
    ended: str | None = None
    """Why it ended, unless a script simply ran out.

    That is `user_ended`, `max_turns`, `nothing_to_approve`, or what cut it.
    """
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
    tools: dict[str, Any] | None = None
    """Every tool that the assistant had, by name, with its arguments' JSON schema or None.

    It is None where the whole list is not known.
    """
    instructions: str | None = None
    """The assistant's system prompt, where it is known."""

    @property
    def state(self) -> Any:
        """What the session's `end_state()` gave. If that failed, reading this fails too."""
        if self.state_error is not None:
            raise Unavailable(self.state_error)
        return self.end_state

    @property
    def calls_reported(self) -> bool:
        """Whether the assistant is known to report its calls, as it is once any turn has."""
        return any(turn.calls_reported or turn.calls for turn in self.turns)


def as_text(value: Any) -> str:
    """A JSON value as people and judges read it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# The rest reads and writes conversation/v1.


def _stored_turn(reply: Mapping[str, Any], **known: Any) -> Turn:
    """The turn for a reply as we store it. `known` has the fields that it does not decide."""
    extra = dict(reply)
    for name in ("answer", "retrieval", "usage", "tool_calls"):
        if (value := extra.pop(name, None)) is not None:
            known[name] = value
    for name, kind in (("refusal", str), ("cut_short", bool)):
        if isinstance(extra.get(name), kind):
            known[name] = extra.pop(name)
    try:
        return Turn.from_data({**known, "extra": extra})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _breach(f'turn {known["index"]}: each of "tool_calls" needs a "name"') from None


def _breach(problem: str) -> SystemContractError:
    return SystemContractError(f"{CONVERSATION}: {problem}")


def read_conversation(
    payload: object, script: Sequence[Any] | None, read_turn: Callable[..., Turn] = _stored_turn
) -> Conversation:
    """Check a conversation/v1 payload against the contract and the case's script.

    By default its turns are taken as they stand, which suits a payload that we wrote.
    """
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
    entries = (_turn_entry(entry, index, script) for index, entry in enumerate(payload["turns"], 1))
    turns = [read_turn(reply, **known) for reply, known in entries]
    ended = payload.get("ended")
    state_error = payload.get("state_error")
    instructions = payload.get("instructions")
    return Conversation(
        turns=tuple(turns),
        declared_turns=declared,
        truncated=truncated,
        ended=None if ended is None else str(ended),
        history=_read_history(payload) if payload.get("history") else (),
        cut_off=None if payload.get("cut_off") is None else _flag(payload, "cut_off"),
        end_state=_json_at(payload, "state"),
        state_error=None if state_error is None else str(state_error),
        tools=_json_at(payload, "tools") if isinstance(payload.get("tools"), Mapping) else None,
        instructions=instructions if isinstance(instructions, str) else None,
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
    return tuple(history)


def _is_seconds(value: object) -> TypeGuard[float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 <= value <= sys.float_info.max


def _turn_entry(
    entry: object, index: int, script: Sequence[Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A payload's turn, as its reply and as the fields that the reply does not decide."""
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
    if asked is not None and approval_in(asked) is None:
        asked = as_text(snapshot(asked))
    known: dict[str, Any] = {
        **user_side(asked),
        "asked_by": str(reply.pop("asked_by", "script")),
        # Stored runs may hold an infinite or boolean latency, and must still open.
        "latency": latency if _is_seconds(latency) else None,
    }
    # A reply may have keys of its own with these names. In another shape, they stay in `extra`.
    if _is_seconds(reply.get("first_token")):
        known["first_token"] = reply.pop("first_token")
    if reply.get("replies_reused") is True:
        known["replies_reused"] = reply.pop("replies_reused")
    positions = reply.get("call_positions")
    if isinstance(positions, list | tuple) and all(type(number) is int for number in positions):
        known["call_positions"] = tuple(reply.pop("call_positions"))
    if "answer" not in reply:
        raise _breach(f'turn {index} needs an "answer"; found keys {list(reply)}')
    return reply, {"index": index, **known}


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
        "tools": conversation.tools,
        "instructions": conversation.instructions,
    }
    return payload | {key: value for key, value in optional.items() if value is not None}


def _write_turn(turn: Turn) -> dict[str, Any]:
    data = turn.to_data()
    data.pop("approval", None)
    return {"answer": None, **data.pop("extra", {}), **data, "asked": turn.script_entry}
