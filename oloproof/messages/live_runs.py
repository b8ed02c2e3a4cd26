"""The run results of the OpenAI Agents SDK and of Pydantic AI, known by their attributes."""

from __future__ import annotations

import types
from typing import Any

from oloproof.messages.live_inner import InnerRuns
from oloproof.messages.live_reply import (
    LiveReply,
    dumped,
    ending,
    tool_result,
    usage_of,
)
from oloproof.messages.live_vendors import ResponseEvents
from oloproof.messages.parts import read_arguments
from oloproof.messages.read import read_message
from oloproof.messages.records import Message, Part, ToolCall, ToolResult, UnknownShape
from oloproof.model.codec import as_data
from oloproof.model.conversation import UNSEEN_CALLS
from oloproof.model.errors import Unavailable

_UNSEEN = "another agent ran inside this one, and a run's result does not list that agent's calls"


def read_run(value: Any) -> LiveReply | None:
    """The turn in a framework's run result, or None if the value is not one."""
    if hasattr(value, "new_items") and hasattr(value, "final_output"):
        return read_agents_run(value)
    if hasattr(value, "new_messages") and hasattr(value, "output"):
        return read_pydantic_run(value)
    if hasattr(value, "new_messages") and hasattr(value, "stream_output"):
        value = getattr(value, "_streamed_run_result", value)  # The sync one only wraps it.
        if not value.is_complete:
            raise Unavailable("the run was still streaming when the session returned it")
        return read_pydantic_run(value.result)
    return None


def _final(output: Any, messages: list[Message]) -> Any:
    """The run's output, unless it is simply the last thing said.

    It differs where it is structured, is a tool's result, or was rewritten by a validator.
    """
    last = next((message.text for message in reversed(messages) if message.text), "")
    if isinstance(output, str) and "".join(output.split()) == "".join(last.split()):
        return None
    return output


def read_agents_run(result: Any, inner: InnerRuns | None = None) -> LiveReply:
    """`inner` is given where the run was watched."""
    if not getattr(result, "is_complete", True):
        raise Unavailable("the run was still streaming when the session returned it")
    messages = _read_items(_with_filtered_calls(result))
    final = _final(result.final_output, messages)
    usages = _agents_usages(result) + (inner.usages if inner else [])
    rest = _unaccounted(result.context_wrapper.usage, usages)
    extra = {}
    if rest or (inner is None and any(map(_ran_an_agent, result.new_items))):
        extra[UNSEEN_CALLS] = _UNSEEN if inner else f"{_UNSEEN}; use OpenAIAgentsChat"
    return LiveReply(
        inner.merged_into(messages) if inner else messages, usages + rest, final, extra
    )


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


class RunItems:
    """The events of an Agents SDK run that was passed on without its result."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._responses = ResponseEvents()

    def add(self, item: Any) -> bool:
        if not hasattr(item, "raw_item"):
            return self._responses.add(dumped(item))
        self._items.append(item)
        return False

    def finish(self) -> list[LiveReply]:
        usages = [usage for reply in self._responses.finish() for usage in reply.usages]
        extra = {}
        if any(map(_ran_an_agent, self._items)):
            extra[UNSEEN_CALLS] = f"{_UNSEEN}; use OpenAIAgentsChat"
        return [LiveReply(_read_items(self._items), usages, extra=extra)]


def _read_items(items: list[Any]) -> list[Message]:
    messages = []
    for item in items:
        if item.type == "tool_approval_item":
            continue  # The call that waits for approval is an item of its own.
        message = read_message(dumped(item.raw_item))
        # The SDK gives the model `str(value)`, which for a dict is Python and not JSON.
        if item.type == "tool_call_output_item" and _is_structure(item.output):
            for part in message.parts:
                if isinstance(part, ToolResult):
                    part.outcome["result"] = tool_result(item.output)
        messages.append(message)
    return messages


def _is_structure(output: Any) -> bool:
    """Text, and the SDK's own `ToolOutput` classes, reach the model as they are."""
    return not isinstance(output, str) and not type(output).__name__.startswith("ToolOutput")


def model_of_agent(agent: Any) -> Any:
    return getattr(agent.model, "model", agent.model)


def _agents_usages(result: Any) -> list[dict[str, Any] | None]:
    # A response does not name its model, but its items are those of the agent that has one.
    agents = {id(item.raw_item): item.agent for item in result.new_items}
    usages = []
    for response in result.raw_responses:
        made_by = [agents[id(item)] for item in response.output if id(item) in agents]
        if response is result.raw_responses[-1]:
            made_by.append(result.last_agent)
        usages.append(usage_of(response.usage, model_of_agent(made_by[0]) if made_by else None))
    return usages


def _unaccounted(whole: Any, usages: list[dict[str, Any] | None]) -> list[dict[str, Any] | None]:
    """The usage of inner agents that nobody watched. Only the run's total has it, with no model."""
    rest = {
        name: getattr(whole, name) - sum(usage.get(name, 0) for usage in usages if usage)
        for name in ("input_tokens", "output_tokens")
    }
    return [usage_of(rest)] if min(rest.values()) >= 0 and any(rest.values()) else []


def read_pydantic_run(result: Any, inner: InnerRuns | None = None) -> LiveReply:
    """`inner` is given where the run was watched."""
    steps = result.new_messages()
    responses = [step for step in steps if step.kind == "response"]
    messages = []
    for step in steps:
        message = read_pydantic_step(step, output_tool_of(result))
        # Any other response is an output that a validator sent back, which nobody saw.
        if step.kind == "request" or step is responses[-1] or message.calls:
            messages.append(message)
    waits = type(result.output).__name__ == "DeferredToolRequests"
    final = None if waits else _final(result.output, messages)
    reason = getattr(responses[-1], "finish_reason", None) if responses else None
    extra = ending(None if reason == "tool_call" else reason)

    usages = [usage_of(response.usage, response.model_name) for response in responses]
    if inner is not None:
        usages += inner.usages
        messages = inner.merged_into(messages)
    whole = result.usage
    if not hasattr(whole, "input_tokens"):
        whole = whole()  # It was a method in version 1.
    # A call that was approved in this turn has only its result here.
    parts = [part for message in messages for part in message.parts]
    if whole.tool_calls > sum(isinstance(part, ToolResult) for part in parts):
        extra[UNSEEN_CALLS] = _UNSEEN if inner else f"{_UNSEEN}; use PydanticAIChat"
    return LiveReply(messages, usages + _unaccounted(whole, usages), final, extra)


def output_tool_of(result: Any) -> str | None:
    """A structured output comes as a call of a tool that Pydantic AI made up, and is no action."""
    return getattr(result, "_output_tool_name", None)


def read_pydantic_step(step: Any, output_tool: str | None) -> Message:
    """A request to the model, or its response."""
    parts = [part for part in step.parts if not _is_of_tool(part, output_tool)]
    if step.kind == "request":
        # All else in a request is addressed to the model: prompts, instructions and feedback.
        returns = [part for part in parts if getattr(part, "tool_name", None)]
        return Message("tool", [_pydantic_result(part) for part in returns])
    found = [_pydantic_part(part) for part in parts]
    return Message("assistant", [part for part in found if part is not None])


def _is_of_tool(part: Any, name: str | None) -> bool:
    return name is not None and getattr(part, "tool_name", None) == name


def _pydantic_part(part: Any) -> Part | None:
    kind = part.part_kind
    if kind == "text":
        return str(part.content)
    if kind in ("tool-call", "builtin-tool-call"):
        return ToolCall(part.tool_name, read_arguments(as_data(part.args)), part.tool_call_id)
    if kind == "builtin-tool-return":
        return _pydantic_result(part)
    if kind == "speech":
        return str(part.transcript or "[audio]")
    if kind == "file":
        return "[file]"
    if kind in ("thinking", "compaction"):
        return None
    raise UnknownShape(f'Pydantic AI\'s response has the unknown part "{kind}"')


def _pydantic_result(part: Any) -> ToolResult:
    outcome = {"result": tool_result(part.content)}
    if part.part_kind == "retry-prompt" or getattr(part, "outcome", "success") != "success":
        outcome["error"] = True
    return ToolResult(outcome, part.tool_call_id, part.tool_name)
