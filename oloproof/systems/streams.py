"""Read a stream to its end, whichever way it is opened, iterated and closed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from oloproof.messages.live_reply import ReplyMapping
from oloproof.messages.live_stream import StreamReader
from oloproof.systems.play import EndConversation

Guard = Callable[[], contextlib.AbstractContextManager[None]]


def drain(stream: Any, wait: Callable[[Any], Any], asked: str | None, guard: Guard) -> ReplyMapping:
    """The reply in a stream. `guard` goes around our reading, and not the application's code."""
    reader = StreamReader(asked)

    def add(chunk: Any) -> None:
        with guard():
            reader.add(chunk)

    try:
        if any(hasattr(stream, name) for name in ("__aiter__", "__aenter__", "stream_events")):
            wait(_drain_async(stream, reader, add))
        else:
            _drain_sync(stream, add)
    except EndConversation as end:
        # Its reply becomes the turn, which must not lose what was said and called before it.
        if end.reply is not None:
            with guard():
                reader.add(end.reply)
                end.reply = reader.finish()
        raise
    with guard():
        return reader.finish()


def _drain_sync(stream: Any, add: Callable[[Any], None]) -> None:
    with contextlib.ExitStack() as stack:
        if hasattr(stream, "__enter__"):
            stream = stack.enter_context(stream)
        elif hasattr(stream, "close"):
            stack.callback(stream.close)
        if hasattr(stream, "stream_output"):  # Pydantic AI's `run_stream_sync`.
            stream.get_output()
        for chunk in stream if hasattr(stream, "__next__") else [stream]:
            add(chunk)


async def _drain_async(stream: Any, reader: StreamReader, add: Callable[[Any], None]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(stream, "__aenter__"):
            stream = await stack.enter_async_context(stream)
        elif hasattr(stream, "aclose"):
            stack.push_async_callback(stream.aclose)
        if hasattr(stream, "__aiter__"):
            async for chunk in stream:
                add(chunk)
            return
        # These results hold the whole turn once they have been streamed.
        if hasattr(stream, "stream_events"):  # The Agents SDK's `run_streamed`.
            async for event in stream.stream_events():
                if str(getattr(getattr(event, "data", None), "type", "")).endswith(".delta"):
                    reader.note_first_token()
        elif hasattr(stream, "stream_output"):  # Pydantic AI's `run_stream`.
            async for _ in stream.stream_output(debounce_by=None):
                reader.note_first_token()
        add(stream)
