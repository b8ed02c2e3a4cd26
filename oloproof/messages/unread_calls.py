"""What the readers of logs still import."""

from typing import Any

from oloproof.messages.unread import is_call_in_answer, key_with_calls

is_call_as_text = is_call_in_answer


def has_unread_calls(key: str, value: Any, read: Any = ()) -> bool:
    return key_with_calls({key: value}, read) is not None
