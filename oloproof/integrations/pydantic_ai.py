"""Pydantic AI: the reader of its results and events, and the ready session."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import threading
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from oloproof.integrations.chat import (
    UNWATCHED_AGENT,
    AgentChat,
    Watcher,
    final_answer,
    unaccounted_usage,
)
from oloproof.messages.fields import tool_result
from oloproof.messages.fold import Reply
from oloproof.messages.parts import read_arguments
from oloproof.messages.read import OUTPUT_TOOL, read_pydantic_step
from oloproof.messages.records import Message, ToolResult
from oloproof.messages.vendors import CUT_OFF
from oloproof.model.codec import as_data, snapshot
from oloproof.model.conversation import PARAGRAPH, ToolCall
from oloproof.model.errors import SetupError, Unavailable

_DROPPED = "an agent ran more tools than its messages show, as when its history is shortened"
_OUTPUT_FUNCTION = "a run's result does not show whether an output function acted"
_STEP_FIELDS = ("kind", "finish_reason", "state", "usage", "model_name")
_PART_FIELDS = ("part_kind", "tool_name", "tool_call_id", "tool_kind", "outcome", "transcript")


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
        outputs = [part for part in parts if part.part_kind == "tool-call" and _is_output(part)]
        if reply.usage.tool_calls > _kinds_in(steps)["tool-return"]:
            read.unseen_calls = f"{UNWATCHED_AGENT}; use PydanticAIChat"
        elif outputs and not _is_made_of(read.answer, outputs[-1]):
            read.unseen_calls = f"{_OUTPUT_FUNCTION}; use PydanticAIChat"
        return read


class AgentEvents:
    """The events of a run. The last has the whole result, so the others only tell the time."""

    def __init__(self) -> None:
        self._results: dict[int, Any] = {}
        """Each run's result by its identity, since it may come in an event and again alone."""
        self._is_open = False

    @staticmethod
    def knows(chunk: Any) -> bool:
        """The application may yield the run's result itself, in place of the last event."""
        return hasattr(chunk, "event_kind") or AgentResultReader().claims(chunk)

    def add(self, event: Any) -> bool:
        kind = getattr(event, "event_kind", None)
        self._is_open = kind not in (None, "agent_run_result")
        if not self._is_open:
            result = event.result if kind else event
            self._results[id(result)] = result
        return kind is None or (kind == "part_start" and event.part.part_kind != "thinking")

    def finish(self) -> list[Reply]:
        if self._is_open:
            raise Unavailable(CUT_OFF)
        return list(map(AgentResultReader().read, self._results.values()))


def _is_output(part: Any) -> bool:
    """A structured output comes as a call of a tool that Pydantic AI made up, and is no action."""
    return getattr(part, "tool_kind", None) == "output"


def _kinds_in(steps: Iterable[Any]) -> collections.Counter[str]:
    parts = (part for step in steps for part in step.parts)
    return collections.Counter(part.part_kind for part in parts if not _is_output(part))


def _is_made_of(output: Any, call: Any) -> bool:
    """Whether an output has the fields that the model gave, as a function's result need not."""
    given = read_arguments(as_data(call.args))
    if given == {"response": output}:  # An output that is no object is wrapped in one.
        return True
    return isinstance(output, dict) and isinstance(given, dict) and given.keys() <= output.keys()


def _reply(steps: list[tuple[Any, bool | None]], output: Any) -> Reply:
    """The turn for some steps in order of time, each with whether it is the outer run's.

    A step that has None for that is a `Message` of our own.
    """
    responses = [step for step, is_outer in steps if is_outer and step.kind == "response"]
    messages = []
    usages = []
    for step, is_outer in steps:
        for message in [step] if is_outer is None else _read_step(step):
            if message.role == "assistant":
                usages.append(message.usage)
            # An inner agent speaks to the outer one. An earlier response without a call is an
            # output that a validator sent back, which nobody saw.
            is_told = is_outer and (message.calls or (responses and step is responses[-1]))
            messages.append(message if is_told else message.without_text())
    if not _is_deferred(output):
        return Reply(messages, usages, final_answer(output, messages))
    # Some calls wait for approval, and others for the application to run them.
    waiting = [*output.approvals, *output.calls]
    held = Message("tool", [ToolResult(id=one.tool_call_id, status="pending") for one in waiting])
    return Reply([*messages, held], usages)


def _is_deferred(output: Any) -> bool:
    return type(output).__name__ == "DeferredToolRequests"


def _read_step(step: Any) -> list[Message]:
    """A request to the model or its response, by way of the form that it has in a log."""
    parts = []
    for part in step.parts:
        is_prompt = step.kind == "request" and not getattr(part, "tool_name", None)
        if not is_prompt and not _is_output(part):
            data = {name: getattr(part, name, None) for name in _PART_FIELDS}
            data["args"] = as_data(getattr(part, "args", None))
            data["content"] = tool_result(getattr(part, "content", None))
            parts.append(data)
    about = {name: getattr(step, name, None) for name in _STEP_FIELDS}
    return read_pydantic_step({**about, "parts": parts})


class PydanticAIChat(AgentChat):
    """One conversation with an agent. `options`, such as `deps`, go to `run` with each turn."""

    _own_memory = ("message_history", "conversation")

    def __init__(self, agent: Any, *, greeting: str | None = None, **options: Any) -> None:
        super().__init__(greeting, options)
        if not hasattr(agent, "run_sync"):
            found = type(agent).__name__
            raise SetupError(f"PydanticAIChat takes a pydantic_ai.Agent; found {found}")
        self._agent = agent
        self._messages: list[Any] = []
        self._lacks_system_prompt = False
        self._offered: dict[str, Any] = {}

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        kinds = importlib.import_module("pydantic_ai.messages")
        tools: dict[str, str] = {}
        for message in messages:
            content = message["content"]
            if message["role"] == "assistant":
                step = kinds.ModelResponse([] if content is None else [kinds.TextPart(content)])
            elif call_id := message.get("tool_call_id"):
                step = kinds.ModelRequest([kinds.ToolReturnPart(tools[call_id], content, call_id)])
            elif message["role"] == "system":
                step = kinds.ModelRequest([kinds.SystemPromptPart(content)])
            else:
                step = kinds.ModelRequest([kinds.UserPromptPart(content)])
            for call in message.get("tool_calls", ()):
                name = tools[call["id"]] = call["function"]["name"]
                arguments = call["function"]["arguments"]
                step.parts.append(kinds.ToolCallPart(name, arguments, call["id"]))
            self._messages.append(step)
        self._lacks_system_prompt = True

    async def _say(self, text: str) -> Any:
        return await self._run(text)

    async def _resume(self, paused: Any, approved: bool, text: str | None) -> Any:
        if paused.calls:
            raise Unavailable(
                f'the agent left "{paused.calls[0].tool_name}" for the application to run, '
                "which PydanticAIChat cannot do; write a session that gives it the result"
            )
        denial = importlib.import_module("pydantic_ai").ToolDenied
        answer = approved if text is None else denial(text)
        approvals = {call.tool_call_id: answer for call in paused.approvals}
        results = paused.build_results(approvals=approvals)
        return await self._run(None, deferred_tool_results=results)

    async def _run(self, text: str | None, **more: Any) -> Any:
        _wrap_agent()
        self._watcher = _Watcher(self._offered)
        options = self._options | more
        options["capabilities"] = [*(options.get("capabilities") or ()), self._watcher.outer]
        with self._watcher.watching():
            # Given any history, an agent assumes that its system prompt is in there already.
            if self._lacks_system_prompt:
                given = {name: options[name] for name in ("deps", "model") if name in options}
                if parts := await self._agent.system_prompt_parts(prompt=text, **given):
                    request = importlib.import_module("pydantic_ai.messages").ModelRequest(parts)
                    self._messages.insert(0, request)
                self._lacks_system_prompt = False
            return await self._agent.run(text, message_history=list(self._messages), **options)

    def _reply(self, result: Any) -> Reply:
        self._messages = result.all_messages()
        self._paused = result.output if _is_deferred(result.output) else None
        return self._watcher.reply(result)

    def _reply_before(self, error: Any) -> Reply:
        reply = self._watcher.reply(None)
        if isinstance(error, importlib.import_module("pydantic_ai.exceptions").ContentFilterError):
            reply.refusal = error.message
        return reply

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are the agent's functions, and any that a model was offered."""
        own = _schemas_of(tool.tool_def for tool in self._function_tools().values())
        requests = [step for step in self._messages if step.kind == "request"]
        parts = (part for step in requests[:1] for part in step.parts)
        prompts = [part.content for part in parts if part.part_kind == "system-prompt"]
        prompts += [step.instructions for step in requests[-1:]]
        return {
            "tools": own | self._offered if self._messages else None,
            "instructions": PARAGRAPH.join(filter(None, prompts)) or None,
        }

    def tool_functions(self) -> Mapping[str, Any]:
        return {name: tool.function for name, tool in self._function_tools().items()}

    def _function_tools(self) -> Mapping[str, Any]:
        toolsets = (getattr(toolset, "tools", None) for toolset in self._agent.toolsets)
        return collections.ChainMap(*(tools for tools in toolsets if isinstance(tools, dict)))


def _schemas_of(definitions: Iterable[Any]) -> dict[str, Any]:
    schemas = {}
    for tool in definitions:
        about = {"description": tool.description} if tool.description else {}
        schemas[tool.name] = snapshot(tool.parameters_json_schema) | about
    return schemas


class _Watcher(Watcher):
    """The runs of one turn. The outer one need not be the first, since a hook may run another."""

    def __init__(self, offered: dict[str, Any]) -> None:
        super().__init__()
        self.offered = offered
        """The tools that any model was offered in the conversation."""
        self.outer = _capability_class()(self)
        """Given to the outer run, which is known by it."""
        self._runs: list[tuple[Any, bool]] = []
        self._steps: dict[int, tuple[Any, bool | None]] = {}
        """Every run's steps by their identity, as `_reply` takes them."""
        self._usages: dict[int, tuple[Any, int]] = {}
        """Each usage by its identity, since runs may share one, with its tool calls at first."""
        self._lock = threading.Lock()  # A sync tool runs its agent on another thread.

    @contextlib.contextmanager
    def following_run(self, run: Any, is_outer: bool) -> Iterator[None]:
        usage = run.ctx.state.usage
        self.note()
        self._runs.append((run, is_outer))
        self._usages.setdefault(id(usage), (usage, usage.tool_calls))
        with self.following(is_outer):
            try:
                yield
            finally:
                self.note()

    def note(self, *own: Message) -> None:
        """Take every run's new steps, and then ours. That puts them in the order of time."""
        with self._lock:
            for run, is_outer in self._runs:
                for step in run.new_messages():
                    self._steps.setdefault(id(step), (step, is_outer))
            self._steps |= {id(message): (message, None) for message in own}

    def reply(self, result: Any) -> Reply:
        """The turn so far. `result` is the outer run's, or None if that raised an exception."""
        with self._lock:
            steps = list(self._steps.values())
        if not self.is_watched and result is not None:
            steps = [(step, True) for step in result.new_messages()]
        reply = _reply(steps, None if result is None else result.output)
        ran = sum(usage.tool_calls - before for usage, before in list(self._usages.values()))
        # A run that failed has calls with no result, and one that resumed has results with no call.
        sides = [_kinds_in(step for step, of in steps if of is side) for side in (True, False)]
        seen = sum(max(kinds["tool-call"], kinds["tool-return"]) for kinds in sides)
        reply.unseen_calls = self.why_unseen() or (_DROPPED if ran > seen else None)
        return reply


class _Capability:
    """Pydantic AI's hooks for one run, which tell the watcher what no message does."""

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    async def before_model_request(self, context: Any, request: Any) -> Any:
        given = request.model_request_parameters
        named = [one for one in given.output_tools if not one.name.startswith(OUTPUT_TOOL)]
        self._watcher.offered |= _schemas_of([*given.function_tools, *named])
        self._watcher.offered |= {one.kind: None for one in given.native_tools}
        return request

    async def on_tool_execute_error(self, context: Any, *, call: Any, error: Any, **_: Any) -> Any:
        """A tool's exception ends its run, so no message has it."""
        failure = ToolResult(id=call.tool_call_id, name=call.tool_name, status="error")
        self._watcher.note(Message("tool", [failure]))
        raise error

    async def wrap_output_process(
        self, context: Any, *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        """An output function acts as a tool does, unless it only shapes the model's plain text."""
        acts = output_context.has_function and output_context.mode != "text"
        if not acts or context.partial_output:
            return await handler(output)
        asked = output_context.tool_call
        is_named = asked is not None and not asked.tool_name.startswith(OUTPUT_TOOL)
        name = asked.tool_name if is_named else output_context.function_name or OUTPUT_TOOL
        arguments = tool_result(output) if asked is None else read_arguments(as_data(asked.args))
        message = Message("tool", [ToolCall(name, arguments, status="error")])
        self._watcher.note(message)
        self._watcher.offered.setdefault(name, None)
        result = await handler(output)
        message.parts = [ToolCall(name, arguments, result=tool_result(result))]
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
        watcher = _Watcher.current()
        given = options.get("capabilities") or ()
        is_outer = watcher is not None and any(one is watcher.outer for one in given)
        if watcher is not None and not is_outer:
            options["capabilities"] = [*given, _capability_class()(watcher)]
        async with iterate(*arguments, **options) as run:
            with watcher.following_run(run, is_outer) if watcher else contextlib.nullcontext():
                yield run

    agent_class.iter = watched
