"""Spans to conversations: requests make turns, and a session's turns make a conversation."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from oloproof.datasets.formats.chats import context_of, recorded_row
from oloproof.datasets.protocol import LeftOut, NativeRow, Outcome, Refusal
from oloproof.datasets.traces.spans import Kind, Span, Unclear
from oloproof.datasets.traces.turns import (
    Request,
    TracedTurn,
    find_requests,
    instructions_in,
    reply_of,
    tools_in,
)
from oloproof.messages import Fold, Message, ToolResult, as_history, read_dialogue
from oloproof.model.conversation import PARAGRAPH


@attrs.define
class _Trace:
    spans: list[Span]
    """In order of time."""
    session: str | None
    held: list[ToolResult]
    """The calls that it left waiting for approval."""
    turns: list[tuple[int, TracedTurn]] = attrs.Factory(list)
    """Each turn that it has a request of, after the time of the first such."""


def conversations_in(by_trace: dict[str, dict[str, Span]]) -> Iterator[Outcome]:
    """Each conversation in order of time, and then the traces that are part of none."""
    _drop_echoes(by_trace)
    traces_tools = any(span.tool for spans in by_trace.values() for span in spans.values())
    traces: dict[str, _Trace] = {}
    requests: list[Request] = []
    for trace_id, spans in by_trace.items():
        if spans:
            traces[trace_id], found = _read_trace(spans)
            requests += found
    requests.sort(key=lambda request: (request.span.start, request.span.trace_id))
    grouping = _Grouping(traces)
    for request in requests:
        grouping.add(request)
    loose = [trace for trace in traces.values() if not grouping.place_spans(trace)]
    called: set[str] = set()
    for table in (by_trace, traces, requests):
        table.clear()  # Each conversation's spans are then freed once it is a row.
    for name in list(grouping.conversations):
        turns = grouping.conversations.pop(name)
        outcome = grouping.problems.get(name) or _native_row(name, turns, traces_tools)
        if isinstance(outcome, NativeRow):
            called.update(c.name for turn in outcome["conversation"].turns for c in turn.calls)
        yield outcome
    for trace in loose:
        yield _without_conversation(trace.spans, called)


def _without_conversation(spans: list[Span], called: set[str]) -> LeftOut | Refusal:
    """Leave out other traffic, such as a health check. Refuse what may be the assistant's work."""
    why = f"trace {spans[0].trace_id} has no user message"
    for span in spans:
        if span.gap:
            return Refusal(span.where, Unclear(f"{why}: {span.gap}"))
        if span.kind is Kind.MODEL or (span.kind is Kind.OTHER and (span.outputs or span.error)):
            what = "an error" if span.error else "an answer or a model call"
            return Refusal(span.where, Unclear(f"{why}, but has {what}; record its input too"))
        if span.tool is not None and span.tool not in called:
            advice = "export the whole turn, and give its spans a session id"
            return Refusal(span.where, Unclear(f'{why}, but runs "{span.tool}"; {advice}'))
    return LeftOut(where=spans[0].where, why=why)


def _drop_echoes(traces: dict[str, dict[str, Span]]) -> None:
    """Ignore the second span, with no messages, that Anthropic's client adds for each call."""
    answers = [span for spans in traces.values() for span in spans.values() if span.response_id]
    recorded = {span.response_id for span in answers if span.inputs}
    for span in answers:
        if span.kind is Kind.MODEL and not span.inputs and span.response_id in recorded:
            spans = traces[span.trace_id]
            span.kind = Kind.OTHER
            if len(spans) == 1:
                spans.clear()


def _read_trace(spans: dict[str, Span]) -> tuple[_Trace, list[Request]]:
    """One trace with its spans in order, and the requests among them."""
    ordered = sorted(spans.values(), key=lambda span: (span.start, span.id))
    session = next((span.session for span in ordered if span.session), None)
    requests = find_requests(ordered, spans)
    for span in ordered:
        if not all(child in spans for child in span.children):
            span.unseen = "some of the trace's observations or runs are missing; export them too"
        if span.problem:
            requests = [Request(span, session, None, problem=Unclear(span.problem))]
    if not requests and session is not None:
        # A request that failed before its message was logged is still a turn of its session.
        roots = (span for span in ordered if span.parent not in spans and span.tool is None)
        requests = [Request(span, session, span.error) for span in roots if span.error][:1]
    for request in requests:
        request.session = request.session or session
    if requests and requests[-1].output.answer is None:
        _hold_unfinished_tools(ordered)
    return _Trace(ordered, session, [one for span in ordered for one in span.held]), requests


def _hold_unfinished_tools(ordered: list[Span]) -> None:
    """Where a run ends with no answer, take its last tools to be waiting if they returned nothing.

    The Agents SDK opens a tool's span before it asks for approval, and records no more than that.
    """
    if not any(span.kind is Kind.MODEL for span in ordered):
        return
    for span in itertools.takewhile(lambda span: span.kind is not Kind.MODEL, reversed(ordered)):
        has_ended = span.outputs is not None or span.error is not None or span.is_paused
        if span.kind is Kind.TOOL and span.parent and span.inputs is not None and not has_ended:
            span.is_paused = True
            span.held = [ToolResult(id=span.call_id, name=span.tool)]


class _Grouping:
    """Takes requests in order of time, and decides for each whether it begins a turn."""

    def __init__(self, traces: dict[str, _Trace]) -> None:
        self._traces = traces
        self.conversations: dict[str, list[TracedTurn]] = {}
        self.problems: dict[str, Refusal] = {}
        """For a conversation that lacks a turn, why that turn was not read."""
        self._awaiting: dict[Any, collections.deque[TracedTurn]] = {}

    def add(self, request: Request) -> None:
        """Put a request into the turn that it goes on with, or begin a turn with it."""
        span = request.span
        trace = self._traces[span.trace_id]
        before = trace.turns[-1][1] if trace.turns else None
        if before is not None and before.requests[0].session != request.session:
            before = None
        turn = self._continued(request) if before is None else before
        if turn is not None and (approval := self._approval(request, trace, turn)) is not None:
            turn = TracedTurn(turn.conversation, turn.asked, [request], approval)
            self.conversations[turn.conversation].append(turn)
        elif turn is not None and not (turn is before and _speaks_again(before, request)):
            turn.requests.append(request)
        elif request.tail and not request.questions:
            return  # The turn that it goes on with is from before the export.
        else:
            name = before.conversation if before else request.session or span.trace_id
            turn = self._begin(name, request)
        if turn is not before:
            trace.turns.append((span.start, turn))
        # A later trace that sends the result of one of these calls belongs to this turn.
        for call in request.output.reply[-1].calls if request.output.reply else ():
            key = (request.session, call.id or call.name, _question(turn))
            for known in (key, key[:2]):
                self._awaiting.setdefault(known, collections.deque()).append(turn)

    def _approval(self, request: Request, trace: _Trace, turn: TracedTurn) -> bool | None:
        """The user's answer to the calls that wait in a turn, if this request carries one."""
        if not request.tail:
            return None
        if request.tail[-1].approval is not None:
            return request.tail[-1].approval
        before = self._traces[turn.requests[-1].span.trace_id]
        if before is trace or not before.held:
            return None
        # The answer itself is not recorded, but a call that was approved has a span.
        ran = [span for span in trace.spans if span.tool and not span.is_paused]
        known = {span.call_id for span in ran} | {span.tool for span in ran}
        denied = [call for call in before.held if (call.id or call.name) not in known]
        denials = [attrs.evolve(call, status="denied") for call in denied]
        request.tail.append(Message("tool", list(denials)))
        return denied != before.held

    def _begin(self, name: str, request: Request) -> TracedTurn:
        """Add a turn for the request to the conversation of this name."""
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
                # Ids may be reused. A session means its latest turn. With none, the oldest.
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
        """Place a trace with no request, such as a tool's run that no span of the turn encloses."""
        turns = self.conversations.get(trace.session or "")
        if not turns:
            return False
        root = trace.spans[0]
        place = bisect.bisect_right(turns, root.start, key=lambda t: t.requests[0].span.start)
        kinds = {span.kind for span in trace.spans}
        silent = [span for span in trace.spans if span.kind is Kind.MODEL and not span.inputs]
        if silent and root.kind not in (Kind.TOOL, Kind.RETRIEVER, Kind.ASIDE):
            why = silent[0].gap or "a model call was recorded without its messages"
            name = turns[0].conversation
            self.problems[name] = Refusal(root.where, Unclear(f"session {name}: {why}"))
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


def _native_row(name: str, traced: list[TracedTurn], traces_tools: bool) -> NativeRow | Refusal:
    """`traces_tools` says whether any trace of the export has a tool's span."""
    spans = [span for turn in traced for span in turn.spans]
    retrieves = any(span.kind is Kind.RETRIEVER for span in spans)
    fold = Fold()
    errors = {}
    for turn in traced:
        turn.spans.sort(key=lambda span: (span.start, span.id))
        try:
            reply = reply_of(turn, retrieves=retrieves, traces_tools=traces_tools)
            if turn.approval is None:
                fold.add(reply, asked=turn.asked, latency=turn.latency)
            else:
                fold.add_logged_approval(reply, turn.approval, latency=turn.latency)
        except Unclear as unclear:
            # Without that turn, the others would be a conversation that nobody had.
            return Refusal(turn.requests[0].span.where, Unclear(f"session {name}: {unclear}"))
        except ValueError as error:
            return Refusal(turn.requests[0].span.where, error)
        if (failure := turn.requests[-1].error) is not None:
            errors[len(fold.turns)] = failure
    span = traced[0].requests[0].span
    metadata, history = _before_first_turn(traced[0])
    row = recorded_row(
        fold.turns,
        fold.errors | errors,
        history=history,
        instructions=instructions_in(traced[0]),
        tools=tools_in(spans),
    )
    if not row["input"]["turns"]:
        why = f"session {name} has no user message, and {row['conversation'].ended}"
        return Refusal(span.where, Unclear(why))
    if span.id_key == "trace_id":
        # A turn that failed is not in the conversation, but its trace can still take a verdict.
        trace_ids = [turn.requests[0].span.trace_id for turn in traced]
        row["recording"] = {"artifacts": {"trace_ids": trace_ids}}
    return NativeRow(span.where, {"id": name, "metadata": metadata, **row})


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
    metadata = {**context_of(dialogue), **labels}
    if dialogue.turns:
        metadata["history"] = [{"asked": t.asked, "answer": t.answer} for t in dialogue.turns]
    return metadata, as_history(earlier)
