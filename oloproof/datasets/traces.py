"""Spans to conversations: a trace is a turn, and a session is a conversation."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from typing import Any

import attrs

from oloproof.datasets.dataset import LeftOut
from oloproof.datasets.messages import Message, context, read_exchanges
from oloproof.datasets.payloads import reply_messages, request_messages, unwrap
from oloproof.datasets.transcript import Exchange, transcribe
from oloproof.model.case import Case, Recording


@attrs.frozen(kw_only=True)
class Span:
    where: str
    trace_id: str
    id: str
    parent: str | None = None
    session: str | None = None
    start: int
    """Nanoseconds since 1970, like `end`."""
    end: int | None = None
    inputs: Any = None
    outputs: Any = None
    error: str | None = None
    tool: str | None = None
    """The tool's name, in a tool's span."""
    call_id: str | None = None
    is_aside: bool = False
    """A retrieval, an embedding or the like, whose input is not what the user said."""
    metadata: dict[str, Any] | None = None
    is_mlflow: bool = False


@attrs.define
class _Turn:
    first: Span
    history: list[Message]
    """Every message up to the end of this turn, as its latest call saw them."""
    exchange: Exchange
    problem: str | None = None


def nanoseconds(time: Any) -> int:
    """A time written as nanoseconds since 1970, or in ISO 8601."""
    if isinstance(time, int | float) or str(time).isdecimal():
        if not 0 <= int(time) < 2**64:
            raise ValueError(f"{time!s:.40} is not a time in nanoseconds")
        return int(time)
    moment = datetime.datetime.fromisoformat(str(time))
    moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
    return round(moment.timestamp() * 1e6) * 1000


class Traces:
    """Gathers spans from any number of files, in any order. A span sent twice counts once."""

    def __init__(self) -> None:
        self._traces: dict[str, dict[str, Span]] = {}

    def add(self, span: Span) -> None:
        self._traces.setdefault(span.trace_id, {})[span.id] = span

    def cases(self) -> Iterator[tuple[str, Case] | LeftOut]:
        """Each conversation with its place, in order of time, and what gave none."""
        turns = []
        for trace_id in list(self._traces):
            spans = self._traces.pop(trace_id)
            found = _turns(spans)
            turns += found
            if not found:
                where = next(iter(spans.values())).where
                yield LeftOut(where=where, why=f"trace {trace_id} has no user message")
        sessions: dict[str, list[_Turn]] = {}
        for turn in sorted(turns, key=lambda turn: (turn.first.start, turn.first.trace_id)):
            sessions.setdefault(turn.first.session or turn.first.trace_id, []).append(turn)
        for name, session in sessions.items():
            yield _case(name, session)


def _case(name: str, turns: list[_Turn]) -> tuple[str, Case] | LeftOut:
    for turn in turns:
        if turn.problem:  # Without that turn, the others would be a conversation nobody had.
            return LeftOut(where=turn.first.where, why=f"session {name}: {turn.problem}")
    first = turns[0].first
    given, conversation = transcribe([turn.exchange for turn in turns])
    if not given["turns"]:
        why = f"session {name} has no user message, and {conversation.ended}"
        return LeftOut(where=first.where, why=why)
    metadata = {**context(turns[0].history), **(first.metadata or {})}
    if earlier := read_exchanges(turns[0].history)[:-1]:
        metadata["history"] = [{"asked": past.asked, "answer": past.answer} for past in earlier]
    # A turn that failed is not in the conversation, but its trace can still take a verdict.
    artifacts = {"trace_ids": [turn.first.trace_id for turn in turns]} if first.is_mlflow else {}
    recording = Recording(conversation=conversation, artifacts=artifacts)
    return first.where, Case(id=name, input=given, metadata=metadata, recording=recording)


def _turns(spans: dict[str, Span]) -> list[_Turn]:
    """A trace's turns: one, unless its calls show the user speaking again."""
    ordered = sorted(spans.values(), key=lambda span: (span.start, span.id))
    session = next((span.session for span in ordered if span.session), None)
    turns: list[_Turn] = []
    calls: dict[str, dict[str, Any]] = {}
    for span, error, sent in _requests(ordered, spans):
        span = attrs.evolve(span, session=span.session or session)
        if isinstance(sent, str):
            return [_Turn(span, [], Exchange(asked=None), problem=sent)]
        if not (exchanges := read_exchanges(sent)):
            if not turns:
                continue
            sent = turns[-1].history + sent  # Tools' results alone: the provider has the history.
            exchanges = read_exchanges(sent)
        if not turns or span.session != turns[-1].first.session or _goes_on(turns[-1], exchanges):
            turns.append(_Turn(span, sent, Exchange(asked=exchanges[-1].asked)))
        turn, answer = turns[-1], unwrap(span.outputs)
        try:
            reply = reply_messages(answer)
        except ValueError as problem:
            return [_Turn(span, [], Exchange(asked=None), problem=str(problem))]
        # Each call resends what came before, so the last has the whole turn.
        turn.history = [*sent, *(reply or ())]
        last = read_exchanges(turn.history)[-1]
        calls.update(pair for message in turn.history for pair in message.calls)
        if reply is not None:  # Text that was sent along is a step on the way, not the answer.
            answer = read_exchanges([Message("user", ""), *reply])[-1].answer
        turn.exchange.answer = answer
        turn.exchange.tool_calls, turn.exchange.error = last.tool_calls, error
        turn.exchange.extra = {"trace_id" if span.is_mlflow else "otel_trace_id": span.trace_id}
        if span.end is not None and span.end >= turn.first.start:
            turn.exchange.latency = (span.end - turn.first.start) / 1e9
    if not turns:
        failed = next((s for s in ordered if s.error and s.parent not in spans), None)
        if failed is None or session is None:
            return []
        first = attrs.evolve(failed, session=session)
        return [_Turn(first, [], Exchange(asked=None, error=failed.error))]
    _add_tools(turns, [span for span in ordered if span.tool is not None], calls)
    return turns


def _requests(
    ordered: list[Span], spans: dict[str, Span]
) -> Iterator[tuple[Span, str | None, list[Message] | str]]:
    """The outermost spans that were sent a user's message, in order of time.

    Each comes with its own or an enclosing span's error, and its messages or why they are unclear.
    """
    children: dict[str | None, list[Span]] = {}
    for span in ordered:
        children.setdefault(span.parent if span.parent in spans else None, []).append(span)
    found: list[tuple[Span, str | None, list[Message] | str]] = []
    stack: list[tuple[Span, Span | None]] = [(span, None) for span in children.get(None, ())]
    while stack:
        span, parent = stack.pop()
        if parent is not None:
            span = attrs.evolve(
                span, error=span.error or parent.error, session=span.session or parent.session
            )
        if span.tool is not None or span.is_aside:
            continue  # A tool may be another agent, and its "user" is then our assistant.
        try:
            sent = request_messages(span.inputs)
        except ValueError as problem:
            found.append((span, None, str(problem)))
            continue
        if any(message.role == "user" or message.results for message in sent):
            found.append((span, span.error, sent))
        else:
            stack += ((child, span) for child in children.get(span.id, ()))
    yield from sorted(found, key=lambda request: (request[0].start, request[0].id))


def _goes_on(turn: _Turn, exchanges: list[Exchange]) -> bool:
    """Whether a call's history is the turn's, and then another message from the user."""
    before = [exchange.asked for exchange in read_exchanges(turn.history)]
    return len(exchanges) > len(before) and [e.asked for e in exchanges[: len(before)]] == before


def _add_tools(turns: list[_Turn], tools: list[Span], calls: dict[str, dict[str, Any]]) -> None:
    """Tools' spans say what ran. Messages add what the spans omit, and calls that have no span."""
    for turn in reversed(turns):
        ran = []
        while tools and (turn is turns[0] or tools[-1].start >= turn.first.start):
            span = tools.pop()
            call: dict[str, Any] = {"name": span.tool, "arguments": {}}
            call.update(calls.get(span.call_id, {}) if span.call_id else {})
            logged = {"arguments": span.inputs or None, "result": span.outputs, "error": span.error}
            ran.append(call | {key: value for key, value in logged.items() if value is not None})
        names = {call["name"] for call in ran}
        others = [call for call in turn.exchange.tool_calls if call["name"] not in names]
        turn.exchange.tool_calls = ran[::-1] + others
