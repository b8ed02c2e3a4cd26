"""Spans to conversations: requests make turns, and a session's turns make a conversation."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator
from typing import Any

import attrs

from oloproof.datasets.dataset import LeftOut
from oloproof.datasets.findings import Refusal
from oloproof.datasets.traces.activity import TracedTurn, read_turn
from oloproof.datasets.traces.requests import Request, find_requests
from oloproof.datasets.traces.spans import Kind, Span, Unclear
from oloproof.datasets.transcript import context, transcribe
from oloproof.messages import Message, ToolResult, as_history, read_dialogue
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import PARAGRAPH


@attrs.define
class _Trace:
    spans: list[Span]
    """In order of time."""
    session: str | None
    turns: list[tuple[int, TracedTurn]] = attrs.Factory(list)
    """Each turn that it has a request of, after the time of the first such."""


class Traces:
    """Gathers spans from any number of files, in any order. A span sent twice counts once."""

    def __init__(self) -> None:
        self._spans: dict[str, dict[str, Span]] = {}

    def add(self, span: Span) -> None:
        self._spans.setdefault(span.trace_id, {})[span.id] = span

    def cases(self) -> Iterator[tuple[str, Case] | LeftOut | Refusal]:
        """Each conversation with its place, in order of time, and what gave none."""
        _drop_echoes(self._spans)
        traces: dict[str, _Trace] = {}
        requests: list[Request] = []
        while self._spans:
            trace_id, spans = self._spans.popitem()
            if spans:
                traces[trace_id], found = _read_trace(spans)
                requests += found
        requests.sort(key=lambda request: (request.span.start, request.span.trace_id))
        grouping = _Grouping()
        for request in requests:
            grouping.add(request, traces[request.span.trace_id])
        del requests
        while traces:
            trace_id, trace = traces.popitem()
            if not grouping.place_spans(trace):
                gaps = (span.gap for span in trace.spans if span.gap)
                why = next((f": {gap}" for gap in gaps), "")
                where = trace.spans[0].where
                yield LeftOut(where=where, why=f"trace {trace_id} has no user message{why}")
        for name in list(grouping.conversations):
            yield _case(name, grouping.conversations.pop(name), grouping.problems.get(name))


def _drop_echoes(traces: dict[str, dict[str, Span]]) -> None:
    """Anthropic's client adds a span of its own, with no messages, for a call that has one."""
    answers = [span for spans in traces.values() for span in spans.values() if span.response_id]
    recorded = {span.response_id for span in answers if span.inputs}
    for span in answers:
        if span.kind is Kind.MODEL and not span.inputs and span.response_id in recorded:
            spans = traces[span.trace_id]
            span.kind = Kind.OTHER
            if len(spans) == 1:
                spans.clear()


def _read_trace(spans: dict[str, Span]) -> tuple[_Trace, list[Request]]:
    ordered = sorted(spans.values(), key=lambda span: (span.start, span.id))
    session = next((span.session for span in ordered if span.session), None)
    requests = find_requests(ordered, spans)
    for span in ordered:
        if span.problem:
            requests = [Request(span, session, None, problem=Unclear(span.problem))]
    if not requests and session is not None:
        # A request that failed before its message was logged is still a turn of its session.
        roots = (span for span in ordered if span.parent not in spans and span.tool is None)
        requests = [Request(span, session, span.error) for span in roots if span.error][:1]
    for request in requests:
        request.session = request.session or session
    return _Trace(ordered, session), requests


class _Grouping:
    """Takes requests in order of time, and decides for each whether it begins a turn."""

    def __init__(self) -> None:
        self.conversations: dict[str, list[TracedTurn]] = {}
        self.problems: dict[str, tuple[str, str]] = {}
        """For a conversation that lacks a turn: where that turn is, and why it was not read."""
        self._awaiting: dict[Any, collections.deque[TracedTurn]] = {}

    def add(self, request: Request, trace: _Trace) -> None:
        span = request.span
        before = trace.turns[-1][1] if trace.turns else None
        if before is not None and before.requests[0].session != request.session:
            before = None
        turn = self._continued(request) if before is None else before
        if turn is not None and not (turn is before and _speaks_again(before, request)):
            turn.requests.append(request)
        elif request.tail and not request.questions:
            return  # The turn that it goes on with is from before the export.
        else:
            name = before.conversation if before else request.session or span.trace_id
            turn = self._begin(name, request)
        if turn is not before:
            trace.turns.append((span.start, turn))
        for call in request.output.reply[-1].calls if request.output.reply else ():
            key = (request.session, call.id or call.name, _question(turn))
            for known in (key, key[:2]):
                self._awaiting.setdefault(known, collections.deque()).append(turn)

    def _begin(self, name: str, request: Request) -> TracedTurn:
        turns = self.conversations.setdefault(name, [])
        asked = request.asked
        if turns:
            earlier = turns[-1].requests[0].asked
            # A message that got no reply, or whose reply was not resent, is not being asked again.
            if len(asked) > len(earlier) and asked[: len(earlier)] == earlier:
                asked = asked[len(earlier) :]
            elif len(request.questions) > len(asked):
                turns[-1].recalled = _turn_before(request, _question(turns[-1]))
        text = PARAGRAPH.join(filter(None, asked)) if asked else None
        turns.append(TracedTurn(name, text, [request]))
        return turns[-1]

    def _continued(self, request: Request) -> TracedTurn | None:
        """The turn, begun in another trace, whose tool loop this request goes on with."""
        if not request.tail:
            return None
        results = [part for part in request.tail[-1].parts if isinstance(part, ToolResult)]
        for result in results:
            key = (request.session, result.id or result.name, *request.asked[-1:])
            if waiting := self._awaiting.get(key):
                # Ids may be reused. A session's turns follow each other, and strangers' overlap.
                return waiting.pop() if request.session or not request.asked else waiting.popleft()
        turns = self.conversations.get(request.session or "")
        if not turns:
            return None
        if not request.questions or request.questions == turns[-1].requests[0].questions:
            return turns[-1]
        return turns[-1] if results and request.asked[-1] == _question(turns[-1]) else None

    def place_spans(self, trace: _Trace) -> bool:
        """Give each of a trace's spans to its turn. Returns False if they belong to none."""
        if len(trace.turns) == 1:
            trace.turns[0][1].spans += trace.spans
        elif trace.turns:
            for span in trace.spans:
                place = bisect.bisect_right(trace.turns, span.start, key=lambda pair: pair[0])
                trace.turns[max(place - 1, 0)][1].spans.append(span)
        else:
            return self._place_loose_spans(trace)
        return True

    def _place_loose_spans(self, trace: _Trace) -> bool:
        """A tool or a retriever that was traced with no span around the turn is a trace itself."""
        turns = self.conversations.get(trace.session or "")
        if not turns:
            return False
        root = trace.spans[0]
        place = bisect.bisect_right(turns, root.start, key=lambda t: t.requests[0].span.start)
        kinds = {span.kind for span in trace.spans}
        silent = [span for span in trace.spans if span.kind is Kind.MODEL and not span.inputs]
        if silent and root.kind not in (Kind.TOOL, Kind.RETRIEVER, Kind.ASIDE):
            why = silent[0].gap or "a model call was recorded without its messages"
            self.problems[turns[0].conversation] = (root.where, why)
            return True
        if Kind.TOOL in kinds and place:
            turns[place - 1].spans += trace.spans
        elif Kind.RETRIEVER in kinds:
            # Passages are fetched for the model call that follows.
            is_over = not place or turns[place - 1].requests[-1].span.start < root.start
            turns[min(place if is_over else place - 1, len(turns) - 1)].spans += trace.spans
        elif Kind.TOOL in kinds:
            turns[0].spans += trace.spans
        else:
            return False
        return True


def _question(turn: TracedTurn) -> str | None:
    asked = turn.requests[0].asked
    return asked[-1] if asked else None


def _questions_in(request: Request) -> list[str]:
    """The user's messages so far, which an agent's state has even if it was sent only the last."""
    state = request.output.reply or request.output.record or ()
    known = [message.text or "" for message in state if message.role == "user"]
    return known if known[-1:] == request.questions[-1:] else request.questions


def _speaks_again(turn: TracedTurn, request: Request) -> bool:
    """Whether a request has the turn's history, and then another message from the user."""
    if not request.questions:
        return False
    inputs = request.span.inputs
    follows = inputs.get("previous_response_id") if isinstance(inputs, dict) else None
    if follows is not None and not request.tail:
        outputs = turn.requests[-1].span.outputs
        if isinstance(outputs, dict) and outputs.get("id") == follows:
            return True
    before = _questions_in(turn.requests[0])
    now = _questions_in(request)
    return len(now) > len(before) and now[: len(before)] == before


def _turn_before(request: Request, question: str | None) -> list[Message] | None:
    """What a request's history has since an earlier question, untraced turns included."""
    places = [number for number, message in enumerate(request.sent) if message.role == "user"]
    for start in reversed(places[: -len(request.asked)]):
        if request.sent[start].text == question:
            return request.sent[start + 1 : places[-1] + 1]
    return None


def _case(
    name: str, traced: list[TracedTurn], problem: tuple[str, str] | None
) -> tuple[str, Case] | LeftOut | Refusal:
    if problem is not None:
        return LeftOut(where=problem[0], why=f"session {name}: {problem[1]}")
    retrieves = any(span.kind is Kind.RETRIEVER for turn in traced for span in turn.spans)
    turns = []
    errors = {}
    for index, turn in enumerate(traced, 1):
        where = turn.requests[0].span.where
        if len(turn.spans) > 1:
            turn.spans.sort(key=lambda span: (span.start, span.id))
        try:
            turns.append(read_turn(turn, index, retrieves=retrieves))
        except Unclear as unclear:
            # Without that turn, the others would be a conversation that nobody had.
            return LeftOut(where=where, why=f"session {name}: {unclear}")
        except ValueError as error:
            return Refusal(where, error)
        if (failure := turn.requests[-1].error) is not None:
            errors[index] = failure
    span = traced[0].requests[0].span
    metadata, history = _before_first_turn(traced[0])
    given, conversation = transcribe(turns, errors, history)
    if not given["turns"]:
        why = f"session {name} has no user message, and {conversation.ended}"
        return LeftOut(where=span.where, why=why)
    artifacts = {}
    if span.id_key == "trace_id":
        # A turn that failed is not in the conversation, but its trace can still take a verdict.
        artifacts["trace_ids"] = [turn.requests[0].span.trace_id for turn in traced]
    recording = Recording(conversation=conversation, artifacts=artifacts)
    return span.where, Case(id=name, input=given, metadata=metadata, recording=recording)


def _before_first_turn(turn: TracedTurn) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A session's metadata, and its messages from before the first turn."""
    labels = turn.requests[0].span.metadata or {}
    sent: list[Message] = []
    for request in turn.requests:
        # A request with only tools' results adds to what the provider has kept.
        sent = request.sent if request.questions else sent + request.sent
    earlier: list[Message] = []
    instructions = [message for message in sent if message.role == "system"]
    if len(sent) > 1 and turn.asked is not None:
        spoken = [message for message in sent if message.role != "system"]
        end = max(number for number, message in enumerate(spoken) if message.role == "user")
        while end and spoken[end - 1].role == "user":
            end -= 1
        earlier = spoken[:end]
    if not earlier and not instructions:
        return dict(labels), []
    # Only the text is needed here, and a history that was cut may have results without calls.
    said = [
        Message(message.role, [part for part in message.parts if isinstance(part, str)])
        for message in earlier
        if message.text or not message.calls
    ]
    dialogue = read_dialogue([*instructions, *said])
    metadata = {**context(dialogue), **labels}
    if dialogue.turns:
        metadata["history"] = [{"asked": t.asked, "answer": t.answer} for t in dialogue.turns]
    return metadata, as_history(earlier)
