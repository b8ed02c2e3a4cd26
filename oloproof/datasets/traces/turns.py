"""One reply out of a turn's spans: what was said, called and retrieved, and the tokens used."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from oloproof.datasets.traces.spans import Kind, Output, Request, Span, Unclear, read_output
from oloproof.messages.fields import embedded_json, first, spelling
from oloproof.messages.fold import CALL_NOT_RECORDED, Reply, after_last_user, retrieval_of
from oloproof.messages.read import is_message, read_message
from oloproof.messages.records import (
    NOT_RECORDED,
    Message,
    Part,
    ToolResult,
    UnknownShape,
    content_of,
    results_in,
)
from oloproof.messages.unread import key_with_calls
from oloproof.model.conversation import NO_RESULT, ToolCall

_WRAP = "give each turn a span with the user's message and the answer"
_STATUSES = ("ok", "pending", "error", "denied")
"""From the least telling to the most. Where sources differ, the more telling one holds."""


@attrs.define(eq=False, slots=False)
class TracedTurn:
    """The requests and the spans that belong to one message of the user's."""

    conversation: str
    asked: str | None
    requests: list[Request]
    approval: bool | None = None
    """The user's answer to pending calls, if the turn is that. `asked` is then the last message."""
    spans: list[Span] = attrs.Factory(list)
    recalled: list[Message] = attrs.Factory(list)
    """This turn as the next one's request has it in its history."""

    @property
    def question(self) -> str | None:
        """The last of the user's messages that began it."""
        return self.requests[0].asked[-1] if self.requests[0].asked else None

    @property
    def latency(self) -> float | None:
        start = self.requests[0].span.start
        end = self.requests[-1].span.end
        return (end - start) / 1e9 if end is not None and end >= start else None

    def of_kind(self, kind: Kind) -> list[Span]:
        return [span for span in self.spans if span.kind is kind]

    @functools.cached_property
    def parents(self) -> dict[Span, Span | None]:
        by_id = {(span.trace_id, span.id): span for span in self.spans}
        return {span: by_id.get((span.trace_id, span.parent or "")) for span in self.spans}

    @functools.cached_property
    def models(self) -> dict[Span, list[Span]]:
        """The span of each model call, with those that record the same call from further out."""
        return {span: list(self._models_around(span)) for span in self.of_kind(Kind.MODEL)}

    def _models_around(self, span: Span) -> Iterator[Span]:
        for _ in range(5):  # A framework, a gateway and a client may each have one.
            if (around := self.parents[span]) is None or around.kind is Kind.TOOL:
                return
            if around.kind is Kind.MODEL:
                yield around
            span = around


def reply_of(turn: TracedTurn, *, retrieves: bool, traces_tools: bool) -> Reply:
    """The assistant's side of a turn. Raises ValueError.

    `retrieves` and `traces_tools` say whether retrievals and tools get spans at all, so that a
    turn without such a span had none.
    """
    last = turn.requests[-1]
    for request in turn.requests:
        if request.problem:
            raise request.problem
    if last.span.error is not None:
        return Reply([])
    for request in turn.requests:
        if request.output.problem and (request is last or request.span.kind is Kind.MODEL):
            raise request.output.problem
    _check_answer(turn)
    ledger = _ledger(turn)
    output = last.output
    is_paused = bool(output.beside.get("__interrupt__")) or any(
        span.is_paused and span.trace_id == last.span.trace_id for span in turn.spans
    )
    message = _ending(last, [*turn.models])
    message.parts = ledger.parts(is_paused=is_paused)
    has_messages = bool(output.reply or output.record) or any(span.outputs for span in turn.models)
    return Reply(
        [message],
        usages=_usages(turn),
        answer=None if isinstance(output.answer, str) else output.answer,
        retrieval=_retrieval(turn) if retrieves else None,
        calls_reported=traces_tools or has_messages,
        unseen_calls=_why_unseen(message, ledger, turn),
        extra={last.span.id_key: last.span.trace_id},
    )


def _check_answer(turn: TracedTurn) -> None:
    """Refuse to take the last request's output for the answer where it may be something else."""
    *others, last = turn.requests
    answered = (span.outputs or (span.usage or {}).get("output_tokens") for span in turn.models)
    if not last.span.has_outputs and any(answered):
        why = "a model answered, but the span with the user's message has no output"
        raise Unclear(last.span.gap or why)
    earlier = [_said(request.output) for request in others]
    is_silent = last.output.answer is None and not last.output.reply
    if is_silent and last.span.kind is not Kind.MODEL and any(earlier):
        why = "the last span that was sent the question has no answer, but another has"
        raise Unclear(f"{why}; {_WRAP}")
    if turn.question is None or not last.asked or last.asked[-1] == turn.question:
        return
    # A later call may wrap the question in a prompt. One that quotes an answer is reviewing it.
    reviews = any(len(text) > 20 and text in last.asked[-1] for text in earlier)
    if reviews or turn.question not in last.asked[-1]:
        raise Unclear(
            "its first and last model calls were asked different things, so the question and the "
            f"answer are unclear; {_WRAP}"
        )


def _said(output: Output) -> str:
    if output.reply:
        return output.reply[-1].text or ""
    return output.answer if isinstance(output.answer, str) else ""


def _ending(last: Request, models: list[Span]) -> Message:
    """A message with no parts yet, which says whether the answer was cut short or refused."""
    span, reply = last.span, last.output.reply
    if not reply and models:
        # The last model call says so, if the answer ends with its words.
        span = models[-1]
        reply = _step_messages(span)
        if not reply or not _said(last.output).rstrip().endswith((reply[-1].text or "\0").strip()):
            return Message("assistant", [])
    final = reply[-1] if reply else Message("assistant", [])
    reason = final.finish_reason or span.finish_reason
    return attrs.evolve(final, role="assistant", finish_reason=reason, passages=None)


def _step_messages(span: Span) -> list[Message]:
    """The messages of this turn in a span's output. An application's step may return anything."""
    output = read_output(span)
    if type(output.problem) is UnknownShape:
        raise output.problem
    return after_last_user(output.reply or output.record)


def _why_unseen(reply: Message, ledger: _Ledger, turn: TracedTurn) -> str | None:
    """Why the turn may have called tools that are not among its calls."""
    if unseen := next((span.unseen for span in turn.spans if span.unseen), None):
        return unseen
    read = {call.name for call in reply.calls}
    for request in turn.requests:
        if key := key_with_calls(request.output.beside, read):
            return f'the output\'s "{key}" holds a call of unknown shape; put it in "tool_calls"'
    if turn.of_kind(Kind.TOOL):
        return None
    if ledger.has_lost_call:
        return "the trace has a tool's result, but not its call"
    for span in () if read else turn.models:
        if any(word in (span.finish_reason or "") for word in ("tool", "function")):
            return f"{CALL_NOT_RECORDED}: {span.gap}" if span.gap else CALL_NOT_RECORDED
    return None


def _usages(turn: TracedTurn) -> list[dict[str, Any] | None]:
    """The tokens of each model call, counted once however many spans record that call."""
    if not turn.models:
        return [request.span.usage for request in turn.requests]
    outer = {span for around in turn.models.values() for span in around}
    usages = []
    for span, around in turn.models.items():
        layers = [layer.usage for layer in (span, *around) if layer.usage]
        if span not in outer and (layers or span.error is None):
            same = [u for u in layers if u.get("total_tokens") == layers[0].get("total_tokens")]
            usages.append(max(same, key=len, default=None))
    return usages


def _retrieval(turn: TracedTurn) -> dict[str, Any] | None:
    """What the turn's retrievers found. None where one of them did not record that."""
    query = None
    passages: list[Any] = []
    for span in turn.of_kind(Kind.RETRIEVER):
        around = turn.parents[span]
        if (around and around.kind is Kind.RETRIEVER) or span.error is not None:
            continue  # The retriever around it chose among what this one found.
        found = span.outputs.get("documents") if isinstance(span.outputs, dict) else span.outputs
        if not isinstance(found, list):
            return None
        passages += found
        asked = span.inputs if isinstance(span.inputs, dict) else {"query": span.inputs}
        query = query or first(asked, "query", "question", "input", "text")
    return retrieval_of(query or turn.asked, passages)


def _ledger(turn: TracedTurn) -> _Ledger:
    """Every mention of a call in the turn.

    The requests' outputs come first, since they give the text and the order. The spans inside them
    follow, then the messages that were sent again, and then the tools' own spans. The outputs of
    models at one depth are one source, since they never record the same call.
    """
    ledger = _Ledger()
    models = turn.models
    last = turn.requests[-1]
    for request in turn.requests:
        span = request.span
        reply = after_last_user(request.output.reply)
        # Text with no call beside it, from a call that is not the last, is a step on the way.
        if span in models and (request is last or any(message.calls for message in reply)):
            ledger.add(reply, span.start, source=len(models[span]), main=True)
        elif request is last:
            ledger.add(reply, main=True)
    if isinstance(last.output.answer, str):
        ledger.add([Message("assistant", [last.output.answer])], main=True)
    requested = {request.span for request in turn.requests}
    inner = [Request(span) for span in models if span not in requested]
    wrappers = {turn.parents[span] for span in models if span.outputs}
    for request in inner:
        if (span := request.span) not in wrappers:
            _refuse_unless_unclear(request.output.problem)
            ledger.add(request.output.reply, span.start, source=len(models[span]))
            if request.output.problem and "call" in str(span.outputs).lower():
                span.finish_reason = "tool_calls"  # `_why_unseen` then speaks of it.
    for span in () if models else turn.of_kind(Kind.OTHER):
        if span not in requested:
            ledger.add(_step_messages(span), span.start)
    for request in turn.requests:
        ledger.add(request.tail, request.span.start - 1)
        ledger.add(after_last_user(request.output.record, turn.asked))
        if request.span not in models:
            ledger.add(after_last_user(request.output.reply, turn.asked))
    ledger.add(turn.recalled)
    for span in turn.of_kind(Kind.TOOL):
        if not _is_same_run(turn.parents[span], span):
            ledger.add_run(span)
    # A call or a result that has no span of its own is still in the next model call's messages.
    for request in inner:
        _refuse_unless_unclear(request.problem)
        if request.is_addressed:
            ledger.add(after_last_user(request.sent), request.span.start - 1)
    return ledger


def _refuse_unless_unclear(problem: ValueError | None) -> None:
    """A model inside a request may have a prompt or a reply of any shape, but no unknown part."""
    if problem is not None and not isinstance(problem, Unclear):
        raise problem


def _is_same_run(outer: Span | None, inner: Span) -> bool:
    """Whether a framework and a decorator both traced one run of a tool."""
    if outer is None or outer.kind is not Kind.TOOL or outer.name != inner.name:
        return False
    return outer.inputs == inner.inputs or not isinstance(outer.inputs, dict)


@attrs.define(eq=False)
class _Entry:
    """One call, with when it was made and the sources that have told of it."""

    call: ToolCall
    time: float | None
    sources: set[object]

    def change(self, **fields: Any) -> None:
        self.call = attrs.evolve(self.call, **fields)

    def fill_in(self, outcome: ToolCall | ToolResult) -> None:
        """Add what a source knows of the result and the status, unless an earlier one knew it."""
        if outcome.result is not NO_RESULT and not self.call.has_result:
            self.change(result=outcome.result)
        if _STATUSES.index(outcome.status) > _STATUSES.index(self.call.status):
            self.change(status=outcome.status, error=outcome.error)


class _Ledger:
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

    def add(
        self,
        messages: Iterable[Message],
        time: float | None = None,
        *,
        source: object = None,
        main: bool = False,
    ) -> None:
        """Take in messages, by default as a source of their own. `main` ones give the text."""
        source = object() if source is None else source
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

    def _new(self, call: ToolCall, source: object, time: float | None, main: bool) -> _Entry:
        """Enter a call that no source had told of, under each key by which another may find it."""
        entry = _Entry(ToolCall(call.name, call.arguments, call.id), time, {source})
        (self._main if main else self._others).append(entry)
        by_id = (("id", call.id), ("both", call.id, call.name))
        for key in (*by_id, content_of(call), _name_key(call.name), "any"):
            self._index[key].append(entry)
        return entry

    def _add_call(self, call: ToolCall, source: object, time: float | None, main: bool) -> None:
        if (arguments := _arguments(call.arguments)) is not call.arguments:
            call = attrs.evolve(call, arguments=arguments)
        entry = self._claim(source, ("both", call.id, call.name)) if call.id else None
        if entry is None:
            # Some instrumentation gives a call one id in the output, and another when it is resent.
            entry = self._claim(source, content_of(call)) or self._new(call, source, time, main)
            if call.id not in (None, entry.call.id):
                self._index["id", call.id].append(entry)
        entry.time = time if entry.time is None else entry.time
        entry.fill_in(call)

    def _add_result(self, result: ToolResult, source: object, time: float | None) -> None:
        key: Any = "any" if result.id is None else ("id", None)
        if result.id is not None and ("id", result.id) in self._index:
            key = ("id", result.id)
        elif result.name:
            key = _name_key(result.name)
        if key in self._index:
            # A result that is listed again may have a status that was not known the first time.
            entry = self._claim((source, "results"), key)
            if entry or result.result is NO_RESULT:
                (entry or self._index[key][-1]).fill_in(result)
        elif result.name is None:
            self.has_lost_call = True
        else:
            call = ToolCall(result.name, NOT_RECORDED, result.id)
            self._new(call, source, time, main=False).fill_in(result)

    def add_run(self, span: Span) -> None:
        """Take in a tool's span. It overrules the messages, since it says what really ran."""
        outcome = _outcome(span)
        arguments = NOT_RECORDED if span.inputs is None else _arguments(span.inputs)
        call = ToolCall(span.name, arguments, span.call_id or outcome.id)
        content = content_of(call)
        keys = [("id", call.id)] if call.id is not None else []
        # A call runs again after a pause, and when a framework retries it under the same id.
        again = self._unfinished.pop((span.call_id, content), None)
        is_same = again is not None and (span.call_id is not None or again.call.status != "error")
        entry = again if is_same else self._claim(Kind.TOOL, *keys, content, _name_key(call.name))
        if entry is None and again is not None and len(again.sources) > 1:
            entry = again  # The span has no id, but the model asked for the call only once.
        entry = entry or self._new(call, Kind.TOOL, span.start, main=False)
        entry.time = span.start if entry.time is None else entry.time
        if _says_more(arguments, entry.call.arguments):
            entry.change(arguments=arguments)
        if entry is again and entry.call.status == "error":
            entry.change(status="ok", error=None)
        if outcome.result is not NO_RESULT and not span.is_secondary:
            entry.change(result=outcome.result)
        entry.fill_in(outcome)
        if span.is_paused or span.error is not None:
            self._unfinished[span.call_id, content] = entry

    def parts(self, *, is_paused: bool) -> list[Part]:
        """The main line in its own order, with the other calls put in by their time.

        In a turn that `is_paused`, a call that has not come to an end waits for approval.
        """
        timed: list[tuple[float, list[str], _Entry]] = []
        texts: list[str] = []
        time = -math.inf
        for step in self._main:
            if isinstance(step, str):
                texts.append(step)
            else:
                time = time if step.time is None else max(time, step.time)
                timed.append((time, texts, step))
                texts = []
        timed += [(math.inf if e.time is None else e.time, [], e) for e in self._others]
        parts: list[Part] = []
        ids: set[str | None] = set()
        for _, said_before, entry in sorted(timed, key=lambda step: step[0]):
            # A trace may give two calls one id, and they must not be taken for one again.
            if entry.call.id in ids:
                entry.change(id=None)
            ids.add(entry.call.id)
            if entry.call.status == "pending" and entry.call.has_result:
                entry.change(status="ok", waited=True)
            elif is_paused and entry.call.status == "ok" and not entry.call.has_result:
                entry.change(status="pending")
            parts += [*said_before, entry.call]
        return parts + texts


def _name_key(name: str) -> Any:
    """Finds a call by its tool's name in any spelling, since a handoff's span has another."""
    return ("name", spelling(name).replace("_", ""))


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
    return not isinstance(asked, dict) or asked.keys() <= traced.keys()


def _outcome(span: Span) -> ToolResult:
    """What came of a tool's run, out of the message that LangChain wraps it in."""
    outputs = span.outputs
    data = embedded_json(outputs) if "tool_call_id" in str(outputs) else outputs
    if isinstance(data, dict) and data.keys() == {"output", "kwargs"}:
        outputs = data = data["output"]
    outcome = ToolResult(NO_RESULT if outputs is None else outputs)
    if isinstance(data, dict) and is_message(data) and "tool_call_id" in str(data):
        outcome = next(iter(results_in([read_message(data)])), outcome)
    if span.is_paused:
        return ToolResult(id=outcome.id, status="pending")
    if span.error is not None:
        return attrs.evolve(outcome, status="error", error=span.error)
    return outcome
