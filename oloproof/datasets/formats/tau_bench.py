"""The results of tau-bench and tau2-bench: each run of a task is a trial of one case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from oloproof.datasets.logs import cut_short, log_row
from oloproof.datasets.native import expected_tools
from oloproof.datasets.protocol import Outcome, Row, RowFormat, outcome_of
from oloproof.messages import UnknownShape, read_messages

_SIGN_OFFS = ("###STOP###", "###TRANSFER###", "###OUT-OF-SCOPE###")
"""With one of these the simulated user ends the conversation, and expects no answer."""
_FINISHED = ("user_stop", "agent_stop")
_NOT_THE_AGENTS_DOING = ("user_error", "infrastructure_error", "unexpected_error")


def is_simulation(row: Row) -> bool:
    """Whether the row is one of tau2's runs, which other logs of messages must not claim."""
    return row.keys() >= {"task_id", "termination_reason", "messages", "duration"}


class TauBench(RowFormat):
    """The first benchmark's runs, whose `traj` is a list of OpenAI's messages."""

    name = "tau-bench"

    def claims(self, row: Row) -> bool:
        return "task_id" in row and isinstance(row.get("traj"), list) and not row.has_own_keys

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = {"id": row["task_id"], "repeat": row.get("trial")}
        fields["metadata"] = {"reward": row.get("reward")}
        native = log_row(fields, read_messages(_without_sign_off(row["traj"])))
        return native or _never_begun(fields, str((row.get("info") or {}).get("error")))


class Tau2:
    """A file of results, or its simulations by themselves."""

    name = "tau2"

    def claims(self, row: Row) -> bool:
        info = row.get("info")
        is_results = "simulations" in row or (isinstance(info, dict) and "agent_info" in info)
        return is_simulation(row) or (is_results and "tasks" in row)

    def read(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        for row in rows:
            is_one = is_simulation(row)
            tasks = {task["id"]: task for task in row.get("tasks") or ()}
            environment = (row.get("info") or {}).get("environment_info") or {}
            for number, run in enumerate([row] if is_one else row.get("simulations") or (), 1):
                where = row.where if is_one else f"{row.where} (simulation {number})"
                task = tasks.get(run["task_id"], {})
                yield outcome_of(where, _simulation, run, task, environment)


def _simulation(
    run: dict[str, Any], task: dict[str, Any], environment: dict[str, Any]
) -> dict[str, Any]:
    if run.get("ticks"):
        raise UnknownShape('a full-duplex simulation has "ticks", which are not read as turns')
    reason = run["termination_reason"]
    fields = {"id": run["task_id"], "repeat": run.get("trial"), "expected": _expected(task)}
    reward = (run.get("reward_info") or {}).get("reward")
    fields["metadata"] = {"reward": reward, "termination_reason": reason}
    listed = [one for m in run.get("messages") or () for one in m.get("tool_messages") or [m]]
    messages = _without_sign_off([*filter(None, map(_message, listed))])
    if policy := run.get("policy") or environment.get("policy"):
        messages.insert(0, {"role": "system", "content": policy})
    native = log_row(fields, read_messages(messages))
    if native is None:
        return _never_begun(fields, reason)
    if reason in _NOT_THE_AGENTS_DOING:
        native["error"] = f"the simulation ended with {reason}"
    elif reason not in _FINISHED:
        cut_short(native, f"the simulation ended with {reason}")
    return native


def _message(message: dict[str, Any]) -> dict[str, Any] | None:
    """One message in OpenAI's form. The user may have tools too, which the agent never sees."""
    role = message["role"]
    content = message.get("content")
    if role == "tool":
        if message.get("requestor") == "user":
            return None
        answered = {"tool_call_id": message.get("id"), "is_error": message.get("error")}
        return {"role": role, "content": content or "", **answered}
    if role != "assistant":
        return {"role": role, "content": content} if content else None
    calls = [
        {key: call.get(key) for key in ("id", "name", "arguments")}
        for call in message.get("tool_calls") or ()
    ]
    usage = message.get("usage") and {**message["usage"], "cost": message.get("cost")}
    return {"role": role, "content": content, "tool_calls": calls, "usage": usage}


def _without_sign_off(messages: list[Any]) -> list[Any]:
    last = messages[-1] if messages else {}
    is_sign_off = any(mark in str(last.get("content")) for mark in _SIGN_OFFS)
    return messages[:-1] if is_sign_off and last["role"] == "user" else messages


def _expected(task: dict[str, Any]) -> dict[str, Any] | None:
    """The calls that the task expects of the agent."""
    actions = (task.get("evaluation_criteria") or {}).get("actions")
    if actions is None:
        return None
    calls = [
        {"name": action["name"], "arguments": action.get("arguments")}
        for action in actions
        if action.get("requestor") != "user"
    ]
    return {"tools": expected_tools(calls)}


def _never_begun(fields: dict[str, Any], why: str) -> dict[str, Any]:
    """A run that failed before the user spoke. It is a missing trial, and must not vanish."""
    error = f"the run has no user message: {why}"
    return fields | {"input": {"task_id": fields["id"]}, "output": None, "error": error}
