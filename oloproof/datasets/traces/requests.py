"""The spans of a trace that were sent the user's message."""

from __future__ import annotations

import attrs

from oloproof.datasets.traces.payloads import Output, read_output, request_messages
from oloproof.datasets.traces.spans import Kind, Span, Unclear
from oloproof.messages import Message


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
    if not inner:
        return False
    if outer.problem or outer.output_problem or not outer.asked:
        return True
    return inner[0].asked == inner[-1].asked == outer.asked


def _request(span: Span, session: str | None, error: str | None) -> Request | None:
    try:
        sent = request_messages(span.inputs)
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
