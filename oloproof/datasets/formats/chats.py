"""Chat logs: rows that hold messages, files whose rows are messages, and tau-bench's results.

`log_row` makes a native row of any messages, so tables and test sets end there too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.datasets.native import (
    RECORDING_KEYS,
    expected_by_turn,
    expected_tools,
    keep_as_metadata,
    known_keys,
    read_id,
)
from oloproof.datasets.protocol import Outcome, Row, RowFormat, listed_rows, outcome_of
from oloproof.messages.fields import embedded_json, fields_of, first, spelling, take
from oloproof.messages.fold import Dialogue, read_dialogue
from oloproof.messages.parts import is_item, read_tools
from oloproof.messages.read import is_message, is_pydantic_step, read_messages
from oloproof.messages.records import Message, UnknownShape, placed
from oloproof.messages.unread import is_bookkeeping
from oloproof.messages.vendors import read_response
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation, Turn, approval_in

_KEYS = ("messages", "conversations", "conversation", "contents", "turns")
_REPLY_KEYS = ("response", "completion", "reply", "output")
_SIDES = {"system": "system", "user": "user", "assistant": "assistant", "bot": "assistant"}
_OF_A_MESSAGE = frozenset(
    """content parts refusal audio tool_calls tool_call_id function_call invalid_tool_calls data
    lc kwargs additional_kwargs usage_metadata provider_data from value""".split()  # noqa: SIM905
)
_BESIDE_SIDES = ("tool_calls", "expected", "expected_tools")
_SIGN_OFFS = ("###STOP###", "###TRANSFER###", "###OUT-OF-SCOPE###")
"""With one of these the simulated user ends the conversation, and expects no answer."""
_FINISHED = ("user_stop", "agent_stop")
_NOT_THE_AGENTS_DOING = ("user_error", "infrastructure_error", "unexpected_error")

Entry = tuple[list[Message], dict[str, Any]]
"""The messages and the reference in one row of a table, or in one turn that was written by hand."""


def log_row(
    fields: dict[str, Any], messages: Sequence[Message], *, calls_reported: bool = True
) -> dict[str, Any] | None:
    """The native row for some messages and the other keys of their row, which this takes over.

    `calls_reported` says whether the log's format would show a call if one had been made. Returns
    None if the user never spoke.
    """
    dialogue = read_dialogue(messages, calls_reported=calls_reported)
    if not dialogue.turns:
        if any(message.calls for message in messages):
            raise UnknownShape("the assistant calls tools, but the log has no user message")
        return None
    system = fields.get("system")
    row = recorded_row(
        dialogue.turns,
        dialogue.errors,
        history=dialogue.opening,
        instructions=dialogue.instructions or (system if isinstance(system, str) else None),
        tools=read_tools(embedded_json(fields.get("tools") or fields.get("functions"))),
    )
    keep_as_metadata(fields, [key for key in ("turns", *RECORDING_KEYS) if key in fields])
    if labels := [{"message": n, **m.labels} for n, m in enumerate(messages, 1) if m.labels]:
        row["recording"] = {"artifacts": {"message_labels": labels}}
    row = fields | row
    # The text that is in no turn becomes metadata, unless the row has its own under that name.
    context = {name: text for name, text in context_of(dialogue).items() if name not in row}
    return row | {"metadata": context | row["metadata"]}


def written_row(
    fields: dict[str, Any],
    entries: Sequence[Entry],
    *,
    has_answers: bool,
    calls_reported: bool,
    joins: bool = False,
) -> dict[str, Any] | None:
    """Like `log_row`, for what people write down: maybe with references, and maybe no answers.

    Each of the user's messages begins a turn, unless `joins` makes several in a row into one.
    """
    messages: list[Message] = []
    references: list[dict[str, Any]] = [{}]
    last_role = None
    has_asked = False
    for said, reference in entries:
        for message in said:
            if message.role == "user" and has_asked and not (joins and last_role == "user"):
                references.append({})
                if last_role == "user":  # The turn before was not answered.
                    messages.append(Message("assistant", []))
            messages.append(message)
            has_asked = has_asked or message.role == "user"
            last_role = last_role if message.role == "system" else message.role
        references[-1] |= reference
    if by_turn := expected_by_turn(references):
        own = fields.get("expected") or {}
        if not isinstance(own, dict) or "turns" in own:
            raise ValueError('the row and its turns both have "expected"; keep one')
        fields["expected"] = by_turn | own
    row = log_row(fields, messages, calls_reported=calls_reported)
    if row is not None and not has_answers:  # Only the user's side was written, so it is a script.
        del row["conversation"]
    return row


def recorded_row(
    turns: Sequence[Turn],
    errors: Mapping[int, str],
    *,
    history: Sequence[dict[str, Any]] = (),
    instructions: str | None = None,
    tools: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The `input` that replays the whole log, and the `conversation` up to its first failed turn.

    `errors` says why the turns with these indexes failed. A request that failed before the user's
    message was logged is a turn whose `asked` is None.
    """
    script = [turn.script_entry for turn in turns if turn.asked is not None]
    if tools is not None and not _is_whole(tools, turns):
        tools = None
    ended = None
    for turn in turns:
        error = errors.get(turn.index)
        if error is not None or not turn.answered:
            why = "was not answered" if error is None else f"failed: {error}"
            ended = f"turn {turn.index} {why}"
            turns = turns[: turn.index - 1]
            break
    conversation = Conversation(
        turns=tuple(turns),
        declared_turns=len(script),
        truncated=ended is not None,
        ended=ended,
        history=tuple(history),
        instructions=instructions,
        tools=tools,
    )
    return {"input": {"turns": script}, "conversation": conversation}


def _is_whole(tools: dict[str, Any], turns: Sequence[Turn]) -> bool:
    """Whether these can be all the tools. An agent that can hand off has colleagues with more."""
    if any(name.startswith("transfer_to_") and "human" not in name for name in tools):
        return False
    return all(call.name in tools for turn in turns for call in turn.calls)


def context_of(dialogue: Dialogue) -> dict[str, Any]:
    """The instructions as `system`, and what the assistant said before the user as `greeting`."""
    found = {}
    if dialogue.instructions:
        found["system"] = dialogue.instructions
    if greetings := [message["content"] for message in dialogue.opening if message["content"]]:
        found["greeting"] = "\n\n".join(greetings)
    return found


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
        if _are_typed(items):
            return _typed_row(fields, items)
        messages = read_messages(items)
        messages += _reply_beside(fields, messages)
        if messages and messages[-1].finish_reason is None:
            reason = first(fields, "finish_reason", "stop_reason")
            messages[-1].finish_reason = reason if isinstance(reason, str) else None
        return log_row(fields, messages)


class ShareGpt(Messages):
    """Messages with `from` and `value`, under `conversations`."""

    name = "sharegpt"

    def claims(self, row: Row) -> bool:
        return _messages_key(row) == "conversations" and listed_rows(row) is None


def _messages_key(row: Row) -> str | None:
    """The key under which a row has its messages, unless other keys make it another format's."""
    names = row.names
    if "input" in names or "eval_id" in names or names.isdisjoint(_KEYS) or _is_simulation(row):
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
    return _are_typed(turns) or all(isinstance(t, dict) and len(t) > 1 for t in turns)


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


def _are_typed(items: list[Any]) -> bool:
    """Whether these are turns as people write them: `user: Hi`, and maybe `assistant: Hello`."""
    item = next((item for item in items if isinstance(item, dict) and "approve" not in item), {})
    if not item.keys().isdisjoint(("role", "from", "content")) or is_message(item):
        return False
    # After plain messages, a line such as `System: is it down?` may be one that lacks its quotes.
    sides = _SIDES if items and item is items[0] else ("user",)
    return any(spelling(key) in sides for key in item)


def _typed_row(fields: dict[str, Any], items: list[Any]) -> dict[str, Any] | None:
    entries = []
    for number, item in enumerate(items, 1):
        try:
            entries.append(_typed_turn(item))
        except ValueError as error:
            raise placed(f"turn {number}", error) from None
    lists_calls = any(spelling(key) == "tool_calls" for item in items for key in item)
    has_answers = any(m.role == "assistant" and m.parts for said, _ in entries for m in said)
    return written_row(fields, entries, has_answers=has_answers, calls_reported=lists_calls)


def _typed_turn(item: Any) -> Entry:
    if (approval := approval_in(item)) is not None:
        return [Message("user", [], approval=approval)], {}
    if isinstance(item, str):
        return [Message("user", [item])], {}
    if not isinstance(item, dict):
        raise ValueError(f'a turn is a message, or a mapping with "user"; found {item!r:.80}')
    fields = {_SIDES.get(spelling(key), spelling(key)): value for key, value in item.items()}
    if len(fields) < len(item):
        raise ValueError(f"two of the keys {list(item)} mean the same; keep one")
    for key in fields:
        if key not in _SIDES and key not in _BESIDE_SIDES:
            raise UnknownShape(
                f'unknown key "{key:.60}"; a turn has user, assistant, {", ".join(_BESIDE_SIDES)}. '
                'In YAML, put quotes around a message that holds ": "'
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


def _is_simulation(row: Row) -> bool:
    """Whether the row is one of tau2's runs, which other logs of messages must not claim."""
    return row.keys() >= {"task_id", "termination_reason", "messages", "duration"}


class TauBench(RowFormat):
    """The first benchmark's runs, whose `traj` is a list of OpenAI's messages."""

    name = "tau-bench"

    def claims(self, row: Row) -> bool:
        return "task_id" in row and isinstance(row.get("traj"), list) and not row.has_own_keys

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = {"id": row["task_id"], "repeat": row.get("trial")}
        fields["metadata"] = {"reward": row.get("reward")}
        native = log_row(fields, read_messages(_without_sign_off(row["traj"])))
        return native or _never_begun(fields, str((row.get("info") or {}).get("error")))


class Tau2:
    """A file of results, or its simulations by themselves."""

    name = "tau2"

    def claims(self, row: Row) -> bool:
        info = row.get("info")
        is_results = "simulations" in row or (isinstance(info, dict) and "agent_info" in info)
        return _is_simulation(row) or (is_results and "tasks" in row)

    def read(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        for row in rows:
            is_one = _is_simulation(row)
            tasks = {task["id"]: task for task in row.get("tasks") or ()}
            environment = (row.get("info") or {}).get("environment_info") or {}
            for number, run in enumerate([row] if is_one else row.get("simulations") or (), 1):
                where = row.where if is_one else f"{row.where} (simulation {number})"
                task = tasks.get(run["task_id"], {})
                yield outcome_of(where, _simulation, run, task, environment)


def _simulation(
    run: dict[str, Any], task: dict[str, Any], environment: dict[str, Any]
) -> dict[str, Any]:
    if run.get("ticks"):
        raise UnknownShape('a full-duplex simulation has "ticks", which are not read as turns')
    reason = run["termination_reason"]
    fields = {"id": run["task_id"], "repeat": run.get("trial"), "expected": _expected_calls(task)}
    reward = (run.get("reward_info") or {}).get("reward")
    fields["metadata"] = {"reward": reward, "termination_reason": reason}
    listed = [one for m in run.get("messages") or () for one in m.get("tool_messages") or [m]]
    messages = _without_sign_off([*filter(None, map(_tau2_message, listed))])
    if policy := run.get("policy") or environment.get("policy"):
        messages.insert(0, {"role": "system", "content": policy})
    native = log_row(fields, read_messages(messages))
    if native is None:
        return _never_begun(fields, reason)
    said = native["conversation"]
    ended = f"the simulation ended with {reason}"
    if reason in _NOT_THE_AGENTS_DOING:
        native["error"] = ended
    elif reason not in _FINISHED and not said.truncated:
        native["conversation"] = attrs.evolve(said, truncated=True, ended=ended)
    return native


def _tau2_message(message: dict[str, Any]) -> dict[str, Any] | None:
    """One message in OpenAI's form. The user may have tools too, which the agent never sees."""
    role = message["role"]
    content = message.get("content")
    if role == "tool":
        if message.get("requestor") == "user":
            return None
        answered = {"tool_call_id": message.get("id"), "is_error": message.get("error")}
        return {"role": role, "content": content or "", **answered}
    if role != "assistant":
        return {"role": role, "content": content} if content else None
    calls = [
        {key: call.get(key) for key in ("id", "name", "arguments")}
        for call in message.get("tool_calls") or ()
    ]
    usage = message.get("usage") and {**message["usage"], "cost": message.get("cost")}
    return {"role": role, "content": content, "tool_calls": calls, "usage": usage}


def _without_sign_off(messages: list[Any]) -> list[Any]:
    last = messages[-1] if messages else {}
    is_sign_off = any(mark in str(last.get("content")) for mark in _SIGN_OFFS)
    return messages[:-1] if is_sign_off and last["role"] == "user" else messages


def _expected_calls(task: dict[str, Any]) -> dict[str, Any] | None:
    """The calls that the task expects of the agent."""
    actions = (task.get("evaluation_criteria") or {}).get("actions")
    if actions is None:
        return None
    calls = [
        {"name": action["name"], "arguments": action.get("arguments")}
        for action in actions
        if action.get("requestor") != "user"
    ]
    return {"tools": expected_tools(calls)}


def _never_begun(fields: dict[str, Any], why: str) -> dict[str, Any]:
    """A run that failed before the user spoke. It is a missing trial, and must not vanish."""
    error = f"the run has no user message: {why}"
    return fields | {"input": {"task_id": fields["id"]}, "output": None, "error": error}
