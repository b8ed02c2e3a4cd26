"""Makes sure that what a reader passes over holds no text and no tool call.

A check that a tool was never called must not pass on a call that nobody read. Inside a message,
a key that could hold one is refused. Beside the messages, it makes the turn's calls unseen.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from oloproof.messages.fields import as_list, embedded_json, inside, spelling
from oloproof.messages.records import UnknownShape
from oloproof.model.conversation import Turn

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
_is_word = re.compile(r"(?!functions\.)[\w.:/@+-]{1,64}", re.ASCII).fullmatch
_is_telling = re.compile(
    "tool|func|call|action|invo[ck]|command|step|arg|param"
    "|text|content|answer|reply|response|output|result|message|body"
).search
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_NAME_KEYS = ("tool_name", "function_name", "tool", "function", "name", "action")
ARGUMENT_NAMES = frozenset(
    """arguments input args parameters params input_parameters tool_input action_input
    kwargs""".split()  # noqa: SIM905
)
"""Where a tool call may keep its arguments."""

_NAME_FOR_CALLS = re.compile(
    r"(pending_|invalid_)?(tool|function)s?_(calls?|uses?|used|called|invoked|invocations|executed)"
    r"|(tool|function)s?_(call_)?(history|log|trace)"
    r"|(used|called|invoked|executed)_(tool|function)s"
)
# References, earlier conversations and settings may name calls that the assistant did not make.
_is_about_other_calls = re.compile(
    r"expect|(?<!p)reference|gold|ground_truth|target|ideal|history|^(model|config|settings)$"
).search
_has_call_markup = re.compile(
    r"<tool_call>|<function_?calls?>|<function=|\[TOOL_CALLS\]|<\|(python_tag|tool_call)"
).search
"""Finds the tags in which open models write a call, if their server has not parsed it."""
_names_in_markup = re.compile(r"""(?:["']name["']:\s*["']|<function=)([\w.-]+)""").findall
_begins_structure = re.compile(r"(\A|\n\n)\[?[ \n]{0,9}\{").search
_has_call_key = re.compile(
    r"""["']type["']: ?["'](tool_use|tool_call|function_call)["']"""
    r"""|["'](tool_?calls|tool_?use|function_?call)["']: ?\[?\s*\{""",
    re.IGNORECASE,
).search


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
        elif _is_numbers(value) or (
            isinstance(value, str) and _is_word(value) and not _is_telling(key)
        ):
            labels[key] = value
        else:
            raise _unknown(owner, key, value)
    return labels


def is_bookkeeping(key: str) -> bool:
    return spelling(key) in _BOOKKEEPING


def _unknown(owner: str, key: str, value: Any) -> UnknownShape:
    what = "holds a tool call" if holds_call({key: value}) else "could hold text or a tool call"
    return UnknownShape(f'{owner} has the unknown key "{key:.60}", which {what}')


def _is_numbers(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else as_list(value)
    return all(isinstance(item, int | float | None) for item in items)


def key_with_calls(
    fields: Mapping[Any, Any], read: Collection[str] = (), *, by_name_only: bool = False
) -> str | None:
    """The first key that tells of a call of any tool but those named in `read`.

    With `by_name_only`, a key counts only if its name says that it lists calls. That is for a
    record whose other keys may well hold a plan.
    """
    for key, value in fields.items():
        name = spelling(str(key))
        if by_name_only and not _lists_calls(name):
            continue
        if any(tool not in read for tool in _called_under(name, value)):
            return str(key)
    return None


@functools.lru_cache(maxsize=1024)
def _lists_calls(key: str) -> bool:
    """Whether a key is one of the usual names for a list of calls, or a misspelling of ours."""
    is_misspelt = bool(difflib.get_close_matches("tool_calls", [key], cutoff=0.85))
    return is_misspelt or _NAME_FOR_CALLS.fullmatch(key) is not None


def holds_call(value: Any) -> bool:
    """Whether anything in some data of unknown shape looks like a tool call."""
    return key_with_calls({"": value}) is not None


def why_unseen(turn: Turn, called: Collection[str]) -> str | None:
    """Why a turn's calls may not be as it lists them, going by its answer and its other keys.

    `called` names the tools that the conversation has listed so far.
    """
    for call in turn.calls:
        if isinstance(word := call.extra.get("status"), str):
            return unknown_status(word)
    if _is_call_in_answer(turn, called):
        return 'the answer holds a call; list it under "tool_calls"'
    if turn.calls_reported:
        key = key_with_calls(turn.extra, called, by_name_only=True)
    else:
        key = key_with_calls({key: _since_last_user(item) for key, item in turn.extra.items()})
    return key and calls_under(key)


def unknown_status(word: str) -> str:
    return (
        f'a tool call\'s "status" is ok, error, pending or denied; found "{word:.40}". If it is '
        'the tool\'s own word, put it under "result"'
    )


def calls_under(key: str) -> str:
    """The reason that a turn's calls are unseen where this key tells of some."""
    return f'"{key}" holds calls that are not listed; list each turn\'s under "tool_calls"'


def _since_last_user(value: Any) -> Any:
    """Of a list of messages as plain data, those of this turn. Any other value, as it is."""
    for place in reversed(range(len(value) if isinstance(value, list) else 0)):
        # A tool's result may come in the user's name too, but as a list of parts.
        if inside(value[place], "role") == "user" and isinstance(value[place].get("content"), str):
            return value[place + 1 :]
    return value


def _is_call_in_answer(turn: Turn, read: Collection[str]) -> bool:
    """Whether an answer holds a call in tags, as JSON or a Python repr, or in a field for calls."""
    answer = turn.answer
    if isinstance(answer, dict):
        return key_with_calls(answer, read, by_name_only=True) is not None
    if not isinstance(answer, str):
        return False
    if not (_has_call_markup(answer) or (_begins_structure(answer) and _has_call_key(answer))):
        return False
    # Some servers leave the text of a call in the answer after they have parsed it.
    return not turn.calls or any(name not in read for name in _names_in_markup(answer))


def _called_under(key: str, value: Any) -> Iterator[str]:
    """The names of the tools whose calls a value tells of."""
    if _lists_calls(key):
        if key != "function_call" or value not in ("auto", "none"):  # OpenAI's older setting.
            yield from _called(value, is_listed=True)
        return
    is_text = type(value) is str and value[:1] not in "{["  # Most values are.
    if not is_text and not _is_about_other_calls(key):
        yield from _called(value, is_listed=False)


def _called(value: Any, *, is_listed: bool) -> Iterator[str]:
    """`is_listed` says that the value stands under a key for calls."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError):  # Text that is nested too deeply stays text.
            value = embedded_json(value)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _called(item, is_listed=is_listed)
    if isinstance(value, str) and value and is_listed:
        yield value
    if not isinstance(value, dict):
        return
    fields = {spelling(str(key)): item for key, item in value.items() if item is not None}
    name = next((fields[key] for key in _NAME_KEYS if isinstance(fields.get(key), str)), None)
    is_call = is_listed or str(fields.get("type")) in _CALL_TYPES
    if isinstance(fields.get("function"), dict):
        yield from _called(fields["function"], is_listed=is_listed)
    elif (is_call and fields) or (name is not None and _has_arguments(fields)):
        yield name or ""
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
