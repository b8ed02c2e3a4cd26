"""LangChain's messages, LangGraph's states and streams, and the ready session for a graph."""

from __future__ import annotations

import collections
import functools
import importlib
import operator
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.integrations.chat import Chat, keep_steps
from oloproof.messages.fields import as_list, dumped, own_fields, tool_result
from oloproof.messages.fold import Reply
from oloproof.messages.own import read_beside_messages, understanding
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
        if is_langchain_message(reply) or _is_graph_output(reply):
            return True
        if isinstance(reply, list):
            return any(map(is_langchain_message, reply)) and all(map(_is_any_message, reply))
        fields = own_fields(reply)
        return fields is not None and "answer" not in fields and is_state(fields)

    def read(self, reply: Any) -> Reply:
        steps = GraphSteps(self._asked)
        if _is_graph_output(reply):
            steps.add(reply)
        elif is_langchain_message(reply) or isinstance(reply, list):
            steps.add(("values", {"messages": as_list(reply)}))
        else:
            steps.add(("values", own_fields(reply)))
        (read,) = steps.finish()
        # One message may be only the last of a run, so it does not show that no call was made.
        read.calls_reported = not is_langchain_message(reply) or bool(calls_in(read.messages))
        beside = {key: item for key, item in (steps.state or {}).items() if key not in _OWN_KEYS}
        return read_beside_messages(read, beside)


def is_state(value: Any) -> bool:
    """Whether a value is a graph's state. A log's row has `messages` too, but as plain data."""
    messages = value.get("messages") if isinstance(value, Mapping) else None
    if not isinstance(messages, list | tuple):
        return False
    is_graphs = INTERRUPT in value or "structured_response" in value
    return any(map(_is_any_message if is_graphs else is_langchain_message, messages))


def is_graph_chunk(chunk: Any) -> bool:
    """Whether a chunk is surely a graph's, though a node may have the name of a reply's part."""
    if not isinstance(chunk, Mapping):
        return GraphSteps.knows(chunk)
    updates = (update for update in chunk.values() if isinstance(update, Mapping))
    return is_state(chunk) or any(isinstance(update.get("messages"), list) for update in updates)


def is_langchain_message(value: Any) -> bool:
    return (
        isinstance(getattr(value, "type", None), str)
        and hasattr(value, "content")
        and (hasattr(value, "additional_kwargs") or hasattr(value, "response_metadata"))
    )


def role_in(message: Any) -> str | None:
    if is_langchain_message(message):
        return role_of(getattr(message, "role", message.type))
    return "user" if isinstance(message, str) else read_any_message(message).role


def read_any_message(message: Any) -> Message:
    """A LangChain message, or any other form of message that a graph's state may hold."""
    if not is_langchain_message(message):
        return read_message(dumped(message))
    notes = getattr(message, "additional_kwargs", {})
    fields = {name: getattr(message, name, None) for name in _FIELDS}
    fields["role"] = role_in(message) or message.type
    fields["additional_kwargs"] = {name: notes[name] for name in _VENDOR_FIELDS if name in notes}
    read = read_message(snapshot(fields))
    read.parts = [_with_data_as_result(part) for part in read.parts]
    read.usage = langchain_usage(message)
    details = details_of(message)
    reason = (
        details.get("finish_reason") or details.get("stop_reason") or details.get("done_reason")
    )
    reason = "incomplete" if details.get("status") == "incomplete" else reason
    read.finish_reason = None if reason is None else str(reason)
    return read


def _with_data_as_result(part: Part) -> Part:
    """LangChain turns what a tool returned into JSON text."""
    if isinstance(part, ToolResult) and str(part.result).startswith(("{", "[")):
        return attrs.evolve(part, result=read_arguments(part.result))
    return part


def langchain_usage(message: Any) -> dict[str, Any] | None:
    details = details_of(message)
    usage = getattr(message, "usage_metadata", None) or details.get("token_usage")
    return usage_of(usage, details.get("model_name") or details.get("model"))


def details_of(message: Any) -> dict[str, Any]:
    return getattr(message, "response_metadata", None) or {}


def _is_any_message(value: Any) -> bool:
    return is_langchain_message(value) or is_message(value)


def _identity(message: Any) -> Any:
    return getattr(message, "id", None) or id(message)


class GraphSteps:
    """Gathers one turn from a graph's states and updates, and from messages whole or in chunks.

    The graph's own state says what the user was told. Tool calls are taken from everywhere, since
    a subgraph may keep its messages to itself and a node may remove some.
    """

    def __init__(self, asked: str | None, before: Sequence[Any] | None = None) -> None:
        """`before` is the messages of earlier turns. Without it, `asked` marks where they end."""
        self._asked = asked
        self._before = before
        self._known = {_identity(message) for message in before or ()}
        self._seen: list[Any] = []
        """Messages, lists of one message's chunks, and the ids of the tools that ran."""
        self.runs: dict[str, ToolCall] = {}
        """The tools that ran, by the ids of their calls, each as its last attempt ended."""
        self.waited: list[ToolCall] = []
        """The calls of the turn before that have not run yet."""
        self._chunks: dict[Any, list[Any]] = {}
        self._unclear: Any = None
        self._written: set[str] = set()
        """The keys of the state that this turn wrote."""
        self.state: Mapping[str, Any] | None = None
        self.interrupts: list[Any] = []
        self.paused = False

    @staticmethod
    def knows(chunk: Any) -> bool:
        if isinstance(chunk, tuple):
            return len(chunk) in (2, 3) and (
                is_langchain_message(chunk[0]) or isinstance(chunk[0], tuple) or chunk[0] in _MODES
            )
        if not isinstance(chunk, Mapping):
            return is_langchain_message(chunk) or _is_graph_output(chunk)
        return (
            _is_part(chunk)
            or _is_event(chunk)
            or isinstance(chunk.get("messages"), list | tuple)
            or all(isinstance(update, Mapping | list | tuple | None) for update in chunk.values())
        )

    def add(self, chunk: Any) -> bool:
        """Take an item of any stream mode, and say whether it had any of the reply in it."""
        if _is_graph_output(chunk):
            return self._add("values", {**chunk.value, INTERRUPT: chunk.interrupts})
        if isinstance(chunk, Mapping) and _is_part(chunk):
            self.interrupts += chunk.get("interrupts") or ()
            return self._add(chunk["type"], chunk["data"], nested=bool(chunk["ns"]))
        if isinstance(chunk, Mapping) and _is_event(chunk):
            return self._add_event(chunk)
        if not isinstance(chunk, tuple) or is_langchain_message(chunk[0]):
            return self._add(None, chunk)
        # A tuple has the subgraph's path, the mode or both, and then the data.
        mode = chunk[-2] if isinstance(chunk[-2], str) else None
        return self._add(mode, chunk[-1], nested=isinstance(chunk[0], tuple) and bool(chunk[0]))

    def add_run(self, call: ToolCall) -> None:
        """Note that a tool ran. It becomes a call of its own if no model asked for it."""
        if call.id not in self.runs:
            self._seen.append(call.id)
        self.runs[str(call.id)] = call

    def _add(self, mode: str | None, data: Any, nested: bool = False) -> bool:
        if mode not in (None, "values", "updates", "messages"):
            return False
        if not isinstance(data, Mapping):
            return self._add_messages([data[0] if isinstance(data, tuple) else data])
        if not nested:
            self.interrupts += data.get(INTERRUPT) or ()
            # A breakpoint, such as `interrupt_before`, shows as an update with no interrupt in it.
            self.paused = self.paused or data.keys() == {INTERRUPT}
        if mode == "values" or (mode is None and isinstance(data.get("messages"), list | tuple)):
            return self._add_state(data, nested)
        if mode is None:
            self._unclear = data
        messages = []
        for updates in data.values():
            for update in filter(_is_mapping, as_list(updates)):
                if not nested:
                    self._written.update(update)
                messages += self._of_this_turn(_messages_in(update))
        return self._add_messages(messages)

    def _add_state(self, state: Mapping[str, Any], nested: bool) -> bool:
        new = list(filter(is_langchain_message, self._of_this_turn(state.get("messages") or [])))
        if nested:
            # A subgraph may have a history of its own, which ends with the task that it was given.
            tasks = [place for place, message in enumerate(new) if role_in(message) == "user"]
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
            self._add("values", output)
        elif kind in ("on_chat_model_end", "on_tool_end") and is_langchain_message(output):
            return self._add_messages([output])
        return bool(kind == "on_chat_model_stream" and event["data"]["chunk"].content)

    def _add_messages(self, messages: list[Any]) -> bool:
        shows = False
        for message in messages:
            if not _is_any_message(message):
                continue
            if role_in(message) not in ("assistant", "tool"):
                continue
            if getattr(message, "type", None) == "AIMessageChunk":
                self._add_chunk(message)
            else:
                self._chunks.pop(None, None)
                self._seen.append(message)
            shows = shows or bool(getattr(message, "content", True) or _calls_of(message))
        return shows

    def _add_chunk(self, chunk: Any) -> None:
        if chunk.id not in self._chunks:
            self._chunks[chunk.id] = []
            self._seen.append(self._chunks[chunk.id])
        self._chunks[chunk.id].append(chunk)

    def _of_this_turn(self, messages: Sequence[Any]) -> list[Any]:
        if self._before is not None:
            start = 0
            for old, new in zip(self._before, messages, strict=False):
                if old != new:
                    break
                start += 1
            return [
                message for message in messages[start:] if _identity(message) not in self._known
            ]
        # A graph may write messages in the user's name too, such as a critic's.
        questions = [place for place, message in enumerate(messages) if role_in(message) == "user"]
        asked = [place for place in questions if _text(messages[place]) == self._asked]
        return list(messages[max(asked or questions or [-1]) + 1 :])

    def finish(self) -> list[Reply]:
        if self._unclear is not None and not (self._seen or self.state or self.interrupts):
            raise ValueError(f"a chunk of the stream has the unknown keys {list(self._unclear)}")
        steps, told = self._steps()
        read = {key: read_any_message(step) for key, step in steps.items() if step is not None}
        # A message that a node wrote itself has no details, and cost nothing.
        usages = [
            message.usage
            for key, message in read.items()
            if message.role == "assistant" and (message.usage or details_of(steps[key]))
        ]
        reply = Reply(self._with_runs(steps, _without_private_words(read, told)), usages)
        said = [read[key] for key in read if key in told and read[key].role == "assistant"]
        if said:
            reply.messages.append(attrs.evolve(said[-1], parts=[]))
        if self.paused or self.interrupts:
            self._add_pause(reply)
        elif (structured := self._fresh("structured_response")) is not None:
            reply.answer = as_data(structured)
            self._drop_output_tool(reply, type(structured).__name__)
        elif not any(message.text for message in reply.messages):
            reply.answer = as_data(self._fresh("answer"))
        return [reply]

    def _steps(self) -> tuple[dict[Any, Any], set[Any]]:
        """Each message once, in its last version, and the keys of those that the user saw.

        A tool that ran has a key of its own among them, with None for a message.
        """
        steps: dict[Any, Any] = {}
        for step in self._seen:
            if isinstance(step, list):
                step = functools.reduce(operator.add, step)
            if isinstance(step, str):
                steps["run", step] = None
            # The state has the same message again, once the graph has made an object of it.
            elif self.state is None or is_langchain_message(step):
                steps[_identity(step)] = step
        if self.state is None:
            return steps, set(steps)
        kept = self._of_this_turn(self.state.get("messages") or [])
        told = {_identity(one): one for one in kept if role_in(one) in ("assistant", "tool")}
        return steps | told, set(told)

    def _with_runs(self, steps: dict[Any, Any], read: dict[Any, Message]) -> list[Message]:
        """The messages, with what is known of the tools that ran for a model or without one."""
        requested = self.waited + calls_in(read.values())
        by_id = {call.id: call for call in requested}
        by_name: dict[str, collections.deque[ToolCall]] = collections.defaultdict(collections.deque)
        for asked in requested:
            if asked.id not in self.runs:  # A node may run it by its arguments, without its id.
                by_name[asked.name].append(asked)
        answered = {part.id for part in results_in(read.values())}
        ordered = []
        outcomes = []
        for key, step in steps.items():
            if step is not None:
                ordered.append(read[key])
                continue
            run = self.runs[key[1]]
            call = by_id.get(run.id) or (by_name[run.name].popleft() if by_name[run.name] else None)
            if call is None:
                ordered.append(Message("assistant", [run]))
            elif call.id not in answered:
                outcomes.append(ToolResult(run.result, call.id, call.name, run.status))
            elif run.status == "error":  # A node may tell the model of it as of any result.
                outcomes.append(ToolResult(id=call.id, name=call.name, status="error"))
        return [*ordered, Message("tool", list(outcomes))]

    def _add_pause(self, reply: Reply) -> None:
        """Every call that has not run waits with the graph. An interrupt's value is a question."""
        reply.paused = True
        held = [
            ToolResult(id=call.id, name=call.name, status="pending") for call in self.unrun(reply)
        ]
        reply.messages.append(Message("tool", list(held)))
        values = {digest(snapshot(one.value)): one.value for one in self.interrupts}
        for value in values.values():
            if isinstance(value, str):
                reply.messages.append(Message("assistant", [value]))
            elif not _calls_in_review(value):
                reply.answer = as_data(value)

    def unrun(self, reply: Reply) -> list[ToolCall]:
        """The calls of this turn and the one before that have no outcome."""
        results = results_in(reply.messages)
        done = {result.id for result in results if result.status != "pending"}
        calls = self.waited + calls_in(reply.messages)
        unrun = {c.id: c for c in calls if c.id not in done and not c.has_result}
        return list(unrun.values())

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
        names -= {run.name for run in self.runs.values()}
        for message in reply.messages:
            message.parts = [p for p in message.parts if getattr(p, "name", None) not in names]

    def _fresh(self, key: str) -> Any:
        """A value of the state, unless it is known to be left over from an earlier turn."""
        is_stale = self._before is not None and key not in self._written
        return None if is_stale or self.state is None else self.state.get(key)


def _without_private_words(read: dict[Any, Message], told: set[Any]) -> dict[Any, Message]:
    """The turn's messages, where those that the user never saw give only their calls."""
    shown = {_call_key(part) for key in told if key in read for part in read[key].parts}
    messages = {}
    for key, message in read.items():
        parts = message.parts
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


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def _messages_in(update: Mapping[str, Any]) -> list[Any]:
    """What a node wrote to `messages`: one message, a list, or an `Overwrite` that holds a list."""
    written = update.get("messages") or []
    return as_list(getattr(written, "value", written))


def _calls_of(message: Any) -> Any:
    return getattr(message, "tool_calls", None) or getattr(message, "tool_call_chunks", None)


def _text(message: Any) -> str | None:
    return message if isinstance(message, str) else read_any_message(message).text


def _is_graph_output(value: Any) -> bool:
    return hasattr(value, "interrupts") and isinstance(getattr(value, "value", None), Mapping)


def _is_part(chunk: Mapping[str, Any]) -> bool:
    return chunk.get("type") in _MODES and "ns" in chunk and "data" in chunk


def _is_event(chunk: Mapping[str, Any]) -> bool:
    return str(chunk.get("event")).startswith("on_") and "run_id" in chunk and "data" in chunk


class LangGraphChat(Chat):
    """One conversation with a compiled graph that has `messages` in its state.

    `state` is further input for the first turn. `config` and `options`, such as `context`, go to
    the graph with each turn. The conversation has a `thread_id` of its own.
    """

    runs_tools = True

    def __init__(
        self,
        graph: Any,
        *,
        state: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        greeting: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(greeting)
        if not hasattr(graph, "astream"):
            fix = "call its compile() first" if hasattr(graph, "compile") else "give it one"
            raise SetupError(
                f"LangGraphChat takes a compiled graph; found {type(graph).__name__}, so {fix}"
            )
        if "messages" not in getattr(graph, "channels", ("messages",)):
            raise SetupError(
                'LangGraphChat needs "messages" in the graph\'s state; for another graph, write a '
                "session that calls it"
            )
        configurable = dict((config or {}).get("configurable", {}))
        if "thread_id" in configurable:
            raise SetupError(
                "LangGraphChat gives each conversation its own thread_id; remove it from config"
            )
        configurable["thread_id"] = str(uuid.uuid4())
        self.config = {**(config or {}), "configurable": configurable}
        """For the graph's own methods, such as `get_state`."""
        self.state: Mapping[str, Any] = {}
        """The graph's state after the last turn."""
        self._graph = graph
        self._options = options
        self._unsent = dict(state or {})
        self._watcher = _watcher_class()()
        self._paused = False
        self._interrupts: list[Any] = []
        self._waiting: list[ToolCall] = []

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        converted = _langchain("messages").convert_to_messages(messages)
        self._unsent["messages"] = [*self._unsent.get("messages", ()), *converted]

    async def ask(self, text: str) -> dict[str, Any]:
        """Run the graph on a message.

        If the graph is paused at a plain `interrupt`, the message resumes it. If calls wait for
        approval in any other way, it denies them.
        """
        if self._paused:
            return await self._resume(False, text)
        asked = _langchain("messages").HumanMessage(text, id=str(uuid.uuid4()))
        new = [*self._unsent.get("messages", ()), asked]
        before = [*self.state.get("messages", ()), *new]
        if getattr(self._graph, "checkpointer", None):
            return await self._run({**self._unsent, "messages": new}, before)
        # The state is carried from turn to turn, as a checkpointer would carry it.
        return await self._run({**self.state, **self._unsent, "messages": before}, before)

    async def answer_approval(self, approved: bool) -> dict[str, Any]:
        """Approve or deny what the graph is paused for. A plain `interrupt` returns `approved`."""
        return await self._resume(approved, None)

    async def _resume(self, approved: bool, text: str | None) -> dict[str, Any]:
        if not getattr(self._graph, "checkpointer", None):
            raise SetupError(
                "the graph paused at an interrupt, and cannot resume without a checkpointer; "
                "compile it with checkpointer=InMemorySaver()"
            )
        before = list(self.state.get("messages", ()))
        if not self._interrupts:
            if not approved:
                await self._pass_over_node(text)
            return await self._run(None, before)
        answers = {one.id: _resume_value(one.value, approved, text) for one in self._interrupts}
        # A tool that asked by itself tells the model of a no as it would tell of any result.
        is_denied = not approved and text is None
        denied = self._watcher.interrupted if is_denied else []
        command = importlib.import_module("langgraph.types").Command(resume=answers)
        return await self._run(command, before, denied)

    async def _pass_over_node(self, text: str | None) -> None:
        """At a breakpoint, a no means that the next node does not run, and the model is told so."""
        import asyncio

        kinds = _langchain("messages")
        reason = f" with reason: {text}" if text else "."
        told = [
            kinds.ToolMessage(
                f"User rejected the tool call for `{call.name}`{reason}",
                tool_call_id=call.id,
                status="error",
            )
            for call in self._waiting
        ]
        if not told and text:
            update = {"messages": [kinds.HumanMessage(text)]}
            await asyncio.to_thread(self._graph.update_state, self.config, update)
            return
        state = await asyncio.to_thread(self._graph.get_state, self.config)
        await asyncio.to_thread(
            self._graph.update_state, self.config, {"messages": told}, state.next[0]
        )

    async def _run(
        self, given: Any, before: list[Any], denied: Sequence[str] = ()
    ) -> dict[str, Any]:
        import asyncio

        steps = GraphSteps(None, before)
        steps.waited = self._waiting
        self._watcher.start_turn(steps)
        callbacks = {"callbacks": [self._watcher]}
        config = _langchain("runnables.config").merge_configs(self.config, callbacks)
        options = {**self._options, "stream_mode": ["updates", "values"], "subgraphs": True}
        try:
            if await self._saves_synchronously():
                chunks = self._graph.stream(given, config, **options)
                await asyncio.to_thread(lambda: [steps.add(chunk) for chunk in chunks])
            else:
                async for chunk in self._graph.astream(given, config, **options):
                    steps.add(chunk)
        except Exception as error:
            keep_steps(error, lambda: self._reply(steps, denied))
            raise
        with understanding("LangGraphChat"):
            reply = self._reply(steps, denied)
        self.state = {k: v for k, v in (steps.state or {}).items() if not k.startswith("__")}
        self._unsent = {}
        self._paused = reply.paused
        self._interrupts = steps.interrupts
        self._waiting = steps.unrun(reply) if reply.paused else []
        return reply.mapping()

    def _reply(self, steps: GraphSteps, denied: Sequence[str]) -> Reply:
        (reply,) = steps.finish()
        # The callbacks also see the models whose messages never reach the state.
        reply.usages = self._watcher.usages or reply.usages
        denials = [
            ToolResult(id=call.id, status="denied") for call in steps.waited if call.name in denied
        ]
        reply.messages.append(Message("tool", list(denials)))
        return reply

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are those of the graph's tool nodes, and any that a model was offered."""
        own = {tool.name: _schema_of(tool) for tool in _tools_in(self._graph)}
        # A graph with no tool node may run any tool from a node of its own.
        tools = own | self._watcher.tools if own else None
        return {"tools": tools, "instructions": self._watcher.instructions}

    def tool_functions(self) -> Mapping[str, Any]:
        functions = {
            tool.name: getattr(tool, "coroutine", None) or getattr(tool, "func", None)
            for tool in _tools_in(self._graph)
        }
        return {name: function for name, function in functions.items() if function}

    async def _saves_synchronously(self) -> bool:
        """Whether the checkpointer, like `SqliteSaver`, has no async methods."""
        checkpointer: Any = getattr(self._graph, "checkpointer", None)
        if not hasattr(checkpointer, "aget_tuple"):
            return False
        try:
            await checkpointer.aget_tuple(self.config)
        except NotImplementedError:
            return True
        return False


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
        self._finished: set[str] = set()
        """The ids of the calls that earlier turns have recorded with their outcomes."""
        self._counts: dict[Any, collections.Counter[str]] = {}
        """For each task of the graph, how often its present attempt has made each call."""
        self.start_turn(GraphSteps(None))

    def start_turn(self, steps: GraphSteps) -> None:
        self.usages: list[dict[str, Any] | None] = []
        self.interrupted: list[str] = []
        """The names of the tools that paused at an `interrupt` of their own."""
        self._steps = steps
        self._running: dict[Any, ToolCall] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, **more: Any) -> None:
        self.tools |= read_tools((more.get("invocation_params") or {}).get("tools")) or {}
        prompts = (one.text for one in messages[0] if getattr(one, "type", None) == "system")
        self.instructions = self.instructions or next(map(str, prompts), None)

    def on_llm_end(self, response: Any, **_: Any) -> None:
        for choices in response.generations:
            self.usages.append(langchain_usage(getattr(choices[0], "message", None)))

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
            if call_id in self._finished and call_id not in self._steps.runs:
                return
        self._running[run_id] = ToolCall(name, arguments, call_id)
        self._steps.add_run(self._running[run_id])

    def on_tool_end(self, output: Any, *, run_id: Any, **_: Any) -> None:
        status = "error" if getattr(output, "status", None) == "error" else "ok"
        self._end(run_id, status=status, result=tool_result(getattr(output, "content", output)))

    def on_tool_error(self, error: BaseException, *, run_id: Any, **_: Any) -> None:
        signals = importlib.import_module("langgraph.errors")
        if not isinstance(error, signals.GraphBubbleUp):
            self._end(run_id, status="error", result=str(error))
        elif isinstance(error, signals.GraphInterrupt) and run_id in self._running:
            self.interrupted.append(self._running[run_id].name)
            self._steps.add_run(attrs.evolve(self._running[run_id], status="pending"))

    def _end(self, run_id: Any, **outcome: Any) -> None:
        if (call := self._running.get(run_id)) is not None:
            self._steps.add_run(attrs.evolve(call, **outcome))
            self._finished.add(str(call.id))


def _task_of(callback: Mapping[str, Any]) -> Any:
    return (callback.get("metadata") or {}).get("langgraph_checkpoint_ns")
