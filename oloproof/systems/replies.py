"""What an application gives back, as a turn, an output or an opening message.

A stream is read here, which runs the application's own code. What that raises passes through,
and only what we cannot make sense of becomes a SystemContractError.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from oloproof.model.codec import as_data
from oloproof.model.conversation import Turn, read_reply
from oloproof.model.errors import SystemContractError, describe

Wait = Callable[[Any], Any]
"""Gives a value, or what it gives when awaited."""

# These packages hand out a stream inside a context manager.
_OPEN_STREAMS = ("anthropic", "contextlib", "openai", "pydantic_ai")


def receive_turn(
    reply: Any, wait: Wait, *, index: int, asked: str, asked_by: str, started: float
) -> Turn:
    """The turn for what `ask` gave. `started` is `time.perf_counter()` from before `ask`."""
    known: dict[str, Any] = {"index": index, "asked": asked, "asked_by": asked_by}
    if reply is None or type(reply) is str:
        return Turn(answer=reply, latency=round(time.perf_counter() - started, 6), **known)
    place = f"turn {index}"
    reply = _drained(reply, wait, asked, place)
    known["latency"] = round(time.perf_counter() - started, 6)
    if isinstance(first_token_at := getattr(reply, "first_token_at", None), float | int):
        known["first_token"] = round(first_token_at - started, 6)
    return _read_turn(reply, asked, place, known)


def receive_output(output: Any, wait: Wait) -> Any:
    """What an `@system` returned, as JSON data."""
    if output is None or type(output) is str:
        return output
    from oloproof.messages.live import read_live_output

    place = "the output cannot be kept as JSON"
    output = _drained(output, wait, None, place)
    if getattr(output, "only_text", None) is True:
        return output["answer"]
    with understanding(place):
        return as_data(read_live_output(output, None))


def receive_opening(reply: Any, wait: Wait) -> dict[str, Any] | None:
    """What `start_conversation` gave, as a message of the history."""
    if reply is None:
        return None
    place = "start_conversation()"
    turn = _read_turn(_drained(reply, wait, None, place), None, place, {"index": 0})
    if not turn.answered:
        return None
    calls = {"tool_calls": turn.tool_calls} if turn.tool_calls else {}
    return {"role": "assistant", "content": turn.answer, **calls}


@contextlib.contextmanager
def understanding(place: str) -> Iterator[None]:
    """Around our own reading of a reply, where an error means that its shape is not known."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise SystemContractError(f"{place}: {error}") from None
    except (AttributeError, LookupError, RecursionError) as error:
        problem = f"the reply is not in the shape that it seemed to be ({describe(error)})"
        raise SystemContractError(f"{place}: {problem}") from None


def _read_turn(reply: Any, asked: str | None, place: str, known: dict[str, Any]) -> Turn:
    from oloproof.messages.live import read_live_reply

    with understanding(place):
        reply = read_live_reply(reply, asked)
    try:
        return read_reply(reply, call_positions=getattr(reply, "call_positions", ()), **known)
    except SystemContractError as error:
        if known["index"]:
            raise
        raise SystemContractError(str(error).replace("turn 0", place, 1)) from None


def _drained(value: Any, wait: Wait, asked: str | None, place: str) -> Any:
    """The value, with a stream read to its end, also one that is a mapping's answer."""
    stream = value.get("answer") if type(value) is dict else value
    if not _is_stream(stream):
        return value
    from oloproof.systems.streams import drain

    reply = drain(stream, wait, asked, lambda: understanding(place))
    if stream is not value:
        # The rest is read last, since the stream may fill in a list of calls or a usage.
        reply |= {key: item for key, item in value.items() if key != "answer" and item is not None}
        reply.only_text = False
    return reply


def _is_stream(value: Any) -> bool:
    kind = type(value)
    if any(hasattr(kind, name) for name in ("__next__", "__aiter__", "stream_events")):
        return True
    is_manager = hasattr(kind, "__enter__") or hasattr(kind, "__aenter__")
    return is_manager and kind.__module__.partition(".")[0] in _OPEN_STREAMS
