"""LangChain's messages, LangGraph's states and streams, and the ready session for a graph."""

from __future__ import annotations

import collections
import functools
import importlib
import itertools
import operator
import uuid
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.integrations.chat import AgentChat
from oloproof.messages.fields import as_list, dumped, own_fields, tool_result
from oloproof.messages.fold import Reply
from oloproof.messages.own import read_beside_messages
from oloproof.messages.parts import read_arguments, read_tools
from oloproof.messages.read import is_message, read_message, role_of
from oloproof.messages.records import Message, Part, ToolResult, calls_in, results_in
from oloproof.messages.usage import usage_of
from oloproof.model.codec import as_data, digest, snapshot
from oloproof.model.conversation import ToolCall
from oloproof.model.errors import SetupError

INTERRUPT = "__interrupt__"
_MODES = ("values", "updates", "messages", "custom", "debug", "tasks", "checkpoints", "tools")
_FIELDS = ("content", "tool_calls", "invalid_tool_calls", "tool_call_id", "name", "status")
# The rest of `additional_kwargs` is the application's own notes, which no user sees.
_VENDOR_FIELDS = ("tool_calls", "function_call", "refusal", "audio", "tool_outputs")
_OWN_KEYS = ("messages", "structured_response", INTERRUPT)


class GraphReader:
    """Reads a LangChain message, a list of them, or a graph's state with the whole history."""

    def __init__(self, asked: str | None) -> None:
        self._asked = asked

    def claims(self, reply: Any) -> bool:
        if isinstance(reply, list):
            return any(map(is_langchain_message, reply)) and all(map(_is_any_message, reply))
        fields = _state_in(reply) or {}
        return _is_graph_output(reply) or (is_state(fields) and "answer" not in fields)

    def read(self, reply: Any) -> Reply:
        state = _state_in(reply) or {}
        steps = GraphSteps(self._asked)
        steps.add(("values", state))
        (read,) = steps.finish()
        # One message may be only the last of a run, so it does not show that no call was made.
        read.calls_reported = not is_langchain_message(reply) or bool(calls_in(read.messages))
        return read_beside_messages(read, {k: v for k, v in state.items() if k not in _OWN_KEYS})


def _state_in(value: Any) -> dict[str, Any] | None:
    if _is_graph_output(value):
        return {**value.value, INTERRUPT: value.interrupts}
    if is_langchain_message(value) or isinstance(value, list):
        return {"messages": as_list(value)}
    return own_fields(value)


def is_state(value: Any) -> bool:
    """Whether a value is a graph's state. A log's row has `messages` too, but as plain data."""
    if not _has_messages(value):
        return False
    is_graphs = INTERRUPT in value or "structured_response" in value
    return any(map(_is_any_message if is_graphs else is_langchain_message, value["messages"]))


def is_langchain_message(value: Any) -> bool:
    return (
        isinstance(getattr(value, "type", None), str)
        and hasattr(value, "content")
        and (hasattr(value, "additional_kwargs") or hasattr(value, "response_metadata"))
    )


def _has_messages(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("messages"), list | tuple)


def _is_any_message(value: Any) -> bool:
    return is_langchain_message(value) or is_message(value)


def _is_graph_output(value: Any) -> bool:
    return hasattr(value, "interrupts") and isinstance(getattr(value, "value", None), Mapping)


def _role(message: Any) -> str | None:
    if is_langchain_message(message):
        return role_of(getattr(message, "role", message.type))
    return _read(message).role


def _read(message: Any) -> Message:
    """A LangChain message, or any other form of message that a graph's state may hold."""
    if not is_langchain_message(message):
        return read_message(["user", message] if isinstance(message, str) else dumped(message))
    notes = getattr(message, "additional_kwargs", {})
    fields = {name: getattr(message, name, None) for name in (*_FIELDS, "response_metadata")}
    fields["role"] = _role(message) or message.type
    fields["additional_kwargs"] = {name: notes[name] for name in _VENDOR_FIELDS if name in notes}
    read = read_message(snapshot(fields))
    read.usage = _usage(message)
    # LangChain turns what a tool returned into JSON text.
    for place, part in enumerate(read.parts):
        if isinstance(part, ToolResult) and str(part.result).startswith(("{", "[")):
            read.parts[place] = attrs.evolve(part, result=read_arguments(part.result))
    return read


def _usage(message: Any) -> dict[str, Any] | None:
    details = getattr(message, "response_metadata", None) or {}
    usage = getattr(message, "usage_metadata", None) or details.get("token_usage")
    return usage_of(usage, details.get("model_name") or details.get("model"))


def _identity(message: Any) -> Any:
    return getattr(message, "id", None) or id(message)


def _unpacked(chunk: Any) -> tuple[str | None, Any, bool] | None:
    """A chunk's mode if it says that, its data, and whether it is a subgraph's.

    Gives None for a chunk that has no form of LangGraph's own, such as a bare update.
    """
    if is_langchain_message(chunk):
        return "messages", chunk, False
    if _is_graph_output(chunk):
        return "values", _state_in(chunk), False
    if isinstance(chunk, tuple) and len(chunk) in (2, 3):
        if is_langchain_message(chunk[0]):
            return "messages", chunk, False
        # It has the subgraph's path, the mode or both, and then the data.
        if isinstance(chunk[0], tuple) or chunk[0] in _MODES:
            mode = chunk[-2] if isinstance(chunk[-2], str) else None
            return mode, chunk[-1], isinstance(chunk[0], tuple) and bool(chunk[0])
    if not isinstance(chunk, Mapping) or "data" not in chunk:
        return None
    if chunk.get("type") in _MODES and "ns" in chunk:  # It is a part of a stream of version 2.
        paused = chunk.get("interrupts")
        data = {**chunk["data"], INTERRUPT: paused} if paused else chunk["data"]
        return chunk["type"], data, bool(chunk["ns"])
    is_event = str(chunk.get("event")).startswith("on_") and "run_id" in chunk
    return ("events", chunk, False) if is_event else None


class _Chunks(list[Any]):
    """The pieces of one message that was streamed."""


class GraphSteps:
    """Gathers one turn from a graph's states and updates, and from messages whole or in chunks.

    The graph's own state says what the user was told. Tool calls are taken from everywhere, since
    a subgraph may keep its messages to itself and a node may remove some.
    """

    def __init__(self, asked: str | None, before: Sequence[Any] | None = None) -> None:
        """`before` is the messages of earlier turns. Without it, `asked` marks where they end."""
        self._asked = asked
        self._before = before
        self._known = set(map(_identity, before or ()))
        self._steps: dict[Any, Any] = {}
        """In order: each message's last version or its chunks, and each tool's last attempt."""
        self._wholes = 0
        self._unclear: Any = None
        self._written: set[str] = set()
        """The keys of the state that this turn wrote."""
        self.waited: list[ToolCall] = []
        """The calls of the turn before that have not run yet."""
        self.state: Mapping[str, Any] | None = None
        self.interrupts: list[Any] = []
        self.paused = False
        self.unrun: list[ToolCall] = []
        """Once it is finished, the calls that wait with a paused graph."""

    @staticmethod
    def knows(chunk: Any) -> bool:
        """Whether a chunk is surely a graph's, though a node may be named as a reply's part is."""
        updates = chunk.values() if isinstance(chunk, Mapping) else ()
        return bool(_unpacked(chunk)) or is_state(chunk) or any(map(_has_messages, updates))

    @staticmethod
    def could_know(chunk: Any) -> bool:
        """Whether a chunk that is nobody else's may be a graph's state, or its nodes' updates."""
        return isinstance(chunk, Mapping) and (
            _has_messages(chunk)
            or all(isinstance(update, Mapping | list | tuple | None) for update in chunk.values())
        )

    def add(self, chunk: Any) -> bool:
        """Take an item of any stream mode, and say whether it had any of the reply in it."""
        mode, data, nested = _unpacked(chunk) or (None, chunk, False)
        if mode == "events":
            return self._add_event(data)
        if mode not in (None, "values", "updates", "messages"):
            return False
        if not isinstance(data, Mapping):
            return self._add_messages([data[0] if isinstance(data, tuple) else data])
        if not nested:
            self.interrupts += data.get(INTERRUPT) or ()
            # A breakpoint, such as `interrupt_before`, shows as an update with no interrupt in it.
            self.paused = self.paused or bool(self.interrupts) or data.keys() == {INTERRUPT}
        if mode == "values" or (mode is None and _has_messages(data)):
            return self._add_state(data, nested)
        if mode is None:
            self._unclear = data
        messages: list[Any] = []
        for update in (update for updates in data.values() for update in as_list(updates)):
            if isinstance(update, Mapping):
                self._written.update(() if nested else update)
                # A node writes one message, a list, or an `Overwrite` that holds a list.
                written = update.get("messages") or []
                messages += self._of_this_turn(as_list(getattr(written, "value", written)))
        return self._add_messages(messages)

    def add_run(self, call: ToolCall) -> None:
        """Note that a tool ran. It becomes a call of its own if no model asked for it."""
        self._steps["run", call.id] = call

    def has_run(self, call_id: str | None) -> bool:
        return ("run", call_id) in self._steps

    def _add_state(self, state: Mapping[str, Any], nested: bool) -> bool:
        new = list(filter(is_langchain_message, self._of_this_turn(state.get("messages") or [])))
        if nested:
            # A subgraph may have a history of its own, which ends with the task that it was given.
            tasks = [place for place, message in enumerate(new) if _role(message) == "user"]
            self._add_messages(new[max(tasks, default=-1) + 1 :])
            return False
        if state.keys() != {INTERRUPT}:
            self.state = state
        return self._add_messages(new)

    def _add_event(self, event: Mapping[str, Any]) -> bool:
        """One of `astream_events`."""
        kind = event["event"]
        output = event["data"].get("output")
        if kind == "on_chain_end" and not event.get("parent_ids") and is_state(output):
            self.add(("values", output))
        elif kind in ("on_chat_model_end", "on_tool_end") and is_langchain_message(output):
            return self._add_messages([output])
        return bool(kind == "on_chat_model_stream" and event["data"]["chunk"].content)

    def _add_messages(self, messages: Iterable[Any]) -> bool:
        replies = _replies_among(filter(_is_any_message, messages))
        for message in replies:
            if getattr(message, "type", None) == "AIMessageChunk":
                # Chunks with no id are of one message until a whole one comes between them.
                chunks = self._steps.setdefault(message.id or ("chunks", self._wholes), _Chunks())
                if isinstance(chunks, _Chunks):
                    chunks.append(message)
            else:
                self._steps[_identity(message)] = message
                self._wholes += 1
        return any(
            getattr(one, "content", True) or getattr(one, "tool_calls", ()) for one in replies
        )

    def _of_this_turn(self, messages: Sequence[Any]) -> Sequence[Any]:
        if self._before is not None:
            is_old = map(operator.eq, self._before, messages)
            start = sum(itertools.takewhile(bool, is_old))
            return [one for one in messages[start:] if _identity(one) not in self._known]
        # A graph may write messages in the user's name too, such as a critic's.
        questions = [place for place, message in enumerate(messages) if _role(message) == "user"]
        asked = [place for place in questions if _read(messages[place]).text == self._asked]
        return messages[max(asked or questions or [-1]) + 1 :]

    def finish(self) -> list[Reply]:
        if self._unclear is not None and not (self._steps or self.state or self.interrupts):
            raise ValueError(f"a chunk of the stream has the unknown keys {list(self._unclear)}")
        reply = self._read_steps()
        if self.paused:
            self._add_pause(reply)
        elif (structured := self._fresh("structured_response")) is not None:
            reply.answer = as_data(structured)
            self._drop_output_tool(reply, type(structured).__name__)
        elif not any(message.text for message in reply.messages):
            reply.answer = as_data(self._fresh("answer"))
        return [reply]

    def _read_steps(self) -> Reply:
        steps = {
            key: functools.reduce(operator.add, step) if isinstance(step, _Chunks) else step
            for key, step in self._steps.items()
        }
        told = steps
        if self.state is not None:
            kept = _replies_among(self._of_this_turn(self.state.get("messages") or []))
            told = {_identity(message): message for message in kept}
            # The state has a plain message again, once the graph has made an object of it.
            steps = {key: step for key, step in steps.items() if not is_message(step)} | told
        read = {key: _read(step) for key, step in steps.items() if not isinstance(step, ToolCall)}
        # A message that a node wrote itself has no details, and cost nothing.
        usages = [
            message.usage
            for key, message in read.items()
            if message.usage or getattr(steps[key], "response_metadata", None)
            if message.role == "assistant"
        ]
        messages = self._with_runs(steps | _without_private_words(read, told))
        # The last message that the user saw says how the turn ended.
        said = [read[key] for key in read if key in told and read[key].role == "assistant"]
        return Reply(messages + [attrs.evolve(last, parts=[]) for last in said[-1:]], usages)

    def _with_runs(self, steps: dict[Any, Message | ToolCall]) -> list[Message]:
        """The messages, with what is known of the tools that ran for a model or without one."""
        messages = [step for step in steps.values() if isinstance(step, Message)]
        requested = self.waited + calls_in(messages)
        by_id = {call.id: call for call in requested}
        by_name: dict[str, collections.deque[ToolCall]] = collections.defaultdict(collections.deque)
        for asked in requested:
            if not self.has_run(asked.id):  # A node may run it by its arguments, without its id.
                by_name[asked.name].append(asked)
        answered = {result.id for result in results_in(messages)}
        ordered = []
        outcomes: list[Part] = []
        for run in steps.values():
            if isinstance(run, Message):
                ordered.append(run)
                continue
            call = by_id.get(run.id) or (by_name[run.name].popleft() if by_name[run.name] else None)
            if call is None:
                ordered.append(Message("assistant", [run]))
            elif call.id not in answered:
                outcomes.append(ToolResult(run.result, call.id, call.name, run.status))
            elif run.status == "error":  # A node may tell the model of it as of any result.
                outcomes.append(ToolResult(id=call.id, name=call.name, status="error"))
        return [*ordered, Message("tool", outcomes)]

    def _add_pause(self, reply: Reply) -> None:
        """Every call that has not run waits with the graph. An interrupt's value is a question."""
        reply.paused = True
        done = {result.id for result in results_in(reply.messages) if result.status != "pending"}
        calls = {call.id: call for call in self.waited + calls_in(reply.messages)}
        self.unrun = [one for one in calls.values() if one.id not in done and not one.has_result]
        held = (ToolResult(id=call.id, name=call.name, status="pending") for call in self.unrun)
        reply.messages.append(Message("tool", list(held)))
        for value in {digest(snapshot(one.value)): one.value for one in self.interrupts}.values():
            if isinstance(value, str):
                reply.messages.append(Message("assistant", [value]))
            elif not _calls_in_review(value):
                reply.answer = as_data(value)

    def _drop_output_tool(self, reply: Reply, class_name: str) -> None:
        """The model gave its structured response by calling a made-up tool, which is no action."""
        names = {class_name}
        for result in results_in(reply.messages):
            if str(result.result).startswith("Returning structured response"):
                names.add(str(result.name))
        calls = calls_in(reply.messages)
        was_watched = self._before is not None
        if was_watched and calls and calls[-1].arguments == reply.answer:
            names.add(calls[-1].name)
        names -= {run.name for run in self._steps.values() if isinstance(run, ToolCall)}
        for message in reply.messages:
            message.parts = [p for p in message.parts if getattr(p, "name", None) not in names]

    def _fresh(self, key: str) -> Any:
        """A value of the state, unless it is known to be left over from an earlier turn."""
        is_stale = self._before is not None and key not in self._written
        return None if is_stale or self.state is None else self.state.get(key)


def _replies_among(messages: Iterable[Any]) -> list[Any]:
    return [message for message in messages if _role(message) in ("assistant", "tool")]


def _without_private_words(read: dict[Any, Message], told: Container[Any]) -> dict[Any, Message]:
    """The turn's messages, where those that the user never saw give only their calls."""
    shown = {_call_key(part) for key in read if key in told for part in read[key].parts}
    messages = dict(read)
    for key, message in read.items():
        if key not in told:
            parts = [part for part in message.without_text().parts if _call_key(part) not in shown]
            shown.update(map(_call_key, parts))
            messages[key] = Message(message.role, parts)
    return messages


def _call_key(part: Part) -> Any:
    if isinstance(part, ToolCall):
        return digest([part.id, part.name, part.arguments])
    return digest([part.id, part.result]) if isinstance(part, ToolResult) else None


def _calls_in_review(value: Any) -> list[Mapping[str, Any]]:
    """The calls that an interrupt of LangChain's `HumanInTheLoopMiddleware` asks about."""
    if not isinstance(value, Mapping):
        return []
    return [value] if value.get("type") == "tool_approval" else value.get("action_requests", [])


class LangGraphChat(AgentChat):
    """One conversation with a compiled graph that has `messages` in its state.

    `state` is further input for the first turn. `config` and `options`, such as `context`, go to
    the graph with each turn. The conversation has a `thread_id` of its own. A plain `interrupt`
    returns the user's next message, or their answer to an approval as True or False.
    """

    def __init__(
        self,
        graph: Any,
        *,
        state: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        greeting: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(greeting, options)
        self._options |= {"stream_mode": ["updates", "values"], "subgraphs": True}
        channels = getattr(graph, "channels", ["messages"])
        if not hasattr(graph, "astream") or "messages" not in channels:
            raise SetupError(
                'LangGraphChat needs "messages" in the state of a compiled graph; call its '
                f"compile() first, or write a session that calls this {type(graph).__name__}"
            )
        configurable = (config or {}).get("configurable", {})
        if "thread_id" in configurable:
            raise SetupError(
                "LangGraphChat makes each conversation's thread_id; remove it from config"
            )
        thread = {"thread_id": str(uuid.uuid4())}
        self.config = {**(config or {}), "configurable": {**configurable, **thread}}
        """For the graph's own methods, such as `get_state`."""
        self.state: Mapping[str, Any] = {}
        """The graph's state after the last turn."""
        self._graph = graph
        self._checkpointer: Any = getattr(graph, "checkpointer", None)
        self._unsent = dict(state or {})
        self._watcher = _watcher_class()()

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        converted = _langchain("messages").convert_to_messages(messages)
        self._unsent["messages"] = [*self._unsent.get("messages", ()), *converted]

    async def _say(self, text: str) -> None:
        asked = _langchain("messages").HumanMessage(text, id=str(uuid.uuid4()))
        new = [*self._unsent.get("messages", ()), asked]
        before = [*self.state.get("messages", ()), *new]
        self._watcher.start_turn(GraphSteps(None, before), denied=[])
        if self._checkpointer:
            return await self._run({**self._unsent, "messages": new})
        # The state is carried from turn to turn, as a checkpointer would carry it.
        return await self._run({**self.state, **self._unsent, "messages": before})

    async def _resume(self, paused: GraphSteps, approved: bool, text: str | None) -> None:
        import asyncio

        if not self._checkpointer:
            raise SetupError(
                "the graph paused at an interrupt, and cannot resume without a checkpointer; "
                "compile it with checkpointer=InMemorySaver()"
            )
        steps = GraphSteps(None, list(self.state.get("messages", ())))
        steps.waited = paused.unrun
        # A tool that asked by itself tells the model of a no as it would tell of any result.
        denied = self._watcher.interrupted if not approved and text is None else []
        self._watcher.start_turn(steps, [call for call in paused.unrun if call.name in denied])
        answers = {one.id: _resume_value(one.value, approved, text) for one in paused.interrupts}
        if answers:
            command = importlib.import_module("langgraph.types").Command(resume=answers)
            return await self._run(command)
        if not approved:
            await asyncio.to_thread(self._pass_over_node, paused.unrun, text)
        return await self._run(None)

    def _pass_over_node(self, calls: list[ToolCall], text: str | None) -> None:
        """At a breakpoint, a no means that the next node does not run, and the model is told so."""
        kinds = _langchain("messages")
        if text and not calls:
            self._graph.update_state(self.config, {"messages": [kinds.HumanMessage(text)]})
            return
        told = []
        for call in calls:
            said = f"User rejected the tool call for `{call.name}`"
            said += f" with reason: {text}" if text else "."
            told.append(kinds.ToolMessage(said, tool_call_id=call.id, status="error"))
        node = self._graph.get_state(self.config).next[0]
        self._graph.update_state(self.config, {"messages": told}, node)

    async def _run(self, given: Any) -> None:
        import asyncio

        steps = self._watcher.steps
        callbacks = {"callbacks": [self._watcher]}
        config = _langchain("runnables.config").merge_configs(self.config, callbacks)
        try:
            if hasattr(self._checkpointer, "aget_tuple"):
                await self._checkpointer.aget_tuple(self.config)
        except NotImplementedError:  # Some checkpointers, like `SqliteSaver`, are only sync.
            chunks = self._graph.stream(given, config, **self._options)
            await asyncio.to_thread(lambda: [steps.add(chunk) for chunk in chunks])
            return
        async for chunk in self._graph.astream(given, config, **self._options):
            steps.add(chunk)

    def _reply(self, result: None) -> Reply:
        steps = self._watcher.steps
        self.state = {k: v for k, v in (steps.state or {}).items() if not k.startswith("__")}
        self._unsent = {}
        self._paused = steps if steps.paused else None
        return self._reply_before(None)

    def _reply_before(self, error: Any) -> Reply:
        reply: Reply = self._watcher.steps.finish()[0]
        # The callbacks also see the models whose messages never reach the state.
        reply.usages = self._watcher.usages or reply.usages
        denials = (ToolResult(id=call.id, status="denied") for call in self._watcher.denied)
        reply.messages.append(Message("tool", list(denials)))
        return reply

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are those of the graph's tool nodes, and any that a model was offered."""
        own = {tool.name: _schema_of(tool) for tool in _tools_in(self._graph)}
        # A graph with no tool node may run any tool from a node of its own.
        tools = own | self._watcher.tools if own else None
        return {"tools": tools, "instructions": self._watcher.instructions}

    def tool_functions(self) -> Mapping[str, Any]:
        return {
            tool.name: function
            for tool in _tools_in(self._graph)
            if (function := getattr(tool, "coroutine", None) or getattr(tool, "func", None))
        }


def _resume_value(asked: Any, approved: bool, text: str | None) -> Any:
    """What an interrupt is resumed with, given the value with which it paused."""
    calls = _calls_in_review(asked)
    if not calls:
        return approved if text is None else text
    decision = {"type": "approve" if approved else "reject", **({"message": text} if text else {})}
    return {"decisions": [decision] * len(calls)} if "action_requests" in asked else decision


def _tools_in(graph: Any) -> Iterator[Any]:
    """The tools of a graph's tool nodes, and of its subgraphs'."""
    for node in getattr(graph, "nodes", {}).values():
        yield from getattr(getattr(node, "bound", None), "tools_by_name", {}).values()
        for subgraph in getattr(node, "subgraphs", ()):
            yield from _tools_in(subgraph)


def _schema_of(tool: Any) -> dict[str, Any]:
    return {"type": "object", "properties": snapshot(tool.args), "description": tool.description}


def _langchain(module: str) -> Any:
    return importlib.import_module(f"langchain_core.{module}")


@functools.cache
def _watcher_class() -> Any:
    return type("Watcher", (_Watcher, _langchain("callbacks").BaseCallbackHandler), {})


class _Watcher:
    """LangChain's callbacks: every model's tokens and tools, and every tool that ran."""

    run_inline = True

    def __init__(self) -> None:
        self.tools: dict[str, Any] = {}
        self.instructions: str | None = None
        self._finished: set[str | None] = set()
        """The ids of the calls that earlier turns have recorded with their outcomes."""
        self._counts: dict[Any, collections.Counter[str]] = {}
        """For each task of the graph, how often its present attempt has made each call."""

    def start_turn(self, steps: GraphSteps, denied: list[ToolCall]) -> None:
        self.steps = steps
        self.denied = denied
        self.usages: list[dict[str, Any] | None] = []
        self.interrupted: list[str] = []
        """The names of the tools that paused at an `interrupt` of their own."""
        self._running: dict[Any, ToolCall] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, **more: Any) -> None:
        self.tools |= read_tools((more.get("invocation_params") or {}).get("tools")) or {}
        prompts = (one.text for one in messages[0] if getattr(one, "type", None) == "system")
        self.instructions = self.instructions or next(map(str, prompts), None)

    def on_llm_end(self, response: Any, **_: Any) -> None:
        self.usages += [_usage(getattr(one[0], "message", None)) for one in response.generations]

    def on_chain_start(self, serialized: Any, inputs: Any, **more: Any) -> None:
        """A node that is retried, or resumed, starts over as the same task."""
        if any(tag.startswith("graph:step:") for tag in more.get("tags") or ()):
            self._counts.pop(_task_of(more), None)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: Any, **more: Any) -> None:
        inputs = more.get("inputs")
        arguments = {"input": input_str} if inputs is None else snapshot(inputs)
        name = (serialized or more)["name"]
        self.tools.setdefault(name, None)
        call_id = more.get("tool_call_id")
        if call_id is None:
            # No model asked for it. Its place in its task gives each attempt of it the same id.
            content = digest([_task_of(more), name, arguments])
            counts = self._counts.setdefault(_task_of(more), collections.Counter())
            counts[content] += 1
            call_id = f"{content}/{counts[content]}"
            if call_id in self._finished and not self.steps.has_run(call_id):
                return
        self._running[run_id] = ToolCall(name, arguments, call_id)
        self.steps.add_run(self._running[run_id])

    def on_tool_end(self, output: Any, *, run_id: Any, **_: Any) -> None:
        status = "error" if getattr(output, "status", None) == "error" else "ok"
        self._end(run_id, status=status, result=tool_result(getattr(output, "content", output)))

    def on_tool_error(self, error: BaseException, *, run_id: Any, **_: Any) -> None:
        signals = importlib.import_module("langgraph.errors")
        if not isinstance(error, signals.GraphBubbleUp):
            self._end(run_id, status="error", result=str(error))
        elif isinstance(error, signals.GraphInterrupt) and run_id in self._running:
            self.interrupted.append(self._running[run_id].name)
            self.steps.add_run(attrs.evolve(self._running[run_id], status="pending"))

    def _end(self, run_id: Any, **outcome: Any) -> None:
        if (call := self._running.get(run_id)) is not None:
            self.steps.add_run(attrs.evolve(call, **outcome))
            self._finished.add(call.id)


def _task_of(callback: Mapping[str, Any]) -> Any:
    return (callback.get("metadata") or {}).get("langgraph_checkpoint_ns")
