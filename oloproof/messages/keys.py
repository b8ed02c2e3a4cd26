"""The check that no key of a message, a part or a call is passed over while it holds anything."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from oloproof.messages.records import UnknownShape
from oloproof.model.conversation import ARGUMENT_KEYS
from oloproof.model.files import normal_name

# Vendors' own keys that hold neither what was said nor what was called.
_BOOKKEEPING = frozenset(
    """
    id type role name index status model provider object created phase namespace caller channel
    finish_reason stop_reason stop_sequence stop_details container context_management diagnostics
    annotations citations logprobs cache_control signature thought_signature encrypted_content
    reasoning reasoning_content reasoning_details thinking thinking_blocks thought
    response_metadata example chunk_position artifact parsed parsed_output parsed_arguments
    server_label server_name video_metadata media_resolution will_continue scheduling
    prompt_cache_breakpoint created_by toolset_name execution execution_id input_transformations
    qualifiers cache_breakpoint internal tool_type provider_transcript reasoning_signature
    """.split()  # noqa: SIM905
)
# Keys that applications and public datasets add. They may hold anything but a call.
_REMARKS = frozenset(
    """
    metadata meta extras extra_content provider_data
    provider_options provider_specific_fields description title tags labels label
    timestamp time date datetime author sender speaker username language lang locale country state
    header source rating score feedback comment comments weight markdown intent sentiment category
    images attachments files
    """.split()  # noqa: SIM905
)
_REMARK_ENDINGS = ("_id", "_ids", "_at", "_time", "_timestamp", "_metadata")
_WORD = re.compile(r"(?!functions\.)[\w.:/@+-]{1,64}", re.ASCII)
_TELLING = re.compile(
    "tool|func|call|action|invo[ck]|command|step|arg|param"
    "|text|content|answer|reply|response|output|result|message|body"
)
_CALL_KEYS = frozenset(("tool_calls", "tool_call", "tools_called", "function_call", "tool_use"))
CALL_TYPES = ("tool_use", "tool_call", "function_call")
NAME_KEYS = ("tool_name", "function_name", "tool", "function", "name", "action")
ARGUMENT_NAMES = frozenset((*ARGUMENT_KEYS, "tool_input", "action_input", "kwargs"))

spelling = functools.lru_cache(maxsize=4096)(normal_name)


def fields_of(item: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that have a value, with `toolUseId` and `Tool-Use-ID` spelt `tool_use_id`."""
    fields: dict[str, Any] = {}
    for key, value in item.items():
        if value is not None and fields.setdefault(spelling(key), value) != value:
            raise ValueError(f'"{key}" is given twice, in different spellings; keep one')
    return fields


def take(fields: dict[str, Any], *keys: str) -> Any:
    """Remove and return the first of these keys that is there."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def take_id(fields: dict[str, Any], *keys: str) -> str | None:
    found = take(fields, *keys)
    return None if found in (None, "") else str(found)


def check_rest(
    fields: Mapping[str, Any], owner: str, known: Collection[str] = ()
) -> dict[str, Any]:
    """Refuse the unread keys that could hold text or a call. Returns those that hold numbers."""
    if fields.keys() <= _BOOKKEEPING:
        return {}
    labels = labels_in(fields, owner, known)
    for key, value in labels.items():
        if isinstance(value, str):
            raise _unknown(owner, key, value)
    return labels


def labels_in(fields: Mapping[str, Any], owner: str, known: Collection[str] = ()) -> dict[str, Any]:
    """Like `check_rest`, but an unknown key with one word or numbers is returned, to be kept."""
    labels = {}
    for key, value in fields.items():
        if key in _BOOKKEEPING or key in known or value in ("", [], {}):
            continue
        if key in _REMARKS or key.endswith(_REMARK_ENDINGS):
            if holds_call(value):
                raise _unknown(owner, key, value)
        elif _is_numbers(value) or (_is_word(value) and not _TELLING.search(key)):
            labels[key] = value
        else:
            raise _unknown(owner, key, value)
    return labels


def is_bookkeeping(key: str) -> bool:
    return spelling(key) in _BOOKKEEPING


def _unknown(owner: str, key: str, value: Any) -> UnknownShape:
    what = "holds a tool call" if holds_call({key: value}) else "could hold text or a tool call"
    return UnknownShape(f'{owner} has the unknown key "{key:.60}", which {what}')


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and _WORD.fullmatch(value) is not None


def _is_numbers(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float | None) for item in items)


def holds_call(value: Any) -> bool:
    """Whether anything in some data of unknown shape looks like a tool call."""
    if isinstance(value, list):
        return any(map(holds_call, value))
    if isinstance(value, str):
        return value.startswith(("{", "[")) and '"name"' in value and '"arg' in value
    if not isinstance(value, dict):
        return False
    keys = {spelling(key) for key, item in value.items() if item not in (None, "", [])}
    if keys & _CALL_KEYS or (keys & ARGUMENT_NAMES and not keys.isdisjoint(NAME_KEYS)):
        return True
    if value.get("type") in CALL_TYPES:
        return True
    return any(map(holds_call, value.values()))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
