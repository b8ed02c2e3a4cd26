"""Signs of tool calls in data that is kept but not read, such as a key beside the messages.

A check that a tool was never called must not pass on a turn that has such a sign.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from oloproof.messages.embedded import embedded_json
from oloproof.messages.keys import ARGUMENT_NAMES, CALL_TYPES, NAME_KEYS, spelling

_lists_calls = re.compile(
    r"(tool|function)s?_(calls?|uses?|used|called|invoked|invocations|executed)"
    r"|(used|called|invoked|executed)_(tool|function)s"
).fullmatch
# References, earlier conversations and settings may name calls that the assistant did not make.
_is_about_other_calls = re.compile(
    r"expect|reference|gold|ground_truth|target|ideal|history|^(model|config|settings)$"
).search
_begins_structure = re.compile(r"(\A|\n\n)\[?[ \n]{0,9}\{").search
_has_call_key = re.compile(
    r"""["']type["']: ?["'](tool_use|tool_call|function_call)["']"""
    r"""|["'](tool_?calls|tool_?use|function_?call)["']: ?\[?\s*\{""",
    re.IGNORECASE,
).search


def has_unread_calls(key: str, value: Any, read: Collection[str] = ()) -> bool:
    """Whether a key tells of a call of any tool but those named in `read`."""
    return any(name not in read for name in _called_under(spelling(key), value))


def is_call_as_text(text: str) -> bool:
    """Whether an answer holds a call in tags, or a message's parts as JSON or a Python repr."""
    if "<tool_call>" in text:
        return True
    return "{" in text and bool(_begins_structure(text) and _has_call_key(text))


def is_call_in_answer(answer: Any, read: Collection[str]) -> bool:
    """Whether an answer holds a call as text or, if it is a record, has a field that lists calls.

    A record's other fields may well hold a plan, so they are not searched.
    """
    if isinstance(answer, dict):
        listing = [key for key in answer if _lists_calls(spelling(key))]
        return any(has_unread_calls(key, answer[key], read) for key in listing)
    return isinstance(answer, str) and is_call_as_text(answer)


def _called_under(key: str, value: Any) -> Iterator[str]:
    is_setting = key == "function_call" and value in ("auto", "none")  # Of OpenAI's older requests.
    if not is_setting and not _is_about_other_calls(key):
        yield from _called(value, is_listed=bool(_lists_calls(key)))


def _called(value: Any, *, is_listed: bool) -> Iterator[str]:
    """The tools' names. `is_listed` says that the value stands under a key for calls."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError):  # Text that is nested too deeply stays text.
            value = embedded_json(value)
    if isinstance(value, str):
        if is_listed and value:
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _called(item, is_listed=is_listed)
    elif isinstance(value, dict):
        yield from _called_in_object(value, is_listed=is_listed)


def _called_in_object(value: dict[Any, Any], *, is_listed: bool) -> Iterator[str]:
    fields = {spelling(str(key)): item for key, item in value.items() if item is not None}
    if isinstance(fields.get("function"), dict):
        yield from _called(fields["function"], is_listed=is_listed)
        return
    name = next((fields[key] for key in NAME_KEYS if isinstance(fields.get(key), str)), None)
    kind = fields.get("type")
    if is_listed or (isinstance(kind, str) and kind in CALL_TYPES):
        if fields:
            yield name or ""
    elif name is not None and _has_arguments(fields):
        yield name
    else:
        for key, item in fields.items():
            yield from _called_under(key, item)


def _has_arguments(fields: dict[str, Any]) -> bool:
    """A tool's definition has `parameters` too, but they are a schema, or are described."""
    keys = fields.keys() & ARGUMENT_NAMES
    if keys != {"parameters"}:
        return bool(keys)
    parameters = fields["parameters"]
    if "description" in fields or not isinstance(parameters, dict) or not parameters:
        return False
    return "properties" not in parameters and parameters.get("type") not in ("object", "OBJECT")
