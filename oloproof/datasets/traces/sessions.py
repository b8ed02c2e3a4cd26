"""Spans to conversations: requests make turns, and a session's turns make a conversation."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from oloproof.datasets.formats.chats import context_of, recorded_row
from oloproof.datasets.protocol import LeftOut, NativeRow, Outcome, Refusal
from oloproof.datasets.traces.spans import Kind, Request, Span, Unclear
from oloproof.datasets.traces.turns import TracedTurn, reply_of
from oloproof.messages.fields import first, inside
from oloproof.messages.fold import Fold, as_history, read_dialogue
from oloproof.messages.parts import read_tools
from oloproof.messages.read import read_message
from oloproof.messages.records import Message, ToolResult, results_in
from oloproof.model.conversation import PARAGRAPH

_PARTIAL = "some of the trace's observations or runs are missing; export them too"


def conversations_in(by_trace: dict[str, dict[str, Span]]) -> Iterator[Outcome]:
    """Each conversation in order of time, and then the traces that are part of none."""
    _drop_echoes(by_trace)
    traces_tools = any(s.kind is Kind.TOOL for spans in by_trace.values() for s in spans.values())
    grouping = _Grouping({name: _Trace(spans) for name, spans in by_trace.items() if spans})
    by_trace.clear()  # Each conversation's spans are then freed once it is a row.
    loose = grouping.group()
    called: set[str] = set()
    for name in list(grouping.conversations):
        outcome = _native_row(name, grouping.conversations.pop(name), traces_tools)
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
        if span.kind is Kind.TOOL and span.name not in called:
            advice = "export the whole turn, and give its spans a session id"
            return Refusal(span.where, Unclear(f'{why}, but runs "{span.name}"; {advice}'))
    return LeftOut(where=spans[0].where, why=why)


def _drop_echoes(traces: dict[str, dict[str, Span]]) -> None:
    """Ignore the second span, with no messages, that Anthropic's client adds for each call."""
    answers = [span for spans in traces.values() for span in spans.values() if span.response_id]
    recorded = {span.response_id for span in answers if span.inputs}
    for span in answers:
        if span.kind is Kind.MODEL and not span.inputs and span.response_id in recorded:
            span.kind = Kind.OTHER
            if len(traces[span.trace_id]) == 1:
                traces[span.trace_id].clear()


class _Trace:
    """One trace, with its spans and the requests among them in order of time."""

    def __init__(self, spans: dict[str, Span]) -> None:
        self.spans = sorted(spans.values(), key=lambda span: (span.start, span.id))
        self.session = next((span.session for span in self.spans if span.session), None)
        self.turns: list[tuple[int, TracedTurn]] = []
        """Each turn that it has a request of, after the time of the first such."""
        children: dict[str | None, list[Span]] = {}
        for span in self.spans:
            children.setdefault(span.parent if span.parent in spans else None, []).append(span)
            if not all(child in spans for child in span.children):
                span.unseen = _PARTIAL
        roots = children.get(None, [])
        damaged = [Request(span, Unclear(span.gap)) for span in self.spans if span.is_damaged]
        self.requests = damaged[:1] or _outermost(roots, children, with_secondary=True)
        self.requests.sort(key=lambda request: (request.span.start, request.span.id))
        if not self.requests and self.session is not None:
            # A request that failed before its message was logged is still a turn of its session.
            failed = [span for span in roots if span.error and span.kind is not Kind.TOOL]
            self.requests = [Request(attrs.evolve(span, inputs=None)) for span in failed[:1]]
        for request in self.requests:
            request.span.session = request.span.session or self.session
        if self.requests and self.requests[-1].output.answer is None:
            _hold_unfinished_tools(self.spans)
        self.held = [call for span in self.spans for call in span.held]
        """The calls that it left waiting for approval."""


def _outermost(
    spans: list[Span], children: dict[str | None, list[Span]], *, with_secondary: bool
) -> list[Request]:
    """The outermost spans, of these and those in them, that were sent a message or a result."""
    found = []
    stack = list(spans)
    while stack:
        span = stack.pop()
        if span.kind not in (Kind.MODEL, Kind.OTHER):
            continue  # A tool may be another agent, and its "user" is then our assistant.
        below = children.get(span.id, [])
        request = Request(span) if with_secondary or not span.is_secondary else None
        if request is None or not (request.problem or request.is_addressed):
            stack += _inheriting(below, span)
        elif span.is_secondary:
            inner = _outermost(_inheriting(below, span), children, with_secondary=False)
            found += inner if inner and _are_as_good(inner, request) else [request]
        else:
            found.append(request)
    return found


def _inheriting(spans: list[Span], outer: Span) -> list[Span]:
    """The spans that may be requests, each with the session and the error of the one around it."""
    found = [span for span in spans if span.kind in (Kind.MODEL, Kind.OTHER)]
    for span in found:
        span.session = span.session or outer.session
        span.error = span.error or outer.error
    return found


def _are_as_good(inner: list[Request], outer: Request) -> bool:
    """Whether the model calls inside a span show the turn at least as well as it does itself."""
    if outer.problem or outer.output.problem or not outer.asked:
        return True
    return inner[0].asked == inner[-1].asked == outer.asked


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
            span.held = [ToolResult(id=span.call_id, name=span.name)]


class _Grouping:
    """Takes requests in order of time, and decides for each whether it begins a turn."""

    def __init__(self, traces: dict[str, _Trace]) -> None:
        self._traces = traces
        self.conversations: dict[str, list[TracedTurn]] = {}
        self._awaiting: dict[Any, collections.deque[TracedTurn]] = {}

    def group(self) -> list[_Trace]:
        """Make the turns, and give each its spans. Returns the traces that belong to none."""
        requests = [request for trace in self._traces.values() for request in trace.requests]
        for request in sorted(requests, key=lambda one: (one.span.start, one.span.trace_id)):
            self._add(request)
        loose = [trace for trace in self._traces.values() if not self._place_spans(trace)]
        self._traces.clear()
        return loose

    def _add(self, request: Request) -> None:
        """Put a request into the turn that it goes on with, or begin a turn with it."""
        span = request.span
        trace = self._traces[span.trace_id]
        before = trace.turns[-1][1] if trace.turns else None
        if before is not None and before.requests[0].span.session != span.session:
            before = None
        turn = before or self._continued(request)
        if turn is not None and (approval := self._approval(request, trace, turn)) is not None:
            turn = TracedTurn(turn.conversation, turn.asked, [request], approval)
            self.conversations[turn.conversation].append(turn)
        elif turn is not None and not (turn is before and _speaks_again(turn, request)):
            turn.requests.append(request)
        elif request.tail and not request.questions:
            return  # The turn that it goes on with is from before the export.
        else:
            name = before.conversation if before else span.session or span.trace_id
            turn = self._begin(name, request)
        if turn is not before:
            trace.turns.append((span.start, turn))
        # A later trace that sends the result of one of these calls belongs to this turn.
        for call in request.output.reply[-1].calls if request.output.reply else ():
            key = (span.session, call.id or call.name, turn.question)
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
        ran = [span for span in trace.spans if span.kind is Kind.TOOL and not span.is_paused]
        known = {span.call_id for span in ran} | {span.name for span in ran}
        denied = [call for call in before.held if (call.id or call.name) not in known]
        request.tail.append(Message("tool", [attrs.evolve(one, status="denied") for one in denied]))
        return denied != before.held

    def _begin(self, name: str, request: Request) -> TracedTurn:
        """Add a turn for the request to the conversation of this name."""
        turns = self.conversations.setdefault(name, [])
        asked = request.asked
        if turns:
            earlier = turns[-1].requests[0].asked
            # A message that got no reply, or whose reply was not resent, is not being asked again.
            if _goes_beyond(asked, earlier):
                asked = asked[len(earlier) :]
            elif len(request.questions) > len(asked):
                turns[-1].recalled = _turn_before(request, turns[-1].question)
        text = PARAGRAPH.join(filter(None, asked)) if asked else None
        turns.append(TracedTurn(name, text, [request]))
        return turns[-1]

    def _continued(self, request: Request) -> TracedTurn | None:
        """The turn, begun in another trace, whose tool loop this request goes on with."""
        if not request.tail:
            return None
        session = request.span.session
        results = results_in(request.tail[-1:])
        for result in results:
            key = (session, result.id or result.name, *request.asked[-1:])
            if waiting := self._awaiting.get(key):
                # Ids may be reused. A session means its latest turn. With none, the oldest.
                return waiting.pop() if session or not request.asked else waiting.popleft()
        if not (turns := self.conversations.get(session or "")):
            return None
        if not request.questions or request.questions == turns[-1].requests[0].questions:
            return turns[-1]
        return turns[-1] if results and request.asked[-1] == turns[-1].question else None

    def _place_spans(self, trace: _Trace) -> bool:
        """Give each of a trace's spans to its turn. Returns False if they belong to none."""
        if not trace.turns:
            turn = self._turn_near(trace)
            if turn is None:
                return False
            trace.turns.append((0, turn))
        starts = [start for start, _ in trace.turns]
        for span in trace.spans:
            trace.turns[max(bisect.bisect_right(starts, span.start) - 1, 0)][1].spans.append(span)
        return True

    def _turn_near(self, trace: _Trace) -> TracedTurn | None:
        """The turn of a trace with no request, such as a tool's run that no span encloses."""
        if not (turns := self.conversations.get(trace.session or "")):
            return None
        root = trace.spans[0]
        place = bisect.bisect_right(turns, root.start, key=lambda t: t.requests[0].span.start)
        before = turns[max(place - 1, 0)]
        kinds = {span.kind for span in trace.spans}
        silent = [span for span in trace.spans if span.kind is Kind.MODEL and not span.inputs]
        if silent and root.kind in (Kind.MODEL, Kind.OTHER):
            why = silent[0].gap or "a model call was recorded without its messages"
            before.requests.insert(0, Request(root, Unclear(why)))
        elif Kind.RETRIEVER in kinds and (Kind.TOOL not in kinds or not place):
            # Passages are fetched for the model call that follows.
            is_over = before.requests[-1].span.start < root.start
            return turns[place] if is_over and place < len(turns) else before
        elif Kind.TOOL not in kinds:
            return None
        return before


def _goes_beyond(questions: list[str], earlier: list[str]) -> bool:
    return len(questions) > len(earlier) and questions[: len(earlier)] == earlier


def _speaks_again(turn: TracedTurn, request: Request) -> bool:
    """Whether a request has the turn's history, and then another message from the user."""
    if not request.questions:
        return False
    # The Responses API keeps the history itself, and is told only which response it ends with.
    last = turn.requests[-1].span
    follows = inside(request.span.inputs, "previous_response_id")
    if follows and not request.tail and follows in (last.response_id, inside(last.outputs, "id")):
        return True
    return _goes_beyond(_questions_in(request), _questions_in(turn.requests[0]))


def _questions_in(request: Request) -> list[str]:
    """The user's messages so far, which an agent's state has even if it was sent only the last."""
    state = request.output.reply or request.output.record
    known = [message.text or "" for message in state if message.role == "user"]
    return known if known[-1:] == request.questions[-1:] else request.questions


def _turn_before(request: Request, question: str | None) -> list[Message]:
    """What a request's history has since an earlier question, untraced turns included."""
    places = [number for number, message in enumerate(request.sent) if message.role == "user"]
    for start in reversed(places[: -len(request.asked)]):
        if request.sent[start].text == question:
            return request.sent[start + 1 : places[-1] + 1]
    return []


def _native_row(name: str, traced: list[TracedTurn], traces_tools: bool) -> NativeRow | Refusal:
    """`traces_tools` says whether any trace of the export has a tool's span."""
    retrieves = any(turn.of_kind(Kind.RETRIEVER) for turn in traced)
    fold = Fold()
    for turn in traced:
        turn.spans.sort(key=lambda span: (span.start, span.id))
        try:
            reply = reply_of(turn, retrieves=retrieves, traces_tools=traces_tools)
            fold.add_logged(reply, turn.asked, turn.approval, latency=turn.latency)
        except ValueError as error:
            # Without that turn, the others would be a conversation that nobody had.
            why = Unclear(f"session {name}: {error}") if isinstance(error, Unclear) else error
            return Refusal(turn.requests[0].span.where, why)
        if (failure := turn.requests[-1].span.error) is not None:
            fold.errors[len(fold.turns)] = failure
    span = traced[0].requests[0].span
    context, history = _before_first_turn(traced[0])
    row = recorded_row(
        fold.turns,
        fold.errors,
        history=history,
        instructions=_instructions(traced[0]),
        tools=_tools(traced),
    )
    if not row["input"]["turns"]:
        ended = row["conversation"].ended
        return Refusal(span.where, Unclear(f"session {name} has no user message, and {ended}"))
    if span.id_key == "trace_id":
        # A turn that failed is not in the conversation, but its trace can still take a verdict.
        trace_ids = [turn.requests[0].span.trace_id for turn in traced]
        row["recording"] = {"artifacts": {"trace_ids": trace_ids}}
    return NativeRow(span.where, {"id": name, "metadata": context, **row})


def _before_first_turn(turn: TracedTurn) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A session's metadata, and its messages from before the first turn."""
    labels = turn.requests[0].span.metadata or {}
    # A request with only tools' results adds to what the provider has kept.
    sent = next((request.sent for request in reversed(turn.requests) if request.questions), [])
    instructions = [message for message in sent if message.role == "system"]
    earlier = [message for message in sent if message.role != "system"]
    while earlier and earlier[-1].role != "user":
        earlier.pop()
    while earlier and earlier[-1].role == "user":
        earlier.pop()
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


def _instructions(turn: TracedTurn) -> str | None:
    """The system prompt of the turn's request, or else of the last model call that it made."""
    for request in itertools.chain(turn.requests[-1:], map(Request, turn.of_kind(Kind.MODEL)[-1:])):
        sent = request.sent
        inputs = request.span.inputs
        if isinstance(inputs, dict) and (apart := first(inputs, "system", "instructions")):
            with contextlib.suppress(ValueError):
                sent = [read_message({"role": "system", "content": apart}), *sent]
        if texts := [m.text for m in sent if m.role == "system" and m.text]:
            return PARAGRAPH.join(texts)
    return None


def _tools(traced: list[TracedTurn]) -> dict[str, Any] | None:
    """The tools that any model was offered. None if no span records that."""
    lists = [
        span.offered or inside(span.inputs, "tools")
        for turn in traced
        for span in turn.of_kind(Kind.MODEL)
    ]
    tools: dict[str, Any] = {}
    for offered, _ in itertools.groupby(filter(None, lists)):  # Most calls repeat the last list.
        tools |= read_tools(offered) or {}
    return tools or None
