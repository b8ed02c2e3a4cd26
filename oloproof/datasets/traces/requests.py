"""The spans that were sent the user's message, and where their payloads hold it and the answer."""

from __future__ import annotations

import re
from typing import Any

import attrs

from oloproof.datasets.traces.spans import Kind, Span, Unclear
from oloproof.messages import Message, is_message, read_message, read_messages, read_response
from oloproof.messages.fields import spelling
from oloproof.messages.parts import is_part
from oloproof.model.conversation import as_text
from oloproof.model.words import some

_QUESTIONS = (
    *("user_message", "user_input", "user_query", "user_prompt", "new_message", "question"),
    *("message", "query", "input", "messages", "contents", "prompt", "text", "content"),
    *("request", "inputs", "args", "kwargs"),
)
_ANSWERS = ("answer", "final_answer", "final_output", "final_response", "structured_response")
_OUTPUTS = (
    *_ANSWERS[:-1],
    *("response", "reply", "output", "outputs", "message", "messages", "result", "generation"),
    *("completion", "output_text", "content", "text", "update", "return_values"),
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


@attrs.define
class Output:
    """What a call returned."""

    answer: Any = None
    """The answer, where it is not in `reply`."""
    reply: list[Message] | None = None
    """The messages that hold the answer, which in an agent's state follow the whole history."""
    record: list[Message] | None = None
    """Messages beside the answer, which say what was called on the way."""
    beside: dict[str, Any] = attrs.Factory(dict)
    """The other keys beside the answer, which may tell of tool calls."""


@attrs.define
class Request:
    """A call that begins a turn, or goes on with one."""

    span: Span
    session: str | None
    error: str | None
    """Its own, or that of a span around it."""
    sent: list[Message] = attrs.Factory(list)
    output: Output = attrs.Factory(Output)
    problem: ValueError | None = None
    """Why its input cannot be read."""
    output_problem: ValueError | None = None
    questions: list[str] = attrs.Factory(list)
    """Every message of the user's that it was sent."""
    asked: list[str] = attrs.Factory(list)
    """The last of those, and any that came right before it."""
    tail: list[Message] = attrs.Factory(list)
    """What it was sent after those: the turn so far."""


def find_requests(ordered: list[Span], spans: dict[str, Span]) -> list[Request]:
    """The outermost spans that were sent a user's message or a tool's result, in order of time."""
    children: dict[str | None, list[Span]] = {}
    for span in ordered:
        children.setdefault(span.parent if span.parent in spans else None, []).append(span)
    found = _below(None, children, None, None, with_secondary=True)
    if len(found) > 1:
        found.sort(key=lambda request: (request.span.start, request.span.id))
    return found


def _below(
    parent: str | None,
    children: dict[str | None, list[Span]],
    session: str | None,
    error: str | None,
    *,
    with_secondary: bool,
) -> list[Request]:
    """The outermost requests under one span, which has this session and this error."""
    found = []
    stack = [(span, session, error) for span in children.get(parent, ())]
    while stack:
        span, session, error = stack.pop()
        if span.kind not in (Kind.MODEL, Kind.OTHER):
            continue  # A tool may be another agent, and its "user" is then our assistant.
        session = span.session or session
        error = span.error or error
        is_read = with_secondary or not span.is_secondary
        request = _request(span, session, error) if is_read else None
        if request is None:
            stack += ((child, session, error) for child in children.get(span.id, ()))
        elif span.is_secondary:
            inner = _below(span.id, children, session, error, with_secondary=False)
            found += inner if _are_better(inner, request) else [request]
        else:
            found.append(request)
    return found


def _are_better(inner: list[Request], outer: Request) -> bool:
    """Whether the model calls inside a span show the turn at least as well as it does itself."""
    if not inner:
        return False
    if outer.problem or outer.output_problem or not outer.asked:
        return True
    return inner[0].asked == inner[-1].asked == outer.asked


def _request(span: Span, session: str | None, error: str | None) -> Request | None:
    """The span as a request, or None if it was sent no user's message and no tool's result."""
    try:
        sent = request_messages(_without_session(span.inputs, session))
    except ValueError as problem:
        return Request(span, session, error, problem=problem)
    questions: list[str] = []
    asked: list[str] = []
    tail: list[Message] = []
    for message in sent:
        if message.role == "user":
            if tail:
                asked = []
                tail = []
            questions.append(message.text or "")
            asked.append(questions[-1])
        elif message.role != "system":
            tail.append(message)
    if not questions and not any(message.role == "tool" for message in tail):
        return None
    request = Request(span, session, error, sent, questions=questions, asked=asked, tail=tail)
    if questions and not any(asked):
        request.problem = Unclear(span.gap or "the user's message was recorded without its text")
    try:
        request.output = read_output(span.outputs)
    except ValueError as problem:
        request.output_problem = problem
    return request


def _without_session(inputs: Any, session: str | None) -> Any:
    """A function's inputs without the session's id, which a positional argument does not name."""
    if isinstance(inputs, dict) and isinstance(inputs.get("args"), list):
        return inputs | {"args": [value for value in inputs["args"] if value != session]}
    return inputs


def _checked(text: str, what: str) -> str:
    """The text, unless it only stands for what was really said."""
    if text == "__REDACTED__":
        raise Unclear(f"{what} was hidden by the instrumentation; unset OPENINFERENCE_HIDE_*")
    if _REPR.match(text):
        raise Unclear(f"{what} was recorded as a Python repr, not as data: {text!r:.60}")
    return text


def _messages(items: list[Any]) -> list[Message]:
    # LangChain takes a bare string in a list of messages as the user's.
    return read_messages([("user", item) if isinstance(item, str) else item for item in items])


def request_messages(inputs: Any) -> list[Message]:
    """What a call was sent, history included. Raises Unclear where that would be a guess."""
    if isinstance(inputs, str):
        if inputs.startswith("Command(resume="):
            return _resumed(inputs)
        return [Message("user", [_checked(inputs, "the input")])] if inputs.strip() else []
    if not inputs:
        return []
    if is_message(inputs):
        return [read_message(inputs)]
    if isinstance(inputs, list):
        if any(map(is_message, inputs)):
            return _messages(inputs)
        if all(map(is_part, inputs)):
            return [read_message({"role": "user", "content": inputs})]
        if len(inputs) == 1:
            return request_messages(inputs[0])
    if not isinstance(inputs, dict):
        raise Unclear(f"the input is not a user's message: {inputs!r:.60}")
    given = {spelling(key): value for key, value in inputs.items() if value not in (None, [], {})}
    if "_current_turn" in inputs:
        return []  # The Agents SDK resumes from its state. Its model calls have the messages.
    if "resume" in given and inputs.keys() <= {"resume", "update", "goto", "graph"}:
        return _resumed(str(inputs))
    for key in _QUESTIONS:
        if key in given and (messages := request_messages(given[key])):
            return messages
    keys = [
        key
        for key, value in given.items()
        if isinstance(value, str | list | dict)
        and key not in _SETTINGS + _QUESTIONS
        and not key.endswith("_id")
    ]
    if not keys or any(key in given for key in _QUESTIONS):
        return []
    if len(keys) > 1:
        raise Unclear(f"any of {some(keys)} could be the user's message; name it question")
    return request_messages(given[keys[0]])


def _resumed(command: str) -> list[Message]:
    """LangGraph goes on after an interrupt. Where that asked for approval, this answers."""
    decisions = set(_DECISION.findall(command)) if "decisions" in command else set()
    return [Message("tool", [], approval=decisions != {"reject"} if decisions else None)]


def read_output(outputs: Any) -> Output:
    """A call's output, out of its envelopes. Raises Unclear where it shows no answer."""
    if isinstance(outputs, str):
        return Output(_checked(outputs, "the output"))
    found = Output()
    is_answer = False
    while isinstance(outputs, dict | list) and outputs:
        if isinstance(outputs, dict) and outputs.get("error"):
            return found  # A failure that was returned and not raised is still no answer.
        if (reply := _reply(outputs)) is not None:
            for message in reply:
                if message.role == "assistant" and (text := message.text):
                    _checked(text, "the model's output")
            found.reply = reply
            if isinstance(outputs, dict) and not is_message(outputs):
                # An application may add keys of its own to a vendor's response.
                found.beside |= {k: v for k, v in outputs.items() if k not in _VENDORS_OWN}
            return found
        key = _inner_key(outputs)
        if key is None and is_answer:
            found.answer = outputs  # The application answers with a structure.
            return found
        if key is None:
            shape = f"the keys {some(outputs)}" if isinstance(outputs, dict) else "a list"
            raise Unclear(
                f"no answer is found in the output, which has {shape}; return it as "
                f'{{"answer": ...}}. It begins {as_text(outputs):.60}'
            )
        if isinstance(outputs, dict):
            _read_beside(outputs, key, found)
        is_answer = is_answer or key in _ANSWERS
        outputs = outputs[key]
    if isinstance(outputs, str):
        found.answer = _checked(outputs, "the output")
    elif not isinstance(outputs, dict | list):
        found.answer = outputs
    return found


def _reply(outputs: dict[str, Any] | list[Any]) -> list[Message] | None:
    """The messages, if the output is a vendor's response, some messages, or one's parts."""
    if isinstance(outputs, dict):
        message = read_response(outputs)
        return None if message is None else [message]
    if any(map(is_message, outputs)):
        return _messages(outputs)
    if all(map(is_part, outputs)):
        return [read_message({"role": "assistant", "content": outputs})]
    return None


def _inner_key(outputs: dict[str, Any] | list[Any]) -> Any:
    """The key or index that leads toward the answer, or None."""
    if isinstance(outputs, list):
        return 0 if len(outputs) == 1 and isinstance(outputs[0], dict | list) else None
    present = [key for key in (*_OUTPUTS, "generations", "choices") if key in outputs]
    if present:
        # A graph's state may have an empty answer beside the messages that hold the real one.
        filled = (key for key in present if outputs[key] not in (None, "", []))
        blank = next((key for key in present if outputs[key] is not None), present[0])
        if outputs[blank] == "" and "messages" not in present:
            return blank
        return next(filled, blank)
    if len(outputs) == 1:
        ((key, value),) = outputs.items()
        if isinstance(value, dict) and "messages" in value:
            return key  # A streamed graph's last update, under the name of its node.
    return None


def _read_beside(outputs: dict[str, Any], answer_key: str, found: Output) -> None:
    """Take in the messages and the calls that an application returns with its answer."""
    for key, value in outputs.items():
        if key == answer_key or not isinstance(value, dict | list):
            continue
        if key == "messages" and isinstance(value, list) and any(map(is_message, value)):
            found.record = (found.record or []) + _messages(value)
        elif spelling(key) in ("tool_calls", "tools_called"):
            calls = read_message({"role": "assistant", "tool_calls": value})
            found.record = [*(found.record or ()), calls]
        else:
            found.beside[key] = value
