"""What a running application gives back, as a reply or an output: any framework's, or its own.

What no reader knows is refused, and never read as its repr. A stream is read here, which runs the
application's own code. What that raises passes through, and only what we cannot make sense of
becomes a SystemContractError.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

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
        fields = {"messages": reply} if isinstance(reply, list) else own_fields(reply) or {}
        listed = fields.get("messages")
        if "answer" in fields or langgraph.is_state(fields) or not isinstance(listed, list | tuple):
            return False
        return bool(listed) and (all(map(_is_message, listed)) or all(map(_is_block, listed)))

    def read(self, reply: Any) -> Reply:
        beside = {"messages": reply} if isinstance(reply, list) else own_fields(reply) or {}
        listed = beside.pop("messages")
        items = [dumped(item) for item in listed]
        if _is_block(listed[0]):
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


@attrs.define
class Receiver:
    """Reads what the application gives back at one place, such as a turn."""

    place: str
    """What each error begins with."""
    wait: Callable[[Any], Any]
    """Gives a value, or what it gives when awaited."""
    plugins: Sequence[ReplyReader] = ()
    asked: str | None = None

    def reply(self, value: Any) -> Reply:
        """What a session's `ask` gave."""
        value = self._drained(value)
        with understanding(self.place):
            reply = self.claimed(value) or read_own_reply(self._as_own_reply(value))
        check_no_error(reply.extra)
        return reply

    def output(self, value: Any) -> Any:
        """What an `@system` gave, as data. Plain data stays; a framework's result is a reply."""
        if not self.plugins and _is_data(value):
            with understanding(self.place):
                return as_data(value)
        value = self._drained(value, as_output=True)
        with understanding(self.place):
            if (reply := self.claimed(value, as_data_too=False)) is not None:
                # The application's own checks may read what it keeps in a graph's state.
                state = value if langgraph.is_state(value) else {}
                own = (key for key in state if key != "messages" and not str(key).startswith("__"))
                return as_data({str(key): kept(state[key]) for key in own} | reply.mapping())
            fields = own_fields(value) or {}
            if "answer" not in fields:
                return as_data(self._unwrapped(value))
            if is_model(value):
                # It serialises itself, but for an answer that is a framework's object.
                answer = {} if _is_data(fields["answer"]) else {"answer": fields["answer"]}
                fields = value.model_dump() | answer
            return as_data(self._with_answer(fields))

    def claimed(self, value: Any, *, as_data_too: bool = True) -> Reply | None:
        """The reply, if a reader claims the value. A mapping with `answer` is the last resort.

        An answer or an output may be the application's own data, however much it looks like a
        message. Without `as_data_too`, our readers leave such data alone.
        """
        if value is None or type(value) is str or isinstance(value, Reply | ReplyMapping):
            return value if isinstance(value, Reply) else None
        if (plugin := self.plugin_for(value)) is not None:
            place = f"{self.place}: what {type(plugin).__name__}.read() gave"
            read = _by_plugin(plugin, "read", value)
            return attrs.evolve(self, place=place, plugins=()).reply(read)
        reader = self._only_reader(value, []) if as_data_too or not _is_own(value) else None
        return None if reader is None else reader.read(value)

    def plugin_for(self, value: Any) -> ReplyReader | None:
        """The plugin's reader that claims a value, which no other reader may then claim."""
        plugins = [reader for reader in self.plugins if _by_plugin(reader, "claims", value)]
        return self._only_reader(value, plugins) if plugins else None

    def _only_reader(self, value: Any, claimants: list[ReplyReader]) -> ReplyReader | None:
        # A dict with an answer is the usual reply, and none of our readers claims it.
        if type(value) is not dict or "answer" not in value:
            ours: list[ReplyReader] = [
                MessagesReader(self.asked),
                ResponseReader(),
                langgraph.GraphReader(self.asked),
                openai_agents.RunResultReader(),
                pydantic_ai.AgentResultReader(),
            ]
            claimants += [reader for reader in ours if reader.claims(value)]
        if len(claimants) > 1:
            names = " and ".join(type(reader).__name__ for reader in claimants)
            raise ValueError(
                f"the reply readers {names} both claim this {type(value).__name__}; a reader's "
                "claims() must look for something that only its own replies have"
            )
        return claimants[0] if claimants else None

    def _as_own_reply(self, value: Any) -> Mapping[str, Any]:
        """A value that no reader claims, as a mapping with `answer`."""
        if isinstance(value, str | None):
            return {"answer": None if value is None else str(value)}
        fields = own_fields(value)
        if fields is not None and "answer" in fields:
            return value if isinstance(value, ReplyMapping) else self._with_answer(fields)
        if fields is None or isinstance(value, Mapping):
            found = type(value).__name__ if fields is None else f"keys {list(fields)}"
            raise ValueError(f'a reply is a string, None or a mapping with "answer"; found {found}')
        if fields.keys() & _ENVELOPE or package_of(value) in _FRAMEWORKS:
            raise _unknown_kind(value)
        return {"answer": self._unwrapped(value)}

    def _with_answer(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A reply of the application's own, in which a framework's objects have been read."""
        answer = fields["answer"]
        reply: dict[str, Any] = {}
        if (inner := self.claimed(answer, as_data_too=False)) is not None:
            reply = inner.mapping()
        else:
            # A graph's state may have an answer beside its messages, whose calls must not be lost.
            if langgraph.is_state(fields):
                reply = langgraph.GraphReader(self.asked).read(list(fields["messages"])).mapping()
            reply["answer"] = self._unwrapped(answer)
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
        if (fields := own_fields(value)) is None:
            return value
        if package_of(value) in _FRAMEWORKS and fields.keys() & _ENVELOPE:
            raise _unknown_kind(value)
        # Only what had to change is laid over the record's own way of serialising itself.
        data = value.model_dump() if is_model(value) else dict(fields)
        for name, item in fields.items() if isinstance(data, dict) else ():
            if name in data and (changed := self._unwrapped(item)) is not item:
                data[name] = changed
        return data

    def _drained(self, value: Any, *, as_output: bool = False) -> Any:
        """The value, with a stream read to its end, also one that is a mapping's answer."""
        stream = value.get("answer") if type(value) is dict else value
        if not _is_stream(stream) or any(_by_plugin(p, "claims", stream) for p in self.plugins):
            return value
        reader = _AnyStream(self)
        try:
            if any(hasattr(stream, name) for name in ("__aiter__", "__aenter__", "stream_events")):
                self.wait(reader.drain_async(stream))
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

    def __init__(self, receiver: Receiver) -> None:
        super().__init__()
        self._receiver = receiver

    def add(self, chunk: Any) -> None:
        with understanding(self._receiver.place):
            super().add(chunk)

    def finish(self) -> Reply:
        with understanding(self._receiver.place):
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
        if not langgraph.GraphSteps.knows(chunk):
            if (reply := self._receiver.claimed(chunk)) is not None:
                return self.take(reply)
            if not langgraph.GraphSteps.could_know(chunk) or chunk.keys() & {*REPLY_KEYS, "error"}:
                return super().take_other(chunk)
        return self.events(langgraph.GraphSteps, self._receiver.asked).add(chunk)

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
    if (kind := type(value)) in _PLAIN:
        return False
    if any(hasattr(kind, name) for name in ("__next__", "__aiter__", "stream_events")):
        return True
    is_manager = hasattr(kind, "__enter__") or hasattr(kind, "__aenter__")
    return is_manager and package_of(value) in _OPEN_STREAMS


def _unknown_kind(value: Any) -> ValueError:
    return ValueError(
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


def _is_block(value: Any) -> bool:
    return package_of(value) == "anthropic" and type(value).__name__.endswith("Block")


def _is_message(value: Any) -> bool:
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
