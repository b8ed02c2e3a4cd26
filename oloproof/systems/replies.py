"""What a running application gives back, as a reply or an output: any framework's, or its own.

What no reader knows is refused, and never read as its repr. A stream is read here, which runs the
application's own code. What that raises passes through, and only what we cannot make sense of
becomes a SystemContractError.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from oloproof.integrations import langgraph, openai_agents, pydantic_ai
from oloproof.messages.fields import dumped, is_model, own_fields, package_of
from oloproof.messages.fold import Reply, ReplyMapping, after_last_user
from oloproof.messages.own import (
    check_no_error,
    kept,
    plain_usage,
    read_beside_messages,
    read_own_reply,
    understanding,
)
from oloproof.messages.read import is_message, read_messages
from oloproof.messages.streams import REPLY_KEYS, StreamReader
from oloproof.messages.vendors import is_vendor_response, read_vendor_response
from oloproof.model.codec import as_data
from oloproof.model.errors import OloproofError, SystemContractError, Unavailable, describe
from oloproof.systems.current import EndConversation

_PLAIN = (str, int, float, bool, type(None))
# The Agents SDK's `agents` is left out, since many applications have a package of that name.
_FRAMEWORKS = frozenset(
    """anthropic autogen_agentchat autogen_core cohere crewai dspy google haystack langchain
    langchain_core langgraph litellm llama_index mistralai ollama openai pydantic_ai
    semantic_kernel smolagents""".split()  # noqa: SIM905
)
# A record with one of these wraps an answer, and a check would find text in its metadata.
_ENVELOPE = frozenset(
    ("usage", "usage_metadata", "token_usage", "response_metadata", "messages", "tool_calls")
)
# These packages hand out a stream inside a context manager.
_OPEN_STREAMS = ("anthropic", "contextlib", "openai", "pydantic_ai")


class ReplyReader(Protocol):
    """Reads one kind of reply. Plugins give more with `pytest_oloproof_reply_readers`."""

    def claims(self, reply: Any) -> bool:
        """Whether a reply is of this kind, by something that only this kind has."""

    def read(self, reply: Any) -> Any:
        """The reply in a form that we know, such as a mapping with `answer` and `tool_calls`."""


class MessagesReader:
    """Reads a list of any vendor's messages, alone or under `messages` as a log's row has it."""

    def __init__(self, asked: str | None) -> None:
        self._asked = asked

    def claims(self, reply: Any) -> bool:
        if not isinstance(reply, list):
            fields = own_fields(reply) or {}
            if "answer" in fields or langgraph.is_state(fields):
                return False
            reply = fields.get("messages")
        if not isinstance(reply, list | tuple) or not reply:
            return False
        return all(map(_is_message, reply)) or all(map(_is_anthropic_block, reply))

    def read(self, reply: Any) -> Reply:
        beside = {"messages": reply} if isinstance(reply, list) else own_fields(reply) or {}
        listed = beside.pop("messages")
        items = [dumped(item) for item in listed]
        if _is_anthropic_block(listed[0]):
            items = [{"role": "assistant", "content": items}]
        read = Reply(after_last_user(read_messages(items), self._asked))
        return read_beside_messages(read, beside)


class ResponseReader:
    """Reads a whole response of a model's API, or the assistant's message out of one."""

    def claims(self, reply: Any) -> bool:
        if langgraph.is_langchain_message(reply) or "answer" in (own_fields(reply) or ("answer",)):
            return False
        return is_vendor_response(_json_or_none(reply))

    def read(self, reply: Any) -> Reply | None:
        data = dumped(reply)
        read = read_vendor_response(data)
        # One message may be only the last of a run, so it does not show that no call was made.
        if read is not None and "role" in data and "usage" not in data:
            read.calls_reported = data.get("tool_calls") == [] or bool(read.messages[0].calls)
        return read


class Receiver:
    """Reads what the application gives back at one place, such as a turn."""

    def __init__(
        self,
        place: str,
        wait: Callable[[Any], Any],
        plugins: Sequence[ReplyReader] = (),
        asked: str | None = None,
    ) -> None:
        """`wait` gives a value, or what it gives when awaited. `place` begins each error."""
        self.asked = asked
        self._place = place
        self._wait = wait
        self._plugins = plugins

    def reply(self, value: Any) -> Reply:
        """What a session's `ask` gave."""
        value = self._drained(value)
        with understanding(self._place):
            reply = self._reply(value)
        check_no_error(reply.extra)
        return reply

    def output(self, value: Any) -> Any:
        """What an `@system` gave, as data. Plain data stays; a framework's result is a reply."""
        if not self._plugins and _is_data(value):
            with understanding(self._place):
                return as_data(value)
        value = self._drained(value, as_output=True)
        with understanding(self._place):
            fields = own_fields(value)
            if (reply := self.claimed(value, as_data_too=False)) is not None:
                return as_data(_state_beside(value) | reply.mapping())
            if fields is None or "answer" not in fields:
                return as_data(self._unwrapped(value))
            return as_data(self._with_answer(_declared(value, fields)))

    def claimed(self, value: Any, *, as_data_too: bool = True) -> Reply | None:
        """The reply, if a reader claims the value. A mapping with `answer` is the last resort.

        An answer or an output may be the application's own data, however much it looks like a
        message. Without `as_data_too`, our readers leave such data alone.
        """
        if value is None or type(value) is str:
            return None
        if isinstance(value, Reply | ReplyMapping):
            return value if isinstance(value, Reply) else None
        if (plugin := self.plugin_for(value)) is not None:
            place = f"{self._place}: what {type(plugin).__name__}.read() gave"
            read = _by_plugin(plugin, "read", value)
            return Receiver(place, self._wait, (), self.asked).reply(read)
        if not as_data_too and _is_own(value):
            return None
        reader = _only(self._claimants(value), value)
        return None if reader is None else reader.read(value)

    def plugin_for(self, value: Any) -> ReplyReader | None:
        """The plugin's reader that claims a value, which no other reader may then claim."""
        plugins = self._plugins_claiming(value)
        return _only(plugins + self._claimants(value), value) if plugins else None

    def _plugins_claiming(self, value: Any) -> list[ReplyReader]:
        return [reader for reader in self._plugins if _by_plugin(reader, "claims", value)]

    def _claimants(self, value: Any) -> list[ReplyReader]:
        if type(value) is dict and "answer" in value:
            return []  # That is the usual reply, and none of our readers claims it.
        ours: list[ReplyReader] = [
            MessagesReader(self.asked),
            ResponseReader(),
            langgraph.GraphReader(self.asked),
            openai_agents.RunResultReader(),
            pydantic_ai.AgentResultReader(),
        ]
        return [reader for reader in ours if reader.claims(value)]

    def _reply(self, value: Any) -> Reply:
        if (reply := self.claimed(value)) is not None:
            return reply
        if isinstance(value, str | None):
            return read_own_reply({"answer": None if value is None else str(value)})
        fields = own_fields(value)
        if fields is not None and "answer" in fields:
            is_ours = isinstance(value, ReplyMapping)
            return read_own_reply(value if is_ours else self._with_answer(fields))
        if fields is None or isinstance(value, Mapping):
            found = type(value).__name__ if fields is None else f"keys {list(fields)}"
            raise ValueError(f'a reply is a string, None or a mapping with "answer"; found {found}')
        _refuse_envelope(value, fields)
        return read_own_reply({"answer": self._unwrapped(value)})

    def _with_answer(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A reply of the application's own, in which a framework's objects have been read."""
        answer = fields["answer"]
        reply: dict[str, Any]
        if (inner := self.claimed(answer, as_data_too=False)) is not None:
            reply = inner.mapping()
        elif langgraph.is_state(fields):
            # A graph's state may have an answer beside its messages, whose calls must not be lost.
            state = {"messages": fields["messages"]}
            reply = langgraph.GraphReader(self.asked).read(state).mapping()
            reply["answer"] = self._unwrapped(answer)
        else:
            reply = {"answer": self._unwrapped(answer)}
        for key, value in fields.items():
            if key != "answer" and (key not in reply or value):
                reply[key] = plain_usage(value) if key == "usage" else value
        return reply

    def _unwrapped(self, value: Any) -> Any:
        """The value, with each of a framework's objects in it replaced by what that says."""
        if _is_data(value):
            return value
        if isinstance(value, Mapping):
            return {key: self._unwrapped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._unwrapped(item) for item in value]
        if langgraph.is_langchain_message(value) and value.type not in ("ai", "AIMessageChunk"):
            return value.content
        if (reply := self.claimed(value, as_data_too=False)) is not None:
            return reply.mapping()["answer"]
        fields = own_fields(value)
        if fields is None:
            return value
        if package_of(value) in _FRAMEWORKS and fields.keys() & _ENVELOPE:
            _refuse_envelope(value, fields)
        # Only what had to change is laid over the record's own way of serialising itself.
        changed = {name: self._unwrapped(item) for name, item in fields.items()}
        changed = {name: item for name, item in changed.items() if item is not fields[name]}
        data = value.model_dump() if is_model(value) else fields
        if not isinstance(data, dict):
            return data  # A root model, such as a list.
        return data | {name: item for name, item in changed.items() if name in data}

    def _drained(self, value: Any, *, as_output: bool = False) -> Any:
        """The value, with a stream read to its end, also one that is a mapping's answer."""
        stream = value.get("answer") if type(value) is dict else value
        if not _is_stream(stream) or self._plugins_claiming(stream):
            return value
        reader = _AnyStream(self, self._place)
        try:
            if any(hasattr(stream, name) for name in ("__aiter__", "__aenter__", "stream_events")):
                self._wait(reader.drain_async(stream))
            else:
                reader.drain(stream)
        except EndConversation as end:
            # Its reply becomes the turn, which must not lose what was said and called before it.
            if end.reply is not None:
                reader.add(end.reply)
                end.reply = reader.finish()
            raise
        reply = reader.finish()
        if stream is value:
            return reply.mapping()["answer"] if as_output and reader.only_text else reply
        # The rest is read last, since the stream may fill in a list of calls or a usage.
        return {key: item for key, item in value.items() if item is not None} | {"answer": reply}


def _only(claimants: Sequence[ReplyReader], value: Any) -> ReplyReader | None:
    if len(claimants) > 1:
        names = " and ".join(type(reader).__name__ for reader in claimants)
        raise ValueError(
            f"the reply readers {names} both claim this {type(value).__name__}; a reader's "
            "claims() must look for something that only its own replies have"
        )
    return claimants[0] if claimants else None


def _by_plugin(reader: ReplyReader, method: str, value: Any) -> Any:
    """Call a plugin's reader, whose fault stops the run and is not the application's."""
    try:
        return getattr(reader, method)(value)
    except (OloproofError, Unavailable):
        raise
    except Exception as error:
        raise SystemContractError(
            f"the reply reader {type(reader).__name__} failed in {method}(): {describe(error)}"
        ) from error


class _AnyStream(StreamReader):
    """Reads a stream to its end, however it is opened and closed, and whoever made its chunks."""

    def __init__(self, receiver: Receiver, place: str) -> None:
        super().__init__()
        self._receiver = receiver
        self._place = place

    def add(self, chunk: Any) -> None:
        with understanding(self._place):
            super().add(chunk)

    def finish(self) -> Reply:
        with understanding(self._place):
            return super().finish()

    def take(self, chunk: Any) -> bool:
        """A plugin reads a chunk as it would a reply, and what it gives is a chunk that we know."""
        if (plugin := self._receiver.plugin_for(chunk)) is None:
            return super().take(chunk)
        piece = _by_plugin(plugin, "read", chunk)
        return super().take({"answer": piece} if isinstance(piece, str | None) else piece)

    def take_other(self, chunk: Any) -> bool:
        if pydantic_ai.AgentEvents.knows(chunk):
            return self.events(pydantic_ai.AgentEvents).add(chunk)
        if openai_agents.RunEvents.knows(chunk):
            return self.events(openai_agents.RunEvents).add(chunk)
        if langgraph.is_graph_chunk(chunk):
            return self.events(langgraph.GraphSteps, self._receiver.asked).add(chunk)
        if (reply := self._receiver.claimed(chunk)) is not None:
            if pydantic_ai.AgentResultReader().claims(chunk):
                self.events(pydantic_ai.AgentEvents).close()
            return self.take(reply)
        fields = own_fields(chunk) or {}
        if fields.keys().isdisjoint((*REPLY_KEYS, "error")) and langgraph.GraphSteps.knows(chunk):
            return self.events(langgraph.GraphSteps, self._receiver.asked).add(chunk)
        return super().take_other(chunk)

    def drain(self, stream: Any) -> None:
        with contextlib.ExitStack() as stack:
            if hasattr(stream, "__enter__"):
                stream = stack.enter_context(stream)
            elif hasattr(stream, "close"):
                stack.callback(stream.close)
            if hasattr(stream, "stream_output"):  # Pydantic AI's `run_stream_sync`.
                stream.get_output()
            for chunk in stream if hasattr(stream, "__next__") else [stream]:
                self.add(chunk)

    async def drain_async(self, stream: Any) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if hasattr(stream, "__aenter__"):
                stream = await stack.enter_async_context(stream)
            elif hasattr(stream, "aclose"):
                stack.push_async_callback(stream.aclose)
            if hasattr(stream, "__aiter__"):
                async for chunk in stream:
                    self.add(chunk)
                return
            # These results hold the whole turn once they have been streamed.
            if hasattr(stream, "stream_events"):  # The Agents SDK's `run_streamed`.
                async for event in stream.stream_events():
                    if str(getattr(getattr(event, "data", None), "type", "")).endswith(".delta"):
                        self.note_first_token()
            elif hasattr(stream, "stream_output"):  # Pydantic AI's `run_stream`.
                async for _ in stream.stream_output(debounce_by=None):
                    self.note_first_token()
            self.add(stream)


def _is_stream(value: Any) -> bool:
    kind = type(value)
    if kind in _PLAIN:
        return False
    if any(hasattr(kind, name) for name in ("__next__", "__aiter__", "stream_events")):
        return True
    is_manager = hasattr(kind, "__enter__") or hasattr(kind, "__aenter__")
    return is_manager and kind.__module__.partition(".")[0] in _OPEN_STREAMS


def _state_beside(result: Any) -> dict[str, Any]:
    """What the application itself keeps in a graph's state, which its own checks may read."""
    state = result if langgraph.is_state(result) else {}
    own = (key for key in state if key != "messages" and not str(key).startswith("__"))
    return {str(key): kept(state[key]) for key in own}


def _declared(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A model's fields as it serialises them, but for an answer that is a framework's object."""
    if not is_model(value):
        return fields
    data: dict[str, Any] = value.model_dump()
    return data if _is_data(fields["answer"]) else data | {"answer": fields["answer"]}


def _refuse_envelope(value: Any, fields: dict[str, Any]) -> None:
    if fields.keys() & _ENVELOPE or package_of(value) in _FRAMEWORKS:
        raise ValueError(
            f"{type(value).__name__} is not a known kind of reply; return a string, or a mapping "
            'with the text under "answer"'
        )


def _is_own(value: Any) -> bool:
    """Whether a value is the application's own data, however much it looks like a message."""
    if isinstance(value, Mapping):
        return _is_data(value.get("messages"))
    if isinstance(value, list | tuple):
        return all(map(_is_own, value))
    if langgraph.is_langchain_message(value) or package_of(value) in _FRAMEWORKS:
        return False
    return isinstance(value, _PLAIN) or hasattr(value, "role")


def _is_anthropic_block(value: Any) -> bool:
    return package_of(value) == "anthropic" and type(value).__name__.endswith("Block")


def _is_message(value: Any) -> bool:
    if langgraph.is_langchain_message(value):
        return False
    data = _json_or_none(value) if is_model(value) else value
    if not isinstance(data, dict) or not is_message(data):
        return False
    return "role" not in data or bool(data.keys() & {"content", "parts", "tool_calls"})


def _json_or_none(value: Any) -> Any:
    try:
        return dumped(value)
    except (TypeError, ValueError):
        return None


def _is_data(value: Any) -> bool:
    """Whether a value is made of JSON's own types alone."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, _PLAIN)
