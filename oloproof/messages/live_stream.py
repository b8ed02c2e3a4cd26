"""A reply that comes in chunks: text, parts of a reply, or any framework's events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from typing import Any, Protocol

from oloproof.messages.live import (
    own_fields,
    plain_usage,
    read_framework_result,
    read_live_reply,
)
from oloproof.messages.live_langgraph import GraphSteps, is_state
from oloproof.messages.live_reply import LiveReply, ReplyMapping, dumped, is_model, package_of
from oloproof.messages.live_runs import RunItems
from oloproof.messages.live_vendors import (
    CUT_OFF,
    VENDOR_STREAMS,
    raise_reported_error,
)
from oloproof.messages.records import Message
from oloproof.messages.usage import read_usage
from oloproof.model.conversation import PARAGRAPH, UNSEEN_CALLS
from oloproof.model.errors import Unavailable

MOST_CHUNKS = 250_000
_PARTS = frozenset(("answer", "tool_calls", "usage", "retrieval"))
# The SDKs' stream helpers send these beside the API's own events, and say nothing new in them.
_REPEATS = {
    "anthropic": ("text", "citation", "thinking", "signature", "input_json", "compaction"),
    "openai": ("content.", "refusal.", "tool_calls.", "logprobs."),
}


class _Reader(Protocol):
    def add(self, chunk: Any, /) -> bool: ...

    def finish(self) -> list[LiveReply]: ...


class StreamReader:
    """Takes a stream's chunks as they come. Raises ValueError for one that it does not know."""

    def __init__(self, asked: str | None = None) -> None:
        self._asked = asked
        self._count = 0
        self._first_token_at: float | None = None
        self._texts: list[str] = []
        self._length = 0
        self._calls: list[Any] = []
        self._call_offsets: list[int] = []
        """How much of the text had come before each call that the application reported."""
        self._parts: dict[str, Any] = {}
        self._usages: list[Any] = []
        self._readers: dict[type, _Reader] = {}
        self._results: list[LiveReply] = []
        self._awaits_result = False
        self._only_text = True

    def add(self, chunk: Any) -> None:
        self._count += 1
        if self._count > MOST_CHUNKS:
            raise Unavailable(f"the stream had not ended after {MOST_CHUNKS:,} chunks")
        if self._take(chunk):
            self.note_first_token()

    def note_first_token(self) -> None:
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()

    def _take(self, chunk: Any) -> bool:
        """Whether the chunk had any of the reply in it, and not only bookkeeping."""
        if chunk is None:
            return False  # What `delta.content` is in a completion's first and last chunks.
        if isinstance(chunk, str):
            self._add_text(chunk)
            return bool(chunk)
        self._only_text = False
        package = package_of(chunk)
        kind = str(getattr(chunk, "type", ""))
        if kind.startswith(_REPEATS.get(package, ())):
            return False
        if package == "openai" and kind == "chunk":
            return self._take(chunk.chunk)
        if hasattr(chunk, "event_kind") or kind.endswith(("_stream_event", "raw_response_event")):
            return self._take_run_event(chunk)
        if _is_from_graph(chunk):
            return self._reader(GraphSteps).add(chunk)
        data = dumped(chunk) if is_model(chunk) else chunk
        if isinstance(data, dict) and (shows := self._take_from_vendor(data)) is not None:
            return shows
        fields = own_fields(chunk)
        is_own = fields is not None and "answer" in fields
        if not is_own and (result := read_framework_result(chunk, self._asked)) is not None:
            self._results.append(result)
            self._awaits_result = False
            return True
        if fields is not None and fields.keys() & _PARTS:
            return self._take_part(fields)
        if isinstance(data, dict):
            raise_reported_error(data)
        if GraphSteps.knows(chunk):
            return self._reader(GraphSteps).add(chunk)
        found = f"keys {list(chunk)}" if isinstance(chunk, Mapping) else type(chunk).__name__
        raise ValueError(
            'a chunk of a stream is a string, a mapping with "answer", "tool_calls" or "usage", '
            f"or a framework's own; found {found}"
        )

    def _add_text(self, text: str) -> None:
        self._texts.append(text)
        self._length += len(text)

    def _reader(self, kind: type) -> _Reader:
        if kind not in self._readers:
            self._readers[kind] = GraphSteps(self._asked) if kind is GraphSteps else kind()
        return self._readers[kind]

    def _take_from_vendor(self, data: dict[str, Any]) -> bool | None:
        if data == {"type": "ping"}:
            return False
        for vendor in VENDOR_STREAMS:
            if vendor.knows(data):
                return self._reader(vendor).add(data)
        return None

    def _take_run_event(self, event: Any) -> bool:
        """An event of the Agents SDK or of Pydantic AI."""
        kind = getattr(event, "event_kind", None) or event.type
        if kind == "agent_run_result":
            return self._take(event.result)
        if kind == "run_item_stream_event":
            return self._reader(RunItems).add(event.item)
        if kind == "raw_response_event":
            return self._reader(RunItems).add(event.data)
        if kind == "agent_updated_stream_event":
            return False
        # Pydantic AI's last event has the whole run, so the others only tell the time.
        self._awaits_result = True
        return bool(kind == "part_start" and event.part.part_kind != "thinking")

    def _take_part(self, fields: dict[str, Any]) -> bool:
        """Text is joined, tool calls and usage add up, and of any other key the last counts."""
        part = dict(read_live_reply({"answer": None, **fields}, self._asked))
        answer = part.pop("answer")
        calls = part.pop("tool_calls", None)
        if not isinstance(calls, list | tuple | None):
            raise ValueError(f'"tool_calls" must be a list; found {type(calls).__name__}')
        for call in calls or ():
            self._calls.append(call)
            self._call_offsets.append(self._length)
        if isinstance(answer, str):
            self._add_text(answer)
        elif answer is not None:
            self._parts["answer"] = answer
        if usage := part.pop("usage", None):
            self._usages.append(plain_usage(usage))
        self._parts |= {key: value for key, value in part.items() if value is not None}
        return bool(answer or calls)

    def finish(self) -> ReplyMapping:
        """The reply. Raises `Unavailable` if the stream stopped short of its end."""
        if self._awaits_result:
            raise Unavailable(CUT_OFF)
        pieces = [piece for reader in self._readers.values() for piece in reader.finish()]
        if _repeats(pieces, self._results):
            pieces = []
        whole = _joined(pieces + self._results)
        texts = list(filter(None, self._texts))
        is_cumulative = _is_cumulative(texts)
        text = texts[-1] if is_cumulative else "".join(texts)
        # An application that passes on a model's words may then yield the result that has them.
        if self._texts and not _says(whole, text):
            whole.messages.append(Message("assistant", [text]))
        if len(self._usages) > 1:
            whole.usages = [read_usage(usage) for usage in self._usages]
        reply = whole.mapping()
        if not (pieces or self._results or reply["tool_calls"]):
            del reply["tool_calls"]
        if (
            self._calls
            and "tool_calls" not in reply
            and reply["answer"] == text
            and not is_cumulative
        ):
            positions = tuple(_paragraphs_before(text, offset) for offset in self._call_offsets)
            reply.call_positions = positions if any(positions) else ()
        if self._calls:
            reply["tool_calls"] = _merged(reply.get("tool_calls", []), self._calls)
        reply |= self._parts
        if len(self._usages) == 1:
            reply["usage"] = self._usages[0]
        reply.first_token_at = self._first_token_at
        reply.only_text = self._only_text
        return reply


def _is_cumulative(texts: list[str]) -> bool:
    """Whether each chunk is the whole text so far, as Pydantic AI's and Gradio's are by default."""
    if not all(later.startswith(earlier) for earlier, later in itertools.pairwise(texts)):
        return False
    # One short token can begin the next by chance, as in "1" and "10".
    steps = len(set(texts))
    return steps > 2 or (steps == 2 and sum(map(str.isalpha, texts[0])) > 2)


def _is_from_graph(chunk: Any) -> bool:
    """A state, or an update from a node, which may have the name of a reply's part."""
    if not isinstance(chunk, Mapping):
        return GraphSteps.knows(chunk)
    return is_state(chunk) or any(map(is_state, chunk.values()))


def _paragraphs_before(text: str, offset: int) -> int:
    """How many paragraphs had been finished at a point in a text."""
    if offset == 0:
        return 0
    return (text + PARAGRAPH).count(PARAGRAPH, 0, offset + len(PARAGRAPH))


def _merged(streamed: list[dict[str, Any]], reported: list[Any]) -> list[Any]:
    """A call that a model streamed, and the application reported once it had run it, is one."""
    calls = list(streamed)
    for call in reported:
        is_plain = isinstance(call, dict)
        bare = {key: call.get(key) for key in ("name", "arguments")} if is_plain else None
        if bare in calls[: len(streamed)]:
            calls[calls.index(bare)] = call
        else:
            calls.append(call)
    return calls


def _joined(replies: list[LiveReply]) -> LiveReply:
    extra = dict(replies[-1].extra) if replies else {}
    for reply in replies:
        if UNSEEN_CALLS in reply.extra:
            extra[UNSEEN_CALLS] = reply.extra[UNSEEN_CALLS]
    return LiveReply(
        [message for reply in replies for message in reply.messages],
        [usage for reply in replies for usage in reply.usages],
        replies[-1].final if replies else None,
        extra,
    )


def _repeats(pieces: list[LiveReply], results: list[LiveReply]) -> bool:
    """Whether whole results hold all that the chunks before them said and called."""
    streamed = _joined(pieces)
    whole = _joined(results)
    called = [call for message in whole.messages for call in message.calls]
    return (
        bool(results)
        and _says(whole, _text(streamed))
        and all(call in called for message in streamed.messages for call in message.calls)
    )


def _text(reply: LiveReply) -> str:
    return "".join(one.text or "" for one in reply.messages if one.role == "assistant")


def _says(reply: LiveReply, text: str) -> bool:
    said = _text(reply)
    return bool(reply.messages) and "".join(text.split()) in "".join(said.split())
