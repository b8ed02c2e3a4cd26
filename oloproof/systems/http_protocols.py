"""The client's side of AG-UI and of the Vercel AI SDK's UI message stream, for `HttpChat`.

In both protocols the client keeps the conversation and sends all of it with each request. So each
class here builds the messages that a browser would have, and reads a turn from the new ones.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from oloproof.messages import Message, Reply, ToolResult, holds_call, read_call, read_usage
from oloproof.messages.read import read_vercel_call
from oloproof.model.conversation import ToolCall, as_text
from oloproof.model.errors import Unavailable

Data = dict[str, Any]


def new_id() -> str:
    return str(uuid.uuid4())


class ChatProtocol:
    """One conversation in a protocol whose events are JSON objects with a `type`."""

    name: str
    """What `protocol=` calls it."""

    def __init__(self) -> None:
        self.messages: list[Data] = []
        self._first_token_at: float | None = None
        self._ended = False

    @staticmethod
    def claims(event: Data) -> bool:
        """Whether the event can only be of this protocol."""
        raise NotImplementedError

    def remember(self, messages: list[Data]) -> None:
        """Put messages, in the form of OpenAI's Chat Completions, before the first turn."""
        raise NotImplementedError

    def say(self, text: str, session: str, message_id: str) -> Data:
        """The request for a message of the user's. It denies the calls that wait for approval."""
        raise NotImplementedError

    def answer_approval(self, approved: bool, session: str) -> Data:
        """The request that approves or denies all the calls that wait."""
        raise NotImplementedError

    def read(self, events: Iterable[Data]) -> Reply:
        """The reply in one stream. Raises `Unavailable` if the run failed or was cut off."""
        self._first_token_at = None
        self._ended = False
        self._begin()
        unknown = None
        is_ours = False
        for event in events:
            kind = str(event.get("type"))
            is_ours = is_ours or self.claims(event) or kind == "start"
            if not self._take(kind, event) and ("toolCallId" in event or holds_call(event)):
                unknown = f'the stream has the unknown event "{kind:.60}", which tells of a call'
        if not is_ours:
            raise Unavailable(f'the stream has no event of the protocol "{self.name}"')
        reply = self._finish()
        reply.unseen_calls = unknown
        reply.first_token_at = self._first_token_at
        return reply

    def _begin(self) -> None:
        raise NotImplementedError

    def _take(self, kind: str, event: Data) -> bool:
        """Apply an event, and say whether its type is known."""
        raise NotImplementedError

    def _finish(self) -> Reply:
        raise NotImplementedError

    def _note_token(self) -> None:
        self._first_token_at = self._first_token_at or time.perf_counter()

    def _cut_off(self, last: str) -> Unavailable:
        return Unavailable(f"the {self.name} stream was cut off: it does not end with {last}")


class AgUi(ChatProtocol):
    """AG-UI 1.0, whose request is a `RunAgentInput`. Earlier versions' streams are read too."""

    name = "ag-ui"

    def __init__(self) -> None:
        super().__init__()
        self.state: Any = {}
        self._interrupts: list[Data] = []
        self._client_calls: list[str] = []
        """The ids of calls that the agent left for the client to answer."""
        self._unrun: list[str] = []
        """The ids of the calls that had no result when the run was interrupted."""
        self._resumed: set[str] = set()
        """The ids of the calls that the request now under way approves or denies."""
        self._denied: set[str] = set()
        """Those of them that the agent was told not to run."""

    @staticmethod
    def claims(event: Data) -> bool:
        kind = str(event.get("type"))
        if kind.startswith("TOOL_CALL_"):
            return "toolCallId" in event
        return kind.startswith(("RUN_STARTED", "RUN_FINISHED", "RUN_ERROR", "TEXT_MESSAGE_"))

    def remember(self, messages: list[Data]) -> None:
        names = {"tool_calls": "toolCalls", "tool_call_id": "toolCallId"}
        for message in messages:
            fields = {names.get(key, key): value for key, value in message.items()}
            self.messages.append({"id": new_id(), **fields})

    def say(self, text: str, session: str, message_id: str) -> Data:
        request = self._request(session, approved=False, text=text)
        self.messages.append({"id": message_id, "role": "user", "content": text})
        return request

    def answer_approval(self, approved: bool, session: str) -> Data:
        return self._request(session, approved=approved, text=None)

    def _request(self, session: str, *, approved: bool, text: str | None) -> Data:
        decision = {"approved": approved} | ({} if text is None else {"reason": text})
        for call_id in self._client_calls:
            result = {"role": "tool", "toolCallId": call_id, "content": json.dumps(decision)}
            self.messages.append({"id": new_id(), **result})
        request = {
            "threadId": session,
            "runId": new_id(),
            "protocolVersion": "1.0",
            "state": self.state,
            "messages": self.messages,
            "tools": [],
            "context": [],
            "forwardedProps": {},
        }
        if self._interrupts:
            request["resume"] = [
                {
                    "interruptId": interrupt["id"],
                    "status": "resolved",
                    # An interrupt that names no call is a question, which a text answers.
                    "payload": decision if interrupt.get("toolCallId") or not text else text,
                }
                for interrupt in self._interrupts
            ]
        self._resumed = set(self._waiting())
        asked_about = {interrupt.get("toolCallId") for interrupt in self._interrupts}
        if None in asked_about and text is None:
            asked_about.update(self._unrun)
        # A call that only waited beside the one in question may well run now.
        self._denied = set() if approved else self._resumed & {*asked_about, *self._client_calls}
        return request

    def _waiting(self) -> list[str]:
        paused = (interrupt.get("toolCallId") for interrupt in self._interrupts)
        return list(dict.fromkeys([*filter(None, paused), *self._client_calls, *self._unrun]))

    def _begin(self) -> None:
        self._earlier = {message["id"] for message in self.messages}
        self._earlier_calls = {call["id"] for call in _calls_in(self.messages)}
        self._new: dict[str, Data] = {}
        """This run's messages by id, in order. A snapshot may leave out some that were streamed."""
        self._calls: dict[str, Data] = {}
        self._open_message = ""
        self._open_call = ""
        self._usages: list[Any] = []
        self._result: Any = None
        self._interrupts = []
        self._client_calls = []
        self._unrun = []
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
            message = self._message(self._open_message, event.get("role") or "assistant")
            if event.get("delta"):
                message["content"] = message.get("content", "") + event["delta"]
                self._note_token()
        elif kind == "TOOL_CALL_RESULT":
            message = self._message(event.get("messageId") or new_id(), "tool")
            if message["role"] != "tool" or "content" in message:  # Some servers reuse an id.
                message = self._message(new_id(), "tool")
            message |= {
                key: event[key] for key in ("toolCallId", "content", "error") if key in event
            }
        elif kind in ("TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "TOOL_CALL_CHUNK"):
            self._take_call(event)
        elif kind == "REASONING_ENCRYPTED_VALUE":
            owners = self._calls if event["subtype"] == "tool-call" else self._new
            owners.get(event["entityId"], {})["encryptedValue"] = event["encryptedValue"]
        elif kind in ("REASONING_MESSAGE_START", "REASONING_MESSAGE_CONTENT"):
            # It is no part of the answer, but some models need it back in the next request.
            message = self._message(event["messageId"], "reasoning")
            if message["role"] == "reasoning":
                message["content"] = message.get("content", "") + event.get("delta", "")
        elif kind == "MESSAGES_SNAPSHOT":
            self._take_snapshot(event["messages"])
        elif kind == "STATE_SNAPSHOT":
            self.state = event["snapshot"]
        elif kind == "STATE_DELTA":
            self._take_patch(event["delta"])
        elif kind == "CUSTOM" and event.get("name") == "on_interrupt":
            self._is_paused = True  # That is how LangGraph's adapter reported one before 1.0.
        else:
            # These repeat the model's own events, or are for display. Calls have their own.
            return kind.startswith(("RAW", "CUSTOM", "ACTIVITY_", "SUBAGENT_"))
        return True

    def _message(self, message_id: str, role: str) -> Data:
        known = self._new.get(message_id)
        if known and known["role"] == "reasoning" and role == "assistant":
            message_id += "-text"  # Some servers give a message's reasoning the message's id.
        if message_id not in self._new:
            self._new[message_id] = {"id": message_id, "role": role}
            self.messages.append(self._new[message_id])
        return self._new[message_id]

    def _take_call(self, event: Data) -> None:
        call_id = self._open_call = event.get("toolCallId") or self._open_call
        if call_id in self._resumed:
            return  # A run that goes on after a pause may announce its call again.
        if call_id not in self._calls or event["type"] == "TOOL_CALL_START":
            function = {"name": event["toolCallName"], "arguments": ""}
            self._calls[call_id] = {"id": call_id, "type": "function", "function": function}
            parent = self._message(event.get("parentMessageId") or new_id(), "assistant")
            parent.setdefault("toolCalls", []).append(self._calls[call_id])
            self._note_token()
        self._calls[call_id]["function"]["arguments"] += event.get("delta") or ""

    def _take_snapshot(self, messages: list[Data]) -> None:
        """Take the server's list as the conversation, and from it whatever was not streamed."""
        self.messages = list(messages)
        latest = itertools.takewhile(lambda message: message["role"] != "user", messages[::-1])
        for message in reversed(list(latest)):
            if message["id"] in self._earlier or message["role"] not in ("assistant", "tool"):
                continue
            spoken = (one for one in self._new.values() if one["role"] == "assistant")
            said = "".join(one.get("content", "") for one in spoken)
            own = self._new.setdefault(message["id"], {"role": message["role"]})
            if message["role"] == "tool":
                own |= message
            elif message.get("content") and message["content"] not in said:
                own["content"] = message["content"]
            for call in message.get("toolCalls") or ():
                if call["id"] not in self._calls and call["id"] not in self._earlier_calls:
                    self._calls[call["id"]] = call
                    own.setdefault("toolCalls", []).append(call)

    def _take_patch(self, patch: Any) -> None:
        import jsonpatch

        # The protocol has a client keep its state where a patch does not apply, for any reason.
        with contextlib.suppress(Exception):
            self.state = jsonpatch.apply_patch(self.state, patch)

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
        if not self._ended:
            raise self._cut_off("RUN_FINISHED")
        results = {one["toolCallId"]: one for one in self._new.values() if one["role"] == "tool"}
        parts: list[Any] = []
        for message in self._new.values():
            if message["role"] == "assistant":
                parts += filter(None, [message.get("content")])
                parts += map(_read_call, message.get("toolCalls") or ())
        parts += [self._result_of(message) for message in results.values()]
        if self._interrupts or self._is_paused:
            # An interrupt need not say which call it is about, but one with no result has not run.
            self._unrun = [call_id for call_id in self._calls if call_id not in results]
        parts += [ToolResult(id=call_id, status="pending") for call_id in self._waiting()]
        questions = [one for one in self._interrupts if not one.get("toolCallId")]
        parts += [one["message"] for one in questions if one.get("message")]
        said_nothing = not any(isinstance(part, str) for part in parts)
        return Reply(
            [Message("assistant", parts)],
            usages=[read_usage(usage) for usage in self._usages],
            answer=self._result if said_nothing else None,
            paused=bool(self._interrupts),
        )

    def _result_of(self, message: Data) -> ToolResult:
        call_id = message["toolCallId"]
        content = message.get("content")
        outcome = _pydantic_ai_outcome(message.get("encryptedValue"))
        # A denied call's result only tells the model so.
        if outcome == "denied" or call_id in self._denied:
            return ToolResult(id=call_id, status="denied")
        if message.get("error") or outcome not in (None, "success"):
            return ToolResult(
                id=call_id, status="error", error=as_text(message.get("error") or content)
            )
        return ToolResult(content, id=call_id)


def _read_call(call: Data) -> ToolCall:
    return read_call({"id": call["id"], "type": "function", "function": call["function"]})


def _calls_in(messages: list[Data]) -> Iterator[Data]:
    for message in messages:
        yield from message.get("toolCalls") or ()


def _pydantic_ai_outcome(value: Any) -> str | None:
    """AG-UI's result event has no field for a failure, so Pydantic AI sends it as a side value."""
    try:
        return str(json.loads(value)["pydantic_ai"]["outcome"])
    except (LookupError, TypeError, ValueError):
        return None


class Vercel(ChatProtocol):
    """The UI message stream of the AI SDK, version 5 and later, as `useChat` sends and reads it."""

    name = "vercel"

    @staticmethod
    def claims(event: Data) -> bool:
        kind = str(event.get("type"))
        if kind.startswith(("tool-input-", "tool-output-", "tool-approval-")):
            return "toolCallId" in event
        if kind in ("text-delta", "reasoning-delta"):
            return "id" in event and "delta" in event
        return kind in ("start-step", "text-start", "reasoning-start") or "errorText" in event

    def remember(self, messages: list[Data]) -> None:
        calls: dict[str, Data] = {}
        for message in messages:
            if message["role"] == "tool":
                calls[message["tool_call_id"]]["output"] = message["content"]
                continue
            parts = [{"type": "text", "text": message["content"]}] if message["content"] else []
            for call in map(read_call, message.get("tool_calls") or ()):
                part = {"type": f"tool-{call.name}", "toolCallId": call.id, "input": call.arguments}
                calls[str(call.id)] = part | {"state": "output-available"}
                parts.append(calls[str(call.id)])
            self.messages.append({"id": new_id(), "role": message["role"], "parts": parts})

    def say(self, text: str, session: str, message_id: str) -> Data:
        # The SDK acts on an answer only in the last message, so these are sent as denied already.
        self._decide("output-denied", {"approved": False, "reason": text})
        parts = [{"type": "text", "text": text}]
        self.messages.append({"id": message_id, "role": "user", "parts": parts})
        return {"id": session, "messages": self.messages, "trigger": "submit-message"}

    def answer_approval(self, approved: bool, session: str) -> Data:
        self._decide("approval-responded", {"approved": approved})
        request = {"id": session, "messages": self.messages, "trigger": "submit-message"}
        return request | {"messageId": self.messages[-1]["id"]}

    def _decide(self, state: str, decision: Data) -> None:
        for part in self.messages[-1]["parts"] if self.messages else ():
            if part.get("state") == "approval-requested":
                part |= {"state": state, "approval": part["approval"] | decision}

    def _begin(self) -> None:
        # After an approval, the stream goes on with the message that asked for it.
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"id": new_id(), "role": "assistant", "parts": []})
        self._message = self.messages[-1]
        self._first_new = len(self._message["parts"])
        self._resumed = {
            part["toolCallId"]: part
            for part in self._message["parts"]
            if part.get("state") == "approval-responded"
        }
        self._calls = dict(self._resumed)
        self._texts: dict[tuple[str, str], Data] = {}
        self._metadata: Data = {}
        self._finish_reason: str | None = None

    def _take(self, kind: str, event: Data) -> bool:
        parts = self._message["parts"]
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
            parts.append({"type": "step-start"})
        elif kind == "finish":
            self._ended = True
            self._finish_reason = event.get("finishReason")
        elif kind == "[DONE]":
            # A server need not send "finish", but it does close each part of a whole reply.
            self._ended |= not any("streaming" in part.get("state", "") for part in parts)
        elif kind.startswith(("text-", "reasoning-")):
            self._take_text(kind, event)
        elif kind in _TOOL_STATES:
            self._take_call(kind, event)
        elif kind.startswith(("data-", "source-", "file")):
            parts += [] if event.get("transient") else [event]
        else:
            return False
        return True

    def _take_text(self, kind: str, event: Data) -> None:
        part_type, _, stage = kind.partition("-")
        key = (part_type, event.get("id", ""))
        if stage == "start" or key not in self._texts:
            self._texts[key] = {"type": part_type, "text": "", "state": "streaming"}
            self._message["parts"].append(self._texts[key])
        part = self._texts[key]
        if "providerMetadata" in event:  # It holds the signature of a model's reasoning.
            part["providerMetadata"] = event["providerMetadata"]
        if stage == "end":
            part["state"] = "done"
        elif stage == "delta":
            part["text"] += event["delta"]
            if part_type == "text":
                self._note_token()

    def _take_call(self, kind: str, event: Data) -> None:
        call_id = event["toolCallId"]
        part = self._calls.get(call_id)
        # Some providers number their calls anew in each step.
        is_over = part is not None and part["state"].startswith("output-")
        if part is None or (is_over and kind in ("tool-input-start", "tool-input-available")):
            name = event["toolName"]
            named: Data = {"type": "dynamic-tool", "toolName": name}
            part = named if event.get("dynamic") else {"type": f"tool-{name}"}
            self._calls[call_id] = part
            self._message["parts"].append(part)
            self._note_token()
        part["state"] = _TOOL_STATES[kind]
        copied = ("toolCallId", "input", "output", "errorText", "providerExecuted")
        part |= {key: event[key] for key in copied if key in event}
        if "providerMetadata" in event and kind.startswith("tool-input-"):
            part["callProviderMetadata"] = event["providerMetadata"]
        if kind == "tool-approval-request":
            signed: Data = {
                key: event[key] for key in ("signature", "inputSchemaInput") if key in event
            }
            part["approval"] = {"id": event["approvalId"], **signed}

    def _finish(self) -> Reply:
        if not self._ended:
            raise self._cut_off('"finish"')
        parts: list[Any] = [read_vercel_call(part) for part in self._resumed.values()]
        for part in self._message["parts"][self._first_new :]:
            if part["type"] == "text" and part["text"]:
                parts.append(part["text"])
            elif part["type"].startswith(("tool-", "dynamic-tool")):
                parts.append(read_vercel_call(part))
        reason = self._finish_reason and self._finish_reason.replace("-", "_")
        # The protocol has no usage. The SDK's guide has a server put it in the message's metadata.
        usage = self._metadata.get("totalUsage") or self._metadata.get("usage")
        message = Message("assistant", parts, finish_reason=reason)
        return Reply([message], usages=[read_usage(usage, self._metadata.get("model"))])


# The state in which each event leaves a call's part.
_TOOL_STATES: dict[str, str] = {
    "tool-input-start": "input-streaming",
    "tool-input-delta": "input-streaming",
    "tool-input-available": "input-available",
    "tool-input-error": "output-error",
    "tool-approval-request": "approval-requested",
    "tool-output-available": "output-available",
    "tool-output-error": "output-error",
    "tool-output-denied": "output-denied",
}


PROTOCOLS: dict[str, type[ChatProtocol]] = {AgUi.name: AgUi, Vercel.name: Vercel}


def protocol_of(data: Any) -> type[ChatProtocol] | None:
    """The protocol that an event's data belongs to, if it can only be of one."""
    if not isinstance(data, dict):
        return None
    return next((kind for kind in PROTOCOLS.values() if kind.claims(data)), None)
