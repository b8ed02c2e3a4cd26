"""The OpenAI Agents SDK: the reader of its results and events, and the ready session."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from oloproof.integrations.chat import (
    UNWATCHED_AGENT,
    AgentChat,
    Watcher,
    final_answer,
    unaccounted_usage,
)
from oloproof.messages.fields import dumped, tool_result
from oloproof.messages.fold import Reply
from oloproof.messages.read import read_message
from oloproof.messages.records import Message, ToolResult, results_in
from oloproof.messages.usage import usage_of
from oloproof.messages.vendors import ResponseEvents
from oloproof.model.codec import snapshot
from oloproof.model.conversation import CallStatus
from oloproof.model.errors import SetupError, Unavailable

_USE_THE_SESSION = f"{UNWATCHED_AGENT}; use OpenAIAgentsChat"
_OWN_MEMORY = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")
# The items of a run that the SDK makes itself. The others repeat what a model gave.
_OUTCOMES = ("tool_call_output_item", "handoff_output_item", "mcp_approval_response_item")


class RunResultReader:
    """Reads the result of a run that no session of ours watched."""

    def claims(self, reply: Any) -> bool:
        return hasattr(reply, "new_items") and hasattr(reply, "final_output")

    def read(self, reply: Any) -> Reply:
        if not getattr(reply, "is_complete", True):
            raise Unavailable("the run was still streaming when the session returned it")
        # A handoff's input filter takes calls out of the run's items, but not out of these.
        outputs = (output for response in reply.raw_responses for output in response.output)
        messages = [read_message(dumped(output)) for output in outputs]
        messages.append(Message("tool", [*_results_in(reply), *_held_back(reply)]))
        # The result does not name its model. The agent's may not be it, if a `RunConfig` chose one.
        usages = [usage_of(response.usage) for response in reply.raw_responses]
        rest = unaccounted_usage(reply.context_wrapper.usage, usages)
        unseen = _USE_THE_SESSION if rest or _ran_an_agent(reply.new_items) else None
        answer = final_answer(reply.final_output, messages)
        return Reply(messages, usages + rest, answer, unseen_calls=unseen)


class RunEvents:
    """The events of a run that was passed on without its result."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._responses = ResponseEvents()

    @staticmethod
    def knows(chunk: Any) -> bool:
        return str(getattr(chunk, "type", "")).endswith(("_stream_event", "raw_response_event"))

    def add(self, event: Any) -> bool:
        if event.type == "raw_response_event":
            return self._responses.add(dumped(event.data))
        if event.type == "run_item_stream_event":
            self._items.append(event.item)
        return False

    def finish(self) -> list[Reply]:
        usages = [usage for reply in self._responses.finish() for usage in reply.usages or ()]
        unseen = _USE_THE_SESSION if _ran_an_agent(self._items) else None
        return [Reply([_read_item(item) for item in self._items], usages, unseen_calls=unseen)]


def _ran_an_agent(items: Iterable[Any]) -> bool:
    origins = (getattr(item, "tool_origin", None) for item in items)
    return any(origin and origin.type == "agent_as_tool" for origin in origins)


def _read_item(item: Any) -> Message:
    if item.type == "tool_approval_item":
        return Message("tool", [_marked(item, "pending")])
    message = read_message(dumped(item.raw_item))
    # The SDK gives the model `str(value)`, which for a dict is Python and not JSON. Text, and its
    # own `ToolOutput` classes, reach the model as they are.
    output = item.output if item.type == "tool_call_output_item" else ""
    if not isinstance(output, str) and not type(output).__name__.startswith("ToolOutput"):
        result = tool_result(output)
        message.parts = [attrs.evolve(part, result=result) for part in results_in([message])]
    return message


def _results_in(run: Any) -> list[ToolResult]:
    return results_in(_read_item(item) for item in run.new_items if item.type in _OUTCOMES)


def _held_back(run: Any) -> list[ToolResult]:
    """Marks the calls that wait for approval, and those that a tool's guardrail rejected."""
    marks = [_marked(item, "pending") for item in getattr(run, "interruptions", ())]
    verdicts = (one.output.behavior for one in run.tool_input_guardrail_results)
    rejections = [one["message"] for one in verdicts if one["type"] == "reject_content"]
    for item in run.new_items:
        if item.type == "tool_call_output_item" and any(item.output is one for one in rejections):
            marks.append(_marked(item, "denied"))
    return marks


def _marked(item: Any, status: CallStatus) -> ToolResult:
    """What gives a status to the call that an item is about."""
    fields = item.raw_item if isinstance(item.raw_item, dict) else vars(item.raw_item)
    call_id = fields.get("call_id") or fields.get("id")
    return ToolResult(id=call_id, name=getattr(item, "tool_name", None), status=status)


class OpenAIAgentsChat(AgentChat):
    """One conversation with an agent. After a handoff, the next turn goes to the new agent.

    `options`, such as `context` and `max_turns`, go to `Runner.run` with each turn.
    """

    _own_memory = _OWN_MEMORY

    def __init__(self, agent: Any, *, greeting: str | None = None, **options: Any) -> None:
        super().__init__(greeting, options)
        if not hasattr(agent, "handoffs"):
            found = type(agent).__name__
            raise SetupError(f"OpenAIAgentsChat takes an agents.Agent; found {found}")
        self._agent = agent
        self._items: list[Any] = []
        self._watcher = _Watcher(agent)

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            if message["role"] == "tool":
                output = {"call_id": message["tool_call_id"], "output": message["content"]}
                self._items.append({"type": "function_call_output", **output})
            elif message["content"] is not None:
                self._items.append({"role": message["role"], "content": message["content"]})
            for call in message.get("tool_calls", ()):
                made = {"call_id": call["id"], **call["function"]}
                self._items.append({"type": "function_call", **made})

    async def _say(self, text: str) -> Any:
        self._watcher.answered.clear()
        self._given = [*self._items, {"role": "user", "content": text}]
        return await self._run(self._given, self._options, [])

    async def _resume(self, paused: Any, approved: bool, text: str | None) -> Any:
        self._given = paused.to_state()
        for item in paused.interruptions:
            if approved:
                self._given.approve(item)
            else:
                self._given.reject(item, rejection_message=text)
        denials = [] if approved else [_marked(item, "denied") for item in paused.interruptions]
        # The state has the context, together with the answers.
        options = {name: value for name, value in self._options.items() if name != "context"}
        return await self._run(self._given, options, denials)

    async def _run(self, given: Any, options: dict[str, Any], marks: list[ToolResult]) -> Any:
        _wrap_sdk()
        hooks = self._watcher.start_turn(options, marks)
        with self._watcher.watching():
            runner = importlib.import_module("agents").Runner
            return await runner.run(self._agent, given, **options | {"hooks": hooks})

    def _reply(self, result: Any) -> Reply:
        self._items = result.to_input_list()
        self._agent = result.last_agent
        self._paused = result if result.interruptions else None
        reply = self._watcher.reply(result)
        return attrs.evolve(reply, answer=final_answer(result.final_output, reply.messages))

    def _reply_before(self, error: Any) -> Reply:
        reply = self._watcher.reply(getattr(error, "run_data", None))
        kinds = [kind.__name__ for kind in type(error).__mro__]
        if "ModelRefusalError" in kinds:
            reply.refusal = str(error.refusal) or "refusal"
            if isinstance(self._given, list):
                self._items = [*self._given, {"role": "assistant", "content": reply.refusal}]
        elif any(kind.endswith("GuardrailTripwireTriggered") for kind in kinds):
            guardrail = getattr(error, "guardrail_result", error).guardrail
            reply.refusal = f"the guardrail {guardrail.get_name()} tripped"
            # What a guardrail stopped never reached the user, and stays out of the agent's history.
            reply.messages = [message.without_text() for message in reply.messages]
        return reply

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are those of the agent, of all that it can hand to, and of any that ran."""
        tools = list(_tools_in(self._watcher.agents))
        known = None if None in tools else dict(map(_name_and_schema, tools))
        return {"tools": known, "instructions": self._watcher.instructions}

    def tool_functions(self) -> Mapping[str, Any]:
        tools = _tools_in(self._watcher.agents)
        return {tool.name: tool.__wrapped__ for tool in tools if hasattr(tool, "__wrapped__")}


def _tools_in(known: Mapping[int, Any]) -> Iterator[Any]:
    """The tools and handoffs of some agents and of those behind them. None means unknown ones."""
    agents = list(known.values())
    seen = set()
    while agents:
        agent = agents.pop()
        if agent is None or agent.mcp_servers:
            yield None
        if agent is None or id(agent) in seen:
            continue
        seen.add(id(agent))
        for tool in agent.tools:
            # A hosted tool's calls may go by other names than its own.
            yield tool if hasattr(tool, "params_json_schema") else None
            if getattr(tool, "_is_agent_tool", False):
                agents.append(getattr(tool, "_agent_instance", None))
        for target in agent.handoffs:
            if hasattr(target, "handoffs"):
                target = importlib.import_module("agents").handoff(target)
            yield target
            reference = getattr(target, "_agent_ref", None)
            agents.append(reference and reference())


def _name_and_schema(tool: Any) -> tuple[str, dict[str, Any]]:
    if hasattr(tool, "params_json_schema"):
        return tool.name, snapshot(tool.params_json_schema) | {"description": tool.description}
    return tool.tool_name, snapshot(tool.input_json_schema) | {"description": tool.tool_description}


class _Watcher(Watcher):
    """Notes what every run in a conversation does, since a result has only the outer one."""

    def __init__(self, first_agent: Any) -> None:
        super().__init__()
        self.agents = {id(first_agent): first_agent}
        """The first agent, and every other that has run."""
        self.instructions: str | None = None
        self.answered: set[str | None] = set()
        """The ids of the calls whose results are known. A resumed run lists them again."""
        self.failed: set[str | None] = set()
        self.streams: list[Any] = []
        """Streamed runs, which go on after the call that made them has returned."""

    def start_turn(self, options: dict[str, Any], marks: list[ToolResult]) -> Any:
        """Begin a turn with what is known of the calls that waited. Returns its run's hooks."""
        self._steps: list[tuple[Any, bool]] = [(mark, True) for mark in marks]
        """Results and models' outputs in order of time, with whether each is the outer run's."""
        self._usages: list[dict[str, Any] | None] = []
        self._cut_short = False
        self._outer_hooks = self._hooks(options, is_outer=True)
        return self._outer_hooks

    @contextlib.contextmanager
    def hooked(self, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Goes around the call that makes any run, and puts our hooks in an inner one's options."""
        is_outer = options.get("hooks") is self._outer_hooks
        with self.following(is_outer):
            yield options if is_outer else options | {"hooks": self._hooks(options, is_outer)}

    def _hooks(self, options: dict[str, Any], is_outer: bool) -> Any:
        """Hooks that note what a run does, and also call the application's own."""
        hooks = importlib.import_module("agents").RunHooks()
        own = options.get("hooks") or type(hooks)()

        async def on_llm_start(context: Any, agent: Any, prompt: Any, items: Any) -> None:
            self.agents[id(agent)] = agent
            if is_outer and self.instructions is None:
                self.instructions = prompt
            await own.on_llm_start(context, agent, prompt, items)

        async def on_llm_end(context: Any, agent: Any, response: Any) -> None:
            config = options.get("run_config")
            model = _setting(config, "model") or agent.model
            self._usages.append(usage_of(response.usage, getattr(model, "model", model)))
            self._steps += [(output, is_outer) for output in response.output]
            # On Chat Completions, the SDK does not pass on why the model stopped.
            limit = _setting(_setting(config, "model_settings"), "max_tokens")
            limit = limit or agent.model_settings.max_tokens
            if is_outer:
                self._cut_short = bool(limit and response.usage.output_tokens >= limit)
            await own.on_llm_end(context, agent, response)

        async def on_tool_end(context: Any, agent: Any, tool: Any, result: Any) -> None:
            if call_id := getattr(context, "tool_call_id", None):
                timed_out = str(result).startswith(f"Tool '{tool.name}' timed out after")
                status: CallStatus = "error" if call_id in self.failed or timed_out else "ok"
                self.failed.discard(call_id)
                self.answered.add(call_id)
                outcome = ToolResult(tool_result(result), call_id, tool.name, status)
                self._steps.append((outcome, is_outer))
            await own.on_tool_end(context, agent, tool, result)

        for name in dir(hooks):
            if name.startswith("on_"):
                setattr(hooks, name, getattr(own, name))
        for ours in (on_llm_start, on_llm_end, on_tool_end):
            setattr(hooks, ours.__name__, ours)
        return hooks

    def reply(self, run: Any) -> Reply:
        """The turn so far. `run` is the outer run's result, or what its exception has, or None."""
        messages = []
        for step, is_outer in self._steps:
            is_result = isinstance(step, ToolResult)
            message = Message("tool", [step]) if is_result else read_message(dumped(step))
            # What an inner agent said went to the outer one, and not to the user.
            messages.append(message if is_outer else message.without_text())
        if run is not None:
            # The hooks do not hear of a handoff's result, or of a call that was kept from running.
            rest = [result for result in _results_in(run) if result.id not in self.answered]
            self.answered.update(result.id for result in rest)
            messages.append(Message("tool", [*rest, *_held_back(run)]))
        unseen = self.why_unseen(any(not stream.is_complete for stream in self.streams))
        return Reply(messages, self._usages, unseen_calls=unseen, cut_short=self._cut_short)


def _setting(config: Any, name: str) -> Any:
    """A setting of a run's configuration, which overrules the agent's."""
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


@functools.cache
def _wrap_sdk() -> None:
    """Wrap the two places that the SDK has no hook for. Outside a watched turn, nothing changes.

    It passes no hooks on to a run that a tool starts, and hands a tool's exception to the model
    as it does a result. Neither place is public, so where one has moved, nothing is wrapped and
    the turn's calls are unseen.
    """
    try:
        # An application may have kept hold of `Runner.run`, so this is the class behind it.
        runner_class = importlib.import_module("agents.run").AgentRunner
        tools: Any = importlib.import_module("agents.tool")
        run = runner_class.run
        run_streamed = runner_class.run_streamed
        handle_failure = tools.maybe_invoke_function_tool_failure_error_function
    except AttributeError:
        return

    @functools.wraps(run)
    async def watched_run(*arguments: Any, **options: Any) -> Any:
        if (watcher := _Watcher.current()) is None:
            return await run(*arguments, **options)
        with watcher.hooked(options) as hooked:
            return await run(*arguments, **hooked)

    @functools.wraps(run_streamed)
    def watched_run_streamed(*arguments: Any, **options: Any) -> Any:
        if (watcher := _Watcher.current()) is None:
            return run_streamed(*arguments, **options)
        with watcher.hooked(options) as hooked:
            watcher.streams.append(result := run_streamed(*arguments, **hooked))
        return result

    @functools.wraps(handle_failure)
    async def watched_failure(*arguments: Any, **options: Any) -> Any:
        if (watcher := _Watcher.current()) is not None:
            watcher.failed.add(getattr(options.get("context"), "tool_call_id", None))
        return await handle_failure(*arguments, **options)

    runner_class.run = watched_run
    runner_class.run_streamed = watched_run_streamed
    tools.maybe_invoke_function_tool_failure_error_function = watched_failure
