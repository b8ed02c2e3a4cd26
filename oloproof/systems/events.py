"""Server-sent events, as the HTML standard defines them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

import attrs

from oloproof.model.errors import Unavailable

DONE = "[DONE]"
"""The data with which OpenAI, and many after it, end a stream."""

_LINE_END = re.compile(r"\r\n|\r|\n")


@attrs.frozen
class ServerEvent:
    name: str
    data: str


def read_events(body: Iterable[bytes]) -> Iterator[ServerEvent]:
    """Each event as soon as it is whole. A body that stops inside one raises `Unavailable`."""
    name = ""
    data: list[str] = []
    for line in _lines(body):
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            # Browsers drop an event with no data, but servers do end a stream with a bare name.
            if name or data:
                yield ServerEvent(name or "message", "\n".join(data))
            name = ""
            data = []
        elif field == "event":
            name = value
        elif field == "data":
            data.append(value)
    if data == [DONE]:
        yield ServerEvent(name or "message", DONE)
    elif name or data:
        raise Unavailable("the stream was cut off in the middle of an event")


def _lines(body: Iterable[bytes]) -> Iterator[str]:
    # Not str.splitlines, which also splits at characters that an answer may hold, such as U+2028.
    unfinished: list[str] = []
    after_return = False
    for text in codecs.iterdecode(body, "utf-8-sig", errors="replace"):
        rest = text.removeprefix("\n") if after_return else text
        after_return = text.endswith("\r")
        *ended, last = _LINE_END.split(rest)
        for piece in ended:
            yield "".join([*unfinished, piece])
            unfinished = []
        unfinished.append(last)
    if last_line := "".join(unfinished):
        yield last_line
