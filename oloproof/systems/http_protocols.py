"""The client's side of AG-UI and of the Vercel AI SDK's UI message stream, for `HttpChat`.

In both protocols the client keeps the conversation and sends all of it with each request. So each
class here builds the messages that a browser would have, and reads a turn from the new ones.
"""

from __future__ import annotations

import abc
import contextlib
import json
import time
import uuid
from collections.abc import Iterable
from typing import Any

from oloproof.messages.fold import Reply
from oloproof.messages.parts import read_call
from oloproof.messages.read import read_vercel_call
from oloproof.messages.records import Message, Part, ToolResult
from oloproof.messages.unread import holds_call
from oloproof.messages.usage import read_usage
from oloproof.model.conversation import as_text
from oloproof.model.errors import Unavailable

Data = dict[str, Any]

# The state in which each of Vercel's events leaves a call's part.
_TOOL_STATES = {
    "tool-input-start": "input-streaming",
    "tool-input-delta": "input-streaming",
    "tool-input-available": "input-available",
    "tool-input-error": "output-error",
    "tool-approval-request": "approval-requested",
    "tool-output-available": "output-available",
    "tool-output-error": "output-error",
    "tool-output-denied": "output-denied",
}


def new_id() -> str:
    return str(uuid.uuid4())


def _picked(event: Data, *keys: str) -> Data:
    return {key: event[key] for key in keys if key in event}


class ChatProtocol(abc.ABC):
    """One conversation in a protocol whose events are JSON objects with a `type`."""

    name: str
    """What `protocol=` calls it."""
    last_event: str

    def __init__(self) -> None:
        self.messages: list[Data] = []

    @staticmethod
    @abc.abstractmethod
    def claims(kind: str, event: Data) -> bool:
        """Whether an event, whose type is `kind`, can only be of this protocol."""

    @abc.abstractmethod
    def remember(self, messages: list[Data]) -> None:
        """Put messages, in the form of OpenAI's Chat Completions, before the first turn."""

    @abc.abstractmethod
    def request(self, session: str, message_id: str, text: str | None, approved: bool) -> Data:
        """The request that answers the calls that wait, with the user's message if there is one."""

    def read(self, events: Iterable[Data]) -> Reply:
        """The reply in one stream. Raises `Unavailable` if the run failed or was cut off."""
        self._first_token_at: float | None = None
        self._ended = False
        self._begin()
        unseen = None
        is_ours = False
        for event in events:
            kind = str(event.get("type"))
            is_ours = is_ours or self.claims(kind, event) or kind == "start"
            if not self._take(kind, event) and ("toolCallId" in event or holds_call(event)):
                unseen = f'the stream has the unknown event "{kind:.60}", which tells of a call'
        if not is_ours:
            raise Unavailable(f'the stream has no event of the protocol "{self.name}"')
        if not self._ended:
            raise Unavailable(f"the stream was cut off: it does not end with {self.last_event}")
        reply = self._finish()
        reply.unseen_calls = unseen
        reply.first_token_at = self._first_token_at
        return reply

    @abc.abstractmethod
    def _begin(self) -> None: ...

    @abc.abstractmethod
    def _take(self, kind: str, event: Data) -> bool:
        """Apply an event, and say whether its type is known."""

    @abc.abstractmethod
    def _finish(self) -> Reply: ...

    def _note_token(self) -> None:
        self._first_token_at = self._first_token_at or time.perf_counter()


class AgUi(ChatProtocol):
    """AG-UI 1.0, whose request is a `RunAgentInput`."""

    name = "ag-ui"
    last_event = "RUN_FINISHED"

    def __init__(self) -> None:
        super().__init__()
        self.state: Any = {}
        self._interrupts: list[Data] = []
        self._client_calls: list[str] = []
        """The ids of the calls that the last run left for the client to answer."""
        self._waiting: list[str] = []
        """The ids of all the calls that the last run left without a result."""
        self._denied: set[str | None] = set()
        """Those of them that the agent was then told not to run."""

    @staticmethod
    def claims(kind: str, event: Data) -> bool:
        if kind.startswith("TOOL_CALL_"):
            return "toolCallId" in event
        return kind.startswith(("RUN_STARTED", "RUN_FINISHED", "RUN_ERROR", "TEXT_MESSAGE_"))

    def remember(self, messages: list[Data]) -> None:
        names = {"tool_calls": "toolCalls", "tool_call_id": "toolCallId"}
        for message in messages:
            fields = {names.get(key, key): value for key, value in message.items()}
            self.messages.append({"id": new_id(), **fields})

    def request(self, session: str, message_id: str, text: str | None, approved: bool) -> Data:
        decision = {"approved": approved} | ({} if text is None else {"reason": text})
        for call_id in self._client_calls:
            result = {"role": "tool", "toolCallId": call_id, "content": json.dumps(decision)}
            self.messages.append({"id": new_id(), **result})
        if text is not None:
            self.messages.append({"id": message_id, "role": "user", "content": text})
        request: Data = {
            "threadId": session,
            "runId": new_id(),
            "protocolVersion": "1.0",
            "state": self.state,
            "messages": self.messages,
            "tools": [],
            "context": [],
            "forwardedProps": {},
        }
        for interrupt in self._interrupts:
            # An interrupt that names no call is a question, which a text answers.
            payload = decision if interrupt.get("toolCallId") or not text else text
            answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}
            request.setdefault("resume", []).append(answer)
        # A call that only waited beside the one in question may well run now.
        asked_about = {interrupt.get("toolCallId") for interrupt in self._interrupts}
        if None in asked_about and text is None:
            asked_about.update(self._waiting)
        self._denied = set() if approved else {*asked_about, *self._client_calls}
        return request

    def _begin(self) -> None:
        self._earlier = {one["id"] for one in self.messages}
        # A resumed run may list its calls again under new messages. Older calls' ids may be reused.
        calls = (call for one in _since_user(self.messages) for call in _calls_in(one))
        self._earlier_calls = {*self._waiting, *(call["id"] for call in calls)}
        self._new: dict[tuple[str, str], Data] = {}
        """This run's messages by role and id, which for a result is that of its call."""
        self._calls: dict[str, Data] = {}
        self._replaced: list[tuple[Data | None, ToolResult]] = []
        """The calls whose ids a later one took, with their results. None is an earlier run's."""
        self._open_message = ""
        self._open_call = ""
        self._usages: list[Any] = []
        self._result: Any = None
        self._is_paused = False

    def _take(self, kind: str, event: Data) -> bool:
        if kind == "RUN_ERROR":
            raise Unavailable(f"the reply reports an error: {as_text(event.get('message')):.300}")
        if kind == "RUN_FINISHED":
            self._take_outcome(event)
        elif kind == "RUN_STARTED":
            self._ended = False
        elif kind.startswith("TEXT_MESSAGE_"):
            self._open_message = event.get("messageId") or self._open_message or new_id()
            message = self._message("assistant", self._open_message)
            message["role"] = event.get("role") or message["role"]
            if event.get("delta"):
                message["content"] = message.get("content", "") + event["delta"]
                self._note_token()
        elif kind == "TOOL_CALL_RESULT":
            message = self._message("tool", event["toolCallId"])
            message["id"] = event.get("messageId") or new_id()
            message |= _picked(event, "toolCallId", "content", "error")
        elif kind in ("TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "TOOL_CALL_CHUNK"):
            self._take_call(event)
        elif kind == "REASONING_ENCRYPTED_VALUE":
            for owner in (*self._calls.values(), *self._new.values()):
                if owner["id"] == event["entityId"]:
                    owner["encryptedValue"] = event["encryptedValue"]
        elif kind in ("REASONING_MESSAGE_START", "REASONING_MESSAGE_CONTENT"):
            # It is no part of the answer, but some models need it back in the next request.
            message = self._message("reasoning", event["messageId"])
            message["content"] = message.get("content", "") + event.get("delta", "")
        elif kind == "MESSAGES_SNAPSHOT":
            self._take_snapshot(event["messages"])
        elif kind == "STATE_SNAPSHOT":
            self.state = event["snapshot"]
        elif kind == "STATE_DELTA":
            import jsonpatch

            # The protocol has a client keep its state where a patch does not apply, for any reason.
            with contextlib.suppress(Exception):
                self.state = jsonpatch.apply_patch(self.state, event["delta"])
        elif kind == "CUSTOM" and event.get("name") == "on_interrupt":
            self._is_paused = True  # That is how LangGraph's adapter reported one before 1.0.
        else:
            # These repeat the model's own events, or are for display. Calls have their own.
            return kind.startswith(("RAW", "CUSTOM", "ACTIVITY_", "SUBAGENT_"))
        return True

    def _message(self, role: str, message_id: str) -> Data:
        if (role, message_id) not in self._new:
            self._new[role, message_id] = {"id": message_id, "role": role}
            self.messages.append(self._new[role, message_id])
        return self._new[role, message_id]

    def _take_call(self, event: Data) -> None:
        call_id = self._open_call = event.get("toolCallId") or self._open_call
        # Some providers number their calls anew in each step.
        if "toolCallName" in event and (result := self._new.pop(("tool", call_id), None)):
            self._replaced.append((self._calls.pop(call_id, None), self._result_of(result)))
            self._waiting = [one for one in self._waiting if one != call_id]
            self._denied.discard(call_id)
        if call_id in self._waiting:
            return  # A run that goes on after a pause may announce its call again.
        if call_id not in self._calls or event["type"] == "TOOL_CALL_START":
            function = {"name": event["toolCallName"], "arguments": ""}
            self._calls[call_id] = {"id": call_id, "type": "function", "function": function}
            parent = self._message("assistant", event.get("parentMessageId") or new_id())
            parent.setdefault("toolCalls", []).append(self._calls[call_id])
            self._note_token()
        self._calls[call_id]["function"]["arguments"] += event.get("delta") or ""

    def _take_snapshot(self, messages: list[Data]) -> None:
        """Take the server's list as the conversation, and from it whatever was not streamed."""
        for message in (one for one in _since_user(messages) if one["id"] not in self._earlier):
            if message["role"] == "tool":
                self._message("tool", message["toolCallId"]).update(message)
            elif message["role"] == "assistant":
                said = "".join(one.get("content", "") for one in self._of_role("assistant"))
                own = self._message("assistant", message["id"])
                if message.get("content") and message["content"] not in said:
                    own["content"] = message["content"]
                for call in _calls_in(message):
                    if call["id"] not in self._calls and call["id"] not in self._earlier_calls:
                        self._calls[call["id"]] = call
                        own.setdefault("toolCalls", []).append(call)
        self.messages = list(messages)

    def _of_role(self, role: str) -> list[Data]:
        return [message for message in self._new.values() if message["role"] == role]

    def _take_outcome(self, event: Data) -> None:
        outcome = event.get("outcome") or {"type": "success"}
        if outcome["type"] not in ("success", "interrupt"):
            raise Unavailable(f'the run did not complete: its outcome is "{outcome["type"]}"')
        self._ended = True
        self._interrupts = outcome.get("interrupts") or []
        self._client_calls = outcome.get("pendingToolCallIds") or []
        self._usages += event.get("usage") or []
        self._result = event.get("result")

    def _finish(self) -> Reply:
        parts: list[Part] = [result for call, result in self._replaced if call is None]
        for message in self._new.values():
            if message["role"] == "assistant" and message.get("content"):
                parts.append(message["content"])
            for call in _calls_in(message):
                parts.append(read_call(_picked(call, "id", "function")))
                parts += [result for replaced, result in self._replaced if replaced is call]
        parts += map(self._result_of, self._of_role("tool"))
        waiting = [one["toolCallId"] for one in self._interrupts if one.get("toolCallId")]
        if self._interrupts or self._is_paused:
            # An interrupt need not say which call it is about, but one with no result has not run.
            waiting += [call_id for call_id in self._calls if ("tool", call_id) not in self._new]
        self._waiting = list(dict.fromkeys(waiting + self._client_calls))
        parts += [ToolResult(id=call_id, status="pending") for call_id in self._waiting]
        questions = [one for one in self._interrupts if not one.get("toolCallId")]
        parts += [one["message"] for one in questions if one.get("message")]
        return Reply(
            [Message("assistant", parts)],
            usages=[read_usage(usage) for usage in self._usages],
            answer=None if any(isinstance(part, str) for part in parts) else self._result,
            paused=bool(self._interrupts),
        )

    def _result_of(self, message: Data) -> ToolResult:
        call_id = message["toolCallId"]
        outcome = "success"
        # AG-UI's result event has no field for a failure, so Pydantic AI sends it as a side value.
        with contextlib.suppress(LookupError, TypeError, ValueError):
            outcome = json.loads(message["encryptedValue"])["pydantic_ai"]["outcome"]
        # A denied call's result only tells the model so.
        if outcome == "denied" or call_id in self._denied:
            return ToolResult(id=call_id, status="denied")
        if message.get("error") or outcome != "success":
            error = as_text(message.get("error") or message.get("content"))
            return ToolResult(id=call_id, status="error", error=error)
        return ToolResult(message.get("content"), id=call_id)


def _since_user(messages: list[Data]) -> list[Data]:
    asked = (place for place, message in enumerate(messages, 1) if message["role"] == "user")
    return messages[max(asked, default=0) :]


def _calls_in(message: Data) -> list[Data]:
    return message.get("toolCalls") or []


class Vercel(ChatProtocol):
    """The UI message stream of the AI SDK, version 5 and later, as `useChat` sends and reads it."""

    name = "vercel"
    last_event = '"finish"'

    @staticmethod
    def claims(kind: str, event: Data) -> bool:
        if kind in _TOOL_STATES:
            return "toolCallId" in event
        if kind in ("text-delta", "reasoning-delta"):
            return "id" in event and "delta" in event
        has_own_key = "errorText" in event or "messageMetadata" in event
        return has_own_key or kind in ("start-step", "text-start", "reasoning-start")

    def remember(self, messages: list[Data]) -> None:
        results = {one["tool_call_id"]: one["content"] for one in messages if one["role"] == "tool"}
        for message in (one for one in messages if one["role"] != "tool"):
            parts = [{"type": "text", "text": message["content"]}] if message["content"] else []
            for call in map(read_call, message.get("tool_calls") or ()):
                part = {"type": f"tool-{call.name}", "toolCallId": call.id, "input": call.arguments}
                parts.append(part | {"state": "output-available", "output": results[call.id]})
            self.messages.append({"id": new_id(), "role": message["role"], "parts": parts})

    def request(self, session: str, message_id: str, text: str | None, approved: bool) -> Data:
        decision = {"approved": approved} | ({} if text is None else {"reason": text})
        # The SDK acts on an answer only in the last message, so before a text it is final already.
        state = "approval-responded" if text is None else "output-denied"
        for part in self.messages[-1]["parts"] if self.messages else ():
            if part.get("state") == "approval-requested":
                part |= {"state": state, "approval": part["approval"] | decision}
        request = {"id": session, "messages": self.messages, "trigger": "submit-message"}
        if text is None:
            return request | {"messageId": self.messages[-1]["id"]}
        parts = [{"type": "text", "text": text}]
        self.messages.append({"id": message_id, "role": "user", "parts": parts})
        return request

    def _begin(self) -> None:
        # After an approval, the stream goes on with the message that asked for it.
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"id": new_id(), "role": "assistant", "parts": []})
        self._message = self.messages[-1]
        parts = self._message["parts"]
        self._turn: list[Data] = [one for one in parts if one.get("state") == "approval-responded"]
        """This turn's parts: the calls that were just answered, and then the new ones."""
        self._calls = {part["toolCallId"]: part for part in self._turn}
        self._texts: dict[tuple[str, str], Data] = {}
        self._metadata: Data = {}
        self._finish_reason: str | None = None

    def _take(self, kind: str, event: Data) -> bool:
        if isinstance(event.get("messageMetadata"), dict):
            self._metadata |= event["messageMetadata"]
            self._message["metadata"] = self._message.get("metadata", {}) | self._metadata
        if kind == "error":
            raise Unavailable(f"the reply reports an error: {as_text(event.get('errorText')):.300}")
        if kind == "abort":
            raise Unavailable("the service aborted the stream before the model finished")
        if kind == "start":
            self._message["id"] = event.get("messageId") or self._message["id"]
        elif kind == "start-step":
            self._ended = False
            self._add({"type": "step-start"})
        elif kind == "finish":
            self._ended = True
            self._finish_reason = event.get("finishReason")
        elif kind == "[DONE]":
            # A server need not send "finish", but it does close each part of a whole reply.
            self._ended |= not any("streaming" in part.get("state", "") for part in self._turn)
        elif kind.startswith(("text-", "reasoning-")):
            self._take_text(kind, event)
        elif kind in _TOOL_STATES:
            self._take_call(kind, event)
        elif not kind.startswith(("data-", "source-", "file")):
            return False
        elif not event.get("transient"):
            self._message["parts"].append(event)
        return True

    def _add(self, part: Data) -> Data:
        self._message["parts"].append(part)
        self._turn.append(part)
        return part

    def _take_text(self, kind: str, event: Data) -> None:
        part_type, _, stage = kind.partition("-")
        key = (part_type, event.get("id", ""))
        if stage == "start" or key not in self._texts:
            self._texts[key] = self._add({"type": part_type, "text": "", "state": "streaming"})
        part = self._texts[key]
        part |= _picked(event, "providerMetadata")  # It holds the signature of a model's reasoning.
        if stage == "end":
            part["state"] = "done"
        elif stage == "delta":
            part["text"] += event["delta"]
            if part_type == "text":
                self._note_token()

    def _take_call(self, kind: str, event: Data) -> None:
        part = self._calls.get(event["toolCallId"])
        # Some providers number their calls anew in each step.
        is_over = part is not None and part["state"].startswith("output-")
        if part is None or (is_over and kind in ("tool-input-start", "tool-input-available")):
            part = {"type": f"tool-{event['toolName']}"}
            if event.get("dynamic"):
                part = {"type": "dynamic-tool", "toolName": event["toolName"]}
            self._calls[event["toolCallId"]] = self._add(part)
            self._note_token()
        part["state"] = _TOOL_STATES[kind]
        part |= _picked(event, "toolCallId", "input", "output", "errorText", "providerExecuted")
        if "providerMetadata" in event and kind.startswith("tool-input-"):
            part["callProviderMetadata"] = event["providerMetadata"]
        if kind == "tool-approval-request":
            signed = _picked(event, "signature", "inputSchemaInput")
            part["approval"] = {"id": event["approvalId"], **signed}

    def _finish(self) -> Reply:
        parts: list[Part] = []
        for part in self._turn:
            if part["type"] == "text" and part["text"]:
                parts.append(part["text"])
            elif "toolCallId" in part:
                parts.append(read_vercel_call(part))
        reason = self._finish_reason and self._finish_reason.replace("-", "_")
        # The protocol has no usage. The SDK's guide has a server put it in the message's metadata.
        usage = self._metadata.get("totalUsage") or self._metadata.get("usage")
        message = Message("assistant", parts, finish_reason=reason)
        return Reply([message], usages=[read_usage(usage, self._metadata.get("model"))])


PROTOCOLS: dict[str, type[ChatProtocol]] = {AgUi.name: AgUi, Vercel.name: Vercel}
