"""The OpenAI Agents SDK: the reader of its results and events, and the ready session."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import types
from collections.abc import Iterator, Mapping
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
from oloproof.messages.fields import dumped, tool_result
from oloproof.messages.fold import Reply
from oloproof.messages.own import understanding
from oloproof.messages.read import read_message
from oloproof.messages.records import Message, ToolResult, results_in
from oloproof.messages.usage import usage_of
from oloproof.messages.vendors import ResponseEvents
from oloproof.model.codec import snapshot
from oloproof.model.conversation import CallStatus
from oloproof.model.errors import SetupError, Unavailable

_USE_THE_SESSION = f"{UNWATCHED_AGENT}; use OpenAIAgentsChat"
_OWN_MEMORY = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")
_WATCHER: contextvars.ContextVar[_Watcher] = contextvars.ContextVar("oloproof_agents")


class RunResultReader:
    """Reads the result of a run that no session of ours watched."""

    def claims(self, reply: Any) -> bool:
        return hasattr(reply, "new_items") and hasattr(reply, "final_output")

    def read(self, reply: Any) -> Reply:
        if not getattr(reply, "is_complete", True):
            raise Unavailable("the run was still streaming when the session returned it")
        messages = _read_items(_with_filtered_calls(reply)) + _held_back(reply)
        # The result does not name its model. The agent's may not be it, if a `RunConfig` chose one.
        usages = [usage_of(response.usage) for response in reply.raw_responses]
        rest = unaccounted_usage(reply.context_wrapper.usage, usages)
        has_inner_agent = rest or any(map(_ran_an_agent, reply.new_items))
        return Reply(
            messages,
            usages + rest,
            final_answer(reply.final_output, messages),
            unseen_calls=_USE_THE_SESSION if has_inner_agent else None,
        )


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
        unseen = _USE_THE_SESSION if any(map(_ran_an_agent, self._items)) else None
        return [Reply(_read_items(self._items), usages, unseen_calls=unseen)]


def _ran_an_agent(item: Any) -> bool:
    origin = getattr(item, "tool_origin", None)
    return origin is not None and origin.type == "agent_as_tool"


def _with_filtered_calls(result: Any) -> list[Any]:
    """The run's items, with the calls that a handoff's input filter took out of them put back."""
    kept = {_call_id(item.raw_item) for item in result.new_items}
    places = {id(item.raw_item): place for place, item in enumerate(result.new_items)}
    items = list(result.new_items)
    # Going backwards, each goes just before whatever the model gave next.
    place = len(items)
    for response in reversed(result.raw_responses):
        for output in reversed(response.output):
            place = min(place, places.get(id(output), place))
            if _call_id(output) not in kept and output.type.endswith("_call"):
                items.insert(place, types.SimpleNamespace(type="tool_call_item", raw_item=output))
    return items


def _call_id(item: Any) -> Any:
    fields = item if isinstance(item, dict) else vars(item)
    return fields.get("call_id") or fields.get("id")


def _read_items(items: list[Any]) -> list[Message]:
    messages = []
    for item in items:
        if item.type == "tool_approval_item":
            messages.append(Message("tool", [_marked(item, "pending")]))
            continue
        message = read_message(dumped(item.raw_item))
        # The SDK gives the model `str(value)`, which for a dict is Python and not JSON.
        if item.type == "tool_call_output_item" and _is_structure(item.output):
            message.parts = [
                attrs.evolve(part, result=tool_result(item.output))
                for part in message.parts
                if isinstance(part, ToolResult)
            ]
        messages.append(message)
    # A call stays listed as waiting in the run that goes on after the user's answer.
    answered = {result.id for result in results_in(messages) if result.status != "pending"}
    return [
        message
        for item, message in zip(items, messages, strict=True)
        if item.type != "tool_approval_item" or _call_id(item.raw_item) not in answered
    ]


def _marked(approval: Any, status: CallStatus) -> ToolResult:
    """What gives a status to the call that an item asks approval for."""
    return ToolResult(id=_call_id(approval.raw_item), name=approval.tool_name, status=status)


def _held_back(result: Any) -> list[Message]:
    """Marks the calls that wait for approval, and those that a tool's guardrail rejected."""
    marks = [_marked(item, "pending") for item in getattr(result, "interruptions", ())]
    verdicts = (one.output.behavior for one in result.tool_input_guardrail_results)
    rejections = [one["message"] for one in verdicts if one["type"] == "reject_content"]
    for item in result.new_items:
        if item.type == "tool_call_output_item" and any(item.output is one for one in rejections):
            marks.append(ToolResult(id=_call_id(item.raw_item), status="denied"))
    return [Message("tool", list(marks))]


def _is_structure(output: Any) -> bool:
    """Text, and the SDK's own `ToolOutput` classes, reach the model as they are."""
    return not isinstance(output, str) and not type(output).__name__.startswith("ToolOutput")


def _setting(config: Any, name: str) -> Any:
    """A setting of a run's configuration, which overrules the agent's."""
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


class OpenAIAgentsChat(Chat):
    """One conversation with an agent. After a handoff, the next turn goes to the new agent.

    `options`, such as `context` and `max_turns`, go to `Runner.run` with each turn.
    """

    runs_tools = True

    def __init__(self, agent: Any, *, greeting: str | None = None, **options: Any) -> None:
        super().__init__(greeting)
        if not hasattr(agent, "handoffs"):
            raise SetupError(
                f"OpenAIAgentsChat takes an agents.Agent; found {type(agent).__name__}"
            )
        for name in _OWN_MEMORY:
            if name in options:
                raise SetupError(f"OpenAIAgentsChat keeps the history itself; remove {name}=")
        self._agent = agent
        self._options = options
        self._items: list[Any] = []
        self._first_agent = agent
        self._watcher = _Watcher()
        self._paused: Any = None
        """The result of the last run, if that stopped for approval."""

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

    async def ask(self, text: str) -> dict[str, Any]:
        """Run the agent on a message. If calls wait for approval, the message denies them."""
        if self._paused is not None:
            return await self._resume(False, text)
        items = [*self._items, {"role": "user", "content": text}]
        return await self._run(items, self._options, [])

    async def answer_approval(self, approved: bool) -> dict[str, Any]:
        """Approve or deny every call that waits."""
        return await self._resume(approved, None)

    async def _resume(self, approved: bool, reason: str | None) -> dict[str, Any]:
        state = self._paused.to_state()
        denials = []
        for item in self._paused.interruptions:
            if approved:
                state.approve(item)
            else:
                state.reject(item, rejection_message=reason)
                denials.append(_marked(item, "denied"))
        # The state has the context, together with the answers.
        options = {name: value for name, value in self._options.items() if name != "context"}
        return await self._run(state, options, denials)

    async def _run(
        self, given: Any, options: dict[str, Any], marks: list[ToolResult]
    ) -> dict[str, Any]:
        sdk = importlib.import_module("agents")
        watcher = self._watcher
        self._paused = None
        try:
            with watcher.watching(options, marks) as hooked:
                result = await sdk.Runner.run(self._agent, given, **hooked)
        except Exception as error:
            if (refusal := _refusal_in(error)) is None:
                run = getattr(error, "run_data", None)
                keep_steps(error, lambda: watcher.reply(run))
                raise
            return self._refused(error, refusal, given)
        with understanding("OpenAIAgentsChat"):
            reply = watcher.reply(result)
            reply.answer = final_answer(result.final_output, reply.messages)
        self._items = result.to_input_list()
        self._agent = result.last_agent
        self._paused = result if result.interruptions else None
        return reply.mapping()

    def _refused(self, error: Any, refusal: str, given: Any) -> dict[str, Any]:
        """The turn in which the model refused, or a guardrail tripped.

        What a guardrail stopped never reached the user, and stays out of the agent's history.
        """
        with understanding("OpenAIAgentsChat"):
            reply = self._watcher.reply(error.run_data)
        reply.refusal = refusal
        if not hasattr(error, "refusal"):
            reply.messages = [message.without_text() for message in reply.messages]
        elif isinstance(given, list):
            self._items = [*given, {"role": "assistant", "content": refusal}]
        return reply.mapping()

    def describe_assistant(self) -> dict[str, Any]:
        """The tools are those of the agent, of all that it can hand to, and of any that ran."""
        tools: dict[str, Any] | None = {}
        for tool in _tools_in([self._first_agent, *self._watcher.agents]):
            if tool is None:
                tools = None
            elif tools is not None:
                tools[getattr(tool, "name", None) or tool.tool_name] = _schema_of(tool)
        return {"tools": tools, "instructions": self._watcher.instructions}

    def tool_functions(self) -> Mapping[str, Any]:
        tools = filter(None, _tools_in([self._first_agent]))
        functions = {getattr(one, "name", ""): getattr(one, "__wrapped__", None) for one in tools}
        return {name: function for name, function in functions.items() if function}


def _refusal_in(error: Any) -> str | None:
    """The model's words or the guardrail's name, if the SDK raised an error for a refusal."""
    errors = importlib.import_module("agents.exceptions")
    if isinstance(error, errors.ModelRefusalError):
        return str(error.refusal) or "refusal"
    kinds = ("Input", "Output", "ToolInput", "ToolOutput")
    if not isinstance(
        error, tuple(getattr(errors, f"{k}GuardrailTripwireTriggered") for k in kinds)
    ):
        return None
    tripped: Any = getattr(error, "guardrail_result", error)
    return f"the guardrail {tripped.guardrail.get_name()} tripped"


def _tools_in(agents: list[Any]) -> Iterator[Any]:
    """The tools and handoffs of some agents and of those behind them. None means unknown ones."""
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


def _schema_of(tool: Any) -> dict[str, Any]:
    if hasattr(tool, "params_json_schema"):
        return {**snapshot(tool.params_json_schema), "description": tool.description}
    return {**snapshot(tool.input_json_schema), "description": tool.tool_description}


class _Watcher:
    """Notes what every run within a turn does, since a result has only the outer one."""

    def __init__(self) -> None:
        self.agents: list[Any] = []
        """Every agent that has run in the conversation."""
        self.instructions: str | None = None
        self._turn = _Turn()

    @contextlib.contextmanager
    def watching(
        self, options: dict[str, Any], marks: list[ToolResult]
    ) -> Iterator[dict[str, Any]]:
        """Goes around a turn, and gives the outer run's options with our hooks in them."""
        _wrap_sdk()
        self._turn = _Turn(steps=[Message("tool", list(marks))], made=self._turn.made)
        self._turn.hooks = self._hooks(options, is_outer=True)
        token = _WATCHER.set(self)
        try:
            yield options | {"hooks": self._turn.hooks}
        finally:
            _WATCHER.reset(token)

    @contextlib.contextmanager
    def following(self, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Goes around the call that makes any run, and puts our hooks in an inner one's options."""
        turn = self._turn
        if options.get("hooks") is turn.hooks:
            turn.is_watched = True
            yield options
            return
        turn.running += 1
        try:
            yield options | {"hooks": self._hooks(options, is_outer=False)}
        finally:
            turn.running -= 1

    def follow_stream(self, result: Any) -> None:
        """A streamed run goes on after the call that made it has returned."""
        self._turn.streams.append(result)

    def note_failure(self, context: Any) -> None:
        self._turn.failed.add(getattr(context, "tool_call_id", None))

    def _hooks(self, options: dict[str, Any], *, is_outer: bool) -> Any:
        """Hooks that note what a run does, and also call the application's own."""
        hooks = importlib.import_module("agents").RunHooks()
        own = options.get("hooks") or type(hooks)()
        if not isinstance(own, type(hooks)):
            return own  # The SDK says what is wrong with them.
        turn = self._turn

        async def on_llm_start(context: Any, agent: Any, prompt: Any, items: Any) -> None:
            if not any(agent is known for known in self.agents):
                self.agents.append(agent)
            if is_outer and self.instructions is None:
                self.instructions = prompt
            await own.on_llm_start(context, agent, prompt, items)

        async def on_llm_end(context: Any, agent: Any, response: Any) -> None:
            config = options.get("run_config")
            model = _setting(config, "model") or agent.model
            turn.usages.append(usage_of(response.usage, getattr(model, "model", model)))
            turn.steps += [(output, is_outer) for output in response.output]
            # On Chat Completions, the SDK does not pass on why the model stopped.
            limit = _setting(_setting(config, "model_settings"), "max_tokens")
            limit = limit or agent.model_settings.max_tokens
            if is_outer:
                turn.cut_short = bool(limit and response.usage.output_tokens >= limit)
            await own.on_llm_end(context, agent, response)

        async def on_tool_end(context: Any, agent: Any, tool: Any, result: Any) -> None:
            if call_id := getattr(context, "tool_call_id", None):
                turn.add_result(call_id, tool.name, result)
            await own.on_tool_end(context, agent, tool, result)

        for name in dir(hooks):
            if name.startswith("on_"):
                setattr(hooks, name, getattr(own, name))
        hooks.on_llm_start = on_llm_start
        hooks.on_llm_end = on_llm_end
        hooks.on_tool_end = on_tool_end
        return hooks

    def reply(self, result: Any) -> Reply:
        """The turn so far. `result` is the outer run's, or what its exception has, or None."""
        turn = self._turn
        messages = list(turn.messages())
        if result is not None:
            # The hooks do not hear of a handoff's result, or of a call that was kept from running.
            outputs = [item for item in result.new_items if item.type.endswith("_output_item")]
            rest = results_in(_read_items(outputs) + _held_back(result))
            messages.append(Message("tool", [one for one in rest if turn.is_news(one)]))
            turn.made -= {one.id for one in rest if one.status != "pending"}
        return Reply(
            messages, turn.usages, unseen_calls=turn.why_unseen(), cut_short=turn.cut_short
        )


@attrs.define
class _Turn:
    """What the hooks have seen in one turn."""

    steps: list[Message | tuple[Any, bool]] = attrs.Factory(list)
    """Results, and the models' outputs with whether each is the outer run's, in order of time."""
    made: set[str | None] = attrs.Factory(set)
    """The ids of the calls that have no outcome yet, those of earlier turns included."""
    usages: list[dict[str, Any] | None] = attrs.Factory(list)
    failed: set[str | None] = attrs.Factory(set)
    returned: set[str | None] = attrs.Factory(set)
    hooks: Any = None
    cut_short: bool = False
    is_watched: bool = False
    running: int = 0
    streams: list[Any] = attrs.Factory(list)

    def add_result(self, call_id: str, name: str, result: Any) -> None:
        timed_out = str(result).startswith(f"Tool '{name}' timed out after")
        status: CallStatus = "error" if call_id in self.failed or timed_out else "ok"
        self.failed.discard(call_id)
        self.returned.add(call_id)
        self.steps.append(Message("tool", [ToolResult(tool_result(result), call_id, name, status)]))

    def messages(self) -> Iterator[Message]:
        """What an inner agent said went to the outer one, and not to the user."""
        for step in self.steps:
            if isinstance(step, Message):
                yield step
                continue
            output, is_outer = step
            message = read_message(dumped(output))
            self.made.update(call.id for call in message.calls)
            yield message if is_outer else message.without_text()

    def is_news(self, result: ToolResult) -> bool:
        """A resumed run's result lists the outcomes of the earlier turn again."""
        return result.id in self.made and (result.id not in self.returned or result.status != "ok")

    def why_unseen(self) -> str | None:
        if not self.is_watched:
            return NOT_WATCHED
        if self.running or not all(stream.is_complete for stream in self.streams):
            return STILL_RUNNING
        return None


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
        if (watcher := _WATCHER.get(None)) is None:
            return await run(*arguments, **options)
        with watcher.following(options) as hooked:
            return await run(*arguments, **hooked)

    @functools.wraps(run_streamed)
    def watched_run_streamed(*arguments: Any, **options: Any) -> Any:
        if (watcher := _WATCHER.get(None)) is None:
            return run_streamed(*arguments, **options)
        with watcher.following(options) as hooked:
            result = run_streamed(*arguments, **hooked)
            watcher.follow_stream(result)
        return result

    @functools.wraps(handle_failure)
    async def watched_failure(*arguments: Any, **options: Any) -> Any:
        if (watcher := _WATCHER.get(None)) is not None:
            watcher.note_failure(options.get("context"))
        return await handle_failure(*arguments, **options)

    runner_class.run = watched_run
    runner_class.run_streamed = watched_run_streamed
    tools.maybe_invoke_function_tool_failure_error_function = watched_failure
