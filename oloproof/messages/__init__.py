"""Any vendor's messages to ours, and ours to turns, for logs, traces and live replies alike.

Everything here takes JSON data. What is in no table, and could hold text or a tool call, raises
UnknownShape, which is a ValueError.
"""

from oloproof.messages.fields import embedded_json
from oloproof.messages.fold import (
    Dialogue,
    Fold,
    Reply,
    after_last_user,
    as_history,
    history_in,
    read_dialogue,
    retrieval_of,
)
from oloproof.messages.own import (
    check_mocks_in,
    read_own_reply,
    read_payload,
    with_calls_elsewhere,
)
from oloproof.messages.parts import read_call, read_tools
from oloproof.messages.read import is_message, read_message, read_messages
from oloproof.messages.records import Message, ToolResult, UnknownShape
from oloproof.messages.streams import StreamReader
from oloproof.messages.unread import holds_call, key_with_calls
from oloproof.messages.usage import read_usage
from oloproof.messages.vendors import (
    is_vendor_event,
    raise_reported_error,
    read_response,
    read_vendor_response,
)
from oloproof.model.conversation import ToolCall

__all__ = [
    "Dialogue",
    "Fold",
    "Message",
    "Reply",
    "StreamReader",
    "ToolCall",
    "ToolResult",
    "UnknownShape",
    "after_last_user",
    "as_history",
    "check_mocks_in",
    "embedded_json",
    "history_in",
    "holds_call",
    "is_message",
    "is_vendor_event",
    "key_with_calls",
    "raise_reported_error",
    "read_call",
    "read_dialogue",
    "read_message",
    "read_messages",
    "read_own_reply",
    "read_payload",
    "read_response",
    "read_tools",
    "read_usage",
    "read_vendor_response",
    "retrieval_of",
    "with_calls_elsewhere",
]
