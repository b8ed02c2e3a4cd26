"""Calls that a conversation/v1 payload, or the output beside it, tells of outside "tool_calls"."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oloproof.messages.unread_calls import has_unread_calls
from oloproof.model.conversation import UNSEEN_CALLS, Conversation

_READ_ELSEWHERE = ("turns", "history", "state")


class PayloadCalls:
    """Marks the turns that may have made such calls.

    A turn that has "tool_calls", even an empty list, is taken at its word.
    """

    def __init__(self, conversation: Conversation, payload: Mapping[str, Any]) -> None:
        entries = zip(conversation.turns, payload["turns"], strict=True)
        self._silent = [turn for turn, entry in entries if "tool_calls" not in entry]
        calls = [call for turn in conversation.turns for call in turn.tool_calls]
        calls += [call for said in conversation.history for call in said.get("tool_calls", ())]
        self._listed = {call["name"] for call in calls}
        self._beside = {
            str(key): value for key, value in payload.items() if key not in _READ_ELSEWHERE
        }

    def mark(self, output: Any) -> None:
        if not self._silent:
            return
        beside = self._key_with_calls(self._beside | {"output": output})
        for turn in self._silent:
            if key := self._key_with_calls(turn.extra) or beside:
                why = f'"{key}" holds calls; list each turn\'s under "tool_calls", or give it []'
                turn.extra.setdefault(UNSEEN_CALLS, why)

    def _key_with_calls(self, fields: Mapping[str, Any]) -> str | None:
        found = (key for key, value in fields.items() if has_unread_calls(key, value, self._listed))
        return next(found, None)
