"""Any vendor's message to ours, for logs, traces and live replies alike.

Everything here takes JSON data. What is in no table, and could hold text or a tool call, raises
UnknownShape, which is a ValueError.
"""

from oloproof.messages.read import is_message, read_message, read_messages
from oloproof.messages.records import Message, ToolCall, ToolResult, UnknownShape
from oloproof.messages.responses import read_response
from oloproof.messages.turns import (
    Dialogue,
    after_last_user,
    as_history,
    history_in,
    read_dialogue,
    reply_turn,
)
from oloproof.messages.usage import read_usage, total_usage

__all__ = [
    "Dialogue",
    "Message",
    "ToolCall",
    "ToolResult",
    "UnknownShape",
    "after_last_user",
    "as_history",
    "history_in",
    "is_message",
    "read_dialogue",
    "read_message",
    "read_messages",
    "read_response",
    "read_usage",
    "reply_turn",
    "total_usage",
]
