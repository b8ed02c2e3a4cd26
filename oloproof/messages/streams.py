"""A reply that comes in chunks: text, parts of a reply, whole messages, or a vendor's events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from oloproof.messages.fields import dumped, is_model, own_fields, package_of
from oloproof.messages.fold import Reply
from oloproof.messages.own import plain_usage, read_own_calls, read_own_reply
from oloproof.messages.records import Message, Part, ToolResult, calls_in, content_of, merge_calls
from oloproof.messages.usage import read_usage
from oloproof.messages.vendors import VENDOR_STREAMS, raise_reported_error, read_vendor_response
from oloproof.model.conversation import PARAGRAPH, ToolCall
from oloproof.model.errors import Unavailable

MOST_BYTES = 50_000_000
"""A stream that holds more than this is given up. No model writes as much in one turn."""
REPLY_KEYS = frozenset(("answer", "tool_calls", "usage", "retrieval"))

_LEAST_CHUNK_BYTES = 200
_REPEATS_SO_FAR = (
    "each chunk of the stream repeats the text before it; yield only the new text, as Pydantic "
    "AI's stream_text(delta=True) does"
)
# The SDKs' stream helpers send these beside the API's own events, and say nothing new in them.
_REPEATS = {
    "anthropic": ("text", "citation", "thinking", "signature", "input_json", "compaction"),
    "openai": ("content.", "refusal.", "tool_calls.", "logprobs."),
}


class Events(Protocol):
    """Puts the events of one vendor or framework together."""

    def add(self, event: Any, /) -> bool:
        """Take an event, and say whether it had any of the reply in it."""

    def finish(self) -> list[Reply]: ...


class StreamReader:
    """Takes a stream's chunks as they come. Raises ValueError for one that it does not know."""

    def __init__(self) -> None:
        self.only_text = True
        """Whether every chunk was a string."""
        self._bytes = 0
        self._weighed: set[int] = set()
        self._first_token_at: float | None = None
        self._pieces = _Pieces()
        self._fields: dict[str, Any] = {}
        self._usages: list[Any] = []
        self._events: dict[Any, Events] = {}
        self._wholes: list[Reply] = []

    def add(self, chunk: Any) -> None:
        self._bytes += max(self._weight(chunk), _LEAST_CHUNK_BYTES)
        if self._bytes > MOST_BYTES:
            raise Unavailable(f"the stream had not ended after {MOST_BYTES // 10**6} MB")
        if chunk is None:
            return  # That is what `delta.content` is in a completion's first and last chunks.
        if isinstance(chunk, str):
            shows = self._pieces.add_text(chunk)
        else:
            self.only_text = False
            shows = self.take(chunk)
        if shows:
            self.note_first_token()

    def note_first_token(self) -> None:
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()

    def _weight(self, value: Any) -> int:
        """About how many bytes it takes to keep a value."""
        if isinstance(value, str):
            return len(value) * (1 if value.isascii() else 4)
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return sum(16 + self._weight(item) for item in items)
        if isinstance(value, Message | ToolCall | ToolResult):
            return self._weight(attrs.astuple(value, recurse=False))
        # A framework's state has the same objects again at each step.
        if id(value) in self._weighed or not hasattr(value, "__dict__") or callable(value):
            return 0
        if not is_model(value):
            return sum(len(item) for item in vars(value).values() if isinstance(item, str))
        if hasattr(value, "response_metadata"):
            self._weighed.add(id(value))
        return self._weight(vars(value))

    def take(self, chunk: Any) -> bool:
        """Take a chunk that is no string, and say whether it had any of the reply in it."""
        if isinstance(chunk, ToolCall | ToolResult):
            self._fields["tool_calls"] = []
            self._pieces.add_parts([chunk])
            return True
        if isinstance(chunk, Message):  # The whole text, of which pieces may have come.
            self._pieces.add_message(chunk.text or "", chunk.calls)
            return True
        if isinstance(chunk, Reply):
            self._wholes.append(chunk)
            return True
        kind = str(getattr(chunk, "type", ""))
        if kind.startswith(_REPEATS.get(package_of(chunk), ())):
            return False
        if package_of(chunk) == "openai" and kind == "chunk":
            chunk = chunk.chunk
        data = dumped(chunk) if is_model(chunk) else chunk
        if isinstance(data, dict):
            if data == {"type": "ping"}:
                return False
            for vendor in VENDOR_STREAMS:
                if vendor.knows(data):
                    return self.events(vendor).add(data)
        return self.take_other(chunk)

    def take_other(self, chunk: Any) -> bool:
        """Take a chunk that is neither one of our records nor a vendor's event."""
        fields = own_fields(chunk) or {}
        if "answer" not in fields and (response := read_vendor_response(fields)):
            return self.take(response)
        if fields.keys() & REPLY_KEYS:
            return self._take_fields(fields)
        raise_reported_error(fields)
        found = f"keys {list(chunk)}" if isinstance(chunk, Mapping) else type(chunk).__name__
        raise ValueError(
            'a chunk of a stream is a string, a mapping with "answer", "tool_calls" or "usage", '
            f"or a framework's own; found {found}"
        )

    def events(self, kind: Callable[..., Events], *arguments: Any) -> Events:
        """This stream's one reader of a kind of events."""
        if kind not in self._events:
            self._events[kind] = kind(*arguments)
        return self._events[kind]

    def _take_fields(self, fields: dict[str, Any]) -> bool:
        """Text is joined, tool calls and usage add up, and of any other key the last counts."""
        answer = fields.pop("answer", None)
        is_repeat = isinstance(answer, str) and self._pieces.is_repeated_by(answer)
        calls = read_own_calls(fields.get("tool_calls"))
        if fields.get("tool_calls") is not None:
            fields["tool_calls"] = []
        if is_repeat:
            self._pieces.add_message(answer, calls)
        else:
            self._pieces.add_parts(calls)
            if isinstance(answer, str):
                self._pieces.add_text(answer, is_bare=False)
            else:
                fields["answer"] = answer
        if usage := fields.pop("usage", None):
            self._usages.append(plain_usage(usage))
        self._fields |= {key: value for key, value in fields.items() if value is not None}
        return bool(answer or calls)

    def finish(self) -> Reply:
        """The reply. Raises `Unavailable` if the stream stopped short of its end."""
        streamed = [reply for events in self._events.values() for reply in events.finish()]
        # An application that passes on a model's chunks may then yield the result that has them.
        if _holds(_joined(self._wholes), _joined(streamed)):
            streamed = []
        reply = _joined(streamed + self._wholes)
        own = read_own_reply({"answer": None, **self._fields})
        parts = self._pieces.finish()
        if _says(reply, "".join(part for part in parts if isinstance(part, str))):
            parts = [part for part in parts if not isinstance(part, str)]
        # A call that a model streamed, and the application reported once it had run it, is one.
        parts = merge_calls([message.parts for message in reply.messages], parts)
        if parts or own.finish_reason:
            reason = own.finish_reason or reply.finish_reason
            reply.messages.append(Message("assistant", parts, finish_reason=reason))
        if len(self._usages) > 1:
            reply.usages = [read_usage(usage) for usage in self._usages]
        reply.usage = self._usages[0] if len(self._usages) == 1 else None
        # What the application said of its reply overrules what a model's events said.
        reply.answer = reply.answer if own.answer is None else own.answer
        reply.retrieval = own.retrieval or reply.retrieval
        reply.refusal = own.refusal or reply.refusal
        reply.cut_short = own.cut_short or reply.cut_short
        reply.calls_reported = own.calls_reported or reply.calls_reported
        reply.extra = reply.extra | own.extra
        reply.first_token_at = self._first_token_at
        return reply


class _Pieces:
    """The text and the calls that the application yields itself, in their order."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._parts: list[Part] = []
        self._places: list[int] = []
        """For each of `_parts`, how many texts had come before it."""
        self._message_start = 0
        """Where in `_texts` the pieces begin that came since the last call or whole message."""
        self._last_was_bare = False
        """Whether the last piece was a plain string, and not the `answer` of a mapping."""
        self._repeats = 0
        """How many pieces in a row began with the whole piece before them."""
        self._only_repeats = True
        """Whether every piece so far did."""

    def add_text(self, text: str, *, is_bare: bool = True) -> bool:
        if text and self._texts and self._texts[-1] not in ("", text):
            last = self._texts[-1]
            repeats = text.startswith(last) and any(map(str.isalnum, last))
            self._repeats = self._repeats + 1 if repeats else 0
            self._only_repeats = self._only_repeats and repeats
            if self._repeats >= 3:
                raise Unavailable(_REPEATS_SO_FAR)
        if text or not self._texts:
            self._texts.append(text)
            self._last_was_bare = is_bare
        return bool(text)

    def _rest_of(self, whole: str, start: int) -> str | None:
        """What a whole message adds to the pieces from `start` on, or None if it is not theirs."""
        # Most pieces are shorter than the text so far, which then need not be joined.
        if start == len(self._texts) or self._texts[-1].strip() not in whole:
            return None
        if len(self._texts) - start > len(whole) + 2:
            return None
        so_far = "".join(self._texts[start:]).strip()
        if so_far and _squeezed(so_far) == _squeezed(whole):
            return ""
        if not so_far or not whole.lstrip().startswith(so_far):
            return None
        rest = whole.lstrip().removeprefix(so_far)
        return rest.lstrip() if self._texts[-1][-1:].isspace() else rest

    def is_repeated_by(self, answer: str) -> bool:
        """Whether a mapping's `answer` is the whole message after its pieces, and no further piece.

        One piece may repeat another by chance, so it takes two, or a change from plain strings.
        """
        for start in (self._message_start, 0):
            rest = self._rest_of(answer, start)
            is_several = len(self._texts) - start > 1 and not self._repeats
            if rest is not None and (is_several or (self._last_was_bare and not rest)):
                return True
        return False

    def add_message(self, whole: str, calls: Sequence[ToolCall] = ()) -> None:
        """A whole message counts once, with its calls, whether or not its pieces came before it."""
        rests = (self._rest_of(whole, start) for start in (self._message_start, 0))
        rest = min((rest for rest in rests if rest is not None), key=len, default=None)
        self.add_parts(merge_calls([self._parts], calls))
        if rest is None:
            rest = PARAGRAPH + whole if whole and any(self._texts) else whole
        self._texts.append(rest)
        self._message_start = len(self._texts)

    def add_parts(self, parts: Sequence[Part]) -> None:
        if parts:
            self._parts += parts
            self._places += [len(self._texts)] * len(parts)
            self._message_start = len(self._texts)

    def finish(self) -> list[Part]:
        """The parts in order. The text is cut only between paragraphs, so it reads as it came."""
        if self._only_repeats and self._repeats >= 2:
            raise Unavailable(_REPEATS_SO_FAR)
        text = "".join(self._texts)
        parts: list[Part] = []
        start = 0
        offsets = [0, *itertools.accumulate(map(len, self._texts))]
        for place, part in zip(self._places, self._parts, strict=True):
            offset = offsets[place]
            end = len(text) if offset == len(text) else text.rfind(PARAGRAPH, start, offset + 2)
            if end > start and (end == len(text) or end + len(PARAGRAPH) < len(text)):
                parts.append(text[start:end])
                start = end + len(PARAGRAPH)
            parts.append(part)
        if text[start:] or (self._texts and not parts):
            parts.append(text[start:])
        return parts


def _joined(replies: list[Reply]) -> Reply:
    """One reply for several in a row, of which the last says how the turn ended."""
    if not replies:
        return Reply(usages=[], calls_reported=False)
    return attrs.evolve(
        replies[-1],
        messages=[message for reply in replies for message in reply.messages],
        usages=[usage for reply in replies for usage in reply.usage_by_call],
        calls_reported=any(reply.calls_reported for reply in replies),
        unseen_calls=next((reply.unseen_calls for reply in replies if reply.unseen_calls), None),
    )


def _holds(whole: Reply, streamed: Reply) -> bool:
    """Whether a whole result has all that the chunks before it said and called."""
    called = set(map(content_of, calls_in(whole.messages)))
    has_calls = called.issuperset(map(content_of, calls_in(streamed.messages)))
    return has_calls and _says(whole, _text(streamed))


def _text(reply: Reply) -> str:
    return "".join(one.text or "" for one in reply.messages if one.role == "assistant")


def _says(reply: Reply, text: str) -> bool:
    return bool(reply.messages) and _squeezed(text) in _squeezed(_text(reply))


def _squeezed(text: str) -> str:
    return "".join(text.split())
