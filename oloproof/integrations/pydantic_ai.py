"""Pydantic AI: the reader of its results and events, and the ready session."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import attrs

from oloproof.integrations.chat import (
    NOT_WATCHED,
    STILL_RUNNING,
    UNWATCHED_AGENT,
    Chat,
    final_answer,
    keep_steps,
    unaccounted_usage,
)
from oloproof.messages.fields import tool_result
from oloproof.messages.fold import Reply
from oloproof.messages.own import understanding
from oloproof.messages.parts import read_arguments
from oloproof.messages.read import OUTPUT_TOOL, read_pydantic_step
from oloproof.messages.records import Message, ToolResult
from oloproof.messages.usage import usage_of
from oloproof.messages.vendors import CUT_OFF
from oloproof.model.codec import as_data, snapshot
from oloproof.model.conversation import PARAGRAPH, ToolCall
from oloproof.model.errors import SetupError, Unavailable

_DROPPED = "an agent ran more tools than its messages show, as when its history is shortened"
_OUTPUT_FUNCTION = "a run's result does not show whether an output function acted"
_WATCHER: contextvars.ContextVar[_Watcher] = contextvars.ContextVar("oloproof_pydantic_ai")


class AgentResultReader:
    """Reads the result of a run that no session of ours watched."""

    def claims(self, reply: Any) -> bool:
        has_output = hasattr(reply, "output") or hasattr(reply, "stream_output")
        return has_output and hasattr(reply, "new_messages")

    def read(self, reply: Any) -> Reply:
        if not hasattr(reply, "output"):
            reply = getattr(reply, "_streamed_run_result", reply)  # The sync one only wraps it.
            if not reply.is_complete:
                raise Unavailable("the run was still streaming when the session returned it")
            reply = reply.result
        steps = reply.new_messages()
        read = _reply([(step, True) for step in steps], reply.output)
        read.usages = [*(read.usages or ()), *unaccounted_usage(reply.usage, read.usages or [])]
        parts = [part for step in steps for part in step.parts]
        returns = sum(part.part_kind == "tool-return" and not _is_output(part) for part in parts)
        outputs = [part for part in parts if part.part_kind == "tool-call" and _is_output(part)]
        if reply.usage.tool_calls > returns:
            read.unseen_calls = f"{UNWATCHED_AGENT}; use PydanticAIChat"
        elif outputs and not _is_made_of(read.answer, outputs[-1]):
            read.unseen_calls = f"{_OUTPUT_FUNCTION}; use PydanticAIChat"
        return read


class AgentEvents:
    """The events of a run. The last has the whole result, so the others only tell the time."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._is_open = False

    @staticmethod
    def knows(chunk: Any) -> bool:
        return hasattr(chunk, "event_kind")

    def add(self, event: Any) -> bool:
        self._is_open = event.event_kind != "agent_run_result"
        if not self._is_open:
            self._replies.append(AgentResultReader().read(event.result))
        return bool(event.event_kind == "part_start" and event.part.part_kind != "thinking")

    def close(self) -> None:
        """The application may yield the run's result itself, in place of the last event."""
        self._is_open = False

    def finish(self) -> list[Reply]:
        if self._is_open:
            raise Unavailable(CUT_OFF)
        return self._replies


def _is_output(part: Any) -> bool:
    """A structured output comes as a call of a tool that Pydantic AI made up, and is no action."""
    return getattr(part, "tool_kind", None) == "output"


def _is_made_of(output: Any, call: Any) -> bool:
    """Whether an output has the fields that the model gave, as a function's result need not."""
    given = read_arguments(as_data(call.args))
    if given == {"response": output}:  # An output that is no object is wrapped in one.
        return True
    return isinstance(output, dict) and isinstance(given, dict) and given.keys() <= output.keys()


def _reply(steps: list[tuple[Any, bool]], output: Any) -> Reply:
    """The turn for some steps in order of time, each with whether it is the outer run's."""
    responses = [step for step, is_outer in steps if is_outer and step.kind == "response"]
    messages = []
    usages = []
    for step, is_outer in steps:
        for message in _read_step(step):
            if step.kind == "response":
                usages.append(message.usage)
            # An inner agent speaks to the outer one. An earlier response without a call is an
            # output that a validator sent back, which nobody saw.
            is_told = is_outer and (message.calls or (responses and step is responses[-1]))
            if message.role in ("assistant", "tool"):
                messages.append(message if is_told else message.without_text())
    if not _is_deferred(output):
        return Reply(messages, usages, final_answer(output, messages))
    held = [ToolResult(id=one.tool_call_id, status="pending") for one in _deferred_calls(output)]
    return Reply([*messages, Message("tool", list(held))], usages)


def _is_deferred(output: Any) -> bool:
    return type(output).__name__ == "DeferredToolRequests"


def _deferred_calls(requests: Any) -> list[Any]:
    """The calls that wait for approval, and those that wait for the application to run them."""
    return [*requests.approvals, *requests.calls]


def _read_step(step: Any) -> list[Message]:
    """A request to the model or its response, by way of the form that it has in a log."""
    if isinstance(step, _OutputFunction):
        return [Message("tool", [step.call])]
    parts = []
    for part in step.parts:
        is_prompt = step.kind == "request" and not getattr(part, "tool_name", None)
        if not is_prompt and not _is_output(part):
            names = ("part_kind", "tool_name", "tool_call_id", "tool_kind", "outcome", "transcript")
            data = {name: getattr(part, name, None) for name in names}
            data["args"] = as_data(getattr(part, "args", None))
            data["content"] = tool_result(getattr(part, "content", None))
            parts.append(data)
    about = {name: getattr(step, name, None) for name in ("kind", "finish_reason", "state")}
    if step.kind == "response":
        about["usage"] = usage_of(step.usage, step.model_name)
    return read_pydantic_step({**about, "parts": parts})


class PydanticAIChat(Chat):
    """One conversation with an agent. `options`, such as `deps`, go to `run` with each turn."""

    runs_tools = True

    def __init__(self, agent: Any, *, greeting: str | None = None, **options: Any) -> None:
        super().__init__(greeting)
        if not hasattr(agent, "run_sync"):
            raise SetupError(
                f"PydanticAIChat takes a pydantic_ai.Agent; found {type(agent).__name__}"
            )
        for name in ("message_history", "conversation"):
            if name in options:
                raise SetupError(f"PydanticAIChat keeps the history itself; remove {name}=")
        self._agent = agent
        self._options = options
        self._messages: list[Any] = []
        self._lacks_system_prompt = False
        self._requests: Any = None
        """The calls that the last run left waiting."""
        self._offered: dict[str, Any] = {}

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        kinds = importlib.import_module("pydantic_ai.messages")
        tools = {}
        for message in messages:
            content = message["content"]
            if message["role"] == "assistant":
                parts = [] if content is None else [kinds.TextPart(content)]
                for call in message.get("tool_calls", ()):
                    name = call["function"]["name"]
                    tools[call["id"]] = name
                    parts.append(
                        kinds.ToolCallPart(name, call["function"]["arguments"], call["id"])
                    )
                self._messages.append(kinds.ModelResponse(parts))
                continue
            if message["role"] == "tool":
                call_id = message["tool_call_id"]
                part = kinds.ToolReturnPart(tools[call_id], content, call_id)
            elif message["role"] == "system":
                part = kinds.SystemPromptPart(content)
            else:
                part = kinds.UserPromptPart(content)
            self._messages.append(kinds.ModelRequest([part]))
        self._lacks_system_prompt = True

    async def ask(self, text: str) -> dict[str, Any]:
        """Run the agent on a message. If calls wait for approval, the message denies them."""
        if self._requests is None:
            return await self._run(text, {})
        return await self._resume(importlib.import_module("pydantic_ai").ToolDenied(text))

    async def answer_approval(self, approved: bool) -> dict[str, Any]:
        """Approve or deny every call that waits."""
        return await self._resume(approved)

    async def _resume(self, answer: Any) -> dict[str, Any]:
        if self._requests.calls:
            raise Unavailable(
                f'the agent left "{self._requests.calls[0].tool_name}" for the application to run, '
                "which PydanticAIChat cannot do; write a session that gives it the result"
            )
        approvals = {call.tool_call_id: answer for call in self._requests.approvals}
        results = self._requests.build_results(approvals=approvals)
        return await self._run(None, {"deferred_tool_results": results})

    async def _run(self, text: str | None, more: dict[str, Any]) -> dict[str, Any]:
        watcher = _Watcher(self._offered)
        self._requests = None
        try:
            with watcher.watching():
                history = [*await self._system_prompt(text), *self._messages]
                options = {**self._options, **more, "message_history": history}
                options["capabilities"] = [*(options.get("capabilities") or ()), watcher.outer]
                result = await self._agent.run(text, **options)
        except Exception as error:
            errors = importlib.import_module("pydantic_ai.exceptions")
            if not isinstance(error, errors.ContentFilterError):
                keep_steps(error, lambda: watcher.reply(None))
                raise
            return attrs.evolve(watcher.reply(None), refusal=error.message).mapping()
        with understanding("PydanticAIChat"):
            reply = watcher.reply(result)
        self._messages = result.all_messages()
        self._lacks_system_prompt = False
        self._requests = result.output if _is_deferred(result.output) else None
        return reply.mapping()

    async def _system_prompt(self, text: str | None) -> list[Any]:
        """Given any history, an agent assumes that its system prompt is in there already."""
        if not self._lacks_system_prompt:
            return []
        given = {name: self._options[name] for name in ("deps", "model") if name in self._options}
        parts = await self._agent.system_prompt_parts(prompt=text, **given)
        request = importlib.import_module("pydantic_ai.messages").ModelRequest
        return [request(parts)] if parts else []

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are the agent's functions, and any that a model was offered."""
        own = {name: _schema_of(tool.tool_def) for name, tool in self._function_tools().items()}
        requests = [step for step in self._messages if step.kind == "request"][:1]
        parts = (part for step in requests for part in step.parts)
        prompts = [part.content for part in parts if part.part_kind == "system-prompt"]
        prompts += [step.instructions for step in self._messages if step.kind == "request"][-1:]
        return {
            "tools": own | self._offered if self._messages else None,
            "instructions": PARAGRAPH.join(filter(None, prompts)) or None,
        }

    def tool_functions(self) -> Mapping[str, Any]:
        return {name: tool.function for name, tool in self._function_tools().items()}

    def _function_tools(self) -> dict[str, Any]:
        toolsets = (getattr(toolset, "tools", None) for toolset in self._agent.toolsets)
        return {
            k: tool for tools in toolsets if isinstance(tools, dict) for k, tool in tools.items()
        }


def _schema_of(definition: Any) -> dict[str, Any]:
    about = {"description": definition.description} if definition.description else {}
    return {**snapshot(definition.parameters_json_schema), **about}


@attrs.define
class _OutputFunction:
    """A step of our own. An output function acts as a tool does, but no message says so."""

    call: ToolCall
    kind = "function"


class _Watcher:
    """The runs of one turn. The outer one need not be the first, since a hook may run another."""

    def __init__(self, offered: dict[str, Any]) -> None:
        self.offered = offered
        """The tools that any model was offered in the conversation."""
        self.outer = _capability_class()(self)
        """Given to the outer run, which is known by it."""
        self._runs: list[tuple[Any, bool]] = []
        self._unfinished = 0
        self._steps: dict[int, tuple[Any, bool]] = {}
        """Every run's steps by their identity, each with whether it is the outer run's."""
        self._usages: dict[int, tuple[Any, int]] = {}
        """Each usage by its identity, since runs may share one, with its tool calls at first."""
        self._failures: list[ToolResult] = []
        self._lock = threading.Lock()  # A sync tool runs its agent on another thread.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _wrap_agent()
        token = _WATCHER.set(self)
        try:
            yield
        finally:
            _WATCHER.reset(token)

    @contextlib.contextmanager
    def following(self, run: Any, is_outer: bool) -> Iterator[None]:
        """Looking at every run when any starts or ends puts their steps in the order of time."""
        usage = run.ctx.state.usage
        with self._lock:
            self._take_new_steps()
            self._runs.append((run, is_outer))
            self._unfinished += 1
            self._usages.setdefault(id(usage), (usage, usage.tool_calls))
        try:
            yield
        finally:
            with self._lock:
                self._take_new_steps()
                self._unfinished -= 1

    def _take_new_steps(self) -> None:
        for run, is_outer in self._runs:
            for step in run.new_messages():
                self._steps.setdefault(id(step), (step, is_outer))

    def note_output_function(self, step: _OutputFunction) -> None:
        with self._lock:
            self._take_new_steps()
            self._steps[id(step)] = (step, False)

    def note_failure(self, call: Any) -> None:
        """A tool's exception ends its run, so no message has it."""
        self._failures.append(ToolResult(id=call.tool_call_id, name=call.tool_name, status="error"))

    def reply(self, result: Any) -> Reply:
        """The turn so far. `result` is the outer run's, or None if that raised an exception."""
        with self._lock:
            steps = list(self._steps.values())
            unseen = self._why_unseen()
        if unseen == NOT_WATCHED and result is not None:
            steps = [(step, True) for step in result.new_messages()]
        reply = _reply(steps, None if result is None else result.output)
        reply.messages.append(Message("tool", list(self._failures)))
        reply.unseen_calls = unseen
        return reply

    def _why_unseen(self) -> str | None:
        if not any(is_outer for _, is_outer in self._runs):
            return NOT_WATCHED
        if self._unfinished:
            return STILL_RUNNING
        ran = sum(usage.tool_calls - before for usage, before in self._usages.values())
        return _DROPPED if ran > self._tools_seen_to_run() else None

    def _tools_seen_to_run(self) -> int:
        """At most how many of the tool calls that the usages count are in the steps."""
        # A run that failed has calls with no result, and one that resumed has results with no call.
        kinds: dict[bool, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for step, is_outer in self._steps.values():
            parts = getattr(step, "parts", ())
            kinds[is_outer].update(part.part_kind for part in parts if not _is_output(part))
        return sum(max(found["tool-call"], found["tool-return"]) for found in kinds.values())


class _Capability:
    """Pydantic AI's hooks for one run, which tell the watcher what no message does."""

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    async def before_model_request(self, context: Any, request: Any) -> Any:
        given = request.model_request_parameters
        self._watcher.offered |= {one.name: _schema_of(one) for one in given.function_tools}
        named = [one for one in given.output_tools if not one.name.startswith(OUTPUT_TOOL)]
        self._watcher.offered |= {one.name: _schema_of(one) for one in named}
        self._watcher.offered |= {one.kind: None for one in given.native_tools}
        return request

    async def on_tool_execute_error(
        self, context: Any, *, call: Any, error: Exception, **_: Any
    ) -> Any:
        self._watcher.note_failure(call)
        raise error

    async def wrap_output_process(
        self, context: Any, *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        # A function that takes the model's plain text only shapes the answer.
        if (
            not output_context.has_function
            or output_context.mode == "text"
            or context.partial_output
        ):
            return await handler(output)
        asked = output_context.tool_call
        is_named = asked is not None and not asked.tool_name.startswith(OUTPUT_TOOL)
        name = asked.tool_name if is_named else output_context.function_name or OUTPUT_TOOL
        arguments = tool_result(output) if asked is None else read_arguments(as_data(asked.args))
        step = _OutputFunction(ToolCall(name, arguments, status="error"))
        self._watcher.note_output_function(step)
        self._watcher.offered.setdefault(name, None)
        result = await handler(output)
        step.call = ToolCall(name, arguments, result=tool_result(result))
        return result


@functools.cache
def _capability_class() -> Any:
    base = importlib.import_module("pydantic_ai.capabilities").AbstractCapability
    return type("Watch", (_Capability, base), {})


@functools.cache
def _wrap_agent() -> None:
    """Every way to run an agent goes through `iter`. Outside a watched turn, it is unchanged."""
    agent_class = importlib.import_module("pydantic_ai").Agent
    iterate = agent_class.iter

    @functools.wraps(iterate)
    @contextlib.asynccontextmanager
    async def watched(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        if (watcher := _WATCHER.get(None)) is None:
            async with iterate(*arguments, **options) as run:
                yield run
            return
        given = options.get("capabilities") or ()
        is_outer = any(capability is watcher.outer for capability in given)
        if not is_outer:
            options["capabilities"] = [*given, _capability_class()(watcher)]
        async with iterate(*arguments, **options) as run:
            with watcher.following(run, is_outer):
                yield run

    agent_class.iter = watched
