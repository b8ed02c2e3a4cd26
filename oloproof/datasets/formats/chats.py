"""Chat logs: rows that hold a list of messages, and files whose rows are the messages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from oloproof.datasets.formats import tau_bench
from oloproof.datasets.logs import log_row
from oloproof.datasets.native import expected_by_turn, expected_tools, known_keys, read_id
from oloproof.datasets.protocol import Outcome, Row, RowFormat, listed_rows, outcome_of
from oloproof.messages import Message, UnknownShape, is_message, read_messages, read_response
from oloproof.messages.fields import fields_of, spelling, take
from oloproof.messages.parts import is_item
from oloproof.messages.toolkits import is_pydantic_step
from oloproof.messages.unread import is_bookkeeping
from oloproof.model.codec import digest
from oloproof.model.conversation import approval_in

_KEYS = ("messages", "conversations", "conversation", "contents", "turns")
_REPLY_KEYS = ("response", "completion", "reply", "output")
_SIDES = {"system": "system", "user": "user", "assistant": "assistant", "bot": "assistant"}
_OF_A_MESSAGE = frozenset(
    """content parts refusal audio tool_calls tool_call_id function_call invalid_tool_calls data
    lc kwargs additional_kwargs usage_metadata provider_data from value""".split()  # noqa: SIM905
)
_BESIDE_SIDES = ("tool_calls", "expected", "expected_tools")


class Messages(RowFormat):
    """A conversation as any vendor's messages, or as turns that were written by hand."""

    name = "messages"

    def claims(self, row: Row) -> bool:
        return _messages_key(row) not in (None, "conversations")

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = known_keys(row)
        key = next((key for key in _KEYS if isinstance(fields.get(key), list)), None)
        if key is None:
            raise ValueError(f'a chat log needs a list under "messages"; found keys {list(row)}')
        items = fields.pop(key)
        if items and _is_typed_turn(items[0]):
            return _typed_row(fields, items)
        messages = read_messages(items)
        messages += _reply_beside(fields, messages)
        return log_row(fields, messages)


class ShareGpt(Messages):
    """Messages with `from` and `value`, under `conversations`."""

    name = "sharegpt"

    def claims(self, row: Row) -> bool:
        return _messages_key(row) == "conversations" and listed_rows(row) is None


def _messages_key(row: Row) -> str | None:
    """The key under which a row has its messages, unless other keys make it another format's."""
    names = row.names
    if "input" in names or "eval_id" in names or names.isdisjoint(_KEYS):
        return None
    if tau_bench.is_simulation(row):
        return None
    lists = {spelling(key): value for key, value in row.items() if isinstance(value, list)}
    key = next((key for key in _KEYS if key in lists), None)
    if key == "turns" and not _are_exchanges(lists[key]):
        return None
    return key


def _are_exchanges(turns: list[Any]) -> bool:
    """Whether `turns` has both sides. Texts alone are a script, and plain messages DeepEval's."""
    if not turns or all(map(is_message, turns)):
        return False
    return _is_typed_turn(turns[0]) or all(isinstance(t, dict) and len(t) > 1 for t in turns)


def _reply_beside(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    """The reply in a log of requests, which has it beside the messages that were sent."""
    if not messages or messages[-1].role == "assistant":
        return []
    flat = {key: fields.get(key) for key in ("choices", "usage", "model")}
    for response in (*map(fields.get, _REPLY_KEYS), flat):
        if isinstance(response, str) and response:
            return [Message("assistant", [response])]
        if (reply := read_response(response)) is not None:
            return [reply]
    if fields.get("answer") and fields.get("expected") is None:
        raise ValueError(
            '"answer" may be the reference or the reply; name it "expected" or "response"'
        )
    return []


def _is_typed_turn(item: Any) -> bool:
    """Whether this is how people write a turn by hand: `user: Hi`, and maybe `assistant: Hello`."""
    if not isinstance(item, dict) or "from" in item or "content" in item or is_message(item):
        return False
    return "role" not in item and any(spelling(key) in _SIDES for key in item)


def _typed_row(fields: dict[str, Any], items: list[Any]) -> dict[str, Any] | None:
    messages: list[Message] = []
    references: list[dict[str, Any]] = []
    for number, item in enumerate(items, 1):
        try:
            said, reference = _typed_turn(item)
        except ValueError as error:
            raise type(error)(f"turn {number}: {error}") from None
        for message in said:
            follows_user = bool(messages) and messages[-1].role == "user"
            if message.role == "user":
                if follows_user:  # Each entry is a turn, so the one before was not answered.
                    messages.append(Message("assistant", []))
                references.append({})
            messages.append(message)
        if reference and references:
            references[-1] |= reference
    if by_turn := expected_by_turn(references):
        own = fields.get("expected") or {}
        if not isinstance(own, dict) or "turns" in own:
            raise ValueError('the row and its turns both have "expected"; keep one')
        fields["expected"] = by_turn | own
    lists_calls = any(spelling(key) == "tool_calls" for item in items for key in item)
    has_answers = any(message.role == "assistant" and message.parts for message in messages)
    row = log_row(fields, messages, calls_reported=lists_calls)
    if row is not None and not has_answers:  # Only the user's side was written, so it is a script.
        del row["conversation"]
    return row


def _typed_turn(item: Any) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the reference of one turn that was written by hand."""
    if (approval := approval_in(item)) is not None:
        return [Message("user", [], approval=approval)], {}
    if not isinstance(item, dict):
        raise ValueError(f'write every turn alike, as "user: ..."; found {item!r:.80}')
    fields = {_SIDES.get(spelling(key), spelling(key)): value for key, value in item.items()}
    if len(fields) < len(item):
        raise ValueError(f"two of the keys {list(item)} mean the same; keep one")
    for key in fields:
        if key not in _SIDES and key not in _BESIDE_SIDES:
            raise UnknownShape(
                f'unknown key "{key:.60}"; a turn has user, assistant, {", ".join(_BESIDE_SIDES)}'
            )
    if fields.get("user", "said") is None:
        raise ValueError('"user" is empty')
    said = [
        {"role": role, "content": fields[role]} for role in ("system", "user") if role in fields
    ]
    if fields.get("tool_calls"):
        said.append({"role": "assistant", "tool_calls": fields["tool_calls"]})
    if "assistant" in fields:
        said.append({"role": "assistant", "content": fields["assistant"]})
    reference = fields.get("expected")
    if not isinstance(reference, dict):
        reference = {} if reference is None else {"answer": reference}
    if fields.get("expected_tools") is not None:
        reference = {**reference, "tools": expected_tools(fields["expected_tools"])}
    return read_messages(said), reference


def is_one_conversation(rows: Sequence[Row]) -> bool:
    """Whether an array's rows are just a saved list of messages, as `json.dump(messages)` gives.

    Any key of the application's own may tell several conversations apart, and so may an `id` on
    plain messages. Such rows are left to be read as a table.
    """
    if "id" in rows[0] and "type" not in rows[0]:
        return False
    keys = {name for row in rows if not is_item(row.get("type")) for name in row.names}
    return all(map(is_message, rows)) and all(map(is_bookkeeping, keys - _OF_A_MESSAGE))


class _MessageRows:
    """The base of the formats whose rows are messages, as a framework saves its history.

    Messages that name a conversation are grouped by that. Otherwise an array is a conversation.
    """

    def read(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        conversations: dict[Any, list[Row]] = {}
        first_seen: dict[tuple[str, str], int] = {}
        for row in rows:
            fields = fields_of(row)
            name = read_id(take(fields, "conversation_id", "chat_id"), "conversation_id")
            key = (name, row.array if name is None else 0)
            # A history that is saved after every turn repeats the messages of the one before.
            if name is None or first_seen.setdefault((name, digest(row)), row.array) == row.array:
                conversations.setdefault(key, []).append(row)
        for (name, _), own in conversations.items():
            yield outcome_of(own[0].where, _conversation, name, own)


def _conversation(name: str | None, messages: list[Row]) -> dict[str, Any] | None:
    return log_row({"id": name}, read_messages([row.decoded() for row in messages]))


class PydanticAi(_MessageRows):
    """What `all_messages_json()` and `new_messages_json()` give."""

    name = "pydantic-ai"

    def claims(self, row: Row) -> bool:
        return is_pydantic_step(row)


class Vercel(_MessageRows):
    """The AI SDK's `UIMessage` objects, as `useChat` holds them and an application stores them."""

    name = "vercel"

    def claims(self, row: Row) -> bool:
        if "role" not in row or "id" not in row:
            return False
        return isinstance(row.get("parts") or row.get("toolInvocations"), list)
