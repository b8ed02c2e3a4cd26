"""One record for the spans of every tracing tool, and what was said in a span.

An application's functions take and return anything. Where it would be a guess which part is the
user's message or the answer, the span is `Unclear`.
"""

from __future__ import annotations

import datetime
import enum
import functools
import re
from collections.abc import Sequence
from typing import Any

import attrs

from oloproof.datasets.native import read_id
from oloproof.messages.fields import embedded_json, inside, spelling
from oloproof.messages.parts import is_part
from oloproof.messages.read import is_message, read_message, read_messages
from oloproof.messages.records import Message, ToolResult, UnknownShape
from oloproof.messages.vendors import read_response
from oloproof.model.conversation import as_text
from oloproof.model.words import some

_QUESTIONS = (
    *("user_message", "user_input", "user_query", "user_prompt", "new_message", "question"),
    *("message", "query", "input", "messages", "contents", "prompt", "text", "content"),
    *("request", "inputs", "args", "kwargs"),
)
_ANSWERS = ("answer", "final_answer", "final_output", "final_response")
_OUTPUTS = (
    *_ANSWERS,
    *("response", "reply", "output", "outputs", "message", "messages", "result", "generation"),
    *("completion", "output_text", "content", "text", "update", "return_values"),
    *("generations", "choices"),
)
_VENDORS_OWN = frozenset(("choices", "candidates", "output", "usage", "tools", "tool_choice"))
_SETTINGS = (
    *("session", "user", "model", "self", "language", "locale"),
    *("system", "instructions", "tools", "config", "metadata", "tags"),
)
_DECISION = re.compile(r"""['"]type['"]: ?['"](approve|edit|reject)['"]""")
_REPR = re.compile(
    r"<[\w. <>]+ at 0x[0-9a-f]+>"  # An object with no repr of its own.
    r"|\[?[A-Z]\w{2,60}\(\w+=(['\"\[{]|None|[A-Z]\w+\().*\)\]?$"
    r"|content=['\"\[].* additional_kwargs=\{"
    r"|\{'\w+': .*\}$|\[\{'\w+': .*\}\]$"
    r"|RunResult(Streaming)?:\n",
    re.DOTALL,
)
find_pause = re.compile(
    r"\b((GraphInterrupt|ApprovalRequired|ParentCommand)\b|Interrupt\(value=)"
).search
"""Finds the exceptions with which LangGraph and Pydantic AI pause for a person, or hand off."""


class Kind(enum.Enum):
    MODEL = "model"
    TOOL = "tool"
    RETRIEVER = "retriever"
    ASIDE = "aside"
    """An embedding, a guardrail or the like, whose input is not what the user said."""
    OTHER = "other"
    """An agent, a chain, or a function of the application's."""


KINDS = {
    **dict.fromkeys(("llm", "chat_model"), Kind.MODEL),
    "tool": Kind.TOOL,
    "retriever": Kind.RETRIEVER,
    **dict.fromkeys(("embedding", "reranker", "parser", "memory"), Kind.ASIDE),
    **dict.fromkeys(("guardrail", "evaluator"), Kind.ASIDE),
}
"""The words for a span's kind that the tracing tools share, in lower case."""


class Unclear(UnknownShape):
    """A trace that is well formed, but does not show what was said."""


def nanoseconds(time: Any) -> int:
    """A time written as nanoseconds since 1970, or in ISO 8601."""
    if isinstance(time, int | float) or str(time).isdecimal():
        if not 0 <= int(time) < 2**64:
            raise ValueError(f"{time!s:.40} is not a time in nanoseconds")
        return int(time)
    try:
        moment = datetime.datetime.fromisoformat(str(time))
    except ValueError:
        raise ValueError(f'the time "{time!s:.40}" must be in ISO 8601, as exported') from None
    moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
    return round(moment.timestamp() * 1e6) * 1000


@attrs.define(kw_only=True, eq=False, on_setattr=attrs.setters.NO_OP)
class Span:
    """One step of a request: a model call, a tool's run, or a function of the application's.

    It takes ids and times as the export has them.
    """

    where: str
    trace_id: str = attrs.field(converter=str)
    id: str = attrs.field(converter=str)
    parent: str | None = attrs.field(default=None, converter=attrs.converters.optional(str))
    children: Sequence[str] = ()
    """The ids of the spans that it says are inside it, by which a partial export is noticed."""
    session: str | None = None
    start: int = attrs.field(converter=nanoseconds)
    end: int | None = attrs.field(default=None, converter=attrs.converters.optional(nanoseconds))
    kind: Kind = Kind.OTHER
    name: str = attrs.field(default="", converter=str)
    """In a tool's span, this is the tool's."""
    inputs: Any = None
    outputs: Any = None
    has_outputs: bool = True
    """False where none were recorded, which is not the same as a recorded None."""
    error: str | None = None
    call_id: str | None = None
    usage: dict[str, Any] | None = None
    response_id: str = ""
    finish_reason: str | None = None
    """Why a model stopped, in its vendor's word."""
    offered: Any = None
    """The definitions of the tools that a model was offered, where they are not in `inputs`."""
    is_paused: bool = False
    """Whether it stopped to wait for a person, which tracing tools record as an error."""
    held: Sequence[ToolResult] = ()
    """The calls that it left waiting for approval, by id or by name, where it shows which."""
    is_secondary: bool = False
    """Whether the messages of model calls are the better source, where they hold the same."""
    gap: str | None = None
    """What could explain that the span has no messages, and what to do about it."""
    is_damaged: bool = False
    """Whether its gap is such that the trace cannot be read at all."""
    unseen: str | None = None
    """Why the trace may have tool calls that are not in the export."""
    metadata: dict[str, Any] | None = None
    id_key: str = "otel_trace_id"
    """The key of `Turn.extra` for the trace's id. Verdicts go back to MLflow by `trace_id`."""

    def __attrs_post_init__(self) -> None:
        self.session = read_id(self.session, "session id")
        self.call_id = read_id(self.call_id, "tool call id")
        if self.error is not None and (signal := find_pause(self.error)):
            self.is_paused = signal[0] != "ParentCommand"
            self.error = None

    def hand_off(self, agent: Any) -> None:
        """Make it the call of the tool that the Agents SDK has for a handoff to this agent."""
        self.kind = Kind.TOOL
        self.name = "transfer_to_" + re.sub(r"\W", "_", str(agent), flags=re.ASCII).lower()
        self.inputs = {}
        self.outputs = None


def parsed_if_json(value: Any) -> Any:
    """The data in a recorded input or output that is JSON. Other text stays as it is."""
    data = embedded_json(value)
    return data if isinstance(data, dict | list | str) else value  # "42" is what someone typed.


@attrs.define
class Output:
    """What a span returned."""

    answer: Any = None
    """The answer, where it is not in `reply`."""
    reply: list[Message] = attrs.Factory(list)
    """The messages that hold the answer, which in an agent's state follow the whole history."""
    record: list[Message] = attrs.Factory(list)
    """Messages beside the answer, which say what was called on the way."""
    beside: dict[str, Any] = attrs.Factory(dict)
    """The other keys beside the answer, which may tell of tool calls."""
    problem: ValueError | None = None
    """Why it cannot be read."""


class Request:
    """A span with its input and its output read. It may begin a turn, or go on with one."""

    def __init__(self, span: Span, problem: ValueError | None = None) -> None:
        self.span = span
        self.problem = problem
        """Why its input cannot be read."""
        self.sent: list[Message] = []
        self.questions: list[str] = []
        """Every message of the user's that it was sent."""
        self.asked: list[str] = []
        """The last of those, and any that came right before it."""
        self.tail: list[Message] = []
        """What it was sent after those: the turn so far."""
        try:
            self.sent = [] if problem else _sent_in(_without_session(span))
        except ValueError as error:
            self.problem = error
        for message in self.sent:
            if message.role == "user":
                self.questions.append(message.text or "")
                self.asked = [] if self.tail else self.asked
                self.asked.append(self.questions[-1])
                self.tail = []
            elif message.role != "system":
                self.tail.append(message)
        if self.questions and not any(self.asked):
            self.problem = Unclear(span.gap or "the user's message was recorded without its text")

    @property
    def is_addressed(self) -> bool:
        """Whether it was sent a user's message or a tool's result."""
        return bool(self.questions) or any(message.role == "tool" for message in self.tail)

    @functools.cached_property
    def output(self) -> Output:
        return read_output(self.span)


def _without_session(span: Span) -> Any:
    """A function's inputs without the session's id, which a positional argument does not name."""
    if isinstance(args := inside(span.inputs, "args"), list):
        return span.inputs | {"args": [value for value in args if value != span.session]}
    return span.inputs


def _checked(text: str, what: str) -> str:
    """The text, unless it only stands for what was really said."""
    if text == "__REDACTED__":
        raise Unclear(f"{what} was hidden by the instrumentation; unset OPENINFERENCE_HIDE_*")
    if _REPR.match(text):
        raise Unclear(f"{what} was recorded as a Python repr, not as data: {text!r:.60}")
    return text


def _messages_in(value: Any, role: str) -> list[Message] | None:
    """The messages, if a value is one, a list of them, or the parts of one with this role."""
    if is_message(value):
        return read_messages([value])
    if not isinstance(value, list):
        return None
    if any(map(is_message, value)):
        # LangChain takes a bare string in a list of messages as the user's.
        return read_messages([("user", item) if isinstance(item, str) else item for item in value])
    return [read_message({"role": role, "content": value})] if all(map(is_part, value)) else None


def _sent_in(inputs: Any) -> list[Message]:
    """What a call was sent, history included."""
    if isinstance(inputs, str):
        if inputs.startswith("Command(resume="):
            return _resumed(inputs)
        return [Message("user", [_checked(inputs, "the input")])] if inputs.strip() else []
    if not inputs:
        return []
    if (messages := _messages_in(inputs, "user")) is not None:
        return messages
    if isinstance(inputs, list) and len(inputs) == 1:
        return _sent_in(inputs[0])
    if not isinstance(inputs, dict):
        raise Unclear(f"the input is not a user's message: {inputs!r:.60}")
    given = {spelling(key): value for key, value in inputs.items() if value not in (None, [], {})}
    if "_current_turn" in inputs:
        return []  # The Agents SDK resumes from its state. Its model calls have the messages.
    if "resume" in given and inputs.keys() <= {"resume", "update", "goto", "graph"}:
        return _resumed(str(inputs))
    if named := [given[key] for key in _QUESTIONS if key in given]:
        return next(filter(None, map(_sent_in, named)), [])
    keys = [key for key in given if key not in _SETTINGS and not key.endswith("_id")]
    keys = [key for key in keys if isinstance(given[key], str | list | dict)]
    if len(keys) > 1:
        raise Unclear(f"any of {some(keys)} could be the user's message; name it question")
    return _sent_in(given[keys[0]]) if keys else []


def _resumed(command: str) -> list[Message]:
    """LangGraph goes on after an interrupt. Where that asked for approval, this answers."""
    decisions = set(_DECISION.findall(command)) if "decisions" in command else set()
    return [Message("tool", [], approval=decisions != {"reject"} if decisions else None)]


def read_output(span: Span) -> Output:
    found = Output()
    try:
        _unwrap(span.outputs, found)
    except ValueError as problem:
        return Output(problem=problem)
    return found


def _unwrap(value: Any, found: Output, *, is_answer: bool = False) -> None:
    """Take an output out of its envelopes. `is_answer` says that one of them was named so."""
    if not isinstance(value, dict | list):
        found.answer = _checked(value, "the output") if isinstance(value, str) else value
        return
    fields = value if isinstance(value, dict) else {}
    if not value or fields.get("error"):
        return  # A failure that was returned and not raised is still no answer.
    if (reply := _messages_in(value, "assistant")) is None and (one := read_response(value)):
        reply = [one]
        # An application may add keys of its own to a vendor's response.
        found.beside |= {key: fields[key] for key in fields if key not in _VENDORS_OWN}
    if reply is not None:
        found.reply = reply
        for message in reply:
            if message.role == "assistant":
                _checked(message.text or "", "the model's output")
    elif not fields and len(value) == 1 and isinstance(value[0], dict | list):
        _unwrap(value[0], found, is_answer=is_answer)
    elif (key := _inner_key(fields)) is not None:
        _read_beside(fields, key, found)
        _unwrap(fields[key], found, is_answer=is_answer or key in _ANSWERS)
    elif is_answer:
        found.answer = value  # The application answers with a structure.
    else:
        shape = f"the keys {some(fields)}" if fields else "a list"
        raise Unclear(
            f"no answer is found in the output, which has {shape}; return it as "
            f'{{"answer": ...}}. It begins {as_text(value):.60}'
        )


def _inner_key(fields: dict[str, Any]) -> str | None:
    """The key that leads toward the answer."""
    if present := [key for key in _OUTPUTS if key in fields]:
        given = next((key for key in present if fields[key] is not None), present[0])
        # A graph's state may have an empty answer beside the messages that hold the real one.
        if fields[given] == "" and "messages" not in present:
            return given
        return next((key for key in present if fields[key] not in (None, "", [])), given)
    # A streamed graph's last update stands alone, under the name of its node.
    nodes = [key for key in fields if isinstance(fields[key], dict) and "messages" in fields[key]]
    return nodes[0] if nodes and len(fields) == 1 else None


def _read_beside(fields: dict[str, Any], answer_key: str, found: Output) -> None:
    """Take in the messages and the calls that an application returns with its answer."""
    for key, value in fields.items():
        if key == answer_key or not isinstance(value, dict | list):
            continue
        if key == "messages" and value and (messages := _messages_in(value, "assistant")):
            found.record += messages
        elif spelling(key) in ("tool_calls", "tools_called"):
            found.record.append(read_message({"role": "assistant", "tool_calls": value}))
        else:
            found.beside[key] = value
