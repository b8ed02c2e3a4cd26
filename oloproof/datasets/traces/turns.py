"""One turn out of its spans: the request that began it, and the reply."""

from __future__ import annotations

import collections
import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from oloproof.datasets.traces.spans import Kind, Span, Unclear
from oloproof.messages import (
    Message,
    Reply,
    ToolCall,
    ToolResult,
    UnknownShape,
    after_last_user,
    is_message,
    key_with_calls,
    read_message,
    read_messages,
    read_response,
    read_tools,
    retrieval_of,
)
from oloproof.messages.fields import embedded_json, first, spelling
from oloproof.messages.fold import CALL_NOT_RECORDED
from oloproof.messages.parts import is_part
from oloproof.messages.records import NOT_RECORDED, Part, content_of
from oloproof.model.conversation import NO_RESULT, PARAGRAPH, as_text
from oloproof.model.words import some

# The spans that were sent the user's message, and where their payloads hold it and the answer.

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


# One reply out of a turn's spans: what was said, called and retrieved, and the tokens used.

_WRAP = "give each turn a span with the user's message and the answer"
_TOOLS = "the tools' spans"
_STATUSES = ("ok", "pending", "error", "denied")
"""From the least telling to the most. Where sources differ, the more telling one holds."""


@attrs.define(eq=False)
class TracedTurn:
    """The calls and the spans that belong to one message of the user's."""

    conversation: str
    asked: str | None
    requests: list[Request]
    approval: bool | None = None
    """The user's answer to pending calls, if the turn is that. `asked` is then the last message."""
    spans: list[Span] = attrs.Factory(list)
    recalled: list[Message] | None = None
    """This turn as the next one's request has it in its history."""

    @property
    def latency(self) -> float | None:
        start = self.requests[0].span.start
        end = self.requests[-1].span.end
        return (end - start) / 1e9 if end is not None and end >= start else None


def reply_of(traced: TracedTurn, *, retrieves: bool, traces_tools: bool) -> Reply:
    """The assistant's side of a turn. Raises ValueError.

    `retrieves` and `traces_tools` say whether retrievals and tools get spans at all, so that a
    turn without such a span had none.
    """
    last = traced.requests[-1]
    for request in traced.requests:
        if request.problem:
            raise request.problem
    if last.error is not None:
        return Reply([])
    if last.output_problem:
        raise last.output_problem
    tree = _Tree(traced.spans)
    _check_answer(traced, tree)
    ledger = _ledger(traced, tree)
    message = Message("assistant", ledger.parts(is_paused=_is_paused(traced)))
    if (final := _final_message(last, tree, message.text)) is not None:
        message.finish_reason = final.finish_reason
        message.refusal = final.refusal
        message.structured = final.structured
    output = last.output
    has_messages = bool(output.reply or output.record) or any(s.outputs for s in tree.models)
    return Reply(
        [message],
        usages=_usages(traced, tree),
        answer=None if isinstance(output.answer, str) else output.answer,
        retrieval=_retrieval(traced) if retrieves else None,
        calls_reported=traces_tools or has_messages,
        unseen_calls=_why_unseen(message, ledger, traced, tree),
        extra={last.span.id_key: last.span.trace_id},
    )


def _is_paused(traced: TracedTurn) -> bool:
    """Whether the turn's last request ended by waiting for a person."""
    last = traced.requests[-1]
    if last.output.beside.get("__interrupt__"):
        return True
    return any(span.is_paused and span.trace_id == last.span.trace_id for span in traced.spans)


def _final_message(last: Request, tree: _Tree, answer: str | None) -> Message | None:
    """The model's message that the answer ends with, which says whether it was cut short."""
    span = last.span
    reply = last.output.reply
    if not reply and tree.models:
        span = tree.models[-1]
        reply = _messages_in(span)
        if not reply or not (answer or "").rstrip().endswith((reply[-1].text or "\0").strip()):
            return None
    final = reply[-1] if reply else Message("assistant", [])
    return attrs.evolve(final, finish_reason=final.finish_reason or span.finish_reason)


def instructions_in(traced: TracedTurn) -> str | None:
    """The system prompt of the turn's request, or else of the last model call that it made."""
    models = [span for span in traced.spans if span.kind is Kind.MODEL]
    for span in (traced.requests[-1].span, *models[-1:]):
        inputs = span.inputs if isinstance(span.inputs, dict) else {}
        with contextlib.suppress(ValueError):
            apart = first(inputs, "system", "instructions")
            sent = request_messages(span.inputs)
            if apart:
                sent = [read_message({"role": "system", "content": apart}), *sent]
            if texts := [m.text for m in sent if m.role == "system" and m.text]:
                return PARAGRAPH.join(texts)
    return None


def tools_in(spans: list[Span]) -> dict[str, Any] | None:
    """The tools that any model was offered in these spans. None if no span records that."""
    tools: dict[str, Any] = {}
    before = None
    for span in spans:
        if span.kind is Kind.MODEL:
            inputs = span.inputs if isinstance(span.inputs, dict) else {}
            offered = span.offered or inputs.get("tools")
            if offered and offered != before:
                tools |= read_tools(offered) or {}
                before = offered
    return tools or None


class _Tree:
    """A turn's spans, by kind and by what encloses them."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans = {(span.trace_id, span.id): span for span in spans}
        self.models = [span for span in spans if span.kind is Kind.MODEL]

    def parent(self, span: Span) -> Span | None:
        return self._spans.get((span.trace_id, span.parent or ""))

    def layer(self, span: Span) -> int:
        """How many model spans enclose this one. Spans of one layer never record the same call."""
        return len(list(self.models_around(span)))

    def models_around(self, span: Span) -> Iterator[Span]:
        """The spans that record the same model call from further out."""
        around = self.parent(span)
        for _ in range(5):  # A framework, a gateway and a client may each have one.
            if around is None or around.kind is Kind.TOOL:
                return
            if around.kind is Kind.MODEL:
                yield around
            around = self.parent(around)


def _check_answer(traced: TracedTurn, tree: _Tree) -> None:
    """Refuse to take the last call's output for the answer where it may be something else."""
    last = traced.requests[-1]
    if not last.span.has_outputs and any(
        span.outputs or (span.usage or {}).get("output_tokens") for span in tree.models
    ):
        raise Unclear(
            last.span.gap or "a model answered, but the span with the user's message has no output"
        )
    earlier = [_said(request.output) for request in traced.requests[:-1]]
    is_silent = last.output.answer is None and not last.output.reply
    if is_silent and last.span.kind is not Kind.MODEL and any(earlier):
        raise Unclear(
            f"the last span that was sent the question has no answer, but another has; {_WRAP}"
        )
    own = traced.requests[0].asked
    if len(traced.requests) == 1 or not last.asked or not own or last.asked[-1] == own[-1]:
        return
    # A later call may wrap the question in a prompt. One that quotes an answer is reviewing it.
    reviews = any(len(text) > 20 and text in last.asked[-1] for text in earlier)
    if reviews or own[-1] not in last.asked[-1]:
        raise Unclear(
            "its first and last model calls were asked different things, so the question and the "
            f"answer are unclear; {_WRAP}"
        )


def _said(output: Output) -> str:
    if output.reply:
        return output.reply[-1].text or ""
    return output.answer if isinstance(output.answer, str) else ""


def _ledger(traced: TracedTurn, tree: _Tree) -> _CallLedger:
    """Every mention of a call in the turn.

    The requests' outputs come first, since they give the text and the order. The spans inside them
    follow, then the messages that were sent again, and then the tools' own spans. Each `object()`
    stands for a source that is no other's.
    """
    ledger = _CallLedger()
    last = traced.requests[-1]
    for request in traced.requests:
        span = request.span
        reply = after_last_user(request.output.reply or [])
        if request.output_problem and span.kind is Kind.MODEL:
            raise request.output_problem
        if span.kind is Kind.MODEL:
            # Text with no call beside it, from a call that is not the last, is a step on the way.
            if request is last or any(message.calls for message in reply):
                ledger.add(reply, tree.layer(span), span.start, main=True)
        elif request is last:
            ledger.add(reply, object(), None, main=True)
    if isinstance(last.output.answer, str):
        ledger.say(last.output.answer)
    requested = {id(request.span) for request in traced.requests}
    inner = [span for span in traced.spans if id(span) not in requested]
    _add_outputs(ledger, inner, tree)
    for request in traced.requests:
        ledger.add(request.tail, object(), request.span.start - 1)
        ledger.add(after_last_user(request.output.record or [], traced.asked), object(), None)
        if request.span.kind is not Kind.MODEL:
            ledger.add(after_last_user(request.output.reply or [], traced.asked), object(), None)
    ledger.add(traced.recalled or [], object(), None)
    for span in traced.spans:
        if span.kind is Kind.TOOL and not _is_same_run(tree.parent(span), span):
            ledger.add_tool_span(span)
    # A call or a result that has no span of its own is still in the next model call's messages.
    for span in inner:
        if span.kind is Kind.MODEL:
            ledger.add(_sent_since_user(span), object(), span.start - 1)
    return ledger


def _is_same_run(outer: Span | None, inner: Span) -> bool:
    """Whether a framework and a decorator both traced one run of a tool."""
    if outer is None or outer.tool != inner.tool:
        return False
    return outer.inputs == inner.inputs or not isinstance(outer.inputs, dict)


def _add_outputs(ledger: _CallLedger, inner: list[Span], tree: _Tree) -> None:
    """Calls that only the spans inside the requests tell of, a sub-agent's among them."""
    if not tree.models:
        for span in inner:
            if span.kind is Kind.OTHER:
                ledger.add(_messages_in(span), object(), span.start)
        return
    wrappers = {id(tree.parent(span)) for span in tree.models if span.outputs}
    for span in inner:
        if span.kind is Kind.MODEL and id(span) not in wrappers:
            try:
                ledger.add(read_output(span.outputs).reply or [], tree.layer(span), span.start)
            except Unclear:
                if "call" in str(span.outputs).lower():  # `_why_unseen` then speaks of it.
                    span.finish_reason = "tool_calls"


def _sent_since_user(model: Span) -> list[Message]:
    """The calls and results that a model was sent since the user spoke."""
    try:
        sent = request_messages(model.inputs)
    except Unclear:
        return []
    return after_last_user(sent) if any(one.role in ("user", "tool") for one in sent) else []


def _messages_in(span: Span) -> list[Message]:
    """The messages of this turn in a span's output, if it has any."""
    try:
        output = read_output(span.outputs)
    except ValueError as error:
        if isinstance(error, UnknownShape) and not isinstance(error, Unclear):
            raise
        return []  # A step of the application's may return anything.
    return after_last_user(output.reply or output.record or [])


def _why_unseen(reply: Message, ledger: _CallLedger, traced: TracedTurn, tree: _Tree) -> str | None:
    """Why the turn may have called tools that are not among its calls."""
    if unseen := next((span.unseen for span in traced.spans if span.unseen), None):
        return unseen
    read = {call.name for call in reply.calls}
    for request in traced.requests:
        if key := key_with_calls(request.output.beside, read):
            return f'the output\'s "{key}" holds a call of unknown shape; put it in "tool_calls"'
    if any(span.kind is Kind.TOOL for span in traced.spans):
        return None
    if ledger.has_lost_call:
        return "the trace has a tool's result, but not its call"
    if read:
        return None
    for span in tree.models:
        if any(word in (span.finish_reason or "") for word in ("tool", "function")):
            why = f": {span.gap}" if span.gap else ""
            return CALL_NOT_RECORDED + why
    return None


def _usages(traced: TracedTurn, tree: _Tree) -> list[dict[str, Any] | None]:
    """The tokens of each model call, counted once however many spans record that call."""
    if not tree.models:
        return [request.span.usage for request in traced.requests]
    outer = {id(around) for span in tree.models for around in tree.models_around(span)}
    usages = []
    for span in tree.models:
        if id(span) in outer:
            continue
        layers = [layer.usage for layer in (span, *tree.models_around(span)) if layer.usage]
        if layers or span.error is None:
            same = [u for u in layers if u.get("total_tokens") == layers[0].get("total_tokens")]
            usages.append(max(same, key=len, default=None))
    return usages


def _retrieval(traced: TracedTurn) -> dict[str, Any] | None:
    """What the turn's retrievers found. None where one of them did not record that."""
    retrievers = [span for span in traced.spans if span.kind is Kind.RETRIEVER]
    wrapping = {(span.trace_id, span.id) for span in retrievers}
    query = None
    passages: list[Any] = []
    for span in retrievers:
        if (span.trace_id, span.parent) in wrapping or span.error is not None:
            continue  # The retriever around it chose among what this one found.
        documents = span.outputs
        if isinstance(documents, dict):
            documents = documents.get("documents")
        if not isinstance(documents, list):
            return None
        passages += documents
        asked = span.inputs
        if isinstance(asked, dict):
            asked = first(asked, "query", "question", "input", "text")
        query = query or asked
    return retrieval_of(query or traced.asked, passages)


@attrs.define(eq=False)
class _Entry:
    """One call, with when it was made and the sources that have told of it."""

    call: ToolCall
    time: float | None
    sources: set[object]

    def fill_in(self, outcome: ToolCall | ToolResult) -> None:
        """Add what a source knows of the result and the status, unless an earlier one knew it."""
        if outcome.result is not NO_RESULT and not self.call.has_result:
            self.call = attrs.evolve(self.call, result=outcome.result)
        if _STATUSES.index(outcome.status) > _STATUSES.index(self.call.status):
            self.call = attrs.evolve(self.call, status=outcome.status, error=outcome.error)


class _CallLedger:
    """Takes every mention of a call in one turn, and gives the turn's parts in order.

    One call may stand in a model's output, in every later request, in the agent's final state and
    in a span of its own. Each such source names a call once, so two mentions are the same call
    only if they come from different sources.
    """

    def __init__(self) -> None:
        self._main: list[str | _Entry] = []
        self._others: list[_Entry] = []
        self._index: dict[Any, list[_Entry]] = collections.defaultdict(list)
        self._passed: dict[Any, int] = {}
        self._unfinished: dict[Any, _Entry] = {}
        self.has_lost_call = False
        """Whether a tool's result was seen, and its call was not."""

    def say(self, text: str) -> None:
        self._main.append(text)

    def add(
        self, messages: Iterable[Message], source: object, time: float | None, *, main: bool = False
    ) -> None:
        """Take in a source's calls and results. The `main` ones give the text and the order."""
        for message in messages:
            listed: dict[str | None, ToolCall] = {}
            for part in message.parts:
                if isinstance(part, ToolCall):
                    if part.id is None or listed.get(part.id) != part:
                        self._add_call(part, source, time, main)
                    listed[part.id] = part
                elif isinstance(part, ToolResult):
                    self._add_result(part, source, time)
                elif main and message.role == "assistant" and (part or not message.calls):
                    self._main.append(part)

    def _claim(self, source: object, *keys: Any) -> _Entry | None:
        """The oldest call under the first of these keys that this source has not named yet."""
        for key in keys:
            entries = self._index.get(key, ())
            place = self._passed.get((source, key), 0)
            while place < len(entries) and source in entries[place].sources:
                place += 1
            self._passed[source, key] = place
            if place < len(entries):
                entries[place].sources.add(source)
                return entries[place]
        return None

    def _new(self, call: ToolCall, source: object, time: float | None) -> _Entry:
        """Enter a call that no source had told of, under each key by which another may find it."""
        entry = _Entry(ToolCall(call.name, call.arguments, call.id), time, {source})
        content = content_of(call)
        keys = [("id", call.id), (call.id, call.name, "named"), ("name", _plain(call.name))]
        keys += [("content", content), ("any",)]
        for key in keys:
            self._index[key].append(entry)
        return entry

    def _add_call(self, call: ToolCall, source: object, time: float | None, main: bool) -> None:
        if (arguments := _arguments(call.arguments)) is not call.arguments:
            call = attrs.evolve(call, arguments=arguments)
        entry = self._claim(source, (call.id, call.name, "named")) if call.id else None
        if entry is None:
            # Some instrumentation gives a call one id in the output, and another when it is resent.
            entry = self._claim(source, ("content", content_of(call)))
            if entry is not None and call.id not in (None, entry.call.id):
                self._index["id", call.id].append(entry)
        if entry is None:
            entry = self._new(call, source, time)
            (self._main if main else self._others).append(entry)
        elif entry.time is None:
            entry.time = time
        entry.fill_in(call)

    def _key_for(self, result: ToolResult) -> Any:
        """The key of the calls that a result may answer."""
        if result.id is not None and ("id", result.id) in self._index:
            return ("id", result.id)
        if result.name:
            return ("name", _plain(result.name))
        return ("any",) if result.id is None else ("id", None)

    def _add_result(self, result: ToolResult, source: object, time: float | None) -> None:
        key = self._key_for(result)
        entry = self._claim((source, "results"), key)
        if entry is None and key in self._index:
            # The result is listed again, perhaps with a status that was not known the first time.
            if result.result is NO_RESULT:
                self._index[key][-1].fill_in(result)
            return
        if entry is None and result.name is None:
            self.has_lost_call = True
            return
        if entry is None:
            entry = self._new(ToolCall(str(result.name), NOT_RECORDED, result.id), source, time)
            self._others.append(entry)
        entry.fill_in(result)

    def add_tool_span(self, span: Span) -> None:
        """Take in a tool's run. Its span overrules the messages, since it says what really ran."""
        name = str(span.tool)
        arguments = NOT_RECORDED if span.inputs is None else _arguments(span.inputs)
        outcome = _outcome(span)
        call_id = span.call_id or outcome.id
        call = ToolCall(name, arguments, call_id)
        content = content_of(call)
        keys: list[Any] = [("content", content), ("name", _plain(name))]
        if call_id is not None:
            keys.insert(0, ("id", call_id))
        # A call runs again after a pause, and when a framework retries it under the same id.
        again = self._unfinished.pop((span.call_id, content), None)
        is_same = again is not None and (span.call_id is not None or again.call.status != "error")
        entry = again if is_same else self._claim(_TOOLS, *keys)
        if entry is None and again is not None and len(again.sources) > 1:
            entry = again  # The span has no id, but the model asked for the call only once.
        if entry is None:
            entry = self._new(call, _TOOLS, span.start)
            self._others.append(entry)
        elif _says_more(arguments, entry.call.arguments):
            entry.call = attrs.evolve(entry.call, arguments=arguments)
        if entry.time is None:
            entry.time = span.start
        if entry is again and entry.call.status == "error":
            entry.call = attrs.evolve(entry.call, status="ok", error=None)
        if outcome.result is not NO_RESULT and not span.is_secondary:
            entry.call = attrs.evolve(entry.call, result=outcome.result)
        entry.fill_in(outcome)
        if span.is_paused or span.error is not None:
            self._unfinished[span.call_id, content] = entry

    def parts(self, *, is_paused: bool) -> list[Part]:
        """The main line in its own order, with the other calls put in by their time.

        In a turn that `is_paused`, a call that has not come to an end waits for approval.
        """
        timed: list[tuple[float, str | _Entry]] = []
        texts: list[str] = []
        time = -math.inf
        for step in self._main:
            if isinstance(step, str):
                texts.append(step)
                continue
            time = time if step.time is None else max(time, step.time)
            timed += [(time, text) for text in texts]
            timed.append((time, step))
            texts = []
        timed += [(math.inf if e.time is None else e.time, e) for e in self._others]
        timed.sort(key=lambda pair: pair[0])
        parts: list[Part] = []
        ids: set[str | None] = set()
        for _, step in timed:
            if isinstance(step, str):
                parts.append(step)
                continue
            # A trace may give two calls one id, and they must not be taken for one again.
            call = attrs.evolve(step.call, id=None) if step.call.id in ids else step.call
            ids.add(call.id)
            parts.append(_settled(call, is_paused))
        return parts + texts


def _settled(call: ToolCall, is_paused: bool) -> ToolCall:
    """The call with the status that it has at the end of its turn."""
    if call.status == "pending" and call.has_result:
        return attrs.evolve(call, status="ok", waited=True)
    if is_paused and call.status == "ok" and not call.has_result:
        return attrs.evolve(call, status="pending")
    return call


def _plain(name: str) -> str:
    """A tool's name without its spelling, in which a handoff's span and its call differ."""
    return spelling(name).replace("_", "")


def _arguments(inputs: Any) -> Any:
    """A call's own arguments, out of whatever the instrumentation wrapped them in."""
    if not isinstance(inputs, dict):
        return {} if inputs == "" else inputs
    if "input_str" in inputs:  # OpenLLMetry's record of a LangChain tool.
        return inputs.get("inputs") or embedded_json(inputs["input_str"])
    if inputs.get("type") == "tool_call" and "args" in inputs:
        return inputs["args"]
    named = inputs.get("kwargs")
    positional = inputs.get("args")
    if not isinstance(named, dict) or not (isinstance(positional, list) or len(inputs) == 1):
        return inputs
    if positional and len(positional) == 1 and isinstance(positional[0], dict):
        return _arguments(positional[0]) | named
    return {"args": positional, **named} if positional else named


def _says_more(traced: Any, asked: Any) -> bool:
    """Whether a span's arguments are those that the model asked for, as the tool then got them.

    Where they lack any of the model's, they are wrapped or positional, and the model's are clearer.
    """
    if not isinstance(traced, dict) or not traced:
        return False
    return not isinstance(asked, dict) or not asked or asked.keys() <= traced.keys()


def _outcome(span: Span) -> ToolResult:
    """What came of a tool's run, out of the message that LangChain wraps it in."""
    outputs = span.outputs
    data = embedded_json(outputs) if "tool_call_id" in str(outputs) else outputs
    if isinstance(data, dict) and data.keys() == {"output", "kwargs"}:
        outputs = data = data["output"]
    outcome = ToolResult(NO_RESULT if outputs is None else outputs)
    if isinstance(data, dict) and is_message(data) and "tool_call_id" in str(data):
        results = (part for part in read_message(data).parts if isinstance(part, ToolResult))
        outcome = next(results, outcome)
    if span.is_paused:
        return ToolResult(id=outcome.id, status="pending")
    if span.error is not None:
        return attrs.evolve(outcome, status="error", error=span.error)
    return outcome
